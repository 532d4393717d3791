"""Posteriors with one mode, on simulated data, to time samplers on."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import signal, special, stats

from benchmarks.targets.target import Target


def build_group_means(seed: int) -> Target:
    """Build ten noisy group means, partly pooled and not centred."""
    rng = np.random.default_rng(seed)
    error = rng.uniform(8, 18, 10)
    with pm.Model() as model:
        effect = pm.Normal("mu", 0, 5) + pm.HalfCauchy("tau", 5) * pm.Normal("z", shape=10)
        pm.Normal("y", effect, error, observed=rng.normal(5, np.hypot(error, 4)))
    return Target(model)


def build_collinear_regression(seed: int) -> Target:
    """Build a regression on 3,000 rows of 20 uncentred predictors that share three factors."""
    rng = np.random.default_rng(seed)
    x = 2 + rng.normal(size=(3000, 3)) @ rng.normal(size=(3, 20)) + rng.normal(0, 0.1, (3000, 20))
    with pm.Model() as model:
        mean = pm.Flat("intercept") + x @ pm.Normal("beta", shape=20)
        pm.Normal("y", mean, pm.HalfNormal("sd", 3), observed=rng.normal(x @ rng.normal(size=20)))
    return Target(model)


def build_latent_process(seed: int) -> Target:
    """Build counts whose log rate is a Gaussian process with unknown length and amplitude."""
    x = np.linspace(-10, 10, 15)[:, None]
    counts = np.random.default_rng(seed).poisson(np.exp(2.5 + np.sin(x[:, 0] / 3)))
    with pm.Model() as model:
        kernel = pm.gp.cov.ExpQuad(1, ls=pm.Gamma("length", 25, 4))
        log_rate = pm.gp.Latent(cov_func=pm.HalfNormal("height", 2) ** 2 * kernel).prior("f", X=x)
        pm.Poisson("counts", pt.exp(log_rate), observed=counts)
    return Target(model)


def build_correlated_normal(seed: int, dim: int = 500) -> Target:
    """Build a dense normal with condition number 1,000, then rescaled over two decades."""
    rng = np.random.default_rng(seed)
    root = 10 ** rng.uniform(-1, 1, (dim, 1)) * stats.ortho_group.rvs(dim, random_state=rng)
    covariance = (root * np.geomspace(1e-3, 1, dim)) @ root.T
    sd = np.sqrt(np.diag(covariance))
    mean = sd * rng.normal(0, 2, dim)
    with pm.Model() as model:
        offset = pm.Flat("x", shape=dim) - mean
        pm.Potential("density", -0.5 * offset @ (np.linalg.inv(covariance) @ offset))
    return Target(model, {"x": (mean, sd)})


def build_hierarchical_logistic(
    seed: int, row_count: int = 10_000, group_count: int = 100
) -> Target:
    """Build a logistic regression with correlated predictors, and group intercepts and slopes."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, 20)) + rng.normal(1, 1.5, (row_count, 1))
    group = rng.integers(group_count, size=row_count)
    varying = rng.normal(0, [[0.7], [0.2]], (2, group_count))[:, group]
    probability = special.expit(x @ rng.normal(0, 0.2, 20) + varying[0] + varying[1] * x[:, 0])
    with pm.Model() as model:
        effect = pm.HalfNormal("spread", shape=(2, 1)) * pm.Normal("z", shape=(2, group_count))
        logit = pm.Normal("intercept", 0, 2) + x @ pm.Normal("beta", shape=20)
        logit += effect[0, group] + effect[1, group] * x[:, 0]
        pm.Bernoulli("y", logit_p=logit, observed=rng.random(row_count) < probability)
    return Target(model)


def build_stochastic_volatility(seed: int, day_count: int = 1000) -> Target:
    """Build a random-walk log volatility with Student-t returns and an inexpensive gradient."""
    rng = np.random.default_rng(seed)
    log_sd = signal.lfilter([1], [1, -0.99], rng.normal(0, 0.08, day_count)) - 4.5
    with pm.Model() as model:
        steps = pm.HalfNormal("step", 0.2) * pm.Normal("z", shape=day_count)
        sd = pt.exp(pm.Normal("start", -4.5, 1) + pt.cumsum(steps))
        returns = np.exp(log_sd) * rng.standard_t(8, day_count)
        pm.StudentT("y", nu=pm.Gamma("nu", 2, 0.1), sigma=sd, observed=returns)
    return Target(model)


SMALL = [build_group_means, build_collinear_regression, build_latent_process]
LARGE = [build_correlated_normal, build_hierarchical_logistic, build_stochastic_volatility]
