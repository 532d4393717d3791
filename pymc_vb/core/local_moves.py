"""The driver of moves within a mode: one continuous move, and the kernel plugins."""

import numpy as np

from pymc_vb.core.compiled import jit_function, jit_helper, jit_inline
from pymc_vb.core.components import (
    Mixture,
    compute_dot,
    record_acceptance,
    whiten_row,
    write_displacement,
)
from pymc_vb.core.hamiltonian import COMMITTED, PENDING, TrajectoryBuffer, propose_hamiltonian
from pymc_vb.core.metric import INVERSE_ROOT
from pymc_vb.core.mixture import (
    compute_log_responsibility,
    compute_student_logp,
    compute_tempered_logp,
    draw_component,
    draw_continuous,
)
from pymc_vb.core.plugins import call_plugin
from pymc_vb.core.state import (
    ACCEPTANCE_SUM,
    KINETIC_ENERGY,
    MOVE_COUNT,
    PROPOSAL_ROW,
    STEP_SIZE,
    TARGET_ROW,
    WHITENED_VECTOR,
    State,
    apply_metropolis_test,
    compute_acceptance,
    copy_row,
    evaluate_row,
)

_RANDOM_WALK_FRACTION = 0.6  # of gradient-free moves; the rest are independence proposals
_TAIL_DISTANCE = 3.0  # standard deviations for each quarter period of path, where a tail begins
_MAX_HALVINGS = 4  # of the step size, in a short step
_MAX_PATH_FACTOR = 1e6  # bounds the number of doublings far from the centre


@jit_helper
def _count_doublings(state: State, mixture: Mixture, k: int, row: int, beta: float) -> int:
    """Return the maximum number of path doublings from `row`, which grows in the tails.

    Moves of a fixed length mix slowly in a heavy tail or in the high-variance region of a funnel.
    """
    if beta < 1 or mixture.refinements[k] == 0:
        return 0
    position, centre, sd, max_distance = state.position, mixture.centre, mixture.sd, 0.0
    for i in range(centre.shape[1]):
        max_distance = max(max_distance, abs(position[row, i] - centre[k, i]) / sd[k, i])
    ratio = max_distance / (_TAIL_DISTANCE * mixture.path[k] * 2 / np.pi)
    return int(np.log2(min(max(ratio, 1.0), _MAX_PATH_FACTOR)))


@jit_inline
def _propose_without_gradient(
    state: State, mixture: Mixture, k: int, row: int, is_random_walk: bool, path_factor: float
) -> float:
    """Propose a random-walk step or a draw from component `k`; return the log Hastings factor."""
    whitened, log_hastings = state.work[WHITENED_VECTOR], 0.0
    copy_row(state, row, PROPOSAL_ROW)
    if is_random_walk:
        for i in range(whitened.size):
            whitened[i] = path_factor * mixture.step[k] * state.rng.standard_normal()
        write_displacement(state, mixture, k, state.position[row], whitened, PROPOSAL_ROW)
    else:
        whiten_row(state, mixture, k, row, INVERSE_ROOT, whitened)
        log_hastings = compute_student_logp(mixture, compute_dot(whitened, whitened))
        radius_squared = draw_continuous(state, mixture, k, PROPOSAL_ROW)
        log_hastings -= compute_student_logp(mixture, radius_squared)
    evaluate_row(state, PROPOSAL_ROW)
    return log_hastings


@jit_inline
def _move_continuous(
    state: State,
    mixture: Mixture,
    buffer: TrajectoryBuffer,
    row: int,
    beta: float,
    first: int,
    last: int,
    is_short: bool,
) -> None:
    """Apply one Metropolis move to `row`: a trajectory, or one reduced step if `is_short`.

    Refinement rejects most trajectories that start where a large gradient adjoins a flat region,
    because their reverses are stable at a larger step size. Short steps are accepted there.
    """
    k, initial_logp = draw_component(state, mixture, row, first, last)
    initial_logp += compute_tempered_logp(state, mixture, row, beta)
    # The number of doublings is an auxiliary variable too, uniform up to its maximum.
    limit = 0 if is_short else _count_doublings(state, mixture, k, row, beta)
    doublings = int(state.rng.random() * (limit + 1)) if limit else 0
    path_factor, final, is_random_walk = 2.0**doublings, 0.0, False
    if is_short:
        halvings = 1 + int(state.rng.random() * _MAX_HALVINGS)
        path_factor = min(mixture.step[k] / mixture.path[k], 1.0) / 2**halvings
    if state.has_gradient:
        initial, final = propose_hamiltonian(state, mixture, buffer, k, row, beta, path_factor)
        log_ratio = initial - final
    else:
        is_random_walk = state.rng.random() < _RANDOM_WALK_FRACTION
        log_ratio = _propose_without_gradient(state, mixture, k, row, is_random_walk, path_factor)
    if log_ratio > -np.inf:
        log_ratio += compute_tempered_logp(state, mixture, PROPOSAL_ROW, beta) - initial_logp
        log_ratio += compute_log_responsibility(state, mixture, PROPOSAL_ROW, k, first, last)
        reverse_limit = 0 if is_short else _count_doublings(state, mixture, k, PROPOSAL_ROW, beta)
        is_reversible = doublings <= reverse_limit
        log_ratio += np.log((limit + 1) / (reverse_limit + 1)) if is_reversible else -np.inf
    is_accepted = apply_metropolis_test(state, row, log_ratio)
    if is_accepted:
        buffer.counts[COMMITTED] = buffer.counts[PENDING]
    if is_random_walk:
        record_acceptance(mixture, k, compute_acceptance(log_ratio))
    if is_short:
        return
    if row <= TARGET_ROW:
        state.counters[MOVE_COUNT] += 1
        state.counters[ACCEPTANCE_SUM] += compute_acceptance(log_ratio)
        state.counters[STEP_SIZE] = mixture.step[k]
        if is_accepted:
            state.counters[KINETIC_ENERGY] = final


@jit_function
def apply_kernels(state: State, mixture: Mixture, row: int, beta: float, is_forward: bool) -> None:
    """Apply each kernel plugin to `row`, in table order if `is_forward` and else in reverse."""
    count = len(state.kernel_table)
    for n in range(count):
        index = n if is_forward else count - 1 - n
        call_plugin(state.kernel_table, index, (state, mixture, row, beta))


@jit_function
def apply_local_moves(
    state: State,
    mixture: Mixture,
    buffer: TrajectoryBuffer,
    row: int,
    beta: float,
    first: int,
    last: int,
    move_count: int,
) -> None:
    """Apply `move_count` reversible moves to `row` at inverse temperature `beta`.

    Each move uses a component in range(`first`, `last`). The kernels and the continuous move are
    reversible and their order is reversed at random, so their composition is reversible.
    """
    has_kernels, rate = len(state.kernel_table) > 0, mixture.short_step_rate
    for _ in range(move_count):
        is_forward = has_kernels and state.rng.random() < 0.5
        if is_forward:
            apply_kernels(state, mixture, row, beta, is_forward)
        if state.gradient.shape[1] > 0:
            # `short_index` is 0 or 1 with equal probability, or at least 2 for no short step.
            short_index = 2 * state.rng.random() // rate if rate else 2.0
            for index in range(1 + (short_index < 2)):
                is_short = index == short_index
                _move_continuous(state, mixture, buffer, row, beta, first, last, is_short)
        if has_kernels and not is_forward:
            apply_kernels(state, mixture, row, beta, is_forward)
