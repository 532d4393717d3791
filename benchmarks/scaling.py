"""TAHMC's time as a function of the problem size, and the time of its other interfaces."""

import logging
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
from distributed import Client, LocalCluster

import pymc_vb as vb
from benchmarks.targets import multimodal

OPTIONS = {"chains": 4, "random_seed": 0, "compute_convergence_checks": False}


def build_grouped_regression(group_count: int, row_count: int) -> pm.Model:
    """Build a regression with five slopes, and an intercept for each of `group_count` groups."""
    rng = np.random.default_rng(0)
    x, group = rng.normal(size=(row_count, 5)), rng.integers(group_count, size=row_count)
    y = rng.normal(x.sum(1) + rng.normal(size=group_count)[group])
    with pm.Model() as model:
        level = pm.Normal("level", 0, pm.HalfNormal("spread"), shape=group_count)
        mean = level[group] + x @ pm.Normal("beta", shape=5)
        pm.Normal("y", mean, pm.HalfNormal("sd"), observed=y)
    return model


def sample_tahmc(model: pm.Model, draw_count: int = 1000, **options: Any) -> Any:
    """Build a step and run it on two cores."""
    step = vb.TAHMC(model=model, **options)
    return pm.sample(draw_count, step=step, model=model, cores=2, quiet=True, **OPTIONS)


def time_call(label: str, function: Callable[[], Any]) -> Any:
    """Call `function`, print its elapsed time after `label`, and return its result."""
    start = time.perf_counter()
    result = function()
    print(f"{label:52}{time.perf_counter() - start:7.2f} s", flush=True)
    return result


def main() -> None:
    """Time each case once, with warm caches."""
    logging.disable(logging.WARNING)
    for group_count, row_count, draw_count in [
        (100, 2000, 1000),
        (100, 2000, 10_000),
        (100, 20_000, 1000),
        (1000, 20_000, 1000),
    ]:
        model = build_grouped_regression(group_count, row_count)
        sample_tahmc(model, 10, scouts=1)
        time_call(
            f"{group_count} groups, {row_count} rows, {draw_count} draws",
            lambda m=model, n=draw_count: sample_tahmc(m, n),
        )

    model = multimodal.build_k2_24_period(0).model
    sample_tahmc(model, 10)
    idata = time_call("K2-24", lambda: sample_tahmc(model))
    time_call(
        "  from a warm start, with no search",
        lambda: sample_tahmc(model, warm_start=idata, scouts=0),
    )
    for function in (vb.modes, vb.diagnose, vb.plot_modes, vb.plot_ladder):
        function(idata)
        time_call(f"  {function.__name__}", lambda f=function: f(idata))
    time_call("  log_evidence", lambda: vb.log_evidence(idata, model=model))
    cluster_options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "silence_logs": logging.ERROR,
    }
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **cluster_options) as cluster,
        Client(cluster) as client,
    ):
        for state in ("new", "warm"):
            time_call(
                f"  on two {state} Dask workers",
                lambda: vb.sample_distributed(client, model=model, quiet=True, **OPTIONS),
            )

    for module in ("pymc", "pymc_vb"):
        command = [sys.executable, "-c", f"import {module}"]
        time_call(f"import {module}", lambda c=command: subprocess.run(c, check=True))


if __name__ == "__main__":
    main()
