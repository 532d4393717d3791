"""The modes and candidates of a search, with their visit counts."""

from collections.abc import Callable
from copy import copy

import numpy as np
from scipy import special

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.core.angles import wrap_angles
from pymc_vb.core.compiled import Indices, Vector
from pymc_vb.search.mode import Mode

MAX_MODES = 128  # in a result, since every jump evaluates all components
NEGLIGIBLE_NATS = 9.0  # log mass deficit that gives under one expected draw in a default run
_LOGP_TOLERANCE = 0.1  # nats between two maximisations that reach the same maximum
_MAX_MERGED_TESTS = 3  # merged candidates to test, since they accumulate along a ridge
_MIN_CONDITIONAL_COUNT = 6  # modes kept, since other steps' moves may increase their mass

# Columns of `ModeSet.visit_counts`: local searches from dispersed starts, and from guesses.
DISPERSED, GUESSED = range(2)


def _is_always_eligible(_: int) -> bool:
    return True


class ModeSet:
    """Fitted modes and candidates, in order of discovery."""

    def __init__(self, context: WarmupContext) -> None:
        size = context.state.position.shape[1]
        self.modes: list[Mode] = []
        self.visit_counts = np.zeros((0, 2), np.int64)
        self._centres, self._radii = np.zeros((2, 0, size))
        self._maximum_logps = np.zeros(0)  # for a fast lookup of maxima
        self._is_conditioned = context.is_conditioned

    def create_branch(self) -> "ModeSet":
        """Return a copy with its own `modes` list and zero `visit_counts`."""
        branch = copy(self)
        branch.modes, branch.visit_counts = list(self.modes), np.zeros_like(self.visit_counts)
        return branch

    def add_mode(self, mode: Mode) -> int:
        """Append `mode`, and return its index."""
        self.modes.append(mode)
        self.visit_counts = np.vstack([self.visit_counts, [0, 0]])
        self._centres = np.vstack([self._centres, mode.extent.centre])
        self._radii = np.vstack([self._radii, mode.extent.radius])
        self._maximum_logps = np.append(self._maximum_logps, mode.maximum_logp)
        return len(self.modes) - 1

    def replace_mode(self, k: int, mode: Mode) -> None:
        """Replace entry `k` by `mode`, and transfer its visit counts if it was merged."""
        self.modes[k] = mode
        self._centres[k], self._radii[k] = mode.extent.centre, mode.extent.radius
        self._maximum_logps[k] = mode.maximum_logp
        if mode.merged_into is not None:
            root, counts = self.find_root(mode.merged_into), self.visit_counts
            counts[root], counts[k] = counts[root] + counts[k], 0

    def find_root(self, k: int) -> int:
        """Return the index of the mode that `k` is merged into, or `k`."""
        while (merged_into := self.modes[k].merged_into) is not None:
            k = merged_into
        return k

    def find_enclosing_modes(self, position: Vector, angles: Indices) -> Indices:
        """Return the indices of the modes whose boxes contain `position`."""
        offsets = position - self._centres
        if angles.size:
            offsets[:, angles] = wrap_angles(offsets[:, angles])
        return (np.abs(offsets) <= self._radii).all(1).nonzero()[0]

    def find_by_maximum(
        self,
        context: WarmupContext,
        position: Vector,
        logp: float,
        is_eligible: Callable[[int], bool] = _is_always_eligible,
    ) -> int | None:
        """Return the index of an eligible mode whose maximum is at `position`, if any."""
        matches = np.flatnonzero(np.abs(self._maximum_logps - logp) < _LOGP_TOLERANCE)
        for k in filter(is_eligible, matches.tolist()):
            mode = self.modes[k]
            if mode.is_at_maximum(mode.unwrap_angles(position, context.structure.angles)):
                return self.find_root(k)
        return None

    def assign_point(
        self,
        context: WarmupContext,
        position: Vector,
        logp: float,
        is_eligible: Callable[[int], bool] = _is_always_eligible,
    ) -> int | None:
        """Return the index of the most probable eligible mode that contains `position`, if any."""
        angles = context.structure.angles
        if (k := self.find_by_maximum(context, position, logp, is_eligible)) is not None:
            return k
        enclosing = list(filter(is_eligible, self.find_enclosing_modes(position, angles).tolist()))
        merged = [k for k in enclosing if self.modes[k].merged_into is not None]
        unmerged = [k for k in enclosing if self.modes[k].merged_into is None]
        indices = unmerged + merged[-_MAX_MERGED_TESTS:]
        near = [(k, self.modes[k], self.modes[k].unwrap_angles(position, angles)) for k in indices]
        if len(unmerged) > 1:
            near.sort(key=lambda entry: -entry[1].compute_component_logp(context, entry[2]))
        for k, mode, unwrapped in near:
            if mode.contains_point(context, unwrapped, logp):
                return self.find_root(k)
        return None

    @property
    def dominant(self) -> Mode:
        """Return the fitted mode with the largest mass."""
        return max((mode for mode in self.modes if mode.is_fitted), key=lambda p: p.log_mass)

    def get_min_log_mass(self) -> float:
        """Return the log mass below which a candidate is negligible relative to measured modes."""
        measured = (mode for mode in self.modes if mode.merged_into is None and mode.is_measured)
        return max(mode.min_log_mass for mode in measured) - NEGLIGIBLE_NATS

    def list_relevant_modes(self) -> list[int]:
        """Return the indices of modes with possibly non-negligible mass, by decreasing mass."""
        threshold, modes = self.get_min_log_mass(), self.modes
        unmerged = (k for k, mode in enumerate(modes) if mode.merged_into is None)
        ranked = sorted(unmerged, key=lambda k: -modes[k].log_mass)
        return [
            k
            for rank, k in enumerate(ranked)
            if modes[k].log_mass + modes[k].uncertainty >= threshold
            or (modes[k].is_fitted and modes[k].bounds[1] > threshold)
            or (self._is_conditioned and rank < _MIN_CONDITIONAL_COUNT and modes[k].is_measured)
        ]

    def get_fractions(self, indices: list[int]) -> Vector:
        """Return the mass fractions of `indices`, with upper bounds for unmeasured candidates."""
        modes = [self.modes[k] for k in indices]
        limit = max(mode.log_mass for mode in modes if mode.is_measured)
        return special.softmax(
            [m.log_mass if m.is_measured else min(m.log_mass + m.uncertainty, limit) for m in modes]
        )

    def get_unresolved_fraction(self) -> float:
        """Return the mass fraction that is unmeasured, beyond MAX_MODES, or visited only once.

        By the Good-Turing estimate, the unvisited mass is about equal to the mass visited once.
        """
        indices = self.list_relevant_modes()
        is_unresolved = [
            rank >= MAX_MODES
            or not self.modes[k].is_measured
            or (self.visit_counts[k].sum() == 1 and len(indices) > 1)
            for rank, k in enumerate(indices)
        ]
        return float(self.get_fractions(indices) @ np.array(is_unresolved))
