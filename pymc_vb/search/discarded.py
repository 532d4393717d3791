"""Clustering of discarded local searches, to select which to check by a full fit.

A short run can underestimate the log mass by more than one nat per coordinate. Runs that reach the
same mode end within `_MAX_DISTANCE` of each other, whereas stalled runs form no cluster.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pymc_vb.core.compiled import Vector

_MAX_DISTANCE = 4.0  # root mean square distance between neighbours, in conditional sds
_LOGP_SD_COUNT = 4.0  # standard deviations between the logps of neighbours
_MAX_COLUMN_COUNT = 200  # coordinates that are compared
_MAX_COMPARED_COUNT = 512  # runs, since the pairwise comparison has quadratic cost


class DiscardedRun(NamedTuple):
    """The final `position` of a run, its mean `logp`, and each continuous coordinate's scale."""

    position: Vector
    logp: float
    scales: Vector


def iterate_clusters(runs: Sequence[DiscardedRun]) -> Iterator[tuple[Vector, int]]:
    """Yield a position from each cluster of `runs` and its run count, the largest first."""
    runs = sorted(runs[:_MAX_COMPARED_COUNT], key=lambda run: -run.logp)
    if not runs:
        return
    positions, logps, scales = map(np.array, zip(*runs, strict=True))
    columns = np.arange(scales.shape[1])[:: 1 + scales.shape[1] // _MAX_COLUMN_COUNT]
    points, scales = positions[:, columns], scales[:, columns]
    squares = [(((points - x) / s) ** 2).sum(1) for x, s in zip(points, scales, strict=True)]
    is_near = np.array(squares) <= _MAX_DISTANCE**2 * columns.size
    is_near &= np.abs(logps - logps[:, None]) <= _LOGP_SD_COUNT * np.sqrt(positions.shape[1])
    while (counts := is_near.sum(1)).any():
        members = is_near[index := counts.argmax()].copy()
        yield positions[index], int(counts[index])
        is_near[members] = is_near[:, members] = False
