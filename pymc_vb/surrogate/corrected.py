"""Delayed acceptance, with one true density evaluation per transition (Liu, 2001, §9.4.3)."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import exp, expm1, inf, log
from typing import override

from pymc_vb.core.components import Mixture
from pymc_vb.core.jumps import apply_jump
from pymc_vb.core.local_moves import apply_local_moves
from pymc_vb.core.schedule import Schedule
from pymc_vb.core.state import (
    ACCEPTANCE_SUM,
    JUMP_ACCEPTANCE_SUM,
    JUMP_COUNT,
    KINETIC_ENERGY,
    MOVE_COUNT,
    PROPOSAL_ROW,
    STEP_SIZE,
    TARGET_ROW,
    State,
)

#: Counters that the true state copies from the surrogate's.
_COPIED_COUNTERS = [JUMP_COUNT, JUMP_ACCEPTANCE_SUM, KINETIC_ENERGY, STEP_SIZE]
_MAX_ERROR = 0.5  # nats of underprediction at which the density is split; most errors are lower
#: Trajectory length fractions: for a smooth emulator error, and for a local model's boundary.
_SHORT_PATH_FRACTIONS = (0.25, 0.05)


@dataclass(kw_only=True)
class CorrectedSchedule(Schedule):
    """A schedule whose proposal is `stride` transitions of `surrogate`, an emulator's state.

    A proposal starts and ends with jumps, so it is palindromic and reversible for the emulator. A
    Metropolis test on the ratio of the two densities makes it exact for any emulator.

    Such a proposal is nearly independent, so it is mostly rejected from a point whose density the
    emulator underpredicts. The density is therefore split into a part that is at most
    exp(_MAX_ERROR) times the emulator's, and the excess. A transition draws a part in proportion
    to its density, and leaves that part invariant. In the excess it proposes one short trajectory.
    """

    surrogate: State
    stride: int

    @cached_property
    def _short_mixtures(self) -> list[Mixture]:
        return [_shorten_paths(self.mixture, fraction) for fraction in _SHORT_PATH_FRACTIONS]

    @override
    def apply_transitions(self, state: State, count: int = 1) -> None:
        """Apply `count` delayed-acceptance transitions to the true `state`."""
        surrogate, first, last = self.surrogate, self.ladder.first[0], self.ladder.last[0]
        for _ in range(count):
            predicted = surrogate.set_position(TARGET_ROW, state.position[TARGET_ROW])
            old_error = state.logp[TARGET_ROW] - predicted
            is_excess = old_error > _MAX_ERROR and state.rng.random() > exp(_MAX_ERROR - old_error)
            if is_excess:
                mixture = self._short_mixtures[state.rng.integers(len(_SHORT_PATH_FRACTIONS))]
                apply_local_moves(surrogate, mixture, self.buffer, TARGET_ROW, 1.0, first, last, 1)
            else:
                super().apply_transitions(surrogate, self.stride)
                for _ in range(self.ladder.jumps[0]):
                    apply_jump(surrogate, self.mixture, TARGET_ROW, 1.0, first, last)
            state.counters[MOVE_COUNT] += 1
            if (surrogate.position[TARGET_ROW] != state.position[TARGET_ROW]).any():
                logp = state.set_position(PROPOSAL_ROW, surrogate.position[TARGET_ROW])
                log_ratio = _compute_part_error(logp - surrogate.logp[TARGET_ROW], is_excess)
                probability = exp(min(log_ratio - _compute_part_error(old_error, is_excess), 0))
                state.counters[ACCEPTANCE_SUM] += probability
                if state.rng.random() < probability:
                    state.position[TARGET_ROW] = surrogate.position[TARGET_ROW]
                    state.logp[TARGET_ROW] = state.logp[PROPOSAL_ROW]
        state.counters[_COPIED_COUNTERS] = surrogate.counters[_COPIED_COUNTERS]


def _shorten_paths(mixture: Mixture, fraction: float) -> Mixture:
    components = [replace(each, path=fraction * each.path) for each in mixture.components]
    return Mixture(components, mixture.n_reference, mixture.max_steps)


def _compute_part_error(error: float, is_excess: bool) -> float:
    """Return log(part / emulator) for the part that `is_excess` selects, given log `error`."""
    if not is_excess:
        return min(error, _MAX_ERROR)
    return error + log(-expm1(_MAX_ERROR - error)) if error > _MAX_ERROR else -inf
