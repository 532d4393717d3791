"""Gradient-free moves that are reversible for a fitted Student-t, mixed with a random walk."""

from math import lgamma

import numpy as np

from pymc_vb.core.compiled import ZERO, Float, Indices, Struct, Vector, jit_function, jit_helper
from pymc_vb.core.components import (
    Mixture,
    compute_dot,
    record_acceptance,
    whiten_row,
    write_displacement,
)
from pymc_vb.core.local_moves import apply_kernels
from pymc_vb.core.metric import INVERSE_ROOT
from pymc_vb.core.state import (
    PROPOSAL_ROW,
    TARGET_ROW,
    State,
    compute_acceptance,
    copy_row,
    evaluate_row,
)
from pymc_vb.metropolis.axes import apply_axis_move, is_in_period, wrap_current_angles
from pymc_vb.metropolis.walk import (
    WHITENED_CURRENT,
    WHITENED_PROPOSAL,
    WHITENED_STEP,
    RandomWalk,
    compute_log_hastings,
    compute_walk_logp,
    propose_walk,
    resolve_proposal,
)


class MoveWeights(Struct):
    """The fractions of transitions that are discrete sweeps and axis moves.

    Other transitions mix the random walk with a Student-t of `df` degrees of freedom. Entries in
    `angles` are restricted to within π of the Student-t's centre.
    """

    sweep_fraction: Float
    axis_fraction: Float
    df: Float
    angles: Indices

    def __init__(self, sweeps: float, axes: float, df: float, angles: Indices) -> None:
        self.sweep_fraction, self.axis_fraction, self.df, self.angles = sweeps, axes, df, angles
        self.pack_fields()


@jit_helper
def _compute_log_q(origin: Vector, destination: Vector, pcn_step: float, df: float) -> float:
    """Return log q(`origin`, `destination`) in whitened coordinates, without the gamma terms."""
    d, correlation = origin.size, np.sqrt(1 - pcn_step**2)
    width, distance = pcn_step**2 * (df + compute_dot(origin, origin)), 0.0
    for i in range(d):
        distance += (destination[i] - correlation * origin[i]) ** 2
    return -0.5 * d * np.log(np.pi * width) - (0.5 * df + d) * np.log1p(distance / width)


@jit_helper
def _has_same_discrete(state: State) -> bool:
    for j in range(state.gradient.shape[1], state.position.shape[1]):
        if state.position[PROPOSAL_ROW, j] != state.position[TARGET_ROW, j]:
            return False
    return True


@jit_function
def apply_pcn_moves(
    state: State, mixture: Mixture, walk: RandomWalk, weights: MoveWeights, n: int
) -> None:
    """Apply `n` transitions, each of a type drawn with the probabilities in `weights`.

    The main proposal is the t-preconditioned Crank-Nicolson move (Grumitt, Karamanis and Seljak,
    2024), which leaves the component's Student-t invariant. Component 1 has the pCN step size,
    which gives a random walk near 0 and independent draws at 1. Component 0 has the metric and
    the random walk's step size.
    """
    rng = state.rng
    current, proposed = state.work[WHITENED_CURRENT], state.work[WHITENED_PROPOSAL]
    whitened = state.work[WHITENED_STEP]
    d, df, is_stale = current.size, weights.df, True
    constant = lgamma(0.5 * df + d) - lgamma(0.5 * (df + d))
    for _ in range(n):
        kind = rng.random()
        if kind < weights.sweep_fraction:
            apply_kernels(state, mixture, TARGET_ROW, 1.0, rng.random() < 0.5)
            is_stale = True  # a kernel may move the continuous coordinates too
            continue
        if kind < weights.sweep_fraction + weights.axis_fraction:
            is_stale = apply_axis_move(state, mixture, weights.angles) or is_stale
            continue
        if is_stale:
            wrap_current_angles(state, mixture, weights.angles)
            whiten_row(state, mixture, ZERO, TARGET_ROW, INVERSE_ROOT, current)
            is_stale = False
        is_walk, pcn_step = d == 0 or rng.random() < walk.weight, mixture.step[1]
        if is_walk:
            propose_walk(state, mixture, walk, whitened)
        else:
            rate = 0.5 * (df + compute_dot(current, current))
            variance = rate / rng.standard_gamma(0.5 * (df + d))
            noise, contraction = pcn_step * np.sqrt(variance), np.sqrt(1 - pcn_step**2) - 1
            for i in range(d):
                whitened[i] = contraction * current[i] + noise * rng.standard_normal()
            copy_row(state, TARGET_ROW, PROPOSAL_ROW)
            write_displacement(
                state, mixture, ZERO, state.position[TARGET_ROW], whitened, PROPOSAL_ROW
            )
        for i in range(d):
            proposed[i] = current[i] + whitened[i]

        log_ratio = -np.inf
        if is_in_period(state, mixture, weights.angles):
            log_ratio = evaluate_row(state, PROPOSAL_ROW) - state.logp[TARGET_ROW]
        if d > 0 and _has_same_discrete(state):  # else only the walk has positive density
            log_ratio += compute_log_hastings(
                walk,
                compute_walk_logp(state, mixture, walk, whitened) - constant,
                _compute_log_q(current, proposed, pcn_step, df),
                _compute_log_q(proposed, current, pcn_step, df),
            )
        if resolve_proposal(state, log_ratio):
            for i in range(d):
                current[i] = proposed[i]
        record_acceptance(mixture, int(not is_walk), compute_acceptance(log_ratio))
