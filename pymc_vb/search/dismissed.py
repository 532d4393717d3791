"""Sampling tests of the maxima whose Laplace approximations have negligible mass.

The maximum of a centred hierarchical model is in the neck of its funnel, where the Laplace
approximation's underestimate of the log mass is unbounded.
"""

from dataclasses import replace

import numpy as np

from pymc_vb.adaptation.context import REFINEMENTS, WarmupContext
from pymc_vb.core.local_moves import apply_local_moves
from pymc_vb.core.progress import Progress
from pymc_vb.core.state import SEARCH_ROW
from pymc_vb.search.mode import Mode
from pymc_vb.search.mode_set import ModeSet

_MOVE_COUNT = 32  # from the maximum; a chain leaves the neck of a funnel by diffusion
_KEPT_COUNT = 6  # final positions, stored as the draws of a new candidate
_MAX_TESTED_COUNT = 16  # maxima, by decreasing visit count; a funnel has a large basin
_MIN_VISIT_COUNT = 2  # visits required to test a maximum


def list_dismissed_maxima(known: ModeSet) -> list[int]:
    """Return the indices of the most visited negligible Laplace candidates in `known`."""
    visit_counts, relevant = known.visit_counts.sum(1), set(known.list_relevant_modes())
    indices = [
        k
        for k, mode in enumerate(known.modes)
        if mode.is_laplace and k not in relevant and visit_counts[k] >= _MIN_VISIT_COUNT
    ]
    return sorted(indices, key=lambda k: -visit_counts[k])[:_MAX_TESTED_COUNT]


def sample_dismissed_maximum(
    context: WarmupContext, known: ModeSet, k: int
) -> Progress[Mode | None]:
    """Return a new candidate from a chain at maximum `k`, or None if its mass is negligible.

    The mean of log(posterior / component) over posterior draws is an upper bound on the log mass.
    A chain that enters another mode shows that the maximum is part of that mode.
    """
    yield None
    state, mode, d = context.state, known.modes[k], context.dimension
    component = replace(mode.component, refinements=REFINEMENTS)
    mixture, position = context.create_mixture([component]), mode.draws[0]
    positions, logps = np.empty((_MOVE_COUNT, position.size)), np.empty(_MOVE_COUNT)
    for index in range(_MOVE_COUNT):
        state.set_position(SEARCH_ROW, position)
        apply_local_moves(state, mixture, context.empty_buffer, SEARCH_ROW, 1.0, 0, 1, 1)
        position = mode.unwrap_angles(state.position[SEARCH_ROW].copy(), state.angles)
        positions[index], logps[index] = position, state.logp[SEARCH_ROW]
        if known.assign_point(context, position, logps[index], lambda j: j != k) is not None:
            return None
    positions, logps = positions[-_KEPT_COUNT:], logps[-_KEPT_COUNT:]
    upper = np.mean(logps - [mode.compute_component_logp(context, x) for x in positions]).item()
    if upper < known.get_min_log_mass():
        return None
    component = replace(mode.component, centre=positions[:, :d].mean(0))
    candidate = Mode(component, positions, logps, mode.log_mass, upper - mode.log_mass)
    candidate.measure_extent(context)
    return candidate
