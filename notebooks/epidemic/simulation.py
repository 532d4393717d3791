"""Run the model forwards: forecasts, replicates of the fitted years and simulated data."""

from dataclasses import replace

import numpy as np
import pandas as pd
import xarray as xr

from notebooks.epidemic.data import STEPS_PER_YEAR, Panel
from notebooks.epidemic.dynamics import Dynamics
from notebooks.epidemic.model import PARAMETERS, SHARED_PARAMETERS, TIME_PARAMETERS, TOWN_PARAMETERS


def extract_parameter_draws(idata: xr.DataTree, sample_count: int = 1000) -> xr.Dataset:
    """Return at most `sample_count` parameter draws, evenly spaced through all the chains."""
    draws = idata["posterior"].to_dataset()[list(PARAMETERS)].stack(sample=("chain", "draw"))
    total = draws.sizes["sample"]
    indices = np.linspace(0, total - 1, min(sample_count, total)).round().astype(int)
    return draws.isel(sample=indices).drop_vars(["sample", "chain", "draw"])


def forecast_cases(
    panel: Panel, draws: xr.Dataset, steps: int = 2 * STEPS_PER_YEAR, *, seed: int
) -> xr.DataArray:
    """Simulate the `steps` after `panel` for each draw, by sample, date and town."""
    if steps < 1:
        raise ValueError(f"steps is {steps}. Forecast at least one.")
    paths = _simulate_paths(
        panel, draws, panel.cases.to_numpy(), np.array([len(panel.cases)]), steps, seed
    )
    return label_paths(paths[:, 0], panel.get_dates(steps)[-steps:], panel)


def forecast_rolling(
    panel: Panel, draws: xr.Dataset, held_out: pd.DataFrame, horizon: int, *, seed: int
) -> xr.DataArray:
    """Forecast each step of `held_out` from the reports until `horizon` steps before it.

    The parameters are not refitted. A suspect step takes the previous step's reports.
    """
    history = concatenate_history(panel, held_out, horizon)
    starts = np.arange(len(panel.cases), len(history)) - horizon + 1
    return label_paths(
        _simulate_paths(panel, draws, history, starts, horizon, seed)[:, :, -1],
        held_out.index,
        panel,
    )


def predict_one_step(panel: Panel, draws: xr.Dataset, *, seed: int) -> xr.DataArray:
    """Simulate each fitted step, given the observed reports before it."""
    starts = np.arange(1, len(panel.cases))
    paths = _simulate_paths(panel, draws, panel.cases.to_numpy(), starts, 1, seed)
    return label_paths(paths[:, :, 0], panel.get_dates()[1:], panel)


def simulate_replicates(panel: Panel, draws: xr.Dataset, *, seed: int) -> xr.DataArray:
    """Simulate all the fitted years for each draw, given only the first step's reports.

    They have new drift, since the fitted drift could itself impose the real epidemics' timing.
    """
    return label_paths(
        _simulate_from_first_step(panel, draws, seed, new_drift=True), panel.get_dates(), panel
    )


def simulate_panel(panel: Panel, truth: xr.Dataset, *, seed: int) -> Panel:
    """Return `panel` with its reports simulated from the parameters `truth`."""
    cases = _simulate_from_first_step(panel, truth.expand_dims("sample"), seed, new_drift=False)[0]
    return replace(panel, cases=pd.DataFrame(cases, panel.cases.index, panel.towns))


def concatenate_history(panel: Panel, held_out: pd.DataFrame, horizon: int) -> np.ndarray:
    """Validate `horizon`, and return the reports of `panel` followed by `held_out`."""
    fitted = len(panel.cases)
    if not 1 <= horizon <= fitted:
        raise ValueError(f"horizon is {horizon}. Give from 1 to {fitted} steps.")
    is_contiguous = held_out.index.equals(panel.get_dates(len(held_out))[fitted:])
    if not is_contiguous or set(held_out.columns) != set(panel.towns):
        raise ValueError("held_out does not directly follow the panel. Use extract_held_out.")
    return pd.concat([panel.cases, held_out[panel.towns]]).ffill().to_numpy()


def label_paths(paths: np.ndarray, dates: pd.DatetimeIndex, panel: Panel) -> xr.DataArray:
    """Return `paths` with the dimensions sample, date and town."""
    coords = {"date": dates, "town": list(panel.towns)}
    return xr.DataArray(paths, coords, ("sample", "date", "town"), name="cases")


def _simulate_from_first_step(
    panel: Panel, draws: xr.Dataset, seed: int, new_drift: bool
) -> np.ndarray:
    first, length = panel.cases.to_numpy()[:1], len(panel.cases) - 1
    paths = _simulate_paths(panel, draws, first, np.array([1]), length, seed, new_drift)[:, 0]
    return np.insert(paths, 0, first, axis=1)


def _simulate_paths(
    panel: Panel,
    draws: xr.Dataset,
    history: np.ndarray,
    starts: np.ndarray,
    length: int,
    seed: int,
    new_drift: bool = False,
) -> np.ndarray:
    """Simulate reports by sample, start, step and town, given `history` before each start."""
    rng = np.random.default_rng(seed)
    dynamics = Dynamics(panel, max(starts.max() + length - len(panel.cases), 0))
    parameters = _convert_draws(panel, draws)

    # Each future year's drift is drawn from N(0, drift_sd²).
    fitted_drift = parameters["drift"][:, : 0 if new_drift else None]
    sample_count, years, _ = fitted_drift.shape
    future_drift = parameters["drift_sd"] * rng.normal(
        size=(sample_count, dynamics.drift_basis.shape[1] - years, 1)
    )
    parameters["drift"] = np.concatenate([fitted_drift, future_drift], axis=1)

    previous_cases, total = history[starts - 1], history.cumsum(0)[starts - 1]
    max_cases = panel.population.to_numpy().round().astype(int)
    paths = np.empty((sample_count, len(starts), length, len(max_cases)), int)
    for step in range(length):
        mean, size = dynamics.compute_mean_and_size(
            parameters, starts + step, previous_cases, total
        )
        mean, size = np.minimum(mean, max_cases), np.maximum(size, np.finfo(float).tiny)
        previous_cases = np.minimum(rng.poisson(rng.gamma(size) * (mean / size)), max_cases)
        paths[:, :, step], total = previous_cases, total + previous_cases
    return paths


def _convert_draws(panel: Panel, draws: xr.Dataset) -> dict[str, np.ndarray]:
    """Return the draws as arrays with three axes, the first of them the sample."""
    years = Dynamics(panel).drift_basis.shape[1]
    if not isinstance(draws, xr.Dataset) or "sample" not in draws.dims:
        raise TypeError("draws has no sample dimension. Pass extract_parameter_draws(idata).")
    if set(draws.town.values) != set(panel.towns) or draws.sizes["year"] != years:
        raise ValueError("The draws are for other towns or years. Pass the panel that was fitted.")
    draws = draws.sel(town=list(panel.towns)).transpose("sample", "knot", "year", "town")
    return (
        {name: draws[name].to_numpy()[:, None] for name in TOWN_PARAMETERS}
        | {name: draws[name].to_numpy()[:, None, None] for name in SHARED_PARAMETERS}
        | {name: draws[name].to_numpy()[..., None] for name in TIME_PARAMETERS}
    )
