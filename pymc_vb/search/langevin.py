"""Unadjusted Langevin dynamics that adapt a scale for each coordinate.

If n latent values are overdispersed by a fraction ε, the gradient of their log scale is biased by
n ε, which can remove a mode's basin. A thermostat and a decaying learning rate keep ε near 1%.
"""

import numpy as np

from pymc_vb.core.compiled import ZERO, Matrix, Vector, jit_function, jit_inline
from pymc_vb.core.components import Mixture, compute_dot, write_displacement
from pymc_vb.core.state import PROPOSAL_ROW, SEARCH_ROW, State, copy_row, evaluate_row
from pymc_vb.search.lbfgs import SPACING, write_whitened_gradient

# Rows of `buffer`. The first three persist between calls.
SCALE, VELOCITY, MEAN_CHANGE, GRADIENT, NEXT_GRADIENT, MOVE = range(6)

_STEP_SIZE = 0.4  # in scales: a fifth of the stability limit
_PERSISTENCE = 0.93  # velocity retained per step: low enough to converge, high enough for ridges
_MAX_SPEED = 4.0  # standard deviations, which bounds the effect of a large gradient
_MAX_LEARNING_RATE = 0.1  # relative growth of a scale per step
_MIN_LEARNING_RATE = 0.01  # at equilibrium, where a position-dependent scale adds bias
_AVERAGING_RATE = 0.05  # per step, of MEAN_CHANGE, which then covers one oscillation
_MIN_SCALE_FACTOR = 0.3  # per step, so that a scale can decrease quickly
_REJECTION_FACTOR = 0.6  # multiplies every scale after a rejection


@jit_function
def apply_langevin_steps(state: State, mixture: Mixture, buffer: Matrix, n: int) -> None:
    """Apply `n` BAOAB steps to SEARCH_ROW in the whitened coordinates of component 0.

    Only a decrease in logp that the gradients do not predict, as at a boundary, has a Metropolis
    test.
    """
    scale, velocity, move = buffer[SCALE], buffer[VELOCITY], buffer[MOVE]
    gradient, next_gradient = buffer[GRADIENT], buffer[NEXT_GRADIENT]
    write_whitened_gradient(state, mixture, SEARCH_ROW, SPACING, gradient)
    copy_row(state, SEARCH_ROW, PROPOSAL_ROW)
    for _ in range(n):
        for i in range(scale.size):
            kicked = velocity[i] + _STEP_SIZE * scale[i] * gradient[i]
            move[i] = velocity[i] = min(max(kicked, -_MAX_SPEED), _MAX_SPEED)
        _refresh_velocity(state, velocity)
        for i in range(scale.size):
            move[i] = scale[i] * _STEP_SIZE * (move[i] + velocity[i]) / 2
        write_displacement(state, mixture, ZERO, state.position[SEARCH_ROW], move, PROPOSAL_ROW)
        residual = evaluate_row(state, PROPOSAL_ROW) - state.logp[SEARCH_ROW]
        if residual > -np.inf:
            write_whitened_gradient(state, mixture, PROPOSAL_ROW, SPACING, next_gradient)
            for i in range(scale.size):
                residual -= min(gradient[i] * move[i], next_gradient[i] * move[i])
        if residual > -state.rng.standard_exponential():
            _adapt_scales(scale, buffer[MEAN_CHANGE], gradient, next_gradient)
            copy_row(state, PROPOSAL_ROW, SEARCH_ROW)
        else:
            for i in range(scale.size):
                scale[i] *= _REJECTION_FACTOR
                velocity[i] = buffer[MEAN_CHANGE, i] = 0.0


@jit_inline
def _refresh_velocity(state: State, velocity: Vector) -> None:
    """Add noise to `velocity`, and redraw its norm to remove the integrator's energy error."""
    noise_sd = np.sqrt(1 - _PERSISTENCE**2)
    for i in range(velocity.size):
        velocity[i] = _PERSISTENCE * velocity[i] + noise_sd * state.rng.standard_normal()
    squared_norm = 2 * state.rng.standard_gamma(velocity.size / 2)
    factor = np.sqrt(squared_norm / compute_dot(velocity, velocity))
    for i in range(velocity.size):
        velocity[i] *= factor


@jit_inline
def _adapt_scales(scale: Vector, mean_change: Vector, gradient: Vector, updated: Vector) -> None:
    """Adapt `scale` to the change from `gradient` to `updated`, then set `gradient` to `updated`.

    The target is a scaled change of one step size. The metric can be wrong by orders of magnitude
    outside a mode, so the learning rate increases with the distance of `mean_change` from 1.
    """
    for i in range(scale.size):
        change = abs(updated[i] - gradient[i]) * scale[i] / _STEP_SIZE
        rate = max(_MAX_LEARNING_RATE * (1 - mean_change[i]) ** 4, _MIN_LEARNING_RATE)
        scale[i] *= max(1 + rate * (1 - change), _MIN_SCALE_FACTOR)
        mean_change[i] = min(mean_change[i] + _AVERAGING_RATE * (change - mean_change[i]), 2.0)
        gradient[i] = updated[i]
