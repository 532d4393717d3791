"""Compare samplers at their defaults: 4 chains of 1,000 draws on 2 cores.

Each run has a new process, after a short one that fills the compilers' caches. The elapsed time
covers building the step, compiling, searching, tuning and drawing.
`start_up` is the part of it that the sampler does not count as its sampling time.
"""

import argparse
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm

import pymc_vb as vb
from benchmarks.targets import (
    awkward,
    curved,
    elusive,
    fields,
    heavy,
    held_out,
    latent,
    multimodal,
    ordinary,
    practice,
    real,
)
from benchmarks.targets.target import get_target_name

SUITES = {
    "small": ordinary.SMALL,
    "large": ordinary.LARGE,
    "real": real.TARGETS,
    "heavy": heavy.TUNED_ON,
    "profiled": heavy.PROFILED,
    "held-out": held_out.TARGETS,
    "fields": fields.TARGETS,
    "curved": curved.TARGETS,
    "forms": curved.FORMS,
    "multimodal": multimodal.TARGETS,
    "practice": practice.TARGETS,
    "elusive": elusive.TARGETS,
    "awkward": awkward.TARGETS,
    "latent": latent.TARGETS,
    "summed": latent.SUMMED,
}
TARGETS = {get_target_name(build): build for suite in SUITES.values() for build in suite}
SAMPLERS = {
    "tahmc": lambda: {"step": vb.TAHMC()},
    "nutpie": lambda: {"nuts_sampler": "nutpie"},
    "nutpie-lowrank": lambda: {"nuts_sampler": "nutpie", "nuts": {"adaptation": "low_rank"}},
    "pymc": lambda: {"nuts_sampler": "pymc"},
    "hmc": lambda: {"step": pm.HamiltonianMC()},
    "mala": lambda: {"step": vb.Langevin(truncate=False, transitions=1)},
    "smc": dict,
}


def warm_caches(name: str, samplers: list[str], seed: int) -> None:
    """Compile each sampler's code for the model, by a run of a few draws."""
    options = {"chains": 1, "cores": 1, "quiet": True, "compute_convergence_checks": False}
    for sampler in samplers:
        with TARGETS[name](seed).model:
            if sampler == "smc":
                pm.sample_smc(50, chains=1, progressbar=False, compute_convergence_checks=False)
            else:
                selected = (
                    {"step": vb.TAHMC(scouts=4)} if sampler == "tahmc" else SAMPLERS[sampler]()
                )
                pm.sample(2, tune=5, **options, **selected)


def run_in_process(name: str, sampler: str, seed: int) -> dict[str, Any]:
    """Time one run in this process, and score its draws."""
    target = TARGETS[name](seed)
    options = {"chains": 4, "cores": 2, "random_seed": seed, "progressbar": False}
    options["compute_convergence_checks"] = False
    with target.model:
        start = time.perf_counter()
        if sampler == "smc":
            idata = pm.sample_smc(2000, **options)
        else:
            idata = pm.sample(discard_tuned_samples=False, **options, **SAMPLERS[sampler]())
        row = {"seconds": time.perf_counter() - start}
    draws = {name: values.values for name, values in idata.posterior.items()}
    free_names = [rv.name for rv in target.model.free_RVs]
    flat_draws = np.concatenate(
        [draws[name].reshape(*draws[name].shape[:2], -1) for name in free_names], 2
    )
    row |= target.compute_errors(draws) | {
        "mean": flat_draws.mean((0, 1)).tolist(),
        "sd": flat_draws.std((0, 1)).tolist(),
    }
    if sampler == "tahmc":
        row["trusted"] = vb.diagnose(idata).trusted
    if row.get("trusted") and target.log_evidence is not None:
        evidence = vb.log_evidence(idata, model=target.model)
        row["evidence_error"] = evidence["log_evidence"].item() - target.log_evidence
        row["evidence_se"] = evidence["se"].item()
    if sampler != "smc":  # its particles have no order, and so no ESS
        ess_values = (
            az.ess(1.0 * flat_draws),
            az.ess(1.0 * flat_draws, method="tail", prob=(0.05, 0.95)),
        )
        row["ess"] = float(np.nanmin(ess_values))
        row["start_up"] = row["seconds"] - idata.posterior.attrs["sampling_time"]
        for stat_name in {"n_evals", "n_steps"} & set(idata.sample_stats):
            evals = idata.sample_stats[stat_name].sum() + idata.warmup_sample_stats[stat_name].sum()
            row["evals"] = max(row.get("evals", 0), int(evals))
    return row


def _build_worker_command(name: str, samplers: list[str], seed: int, job: str) -> list[str]:
    options = ["--samplers", *samplers, "--seeds", str(seed), "--worker", job]
    return [sys.executable, "-m", __spec__.name, name, *options]


def run_in_subprocess(
    name: str, sampler: str, seed: int, cold: bool, timeout: float
) -> dict[str, Any]:
    """Time one run in a new process, which is killed after `timeout` seconds."""
    with tempfile.TemporaryDirectory() as cache_directory:
        # Otherwise nutpie's chains contend for the cores.
        one_thread = dict.fromkeys(["OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
        empty_caches = {
            "NUMBA_CACHE_DIR": cache_directory,
            "PYTENSOR_FLAGS": f"base_compiledir={cache_directory}",
        }
        process = subprocess.Popen(
            _build_worker_command(name, [sampler], seed, "timed"),
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | one_thread | (empty_caches if cold else {}),
            start_new_session=True,
        )
        try:
            output = process.communicate(timeout=timeout)[0]
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as reason:
            os.killpg(process.pid, signal.SIGKILL)  # its workers too
            if isinstance(reason, KeyboardInterrupt):
                raise
            return {"note": f"stopped at {timeout:.0f} s"}
    return {"note": "failed"} if process.returncode else json.loads(output.splitlines()[-1])


def compute_speedups(runs: pd.DataFrame) -> pd.DataFrame:
    """Return the first sampler's ESS per second over the others' maximum, by target and seed."""
    rates = runs.assign(rate=runs.ess / runs.seconds).pivot(
        index=["target", "seed"], columns="sampler", values="rate"
    )
    first_rates = rates.pop(runs.sampler.iloc[0])
    return (first_rates / rates.max(axis=1)).unstack("seed").reindex(runs.target.unique())


def main() -> None:
    """Print a line for each run as it ends, then the ratios."""
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*SUITES, *TARGETS]
    parser.add_argument("targets", nargs="*", choices=names, metavar="NAME", help=", ".join(names))
    parser.add_argument("--samplers", nargs="+", choices=SAMPLERS, default=list(SAMPLERS)[:3])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--cold", action="store_true", help="start with empty compile caches")
    parser.add_argument("--limit", type=float, default=600, help="seconds to allow each run")
    parser.add_argument("--csv", type=Path, help="save the runs here")
    parser.add_argument("--worker", choices=["compile", "timed"], help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        (name,), (seed,) = arguments.targets, arguments.seeds
        if arguments.worker == "compile":
            warm_caches(name, arguments.samplers, seed)
        else:
            print(json.dumps(run_in_process(name, arguments.samplers[0], seed)))
        return

    selected = arguments.targets or ["small", "large", "real"]
    targets = [get_target_name(b) for name in selected for b in SUITES.get(name) or [TARGETS[name]]]
    jobs = [(t, seed, s) for seed in arguments.seeds for t in targets for s in arguments.samplers]
    rows, reference_moments = [], {}
    for job_number, (name, seed, sampler) in enumerate(jobs, start=1):
        if sampler == arguments.samplers[0] and not arguments.cold:
            subprocess.run(
                _build_worker_command(name, arguments.samplers, seed, "compile"),
                capture_output=True,
                check=False,
            )
        row = run_in_subprocess(name, sampler, seed, arguments.cold, arguments.limit)
        moments = np.array([row.pop("mean", []), row.pop("sd", [])])
        if sampler == arguments.samplers[0]:
            reference_moments = moments
        elif moments.size and reference_moments.size:
            row["differs_by"] = np.abs(
                (moments - reference_moments) / np.maximum(moments[1], reference_moments[1])
            ).max()
        formatted = "  ".join(
            f"{k} {v:.4g}" if isinstance(v, float) else f"{k} {v}" for k, v in row.items()
        )
        print(
            f"[{job_number}/{len(jobs)}] {name:22} seed {seed} {sampler:15} {formatted}", flush=True
        )
        rows.append({"target": name, "seed": seed, "sampler": sampler} | row)
        if arguments.csv:
            pd.DataFrame(rows).to_csv(arguments.csv, index=False, float_format="%.4g")
    runs = pd.DataFrame(rows).dropna(subset=["ess"]) if any("ess" in r for r in rows) else None
    if runs is not None and runs.sampler.nunique() > 1:
        ratios = compute_speedups(runs)
        print(
            f"\nESS per second, over the best of the rest\n{ratios.to_string(float_format='%.2f')}"
        )
        print(f"Geometric mean {np.exp(np.log(ratios).stack().mean()):.2f}")


if __name__ == "__main__":
    main()
