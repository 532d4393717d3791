"""Sample generated posteriors at default settings, and count the wrong answers that are trusted."""

import argparse
import logging
import signal
import time
import warnings
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import pandas as pd
import pymc as pm
from threadpoolctl import threadpool_limits

import pymc_vb as vb
from benchmarks.targets.generated import generate_case

MAX_ERRORS = {"weight_error": 0.05, "mean_error": 0.2, "sd_error": 0.15}
LARGE_BASIN_PROBABILITY = 0.05  # twice the minimum basin probability that the search covers


def _raise_timeout(*_: Any) -> None:
    raise TimeoutError


def audit_posterior(seed: int, sampler: str, timeout: int) -> dict[str, Any]:
    """Sample one posterior on one core. A run over `timeout` seconds is not right or trusted."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    case, start = generate_case(seed), time.perf_counter()
    row = {"seed": seed, **case.traits, "basin": case.basin, "right": False, "trusted": False}
    signal.signal(signal.SIGALRM, _raise_timeout)
    signal.alarm(timeout)
    try:
        with case.target.model as model, threadpool_limits(1):
            options = {"step": vb.TAHMC()} if sampler == "tahmc" else {}
            if sampler == "nutpie" and not model.discrete_value_vars:  # else PyMC's own steps
                options = {"nuts_sampler": "nutpie"}
            idata = pm.sample(
                chains=4, cores=1, random_seed=seed, progressbar=False,
                compute_convergence_checks=False, **options,
            )  # fmt: skip
    except TimeoutError:
        return row | {"seconds": timeout}
    finally:
        signal.alarm(0)
    row["seconds"] = time.perf_counter() - start
    errors = case.target.compute_errors({name: x.values for name, x in idata.posterior.items()})
    is_correct = all(errors[name] <= MAX_ERRORS[name] for name in errors)
    return row | errors | {"right": is_correct, "trusted": vb.diagnose(idata).trusted}


def summarise_runs(runs: pd.DataFrame) -> pd.DataFrame:
    """Count the outcomes, split by whether every basin reaches `LARGE_BASIN_PROBABILITY`."""
    counts = runs.assign(
        posteriors=1,
        wrong_and_trusted=~runs.right & runs.trusted,
        right_and_distrusted=runs.right & ~runs.trusted,
    ).groupby(runs.basin.ge(LARGE_BASIN_PROBABILITY).map({True: "above", False: "below"}))
    return counts[["posteriors", "right", "wrong_and_trusted", "right_and_distrusted"]].sum()


def main() -> None:
    """Print a line for each run as it ends, then the counts."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int)
    parser.add_argument("--sampler", choices=["tahmc", "nutpie"], default="tahmc")
    parser.add_argument("--limit", type=int, default=300, help="seconds to allow each run")
    parser.add_argument("--jobs", type=int, default=2, help="runs at once")
    parser.add_argument("--csv", type=Path, help="save the runs here")
    arguments = parser.parse_args()
    run = partial(audit_posterior, sampler=arguments.sampler, timeout=arguments.limit)
    rows = []
    with get_context("spawn").Pool(arguments.jobs, maxtasksperchild=20) as pool:
        for row in pool.imap(run, range(arguments.first, arguments.first + arguments.count)):
            rows.append(row)
            print(pd.Series(row).to_json(double_precision=3), flush=True)
            if arguments.csv:
                pd.DataFrame(rows).to_csv(arguments.csv, index=False, float_format="%.4g")
    print(summarise_runs(pd.DataFrame(rows)).to_string())


if __name__ == "__main__":
    main()
