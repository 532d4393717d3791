"""Posteriors with one mode and an expensive gradient, on which the defaults were not tuned."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from scipy import linalg

from benchmarks.targets.target import Target


def build_drug_clearance(seed: int, patient_count: int = 16, step_count: int = 48) -> Target:
    """Build absorption and saturable elimination, with one `scan` over all patients' ODEs."""

    def advance_half_hour(
        gut: Any, blood: Any, uptake: Any, capacity: Any, saturation: Any
    ) -> list[Any]:
        def compute_derivative(gut: Any, blood: Any) -> Any:
            return uptake * gut - capacity * blood / (saturation + abs(blood))

        midpoint = gut * np.exp(-uptake / 4), blood + compute_derivative(gut, blood) / 4
        return [gut * np.exp(-uptake / 2), blood + compute_derivative(*midpoint) / 2]

    rng, state, truth = np.random.default_rng(seed), [10.0, 0.0], []
    rates = rng.lognormal(np.log([[0.8], [0.6]]), 0.25, (2, patient_count))
    for _ in range(step_count):
        truth.append((state := advance_half_hour(*state, *rates, 4.0))[1])
    observed = rng.normal(truth, 0.4)[1::4]
    with pm.Model() as model:
        population_mean, sd = (
            pm.Normal("typical", -0.3, 0.5, shape=2),
            pm.HalfNormal("sd", 0.3, shape=2),
        )
        patient_rates = pm.LogNormal(
            "rates", population_mean[:, None], sd[:, None], shape=(2, patient_count)
        )
        _, blood = pytensor.scan(
            advance_half_hour,
            outputs_info=[pt.as_tensor(np.full(patient_count, x)) for x in (10.0, 0.0)],
            non_sequences=[
                patient_rates[0],
                patient_rates[1],
                pm.LogNormal("saturation", 1.5, 0.4),
            ],
            n_steps=step_count,
            return_updates=False,
        )
        pm.Normal("seen", blood[1::4], pm.HalfNormal("noise"), observed=observed)
    return Target(model)


def build_seasonal_trend(seed: int, quarter_count: int = 120) -> Target:
    """Build a level, a slope and three seasonal states, with a Kalman filter in matrix form."""
    transition = linalg.block_diag([[1.0, 1], [0, 1]], [[-1, -1, -1], [1, 0, 0], [0, 1, 0]])
    rng, observation_vector = np.random.default_rng(seed), np.array([1.0, 0, 1, 0, 0])
    state, y = np.array([0, 0.1, 1, -0.5, 0.3]), []
    for _ in range(quarter_count):
        state = transition @ state + rng.normal(0, [0.3, 0.03, 0.15, 0, 0])
        y.append(rng.normal(observation_vector @ state, 0.4))

    def update_filter(observed: Any, mean: Any, covariance: Any, shocks: Any, noise: Any) -> Any:
        mean, covariance = transition @ mean, transition @ covariance @ transition.T + shocks
        cross_covariance, innovation = (
            covariance @ observation_vector,
            observed - observation_vector @ mean,
        )
        innovation_variance = observation_vector @ cross_covariance + noise
        log_likelihood = -0.5 * (pt.log(innovation_variance) + innovation**2 / innovation_variance)
        return (
            mean + cross_covariance * innovation / innovation_variance,
            covariance - pt.outer(cross_covariance, cross_covariance) / innovation_variance,
            log_likelihood,
        )

    with pm.Model() as model:
        variances = pm.HalfNormal("sd", [0.5, 0.1, 0.5, 1]) ** 2
        shocks = pt.diag(pt.concatenate([variances[:3], pt.zeros(2)]))
        *_, log_likelihood = pytensor.scan(
            update_filter,
            [pt.as_tensor(y)],
            [pt.zeros(5), 4 * pt.eye(5), None],
            [shocks, variances[3]],
            return_updates=False,
        )
        pm.Potential("fit", log_likelihood.sum())
    return Target(model)


def build_ordinal_ratings(
    seed: int, row_count: int = 5000, rater_count: int = 300, film_count: int = 80
) -> Target:
    """Build one to five stars, with crossed effects of the rater and the film."""
    rng = np.random.default_rng(seed)
    rater, film = (
        rng.integers(rater_count, size=row_count),
        rng.integers(film_count, size=row_count),
    )
    utility = rng.normal(0, 0.6, rater_count)[rater] + rng.normal(0, 1, film_count)[film]
    stars = np.digitize(utility + rng.logistic(size=row_count), [-2, -0.7, 0.5, 2])
    with pm.Model() as model:
        sd = pm.HalfNormal("sd", shape=2)
        lenience = sd[0] * pm.Normal("lenience", shape=rater_count)
        quality = pm.Normal("quality", 0, sd[1], shape=film_count)
        cutpoints = pm.Normal(
            "cuts", [-2, -1, 1, 2], 2, transform=pm.distributions.transforms.ordered
        )
        eta = lenience[rater] + quality[film]
        pm.OrderedLogistic("stars", eta, cutpoints, compute_p=False, observed=stars)
    return Target(model)


def build_varying_slopes(seed: int, row_count: int = 6000, school_count: int = 120) -> Target:
    """Build a robust regression with three correlated coefficients for each school."""
    rng = np.random.default_rng(seed)
    x = np.column_stack([np.ones(row_count), rng.normal(size=(row_count, 2))])
    school_coefficients = rng.multivariate_normal(
        [1, 0.5, -0.3], 0.05 + 0.1 * np.eye(3), school_count
    )
    school = rng.integers(school_count, size=row_count)
    y = (x * school_coefficients[school]).sum(1) + rng.standard_t(5, row_count)
    with pm.Model() as model:
        factor, *_ = pm.LKJCholeskyCov("factor", n=3, eta=2, sd_dist=pm.HalfNormal.dist())
        beta = pm.Normal("mean", shape=3) + pm.Normal("z", shape=(school_count, 3)) @ factor.T
        nu, sigma = pm.Gamma("nu", 2, 0.1), pm.HalfNormal("sigma")
        pm.StudentT("y", nu=nu, mu=(x * beta[school]).sum(1), sigma=sigma, observed=y)
    return Target(model)


def build_daily_counts(seed: int, day_count: int = 1500) -> Target:
    """Build counts with a weekday effect and a Hilbert-space Gaussian process trend."""
    rng, t = np.random.default_rng(seed), np.linspace(-2, 2, day_count)
    trend = 0.3 * np.sin(np.outer(t, [1.5, 4, 7]) + rng.uniform(0, 6, 3)).sum(1)
    weekday = np.arange(day_count) % 7
    counts = rng.poisson(np.exp(1 + trend + rng.normal(0, 0.2, 7)[weekday]))
    with pm.Model() as model:
        kernel = pm.gp.cov.Matern52(1, pm.LogNormal("length", -0.5, 0.5))
        gp = pm.gp.HSGP([50], c=1.5, cov_func=pm.HalfNormal("height") ** 2 * kernel)
        rate = pm.Normal("level", 1) + pm.ZeroSumNormal("weekday", 0.5, shape=7)[weekday]
        pm.Poisson("counts", pt.exp(rate + gp.prior("trend", t[:, None])), observed=counts)
    return Target(model)


TARGETS = [
    build_drug_clearance,
    build_seasonal_trend,
    build_ordinal_ratings,
    build_varying_slopes,
    build_daily_counts,
]
