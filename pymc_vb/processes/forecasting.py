"""`forecast`, which continues each posterior draw of a model's processes."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from arviz_base import dict_to_dataset
from pymc.backends.arviz import find_constants, find_observations
from pymc.distributions.shape_utils import change_dist_size
from pymc.distributions.timeseries import RandomWalkRV
from pytensor.graph import Variable, ancestors
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.sharedvar import TensorSharedVariable

from pymc_vb.processes.paths import simulate_paths
from pymc_vb.processes.process import MarkovProcess, validate_step_count
from pymc_vb.processes.recording import evaluate_dim_length
from pymc_vb.processes.substitution import Bindings, evaluate_shape, substitute_variables

_SAMPLE_DIMS = ("chain", "draw")
#: The errors that PyTensor raises when it builds a node from inputs of incompatible static shapes.
_SHAPE_ERRORS = (ValueError, TypeError, AssertionError)


def forecast(
    idata: xr.DataTree,
    steps: int,
    *,
    model: pm.Model | None = None,
    inputs: Mapping[str, Any] | None = None,
    coords: Mapping[str, Sequence[Any]] | None = None,
    var_names: str | Sequence[str] | None = None,
    random_seed: Any = None,
    compile_kwargs: Mapping[str, Any] | None = None,
) -> xr.DataTree:
    """Simulate a `MarkovProcess` forward from the last state of each posterior draw.

    Parameters
    ----------
    idata : DataTree
        A fit of `model`, with its current data.
    steps : int
        The number of further time steps.
    model : Model, optional
        The model in which the process was created. By default, the model in context.
    inputs : mapping, optional
        Future values, by the name of a process's input or of a variable of the model. Each has
        `steps` entries on the time axis. A `DataArray` may also have the dimensions `chain` and
        `draw`. A random walk or an independent random variable with the time dimension needs
        no future values, since they are sampled.
    coords : mapping, optional
        The future labels of the time dimension. By default, evenly spaced numbers and dates are
        continued, and other labels are replaced by the time index.
    var_names : str or sequence of str, optional
        The variables to return. By default, the process's variables, and every other variable
        that depends on the process and has a time axis.
    random_seed : int or Generator, optional
    compile_kwargs : mapping, optional
        Passed to `pm.compile`.

    Returns
    -------
    DataTree
        With the group `predictions`, which has the chains and draws of `idata`.
    """
    model = pm.modelcontext(model).root
    validate_step_count(steps)
    if not isinstance(idata, xr.DataTree) or "posterior" not in idata.children:
        raise TypeError("`idata` must be a DataTree with a posterior group, as from pm.sample.")
    posterior = idata["posterior"].to_dataset()
    future = _ForecastGraph(model, posterior, int(steps), inputs or {})
    _check_fitted_series(idata, model, future.dim)
    labels = (coords or {}).get(future.dim)
    if labels is None:
        labels = _continue_labels(posterior, future.dim, future.length, steps)
    if len(labels) != steps:
        raise ValueError(f"`coords` has {len(labels)} labels of {future.dim!r} for {steps} steps.")

    outputs = {}
    names = [var_names] if isinstance(var_names, str) else var_names
    for name in future.list_series() if names is None else names:
        try:
            outputs[name] = future.build_forecast(name)
        except ValueError as error:
            if names is not None:
                raise
            warnings.warn(f"The forecast omits {name!r}. {error}", stacklevel=2)
    function = pm.compile(
        list(future.arguments), list(outputs.values()), random_seed=random_seed,
        on_unused_input="ignore", **(compile_kwargs or {}),
    )  # fmt: skip
    sample_shape = tuple(posterior.sizes[dim] for dim in _SAMPLE_DIMS)
    results = [
        function(*(values[index] for values in future.arguments.values()))
        for index in np.ndindex(sample_shape)
    ]
    arrays = {
        name: np.reshape(draws, (*sample_shape, *draws[0].shape))
        for name, draws in zip(outputs, zip(*results, strict=True), strict=True)
    }
    all_coords = {dim: values for dim, values in model.coords.items() if values is not None}
    all_coords |= {dim: posterior[dim].values for dim in _SAMPLE_DIMS} | {future.dim: labels}
    dataset = dict_to_dataset(
        arrays,
        coords={dim: pd.Index(values) for dim, values in all_coords.items()},
        dims={name: list(model.named_vars_to_dims.get(name, [future.dim])) for name in arrays},
        sample_dims=_SAMPLE_DIMS,
    )
    return xr.DataTree.from_dict({"predictions": dataset})


def _check_fitted_series(idata: xr.DataTree, model: pm.Model, dim: str) -> None:
    """Raise if a data series along `dim` differs between `model` and the fit `idata`."""
    for group, find_data in {
        "observed_data": find_observations,
        "constant_data": find_constants,
    }.items():
        stored = idata[group].data_vars if group in idata.children else {}
        for name, values in find_data(model).items():
            if name in stored and dim in stored[name].dims:
                fitted = stored[name].transpose(*model.named_vars_to_dims.get(name, [...]))
                if not np.array_equal(fitted, values, equal_nan=True):
                    raise ValueError(
                        f"The model's values of {name!r} differ from those of the fit. Restore "
                        "them with pm.set_data, and give any future values in `inputs`."
                    )


def _continue_labels(posterior: xr.Dataset, dim: str, length: int, steps: int) -> Any:
    labels = posterior.indexes.get(dim, pd.Index([]))
    if len(labels) > 1 and pd.api.types.infer_dtype(labels) in ("datetime64", "datetime", "date"):
        dates = pd.DatetimeIndex(labels, freq="infer")
        if frequency := dates.freq if len(dates) > 2 else dates[1] - dates[0]:
            return pd.date_range(dates[-1], periods=steps + 1, freq=frequency)[1:]
    if isinstance(labels, pd.PeriodIndex):
        return pd.period_range(labels[-1] + 1, periods=steps)
    if len(labels) > 1 and labels.dtype.kind in "iufm":
        spacings = np.diff(labels)
        if np.allclose(spacings / spacings[0], 1):
            return labels[-1] + spacings[0] * np.arange(1, steps + 1)
    return np.arange(length, length + steps)


class _ForecastGraph:
    """The graph of a model over its past and future times, given one posterior draw.

    Every array has a static shape, so an array that cannot be extended raises while the graph
    is built. `arguments` maps the graph's inputs to their values for each chain and draw.
    """

    def __init__(
        self, model: pm.Model, posterior: xr.Dataset, steps: int, inputs: Mapping[str, Any]
    ) -> None:
        processes: list[MarkovProcess] = getattr(model, "markov_processes", [])
        if len(dims := {process.time_dim for process in processes}) != 1:
            raise ValueError(
                "forecast needs the model in which a MarkovProcess was created, with one time "
                f"dimension for all its processes. This model has {sorted(dims) or 'no process'}."
            )
        self._model, self._posterior, self._steps = model, posterior, steps
        self.dim = dims.pop()
        self.length = evaluate_dim_length(model, self.dim)
        self.arguments: dict[Variable, np.ndarray] = {}
        self._series = [v for process in processes for v in process.variables.values()]
        self._past = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
        self._past |= {rv: self._add_posterior_draws(rv) for rv in model.free_RVs}
        total_length = pt.constant(self.length + steps, dtype="int64")
        self._extended: Bindings = {model.dim_lengths[self.dim]: total_length}
        for name, values in inputs.items():
            variables = [process.inputs[name] for process in processes if name in process.inputs]
            if not variables and name not in model.named_vars:
                raise ValueError(f"`inputs` has {name!r}, which is no input or model variable.")
            for variable in variables or [model[name]]:
                self._append_future(variable, self._add_future_values(name, variable, values))
        for process in processes:
            self._continue_process(process)

    def list_series(self) -> list[str]:
        """Return the names of the processes' variables and their descendants with a time axis."""
        model = self._model
        return [
            variable.name
            for variable in [*model.basic_RVs, *model.deterministics]
            if self._depends_on_process(variable) and self._find_time_axis(variable) is not None
        ]

    def build_forecast(self, name: str) -> Variable:
        """Return the future values of the variable `name`."""
        variable = self._model.named_vars.get(name)
        if variable is None or (axis := self._find_time_axis(variable)) is None:
            raise ValueError(f"The model has no variable {name!r} with the dimension {self.dim!r}.")
        return self._extend_series(variable, name, axis)[self._get_future_index(axis)]

    def _add_argument(self, values: np.ndarray) -> Variable:
        argument = pt.tensor(dtype=values.dtype, shape=values.shape[2:])
        self.arguments[argument] = values
        return argument

    def _add_posterior_draws(self, rv: Variable) -> Variable:
        if rv.name not in self._posterior:
            raise ValueError(f"The posterior has no draws of {rv.name!r}, which the model has.")
        draws = self._posterior[rv.name]
        dims = [dim for dim in self._model.named_vars_to_dims.get(rv.name, ()) if dim in draws.dims]
        if draws.sizes.get(self.dim, self.length) != self.length:
            raise ValueError(
                f"The posterior has {draws.sizes[self.dim]} entries of {self.dim!r} and the model "
                f"has {self.length}. Restore the data of the fit, and give the future in `inputs`."
            )
        dims = dims if len(dims) == rv.ndim else [...]
        return self._add_argument(draws.transpose(*_SAMPLE_DIMS, *dims).values.astype(rv.dtype))

    def _add_future_values(self, name: str, variable: Variable, values: Any) -> Variable:
        axis, shape = self._find_time_axis(variable) or 0, list(self._get_shape(variable))
        shape[axis : axis + 1] = [self._steps]
        sample_shape = tuple(self._posterior.sizes[dim] for dim in _SAMPLE_DIMS)
        if isinstance(values, xr.DataArray):
            missing = {d: self._posterior.sizes[d] for d in _SAMPLE_DIMS if d not in values.dims}
            dims = self._model.named_vars_to_dims.get(variable.name, [self.dim])
            order = [*_SAMPLE_DIMS, *(dim for dim in dims if dim in values.dims), ...]
            array = values.expand_dims(missing).transpose(*order).values
        else:
            array = np.broadcast_to(values, (*sample_shape, *np.shape(values)))
        if array.shape != (*sample_shape, *shape):
            raise ValueError(
                f"The future values of {name!r} must have shape {tuple(shape)} for each of "
                f"{sample_shape} draws, but have {array.shape[2:]} for {array.shape[:2]}."
            )
        converted = array.astype(variable.dtype)
        if not variable.dtype.startswith("float") and (converted != array).any():
            raise ValueError(
                f"The future values of {name!r} must have its dtype, {variable.dtype}."
            )
        return self._add_argument(converted)

    def _continue_process(self, process: MarkovProcess) -> None:
        step = process.graph
        bindings = {argument: self._get_past(x) for argument, x in process.bindings.items()}
        bindings[step.length] = pt.constant(self._steps, dtype="int64")
        for name, state in step.states.items():
            last = self._get_past(process.variables[name])[-1]
            bindings[state] = pt.specify_shape(last.astype(state.dtype), state.type.shape)
        outputs = step.updates | step.deterministics | {d.name: d.value for d in step.draws}
        used = step.find_dependencies([*outputs.values(), *(draw.rv for draw in step.draws)])
        for name, series in process.inputs.items():
            if (entry := step.inputs[name]) in used:
                bindings[entry] = self._extend_series(series, name, 0)[self.length :]
        futures, _ = simulate_paths(step, bindings, list(outputs.values()))
        for name, future in zip(outputs, futures, strict=True):
            self._append_future(process.variables[name], future)

    def _get_past(self, variable: Variable) -> Variable:
        return substitute_variables([variable], self._past)[0]

    def _get_shape(self, variable: Variable) -> tuple[int, ...]:
        return evaluate_shape(self._get_past(variable))

    def _get_future_index(self, axis: int) -> tuple[slice, ...]:
        return *(slice(None),) * axis, slice(self.length, None)

    def _depends_on_process(self, variable: Variable) -> bool:
        return not set(ancestors([variable])).isdisjoint(self._series)

    def _find_time_axis(self, variable: Variable) -> int | None:
        """Return the time axis of `variable`, from its dims or first axis length, or None."""
        if dims := self._model.named_vars_to_dims.get(variable.name):
            return dims.index(self.dim) if self.dim in dims else None
        is_series = self._depends_on_process(variable)
        return 0 if is_series and self._get_shape(variable)[:1] == (self.length,) else None

    def _get_extended_shape(self, variable: Variable, axis: int) -> list[int]:
        shape = list(self._get_shape(variable))
        shape[axis] += self._steps
        return shape

    def _append_future(self, variable: Variable, future: Variable) -> None:
        axis = self._find_time_axis(variable) or 0
        joined = pt.concatenate([self._get_past(variable), future.astype(variable.dtype)], axis)
        shape = self._get_extended_shape(variable, axis)
        self._extended[variable] = pt.specify_shape(joined, shape)

    def _extend_series(self, variable: Variable, name: str, axis: int) -> Variable:
        message = (
            f"{name!r} uses an array that ends with the data. Give the next {self._steps} values "
            "of that input or pm.Data in `inputs`, or compute it in the step."
        )
        try:
            extended = self._extend_variable(variable)
        except _SHAPE_ERRORS as error:
            raise ValueError(message) from error
        if list(evaluate_shape(extended)) != self._get_extended_shape(variable, axis):
            raise ValueError(message)
        return extended

    def _extend_variable(self, variable: Variable) -> Variable:
        """Return `variable` extended over the future times, or unchanged if it has no time axis."""
        if variable in self._extended:
            return self._extended[variable]
        if variable in self._past:
            if (axis := self._find_time_axis(variable)) is None:
                return self._past[variable]
            self._append_future(variable, self._draw_future(variable, axis))
        elif isinstance(variable, TensorSharedVariable):
            self._extended[variable] = pt.constant(variable.get_value())
        elif node := variable.owner:
            inputs = [self._extend_variable(parent) for parent in node.inputs]
            outputs = node.op.make_node(*inputs).outputs
            self._extended = dict(zip(node.outputs, outputs, strict=True)) | self._extended
        return self._extended.get(variable, variable)

    def _draw_future(self, rv: Variable, axis: int) -> Variable:
        """Return future draws along `axis` of `rv`, a random walk or independent over time."""
        op = rv.owner.op
        if isinstance(op, RandomWalkRV) and axis == rv.ndim - op.ndim_supp:
            innovation = rv.owner.inputs[1]
            size = (self._steps, *self._get_shape(rv)[:axis])
            increments = self._resize_distribution(innovation, size)
            last = pt.moveaxis(self._past[rv], axis, 0)[-1]
            return pt.moveaxis(last + increments.cumsum(0), 0, axis)
        if axis >= rv.ndim - op.ndim_supp:
            raise ValueError(f"The distribution of {rv.name!r} cannot be continued in time.")
        size = tuple(self._get_extended_shape(rv, axis)[: rv.ndim - op.ndim_supp])
        return self._resize_distribution(rv, size)[self._get_future_index(axis)]

    def _resize_distribution(self, rv: Variable, size: tuple[int, ...]) -> Variable:
        if not isinstance(rv.owner.op, RandomVariable):
            return self._extend_variable(change_dist_size(rv, size))
        rng, _, *parameters = rv.owner.inputs
        parameters = [self._extend_variable(parameter) for parameter in parameters]
        for parameter in parameters:  # PyTensor compares these shapes only when it draws
            np.broadcast_shapes(size, [n or 1 for n in parameter.type.shape[: len(size)]])
        return rv.owner.op.make_node(rng, size, *parameters).outputs[1]
