"""Regression of multiple outputs on greedily selected features of the hyperparameters.

A feature is a product of factors such as exp(−2θ) and sigmoid(θ). Those are the inverses of PyMC's
transforms, so a precision such as (1 + φ²) / σ² is exact far beyond the fitted points.
"""

from typing import NamedTuple

import numpy as np

from pymc_vb.core.compiled import IndexMatrix, Indices, Matrix, Vector, jit_function, jit_helper
from pymc_vb.core.plugins import Plugin

# Kinds of factor. Each of the first four is exp(rate × offset), for a rate of -2, -1, 1 or 2.
_SIGMOID, _COMPLEMENT, _SATURATED, _LINEAR, _KIND_COUNT = range(4, 9)
_MAX_EXPONENT = 30.0  # keeps the outputs' rounding error below a standard deviation
_SATURATION = 6.0  # standard deviations, the limit of a saturated factor
_MAX_FACTOR_COUNT = 4  # in a feature
_MAX_FEATURE_COUNT = 24  # during selection, before any are removed
_POINTS_PER_FEATURE = 2  # minimum number of design points per feature
_PROJECTION_COUNT = 32  # random combinations of the outputs, on which features are selected
_MIN_NOVELTY = 1e-12  # squared relative norm of a candidate outside the span of the selection
_NEGLIGIBLE_ERROR = 0.05  # mean weighted squared error with a negligible effect on a trajectory
_FEATURE_PENALTY = 1.08  # factor by which a feature must reduce the error


class Design(NamedTuple):
    """Values of the hyperparameters at `indices`, with their posterior `centre` and `sd`."""

    indices: Indices
    centre: Vector
    sd: Vector
    points: Matrix


class FeatureRegression(Plugin):
    """`outputs` as the sum of the rows of `coefficients`, each multiplied by one feature.

    A row of `features` has the indices of its factors in `factors`, whose last entry is 1.
    """

    indices: Indices
    centre: Vector
    sd: Vector
    features: IndexMatrix
    coefficients: Matrix
    factors: Vector
    derivatives: Vector
    outputs: Vector

    def __init__(self, design: Design, features: IndexMatrix, coefficients: Matrix) -> None:
        self.indices, self.centre, self.sd = design[:3]
        self.features, self.coefficients = features, np.ascontiguousarray(coefficients)
        self.factors = np.ones(_KIND_COUNT * self.indices.size + 1)
        self.derivatives = np.zeros(self.factors.size)
        self.outputs = np.zeros(coefficients.shape[1])
        self.pack_fields()


@jit_function
def evaluate_regression(regression: FeatureRegression, values: Vector) -> None:
    """Write `regression.outputs` for the hyperparameters in the position `values`."""
    factors, derivatives, outputs = regression.factors, regression.derivatives, regression.outputs
    for j in range(regression.indices.size):
        value, first = values[regression.indices[j]], _KIND_COUNT * j
        offset, sd = value - regression.centre[j], regression.sd[j]
        power = np.exp(min(max(offset, -_MAX_EXPONENT / 2), _MAX_EXPONENT / 2))
        for kind, factor in enumerate((1 / power**2, 1 / power, power, power**2)):
            rate = (kind - 2 + kind // 2) * (abs(offset) < _MAX_EXPONENT / 2)
            factors[first + kind], derivatives[first + kind] = factor, rate * factor
        sigmoid, complement = 1 / (1 + np.exp(-value)), 1 / (1 + np.exp(value))
        factors[first + _SIGMOID], derivatives[first + _SIGMOID] = sigmoid, sigmoid * complement
        factors[first + _COMPLEMENT] = complement
        derivatives[first + _COMPLEMENT] = -sigmoid * complement
        shrinkage = 1 / np.sqrt(1 + (offset / sd / _SATURATION) ** 2)
        factors[first + _SATURATED] = offset / sd * shrinkage
        derivatives[first + _SATURATED] = shrinkage**3 / sd
        factors[first + _LINEAR], derivatives[first + _LINEAR] = offset / sd, 1 / sd
    for e in range(outputs.size):
        outputs[e] = 0.0
    for k in range(len(regression.features)):
        feature, coefficients = 1.0, regression.coefficients[k]
        for index in regression.features[k]:
            feature *= factors[index]
        for e in range(outputs.size):
            outputs[e] += feature * coefficients[e]


@jit_helper
def pull_back_regression(regression: FeatureRegression, adjoints: Vector, gradient: Vector) -> None:
    """Add to `gradient` the product of `adjoints` with the last evaluation's Jacobian."""
    features, factors = regression.features, regression.factors
    for k in range(1, len(features)):  # the first feature is constant
        total, coefficients = 0.0, regression.coefficients[k]
        for e in range(coefficients.size):
            total += adjoints[e] * coefficients[e]
        for m in range(features.shape[1]):
            if features[k, m] < factors.size - 1:
                product = total * regression.derivatives[features[k, m]]
                for other in range(features.shape[1]):
                    product *= factors[features[k, other]] if other != m else 1.0
                gradient[regression.indices[features[k, m] // _KIND_COUNT]] += product


def fit_regression(
    design: Design,
    outputs: Matrix,
    point_weights: Vector,
    output_weights: Vector,
    is_positive: bool = False,
) -> FeatureRegression:
    """Return a weighted least-squares regression of `outputs`, one row per `design.points` row.

    The weights must scale a relevant error to 1. If `is_positive`, no feature is unbounded below.
    """
    local = design._replace(indices=np.arange(design.indices.size))
    table = FeatureRegression(local, np.zeros((0, _MAX_FACTOR_COUNT), np.int64), np.zeros((0, 0)))
    factors = np.empty((len(outputs), table.factors.size))
    for row, point in zip(factors, design.points, strict=True):
        evaluate_regression(table, point)
        row[:] = table.factors
    allowed = np.arange(factors.shape[1] - 1)
    allowed = allowed[(allowed % _KIND_COUNT != _LINEAR) | (not is_positive)]
    projection = np.random.default_rng(0).standard_normal((outputs.shape[1], _PROJECTION_COUNT))
    projected = outputs @ (projection * output_weights[:, None]) / np.sqrt(_PROJECTION_COUNT)
    features = _select_features(factors, allowed, point_weights, projected * point_weights[:, None])
    columns = factors[:, features].prod(2) * point_weights[:, None]
    norms = np.linalg.norm(columns, axis=0)
    solver = np.linalg.pinv(columns / norms) / norms[:, None] * point_weights
    return FeatureRegression(design, features, solver @ outputs)


def _select_features(
    factors: Matrix, allowed: Indices, weights: Vector, targets: Matrix
) -> IndexMatrix:
    """Return features that predict `targets`, by forward selection then backward elimination."""
    constant = factors.shape[1] - 1

    def compute_columns(features: IndexMatrix) -> Matrix:
        columns = factors[:, features].prod(2) * weights[:, None]
        return columns / np.maximum(np.linalg.norm(columns, axis=0), np.finfo(float).tiny)

    def compute_error(features: IndexMatrix) -> float:
        """Return the mean leave-one-out squared error of `features`, penalised by their count."""
        basis = np.linalg.qr(compute_columns(features))[0]
        squares = ((targets - basis @ (basis.T @ targets)) ** 2).sum(1)
        error = (squares / np.maximum(1 - (basis**2).sum(1), _MIN_NOVELTY) ** 2).mean()
        return (error + _NEGLIGIBLE_ERROR) * _FEATURE_PENALTY ** len(features)

    selected = np.full((1, _MAX_FACTOR_COUNT), constant)
    while len(selected) < min(_MAX_FEATURE_COUNT, len(targets) // _POINTS_PER_FEATURE):
        basis = np.linalg.qr(compute_columns(selected))[0]
        residuals = targets - basis @ (basis.T @ targets)
        if (residuals**2).sum(1).mean() < _NEGLIGIBLE_ERROR / _MAX_FEATURE_COUNT:
            break
        reduced = [np.delete(selected, slot, axis=1) for slot in range(_MAX_FACTOR_COUNT)]
        stems = np.unique(np.vstack(reduced), axis=0)
        extensions = np.tile([*allowed, constant], len(stems))
        candidates = np.column_stack([np.repeat(stems, allowed.size + 1, axis=0), extensions])
        columns = compute_columns(candidates)
        columns -= basis @ (basis.T @ columns)
        novelty = (columns**2).sum(0)
        gains = ((residuals.T @ columns) ** 2).sum(0) / np.maximum(novelty, _MIN_NOVELTY)
        selected = np.vstack([selected, np.sort(candidates[gains.argmax()])])

    subsets = [(compute_error(selected), selected)]
    while len(selected) > 1:
        columns = compute_columns(selected)
        solver = np.linalg.pinv(columns)
        losses = ((solver @ targets) ** 2).sum(1) / (solver**2).sum(1)
        selected = np.delete(selected, 1 + losses[1:].argmin(), axis=0)
        subsets.append((compute_error(selected), selected))
    return min(subsets, key=lambda subset: subset[0])[1]
