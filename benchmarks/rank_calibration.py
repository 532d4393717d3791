"""Simulation-based calibration (Talts et al., 2018) of TAHMC, and of NUTS.

Parameters and data are drawn from a model, the model is fitted, and the true value is ranked
among the draws. A correct sampler gives uniform ranks. Each fit is one
chain, so that chains in different modes cannot compensate for each other.
"""

import argparse
import logging
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import nutpie
import pymc as pm
import pytensor.tensor as pt
from matplotlib.figure import Figure
from scipy import stats

import pymc_vb as vb
from benchmarks.targets.target import get_target_name

KEPT_DRAW_COUNT = 99  # draws per fit, which give 100 possible ranks
THINNING = 4  # draws per kept draw, to reduce autocorrelation
BIN_COUNT = 10  # histogram bins, which must divide the number of ranks


def build_mixture() -> tuple[pm.Model, list[str]]:
    """Build a mixture of two components whose priors differ, so that its modes are unequal."""
    with pm.Model() as model:
        weight = pm.Beta("share", 3, 2)
        means = [pm.Normal("first", -1, 4), pm.Normal("second", 1, 4)]
        pm.NormalMixture(
            "y", [weight, 1 - weight], means, 0.7, observed=pm.Data("data", np.zeros(40))
        )
    return model, ["first", "share"]


def build_periodic_signal() -> tuple[pm.Model, list[str]]:
    """Build a sinusoid observed about once a night."""
    rng = np.random.default_rng(0)
    t = rng.choice(30, 20, replace=False) + rng.normal(0, 0.03, 20)
    with pm.Model() as model:
        phase = 2 * np.pi * t * pm.Uniform("frequency", 0.1, 1.5)
        signal = pm.Normal("sine", 0, 2) * pt.sin(phase) + pm.Normal("cosine", 0, 2) * pt.cos(phase)
        pm.Normal("y", signal, 1, observed=pm.Data("data", np.zeros(20)))
    return model, ["frequency", "sine"]


def build_regime_hierarchy() -> tuple[pm.Model, list[str]]:
    """Build group effects about a squared level whose mean depends on a discrete regime."""
    with pm.Model() as model:
        regime = pm.Categorical("regime", [0.3, 0.3, 0.4])
        level = pm.Normal("level", pt.as_tensor([-2.0, 0.0, 2.2])[regime], 0.4)
        effect = pm.HalfNormal("spread") * pm.Normal("z", shape=6)
        pm.Normal("y", level**2 + effect, 0.7, observed=pm.Data("data", np.zeros((4, 6))))
    return model, ["level", "spread", "regime"]


def build_fit_functions(model: pm.Model) -> dict[str, Callable[[np.ndarray, int], object]]:
    """Return each sampler's function from data and a seed to a run. Each compiles once."""
    options = {"draws": KEPT_DRAW_COUNT * THINNING, "chains": 1}

    def build_fit_function(step: object) -> Callable[[np.ndarray, int], object]:
        def fit_data(data: np.ndarray, seed: int) -> object:
            pm.set_data({"data": data}, model=model)
            return pm.sample(
                step=step, model=model, random_seed=seed, quiet=True,
                compute_convergence_checks=False, **options,
            )  # fmt: skip

        return fit_data

    tahmc = build_fit_function(vb.TAHMC(model=model))
    if discrete := model.discrete_value_vars:  # PyMC's own choice for such a model
        nuts = pm.NUTS(model.continuous_value_vars, model=model)
        return {
            "TAHMC": tahmc,
            "NUTS": build_fit_function(
                [nuts, pm.CategoricalGibbsMetropolis(discrete, model=model)]
            ),
        }
    compiled = nutpie.compile_pymc_model(model)
    return {
        "TAHMC": tahmc,
        "NUTS": lambda data, seed: nutpie.sample(
            compiled.with_data(data=data), seed=seed, progress_bar=False, **options
        ),
    }


def compute_ranks(
    model: pm.Model, names: list[str], fit_count: int, seed: int
) -> dict[str, np.ndarray]:
    """Return the true value's rank by sampler, fit and variable. Ties are broken at random."""
    rng = np.random.default_rng(seed)
    *truths, data = pm.draw(
        [*(model[name] for name in names), model["y"]], fit_count, random_seed=rng
    )
    ranks = {}
    for sampler, fit_data in build_fit_functions(model).items():
        ranks[sampler] = np.empty((fit_count, len(names)), int)
        for i in range(fit_count):
            posterior = fit_data(data[i], int(rng.integers(2**31))).posterior
            for j, name in enumerate(names):
                draws, truth = posterior[name].values[0, ::THINNING], truths[j][i]
                ranks[sampler][i, j] = rng.integers(
                    (draws < truth).sum(), (draws <= truth).sum() + 1
                )
    return ranks


def main() -> None:
    """Print a test of uniformity for each variable, and plot the first one's ranks."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fits", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("docs/images/ranks.png"))
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")

    figure = Figure(figsize=(9, 4.6), layout="constrained")
    columns, fit_count = figure.subplots(2, 3, sharex=True, sharey=True).T, arguments.fits
    for column, build in zip(
        columns, (build_mixture, build_periodic_signal, build_regime_hierarchy), strict=True
    ):
        model, names = build()
        ranks = compute_ranks(model, names, fit_count, arguments.seed)
        for axes, (sampler, sampler_ranks), colour in zip(
            column, ranks.items(), ("C0", "C1"), strict=True
        ):
            counts = [
                np.bincount(r * BIN_COUNT // (KEPT_DRAW_COUNT + 1), minlength=BIN_COUNT)
                for r in sampler_ranks.T
            ]
            p_values = {
                n: f"{stats.chisquare(c).pvalue:.2g}" for n, c in zip(names, counts, strict=True)
            }
            print(get_target_name(build), sampler, p_values, flush=True)
            axes.axhspan(*stats.binom.interval(0.99, fit_count, 1 / BIN_COUNT), color="0.88")
            axes.stairs(counts[0], np.linspace(0, 100, BIN_COUNT + 1), color=colour, linewidth=2)
            axes.set_title(f"{sampler}: {get_target_name(build).replace('_', ' ')}", fontsize=10)
        column[1].set_xlabel(f"Rank of the true “{names[0]}”")
    for axes in columns[0]:
        axes.set_ylabel("Fits")
    figure.savefig(arguments.plot, dpi=130)


if __name__ == "__main__":
    main()
