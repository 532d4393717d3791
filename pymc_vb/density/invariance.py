"""Detection of directions along which no term of the log density changes.

Such a direction is orthogonal to the gradient of every term at every point. So it is a null vector
of a matrix whose rows are gradients of randomly weighted sums of the terms, at random points.
Unlike the Hessian, this matrix does not square the condition number of a design matrix. Step sizes
come from the gradients, so the result does not depend on the units of any variable.
"""

from collections.abc import Sequence

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.continuous import HalfFlatRV
from pymc.logprob.transforms import LogTransform
from pymc.pytensorf import reseed_rngs, rewrite_pregrad
from pytensor.gradient import grad
from pytensor.graph import Variable, ancestors, graph_replace
from scipy import linalg, sparse

from pymc_vb.core.compiled import Indices, Matrix, Vector
from pymc_vb.density.layout import Layout, Point, is_continuous
from pymc_vb.density.variables import depends_on

_MAX_DIMENSION = 2000  # of the searched subspace, since the factorisation has cubic cost
_MAX_LATENT_DIMENSION = 200  # the limit for descendants, which mostly shift with a flat mean
_PILOT_COUNT = 8  # gradients that estimate the step sizes
_OVERSAMPLING = 1.1  # rows for each column, since a square random matrix is ill-conditioned
_RELATIVE_STEP = 0.1  # of the distance that changes the terms by about 1
_MAX_RESIDUAL = 1e-14  # of a null vector with unit columns: about 50 rounding errors
_RAY_DISTANCES = 10.0 ** np.arange(4, 61, 8)  # in column scales: beyond any weak constraint
_MAX_FINITE_DISTANCE = 1e12  # up to which rounding errors on a ray cannot overflow a term
_LOGP_TOLERANCE = 1e-3  # nats by which a constant term may change
_NOISE_SAMPLE_COUNT = 4  # pairs of opposite perturbations that measure the rounding of each term
_NOISE_FACTOR = 100  # multiple of that rounding error by which a constant term may change
_MIN_COMPONENT = 1e-6  # of the largest null vector entry; smaller entries are not reported
_MIN_COLUMN_NORM = 1e-90  # so that a ray along an unused coordinate is long but does not overflow


class InvarianceTest:
    """A search for an invariant direction among the coordinates of the `improper` variables.

    Their latent descendants are included, since centred effects shift with their mean.

    The constructor raises `NullTypeGradError` or `NotImplementedError` if there is no gradient.
    """

    def __init__(self, model: pm.Model, improper: Sequence[Variable]) -> None:
        transforms, self._model, self._improper = model.rvs_to_transforms, model, improper
        rvs = [rv for rv in model.free_RVs if depends_on(rv, improper)]
        # A `HalfFlat` variable is searched on its natural scale, where its own term is constant.
        self._positive = [
            rv for rv in rvs
            if isinstance(rv.owner.op, HalfFlatRV) and isinstance(transforms[rv], LogTransform)
        ]  # fmt: skip
        self._values = sorted(filter(is_continuous, model.value_vars), key=lambda v: v.name)
        self._searched = [
            rv for rv in rvs if is_continuous(rv) and (not transforms[rv] or rv in self._positive)
        ]
        factors = [v for v in model.basic_RVs + model.potentials if v not in self._positive]
        terms = [
            pt.as_tensor(term, allow_xtensor_conversion=True).ravel()
            for term in model.logp(factors, sum=False)
        ]
        terms = rewrite_pregrad(pt.concatenate([pt.zeros(1), *terms]))
        # The denominator prevents a term of magnitude 1e20 from dominating the gradient.
        weights = {terms: pm.Normal.dist(shape=terms.shape) / (1 + abs(terms))}
        gradients = grad(None, self._values, known_grads=weights, disconnected_inputs="ignore")
        gradient = pt.concatenate(
            [pt.as_tensor(g, allow_xtensor_conversion=True).ravel() for g in gradients]
        )
        self._function = pm.compile(
            model.value_vars, _expand_softplus(rewrite_pregrad([terms, gradient])), random_seed=0,
            mode="FAST_COMPILE", on_unused_input="ignore",
        )  # fmt: skip

    def find_variables(self, point: Point) -> list[Variable]:
        """Return the variables that change along an invariant direction near `point`, if any."""
        shapes = {value.name: point[value.name].shape for value in self._values}
        self._point, self._layout = point, Layout(self._values, shapes)
        self._log_indices = self._get_indices(self._positive)
        inputs = self._function.maker.inputs
        reseed_rngs([each.variable for each in inputs if each.update is not None], 0)
        basis = self._build_basis()
        if not basis.shape[1]:
            return []
        rng, origin = np.random.default_rng(0), self._layout.flatten_point(point)
        # The initial point can be degenerate, as a + b * exp(r * x) is at r = 0.
        origin += self._estimate_steps(origin) * rng.uniform(-1, 1, origin.size)
        steps = self._estimate_steps(origin) * (basis.sum(axis=1) > 0)
        rows = []
        for _ in range(int(_OVERSAMPLING * basis.shape[1]) + _PILOT_COUNT):
            position = origin + steps * rng.uniform(-1, 1, origin.size)
            gradient = self._evaluate_terms(position)[1]
            gradient[self._log_indices] /= np.exp(position[self._log_indices])
            rows.append(gradient @ basis)
        matrix = np.array(rows)[np.isfinite(rows).all(axis=1)]
        if len(matrix) <= basis.shape[1]:
            return []
        norms = np.maximum(np.sqrt((matrix**2).mean(axis=0)), _MIN_COLUMN_NORM)
        vector = _find_null_vector(matrix / (norms * np.sqrt(len(matrix))), rng)
        if vector is None:
            return []
        direction = basis @ (vector / norms)
        errors = _MAX_RESIDUAL * rng.normal(size=(_NOISE_SAMPLE_COUNT, norms.size)) / norms
        if not any(self._is_constant(origin, s * direction, errors @ basis.T) for s in (1, -1)):
            return []
        is_moved = basis @ np.abs(vector) > _MIN_COMPONENT * np.abs(vector).max()
        return [rv for rv in self._searched if is_moved[self._get_indices([rv])].any()]

    def _get_indices(self, rvs: Sequence[Variable]) -> Indices:
        return self._layout.get_indices([self._model.rvs_to_values[rv] for rv in rvs])

    def _build_basis(self) -> sparse.csr_array:
        """Return a matrix whose columns span the searched subspace.

        Each coordinate has a column, up to a dimension limit. Any further variable has one column,
        which shifts all its entries equally.
        """
        rows, columns = list[int](), list[int]()
        for rv in sorted(self._searched, key=lambda rv: self._get_indices([rv]).size):
            indices, first = self._get_indices([rv]), columns[-1] + 1 if columns else 0
            limit = _MAX_DIMENSION if rv in self._improper else _MAX_LATENT_DIMENSION
            is_resolved = first + indices.size <= limit
            rows.extend(indices)
            columns.extend(first + is_resolved * np.arange(indices.size))
        shape = self._layout.size, max(columns, default=-1) + 1
        return sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape)

    def _evaluate_terms(self, position: Vector) -> tuple[Vector, Vector]:
        """Return the terms at `position`, and the gradient of a new random weighted sum of them."""
        point = self._layout.update_point(self._point, position)
        try:
            return self._function(*(point[value.name] for value in self._model.value_vars))
        except (ValueError, ArithmeticError, IndexError, AssertionError):  # invalid parameters
            return np.array([np.nan]), np.full(position.size, np.nan)

    def _estimate_steps(self, position: Vector) -> Vector:
        """Return per-coordinate steps at `position` that change the terms by `_RELATIVE_STEP`."""
        gradients = np.array([self._evaluate_terms(position)[1] for _ in range(_PILOT_COUNT)])
        norms = np.sqrt((gradients**2).mean(axis=0))
        return _RELATIVE_STEP / np.where(norms > 0, norms, 1)

    def _is_constant(self, origin: Vector, direction: Vector, errors: Matrix) -> bool:
        """Return whether each term is constant, within rounding, along the ray from `origin`.

        Each row of `errors` is a sample of the numerical error of `direction`. Its effect at
        `origin` measures a term's sensitivity, and its effect on the ray measures cancellation.
        """

        def evaluate_terms(shift: Vector) -> Vector:
            position, indices = origin + shift, self._log_indices
            position[indices] = np.log(np.exp(origin[indices]) + shift[indices])
            return self._evaluate_terms(position)[0]

        def measure_noise(shift: Vector, distance: float) -> Vector:
            terms = [evaluate_terms(shift + distance * error) for error in (*errors, *-errors)]
            return np.ptp(np.broadcast_arrays(evaluate_terms(shift), *terms), axis=0)

        expected = self._evaluate_terms(origin)[0]
        for distance in _RAY_DISTANCES:
            shift = distance * direction
            noise = measure_noise(0 * shift, distance) + _MAX_RESIDUAL * np.abs(expected)
            noise = noise + np.nan_to_num(measure_noise(shift, distance), posinf=0)
            tolerance = _LOGP_TOLERANCE + _NOISE_FACTOR * noise
            is_constant = np.abs(evaluate_terms(shift) - expected) <= tolerance
            if not np.where(np.isfinite(noise), is_constant, distance > _MAX_FINITE_DISTANCE).all():
                return False
        return True


def _expand_softplus(outputs: list[Variable]) -> list[Variable]:
    """Return `outputs` with softplus expanded. With no ufunc, it is 100 times slower uncompiled."""
    replacements = {}
    for variable in ancestors(outputs):
        if variable.owner and variable.owner.op == pt.softplus:
            (x,) = variable.owner.inputs
            replacements[variable] = pt.maximum(x, 0) + pt.log1p(pt.exp(-abs(x)))
    return graph_replace(outputs, replacements, strict=False)


def _find_null_vector(matrix: Matrix, rng: np.random.Generator) -> Vector | None:
    """Return a unit null vector of `matrix`, found by inverse iteration, or None if it has none."""
    size = matrix.shape[1]
    # The added rows make the factor invertible, and give all null vectors one singular value.
    factor = np.linalg.qr(np.vstack([matrix, _MAX_RESIDUAL / 10 * np.eye(size)]), mode="r")
    vector: Vector = rng.standard_normal((size,))
    for _ in range(3):
        vector = linalg.cho_solve((factor, False), vector)
        vector /= np.linalg.norm(vector)
    return vector if np.linalg.norm(matrix @ vector) <= _MAX_RESIDUAL else None
