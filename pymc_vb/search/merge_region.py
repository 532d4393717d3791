"""The region in which candidates from stalled local searches are merged into a known mode.

In a large hierarchical model, a local search often stalls in a funnel's neck, and only a long fit
merges it into a mode. After `_MIN_MERGED_COUNT` such fits, similar candidates are merged unfitted.
"""

from collections.abc import Sequence
from math import prod

import numpy as np

from pymc_vb.core.compiled import Vector
from pymc_vb.search.mode import Mode

_MIN_MERGED_COUNT = 3  # candidates merged by a fit, before the region is used
_DISTANCE_FACTOR = 1.5  # safety factor on the merged candidates' distances


class MergeRegion:
    """The candidates that were merged into `mode`, whose variables have `shapes`."""

    def __init__(self, mode: Mode, shapes: Sequence[tuple[int, ...]]) -> None:
        self._mode, sizes = mode, [prod(shape) for shape in shapes if prod(shape)]
        self._offsets = np.cumsum([0, *sizes[:-1]])
        self._merged: list[tuple[Vector, float]] = []

    def _compute_distances(self, candidate: Mode) -> Vector:
        """Return each variable's maximum distance from `candidate` to the mode, in box radii."""
        extent, d = self._mode.extent, self._mode.component.centre.size
        offsets = np.abs(candidate.component.centre - extent.centre[:d]) / extent.radius[:d]
        return np.maximum.reduceat(offsets, self._offsets) if d else offsets

    def add_candidate(self, candidate: Mode) -> None:
        """Record the distances and log mass of `candidate`, which was merged into the mode."""
        self._merged.append((self._compute_distances(candidate), candidate.log_mass))

    def can_merge(self, candidate: Mode) -> bool:
        """Return whether `candidate` is within the recorded distances and masses."""
        is_stalled = candidate.maximum is None and candidate.draws.shape[1] == candidate.sd.size
        if len(self._merged) < _MIN_MERGED_COUNT or not is_stalled:
            return False
        distances, masses = zip(*self._merged, strict=True)
        limits = np.maximum(_DISTANCE_FACTOR * np.max(distances, axis=0), 1)
        is_inside = bool((self._compute_distances(candidate) <= limits).all())
        return is_inside and candidate.log_mass <= max(masses)
