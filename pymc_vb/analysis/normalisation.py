"""The normalising constant of a model's prior, which the evidence needs and sampling does not.

A transform whose range is narrower than the prior's support truncates the prior, and PyMC does not
normalise the remainder.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import cycle, islice, pairwise
from math import lgamma, prod
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import ChainedTransform, Ordered, _default_transform, log
from pytensor.graph import Variable, graph_replace
from pytensor.graph.basic import equal_computations

from pymc_vb.density.layout import Point
from pymc_vb.density.prior import PriorSampler
from pymc_vb.density.propriety import find_improper_variables
from pymc_vb.density.variables import depends_on

_DRAW_COUNT = 1000  # prior draws: a truncation of under 0.5%, or 0.005 nats, may be missed
_PARENT_DRAW_COUNT = 200  # prior draws of the variables on which a prior or a bound depends
_RELATIVE_TOLERANCE = 1e-4  # of a draw after a transform and its inverse
_ABSOLUTE_TOLERANCE = 1e-6  # for a round trip of a draw near 0, as a fraction of the largest draw


def check_priors_proper(model: pm.Model) -> None:
    """Raise `ValueError` if a prior of `model` is improper."""
    if improper := [rv.name for rv in find_improper_variables(model)]:
        raise ValueError(
            f"The prior of {', '.join(map(repr, improper))} is improper, so the model has no "
            "evidence: it would depend on an arbitrary constant. Give it a proper prior, and a "
            "random walk a proper `init_dist`."
        )


def compute_log_correction(model: pm.Model, points: Sequence[Point]) -> float:
    """Return the log constant that normalises the prior of `model`, checked at `points`."""
    total = 0.0
    for rv in model.free_RVs:
        transforms = _flatten_transform(model.rvs_to_transforms[rv])
        if transforms and isinstance(transforms[-1], Ordered):
            *transforms, ordering = transforms
            _check_exchangeable(model, rv, transforms, ordering, points)
            shape = points[0][model.rvs_to_values[rv].name].shape
            total += prod(shape[:-1]) * lgamma(shape[-1] + 1)
            transforms += [log] if ordering.positive else []
        if _truncates_prior(model, rv, transforms, points):
            raise ValueError(
                f"The transform of {rv.name!r} excludes part of its prior's support, and PyMC does "
                "not normalise the remainder, so the evidence would be too low. Write the "
                "constraint into the prior, as with pm.Truncated or pm.ZeroSumNormal."
            )
    return total


def _flatten_transform(transform: Any) -> list[Any]:
    if isinstance(transform, ChainedTransform):
        return [part for link in transform.transform_list for part in _flatten_transform(link)]
    return [] if transform is None else [transform]


def _compile_given_parents(
    model: pm.Model, rv: Variable, output: Variable, *extra_inputs: Variable
) -> Callable[..., np.ndarray]:
    """Return `output` compiled as a function of the parents of `rv` and of `extra_inputs`."""
    parents = [other for other in model.basic_RVs if other is not rv]
    values = dict(zip(parents, model.replace_rvs_by_values(parents), strict=True))
    output = graph_replace(output, values, strict=False)
    function = pm.compile(
        [*model.value_vars, *extra_inputs], output, random_seed=0, mode="FAST_COMPILE",
        on_unused_input="ignore",
    )  # fmt: skip
    return lambda point, *extra: function(*(point[v.name] for v in model.value_vars), *extra)


def _build_round_trip(rv: Variable, transforms: list[Any]) -> Variable:
    """Return `rv` mapped by `transforms` and their inverses, which preserves in-range values."""
    value = rv
    for transform in transforms:
        value = transform.forward(value, *rv.owner.inputs)
    for transform in reversed(transforms):
        value = transform.backward(value, *rv.owner.inputs)
    return value


def _truncates_prior(
    model: pm.Model, rv: Variable, transforms: list[Any], points: Sequence[Point]
) -> bool:
    """Return whether any prior draw of `rv` is outside the range of `transforms`.

    The support and the range can depend on other variables, which take their values from the
    posterior `points` and from the prior.
    """
    if not transforms:
        return False
    restored = _build_round_trip(rv, transforms)
    default = _flatten_transform(_default_transform(rv.owner.op, rv))
    if equal_computations([restored], [_build_round_trip(rv, default)]):
        return False
    parents = [other for other in model.free_RVs if other is not rv]
    if names := [model.rvs_to_values[v].name for v in parents if depends_on(restored, [v])]:
        prior_points = PriorSampler(model).draw_points(_PARENT_DRAW_COUNT, 0)
        points = [
            *points,
            *(p for p in prior_points if all(np.isfinite(p[n]).all() for n in names)),
        ]
    pair = pt.stack([pt.as_tensor(v, allow_xtensor_conversion=True) for v in (rv, restored)])
    draw_pair, pairs = _compile_given_parents(model, rv, pair), []
    with np.errstate(all="ignore"):
        for point in islice(cycle(points), _DRAW_COUNT):
            try:
                with suppress(ValueError, ArithmeticError):  # a parent gave invalid parameters
                    pairs.append(draw_pair(point))
            except NotImplementedError:  # a prior with only a `logp` is assumed to be normalised
                return False
    draws, results = np.stack([pair for pair in pairs if np.isfinite(pair[0]).all()], axis=1)
    tolerance = _ABSOLUTE_TOLERANCE * np.abs(draws).max(axis=0)
    return not np.allclose(results, draws, _RELATIVE_TOLERANCE, tolerance)


def _check_exchangeable(
    model: pm.Model, rv: Variable, transforms: list[Any], ordering: Ordered, points: Sequence[Point]
) -> None:
    """Raise unless all orders of the entries of `rv`, after `transforms`, have equal prior mass."""
    value = model.rvs_to_values[rv]
    natural = entries = value.type()
    log_jacobian = pt.zeros(())
    for transform in reversed(transforms):
        log_jacobian += transform.log_jac_det(natural, *rv.owner.inputs).sum()
        natural = transform.backward(natural, *rv.owner.inputs)
    logp = _compile_given_parents(
        model, rv, pm.logp(rv, natural, warn_rvs=False).sum() + log_jacobian, entries
    )
    backward = _compile_given_parents(model, rv, ordering.backward(value))
    for point in points:
        row = backward(point)
        expected = logp(point, row)
        for pair in map(list, pairwise(range(row.shape[-1]))):
            swapped = row.copy()
            swapped[..., pair] = row[..., pair[::-1]]
            if not np.isclose(logp(point, swapped), expected, rtol=1e-6, atol=1e-6):
                raise ValueError(
                    f"The entries of {rv.name!r} are ordered but their prior is not exchangeable, "
                    "so the prior mass of the ordered region, and the evidence, are unknown. Give "
                    "all entries one prior, or put priors on the first and on the differences."
                )
        if ordering.positive and logp(point, -row) > -np.inf:
            raise ValueError(
                f"The transform of {rv.name!r} excludes the negative part of its prior, and PyMC "
                "does not normalise the remainder. Give it a prior for positive values."
            )
