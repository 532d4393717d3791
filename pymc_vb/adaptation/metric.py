"""Fitting a metric to positions and gradients: the diagonal, then the lowest-cost factor."""

from typing import Any

import numpy as np

from pymc_vb.core.compiled import Matrix, Vector
from pymc_vb.core.metric import (
    INVERSE_ROOT,
    OPERATION_COST,
    ROOT_TRANSPOSE,
    CorrelationFactor,
    FactorProblem,
    Metric,
)
from pymc_vb.metrics import FACTORS
from pymc_vb.metrics.low_rank import build_dense_metric

MAX_DENSE_DIMENSION = 2000  # above it a dense fit takes minutes
_MIN_ROW_COUNT = 12  # for correlations to be estimated


def parse_fixed_metric(metric: Any, dimension: int) -> Metric | None:
    """Return the `metric` option as a `Metric`, or None if it is a string."""
    if isinstance(metric, str):
        if metric == "dense" and dimension > MAX_DENSE_DIMENSION:
            raise ValueError(
                f"A dense metric is limited to {MAX_DENSE_DIMENSION} dimensions, and this step has "
                f"{dimension}. Use metric='low_rank' or leave it out."
            )
        return None
    values, d = np.asarray(metric, dtype=float), dimension
    if values.shape not in ((d,), (d, d)):
        raise ValueError(
            f"metric has shape {values.shape}, but the step has {d} unconstrained coordinates. "
            f"Give {d} variances or a {d} by {d} covariance matrix."
        )
    is_valid = np.isfinite(values).all() and np.allclose(values, values.T, atol=0)
    if not (is_valid and ((values if values.ndim == 1 else np.linalg.eigvalsh(values)) > 0).all()):
        raise ValueError("metric must hold positive variances, or be symmetric positive definite.")
    return Metric(np.sqrt(values)) if values.ndim == 1 else build_dense_metric(values)


def measure_misfit(metric: Metric, positions: Matrix, gradients: Matrix) -> tuple[float, float]:
    """Return the mean whitened curvature and the relative Fisher divergence of `metric`."""
    x, g = metric.whiten_offsets(positions - positions.mean(0)), metric.whiten_gradients(gradients)
    return float(g.var(0).mean()), float((x + g).var(0).mean() / x.var(0).mean())


def fit_metric(problem: FactorProblem, previous_scale: Vector, is_diagonal: bool) -> Metric:
    """Return the metric that minimises the Fisher divergence to the unscaled rows of `problem`.

    See Seyboldt, Carlson and Carpenter, "Preconditioning Hamiltonian Monte Carlo by minimizing
    Fisher divergence". Without gradients, the metric matches the covariance of the positions.
    """
    positions, gradients = problem.positions, problem.gradients
    sd = positions.std(0)
    with np.errstate(divide="ignore", invalid="ignore"):
        scale = sd if gradients is None else np.sqrt(sd / gradients.std(0))
    has_moved = (np.ptp(positions, axis=0) > 4 * np.spacing(np.abs(positions[0]))) & (scale != 0)
    # A constant gradient, as in the tail of a log scale, would imply an unbounded scale.
    limit = np.clip(3 * previous_scale, 5 * sd, 1e3 * sd)
    scale = np.where(has_moved, np.fmin(scale, limit), previous_scale)
    if is_diagonal or scale.size == 1 or len(positions) < _MIN_ROW_COUNT:
        return Metric(scale)

    g = None if gradients is None else (gradients - gradients.mean(0)) * scale
    if g is not None and not np.isfinite(np.einsum("nd,nd->", g, g)):  # overflow in a funnel
        return Metric(scale)
    problem = problem._replace(positions=(positions - positions.mean(0)) / scale, gradients=g)
    factors = [factor for kind in FACTORS if (factor := kind.fit_factor(problem))]
    if len(factors) > 1:
        factors.sort(key=lambda factor: _estimate_trajectory_cost(problem, factor))
    return Metric(scale, factors[0] if factors else None)


def _estimate_trajectory_cost(problem: FactorProblem, factor: CorrelationFactor) -> float:
    """Return the cost of a step with `factor`, times the whitened condition number of `problem`."""
    sizes = np.linalg.svdvals(factor.multiply_rows(INVERSE_ROOT, problem.positions))
    stiffness = 1 / np.median(sizes)
    if problem.gradients is not None:
        stiffness = np.linalg.norm(factor.multiply_rows(ROOT_TRANSPOSE, problem.gradients), 2)
    return (problem.eval_cost + 2 * OPERATION_COST * factor.operation_count) * sizes[0] * stiffness
