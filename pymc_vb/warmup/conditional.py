"""Mode search for a density that is conditional on the variables of other steps."""

from dataclasses import replace

from pymc_vb.adaptation.config import fit_proposals
from pymc_vb.adaptation.hamiltonian import FULL_WINDOWS, HamiltonianKernel, scale_windows
from pymc_vb.core.progress import Progress, Stage, StageStart, run_to_completion
from pymc_vb.core.state import TARGET_ROW
from pymc_vb.parallel.tasks import SerialExecutor, TaskRunner
from pymc_vb.search.fitting import sample_mode
from pymc_vb.search.local_search import approach_mode
from pymc_vb.search.result import ModeSearchResult
from pymc_vb.search.warm_start import WarmStart
from pymc_vb.warmup.modes import find_modes
from pymc_vb.warmup.plan import ChainTuning, WarmupPlan

_SEARCH_COUNT = 3  # searches, each at a different value of the other steps' variables


def find_conditional_modes(tuning: ChainTuning, plan: WarmupPlan) -> Progress[None]:
    """Fit a mode for `tuning` as other steps run, then search up to _SEARCH_COUNT conditionals."""
    context, state, warm_start = tuning.context, tuning.context.state, plan.warm_start
    start = approach_mode(context, state.position[TARGET_ROW].copy())
    state.set_config(fit_proposals(context, state.config, start[None]))
    adaptee = HamiltonianKernel(context, TARGET_ROW, context.create_component(start))
    state.set_position(TARGET_ROW, start)
    yield StageStart(Stage.CONDITIONAL_FIT, sum(scale_windows(context, FULL_WINDOWS)))
    first = yield from sample_mode(adaptee, start, FULL_WINDOWS)
    centres = state.angle_centres.copy()
    tuning.set_search_result(ModeSearchResult([first], first.draws, centres, state.config))

    search_count = _SEARCH_COUNT if plan.min_start_count else int(warm_start is not None)
    yield StageStart(Stage.CONDITIONAL_SEARCH, search_count)
    for _ in range(search_count):
        start_count = -(-plan.min_start_count // _SEARCH_COUNT)
        part = WarmupPlan(start_count, warm_start or WarmStart([first.draws]))
        tasks = TaskRunner(tuning.search_context, SerialExecutor(), context.draw_entropy())
        start = state.position[TARGET_ROW].copy()
        result = run_to_completion(find_modes(tuning.search_context, tasks, part, start))
        assert result, "the chain's own position has a density"
        result.start_count += tuning.result.start_count
        result.cost += tuning.result.cost
        if len(result.modes) == 1:  # the first fit covered many values of the other variables
            centres, counts = tuning.result.angle_centres, [result.start_count]
            result = replace(result, modes=[first], angle_centres=centres, visit_counts=counts)
        warm_start = WarmStart([mode.draws for mode in result.modes])
        tuning.set_search_result(result)
        yield None
