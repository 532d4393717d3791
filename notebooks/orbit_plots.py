"""Figures for the radial velocities, in the workflow notebook and the demo."""

from collections.abc import Mapping

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter
from scipy import special

from benchmarks.targets import radial_velocity
from notebooks import orbit_checks

_PERIOD_LABEL = "Orbital period (days)"


def plot_velocities(data: pd.DataFrame) -> Figure:
    """Plot `data` with its quoted errors, beside its periodogram."""
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3), layout="constrained")
    left.errorbar(*radial_velocity.extract_columns(data), fmt=".", color="black", linewidth=0.8)
    left.set(xlabel="Time from the mean date (days)", ylabel="Radial velocity (m/s)")
    left.set_title("Data and quoted errors")
    power = radial_velocity.compute_periodogram(data)
    right.plot(power.index, power, color="black", linewidth=0.8)
    right.plot(power.idxmax(), power.max(), "o", color="C1", label="Highest peak")
    right.set(xscale="log", xlabel=_PERIOD_LABEL, ylabel="Share of variance explained")
    right.set(title="Periodogram", ylim=(0, 1.25 * power.max()))
    right.legend(frameon=False, loc="upper right")
    _set_decimal_ticks(right.xaxis)
    return figure


def plot_prior_predictive_sd(prior: xr.DataTree) -> Figure:
    """Plot the standard deviations of the prior predictive data sets and of the observed one."""
    figure, axes = plt.subplots(figsize=(6, 2.8), layout="constrained")
    simulated = np.asarray(prior["prior_predictive/rv"]).std(-1).ravel()
    axes.hist(simulated, 40, color="C0", alpha=0.75, label="Simulated from the prior")
    axes.axvline(np.asarray(prior["observed_data/rv"]).std(), color="black", label="Observed")
    axes.set(xlabel="Standard deviation of the velocities (m/s)", ylabel="Data sets")
    axes.legend(frameon=False)
    return figure


def plot_periods(
    draws: Mapping[str, np.ndarray], grid: np.ndarray, log_joint: np.ndarray
) -> Figure:
    """Plot each sampler's histogram of log periods over the exact posterior."""
    figure, panels = plt.subplots(
        1, len(draws), figsize=(9, 3), sharey=True, squeeze=False, layout="constrained"
    )
    bins = np.linspace(grid[0], grid[-1], 161)
    truth = np.histogram(grid, bins, weights=special.softmax(log_joint))[0]
    for axes, (name, log_period) in zip(panels[0], draws.items(), strict=True):
        fractions = np.histogram(log_period, bins)[0] / log_period.size
        colour = "C0" if name == "TAHMC" else "C1"
        axes.stairs(
            fractions, np.exp(bins), fill=True, color=colour, alpha=0.75, label=f"{name} draws"
        )
        axes.stairs(truth, np.exp(bins), color="black", linewidth=0.9, label="Exact")
        axes.set(xscale="log", xlabel=_PERIOD_LABEL, title=name)
        axes.legend(frameon=False)
        _set_decimal_ticks(axes.xaxis)
    panels[0, 0].set_ylabel("Probability in each bin")
    return figure


def plot_predictions(fits: Mapping[str, xr.DataTree]) -> Figure:
    """Plot each fit's residuals against their 90% predictive intervals."""
    figure, panels = plt.subplots(
        1, len(fits), figsize=(4 + 2 * len(fits), 3.3), sharey=True, squeeze=False,
        layout="constrained",
    )  # fmt: skip
    for axes, (name, idata) in zip(panels[0], fits.items(), strict=True):
        intervals = orbit_checks.compute_predictive_intervals(idata, 0.9)
        row, inside, residual = intervals.index, intervals["inside"], intervals["residual"]
        axes.vlines(
            row, intervals["low"], intervals["high"], "C0", alpha=0.4, lw=3, label="90% interval"
        )
        axes.plot(row[inside], residual[inside], ".", color="black", label="Inside")
        axes.plot(row[~inside], residual[~inside], "x", color="C3", label="Outside")
        axes.set(xlabel="Row of the data", title=f"{name}: {inside.sum()} of {inside.size} inside")
    panels[0, 0].set_ylabel("Observed − predicted (m/s)")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def _set_decimal_ticks(axis: Axis) -> None:
    axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter(FormatStrFormatter("%g"))
    axis.set_minor_formatter(NullFormatter())
