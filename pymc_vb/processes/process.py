"""`MarkovProcess`, which adds the variables of a recorded step to a model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.distributions.shape_utils import change_dist_size
from pymc.pytensorf import convert_observed_data
from pytensor.graph import Constant, Variable, ancestors

from pymc_vb.processes import initial_paths  # noqa: F401 (registers the support point)
from pymc_vb.processes.distribution import (
    PairedObservation,
    adapt_transform,
    create_conditional_series,
    create_joint_series,
)
from pymc_vb.processes.paths import build_paths, clip_categories, prepend_initial
from pymc_vb.processes.recording import (
    convert_to_tensor,
    evaluate_dim_length,
    is_random,
    record_step,
)
from pymc_vb.processes.step import Draw
from pymc_vb.processes.substitution import broadcast_batch, evaluate_shape, substitute_variables


class MarkovProcess(Mapping[str, Variable]):
    """A discrete-time Markov process in the current model, written as one time step.

    Each distribution that the step names becomes one variable of the model, with time as its first
    dimension. Each compartment becomes a `Deterministic` with its value after every step. The log
    density is vectorised over time, and the initial point has a feasible path for the data.

    `process[name]` is the series of a compartment, a draw or a `Deterministic` of the step.

    Parameters
    ----------
    step : callable
        Takes each compartment and each input as a keyword argument, draws named PyMC
        distributions, and returns a dict with the next value of each compartment. It may use the
        model's variables. The `observed` argument of a distribution is the whole series.
    init : mapping
        The value of each compartment before the first step: a number, an array, a variable of
        the model, or a `.dist()`, which is added to the model as `"{name}_init"`.
    dims : str or sequence of str
        The time dimension. Any further dimensions label the variables that have their shape.
    steps : int, optional
        The number of steps, if the model has no time dimension in its coordinates.
    inputs : mapping, optional
        Parameters and covariates that vary in time, with time as their first axis. The step
        receives each input's entry for the current time.

    Attributes
    ----------
    previous : dict
        The value of each compartment before every step.
    """

    def __init__(
        self,
        step: Callable[..., Mapping[str, Any]],
        init: Mapping[str, Any],
        *,
        dims: str | Sequence[str] = "time",
        steps: int | None = None,
        inputs: Mapping[str, Any] | None = None,
    ) -> None:
        model = pm.modelcontext(None)
        if not callable(step) or not isinstance(init, Mapping) or not init:
            raise TypeError(
                "MarkovProcess takes a step function, and then `init`: a dict with the initial "
                "value of each compartment."
            )
        if shared_names := [name for name in inputs or {} if name in init]:
            raise ValueError(f"The names {shared_names} are in both `init` and `inputs`.")
        self.time_dim, *self._state_dims = [dims] if isinstance(dims, str) else dims
        if unknown := [dim for dim in self._state_dims if dim not in model.dim_lengths]:
            raise ValueError(f"The model has no dimension {unknown[0]!r}. Add it to its `coords`.")
        length = _add_time_dim(model, self.time_dim, steps)
        self._state_shape = tuple(evaluate_dim_length(model, dim) for dim in self._state_dims)
        self.inputs = {
            name: _convert_input(model, name, value, self.time_dim, length)
            for name, value in (inputs or {}).items()
        }
        initial = {name: _convert_initial(model, name, value) for name, value in init.items()}
        self.graph, self.bindings, self._dims = record_step(
            step, model, self.time_dim, initial, self.inputs
        )
        self._validate_draws(length)
        self.variables: dict[str, Variable] = {}
        self._add_variables(model)
        model.root.markov_processes = [*getattr(model.root, "markov_processes", []), self]

    def __getitem__(self, name: str) -> Variable:
        draws = (draw for draw in self.graph.draws if draw.name == name and not draw.is_observed)
        series, draw = self.variables[name], next(draws, None)
        return clip_categories(draw, series) if draw else series

    def __iter__(self) -> Iterator[str]:
        return iter(self.variables)

    def __len__(self) -> int:
        return len(self.variables)

    def __repr__(self) -> str:
        return f"MarkovProcess({', '.join(self)}; dims={self.time_dim!r})"

    def _validate_draws(self, length: int) -> None:
        step = self.graph
        named = {draw.name: draw.value for draw in step.draws} | step.deterministics
        for name, update in step.updates.items():
            if named.get(name, update) is not update:
                raise ValueError(
                    f"{name!r} names both a compartment and a variable in the step that is not "
                    "its next value. Rename one of them."
                )
        for draw in (draw for draw in step.draws if draw.is_observed):
            data, expected = draw.options["observed"], (length, *draw.value.type.shape)
            is_symbolic = isinstance(data, Variable)
            if is_symbolic and not set(ancestors([data])).isdisjoint(
                [*named.values(), *(a for a in step.arguments if self.bindings[a] is not a)]
            ):
                raise ValueError(f"The observed data of {draw.name!r} must be a whole series.")
            if (shape := evaluate_shape(data) if is_symbolic else data.shape) != expected:
                raise ValueError(
                    f"The observed data of {draw.name!r} have shape {shape}, but {length} steps "
                    f"of its distribution have shape {expected}."
                )

    def _add_variables(self, model: pm.Model) -> None:
        step, bindings = self.graph, self.bindings
        paths, vectorised = build_paths(step, bindings, self._add_joint_series(model))
        self.previous = {}
        for name, state in step.states.items():
            if name not in self.variables:
                dims = self._get_dims(model, name, state)
                self.variables[name] = pm.Deterministic(name, paths[name], model, dims)
            path = self[name].astype(state.dtype)
            self.previous[name] = vectorised[state] = prepend_initial(bindings[state], path)
        for draw in (draw for draw in step.draws if draw.name not in self.variables):
            rv = create_conditional_series(step, draw, vectorised)
            vectorised[draw.value] = self._register_series(model, draw, rv)
        for name, variable in (step.deterministics | step.potentials).items():
            if name in self.variables:
                continue
            (series,) = substitute_variables([variable], vectorised)
            series = broadcast_batch(series, variable, bindings[step.length])
            dims = self._get_dims(model, name, variable)
            if name in step.potentials:
                pm.Potential(name, series, model, dims)
            else:
                self.variables[name] = pm.Deterministic(name, series, model, dims)

    def _add_joint_series(self, model: pm.Model) -> dict[Draw, Variable]:
        """Register and return the latent series, and observed series used by them or by a state."""
        step, draws = self.graph, list[Draw]()
        for draw in reversed(step.draws):
            used = step.find_dependencies([*step.updates.values(), *(d.rv for d in draws)])
            if not draw.is_observed or draw.value in used:
                draws.insert(0, draw)
        for draw in draws:
            if np.ma.is_masked(_get_observed(draw)):
                raise ValueError(
                    f"The observed data of {draw.name!r} have missing values, and the process "
                    "depends on them. Make that draw latent, and observe it through a second one."
                )
        if not draws:
            return {}
        rvs = create_joint_series(step.select_draws(draws), self.bindings)
        series = {
            draw: self._register_series(model, draw, rv)
            for draw, rv in zip(draws, rvs, strict=True)
        }
        latent = [series[draw] for draw in draws if not draw.is_observed]
        for index, draw in enumerate(draws):
            if latent and draw.is_observed:
                data = model.rvs_to_values[series[draw]]
                series[draw] = PairedObservation(index)(data, latent[0])
        return series

    def _register_series(self, model: pm.Model, draw: Draw, rv: Variable) -> Variable:
        transforms = {
            key: adapt_transform(rv, draw.options[key])
            for key in ("transform", "default_transform")
            if not draw.is_observed
        }
        dims = self._get_dims(model, draw.name, draw.value)
        self.variables[draw.name] = model.register_rv(
            rv, draw.name, observed=_get_observed(draw), dims=dims, **transforms
        )
        return self.variables[draw.name]

    def _get_dims(self, model: pm.Model, name: str, variable: Variable) -> tuple[str, ...]:
        """Return the dims of the series of `variable`, and add any unnamed dims to `model`."""
        shape = evaluate_shape(variable)
        dims = self._dims.get(name) or (self._state_dims if shape == self._state_shape else None)
        if dims is None:
            dims = [f"{model.name_for(name)}_dim_{axis}" for axis in range(1, len(shape) + 1)]
            for dim, length in zip(dims, shape, strict=True):
                model.add_coord(dim, length=length)
        return self.time_dim, *dims


def _get_observed(draw: Draw) -> Any:
    """Return the data of `draw`, with a mask if values are missing, or None if it is latent."""
    data = draw.options["observed"]
    return convert_observed_data(data.data) if isinstance(data, Constant) else data


def _add_time_dim(model: pm.Model, dim: str, steps: int | None) -> int:
    """Return the length of `dim`, after adding it with length `steps` if it is new."""
    if steps is not None:
        validate_step_count(steps)
    if dim not in model.dim_lengths:
        if steps is None:
            raise ValueError(
                f"The model has no dimension {dim!r}. Name the time dimension in `dims`, or give "
                "the number of `steps`."
            )
        model.add_coord(dim, length=int(steps))
    length = evaluate_dim_length(model, dim)
    if steps not in (None, length):
        raise ValueError(f"`steps` is {steps}, but the dimension {dim!r} has length {length}.")
    return length


def validate_step_count(steps: Any) -> None:
    """Raise a `ValueError` unless `steps` is a positive integer."""
    if isinstance(steps, bool) or not isinstance(steps, int | np.integer) or steps < 1:
        raise ValueError(f"`steps` must be a positive integer, but it is {steps!r}.")


def _convert_initial(model: pm.Model, name: str, value: Any) -> Variable:
    tensor = convert_to_tensor(value)
    if is_random(tensor) and tensor not in model.root.basic_RVs:
        # Register a copy with its own generator, since compartments may share one distribution.
        return model.register_rv(change_dist_size(tensor, (), expand=True), f"{name}_init")
    return tensor


def _convert_input(model: pm.Model, name: str, value: Any, dim: str, length: int) -> Variable:
    if isinstance(value, xr.DataArray) and dim in value.dims:
        value = value.transpose(dim, ...)
    series = convert_to_tensor(value)
    if dim in (dims := model.named_vars_to_dims.get(series.name, ()))[1:]:
        axes = sorted(range(series.ndim), key=lambda axis: dims[axis] != dim)
        series = series.transpose(axes)
    if (shape := evaluate_shape(series))[:1] != (length,):
        raise ValueError(
            f"The input {name!r} has shape {shape}, but its first axis must have the length of "
            f"{dim!r}, {length}. The step can use a constant without listing it in `inputs`."
        )
    return series
