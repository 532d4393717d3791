"""Posterior volatilities and correlations."""

from collections.abc import Hashable

import pandas as pd
import xarray as xr

from notebooks.markets.filtering import Filter
from notebooks.markets.model import MARKET


def compute_volatility(idata: xr.DataTree, paths: list[str]) -> xr.DataArray:
    """Return draws of the daily scale of `paths`, in per cent, including the market's part."""
    h = idata["posterior"].dataset["log_variance"]
    return xr.ufuncs.exp((h.sel(path=paths) + h.sel(path=MARKET, drop=True)) / 2)


def compute_correlation(
    idata: xr.DataTree, first_asset: Hashable, second_asset: Hashable
) -> xr.DataArray:
    """Return draws of two assets' daily correlation, from the model's scale matrix."""
    loadings = idata["posterior"].dataset["loadings"]
    factors = compute_volatility(idata, list(loadings["factor"].values)).rename(path="factor")
    a, b = (loadings.sel(asset=name, drop=True) * factors for name in (first_asset, second_asset))
    unique_variance = compute_volatility(idata, [str(first_asset), str(second_asset)]) ** 2
    variances = [
        (part**2).sum("factor") + unique_variance.isel(path=i, drop=True)
        for i, part in enumerate((a, b))
    ]
    return (a * b).sum("factor") / (variances[0] * variances[1]) ** 0.5


def compute_filter_error(filtered: Filter, refit: xr.DataTree) -> pd.Series:
    """Return each log variance of `filtered` minus that of `refit`, in posterior sds."""
    if (day := refit["posterior"].indexes["day"][-1]) != filtered.last_day:
        raise ValueError(f"The refit ends on {day}. Filter to that day first.")
    h = refit["posterior"]["next_log_variance"]
    mean, sd = h.mean(("chain", "draw")).to_series(), h.std(("chain", "draw")).to_series()
    return (pd.Series(filtered.mean.mean(0), filtered.paths) - mean) / sd
