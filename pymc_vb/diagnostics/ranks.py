"""Rank normalisation, vectorised over parameters."""

from functools import lru_cache

import numpy as np
from scipy.special import ndtri


def compute_doubled_ranks(values: np.ndarray) -> np.ndarray:
    """Return twice the zero-based ranks of `values` per parameter, so tied ranks are integers."""
    flat = values.reshape(len(values), -1)
    order = flat.argsort(axis=1)
    ordered = np.take_along_axis(flat, order, axis=1)
    starts = np.ones(flat.shape, bool)
    starts[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    first = np.flatnonzero(starts)
    lengths = np.diff(first, append=flat.size)
    sorted_ranks = np.repeat(2 * (first % flat.shape[1]) + lengths - 1, lengths)
    ranks = np.empty_like(order)
    np.put_along_axis(ranks, order, sorted_ranks.reshape(flat.shape), axis=1)
    return ranks.reshape(values.shape)


def compute_normal_scores(ranks: np.ndarray) -> np.ndarray:
    """Return Blom's normal scores for doubled `ranks`, as in Vehtari et al. (2021)."""
    return _build_score_table(ranks[0].size)[ranks]


def normalise_ranks(values: np.ndarray) -> np.ndarray:
    """Return the normal scores of `values` for each parameter, pooled over chains."""
    return compute_normal_scores(compute_doubled_ranks(values))


@lru_cache(maxsize=1)
def _build_score_table(size: int) -> np.ndarray:
    return ndtri((np.arange(2 * size - 1) / 2 + 5 / 8) / (size + 1 / 4))
