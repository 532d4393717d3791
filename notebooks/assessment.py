"""Tables that assess a fit: convergence, recovery of known parameters, and cost."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import arviz_stats as azs
import numpy as np
import pandas as pd
import xarray as xr


class Stopwatch:
    """Records the wall time of named blocks: `with stopwatch("name"): ...`."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[name] = time.perf_counter() - start


def tabulate_convergence(draws: xr.Dataset) -> pd.DataFrame:
    """Return the maximum R-hat and minimum ESS among the elements of each variable."""
    columns = {
        "R-hat": azs.rhat(draws).max(skipna=False),
        "bulk ESS": azs.ess(draws).min(skipna=False),
        "tail ESS": azs.ess(draws, method="tail", prob=(0.05, 0.95)).min(skipna=False),
    }
    table = pd.DataFrame({label: worst.to_pandas() for label, worst in columns.items()})
    has_min_ess = (table[["bulk ESS", "tail ESS"]] >= 400).all(axis=1)
    return table.assign(passes=has_min_ess & (table["R-hat"] <= 1.01))


def tabulate_efficiency(
    fits: Mapping[str, xr.DataTree],
    stopwatch: Stopwatch,
    select_variables: Callable[[xr.DataTree], xr.Dataset] = lambda fit: fit["posterior"].dataset,
) -> pd.DataFrame:
    """Return each fit's cost, and its minimum bulk or tail ESS over `select_variables(fit)`.

    Sample with `discard_tuned_samples=False`, so that warm-up's gradients can be counted.
    """
    rows = {}
    for name, idata in fits.items():
        if "warmup_sample_stats" not in idata.children:
            raise ValueError(f"{name} has no warm-up. Sample with discard_tuned_samples=False.")
        stats, table = idata["sample_stats"], tabulate_convergence(select_variables(idata))
        stat_name = "n_evals" if "n_evals" in stats else "n_steps"
        gradient_count = float(
            stats[stat_name].sum() + idata["warmup_sample_stats"][stat_name].sum()
        )
        ess, seconds = table[["bulk ESS", "tail ESS"]].to_numpy().min(), stopwatch.seconds[name]
        rows[name] = {
            "seconds": seconds,
            "worst R-hat": table["R-hat"].to_numpy().max(),
            "least ESS": ess,
            "divergences": float(stats["diverging"].sum()),
            "ESS per second": ess / seconds,
            "ESS per 1,000 gradients": 1000 * ess / gradient_count,
        }
    return pd.DataFrame(rows)


def tabulate_recovery(draws: xr.Dataset, truth: xr.Dataset) -> pd.DataFrame:
    """Return each parameter's true value, 90% interval, and error in posterior sds."""
    tables = {}
    for name in truth:
        values, true_values = xr.align(
            draws[name].transpose("sample", ...), truth[name], join="inner"
        )
        samples, target = values.to_numpy().reshape(len(values), -1), true_values.to_numpy().ravel()
        low, median, high = np.quantile(samples, [0.05, 0.5, 0.95], axis=0)
        tables[name] = pd.DataFrame(
            {
                "truth": target,
                "low": low,
                "median": median,
                "high": high,
                "z": (samples.mean(0) - target) / samples.std(0),
                "covered": (low <= target) & (target <= high),
            }
        )
    return pd.concat(tables, names=["parameter", "entry"])
