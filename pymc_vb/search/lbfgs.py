"""L-BFGS maximisation (Liu and Nocedal, 1989) in the whitened coordinates of a component."""

import numpy as np

from pymc_vb.core.compiled import ZERO, Matrix, Vector, jit_function, jit_inline
from pymc_vb.core.components import Mixture, compute_dot, whiten_gradient, write_displacement
from pymc_vb.core.state import (
    PROPOSAL_ROW,
    SCRATCH_ROW,
    SEARCH_ROW,
    WHITENED_VECTOR,
    State,
    copy_row,
    evaluate_row,
)

MEMORY = 10  # stored pairs of steps and gradient differences
SPACING = 1e-4  # finite-difference step in sds, which limits rounding and truncation errors

_ARMIJO = 1e-4  # fraction of the predicted gain that a step must achieve
_MAX_BACKTRACKS = 25  # per line search
_MIN_SHRINK = 0.1  # minimum factor on the step length in one backtrack
_MAX_SHRINK = 0.5  # maximum factor on the step length in one backtrack
_LINEAR_FRACTION = 0.6  # of the predicted gain, to extend a step; a parabola gives 0.5
_MAX_DOUBLINGS = 8  # of the length of an extended step
_MIN_GAIN = 1e-9  # nats; a smaller predicted gain is rounding error
_INITIAL_RADIUS = 0.5  # of the trust region, in each whitened coordinate
_RADIUS_GROWTH = 1.5  # factor on the last step
_SAMPLING_RATE = 0.25  # nats per step and dimension; draws lie 0.5 per dimension below the maximum
_MAX_STEPS_TO_TARGET = 100  # within which a lower rate must reach `target_logp`
_CONVERGING = 0.1  # maximum gain in nats, and minimum relative curvature, of a reliable step
_MIN_CURVATURE = 1e-3  # of the predicted gain; less would make the next step diverge
_EXPANSION = 4.0  # factor on the last step, where there is no curvature

# Rows of the scratch matrix after the stored pairs.
GRADIENT, DIRECTION, TRIAL, PRODUCTS, SAVED = range(2 * MEMORY, 2 * MEMORY + 5)


def create_scratch(state: State) -> Matrix:
    """Return working memory for `maximise_logp`."""
    return np.zeros((SAVED + 1, max(state.gradient.shape[1], 2 * MEMORY)))


@jit_function
def write_whitened_gradient(
    state: State, mixture: Mixture, row: int, spacing: float, out: Vector
) -> None:
    """Write the gradient at `row` to `out`, in the whitened coordinates of component 0.

    If the density has no gradient, use forward differences over `spacing`.
    """
    work = state.work[WHITENED_VECTOR]
    if state.has_gradient:
        whiten_gradient(state, mixture, ZERO, row, out)
        return
    copy_row(state, row, SCRATCH_ROW)
    for i in range(work.size):
        for j in range(work.size):
            work[j] = spacing * (i == j)
        write_displacement(state, mixture, ZERO, state.position[row], work, SCRATCH_ROW)
        difference = evaluate_row(state, SCRATCH_ROW) - state.logp[row]
        out[i] = difference / spacing if difference > -np.inf else 0.0


@jit_function
def screen_points(state: State, points: Matrix, variances: Matrix, logps: Vector) -> None:
    """Write each logp of `points` to `logps`, after a diagonal Newton step if that increases it.

    The step is `variances` times the gradient. An accepted step updates `points` in place.
    """
    for n in range(logps.size):
        for i in range(points.shape[1]):
            state.position[SEARCH_ROW, i] = points[n, i]
        logps[n] = evaluate_row(state, SEARCH_ROW)
        if state.has_gradient and variances.size and logps[n] > -np.inf:
            for i in range(variances.shape[1]):
                state.position[SEARCH_ROW, i] += variances[n, i] * state.gradient[SEARCH_ROW, i]
            if evaluate_row(state, SEARCH_ROW) > logps[n]:
                logps[n] = state.logp[SEARCH_ROW]
                for i in range(variances.shape[1]):
                    points[n, i] = state.position[SEARCH_ROW, i]


@jit_inline
def _write_direction(scratch: Matrix, d: int, pair_count: int, variance: float) -> None:
    """Write the L-BFGS search direction to `scratch[DIRECTION]`, by the two-loop recursion."""
    direction, products = scratch[DIRECTION, :d], scratch[PRODUCTS]
    for i in range(d):
        direction[i] = scratch[GRADIENT, i]
    oldest = max(pair_count - MEMORY, 0)
    for n in range(pair_count - 1, oldest - 1, -1):
        slot = n % MEMORY
        products[MEMORY + slot] = coefficient = (
            compute_dot(direction, scratch[slot]) / products[slot]
        )
        for i in range(d):
            direction[i] -= coefficient * scratch[MEMORY + slot, i]
    for i in range(d):
        direction[i] *= variance
    for n in range(oldest, pair_count):
        slot = n % MEMORY
        projection = compute_dot(direction, scratch[MEMORY + slot]) / products[slot]
        coefficient = products[MEMORY + slot] - projection
        for i in range(d):
            direction[i] += coefficient * scratch[slot, i]


@jit_function
def maximise_logp(
    state: State,
    mixture: Mixture,
    scratch: Matrix,
    iterations: int,
    tolerance: float,
    target_logp: float,
    sampling_start: Vector,
    resume: bool,
) -> float:
    """Maximise SEARCH_ROW until the predicted gain is below `tolerance`, and return that gain.

    `sampling_start` receives the position at which progress first slowed to the rate of sampling,
    since a hierarchical model's maximum may have negligible mass. An infinite `tolerance` stops
    there. Below `target_logp`, a rate that reaches it within _MAX_STEPS_TO_TARGET steps is
    sufficient. `resume` reuses the L-BFGS history in `scratch`.
    """
    d = state.gradient.shape[1]
    gradient, direction, trial = scratch[GRADIENT, :d], scratch[DIRECTION, :d], scratch[TRIAL, :d]
    saved = scratch[SAVED]
    if not resume:
        write_whitened_gradient(state, mixture, SEARCH_ROW, SPACING, gradient)
        saved[0], saved[1], saved[2] = min(1.0, np.sqrt(d / compute_dot(gradient, gradient))), 0, 0
    variance, pair_count, is_reliable = saved[0], int(saved[1]), saved[2] > 0
    slow_count, remaining, is_start_set = 0, np.inf, False
    radius = _INITIAL_RADIUS if target_logp == -np.inf and tolerance == np.inf else np.inf
    for _ in range(iterations):
        if not is_start_set:
            for i in range(sampling_start.size):
                sampling_start[i] = state.position[SEARCH_ROW, i]
        # Above the best draws, fast progress may indicate a funnel's neck and not a better mode.
        is_start_set = is_start_set or state.logp[SEARCH_ROW] > target_logp > -np.inf
        _write_direction(scratch, d, pair_count, variance)
        predicted = compute_dot(direction, gradient)
        remaining = 0.5 * max(predicted, variance * compute_dot(gradient, gradient))
        is_start_set = is_start_set or (slow_count >= 2 and predicted < d)
        has_converged = is_reliable and remaining < tolerance
        if (is_start_set if tolerance == np.inf else has_converged) or predicted <= 0:
            break

        # A long first step can reach a plateau where a chain mixes slowly, such as a scale near
        # zero. The trust radius therefore grows gradually.
        max_entry = 0.0
        for i in range(d):
            max_entry = max(max_entry, abs(direction[i]))
        length, gain = min(1.0, radius / max_entry), -np.inf
        copy_row(state, SEARCH_ROW, PROPOSAL_ROW)
        for _ in range(_MAX_BACKTRACKS):
            for i in range(d):
                trial[i] = length * direction[i]
            write_displacement(
                state, mixture, ZERO, state.position[SEARCH_ROW], trial, PROPOSAL_ROW
            )
            gain = evaluate_row(state, PROPOSAL_ROW) - state.logp[SEARCH_ROW]
            if gain >= _ARMIJO * length * predicted or not predicted > _MIN_GAIN:
                break
            shrink = 0.5 * length * predicted / (length * predicted - gain)
            length *= min(max(shrink, _MIN_SHRINK), _MAX_SHRINK)
        if not gain > 0:
            break
        # If a gradient costs d evaluations, extending the line search is relatively inexpensive.
        is_linear = gain > _LINEAR_FRACTION * length * predicted
        can_extend = is_linear and not state.has_gradient and radius == np.inf
        for _ in range(_MAX_DOUBLINGS if can_extend else 0):
            for i in range(d):
                trial[i] = 2 * length * direction[i]
            copy_row(state, SEARCH_ROW, SCRATCH_ROW)
            write_displacement(state, mixture, ZERO, state.position[SEARCH_ROW], trial, SCRATCH_ROW)
            if not evaluate_row(state, SCRATCH_ROW) - state.logp[SEARCH_ROW] > gain:
                break
            length, gain = 2 * length, state.logp[SCRATCH_ROW] - state.logp[SEARCH_ROW]
            copy_row(state, SCRATCH_ROW, PROPOSAL_ROW)
        for i in range(d):
            trial[i] = length * direction[i]
        copy_row(state, PROPOSAL_ROW, SEARCH_ROW)
        if radius < np.inf:
            radius = max(_INITIAL_RADIUS, _RADIUS_GROWTH * length * max_entry)
        deficit = target_logp - state.logp[SEARCH_ROW]
        required = deficit / _MAX_STEPS_TO_TARGET if deficit > 0 else np.inf
        slow_count = slow_count + 1 if gain < min(_SAMPLING_RATE * d, required) else 0

        spacing = SPACING * min(np.sqrt(variance), 1.0)
        write_whitened_gradient(state, mixture, SEARCH_ROW, spacing, direction)
        for i in range(d):
            gradient[i], direction[i] = direction[i], gradient[i] - direction[i]
        curvature = compute_dot(trial, direction)
        # Curvature measured far from the maximum does not predict the remaining gain.
        is_reliable = gain < _CONVERGING and curvature > _CONVERGING * length * predicted
        if curvature > _MIN_CURVATURE * length * predicted:
            slot = pair_count % MEMORY
            for i in range(d):
                scratch[slot, i], scratch[MEMORY + slot, i] = trial[i], direction[i]
            scratch[PRODUCTS, slot] = curvature
            variance = curvature / compute_dot(direction, direction)
            pair_count += 1
        else:  # the gradient did not decrease, so lengthen the step
            ratio = compute_dot(trial, trial) / compute_dot(gradient, gradient)
            variance, pair_count = _EXPANSION * np.sqrt(ratio), 0
    saved[0], saved[1], saved[2] = variance, pair_count, is_reliable
    if pair_count == 0:  # with no curvature, as at a boundary, convergence needs a zero gradient
        remaining = max(remaining, 0.5 * compute_dot(gradient, gradient))
    return remaining
