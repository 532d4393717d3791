"""A transform of log scales whose posterior curvature grows exponentially in one tail.

The log density of a log scale has high curvature at large scales, and a long tail at small ones.
Curvature is nearly constant on the natural scale, so the sampler uses that scale except near zero.
"""

from math import prod
from typing import Self

import numpy as np

from pymc_vb.core.compiled import Indices, Matrix, Vector
from pymc_vb.core.transform import FORWARD, PULL_BACK, FitStage, Transform, TransformProblem

_RATES = (1.0, -1.0, 0.5, -0.5)  # for the log of a scale or of a variance, and for their inverses
_TAIL_PRECISION = 0.5  # of a log scale in its exponential tail, which few draws reach
_MIN_GAIN = 0.04  # nats per gradient that the fit must explain, after the multiple-comparison term
_MIN_LOG_SD = 0.15  # below this standard deviation, a scale is nearly linear in its logarithm
_AUTOCORRELATION_TIME = 2.0  # draws, assumed for a pilot
_ITERATION_COUNT = 8  # of the fixed-point iteration for the knee
_MAX_HYPERPARAMETER_SIZE = 8  # entries in a variable whose entries count as hyperparameters
_LINEAR_LIMIT = -30.0  # below it, log softplus(u) equals u to rounding error


class SoftplusTransform(Transform):
    """x = knee + log softplus(sign(rate) × u) / rate, which increases with u."""

    stage = FitStage.AFTER_PILOT
    indices: Indices
    knees: Vector
    rates: Vector
    derivatives: Vector
    jacobian_gradient: Vector

    def __init__(self, indices: Indices, knees: Vector, rates: Vector) -> None:
        self.indices, self.knees, self.rates = indices, knees, rates
        self.derivatives, self.jacobian_gradient = np.zeros((2, indices.size))
        self.pack_fields()

    @classmethod
    def fit_transform(cls, problem: TransformProblem) -> Self | None:
        """Return a transform fitted to the bounded hyperparameters of `problem`, or None."""
        # Exclude the scales of large variables, which would get heavy tails, unless they are
        # parents in an inexact transform, whose residual curvature grows with the scale.
        structure = problem.target.structure
        sizes = [prod(shape) for shape in structure.shapes]
        is_small = np.repeat(sizes, sizes or 0) <= _MAX_HYPERPARAMETER_SIZE
        parents = [other.parent_indices for other in problem.other_transforms if not other.is_exact]
        shared = np.concatenate([np.flatnonzero(is_small), *parents])
        free = np.setdiff1d(np.intersect1d(structure.bounded, shared), problem.transformed_indices)
        if not (free.size and problem.target.has_gradient):
            return None

        x, squares = problem.positions[:, free], problem.gradients[:, free] ** 2
        losses, knees = np.array([_fit_knees(x, squares, rate) for rate in _RATES]).swapaxes(0, 1)
        best, columns = np.nan_to_num(losses, nan=np.inf).argmin(0), np.arange(free.size)
        gains = (np.log(squares.mean(0)) + 1 - losses[best, columns]) / 2
        allowance = _AUTOCORRELATION_TIME * np.log(free.size) / len(x)
        is_kept = (gains > _MIN_GAIN + allowance) & (x.std(0) > _MIN_LOG_SD)
        if not is_kept.any():
            return None
        return cls(free[is_kept], knees[best, columns][is_kept], np.take(_RATES, best)[is_kept])


@SoftplusTransform.implement
def apply_softplus(
    transform: SoftplusTransform, operation: int, values: Vector, gradient: Vector
) -> float:
    """Apply `operation` to `values` or `gradient`; return the log Jacobian for FORWARD."""
    log_jacobian = 0.0
    for j in range(transform.indices.size):
        i, knee, rate = transform.indices[j], transform.knees[j], transform.rates[j]
        sign = np.sign(rate)
        if operation == FORWARD:
            u = sign * values[i]
            log_scale, derivative, log_derivative_gradient = u, 1.0, 0.0
            if u >= _LINEAR_LIMIT:
                scale, sigmoid = np.logaddexp(0.0, u), 1 / (1 + np.exp(-u))
                log_scale, derivative = np.log(scale), sigmoid / scale
                log_derivative_gradient = 1 - sigmoid - derivative
            values[i], transform.derivatives[j] = knee + log_scale / rate, derivative / abs(rate)
            transform.jacobian_gradient[j] = sign * log_derivative_gradient
            log_jacobian += np.log(transform.derivatives[j])
        elif operation == PULL_BACK:
            gradient[i] = gradient[i] * transform.derivatives[j] + transform.jacobian_gradient[j]
        else:
            u = rate * (values[i] - knee)
            scale = np.exp(u)
            values[i] = sign * (u if u < _LINEAR_LIMIT else scale + np.log(-np.expm1(-scale)))
    return log_jacobian


def _fit_knees(x: Matrix, squares: Matrix, rate: float) -> Matrix:
    """Return twice the gradients' mean negative log likelihood, and the knee, per column of `x`."""
    knee = x.mean(0) - np.log(squares.mean(0) / _TAIL_PRECISION) / (2 * rate)
    for _ in range(_ITERATION_COUNT):
        scale = np.exp(rate * (x - knee))
        precision = _TAIL_PRECISION * (scale / np.expm1(-scale)) ** 2
        ratio = (squares / precision).mean(0)
        knee = knee - np.log(ratio) / (2 * rate)
    return np.array([np.log(precision).mean(0) + ratio, knee])
