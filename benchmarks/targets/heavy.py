"""Posteriors with one mode and an expensive gradient, on simulated data.

The defaults were tuned on `TUNED_ON`, and the compiled gradient on those and on `PROFILED`.
"""

from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from scipy import integrate, ndimage, signal, special

from benchmarks.targets.ordinary import build_hierarchical_logistic
from benchmarks.targets.target import Target


def build_disease_map(seed: int, side: int = 45) -> Target:
    """Build counts on a lattice, with spatial and unstructured effects for each area (BYM2)."""
    rng, n = np.random.default_rng(seed), side**2
    cell = np.arange(n).reshape(side, side)
    edge_starts = np.concatenate([cell[1:], cell[:, 1:]], axis=None)
    edge_ends = np.concatenate([cell[:-1], cell[:, :-1]], axis=None)
    field = ndimage.gaussian_filter(rng.normal(size=(side, side)), 3).ravel()
    expected = rng.lognormal(1, 0.8, n)
    counts = rng.poisson(expected * rng.lognormal(0.6 * field / field.std(), 0.3))
    with pm.Model() as model:
        spatial, spatial_fraction = pm.Flat("spatial", shape=n), pm.Beta("share", 0.5, 0.5)
        pm.Potential("neighbours", -0.5 * ((spatial[edge_starts] - spatial[edge_ends]) ** 2).sum())
        pm.Potential("centred", -0.5 * (spatial.mean() / 0.001) ** 2)
        effect = pt.sqrt(spatial_fraction) * spatial + pt.sqrt(1 - spatial_fraction) * pm.Normal(
            "local", shape=n
        )
        risk = pt.exp(pm.Normal("level") + pm.HalfNormal("spread") * effect)
        pm.Poisson("counts", expected * risk, observed=counts)
    return Target(model)


def build_item_response(seed: int, person_count: int = 1000, item_count: int = 30) -> Target:
    """Build a two-parameter item response model, in which every person answers every item."""
    rng = np.random.default_rng(seed)
    margin = rng.normal(size=(person_count, 1)) - rng.normal(size=item_count)
    is_correct = rng.random(margin.shape) < special.expit(
        rng.lognormal(0, 0.3, item_count) * margin
    )
    with pm.Model() as model:
        centre, sd = pm.Normal("centre", shape=2), pm.HalfNormal("spread", shape=2)
        slope = pm.LogNormal("slope", centre[0], sd[0], shape=item_count)
        difficulty = pm.Normal("difficulty", centre[1], sd[1], shape=item_count)
        ability = pm.Normal("ability", shape=(person_count, 1))
        pm.Bernoulli("right", logit_p=slope * (ability - difficulty), observed=is_correct)
    return Target(model)


def build_gaussian_process(seed: int, point_count: int = 200) -> Target:
    """Build a marginal Gaussian process: three parameters, and a Cholesky factor per evaluation."""
    rng = np.random.default_rng(seed)
    x = np.sort(rng.uniform(0, 10, point_count))
    with pm.Model() as model:
        kernel = pm.gp.cov.Matern52(1, pm.LogNormal("length"))
        pm.gp.Marginal(cov_func=pm.HalfNormal("height", 2) ** 2 * kernel).marginal_likelihood(
            "y", x[:, None], rng.normal(np.sin(1.5 * x), 0.3), sigma=pm.HalfNormal("noise")
        )
    return Target(model)


def build_sparse_logistic(seed: int, row_count: int = 100, column_count: int = 500) -> Target:
    """Build a logistic regression with more predictors than rows, and a regularised horseshoe."""
    rng = np.random.default_rng(seed)
    x = rng.normal(rng.normal(0, 0.5, (row_count, 1)), 1, (row_count, column_count))
    y = rng.random(row_count) < special.expit(x[:, :3] @ [2.0, -1.5, 1.0])
    with pm.Model() as model:
        scale = pm.HalfCauchy("overall", 0.002) * pm.HalfCauchy("local", 1, shape=column_count)
        beta = pm.Normal("z", shape=column_count) * scale / pt.sqrt(1 + scale**2 / 4)
        pm.Bernoulli("y", logit_p=pm.Normal("intercept", 0, 2) + x @ beta, observed=y)
    return Target(model)


def build_epidemic_ode(seed: int, day_count: int = 120) -> Target:
    """Build daily cases from an SEIR equation, which a `scan` solves by the midpoint rule."""

    def compute_derivative(*state_and_rates: Any) -> tuple[Any, ...]:
        susceptible, exposed, infectious, infection, onset, recovery = state_and_rates
        incidence = infection * susceptible * infectious
        return -incidence, incidence - onset * exposed, onset * exposed - recovery * infectious

    def advance_day(*state_and_rates: Any) -> list[Any]:
        state, rates = state_and_rates[:3], state_and_rates[3:]
        midpoint = [
            x + dx / 2 for x, dx in zip(state, compute_derivative(*state, *rates), strict=True)
        ]
        return [x + dx for x, dx in zip(state, compute_derivative(*midpoint, *rates), strict=True)]

    truth = integrate.odeint(
        lambda x, _: compute_derivative(*x, 0.45, 0.3, 0.2), [1, 0, 1e-4], range(day_count + 1)
    )
    cases = np.random.default_rng(seed).negative_binomial(20, 20 / (20 + 1e4 * truth[1:, 1]))
    with pm.Model() as model:
        rates = pm.LogNormal("rates", np.log([0.5, 0.3, 0.2]), 0.3)
        start = pt.cast(pt.stack([1, 0, pm.LogNormal("seeded", -9, 1)]), "float64")
        _, exposed, _ = pytensor.scan(
            advance_day,
            outputs_info=list(start),
            non_sequences=list(rates),
            n_steps=day_count,
            return_updates=False,
        )
        reported = 1e5 * pm.Beta("reported", 2, 5) * rates[1] * exposed
        pm.NegativeBinomial("cases", reported, pm.Gamma("alpha", 2, 0.1), observed=cases)
    return Target(model)


def build_kalman_filter(seed: int, day_count: int = 300) -> Target:
    """Build a random-walk level plus an autoregression and noise, filtered by a `scan`."""
    rng = np.random.default_rng(seed)
    cycle = signal.lfilter([1], [1, -0.7], rng.normal(0, 0.8, day_count))
    y = rng.normal(rng.normal(0, 0.15, day_count).cumsum() + cycle, 0.5)

    def update_filter(
        observed: Any, mean: Any, covariance: Any, transition: Any, variances: Any
    ) -> Any:
        mean = transition * mean
        covariance = pt.outer(transition, transition) * covariance + pt.diag(variances[:2])
        cross_covariance, innovation = covariance.sum(1), observed - mean.sum()
        innovation_variance = cross_covariance.sum() + variances[2]
        log_likelihood = -0.5 * (pt.log(innovation_variance) + innovation**2 / innovation_variance)
        return (
            mean + cross_covariance * innovation / innovation_variance,
            covariance - pt.outer(cross_covariance, cross_covariance) / innovation_variance,
            log_likelihood,
        )

    with pm.Model() as model:
        transition = pt.stack([1, pm.Beta("memory", 4, 2)])
        variances = pm.LogNormal("sd", [-2, 0, -1], 0.7) ** 2
        *_, log_likelihood = pytensor.scan(
            update_filter,
            [pt.as_tensor(y)],
            [pt.zeros(2), 4 * pt.eye(2), None],
            [transition, variances],
            return_updates=False,
        )
        pm.Potential("fit", log_likelihood.sum())
    return Target(model)


def build_frailty_survival(
    seed: int, patient_count: int = 10_000, clinic_count: int = 150
) -> Target:
    """Build censored Weibull times, with a frailty for each clinic."""
    rng = np.random.default_rng(seed)
    x, clinic = rng.normal(size=(patient_count, 12)), rng.integers(clinic_count, size=patient_count)
    risk = x @ rng.normal(0, 0.2, 12) + rng.normal(-1, 0.4, clinic_count)[clinic]
    death = (rng.exponential(size=patient_count) / np.exp(risk)) ** (1 / 1.3)
    end = rng.uniform(1, 4, patient_count)
    with pm.Model() as model:
        frailty = pm.Normal(
            "frailty", pm.Normal("level", 0, 2), pm.HalfNormal("sd"), shape=clinic_count
        )
        shape = pm.LogNormal("shape", 0, 0.5)
        log_risk = x @ pm.Normal("beta", shape=12) + frailty[clinic]
        times = pm.Weibull.dist(shape, pt.exp(-log_risk / shape))
        pm.Censored("time", times, lower=None, upper=end, observed=np.minimum(death, end))
    return Target(model)


def build_softmax_regression(
    seed: int, row_count: int = 4000, column_count: int = 15, class_count: int = 6
) -> Target:
    """Build a choice among six classes, from correlated predictors."""
    rng = np.random.default_rng(seed)
    x = rng.normal(rng.normal(0.5, 1, (row_count, 1)), 1, (row_count, column_count))
    utility = x @ rng.normal(0, 0.3, (column_count, class_count)) + rng.gumbel(
        size=(row_count, class_count)
    )
    with pm.Model() as model:
        beta = pm.ZeroSumNormal("beta", pm.HalfNormal("sd"), shape=(column_count, class_count))
        logit = pm.ZeroSumNormal("level", 2, shape=class_count) + x @ beta
        pm.Categorical("choice", logit_p=logit, observed=utility.argmax(1))
    return Target(model)


def build_gene_counts(seed: int, gene_count: int = 250, sample_count: int = 24) -> Target:
    """Build negative binomial counts, with a level, an effect and a dispersion for each gene."""
    rng, treated = np.random.default_rng(seed), np.arange(sample_count)[:, None] % 2
    mean = np.exp(rng.normal(3, 1.2, gene_count) + treated * 0.3 * rng.standard_t(4, gene_count))
    size = rng.lognormal(2, 0.5, gene_count)
    counts = rng.negative_binomial(size, size / (size + mean))
    with pm.Model() as model:
        centre, sd = pm.Normal("centre", 2, 2, shape=2), pm.HalfNormal("spread", shape=3)
        level = pm.Normal("level", centre[0], sd[0], shape=gene_count)
        alpha = pm.LogNormal("alpha", centre[1], sd[1], shape=gene_count)
        effect = pm.StudentT("effect", nu=4, sigma=sd[2], shape=gene_count)
        pm.NegativeBinomial("counts", pt.exp(level + treated * effect), alpha, observed=counts)
    return Target(model)


TUNED_ON = [
    build_hierarchical_logistic,
    build_disease_map,
    build_item_response,
    build_gaussian_process,
    build_sparse_logistic,
]
PROFILED = [
    build_epidemic_ode,
    build_kalman_filter,
    build_frailty_survival,
    build_softmax_regression,
    build_gene_counts,
]
