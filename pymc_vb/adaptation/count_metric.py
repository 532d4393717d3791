"""Fitting the gradient move of latent counts: its coordinates, lattice basis and metric."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from pymc_vb.core.compiled import Indices, Matrix, Vector
from pymc_vb.core.failures import is_numerical_error
from pymc_vb.core.structure import ModelStructure
from pymc_vb.core.target import Target
from pymc_vb.kernels.count_gradient import CountGradientKernel

_MAX_DIMENSION = 2000  # of the dense metric, whose fit has cubic cost
_MIN_VARIANCE = 0.5  # of a count that moves with the gradient
_MAX_BOUNDARY_FRACTION = 0.45  # of a selected count's draws that are at its extreme value
_BOUNDARY_BUDGET = 4.0  # expected number of counts at a boundary; each costs 10% acceptance
_BOUNDARY_VARIANCE = 4.0  # above it, repeats of an extreme value are mostly autocorrelation
_MAX_CURVATURE = 2.0  # along a basis vector; above it, rounding adds too much energy error
_HESSIAN_COUNT = 12  # draws over which the Hessian is averaged
_PROBE_COUNT = 200  # directions in which the metric's error is measured, which bounds that cost
_SPACING = 1e-4  # of the finite differences, in counts or in standard deviations
_CONSTRAINT_CURVATURE = 1e3  # of a total that is constant in the draws
_MAX_REDUCTION_PASSES = 30  # each makes one update of every basis vector
_MIN_EIGENVALUE = 1e-5  # of the precision with a unit diagonal


class _Expansion(NamedTuple):
    """The gradient and the negative Hessian at `position`."""

    position: Vector
    gradient: Vector
    precision: Matrix

    def convert_precision(self, log_rates: Vector) -> Matrix:
        """Return `precision` in the coordinates of a kernel with `log_rates`."""
        slopes = np.where(log_rates > 0, log_rates * (self.position + 1), 1)
        return self.precision * np.outer(slopes, slopes) - np.diag(
            self.gradient * slopes * log_rates
        )


def fit_gradient_kernel(
    target: Target, draws: Matrix, step_size: float
) -> CountGradientKernel | None:
    """Return a kernel fitted to the model positions `draws`, or None if no count is eligible.

    The metric is the mean Hessian, which, unlike a covariance, needs only _HESSIAN_COUNT draws.
    """
    structure, first_count = target.structure, target.structure.n_continuous
    counts = first_count + structure.relaxed
    counts = counts[_select_counts(draws[:, counts])]
    continuous = _select_continuous(target, draws[-1], counts)
    d = continuous.size
    if not (counts := np.sort(counts[: max(_MAX_DIMENSION - d, 0)])).size:
        return None
    indices = np.r_[continuous, counts]
    units = np.r_[draws[:, continuous].std(0), np.ones(counts.size)]
    rows = np.linspace(0, len(draws) - 1, _HESSIAN_COUNT).astype(int)
    expansions = [_compute_expansion(target, x, indices, _SPACING * units) for x in draws[rows]]
    if not (expansions := [each for each in expansions if np.isfinite(each.precision).all()]):
        return None
    precision = np.mean([each.precision[d:, d:] for each in expansions], axis=0)
    constraints = _find_constant_totals(structure, draws)[:, counts - first_count]
    gram = _make_positive_definite(precision) + _CONSTRAINT_CURVATURE * constraints.T @ constraints
    basis, curvatures = reduce_lattice(gram)
    if not (basis := basis[curvatures < _MAX_CURVATURE]).size:
        return None

    directions, candidates = linalg.block_diag(np.eye(d), basis), [np.zeros(indices.size)]
    # Log coordinates linearise multiplicative growth of counts, but do not preserve fixed totals.
    if len(basis) == counts.size and draws[:, counts].min() >= 0:
        candidates.append(np.r_[np.zeros(d), 1 / (draws[:, counts].mean(0) + 1)])
    fits = [(*_fit_root(expansions, directions, rates), rates) for rates in candidates]
    _, root, log_rates = min(fits, key=lambda fit: fit[0])
    # With nonlinear dependence, the draws' sd exceeds the sd that the mean Hessian implies.
    widths = draws[:, indices].std(0) / np.maximum(np.linalg.norm(root, axis=1), 1e-300)
    path_length = np.pi / 2 * max(widths[:d].max(initial=1), 1)
    return CountGradientKernel(
        structure, indices, directions[d:], root, log_rates, step_size, path_length
    )


def _select_counts(values: Matrix) -> Indices:
    """Return indices of the columns of `values` least often at a bound, within _BOUNDARY_BUDGET."""
    variance = values.var(0)
    fraction = np.maximum(*((values == bound).mean(0) for bound in (values.min(0), values.max(0))))
    risk = fraction * _BOUNDARY_VARIANCE / np.maximum(variance, _BOUNDARY_VARIANCE)
    risk[(variance < _MIN_VARIANCE) | (fraction > _MAX_BOUNDARY_FRACTION)] = np.inf
    order = np.argsort(risk)
    return order[risk[order].cumsum() <= _BOUNDARY_BUDGET]


def _select_continuous(target: Target, position: Vector, counts: Indices) -> Indices:
    """Return the indices of the continuous coordinates that move with `counts`.

    Those that share no term with `counts` are omitted if they would double the dense metric's size.
    """
    d, moved = target.structure.n_continuous, position.copy()
    moved[counts] += _SPACING * np.geomspace(1, 10, counts.size)
    before, after = (_compute_gradient(target, x)[:d] for x in (position, moved))
    coupled = np.flatnonzero(before != after)
    return coupled if d - coupled.size > coupled.size + counts.size else np.arange(d)


def _compute_gradient(target: Target, position: Vector) -> Vector:
    """Return the relaxed density's gradient at `position`, or NaN after a numerical error."""
    assert target.relaxed_logp
    gradient = np.full(position.size, np.nan)
    try:
        target.relaxed_logp(position, gradient, target.memory)
    except Exception as error:
        if not is_numerical_error(error):
            raise
    return gradient


def _compute_expansion(
    target: Target, position: Vector, indices: Indices, spacings: Vector
) -> _Expansion:
    """Return the relaxed gradient and negative Hessian in `indices` at `position`."""
    gradient, hessian = _compute_gradient(target, position)[indices], np.empty((indices.size,) * 2)
    for row, index, spacing in zip(hessian, indices, spacings, strict=True):
        moved = position.copy()
        moved[index] += spacing
        row[:] = (_compute_gradient(target, moved)[indices] - gradient) / spacing
    return _Expansion(position[indices], gradient, -(hessian + hessian.T) / 2)


def _fit_root(
    expansions: list[_Expansion], directions: Matrix, log_rates: Vector
) -> tuple[float, Matrix]:
    """Return the mean precision's mean squared error over `expansions`, and its inverse root."""
    precision = sum(each.convert_precision(log_rates) for each in expansions) / len(expansions)
    factor = np.linalg.cholesky(_make_positive_definite(directions @ precision @ directions.T))
    root = np.zeros((log_rates.size,) * 2)
    root[:, : len(factor)] = linalg.solve_triangular(factor, directions, lower=True).T
    probes = root[:, : len(factor) : 1 + len(factor) // _PROBE_COUNT]
    errors = (
        root.T @ ((each.convert_precision(log_rates) - precision) @ probes) for each in expansions
    )
    return sum((error**2).sum() for error in errors) / len(expansions), root


def _find_constant_totals(structure: ModelStructure, draws: Matrix) -> Matrix:
    """Return an indicator row for each sum along a count array's axis that `draws` keep fixed."""
    values, rows = draws[:, structure.n_continuous :], []
    for array in structure.count_arrays:
        lines = [
            line
            for axis, n in enumerate(array.shape)
            for line in np.moveaxis(array, axis, -1).reshape(-1, n)
        ]
        constant = (line for line in [array.ravel(), *lines] if not np.ptp(values[:, line].sum(1)))
        rows += [np.bincount(line, minlength=structure.n_swept) for line in constant]
    return np.reshape(rows, (-1, structure.n_swept))


def _make_positive_definite(precision: Matrix) -> Matrix:
    """Return `precision` with the absolute values of its standardised eigenvalues."""
    scale = np.sqrt(np.abs(np.diag(precision)))
    scale[scale == 0] = 1
    values, vectors = np.linalg.eigh(precision / np.outer(scale, scale))
    vectors *= scale[:, None]
    return (vectors * np.maximum(np.abs(values), _MIN_EIGENVALUE)) @ vectors.T


def reduce_lattice(gram: Matrix) -> tuple[Matrix, Vector]:
    """Return an integer lattice basis, reduced in the norm of `gram`, and its squared norms.

    Each update subtracts from a row the multiple of another row that minimises its norm. For
    cumulative counts, the resulting basis vectors are transfers between two times.
    """
    gram, basis = gram.copy(), np.eye(len(gram))
    for _ in range(_MAX_REDUCTION_PASSES):
        trace = gram.trace()
        for i in np.argsort(-gram.diagonal()):
            multiples = np.rint(gram[i] / gram.diagonal())
            multiples[i] = 0
            j = np.argmax(multiples * (2 * gram[i] - multiples * gram.diagonal()))
            basis[i] -= multiples[j] * basis[j]
            gram[i] -= multiples[j] * gram[j]
            gram[:, i] -= multiples[j] * gram[:, j]
        if gram.trace() == trace:
            break
    return basis, gram.diagonal()
