"""Fit the past of a series, forecast its future, and score the forecasts.

A table has a row for each date, and a column for each `pm.Data` of its model. The column `reported`
is observed by the variable `reports`, and any other is a covariate that is known in advance.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

import pymc_vb as vb
from notebooks.epidemic.scoring import compute_crps, compute_pit_coverage

#: Paths in a baseline forecast, which give its CRPS a Monte Carlo error of a few percent.
BASELINE_PATH_COUNT = 1000

#: Paths of the reports, with the axes (sample, date), by the name of their split.
type Forecasts = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Split:
    """The rows of a table that are fitted, and the held-out rows that follow them."""

    past: pd.DataFrame
    future: pd.DataFrame


def create_splits(
    table: pd.DataFrame, origins: Iterable[int], horizon: int, window: int | None = None
) -> dict[str, Split]:
    """Split `table` before each row index in `origins`, and name each split by its last past date.

    The past has the last `window` rows, or all of them, and the future has up to `horizon` rows.
    """
    splits = {}
    for origin in origins:
        if not (window or 1) <= origin <= len(table):
            raise ValueError(f"The origin {origin} must be from {window or 1} to {len(table)}.")
        past = table.iloc[origin - (window or origin) : origin]
        splits[f"{past.index[-1]:%Y-%m-%d}"] = Split(past, table.iloc[origin : origin + horizon])
    return splits


def build_datasets(splits: Mapping[str, Split]) -> dict[str, dict[str, Any]]:
    """Return the past of each split, as `vb.sample_batch` takes it."""
    return {
        name: _extract_columns(split.past) | {"coords": {"date": split.past.index}}
        for name, split in splits.items()
    }


def forecast_reports(
    model: pm.Model, fits: Mapping[str, xr.DataTree], splits: Mapping[str, Split], *, seed: int
) -> Forecasts:
    """Forecast each split that has a future from its fit. This sets the data of `model`."""
    forecasts = {}
    for name, split in splits.items():
        if split.future.empty:
            continue
        pm.set_data(_extract_columns(split.past), model, coords={"date": split.past.index})
        result = vb.forecast(
            fits[name],
            steps=len(split.future),
            model=model,
            inputs=_extract_columns(split.future.drop(columns="reported")),
            var_names="reports",
            random_seed=seed,
        )
        forecasts[name] = (
            result["predictions"].dataset["reports"].values.reshape(-1, len(split.future))
        )
    return forecasts


def forecast_naive(splits: Mapping[str, Split], period: int, *, seed: int) -> Forecasts:
    """Forecast each count by the one `period` steps earlier, plus a normal error.

    The errors apply to square roots, so that the spread grows with the count. Their variance is
    the mean squared change over `period` steps in the split's past.
    """
    rng, forecasts = np.random.default_rng(seed), {}
    for name, split in splits.items():
        if split.future.empty:
            continue
        roots = np.sqrt(split.past["reported"].to_numpy())
        if not 1 <= period < len(roots):
            raise ValueError(f"period is {period}, but must be from 1 to {len(roots) - 1}.")
        error_sd = np.sqrt(np.mean((roots[period:] - roots[:-period]) ** 2))
        path = list(roots)
        for _ in range(len(split.future)):
            path.append(path[-period] + rng.normal(0, error_sd, BASELINE_PATH_COUNT))
        forecasts[name] = np.round(np.maximum(path[len(roots) :], 0) ** 2).T
    return forecasts


def score_forecasts(methods: Mapping[str, Forecasts], splits: Mapping[str, Split]) -> pd.DataFrame:
    """Return each method's CRPS by split, and its scores over all the held-out dates."""
    rows = {}
    for method, forecasts in methods.items():
        pairs = {name: (x, splits[name].future["reported"].values) for name, x in forecasts.items()}
        samples, observed = (np.concatenate(x, -1) for x in zip(*pairs.values(), strict=True))
        scores = {f"CRPS from {name}": compute_crps(*pair) for name, pair in pairs.items()} | {
            "CRPS": compute_crps(samples, observed),
            "CRPS of roots": compute_crps(np.sqrt(samples), np.sqrt(observed)),
            "50% coverage": compute_pit_coverage(samples, observed, 0.25, 0.75),
            "90% coverage": compute_pit_coverage(samples, observed, 0.05, 0.95),
        }
        rows[method] = {label: values.mean() for label, values in scores.items()}
    return pd.DataFrame(rows)


def _extract_columns(table: pd.DataFrame) -> dict[str, Any]:
    return {name: column.to_numpy() for name, column in table.items()}
