"""A sampling result and its groups, for the functions that return a modified copy of it."""

import logging
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_vb.diagnostics.draws import Draws
from pymc_vb.diagnostics.mode_table import count_basin_visits, label_draws
from pymc_vb.diagnostics.sampler_stats import (
    FORMAT,
    get_stat_key,
    has_single_tahmc_step,
    read_stats,
    read_tahmc_stats,
)
from pymc_vb.storage.warm_start import compute_written_mask, convert_to_tree

DIMS = ("chain", "draw")
#: The posterior's attribute that names the function which removed part of the posterior.
ALTERED_BY = "vb_altered_by"

logger = logging.getLogger("pymc")  # shares the handlers and level of PyMC's messages


class StoredRun:
    """The draws that every chain finished, in `groups` that share memory with `data`."""

    def __init__(self, data: Any) -> None:
        tree = convert_to_tree(data)
        self.attrs = dict(tree.attrs)
        self.groups = {
            name: _restore_chain_dimension(node.to_dataset())
            for name, node in tree.children.items()
        }
        if missing := [dim for dim in DIMS if dim not in self.posterior.dims]:
            raise ValueError(
                f"The posterior has no dimension {missing[0]!r}, only {list(self.posterior.dims)}. "
                "Pass the run as pm.sample returned it."
            )
        self._drop_unfinished()

    @property
    def posterior(self) -> xr.Dataset:
        return self.groups["posterior"]

    @property
    def stats(self) -> xr.Dataset:
        """The sample stats of the posterior's draws, or an empty Dataset if there are none."""
        return read_stats(self.to_tree(), "posterior", self._get_empty_draws())

    @property
    def has_modes(self) -> bool:
        """Whether the run recorded the mode of each draw."""
        return has_single_tahmc_step(self.stats, self._get_empty_draws())

    def to_tree(self) -> xr.DataTree:
        """Return the groups as a DataTree."""
        return xr.DataTree.from_dict({"/": xr.Dataset(attrs=self.attrs), **self.groups})

    def get_draw_group_names(self) -> list[str]:
        """Return the names of the groups that are indexed by the posterior's chains and draws."""
        return [
            name
            for name, group in self.groups.items()
            if set(DIMS) <= set(group.coords) and not name.startswith(("prior", "warmup"))
        ]

    def get_stat(self, name: str) -> np.ndarray:
        """Return the TAHMC stat `name`, of shape (chain, draw)."""
        return read_tahmc_stats(self.to_tree(), "posterior", self._get_empty_draws(), name)[0]

    def set_stats(self, **values: Any) -> None:
        """Replace or add the TAHMC stats in `values`, each broadcast to shape (chain, draw)."""
        stats, shape = self.stats, self._get_empty_draws().values.shape[1:]
        variables = {
            get_stat_key(stats, name): (DIMS, np.broadcast_to(value, shape).copy())
            for name, value in values.items()
        }
        self.groups["sample_stats"] = stats.assign(variables)

    def get_mode_labels(self) -> np.ndarray:
        """Return the mode label of each draw, of shape (chain, draw)."""
        return label_draws(self.to_tree(), "posterior", self._get_empty_draws())

    def store_shared_labels(self) -> tuple[np.ndarray, np.ndarray]:
        """Store mode labels that are common to all chains, so that no later matching is needed.

        Returns the label of each draw, and the basin visit count of each mode.
        """
        labels = self.get_mode_labels()
        tree, draws = self.to_tree(), self._get_empty_draws()
        visit_counts, start_count = count_basin_visits(tree, "posterior", draws, labels)
        n_modes = max(len(visit_counts), int(self.get_stat("n_modes").max()))
        self.set_stats(
            mode=labels, mode_hits=visit_counts[labels], n_scouts=start_count, n_modes=n_modes,
            n_shared_modes=n_modes, relabellings=self.get_stat("relabellings").astype(np.int64),
            model_digest=self.get_stat("model_digest").astype(np.int64), vb_format=FORMAT,
        )  # fmt: skip
        return labels, visit_counts

    def mark_altered(self, function: str) -> None:
        """Record that `function` has restricted the draws to part of the posterior."""
        self.groups["posterior"] = self.posterior.assign_attrs({ALTERED_BY: function})

    def keep_variables(self, names: Iterable[Hashable]) -> None:
        """Drop the posterior variables that are not in `names`, and log a warning."""
        known = set(names)
        if unknown_names := [name for name in self.posterior if name not in known]:
            logger.warning(
                f"Left out {unknown_names}, which the model does not define. Compute them again."
            )
            self.groups["posterior"] = self.posterior.drop_vars(unknown_names)

    def _get_empty_draws(self) -> Draws:
        """Return `Draws` with the posterior's coordinates and no parameters, to read stats."""
        coords = {dim: self.posterior[dim].values for dim in DIMS}
        values = np.empty((0, *map(len, coords.values())))
        return Draws(xr.Dataset(coords=coords), DIMS, values, np.empty(0, str))

    def _drop_unfinished(self) -> None:
        # One entry of each variable is enough: an interruption leaves all of them NaN.
        entries = [
            variable.isel({dim: slice(1) for dim in variable.dims if dim not in DIMS})
            for variable in self.posterior.values()
            if variable.dtype.kind == "f" and set(DIMS) <= set(variable.dims)
        ]
        written = np.zeros(self._get_empty_draws().values.shape[1:], bool) | (not entries)
        for entry in entries:
            if entry.notnull().any():
                written |= compute_written_mask([entry], DIMS).transpose(*DIMS).values
        if not written.any():
            raise ValueError("The run holds no finished draws. Give a run with at least one.")
        if written.all():
            return
        chains = written.any(1)
        kept = {"chain": chains, "draw": written[chains].all(0)}
        logger.warning(
            f"The run was interrupted. Using the {kept['draw'].sum():,} draws that "
            f"{chains.sum()} of its chains all finished."
        )
        coords = {dim: self.posterior[dim].values[kept[dim]] for dim in DIMS}
        for name in self.get_draw_group_names():
            group = self.groups[name]
            self.groups[name] = group.isel({dim: group[dim].isin(coords[dim]) for dim in DIMS})


def require_unaltered_run(data: Any, purpose: str) -> None:
    """Raise ValueError, naming `purpose`, if `data` is a result of `select_mode` or `relabel`."""
    attrs: Mapping[Hashable, Any] = convert_to_tree(data)["posterior"].attrs
    if function := attrs.get(ALTERED_BY):
        raise ValueError(
            f"{purpose} needs draws of the whole posterior, and vb.{function} has left part of it "
            f"out of these. Pass the run that vb.{function} was given."
        )


def require_model(model: pm.Model | None, function: str) -> pm.Model:
    """Return `model` or the model in context, or raise TypeError naming `function`."""
    if model is None and (model := pm.Model.get_context(error_if_none=False)) is None:
        raise TypeError(
            f"{function} evaluates the model again. Call it inside `with model:`, or pass model=."
        )
    if not isinstance(model, pm.Model):
        raise TypeError(f"model must be a pymc.Model, not {type(model).__name__}.")
    return model


def _restore_chain_dimension(group: xr.Dataset) -> xr.Dataset:
    """Return `group` with any scalar `chain` coordinate expanded into a dimension."""
    is_scalar = "chain" in group.coords and not group["chain"].ndim
    return group.expand_dims("chain") if is_scalar else group
