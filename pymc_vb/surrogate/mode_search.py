"""The mode search on an expensive density, which fits an emulator incrementally."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.core.compiled import Matrix, Vector
from pymc_vb.core.metric import Metric
from pymc_vb.core.progress import Progress, RoundStart
from pymc_vb.parallel.tasks import TaskRunner
from pymc_vb.search.assignment import NEGLIGIBLE_INDEX
from pymc_vb.search.mode_set import NEGLIGIBLE_NATS
from pymc_vb.search.search import (
    BUDGET_FACTOR,
    FIRST_ROUND_SIZE,
    MAX_UNRESOLVED_FRACTION,
    MIN_START_COUNT,
    RUGGED_FRACTION,
)
from pymc_vb.search.starts import StartGenerator, draw_crossovers
from pymc_vb.surrogate.design_points import count_trial_evals, evaluate_logps
from pymc_vb.surrogate.local_maxima import build_symmetric_images, count_width_evals, measure_widths
from pymc_vb.surrogate.local_model import get_design_size
from pymc_vb.surrogate.model_set import (
    BATCH_TASK_COUNT,
    CONVERGED_STREAK,
    MAX_MODEL_COUNT,
    LocalModelSet,
)
from pymc_vb.surrogate.optimiser_paths import (
    MAX_STEP_OVERHEAD,
    PREDICTION_TOLERANCE,
    OptimiserPath,
    PathSet,
    SearchInputs,
    match_maximum,
    run_local_searches,
)

_MAX_START_SCALE = 30.0  # times the prior's width
_MASS_MARGIN = 6.0  # nats that correlations may add to a log mass
_MASS_MARGIN_SLOPE = 1.5  # further nats for each dimension
_INTERIM_ROUNDS = 3  # of refinement, between rounds of local searches
_MAX_FINAL_ROUNDS = 30  # of refinement, after the search
_INITIAL_FRACTION = 0.4  # budget fraction available up to the searches from the initial points
_DISPERSED_FRACTION = 0.8  # cumulative budget fraction, up to the dispersed starts
_DERIVED_FRACTION = 0.85  # cumulative budget fraction, up to the starts derived from known maxima
_DISPERSED_RATIO = 10  # dispersed starts for each derived start
_CROSSOVER_COUNT = 4  # crossovers evaluated for each derived start
_MAX_DERIVED_ROUNDS = 4  # rounds of derived starts, which stop when a round finds no mode
_TYPICAL_STEP_COUNT = 12  # optimiser steps in a local search
_BREAK_EVEN_EVALS = 8000  # of refinement, if it halves the evaluations in a default run's draws
_MIN_STEP_COUNT = 20  # optimiser steps in the minimum budget
_MIN_ROUND_COUNT = 3  # refinement rounds in the minimum budget


class LocalMaximum(NamedTuple):
    """The end point of a local search."""

    position: Vector
    logp: float


def get_min_search_evals(d: int) -> int:
    """Return the evaluation count of one local search and a minimal fit in `d` dimensions."""
    start_evals = (_MIN_STEP_COUNT * (d + 2) + MAX_STEP_OVERHEAD) / _INITIAL_FRACTION
    size = get_design_size(d)
    fit_evals = size + _MIN_ROUND_COUNT * (count_trial_evals(size) + BATCH_TASK_COUNT)
    return int(max(start_evals, _INITIAL_FRACTION * start_evals + count_width_evals(d) + fit_evals))


def estimate_search_evals(d: int) -> int:
    """Return an evaluation budget for `MIN_START_COUNT` typical searches in `d` dimensions."""
    return 2 * MIN_START_COUNT * _TYPICAL_STEP_COUNT * (d + 2) + get_min_search_evals(d)


def _estimate_start_evals(d: int) -> int:
    return _TYPICAL_STEP_COUNT * (d + 2) + MAX_STEP_OVERHEAD


class SearchHistory:
    """The local `maxima`, their `visit_counts`, and a `model_set` of the non-negligible maxima.

    `start_count` counts dispersed starts, including starts that reached no maximum. `is_truncated`
    means that the minimum start count was not met, or that the budget ended a stage early.
    """

    def __init__(self, d: int) -> None:
        self.model_set, self.paths = LocalModelSet(d), PathSet.create_empty_set(d)
        self.maxima: list[LocalMaximum] = []
        self.visit_counts = np.zeros(0, np.int64)
        self.start_count, self.is_truncated = 0, False

    @property
    def is_rugged(self) -> bool:
        """Whether the maxima with one visit exceed `RUGGED_FRACTION` of `start_count`."""
        return bool((self.visit_counts == 1).sum() > RUGGED_FRACTION * self.start_count > 0)


class EmulatedModeSearch:
    """A search that extends `history`, with at most `budget` evaluations by `tasks`."""

    def __init__(
        self, context: WarmupContext, tasks: TaskRunner, history: SearchHistory, budget: float
    ) -> None:
        self._context, self._tasks, self.history, self._budget = context, tasks, history, budget
        self._model_set = history.model_set
        self._starts = StartGenerator(context.prior, context.dimension)
        self._start_evals = _estimate_start_evals(context.dimension)

    def _get_remaining_evals(self, fraction: float = 1.0) -> float:
        return fraction * self._budget - self._tasks.evals

    def run_search(self, initial_points: Sequence[Vector], min_starts: int) -> Progress[None]:
        """Search from `initial_points` and at least `min_starts` dispersed starts; fit models."""
        history, attempted, known_count = self.history, 0, len(self.history.maxima)
        for point in initial_points:
            yield from self._search_from_starts(point[None], _INITIAL_FRACTION, is_dispersed=False)
        if known_count and len(history.maxima) == known_count:
            return
        while self._is_unfinished(attempted, min_starts):
            shortfall = min_starts - history.start_count
            size = min(3 * attempted, shortfall) if shortfall > 0 else attempted // 2
            size = max(size, min(FIRST_ROUND_SIZE, min_starts))
            starts = self._starts.draw_dispersed_starts(size, _MAX_START_SCALE, self._context.rng)
            before = history.start_count
            mode_count = len({model.basin for model in self._model_set.models})
            yield RoundStart(attempted, size, min_starts, mode_count)
            yield from self._search_from_starts(starts, _DISPERSED_FRACTION, is_dispersed=True)
            attempted += size
            if self._get_remaining_evals(_DISPERSED_FRACTION) < 2 * self._start_evals or (
                history.start_count == before and self._budget < np.inf
            ):
                break
        history.is_truncated |= history.start_count < min_starts
        for _ in range(_MAX_DERIVED_ROUNDS * bool(min_starts and self._model_set.models)):
            before = len(history.maxima)
            yield from self._search_derived_starts(min_starts // _DISPERSED_RATIO)
            if all(model.basin < before for model in self._model_set.models):
                break
        for model in self._model_set.models:  # the new evaluations may change its fit
            model.pass_streak = min(model.pass_streak, CONVERGED_STREAK - 1)
        yield from self._refine_until_converged()

    def _is_unfinished(self, attempted: int, min_starts: int) -> bool:
        """Return whether `min_starts` is unmet, or maxima with one visit suggest unseen mass."""
        history = self.history
        is_full = len(self._model_set.models) >= MAX_MODEL_COUNT
        if attempted >= BUDGET_FACTOR * min_starts or is_full:
            return False
        if history.start_count < min_starts or not self._model_set.models:
            return True
        basins = [model.basin for model in self._model_set.models]
        weights = np.bincount(basins, self._model_set.weights, len(history.maxima))
        unresolved_fraction = weights[history.visit_counts == 1].sum()
        return history.is_rugged or bool(unresolved_fraction > MAX_UNRESOLVED_FRACTION)

    def _search_derived_starts(self, count: int) -> Progress[None]:
        """Search from the best `count` crossovers and symmetric images of high-mass maxima."""
        context, model_set, rng = self._context, self._model_set, self._context.rng
        count = int(min(count, self._get_remaining_evals(_DERIVED_FRACTION) / self._start_evals))
        if count <= 0:
            return
        basins = [model.basin for model in model_set.models]
        parents = rng.choice(basins, _CROSSOVER_COUNT * count, p=model_set.weights)
        positions = np.array([self.history.maxima[k].position for k in parents])
        random_points = self._starts.draw_marginal(len(positions), _MAX_START_SCALE, rng)
        crossed = draw_crossovers(positions, random_points, np.ones(context.dimension), rng)
        best = self.history.maxima[model_set.dominant_model.basin]
        mirrored = build_symmetric_images(best.position)
        points = np.vstack([crossed, rng.permutation(mirrored)[: _CROSSOVER_COUNT**2 * count]])
        parts = [(part,) for part in np.array_split(points, BATCH_TASK_COUNT)]
        logps = np.concatenate((yield from self._tasks.run_jobs(evaluate_logps, parts)))
        # A point that the emulator predicts correctly belongs to a known mode.
        errors = np.abs(logps - model_set.emulator.predict_logps(points).logps)
        logps[errors < PREDICTION_TOLERANCE] = -np.inf
        chosen = [i for i in np.argsort(-logps)[:count] if logps[i] > -np.inf]
        if chosen:
            starts = points[chosen]
            yield from self._search_from_starts(starts, _DERIVED_FRACTION, is_dispersed=False)

    def _build_inputs(self) -> SearchInputs:
        context, paths, count = self._context, self.history.paths, len(self.history.maxima)
        if not self._model_set.models:
            component = context.create_component(context.prior.origin)
            return SearchInputs(paths, None, component, -np.inf, count, self._starts.width)
        best, emulator = self._model_set.dominant_model, self._model_set.emulator
        threshold = best.log_mass - NEGLIGIBLE_NATS - self._starts.log_volume
        threshold = min(threshold, best.min_logp)
        # Use a diagonal metric, since the mode's correlations hold only near the mode.
        component = context.create_component(best.centre, Metric(best.metric.scale))
        return SearchInputs(paths, emulator, component, threshold, count, self._starts.width)

    def _search_from_starts(
        self, starts: Matrix, fraction: float, is_dispersed: bool
    ) -> Progress[None]:
        """Search from `starts` within `fraction` of the budget, and model each new maximum."""
        history, inputs = self.history, self._build_inputs()
        remaining = self._get_remaining_evals(fraction)
        # A task with too few evaluations would complete no local search.
        max_tasks = max(min(remaining / self._start_evals / 2, BATCH_TASK_COUNT), 1)
        parts = np.array_split(starts, min(int(max_tasks), len(starts)))
        jobs = [(inputs, part, remaining / len(parts)) for part in parts]
        results = yield from self._tasks.run_jobs(run_local_searches, jobs)
        merged = yield from self._tasks.run_jobs(_merge_paths, [(inputs, results)])
        history.paths, maxima, reached = merged[0]
        history.maxima += maxima
        history.visit_counts = np.append(history.visit_counts, np.zeros(len(maxima), np.int64))
        if is_dispersed:
            history.start_count += len(reached)
            basins = [basin for basin in reached if basin != NEGLIGIBLE_INDEX]
            np.add.at(history.visit_counts, basins, 1)
        for path in (path for result in results for path in result):
            self._model_set.record_evals(path.positions, path.logps)
        yield from self._create_models(range(inputs.basin_count, len(history.maxima)))
        for _ in range(_INTERIM_ROUNDS * bool(maxima and self._model_set.models)):
            remaining = self._get_remaining_evals(fraction)
            yield from self._model_set.refine_models(self._context, self._tasks, remaining)

    def _create_models(self, new: range) -> Progress[None]:
        """Measure the widths of the `new` maxima, and add a model per non-negligible maximum."""
        context, model_set, d = self._context, self._model_set, self._context.dimension
        ranked = sorted(new, key=lambda k: -self.history.maxima[k].logp)
        model_evals = count_width_evals(d) + model_set.point_count
        capacity = min(self._get_remaining_evals() / model_evals, 2 * MAX_MODEL_COUNT)
        self.history.is_truncated |= len(ranked) > capacity
        if not (ranked := ranked[: max(int(capacity), 0)]):
            return
        maxima = [self.history.maxima[k] for k in ranked]
        scale = model_set.dominant_model.metric.conditional_sd if model_set.models else np.ones(d)
        widths = yield from self._tasks.run_jobs(measure_widths, [(*m, scale) for m in maxima])
        log_masses = np.log(np.sqrt(2 * np.pi) * np.array(widths)).sum(1) + [p.logp for p in maxima]
        best = max([log_masses.max(), *(model.log_mass for model in model_set.models)])
        threshold = best - NEGLIGIBLE_NATS - (_MASS_MARGIN + _MASS_MARGIN_SLOPE * d) * (d > 1)
        chosen = [i for i in np.argsort(-log_masses) if log_masses[i] > threshold]
        chosen = chosen[: MAX_MODEL_COUNT - len(model_set.models)]
        if chosen:
            selected = {ranked[i]: (maxima[i].position, widths[i]) for i in chosen}
            yield from model_set.add_models(context, self._tasks, selected)

    def _refine_until_converged(self) -> Progress[None]:
        """Refine until all models converge, or refinement costs more evaluations than it saves."""
        model_set, before = self._model_set, self._tasks.evals
        for _ in range(_MAX_FINAL_ROUNDS if model_set.models else 0):
            stage = model_set.refine_models(self._context, self._tasks, self._get_remaining_evals())
            if not (yield from stage):
                has_pending = bool(model_set.unconverged_indices)
                self.history.is_truncated |= has_pending and not model_set.has_coverage
                return
            rate = model_set.rejection_rate
            gain = _BREAK_EVEN_EVALS * rate / (1 - rate + 1 / _MAX_FINAL_ROUNDS) * 2
            if model_set.has_coverage and self._tasks.evals - before > gain:
                return


def _merge_paths(
    context: WarmupContext, inputs: SearchInputs, results: list[list[OptimiserPath]]
) -> Progress[tuple[PathSet, list[LocalMaximum], list[int]]]:
    """Return the paths merged with `results`, the new maxima, and each local search's basin.

    Each task numbered its new basins independently, so they are renumbered.
    """
    old_count, maxima, reached = inputs.basin_count, list[LocalMaximum](), list[int]()
    for result in results:
        basin_map, first = list(range(old_count)), inputs.basin_count
        for positions, logps, local_basin in result:
            yield None
            if local_basin is None:
                others = inputs.paths.basins >= old_count
                others &= inputs.paths.basins < first
                other_inputs = inputs._replace(paths=inputs.paths.select_points(others))
                basin = match_maximum(context, other_inputs, positions[-1], logps[-1])
                if basin is None:
                    basin = inputs.basin_count
                    inputs = inputs._replace(basin_count=basin + 1)
                    maxima.append(LocalMaximum(positions[-1], logps[-1]))
                basin_map.append(basin)
            else:
                is_negligible = local_basin == NEGLIGIBLE_INDEX
                basin = NEGLIGIBLE_INDEX if is_negligible else basin_map[local_basin]
            inputs = inputs._replace(paths=inputs.paths.copy_with_path(positions, logps, basin))
            reached.append(basin)
    return inputs.paths, maxima, reached
