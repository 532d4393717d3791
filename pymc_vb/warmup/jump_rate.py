"""Measuring the rate at which jumps alone mix the modes."""

import numpy as np

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.core.compiled import Flags, Vector
from pymc_vb.core.jumps import apply_jump
from pymc_vb.core.progress import Progress
from pymc_vb.core.state import TARGET_ROW
from pymc_vb.parallel.tasks import TaskRunner
from pymc_vb.search.result import ModeSearchResult
from pymc_vb.warmup.ladder import build_jump_schedule, get_weighted_components

_ATTEMPT_COUNT = 500  # jumps from each mode, of which a few are accepted at the lowest useful rate


def measure_jump_rate(
    tasks: TaskRunner, result: ModeSearchResult, is_relevant: Flags
) -> Progress[float]:
    """Return the spectral gap of one jump, as a chain on the labels that are `is_relevant`."""
    tasks.config, labels = result.config, np.flatnonzero(is_relevant).tolist()
    rows = yield from tasks.run_jobs(_sample_destinations, [(result, label) for label in labels])
    matrix = np.array(rows)[:, is_relevant]
    matrix += np.diag(1 - matrix.sum(1))  # a jump to any other label counts as a rejection
    return float(1 - np.sort(np.linalg.eigvals(matrix).real)[-2])


def _sample_destinations(
    context: WarmupContext, result: ModeSearchResult, label: int
) -> Progress[Vector]:
    """Return the fraction of jumps from the draws of `label`'s main component to each label."""
    yield None
    state, modes, counts = context.state, result.modes, np.zeros(len(result.visit_counts))
    schedule = build_jump_schedule(context, get_weighted_components(result))
    draws = next(mode.draws for mode in modes if mode.label == label)
    for index in range(_ATTEMPT_COUNT):
        state.set_angle_centres(result.angle_centres, draws[index % len(draws)])
        start = state.position[TARGET_ROW].copy()
        apply_jump(state, schedule.mixture, TARGET_ROW, 1.0, 0, len(modes))
        has_moved = (state.position[TARGET_ROW] != start).any()
        counts[modes[schedule.find_component(state)].label if has_moved else label] += 1
    return counts / _ATTEMPT_COUNT
