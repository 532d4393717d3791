"""The measures in the TA-HMC paper's table, for the benchmarks' targets and samplers."""

import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

import pymc_vb as vb
from benchmarks import compare
from benchmarks.targets.target import Target

# Each value returns arguments of pm.sample, and needs a model context.
SAMPLERS: dict[str, Any] = {
    # With c this near 1, the mixture reduces to its tuned random walk.
    "Random walk": lambda: {"step": vb.UMIDMetropolis(c=1 - 1e-9, transitions=1)},
    "MALA": compare.SAMPLERS["mala"],
    "HMC": compare.SAMPLERS["hmc"],
    "NUTS": compare.SAMPLERS["nutpie"],
    "TAHMC": compare.SAMPLERS["tahmc"],
    "TAHMC, flat": lambda: {"step": vb.TAHMC(reference="flat")},
}
_SINGLE_EVALUATION_SAMPLERS = ("Random walk", "MALA")  # run for ten times the draws
_MIN_DRAW_COUNT = 20  # the minimum that vb.icc accepts
_LENGTH_RATIO = 0.8  # ratio of consecutive trial lengths
_COLUMN_FORMATS = {
    "Seconds": "{:.1f}",
    "ESS": "{:,.0f}",
    "ESS per second": "{:,.1f}",
    "Mode transitions": "{:,.0f}",
    "Iterations to converge": "{:,.0f}",
    "Evaluations to converge": "{:,.0f}",
    "ICC": "{:.3f}",
    "Weight error": "{:.3f}",
    "Mean error": "{:.2f}",
}


@dataclass(frozen=True)
class Run:
    """A run's row of the table, its moments, and each draw's mode if the target has several."""

    scores: dict[str, float]
    mean: np.ndarray
    sd: np.ndarray
    labels: np.ndarray | None
    n_temperatures: int


def compute_transition_rate(labels: np.ndarray) -> float:
    """Return the number of label changes per 10,000 steps of (chain, draw) `labels`."""
    return float(10_000 * np.mean(labels[:, 1:] != labels[:, :-1]))


def count_draws_to_converge(draws: np.ndarray) -> int | None:
    """Return the length, to within 25%, from which `draws` always pass the ICC, or None."""
    converged_length, length = None, draws.shape[1]
    while length >= _MIN_DRAW_COUNT and vb.icc(draws[:, :length])["converged"]:
        converged_length, length = length, int(_LENGTH_RATIO * length)
    return converged_length


def score_run(target: Target, idata: xr.DataTree, seconds: float) -> Run:
    """Compute the scores of `idata`, which must include warm-up stats."""
    draws_by_name = {
        rv.name: np.asarray(idata["posterior"][rv.name]) for rv in target.model.free_RVs
    }
    draws = np.concatenate([x.reshape(*x.shape[:2], -1) for x in draws_by_name.values()], axis=2)
    stats, warm_up = idata["sample_stats"], idata["warmup_sample_stats"]
    criterion = vb.icc(draws)
    ess = float(criterion["ess"].fillna(0).min())
    scores = {
        "Seconds": seconds,
        "ESS": ess,
        "ESS per second": ess / seconds,
        "Iterations to converge": np.nan,
        "Evaluations to converge": np.nan,
        "ICC": float(criterion["icc"]),
    }
    if criterion["converged"]:
        length, stat_name = (
            count_draws_to_converge(draws),
            "n_evals" if "n_evals" in stats else "n_steps",
        )
        evaluation_counts = np.hstack(
            [np.asarray(warm_up[stat_name]), np.asarray(stats[stat_name])[:, :length]]
        )
        scores["Iterations to converge"] = evaluation_counts.shape[1]
        scores["Evaluations to converge"] = evaluation_counts.sum(1).mean()
    errors = target.compute_errors(draws_by_name)
    labels = target.classify_draws(draws_by_name) if target.classify_draws else None
    if labels is not None:
        scores |= {
            "Mode transitions": compute_transition_rate(labels),
            "Weight error": errors["weight_error"],
        }
    if "mean_error" in errors:
        scores["Mean error"] = errors["mean_error"]
    rung_count = int(stats["n_temperatures"].max()) if "n_temperatures" in stats else 1
    return Run(scores, draws.mean((0, 1)), draws.std((0, 1)), labels, rung_count)


def measure_sampler(target: Target, sampler: str, seed: int, short: bool = False) -> Run:
    """Time 4 chains on 2 cores, from building the step to the last draw, and score them.

    A two-draw run first fills the compile caches. `short` skips it, and makes only 50 draws.
    """
    if sampler not in SAMPLERS:
        raise ValueError(f"sampler must be one of {list(SAMPLERS)}, got {sampler!r}.")
    options = {
        "chains": 4,
        "cores": 2,
        "draws": 10_000 if sampler in _SINGLE_EVALUATION_SAMPLERS else 1000,
    }
    compile_options = {"chains": 1, "cores": 1, "draws": 2, "tune": 2}
    if short:
        options = {"chains": 2, "cores": 1, "draws": 50, "tune": 20}

    def run_sampler(lengths: Mapping[str, int]) -> xr.DataTree:
        return pm.sample(
            random_seed=seed, progressbar=False, quiet=True, discard_tuned_samples=False,
            compute_convergence_checks=False, **lengths, **SAMPLERS[sampler](),
        )  # fmt: skip

    # PyMC's HMC overflows as it tunes, and TAHMC warns about a two-iteration warm-up.
    with target.model, warnings.catch_warnings(action="ignore"):
        if not short:
            run_sampler(compile_options)
        start = time.perf_counter()
        idata = run_sampler(options)
        seconds = time.perf_counter() - start
    return score_run(target, idata, seconds)


def measure_all_samplers(target: Target, seed: int, short: bool = False) -> dict[str, Run]:
    """Measure each of `SAMPLERS` on `target`."""
    return {sampler: measure_sampler(target, sampler, seed, short) for sampler in SAMPLERS}


def tabulate_scores(runs: Mapping[str, Run]) -> pd.DataFrame:
    """Return the formatted scores of `runs`, one row per run."""
    scores = pd.DataFrame({name: run.scores for name, run in runs.items()}).T
    return pd.DataFrame(
        {
            name: scores[name].map(template.format, na_action="ignore").fillna("not reached")
            for name, template in _COLUMN_FORMATS.items()
            if name in scores
        }
    )


def compute_speedup(runs: Mapping[str, Run], sampler: str, baseline: str) -> float:
    """Return the ESS per second of `sampler` over that of `baseline`, or inf if that is zero."""
    rate = runs[baseline].scores["ESS per second"]
    return runs[sampler].scores["ESS per second"] / rate if rate else np.inf


def compute_max_mean_difference(run: Run, reference: Run) -> float:
    """Return the maximum difference between the runs' means, in sds of `reference`."""
    return float(np.max(np.abs(run.mean - reference.mean) / reference.sd))
