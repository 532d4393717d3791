"""One step of the epidemic, written once for both the likelihood and the simulator."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

from notebooks.epidemic.data import STEPS_PER_YEAR, Panel

TOWN_WIDTH = 10.0  # km, added to each distance so that the gravity term is finite
REFERENCE_DISTANCE = 100.0  # km, at which the gravity term is 1


class Dynamics:
    """A time-series SIR model over the steps of `panel`, and `extra_steps` more."""

    def __init__(self, panel: Panel, extra_steps: int = 0) -> None:
        fitted_step_count, entrants = len(panel.cases), panel.compute_entrants(extra_steps)
        self.birth_rate = entrants[:fitted_step_count].mean(0)
        entered = entrants.cumsum(0) - entrants  # before each step
        self.cumulative_entrants = entered - entrants[:fitted_step_count].cumsum(0).mean(0)
        self.origin = panel.origin.to_numpy()
        self.log_distance = np.log(
            (panel.distance.to_numpy() + TOWN_WIDTH) / (REFERENCE_DISTANCE + TOWN_WIDTH)
        )
        self.off_diagonal = 1 - np.eye(len(panel.towns))

        # The season is linear between 26 knots in the calendar year.
        phase = (panel.get_dates(extra_steps).day_of_year.to_numpy() - 1) * STEPS_PER_YEAR / 365.25
        knot_distance = (
            phase[:, None] - np.arange(STEPS_PER_YEAR) + STEPS_PER_YEAR / 2
        ) % STEPS_PER_YEAR - STEPS_PER_YEAR / 2
        self.season_basis = np.maximum(1 - np.abs(knot_distance), 0)

        # The drift is linear between knots a year apart.
        years = np.arange(fitted_step_count + extra_steps) / STEPS_PER_YEAR
        self.drift_basis = np.maximum(
            1 - np.abs(years[:, None] - np.arange(np.ceil(years[-1]) + 1)), 0
        )

    def compute_mean_and_size(
        self,
        parameters: Mapping[str, Any],
        steps: np.ndarray,
        previous_cases: Any,
        cumulative_cases: Any,
        xp: ModuleType = np,
    ) -> tuple[Any, Any]:
        """Return the negative binomial parameters of the reports at `steps`, by step and town.

        `previous_cases` holds each preceding step's reports, and `cumulative_cases` their total.
        `xp` is numpy or pytensor.tensor. The `parameters` broadcast against (step, town),
        and may have a leading axis of draws.
        """
        infected = previous_cases / parameters["reporting"]
        surplus = (
            self.cumulative_entrants[steps]
            - (cumulative_cases - self.origin) / parameters["reporting"]
        )
        gravity = self.off_diagonal * xp.exp(-parameters["distance_decay"] * self.log_distance)
        imported = parameters["imports"] * (
            1 + parameters["coupling"] * (infected @ gravity) / 1000
        )
        log_growth = (
            parameters["level"]
            + parameters["amplitude"] * (self.season_basis[steps] @ parameters["season"])
            + self.drift_basis[steps] @ parameters["drift"]
            + surplus / (parameters["pool"] * STEPS_PER_YEAR * self.birth_rate)
        )
        log_infectious = parameters["mixing"] * xp.log((infected + imported) / self.birth_rate)
        mean = parameters["reporting"] * self.birth_rate * xp.exp(log_growth + log_infectious)
        return mean, mean / (parameters["clumping"] + parameters["noise"] ** 2 * mean)
