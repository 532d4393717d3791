"""A plot of the weight and location of each mode."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from arviz_plots import PlotCollection

from pymc_vb.diagnostics.draws import Coords, Names, read_draws
from pymc_vb.diagnostics.mode_display import rank_by_separation
from pymc_vb.diagnostics.mode_table import MIN_DRAWS, build_mode_table
from pymc_vb.plots.panels import Panels, require_count

PANELS = ("weights", "locations")
VISUALS = ("points", "interval", "chains", "title", "xlabel")


def plot_modes(
    data: Any,
    *,
    sample_dims: Names = None,
    group: str = "posterior",
    var_names: Names = None,
    filter_vars: str | None = None,
    coords: Coords = None,
    n_modes: int = 12,
    plot_collection: PlotCollection | None = None,
    backend: str | None = None,
    labeller: Any = None,
    visuals: Mapping[str, Any] | None = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot each mode's weight, pooled and by chain, and its location.

    Locations are shown in the selected parameter that best separates the modes or, with one mode,
    in the smallest variable.

    Parameters
    ----------
    data, sample_dims, group, var_names, filter_vars, coords
        As for :func:`modes`.
    n_modes : int, default 12
        The maximum mode count, in descending order of mass. The title reports any omission.
    plot_collection, backend, labeller, **pc_kwargs
        As for :func:`plot_spectrum`.
    visuals : mapping, optional
        Backend keywords, or False, for "points", "interval", "chains", "title" and "xlabel".

    Returns
    -------
    PlotCollection
        With the panels "weights" and "locations".
    """
    require_count("n_modes", n_modes)
    draws = read_draws(data, sample_dims, group, var_names, filter_vars, coords, MIN_DRAWS)
    full_table = build_mode_table(data, group, draws)
    table = full_table.isel(mode=slice(n_modes))
    panels = Panels(PANELS, VISUALS, plot_collection, backend, visuals, pc_kwargs)
    location, sd = table["location"].values, table["sd"].values
    row = int(rank_by_separation(table)[0])
    names = [
        f"Mode {mode}" + " (chains differ)" * bool(differ)
        for mode, differ in zip(table["mode"].values, table["chains_disagree"].values, strict=True)
    ]

    by_chain = table["chain_weight"].values
    y_positions = np.arange(len(names))[::-1].repeat(by_chain.shape[1]) - 0.2
    panels.draw_visual(
        "weights", "chains", "scatter", by_chain.ravel(), y_positions, color="B2", size=8
    )
    for panel, centre, error in (
        ("weights", table["weight"].values, table["weight_se"].values),
        ("locations", location[:, row], sd[:, row]),
    ):
        intervals = centre[:, None] + np.outer(error, [-2, 2])
        panels.draw_rows(panel, "interval", names, centre, intervals)
    title = "Weight ± 2 se, and by chain"
    if len(names) < full_table.sizes["mode"]:
        fraction = table["weight"].sum().item()
        title = f"{len(names)} of {full_table.sizes['mode']} modes, {fraction:.1%} of draws"
    panels.set_labels("weights", title, "Posterior probability")
    panels.set_labels("locations", "Mean ± 2 sd", panels.format_parameter(draws, row, labeller))
    return panels.collection
