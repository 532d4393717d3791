"""The volatility study's figures."""

from collections.abc import Mapping

import matplotlib.pyplot as plt
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure


def plot_loadings(idata: xr.DataTree) -> Figure:
    """Plot each asset's loading on each factor, with a 90% interval."""
    bands = idata["posterior"]["loadings"].quantile([0.05, 0.5, 0.95], ("chain", "draw"))
    bands = bands.sortby(bands.isel(quantile=1, factor=0))
    figure, axes = plt.subplots(figsize=(9, 3.2), layout="constrained")
    for factor in bands["factor"].values:
        low, median, high = bands.sel(factor=factor).values
        names = bands["asset"].values.astype(str)
        axes.errorbar(names, median, [median - low, high - median], fmt="o", ms=4, label=factor)
    axes.axhline(0, color="grey", linewidth=0.6)
    axes.set(xlabel="Asset", ylabel="Loading (% for 1% of the factor)")
    axes.tick_params("x", rotation=90)
    axes.legend(frameon=False)
    return figure


def plot_bands(
    draws: Mapping[str, xr.DataArray], label: str, truth: pd.DataFrame | None = None
) -> Figure:
    """Plot daily medians of `draws` with 90% bands, and the matching columns of `truth`."""
    figure, axes = plt.subplots(figsize=(9, 3.2), layout="constrained")
    for i, (name, series) in enumerate(draws.items()):
        low, median, high = series.quantile([0.05, 0.5, 0.95], ("chain", "draw")).values
        axes.fill_between(series["day"], low, high, color=f"C{i}", alpha=0.25, linewidth=0)
        axes.plot(series["day"], median, color=f"C{i}", label=name)
        if truth is not None:
            axes.plot(truth[name], color="black", linewidth=0.7, label=None if i else "Truth")
    axes.set(xlabel="Day", ylabel=label)
    figure.legend(frameon=False, loc="outside upper center", ncols=4)
    return figure


def plot_backtest(
    portfolio: pd.Series, forecasts: Mapping[str, pd.DataFrame], level: float
) -> Figure:
    """Plot daily losses and each method's value at risk, marking the first method's breaches."""
    risk = pd.DataFrame({name: table[level] for name, table in forecasts.items()}).dropna()
    loss, first = -portfolio[risk.index], risk.columns[0]
    figure, axes = plt.subplots(figsize=(9, 3.6), layout="constrained")
    axes.plot(loss, ".", color="grey", ms=3, label="Loss")
    for i, name in enumerate(risk):
        axes.plot(risk[name], linewidth=1.0 if i else 1.5, zorder=2 if i else 3, label=name)
    breaches = loss[loss > risk[first]]
    axes.plot(breaches, "o", color="C0", fillstyle="none", label=f"Breach ({first})")
    axes.set(xlabel="Day", ylabel=f"Loss and {100 * level:g}% VaR (% of value)")
    figure.legend(frameon=False, loc="outside upper center", ncols=5)
    return figure
