"""CPU time and memory of the diagnostics, their plots and the finite-chain tools.

Run as ``python -m benchmarks.time_diagnostics [diagnostics] [plots] [finite]``.
"""

import argparse
import io
import time
import tracemalloc
from collections.abc import Callable
from functools import partial

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from scipy import sparse

import pymc_vb as vb
from benchmarks.known_chains import simulate_with_ess
from pymc_vb import finite, plots

PARAMETER_COUNTS = (10, 1_000, 20_000)
DIAGNOSTICS = (
    "icc",
    "spectral_gap",
    "asymptotic_variance",
    "geweke",
    "variance_bounding",
    "diagnose",
)


def measure_cpu_seconds(call: Callable[[], object]) -> float:
    """Return the minimum CPU time of up to five runs of `call`, stopping after one second."""
    times: list[float] = []
    while len(times) < 5 and sum(times) < 1:
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return min(times)


def measure_peak_bytes(call: Callable[[], object]) -> int:
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def simulate_posterior(size: int) -> xr.DataTree:
    draws = np.ascontiguousarray(simulate_with_ess(np.random.default_rng(0), 2000, size))
    return az.from_dict({"posterior": {"x": draws}})


def time_diagnostics() -> None:
    for size in PARAMETER_COUNTS:
        data = simulate_posterior(size)
        baseline = measure_cpu_seconds(partial(az.rhat, data)) + measure_cpu_seconds(
            partial(az.ess, data)
        )
        print(f"{size:,} parameters: ArviZ's R-hat and ESS take {baseline:.3g} s", flush=True)
        for name in DIAGNOSTICS:
            call = partial(getattr(vb, name), data)
            ratio, memory = (
                measure_cpu_seconds(call) / baseline,
                measure_peak_bytes(call) / data.nbytes,
            )
            print(f"  {name:<20} {ratio:.2f} × that, {memory:.1f} × the draws' memory", flush=True)


def time_plots() -> None:
    def render_plot(plot: Callable, data: xr.DataTree) -> None:
        figure = plot(data, backend="matplotlib").viz["figure"].item()
        figure.savefig(io.BytesIO())
        plt.close(figure)

    baseline = measure_cpu_seconds(
        partial(render_plot, az.plot_ess_evolution, simulate_posterior(10))
    )
    print(f"az.plot_ess_evolution of 10 parameters takes {baseline:.3g} s")
    for size in PARAMETER_COUNTS[:2]:
        for plot in (plots.plot_icc, plots.plot_spectrum):
            ratio = (
                measure_cpu_seconds(partial(render_plot, plot, simulate_posterior(size))) / baseline
            )
            print(f"  {plot.__name__:<14} {size:>6,} parameters {ratio:.2f} × that", flush=True)


def time_finite() -> None:
    rng = np.random.default_rng(0)
    rows = rng.dirichlet(np.ones(1000), 1000)
    baseline = measure_cpu_seconds(partial(np.linalg.eig, rows))
    print(f"numpy.linalg.eig of 1,000 states takes {baseline:.3g} s")
    line = sparse.diags_array([0.25, 0.25], offsets=[-1, 1], shape=(300, 300))
    chains = {
        "dense, reversible, 1,000": finite.sub_metropolis(rng.random(1000), rows),
        "dense, not reversible, 1,000": rows,
        "300 × 300 lattice": finite.sub_metropolis(np.ones(300**2), sparse.kronsum(line, line)),
        "Example 9, 20,001": finite.example_9(10_000).P2,
    }
    for name, P in chains.items():
        variance = partial(finite.asymptotic_variance, h=rng.random(P.shape[0]))
        functions = {
            "stationary": finite.stationary,
            "gap": finite.spectral_gap,
            "variance": variance,
        }
        ratios = (
            f"{key} {measure_cpu_seconds(partial(f, P)) / baseline:.2f}"
            for key, f in functions.items()
        )
        print(f"  {name:<30}", ", ".join(ratios), "× that", flush=True)


if __name__ == "__main__":
    parts = {"diagnostics": time_diagnostics, "plots": time_plots, "finite": time_finite}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=list(parts), help="all by default")
    for part in parser.parse_args().parts or parts:
        parts[part]()
