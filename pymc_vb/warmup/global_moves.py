"""Choosing the moves between modes: jumps alone, reflections, or a ladder with its reference."""

import numpy as np
from scipy import special

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.core.compiled import Flags, Indices
from pymc_vb.core.progress import Progress
from pymc_vb.core.schedule import Schedule
from pymc_vb.parallel.tasks import TaskRunner
from pymc_vb.search.mode import BOUND_MARGIN
from pymc_vb.search.result import FAIR_OVERLAP, POOR_OVERLAP, RELEVANT_FRACTION, ModeSearchResult
from pymc_vb.search.symmetries import find_symmetries
from pymc_vb.warmup.jump_rate import measure_jump_rate
from pymc_vb.warmup.ladder import TemperingPath, tune_ladder
from pymc_vb.warmup.top_temperature import adapt_top_temperature

_MIN_JUMP_RATE = 0.01  # spectral gap of a jump, at which a ladder is about equally efficient
_MIN_VISIT_COUNT = 3  # fewer visits may be unconverged searches, with inflated upper bounds


def choose_global_moves(
    context: WarmupContext, result: ModeSearchResult, schedule: Schedule
) -> Progress[Schedule]:
    """Return `schedule`, with reflections or a ladder added if jumps alone would mix slowly."""
    symmetries, orbits = schedule.symmetries, None
    if _may_need_reflections(context, result):
        symmetries, orbits = find_symmetries(context, result)
    if reference := _choose_reference(context, result, orbits):
        path, max_temperature = (
            TemperingPath(context, result, reference),
            context.settings.top_temperature,
        )
        if max_temperature is None and reference == "flat":
            max_temperature = yield from adapt_top_temperature(path, result)
        if max_temperature == 1:
            schedule = path.build_schedule(np.ones(1))
        else:
            schedule = yield from tune_ladder(path, max_temperature or np.inf)
    schedule.symmetries = symmetries
    return schedule


def update_jump_rate(
    context: WarmupContext, tasks: TaskRunner, result: ModeSearchResult
) -> Progress[None]:
    """Measure `result.jump_rate` if a low overlap would otherwise select a ladder.

    Two modes that have a similar shape accept jumps although their components fit them poorly.
    """
    if _choose_reference(context, result) == "modes" and _has_slow_jumps(result):
        is_relevant = _find_relevant_orbits(result, np.arange(len(result.visit_counts)))
        result.jump_rate = yield from measure_jump_rate(tasks, result, is_relevant)


def needs_only_jumps(context: WarmupContext, result: ModeSearchResult) -> bool:
    """Return whether `result` needs neither a ladder nor reflections."""
    return not (_choose_reference(context, result) or _may_need_reflections(context, result))


def _choose_reference(
    context: WarmupContext, result: ModeSearchResult, orbits: Indices | None = None
) -> str | None:
    """Return the reference type for a ladder on `result`, or None if no ladder is needed.

    Labels with the same entry in `orbits` are already connected by reflections.
    """
    settings = context.settings
    if settings.reference == "flat":
        return "flat"
    if settings.top_temperature == 1:
        return None
    if not result.is_complete or (len(result.visit_counts) > 1 and context.is_conditioned):
        return "broad"
    is_requested = settings.rung_count or settings.top_temperature
    return "modes" if is_requested or _has_slow_jumps(result, orbits) else None


def _has_slow_jumps(result: ModeSearchResult, orbits: Indices | None = None) -> bool:
    """Return whether jumps between the `orbits` of `result` would cost more than a ladder."""
    return result.jump_rate < _MIN_JUMP_RATE and _compute_min_overlap(result, orbits) < POOR_OVERLAP


def _may_need_reflections(context: WarmupContext, result: ModeSearchResult) -> bool:
    """Return whether `result` is complete, with an overlap low enough to search for symmetries."""
    is_listed = _choose_reference(context, result) in (None, "modes")
    return is_listed and _compute_min_overlap(result) < FAIR_OVERLAP


def _compute_min_overlap(result: ModeSearchResult, orbits: Indices | None = None) -> float:
    """Return the minimum over relevant `orbits` of their maximum overlap, or 1 for one orbit."""
    orbits = np.arange(len(result.visit_counts)) if orbits is None else orbits
    overlaps = np.zeros(orbits.size)
    for mode in result.modes:
        overlaps[orbits[mode.label]] = max(overlaps[orbits[mode.label]], mode.overlap)
    relevant = overlaps[_find_relevant_orbits(result, orbits)]
    return float(relevant.min()) if relevant.size > 1 else 1.0


def _find_relevant_orbits(result: ModeSearchResult, orbits: Indices) -> Flags:
    """Return whether each orbit may exceed RELEVANT_FRACTION. `orbits` has each label's orbit.

    A mode with `min_visit_count` visits is relevant unless its mass has a negligible upper bound.
    """
    min_visit_count = max(RELEVANT_FRACTION * result.start_count, _MIN_VISIT_COUNT)
    weights, total = np.zeros(orbits.size), special.logsumexp([m.log_mass for m in result.modes])
    for mode in result.modes:
        log_mass = mode.log_mass + mode.uncertainty
        if result.visit_counts[mode.label] >= min_visit_count:
            log_mass = max(log_mass, mode.bounds[1] - BOUND_MARGIN)
        weights[orbits[mode.label]] += np.exp(min(log_mass - total, 0))
    return weights > RELEVANT_FRACTION
