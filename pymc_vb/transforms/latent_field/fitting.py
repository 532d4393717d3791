"""Fitting the transport map of a latent field to Laplace approximations at design points."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np
from scipy import linalg
from scipy.sparse.csgraph import connected_components

from pymc_vb.core.compiled import IndexMatrix, Indices, Matrix, Vector
from pymc_vb.core.transform import TransformProblem
from pymc_vb.core.units import estimate_units
from pymc_vb.transforms.latent_field.factor import (
    FactorPlanner,
    SparseFactor,
    factorise_entries,
)
from pymc_vb.transforms.latent_field.field import Field
from pymc_vb.transforms.latent_field.laplace import (
    LaplaceMarginal,
    LaplacePoint,
    estimate_point_count,
    fit_penalties,
)
from pymc_vb.transforms.latent_field.regression import (
    Design,
    FeatureRegression,
    evaluate_regression,
    fit_regression,
)
from pymc_vb.transforms.latent_field.sparsity import HessianPattern, find_pattern

_MIN_FIELD_SIZE = 24  # coordinates in the largest variable
_JITTER = 0.1  # units, about the initial point, so that no Hessian entry is zero by symmetry
_DRAW_COUNT = 8000  # independent draws that amortise the fit: a default run and its search
_EVALS_PER_ROOT_SIZE = 4.0  # per draw without the map, times the root of the connected size
_POINT_COST = 1000.0  # microseconds of Python in one Laplace approximation
_POINT_EVALS = 8  # in one approximation, besides two Hessians
_CALL_COST = 15.0  # microseconds of Python in one evaluation
_GENERIC_RIDGE = 0.02  # on the pattern's graph Laplacian, for a correlation length of 7 links
_FINE_TOLERANCE = 2e-3  # of the fill that is kept in Laplace approximations
_TOLERANCES = (0.1, 0.04, 0.015, 0.005)  # of the fill that the map may keep
_MAX_FACTOR_ERROR = 1.5  # largest relative error of the incomplete factor's precision
_POWER_ITERATION_COUNT = 8  # to estimate that error
_SMOOTH_NATS = 12.0  # below the maximum, down to which the fitted precision must be definite
_MIN_VOLUME_SLOPE = 0.5  # nats for each standard deviation of a hyperparameter
_VARIANCE_DRAW_COUNT = 8  # to estimate the field's conditional variances


class FieldFit(NamedTuple):
    """A map of the coordinates `indices`, with a `typical_position` of the model.

    It has three regressions: the entries of Q, the linear term b, and the coefficients of `links`.
    A path's offset from `central_path` is multiplied by I + `contractions`ᵀ `sums`, which accounts
    for the penalties. `expansions` gives the inverse of that product.
    """

    indices: Indices
    factor: SparseFactor
    precision: FeatureRegression
    linear_term: FeatureRegression
    recursion: FeatureRegression
    links: IndexMatrix
    central_path: Vector
    central_entries: Vector
    sums: Matrix
    contractions: Matrix
    expansions: Matrix
    marginal: LaplaceMarginal
    typical_position: Vector


def fit_field(problem: TransformProblem, groups: Sequence[Matrix] = ()) -> FieldFit | None:
    """Return the map of the sparse field in `problem`, or None if absent or too expensive to fit.

    The design covers the draws of each mode in `groups`, or else the maximum of Laplace's marginal
    density, which may be several standard deviations from the posterior's.
    """
    if (marginal := _build_marginal(problem)) is None:
        return None
    field, points = marginal.field, list[LaplacePoint]()
    # Prefer a posterior draw as the start. An optimiser's result may have a near-zero scale.
    position = groups[0][-1] if groups else field.position.copy()
    start = marginal.approximate_field(position[field.hyper_indices], field.compute_path(position))
    if start is None:
        return None
    *_, (maximum, covariance) = marginal.iterate_ascent(start)
    if covariance is None:
        return None
    centres = [] if groups else [(maximum, covariance)]
    for draws in groups:
        values, path = draws[:, field.hyper_indices], field.compute_path(draws[-1])
        # Laplace's covariance counts as one draw, which keeps the estimate positive definite.
        offsets = values - values.mean(0)
        if point := marginal.approximate_field(values.mean(0), path):
            centres.append((point, (offsets.T @ offsets + covariance) / len(draws)))
    for centre in centres:
        points += marginal.list_design_points(*centre)
    marginal.maximum, marginal.centres = maximum, centres
    return _fit_regressions(marginal, points) if centres else None


def _build_marginal(problem: TransformProblem) -> LaplaceMarginal | None:
    if (field := _find_field(problem)) is None or (pattern := find_pattern(field)) is None:
        return None
    cost, connected_size = problem.target.cost, np.bincount(connected_components(pattern.matrix)[1])
    if connected_size.max() == 1 and not field.hyper_indices.size:  # a diagonal metric is enough
        return None
    draw_cost = problem.draw_cost or _EVALS_PER_ROOT_SIZE * np.sqrt(connected_size.max()) * cost
    point_cost = _POINT_COST + (2 * pattern.colours.max() + _POINT_EVALS) * (cost + _CALL_COST)
    if estimate_point_count(field.hyper_indices.size) * point_cost > _DRAW_COUNT * draw_cost:
        return None
    generic = -np.ones(pattern.pairs.shape[1])
    generic[: field.indices.size] = pattern.matrix.sum(1) - 1 + _GENERIC_RIDGE
    planner = FactorPlanner(pattern.pairs, generic, pattern.compute_entries(field))
    factor = planner.build_factor(_FINE_TOLERANCE)
    is_bounded = np.isin(field.hyper_indices, problem.target.structure.bounded)
    return LaplaceMarginal(field, pattern, factor, is_bounded) if factor else None


def _find_field(problem: TransformProblem) -> Field | None:
    """Return the latent field detected near `problem.prior.origin`, or None if there is none."""
    target, structure, position = (
        problem.target,
        problem.target.structure,
        problem.positions[-1].copy(),
    )
    # Sorting and angle windows act on coordinates that the map would mix.
    is_blocked = structure.relabelling or structure.angles.size or structure.n_swept
    is_blocked = is_blocked or target.calls_python
    if is_blocked or not target.has_gradient or max(map(prod, structure.shapes)) < _MIN_FIELD_SIZE:
        return None
    d, origin = structure.n_continuous, problem.prior.origin
    units = estimate_units(target, problem.prior, problem.evaluate_density, position)
    position[:d] = origin[:d] + units * problem.rng.uniform(-_JITTER, _JITTER, d)
    field = Field(problem, position, units)
    if field.logp == -np.inf:
        return None
    field.equilibrate_scales()
    if not field.classify_variables(structure.shapes):
        return None
    field.equilibrate_scales()
    return None if np.isin(field.indices, problem.transformed_indices).any() else field


def _fit_regressions(marginal: LaplaceMarginal, points: list[LaplacePoint]) -> FieldFit | None:
    """Return the map fitted to `points`, or None if its precision is indefinite at high density."""
    field, (rows, columns) = marginal.field, marginal.pattern.pairs
    (centre, covariance), values = marginal.centres[0], np.array([p.values for p in points])
    design = Design(field.hyper_indices, centre.values, np.sqrt(np.diag(covariance)), values)
    offsets = np.column_stack([(values - centre.values) / design.sd, np.ones(len(points))])
    slopes = np.linalg.lstsq(offsets, [point.log_marginal - point.logp for point in points])[0]
    marginal.changes_volume = np.abs(slopes[:-1]) > _MIN_VOLUME_SLOPE
    sd = np.sqrt(np.mean(marginal.draw_offsets(centre, _VARIANCE_DRAW_COUNT) ** 2, axis=0))
    widths = np.array([np.sqrt(np.mean((marginal.draw_offsets(p, 1) / sd) ** 2)) for p in points])
    factor = _choose_factor(marginal.pattern, marginal.factor, centre, field.rng)
    contractions, expansions = fit_penalties(factor, field.sums, centre.penalties)

    entries = np.array([point.entries for point in points])
    precision = fit_regression(design, entries, widths**2, sd[rows] * sd[columns], is_positive=True)
    position, linear_terms = field.position.copy(), []
    min_log_marginal = min(point.log_marginal for point, _ in marginal.centres) - _SMOOTH_NATS
    for point in points:
        position[field.hyper_indices], offset = point.values, point.path - centre.path
        evaluate_regression(precision, position)
        if not factorise_entries(factor, precision.outputs):
            if point.log_marginal > min_log_marginal:
                return None
            factorise_entries(factor, point.entries)
        linear_terms.append(factor.multiply_vector(offset + field.sums @ offset @ expansions))
    linear_term = fit_regression(design, np.array(linear_terms), widths, sd)
    coefficients = np.array([point.coefficients for point in points])
    weights = np.full(
        centre.coefficients.size, np.hypot(linalg.norm(centre.path / sd), sd.size**0.5)
    )
    recursion = fit_regression(
        design, coefficients, np.ones(len(points)), weights, is_positive=True
    )

    return FieldFit(
        field.indices, factor, precision, linear_term, recursion, field.links, centre.path,
        centre.entries, field.sums, contractions, expansions, marginal,
        marginal.draw_positions(centre, 1)[0],
    )  # fmt: skip


def _choose_factor(
    pattern: HessianPattern, fine: SparseFactor, centre: LaplacePoint, rng: np.random.Generator
) -> SparseFactor:
    """Return the sparsest factor within `_MAX_FACTOR_ERROR` of `fine`, factorised at `centre`."""
    planner = FactorPlanner(pattern.pairs, centre.entries)
    factorise_entries(fine, centre.entries)
    for factor in filter(None, map(planner.build_factor, _TOLERANCES)):
        if factorise_entries(factor, centre.entries):
            vector, error = rng.normal(size=centre.path.size) / np.sqrt(fine.pivots), 0.0
            for _ in range(_POWER_ITERATION_COUNT):
                image = fine.solve_system(factor.multiply_vector(vector)) - vector
                vector, error = image, linalg.norm(image) / (linalg.norm(vector) or 1)
            if error < _MAX_FACTOR_ERROR:
                return factor
    return fine
