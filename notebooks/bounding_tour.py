"""Exact answers and repeated runs for the tour of variance bounding."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from scipy import special, stats

import pymc_vb as vb


def compute_exact_summary(kernel: Any, h: np.ndarray) -> dict[str, float]:
    """Return a finite chain's exact gaps, its bound K, and the asymptotic variance of `h`."""
    return {
        "Gap": vb.finite.spectral_gap(kernel),
        "Absolute gap": vb.finite.absolute_gap(kernel),
        "K": vb.finite.variance_bound(kernel),
        "Asymptotic variance": float(vb.finite.asymptotic_variance(kernel, h)),
    }


def estimate_summary(draws: Any, name: str) -> dict[str, float]:
    """Estimate the fields of `compute_exact_summary` from draws of the scalar variable `name`."""
    gap = vb.spectral_gap(draws, var_names=name)
    return {
        "Gap": float(gap["gap"]),
        "Absolute gap": float(gap["absolute_gap"]),
        "K": float(gap["K"]),
        "Asymptotic variance": float(vb.asymptotic_variance(draws, var_names=name)[name]),
    }


def compute_tv_distances(kernel: Any, start: int, step_count: int) -> np.ndarray:
    """Return the total variation from π after 0 to `step_count` steps from the state `start`."""
    stationary = vb.finite.stationary(kernel)
    distributions = [np.eye(stationary.size)[start]]
    for _ in range(step_count):
        distributions.append(distributions[-1] @ kernel)
    return np.abs(np.array(distributions) - stationary).sum(1) / 2


def compute_acceptance(x: np.ndarray, b: float, shape: float) -> np.ndarray:
    """Return the acceptance probability of N(x, x^b) at each `x`, for a Gamma(shape, 1) target."""
    if not (np.asarray(x) > 0).all():
        raise ValueError("x must be positive, as the target's support is.")

    def integrate_acceptance(x: float) -> float:
        # The proposal may be far wider or far narrower than x, so the grid resolves both scales.
        sd = x ** (b / 2)
        local_grid = x + sd * np.linspace(-8, 8, 2001)
        y = np.union1d(
            np.geomspace(1e-6 * min(x, sd, 1), local_grid[-1], 4000), local_grid[local_grid > 0]
        )
        log_forward = stats.norm.logpdf(y, x, sd)
        log_reverse = (
            stats.norm.logpdf(x, y, y ** (b / 2)) + special.xlogy(shape - 1, y / x) + x - y
        )
        return float(np.trapezoid(np.exp(np.minimum(log_forward, log_reverse)), y))

    return np.vectorize(integrate_acceptance)(x)


def compute_intervals(values: np.ndarray) -> pd.DataFrame:
    """Return each chain's mean of (chain, draw) `values`, and its 95% interval's half-width."""
    # Each chain is a separate parameter, so that its variance is estimated independently.
    per_chain = {"h": values.T[None]}
    variance = vb.asymptotic_variance(per_chain)
    half_width = stats.norm.ppf(0.975) * np.sqrt(np.ravel(variance["h"]) / values.shape[1])
    return pd.DataFrame({"mean": values.mean(1), "half_width": half_width})


def compute_coverage(values: np.ndarray, truth: float, lengths: Sequence[int]) -> pd.Series:
    """Return the fraction of chains whose interval contains `truth`, at each of `lengths`."""
    if max(lengths) > values.shape[1]:
        raise ValueError(f"The chains have {values.shape[1]} draws, not {max(lengths)}.")
    intervals = [compute_intervals(values[:, :length]) for length in lengths]
    fractions = [
        ((interval["mean"] - truth).abs() <= interval["half_width"]).mean()
        for interval in intervals
    ]
    return pd.Series(fractions, pd.Index(lengths, name="Draws"))


def diagnose_power_proposal(b: float, shape: float, sample: Callable[..., Any]) -> dict[str, Any]:
    """Run N(x, x^b) on Gamma(shape, 1) by `sample(step=...)`, and test for variance bounding."""
    with pm.Model():
        pm.Gamma("x", shape, 1)
        step = vb.SubMetropolis(proposal=vb.power_proposal(b))
        idata = sample(step=step)
        probed = vb.variance_bounding(idata, step=step)
    return {
        "Acceptance": float(idata.sample_stats["accept"].mean()),
        "Gap from draws": float(vb.spectral_gap(idata)["gap"]),
        "Signs in draws": ", ".join(vb.variance_bounding(idata)["sign"].values) or "none",
        "Signs with probes": ", ".join(probed["sign"].values) or "none",
    }
