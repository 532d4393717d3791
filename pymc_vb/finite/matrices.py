"""Conversion and validation of transition matrices."""

from typing import Any

import numpy as np
from scipy import sparse

type Matrix = Any  # array_like, or any SciPy sparse matrix or array

MAX_DENSE_STATES = 5_000  # states; a dense matrix of this size takes 200 MB
TOLERANCE = 1e-9  # minimum relative error allowed in row sums and detailed balance


def to_real_array(values: Any, name: str) -> Any:
    """Return `values` as a NumPy or sparse array of real numbers."""
    array = values if sparse.issparse(values) else np.asarray(values)
    if array.dtype.kind not in "biufO":
        raise TypeError(f"{name} must hold real numbers, but its dtype is {array.dtype}.")
    # A matrix of `Fraction` values has the object dtype.
    return array.astype(float) if array.dtype.kind == "O" else array


def read_matrix(matrix: Matrix, name: str, *, stochastic: bool = True) -> sparse.csr_array:
    """Return `matrix` as a CSR copy, with row sums of 1 or, if not `stochastic`, at most 1."""
    array = to_real_array(matrix, name)
    if array.ndim != 2 or array.shape[0] != array.shape[1] or array.shape[0] == 0:
        raise ValueError(
            f"{name} must be a square matrix with a row for each state, not of shape {array.shape}."
        )
    rows = sparse.csr_array(array.astype(float), copy=True)
    rows.sum_duplicates()
    rows.eliminate_zeros()
    if not np.isfinite(rows.data).all():
        raise ValueError(f"{name} holds NaN or inf. Every entry must be a probability.")
    tolerance = get_tolerance(array)
    # A diagonal written as one minus the rest of its row can round to just below zero.
    if (rows.data < -tolerance / 100).any():
        raise ValueError(
            f"{name} has a negative entry, {rows.data.min():.3g}. "
            "Every entry must be a probability."
        )
    rows.data = rows.data.clip(min=0)
    rows.eliminate_zeros()

    row_sums = rows.sum(axis=1)
    excess = np.abs(row_sums - 1) if stochastic else row_sums - 1
    worst_row = int(excess.argmax())
    if excess[worst_row] > tolerance:
        remedy = "Divide rows by their sum."
        if np.abs(rows.sum(axis=0) - 1).max() <= tolerance:
            remedy = "Its columns sum to 1: transpose it."
        kind, expected = ("stochastic", "1") if stochastic else ("sub-stochastic", "at most 1")
        raise ValueError(
            f"{name} is not {kind}: row {worst_row} sums to {row_sums[worst_row]:.10g}, "
            f"and must sum to {expected}. {remedy}"
        )
    rows.data /= np.repeat(row_sums if stochastic else row_sums.clip(min=1), np.diff(rows.indptr))
    return rows


def get_tolerance(matrix: Matrix) -> float:
    """Return the relative error to allow in `matrix`, given its dtype."""
    dtype = to_real_array(matrix, "The matrix").dtype
    return max(TOLERANCE, 100 * float(np.finfo(dtype).eps)) if dtype.kind == "f" else TOLERANCE


def remove_diagonal(rows: sparse.csr_array) -> sparse.csr_array:
    """Return the kernel `rows` without its holding probabilities."""
    return sparse.csr_array(rows - sparse.diags_array(rows.diagonal()))


def match_format(rows: sparse.csr_array, original: Matrix) -> Matrix:
    """Return `rows` as a sparse array if `original` is sparse, and as a dense array otherwise."""
    return sparse.csr_array(rows) if sparse.issparse(original) else rows.toarray()


def should_use_dense(rows: sparse.csr_array) -> bool:
    """Return whether dense linear algebra is faster than sparse for the matrix `rows`."""
    state_count = rows.shape[0]
    return state_count <= 500 or 20 * rows.nnz > state_count**2


def require_dense(rows: sparse.csr_array, operation: str, remedy: str) -> None:
    """Raise ValueError if `rows` is sparse and has more than `MAX_DENSE_STATES` states."""
    if rows.shape[0] > MAX_DENSE_STATES and not should_use_dense(rows):
        raise ValueError(
            f"{operation} needs a dense matrix, and is limited to {MAX_DENSE_STATES:,} states "
            f"for a sparse chain; this one has {rows.shape[0]:,}. {remedy}"
        )
