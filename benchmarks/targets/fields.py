"""Latent Gaussian models on simulated data: a few hyperparameters, and a large sparse field."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import signal, spatial, special

from benchmarks.targets.heavy import build_disease_map
from benchmarks.targets.target import Target


def build_autoregressive_volatility(seed: int, day_count: int = 2500) -> Target:
    """Build a centred AR(1) log variance, with Student-t returns."""
    rng = np.random.default_rng(seed)
    log_variance = signal.lfilter([1], [1, -0.99], rng.normal(0, 0.16, day_count)) - 9
    returns = np.exp(log_variance / 2) * rng.standard_t(8, day_count)
    with pm.Model() as model:
        level, phi = pm.Normal("level", -9, 2), 2 * pm.Beta("persistence", 5, 1.5) - 1
        sigma = pm.HalfNormal("sigma")
        first = pm.Normal.dist(level, sigma / pt.sqrt(1 - phi**2))
        coefficients = pt.stack([level * (1 - phi), phi])
        path = pm.AR("path", coefficients, sigma, constant=True, init_dist=first, shape=day_count)
        pm.StudentT("y", nu=pm.Gamma("nu", 2, 0.1), sigma=pt.exp(path / 2), observed=returns)
    return Target(model)


def build_smooth_mortality(seed: int, week_count: int = 800) -> Target:
    """Build weekly deaths with a second-order random walk, written as a `Potential`."""
    rng, week = np.random.default_rng(seed), np.arange(week_count)
    harmonics = np.column_stack([np.sin(2 * np.pi * week / 52), np.cos(2 * np.pi * week / 52)])
    deaths = rng.poisson(np.exp(3 + 0.4 * np.sin(week / 90) + harmonics @ [0.1, 0.2]))
    with pm.Model() as model:
        trend = pm.Flat("trend", shape=week_count)
        curvature = pm.Normal.dist(0, pm.Exponential("roughness", 100))
        pm.Potential("smoothness", pm.logp(curvature, pt.diff(trend, 2)).sum())
        season = harmonics @ pm.Normal("season", shape=2)
        pm.Poisson("deaths", pt.exp(trend + season), observed=deaths)
    return Target(model)


def build_population_cycles(seed: int, period_count: int = 1200) -> Target:
    """Build negative binomial counts whose log mean is a centred AR(2) series."""
    rng = np.random.default_rng(seed)
    cycle = signal.lfilter([1], [1, -1.5, 0.7], rng.normal(0, 0.2, period_count))
    counts = rng.negative_binomial(10, 10 / (10 + np.exp(2 + cycle)))
    with pm.Model() as model:
        coefficients, sigma = pm.Normal("rho", 0, 1, shape=2), pm.HalfNormal("sigma", 0.5)
        first = pm.Normal.dist(0, 1, shape=2)
        path = pm.AR("path", coefficients, sigma, init_dist=first, shape=period_count)
        mean = pt.exp(pm.Normal("level", 0, 3) + path)
        pm.NegativeBinomial("y", mu=mean, alpha=pm.Gamma("alpha", 2, 0.1), observed=counts)
    return Target(model)


def build_village_prevalence(seed: int, village_count: int = 1000) -> Target:
    """Build binomial surveys with three covariates and an `ICAR` field on an irregular graph."""
    rng = np.random.default_rng(seed)
    locations, covariates = rng.random((village_count, 2)), rng.normal(size=(village_count, 3))
    triangles, adjacency = (
        spatial.Delaunay(locations).simplices,
        np.zeros((village_count,) * 2, int),
    )
    adjacency[triangles, np.roll(triangles, 1, axis=1)] = 1
    logit = covariates @ [0.5, -0.3, 0] + np.sin(7 * locations).prod(1) - 1
    positives = rng.binomial(12, special.expit(logit))
    with pm.Model() as model:
        field = pm.HalfNormal("sigma") * pm.ICAR("field", W=adjacency | adjacency.T)
        mean = pm.Normal("level", 0, 2) + covariates @ pm.Normal("beta", shape=3)
        pm.Binomial("y", 12, logit_p=mean + field, observed=positives)
    return Target(model)


def build_drifting_coefficients(seed: int, day_count: int = 700) -> Target:
    """Build a binomial regression whose three coefficients are cumulative sums of innovations."""
    rng = np.random.default_rng(seed)
    covariates = np.column_stack([np.ones(day_count), rng.normal(size=(day_count, 2))])
    slopes = rng.normal(0, [0.05, 0.02, 0.03], (day_count, 3)).cumsum(0)
    successes = rng.binomial(30, special.expit((covariates * slopes).sum(1)))
    with pm.Model() as model:
        steps = pm.HalfNormal("step", 0.1, shape=3) * pm.Normal("z", shape=(day_count, 3))
        paths = pm.Normal("first", shape=3) + pt.cumsum(steps, axis=0)
        pm.Binomial("y", 30, logit_p=(covariates * paths).sum(1), observed=successes)
    return Target(model)


def build_regional_walks(seed: int, region_count: int = 20, week_count: int = 80) -> Target:
    """Build Poisson counts with a national random walk, and a centred one for each region."""
    rng, shape = np.random.default_rng(seed), (region_count, week_count)
    log_rate = 2 + rng.normal(0, 0.1, week_count).cumsum() + rng.normal(0, 0.05, shape).cumsum(1)
    with pm.Model() as model:
        step, first = pm.HalfNormal("step", 0.2, shape=2), pm.Normal.dist(0, 1)
        national = pm.GaussianRandomWalk("national", 0, step[0], init_dist=first, shape=week_count)
        regional = pm.GaussianRandomWalk("regional", 0, step[1], init_dist=first, shape=shape)
        pm.Poisson("y", pt.exp(2 + national + regional), observed=rng.poisson(np.exp(log_rate)))
    return Target(model)


TARGETS = [
    build_disease_map,
    build_autoregressive_volatility,
    build_smooth_mortality,
    build_population_cycles,
    build_village_prevalence,
    build_drifting_coefficients,
    build_regional_walks,
]
