"""Prior draws in the unconstrained space, which give dispersed starting points."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.initial_point import make_initial_point_fn
from pytensor.graph import Variable, rewrite_graph
from pytensor.scan.op import Scan

from pymc_vb.core.compiled import Matrix
from pymc_vb.density.layout import Block, Layout, Point
from pymc_vb.density.propriety import find_improper_variables
from pymc_vb.density.variables import count_categories

_MAX_SCAN_LENGTH = 150  # steps; PyMC runs each in Python, so 64 such draws take a second
_MAX_SUPPORT_DISTANCE = 1024  # beyond the prior draws; a wider support counts as unbounded


class PriorSampler:
    """Draws a model's free variables jointly.

    A variable that cannot be drawn, such as a flat one or a long autoregression, stays at its
    initial value. A draw that violates its transform, as an ordered variable's may, has NaN in
    those coordinates.
    """

    def __init__(self, model: pm.Model) -> None:
        improper, fixed = find_improper_variables(model), _fix_long_recursions(model)
        drawn = [rv for rv in model.free_RVs if rv not in improper and rv not in fixed]

        def compile_sampler(variables: list[Variable]) -> Callable[[int], Point]:
            overrides = fixed | dict.fromkeys(variables, "prior")
            with warnings.catch_warnings(action="ignore"):
                return make_initial_point_fn(model=model, overrides=overrides)

        self._model, self._sampler = model, compile_sampler(drawn)
        if not _draw_points(self._sampler, 8, 0):
            drawn = [rv for rv in drawn if _draw_points(compile_sampler([rv]), 2, 0)]
            self._sampler = compile_sampler(drawn)

    def draw_points(self, n: int, seed: int) -> list[Point]:
        """Return up to `n` draws, or the initial point if every draw fails."""
        return _draw_points(self._sampler, n, seed) or [self._model.initial_point(0)]


def _fix_long_recursions(model: pm.Model) -> dict[Variable, Any]:
    """Return a constant for each real or categorical variable with a scan over `_MAX_SCAN_LENGTH`.

    PyMC would run that scan even for the variable's support point, to find its shape.
    """
    fixed = {}
    for rv in model.free_RVs:
        nodes = getattr(getattr(rv.owner.op, "fgraph", None), "apply_nodes", ())
        is_real = rv.dtype.startswith("float") and model.rvs_to_transforms[rv] is None
        has_scan = any(isinstance(node.op, Scan) for node in nodes)
        if has_scan and (is_real or count_categories(model, model.rvs_to_values[rv].name)):
            shape = rewrite_graph(rv.shape, include=("ShapeOpt", "canonicalize"), clone=True)
            if max(shape.eval(mode="FAST_COMPILE"), default=0) > _MAX_SCAN_LENGTH:
                value = model.initial_point(0)[rv.name].mean()
                fixed[rv] = pt.full([shape[axis] for axis in range(rv.ndim)], value, rv.dtype)
    return fixed


def _draw_points(sampler: Callable[[int], Point], n: int, seed: int) -> list[Point]:
    points = []
    with np.errstate(all="ignore"):
        for index in range(n):
            try:
                points.append(sampler(seed + index))
            except NotImplementedError:
                break
            except (ValueError, ArithmeticError):  # a vague parent gave invalid parameters
                continue
    return points


def find_swept_bounds(model: pm.Model, layout: Layout, point: Point, draws: Matrix) -> Matrix:
    """Return the minimum and maximum of each swept coordinate of `layout`, one row each.

    A discrete coordinate gets each finite bound of its support, given the parents in `point`. All
    other bounds are the extremes of the prior `draws`.
    """
    draws = np.where(np.isfinite(draws), draws, layout.flatten_point(point))
    bounds = np.column_stack([draws.min(0), draws.max(0)])
    for block in (block for block in layout.blocks if block.dtype.kind != "f"):
        if categories := count_categories(model, block.name):
            bounds[block.index_slice] = 0, categories - 1
            continue
        is_supported = _make_support_test(model, block, point)
        for side, sign in enumerate((-1, 1)):
            bounds[block.index_slice, side] += sign * _find_support_distance(
                is_supported, bounds[block.index_slice, side], sign
            )
    return bounds[layout.n_continuous :]


def _make_support_test(
    model: pm.Model, block: Block, point: Point
) -> Callable[[np.ndarray], np.ndarray]:
    """Return an elementwise test of whether values of `block` have positive prior mass."""
    (rv,) = (rv for rv in model.free_RVs if model.rvs_to_values[rv].name == block.name)
    logp = model.compile_fn(
        model.logp(rv, sum=False)[0], inputs=model.value_vars, mode="FAST_COMPILE",
        on_unused_input="ignore",
    )  # fmt: skip

    def is_supported(values: np.ndarray) -> np.ndarray:
        cast = values.astype(block.dtype)
        try:
            with np.errstate(all="ignore"):
                finite = np.isfinite(logp(point | {block.name: cast.reshape(block.shape)})).ravel()
        except IndexError:  # the value is used as an index, and so is out of range
            return np.zeros(values.size, bool)
        return (cast == values) & (finite if finite.size == values.size else False)

    return is_supported


def _find_support_distance(
    is_supported: Callable[[np.ndarray], np.ndarray], start: np.ndarray, sign: int
) -> np.ndarray:
    """Return the distance from `start` to the support boundary along `sign`, or 0 if unbounded."""
    distance, stride = np.zeros(start.size), _MAX_SUPPORT_DISTANCE
    unbounded = is_supported(start + sign * stride)
    while stride := stride // 2:
        distance += stride * is_supported(start + sign * (distance + stride))
    return np.where(unbounded, 0, distance)
