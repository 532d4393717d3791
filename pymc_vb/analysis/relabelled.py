"""Removal of label switching and sign flips from a stored run."""

from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_vb.analysis.alignment import align_groups, subsample_evenly
from pymc_vb.analysis.copies import merge_copies
from pymc_vb.analysis.natural_density import NaturalDensity
from pymc_vb.analysis.symmetry_search import SymmetryTester, find_symmetries
from pymc_vb.core.compiled import Indices, Matrix
from pymc_vb.storage.stored_run import DIMS, StoredRun, logger, require_model

_TEST_DRAW_COUNT = 6  # draws per symmetry test from the whole run, and at most from its groups
_STALE_GROUPS = ("unconstrained_posterior", "warmup_")


def relabel(idata: Any, *, model: pm.Model | None = None) -> xr.DataTree:
    """Undo label switching and sign flips, so that each component can be summarised.

    This finds the permutations and sign changes under which the density of `model` is invariant and
    maps each draw to one copy of its mode. All the variables involved change together, including
    discrete labels, and deterministics are recomputed. Modes that are not copies of each other stay
    separate. A unimodal parameter that is symmetric about zero is not changed.

    In the mode of highest mass, the components are in ascending order of the variable that best
    separates them, other than their weights. Each sign is positive in the entry whose mean is the
    most standard deviations from zero.

    Parameters
    ----------
    idata : DataTree
        A run with all the model's free variables, from any sampler. It is not changed.
    model : Model, optional
        By default the model in context.

    Returns
    -------
    DataTree
        The run without its warm-up. TAHMC's modes that were copies are merged, and all are
        renumbered by descending mass. Pass `idata` to :func:`extend` and :func:`log_evidence`.
    """
    model, run = require_model(model, "relabel"), StoredRun(idata)
    density = NaturalDensity(model, run.posterior)
    rows = density.stack_rows(run.posterior)
    if not np.isfinite(rows).all():
        raise ValueError(
            "Some draws are NaN or infinite, so cannot be relabelled. See vb.diagnose."
        )
    if run.has_modes:
        labels = run.get_mode_labels().ravel()
    else:  # a chain usually stays in one mode
        labels = np.arange(run.posterior.sizes["chain"]).repeat(run.posterior.sizes["draw"])
    groups = [np.flatnonzero(labels == label) for label in np.unique(labels)]

    test_indices = [
        *subsample_evenly(np.arange(len(rows)), _TEST_DRAW_COUNT),
        *(group[-1] for group in groups[:_TEST_DRAW_COUNT]),
    ]
    tester = SymmetryTester(density, rows[test_indices])
    if symmetries := find_symmetries(tester, rows):
        groups = align_groups(density, symmetries, rows, groups)
    groups = merge_copies(tester, rows, groups)

    if not (changed := _get_changed_variables(run.posterior, density, rows)):
        logger.info("relabel found no label switching or sign flips to undo.")
        return run.to_tree()
    if run.has_modes:
        _merge_mode_stats(run, groups)
    _replace_variables(run, model, changed)
    run.mark_altered("relabel")
    return run.to_tree()


def _get_changed_variables(
    posterior: xr.Dataset, density: NaturalDensity, rows: Matrix
) -> dict[str, xr.DataArray]:
    """Return the free variables that differ in `rows`, in the layout of `posterior`."""
    changed = {}
    for name, columns in density.columns.items():
        old = density.transpose_to_model(posterior[name])
        values = rows.take(columns, axis=1).reshape(old.shape).astype(old.dtype, copy=False)
        if not np.array_equal(values, old.values):
            changed[name] = old.copy(data=values).transpose(*posterior[name].dims)
    return changed


def _merge_mode_stats(run: StoredRun, groups: list[Indices]) -> None:
    """Label `groups` in `run` by descending size, and sum the basin visit counts per group."""
    old, visit_counts = run.store_shared_labels()
    labels, merged_counts = np.empty_like(old), np.empty_like(old)
    for label, group in enumerate(sorted(groups, key=len, reverse=True)):
        labels.flat[group] = label
        merged_counts.flat[group] = visit_counts[np.unique(old.flat[group])].sum()
    run.set_stats(
        mode=labels, mode_hits=merged_counts, n_modes=len(groups), n_shared_modes=len(groups),
        relabellings=1,
    )  # fmt: skip


def _replace_variables(run: StoredRun, model: pm.Model, changed: dict[str, xr.DataArray]) -> None:
    """Store the `changed` variables in `run`, and recompute the values that depend on them."""
    run.keep_variables(v.name for v in model.free_RVs + model.deterministics)
    posterior = run.posterior.assign(changed)
    if names := [v.name for v in model.deterministics if v.name in posterior]:
        recomputed = pm.compute_deterministics(
            posterior.transpose(*DIMS, ...), var_names=names, model=model, progressbar=False
        )
        for name in names:
            old = posterior[name].transpose(*DIMS, ...)
            new = recomputed[name].transpose(*old.dims, missing_dims="ignore")
            posterior[name] = old.copy(data=new.values).transpose(*posterior[name].dims)
    run.groups = {k: group for k, group in run.groups.items() if not k.startswith(_STALE_GROUPS)}
    run.groups["posterior"] = posterior
    if "log_prior" in run.groups:
        run.groups["log_prior"] = pm.stats.compute_log_prior(
            run.to_tree(), var_names=list(run.groups["log_prior"]), model=model,
            extend_inferencedata=False, progressbar=False,
        )  # fmt: skip
    # No symmetry changes an observation's distribution. Other predictions may depend on labels.
    observed = {rv.name for rv in model.observed_RVs}
    for name in {"posterior_predictive", "predictions"} & set(run.groups):
        if stale := [variable for variable in run.groups[name] if variable not in observed]:
            logger.warning(f"Dropped {stale} from {name}. Predict them again from the result.")
            run.groups[name] = run.groups[name].drop_vars(stale)
