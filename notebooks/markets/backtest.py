"""Baseline value-at-risk forecasts, and coverage tests."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from scipy import special, stats


def forecast_historical(
    portfolio: pd.Series, levels: Sequence[float], window: int = 500
) -> pd.DataFrame:
    """Return quantiles of the losses on the `window` days before each day."""
    past = (-portfolio).shift().rolling(window)
    return pd.DataFrame({level: past.quantile(level) for level in levels})


def forecast_ewma(
    portfolio: pd.Series, levels: Sequence[float], decay: float = 0.94
) -> pd.DataFrame:
    """Return normal quantiles, with an exponentially weighted mean of earlier squared returns."""
    sd = np.sqrt((portfolio**2).ewm(alpha=1 - decay).mean().shift())
    return pd.DataFrame({level: stats.norm.ppf(level) * sd for level in levels})


def run_coverage_tests(breached: np.ndarray, level: float) -> dict[str, float]:
    """Return the p-values of three likelihood-ratio tests of a sequence of breaches.

    Kupiec's (1995) is of their rate. Christoffersen's (1998) are of their independence from one
    day to the next, and of both together.
    """
    counts = np.bincount(breached, minlength=2)
    rate_statistic = 2 * (_compute_max_log_likelihood(counts) - counts @ np.log([level, 1 - level]))
    transition_counts = np.bincount(2 * breached[:-1] + breached[1:], minlength=4).reshape(2, 2)
    independence_statistic = 2 * (
        _compute_max_log_likelihood(transition_counts[0])
        + _compute_max_log_likelihood(transition_counts[1])
        - _compute_max_log_likelihood(transition_counts.sum(0))
    )
    return {
        "Kupiec p": stats.chi2.sf(rate_statistic, 1),
        "Independence p": stats.chi2.sf(independence_statistic, 1),
        "Christoffersen p": stats.chi2.sf(rate_statistic + independence_statistic, 2),
    }


def _compute_max_log_likelihood(counts: np.ndarray) -> float:
    return special.xlogy(counts, counts / max(counts.sum(), 1)).sum()


def run_backtest(portfolio: pd.Series, forecasts: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """Score each method's value at risk, a column for each level, on the days that all cover.

    The quantile loss is in the units of the returns, and is minimal for the true quantile.
    """
    risk = pd.concat(forecasts, axis=1).reindex(portfolio.index).dropna()
    if len(risk) < 2:
        raise ValueError(
            "The forecasts and the returns share no days. Index them by the same dates."
        )
    rows = {}
    for (method, level), limit in risk.items():
        excess = (-portfolio[risk.index] - limit).to_numpy()
        rows[f"{100 * level:g}%", method] = {
            "Days": excess.size,
            "Expected": (1 - level) * excess.size,
            "Breaches": int((excess > 0).sum()),
            **run_coverage_tests(excess > 0, level),
            "Quantile loss": (excess * (level - (excess < 0))).mean(),
        }
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis(["Level", "Method"])
    return table.sort_index(level="Level", sort_remaining=False)
