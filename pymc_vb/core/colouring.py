"""Greedy colouring of the rows of a sparse pattern."""

import numpy as np
from scipy import sparse

from pymc_vb.core.compiled import Indices


def colour_rows(incidence: sparse.csr_array, max_count: int) -> Indices:
    """Colour `incidence` rows, with no shared column per colour; return -1 beyond `max_count`."""
    colours = np.zeros(incidence.shape[0], np.int64)
    if incidence.astype(np.int64).sum(0).max(initial=0) <= 1:
        return colours
    used = [0] * incidence.shape[1]  # the colours at each column, as bits
    columns, ends = incidence.indices.tolist(), incidence.indptr.tolist()
    for row in range(colours.size):
        row_columns, taken = columns[ends[row] : ends[row + 1]], 0
        for column in row_columns:
            taken |= used[column]
        free = ~taken & (taken + 1)
        colours[row] = free.bit_length() - 1 if free < 1 << max_count else -1
        for column in row_columns if colours[row] >= 0 else ():
            used[column] |= free
    return colours
