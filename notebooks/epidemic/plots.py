"""Figures of the data, the fit and the forecasts."""

from collections.abc import Mapping
from typing import Any

import matplotlib.dates as mdates
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from notebooks.epidemic.data import STEP_DURATION, STEPS_PER_YEAR, Panel
from notebooks.epidemic.dynamics import Dynamics
from notebooks.epidemic.outbreak import Outbreak
from notebooks.epidemic.scoring import align_forecast, compute_pit_coverage

REPORTS_LABEL = "Reports in two weeks"
RECOVERY_TITLES = {
    "reporting": "Share of infections reported",
    "season": "Season (log factor)",
    "drift": "Drift (log factor)",
    "mixing": "Mixing exponent",
    "imports": "Imports (infections a step)",
    "noise": "Noise (coefficient of variation)",
}


def plot_reports(panel: Panel) -> Figure:
    """Plot reported incidence by town and step. A step with no report is white."""
    figure, (axes,) = _create_figure(1, 1, 4.6)
    rates = (1e5 * panel.cases / panel.population).where(panel.cases > 0)
    mesh = axes.pcolormesh(panel.get_dates(), list(panel.towns), rates.T, norm=LogNorm())
    axes.invert_yaxis()
    axes.set(xlabel="Year", ylabel="Town, largest first")
    figure.colorbar(mesh, label=f"{REPORTS_LABEL} per 100,000 people")
    return figure


def plot_transmission(panel: Panel, draws: xr.Dataset) -> Figure:
    """Plot the seasonal and drift factors on transmission."""
    figure, (left, right) = _create_figure(1, 2, 3.2, sharey=True)
    season, drift = (draws[name].transpose("sample", ...).values for name in ("season", "drift"))
    days = pd.Timestamp("2001-01-01") + pd.to_timedelta(
        np.arange(STEPS_PER_YEAR) * 365.25 / STEPS_PER_YEAR, "D"
    )
    _plot_quantile_bands(left, days, np.exp(season))
    left.xaxis.set_major_formatter(mdates.DateFormatter("%b"))
    left.set(xlabel="End of the two weeks", ylabel="Factor on transmission", title="Season")
    _plot_quantile_bands(right, panel.get_dates(), np.exp(drift @ Dynamics(panel).drift_basis.T))
    right.set(xlabel="Year", title="Drift")
    right.xaxis.set_major_locator(mdates.AutoDateLocator(minticks=2, maxticks=7))
    right.legend(ncols=3, fontsize="small", loc="lower center")
    return figure


def plot_recovery(table: pd.DataFrame) -> Figure:
    """Plot posterior intervals against true values, from `assessment.tabulate_recovery`."""
    figure, panels = _create_figure(2, 3, 5.6)
    for axes, (name, title) in zip(panels, RECOVERY_TITLES.items(), strict=True):
        rows = table.loc[name]
        errors = [rows["median"] - rows.low, rows.high - rows["median"]]
        axes.errorbar(rows.truth, rows["median"], errors, fmt="o", ms=3, lw=1)
        axes.axline((rows.truth.mean(),) * 2, slope=1, color="black", lw=0.8)
        axes.set_title(title, fontsize="medium")
        if name == "imports":
            axes.set(xscale="log", yscale="log")
            axes.tick_params(which="minor", labelbottom=False, labelleft=False)
    figure.supxlabel("True value")
    figure.supylabel("Posterior median and 90% interval")
    return figure


def plot_checks(panel: Panel, one_step: xr.DataArray, replicates: xr.DataArray) -> Figure:
    """Plot the calibration of `one_step`, and the cycle and fade-outs of `replicates`."""
    figure, (rank_axes, cycle_axes, fadeout_axes) = _create_figure(1, 3, 3.4)
    samples, observed = align_forecast(one_step, panel.observed)
    edges = np.linspace(0, 1, 11)
    fractions = [
        np.nanmean(compute_pit_coverage(samples, observed, low, low + 0.1)) for low in edges[:-1]
    ]
    rank_axes.stairs(fractions, edges, fill=True, alpha=0.5)
    rank_axes.axhline(0.1, color="black", ls="--", lw=1)
    rank_axes.set(
        xlabel="Quantile of the real count", ylabel="Share of counts", title="One step ahead"
    )

    paths, observed_cases = align_forecast(replicates, panel.cases)
    lags = np.arange(min(3 * STEPS_PER_YEAR, len(observed_cases) // 2))
    _plot_quantile_bands(
        cycle_axes, lags / STEPS_PER_YEAR, _compute_autocorrelation(paths.sum(-1), lags)
    )
    cycle_axes.plot(
        lags / STEPS_PER_YEAR,
        _compute_autocorrelation(observed_cases.sum(-1), lags),
        "k",
        label="Real",
    )
    cycle_axes.set(xlabel="Lag (years)", ylabel="Autocorrelation of total reports", title="Cycle")

    _plot_quantile_bands(fadeout_axes, panel.population, (paths == 0).mean(1))
    fadeout_axes.plot(panel.population, (observed_cases == 0).mean(0), "k.", label="Real")
    fadeout_axes.set(xlabel="Population", ylabel="Share of steps with no report", title="Fade-outs")
    fadeout_axes.set_xscale("log")
    fadeout_axes.legend()
    return figure


def plot_forecast(forecast: xr.DataArray, held_out: pd.DataFrame) -> Figure:
    """Plot each town's `forecast` with its `held_out` reports."""
    samples, observed = align_forecast(forecast, held_out)
    towns, dates = forecast.indexes["town"], forecast.indexes["date"]
    row_count = -(-len(towns) // 4)
    figure, panels = _create_figure(row_count, 4, 1 + 1.5 * row_count, sharex=True)
    for i, town in enumerate(towns):
        _plot_quantile_bands(panels[i], dates, samples[..., i])
        panels[i].plot(dates, observed[:, i], "k.", ms=3, label="Real")
        panels[i].set_title(town, fontsize="medium")
    for axes in panels[len(towns) :]:
        axes.set_visible(False)
    ticks = mdates.AutoDateLocator(minticks=3, maxticks=6)
    panels[0].xaxis.set_major_locator(ticks)
    panels[0].xaxis.set_major_formatter(mdates.ConciseDateFormatter(ticks, show_offset=False))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.supxlabel("Date")
    figure.supylabel(REPORTS_LABEL)
    return figure


def plot_scenarios(
    outbreak: Outbreak, reports: np.ndarray, fits: Mapping[str, Mapping[str, Any]], *, seed: int
) -> Figure:
    """Plot 60 posterior curves of each fit, with the observed and future `reports`."""
    figure, panels = _create_figure(1, len(fits), 3.6, sharey=True)
    weeks, observed_steps = (
        STEP_DURATION.days / 7 * np.arange(len(reports)),
        list(outbreak.observed_steps),
    )
    future, rng = slice(outbreak.last_observed_step + 1, None), np.random.default_rng(seed)
    for axes, (title, draws) in zip(panels, fits.items(), strict=True):
        curves = outbreak.compute_curves(draws).reshape(-1, len(reports))
        rising = outbreak.is_rising(draws).ravel()
        for i in rng.choice(len(curves), 60):
            axes.plot(weeks, curves[i], color="C1" if rising[i] else "C0", alpha=0.25, lw=1)
        axes.plot([], [], "C1", label="Slow, still rising")
        axes.plot([], [], "C0", label="Fast, nearly over")
        axes.plot(weeks[observed_steps], reports[observed_steps], "ko", label="Seen")
        axes.plot(weeks[future], reports[future], "kx", ms=4, label="Still to come")
        axes.set(yscale="symlog", ylim=(0, None), xlabel="Weeks since the first cases")
        axes.set_title(f"{title}: {rising.mean():.0%} rising", fontsize="medium")
    panels[0].set_ylabel(REPORTS_LABEL)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure


def _create_figure(
    row_count: int, column_count: int, height: float, **shared: Any
) -> tuple[Figure, list[Axes]]:
    size: dict[str, Any] = {"figsize": (9.5, height), "dpi": 100, "layout": "constrained"}
    figure, axes = plt.subplots(row_count, column_count, squeeze=False, **size, **shared)
    return figure, list(axes.flat)


def _plot_quantile_bands(axes: Axes, x: Any, samples: np.ndarray) -> None:
    for probability, alpha in ((0.9, 0.2), (0.5, 0.4)):
        low, high = np.quantile(samples, [0.5 - probability / 2, 0.5 + probability / 2], axis=0)
        axes.fill_between(
            x, low, high, color="C0", alpha=alpha, lw=0, label=f"{probability:.0%} interval"
        )
    axes.plot(x, np.median(samples, axis=0), color="C0", label="Median")


def _compute_autocorrelation(series: np.ndarray, lags: np.ndarray) -> np.ndarray:
    centred, n = series - series.mean(-1, keepdims=True), series.shape[-1]
    products = np.stack([(centred[..., k:] * centred[..., : n - k]).mean(-1) for k in lags], -1)
    return products / products[..., :1]
