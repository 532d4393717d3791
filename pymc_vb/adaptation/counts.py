"""The stage of warm-up that moves latent counts to their posterior, and tunes their kernels."""

import numpy as np

from pymc_vb.adaptation.context import WarmupContext, build_all_kernels
from pymc_vb.adaptation.count_metric import fit_gradient_kernel
from pymc_vb.adaptation.hamiltonian import INITIAL_MAX_STEPS, HamiltonianKernel
from pymc_vb.adaptation.windows import Window, adapt_windows
from pymc_vb.core.compiled import Vector
from pymc_vb.core.config import SamplerConfig
from pymc_vb.core.kernel import Kernel
from pymc_vb.core.progress import Progress
from pymc_vb.core.state import TARGET_ROW
from pymc_vb.kernels.count_gradient import (
    ACCEPTANCE,
    INTEGRATION_ACCEPTANCE,
    RATE,
    STEP_SIZE,
    CountGradientKernel,
)
from pymc_vb.kernels.count_shift import CountShiftKernel

_WINDOWS = (10, 10, 20, 30, 30, 40, 60, 100, 200, 200, 100)  # transitions between fits
_FIRST_GRADIENT_WINDOW = 2  # index of the first window after which the gradient kernel is fitted
_INITIAL_STEP_SIZE = 0.2  # in standard deviations
_MAX_STEP_SIZE = 1.0  # in standard deviations
_TARGET_ACCEPTANCE = 0.7  # of the integration alone, since no step size prevents rounding errors
_GAIN_DECAY = 0.6  # exponent; convergence requires one between 1/2 and 1
_MIN_ACCEPTANCE = 0.03  # of the gradient kernel, below which it is removed
_MAX_COST_RATIO = 1.0  # maximum ratio of the gradient kernel's evaluations to all other moves'
_SMALL_COUNT_RATE = 1.5  # shift proposals in a transition, for a count outside the gradient kernel
_LARGE_COUNT_RATE = 0.05  # shift proposals in a transition, for a count in the gradient kernel


class _CountAdaptation(HamiltonianKernel):
    """Local moves in the model's coordinates, with count kernels refitted after each window."""

    def __init__(self, context: WarmupContext, start: Vector) -> None:
        component = context.create_component(start)
        super().__init__(context, TARGET_ROW, component, max_steps=INITIAL_MAX_STEPS)
        self._gradient_kernel: CountGradientKernel | None = None
        self._acceptance_sum, self._previous_draws = 0.0, np.zeros((0, start.size))

    def advance_window(self, window: Window, row: int) -> None:
        """Apply the transitions of `row` of `window`, and adapt the gradient kernel's step size."""
        super().advance_window(window, row)
        if self._gradient_kernel:
            tuning = self._gradient_kernel.tuning
            error = np.nan_to_num(tuning[INTEGRATION_ACCEPTANCE] - _TARGET_ACCEPTANCE)
            step_size = tuning[STEP_SIZE] * np.exp(error / (row + 1) ** _GAIN_DECAY)
            tuning[STEP_SIZE] = min(step_size, _MAX_STEP_SIZE)
            self._acceptance_sum += tuning[ACCEPTANCE]

    def end_window(self, window: Window) -> int:
        """Refit the component and count kernels to `window`, except after the last. Return 0."""
        super().end_window(window)
        context, kernel = self.context, self._gradient_kernel
        draws = np.vstack([self._previous_draws, window.draws])
        if not window.remaining:
            kernel = kernel if self._acceptance_sum > _MIN_ACCEPTANCE * len(window.draws) else None
        elif window.index >= _FIRST_GRADIENT_WINDOW:
            step_size = kernel.tuning[STEP_SIZE] if kernel else _INITIAL_STEP_SIZE
            with np.errstate(all="ignore"):
                kernel = fit_gradient_kernel(context.target, draws, step_size)
            self._previous_draws = window.draws
        self._gradient_kernel, self._acceptance_sum = kernel, 0.0

        rates = np.full(draws.shape[1], _SMALL_COUNT_RATE)
        if kernel:
            rates[kernel.indices[kernel.basis.any(0)]] = _LARGE_COUNT_RATE
        config, d = context.state.config, context.dimension
        shifts = [each for each in config.kernels if isinstance(each, CountShiftKernel)]
        tuned: list[Kernel] = [each.reweight_moves(rates[d:]) for each in shifts]
        kernels = build_all_kernels(context.structure, None, [*tuned, kernel] if kernel else tuned)
        if kernel and not window.remaining:
            others = sum(each.evaluation_count for each in kernels if each is not kernel)
            budget = _MAX_COST_RATIO * (others + self.component.path / self.component.step + 1)
            kernel.tuning[RATE] = min(budget / kernel.evaluation_count, 1)
        strides = np.maximum(draws[:, d:].std(0), 1)
        context.state.set_config(config._replace(kernels=kernels, strides=strides))
        return 0


def tune_count_kernels(
    context: WarmupContext, start: Vector
) -> Progress[tuple[SamplerConfig, Vector]]:
    """Return the initial configuration with tuned count kernels, and a draw to replace `start`."""
    state, config = context.state, context.initial_config
    # Other steps would change the density that was fitted, and sorting would permute the counts.
    is_blocked = context.is_conditioned or context.structure.relabelling
    if is_blocked or not context.structure.relaxed.size:
        return config, start
    state.set_config(config)
    state.angle_centres[:] = np.nan
    state.set_position(TARGET_ROW, start)
    windows = np.maximum(np.multiply(_WINDOWS, context.effort), _WINDOWS[0]).astype(int).tolist()
    last = yield from adapt_windows(_CountAdaptation(context, start), windows)
    return state.config, last.draws[-1]
