"""Detection of improper posteriors.

With an improper prior, the posterior is improper if the density does not decrease along some ray.
These checks evaluate rays, so they can show that a posterior is improper but not that it is proper.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
from pymc.distributions.continuous import FlatRV, HalfFlatRV
from pymc.distributions.multivariate import ICARRV
from pytensor.gradient import NullTypeGradError
from pytensor.graph import Variable, ancestors, graph_replace

from pymc_vb.core.compiled import Vector
from pymc_vb.density.invariance import InvarianceTest
from pymc_vb.density.layout import Block, Layout, Point
from pymc_vb.density.pytensor_internals import iterate_nested_ops
from pymc_vb.density.variables import depends_on

type LogDensity = Callable[[Vector], float]

#: Distances along a ray, in descending order: above the scale of any data, but below overflow.
_DISTANCES = 10.0 ** np.arange(100, 40, -10)
_LOG_DISTANCES = np.log(_DISTANCES)  # the same for a log-transformed coordinate
_LOGP_TOLERANCE = 1e-3  # nats by which rounding may decrease a constant log density
_MAX_AXIS_COUNT = 64  # coordinates tested per variable, which bounds the cost


def find_improper_variables(model: pm.Model) -> list[Variable]:
    """Return the free variables of `model` with a fully or partly flat prior, as by `init_dist`."""
    return [rv for rv in model.free_RVs if _is_improper(rv, model)]


def _is_improper(rv: Variable, model: pm.Model) -> bool:
    parents = [other for other in model.basic_RVs if other.owner is not rv.owner]
    parts = (v.owner.op for v in ancestors([rv], parents) if v.owner and v not in parents)
    ops = (op for part in parts for op in iterate_nested_ops(part))
    return any(isinstance(op, FlatRV | HalfFlatRV | ICARRV) for op in ops)


class ProprietyChecks:
    """Checks of the density along rays in the variables of `layout` that have improper priors."""

    def __init__(self, model: pm.Model, layout: Layout) -> None:
        self._model, self._layout = model, layout
        rvs = {model.rvs_to_values[rv].name: rv for rv in find_improper_variables(model)}
        self._blocks = {rvs[block.name]: block for block in layout.blocks if block.name in rvs}

    def __bool__(self) -> bool:
        return bool(self._blocks)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_invariance_test"}

    def check_initial_point(self, point: Point, logp: LogDensity) -> str | None:
        """Return an error message if the density does not decrease along a ray from `point`.

        The rays are the coordinate axes and any non-identifiable direction. `logp` is the log
        density of a position. Along an axis, the variable's latent descendants are drawn from their
        priors, since the fixed effects of a centred hierarchy would hide a scale that tends to 0.
        """
        start = self._layout.flatten_point(point)
        for rv, block in self._blocks.items():
            axis_logp = self._build_noncentred_logp(rv, point) or logp
            for direction in _iterate_axes(block, start.size):
                if _is_nondecreasing(axis_logp, start, direction, self._is_transformed(rv)):
                    return _format_ray_error([rv])
        if self and self._invariance_test:
            with np.errstate(all="ignore"):
                if rvs := self._invariance_test.find_variables(point):
                    return _format_invariance_error(rvs)
        return None

    @cached_property
    def _invariance_test(self) -> InvarianceTest | None:
        """The `InvarianceTest` of the improper variables, or None if there is no gradient."""
        try:
            return InvarianceTest(self._model, find_improper_variables(self._model))
        except (NullTypeGradError, NotImplementedError):
            return None

    def check_outward_ray(self, position: Vector, logp: LogDensity) -> str | None:
        """Return an error message if `logp` does not decrease from `position`, away from 0."""
        untransformed = [rv for rv in self._blocks if not self._is_transformed(rv)]
        direction = np.zeros_like(position)
        for rv in untransformed:
            direction[self._blocks[rv].index_slice] = position[self._blocks[rv].index_slice]
        if direction.any() and _is_nondecreasing(logp, position, direction, False):
            return _format_ray_error(untransformed)
        return None

    def _is_transformed(self, rv: Variable) -> bool:
        return self._model.rvs_to_transforms[rv] is not None

    def _build_noncentred_logp(self, rv: Variable, point: Point) -> LogDensity | None:
        """Return the log density without the latent descendants of `rv`, drawn with a fixed seed.

        Return None if `rv` has no latent descendant, or if one cannot be drawn.
        """
        model = self._model
        children = [child for child in model.free_RVs if child is not rv]
        children = [child for child in children if depends_on(child, [rv])]
        if not children or set(children) & set(find_improper_variables(model)):
            return None
        remaining = [other for other in model.basic_RVs if other not in children]
        logp = model.logp([*remaining, *model.potentials])
        fixed = [other for other in model.free_RVs if other not in children]
        naturals = dict(zip(fixed, model.replace_rvs_by_values(fixed), strict=True))
        transforms = {child: model.rvs_to_transforms[child] for child in children}
        drawn = [t.forward(c, *c.owner.inputs) if t else c for c, t in transforms.items()]
        drawn = graph_replace(drawn, naturals, strict=False)
        values = [model.rvs_to_values[child] for child in children]
        logp = graph_replace(logp, dict(zip(values, drawn, strict=True)), strict=False)
        inputs = [model.rvs_to_values[other] for other in fixed]
        function = pm.compile(
            inputs, logp, random_seed=0, mode="FAST_COMPILE", on_unused_input="ignore",
        )  # fmt: skip
        generators = [s.variable for s in function.maker.inputs if s.update is not None]

        def compute_logp(position: Vector) -> float:
            pm.pytensorf.reseed_rngs(generators, 0)
            moved = self._layout.update_point(point, position)
            try:
                return float(function(*(moved[value.name] for value in inputs)))
            except (ValueError, ArithmeticError, NotImplementedError):  # invalid parameters
                return np.nan

        return compute_logp


def _iterate_axes(block: Block, size: int) -> Iterator[Vector]:
    """Yield the positive and the negative unit vector of each coordinate of `block`."""
    for index in range(block.index_slice.start, block.index_slice.stop)[:_MAX_AXIS_COUNT]:
        for sign in (1.0, -1.0):
            direction = np.zeros(size)
            direction[index] = sign
            yield direction


def _is_nondecreasing(logp: LogDensity, start: Vector, direction: Vector, is_log: bool) -> bool:
    outer_logp = np.inf
    for distance in _LOG_DISTANCES if is_log else _DISTANCES:
        inner_logp = logp(start + distance * direction)
        if not (np.isfinite(inner_logp) and inner_logp <= outer_logp + _LOGP_TOLERANCE):
            return False
        outer_logp = inner_logp
    return True


def _format_ray_error(rvs: Sequence[Variable]) -> str:
    names = ", ".join(repr(rv.name) for rv in rvs)
    return (
        f"The posterior is improper: the density does not decrease as {names} tends to infinity "
        "(or to zero, for a scale). Its prior is flat and the data do not bound it, as with "
        f"separated outcomes or a hierarchy's log scale. Give {names} a proper prior."
    )


def _format_invariance_error(rvs: Sequence[Variable]) -> str:
    names = ", ".join(repr(rv.name) for rv in rvs)
    return (
        f"The posterior is improper: the density is constant along a direction in {names}, which "
        "neither the data nor the flat priors identify, as with an intercept and a full set of "
        "dummies, or collinear predictors. Remove the redundant level or column, constrain the "
        "effects with pm.ZeroSumNormal, or give these variables a proper prior."
    )
