"""The modes that TAHMC found, with their weights and locations."""

from typing import Any

import numpy as np
import xarray as xr
from arviz_base import rcParams
from scipy.special import fdtri

from pymc_vb.core.arguments import check_between
from pymc_vb.diagnostics.circular import find_angles, unwrap_about_mean
from pymc_vb.diagnostics.draws import Coords, Draws, Names, flatten_draws, read_draws, select_draws
from pymc_vb.diagnostics.mode_display import ModeTable
from pymc_vb.diagnostics.mode_labels import match_labels
from pymc_vb.diagnostics.sampler_stats import read_tahmc_stats

MIN_DRAWS = 20  # per chain: two for each batch
_BATCH_COUNT = 10  # per chain, for the standard error of a weight
_FALSE_POSITIVE_RATE = 1e-3  # probability of reporting that stationary chains disagree
_MIN_WEIGHT_DIFFERENCE = 0.02  # between chains; a smaller difference is typical Monte Carlo error


def modes(
    data: Any,
    sample_dims: Names = None,
    group: str = "posterior",
    var_names: Names = None,
    filter_vars: str | None = None,
    coords: Coords = None,
    *,
    ci_prob: float | None = None,
    circ_var_names: Names = None,
) -> xr.Dataset:
    """Tabulate the modes that a TAHMC run visited, in descending order of mass.

    The modes are numbered as in ``sample_stats.mode``, by the search's mass estimates. Modes
    with per-chain labels (all modes in format 1) are matched by location and numbered after
    the shared modes. `var_names`, `filter_vars` and `coords` select the reported locations.

    Parameters
    ----------
    data : DataTree
        A run with its ``sample_stats``.
    sample_dims, group, var_names, filter_vars, coords
        As for :func:`icc`.
    ci_prob : float, optional
        The probability in each interval. By default ArviZ's ``rcParams["stats.ci_prob"]``.
    circ_var_names : str or list of str, optional
        The variables that are angles in radians. By default, any whose draws wrap around the
        ends of [−π, π] or [0, 2π]. An angle's location is its circular mean, and its interval is
        unwrapped about that mean, so the bounds may be outside the range.

    Returns
    -------
    Dataset
        It prints as a short table. Along ``mode``: ``weight`` and its Monte Carlo error
        ``weight_se``; ``chain_weight``; ``chains_disagree``; each parameter's mean ``location``,
        ``sd`` and equal-tailed interval from ``lower`` to ``upper``; ``scout_share``, the fraction
        of starts that reached the mode; and ``shared``, whether all chains have it. The scalars are
        ``n_scouts``; ``unseen_share``, the Good-Turing estimate of the fraction of starts that lead
        to a basin not yet seen; ``relabellings``, the k! orders of a mixture's components that
        each mode represents, or 1; and ``listed``. If ``listed`` is false the mode list is
        incomplete, and each row is only the region nearest to a listed mode.
    """
    ci_prob = rcParams["stats.ci_prob"] if ci_prob is None else ci_prob
    check_between("ci_prob", ci_prob, 0, 1)
    draws = read_draws(data, sample_dims, group, var_names, filter_vars, coords, MIN_DRAWS)
    table = build_mode_table(data, group, draws, ci_prob=ci_prob, circ_var_names=circ_var_names)
    return ModeTable(table.data_vars, table.coords, {"ci_prob": float(ci_prob)})


def build_mode_table(
    data: Any,
    group: str,
    draws: Draws,
    *,
    labels: np.ndarray | None = None,
    ci_prob: float | None = None,
    circ_var_names: Names = None,
) -> xr.Dataset:
    """Return the fields of :func:`modes` for `draws`, with intervals only if `ci_prob` is set."""
    names = ("unseen_share", "modes_listed", "n_shared_modes", "relabellings")
    unseen, listed, shared, relabellings = read_tahmc_stats(data, group, draws, *names)
    (chain_count, draw_count), chain_dim = listed.shape, draws.sample_dims[0]
    labels = label_draws(data, group, draws) if labels is None else labels
    mode_labels = np.unique(labels)
    masks = labels == mode_labels[:, None, None]

    chain_weight = masks.mean(2)
    weight = chain_weight.mean(1)
    batches = np.stack([part.mean(2) for part in np.array_split(masks, _BATCH_COUNT, axis=2)], 2)
    # Estimate the variance of one chain's weight both from its batches and across chains.
    batch_variance = batches.var(2, ddof=1).mean(1) / _BATCH_COUNT
    within = np.maximum(batch_variance, weight * (1 - weight) / draw_count)
    between = chain_weight.var(1, ddof=1) if chain_count > 1 else np.zeros_like(weight)
    within_df = chain_count * (_BATCH_COUNT - 1)
    limit = fdtri(max(chain_count - 1, 1), within_df, 1 - _FALSE_POSITIVE_RATE / weight.size)
    disagree = (between > limit * within) & (np.ptp(chain_weight, axis=1) > _MIN_WEIGHT_DIFFERENCE)

    visit_counts, start_count = count_basin_visits(data, group, draws, labels)
    angles = find_angles(draws, circ_var_names)
    summaries = [_summarise_mode(draws.values[:, mask], angles, ci_prob) for mask in masks]
    return xr.Dataset(
        {
            "weight": ("mode", weight),
            "weight_se": ("mode", np.sqrt(np.where(disagree, between, within) / chain_count)),
            "chains_disagree": ("mode", disagree),
            "shared": ("mode", mode_labels < shared.min()),
            "scout_share": ("mode", visit_counts[mode_labels] / (start_count or np.nan)),
            "chain_weight": (("mode", chain_dim), chain_weight),
            **{
                name: (("mode", "parameter"), [summary[name] for summary in summaries])
                for name in summaries[0]
            },
            "n_scouts": start_count,
            "relabellings": int(relabellings.max()),
            "unseen_share": unseen[:, -1].mean(),
            "listed": listed[:, -1].all(),
        },
        {"mode": mode_labels, chain_dim: draws.dataset[chain_dim].values},
    ).assign_coords(draws.parameters)


def _summarise_mode(
    values: np.ndarray, angles: np.ndarray, ci_prob: float | None
) -> dict[str, Any]:
    """Return summary statistics of one mode's (parameter, draw) `values`, which are overwritten."""
    location = values.mean(1)
    location[angles], values[angles] = unwrap_about_mean(values[angles])
    summary = {"location": location, "sd": values.std(1)}
    if ci_prob is not None:
        quantiles = np.quantile(values, [(1 - ci_prob) / 2, (1 + ci_prob) / 2], axis=1)
        summary["lower"], summary["upper"] = quantiles
    return summary


def count_basin_visits(
    data: Any, group: str, draws: Draws, labels: np.ndarray
) -> tuple[np.ndarray, int]:
    """Return the basin visit count of each mode in `labels`, and the start count of `data`."""
    names = ("mode_hits", "n_scouts", "n_shared_modes")
    visits, start_counts, shared = read_tahmc_stats(data, group, draws, *names)
    by_chain = np.zeros((len(labels), labels.max() + 1), np.int64)
    np.maximum.at(by_chain, (np.arange(len(labels))[:, None], labels), visits.astype(np.int64))
    # Take the maximum if the chains share one search, and the sum if each chain has its own.
    reduce: Any = np.max if shared.min() else np.sum
    return reduce(by_chain, axis=0), int(reduce(start_counts[:, -1]))


def label_draws(data: Any, group: str, draws: Draws) -> np.ndarray:
    """Return the run-wide mode label of each of `draws`, of shape (chain, draw)."""
    chain_labels, shared = read_tahmc_stats(data, group, draws, "mode", "n_shared_modes")
    chain_labels, shared_count = chain_labels.astype(np.int64), int(shared.min())
    if chain_labels.max() < shared_count:
        return chain_labels
    values = _select_all_variables(data, group, draws).values
    values = values[np.isfinite(values).all((1, 2))].reshape(-1, chain_labels.size).T
    chains = np.arange(len(chain_labels)).repeat(chain_labels.shape[1])
    labels = match_labels(values, chains, chain_labels.ravel(), shared_count)
    return labels.reshape(chain_labels.shape)


def _select_all_variables(data: Any, group: str, draws: Draws) -> Draws:
    """Return `draws` with every variable of `data`, since a selection may not separate modes."""
    run = {dim: draws.dataset[dim].values for dim in draws.sample_dims if dim in data[group].dims}
    dataset, dims = select_draws(data, list(map(str, draws.sample_dims)), group, None, None, run)
    if dataset.keys() == draws.dataset.keys() and dataset.sizes == draws.dataset.sizes:
        return draws
    return flatten_draws(dataset, dims, 1)
