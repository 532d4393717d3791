"""Incomplete LDLᵀ factorisation on a fixed pattern, with its solves and reverse-mode derivative."""

from contextlib import suppress
from functools import reduce
from typing import Annotated

import numpy as np
from numba import types
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.linalg import SuperLU, splu

from pymc_vb.core.compiled import Vector, jit_function, jit_helper
from pymc_vb.core.plugins import Plugin

# Unsigned, so that numba omits the test for a negative index.
Offsets = Annotated[NDArray[np.uint32], types.uint32[::1]]
OffsetMatrix = Annotated[NDArray[np.uint32], types.uint32[:, ::1]]

_MIN_PIVOT = 1e-12  # relative to its diagonal entry, below which it is rounding error
_MAX_UPDATES_PER_ROW = 400  # on average; above it, factorisation is too expensive
_OPERATIONS_PER_UPDATE = 16  # multiply-adds equal in time to an update and its derivative
_OPERATIONS_PER_MULTIPLIER = 30  # multiply-adds for one entry of L in four solves


class SparseFactor(Plugin):
    """The factorisation L D Lᵀ of a symmetric matrix, with no entry outside a fixed pattern.

    `values` has D, then the entries of L D at `rows` and `columns`, in the order of elimination.
    `multipliers` has those of L. A row (t, a, b, d) of `updates` subtracts values[a] × values[b] /
    values[d] from values[t]. `slots` has the index in `values` of each entry of the matrix.
    """

    rows: Offsets
    columns: Offsets
    slots: Offsets
    updates: OffsetMatrix
    values: Vector
    multipliers: Vector

    def __init__(self, lower: sparse.coo_array, order: np.ndarray, pairs: np.ndarray) -> None:
        """Build a factor for entries `pairs`, given L's pattern `lower` permuted by `order`."""
        n, keys = order.size, np.sort(lower.col.astype(np.int64) * order.size + lower.row)
        columns, rows = np.divmod(keys, n)

        def find_slots(first: np.ndarray, second: np.ndarray) -> np.ndarray:
            """Return the `values` index of each permuted (`first`, `second`), or -1 if absent."""
            key = np.minimum(first, second) * n + np.maximum(first, second)
            index = np.searchsorted(keys, key)
            slots = np.where(np.append(keys, -1)[index] == key, n + index, -1)
            return np.where(first == second, order[first], slots)

        counts = np.arange(keys.size) - np.searchsorted(columns, columns) + 1
        a = np.repeat(np.arange(keys.size), counts)
        b = a - np.arange(a.size) + np.repeat(counts.cumsum() - counts, counts)
        updates = np.column_stack([find_slots(rows[a], rows[b]), n + a, n + b, order[columns[a]]])
        self.updates = updates[updates[:, 0] >= 0].astype(np.uint32)
        self.slots = find_slots(*np.argsort(order)[pairs]).astype(np.uint32)
        self.rows, self.columns = order[rows].astype(np.uint32), order[columns].astype(np.uint32)
        self.values, self.multipliers = np.zeros(n + keys.size), np.zeros(keys.size)
        self.operation_count = _OPERATIONS_PER_UPDATE * len(self.updates)
        self.operation_count += _OPERATIONS_PER_MULTIPLIER * keys.size
        self.pack_fields()

    @property
    def pivots(self) -> Vector:
        """The diagonal of D."""
        return self.values[: self.values.size - self.rows.size]

    def solve_system(self, vector: Vector) -> Vector:
        """Return (L D Lᵀ)⁻¹ `vector`."""
        solution = vector.copy()
        solve_lower(self, solution)
        solution /= self.pivots
        solve_upper(self, solution)
        return solution

    def multiply_vector(self, vector: Vector) -> Vector:
        """Return L D Lᵀ `vector`."""
        scaled = vector.copy()
        multiply_upper(self, scaled)
        scaled *= self.pivots
        return scaled + np.bincount(self.rows, self.multipliers * scaled[self.columns], vector.size)


class FactorPlanner:
    """Orders a pattern by minimum degree, and measures the fill of its exact factor.

    A matrix has its entries at the indices `pairs`: the diagonal in order, then one triangle. The
    fill is the largest among `matrices`, of which the first must be positive definite.
    """

    def __init__(self, pairs: np.ndarray, *matrices: Vector) -> None:
        first = _factorise_exactly(pairs, matrices[0])
        self._pairs, self._order, magnitudes = pairs, np.argsort(first.perm_c), []
        factors = [first]
        for entries in matrices[1:]:
            with suppress(RuntimeError):  # SuperLU found it singular
                factors.append(_factorise_exactly(pairs, entries))
        for exact in (each for each in factors if (each.perm_r == first.perm_c).all()):
            roots = np.sqrt(np.abs(exact.U.diagonal()))
            if exact is first or (exact.U.diagonal() > 0).all():
                magnitudes.append(
                    sparse.csc_array(abs(sparse.csc_array(exact.L)) * roots / roots[:, None])
                )
        self._magnitudes = reduce(sparse.csc_array.maximum, magnitudes)
        permuted = np.sort(first.perm_c[pairs], axis=0)[::-1]
        self._required = sparse.csc_array((np.ones(pairs.shape[1], bool), tuple(permuted)))

    def build_factor(self, tolerance: float) -> SparseFactor | None:
        """Return a factor without the fill below `tolerance`, or None if it is too dense."""
        lower = sparse.tril((self._magnitudes > tolerance) + self._required, -1, format="coo")
        if (np.bincount(lower.col) ** 2).sum() / 2 > _MAX_UPDATES_PER_ROW * self._order.size:
            return None
        return SparseFactor(lower, self._order, self._pairs)


def _factorise_exactly(pairs: np.ndarray, entries: Vector) -> SuperLU:
    n = pairs.max() + 1
    indices = np.hstack([pairs, pairs[::-1, n:]])
    matrix = sparse.csc_array((np.r_[entries, entries[n:]], tuple(indices)))
    return splu(matrix, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})


@jit_function
def factorise_entries(factor: SparseFactor, entries: Vector) -> bool:
    """Factorise the matrix `entries` into `factor`; return whether every pivot is positive."""
    values, updates, slots, columns = factor.values, factor.updates, factor.slots, factor.columns
    multipliers, n = factor.multipliers, values.size - columns.size
    for i in range(values.size):
        values[i] = 0.0
    for e in range(slots.size):
        values[slots[e]] = entries[e]
    for u in range(len(updates)):
        product = values[updates[u, 1]] * values[updates[u, 2]]
        values[updates[u, 0]] -= product / values[updates[u, 3]]
    is_positive, scaled = True, values[n:]
    for i in range(n):
        is_positive &= _MIN_PIVOT * abs(entries[i]) < values[i] < np.inf
    for p in range(columns.size):
        multipliers[p] = scaled[p] / values[columns[p]]
    return is_positive


@jit_helper
def pull_back_factorisation(factor: SparseFactor, adjoints: Vector, output: Vector) -> None:
    """Write the gradient in the matrix entries to `output`, given `adjoints` of D and L."""
    values, updates, slots, columns = factor.values, factor.updates, factor.slots, factor.columns
    multipliers, off_diagonal = factor.multipliers, adjoints[values.size - columns.size :]
    for p in range(columns.size):
        off_diagonal[p] /= values[columns[p]]
        adjoints[columns[p]] -= off_diagonal[p] * multipliers[p]
    for u in range(len(updates) - 1, -1, -1):
        t, a, b, d = updates[u, 0], updates[u, 1], updates[u, 2], updates[u, 3]
        inverse, adjoint = 1 / values[d], adjoints[t]
        first, second = values[a] * inverse, values[b] * inverse
        adjoints[a] -= adjoint * second
        adjoints[b] -= adjoint * first
        adjoints[d] += adjoint * first * second
    for e in range(slots.size):
        output[e] = adjoints[slots[e]]


@jit_function
def solve_lower(factor: SparseFactor, vector: Vector) -> None:
    """Multiply `vector` by L⁻¹ in place."""
    rows, columns, multipliers = factor.rows, factor.columns, factor.multipliers
    for p in range(rows.size):
        vector[rows[p]] -= multipliers[p] * vector[columns[p]]


@jit_function
def solve_upper(factor: SparseFactor, vector: Vector) -> None:
    """Multiply `vector` by L⁻ᵀ in place."""
    rows, columns, multipliers = factor.rows, factor.columns, factor.multipliers
    for p in range(rows.size - 1, -1, -1):
        vector[columns[p]] -= multipliers[p] * vector[rows[p]]


@jit_function
def multiply_upper(factor: SparseFactor, vector: Vector) -> None:
    """Multiply `vector` by Lᵀ in place."""
    rows, columns, multipliers = factor.rows, factor.columns, factor.multipliers
    for p in range(rows.size):
        vector[columns[p]] += multipliers[p] * vector[rows[p]]
