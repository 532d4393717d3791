"""Which orbital period explains the velocities of K2-24? NUTS and TAHMC, against the truth."""

import argparse
import time
from pathlib import Path

import numpy as np
import pymc as pm

import pymc_vb as vb
from benchmarks.targets import radial_velocity
from notebooks import orbit_checks, orbit_plots

PERIOD_BIN_EDGES = [2, 3, 5, 13, 17, 28, 100]  # days


def sample_log_period(model: pm.Model, name: str, seed: int) -> np.ndarray:
    """Return draws of the log period from the sampler `name`, at its default settings."""
    with model:
        start = time.perf_counter()
        step = vb.TAHMC() if name == "TAHMC" else None
        idata = pm.sample(step=step, chains=4, random_seed=seed)
    print(f"{name} took {time.perf_counter() - start:.1f} s, with any compiling.")
    return idata.posterior["log_period"].values.ravel()


def main() -> None:
    """Fit, print the table and save the plot."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("k2_24.png"), help="where to save it")
    arguments = parser.parse_args()

    data = radial_velocity.load_k2_24()
    model = radial_velocity.build_orbit_model(data)
    draws = {name: sample_log_period(model, name, arguments.seed) for name in ("NUTS", "TAHMC")}
    exact = radial_velocity.compute_log_period_density(data)

    table = orbit_checks.tabulate_period_probabilities(draws, *exact, PERIOD_BIN_EDGES)
    print(f"\nProbability of each orbital period\n{table.to_string(float_format='%.3f')}")
    orbit_plots.plot_periods(draws, *exact).savefig(arguments.plot, dpi=130)
    print(f"\nSaved {arguments.plot}")


if __name__ == "__main__":
    main()
