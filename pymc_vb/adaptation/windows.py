"""The windowed warm-up that every kernel shares."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.adaptation.step_size import StepSizeAdapter
from pymc_vb.core.compiled import Matrix, Vector
from pymc_vb.core.progress import Progress


@dataclass
class Window:
    """An interval of warm-up with one metric: a draw and its log density in each row.

    `index` windows precede this one, and `remaining` follow. The last window does not refit the
    metric: it tunes only the step size, and its draws validate the previous fit.
    """

    index: int
    remaining: int
    thinning: int
    draws: Matrix
    logps: Vector

    @property
    def transitions(self) -> int:
        """The number of transitions in the window."""
        return self.thinning * len(self.draws)


class AdaptiveKernel(ABC):
    """The interface for `adapt_windows`: a kernel that moves one `row` of the context's state."""

    context: WarmupContext
    row: int

    @abstractmethod
    def begin_window(
        self, length: int, index: int, remaining: int
    ) -> tuple[int, int, StepSizeAdapter]:
        """Prepare a window of `length`; return its row count, thinning and step size adapter."""

    @abstractmethod
    def advance_window(self, window: Window, row: int) -> None:
        """Apply the `window.thinning` transitions that produce `row` of `window`."""

    @abstractmethod
    def end_window(self, window: Window) -> int:
        """Refit the kernel to `window`. Return the length of an extra window to run next, or 0."""


def adapt_windows(kernel: AdaptiveKernel, lengths: Sequence[int]) -> Progress[Window]:
    """Run and refit `kernel` in windows of `lengths`, and return the last `Window`."""
    state, pending, index = kernel.context.state, deque(lengths), 0
    while pending:
        length = pending.popleft()
        rows, thinning, adapter = kernel.begin_window(length, index, len(pending))
        window = Window(
            index, len(pending), thinning, np.empty((rows, state.position.shape[1])), np.empty(rows)
        )
        for i in range(rows):
            kernel.advance_window(window, i)
            adapter.update()
            window.draws[i], window.logps[i] = state.position[kernel.row], state.logp[kernel.row]
            yield None
        if extra := kernel.end_window(window):
            pending.appendleft(extra)
        index += 1
    return window
