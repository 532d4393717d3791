"""The transform x = m(θ) + s(θ) z of each child x, given its parent coordinates θ."""

from typing import Self

import numpy as np

from pymc_vb.core.compiled import IndexMatrix, Matrix, Vector, jit_helper
from pymc_vb.core.transform import INVERSE, PULL_BACK, FitStage, Transform, TransformProblem
from pymc_vb.transforms.location_scale.columns import (
    CHILD,
    CONSTANT_PRECISION,
    EXPONENTS,
    FACTOR_PARENT,
    FIRST_SCALE_PARENT,
    HAS_FACTOR,
    LINEAR,
    LINEAR_BY_LOCATION,
    LOCATION_PARENT,
    OFFSET,
    QUADRATIC,
    SATURATION,
    SCALE_PARENT_COUNT,
    SCALED_PRECISION,
)
from pymc_vb.transforms.location_scale.conditional_fit import fit_conditionals
from pymc_vb.transforms.location_scale.shared_scale_fit import fit_shared_scales

# Columns of `saved`. The last two are the derivatives of e in its factor and in its exponent.
_INPUT, _FEATURE, _SCALE, _LOCATION, _LINEAR_TERM, _BY_FACTOR, _BY_EXPONENT = range(7)
_MAX_LOG_FEATURE = 150.0  # keeps e⁴ finite
_OPERATIONS_PER_CHILD = 50  # multiply-adds equal in time to transforming one child
_MIN_GRADIENT_REDUCTION = 0.2  # nats, summed over the parents, for an inexact fit to get a pilot


class LocationScaleTransform(Transform):
    """The transform with a row of `members` and `coefficients` per child, parents first."""

    stage = FitStage.WITH_PILOT
    members: IndexMatrix
    coefficients: Matrix
    saved: Matrix

    def __init__(self, members: IndexMatrix, coefficients: Matrix, is_exact: bool = False) -> None:
        self.members, self.coefficients, self.is_exact = members, coefficients, is_exact
        self.indices = members[:, CHILD].copy()
        self.parent_indices = np.unique(members[:, FIRST_SCALE_PARENT:])
        self.operation_count = _OPERATIONS_PER_CHILD * len(members)
        self.saved = np.zeros((len(members), _BY_EXPONENT + 1))
        self.pack_fields()

    @classmethod
    def fit_transform(cls, problem: TransformProblem) -> Self | None:
        """Return the conditional or shared-scale fit to `problem` with the most gain, or None."""
        taken, structure = problem.transformed_indices, problem.target.structure
        families = [f for f in structure.families if not np.isin(f.children, taken).any()]
        if not (families and problem.target.has_gradient):
            return None
        data = families, problem.positions, problem.gradients
        members, coefficients, is_exact = fit_conditionals(*data)
        if is_exact:
            return cls(members, coefficients, is_exact=True)
        fits = (members, coefficients), fit_shared_scales(*data)
        candidates = [cls(*fit) for fit in fits if fit[1].size and np.isfinite(fit[1]).all()]
        gains = [candidate._measure_gradient_reduction(problem) for candidate in candidates]
        is_useful = max(gains, default=0) > _MIN_GRADIENT_REDUCTION
        return candidates[np.argmax(gains)] if is_useful else None

    def _measure_gradient_reduction(self, problem: TransformProblem) -> float:
        """Return Σ log(original / transformed gradient sd) over nonlinear parents in `problem`."""
        is_nonlinear = self.coefficients[:, np.r_[QUADRATIC, EXPONENTS : EXPONENTS + 3]] != 0
        is_nonlinear[:, -1] |= self.coefficients[:, HAS_FACTOR] != 0
        parents = np.unique(self.members[:, LOCATION_PARENT:][is_nonlinear])
        after = self.pull_back_gradients(problem.positions, problem.gradients)
        ratios = problem.gradients[:, parents].std(0) / after[:, parents].std(0)
        return float(np.nan_to_num(np.log(ratios).sum(), nan=-np.inf))


@LocationScaleTransform.implement
def apply_location_scale(
    transform: LocationScaleTransform, operation: int, values: Vector, gradient: Vector
) -> float:
    """Apply `operation` to `values` or `gradient`; return the log Jacobian for FORWARD."""
    if operation == PULL_BACK:
        _pull_back_gradient(transform, gradient)
        return 0.0
    return _map_children(transform, values, operation == INVERSE)


@jit_helper
def _map_children(transform: LocationScaleTransform, values: Vector, is_inverse: bool) -> float:
    """Map the children in `values` in place, and return the forward log Jacobian determinant."""
    table, members, saved = transform.coefficients, transform.members, transform.saved
    log_jacobian, product, cache_key, base = 0.0, 1.0, (np.nan, np.nan), 0.0
    for n in range(len(members)):
        j = len(members) - 1 - n if is_inverse else n  # parents must be in model coordinates
        exponent, saturation = table[j, OFFSET], table[j, SATURATION]
        for p in range(SCALE_PARENT_COUNT):
            exponent += table[j, EXPONENTS + p] * values[members[j, FIRST_SCALE_PARENT + p]]
        exponent = min(max(exponent / 2, -_MAX_LOG_FEATURE), _MAX_LOG_FEATURE)
        if exponent != cache_key[0] or saturation != cache_key[1]:  # siblings often share them
            base, cache_key = np.exp(exponent), (exponent, saturation)
            base = base / np.sqrt(1 + saturation * base**2) if saturation else base
        e = base * values[members[j, FACTOR_PARENT]] if table[j, HAS_FACTOR] else base
        i, location, linear = members[j, CHILD], values[members[j, LOCATION_PARENT]], 0.0
        for power in range(2, -1, -1):
            by_location = table[j, LINEAR_BY_LOCATION + power]
            linear = linear * e + table[j, LINEAR + power] + location * by_location
        scale = 1 / np.sqrt(table[j, CONSTANT_PRECISION] + table[j, SCALED_PRECISION] * e * e)
        mean = linear * scale * scale + table[j, QUADRATIC] * location**2
        saved[j, _INPUT], saved[j, _FEATURE], saved[j, _SCALE] = values[i], e, scale
        saved[j, _LOCATION], saved[j, _LINEAR_TERM], saved[j, _BY_FACTOR] = location, linear, base
        is_unclipped = abs(exponent) < _MAX_LOG_FEATURE
        saved[j, _BY_EXPONENT] = e / 2 * (1 - saturation * base**2) * is_unclipped
        values[i] = (values[i] - mean) / scale if is_inverse else mean + scale * values[i]
        product *= scale  # a running product avoids nearly all of the logarithms
        if not 1e-100 < product < 1e100:
            log_jacobian, product = log_jacobian + np.log(product), 1.0
    return log_jacobian + np.log(product)


@jit_helper
def _pull_back_gradient(transform: LocationScaleTransform, gradient: Vector) -> None:
    table, members, saved = transform.coefficients, transform.members, transform.saved
    for j in range(len(members) - 1, -1, -1):
        e, scale, location = saved[j, _FEATURE], saved[j, _SCALE], saved[j, _LOCATION]
        adjoint, variance, by_location = gradient[members[j, CHILD]], scale * scale, 0.0
        for power in range(2, -1, -1):
            by_location = by_location * e + table[j, LINEAR_BY_LOCATION + power]
        by_location = by_location * variance + 2 * table[j, QUADRATIC] * location
        gradient[members[j, LOCATION_PARENT]] += adjoint * by_location
        # Derivatives in e: of minus the log scale, of the linear term, and of the child.
        shrinkage = table[j, SCALED_PRECISION] * e * variance
        linear_by_e = table[j, LINEAR + 1] + location * table[j, LINEAR_BY_LOCATION + 1]
        linear_by_e += 2 * e * (table[j, LINEAR + 2] + location * table[j, LINEAR_BY_LOCATION + 2])
        child_by_e = (linear_by_e - 2 * shrinkage * saved[j, _LINEAR_TERM]) * variance
        by_e = adjoint * (child_by_e - shrinkage * scale * saved[j, _INPUT]) - shrinkage
        for p in range(SCALE_PARENT_COUNT):
            if table[j, EXPONENTS + p]:
                by_parent = table[j, EXPONENTS + p] * saved[j, _BY_EXPONENT]
                gradient[members[j, FIRST_SCALE_PARENT + p]] += by_e * by_parent
        if table[j, HAS_FACTOR]:
            gradient[members[j, FACTOR_PARENT]] += by_e * saved[j, _BY_FACTOR]
        gradient[members[j, CHILD]] = adjoint * scale
