"""Scatter plots of parameter pairs, coloured by mode."""

from collections.abc import Mapping
from itertools import combinations
from typing import Any

import numpy as np
from arviz_plots import PlotCollection

from pymc_vb.diagnostics.draws import Coords, Names, read_draws
from pymc_vb.diagnostics.mode_display import rank_by_separation
from pymc_vb.diagnostics.mode_table import MIN_DRAWS, build_mode_table, label_draws
from pymc_vb.plots.panels import Panels, require_count

VISUALS = ("points", "numbers", "title", "xlabel", "ylabel")
_COLOR_COUNT = 8  # distinct colours in every backend's default cycle
_COLUMN_COUNT = 3  # panels per row
_MARKER_STYLE = {"size": 6, "alpha": 0.4, "width": 0}  # for thousands of overlapping points


def plot_mode_pairs(
    data: Any,
    *,
    sample_dims: Names = None,
    group: str = "posterior",
    var_names: Names = None,
    filter_vars: str | None = None,
    coords: Coords = None,
    n_parameters: int = 3,
    n_modes: int = _COLOR_COUNT,
    plot_collection: PlotCollection | None = None,
    backend: str | None = None,
    labeller: Any = None,
    visuals: Mapping[str, Any] | None = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot the draws of each pair of parameters, with a colour and a number for each mode.

    Parameters
    ----------
    data, sample_dims, group, var_names, filter_vars, coords
        As for :func:`modes`.
    n_parameters : int, default 3
        The maximum parameter count. Parameters are ranked by between-mode variance fraction or,
        with one mode, by ascending variable size. The title reports any omitted parameters.
    n_modes : int, default 8
        The number of modes to colour, in descending order of mass. Other modes are grey.
    plot_collection, backend, labeller, **pc_kwargs
        As for :func:`plot_spectrum`.
    visuals : mapping, optional
        Backend keywords, or False, for "points", "numbers", "title", "xlabel" and "ylabel".

    Returns
    -------
    PlotCollection
        With a panel for each pair, named "pair_0", "pair_1" and so on.
    """
    require_count("n_modes", n_modes)
    require_count("n_parameters", n_parameters)
    draws = read_draws(data, sample_dims, group, var_names, filter_vars, coords, MIN_DRAWS)
    labels = label_draws(data, group, draws)
    table = build_mode_table(data, group, draws, labels=labels)
    rows = np.sort(rank_by_separation(table)[:n_parameters])
    if rows.size < 2:
        raise ValueError(
            "A pair plot needs two parameters or more. Select more with var_names and "
            "n_parameters, or use vb.plot_modes for one."
        )
    pairs = {f"pair_{i}": pair for i, pair in enumerate(combinations(rows.tolist(), 2))}
    panels = Panels(
        list(pairs), VISUALS, plot_collection, backend, visuals, pc_kwargs, _COLUMN_COUNT
    )
    colored_modes = table["mode"].values[:n_modes]
    is_uncolored = ~np.isin(labels, colored_modes)
    for panel, pair in pairs.items():
        x, y = draws.values[list(pair)]
        if is_uncolored.any():
            points = x[is_uncolored], y[is_uncolored]
            panels.draw_visual(panel, "points", "scatter", *points, color="B3", **_MARKER_STYLE)
        for index, mode in enumerate(colored_modes):
            points = x[labels == mode], y[labels == mode]
            color = f"C{index % _COLOR_COUNT}"
            panels.draw_visual(panel, "points", "scatter", *points, color=color, **_MARKER_STYLE)
            centre = map(np.median, points)
            panels.draw_visual(panel, "numbers", "text", *centre, str(mode), color="B1")
        for axis, row in zip(("xlabel", "ylabel"), pair, strict=True):
            name = panels.format_parameter(draws, row, labeller)
            panels.draw_visual(panel, axis, axis, name, color="B1")
    omissions = [
        f"{shown} of {total:,} {noun}"
        for shown, total, noun in (
            (colored_modes.size, table.sizes["mode"], "modes"),
            (rows.size, len(draws.values), "parameters"),
        )
        if shown < total
    ]
    title = ", ".join(omissions) or "Draws by mode"
    panels.draw_visual("pair_0", "title", "title", title, color="B1")
    return panels.collection
