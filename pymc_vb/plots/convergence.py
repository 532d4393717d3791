"""A plot of the ICC and its terms against the draw count."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from arviz_plots import PlotCollection

from pymc_vb.diagnostics.convergence import MIN_DRAWS, TERMS, Criterion, compute_icc
from pymc_vb.diagnostics.draws import Coords, Names, read_draws
from pymc_vb.plots.panels import Panels, require_count, require_usable_draws

TITLES = ("√(R-hat term)", "√(ESS term)", "√(KL term)")
VISUALS = ("line", "points", "threshold", "title", "xlabel")


def plot_icc(
    data: Any,
    *,
    sample_dims: Names = None,
    group: str = "posterior",
    var_names: Names = None,
    filter_vars: str | None = None,
    coords: Coords = None,
    n_points: int = 10,
    lam: float | None = None,
    eta: float | None = None,
    threshold: float = 0.05,
    target_ess: float | None = None,
    form: Literal["calibrated", "paper"] = "calibrated",
    model: Any = None,
    plot_collection: PlotCollection | None = None,
    backend: str | None = None,
    labeller: Any = None,
    visuals: Mapping[str, Any] | None = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot the ICC of increasing prefixes of the run, and the square roots of its three terms.

    The ICC of a converged run decreases below the dashed `threshold`. A prefix in which a chain is
    frozen has no point.

    Parameters
    ----------
    data, sample_dims, group, var_names, filter_vars, coords
        The draws and their selection, as for :func:`icc`.
    n_points : int, default 10
        The number of prefix lengths.
    lam, eta, threshold, target_ess, form, model
        As for :func:`icc`.
    plot_collection : PlotCollection, optional
        An earlier result of this function, to draw over.
    backend : {"matplotlib", "bokeh", "plotly", "none"}, optional
    labeller : labeller, optional
        Labels the parameter with the highest score, if the run has not converged.
    visuals : mapping, optional
        Backend keywords, or False, for "line", "points", "threshold", "title" and "xlabel".
    **pc_kwargs
        Passed to :meth:`arviz_plots.PlotCollection.wrap`.

    Returns
    -------
    PlotCollection
        With the panels "icc", "rhat_term", "ess_term" and "kl_term".
    """
    require_count("n_points", n_points)
    criterion = Criterion(lam, eta, threshold, target_ess, form)
    draws = read_draws(data, sample_dims, group, var_names, filter_vars, coords, MIN_DRAWS)
    draws = draws.apply_model(model)
    require_usable_draws(draws)
    panels = Panels(("icc", *TERMS), VISUALS, plot_collection, backend, visuals, pc_kwargs)

    draw_count = draws.values.shape[2]
    lengths = np.unique((np.arange(1, n_points + 1) * draw_count // n_points).clip(min=MIN_DRAWS))
    results = [compute_icc(draws.slice_draws(0, length), criterion) for length in lengths]
    curves = np.array([[r["icc"], *(np.sqrt(r[term]) for term in TERMS)] for r in results])
    shown = np.isfinite(curves[:, 0])

    title = f"ICC = {curves[-1, 0]:.3f}"
    if not results[-1]["converged"]:
        row = int(np.nanargmax(results[-1]["score"].values))
        title += f", worst: {panels.format_parameter(draws, row, labeller)}"
    y_max = max(curves[shown].max(), threshold)
    titles = (title, *TITLES)
    for panel, heading, curve in zip(("icc", *TERMS), titles, curves[shown].T, strict=True):
        panels.draw_visual(panel, "threshold", "hline", threshold, color="B2", linestyle="C1")
        panels.draw_visual(panel, "line", "line", lengths[shown], curve, color="C0")
        panels.draw_visual(panel, "points", "scatter", lengths[shown], curve, color="C0")
        panels.draw_visual(panel, "limits", "ylim", (-0.04 * y_max, 1.08 * y_max))
        panels.set_labels(panel, heading, "Draws per chain")
    return panels.collection
