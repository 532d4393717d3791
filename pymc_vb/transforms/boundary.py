"""A transform that shifts support boundaries into the tails, which trajectories rarely reach.

It handles bounds on a single coordinate that PyMC has not transformed, as set by a `Potential`.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Self

import numpy as np

from pymc_vb.core.compiled import Indices, Vector, jit_helper
from pymc_vb.core.transform import FORWARD, PULL_BACK, FitStage, Transform, TransformProblem
from pymc_vb.core.units import estimate_units

_OFFSET = 14.0  # widths from the knee to the boundary, over which the density falls by as many nats
_NEWTON_STEP_COUNT = 60  # enough to invert the transform to rounding error
_SEARCH_DISTANCE = 3.0  # prior standard deviations, within which boundaries are located
_COARSE_BISECTION_COUNT = 6  # enough to estimate the density at the boundary
_FINE_BISECTION_COUNT = 44  # further bisections, to rounding error
_MAX_LOGP_DROP = 8.0  # nats below the start, beyond which no trajectory reaches the boundary
_PERTURBATION = 1e-5  # of the search distance, to test a bound's dependence on other coordinates
_TEST_DRAW_COUNT = 16  # prior draws at which a bound must hold too
_WIDTH_GRID = 0.5 ** np.arange(16)  # fractions of the search distance, to measure the width at


class BoundaryTransform(Transform):
    """x = bound + width × (softplus(v) − softplus(−v − 2 × offset)), for v = (u − bound) / width.

    An upper bound has a negative width.
    """

    stage = FitStage.AT_START
    indices: Indices
    bounds: Vector
    widths: Vector
    derivatives: Vector
    jacobian_gradient: Vector

    def __init__(self, indices: Indices, bounds: Vector, widths: Vector) -> None:
        self.indices, self.bounds, self.widths = indices, bounds, widths
        self.derivatives, self.jacobian_gradient = np.zeros((2, indices.size))
        self.pack_fields()

    @classmethod
    def fit_transform(cls, problem: TransformProblem) -> Self | None:
        """Return a transform for the bounds found near `problem.positions[-1]`, or None."""
        if not (found := _BoundarySearch(problem).find_bounds()):
            return None
        bounds, widths = np.array(list(found.values())).T.copy()
        return cls(np.array(list(found)), bounds, widths)


@BoundaryTransform.implement
def apply_boundary(
    transform: BoundaryTransform, operation: int, values: Vector, gradient: Vector
) -> float:
    """Apply `operation` to `values` or `gradient`; return the log Jacobian for FORWARD."""
    log_jacobian = 0.0
    for j in range(transform.indices.size):
        i, bound, width = transform.indices[j], transform.bounds[j], transform.widths[j]
        if operation == FORWARD:
            value, derivative, second_derivative = _evaluate_map((values[i] - bound) / width)
            values[i], transform.derivatives[j] = bound + width * value, derivative
            transform.jacobian_gradient[j] = second_derivative / derivative / width
            log_jacobian += np.log(derivative)
        elif operation == PULL_BACK:
            gradient[i] = gradient[i] * transform.derivatives[j] + transform.jacobian_gradient[j]
        else:
            values[i] = bound + width * _invert_map((values[i] - bound) / width)
    return log_jacobian


@jit_helper
def _evaluate_map(v: float) -> tuple[float, float, float]:
    """Return softplus(`v`) − softplus(−`v` − 2 × `_OFFSET`), and its first two derivatives."""
    mirrored = -v - 2 * _OFFSET
    inner, outer = 1 / (1 + np.exp(-v)), 1 / (1 + np.exp(-mirrored))
    value = np.logaddexp(0.0, v) - np.logaddexp(0.0, mirrored)
    return value, inner + outer, inner * (1 - inner) - outer * (1 - outer)


@jit_helper
def _invert_map(x: float) -> float:
    """Return the v at which `_evaluate_map` has the value `x`, by Newton's method."""
    v = abs(x) + 1 if abs(x) > 1 else max(np.log(abs(x)) + 1, -_OFFSET)
    for _ in range(_NEWTON_STEP_COUNT):
        value, derivative, _ = _evaluate_map(v)
        v -= (value - abs(x)) / derivative
    return v if x >= 0 else -v - 2 * _OFFSET


class _BoundarySearch:
    """Locates the bounds on single coordinates near the last position of `problem`."""

    def __init__(self, problem: TransformProblem) -> None:
        structure, prior, start = problem.target.structure, problem.prior, problem.positions[-1]
        d, self._problem, self._start = structure.n_continuous, problem, start
        units = estimate_units(problem.target, prior, problem.evaluate_density, start)
        sd = np.clip(prior.get_finite_draws(start)[:, :d].std(0), units, units + np.abs(start[:d]))
        self._distance = _SEARCH_DISTANCE * sd + np.abs(start - prior.origin)[:d]
        self._distance[structure.angles] = 0
        self._min_logp = problem.evaluate_density(start)[0] - _MAX_LOGP_DROP
        # The start may lie on a boundary, so the perturbation must point into the support.
        shift = _PERTURBATION * self._distance * problem.rng.uniform(-1, 1, d)
        shift[list(self._find_infeasible(np.arange(d), start[:d] + shift))] *= -1
        self._perturbed = start + np.pad(shift, (0, structure.n_swept))
        # A bound may also move with a distant or discrete value, so test it at prior draws, and
        # at the start with their swept values.
        draws = prior.get_finite_draws(start)[:_TEST_DRAW_COUNT]
        mixed = np.where(np.arange(start.size) < d, start, draws) if structure.n_swept else ()
        self._test_positions = [self._perturbed, *draws, *mixed]

    def find_bounds(self) -> dict[int, tuple[float, float]]:
        """Return the bound and signed width of each bounded coordinate."""
        found, d = {}, self._distance.size
        for sign in (1.0, -1.0):
            limits = self._start[:d] - sign * self._distance
            for i in self._find_infeasible(np.arange(d), limits):
                if i not in found and (bound := self._locate_bound(i, limits[i], sign)):
                    found[i] = bound
        return found

    def _evaluate_logp_at(
        self, base: Vector, indices: Indices | int, values: Vector | float
    ) -> float:
        position = base.copy()
        position[indices] = values
        return self._problem.evaluate_density(position)[0]

    def _find_infeasible(self, group: Indices, values: Vector) -> Iterator[int]:
        """Yield each index in `group` whose entry of `values` is outside the support."""
        if group.size and self._evaluate_logp_at(self._start, group, values[group]) == -np.inf:
            if group.size == 1:
                yield int(group[0])
            for half in np.array_split(group, 2) if group.size > 1 else ():
                yield from self._find_infeasible(half, values)

    def _locate_bound(self, i: int, limit: float, sign: float) -> tuple[float, float] | None:
        """Return the bound and width of coordinate `i`, or None for a varying or unlikely bound."""
        evaluate = partial(self._evaluate_logp_at, self._start, i)
        inside, outside = self._start[i], limit
        for count in (_COARSE_BISECTION_COUNT, _FINE_BISECTION_COUNT):
            inside, outside = _bisect_support(evaluate, inside, outside, count)
            if not evaluate(inside) > self._min_logp:
                return None
        is_fixed = all(
            self._evaluate_logp_at(x, i, outside) == -np.inf for x in self._test_positions
        )
        if not (is_fixed and self._evaluate_logp_at(self._perturbed, i, inside) > -np.inf):
            return None
        offsets = sign * self._distance[i] * _WIDTH_GRID
        logps = np.array([evaluate(inside + offset) for offset in offsets])
        return inside, offsets[np.argmax(logps > logps.max() - 1)] / 2


def _bisect_support(
    evaluate: Callable[[float], float], inside: float, outside: float, count: int
) -> tuple[float, float]:
    for _ in range(count):
        middle = (inside + outside) / 2
        inside, outside = (middle, outside) if evaluate(middle) > -np.inf else (inside, middle)
    return inside, outside
