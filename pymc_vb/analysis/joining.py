"""Concatenation of a run and its continuation."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_vb.analysis.mode_matching import compute_features, match_to_old_labels
from pymc_vb.diagnostics.sampler_stats import strip_step_prefix
from pymc_vb.storage.stored_run import DIMS, StoredRun, logger

# Stats copied from the first run, since the continuation has no mode search.
_SEARCH_STATS = ("n_scouts", "n_modes", "n_shared_modes", "unseen_share", "modes_listed", "floor")
_CUMULATIVE_STATS = ("round_trips", "divergences", "total_evals")
_MIN_EXPECTED_TRANSITIONS = 20  # between modes; at a lower count the test has no statistical power
_MIN_TRANSITION_FRACTION = 0.1  # of the expected count, below which a warning is issued


def append_run(
    run: StoredRun, continuation: StoredRun, model: pm.Model, rng: np.random.Generator
) -> None:
    """Append the draws of `continuation` to `run`."""
    _update_continuation_stats(run, continuation, model)
    run.groups["sample_stats"], length = run.stats, run.posterior.sizes["draw"]
    group_builders: dict[str, Callable[..., Any]] = {
        "log_likelihood": pm.compute_log_likelihood,
        "log_prior": pm.stats.compute_log_prior,
        "posterior_predictive": partial(pm.sample_posterior_predictive, random_seed=rng),
    }
    for name in run.get_draw_group_names():
        old = run.groups[name]
        is_complete = old.sizes.get("draw") == length
        if is_complete and name in group_builders and set(old) <= set(model.named_vars):
            tree = continuation.to_tree()
            group_builders[name](
                tree, var_names=list(old), model=model, extend_inferencedata=True, progressbar=False
            )
            continuation.groups[name] = tree[name].to_dataset()
        if is_complete and name in continuation.groups:
            run.groups[name] = _concatenate_draws(old, continuation.groups[name])
        else:
            logger.warning(f"The group {name!r} has only the earlier draws. Compute it again.")
    run.groups.pop("_sampling_state", None)  # the draw count of a Zarr trace


def _update_continuation_stats(run: StoredRun, continuation: StoredRun, model: pm.Model) -> None:
    """Update the mode labels, search stats and cumulative counts of `continuation` from `run`."""
    old, visit_counts = run.store_shared_labels()
    labels = continuation.get_mode_labels()
    if np.ptp(old) == 0:
        labels = np.full_like(labels, old.flat[0])
    else:
        relabelled = max(part.get_stat("relabellings").max() for part in (run, continuation)) > 1
        first, second = (
            compute_features(model, part.posterior, relabelled) for part in (run, continuation)
        )
        matched = match_to_old_labels(first, old.ravel(), second, labels.ravel())
        labels = matched.reshape(labels.shape)
    _check_mode_transitions(old, labels)
    stats = {"mode": labels, "mode_hits": visit_counts[labels]}
    for name in (*_SEARCH_STATS, *_CUMULATIVE_STATS):
        # An older run may lack the stat, and another step may have one of the same name.
        if (before := run.get_stat(name)).ndim == len(DIMS):
            increment = continuation.get_stat(name) if name in _CUMULATIVE_STATS else 0
            stats[name] = before[:, -1:] + increment
    continuation.set_stats(**stats)


def _check_mode_transitions(old: np.ndarray, new: np.ndarray) -> None:
    """Warn if the `new` labels change at under `_MIN_TRANSITION_FRACTION` of the `old` rate."""
    before, actual = (np.count_nonzero(np.diff(labels)) for labels in (old, new))
    expected = before * new[:, 1:].size / max(old[:, 1:].size, 1)
    if expected > _MIN_EXPECTED_TRANSITIONS and actual < _MIN_TRANSITION_FRACTION * expected:
        warnings.warn(
            f"The new draws passed between modes {actual:,} times, where the old suggest about "
            f"{expected:,.0f}, so the weights may be worse for them. See vb.diagnose, or start a "
            "longer run with pm.sample(draws=..., step=vb.TAHMC()).",
            skip_file_prefixes=(str(Path(__file__).parent),),
        )


def _concatenate_draws(old: xr.Dataset, new: xr.Dataset) -> xr.Dataset:
    """Return `old` and `new` concatenated, with the names, dtypes and coordinates of `old`."""
    shape = tuple(new.sizes[dim] for dim in DIMS)
    variables = {}
    for name, variable in old.data_vars.items():
        variable = variable.transpose(*DIMS, ...)
        plain = "lp" if strip_step_prefix(name) == "model_logp" else strip_step_prefix(name)
        source = next((new[n].transpose(*DIMS, ...) for n in (name, plain) if n in new), None)
        if source is not None and set(source.dims) == set(variable.dims):
            source = source.transpose(*variable.dims)
        values = _pad_to_shape(source, (*shape, *variable.shape[2:]), variable.dtype)
        joined = np.concatenate([variable.values, values], axis=1)
        variables[name] = (variable.dims, joined, variable.attrs)
    draws = old["draw"].values
    coords = {name: coord for name, coord in old.coords.items() if "draw" not in coord.dims}
    coords["draw"] = np.concatenate([draws, draws.max() + 1 + np.arange(shape[1])])
    attrs = dict(old.attrs)
    if "sampling_time" in attrs:
        attrs["sampling_time"] += new.attrs.get("sampling_time", 0.0)
    return xr.Dataset(variables, coords, attrs)


def _pad_to_shape(
    source: xr.DataArray | None, shape: tuple[int, ...], dtype: np.dtype
) -> np.ndarray:
    """Return `source` cropped or padded to `shape`, with NaN, 0 or an empty string.

    Only stats can differ: the first run may have had other steps, or a longer ladder.
    """
    fill_value = {"f": np.nan, "O": ""}.get(dtype.kind)
    values = np.zeros(shape, dtype) if fill_value is None else np.full(shape, fill_value, dtype)
    if source is not None and source.ndim <= len(shape):
        array = source.values.reshape(*source.shape, *[1] * (len(shape) - source.ndim))
        overlap = tuple(map(slice, np.minimum(array.shape, shape)))
        values[overlap] = array[overlap]
    return values
