"""Measures of a fitted orbit: against the exact posterior, and against the data."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
import pandas as pd
import xarray as xr
from scipy import special


def tabulate_period_probabilities(
    draws: Mapping[str, np.ndarray], grid: np.ndarray, log_joint: np.ndarray, bands: Sequence[float]
) -> pd.DataFrame:
    """Return the exact and sampled probabilities of the period bins with edges `bands`, in days.

    The last row is each column's total variation distance from the exact probabilities.
    """
    edges = np.log(bands)
    if (np.diff(edges) <= 0).any() or edges[0] > grid[0] or edges[-1] < grid[-1]:
        raise ValueError(f"bands must increase and cover the prior's periods, got {list(bands)}.")
    table = pd.DataFrame(
        {"Exact": np.histogram(grid, edges, weights=special.softmax(log_joint))[0]}
        | {name: np.histogram(x, edges)[0] / np.size(x) for name, x in draws.items()},
        [f"{low:g} to {high:g} days" for low, high in pairwise(bands)],
    )
    table.loc["Misplaced"] = table.sub(table["Exact"], axis=0).abs().sum() / 2
    return table


def compute_predictive_intervals(idata: xr.DataTree, prob: float = 0.9) -> pd.DataFrame:
    """Return each velocity and its central `prob` interval, relative to the predictive median."""
    if "posterior_predictive" not in idata.children:
        raise ValueError(
            "The run has no predictions. Call "
            "pm.sample_posterior_predictive(idata, extend_inferencedata=True) first."
        )
    levels = [(1 - prob) / 2, 0.5, (1 + prob) / 2]
    simulated = np.asarray(idata["posterior_predictive/rv"])
    low, median, high = np.quantile(simulated, levels, axis=(0, 1))
    observed = np.asarray(idata["observed_data/rv"])
    intervals = pd.DataFrame({"residual": observed, "low": low, "high": high}).sub(median, axis=0)
    return intervals.assign(inside=(low <= observed) & (observed <= high))
