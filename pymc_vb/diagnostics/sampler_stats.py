"""Reading `sample_stats`, from either trace backend."""

import re
from collections.abc import Hashable
from typing import Any

import numpy as np
import xarray as xr

from pymc_vb.diagnostics.draws import Draws

#: The version of the names and meanings of TAHMC's stats. Version 1 has no `vb_format`.
FORMAT = 3
#: Values of stats that older formats lack: no shared search, no relabelling, an unknown digest.
_MISSING_STAT_DEFAULTS = {"n_shared_modes": 0, "relabellings": 1, "model_digest": 0}

STATS_GROUPS = {"posterior": "sample_stats", "warmup_posterior": "warmup_sample_stats"}


def read_stats(data: Any, group: str, draws: Draws) -> xr.Dataset:
    """Return the stats recorded with `draws`, or an empty Dataset if `data` has none."""
    name = STATS_GROUPS.get(group, "")
    if not isinstance(data, xr.DataTree) or name not in data.children:
        return xr.Dataset()
    stats = data[name].to_dataset()
    for dim in set(draws.sample_dims) & set(draws.dataset.indexes) & set(stats.coords):
        if dim not in stats.dims:
            stats = stats.expand_dims([dim])
        if not (selected := np.isin(stats[dim].values, draws.dataset[dim].values)).all():
            stats = stats.isel({dim: selected})
    return stats


def strip_step_prefix(stat: Hashable) -> str:
    """Return the name of `stat` without the `sampler_<index>__` prefix of a Zarr trace."""
    return re.sub(r"^sampler_\d+__", "", str(stat))


def find_stat(stats: xr.Dataset, draws: Draws, *names: str) -> np.ndarray:
    """Return the stats in `names` from every step, of shape (step, chain, draw).

    PyMC stacks the steps along an extra dimension, but a Zarr trace stores them separately under
    names such as ``sampler_0__diverging``.
    """
    arrays = [
        stat.transpose(..., *draws.sample_dims).values
        for name, stat in stats.variables.items()
        if strip_step_prefix(name) in names and set(draws.sample_dims) <= set(stat.dims)
    ]
    steps = [step for stat in arrays for step in stat.reshape(-1, *stat.shape[-2:])]
    return np.array(steps, float) if steps else np.empty((0, *draws.values.shape[1:]))


def has_single_tahmc_step(stats: xr.Dataset, draws: Draws) -> bool:
    """Return whether exactly one of the run's steps was TAHMC."""
    return len(find_stat(stats, draws, "n_scouts")) == 1


def get_stat_key(stats: xr.Dataset, name: str) -> str:
    """Return the key of TAHMC's stat `name` in `stats`, with any Zarr prefix."""
    scout_stat = next(str(stat) for stat in stats if strip_step_prefix(stat) == "n_scouts")
    return scout_stat.removesuffix("n_scouts") + name


def read_tahmc_stats(data: Any, group: str, draws: Draws, *names: str) -> list[np.ndarray]:
    """Return TAHMC's stats in `names`, each of shape (chain, draw) or (rung, chain, draw)."""
    stats = read_stats(data, group, draws)
    if not has_single_tahmc_step(stats, draws):
        raise ValueError(
            "This needs the sample_stats of one TAHMC step. Pass the whole result of "
            "pm.sample(step=vb.TAHMC()), not just its posterior. No other sampler records modes."
        )
    if (version := find_stat(stats, draws, "vb_format").max(initial=1)) > FORMAT:
        raise ValueError(
            f"This run's stats are in format {version:.0f}, and this release reads up to {FORMAT}. "
            "Upgrade pymc_vb."
        )
    for name, value in _MISSING_STAT_DEFAULTS.items():
        if (stat := get_stat_key(stats, name)) not in stats:
            stats[stat] = xr.full_like(stats[get_stat_key(stats, "n_scouts")], value)
    arrays = [find_stat(stats, draws, name) for name in names]
    return [stat[0] if len(stat) == 1 else stat for stat in arrays]
