"""Transforming stored draws from the natural scale to unconstrained positions."""

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.graph import Variable, graph_replace

from pymc_vb.core.compiled import Indices, Matrix
from pymc_vb.density.density import Density

SAMPLE_DIM = "__sample__"  # chains and draws stacked, under a name that no model uses
_MIN_SERIES_LENGTH = 8  # old entries; fewer give too few distinct residuals


def unconstrain_draws(density: Density, draws: xr.Dataset) -> Matrix:
    """Return the unconstrained position of each of `draws` along `SAMPLE_DIM`, one row each.

    A variable whose shape has changed is aligned by its coordinates if it has any, and by index
    otherwise. A new entry of an unconstrained variable is extrapolated from its draw. Any other new
    entry copies the nearest old entry of a different draw.
    """
    model = density.model
    require_free_variables(model, draws)
    naturals, values = build_forward_graph(model)
    forward = pm.compile(
        list(naturals.values()), values, mode="FAST_COMPILE", on_unused_input="ignore"
    )

    columns = [
        _align_entries(model, rv, draws[rv.name], shape)
        for rv, shape in zip(naturals, _get_natural_shapes(model), strict=True)
    ]
    columns = [column.astype(rv.dtype) for rv, column in zip(naturals, columns, strict=True)]
    names = [value.name for value in model.value_vars]
    with np.errstate(all="ignore"):
        points = (forward(*map(np.asarray, row)) for row in zip(*columns, strict=True))
        return np.array(
            [density.layout.flatten_point(dict(zip(names, p, strict=True))) for p in points]
        )


def require_free_variables(model: pm.Model, draws: xr.Dataset) -> None:
    """Raise `ValueError` unless `draws` contains every free variable of `model`."""
    if missing := [rv.name for rv in model.free_RVs if rv.name not in draws]:
        from_bambi = draws.attrs.get("modeling_interface") == "bambi"
        raise ValueError(
            f"The earlier run has no draws of {', '.join(map(repr, missing))}. Give a run of this "
            "model that kept all its free variables."
            + " With Bambi, pass omit_offsets=False to fit."
            * from_bambi
        )


def build_forward_graph(model: pm.Model) -> tuple[dict[Variable, Variable], list[Variable]]:
    """Return a natural-scale input per free variable of `model`, and the transformed values."""
    naturals = {rv: rv.type() for rv in model.free_RVs}
    values = []
    for rv, natural in naturals.items():
        transform = model.rvs_to_transforms[rv]
        values.append(transform.forward(natural, *rv.owner.inputs) if transform else natural)
    return naturals, graph_replace(values, naturals, strict=False)


def _get_natural_shapes(model: pm.Model) -> list[tuple[int, ...]]:
    shapes = model.eval_rv_shapes()
    return [tuple(map(int, shapes[rv.name])) for rv in model.free_RVs]


def _align_entries(
    model: pm.Model, rv: Variable, old: xr.DataArray, shape: tuple[int, ...]
) -> np.ndarray:
    dims, coords = model.named_vars_to_dims.get(rv.name), model.coords
    is_unconstrained = rv.dtype.startswith("float") and model.rvs_to_transforms[rv] is None
    if old.ndim != len(shape) + 1:
        raise ValueError(
            f"{old.name!r} has {len(shape)} dimensions in the model and {old.ndim - 1} in the "
            "earlier run. Give a run of this model."
        )
    named = dims is not None and set(dims) <= set(old.dims)
    old = old.transpose(SAMPLE_DIM, *(dims if dims and named else [...]))
    values = old.values
    for axis, (dim, length) in enumerate(zip(old.dims[1:], shape, strict=True), start=1):
        source = np.where(np.arange(length) < values.shape[axis], np.arange(length), -1)
        if coords.get(dim) is not None and dim in old.indexes and old.indexes[dim].is_unique:
            by_label = old.indexes[dim].get_indexer(list(coords[dim]))
            source = by_label if (by_label >= 0).any() else source
        known, new = np.flatnonzero(source >= 0), np.flatnonzero(source < 0)
        source[new] = source[known[np.minimum(np.searchsorted(known, new), known.size - 1)]]
        values = values.take(source, axis)
        series = np.moveaxis(values, axis, 1)
        for shift, entry in enumerate(new, start=1):  # exact copies would make the metric singular
            series[:, entry] = np.roll(series[:, entry], shift, axis=0)
        if is_unconstrained and new.size and known.size >= _MIN_SERIES_LENGTH:
            _continue_series(series, known, new[new > 0])
    return values


def _continue_series(series: np.ndarray, known: Indices, new: Indices) -> None:
    """Fill the `new` indices along axis 1 by an autoregression of order 1 on the `known` ones.

    Each draw resamples its own residuals, which preserves its scale whether the variable is
    a random walk or has independent entries.
    """
    centre = series[:, known].mean(1)
    centred = series[:, known] - centre[:, None]
    previous, current = centred[:, :-1], centred[:, 1:]
    power = np.maximum((previous**2).sum((0, 1)), np.finfo(float).tiny)
    slope = np.clip(np.nan_to_num((previous * current).sum((0, 1)) / power), -1, 1)
    residuals, rng = current - slope * previous, np.random.default_rng(0)
    for index in new:
        chosen = residuals[np.arange(len(series)), rng.integers(known.size - 1, size=len(series))]
        series[:, index] = centre + slope * (series[:, index - 1] - centre) + chosen
