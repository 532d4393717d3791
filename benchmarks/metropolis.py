"""UMIDMetropolis against PyMC's gradient-free samplers, and the overhead of Lazy on a NUTS draw.

Run as ``python -m benchmarks.metropolis [MODEL | lazy ...] [--long] [--seeds N] [--first-seed N]``.
Times are process CPU time on one core, with warm compile caches.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import arviz as az
import numpy as np
import pymc as pm
from threadpoolctl import threadpool_limits

from benchmarks.metropolis_models import (
    MODELS,
    ReferenceModel,
    build_banana,
    build_hierarchy,
    build_regression,
)
from benchmarks.targets.target import get_target_name
from pymc_vb.steps import Lazy, UMIDMetropolis

# Each with the lengths of a long run. A default run is too short to tune some of them, and for
# the fastest it is mostly the fixed cost of building the step and of pm.sample.
SAMPLERS: dict[str, tuple[Callable[[], Any], dict[str, int]]] = {
    "UMIDMetropolis": (UMIDMetropolis, {"draws": 4000}),
    "Metropolis": (pm.Metropolis, {"tune": 1000, "draws": 4000}),
    "Slice": (pm.Slice, {"tune": 200, "draws": 4000}),
    "DEMetropolisZ": (pm.DEMetropolisZ, {"tune": 10_000, "draws": 20_000}),
}
_QUIET_OPTIONS = {
    "cores": 1,
    "progressbar": False,
    "quiet": True,
    "compute_convergence_checks": False,
}


class Result(NamedTuple):
    """The minimum bulk ESS per second, and the maximum errors in units of the true sd."""

    rate: float
    mean_error: float
    sd_error: float


def measure_sampler(reference: ReferenceModel, sampler: str, seed: int, long_run: bool) -> Result:
    """Time building the step, warm-up, sampling and conversion, and score the draws."""
    make_step, lengths = SAMPLERS[sampler]
    lengths = lengths if long_run else {}
    with reference.model:
        pm.sample(step=make_step(), tune=5, draw_count=5, chains=1, **_QUIET_OPTIONS)
        start = time.process_time()
        idata = pm.sample(step=make_step(), chains=2, random_seed=seed, **lengths, **_QUIET_OPTIONS)
        seconds = time.process_time() - start
    ess = min(float(values.min()) for values in az.ess(idata).values())
    draws = {name: idata.posterior[name].values for name in reference.moments}
    return Result(
        ess / seconds,
        max(
            np.abs((draws[k].mean((0, 1)) - m) / sd).max()
            for k, (m, sd) in reference.moments.items()
        ),
        max(
            np.abs(draws[k].std((0, 1)) / sd - 1).max() for k, (_, sd) in reference.moments.items()
        ),
    )


def compare_samplers(
    builders: list[Callable[[np.random.Generator], ReferenceModel]], seeds: range, long_run: bool
) -> None:
    """Print median rates over `seeds`, the speedup over the best baseline, and maximum errors."""
    print(
        "| Model | Dimensions |", " | ".join(SAMPLERS), "| Speedup (minimum) | Errors: mean, sd |"
    )
    print("|---" * (len(SAMPLERS) + 4) + "|")
    speedups = []
    for build in builders:
        runs = []
        for seed in seeds:
            reference = build(np.random.default_rng(seed))
            runs.append(
                [measure_sampler(reference, sampler, seed, long_run) for sampler in SAMPLERS]
            )
        rates, mean_errors, sd_errors = np.transpose(runs)
        speedup = rates[0] / rates[1:].max(0)
        speedups.append(np.median(speedup))
        size = sum(value.size for value in reference.model.initial_point().values())
        print(
            f"| `{get_target_name(build)}` | {size} |",
            " | ".join(f"{rate:,.1f}" for rate in np.median(rates, axis=1)),
            f"| {speedups[-1]:.1f} ({speedup.min():.1f}) |",
            f"{mean_errors[0].max():.2f}, {sd_errors[0].max():.2f} |",
            flush=True,
        )
    print(f"\nGeometric mean of the leads: {np.exp(np.mean(np.log(speedups))):.1f}\n")


def measure_lazy_overhead(reference: ReferenceModel, seed: int) -> tuple[float, float]:
    """Return the microseconds of a tuned NUTS draw, and those that `Lazy(a=0)` adds to it.

    The two steps make the same trajectories from the same seed, in alternate blocks.
    """
    with reference.model:
        # Both are tuned through a wrapper, so that their generators are seeded alike.
        steps = [Lazy(pm.NUTS(), a=0) for _ in range(2)]
    points, seconds = [], np.zeros((40, 2))
    for step in steps:
        step.setup_chain(np.random.default_rng(seed), 500, 2000)
        point = reference.model.initial_point()
        for _ in range(500):
            point = step.step(point)[0]
        step.stop_tuning()
        points.append(point)
    for block in seconds:
        for i, step in enumerate((steps[0].steps[0], steps[1])):
            start = time.process_time()
            for _ in range(50):
                points[i] = step.step(points[i])[0]
            block[i] = (time.process_time() - start) / 50
    return 1e6 * np.median(seconds[:, 0]), 1e6 * np.median(seconds[:, 1] - seconds[:, 0])


def main() -> None:
    """Print the tables that the command line selects."""
    builders = {get_target_name(build): build for build in MODELS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=[*builders, "lazy"], metavar="NAME")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=1)
    parser.add_argument("--long", action="store_true", help="run longer than pm.sample's default")
    options = parser.parse_args()
    names = options.names or [*builders, "lazy"]
    # PyMC's samplers overflow as they tune, and warn of each Op that runs in Python.
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        if selected := [builders[name] for name in names if name != "lazy"]:
            seeds = range(options.first_seed, options.first_seed + options.seeds)
            compare_samplers(selected, seeds, options.long)
        if "lazy" in names:
            print("| Model | NUTS draw, µs | Added by Lazy, µs | Share |\n|---|---|---|---|")
            for build in (build_banana, build_hierarchy, build_regression):
                reference = build(np.random.default_rng(options.first_seed))
                draw_time, overhead = measure_lazy_overhead(reference, options.first_seed)
                print(
                    f"| `{get_target_name(build)}` | {draw_time:.0f} | {overhead:.1f} | "
                    f"{overhead / draw_time:.1%} |"
                )


if __name__ == "__main__":
    main()
