"""Sorting of exchangeable components, so that their k! orders form one mode.

The sampler's position holds the components in sorted order, and an auxiliary permutation maps them
to the model's. A soft window on the sort key multiplies the density. The windows of all the
permutations sum to one, so the model's distribution is unchanged.
"""

from math import lgamma
from typing import Any

import numpy as np
from numba import types

from pymc_vb.core.compiled import IndexMatrix, Indices, Vector, jit_helper
from pymc_vb.core.plugins import Plugin
from pymc_vb.core.structure import IMPLIED_INDEX, Relabelling
from pymc_vb.core.transform import FORWARD


class Sorting(Plugin):
    """Sorting of components by a sort key: the `weights`-weighted sum of `relabelling.keys`.

    The sorting window has width 1 in units of the sort key.
    """

    rows: IndexMatrix
    labels: Indices
    keys: IndexMatrix
    weights: Vector
    values: Vector
    log_tail_sums: Vector
    window_gradient: Vector

    def __init__(self, relabelling: Relabelling, weights: Vector) -> None:
        self.relabelling, self.rows, self.labels = relabelling, relabelling.rows, relabelling.labels
        self.keys, self.weights = relabelling.keys[weights != 0], weights[weights != 0]
        self.values, self.log_tail_sums, self.window_gradient = np.zeros((3, self.keys.shape[1]))
        self.pack_fields()

    @classmethod
    def get_signature(cls) -> Any:
        """Return the numba signature of the compiled function."""
        arguments = types.int64, types.int64[::1], types.float64[::1]
        return types.float64(cls.get_parameter_type(), *arguments)


@Sorting.implement
def apply_sorting(sorting: Sorting, operation: int, order: Indices, vector: Vector) -> float:
    """Permute `vector` by `order`; return the log window for FORWARD, or 0 for a pull-back."""
    if operation == FORWARD:
        log_window = _compute_log_window(sorting, vector)
        _permute_position(sorting, order, vector)
        return log_window
    _pull_back_gradient(sorting, order, vector)
    return 0.0


@jit_helper
def _compute_log_window(sorting: Sorting, position: Vector) -> float:
    """Return log(k! × the Plackett-Luce probability that the keys of `position` are ascending)."""
    keys, values, log_tail_sums = sorting.keys, sorting.values, sorting.log_tail_sums
    k = values.size
    total, log_tail_sum = lgamma(k + 1.0), -np.inf
    for i in range(k - 1, -1, -1):
        values[i] = 0.0
        for r in range(len(keys)):
            values[i] -= sorting.weights[r] * position[keys[r, i]]
        log_tail_sums[i] = log_tail_sum = np.logaddexp(log_tail_sum, values[i])
        total += values[i] - log_tail_sum
    for i in range(k):
        probability_sum = 0.0
        for earlier in range(i + 1):
            probability_sum += np.exp(values[i] - log_tail_sums[earlier])
        sorting.window_gradient[i] = probability_sum - 1
    return total


@jit_helper
def _permute_position(sorting: Sorting, order: Indices, position: Vector) -> None:
    k, rows, values = sorting.values.size, sorting.rows, sorting.values
    for r in range(len(rows)):
        total = 0.0
        for i in range(k):
            values[i] = -total if rows[r, i] == IMPLIED_INDEX else position[rows[r, i]]
            total += values[i]
        for i in range(k):
            if rows[r, order[i]] != IMPLIED_INDEX:
                position[rows[r, order[i]]] = values[i]
    for i in sorting.labels:
        position[i] = order[int(position[i])] if 0 <= position[i] < k else position[i]


@jit_helper
def _pull_back_gradient(sorting: Sorting, order: Indices, gradient: Vector) -> None:
    k, rows, values = sorting.values.size, sorting.rows, sorting.values
    for r in range(len(rows) - 1, -1, -1):
        for i in range(k):
            values[i] = 0.0 if rows[r, order[i]] == IMPLIED_INDEX else gradient[rows[r, order[i]]]
        is_simplex = rows[r, k - 1] == IMPLIED_INDEX
        for i in range(k - is_simplex):
            gradient[rows[r, i]] = values[i] - (values[k - 1] if is_simplex else 0.0)
    for r in range(len(sorting.keys)):
        for i in range(k):
            gradient[sorting.keys[r, i]] += sorting.weights[r] * sorting.window_gradient[i]
