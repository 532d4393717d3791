"""The input and the output of TAHMC's warm-up."""

from dataclasses import dataclass, field, replace

import numpy as np

from pymc_vb.adaptation.context import REFINEMENTS, WarmupContext
from pymc_vb.core.state import TARGET_ROW
from pymc_vb.search.result import ModeSearchResult
from pymc_vb.search.warm_start import WarmStart
from pymc_vb.warmup.budget import Budget
from pymc_vb.warmup.ladder import build_jump_schedule, get_weighted_components


@dataclass(frozen=True)
class WarmupPlan:
    """The warm-up configuration that all chains of a run share."""

    #: The minimum number of dispersed starts in the search. 0 fits only the known modes.
    min_start_count: int
    warm_start: WarmStart | None = None
    #: Whether the density is so expensive that the search fits an emulator of it.
    is_emulated: bool = False
    budget: Budget = field(default_factory=Budget)


class ChainTuning:
    """One chain's current `schedule` and search `result`, which are final after warm-up."""

    def __init__(self, context: WarmupContext, budget: Budget, origin: np.ndarray) -> None:
        self.context, self._budget, self.origin = context, budget, origin
        #: A separate context for the search, so that draws do not depend on the task assignment.
        self.search_context = context.clone_context()
        #: The evaluation counts of this chain and of all chains in the finished shared search.
        self.shared_evals: tuple[int, int] | None = None
        #: A value of `max_evals` to recommend, if the given one was too small.
        self.recommended_max_evals = 0
        state = context.state
        start = state.position[TARGET_ROW].copy()
        component = replace(context.create_component(start), refinements=REFINEMENTS)
        self.schedule = build_jump_schedule(context, [component])
        self.result = ModeSearchResult([], start[None], state.angle_centres.copy(), state.config)

    def count_evals(self, shared_fraction: float | None = None) -> int:
        """Return the chain's evaluation count, with `shared_fraction` of the search if given."""
        own, total = self.shared_evals or (self.search_context.evals,) * 2
        shared = own if shared_fraction is None else int(shared_fraction * total)
        return self.context.evals + self.search_context.evals - own + shared

    @property
    def charged_evals(self) -> int:
        """The chain's evaluation count, with 1 / `chains` of the search if `max_evals` is set."""
        is_capped = self._budget.max_evals < np.inf
        return self.count_evals(1 / self._budget.chains if is_capped else None)

    def set_search_result(self, result: ModeSearchResult) -> None:
        """Store `result`, build its jump schedule, and set TARGET_ROW to a mode drawn by mass."""
        context, state = self.context, self.context.state
        self.result = result
        self.schedule = build_jump_schedule(context, get_weighted_components(result))
        start = state.position[TARGET_ROW].copy()
        state.set_config(result.config)
        if not context.is_conditioned:
            start = result.draw_position(context.rng)
        state.set_angle_centres(result.angle_centres, start)
