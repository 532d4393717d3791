"""The first phase of a local search: maximisation from a distant start to the typical set."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.core.compiled import Vector
from pymc_vb.core.metric import Metric
from pymc_vb.core.state import SCRATCH_ROW
from pymc_vb.search.local_search import COARSE_TOLERANCE, MAX_ITERATIONS, LocalSearch
from pymc_vb.search.mode import Mode

_REACHABLE_DEFICIT = 10.0  # nats per dimension below `target_logp` that Langevin steps recover
_UNREACHABLE_DEFICIT = 1e9  # nats per dimension that Langevin steps cannot recover
_DIMENSIONS_PER_NAT = 100  # at a lower gain per step, L-BFGS is no faster than sampling
_GRADIENT_COUNT = 12  # gradients at the best mode's draws, whose magnitudes give the scales
_SEGMENT_COUNT = 12  # Langevin segments between convergence checks
_MAX_CHECK_COUNT = 6  # convergence checks


def maximise_to_logp(search: LocalSearch, target_logp: float) -> bool:
    """Maximise `search` towards `target_logp`; return whether a Langevin run can reach that logp.

    Further maximisation would end in a funnel's neck, where a chain mixes slowly.
    """
    size, max_steps = search.position.size, MAX_ITERATIONS * bool(search.context.dimension)
    gains = islice(search.iterate_ascent(COARSE_TOLERANCE), max_steps)
    threshold = target_logp - _REACHABLE_DEFICIT * size
    while search.logp < threshold and next(gains, 0) > size / _DIMENSIONS_PER_NAT:
        pass
    search.sampling_start[:] = search.position
    return search.logp > target_logp - _UNREACHABLE_DEFICIT * size


class UntransformedSearch:
    """A local search without the transforms and proposals that are specific to the `best` mode.

    Far from `best`, those transforms create funnels and those proposals are biased towards it.
    """

    def __init__(self, context: WarmupContext, best: Mode) -> None:
        self._context, self._base = context, context.clone_context()
        self._base.reset_seed(np.random.SeedSequence(context.rng.integers(2**62).item()))
        state = self._base.state
        state.set_config(context.state.config.remove_mode_specific_fits())
        logps, squares = [], []
        for draw in best.draws[:: 1 + len(best.draws) // _GRADIENT_COUNT]:
            logps.append(state.set_position(SCRATCH_ROW, self._convert_position(draw)))
            squares.append(state.gradient[SCRATCH_ROW] ** 2)
        mean_squares = np.mean(squares, axis=0)
        scales = np.where(mean_squares > 0, mean_squares, np.finfo(float).eps) ** -0.5
        self._target_logp, self._eval_count = float(np.mean(logps)), 0
        component = self._base.create_component(state.position[SCRATCH_ROW], Metric(scales))
        self._search = LocalSearch(self._base, component, self._target_logp)

    def _convert_position(self, position: Vector) -> Vector:
        return self._base.state.from_model(self._context.state.to_model(position))

    def _sync_position(self) -> Vector:
        self._context.add_eval_count(self._base.evals - self._eval_count)
        self._eval_count = self._base.evals
        return self._context.state.from_model(self._base.state.to_model(self._search.position))

    def iterate_positions(self, start: Vector) -> Iterator[Vector]:
        """Yield the positions of a local search from `start`, until its logp is stationary."""
        search, position = self._search, self._convert_position(start)
        is_reachable = search.set_position(position) and maximise_to_logp(search, self._target_logp)
        yield self._sync_position()
        segments = search.iterate_langevin()
        for check_index in range(_MAX_CHECK_COUNT * is_reachable):
            previous_logp = search.logp
            for _ in islice(segments, _SEGMENT_COUNT):
                yield self._sync_position()
            if check_index > 1 and abs(search.logp - previous_logp) < np.sqrt(search.position.size):
                return
