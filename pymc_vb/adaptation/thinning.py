"""The number of transitions in each stored draw."""

from collections.abc import Sequence
from math import prod

import numpy as np

from pymc_vb.core.compiled import Indices

_DRAW_OVERHEAD = 800.0  # microseconds per draw for building, compiling and PyMC's overhead
_MIN_DRAW_COST = 60.0  # minimum microseconds per draw
_BASE_DRAW_COST = 3000.0  # microseconds per draw that are always allowed
_DEFAULT_DRAW_COUNT = 1000  # draws over which the cost of warm-up is amortised
_MAX_AUTOCORRELATION = 0.5  # between consecutive draws
_MAX_COLUMN_COUNT = 2000  # monitored coordinates
_LAGS = (1, 3, 9, 27)  # a slow component of low variance appears only at long lags
_MIN_ROWS_PER_LAG = 8  # for a usable estimate
_MIN_CORRELATION = 0.15  # at a long lag, below which it may be noise
_MAX_OVERHEAD_RATIO = 3  # maximum ratio of a draw's cost to the fixed cost
_MAX_DRAW_COST = 30_000.0  # microseconds


def select_monitored_columns(size: int, shapes: Sequence[tuple[int, ...]]) -> Indices:
    """Return all `size` column indices, or up to an equal number per variable in `shapes`."""
    if size < _MAX_COLUMN_COUNT:
        return np.arange(size)
    blocks = np.split(np.arange(size), np.cumsum([prod(shape) for shape in shapes], dtype=int))
    return np.concatenate(
        [block[:: 1 + block.size * len(blocks) // _MAX_COLUMN_COUNT] for block in blocks]
    )


def estimate_max_autocorrelation(draws: np.ndarray) -> float:
    """Return the maximum lag-1 autocorrelation of the columns of `draws` and their deviations.

    `draws` may be a stack of chains, whose differences then count as autocorrelation.
    """
    chains = draws.reshape(-1 if draws.ndim > 2 else 1, *draws.shape[-2:])
    rows, n = chains.shape[1], len(chains) * chains.shape[1]
    centred = chains - np.median(chains, axis=(0, 1))
    features = np.concatenate([centred, np.abs(centred)], axis=2)
    features -= features.mean((0, 1))
    power = (features**2).sum((0, 1))
    features = features[..., power > 0] / np.sqrt(power[power > 0])
    if features.size == 0:
        return 1 - 1 / n
    allowance = np.sqrt(2 * np.log(features.shape[2]) / n)  # for multiple comparisons
    maximum = 0.0
    for lag in (lag for lag in _LAGS if _MIN_ROWS_PER_LAG * lag <= n and lag < rows):
        products = np.einsum("crf,crf->f", features[:, lag:], features[:, :-lag])
        estimate = products.max() * rows / (rows - lag)
        estimate -= (1 - estimate) * allowance * (1 if lag == 1 else 2)
        if estimate < (0 if lag == 1 else _MIN_CORRELATION):
            break
        maximum = max(maximum, estimate ** (1 / lag))
    return min(maximum, 1 - 1 / n)


def choose_transition_count(correlation: float, transition_cost: float, warmup_cost: float) -> int:
    """Return the transitions per draw that maximise ESS per time, at lag-1 `correlation`."""
    fixed_cost = _DRAW_OVERHEAD + warmup_cost / _DEFAULT_DRAW_COUNT
    # Raise `max_cost` if that is required to reach _MAX_AUTOCORRELATION.
    required_cost = (
        transition_cost
        * np.log(_MAX_AUTOCORRELATION)
        / np.log(max(correlation, np.finfo(float).eps))
    )
    max_cost = np.clip(
        max(_MAX_OVERHEAD_RATIO * fixed_cost, required_cost), _BASE_DRAW_COST, _MAX_DRAW_COST
    )
    max_count = max(int(max_cost / transition_cost), 1)
    counts = np.arange(
        min(int(max(_MIN_DRAW_COST, required_cost) / transition_cost) + 1, max_count), max_count + 1
    )
    residual = correlation**counts
    return int(
        counts[np.argmax((1 - residual) / (1 + residual) / (fixed_cost + counts * transition_cost))]
    )
