"""Records the graph of a time step by calling the user's function with placeholders."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.shape_utils import change_dist_size
from pytensor.compile import SharedVariable
from pytensor.graph import Variable, ancestors
from pytensor.graph.basic import equal_computations
from pytensor.tensor.random.basic import CategoricalRV, MultinomialRV
from pytensor.tensor.random.op import RandomVariable

from pymc_vb.processes.step import Draw, Step
from pymc_vb.processes.substitution import Bindings, evaluate_shape, substitute_variables

_INPUTS_HINT = "Pass whatever varies in time in `inputs`, so that the step receives one entry."


class _RecordingModel(pm.Model):
    """A model that records each distribution, and returns a placeholder for its value."""

    def __init__(self, outer: pm.Model, time_dim: str, series: Bindings) -> None:
        super().__init__(model=None)
        self.draws: list[Draw] = []
        self._columns: dict[Variable, list[Variable]] = {}
        self._time_dim, self._series = time_dim, series
        for dim in outer.dim_lengths:
            self.add_coord(dim, length=pt.constant(evaluate_dim_length(outer, dim), dtype="int64"))

    def register_rv(
        self, rv: Variable, name: str, *, total_size: Any = None, **options: Any
    ) -> Variable:
        if not isinstance(rv, pt.TensorVariable):
            raise TypeError(f"{name!r} is from pymc.dims. In a step, use PyMC's own distributions.")
        observed, dims = options["observed"], options["dims"]
        if self._time_dim in (dims or ()):
            raise ValueError(
                f"{name!r} is drawn for one time step, so remove {self._time_dim!r} from its dims."
            )
        if total_size is not None:
            raise ValueError(f"{name!r} has a total_size, which a MarkovProcess does not support.")
        if observed is None and isinstance(rv.owner.op, MultinomialRV):
            return self._register_multinomial(rv, name, dims, options["initval"])
        shape = None
        if isinstance(observed, Variable) and observed in self._series:
            options["observed"] = self._series[observed]
        elif observed is not None and dims is None and rv.ndim == observed.ndim > 0:
            shape = evaluate_shape(rv)[1:]  # PyMC took the size from the whole series
            rv = _remove_time_axis(rv, name, shape)
        if isinstance(rv.owner.op, CategoricalRV):
            options["category_count"] = evaluate_shape(rv.owner.inputs[-1])[-1]
        shape = evaluate_shape(rv) if shape is None else shape
        value = pt.tensor(name, dtype=rv.dtype, shape=shape)
        self.add_named_variable(value, dims)
        self.draws.append(Draw(name, rv, value, options))
        return value

    def _register_multinomial(self, rv: Variable, name: str, dims: Any, initval: Any) -> Variable:
        """Record the multinomial `rv` as conditional binomials, and return the stacked counts.

        Category 0 is the remainder. A sum constraint would reject all single-count updates.
        """
        *shape, category_count = evaluate_shape(rv)
        remainder, p = rv.owner.op.dist_params(rv.owner)
        counts = []
        for index in range(1, category_count):
            total = p[..., 0] + p[..., index:].sum(-1)
            count = pm.Binomial(
                f"{name}_{index}", remainder, p[..., index] / pt.switch(total > 0, total, 1),
                shape=shape, dims=dims and dims[:-1],
                initval=None if initval is None else np.asarray(initval)[..., index],
            )  # fmt: skip
            counts.append(count)
            remainder = remainder - count
        stacked = pm.Deterministic(name, pt.stack([remainder, *counts], axis=-1), dims=dims)
        self._columns[stacked] = [remainder, *counts]
        return stacked

    def resolve_columns(self, outputs: list[Variable]) -> list[Variable]:
        """Return `outputs` with each indexed multinomial replaced by that category's count."""
        replacements = {
            variable: column
            for variable in ancestors(outputs)
            for array, columns in self._columns.items()
            if variable.owner and array in variable.owner.inputs
            for index, column in enumerate(columns)
            if equal_computations([variable], [array[..., index]])
        }
        return substitute_variables(outputs, replacements)


def _remove_time_axis(rv: Variable, name: str, shape: tuple[int, ...]) -> Variable:
    """Return `rv` with `shape`, after an axis of length 1 if it is not a `RandomVariable`."""
    op, size = rv.owner.op, shape[: len(shape) - rv.owner.op.ndim_supp]
    if not isinstance(op, RandomVariable):
        return change_dist_size(rv, (1, *size))
    rng, _, *parameters = rv.owner.inputs
    if any(evaluate_shape(parameter)[0] != 1 for parameter in parameters):
        raise ValueError(f"A parameter of {name!r} has a time axis. {_INPUTS_HINT}")
    return op.make_node(rng, size, *(parameter.squeeze(0) for parameter in parameters)).outputs[1]


def evaluate_dim_length(model: pm.Model, dim: str) -> int:
    """Return the current length of the dimension `dim` in `model`."""
    length = model.dim_lengths[dim]
    return int(length.get_value() if isinstance(length, SharedVariable) else length.eval())


def record_step(
    function: Callable[..., Any],
    model: pm.Model,
    time_dim: str,
    initial: dict[str, Variable],
    inputs: dict[str, Variable],
) -> tuple[Step, Bindings, Mapping[str, tuple[str, ...]]]:
    """Return the graph of `function`, its bindings in `model`, and the dims given within it."""
    try:
        inspect.signature(function).bind(**initial, **inputs)
    except TypeError as error:
        raise TypeError(
            f"The step must take each compartment and input by name, {[*initial, *inputs]}: {error}"
        ) from None
    slices = {
        name: pt.tensor(name, dtype=series.dtype, shape=evaluate_shape(series)[1:])
        for name, series in inputs.items()
    }
    series = {slices[name]: inputs[name] for name in inputs}
    shapes = {name: evaluate_shape(value) for name, value in initial.items()}
    floats = {name for name, value in initial.items() if value.dtype.startswith("float")}
    while True:  # promote an integer compartment to float if its update is a float
        dtypes = {name: pytensor.config.floatX if name in floats else "int64" for name in initial}
        states = {name: pt.tensor(name, dtype=dtypes[name], shape=shapes[name]) for name in initial}
        with _RecordingModel(model, time_dim, series) as recorder:
            updates = _validate_updates(function(**states, **slices), shapes)
        promoted = {name for name in updates if updates[name].dtype.startswith("float")} - floats
        if not promoted:
            break
        floats |= promoted
    resolved = recorder.resolve_columns([*updates.values(), *recorder.deterministics])
    deterministics = {
        old.name: new
        for old, new in zip(recorder.deterministics, resolved[len(updates) :], strict=True)
    }
    updates = dict(zip(updates, resolved, strict=False))
    if recorder.data_vars:
        raise ValueError(f"Create the data {recorder.data_vars[0].name!r} outside the step.")

    length = pt.lscalar("length")
    bindings = {length: model.dim_lengths[time_dim].astype("int64")} | series
    for name, state in states.items():
        bindings[state] = pt.specify_shape(initial[name].astype(state.dtype), shapes[name])
    results = [*resolved, *recorder.potentials]
    outer = {*model.root.basic_RVs, *model.root.deterministics}
    for variable in ancestors([*results, *(draw.rv for draw in recorder.draws)], blockers=outer):
        if variable in outer or isinstance(variable, SharedVariable):
            bindings[variable] = variable
    step = Step(
        length, list(bindings), recorder.draws, states, updates, slices,
        deterministics, {v.name: v for v in recorder.potentials},
    )  # fmt: skip
    for variable in step.find_dependencies([*results, *map(Draw.build_logp, step.draws)]) - outer:
        if is_random(variable):
            raise ValueError(
                f"The step uses an unnamed {variable.owner.op.name} distribution as a value. "
                "Name it, as in pm.Poisson('cases', mu), in place of pm.Poisson.dist(mu)."
            )
    return step, bindings, recorder.named_vars_to_dims


def is_random(variable: Variable) -> bool:
    """Return whether `variable` is the output of a distribution."""
    op = variable.owner.op if variable.owner else None
    return isinstance(op, RandomVariable | SymbolicRandomVariable)


def convert_to_tensor(value: Any) -> Variable:
    """Return `value` (a number, array, pandas or xarray object, or variable list) as a tensor."""
    return pt.as_tensor(np.asarray(value) if hasattr(value, "to_numpy") else value)


def _validate_updates(result: Any, shapes: dict[str, tuple[int, ...]]) -> dict[str, Variable]:
    if not isinstance(result, Mapping):
        raise TypeError(
            f"The step must return a dict with the next value of each of {list(shapes)}, "
            f"but it returned a {type(result).__name__}."
        )
    if missing := [name for name in shapes if name not in result]:
        raise ValueError(f"The step does not return the compartments {missing}, which `init` has.")
    if unknown := [name for name in result if name not in shapes]:
        raise ValueError(
            f"The step returns {unknown}, but the compartments in `init` are {list(shapes)}. "
            "Add a compartment to `init`, or record a value with pm.Deterministic in the step."
        )
    updates = {name: convert_to_tensor(result[name]) for name in shapes}
    for name, update in updates.items():
        if (shape := evaluate_shape(update)) != shapes[name]:
            raise ValueError(
                f"The compartment {name!r} has shape {shapes[name]} in `init`, but the step "
                f"returns shape {shape} for it. {_INPUTS_HINT}"
            )
    return updates
