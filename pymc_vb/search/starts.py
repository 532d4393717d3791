"""Starts for local searches: dispersed around the prior, or derived from known modes."""

from collections.abc import Sequence
from math import prod

import numpy as np
from scipy import special

from pymc_vb.core.compiled import Matrix, Vector
from pymc_vb.core.target import Prior

# The kinds of dispersed start.
JOINT, MARGINAL, NEAR, WIDE = range(4)
_KIND_CYCLE = np.array([JOINT, MARGINAL, NEAR, JOINT, WIDE, MARGINAL, NEAR, JOINT])

_QUANTILES = np.array([0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97])  # estimable from 64 draws
FLAT_WIDTH = 300.0  # used for a flat prior, since data are rarely in larger units
_MAX_PRIOR_WIDTH = 1e6  # above it, a prior is effectively flat
_MIN_WIDENING = 2.0  # factor on the prior width, for WIDE starts
_MAX_COMPONENT_COUNT = 12  # length of an axis that may index components or factors
_PERMUTATION_FRACTION = 0.7  # of symmetric images
_SIGN_FLIP_FRACTION = 0.3  # of permutations that also change signs
_MAX_CROSSOVER_FRACTION = 0.6  # of coordinates taken from a random start


class StartGenerator:
    """Generates unconstrained points, of which `d` coordinates are continuous.

    Of every eight starts, three are prior draws and two are stratified marginal draws. Two
    are near the origin, at scales from 1 to the prior's, for vague priors. One is wider than the
    prior, for prior-data conflict. All but prior draws are stratified over the discrete values.
    """

    def __init__(self, prior: Prior, d: int, flat_width: Vector | float = FLAT_WIDTH) -> None:
        self._prior, self._d, self._origin = prior, d, prior.origin[:d]
        draws = prior.get_finite_draws()[:, :d]
        self._knots = knots = np.quantile(draws, _QUANTILES, axis=0)
        self._is_flat = knots[0] == knots[-1]
        self.width = np.where(self._is_flat, flat_width, (knots[-2] - knots[1]) / 2)

    @property
    def log_volume(self) -> float:
        """Return the approximate log volume of the prior."""
        return float(np.log(np.sqrt(2 * np.pi) * self.width).sum())

    def draw_dispersed_starts(
        self,
        n: int,
        max_widening: float,
        rng: np.random.Generator,
        part: int = 0,
        part_count: int = 1,
    ) -> Matrix:
        """Return one `part` of `n` starts, up to `max_widening` times as wide as the prior."""
        joint_count = int((np.resize(_KIND_CYCLE, n) == JOINT).sum())
        others = self.draw_marginal(n - joint_count, max_widening, rng)
        others = others[rng.permutation(len(others))][part::part_count]
        # Missing prior draws are replaced by points near the origin.
        near = self._draw_kinds(np.full(joint_count, NEAR), max_widening, rng)[part::part_count]
        drawn = self._prior.draw(len(near), int(rng.integers(2**62)) + part * n)[: len(near)]
        missing = ~np.isfinite(drawn)
        missing[:, : self._d] |= self._is_flat
        near[: len(drawn)] = np.where(missing, near[: len(drawn)], drawn)
        return np.vstack([near, others])

    def draw_marginal(self, n: int, max_widening: float, rng: np.random.Generator) -> Matrix:
        """Return `n` starts of all kinds except JOINT, so that no joint prior draw is needed."""
        return self._draw_kinds(np.resize(_KIND_CYCLE[_KIND_CYCLE != JOINT], n), max_widening, rng)

    def _draw_kinds(
        self, kinds: np.ndarray, max_widening: float, rng: np.random.Generator
    ) -> Matrix:
        n, scores = kinds.size, np.empty((kinds.size, self._d))
        for kind in np.unique(kinds):
            rows = kinds == kind
            scores[rows] = special.ndtri(_draw_latin_hypercube(rows.sum(), self._d, rng))
        # Interpolate and extrapolate the quantiles linearly in their normal scores.
        levels, median = special.ndtri(_QUANTILES), self._knots[_QUANTILES.size // 2]
        interval = np.clip(np.searchsorted(levels, scores) - 1, 0, _QUANTILES.size - 2)
        low, high = (np.take_along_axis(self._knots, interval + i, axis=0) for i in (0, 1))
        marginal = low + (high - low) * (scores - levels[interval]) / np.diff(levels)[interval]

        radius = np.clip(self.width.max(initial=1.0), 1.0, _MAX_PRIOR_WIDTH) ** rng.random((n, 1))
        near = self._origin + np.minimum(radius, self.width) * scores
        widening = _MIN_WIDENING * (max_widening / _MIN_WIDENING) ** rng.random((n, 1))
        wide = median + (marginal - median) * widening
        starts = np.where((kinds == WIDE)[:, None], wide, marginal)
        starts = np.where(self._is_flat | (kinds == NEAR)[:, None], near, starts)
        support, discrete_count = self._prior.support, self._prior.origin.size - self._d
        lower, upper = support[len(support) - discrete_count :].T
        values = lower + np.floor(_draw_latin_hypercube(n, lower.size, rng) * (upper - lower + 1))
        return np.hstack([starts, values])


def _draw_latin_hypercube(n: int, columns: int, rng: np.random.Generator) -> Matrix:
    """Return a Latin hypercube sample of `n` rows."""
    # SciPy's LatinHypercube loops over the columns in Python, which is slow for large models.
    strata = rng.permuted(np.tile(np.arange(n)[:, None], columns), axis=0)
    return (strata + rng.random(strata.shape)) / max(n, 1)


def draw_crossovers(
    positions: Matrix, donors: Matrix, weights: Vector, rng: np.random.Generator
) -> Matrix:
    """Return `positions` with a random subset of each row's coordinates taken from `donors`.

    Each row takes one coordinate, chosen by `weights`. A third of rows also take a random subset.
    """
    n = len(positions)
    redrawn = rng.random(positions.shape) < rng.uniform(
        -2 * _MAX_CROSSOVER_FRACTION, _MAX_CROSSOVER_FRACTION, (n, 1)
    )
    redrawn[np.arange(n), rng.choice(weights.size, n, p=weights / weights.sum())] = True
    return np.where(redrawn, donors, positions)


def draw_symmetric_image(
    position: Vector, shapes: Sequence[tuple[int, ...]], rng: np.random.Generator
) -> Vector:
    """Return `position` with its components permuted or the signs of random variables flipped.

    Mixtures and factor models have such an image of every mode, however small its basin.
    """
    image = position.copy()
    ends = np.cumsum([prod(shape) for shape in shapes])
    blocks = [part.reshape(s) for part, s in zip(np.split(image, ends), shapes, strict=False)]
    lengths = sorted({k for shape in shapes for k in shape if 1 < k <= _MAX_COMPONENT_COUNT})
    if lengths and rng.random() < _PERMUTATION_FRACTION:
        k = lengths[rng.integers(len(lengths))]
        order = rng.permutation(k)
        order = order[::-1] if (order == np.arange(k)).all() else order
        signs = rng.choice([-1, 1], k) if rng.random() < _SIGN_FLIP_FRACTION else 1
        for block in blocks:
            for axis in np.flatnonzero(np.equal(block.shape, k))[-1:]:
                view = np.moveaxis(block, axis, -1)
                view[...] = view[..., order] * signs
    elif blocks:
        flipped = rng.random(len(blocks)) < 0.5
        flipped[rng.integers(len(blocks))] = True
        for block, flip in zip(blocks, flipped, strict=True):
            block *= -1 if flip else 1
    return image
