"""Queries about a model's variables."""

from collections.abc import Sequence
from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pymc.step_methods import STEP_METHODS
from pymc.step_methods.compound import Competence
from pytensor.graph import Variable, ancestors
from pytensor.tensor.random.basic import BernoulliRV, CategoricalRV

from pymc_vb.processes.distribution import get_draw


def get_logp_factors(model: pm.Model) -> list[Variable]:
    """Return the elementwise log density of each random variable and potential of `model`."""
    return [pt.as_tensor(f, allow_xtensor_conversion=True) for f in model.logp(sum=False)]


def find_circular_variables(model: pm.Model, variables: Sequence[Variable]) -> list[Variable]:
    """Return the value variables among `variables` that have a circular transform."""
    # Match by name, since pymc.dims defines a separate circular transform class.
    return [v for v in variables if getattr(get_transform(model, v), "name", "") == "circular"]


def get_transform(model: pm.Model, value: Variable) -> Any:
    """Return the transform of the value variable `value` in `model`, or None."""
    return model.rvs_to_transforms[model.values_to_rvs[value]]


def count_categories(model: pm.Model, name: str) -> int | None:
    """Return the category count of the Bernoulli or categorical value variable `name`, or None."""
    (rv,) = (rv for rv in model.free_RVs if model.rvs_to_values[rv].name == name)
    if draw := get_draw(rv):
        return draw.category_count
    if isinstance(rv.owner.op, CategoricalRV):
        return rv.owner.inputs[-1].type.shape[-1]
    return 2 if isinstance(rv.owner.op, BernoulliRV) else None


def needs_own_step(model: pm.Model, value: Variable) -> bool:
    """Return whether the density of `value` is a placeholder for another package's step.

    For example, pymc-bart's step implements the prior, and its log density is zero everywhere.
    """
    rv = model.values_to_rvs[value]
    external_steps = [
        method for method in STEP_METHODS if not method.__module__.startswith("pymc.")
    ]
    if not any(Competence.IDEAL in method._competence(rv, True) for method in external_steps):
        return False
    point = model.initial_point(0)
    logp = model.compile_fn(
        model.logp(rv, jacobian=False), inputs=model.value_vars, mode="FAST_COMPILE",
        on_unused_input="ignore",
    )  # fmt: skip
    moved = point | {value.name: (point[value.name] + 1).astype(value.dtype)}
    return bool(logp(point) == logp(moved))


def depends_on(output: Variable, inputs: Sequence[Variable]) -> bool:
    """Return whether any of `inputs` is an ancestor of `output`."""
    return not set(inputs).isdisjoint(ancestors([output]))
