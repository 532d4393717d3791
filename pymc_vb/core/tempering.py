"""Moves along a temperature ladder: replica exchange and tempered transitions."""

from collections.abc import Sequence

import numpy as np

from pymc_vb.core.compiled import ONE, Indices, Struct, Vector, jit_function, jit_helper
from pymc_vb.core.components import Mixture
from pymc_vb.core.hamiltonian import TrajectoryBuffer
from pymc_vb.core.jumps import apply_jump
from pymc_vb.core.local_moves import apply_local_moves
from pymc_vb.core.mixture import compute_reference_logp, draw_reference
from pymc_vb.core.state import (
    PROPOSAL_ROW,
    SCRATCH_ROW,
    TARGET_ROW,
    State,
    apply_metropolis_test,
    compute_acceptance,
    copy_row,
)

_NO_END, _TARGET_END, _REFERENCE_END = range(3)  # the end of the ladder that a replica last reached
EXCHANGE_COUNT, ROUND_TRIP_COUNT = range(2)  # entries of `Ladder.counts`


class Ladder(Struct):
    """Inverse temperatures decreasing from 1, with the components that each rung uses.

    Rung r uses the components in range(first[r], last[r]), with `jumps[r]` jumps in a transition.
    `log_ratio` is each replica's log of posterior over reference. `swaps` sums the acceptance
    probability between a rung and the next over `attempts` exchanges.
    """

    beta: Vector
    first: Indices
    last: Indices
    jumps: Indices
    log_ratio: Vector
    swaps: Vector
    attempts: Vector
    last_end: Indices
    counts: Indices

    def __init__(self, beta: Vector, components: Sequence[range], jumps: int = 1) -> None:
        self.beta = np.array(beta, dtype=float)
        self.first = np.array([rung.start for rung in components])
        self.last = np.array([rung.stop for rung in components])
        self.jumps = np.array([jumps * (len(rung) > 1) for rung in components])
        self.log_ratio = np.zeros(len(beta))
        self.swaps, self.attempts = np.zeros((2, len(beta) - 1))
        self.last_end, self.counts = np.full(len(beta), _NO_END), np.zeros(2, np.int64)
        self.pack_fields()


@jit_helper
def _compute_swap_log_ratio(ladder: Ladder, r: int) -> float:
    return (ladder.beta[r] - ladder.beta[r + 1]) * (ladder.log_ratio[r + 1] - ladder.log_ratio[r])


@jit_helper
def _exchange_replicas(state: State, mixture: Mixture, ladder: Ladder) -> None:
    """Propose swaps between adjacent rungs of `ladder`, alternating even and odd pairs."""
    beta, log_ratio, last_end = ladder.beta, ladder.log_ratio, ladder.last_end
    for r in range(beta.size):
        row = TARGET_ROW + r
        log_ratio[r] = state.logp[row] - compute_reference_logp(state, mixture, row)
    for r in range(beta.size - 1):
        if log_ratio[r + 1] > -np.inf:  # outside the support, no rung spacing would allow a swap
            ladder.swaps[r] += compute_acceptance(_compute_swap_log_ratio(ladder, r))
            ladder.attempts[r] += 1
    for r in range(ladder.counts[EXCHANGE_COUNT] % 2, beta.size - 1, 2):
        copy_row(state, TARGET_ROW + r, SCRATCH_ROW)
        copy_row(state, TARGET_ROW + r + 1, PROPOSAL_ROW)
        if apply_metropolis_test(state, TARGET_ROW + r, _compute_swap_log_ratio(ladder, r)):
            copy_row(state, SCRATCH_ROW, TARGET_ROW + r + 1)
            log_ratio[r], log_ratio[r + 1] = log_ratio[r + 1], log_ratio[r]
            last_end[r], last_end[r + 1] = last_end[r + 1], last_end[r]
    ladder.counts[EXCHANGE_COUNT] += 1
    ladder.counts[ROUND_TRIP_COUNT] += last_end[0] == _REFERENCE_END
    last_end[0] = _TARGET_END
    if last_end[-1] == _TARGET_END:
        last_end[-1] = _REFERENCE_END


@jit_helper
def _move_replica(
    state: State,
    mixture: Mixture,
    ladder: Ladder,
    buffer: TrajectoryBuffer,
    r: int,
    row: int,
    beta: float,
) -> None:
    """Apply a reversible move to `row` at `beta`, with the components of rung `r`."""
    if beta == 0:
        draw_reference(state, mixture, row)
    else:
        apply_local_moves(state, mixture, buffer, row, beta, ladder.first[r], ladder.last[r], ONE)


@jit_function
def apply_replica_exchange(
    state: State, mixture: Mixture, ladder: Ladder, buffer: TrajectoryBuffer, count: int
) -> None:
    """Apply `count` transitions of non-reversible replica exchange (Syed et al., 2022).

    Each transition proposes swaps, then applies jumps and a local move on every rung.
    """
    for _ in range(count):
        if ladder.beta.size > 1:
            _exchange_replicas(state, mixture, ladder)
        for r in range(ladder.beta.size):
            beta = ladder.beta[r]
            for _ in range(ladder.jumps[r] if beta > 0 else 0):
                apply_jump(state, mixture, TARGET_ROW + r, beta, ladder.first[r], ladder.last[r])
            _move_replica(state, mixture, ladder, buffer, r, TARGET_ROW + r, beta)


@jit_function
def apply_tempered_transition(
    state: State, mixture: Mixture, ladder: Ladder, buffer: TrajectoryBuffer, subdivisions: int
) -> None:
    """Apply one tempered transition (Neal, 1996) along `ladder` to TARGET_ROW.

    The move stores no replicas, so it remains exact when other steps change the conditioning
    variables. Each interval between rungs is divided into `subdivisions` steps.
    """
    row, max_level = TARGET_ROW + 1, (ladder.beta.size - 1) * subdivisions
    copy_row(state, TARGET_ROW, row)
    beta, log_ratio = 1.0, 0.0
    for stage in range(1, 2 * max_level + 1):
        level = min(stage, 2 * max_level - stage)
        r = -(-level // subdivisions)
        fraction = r - level / subdivisions
        next_beta = ladder.beta[r] + fraction * (ladder.beta[max(r - 1, 0)] - ladder.beta[r])
        logp_difference = state.logp[row] - compute_reference_logp(state, mixture, row)
        log_ratio += (next_beta - beta) * logp_difference
        beta = next_beta
        if not log_ratio > -np.inf:
            return
        if level > 0:
            _move_replica(state, mixture, ladder, buffer, level // subdivisions, row, beta)
    copy_row(state, row, PROPOSAL_ROW)
    ladder.counts[ROUND_TRIP_COUNT] += apply_metropolis_test(state, TARGET_ROW, log_ratio)
