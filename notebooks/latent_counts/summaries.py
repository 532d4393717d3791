"""Tables and figures that compare the models' fits and forecasts."""

from collections.abc import Mapping, Sequence

import matplotlib.dates as mdates
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from notebooks.latent_counts.backtest import Forecasts, Split


def tabulate_intervals(fits: Mapping[str, xr.DataTree], names: Sequence[str]) -> pd.DataFrame:
    """Return the median and 90% interval of each scalar in `names` that a fit has, as text."""
    columns = {
        model_name: {
            name: _format_interval(fit["posterior"].dataset[name].values)
            for name in names
            if name in fit["posterior"]
        }
        for model_name, fit in fits.items()
    }
    return pd.DataFrame(columns, index=list(names)).fillna("")


def plot_latent_paths(
    fits: Mapping[str, xr.DataTree], table: pd.DataFrame, *, case_scale: str = "linear"
) -> Figure:
    """Plot the median and 90% interval of the compartments `I` and `S`, with the reports."""
    figure, panels = _create_figure(2, 5.4)
    for axes, compartment in zip(panels, ("I", "S"), strict=True):
        for index, (name, fit) in enumerate(fits.items()):
            paths = fit["posterior"].dataset[compartment].values.reshape(-1, len(table))
            _plot_interval(axes, table.index, paths, f"C{index}", name)
    panels[0].plot(table["reported"], "k.", ms=4, label="Reported")
    panels[0].set(ylabel="True cases, I", yscale=case_scale)
    panels[1].set(ylabel="Susceptibles, S")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


def plot_forecasts(
    methods: Mapping[str, Forecasts], splits: Mapping[str, Split], table: pd.DataFrame
) -> Figure:
    """Plot each method's medians and 90% intervals, with a dotted line at each forecast origin."""
    figure, panels = _create_figure(len(methods), 0.6 + 1.9 * len(methods), sharey=True)
    for index, (axes, (method, forecasts)) in enumerate(zip(panels, methods.items(), strict=True)):
        for name, paths in forecasts.items():
            _plot_interval(axes, splits[name].future.index, paths, f"C{index}", "Forecast")
            axes.axvline(splits[name].past.index[-1], color="grey", ls=":", lw=1)
        axes.plot(table["reported"], "k.", ms=4)
        axes.set(title=method.capitalize(), ylabel="Reports")
    return figure


def _format_interval(draws: np.ndarray) -> str:
    low, median, high = (
        np.format_float_positional(value, 3, fractional=False, trim="-")
        for value in np.quantile(draws, [0.05, 0.5, 0.95])
    )
    return f"{median} ({low} to {high})"


def _create_figure(
    row_count: int, height: float, sharey: bool = False
) -> tuple[Figure, list[Axes]]:
    figure = plt.figure(figsize=(9.5, height), dpi=100, layout="constrained")
    panels = list(figure.subplots(row_count, sharex=True, sharey=sharey, squeeze=False).flat)
    locator = mdates.AutoDateLocator(minticks=3)
    panels[-1].xaxis.set(
        major_locator=locator, major_formatter=mdates.ConciseDateFormatter(locator)
    )
    return figure, panels


def _plot_interval(axes: Axes, dates: pd.Index, paths: np.ndarray, color: str, label: str) -> None:
    low, median, high = np.quantile(paths, [0.05, 0.5, 0.95], axis=0)
    axes.fill_between(dates, low, high, color=color, alpha=0.3, lw=0)
    axes.plot(dates, median, color=color, lw=1.2, label=label.capitalize())
