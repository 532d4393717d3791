"""Exact draws stay exact under each frozen move, and do not under a broken one."""

import numba
import numpy as np
import pytest

from pymc_vb.core import tempering
from pymc_vb.core.components import Mixture
from pymc_vb.core.hamiltonian import TrajectoryBuffer
from pymc_vb.core.jumps import apply_jump, apply_reflection
from pymc_vb.core.local_moves import apply_local_moves
from pymc_vb.core.metric import INVERSE_ROOT, INVERSE_ROOT_TRANSPOSE, ROOT
from pymc_vb.core.mixture import compute_reference_logp, draw_reference
from pymc_vb.core.state import EVAL_COUNT, SEARCH_ROW, TARGET_ROW
from pymc_vb.core.tempering import Ladder, apply_replica_exchange, apply_tempered_transition
from tests.core import two_modes

DRAW_COUNT, MAX_Z_SCORE = 40_000, 4.5
BETA = np.array([1.0, 0.6, 0.2, 0.0])


def measure_shift(state, move, starts=None):
    """Apply `move` to each start, one row per rung, and return the target's max z-score."""
    if starts is None:
        starts = two_modes.draw_exact(state.rng, DRAW_COUNT)[:, None]
    after = np.empty_like(starts[:, 0])
    for replicas, end in zip(starts, after, strict=True):
        for r, position in enumerate(replicas):
            state.set_position(TARGET_ROW + r, position)
        move()
        end[:] = state.position[TARGET_ROW]
    assert (after != starts[:, 0]).any(1).mean() > 0.15
    return two_modes.compute_max_shift(starts[:, 0], after)


def build_ladder(reference):
    if reference == "modes":
        return Mixture(two_modes.build_mode_components(), 2), Ladder(BETA, [range(2)] * 4)
    components = [two_modes.build_broad_component(), *two_modes.build_mode_components()]
    return Mixture(components, 1), Ladder(BETA, [range(1, 3), *[range(1)] * 3])


def draw_tempered(state, mixture, beta, n):
    """Draw exactly from q^(1 − β) π^β, by rejection from its upper bound q + π."""
    kept = []
    while len(kept) < n:
        for candidate in two_modes.draw_untruncated(state.rng, 1000):
            if state.rng.random() < 0.5:
                logp = draw_reference(state, mixture, SEARCH_ROW)
            elif (logp := state.set_position(SEARCH_ROW, candidate)) == -np.inf:
                continue
            logq = compute_reference_logp(state, mixture, SEARCH_ROW)
            tempered = logq + (beta * (logp - logq) if beta else 0)
            if np.log(state.rng.random()) < tempered - np.logaddexp(logp, logq):
                kept.append(state.position[SEARCH_ROW].copy())
    return np.array(kept[:n])


@pytest.mark.parametrize("has_gradient", [True, False])
@pytest.mark.parametrize("components", [range(1), range(2)])
@pytest.mark.parametrize("fault", [None, "tempered target", "wrong whitening"])
def test_local_moves_preserve_target(has_gradient, components, fault):
    state, mixture = (
        two_modes.make_state(1, has_gradient),
        Mixture(two_modes.build_mode_components()),
    )
    buffer, beta = TrajectoryBuffer(state), 0.8 if fault == "tempered target" else 1.0
    if fault == "wrong whitening":
        for component in mixture.components:  # momenta and whitened radii with a wrong covariance
            component.metric.factor.matrices[[INVERSE_ROOT, INVERSE_ROOT_TRANSPOSE]] *= 2.5
    z = measure_shift(
        state,
        lambda: apply_local_moves(state, mixture, buffer, TARGET_ROW, beta, 0, components.stop, 3),
    )
    assert (z > MAX_Z_SCORE) == bool(fault)


@pytest.mark.parametrize("has_gradient", [True, False])
def test_longer_tail_trajectories_preserve_target(has_gradient):
    state, mixture = (
        two_modes.make_state(5, has_gradient),
        Mixture(two_modes.build_mode_components()),
    )
    buffer = TrajectoryBuffer(state)
    mixture.sd[:] = 0.1  # so that most of the density counts as a tail
    assert (
        measure_shift(
            state, lambda: apply_local_moves(state, mixture, buffer, TARGET_ROW, 1.0, 0, 2, 3)
        )
        < MAX_Z_SCORE
    )


@pytest.mark.parametrize("beta", [1.0, 0.8])
def test_short_steps_preserve_target(beta):
    state, mixture = two_modes.make_state(7), Mixture(two_modes.build_mode_components())
    buffer = TrajectoryBuffer(state)
    mixture.short_step_rate = 1.0
    mixture.pack_fields()
    z = measure_shift(
        state, lambda: apply_local_moves(state, mixture, buffer, TARGET_ROW, beta, 0, 2, 3)
    )
    assert (z > MAX_Z_SCORE) == (beta < 1)


def test_local_moves_refine_step_size():
    evals = []
    for refinements in (0, 3):
        state, mixture = two_modes.make_state(1), Mixture(two_modes.build_mode_components())
        mixture.refinements[:] = refinements
        state.set_position(TARGET_ROW, np.array([-3.0, 0.0, 1.0]))
        apply_local_moves(state, mixture, TrajectoryBuffer(state), TARGET_ROW, 1.0, 0, 1, 5000)
        evals.append(state.counters[EVAL_COUNT])
    assert evals[1] > 1.5 * evals[0]


@pytest.mark.parametrize("fault", [None, "no Jacobian"])
def test_jumps_preserve_target(fault):
    state, mixture = two_modes.make_state(2), Mixture(two_modes.build_mode_components())
    if fault:
        mixture.log_volume[:] = 0

    def apply_jumps():
        for _ in range(3):
            apply_jump(state, mixture, TARGET_ROW, 1.0, 0, 2)

    assert (measure_shift(state, apply_jumps) > MAX_Z_SCORE) == bool(fault)


@pytest.mark.parametrize("fault", [None, "no inverse"])
def test_reflections_preserve_target(fault):
    state = two_modes.make_state(6)
    symmetries = np.array([[2.0, -1, 3], [-2, 1, 3], [1, -2, 3], [2, 1, 3]])[bool(fault) :]

    def apply_reflections():
        for _ in range(4):
            apply_reflection(state, symmetries)

    assert (measure_shift(state, apply_reflections) > MAX_Z_SCORE) == bool(fault)


@pytest.mark.full
@pytest.mark.parametrize("reference", ["modes", "broad"])
@pytest.mark.parametrize("fault", [None, "inexact reference draws"])
def test_replica_exchange_preserves_target(reference, fault):
    state, (mixture, ladder) = two_modes.make_state(3), build_ladder(reference)
    starts = np.stack(
        [draw_tempered(state, mixture, beta, DRAW_COUNT // 2) for beta in BETA], axis=1
    )
    buffer = TrajectoryBuffer(state)
    if fault:
        break_reference(mixture)
    z = measure_shift(
        state, lambda: apply_replica_exchange(state, mixture, ladder, buffer, 8), starts
    )
    assert (z > MAX_Z_SCORE) == bool(fault)


@pytest.mark.full
@pytest.mark.parametrize("reference", ["modes", "broad"])
@pytest.mark.parametrize("fault", [None, "inexact reference draws"])
def test_tempered_transitions_preserve_target(reference, fault):
    state, (mixture, ladder) = two_modes.make_state(4), build_ladder(reference)
    buffer = TrajectoryBuffer(state)
    if fault:
        break_reference(mixture)
    z = measure_shift(state, lambda: apply_tempered_transition(state, mixture, ladder, buffer, 2))
    assert (z > MAX_Z_SCORE) == bool(fault)


@pytest.mark.parametrize("reference", ["modes", "broad"])
@pytest.mark.parametrize("has_hastings_term", [True, False])
def test_swap_needs_the_reference_in_its_ratio(monkeypatch, reference, has_hastings_term):
    """Run the exchange in Python, so that its ratio can omit the reference density."""
    state, (mixture, ladder) = two_modes.make_state(7), build_ladder(reference)
    starts = np.stack(
        [draw_tempered(state, mixture, beta, DRAW_COUNT // 8) for beta in BETA], axis=1
    )
    for name in (
        "_compute_swap_log_ratio",
        "compute_acceptance",
        "copy_row",
        "apply_metropolis_test",
    ):
        monkeypatch.setattr(tempering, name, numba.njit(getattr(tempering, name).py_func))
    if not has_hastings_term:
        monkeypatch.setattr(tempering, "compute_reference_logp", lambda *_: 0.0)

    def exchange_replicas():
        for _ in range(4):
            tempering._exchange_replicas.py_func(state, mixture, ladder)

    assert (measure_shift(state, exchange_replicas, starts) < MAX_Z_SCORE) == has_hastings_term


def break_reference(mixture):
    """Draw from the reference's components more narrowly than their densities specify."""
    for component in mixture.components:
        component.metric.factor.matrices[ROOT] *= 0.4
