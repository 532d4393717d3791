"""Figures for the tour of variance bounding."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import pymc_vb as vb
from notebooks import bounding_tour


def plot_convergence(kernels: Mapping[str, Any], start: int, step_count: int = 60) -> Figure:
    """Plot each kernel's distance from its stationary distribution against the step count."""
    figure, axes = plt.subplots(figsize=(6, 3), layout="constrained")
    for name, kernel in kernels.items():
        axes.semilogy(bounding_tour.compute_tv_distances(kernel, start, step_count), label=name)
    axes.set(xlabel="Steps", ylabel="Total variation from π")
    axes.legend(frameon=False)
    return figure


def plot_variances(kernels: Mapping[str, Any], functions: np.ndarray) -> Figure:
    """Plot the first kernel's asymptotic variances against the second's, for all `functions`."""
    figure, axes = plt.subplots(figsize=(5, 3.3), layout="constrained")
    y, x = (vb.finite.asymptotic_variance(kernel, functions) for kernel in kernels.values())
    axes.plot(x, y, ".", alpha=0.6, label="A function h")
    axes.axline((1, 1), (2, 2), color="black", linewidth=0.8, label="Equal variances")
    ylabel, xlabel = (f"Var(h, P) under {name}" for name in kernels)
    axes.set(xlabel=xlabel, ylabel=ylabel, xlim=0, ylim=0)
    axes.legend(frameon=False)
    return figure


def plot_laziness(kernel: Any, h: np.ndarray) -> Figure:
    """Plot both gaps and the asymptotic variance of `h` against the holding probability."""
    hold_probabilities = np.linspace(0, 0.6, 61)
    rows = pd.DataFrame(
        [
            bounding_tour.compute_exact_summary(vb.finite.lazy(kernel, a), h)
            for a in hold_probabilities
        ]
    )
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3), layout="constrained")
    left.plot(hold_probabilities, rows["Gap"], label="Gap")
    left.plot(hold_probabilities, rows["Absolute gap"], "--", label="Absolute gap")
    left.set(ylabel="Gap (per step)", title="A little holding removes the period")
    left.legend(frameon=False)
    right.plot(hold_probabilities, rows["Asymptotic variance"])
    right.set(ylabel="Var(x, P)", ylim=0, title="Any holding raises the variance")
    for axes in (left, right):
        axes.set_xlabel("Holding probability a")
    return figure


def plot_acceptance(powers: Sequence[float], shapes: Mapping[str, float]) -> Figure:
    """Plot the acceptance probability of N(x, x^b) against x, for gamma targets of `shapes`."""
    figure, panels = plt.subplots(
        1, len(shapes), figsize=(9, 3.2), sharey=True, squeeze=False, layout="constrained"
    )
    x = np.geomspace(1e-8, 1e4, 73)
    for axes, (name, shape) in zip(panels[0], shapes.items(), strict=True):
        for b in powers:
            rate = bounding_tour.compute_acceptance(x, b, shape)
            axes.semilogx(x, rate, label=f"b = {b:g}")
        axes.set(xlabel="Current state x", title=name, ylim=(0, 1.02))
    panels[0, 0].set_ylabel("Acceptance probability")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    return figure


def plot_error_bars(runs: Mapping[str, np.ndarray], truth: float, quantity: str) -> Figure:
    """Plot each chain's 95% interval for the mean of its values, sorted by the mean."""
    figure, panels = plt.subplots(
        1, len(runs), figsize=(9, 3.4), sharey=True, squeeze=False, layout="constrained"
    )
    for axes, (name, values) in zip(panels[0], runs.items(), strict=True):
        intervals = bounding_tour.compute_intervals(values).sort_values("mean", ignore_index=True)
        covers_truth = (intervals["mean"] - truth).abs() <= intervals["half_width"]
        for subset, colour, label in (
            (intervals[covers_truth], "C0", "Holds"),
            (intervals[~covers_truth], "C3", "Misses"),
        ):
            axes.errorbar(
                subset.index, subset["mean"], subset["half_width"], fmt=".", color=colour,
                linewidth=0.8, markersize=3, label=f"{label} the truth: {len(subset)}",
            )  # fmt: skip
        axes.axhline(truth, color="black", linewidth=0.8)
        axes.set(xlabel="Chain, in order of its estimate", title=name)
        axes.legend(frameon=False, loc="upper left")
    panels[0, 0].set(ylabel=f"Estimate of {quantity}", ylim=(0.4 * truth, 1.8 * truth))
    return figure
