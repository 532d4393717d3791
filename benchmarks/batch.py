"""The speed of `sample_batch` against a `pm.sample` loop and nutpie, and its memory growth."""

import argparse
import gc
import logging
import tempfile
import time
from collections.abc import Callable, Iterable
from typing import Any

import arviz_stats
import numpy as np
import pymc as pm
import pytensor.tensor as pt

import pymc_vb as vb

GENERATION_PMF = np.array([0.1, 0.25, 0.3, 0.2, 0.1, 0.05])  # by days of lag, from 1
WEEK_COUNT = 12
CHAIN_COUNT = 4
WEEKS, WEEKDAYS = np.divmod(np.arange(7 * WEEK_COUNT), 7)

type Datasets = dict[str, dict[str, np.ndarray]]


def simulate_region(seed: int) -> dict[str, np.ndarray]:
    """Return daily cases, and the infection pressure from the cases before each day."""
    rng = np.random.default_rng(seed)
    log_r = rng.normal(0.05, 0.1) + np.cumsum(rng.normal(0, 0.05, WEEK_COUNT))
    cases, pressures = [rng.integers(20, 200)] * GENERATION_PMF.size, []
    for rate in np.exp(log_r[WEEKS] + rng.normal(0, 0.1, 7)[WEEKDAYS]):
        pressures.append(0.5 + GENERATION_PMF @ cases[: -GENERATION_PMF.size - 1 : -1])
        cases.append(rng.negative_binomial(30, 30 / (30 + rate * pressures[-1])))
    return {"pressure": np.array(pressures), "reported": np.array(cases[GENERATION_PMF.size :])}


def build_renewal_model() -> pm.Model:
    """Build the renewal equation with a weekly random walk in log R, and weekday effects."""
    with pm.Model() as model:
        data = {name: pm.Data(name, values) for name, values in simulate_region(0).items()}
        steps = pm.HalfNormal("step", 0.2) * pm.Normal("z", shape=WEEK_COUNT)
        log_r = pm.Deterministic("log_r", pm.Normal("start", 0, 0.5) + pt.cumsum(steps))
        weekday = pm.ZeroSumNormal("weekday", 0.3, shape=7)
        mean = pt.exp(log_r[WEEKS] + weekday[WEEKDAYS]) * data["pressure"]
        pm.NegativeBinomial("cases", mean, pm.Gamma("alpha", 2, 0.1), observed=data["reported"])
    return model


def run_batch(datasets: Datasets, cores: int) -> Iterable[Any]:
    """Fit and diagnose each region with `sample_batch`."""
    batch = vb.sample_batch(datasets, build_renewal_model(), cores=cores, random_seed=0, quiet=True)
    return [batch[name] for name in datasets]


def run_loop(datasets: Datasets, cores: int) -> Iterable[Any]:
    """Fit and diagnose each region with a new step."""
    runs = []
    with build_renewal_model():
        for seed, dataset in enumerate(datasets.values()):
            pm.set_data(dataset)
            options = {"chains": CHAIN_COUNT, "cores": cores, "random_seed": seed, "quiet": True}
            runs.append(pm.sample(step=vb.TAHMC(), **options))
            vb.diagnose(runs[-1])
    return runs


def run_nutpie(datasets: Datasets, cores: int) -> Iterable[Any]:
    """Compile once with nutpie, and fit each region with no diagnostics."""
    import nutpie

    compiled = nutpie.compile_pymc_model(build_renewal_model())
    options = {"chains": CHAIN_COUNT, "cores": cores, "progress_bar": False}
    return [
        nutpie.sample(compiled.with_data(**dataset), seed=seed, **options)
        for seed, dataset in enumerate(datasets.values())
    ]


RUNNERS: dict[str, Callable[[Datasets, int], Iterable[Any]]] = {
    "sample_batch": run_batch,
    "loop": run_loop,
    "nutpie": run_nutpie,
}


def compute_min_ess(run: Any) -> float:
    """Return the minimum bulk or tail ESS of the model's variables."""
    posterior = run["posterior"].to_dataset()[["step", "z", "start", "weekday", "alpha", "log_r"]]
    results = (
        arviz_stats.ess(posterior),
        arviz_stats.ess(posterior, method="tail", prob=(0.05, 0.95)),
    )
    return min(float(variable.min()) for result in results for variable in result.values())


def compare_speed(datasets: Datasets, cores: int) -> None:
    """Print each runner's time, with compilation from warm caches, and its ESS."""
    print("| Runner | Seconds | Mean least ESS | ESS per second |\n|---|---|---|---|")
    for label, runner in RUNNERS.items():
        runner(dict(list(datasets.items())[:1]), cores)  # warms the compile caches
        start = time.perf_counter()
        runs = runner(datasets, cores)
        seconds, ess = time.perf_counter() - start, np.array(list(map(compute_min_ess, runs)))
        print(f"| {label} | {seconds:.1f} | {ess.mean():,.0f} | {ess.sum() / seconds:,.0f} |")


def measure_memory(datasets: Datasets) -> None:
    """Print the increase in this process's memory as it runs and saves all the fits."""
    import psutil

    model, sizes = build_renewal_model(), []
    for subset in (dict(list(datasets.items())[:1]), datasets):
        with tempfile.TemporaryDirectory() as directory:
            batch = vb.sample_batch(subset, model, cores=1, directory=directory, quiet=True)
        gc.collect()
        sizes.append(psutil.Process().memory_info().rss / 1e6)
    print(f"{len(batch)} fits grew the process from {sizes[0]:.0f} MB to {sizes[1]:.0f} MB.")


def main() -> None:
    """Run the measurement that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=["speed", "memory"])
    parser.add_argument("--regions", type=int, help="by default 50 for speed and 500 for memory")
    parser.add_argument("--cores", type=int, default=2, help="for speed")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    is_speed = arguments.measurement == "speed"
    region_count = arguments.regions or (50 if is_speed else 500)
    datasets = {f"region {seed}": simulate_region(seed) for seed in range(region_count)}
    if is_speed:
        compare_speed(datasets, arguments.cores)
    else:
        measure_memory(datasets)


if __name__ == "__main__":
    main()
