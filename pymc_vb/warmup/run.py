"""TAHMC's warm-up, for cold and warm starts."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.core.progress import Progress, Stage, StageStart
from pymc_vb.core.state import TARGET_ROW
from pymc_vb.parallel.tasks import SerialExecutor, TaskRunner
from pymc_vb.search.result import ModeSearchResult
from pymc_vb.warmup.conditional import find_conditional_modes
from pymc_vb.warmup.emulated import (
    EmulatedSearchResult,
    add_chain_maximum,
    build_corrected_schedule,
    fit_emulator,
)
from pymc_vb.warmup.global_moves import choose_global_moves, needs_only_jumps, update_jump_rate
from pymc_vb.warmup.modes import add_chain_modes, find_modes
from pymc_vb.warmup.pilot import run_pilot, run_shared_pilot
from pymc_vb.warmup.plan import ChainTuning, WarmupPlan

#: Returns the result of `run_shared_search`, which the chains of a run compute together.
type SearchProvider = Callable[[WarmupContext], Progress[ModeSearchResult | None]]


def run_warmup(
    tuning: ChainTuning, plan: WarmupPlan, get_shared_result: SearchProvider | None
) -> Progress[None]:
    """Adapt `tuning` by `plan`: find the modes, choose the moves between them, and set thinning."""
    context = tuning.context
    if context.is_conditioned:
        yield from find_conditional_modes(tuning, plan)
    else:
        tuning.set_search_result((yield from _find_chain_modes(tuning, plan, get_shared_result)))
    if isinstance(tuning.result, EmulatedSearchResult):
        budget = plan.budget
        max_calls = 1 + budget.count_unreserved_evals(tuning.charged_evals) / budget.draws
        tuning.schedule = build_corrected_schedule(context, tuning.result, max_calls)
        if max_calls < np.inf and not tuning.result.is_reliable:
            tuning.recommended_max_evals = budget.recommended_max_evals
        return
    if not tuning.result.transitions:  # else the shared pilot has shown that jumps are enough
        tuning.schedule = yield from choose_global_moves(context, tuning.result, tuning.schedule)
    yield from run_pilot(context, tuning.schedule, tuning.result.cost, tuning.result.transitions)
    # Use at least `warm_start.transitions`, since a short warm-up underestimates the thinning.
    if plan.warm_start and not context.settings.transitions:
        tuning.schedule.transitions = max(tuning.schedule.transitions, plan.warm_start.transitions)


def run_shared_search(
    context: WarmupContext, plan: WarmupPlan, tasks: TaskRunner
) -> Progress[ModeSearchResult | None]:
    """Run the warm-up that all chains share; return its result, or None if no start is feasible."""
    result: ModeSearchResult | None = None
    if plan.is_emulated:
        result = yield from fit_emulator(context, tasks, plan)
    if result is None:
        result = yield from find_modes(context, tasks, plan)
        if result:
            yield from update_jump_rate(context, tasks, result)
            if needs_only_jumps(context, result):
                yield from run_shared_pilot(context, tasks, result)
    return result and replace(
        result, shared_mode_count=len(result.visit_counts), eval_count=tasks.evals
    )


def _find_chain_modes(
    tuning: ChainTuning, plan: WarmupPlan, get_shared_result: SearchProvider | None
) -> Progress[ModeSearchResult]:
    """Return the shared modes plus any found from `tuning.origin`, or else run a local search."""
    context, search_context, origin = tuning.context, tuning.search_context, tuning.origin
    result = (yield from get_shared_result(search_context)) if get_shared_result else None
    if result:
        tuning.shared_evals = search_context.evals, result.eval_count
        yield StageStart(Stage.CHAIN_SEARCH, 100)  # every chain continues at the same draw
    search_context.reset_seed(np.random.SeedSequence(context.draw_entropy()))
    if result is None:
        tasks = TaskRunner(search_context, SerialExecutor(), context.draw_entropy())
        start = context.state.position[TARGET_ROW].copy()
        result = yield from find_modes(search_context, tasks, plan, start)
        assert result, "the chain's own position has a density"
    elif not np.array_equal(origin, context.prior.origin):
        if isinstance(result, EmulatedSearchResult):
            budget = plan.budget.count_unreserved_evals(tuning.charged_evals)
            return (yield from add_chain_maximum(search_context, result, origin, budget))
        return (yield from add_chain_modes(search_context, result, origin))
    return result
