"""One region of an emulator: its design points, metric and fitted polynomial."""

from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np

from pymc_vb.core.compiled import Matrix, Vector
from pymc_vb.core.metric import Metric
from pymc_vb.metrics.low_rank import LowRankFactor, build_dense_metric
from pymc_vb.surrogate import piecewise
from pymc_vb.surrogate.regression import Term, evaluate_terms, fit_log_odds, fit_polynomial

_MIN_DESIGN_SIZE = 60  # design points in a model
_POINTS_PER_TERM = 1.5  # design points per quadratic term, so that the first fit is determined
_LOW_QUANTILE = 0.02  # of the design points' log densities
_LOGP_MARGIN = 6.0  # nats from `_LOW_QUANTILE` down to `min_logp`
_HALF_WEIGHT_DEPTH = 3.0  # nats below `min_logp` at which a point's weight is halved
_MAX_DEPTH = 100.0  # nats below `min_logp` at which a point is dropped
_MAX_POINT_COUNT = 4000  # latest evaluations used in a fit
_BOX_FACTOR = 1.1  # size of the bounding box relative to its points
_MIN_BOX_EXTENT = 0.5  # standard deviations
_MAX_OVERSHOOT = 3.0  # nats that a polynomial may exceed the highest logp, beyond the logp range
_CERTAIN_LOG_ODDS = 30.0  # of being in the support, if all nearby points are in it
_COVARIANCE_JITTER = 1e-10  # relative; keeps the covariance of coplanar points invertible


def get_design_size(d: int) -> int:
    """Return the number of design points of a model in `d` dimensions."""
    return max(int(_POINTS_PER_TERM * (d + 1) * (d + 2) / 2), _MIN_DESIGN_SIZE)


@dataclass(eq=False)
class LocalModel:
    """A region of `basin`, whose `design_points` sample the true density and have `logps`.

    `table` is the polynomial in the layout of `piecewise`, fitted to `eval_count` points with root
    mean square `residual`. `step` is the leapfrog step size. Each `*_rate` is a fraction of the
    last trial's proposals. `age` counts all rounds, and `pass_streak` the consecutive rounds with
    every `*_rate` below its threshold.
    """

    centre: Vector
    metric: Metric
    design_points: Matrix
    logps: Vector
    basin: int = 0
    table: Vector = field(default_factory=lambda: np.zeros(0))
    residual: float = 0.0
    eval_count: int = 0
    step: float = 0.5
    log_mass: float = 0.0
    rejection_rate: float = 1.0
    underprediction_rate: float = 1.0
    outside_rate: float = 1.0
    pass_streak: int = 0
    age: int = 0

    @property
    def min_logp(self) -> float:
        """The log density below which the region's density is negligible."""
        return float(np.quantile(self.logps, _LOW_QUANTILE)) - _LOGP_MARGIN

    @property
    def _factor(self) -> LowRankFactor:
        """The metric's factor, which has full rank."""
        return cast(LowRankFactor, self.metric.factor)

    def compute_score(self, positions: Matrix) -> Vector:
        """Return the model's normal log density at `positions`, which defines its region."""
        whitened = self.metric.whiten_offsets(positions - self.centre)
        constant = self.metric.log_volume + self.centre.size / 2 * np.log(2 * np.pi)
        return -0.5 * (whitened**2).sum(1) - constant

    def draw_normal(self, count: int, rng: np.random.Generator, scale: float = 1.0) -> Matrix:
        """Return `count` draws from the model's normal, widened by `scale`."""
        whitened = scale * rng.standard_normal((count, self.centre.size))
        return self.centre + self.metric.unwhiten_offsets(whitened)

    def replace_design_points(self, design_points: Matrix, logps: Vector) -> "LocalModel":
        """Return a copy with `design_points`, refitted if over 2 d + 2 of `logps` are distinct."""
        model = replace(self, design_points=design_points, logps=logps)
        if len(np.unique(logps)) > 2 * self.centre.size + 2:
            covariance = np.atleast_2d(np.cov(design_points.T))
            covariance += _COVARIANCE_JITTER * np.diag(self.metric.marginal_sd**2)
            model.centre, model.metric = design_points.mean(0), build_dense_metric(covariance)
        return model

    def split_region(self) -> list["LocalModel"]:
        """Return two new models, split at the median along the longest principal axis."""
        axis = self._factor.basis[self._factor.root_values.argmax()]
        projections = (self.design_points / self.metric.scale) @ axis
        template = replace(self, pass_streak=0, age=0, eval_count=0)
        upper = projections > np.median(projections)
        masks = [mask for mask in (upper, ~upper) if mask.any()]
        return [template.replace_design_points(self.design_points[m], self.logps[m]) for m in masks]

    def fit_table(self, positions: Matrix, logps: Vector) -> "LocalModel":
        """Return a copy with a polynomial fitted to `logps` at `positions`."""
        d, min_logp, count = self.centre.size, self.min_logp, logps.size
        positions, logps = positions[-_MAX_POINT_COUNT:], logps[-_MAX_POINT_COUNT:]
        axes = np.diag(self.metric.marginal_sd**-1)
        whitening = self._factor.basis / self.metric.scale / self._factor.root_values[:, None]
        rows = np.vstack([whitening, axes])
        z, is_relevant = rows @ (positions - self.centre).T, logps > min_logp
        spanned = np.hstack([z[:, is_relevant], rows @ (self.design_points - self.centre).T])
        low = np.minimum(_BOX_FACTOR * spanned.min(1), -_MIN_BOX_EXTENT)
        high = np.maximum(_BOX_FACTOR * spanned.max(1), _MIN_BOX_EXTENT)
        radius = max(_BOX_FACTOR * np.linalg.norm(spanned[:d], axis=0).max(), _MIN_BOX_EXTENT)
        extent = np.maximum(z / low[:, None], z / high[:, None]).max(0)
        extent = np.maximum(extent, np.linalg.norm(z[:d], axis=0) / radius)
        is_inside, in_support = extent <= 1, logps > -np.inf

        is_used = is_inside & (logps > min_logp - _MAX_DEPTH)
        polynomial = _fit_weighted(z[:, is_used], logps[is_used], min_logp)
        low_rows = np.flatnonzero(is_inside & in_support & ~is_used)
        # A point with a logp below the fitted range still bounds the polynomial from above.
        overpredicted = low_rows[_evaluate_polynomial(polynomial, z[:, low_rows]) > min_logp]
        if overpredicted.size:
            is_used[overpredicted] = True
            targets = np.where(logps > min_logp - _MAX_DEPTH, logps, min_logp - _LOGP_MARGIN)
            polynomial = _fit_weighted(z[:, is_used], targets[is_used], min_logp)
        is_near = extent < 2  # a support boundary often lies along a face of the box
        log_odds: dict[Term, float] = {(): _CERTAIN_LOG_ODDS}
        if not in_support[is_near].all():
            log_odds = fit_log_odds(z[:d, is_near], in_support[is_near])

        max_logp = max(logps.max(initial=min_logp), self.logps.max())
        terms = _build_term_rows(polynomial, log_odds)
        header = np.zeros(piecewise.HEADER_SIZE)
        header[piecewise.LOG_VOLUME] = self.metric.log_volume
        header[piecewise.MAX_LOGP] = 2 * max_logp - self.logps.mean() + _MAX_OVERSHOOT
        header[piecewise.RADIUS], header[piecewise.TERM_COUNT] = radius, len(terms)
        errors = _evaluate_polynomial(polynomial, z[:, is_relevant]) - logps[is_relevant]
        return replace(
            self,
            table=np.concatenate([header, self.centre, rows.ravel(), low, high, terms.ravel()]),
            residual=float(np.sqrt(errors @ errors / max(errors.size, 1))),
            eval_count=count,
        )


def _fit_weighted(z: Matrix, logps: Vector, min_logp: float) -> dict[Term, float]:
    """Return a polynomial fit of `logps` at `z`, with weights that decrease below `min_logp`."""
    weights = 1 / (1 + np.maximum(min_logp - logps, 0) / _HALF_WEIGHT_DEPTH)
    polynomial = fit_polynomial(z, logps - min_logp, weights)
    polynomial[()] += min_logp
    return polynomial


def _evaluate_polynomial(polynomial: dict[Term, float], z: Matrix) -> Vector:
    return np.array(list(polynomial.values())) @ evaluate_terms(z, list(polynomial))


def _build_term_rows(polynomial: dict[Term, float], log_odds: dict[Term, float]) -> Matrix:
    """Return a row for each term, parents first, with its `polynomial` and `log_odds` values."""
    prefixes = {term[:length] for term in polynomial | log_odds for length in range(len(term) + 1)}
    index = {term: i for i, term in enumerate(sorted(prefixes))}
    rows = np.zeros((len(index), piecewise.TERM_SIZE))
    for row, term in zip(rows, index, strict=True):
        row[piecewise.PARENT], row[piecewise.VARIABLE] = index[term[:-1]], max(term, default=0)
        row[piecewise.COEFFICIENT] = polynomial.get(term, 0)
        row[piecewise.LOG_ODDS] = log_odds.get(term, 0)
    return rows
