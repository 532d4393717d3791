"""The mode-finding stages of warm-up: initial fits, the shared search and per-chain searches."""

import pickle
from dataclasses import replace

import numpy as np

from pymc_vb.adaptation.config import (
    add_sorting,
    convert_positions,
    fit_kernels,
    fit_proposals,
    fit_transforms,
)
from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.adaptation.counts import tune_count_kernels
from pymc_vb.core.compiled import Matrix, Vector
from pymc_vb.core.config import SamplerConfig
from pymc_vb.core.progress import Progress, Stage, StageStart, run_to_completion
from pymc_vb.core.state import TARGET_ROW
from pymc_vb.core.transform import FitStage
from pymc_vb.parallel.tasks import SerialExecutor, TaskRunner
from pymc_vb.search.finalisation import centre_angle_windows
from pymc_vb.search.first_fit import fit_first_mode
from pymc_vb.search.local_search import can_compute_hessian
from pymc_vb.search.marginal import get_field_transform
from pymc_vb.search.mode import Mode
from pymc_vb.search.result import ModeSearchResult
from pymc_vb.search.search import ModeSearch
from pymc_vb.search.warm_start import WarmStart, rebuild_mode, refit_earlier_mode
from pymc_vb.warmup.plan import WarmupPlan
from pymc_vb.warmup.preloading import load_compiled_code

_JITTER_WIDTHS = np.geomspace(1, 1e-3, 20)  # units, decreasing from PyMC's default
_MIN_TRANSFORM_DRAWS = 50  # earlier draws, to fit a mode-specific transform
_RECHECKED_DRAW_COUNT = 200  # earlier draws, enough to detect a maximum with 2% of the mass
_TYPICAL_FIT_STEPS = 600  # yields in the first fit, for the progress estimate


def set_start_position(context: WarmupContext, origin: Vector, is_exact: bool = False) -> bool:
    """Set TARGET_ROW near `origin` or to a prior draw; return whether its log density is finite.

    Jitter avoids the saddle point at a symmetric `origin`. If `is_exact`, `origin` is tried first.
    """
    units = context.estimate_units(origin)
    for width in (*[0.0] * is_exact, *_JITTER_WIDTHS, 0.0):
        start = origin.copy()
        start[: units.size] += units * context.rng.uniform(-width, width, units.size)
        if context.state.set_position(TARGET_ROW, start) > -np.inf:
            return True
    draws = (draw for draw in context.prior.draws if np.isfinite(draw).all())
    return any(context.state.set_position(TARGET_ROW, draw) > -np.inf for draw in draws)


def find_modes(
    context: WarmupContext, tasks: TaskRunner, plan: WarmupPlan, start: Vector | None = None
) -> Progress[ModeSearchResult | None]:
    """Return the initial modes and those found by a search, or None if no start is feasible.

    Without `plan.warm_start`, the first mode is fitted from `start`, by default the initial point.
    """
    yield StageStart(Stage.FIT, _TYPICAL_FIT_STEPS)
    modes, groups = yield from _fit_initial_modes(context, tasks, plan.warm_start, start)
    if not modes:
        return None
    yield StageStart(Stage.SEARCH, 2 * plan.min_start_count + _TYPICAL_FIT_STEPS)
    search = ModeSearch(context, tasks, plan.min_start_count)
    search.add_known_modes(modes)
    result = yield from search.find_modes(_find_unassigned_draws(context, search, groups))
    field = get_field_transform(result.config)
    if field and result.is_complete and len(result.visit_counts) > len(field.marginal.centres):
        result = yield from _refit_transport(context, tasks, result)
    if plan.warm_start and not plan.min_start_count:  # inherit `warm_start.is_complete`
        result.is_complete = plan.warm_start.is_complete and (bool(groups) or result.is_complete)
        if not plan.warm_start.is_complete:
            earlier = [convert_positions(context, tasks.config, g) for g in plan.warm_start.groups]
            result.candidate_positions = np.vstack([result.candidate_positions, *earlier])
    return result


def _refit_transport(
    context: WarmupContext, tasks: TaskRunner, result: ModeSearchResult
) -> Progress[ModeSearchResult]:
    """Return `result` with the transport map refitted to all modes, unless overlap decreases."""
    context.state.set_config(result.config)
    groups = [np.array([context.state.to_model(x) for x in mode.draws]) for mode in result.modes]
    (config,) = yield from tasks.run_jobs(_fit_warm_config, [(WarmStart(groups), np.inf)])
    if not get_field_transform(config):
        return result
    tasks.config, groups = config, [convert_positions(context, config, group) for group in groups]
    fits = yield from tasks.run_jobs(refit_earlier_mode, [(groups, k) for k in range(len(groups))])
    min_overlap = min(mode.overlap for mode in result.modes)
    if len(modes := [mode for mode in fits if mode and mode.overlap >= min_overlap]) < len(fits):
        tasks.config = result.config
        return result
    for mode, previous in zip(modes, result.modes, strict=True):
        mode.label = previous.label
    centres = np.array([mode.extent.centre for mode in modes])
    return replace(result, modes=modes, candidate_positions=centres, config=config)


def _fit_initial_modes(
    context: WarmupContext, tasks: TaskRunner, warm_start: WarmStart | None, start: Vector | None
) -> Progress[tuple[list[Mode], list[Matrix]]]:
    """Set `tasks.config`, and return the initial modes and the converted `warm_start.groups`."""
    yield from tasks.run_jobs(load_compiled_code, [(False,), (True,)])
    if warm_start:
        (tasks.config,) = yield from tasks.run_jobs(_fit_warm_config, [(warm_start,)])
        groups = [convert_positions(context, tasks.config, group) for group in warm_start.groups]
        fits = yield from tasks.run_jobs(
            refit_earlier_mode, [(groups, k) for k in range(len(groups))]
        )
        if modes := [mode for mode in fits if mode]:
            return modes, groups
    tasks.config = context.initial_config
    (first,) = yield from tasks.run_jobs(_fit_cold_mode, [(start,)])
    if first is None:
        return [], []
    mode, tasks.config = first
    context.state.set_config(tasks.config)
    return [mode], []


def _fit_cold_mode(
    context: WarmupContext, start: Vector | None
) -> Progress[tuple[Mode, SamplerConfig] | None]:
    if start is None:
        if not set_start_position(context, context.prior.origin):
            return None
        start = context.state.position[TARGET_ROW].copy()
    return (yield from fit_first_mode(context, start))


def _fit_warm_config(
    context: WarmupContext, warm_start: WarmStart, draw_cost: float = 0.0
) -> Progress[SamplerConfig]:
    """Return a configuration fitted to `warm_start`, with `groups[0]` as the pilot draws."""
    yield None
    draws = warm_start.groups[0]
    config, _ = yield from tune_count_kernels(context, draws[-1])
    config = fit_transforms(context, config, draws[-1:], FitStage.AT_START)
    config = add_sorting(context, fit_proposals(context, config, draws), draws)
    labels = np.repeat(np.arange(len(warm_start.groups)), list(map(len, warm_start.groups)))
    pooled = np.concatenate(warm_start.groups)
    config = fit_transforms(context, config, pooled, FitStage.FROM_DENSITY, draw_cost, labels)
    if len(draws) <= _MIN_TRANSFORM_DRAWS:
        return config
    if len(warm_start.groups) == 1:  # a fit to one mode may distort the other modes
        for stage in (FitStage.WITH_PILOT, FitStage.AFTER_PILOT):
            config = fit_transforms(context, config, draws, stage)
    return fit_kernels(context, config, draws)


def _find_unassigned_draws(
    context: WarmupContext, search: ModeSearch, groups: list[Matrix]
) -> list[Vector]:
    """Return the draws, from a subsample of `groups`, that belong to no mode in `search.known`."""
    if not (groups and can_compute_hessian(context)):
        return []
    draws = np.concatenate(groups)
    return [
        draw
        for draw in draws[:: 1 + len(draws) // _RECHECKED_DRAW_COUNT]
        if (logp := context.state.set_position(TARGET_ROW, draw)) > -np.inf
        and search.known.assign_point(context, draw, logp) is None
    ]


def add_chain_modes(
    context: WarmupContext, shared: ModeSearchResult, start: Vector
) -> Progress[ModeSearchResult]:
    """Return `shared`, plus any new mode found from `start`, which gets the next unused label."""
    tasks = TaskRunner(context, SerialExecutor(), context.draw_entropy())
    tasks.config, search = shared.config, ModeSearch(context, tasks, 0)
    starts = list(convert_positions(context, shared.config, start[None]))
    search.add_known_modes(
        pickle.loads(pickle.dumps([replace(mode, exit_fractions={}) for mode in shared.modes]))
    )
    originals = dict(zip(search.known.modes, shared.modes, strict=True))
    found = yield from search.find_modes(starts)
    if all(mode in originals for mode in found.modes):
        return shared
    labels = {mode.label: originals[mode].label for mode in found.modes if mode in originals}
    visit_counts = list(shared.visit_counts)
    renumber_modes(found.modes, labels, visit_counts)
    for mode in originals.keys() & set(found.modes):
        mode.label = originals[mode].label
    return replace(
        shared,
        modes=found.modes,
        candidate_positions=np.vstack([shared.candidate_positions, found.candidate_positions]),
        angle_centres=found.angle_centres,
        visit_counts=visit_counts,
        config=found.config,
        transitions=0,
        jump_rate=0.0,
    )


def renumber_modes(modes: list[Mode], labels: dict[int, int], visit_counts: list[int]) -> None:
    """Relabel `modes` by `labels`, and append a zero to `visit_counts` for each new label."""
    for mode in modes:
        if mode.label not in labels:
            labels[mode.label] = len(visit_counts)
            visit_counts.append(0)
        mode.label = labels[mode.label]


def rebuild_result(context: WarmupContext, warm_start: WarmStart) -> ModeSearchResult | None:
    """Return the modes of `warm_start` without sampling, weighted by draw count, or None."""
    config = run_to_completion(_fit_warm_config(context, warm_start))
    groups = [convert_positions(context, config, group) for group in warm_start.groups]
    modes = [rebuilt[0] for group in groups if (rebuilt := rebuild_mode(context, group))]
    if not modes:
        return None
    modes.sort(key=lambda mode: -mode.log_mass)
    for label, mode in enumerate(modes):
        mode.label = label
        mode.measure_extent(context)
    centres = centre_angle_windows(modes, context.structure.angles)
    return ModeSearchResult(
        modes, np.concatenate([mode.draws for mode in modes]), centres, config, [0] * len(modes),
        is_complete=warm_start.is_complete, shared_mode_count=len(modes),
    )  # fmt: skip
