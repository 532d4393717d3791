"""Converting a stored run, finished or interrupted, to positions grouped by mode."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import xarray as xr

from pymc_vb.density.density import Density
from pymc_vb.density.unconstrain import SAMPLE_DIM, unconstrain_draws
from pymc_vb.diagnostics.mode_labels import match_labels
from pymc_vb.diagnostics.sampler_stats import strip_step_prefix
from pymc_vb.search.warm_start import WarmStart

_MAX_ENTRY_COUNT = 8_000_000  # float64 values in the loaded positions, or 64 MB

#: The draws of a run and their stats, along `SAMPLE_DIM`.
type StackedRun = tuple[xr.Dataset, xr.Dataset]


def convert_to_tree(run: Any) -> xr.DataTree:
    """Return `run` (a DataTree, Zarr trace or Dataset) as a DataTree with a posterior group."""
    run = run.to_inferencedata() if hasattr(run, "to_inferencedata") else run
    if isinstance(run, xr.Dataset):
        run = xr.DataTree.from_dict({"posterior": run})
    if not isinstance(run, xr.DataTree) or "posterior" not in run.children:
        raise TypeError(
            f"Expected what pm.sample returns, with a posterior group, not {type(run).__name__}. "
            "Open a saved run with xarray.open_datatree."
        )
    return run


def compute_written_mask(variables: Iterable[xr.DataArray], dims: Collection[str]) -> Any:
    """Return a mask along `dims` of the written draws of `variables`; unwritten draws are NaN."""
    written: Any = True
    for variable in variables:
        is_missing = variable.isnull().all([dim for dim in variable.dims if dim not in dims])
        written = written & (~is_missing | is_missing.all())
    return written


def stack_run(run: Any) -> StackedRun:
    """Return the finished draws of `run` and their stats, stacked along `SAMPLE_DIM`."""
    run, dims = convert_to_tree(run), {SAMPLE_DIM: ["chain", "draw"]}
    for prefix in ("", "warmup_"):
        if f"{prefix}posterior" not in run.children:
            continue
        draws = run[f"{prefix}posterior"].to_dataset().stack(dims)
        stats = xr.Dataset(coords={SAMPLE_DIM: draws[SAMPLE_DIM]})
        if (name := f"{prefix}sample_stats") in run.children:
            stats = run[name].to_dataset().stack(dims).reindex_like(stats)
        # If several steps report the same stat name, keep the first step's stat.
        names = {strip_step_prefix(name): name for name in reversed(list(stats))}
        stats = stats[list(names.values())].rename({old: new for new, old in names.items()})
        indicators = (*draws.values(), *(stats[name] for name in ("model_logp",) if name in stats))
        written = np.asarray(compute_written_mask(indicators, [SAMPLE_DIM]))
        if written.any() and any(variable.notnull().any() for variable in draws.values()):
            tuned = written & (draws["draw"].values >= 0)
            keep = {SAMPLE_DIM: tuned if tuned.any() else written}
            return draws.isel(keep), stats.isel(keep, missing_dims="ignore")
    raise ValueError("The run holds no finished draws. Give a run with at least one.")


def load_warm_start(density: Density, draws: xr.Dataset, stats: xr.Dataset) -> WarmStart:
    """Return a `WarmStart` of `draws` grouped by `stats["mode"]`, or by chain if it is absent."""
    draw_count = draws.sizes[SAMPLE_DIM]
    labels = stats["mode"].values if "mode" in stats else np.zeros(draw_count)
    chains = np.unique(draws["chain"].values, return_inverse=True)[1]
    keys = np.column_stack([chains, labels.reshape(-1, draw_count)[0]]).astype(np.int64)
    # Evenly spaced draws, and up to 4 from every mode so that rare modes are kept.
    size = density.layout.size
    sample_size = min(400 + 2 * size, 2000, max(_MAX_ENTRY_COUNT // size, 100))
    group = np.unique(keys, axis=0, return_inverse=True)[1]
    first_indices = [np.flatnonzero(group == g)[:4] for g in range(group.max() + 1)]
    spaced_indices = np.linspace(0, draw_count - 1, sample_size).astype(int)
    indices = np.unique(np.concatenate([spaced_indices, *first_indices]))
    positions = unconstrain_draws(density, draws.isel({SAMPLE_DIM: indices}))
    finite = np.isfinite(positions).all(1)
    if not finite.any():
        raise ValueError(
            "No draw of the earlier run lies in the support of this model. Give a run of this "
            "model, or of one with the same constraints."
        )
    positions, keys = positions[finite], keys[indices][finite]
    n_shared = int(stats["n_shared_modes"].min()) if "n_shared_modes" in stats else 0
    labels = match_labels(positions, keys[:, 0], keys[:, 1], n_shared)
    complete = bool(stats["modes_listed"].all()) if "modes_listed" in stats else True
    is_tahmc = {"mode", "transitions"} <= set(stats)
    transitions = int(np.median(stats["transitions"])) if is_tahmc else 1
    groups = sorted((positions[labels == k] for k in np.unique(labels)), key=len, reverse=True)
    return WarmStart(groups, complete, transitions)
