"""Checks of the mode search and the mode weights of a TAHMC run."""

from collections.abc import Iterator
from math import ceil, log
from typing import Any

import numpy as np
import xarray as xr

from pymc_vb.diagnostics.draws import Draws
from pymc_vb.diagnostics.mode_table import build_mode_table
from pymc_vb.diagnostics.remedies import Check, Remedy, SampleCall, merge_remedies
from pymc_vb.diagnostics.report import Finding, format_count
from pymc_vb.diagnostics.sampler_stats import find_stat, has_single_tahmc_step

MIN_ROUND_TRIPS = 400  # equal to the target ESS
MISS_PROBABILITY = 0.01  # probability of missing a basin that has the reported minimum probability
MAX_BASIN_PROBABILITY = 0.025  # the minimum basin probability that a default search guarantees
MIN_DEFAULT_SCOUTS = 192  # the minimum start count of a default search
HIGH_WEIGHT = 0.05  # posterior probability above which a mode must be visited and found reliably
MIN_VISIT_COUNT = 3  # basin visits of a high-weight mode; fewer suggest that modes were missed
SAFETY_FACTOR = 2  # on a count in a remedy, which is estimated from a noisy rate
MIN_EXPECTED_DRAWS = 50  # in the unvisited modes, for their absence to be significant
REMEDY_TEMPERATURES = 16  # rungs, for modes that jumps do not connect
MAX_SHOWN_WEIGHTS = 5  # weights listed in a message, to limit its length


def list_mode_findings(data: Any, group: str, draws: Draws, stats: xr.Dataset) -> list[Finding]:
    """Return the findings on the modes of `draws`, or an empty list for a run without TAHMC."""
    return merge_remedies(list(check_modes(data, group, draws, stats)), SampleCall(stats, draws))


def check_modes(data: Any, group: str, draws: Draws, stats: xr.Dataset) -> Iterator[Check]:
    """Yield the checks of search coverage, mode weights and label switching for `draws`."""
    if not has_single_tahmc_step(stats, draws):
        return
    table = build_mode_table(data, group, draws)
    if table["listed"]:
        failure = (
            _check_unshared_modes(table)
            or _check_unvisited_modes(stats, draws)
            or _check_weights(table)
        )
        yield from [failure] if failure else []
        if (coverage := _check_coverage(table)).level != "ok" or not failure:
            yield coverage
    else:
        round_trips = int(find_stat(stats, draws, "round_trips")[0, :, -1].sum())
        yield _check_round_trips(table, round_trips)
        if table["n_scouts"] == 0:
            yield _check_coverage(table)
    if (relabellings := table["relabellings"].item()) > 1:
        message = (
            f"The components are exchangeable, so each mode represents {relabellings:,} "
            "relabellings. The draws visit them at random, so a summary of one component averages "
            "over all."
        )
        yield Check("note", "Labels", message, "vb.relabel(idata)")


def _check_coverage(table: xr.Dataset) -> Check:
    """Return a check of `n_scouts` in `table`, and of each high-weight mode's visit count."""
    weights, scout_count = table["weight"].values, table["n_scouts"].item()
    if scout_count == 0:
        message = (
            "There was no search for modes (scouts=0, too short a warm-up, or no feasible start), "
            "so the run has only the modes of its initial values or its warm_start."
        )
        return Check("caution", "Modes", message, Remedy(use_tahmc=True))
    shown = ", ".join(f"{weight:.2f}" for weight in weights[:MAX_SHOWN_WEIGHTS])
    shown += ", ..." * (weights.size > MAX_SHOWN_WEIGHTS)
    modes = "One mode" if weights.size == 1 else f"{weights.size} modes, with weights {shown},"
    message, required_scouts = f"{modes} found by {format_count(scout_count, 'scout')}.", 0
    if (basin_probability := 1 - MISS_PROBABILITY ** (1 / scout_count)) > MAX_BASIN_PROBABILITY:
        message += (
            f" That can miss any mode that attracts under {basin_probability:.1%} of starts. "
            "Either scouts or max_evals was low, or most starts had zero density."
        )
        # The run records only feasible starts, so assume that the default count was requested.
        required_scouts = ceil(MIN_DEFAULT_SCOUTS**2 / scout_count)
    if weights.size > 1 and (row := _find_rarely_reached_mode(table)) is not None:
        visits = table["scout_share"].values[row] * scout_count
        message += (
            f" Of the dispersed starts, {visits:.0f} reached {_describe_mode(table, row)}, so "
            "modes with similar basins may be missing."
        )
        required_scouts = max(required_scouts, _compute_scout_count(max(visits, 1) / scout_count))
    if required_scouts:
        return Check("caution", "Modes", message, Remedy(scouts=required_scouts))
    return Check("ok", "Modes", message)


def _check_round_trips(table: xr.Dataset, round_trips: int) -> Check:
    """Return a check that `round_trips` reaches `MIN_ROUND_TRIPS`, for an incomplete mode list."""
    message = (
        "The search could not list them all, so a ladder of temperatures had to find the rest. "
        f"It made {format_count(round_trips, 'round trip')}."
    )
    if round_trips >= MIN_ROUND_TRIPS:
        return Check("ok", "Modes", message)
    message += f" The minimum is {MIN_ROUND_TRIPS}."
    scout_count = table["n_scouts"].item()
    if (row := _find_rarely_reached_mode(table)) is not None:
        visits = table["scout_share"].values[row] * scout_count
        message += f" Only {visits:.0f} of the scouts reached {_describe_mode(table, row)}."
    if round_trips:
        remedy = Remedy(draw_factor=SAFETY_FACTOR * MIN_ROUND_TRIPS / round_trips)
    else:
        remedy = Remedy(scouts=max(_compute_scout_count(1 / (scout_count + 1)), MIN_DEFAULT_SCOUTS))
    return Check("problem", "Modes", message, remedy)


def _check_unshared_modes(table: xr.Dataset) -> Check | None:
    """Return a failed check if an unshared mode of `table` has `chains_disagree`, or else None."""
    by_chain = table["chain_weight"].values
    unshared = ~table["shared"].values & (by_chain == 0).any(1) & table["chains_disagree"].values
    if not unshared.any():
        return None
    row = int(np.argmax(np.where(unshared, by_chain.max(1), 0)))
    chains = table[table["chain_weight"].dims[1]].values[by_chain[row] > 0].tolist()
    message = (
        f"Only chain {', '.join(map(str, chains))} knows of {_describe_mode(table, row)}, which "
        f"has {by_chain[row].max():.0%} of its draws."
    )
    fraction = table["scout_share"].values[row]
    scouts = _compute_scout_count(fraction) if fraction > 0 else 0
    return Check("problem", "Modes", message, Remedy(scouts=scouts, warm_start=True))


def _check_unvisited_modes(stats: xr.Dataset, draws: Draws) -> Check | None:
    """Return a failed check if `unvisited_weight` in `stats` is significant, or else None."""
    unvisited = find_stat(stats, draws, "unvisited_weight")
    weight = unvisited.min() if unvisited.size else 0.0
    if weight < HIGH_WEIGHT or weight * unvisited.size < MIN_EXPECTED_DRAWS:
        return None
    message = f"Each chain has yet to visit modes that hold {weight:.0%} of the mass or more."
    return Check("problem", "Modes", message, Remedy(n_temperatures=REMEDY_TEMPERATURES))


def _check_weights(table: xr.Dataset) -> Check | None:
    """Return a failed check if `chains_disagree` is set for a mode of `table`, or else None."""
    if not table["chains_disagree"].any():
        return None
    by_chain = table["chain_weight"].values
    row = int(np.argmax(table["chains_disagree"].values * np.ptp(by_chain, axis=1)))
    message = (
        f"The chains rarely switch modes, so they disagree on the weight of "
        f"{_describe_mode(table, row)}: {by_chain[row].min():.2f} to {by_chain[row].max():.2f}."
    )
    weight, error = table["weight"].values[row], table["weight_se"].values[row]
    factor = SAFETY_FACTOR * MIN_ROUND_TRIPS * error**2 / (weight * (1 - weight))
    # A warm start fits the modes to the run's draws, which raises the jump acceptance rate.
    return Check("problem", "Modes", message, Remedy(transition_factor=factor, warm_start=True))


def _find_rarely_reached_mode(table: xr.Dataset) -> int | None:
    """Return the first `table` row with weight > `HIGH_WEIGHT` and visits < `MIN_VISIT_COUNT`."""
    visits = table["scout_share"].values * table["n_scouts"].item()
    rows = np.flatnonzero((table["weight"].values > HIGH_WEIGHT) & (visits < MIN_VISIT_COUNT))
    return int(rows[0]) if rows.size else None


def _describe_mode(table: xr.Dataset, row: int) -> str:
    """Return the label of the mode at `row`, and its location in the best-separating parameter."""
    location, sd = table["location"].values, table["sd"].values
    offsets = np.abs(location[row] - np.delete(location, row, axis=0))
    distances = np.nan_to_num(offsets / (sd[row] + np.finfo(float).eps))
    column = int(distances.min(0, initial=np.inf).argmax())
    position = f"{table['parameter'].values[column]} near {location[row, column]:.3g}"
    return f"mode {table['mode'].values[row]} ({position})"


def _compute_scout_count(basin_probability: float) -> int:
    """Return a start count whose miss rate at `basin_probability` is under `MISS_PROBABILITY`."""
    return ceil(SAFETY_FACTOR * -log(MISS_PROBABILITY) / basin_probability)
