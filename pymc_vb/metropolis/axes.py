"""Single-coordinate moves, and the wrapping of angles to within π of a component's centre."""

import numpy as np

from pymc_vb.core.compiled import Indices, jit_helper
from pymc_vb.core.components import Mixture
from pymc_vb.core.mixture import draw_index
from pymc_vb.core.state import (
    OFFSET_VECTOR,
    PROPOSAL_ROW,
    TARGET_ROW,
    State,
    copy_row,
    evaluate_row,
)
from pymc_vb.metropolis.walk import resolve_proposal


@jit_helper
def _count_periods(state: State, mixture: Mixture, row: int, i: int) -> float:
    return np.rint((state.position[row, i] - mixture.centre[0, i]) / (2 * np.pi))


@jit_helper
def wrap_current_angles(state: State, mixture: Mixture, angles: Indices) -> None:
    """Shift `angles` in `TARGET_ROW` by multiples of 2π, to within π of component 0's centre."""
    for i in angles:
        state.position[TARGET_ROW, i] -= 2 * np.pi * _count_periods(state, mixture, TARGET_ROW, i)


@jit_helper
def is_in_period(state: State, mixture: Mixture, angles: Indices) -> bool:
    """Return whether the proposal's `angles` are within π of the centre of component 0."""
    is_inside = True
    for i in angles:
        is_inside = is_inside and _count_periods(state, mixture, PROPOSAL_ROW, i) == 0
    return is_inside


@jit_helper
def apply_axis_move(state: State, mixture: Mixture, angles: Indices) -> bool:
    """Move one continuous coordinate, chosen in proportion to 1 + z² for its standard score z.

    Half of the moves are independent Cauchy draws, which can leave a heavy tail in one step.
    The other half are symmetric steps of log-normal size, which are efficient for
    position-dependent scales, as in a funnel. Returns whether the move was accepted.
    """
    wrap_current_angles(state, mixture, angles)
    rng, position, weights, total = state.rng, state.position, state.work[OFFSET_VECTOR], 0.0
    for i in range(weights.size):
        z = (position[TARGET_ROW, i] - mixture.centre[0, i]) / mixture.scale[0, i]
        weights[i] = 1 + z**2
        total += weights[i]
    i, is_independent = draw_index(state, weights), rng.random() < 0.5
    centre, scale, old_weight = mixture.centre[0, i], mixture.scale[0, i], weights[i]
    copy_row(state, TARGET_ROW, PROPOSAL_ROW)
    if is_independent:
        position[PROPOSAL_ROW, i] = centre + scale * np.tan(np.pi * rng.random())
    else:
        step = scale * np.exp(2 * rng.standard_normal())
        position[PROPOSAL_ROW, i] += step if rng.random() < 0.5 else -step
    if not is_in_period(state, mixture, angles):
        return resolve_proposal(state, -np.inf)
    new_weight = 1 + ((position[PROPOSAL_ROW, i] - centre) / scale) ** 2
    hastings = (
        total / (max(total - old_weight, weights.size - 1) + new_weight) * new_weight / old_weight
    )
    if is_independent:  # the Cauchy's density is in inverse proportion to the weight
        hastings *= new_weight / old_weight
    log_ratio = evaluate_row(state, PROPOSAL_ROW) - state.logp[TARGET_ROW] + np.log(hastings)
    return resolve_proposal(state, log_ratio)
