"""Adapting TAHMC's local moves to one mode."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from pymc_vb.adaptation.context import MAX_STEPS, REFINEMENTS, WarmupContext
from pymc_vb.adaptation.histograms import fit_histograms
from pymc_vb.adaptation.metric import measure_misfit
from pymc_vb.adaptation.step_size import StepSizeAdapter
from pymc_vb.adaptation.thinning import estimate_max_autocorrelation, select_monitored_columns
from pymc_vb.adaptation.windows import AdaptiveKernel, Window
from pymc_vb.core.compiled import Cube, Matrix, Vector
from pymc_vb.core.components import Component
from pymc_vb.core.hamiltonian import COMMITTED, TrajectoryBuffer
from pymc_vb.core.local_moves import apply_local_moves
from pymc_vb.core.state import (
    ACCEPTANCE_SUM,
    FULLY_REFINED_COUNT,
    MOVE_COUNT,
    REFINED_COUNT,
    SMOOTH_ACCEPTANCE_SUM,
)

FULL_WINDOWS = (6, 6, 8, 12, 16, 24, 40, 80, 40)  # transitions; gradients allow short first windows
REFIT_WINDOWS = (12, 24, 60, 30)  # transitions, from an approximate metric
SHORT_WINDOWS = (20, 20)  # transitions, from an accurate metric or for a negligible mode
_REFERENCE_COST = 50.0  # microseconds; a less expensive model gets longer windows
_BOOST_POWER = 0.4  # of the cost ratio, which scales the windows
_MAX_BOOST = 3.0  # maximum factor on the windows
_MIN_MOVE_COUNT = 3  # in a window, to estimate a variance
_RELIABLE_COUNT = 20  # transitions or points above which a window's statistics are used
INITIAL_MAX_STEPS = 16  # in a trajectory; doubles with each later window
_REFINING_WINDOWS = 3  # last windows that refine steps; earlier metrics are too inaccurate
_MAX_ENTRIES = 4_000_000  # array entries kept for a fit
_MIN_CAPACITY = 32  # points kept for a fit, in any dimension
_BASE_CAPACITY = 2000  # points kept for a fit, plus two for each dimension
_POINTS_PER_WINDOW = 400  # target count
_POINTS_PER_MOVE = 4  # target count; the points of a trajectory are correlated
_POINTS_PER_DIMENSION = 6  # required for a dense fit
_ACCUMULATING_WINDOWS = 6  # number of final windows that accumulate points for a dense fit
_RETENTION_FACTOR = 1.5  # points in a fit, relative to the latest window's
_TRANSIENT_DISTANCE = 6.0  # standard deviations beyond which older points are dropped
_FINAL_FIT_BUDGET = 200  # transitions whose cost the last fit may add
_MIN_FIT_BUDGET = 2e3  # microseconds
_ROWS_PER_TAU = 3  # rows in one autocorrelation time of a slow chain
_MAX_RANK_RATIO = 0.6  # metric rank per trajectory, above which directions may be missing
_MAX_OBSTRUCTION = 0.3  # fraction of moves rejected at discontinuities; more limits the path
_TARGET_OBSTRUCTION = 0.55  # fraction that the limited path length aims for
_STALLED_OBSTRUCTION = 0.9  # fraction above which the chain is stalled
_MAX_PATH_GROWTH = 1.5  # square root of the factor on a limited path length
_SHORT_STEPS_PER_REFINEMENT = 4  # evaluations; a refined trajectory costs several times as many
_MAX_SHORT_STEP_RATE = 0.5  # per trajectory
_MAX_FULLY_REFINED = 0.05  # fraction of moves, above which refinement is reduced
_EXACT_MISFIT = 0.002  # below which the metric is kept; see `measure_misfit`
_NORMAL_MISFIT = 0.5  # below which the density is treated as normal
_MIN_PHASE = 0.1  # radians on a path; the gradient may be constant between boundaries

type RegionPredicate = Callable[[int], bool] | None


def scale_windows(context: WarmupContext, windows: Sequence[int]) -> list[int]:
    """Return `windows` scaled by `context.effort` and by the cost of one evaluation."""
    target = context.target
    cost_ratio = _REFERENCE_COST / (target.cost * (1 + context.kernel_evals))
    boost = context.effort * np.clip(cost_ratio**_BOOST_POWER, 1, _MAX_BOOST)
    if not target.has_gradient:  # a random walk needs about d moves to match one trajectory
        boost *= 2 + context.dimension
    return np.maximum(np.multiply(windows, boost).astype(int), _MIN_MOVE_COUNT).tolist()


class HamiltonianKernel(AdaptiveKernel):
    """Local moves of `row` by `component`, which is refitted after each window.

    A move is reverted unless `is_allowed(row)`. Fits include `earlier_points`, the positions and
    gradients of an earlier run. Slow mixing extends a window up to `window_budget` microseconds,
    unless `can_stop(points)`, as when the points suffice to fit a transform.
    """

    def __init__(
        self,
        context: WarmupContext,
        row: int,
        component: Component,
        is_allowed: RegionPredicate = None,
        earlier_points: Cube | None = None,
        max_steps: int = MAX_STEPS,
        window_budget: float = 0.0,
        can_stop: Callable[[Cube], bool] | None = None,
    ) -> None:
        self.context, self.row, self.component = context, row, replace(component)
        self._is_allowed, self._earlier_points = is_allowed, earlier_points
        self._max_steps = max_steps
        self._kept, self._is_smooth, self._move_count = np.zeros((2, 0, context.dimension)), True, 0
        self._window_budget, self._tau, self._move_cost = window_budget, 1.0, np.inf
        self._can_stop, self._is_truncated, self._refined_fraction = can_stop, False, 0.0
        self.evals_per_draw, self._last_evals, self._visited = 0.0, 0.0, list[Matrix]()
        d = max(context.dimension, 1)
        self._capacity = max(min(_MAX_ENTRIES // d, _BASE_CAPACITY + 2 * d), _MIN_CAPACITY)

    def begin_window(
        self, length: int, index: int, remaining: int
    ) -> tuple[int, int, StepSizeAdapter]:
        """Create the mixture and buffer; return the row count, thinning and step size adapter."""
        context, thinning = self.context, -(-length // self._capacity)
        self.component.refinements = REFINEMENTS if remaining < _REFINING_WINDOWS else 0
        steps = min(max(MAX_STEPS >> remaining, INITIAL_MAX_STEPS), self._max_steps)
        self._mixture = context.create_mixture([self.component], max_steps=steps)
        max_per_move = max(_POINTS_PER_MOVE, _POINTS_PER_WINDOW // length)
        per_move = np.clip(self._capacity // length, 1, max_per_move)
        max_spacing = self._window_budget / (length * self._move_cost)
        self._spacing = max(int(min(self._tau / _ROWS_PER_TAU, max_spacing)), 1)
        if self._spacing > 1 and self._can_stop:
            self._is_truncated, self._can_stop = self._can_stop(self._kept), None
        if self._is_truncated:
            length, thinning, self._spacing = min(length, 2 * _RELIABLE_COUNT), 1, 1
        self._buffer = TrajectoryBuffer(
            context.state, min(length, self._capacity) * (remaining > 0), int(per_move)
        )
        self._initial_counters, self._initial_evals = context.state.counters.copy(), context.evals
        adapter = context.create_adapter(self._mixture)
        return -(-length // thinning), thinning * self._spacing, adapter

    def advance_window(self, window: Window, row: int) -> None:
        """Apply `window.thinning` transitions, and revert them if `is_allowed` returns False."""
        state, buffer = self.context.state, self._buffer
        count, before = buffer.counts[COMMITTED], state.position[self.row].copy()
        recorded = window.thinning // self._spacing
        if recorded < window.thinning:
            empty, unrecorded = self.context.empty_buffer, window.thinning - recorded
            apply_local_moves(state, self._mixture, empty, self.row, 1.0, 0, 1, unrecorded)
        apply_local_moves(state, self._mixture, buffer, self.row, 1.0, 0, 1, recorded)
        if self._is_allowed and not self._is_allowed(self.row):
            buffer.counts[COMMITTED] = count
            state.set_position(self.row, before)

    def end_window(self, window: Window) -> int:
        """Refit to `window`; return an extra window's length if the rank may be too low, or 0."""
        context, before, n = self.context, self.component, window.transitions
        counters = context.state.counters - self._initial_counters
        self._move_count += n
        is_final = window.remaining <= _REFINING_WINDOWS
        if self._window_budget and is_final and len(window.draws) > _RELIABLE_COUNT:
            self._measure_mixing(window)
        if window.remaining <= 1:  # two windows, since refinement may be rare
            self._refined_fraction += counters[REFINED_COUNT] / max(counters[MOVE_COUNT], 1) / 2
        if not window.remaining:
            rate = _SHORT_STEPS_PER_REFINEMENT * self._refined_fraction
            before.short_step_rate = min(rate, _MAX_SHORT_STEP_RATE)
            if counters[FULLY_REFINED_COUNT] > _MAX_FULLY_REFINED * n:  # indicates a discontinuity
                before.refinements = 1
            return 0

        lost_acceptance = counters[SMOOTH_ACCEPTANCE_SUM] - counters[ACCEPTANCE_SUM]
        obstruction = lost_acceptance / max(counters[MOVE_COUNT], 1)
        is_late = n > _RELIABLE_COUNT and is_final
        is_obstructed = _MAX_OBSTRUCTION < obstruction < _STALLED_OBSTRUCTION
        is_newly_rough = self._is_smooth and is_late and is_obstructed
        # Gradients carry no information about boundaries or discontinuities.
        self._is_smooth = self._is_smooth and not is_newly_rough
        latest, is_last = self._get_points(window), is_late and window.remaining == 1
        evals = (context.evals - self._initial_evals) * (1 + _FINAL_FIT_BUDGET / n * is_last)
        kept = self._accumulate_points(window, latest)
        self.component = fit_component(
            context, before, window.draws, latest, kept, evals, self._is_smooth
        )
        if obstruction > _MAX_OBSTRUCTION and not is_newly_rough:
            max_path = before.path * min(_TARGET_OBSTRUCTION / obstruction, _MAX_PATH_GROWTH) ** 2
            self.component = context.apply_user_settings(
                replace(self.component, path=min(self.component.path, max_path))
            )

        # Each trajectory identifies about one new direction, regardless of its point count.
        metric = self.component.metric
        needs_rank = (
            metric is not before.metric
            and (metric.factor.rank if metric.factor else 0) > _MAX_RANK_RATIO * self._move_count
        )
        return self._move_count if needs_rank and window.remaining == 1 and window.index > 0 else 0

    def _measure_mixing(self, window: Window) -> None:
        context = self.context
        evals = (self.context.evals - self._initial_evals) / window.transitions
        columns = select_monitored_columns(window.draws.shape[1], context.structure.shapes)
        correlation = estimate_max_autocorrelation(window.draws[:, columns])
        self._tau = window.thinning * (1 + correlation) / (1 - correlation)
        self._move_cost = evals * context.estimate_eval_cost(self.component)
        # Average the last two windows, since each estimate is noisy.
        self.evals_per_draw = np.sqrt(evals * self._tau * (self._last_evals or evals * self._tau))
        self._last_evals = evals * self._tau
        self._visited = [*self._visited[-1:], window.draws]

    def get_recent_draws(self, default: Matrix) -> Matrix:
        """Return the draws of the last two windows with measured autocorrelation, or `default`."""
        return np.vstack(self._visited or [default])

    def _get_points(self, window: Window) -> Cube:
        """Return the stacked positions and gradients along the trajectories of `window`."""
        if not self.context.target.has_gradient:
            return np.stack([window.draws[:, : self.context.dimension]] * 2)
        buffer = self._buffer
        return np.stack([buffer.position, buffer.gradient])[:, : int(buffer.counts[COMMITTED])]

    def _accumulate_points(self, window: Window, latest: Cube) -> Cube:
        """Return the points to fit: `latest`, plus the non-transient points of earlier windows."""
        kept, count = self._kept, latest.shape[1]
        if window.transitions > _RELIABLE_COUNT and count > _RELIABLE_COUNT:
            distances = np.abs(kept[0] - latest[0].mean(0))
            kept = kept[:, (distances <= _TRANSIENT_DISTANCE * latest[0].std(0)).all(1)]
        d, is_late = self.context.dimension, window.remaining < _ACCUMULATING_WINDOWS
        dense = _POINTS_PER_DIMENSION * d * (is_late and d <= self._capacity)
        keep_count = min(max(int(count * _RETENTION_FACTOR), dense, 1), self._capacity)
        self._kept = np.concatenate([kept, latest], axis=1)[:, -keep_count:]
        if self._earlier_points is None or not count:
            return self._kept
        # Recentre `_earlier_points` on `_kept`, since the mode may have moved since their run.
        shifted = (
            self._earlier_points + (self._kept.mean(1) - self._earlier_points.mean(1))[:, None]
        )
        return np.concatenate([shifted, self._kept], axis=1)[:, -self._capacity :]


def fit_component(
    context: WarmupContext,
    component: Component,
    draws: Matrix,
    latest: Cube,
    kept: Cube,
    evals: float,
    is_smooth: bool = True,
) -> Component:
    """Return `component` fitted to `draws`, in about the time of `evals` evaluations.

    `latest` stacks the trajectories' positions and gradients; `kept` also includes older points.
    The metric uses gradients only if `is_smooth`.
    """
    histograms = fit_histograms(draws[:, context.dimension :], context.state)
    component = replace(component, histograms=histograms, reversals=min(component.reversals, 1))
    if context.dimension == 0 or len(np.unique(latest[0, :, 0])) < _MIN_MOVE_COUNT:
        return context.apply_user_settings(replace(component, path=component.path / 2))

    metric, has_gradient = component.metric, context.target.has_gradient
    is_smooth = is_smooth and has_gradient
    is_exact = is_smooth and measure_misfit(metric, *latest)[1] < _EXACT_MISFIT
    if not (context.fixed_metric or is_exact):
        budget = _MIN_FIT_BUDGET + evals * context.estimate_eval_cost(component)
        gradients, kind = kept[1] if is_smooth else None, context.settings.metric
        metric = context.fit_metric(kept[0], gradients, metric, kind, budget)
    component = context.apply_user_settings(
        replace(component, centre=latest[0].mean(0), metric=metric)
    )
    metric = component.metric
    if has_gradient:
        path = _estimate_quarter_period(latest[0].std(0) / metric.marginal_sd, len(draws))
        curvature, misfit = measure_misfit(metric, *latest)
        frequency = max(np.sqrt(curvature), _MIN_PHASE / path)
        step = component.step * component.frequency / frequency
        component = replace(component, frequency=frequency, step=step, path=path)
        # For an approximately normal, unbounded density, the mean gradient corrects `centre`.
        mean_gradient = metric.whiten_gradients(latest[1].mean(0))
        if is_smooth and misfit < _NORMAL_MISFIT and np.abs(mean_gradient).max() < 1:
            component.centre = component.centre + metric.unwhiten_offsets(mean_gradient)
    return context.apply_user_settings(component)


def _estimate_quarter_period(widths: Vector, trajectories: int) -> float:
    """Return π/2 times the maximum of `widths`, corrected for multiple comparisons."""
    allowance = 1 + np.sqrt(np.log(widths.size) / trajectories)
    return float(np.pi / 2 * max(widths.max() / allowance, widths.mean()))
