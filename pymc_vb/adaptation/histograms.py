"""Independent histograms of the swept coordinates."""

import numpy as np

from pymc_vb.core.compiled import Matrix
from pymc_vb.core.histograms import BIN_COUNT, Histograms
from pymc_vb.core.metric import NORMAL_ENTROPY
from pymc_vb.core.state import State

_RANGE_MARGIN = 0.25  # of the observed range, on each side, if the support is too wide
_MAX_PSEUDO_COUNT = 0.5  # added to each plausible bin
_PLAUSIBLE_FRACTION = 0.05  # of the draws, over sqrt(column count), added to a plausible bin
_UNIFORM_FRACTION = 0.001  # of the draws, spread over all bins of all columns
_PROPOSAL_EDGE_COUNT = 11  # of a continuous coordinate; its other edges are quantiles


def fit_histograms(values: Matrix, state: State) -> Histograms:
    """Return smoothed histograms of the columns of `values`.

    Unobserved values in a column's range get a pseudo-count that decreases with the column count,
    so that a joint draw of all columns has a low probability of containing such a value.
    """
    (n, m), real_count = values.shape, int((~state.is_integer).sum())
    edges, plausible = np.empty((m, BIN_COUNT + 1)), np.ones((m, BIN_COUNT), bool)
    edges[real_count:], plausible[real_count:] = _build_integer_edges(
        values[:, real_count:], state.support[real_count:]
    )
    if real_count:
        edges[:real_count] = _build_real_edges(values[:, :real_count], state.bin_edges[:real_count])
    plausible[:, [0, -1]] = False
    below = np.stack([(values < edge).sum(0) for edge in edges[:, 1:-1].T], axis=1)
    counts = np.diff(below, prepend=0, append=n) + _UNIFORM_FRACTION * n / (BIN_COUNT * max(m, 1))
    counts += plausible * min(_MAX_PSEUDO_COUNT, _PLAUSIBLE_FRACTION * n / max(m, 1) ** 0.5)
    return Histograms(edges, counts / counts.sum(1, keepdims=True))


def estimate_entropy(values: Matrix, state: State) -> float:
    """Return the summed entropy of the columns of `values`, estimated without histograms."""
    spread = np.exp(2 * NORMAL_ENTROPY) * values.var(0, ddof=1)
    as_normal = np.log(spread + np.where(state.is_integer, 1, np.finfo(float).tiny)) / 2
    # Categories have no variance. Miller's term corrects the bias of the plug-in estimate.
    frequencies = (values[:, None] == values).mean(0)
    by_frequency = -np.log(frequencies).mean(0) + ((1 / frequencies).mean(0) - 1) / (
        2 * len(values)
    )
    return float(np.where(state.has_exact_support, by_frequency, as_normal).sum())


def _build_integer_edges(values: Matrix, support: Matrix) -> tuple[Matrix, np.ndarray]:
    low, high = values.min(0), values.max(0)
    margin = np.ceil((high - low) * _RANGE_MARGIN) + 1
    is_narrow = support[:, 1] - support[:, 0] < BIN_COUNT - 2
    low = np.minimum(low, np.where(is_narrow, support[:, 0], low - margin))
    high = np.maximum(high, np.where(is_narrow, support[:, 1], high + margin))
    width = np.ceil((high - low + 1) / (BIN_COUNT - 2))
    edges = low[:, None] + width[:, None] * np.arange(-1, BIN_COUNT)
    return edges, edges[:, :-1] <= high[:, None]


def _build_real_edges(values: Matrix, proposals: Matrix) -> Matrix:
    """Return bin edges: quantiles of `values`, and a subset of `proposals` for unvisited modes."""
    indices = np.linspace(0, proposals.shape[1] - 1, _PROPOSAL_EDGE_COUNT).astype(int)
    quantiles = np.quantile(
        values, np.linspace(0, 1, BIN_COUNT - 1 - _PROPOSAL_EDGE_COUNT), axis=0
    ).T
    inner = np.sort(np.hstack([quantiles, proposals[:, indices]]), axis=1)
    min_width = np.diff(proposals).min(1, keepdims=True)
    inner = inner[:, :1] + np.cumsum(
        np.maximum(np.diff(inner, prepend=inner[:, :1]), min_width / BIN_COUNT), 1
    )
    tail = np.ptp(inner, axis=1, keepdims=True) / BIN_COUNT
    return np.hstack([inner[:, :1] - tail, inner, inner[:, -1:] + tail])
