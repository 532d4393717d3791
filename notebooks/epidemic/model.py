"""The priors and the likelihood of the time-series SIR model."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt

from notebooks.epidemic.data import STEPS_PER_YEAR, Panel
from notebooks.epidemic.dynamics import Dynamics

TRAITS = pd.DataFrame.from_dict(
    {
        "level": (False, 0.0, 0.5, 0.1, 0.1),
        "amplitude": (True, 0.0, 0.01, 0.2, 0.2),  # held near 1, since the season has the scale
        "pool": (True, np.log(3.0), 1.0, 0.5, 0.3),
        "mixing": (False, 0.95, 0.1, 0.05, 0.05),
        "imports": (True, 0.0, 1.0, 0.5, 0.3),
        "clumping": (True, np.log(2.0), 1.0, 0.5, 0.3),
        "noise": (True, np.log(0.25), 1.0, 0.5, 0.3),
    },
    orient="index",
    columns=["logged", "mean", "mean_sd", "slope_sd", "spread"],
)
"""Priors of the towns' traits, or of their logs. Each is a line in log population, with a normal
mean and slope, and the towns depart from it by a standard deviation that is half-normal."""

TOWN_PARAMETERS = ("reporting", *TRAITS.index)
SHARED_PARAMETERS = ("coupling", "distance_decay", "drift_sd")
TIME_PARAMETERS = ("season", "drift")
PARAMETERS = (*TOWN_PARAMETERS, *SHARED_PARAMETERS, *TIME_PARAMETERS)
"""The quantities that a simulation needs. The model's other variables only build these."""


def build_model(panel: Panel) -> pm.Model:
    """Build the model of each step's reports given all earlier ones, with partly pooled towns."""
    dynamics, cases = Dynamics(panel), panel.cases.to_numpy()
    log_population = np.log(panel.population.to_numpy())
    size = log_population - log_population.mean()
    years = panel.cases.index[0].year + np.arange(dynamics.drift_basis.shape[1])
    coords = {
        "town": panel.towns,
        "knot": range(STEPS_PER_YEAR),
        "year": years,
        "trait": TRAITS.index,
    }

    with pm.Model(coords=coords) as model:
        # Nearly everyone caught measles, so reports over births is close to the reporting rate.
        initial_rate = np.clip(cases.mean(0) / dynamics.birth_rate, 0.01, 0.95)
        logit = pm.Normal(
            "reporting_logit",
            pm.Normal("reporting_mean", 0, 1.5),
            pm.HalfNormal("reporting_sd", 1),
            dims="town",
            initval=np.log(initial_rate / (1 - initial_rate)),
        )
        pm.Deterministic("reporting", pt.sigmoid(logit), dims="town")

        prior = {name: column.to_numpy() for name, column in TRAITS.items()}
        centre = pm.Normal("trait_mean", prior["mean"], prior["mean_sd"], dims="trait")
        slope = pm.Normal("trait_slope", 0, prior["slope_sd"], dims="trait")
        trait_sd = pm.HalfNormal("trait_sd", prior["spread"], dims="trait")
        z = pm.Normal("trait_z", dims=("trait", "town"))
        traits = centre[:, None] + slope[:, None] * size + trait_sd[:, None] * z
        for i, (name, logged) in enumerate(TRAITS.logged.items()):
            pm.Deterministic(name, pt.exp(traits[i]) if logged else traits[i], dims="town")

        pm.LogNormal("coupling", -1, 1.5)
        pm.LogNormal("distance_decay", 0.3, 0.5)
        pm.ZeroSumNormal("season", 0.3, dims="knot")
        pm.Normal("drift", 0, pm.HalfNormal("drift_sd", 0.1), dims="year")

        parameters = {name: model[name] for name in PARAMETERS}
        parameters |= {name: parameters[name][:, None] for name in TIME_PARAMETERS}
        mean_and_size = dynamics.compute_mean_and_size(
            parameters, np.arange(1, len(cases)), cases[:-1], cases.cumsum(0)[:-1], pt
        )
        reliable_indices = np.flatnonzero(panel.is_reliable.to_numpy()[1:])
        mean, shape = (part.ravel()[reliable_indices] for part in mean_and_size)
        pm.NegativeBinomial(
            "cases", mu=mean, alpha=shape, observed=cases[1:].ravel()[reliable_indices]
        )
    return model
