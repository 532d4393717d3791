"""Independent distributions and proposals for the swept coordinates."""

from dataclasses import dataclass, field

import numpy as np
from scipy.special import entr

from pymc_vb.core.compiled import Flags, Matrix, Vector, jit_function, jit_helper

LOW, HIGH, STRIDE = range(3)  # columns of `State.support`
BIN_COUNT = 34  # in a histogram, including one bin for each tail
PROPOSAL_BIN_COUNT = 64  # equally likely bins in the proposal of a continuous coordinate
_SMALL_SUPPORT_SIZE = 16  # values, below which every proposal is uniform on the support
_UNIFORM_FRACTION = 0.25  # of integer proposals, that are uniform on the range
_LONG_STRIDE_FRACTION = 0.2  # of integer proposals, whose length is drawn on a log scale


@dataclass(frozen=True)
class Histograms:
    """Piecewise constant distributions, one in each row, with bins between successive `edges`.

    The first and last bins represent geometric tails, which halve with each bin width, so every
    value has positive probability. The edges of a discrete coordinate are integers.
    """

    edges: Matrix = field(default_factory=lambda: np.zeros((0, BIN_COUNT + 1)))
    probability: Matrix = field(default_factory=lambda: np.zeros((0, BIN_COUNT)))

    @property
    def quartiles(self) -> Matrix:
        """For each row, the outer edges of the bins that contain its interquartile range."""
        cumulative = self.probability.cumsum(1)
        bins = np.column_stack([(cumulative < 0.25).sum(1), (cumulative < 0.75).sum(1) + 1])
        return np.take_along_axis(self.edges, bins, axis=1)

    @property
    def entropy(self) -> Vector:
        """The entropy of each row, in nats."""
        return (entr(self.probability) + self.probability * np.log(np.diff(self.edges))).sum(1)

    @property
    def excess_entropy(self) -> float:
        """The total entropy minus that of each row's narrowest bin, in nats."""
        return float(self.entropy.sum() - np.log(np.diff(self.edges).min(1)).sum())

    def compute_logp(self, values: Matrix, is_selected: Flags) -> Vector:
        """Return the joint log density of the `is_selected` histograms at each row of `values`."""
        totals, selected = np.zeros(len(values)), values[:, is_selected].copy()
        _add_logps(self.edges[is_selected], self.probability[is_selected], selected, totals)
        return totals

    def find_disjoint_rows(self, other: "Histograms") -> Flags:
        """Return a mask of the rows whose interquartile range is disjoint from that in `other`."""
        first, second = self.quartiles, other.quartiles
        return (first[:, 1] <= second[:, 0]) | (second[:, 1] <= first[:, 0])


@jit_helper
def _find_bin(edges: Matrix, j: int, value: float) -> int:
    """Return the index of the bin of `edges[j]` that contains `value`, or of the nearest bin."""
    low, high = 0, edges.shape[1] - 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if value >= edges[j, middle] else (low, middle)
    return low


@jit_helper
def compute_histogram_logp(edges: Matrix, probability: Matrix, j: int, value: float) -> float:
    """Return the log density at `value` of histogram `j` in `edges` and `probability`."""
    b = _find_bin(edges, j, value)
    width, is_tail = edges[j, b + 1] - edges[j, b], b == 0 or b == BIN_COUNT - 1
    halvings = abs(np.floor((value - edges[j, b]) / width)) + 1 if is_tail else 0.0
    return np.log(probability[j, b] / width) - halvings * np.log(2.0)


@jit_function
def _add_logps(edges: Matrix, probability: Matrix, values: Matrix, totals: Vector) -> None:
    for n in range(totals.size):
        for j in range(len(edges)):
            totals[n] += compute_histogram_logp(edges, probability, j, values[n, j])


@jit_helper
def propose_from_bins(
    rng: np.random.Generator, edges: Matrix, j: int, value: float
) -> tuple[float, float]:
    """Return a draw from the equiprobable bins `edges[j]`, and its log Hastings factor."""
    quantile, current = rng.random() * (edges.shape[1] - 1), _find_bin(edges, j, value)
    b = int(quantile)
    if not edges[j, 0] <= value < edges[j, -1]:  # the reverse proposal has probability zero
        return value, 0.0
    width, current_width = edges[j, b + 1] - edges[j, b], edges[j, current + 1] - edges[j, current]
    return edges[j, b] + (quantile - b) * width, np.log(width / current_width)


@jit_helper
def propose_integer(
    rng: np.random.Generator, value: float, support: Matrix, j: int, is_exact: bool
) -> float:
    """Return a symmetric proposal from `value`, using the range and stride in `support[j]`.

    The proposal is a normal step scaled by the stride, a step of any length up to the range, or
    uniform on the range. If `is_exact`, the proposal remains inside the range.
    """
    low, high, kind = support[j, LOW], support[j, HIGH], rng.random()
    if (is_exact and high - low < _SMALL_SUPPORT_SIZE) or kind < _UNIFORM_FRACTION:
        other = low + np.floor(rng.random() * (high - low))
        return value if not low <= value <= high or low == high else other + (other >= value)
    stride = np.ceil(support[j, STRIDE] * abs(rng.standard_normal()))
    if kind < _UNIFORM_FRACTION + _LONG_STRIDE_FRACTION:
        stride = np.floor((high - low + 1) ** (rng.random() ** 2))
    other = value + (stride if rng.random() < 0.5 else -stride)
    return other if low <= other <= high or not is_exact else value
