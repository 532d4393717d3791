"""Figures for the paper's experiments."""

from collections.abc import Mapping

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from notebooks.experiments import Run

_OUTCOME_COLOURS = {
    "Passed the ICC": "C0",
    "Failed the ICC": "0.7",
    "Passed, with wrong weights": "C3",
}
_MAX_WEIGHT_ERROR = 0.1  # total variation above which a run's mode weights count as wrong


def plot_ess_rates(results: Mapping[str, Mapping[str, Run]]) -> Figure:
    """Plot ESS per second for each target and sampler, coloured by the run's outcome."""
    figure, panels = plt.subplots(
        1, len(results), figsize=(9.5, 3.2), sharex=True, sharey=True, squeeze=False,
        layout="constrained",
    )  # fmt: skip
    for axes, (title, runs) in zip(panels[0], results.items(), strict=True):
        rates = [run.scores["ESS per second"] for run in runs.values()]
        axes.barh(
            list(runs),
            rates,
            color=[_OUTCOME_COLOURS[_classify_run(run)] for run in runs.values()],
            log=True,
        )
        axes.set(title=title, xlabel="Least ESS per second")
    panels[0, 0].invert_yaxis()
    handles = [Patch(color=colour, label=outcome) for outcome, colour in _OUTCOME_COLOURS.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles))
    return figure


def plot_mode_weights(runs: Mapping[str, Run], truth: np.ndarray) -> Figure:
    """Plot the fraction of each sampler's draws in each mode, against the weights `truth`."""
    figure, panels = plt.subplots(
        2, (len(runs) + 1) // 2, figsize=(9, 4.2), sharex=True, sharey=True, squeeze=False,
        layout="constrained",
    )  # fmt: skip
    modes = np.arange(1, truth.size + 1)
    for axes, (name, run) in zip(panels.flat, runs.items(), strict=False):
        if run.labels is None:
            raise ValueError(f"The run {name!r} is of a target with no known modes.")
        fractions = np.bincount(run.labels.ravel(), minlength=truth.size) / run.labels.size
        axes.bar(modes, fractions, color="C0", label="Draws")
        axes.plot(modes, truth, "_", color="black", markersize=16, label="True weight")
        axes.set(title=name, xticks=modes)
    figure.supxlabel("Mode", fontsize="medium")
    figure.supylabel("Probability", fontsize="medium")
    axes.legend(frameon=False, loc="upper left")
    return figure


def _classify_run(run: Run) -> str:
    passed, failed, wrong = _OUTCOME_COLOURS
    if np.isnan(run.scores["Iterations to converge"]):
        return failed
    return wrong if run.scores.get("Weight error", 0) > _MAX_WEIGHT_ERROR else passed
