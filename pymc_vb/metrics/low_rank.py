"""A symmetric correlation factor: the identity plus an update of any rank."""

from typing import Self

import numpy as np
from scipy import linalg

from pymc_vb.core.compiled import Matrix, Vector
from pymc_vb.core.metric import OPERATION_COST, CorrelationFactor, FactorProblem, Metric

_POWERS = np.array([1.0, 1.0, -1.0, -1.0, 2.0, -2.0])  # of L, for each operation in `core.metric`
_PRODUCTS_PER_GRADIENT = 3  # one in each step, and three more to start a short trajectory
_FIT_COST = 8e-4  # microseconds to fit in k dimensions, divided by k³
_MIN_DIRECTION_COUNT = 8  # directions that are fitted regardless of the budget
_ROWS_WITHOUT_HOLDOUT = 40  # rows per dimension, above which noise is too small to need a test set
_RIDGE = 1e-12  # relative to the mean variance, so that rank-deficient matrices can be factorised
_MAX_VARIANCE_RATIO = 1e14  # of a direction to the diagonal, beyond which it is rounding error


class LowRankFactor(CorrelationFactor):
    """L = I + Uᵀ (S − I) U, where U is `basis`, with orthonormal rows, and S is `root_values`."""

    basis: Matrix
    coefficients: Matrix

    def __init__(self, basis: Matrix, root_values: Vector) -> None:
        self.basis, self.root_values = np.ascontiguousarray(basis), root_values
        self.coefficients = root_values ** _POWERS[:, None] - 1
        self.rank, self.operation_count = len(basis), basis.size
        self.log_determinant = float(np.log(root_values).sum())
        self.pack_fields()

    @classmethod
    def fit_factor(cls, problem: FactorProblem) -> Self | None:
        """Return a factor fitted to the geometric mean of Cov(x) and Cov(∇)⁻¹, or to Cov(x) alone.

        Directions are fitted to three quarters of the rows of `problem`, and their scales to the
        held-out rows, to prevent overfitting.
        """
        x, g, budget = problem.positions, problem.gradients, problem.budget
        n, d = x.shape
        is_test = np.arange(n) * 16 // n % 4 == 2
        train, test = (~is_test, is_test) if n < _ROWS_WITHOUT_HOLDOUT * d else (np.s_[:], np.s_[:])
        max_count = min((budget / _FIT_COST) ** (1 / 3), (budget / (OPERATION_COST * d)) ** 0.5)
        max_count = d if problem.require_dense else max(int(max_count), _MIN_DIRECTION_COUNT)
        basis = _find_directions(x[train], None if g is None else g[train], max_count)

        x_variance = ((x[test] @ basis.T) ** 2).mean(0) + 1e-30
        g_variance = 1 / x_variance if g is None else ((g[test] @ basis.T) ** 2).mean(0) + 1e-30
        variance = np.sqrt(x_variance / g_variance)
        variance = np.clip(variance, 1 / _MAX_VARIANCE_RATIO, _MAX_VARIANCE_RATIO)
        order = np.argsort(-np.abs(np.log(variance)))
        if not problem.require_dense:
            misfit = ((np.sqrt(x_variance * g_variance) - 1) ** 2).sum()
            relative_cost = problem.eval_cost / (_PRODUCTS_PER_GRADIENT * OPERATION_COST * d)
            order = order[: _choose_rank(variance[order], misfit, relative_cost)]
        return cls(basis[order], np.sqrt(variance[order])) if order.size else None

    def compute_diagonal(self, operation: int) -> Vector:
        """Return the diagonal of L Lᵀ (COVARIANCE) or of its inverse (PRECISION)."""
        return 1 + self.coefficients[operation] @ self.basis**2

    def multiply_rows(self, operation: int, rows: np.ndarray) -> np.ndarray:
        """Return `operation` applied to `rows`, by matrix products."""
        return rows + ((rows @ self.basis.T) * self.coefficients[operation]) @ self.basis

    def limit_rank(self, max_rank: int) -> Self:
        """Return this factor in the `max_rank` directions that differ most from the identity."""
        if self.rank <= max_rank:
            return self
        kept = np.argsort(-np.abs(np.log(self.root_values)))[:max_rank]
        return type(self)(self.basis[kept], self.root_values[kept])


@LowRankFactor.implement
def apply_low_rank(factor: LowRankFactor, operation: int, vector: Vector, output: Vector) -> None:
    """Write `operation` applied to `vector` to `output`, in one pass over `factor.basis`."""
    basis = factor.basis
    for i in range(vector.size):
        output[i] = vector[i]
    for r in range(len(basis)):
        projection = 0.0
        for i in range(vector.size):
            projection += basis[r, i] * vector[i]
        projection *= factor.coefficients[operation, r]
        for i in range(vector.size):
            output[i] += projection * basis[r, i]


def build_dense_factor(covariance: Matrix) -> LowRankFactor:
    """Return the factor of the correlation matrix of a positive definite `covariance`."""
    scale = np.sqrt(np.diag(covariance))
    values, vectors = np.linalg.eigh(covariance / np.outer(scale, scale))
    return LowRankFactor(vectors.T, np.sqrt(np.maximum(values, 1e-15)))


def build_dense_metric(covariance: Matrix) -> Metric:
    """Return the metric of a positive definite `covariance`."""
    return Metric(np.sqrt(np.diag(covariance)), build_dense_factor(covariance))


def _find_directions(x: Matrix, g: Matrix | None, max_count: int) -> Matrix:
    """Return up to `max_count` eigenvectors of the geometric mean of Cov(`x`) and Cov(`g`)⁻¹."""
    n, d = x.shape
    subspace = None
    if d > min(max_count, 2 * n):
        rows = np.unique(np.linspace(0, n - 1, max_count // 2).astype(int))
        x, g = x[rows], None if g is None else g[rows]
        subspace = linalg.qr((x if g is None else np.vstack([x, g])).T, mode="economic")[0]
        x, g = x @ subspace, None if g is None else g @ subspace
    ridge = _RIDGE * np.eye(x.shape[1])
    covariance = x.T @ x + ridge * (x**2).sum(0).mean()
    if g is not None:
        root = np.linalg.cholesky(g.T @ g + ridge * ((g**2).sum(0).mean() + 1e-30))
        values, vectors = np.linalg.eigh(root.T @ covariance @ root)
        half = linalg.solve_triangular(root.T, vectors * np.abs(values) ** 0.25)
        covariance = half @ half.T
    vectors = np.linalg.eigh(covariance)[1]
    return (vectors if subspace is None else subspace @ vectors).T


def _choose_rank(variance: Vector, misfit: float, relative_cost: float) -> int:
    """Return the number of leading entries of `variance` that minimises a trajectory's cost.

    The length is proportional to the largest omitted scale, and the step count to the fourth root
    of the squared curvature errors, of which `misfit` is the part that no metric removes. A
    gradient has the cost of `relative_cost` directions.
    """
    omitted = np.append(variance, 1.0)[::-1]
    length = np.sqrt(np.maximum.accumulate(omitted))[::-1]
    stiffness = (np.cumsum((1 / omitted - 1) ** 2)[::-1] + misfit + 1) ** 0.25
    return int(np.argmin((relative_cost + np.arange(omitted.size)) * length * stiffness))
