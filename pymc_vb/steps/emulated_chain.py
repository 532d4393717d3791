"""A chain of `UMIDMetropolis` on an expensive density, with proposals from an emulator."""

from dataclasses import replace

import numpy as np

from pymc_vb.adaptation.metropolis import LearnedKernel
from pymc_vb.core.progress import Progress
from pymc_vb.core.state import TARGET_ROW
from pymc_vb.parallel.tasks import SerialExecutor, TaskRunner
from pymc_vb.search.warm_start import WarmStart
from pymc_vb.steps.metropolis_step import MetropolisChain
from pymc_vb.surrogate.corrected import CorrectedSchedule
from pymc_vb.warmup.emulated import build_corrected_schedule, fit_emulator
from pymc_vb.warmup.plan import WarmupPlan


class EmulatedChain(MetropolisChain):
    """A chain that applies a random-walk step with probability `c`, else delayed acceptance.

    If no emulator can be fitted, it behaves as a `MetropolisChain`.
    """

    kernel: LearnedKernel
    _schedule: CorrectedSchedule | None = None

    def warm_up(self) -> Progress[None]:
        """Fit an emulator and build its schedule, or tune the kernel if the fit fails."""
        context, start = self.kernel.context, self.state.position[TARGET_ROW].copy()
        tasks = TaskRunner(context, SerialExecutor(), context.draw_entropy())
        stage = fit_emulator(context, tasks, WarmupPlan(0, WarmStart([start[None]])))
        if not (result := (yield from stage)):
            self.state.set_position(TARGET_ROW, start)
            yield from super().warm_up()
            return
        local_model = result.history.model_set.dominant_model
        index = context.rng.integers(local_model.logps.size)
        self.state.set_position(TARGET_ROW, local_model.design_points[index])
        self._schedule = build_corrected_schedule(context, result, np.inf)
        self.transitions = self._schedule.transitions
        self._walk = LearnedKernel(context, self.kernel.angles, 1.0)
        centre, metric = local_model.centre, local_model.metric
        for kernel in (self.kernel, self._walk):
            kernel.reset_component(replace(kernel.component, centre=centre, metric=metric))
            kernel.pack_tuning()

    def advance_draw(self) -> None:
        """Apply the transitions of one stored draw."""
        if self._schedule is None:
            return super().advance_draw()
        for is_walk in self.state.rng.random(self.transitions) < self.kernel.c:
            if is_walk:
                self._walk.apply_moves(1)
            else:
                self._schedule.apply_transitions(self.state)
