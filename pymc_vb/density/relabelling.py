"""Detection of the axis along which a mixture's components are exchangeable.

Detection is a heuristic based on trial permutations. Relabelling moves have a Metropolis test.
"""

from collections.abc import Callable, Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pymc as pm

from pymc_vb.core.compiled import Matrix, Vector
from pymc_vb.core.structure import IMPLIED_INDEX, Relabelling
from pymc_vb.density.layout import Block, Layout
from pymc_vb.density.variables import get_transform

_MAX_COMPONENT_COUNT = 20  # so that a permutation's index fits in 64 bits
_MAX_EXCLUDED_COUNT = 2  # variables with a non-component axis of the same length
_TRIAL_COUNT = 2  # points at which each permutation must preserve the log density


class _Part(NamedTuple):
    """One variable's contribution to a relabelling."""

    rows: np.ndarray
    labels: np.ndarray
    keys: np.ndarray


def find_relabelling(
    model: pm.Model,
    layout: Layout,
    support: Matrix,
    points: Matrix,
    logp: Callable[[Vector], float],
) -> Relabelling | None:
    """Return the largest relabelling that preserves `logp` at trial `points`, or None."""
    names = {
        value.name: getattr(get_transform(model, value), "name", "") for value in model.value_vars
    }
    kinds = [(block, names[block.name].removeprefix("chain")) for block in layout.blocks]
    lengths = {
        n + (kind == "simplex" and axis == len(b.shape) - 1)
        for b, kind in kinds
        for axis, n in enumerate(b.shape)
    }
    usable = ((x, expected) for x in points if np.isfinite(expected := logp(x)))
    trials: list[tuple[Vector, float]] = []
    for k in sorted((k for k in lengths if 1 < k <= _MAX_COMPONENT_COUNT), reverse=True):
        trials = trials or [trial for trial, _ in zip(usable, range(_TRIAL_COUNT), strict=False)]
        parts = [
            part for block, kind in kinds if (part := _build_part(block, kind, k, layout, support))
        ]
        for subset in _iterate_subsets(parts):
            found = Relabelling(*(np.concatenate(arrays) for arrays in zip(*subset, strict=True)))
            # A swap and a rotation generate every permutation.
            orders = np.array([1, 0, *range(2, k)]), np.roll(np.arange(k), 1)
            matches = (
                np.isclose(logp(found.permute_components(x, order)), expected, rtol=1e-9, atol=1e-6)
                for x, expected in trials
                for order in orders
            )
            if trials and found.keys.size and all(matches):
                return found
    return None


def _iterate_subsets(parts: list[_Part]) -> Iterator[tuple[_Part, ...]]:
    for size in range(len(parts), max(len(parts) - _MAX_EXCLUDED_COUNT - 1, 0), -1):
        yield from combinations(parts, size)


def _build_part(block: Block, kind: str, k: int, layout: Layout, support: Matrix) -> _Part | None:
    indices = np.arange(block.index_slice.start, block.index_slice.stop).reshape(block.shape)
    rows, labels = np.zeros((0, k), np.int64), np.zeros(0, np.int64)
    if block.is_swept:
        ranges = support[indices.ravel() - layout.n_continuous]
        is_label = block.dtype.kind != "f" and (ranges == [0, k - 1]).all()
        return _Part(rows, indices.ravel(), rows) if is_label else None
    # A simplex has one coordinate fewer than entries, and a proportion is a simplex of two.
    if kind == "logodds" and k == 2 and block.size == 1:
        indices, kind = indices.reshape(1), "simplex"
    if kind == "simplex":
        indices = np.insert(indices, indices.shape[-1], IMPLIED_INDEX, axis=-1)
    if not (axes := [axis for axis, length in enumerate(indices.shape) if length == k]):
        return None
    rows = np.vstack([np.moveaxis(indices, axis, -1).reshape(-1, k) for axis in axes])
    # A relabelling permutes all of `axes` together, so only their diagonal follows one component.
    diagonal = np.moveaxis(indices, axes, range(len(axes)))[(np.arange(k),) * len(axes)]
    keys = diagonal.reshape(k, -1).T
    is_key = (keys != IMPLIED_INDEX).all(1) & (kind != "circular")  # angles have no order
    return _Part(rows[rows[:, 0] != IMPLIED_INDEX], labels, keys[is_key])
