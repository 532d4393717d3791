"""Scores for forecasts of counts that come as samples, with the sample as their first axis."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import xarray as xr


def compute_crps(samples: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Return the continuous ranked probability score of `samples`. Lower is better."""
    ordered, n = np.sort(samples, axis=0), len(samples)
    spread = np.tensordot(2 * np.arange(n) - n + 1, ordered, 1) / n**2
    return np.abs(ordered - observed).mean(0) - spread


def compute_pit_coverage(
    samples: np.ndarray, observed: np.ndarray, low: float, high: float
) -> np.ndarray:
    """Return the probability that each observation's rank, from 0 to 1, is in (`low`, `high`).

    Ties are split uniformly. Otherwise an interval such as [0, 0] for a small town would
    exceed its nominal coverage. A calibrated forecast averages `high - low`.
    """
    rank_count = len(samples) + 1
    below, above = (
        (samples < observed).sum(0) / rank_count,
        ((samples <= observed).sum(0) + 1) / rank_count,
    )
    coverage = (np.clip(high, below, above) - np.clip(low, below, above)) / (above - below)
    return np.where(np.isnan(observed), np.nan, coverage)


def align_forecast(forecast: xr.DataArray, observed: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return the samples, and the observations of the same dates and towns."""
    dates, towns = forecast.indexes["date"], forecast.indexes["town"]
    if not (dates.isin(observed.index).all() and towns.isin(observed.columns).all()):
        raise ValueError(
            "The forecast has dates or towns that were not observed. "
            "Give forecast_cases and extract_held_out the same panel and steps."
        )
    samples = forecast.transpose("sample", "date", "town").to_numpy()
    return samples, observed.loc[dates, towns].to_numpy(float)


def score_forecasts(forecasts: Mapping[str, xr.DataArray], observed: pd.DataFrame) -> pd.DataFrame:
    """Return each forecast's mean scores over towns and steps, omitting NaN observations.

    The CRPS is in reports per step, so large towns dominate it. That of square roots gives
    more weight to low counts.
    """
    rows = {}
    for name, forecast in forecasts.items():
        samples, truth = align_forecast(forecast, observed)
        scores = {
            "CRPS": compute_crps(samples, truth),
            "CRPS of roots": compute_crps(np.sqrt(samples), np.sqrt(truth)),
            "50% coverage": compute_pit_coverage(samples, truth, 0.25, 0.75),
            "90% coverage": compute_pit_coverage(samples, truth, 0.05, 0.95),
        }
        rows[name] = {label: np.nanmean(values) for label, values in scores.items()}
    return pd.DataFrame.from_dict(rows, orient="index")
