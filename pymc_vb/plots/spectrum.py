"""A plot of the estimated spectrum and the slowest function."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import xarray as xr
from arviz_plots import PlotCollection

from pymc_vb.diagnostics.draws import Coords, Draws, Names, read_draws
from pymc_vb.diagnostics.gap import MIN_DRAWS, estimate_gap, rank_by_loading
from pymc_vb.plots.panels import Panels, require_count, require_usable_draws

PANELS = ("eigenvalues", "autocorrelation", "loadings")
VISUALS = ("points", "interval", "line", "fit", "stems", "reference", "title", "xlabel")


def plot_spectrum(
    data: Any,
    *,
    sample_dims: Names = None,
    group: str = "posterior",
    var_names: Names = None,
    filter_vars: str | None = None,
    coords: Coords = None,
    method: Literal["rayleigh_ritz", "autocorrelation"] = "rayleigh_ritz",
    ci_prob: float = 0.9,
    n_loadings: int = 10,
    plot_collection: PlotCollection | None = None,
    backend: str | None = None,
    labeller: Any = None,
    visuals: Mapping[str, Any] | None = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot the leading eigenvalues, the decay of the slowest function, and its loadings.

    If the autocorrelation follows the dashed curve (1 - gap)^lag, one eigenvalue dominates it.

    Parameters
    ----------
    data, sample_dims, group, var_names, filter_vars, coords, method, ci_prob
        As for :func:`spectral_gap`.
    n_loadings : int, default 10
        The number of parameters to show.
    plot_collection : PlotCollection, optional
        An earlier result of this function, to draw over.
    backend : {"matplotlib", "bokeh", "plotly", "none"}, optional
    labeller : labeller, optional
        Formats the parameter labels.
    visuals : mapping, optional
        Backend keywords, or False, for "points", "interval", "line", "fit", "stems",
        "reference", "title" and "xlabel".
    **pc_kwargs
        Passed to :meth:`arviz_plots.PlotCollection.wrap`.

    Returns
    -------
    PlotCollection
        With the panels "eigenvalues", "autocorrelation" and "loadings".
    """
    require_count("n_loadings", n_loadings)
    draws = read_draws(data, sample_dims, group, var_names, filter_vars, coords, MIN_DRAWS)
    require_usable_draws(draws)
    result = estimate_gap(draws, method, ci_prob)
    panels = Panels(PANELS, VISUALS, plot_collection, backend, visuals, pc_kwargs)
    _draw_eigenvalues(panels, result)
    _draw_autocorrelation(panels, result)
    _draw_loadings(panels, result, draws, n_loadings, labeller)
    return panels.collection


def _draw_eigenvalues(panels: Panels, result: xr.Dataset) -> None:
    panel = "eigenvalues"
    values = np.append(result["eigenvalues"], result["lowest_eigenvalue"])
    ranks = np.arange(1, len(values) + 1)
    gap, lower, upper = (result[name].item() for name in ("gap", "gap_lower", "gap_upper"))
    panels.draw_visual(panel, "reference", "hline", 1, color="B2", linestyle="C1")
    interval = 1 - np.array([lower, upper])
    panels.draw_visual(panel, "interval", "line", np.ones(2), interval, color="C0")
    panels.draw_visual(panel, "points", "scatter", ranks, values, color="C0")
    panels.draw_visual(panel, "ticks", "xticks", ranks, [*map(str, ranks[:-1]), "lowest"])
    panels.set_labels(panel, f"Gap = {gap:.2g} ({lower:.2g} to {upper:.2g})", "Eigenvalue")


def _draw_autocorrelation(panels: Panels, result: xr.Dataset) -> None:
    panel, gap = "autocorrelation", result["gap"].item()
    rho = result["autocorrelation"].values[: max(10, int(5 / gap))]
    lags = np.arange(len(rho))
    panels.draw_visual(panel, "reference", "hline", 0, color="B3")
    panels.draw_visual(panel, "fit", "line", lags, (1 - gap) ** lags, color="B2", linestyle="C1")
    panels.draw_visual(panel, "line", "line", lags, rho, color="C0")
    panels.set_labels(panel, "Autocorrelation of the slowest function", "Lag")


def _draw_loadings(
    panels: Panels, result: xr.Dataset, draws: Draws, max_count: int, labeller: Any
) -> None:
    panel, rows = "loadings", rank_by_loading(result)[:max_count]
    location, spread = result["loadings"].values[rows], result["spread_loadings"].values[rows]
    by_spread = np.abs(spread) > np.abs(location)
    loadings = np.where(by_spread, spread, location)
    names = [
        panels.format_parameter(draws, row, labeller) + (" (spread)" if is_spread else "")
        for row, is_spread in zip(rows, by_spread, strict=True)
    ]
    panels.draw_visual(panel, "reference", "vline", 0, color="B3")
    panels.draw_rows(panel, "stems", names, loadings, np.outer(loadings, [0, 1]))
    panels.set_labels(panel, "Slowest direction", "Correlation with the slowest function")
