"""Baseline forecasts, with error distributions estimated from the fitted years."""

import numpy as np
import pandas as pd
import xarray as xr

from notebooks.epidemic.data import STEPS_PER_YEAR, Panel
from notebooks.epidemic.simulation import concatenate_history, label_paths


def forecast_seasonal_naive(
    panel: Panel, period: int = 2 * STEPS_PER_YEAR, steps: int = 2 * STEPS_PER_YEAR
) -> xr.DataArray:
    """Repeat the last `period` steps of `panel`, and add this rule's in-sample errors."""
    cases, offsets = panel.cases.to_numpy(), np.arange(steps)
    if period < 1 or steps < 1:
        raise ValueError(f"period is {period} and steps is {steps}. Both must be at least 1.")
    lags = period * (offsets // period + 1)
    error_count = len(cases) - int(lags.max())
    paths = [
        _add_empirical_errors(
            cases, lag, error_count, cases[len(cases) + offsets[lags == lag] - lag]
        )
        for lag in np.unique(lags)
    ]
    return label_paths(np.concatenate(paths, axis=1), panel.get_dates(steps)[-steps:], panel)


def forecast_persistence(panel: Panel, held_out: pd.DataFrame, horizon: int) -> xr.DataArray:
    """Forecast each step of `held_out` by the reports `horizon` steps before it."""
    cases, history = panel.cases.to_numpy(), concatenate_history(panel, held_out, horizon)
    centres = history[len(cases) - horizon : -horizon]
    return label_paths(
        _add_empirical_errors(cases, horizon, len(cases) - horizon, centres), held_out.index, panel
    )


def forecast_cycle_average(
    panel: Panel, period: int = 2 * STEPS_PER_YEAR, steps: int = 2 * STEPS_PER_YEAR
) -> xr.DataArray:
    """Forecast by the reports within two steps of the same phase, in every fitted cycle."""
    cases = panel.cases.to_numpy()
    if not 1 <= period <= len(cases) or steps < 1:
        raise ValueError(f"Give a period from 1 to {len(cases)}, and at least one step.")
    cycles = cases[len(cases) % period :].reshape(-1, period, cases.shape[1])
    paths = [cycles[:, (np.arange(steps) + shift) % period] for shift in range(-2, 3)]
    return label_paths(np.concatenate(paths), panel.get_dates(steps)[-steps:], panel)


def _add_empirical_errors(
    cases: np.ndarray, lag: int, error_count: int, centres: np.ndarray
) -> np.ndarray:
    """Add each town's last `error_count` changes over `lag` steps to `centres`, with both signs.

    The changes are of square roots, so that the spread grows with the count.
    """
    if error_count < STEPS_PER_YEAR:
        raise ValueError(
            f"The panel is too short to estimate this baseline's errors. "
            f"Fit {STEPS_PER_YEAR - error_count} more steps."
        )
    errors = (np.sqrt(cases[lag:]) - np.sqrt(cases[:-lag]))[-error_count:, None]
    roots = np.sqrt(centres) + np.concatenate([errors, -errors])
    return np.round(np.maximum(roots, 0) ** 2).astype(int)
