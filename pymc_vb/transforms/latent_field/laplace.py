"""Laplace's approximation of the field given the hyperparameters, and of their marginal density."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from itertools import combinations, takewhile
from typing import NamedTuple, Self

import numpy as np

from pymc_vb.core.compiled import Flags, Matrix, Vector
from pymc_vb.transforms.latent_field.factor import SparseFactor, factorise_entries, solve_upper
from pymc_vb.transforms.latent_field.field import Field, write_innovations
from pymc_vb.transforms.latent_field.sparsity import HessianPattern

_MAX_HESSIAN_COUNT = 15  # in Newton's method for the field
_MAX_CHORD_STEP_COUNT = 8  # with one Hessian
_SLOW_CONVERGENCE = 0.25  # ratio of successive gains, above which the Hessian is recomputed
_QUADRATIC_GAIN = 1.0  # nats; a step with a smaller gain changes the Hessian negligibly
_TOLERANCE = 1e-4  # nats of remaining gain; the log determinant changes with its square root
_COARSE_TOLERANCE = 0.3  # nats, at the reference log marginal density
_RELATIVE_TOLERANCE = 0.05  # further nats for each nat below the reference
_STEP_LENGTHS = 0.25 ** np.arange(12)  # for backtracking
_RIDGES = (0.0, *10.0 ** np.arange(-4, 4))  # relative to the diagonal, for an indefinite Hessian

_MAX_ITERATION_COUNT = 30  # of Newton's method for the hyperparameters
_MARGINAL_TOLERANCE = 0.5  # nats of remaining gain, which is within a standard deviation
_MAX_LOG_STEP = 1.5  # in a coordinate that PyMC has transformed
_MIN_RADIUS = 30.0  # spacings in any coordinate, of the trust region
_RADIUS_GROWTH = 5.0  # factor on the last step
_MAX_FAILURE_COUNT = 2  # stencils with a point at which the field has no maximum
_MAX_TRIAL_COUNT = 5  # step lengths in a line search
_MAX_SPACING_CHANGE = 6.0  # in one iteration
_INITIAL_SPACING = 4.0  # standard deviations given the field, which are below the marginal ones
_MAX_CROSSED_COUNT = 5  # hyperparameters whose log determinant has cross terms
_MIN_CURVATURE = 0.01  # relative to the spacings, which bounds a variance
_TAIL_DISTANCES = 2.5 * 1.7 ** np.arange(7)  # standard deviations along each axis
_TAIL_NATS = 8.0  # below the maximum, where a tail ends
_MAX_DEFICIT = 30.0  # nats below the maximum, beyond which a point is not fitted
_DESIGN_WIDTH = 1.8  # standard deviations, of random points
_POINTS_PER_DIMENSION = 6  # random points
_BASE_POINT_COUNT = 20  # further random points
_TYPICAL_ITERATION_COUNT = 6  # for the estimate of the cost


class LaplacePoint(NamedTuple):
    """The field's conditional mode `path` at the hyperparameters `values`.

    `entries` and `penalties` define the negative Hessian. `coefficients` define the recursions.
    `logp` is the joint log density, and `gradient` is its gradient in the hyperparameters.
    """

    values: Vector
    path: Vector
    entries: Vector
    penalties: Vector
    coefficients: Vector
    logp: float
    gradient: Vector
    log_marginal: float

    def estimate_log_mass(self, covariance: Matrix) -> float:
        """Return the log integral of the density, if this point is a maximum with `covariance`."""
        constant = (self.path.size + self.values.size) * np.log(2 * np.pi)
        return float(self.log_marginal + (np.linalg.slogdet(covariance)[1] + constant) / 2)


def compute_tolerance(deficit: float) -> float:
    """Return the allowed error in nats, at `deficit` nats below the reference log density."""
    return _COARSE_TOLERANCE + _RELATIVE_TOLERANCE * max(deficit, 0)


def estimate_point_count(dimension: int) -> int:
    """Return the typical number of Laplace approximations for `dimension` hyperparameters."""
    stencil_size = 1 + 2 * dimension + min(dimension, _MAX_CROSSED_COUNT) ** 2 // 2
    design_size = (_POINTS_PER_DIMENSION + 4) * dimension + _BASE_POINT_COUNT
    return _TYPICAL_ITERATION_COUNT * stencil_size + design_size


class LaplaceMarginal:
    """The Laplace approximation of the marginal density of the hyperparameters of `field`."""

    #: The centre and covariance of each mode that the transport map was fitted to.
    centres: list[tuple[LaplacePoint, Matrix]]
    #: The maximum of the marginal density that the ascent from the initial point or draw reached.
    maximum: LaplacePoint
    #: For each hyperparameter, whether the field's conditional volume depends on it.
    changes_volume: Flags

    def __init__(
        self, field: Field, pattern: HessianPattern, factor: SparseFactor, is_bounded: Flags
    ) -> None:
        self.field, self.pattern, self.factor = field, pattern, factor
        self._is_bounded, self._scales = is_bounded, field.scales

    def bind_density(
        self, evaluate_density: Callable[[Vector], tuple[float, Vector]], rng: np.random.Generator
    ) -> Self:
        """Return a deep copy whose field uses `evaluate_density` and `rng`."""
        bound = deepcopy(self)
        bound.field.evaluate_density, bound.field.rng = evaluate_density, rng
        return bound

    def approximate_field(
        self, values: Vector, start: Vector, reference: float | None = None
    ) -> LaplacePoint | None:
        """Return the Laplace approximation at `values`, from the path `start`, or None on failure.

        If a `reference` log marginal density is given, the tolerance grows with the deficit from
        `reference`, which suffices to compare two points.
        """
        field, factor, n = self.field, self.factor, start.size
        field.set_hyperparameters(values)
        field.scales = self._scales
        field.set_path(start)
        for _ in range(_MAX_HESSIAN_COUNT if field.logp > -np.inf else 0):
            entries = self.pattern.compute_entries(field)
            diagonal, penalties = entries[:n].copy(), np.maximum(field.penalties, 0)
            for ridge in _RIDGES:
                entries[:n] = diagonal + ridge * (np.abs(diagonal) + field.scales**-2)
                if factorise_entries(factor, entries):
                    break
            else:
                return None
            field.scales = entries[:n] ** -0.5
            if not field.is_resolved:
                return None
            # The penalties are a low-rank update, for the Woodbury identity.
            roots = np.sqrt(penalties)[:, None] * field.sums
            solved = np.reshape([factor.solve_system(root) for root in roots], roots.shape)
            capacitance = np.eye(len(roots)) + roots @ solved.T
            log_volume = -(np.log(factor.pivots).sum() + np.linalg.slogdet(capacitance)[1]) / 2
            logp, deficit = field.logp, (reference or 0) - field.logp - log_volume
            tolerance = _TOLERANCE if reference is None else compute_tolerance(deficit)
            self._apply_chord_steps(solved, np.linalg.solve(capacitance, solved), tolerance / 10)
            if field.logp - logp < tolerance:
                return LaplacePoint(
                    values, field.path, entries, penalties, field.coefficients, field.logp,
                    field.hyper_gradient, field.logp + log_volume,
                )  # fmt: skip
        return None

    def _apply_chord_steps(self, solved: Matrix, correction: Matrix, tolerance: float) -> None:
        """Apply Newton steps with `self.factor` until the gain is below `tolerance` or stalls.

        Each step has a BFGS correction, since an incomplete factor omits low-curvature directions.
        """
        field, max_gain = self.field, np.inf
        move = change = np.zeros(field.path.size)
        for _ in range(_MAX_CHORD_STEP_COUNT):
            path, logp, gradient = field.path, field.logp, field.gradient
            curvature = move @ change if move @ change > 0 else np.inf
            weight = move @ gradient / curvature
            residual = gradient - weight * change
            step = self.factor.solve_system(residual) - (solved @ residual) @ correction
            step += (weight - change @ step / curvature) * move
            if not tolerance < (gain := float(step @ gradient) / 2) < max_gain:
                return
            for length in _STEP_LENGTHS:
                field.set_path(path + length * step)
                if field.logp > logp:
                    break
            else:
                field.set_path(path)
                return
            move, change = length * step, gradient - field.gradient
            max_gain = max(_SLOW_CONVERGENCE * gain, _QUADRATIC_GAIN)

    def iterate_ascent(self, best: LaplacePoint) -> Iterator[tuple[LaplacePoint, Matrix | None]]:
        """Yield the points of Newton's method on the marginal density, starting with `best`.

        Each is paired with None or, at convergence, with the inverse of the negative Hessian.
        """
        yield best, None
        limits, failure_count = np.where(self._is_bounded, _MAX_LOG_STEP, np.inf), 0
        spacings = np.minimum(_INITIAL_SPACING * self.field.hyper_scales, limits / 2)
        best, radius = self.approximate_field(best.values, best.path) or best, _MIN_RADIUS
        for _ in range(_MAX_ITERATION_COUNT):
            if (derivatives := self._differentiate_marginal(best, spacings)) is None:
                spacings, failure_count = spacings / _MAX_SPACING_CHANGE, failure_count + 1
                if failure_count > _MAX_FAILURE_COUNT:
                    return
                continue
            gradient, hessian = derivatives
            curvatures, axes = np.linalg.eigh(hessian)
            covariance = axes / np.maximum(np.abs(curvatures), _MIN_CURVATURE) @ axes.T
            step, previous = covariance @ gradient, best
            gain, covariance = step @ gradient / 2, covariance * np.outer(spacings, spacings)
            step /= (np.abs(step) / np.minimum(limits / spacings, radius)).max(initial=1)
            for length in _STEP_LENGTHS[:_MAX_TRIAL_COUNT]:
                point = self.approximate_field(best.values + length * step * spacings, best.path)
                if point and point.log_marginal > best.log_marginal:
                    best, radius = (
                        point,
                        max(_RADIUS_GROWTH * length * np.abs(step).max(initial=0), _MIN_RADIUS),
                    )
                    break
            ratios = np.abs(np.diag(hessian)) ** -0.5
            ratios = np.clip(ratios, 1 / _MAX_SPACING_CHANGE, _MAX_SPACING_CHANGE)
            updated = np.minimum(spacings * ratios, limits / 2)
            changes, spacings = np.abs(np.log(updated / spacings)), updated
            is_resolved = (changes < np.log(_MAX_SPACING_CHANGE) / 2).all()
            if is_resolved and (gain < _MARGINAL_TOLERANCE or best is previous):
                yield best, covariance
                return
            yield best, None

    def build_position(self, point: LaplacePoint, path: Vector) -> Vector:
        """Return the model position with this `path`, at the hyperparameters of `point`."""
        field, position, innovations = self.field, self.field.position.copy(), path.copy()
        write_innovations(field.links, point.coefficients, innovations)
        position[field.hyper_indices], position[field.indices] = point.values, innovations
        return position

    def draw_offsets(self, point: LaplacePoint, count: int) -> Matrix:
        """Return `count` draws from the centred approximation at `point`, without the penalties."""
        factorise_entries(self.factor, point.entries)
        draws = self.field.rng.normal(size=(count, point.path.size)) / np.sqrt(self.factor.pivots)
        for draw in draws:
            solve_upper(self.factor, draw)
        return draws

    def draw_positions(self, point: LaplacePoint, count: int) -> Matrix:
        """Return `count` model positions from the approximation at `point`."""
        paths = self._build_paths(point, self.draw_offsets(point, count))
        return np.array([self.build_position(point, path) for path in paths])

    def draw_log_weights(self, point: LaplacePoint, count: int) -> Vector:
        """Return `count` log importance weights at `point`, which are 0 if the field is normal."""
        offsets = self.draw_offsets(point, count)
        energies = np.array([x @ self.factor.multiply_vector(x) / 2 for x in offsets])
        self.field.set_hyperparameters(point.values)
        logps = [self.field.evaluate_path(path)[0] for path in self._build_paths(point, offsets)]
        return logps + energies - point.logp

    def _build_paths(self, point: LaplacePoint, offsets: Matrix) -> Matrix:
        """Return `point.path` plus each row of `offsets`, contracted by the penalties."""
        sums = self.field.sums
        contractions = fit_penalties(self.factor, sums, point.penalties)[0]
        return point.path + (offsets + offsets @ sums.T @ contractions)

    def _differentiate_marginal(
        self, centre: LaplacePoint, spacings: Vector
    ) -> tuple[Vector, Matrix] | None:
        """Return the gradient and negative Hessian at `centre`, in units of `spacings`, or None."""
        offsets = np.diag(spacings)
        trials = (
            self.approximate_field(centre.values + x, centre.path) for x in (*offsets, *-offsets)
        )
        if len(points := list(filter(None, takewhile(bool, trials)))) < 2 * spacings.size:
            return None
        changes = np.reshape([p.log_marginal - centre.log_marginal for p in points], (2, -1))
        joint_changes = np.reshape([p.logp - centre.logp for p in points], (2, -1))
        slopes = np.reshape([p.gradient for p in points], (2, *offsets.shape)) * spacings
        hessian = (slopes[1] - slopes[0] + slopes[1].T - slopes[0].T) / 4
        np.fill_diagonal(hessian, -changes.sum(0))
        crossed = np.argsort(-np.abs(changes - joint_changes).sum(0))[:_MAX_CROSSED_COUNT]
        for i, j in combinations(crossed, 2):
            point = self.approximate_field(centre.values + offsets[i] + offsets[j], centre.path)
            if point is None:
                return None
            change = point.log_marginal - centre.log_marginal
            hessian[i, j] = hessian[j, i] = changes[0, i] + changes[0, j] - change
        return (changes[0] - changes[1]) / 2, hessian

    def list_design_points(self, centre: LaplacePoint, covariance: Matrix) -> list[LaplacePoint]:
        """Return Laplace approximations at random points near `centre` and along its tails."""
        axes, rng = covariance / np.sqrt(np.diag(covariance))[:, None], self.field.rng
        points: list[LaplacePoint | None] = [centre]
        for axis in (*axes, *-axes):
            point: LaplacePoint | None = centre
            for distance in _TAIL_DISTANCES:
                if point and point.log_marginal > centre.log_marginal - _TAIL_NATS:
                    point = self.approximate_field(centre.values + distance * axis, point.path)
                    points.append(point)
        root = np.linalg.cholesky(covariance) * _DESIGN_WIDTH * min(1, 4 / max(len(axes), 1)) ** 0.5
        for _ in range(_BASE_POINT_COUNT + _POINTS_PER_DIMENSION * len(axes)):
            values = centre.values + root @ rng.normal(size=len(axes))
            points.append(self.approximate_field(values, centre.path))
        return [p for p in points if p and p.log_marginal > centre.log_marginal - _MAX_DEFICIT]


def fit_penalties(factor: SparseFactor, sums: Matrix, penalties: Vector) -> list[Matrix]:
    """Return two matrices C, for which I + Cᵀ `sums` applies and removes the `penalties`.

    The first maps an offset with precision `factor` to an offset with the penalised precision.
    """
    solved = np.reshape([factor.solve_system(row) for row in sums], sums.shape)
    root = np.linalg.cholesky(sums @ solved.T)
    stiffness, axes = np.linalg.eigh(root.T * penalties @ root)
    whitening = np.linalg.solve(root.T, axes)
    return [whitening * ((1 + stiffness) ** p - 1) @ whitening.T @ solved for p in (-0.5, 0.5)]
