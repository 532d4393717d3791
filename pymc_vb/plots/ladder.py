"""A plot of the temperature ladder, with its swap rates and round trips."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from arviz_plots import PlotCollection

from pymc_vb.diagnostics.draws import Coords, Draws, Names, read_draws
from pymc_vb.diagnostics.sampler_stats import read_tahmc_stats
from pymc_vb.plots.panels import Panels

PANELS = ("temperatures", "swap_rates", "round_trips")
VISUALS = ("points", "line", "text", "title", "xlabel")


def plot_ladder(
    data: Any,
    *,
    sample_dims: Names = None,
    group: str = "posterior",
    coords: Coords = None,
    plot_collection: PlotCollection | None = None,
    backend: str | None = None,
    visuals: Mapping[str, Any] | None = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot the temperatures, swap rates and round trip count of each chain in `data`.

    A well-tuned ladder has equal swap rates and a round trip count that grows linearly. For a run
    without tempering, the first panel shows the reason that no ladder was used.

    Parameters
    ----------
    data, sample_dims, group, coords
        As for :func:`modes`.
    plot_collection, backend, **pc_kwargs
        As for :func:`plot_spectrum`.
    visuals : mapping, optional
        Backend keywords, or False, for "points", "line", "text", "title" and "xlabel".

    Returns
    -------
    PlotCollection
        With the panels "temperatures", "swap_rates" and "round_trips", and a colour for each chain.
    """
    draws = read_draws(data, sample_dims, group, None, None, coords, min_draws=1)
    names = ("beta", "swap_rate", "round_trips")
    betas, swap_rates, round_trips = read_tahmc_stats(data, group, draws, *names)
    panels = Panels(PANELS, VISUALS, plot_collection, backend, visuals, pc_kwargs)
    panels.set_labels("temperatures", "Inverse temperature 1/T", "Rung")
    panels.set_labels("swap_rates", "Swap rate between rungs", "Rung")
    panels.set_labels("round_trips", "Round trips so far", "Draw")
    rung_count = int(np.isfinite(betas[..., -1]).sum(0).max())
    if rung_count == 1:
        texts = (_explain_missing_ladder(data, group, draws), "No swaps", "No round trips")
        for panel, text in zip(PANELS, texts, strict=True):
            panels.draw_visual(panel, "text", "text", 0.5, 0.5, text, color="B1")
            panels.draw_visual(panel, "limits", "xlim", (0, 1))
            panels.draw_visual(panel, "limits", "ylim", (0, 1))
            panels.draw_visual(panel, "ticks", "xticks", [], [])
            panels.draw_visual(panel, "ticks", "yticks", [], [])
        return panels.collection
    for chain, counts in enumerate(round_trips):
        color = f"C{chain % 10}"
        for panel, stat, shift in (("temperatures", betas, 0), ("swap_rates", swap_rates, 0.5)):
            values = stat[:, chain, -1][np.isfinite(stat[:, chain, -1])]
            x = np.arange(values.size) + shift
            panels.draw_visual(panel, "line", "line", x, values, color=color)
            panels.draw_visual(panel, "points", "scatter", x, values, color=color)
        x = np.arange(counts.size)
        panels.draw_visual("round_trips", "line", "line", x, counts, color=color)
    rungs = np.arange(0, rung_count, 1 + rung_count // 8)
    for panel in PANELS[:2]:
        panels.draw_visual(panel, "ticks", "xticks", rungs, list(map(str, rungs)))
        panels.draw_visual(panel, "limits", "ylim", (-0.05, 1.05))
    return panels.collection


def _explain_missing_ladder(data: Any, group: str, draws: Draws) -> str:
    """Return a short text that explains why the run `data` has only one temperature."""
    names = ("n_modes", "modes_listed", "n_scouts")
    mode_counts, listed, start_counts = read_tahmc_stats(data, group, draws, *names)
    if not listed.all():
        return "No ladder: tempering was off"
    if mode_counts.max() > 1:
        return f"No ladder: jumps link {mode_counts.max():.0f} modes"
    return "No ladder: one mode was found" if start_counts.any() else "No ladder: no mode search"
