"""CPU time of the post-processing functions, against ``az.summary`` of the same run.

Run as ``python -m benchmarks.time_after_fit [GROUPS ...]``. The model has a mixture of two
components and an effect for each group, and its two modes differ in the sign of one parameter.
"""

import argparse
import io
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import xarray as xr

import pymc_vb as vb
from benchmarks.time_diagnostics import measure_cpu_seconds

GROUP_COUNTS = (7, 19_997)  # and three other parameters
CHAIN_COUNT = 4
DRAW_COUNT = 250  # per chain, which bounds the memory of the largest model
SAMPLE_OPTIONS = {"cores": 1, "random_seed": 1, "quiet": True, "compute_convergence_checks": False}


def build_model(group_count: int) -> pm.Model:
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        means = pm.Normal("means", 1, 5, shape=2)
        pm.NormalMixture("y", [0.5, 0.5], means, 1, observed=rng.normal(np.arange(40) % 2 * 6))
        pm.Normal("square", pm.Normal("x", 1, 2) ** 2, 0.5, observed=9.0)
        pm.Normal(
            "z", pm.Normal("effect", shape=group_count), observed=rng.normal(0, 2**0.5, group_count)
        )
    return model


def render_plot(plot: Callable, idata: xr.DataTree) -> None:
    figure = plot(idata, backend="matplotlib").viz["figure"].item()
    figure.savefig(io.BytesIO())
    plt.close(figure)


def time_functions(group_count: int) -> None:
    model, start = build_model(group_count), time.process_time()
    idata = pm.sample(
        DRAW_COUNT, step=vb.TAHMC(model=model), chains=CHAIN_COUNT, model=model, **SAMPLE_OPTIONS
    )
    print(f"{group_count + 3:,} parameters, {vb.modes(idata).sizes['mode']} modes")
    print(f"  {'pm.sample':<18}{time.process_time() - start:8.3f} s", flush=True)
    calls: dict[str, Callable[[], Any]] = {
        "az.summary": partial(az.summary, idata),
        "mode_labels": partial(vb.mode_labels, idata),
        "select_mode": partial(vb.select_mode, idata, 0),
        "modes": lambda: repr(vb.modes(idata)),
        "plot_modes": partial(render_plot, vb.plot_modes, idata),
        "plot_mode_pairs": partial(render_plot, vb.plot_mode_pairs, idata),
        "relabel": partial(vb.relabel, idata, model=model),
        "extend": partial(vb.extend, idata, DRAW_COUNT, model=model, **SAMPLE_OPTIONS),
        "compare_evidence": partial(vb.compare_evidence, dict.fromkeys("ab", (idata, model))),
    }
    for name, call in calls.items():
        print(f"  {name:<18}{measure_cpu_seconds(call):8.3f} s", flush=True)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", type=int, default=GROUP_COUNTS)
    for group_count in parser.parse_args().groups:
        time_functions(group_count)
