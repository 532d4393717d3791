"""Metropolis-adjusted Langevin moves with a truncated drift."""

import numpy as np

from pymc_vb.core.compiled import ZERO, Indices, Vector, jit_function, jit_helper
from pymc_vb.core.components import (
    Mixture,
    compute_dot,
    record_acceptance,
    whiten_gradient,
    write_displacement,
)
from pymc_vb.core.state import PROPOSAL_ROW, TARGET_ROW, State, compute_acceptance, evaluate_row
from pymc_vb.metropolis.axes import apply_axis_move
from pymc_vb.metropolis.walk import (
    WHITENED_CURRENT,
    WHITENED_PROPOSAL,
    WHITENED_STEP,
    resolve_proposal,
)


@jit_helper
def _clip_gradient(state: State, mixture: Mixture, row: int, max_norm: float, out: Vector) -> None:
    """Write to `out` the whitened gradient at `row`, clipped to a norm of at most `max_norm`."""
    whiten_gradient(state, mixture, ZERO, row, out)
    norm = np.sqrt(compute_dot(out, out))
    if norm > max_norm:
        for i in range(out.size):
            out[i] *= max_norm / norm


@jit_function
def apply_langevin_moves(
    state: State, mixture: Mixture, angles: Indices, max_norm: float, axis_fraction: float, n: int
) -> None:
    """Apply `n` transitions with the proposal N(x + δ²g/2, δ²), whitened by component 0.

    g is the gradient, clipped to the norm `max_norm`: the MALTA of Roberts and Tweedie (1996).
    Each transition is an axis move instead with probability `axis_fraction`.
    """
    gradient, new_gradient = state.work[WHITENED_CURRENT], state.work[WHITENED_PROPOSAL]
    whitened = state.work[WHITENED_STEP]
    is_stale = True
    for _ in range(n):
        if axis_fraction > 0 and state.rng.random() < axis_fraction:
            is_stale = apply_axis_move(state, mixture, angles) or is_stale
            continue
        if is_stale:
            _clip_gradient(state, mixture, TARGET_ROW, max_norm, gradient)
            is_stale = False
        step, forward, backward = mixture.step[0], 0.0, 0.0
        for i in range(whitened.size):
            noise = state.rng.standard_normal()
            whitened[i] = step * (noise + 0.5 * step * gradient[i])
            forward += noise**2
        write_displacement(state, mixture, ZERO, state.position[TARGET_ROW], whitened, PROPOSAL_ROW)
        log_ratio = evaluate_row(state, PROPOSAL_ROW) - state.logp[TARGET_ROW]
        if log_ratio > -np.inf:
            _clip_gradient(state, mixture, PROPOSAL_ROW, max_norm, new_gradient)
            for i in range(whitened.size):
                backward += (whitened[i] / step + 0.5 * step * new_gradient[i]) ** 2
            log_ratio += 0.5 * (forward - backward)
        if resolve_proposal(state, log_ratio):
            for i in range(gradient.size):
                gradient[i] = new_gradient[i]
        record_acceptance(mixture, ZERO, compute_acceptance(log_ratio))
