"""Error rates of the diagnostics, on chains with known mixing.

Run as ``python -m benchmarks.calibration [TABLE ...] [--seeds N] [--first-seed N]``.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import arviz as az
import numpy as np
import pymc as pm

import pymc_vb as vb
from benchmarks import known_chains as known
from benchmarks import known_kernels
from pymc_vb import finite

type Simulation = Callable[[np.random.Generator], np.ndarray]
type Table = Iterator[tuple[str, ...]]

FAULT_FREE_RUNS: dict[str, Simulation] = {
    **{
        f"Independent, {d:,}": partial(known.simulate_autoregression, rho=0, size=d)
        for d in (1, 500)
    },
    **{
        f"Antithetic (ρ = −0.9), {d:,}": partial(known.simulate_autoregression, rho=-0.9, size=d)
        for d in (1, 50, 5000)
    },
    **{f"ESS 800, {d:,}": partial(known.simulate_with_ess, ess=800, size=d) for d in (1, 50, 5000)},
    "Random-walk Metropolis, 10": partial(known.simulate_random_walk, scale=2.4, size=10),
    "Booleans true 1% of the time, 20": lambda rng: known.simulate_with_ess(rng, 1000, 20) > 2.33,
    "One chain of 4,000 with ESS 800, 10": partial(
        known.simulate_autoregression, rho=2 / 3, size=10, shape=(1, 4000)
    ),
}
FAULTY_BASES = ((4000, 1), (4000, 100), (1333, 1), (800, 1), (800, 100))

# Each chain with its true gap. Those of the random walks come from a fine grid.
GAPS: dict[str, tuple[Simulation, float]] = {
    "Independent, 10 dimensions": (partial(known.simulate_autoregression, rho=0, size=10), 1),
    "AR(0.9)": (partial(known.simulate_autoregression, rho=0.9), 0.1),
    "AR(0.99)": (partial(known.simulate_autoregression, rho=0.99), 0.01),
    "AR(−0.7)": (partial(known.simulate_autoregression, rho=-0.7), 1 - 0.7**2),
    "AR(0.6), lazy with a = 0.5": (
        lambda rng: known.make_lazy(rng, known.simulate_autoregression(rng, 0.6), 0.5),
        0.2,
    ),
    "Gibbs, r = 0.9, one margin": (partial(known.simulate_autoregression, rho=0.9**2), 1 - 0.9**2),
    "Gibbs, r = 0.9, random scan": (partial(known.simulate_random_scan_gibbs, r=0.9), 0.05),
    **{
        f"Random walk, scale {scale}": (
            partial(known.simulate_random_walk, scale=scale),
            known.compute_random_walk_gap(scale),
        )
        for scale in (0.5, 1, 2.4, 5)
    },
    "500 dimensions, one slow off the axes": (
        partial(known.simulate_slow_direction, size=500),
        0.05,
    ),
    "500 dimensions, all at ρ = 0.9": (
        partial(known.simulate_autoregression, rho=0.9, size=500),
        0.1,
    ),
    "Independence sampler, s = 2 (not isolated)": (
        partial(known.simulate_independence_sampler, scale=2),
        0.5,
    ),
    "Example 9, P₂ (not isolated)": (
        partial(known.simulate_example_9, kernel="P2"),
        3 / 4 - 0.5**0.5,
    ),
}

# Each chain with its true Var(x, P).
VARIANCES: dict[str, tuple[Simulation, float]] = {
    **{
        f"AR({rho})": (partial(known.simulate_autoregression, rho=rho), (1 + rho) / (1 - rho))
        for rho in (0, 0.9, -0.9)
    },
    "Noise and a faint AR(0.98)": (
        lambda rng: (
            known.simulate_autoregression(rng, 0) + 0.2 * known.simulate_autoregression(rng, 0.98)
        ),
        1 + 0.2**2 * 99,
    ),
    "Example 9, P₁ (periodic)": (
        partial(known.simulate_example_9, kernel="P1"),
        finite.asymptotic_variance(finite.example_9().P1, finite.example_9().states),
    ),
}

# Each chain that is not variance bounding, and then its repair.
BOUNDING: dict[str, tuple[Simulation, Simulation]] = {
    "Random walk on a Cauchy; Cauchy independence proposal": (
        known.simulate_cauchy_walk,
        known.simulate_cauchy_independence,
    ),
    "Independence sampler, s = 0.5; its UMID mixture": (
        partial(known.simulate_independence_sampler, scale=0.5),
        partial(known.simulate_umid_mixture, scale=0.5),
    ),
    "N(x, x³) on Exp(1); N(x, x²)": (
        partial(known.simulate_power_proposal, b=3),
        partial(known.simulate_power_proposal, b=2),
    ),
    "MALA on exp(−x⁴); drift truncated at 1": (
        partial(known.simulate_langevin, max_drift=np.inf),
        partial(known.simulate_langevin, max_drift=1),
    ),
}


def simulate_runs(simulate: Simulation, seeds: range) -> Iterator[np.ndarray]:
    return (simulate(np.random.default_rng(seed)) for seed in seeds)


def passes_arviz_checks(draws: np.ndarray) -> bool:
    """Return whether R-hat ≤ 1.01 and bulk ESS ≥ 400 for every parameter of `draws`."""
    blocks = np.array_split(draws.astype(float), -(-draws.shape[2] // 50), axis=2)
    return all(
        (len(block) == 1 or (az.rhat(block) <= 1.01).all()) and (az.ess(block) >= 400).all()
        for block in blocks
    )


def compute_pass_rates(simulate: Simulation, seeds: range) -> np.ndarray:
    """Return the fractions of runs that pass the ICC, and ArviZ's checks."""
    return np.mean(
        [(vb.icc(x)["converged"], passes_arviz_checks(x)) for x in simulate_runs(simulate, seeds)],
        0,
    )


def tabulate_fault_free_runs(seeds: range) -> Table:
    yield "Stationary run, parameters", "ICC passes", "ArviZ passes"
    for name, simulate in FAULT_FREE_RUNS.items():
        yield name, *(f"{rate:.0%}" for rate in compute_pass_rates(simulate, seeds))


def tabulate_faulty_runs(seeds: range) -> Table:
    yield (
        "Fault: ICC fails (ArviZ fails)",
        *(f"ESS {ess:,}, 1 of {size}" for ess, size in FAULTY_BASES),
    )

    def format_cell(simulate: Simulation) -> str:
        return "{:.0%} ({:.0%})".format(*(1 - compute_pass_rates(simulate, seeds)))

    for fault in known.FAULTS:
        yield (
            fault,
            *(
                format_cell(partial(known.simulate_faulty_chains, fault=fault, ess=e, size=d))
                for e, d in FAULTY_BASES
            ),
        )


def tabulate_gaps(seeds: range) -> Table:
    yield (
        "Chain",
        "True gap",
        "Median / truth",
        "90% interval covers",
        '`"autocorrelation"`',
        "From ArviZ's least ESS",
    )
    for name, (simulate, truth) in GAPS.items():
        rows = []
        for draws in simulate_runs(simulate, seeds):
            result = vb.spectral_gap(draws)
            autocorrelation_gap = vb.spectral_gap(draws, method="autocorrelation")["gap"]
            from_ess = 2 / (1 + draws[..., 0].size / az.ess(draws).min())
            rows.append(
                (
                    result["gap"],
                    autocorrelation_gap,
                    from_ess,
                    result["gap_lower"] <= truth <= result["gap_upper"],
                )
            )
        ritz, *others = (f"{ratio:.2f}" for ratio in np.median(rows, axis=0)[:3] / truth)
        yield name, f"{truth:.3g}", ritz, f"{np.mean(rows, axis=0)[3]:.0%}", *others


def tabulate_variances(seeds: range) -> Table:
    yield (
        "Chain",
        "True Var(x, P)",
        "Estimate / truth",
        "From ArviZ's MCSE",
        "Geweke scores beyond ±1.96",
    )
    for name, (simulate, truth) in VARIANCES.items():
        draws = np.concatenate(list(simulate_runs(simulate, seeds)), axis=2).astype(float)
        ratios = (vb.asymptotic_variance(draws)["x"], az.mcse(draws) ** 2 * draws[..., 0].size)
        quantiles = (np.quantile(ratio / truth, [0.5, 0.05, 0.95]) for ratio in ratios)
        rejection_rate = (np.abs(vb.geweke(draws)["x"].values) > 1.96).mean()
        yield (
            name,
            f"{truth:.3g}",
            *("{:.2f} ({:.2f} to {:.2f})".format(*levels) for levels in quantiles),
            f"{rejection_rate:.0%}",
        )


def tabulate_bounding_flags(seeds: range) -> Table:
    yield "Chain; its repair", "Chain flagged", "Repair flagged"
    for name, pair in BOUNDING.items():
        flags = (
            [vb.variance_bounding(x)["evidence_against"] for x in simulate_runs(f, seeds)]
            for f in pair
        )
        yield name, *(f"{np.mean(run_flags):.0%}" for run_flags in flags)


def tabulate_probe_flags(seeds: range) -> Table:
    yield "Step; its repair", "Step flagged", "Repair flagged", "From draws alone: step", "Repair"
    for name, build in known_kernels.PAIRS.items():
        with pm.Model() as model:
            pair = build()
        flags = np.zeros((2, 2, len(seeds)))
        for (i, step), (j, seed) in product(enumerate(pair), enumerate(seeds)):
            idata = known_kernels.sample_with_step(step, model, seed)
            for k, probed_step in enumerate((step, None)):
                flags[k, i, j] = vb.variance_bounding(idata, step=probed_step)["evidence_against"]
        yield name, *(f"{rate:.0%}" for rate in flags.mean(2).ravel())


TABLES = {
    "healthy": tabulate_fault_free_runs,
    "faulty": tabulate_faulty_runs,
    "gap": tabulate_gaps,
    "variance": tabulate_variances,
    "bounding": tabulate_bounding_flags,
    "probing": tabulate_probe_flags,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", choices=list(TABLES), help="all by default")
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    for name in options.tables or TABLES:
        for index, row in enumerate(TABLES[name](seeds)):
            print("|", " | ".join(row), "|", flush=True)
            if index == 0:
                print("|---" * len(row) + "|")
        print()


if __name__ == "__main__":
    # ArviZ divides by zero on a frozen chain.
    with np.errstate(divide="ignore", invalid="ignore"):
        main()
