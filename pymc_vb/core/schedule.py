"""The sequence of moves in one stored draw."""

from dataclasses import dataclass, field

import numpy as np

from pymc_vb.core.compiled import Matrix
from pymc_vb.core.components import Mixture
from pymc_vb.core.hamiltonian import TrajectoryBuffer
from pymc_vb.core.jumps import apply_reflection, apply_relabelling
from pymc_vb.core.local_moves import apply_local_moves
from pymc_vb.core.mixture import compute_mixture_logp
from pymc_vb.core.state import TARGET_ROW, State
from pymc_vb.core.tempering import Ladder, apply_replica_exchange, apply_tempered_transition


@dataclass
class Schedule:
    """A mixture and a ladder, with the number of `transitions` in a draw.

    If `target_rung` is set, there are no tempered replicas: a draw is one tempered transition
    along `ladder`, then transitions on `target_rung`. Reflections by `symmetries` come first.
    """

    mixture: Mixture
    ladder: Ladder
    buffer: TrajectoryBuffer
    transitions: int = 1
    target_rung: Ladder | None = None
    subdivisions: int = 1
    symmetries: Matrix = field(default_factory=lambda: np.zeros((0, 0)))

    def apply_transitions(self, state: State, count: int = 1) -> None:
        """Apply `count` transitions to `state`."""
        ladder = self.target_rung or self.ladder
        for _ in range(len(self.symmetries)):
            apply_reflection(state, self.symmetries)
        if ladder.beta.size == 1 and not ladder.jumps[0]:  # avoids compiling replica exchange
            first, last = ladder.first[0], ladder.last[0]
            apply_local_moves(state, self.mixture, self.buffer, TARGET_ROW, 1.0, first, last, count)
        else:
            apply_replica_exchange(state, self.mixture, ladder, self.buffer, count)

    def advance_draw(self, state: State) -> None:
        """Apply the moves of one stored draw to `state`."""
        if self.target_rung:
            apply_tempered_transition(
                state, self.mixture, self.ladder, self.buffer, self.subdivisions
            )
        self.apply_transitions(state, self.transitions)
        if state.config.sorting:
            apply_relabelling(state)

    def find_component(self, state: State) -> int:
        """Return the index of the component with the highest responsibility for TARGET_ROW."""
        first, last = self.ladder.first[0], self.ladder.last[0]
        if last - first == 1:
            return 0
        compute_mixture_logp(state, self.mixture, TARGET_ROW, first, last)
        return int(self.mixture.responsibilities[first:last].argmax())

    def reset_counters(self) -> None:
        """Reset the ladder's swap and round trip counters at the end of warm-up."""
        self.ladder.swaps[:] = self.ladder.attempts[:] = self.ladder.counts[:] = 0
