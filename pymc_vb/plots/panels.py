"""Panels on any of ArviZ's backends."""

import html
import re
from collections.abc import Mapping, Sequence
from importlib import import_module
from math import ceil
from typing import Any

import numpy as np
import xarray as xr
from arviz_base import rcParams
from arviz_base.labels import BaseLabeller
from arviz_plots import PlotCollection

from pymc_vb.diagnostics.draws import Draws
from pymc_vb.diagnostics.signs import detect_unusable_draws

#: For each backend, a function that prevents text from being parsed as markup or TeX.
ESCAPE_BY_BACKEND = {
    "matplotlib": lambda text: text.replace("$", r"\$"),
    "plotly": lambda text: html.escape(text, quote=False).replace("$", "&#36;"),
    "bokeh": lambda text: re.sub(r"[$\\]", "\\g<0>\N{ZERO WIDTH SPACE}", text),
    "none": str,
}


class Panels:
    """Draws named visuals on the panels of a PlotCollection, with the user's overrides.

    Parameters
    ----------
    names : sequence of str
        The panels, which are the variables of the collection.
    known_visuals : sequence of str
        The keys that `visuals` may have.
    plot_collection, backend, visuals, pc_kwargs
        The arguments of the public plot function.
    columns : int, optional
        The maximum number of panels per row. By default there is one row.
    """

    def __init__(
        self,
        names: Sequence[str],
        known_visuals: Sequence[str],
        plot_collection: PlotCollection | None,
        backend: str | None,
        visuals: Mapping[str, Any] | None,
        pc_kwargs: Mapping[str, Any],
        columns: int | None = None,
    ) -> None:
        self.visuals = dict(visuals or {})
        if unknown := set(self.visuals) - set(known_visuals):
            raise ValueError(
                f"Unknown visuals {sorted(unknown)}. Choose from {list(known_visuals)}."
            )
        if plot_collection is None:
            backend = backend or rcParams["plot.backend"]
            if backend not in ESCAPE_BY_BACKEND:
                raise ValueError(
                    f"backend must be one of {list(ESCAPE_BY_BACKEND)}, got {backend!r}."
                )
            figure = dict(pc_kwargs.get("figure_kwargs", {}))
            columns = min(pc_kwargs.get("col_wrap", columns or len(names)), len(names))
            if "figsize" not in figure:
                # Dots are the unit of every backend but matplotlib.
                units, width = ("inches", 3.8) if backend == "matplotlib" else ("dots", 380)
                size = width * columns, width * ceil(len(names) / columns)
                figure |= {"figsize": size, "figsize_units": units}
            if backend == "matplotlib":
                figure.setdefault("layout", "constrained")
            options = {"cols": ["__variable__"], "col_wrap": columns, **pc_kwargs}
            options["figure_kwargs"] = figure
            dataset = xr.Dataset(dict.fromkeys(names, np.nan))
            plot_collection = PlotCollection.wrap(dataset, backend=backend, **options)
        elif not set(names) <= set(plot_collection.data):
            raise ValueError(
                f"plot_collection needs the variables {list(names)}, one for each panel. "
                "Pass one that this function returned."
            )
        self.collection = plot_collection
        self.backend = import_module(f"arviz_plots.backend.{plot_collection.backend}")

    def draw_visual(self, panel: str, visual: str, function: str, *args: Any, **style: Any) -> None:
        """Call the backend's `function` on `panel`, and store its artist under `visual`."""
        overrides = self.visuals.get(visual, True)
        if overrides is False:
            return
        style = style if overrides is True else {**style, **overrides}
        target = self.collection.get_target(panel, {})
        artist = np.empty((), object)
        artist[()] = getattr(self.backend, function)(*args, target, **style)
        self.collection.viz[f"{visual}/{panel}"] = xr.DataArray(artist)

    def draw_rows(
        self, panel: str, visual: str, names: list[str], points: np.ndarray, intervals: np.ndarray
    ) -> None:
        """Draw a row for each of `names`, top down, with `points` and (row, 2) `intervals`."""
        y_positions = np.arange(len(names))[::-1]
        # One line with NaN separators draws all intervals.
        line = np.column_stack([intervals, np.full(len(names), np.nan)]).ravel()
        self.draw_visual(panel, visual, "line", line, y_positions.repeat(3), color="C0")
        self.draw_visual(panel, "points", "scatter", points, y_positions, color="C0")
        self.draw_visual(panel, "ticks", "yticks", y_positions, names)
        self.draw_visual(panel, "limits", "ylim", (-0.7, len(names) - 0.3))

    def set_labels(self, panel: str, title: str, xlabel: str) -> None:
        """Set the `title` and `xlabel` of `panel`."""
        self.draw_visual(panel, "title", "title", title, color="B1")
        self.draw_visual(panel, "xlabel", "xlabel", xlabel, color="B1")

    def format_parameter(self, draws: Draws, row: int, labeller: Any) -> str:
        """Return the label of the parameter at `row` of `draws`, escaped for this backend."""
        label = (labeller or BaseLabeller()).make_label_flat(*draws.locate_parameter(row))
        return ESCAPE_BY_BACKEND[self.collection.backend](label)


def require_usable_draws(draws: Draws) -> None:
    """Raise ValueError if a parameter of `draws` is frozen or non-finite."""
    if sign := detect_unusable_draws(draws):
        raise ValueError(
            f"{sign.reason} {sign.remedy} To plot the rest, leave it out with var_names."
        )


def require_count(name: str, value: Any) -> None:
    """Raise ValueError unless `value`, the argument `name`, is a positive integer."""
    if not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(f"{name} must be an integer ≥ 1, got {value!r}.")
