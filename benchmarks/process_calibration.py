"""Simulation-based calibration of TAHMC on a small SIR that is written with `MarkovProcess`.

The data come from the process's simulation and the fits use its density, so uniform ranks also
show that the two agree. Outbreaks with immediate extinction are included.
"""

import argparse

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import stats

import pymc_vb as vb
from benchmarks.rank_calibration import BIN_COUNT, KEPT_DRAW_COUNT, THINNING

POPULATION = 60  # people, few enough for counts near 0 to matter
INITIAL_CASE_COUNT = 3  # people
DAY_COUNT = 15  # enough for most outbreaks to peak
RANKED_NAMES = ["beta", "gamma", "rho", "final_size"]


def build_sir() -> pm.Model:
    """Build a chain-binomial SIR in which a fraction `rho` of the infections is reported."""
    with pm.Model() as model:
        data = pm.Data("data", np.zeros(DAY_COUNT, int))
        beta, gamma = pm.LogNormal("beta", -0.4, 0.4), pm.LogNormal("gamma", -1.3, 0.3)
        rho = pm.Beta("rho", 6, 4)

        def advance_state(susceptible: pt.TensorVariable, infectious: pt.TensorVariable) -> dict:
            new = pm.Binomial("new", susceptible, -pt.expm1(-beta * infectious / POPULATION))
            recovered = pm.Binomial("recovered", infectious, -pt.expm1(-gamma))
            pm.Binomial("y", new, rho, observed=data)
            return {"susceptible": susceptible - new, "infectious": infectious + new - recovered}

        init = {"susceptible": POPULATION - INITIAL_CASE_COUNT, "infectious": INITIAL_CASE_COUNT}
        pm.Deterministic(
            "final_size", vb.MarkovProcess(advance_state, init, steps=DAY_COUNT)["new"].sum()
        )
    return model


def main() -> None:
    """Print the ranks of the true values in each fit, and each variable's uniformity test."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fits", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    model, rng = build_sir(), np.random.default_rng(arguments.seed)
    step, variables = vb.TAHMC(model=model), [model[name] for name in [*RANKED_NAMES, "y"]]
    counts = np.zeros((len(RANKED_NAMES), BIN_COUNT), int)
    for _ in range(arguments.fits):
        *truths, data = pm.draw(variables, random_seed=rng, mode="FAST_COMPILE")
        pm.set_data({"data": data}, model=model)
        posterior = pm.sample(
            KEPT_DRAW_COUNT * THINNING, step=step, model=model, chains=1,
            random_seed=int(rng.integers(2**31)), quiet=True, compute_convergence_checks=False,
        )["posterior"]  # fmt: skip
        ranks = []
        for index, (name, truth) in enumerate(zip(RANKED_NAMES, truths, strict=True)):
            draws = posterior[name].values[0, ::THINNING]
            ranks.append(int(rng.integers((draws < truth).sum(), (draws <= truth).sum() + 1)))
            counts[index, ranks[-1] * BIN_COUNT // (KEPT_DRAW_COUNT + 1)] += 1
        print(f"{data.sum()} reports, ranks {ranks}", flush=True)
    for name, histogram in zip(RANKED_NAMES, counts, strict=True):
        print(name, histogram, f"p = {stats.chisquare(histogram).pvalue:.2g}")


if __name__ == "__main__":
    main()
