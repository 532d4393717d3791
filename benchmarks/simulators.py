"""Count the calls of black-box likelihoods, with the evidence, for TAHMC and two nested samplers.

Install the nested samplers separately: `pip install nautilus-sampler pocomc`.
They run to an ESS of 4,000.
"""

import argparse
import logging
import time
import warnings
from typing import Any

import arviz as az
import numpy as np
import pymc as pm

import pymc_vb as vb
from benchmarks.targets.simulators import TARGETS, Simulator
from benchmarks.targets.target import Target, get_target_name

_TARGET_ESS = 4000  # at which the nested samplers stop
_MIN_LOG_LIKELIHOOD = -1e100  # replaces NaN, which nautilus does not accept


def run_step_method(step: Any, target: Target, seed: int) -> dict[str, float]:
    """Sample in this process, so that every call is counted."""
    with target.model:
        idata = pm.sample(step=step(), chains=4, cores=1, random_seed=seed, quiet=True)
        x, trusted = idata.posterior["x"].values, vb.diagnose(idata).trusted
        row = {"evidence": vb.log_evidence(idata)["log_evidence"].item()} if trusted else {}
    ess = min(az.ess(x).min(), az.ess(x, method="tail", prob=(0.05, 0.95)).min())
    return row | {"ess": ess, "trusted": trusted} | target.compute_errors({"x": x})


def run_nautilus(simulator: Simulator, seed: int) -> dict[str, float]:
    """Run importance nested sampling (Lange, 2023)."""
    import nautilus

    priors = simulator.build_priors()
    sampler = nautilus.Sampler(
        lambda u: np.column_stack([p.ppf(v) for p, v in zip(priors, u.T, strict=True)]),
        lambda rows: np.nan_to_num(
            [simulator(x) for x in rows], nan=_MIN_LOG_LIKELIHOOD, neginf=_MIN_LOG_LIKELIHOOD
        ),
        n_dim=len(priors),
        vectorized=True,
        seed=seed,
    )
    sampler.run(n_eff=_TARGET_ESS)
    return {"evidence": sampler.log_z, "ess": sampler.n_eff}


def run_pocomc(simulator: Simulator, seed: int) -> dict[str, float]:
    """Run preconditioned Monte Carlo (Karamanis and others, 2022)."""
    import pocomc

    sampler = pocomc.Sampler(
        pocomc.Prior(simulator.build_priors()),
        lambda x: float(np.nan_to_num(simulator(x), nan=-np.inf, neginf=-np.inf)),
        random_state=seed,
    )
    sampler.run(n_total=_TARGET_ESS, progress=False)
    weights = sampler.posterior()[1]
    return {"evidence": sampler.evidence()[0], "ess": weights.sum() ** 2 / (weights @ weights)}


SAMPLERS = {
    "tahmc": lambda simulator, target, seed: run_step_method(vb.TAHMC, target, seed),
    "umid": lambda simulator, target, seed: run_step_method(vb.UMIDMetropolis, target, seed),
    "nautilus": lambda simulator, target, seed: run_nautilus(simulator, seed),
    "pocomc": lambda simulator, target, seed: run_pocomc(simulator, seed),
}


def main() -> None:
    """Print a line for each run as it ends."""
    builders = {get_target_name(build): build for build in TARGETS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", choices=builders, metavar="NAME")
    parser.add_argument("--samplers", nargs="+", choices=SAMPLERS, default=["tahmc"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for name in arguments.targets or builders:
        simulator, target = builders[name]()
        for sampler, seed in ((s, seed) for s in arguments.samplers for seed in arguments.seeds):
            simulator.calls, start = 0, time.perf_counter()
            row = SAMPLERS[sampler](simulator, target, seed)
            row["evidence_error"] = row.pop("evidence", np.nan) - target.log_evidence
            row |= {
                "ess_per_call": row["ess"] / simulator.calls,
                "seconds": time.perf_counter() - start,
            }
            formatted = "  ".join(f"{key} {value:.4g}" for key, value in row.items())
            print(
                f"{name:10} seed {seed} {sampler:9} calls {simulator.calls}  {formatted}",
                flush=True,
            )


if __name__ == "__main__":
    main()
