"""The warm-up of the Metropolis kernels: maximisation, adaptation windows, then thinning."""

from dataclasses import replace

import numpy as np

from pymc_vb.adaptation.metropolis import MetropolisKernel, estimate_discrete_sd
from pymc_vb.adaptation.step_size import StepSizeAdapter
from pymc_vb.adaptation.student import refit_student_t
from pymc_vb.adaptation.thinning import choose_transition_count, estimate_max_autocorrelation
from pymc_vb.adaptation.windows import AdaptiveKernel, Window, adapt_windows
from pymc_vb.core.metric import INVERSE_ROOT_TRANSPOSE
from pymc_vb.core.progress import Progress, Stage, StageStart
from pymc_vb.core.state import TARGET_ROW
from pymc_vb.search.lbfgs import write_whitened_gradient
from pymc_vb.search.local_search import approach_mode

_RELATIVE_LENGTHS = np.array([0.5, 0.5, 0.7, 1, 1, 2, 3, 2])  # of the windows
_BASE_ROWS = 40  # in a window of relative length 1
_ROWS_PER_DIMENSION = 4
_MAX_ROW_DIMENSION = 250  # above it, windows do not grow
_MIN_ROWS = 9
_MAX_ENTRIES = 2_000_000  # in a window's draws
_MIN_ROW_LIMIT = 30  # rows that are allowed regardless of _MAX_ENTRIES
_BOOST_COST = 50.0  # microseconds per transition, below which windows are longer
_BOOST_POWER = 0.3  # of the cost ratio
_MAX_BOOST = 3.0
_BUDGET = 5e5  # maximum microseconds of warm-up for a slowly mixing chain
_BASE_MOVES = 2000  # allowed regardless of _BUDGET
_MOVES_PER_DIMENSION = 500
_MAX_MOVE_DIMENSION = 100  # above it, the allowed moves do not grow
_ROW_COST = 3.0  # microseconds of overhead, which a row's transitions should exceed
_ROWS_PER_TIME = 4  # in one autocorrelation time
_EXPLORING_WINDOWS = 4  # initial windows, which fit to gradients if the draws have not mixed
_MIN_MIXED_ESS = 20  # effective draws in a window
_WALK_RATE = 0.4  # (1 - autocorrelation) × dimension, for a well-scaled random walk
_SLOW_TIME = 5.0  # autocorrelation time per dimension, above which the fit is poor
_NOISE_CORRELATION = 0.2  # between rows, which sampling error can explain
_MAX_KEPT_REVERSALS = 10  # of the step size, carried over to the next window
_MIN_DISTINCT_DRAWS = 4  # for a refit
_MAX_DIFFERENCED = 200  # dimensions, each of which costs an evaluation in every gradient
_EXTRA_GRADIENTS = 12  # beyond two per dimension, for a dense metric from finite differences
_SPACING = 0.1  # of the step size, which smooths over a solver's noise
_MAX_SPACING = 100.0


def get_default_thinning(kernel: MetropolisKernel) -> int:
    """Return the thinning of `kernel` without warm-up, assuming an optimally scaled random walk."""
    return choose_transition_count(1 - _WALK_RATE / kernel.size, kernel.estimate_cost(), 0.0)


def tune_kernel(kernel: MetropolisKernel) -> Progress[int]:
    """Tune `kernel`, and return the number of transitions per draw."""
    context, cost = kernel.context, kernel.estimate_cost()
    use_gradients = context.target.has_gradient or context.dimension <= _MAX_DIFFERENCED
    if use_gradients:  # maximise up to the typical set, which a random walk is slow to reach
        start = approach_mode(context, context.state.position[TARGET_ROW].copy())
        context.state.set_position(TARGET_ROW, start)
        kernel.reset_component(context.create_component(start))
    boost = context.effort * np.clip((_BOOST_COST / cost) ** _BOOST_POWER, 1, _MAX_BOOST)
    rows = _BASE_ROWS + _ROWS_PER_DIMENSION * min(context.dimension, _MAX_ROW_DIMENSION)
    lengths = _RELATIVE_LENGTHS * boost * rows
    lengths = np.clip(lengths, _MIN_ROWS, max(_MAX_ENTRIES // kernel.size, _MIN_ROW_LIMIT))
    min_moves = _BASE_MOVES + _MOVES_PER_DIMENSION * min(context.dimension, _MAX_MOVE_DIMENSION)
    moves = context.effort * max(_BUDGET / cost, min_moves)
    adaptee = _AdaptiveMetropolisKernel(kernel, use_gradients, moves / lengths.sum())
    yield StageStart(Stage.METROPOLIS, lengths.sum())
    yield from adapt_windows(adaptee, lengths.astype(int).tolist())
    warmup_cost = context.evals * context.estimate_eval_cost(kernel.component)
    return choose_transition_count(adaptee.correlation, kernel.estimate_cost(), warmup_cost)


class _AdaptiveMetropolisKernel(AdaptiveKernel):
    """Window adaptation of `kernel`, with up to `max_thinning` moves between stored rows."""

    row = TARGET_ROW

    def __init__(self, kernel: MetropolisKernel, use_gradients: bool, max_thinning: float) -> None:
        self.context, self._kernel = kernel.context, kernel
        self._use_gradients, self._max_thinning = use_gradients, max_thinning
        self.correlation, self._time = 0.0, float(_ROWS_PER_TIME)

    def begin_window(
        self, length: int, index: int, remaining: int
    ) -> tuple[int, int, StepSizeAdapter]:
        kernel, d = self._kernel, self.context.dimension
        kernel.is_exploring = index < _EXPLORING_WINDOWS
        kernel.pack_tuning()
        thinning = max(self._time / _ROWS_PER_TIME, _ROW_COST / kernel.estimate_cost())
        # The last third is held out. Finite differences are expensive, so limit their count.
        count = train_count = 2 * length // 3
        if not self.context.target.has_gradient:
            count = min(max(2 * d + _EXTRA_GRADIENTS, train_count // (d + 1)), train_count)
        count *= bool(self._use_gradients and remaining and d)
        self._gradient_rows = set(np.linspace(train_count - 1, 0, count).astype(int).tolist())
        self._gradients: list[np.ndarray] = []
        return length, max(int(min(thinning, self._max_thinning)), 1), kernel.create_adapter()

    def advance_window(self, window: Window, row: int) -> None:
        kernel = self._kernel
        kernel.apply_moves(window.thinning)
        if row in self._gradient_rows:
            self._gradients.append(np.empty(self.context.dimension))
            spacing = min(_SPACING * kernel.mixture.step[0], _MAX_SPACING)
            write_whitened_gradient(
                kernel.state, kernel.mixture, TARGET_ROW, spacing, self._gradients[-1]
            )

    def end_window(self, window: Window) -> int:
        kernel = self._kernel
        kernel.centre_angle_columns(window.draws)
        row_correlation = estimate_max_autocorrelation(window.draws)
        self.correlation = row_correlation ** (1 / window.thinning)
        if self.context.is_conditioned:  # the estimate includes the other steps' autocorrelation
            self.correlation = min(self.correlation, 1 - _WALK_RATE / kernel.size)
        self._time = (1 + self.correlation) / (1 - self.correlation)
        if window.remaining:
            is_slow = self._time > _SLOW_TIME * (kernel.size + 1)
            is_slow = is_slow and (row_correlation > _NOISE_CORRELATION or kernel.has_poor_fit)
            kernel.has_poor_fit = is_slow and not kernel.is_exploring
            self._refit_component(window, window.transitions > _MIN_MIXED_ESS * self._time)
        return 0

    def _refit_component(self, window: Window, has_mixed: bool) -> None:
        context, kernel = self.context, self._kernel
        kernel.discrete_sd = estimate_discrete_sd(window.draws[:, context.dimension :])
        draws, metric = window.draws[:, : context.dimension], kernel.component.metric
        if context.dimension == 0 or len(np.unique(draws[:, 0])) < _MIN_DISTINCT_DRAWS:
            return
        whitened = np.reshape(self._gradients, (-1, context.dimension))
        gradients = metric.apply_factor(INVERSE_ROOT_TRANSPOSE, whitened) / metric.scale
        pairs = np.stack([draws[sorted(self._gradient_rows)], gradients])
        cross_validate = has_mixed or not kernel.is_exploring
        fit, changed = refit_student_t(
            context, kernel.component, draws, pairs, has_mixed, cross_validate
        )
        kernel.df = fit.df
        if changed:
            kernel.reset_component(fit.component)
        else:
            reversals = min(fit.component.reversals, _MAX_KEPT_REVERSALS)
            kernel.component = context.apply_user_settings(
                replace(fit.component, reversals=reversals)
            )
