"""An outbreak that two scenarios explain, and its exact posterior by quadrature.

A few cases reach a town with a known pool of susceptibles. Reporting then lapses for months.
When it resumes, a slow outbreak may still be rising, or a fast one may be nearly over.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from scipy import special, stats

from notebooks.epidemic.scoring import compute_crps, compute_pit_coverage

PRIORS = {
    "log_r": (np.log(1.6), 0.3),
    "log_first": (np.log(4.0), 0.4),
    "logit_reporting": (0.0, 0.4),
}
"""Normal priors on the reproduction number, the first infections and the reporting rate."""


@dataclass(frozen=True)
class Outbreak:
    """A deterministic SIR in two-week steps, with negative binomial reports."""

    susceptible: float = 20_000
    observed_steps: tuple[int, ...] = (0, 1, 15)  # the steps with reports
    forecast_steps: int = 13
    size: float = 10.0  # of the negative binomial
    background: float = 0.5  # other rashes reported as measles in a step

    @property
    def last_observed_step(self) -> int:
        return max(self.observed_steps)

    def compute_expected_reports(
        self, parameters: Mapping[str, Any], steps: int, xp: ModuleType = np
    ) -> Any:
        """Return the expected reports of the first `steps`, with the step as the last axis."""
        rate = xp.exp(parameters["log_r"]) / self.susceptible
        susceptible, infected = self.susceptible, [xp.exp(parameters["log_first"])]
        for _ in range(steps - 1):
            infected.append(-susceptible * xp.expm1(-rate * infected[-1]))
            susceptible = susceptible - infected[-1]
        reporting = 1 / (1 + xp.exp(-parameters["logit_reporting"]))
        return xp.stack([reporting * count for count in infected], axis=-1) + self.background

    def compute_curves(self, parameters: Mapping[str, Any]) -> np.ndarray:
        """Return each draw's expected reports until the end of the forecast."""
        return self.compute_expected_reports(
            _broadcast_parameters(parameters), self.last_observed_step + 1 + self.forecast_steps
        )

    def simulate_reports(self, parameters: Mapping[str, Any], *, seed: int) -> np.ndarray:
        """Simulate the reports of every step, observed or not, until the end of the forecast."""
        probability = self._compute_success_probability(self.compute_curves(parameters))
        return np.random.default_rng(seed).negative_binomial(self.size, probability)

    def build_model(self, reports: np.ndarray) -> pm.Model:
        """Build the model given the `observed_steps` of `reports`."""
        observed_steps = list(self.observed_steps)
        with pm.Model() as model:
            parameters = {name: pm.Normal(name, *prior) for name, prior in PRIORS.items()}
            mean = self.compute_expected_reports(parameters, self.last_observed_step + 1, pt)[
                observed_steps
            ]
            pm.NegativeBinomial(
                "reports", mu=mean, alpha=self.size, observed=self._select_observed(reports)
            )
        return model

    def is_rising(self, parameters: Mapping[str, Any]) -> np.ndarray:
        """Return whether the expected reports still increase after the last observed step."""
        mean = self.compute_expected_reports(
            _broadcast_parameters(parameters), self.last_observed_step + 2
        )
        return mean[..., -1] > mean[..., -2]

    def compute_posterior_grid(self, reports: np.ndarray, point_count: int = 41) -> xr.Dataset:
        """Return each cell's posterior `mass`, on a grid out to five prior sds.

        The reproduction number gets ten times the `point_count`, since its modes are narrow.
        """
        counts = {name: point_count * (10 if name == "log_r" else 1) for name in PRIORS}
        axes = {name: m + s * np.linspace(-5, 5, counts[name]) for name, (m, s) in PRIORS.items()}
        grid, observed_steps = (
            dict(zip(axes, np.ix_(*axes.values()), strict=True)),
            list(self.observed_steps),
        )
        probability = self._compute_success_probability(
            self.compute_expected_reports(_broadcast_parameters(grid), self.last_observed_step + 1)[
                ..., observed_steps
            ]
        )
        log_mass = stats.nbinom.logpmf(self._select_observed(reports), self.size, probability).sum(
            -1
        )
        log_mass += sum(stats.norm.logpdf(grid[name], *PRIORS[name]) for name in PRIORS)
        return xr.Dataset({"mass": (list(axes), special.softmax(log_mass))}, axes)

    def compute_rising_probability(self, grid: xr.Dataset) -> float:
        """Return the posterior probability that the outbreak is rising."""
        cells = dict(zip(PRIORS, np.ix_(*(grid[name].values for name in PRIORS)), strict=True))
        return float(grid.mass.to_numpy()[self.is_rising(cells)].sum())

    def forecast_total(self, parameters: Mapping[str, Any], *, seed: int) -> np.ndarray:
        """Simulate the total reports of the `forecast_steps`, for each draw."""
        return (
            self.simulate_reports(parameters, seed=seed)[..., self.last_observed_step + 1 :]
            .sum(-1)
            .ravel()
        )

    def score_fits(
        self, fits: Mapping[str, Mapping[str, Any]], exact: Mapping[str, Any], *, seed: int
    ) -> pd.DataFrame:
        """Score each fit's forecast, averaged over futures simulated from the `exact` draws.

        A score on one realised future would be dominated by its sampling noise.
        """
        futures, rows = self.forecast_total(exact, seed=seed)[:2000], {}
        for name, draws in fits.items():
            totals = self.forecast_total(draws, seed=seed + 1)[:, None]
            rows[name] = {
                "P(rising)": self.is_rising(draws).mean(),
                "mean forecast": totals.mean(),
                "expected CRPS": compute_crps(totals, futures).mean(),
                "90% coverage": compute_pit_coverage(totals, futures, 0.05, 0.95).mean(),
            }
        return pd.DataFrame.from_dict(rows, orient="index")

    def _select_observed(self, reports: np.ndarray) -> np.ndarray:
        if len(reports) <= self.last_observed_step:
            raise ValueError(
                f"reports has {len(reports)} steps, but step {self.last_observed_step} is needed. "
                "Give an entry for every step, with any value in unobserved steps."
            )
        counts = np.asarray(reports)[list(self.observed_steps)]
        if not ((counts >= 0) & (counts % 1 == 0)).all():
            raise ValueError(f"The observed reports are {counts}. Give whole numbers from 0.")
        return counts

    def _compute_success_probability(self, mean: np.ndarray) -> np.ndarray:
        return self.size / (self.size + mean)


def draw_from_grid(
    grid: xr.Dataset, sample_count: int = 4000, *, seed: int
) -> dict[str, np.ndarray]:
    """Return independent draws from the cells of `Outbreak.compute_posterior_grid`."""
    mass = grid.mass.to_numpy()
    cells = np.random.default_rng(seed).choice(mass.size, sample_count, p=mass.ravel())
    indices = np.unravel_index(cells, mass.shape)
    return {name: grid[name].to_numpy()[i] for name, i in zip(PRIORS, indices, strict=True)}


def _broadcast_parameters(parameters: Mapping[str, Any]) -> dict[str, np.ndarray]:
    values = np.broadcast_arrays(*(np.asarray(parameters[name]) for name in PRIORS))
    return dict(zip(PRIORS, values, strict=True))
