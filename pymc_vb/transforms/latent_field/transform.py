"""The transform x = m(θ) + L(θ)⁻ᵀ D(θ)^(−1/2) z of a field x, given its hyperparameters θ.

L D Lᵀ = Q(θ) is the field's conditional precision, and m = Q⁻¹ b(θ) its conditional mode. Q and b
are regressions on θ, and Q is factorised in every evaluation. Compare Kleppe (2019), "Dynamically
rescaled Hamiltonian Monte Carlo for Bayesian hierarchical models".
"""

from typing import Self

import numpy as np

from pymc_vb.core.compiled import Flags, IndexMatrix, Indices, Matrix, Vector, jit_helper
from pymc_vb.core.transform import INVERSE, PULL_BACK, FitStage, Transform, TransformProblem
from pymc_vb.transforms.latent_field.factor import (
    SparseFactor,
    factorise_entries,
    multiply_upper,
    pull_back_factorisation,
    solve_lower,
    solve_upper,
)
from pymc_vb.transforms.latent_field.field import (
    pull_back_innovations,
    write_innovations,
    write_path,
)
from pymc_vb.transforms.latent_field.fitting import FieldFit, fit_field
from pymc_vb.transforms.latent_field.laplace import LaplaceMarginal
from pymc_vb.transforms.latent_field.regression import (
    FeatureRegression,
    evaluate_regression,
    pull_back_regression,
)

# Rows of `saved`: z, D^(−1/2), D⁻¹ L⁻¹ b, the offset of the path, the path, and scratch vectors.
_INPUT, _SCALE, _SHIFT, _OFFSET, _PATH, _FIRST_SCRATCH, _SECOND_SCRATCH = range(7)
_MIN_DRAW_COUNT = 30  # to centre and test a map
_MAX_SD_PRODUCT = 1.5  # limit on sd(x) × sd(gradient), and on a parent's gradient growth
_OPERATIONS_PER_COORDINATE = 80  # multiply-adds that take as long as the loops over the field


class LatentFieldTransform(Transform):
    """The compiled form of a `FieldFit`.

    Where the regression of Q is not positive definite, `is_regular` is false, and the map is that
    of the central θ. It is a bijection in either case, since θ is unchanged.
    """

    stage = FitStage.FROM_DENSITY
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
    is_regular: Flags
    saved: Matrix
    totals: Vector
    adjoints: Vector
    entry_adjoints: Vector
    marginal: LaplaceMarginal

    def __init__(self, fit: FieldFit) -> None:
        vars(self).update(fit._asdict())
        self.parent_indices, n = fit.precision.indices, fit.indices.size
        self.is_regular, self.saved = np.ones(1, bool), np.zeros((_SECOND_SCRATCH + 1, n))
        self.totals = np.zeros(len(fit.sums) + 1)
        self.totals[-1] = np.linalg.slogdet(np.eye(len(fit.sums)) + fit.sums @ fit.contractions.T)[
            1
        ]
        self.adjoints = np.zeros(fit.factor.values.size)
        self.entry_adjoints = np.zeros(fit.central_entries.size)
        self.operation_count = fit.factor.operation_count + _OPERATIONS_PER_COORDINATE * n
        self.operation_count += 2 * (
            fit.precision.coefficients.size + fit.linear_term.coefficients.size
        )
        self.pack_fields()

    @classmethod
    def fit_transform(cls, problem: TransformProblem) -> Self | None:
        """Return the map of the field in `problem`, or None if it is absent or fits poorly."""
        positions, labels = (
            problem.positions.copy(),
            np.resize(problem.labels, len(problem.positions)),
        )
        groups = [positions[labels == label] for label in np.unique(labels)]
        if (fit := fit_field(problem, groups * (len(positions) >= _MIN_DRAW_COUNT))) is None:
            return None
        transform = cls(fit)
        if len(positions) < _MIN_DRAW_COUNT:
            return transform
        gradients = transform.pull_back_gradients(positions, problem.gradients)
        for position in positions:
            apply_latent_field(transform, INVERSE, position, position)
        products = (positions.std(0) * gradients.std(0))[fit.indices]  # 1 for a standard normal
        by_parent = problem.gradients.std(0) / gradients.std(0)
        is_useful = (
            np.median(products) < _MAX_SD_PRODUCT
            and (by_parent[transform.parent_indices] > 1 / _MAX_SD_PRODUCT).all()
        )
        return transform if is_useful else None


@LatentFieldTransform.implement
def apply_latent_field(
    transform: LatentFieldTransform, operation: int, values: Vector, gradient: Vector
) -> float:
    """Apply `operation` to `values` or `gradient`; return the log Jacobian for FORWARD."""
    if operation == PULL_BACK:
        _pull_back_gradient(transform, gradient)
        return 0.0
    log_jacobian = _condition_on(transform, values)
    saved, indices, links = transform.saved, transform.indices, transform.links
    scale, shift, offset, path = saved[_SCALE], saved[_SHIFT], saved[_OFFSET], saved[_PATH]
    vector, centre, coefficients = (
        saved[_FIRST_SCRATCH],
        transform.central_path,
        transform.recursion.outputs,
    )
    if operation == INVERSE:
        for i in range(vector.size):
            vector[i] = values[indices[i]]
        write_path(links, coefficients, vector)
        for i in range(vector.size):
            vector[i] -= centre[i]
        _add_low_rank(transform.sums, transform.expansions, transform.totals, vector)
        multiply_upper(transform.factor, vector)
        for i in range(vector.size):
            vector[i] = (vector[i] - shift[i]) / scale[i]
    else:
        for i in range(vector.size):
            saved[_INPUT, i] = values[indices[i]]
            offset[i] = shift[i] + scale[i] * saved[_INPUT, i]
        solve_upper(transform.factor, offset)
        for i in range(vector.size):
            path[i] = offset[i]
        _add_low_rank(transform.sums, transform.contractions, transform.totals, path)
        for i in range(vector.size):
            vector[i] = path[i] = path[i] + centre[i]
        write_innovations(links, coefficients, vector)
    for i in range(vector.size):
        values[indices[i]] = vector[i]
    return log_jacobian


@jit_helper
def _condition_on(transform: LatentFieldTransform, values: Vector) -> float:
    """Factorise Q and solve for the shift at the θ of `values`. Return the log Jacobian."""
    factor, scale, shift = transform.factor, transform.saved[_SCALE], transform.saved[_SHIFT]
    for regression in (transform.precision, transform.linear_term, transform.recursion):
        evaluate_regression(regression, values)
    transform.is_regular[0] = is_regular = factorise_entries(factor, transform.precision.outputs)
    if not is_regular:
        factorise_entries(factor, transform.central_entries)
    linear_term, pivots = transform.linear_term.outputs, factor.values
    for i in range(shift.size):
        shift[i] = linear_term[i] if is_regular else 0.0
    solve_lower(factor, shift)
    for i in range(shift.size):
        scale[i] = 1 / np.sqrt(pivots[i])
        shift[i] *= scale[i] * scale[i]
    log_jacobian, product = transform.totals[-1], 1.0
    for i in range(shift.size):
        product *= scale[i]  # a running product avoids nearly all of the logarithms
        if not 1e-100 < product < 1e100:
            log_jacobian, product = log_jacobian + np.log(product), 1.0
    return log_jacobian + np.log(product)


@jit_helper
def _add_low_rank(inputs: Matrix, outputs: Matrix, totals: Vector, vector: Vector) -> None:
    """Multiply `vector` by I + `outputs`ᵀ `inputs` in place."""
    for k in range(len(inputs)):
        total = 0.0
        for i in range(vector.size):
            total += inputs[k, i] * vector[i]
        totals[k] = total
    for k in range(len(inputs)):
        total = totals[k]
        for i in range(vector.size):
            vector[i] += total * outputs[k, i]


@jit_helper
def _pull_back_gradient(transform: LatentFieldTransform, gradient: Vector) -> None:
    saved, factor, indices, links = (
        transform.saved,
        transform.factor,
        transform.indices,
        transform.links,
    )
    scale, shift, offset, path = saved[_SCALE], saved[_SHIFT], saved[_OFFSET], saved[_PATH]
    by_offset, by_linear_term, adjoints = (
        saved[_FIRST_SCRATCH],
        saved[_SECOND_SCRATCH],
        transform.adjoints,
    )
    for i in range(indices.size):
        by_offset[i], by_linear_term[i] = gradient[indices[i]], 0.0
    for n in range(len(links)):  # this scratch vector first holds the coefficients' adjoints
        by_linear_term[links[n, 2]] -= by_offset[links[n, 0]] * path[links[n, 1]]
    pull_back_regression(transform.recursion, by_linear_term, gradient)
    pull_back_innovations(links, transform.recursion.outputs, by_offset)
    _add_low_rank(transform.contractions, transform.sums, transform.totals, by_offset)
    solve_lower(factor, by_offset)
    for i in range(indices.size):
        variance, noise = scale[i] * scale[i], scale[i] * saved[_INPUT, i]
        gradient[indices[i]], by_linear_term[i] = by_offset[i] * scale[i], by_offset[i] * variance
        adjoints[i] = -variance * (by_offset[i] * (shift[i] + noise / 2) + 0.5)
    if not transform.is_regular[0]:
        return
    solve_upper(factor, by_linear_term)
    rows, columns, pivots, by_multiplier = (
        factor.rows,
        factor.columns,
        factor.values,
        adjoints[indices.size :],
    )
    for p in range(rows.size):
        i, j = rows[p], columns[p]
        by_multiplier[p] = -by_offset[j] * offset[i] - by_linear_term[i] * shift[j] * pivots[j]
    pull_back_factorisation(factor, adjoints, transform.entry_adjoints)
    pull_back_regression(transform.precision, transform.entry_adjoints, gradient)
    pull_back_regression(transform.linear_term, by_linear_term, gradient)
