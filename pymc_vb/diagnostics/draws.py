"""Conversion of any input that ArviZ accepts to one labelled array of parameters."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from arviz_base import convert_to_dataset, dict_to_dataset, rcParams

from pymc_vb.diagnostics.screening import (
    CONSTANT,
    FROZEN,
    NON_FINITE,
    OK,
    RARE,
    classify_parameters,
    mark_frozen_variables,
    mark_rare_indicators,
)

type Names = str | Sequence[str] | None
type Coords = Mapping[Hashable, Any] | None

BLOCK_SIZE = 2**17  # array elements per block, so that temporaries fit in the CPU cache


@dataclass(frozen=True)
class Draws:
    """Draws with every variable flattened to scalar parameters.

    Attributes
    ----------
    dataset : Dataset
        The selected variables, with the dimensions `sample_dims` first.
    sample_dims : (hashable, hashable)
        Names of the chain and draw dimensions.
    values : ndarray of shape (parameter, chain, draw)
    status : ndarray of str
        For each parameter: "ok", "constant", "rare", "frozen" or "non-finite".
    """

    dataset: xr.Dataset
    sample_dims: tuple[Hashable, Hashable]
    values: np.ndarray
    status: np.ndarray

    @cached_property
    def parameters(self) -> xr.Coordinates:
        """The label of each parameter, such as ``theta[Choate]``, and its variable."""
        labels, variables = [], []
        for name, variable in self.dataset.data_vars.items():
            indexes = [variable[dim].to_index() for dim in variable.dims[2:]]
            for index in product(*indexes):
                labels.append(f"{name}[{', '.join(map(str, index))}]" if index else str(name))
                variables.append(str(name))
        return xr.Coordinates({"parameter": labels, "variable": ("parameter", variables)})

    @property
    def labels(self) -> np.ndarray:
        return self.parameters["parameter"].values

    @property
    def usable_rows(self) -> np.ndarray:
        """Indices of the parameters that are finite and vary in every chain."""
        return np.flatnonzero(self.status == OK)

    @property
    def varying_rows(self) -> np.ndarray:
        """Indices of the usable parameters and the rare indicators."""
        return np.flatnonzero(np.isin(self.status, (OK, RARE)))

    @property
    def is_frozen(self) -> bool:
        """Whether any parameter has the status `FROZEN`, or all have the status `CONSTANT`."""
        return bool((self.status == FROZEN).any() or (self.status == CONSTANT).all())

    def apply_model(self, model: Any) -> "Draws":
        """Return a copy in which constant continuous free variables of `model` are frozen."""
        if model is None:
            return self
        variables = self.parameters["variable"].values
        return replace(self, status=mark_frozen_variables(model, self.status, variables))

    def slice_draws(self, start: int, stop: int) -> "Draws":
        """Return the draws with indices from `start` to `stop`, with `status` recomputed."""
        part = self.dataset.isel({self.sample_dims[1]: slice(start, stop)})
        values = self.values[..., start:stop]
        status = np.where(self.status == OK, classify_parameters(values, values.dtype), self.status)
        return Draws(part, self.sample_dims, values, status)

    def locate_parameter(self, row: int) -> tuple[str, dict, dict]:
        """Return the variable, coordinates and indices of `row`, for an ArviZ labeller."""
        for name, variable in self.dataset.data_vars.items():
            if row < (size := variable.size // self.values[0].size):
                indices = np.unravel_index(row, variable.shape[2:])
                isel = dict(zip(variable.dims[2:], indices, strict=True))
                coords = {dim: variable[dim].to_index()[i] for dim, i in isel.items()}
                return str(name), coords, isel
            row -= size
        raise IndexError(f"row must be under the parameter count, {len(self.values)}.")

    def iterate_blocks(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield (indices, values) of the parameters `rows`, in blocks of about `BLOCK_SIZE`."""
        step = max(1, BLOCK_SIZE // self.values[0].size)
        for start in range(0, len(rows), step):
            yield rows[start : start + step], self.values[rows[start : start + step]]

    def reshape_to_variables(self, result: np.ndarray) -> xr.Dataset:
        """Return `result`, of shape (parameter,) or (parameter, chain), in the variables' shapes.

        The attributes list the parameters that are constant, frozen or non-finite.
        """
        reduced = dict.fromkeys(self.sample_dims if result.ndim == 1 else self.sample_dims[1:], 0)
        variables, start = {}, 0
        for name, variable in self.dataset.data_vars.items():
            template = variable.isel(reduced, drop=True)
            stop = start + int(np.prod(variable.shape[2:]))
            values = result[start:stop].T.reshape(template.shape)
            variables[name] = xr.DataArray(values, template.coords, template.dims)
            start = stop
        labels_by_status = {
            status: self.labels[self.status == status].tolist()
            for status in (CONSTANT, FROZEN, NON_FINITE)
            if status in self.status
        }
        return xr.Dataset(variables, attrs=labels_by_status)


def read_draws(
    data: Any,
    sample_dims: Names,
    group: str,
    var_names: Names,
    filter_vars: str | None,
    coords: Coords,
    min_draws: int,
) -> Draws:
    """Return the selection from `data` as `Draws`, which needs `min_draws` draws per chain."""
    dataset, dims = select_draws(data, sample_dims, group, var_names, filter_vars, coords)
    return flatten_draws(dataset, dims, min_draws)


def select_draws(
    data: Any,
    sample_dims: Names,
    group: str,
    var_names: Names,
    filter_vars: str | None,
    coords: Coords,
) -> tuple[xr.Dataset, tuple[Hashable, Hashable]]:
    """Return the selection from `data`, and the names of its chain and draw dimensions."""
    import arviz_stats  # noqa: F401  Registers `azstats`, and is too slow to import eagerly.

    sample_dims = rcParams["data.sample_dims"] if sample_dims is None else sample_dims
    dims = [sample_dims] if isinstance(sample_dims, str) else list(sample_dims)
    if len(dims) not in (1, 2):
        raise ValueError(f"sample_dims must be (chain, draw) or (draw,) dimensions, got {dims}.")
    dataset = _convert_to_dataset(data, group, dims)
    if var_names is not None:
        dataset = dataset.azstats.filter_vars(var_names=var_names, filter_vars=filter_vars).dataset
    dataset = dataset.sel(coords)
    if dims == ["draw", "chain"]:
        dims.reverse()
    # A chain selected from a run, or a 1-D array of draws, has no chain dimension.
    is_single_chain = dims[0] in dataset.coords or any(v.ndim == 1 for v in dataset.values())
    required = dims[-1:] if is_single_chain else dims
    if dataset.data_vars and (missing := [dim for dim in required if dim not in dataset.dims]):
        raise ValueError(
            f"The draws have no dimension {missing[0]!r}, only {list(dataset.dims)}. Name the "
            "chain and draw dimensions with sample_dims, or just the draws' for a single chain."
        )
    if len(dims) == 1:
        # "chain" may already name a level of stacked samples, or a dimension to keep.
        dims.insert(0, "single_chain" if "chain" in {*dataset.coords, *dataset.dims} else "chain")
    chain, draw = dims
    if chain not in dataset.dims:
        dataset = dataset.expand_dims(chain)
    return dataset, (chain, draw)


def flatten_draws(dataset: xr.Dataset, dims: tuple[Hashable, Hashable], min_draws: int) -> Draws:
    """Return `dataset` as `Draws`, after checking its dtypes, `dims` and `min_draws`."""
    for name, variable in dataset.data_vars.items():
        if variable.dtype.kind not in "biuf" or not set(dims) <= set(variable.dims):
            raise ValueError(
                f"{name!r} must hold real numbers along {dims}, but has dtype {variable.dtype} "
                f'and dimensions {variable.dims}. Leave it out with var_names="~{name}".'
            )
    if not any(variable.size for variable in dataset.values()):
        raise ValueError("The selection holds no draws. Check var_names, filter_vars and coords.")
    chain_count, draw_count = (dataset.sizes[dim] for dim in dims)
    if draw_count < min_draws:
        raise ValueError(
            f"This needs at least {min_draws} draws in each chain, and got {chain_count} chains of "
            f"{draw_count}. Sample for longer, or check that the order is (chain, draw, ...)."
        )
    dataset = xr.Dataset(
        {name: variable.transpose(*dims, ...) for name, variable in dataset.data_vars.items()}
    )
    sizes = [variable.size // (chain_count * draw_count) for variable in dataset.values()]
    values = np.empty((sum(sizes), chain_count, draw_count))
    status, blocks = [], np.split(values, np.cumsum(sizes)[:-1])
    for variable, rows in zip(dataset.values(), blocks, strict=True):
        shaped = rows.reshape(*variable.shape[2:], chain_count, draw_count)
        shaped[:] = np.moveaxis(variable.values, (0, 1), (-2, -1))
        status.append(classify_parameters(rows, variable.dtype))
    return Draws(dataset, dims, values, mark_rare_indicators(values, np.concatenate(status)))


def format_labels(labels: Sequence[str] | np.ndarray, max_count: int = 3) -> str:
    """Return the first `max_count` of `labels` as text, with the count of omitted labels."""
    shown = ", ".join(labels[:max_count])
    return shown if len(labels) <= max_count else f"{shown} and {len(labels) - max_count:,} more"


def _convert_to_dataset(data: Any, group: str, dims: list[str]) -> xr.Dataset:
    if isinstance(data, xr.DataArray):
        return data.to_dataset(name="x" if data.name is None else data.name)
    if isinstance(data, xr.DataTree):
        if group in data.children:
            return data[group].to_dataset()
        if data.name == group or (data.is_leaf and data.has_data):
            return data.to_dataset()
        raise ValueError(f"There is no group {group!r}. Set group to one of {list(data.children)}.")
    if isinstance(data, xr.Dataset):
        return data
    if isinstance(data, pd.DataFrame):
        raise TypeError(
            "A DataFrame does not record which rows form a chain. Pass a dict of (chain, draw) "
            'arrays, or frame.set_index(["chain", "draw"]).to_xarray().'
        )
    if isinstance(data, list | tuple) or hasattr(data, "__array__"):
        data = {"x": data}
    if not isinstance(data, Mapping):
        return convert_to_dataset(data, group=group)
    if all(isinstance(value, xr.DataArray) for value in data.values()):
        return xr.Dataset(data)
    arrays = {name: np.atleast_1d(np.asarray(value)) for name, value in data.items()}
    # A 1-D array can only be a single chain.
    dims = dims[-1:] if any(array.ndim == 1 for array in arrays.values()) else dims
    return dict_to_dataset(arrays, sample_dims=dims, check_conventions=False)
