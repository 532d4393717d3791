"""The mode label of each draw, and selection of draws by mode."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr

from pymc_vb.storage.stored_run import DIMS, StoredRun

_POOLED_DIM = "__pooled__"  # a name that no model uses


def mode_labels(idata: Any) -> xr.DataArray:
    """Return the mode label of each draw in the TAHMC run `idata`, numbered as in :func:`modes`.

    Parameters
    ----------
    idata : DataTree
        A run with its ``sample_stats``.

    Returns
    -------
    DataArray
        Integers along ``chain`` and ``draw``, with the posterior's coordinates. So
        ``idata.posterior["x"].groupby(vb.mode_labels(idata))`` groups the draws by mode.
    """
    run = StoredRun(idata)
    return _convert_to_draw_array(run, run.get_mode_labels()).rename("mode")


def select_mode(idata: Any, mode: int | Iterable[int]) -> xr.DataTree:
    """Return a copy of the TAHMC run `idata` with only the draws in `mode`.

    The chains have unequal draw counts in a mode, so the draws are pooled, in order, into one
    chain. Several modes keep their relative weights. Check convergence on the whole run.

    Parameters
    ----------
    idata : DataTree
        A run with its ``sample_stats``. It is not changed.
    mode : int or sequence of int
        Numbered as in :func:`modes`.

    Returns
    -------
    DataTree
        Every group indexed by the posterior's draws has the same selection. The data and the
        prior are kept, and the warm-up is dropped. ``sample_stats`` gains each draw's
        ``source_chain`` and ``source_draw``.
    """
    requested = np.atleast_1d(list(mode) if isinstance(mode, set | frozenset) else np.asarray(mode))
    if requested.dtype.kind not in "iu" or requested.ndim > 1 or not requested.size:
        raise TypeError(f"mode must be a mode's number or a list of them, such as 0, not {mode!r}.")
    run = StoredRun(idata)
    labels, _ = run.store_shared_labels()
    if (absent := np.setdiff1d(requested, labels)).size:
        raise ValueError(
            f"No draw is in mode {absent[0]}. Choose from {np.unique(labels).tolist()}, which "
            "vb.modes describes."
        )
    stats = run.stats
    if "source_chain" not in stats:
        chains, draws = xr.broadcast(stats["chain"], stats["draw"])
        run.groups["sample_stats"] = stats.assign(source_chain=chains, source_draw=draws)

    is_selected = np.isin(labels, requested)
    indices = is_selected.cumsum().reshape(is_selected.shape) - 1
    pooled_indices = _convert_to_draw_array(run, np.where(is_selected, indices, -1))
    for name in run.get_draw_group_names():
        run.groups[name] = _pool_draws(name, run.groups[name], pooled_indices)
    run.groups = {name: g for name, g in run.groups.items() if not name.startswith(("warmup", "_"))}
    run.mark_altered("select_mode")
    return run.to_tree()


def _convert_to_draw_array(run: StoredRun, values: np.ndarray) -> xr.DataArray:
    return xr.DataArray(values, {dim: run.posterior[dim].values for dim in DIMS}, DIMS)


def _pool_draws(name: str, group: xr.Dataset, pooled_indices: xr.DataArray) -> xr.Dataset:
    """Return `group` as one chain, ordered by `pooled_indices`, without draws whose index is -1."""
    if not set(DIMS) <= set(group.dims):
        raise ValueError(
            f"The group {name!r} has its chains and draws stacked, so they cannot be selected. "
            "Unstack it, or drop it and compute it again from the result."
        )
    indices = pooled_indices.reindex({dim: group[dim].values for dim in DIMS}, fill_value=-1).values
    indexers = [xr.Variable(_POOLED_DIM, index) for index in np.nonzero(indices >= 0)]
    pooled = group.drop_vars(DIMS).isel(dict(zip(DIMS, indexers, strict=True)))
    pooled = pooled.rename({_POOLED_DIM: "draw"}).assign_coords(draw=indices[indices >= 0])
    return pooled.expand_dims(chain=[0]).transpose(*DIMS, ...)
