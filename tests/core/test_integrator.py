"""The leapfrog is reversible, preserves volume, and is exact on the fitted normal."""

import numba
import numpy as np
import pytest

from pymc_vb.core.components import Component, Mixture
from pymc_vb.core.hamiltonian import STABLE, TrajectoryBuffer, integrate_trajectory
from pymc_vb.core.state import TARGET_ROW, State
from pymc_vb.core.structure import ModelStructure
from pymc_vb.core.target import LOGP_SIGNATURE, Target
from pymc_vb.metrics.low_rank import build_dense_metric

COVARIANCE = np.array([[2.0, 0.9, 0.1], [0.9, 1.0, -0.3], [0.1, -0.3, 0.5]])
PRECISION = np.linalg.inv(COVARIANCE)


@numba.njit(LOGP_SIGNATURE, cache=True)
def compute_logp(position, gradient, memory):
    """Return a normal log density about 1, with a quartic term if `memory[0]` is set."""
    offset, quartic = position - 1, 0.05 * memory[0]
    gradient[:] = -(PRECISION @ offset) - 4 * quartic * offset**3
    return -0.5 * offset @ PRECISION @ offset - quartic * (offset**4).sum()


def run_leapfrog(phase, quartic, beta, step, n_steps):
    target = Target(compute_logp, np.array([quartic], np.uint8), ModelStructure(3), True, 1.0)
    state = State(target, np.random.default_rng(0), np.zeros((0, 2)))
    mixture = Mixture([Component(np.zeros(3), build_dense_metric(COVARIANCE))], n_reference=1)
    state.set_position(TARGET_ROW, phase[:3])
    momentum = phase[3:].copy()
    buffer = TrajectoryBuffer(state)
    outcome, error, _, _ = integrate_trajectory(
        state, mixture, buffer, 0, TARGET_ROW, beta, momentum, step, n_steps, 1000.0
    )
    assert outcome == STABLE
    return np.concatenate([state.position[TARGET_ROW], momentum]), error


@pytest.mark.parametrize("beta", [1.0, 0.4])
@pytest.mark.parametrize("seed", range(5))
def test_is_reversible_and_preserves_volume(seed, beta):
    start, flip = np.random.default_rng(seed).normal(size=6), np.repeat([1, -1], 3)

    def integrate_forward(phase):
        return run_leapfrog(phase, 1, beta, 0.2, 9)[0]

    end = integrate_forward(start)
    assert np.abs(end - start).max() > 0.5
    np.testing.assert_allclose(flip * integrate_forward(flip * end), start, atol=1e-11)
    jacobian = [
        (integrate_forward(start + h) - integrate_forward(start - h)) / 2e-5
        for h in 1e-5 * np.eye(6)
    ]
    assert np.linalg.det(jacobian) == pytest.approx(1, abs=1e-7)


@pytest.mark.parametrize("step", [0.1, 1.0, 1.9])
def test_conserves_energy_exactly_on_the_fitted_normal(step):
    assert run_leapfrog(np.random.default_rng(0).normal(size=6), 0, 1.0, step, 7)[
        1
    ] == pytest.approx(0, abs=1e-10)


@pytest.mark.parametrize("beta", [1.0, 0.4])
def test_energy_error_is_second_order_on_non_normal_target(beta):
    start = np.random.default_rng(0).normal(size=6)
    coarse, fine = (run_leapfrog(start, 1, beta, 1 / n, n)[1] for n in (40, 80))
    assert coarse / fine == pytest.approx(4, rel=0.05)
