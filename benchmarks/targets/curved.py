"""Posteriors that no fixed metric suits: hierarchies, shrinkage, ridges and support boundaries."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special, stats

from benchmarks.targets.target import Target, build_target_by_quadrature, integrate_out


def _build_hierarchy(seed: int, noise: np.ndarray, centred: bool) -> Target:
    """Build group means with an sd of 0.3, each observed once with the known sd `noise`."""
    y = np.random.default_rng(seed).normal(1, np.hypot(0.3, noise))
    with pm.Model() as model:
        mu, tau = pm.Normal("mu", 0, 5), pm.HalfNormal("tau", 2)
        pm.Deterministic("log_tau", pt.log(tau))
        if centred:
            theta = pm.Normal("theta", mu, tau, shape=y.size)
        else:
            theta = mu + tau * pm.Normal("z", shape=y.size)
        pm.Normal("y", theta, noise, observed=y)
    grid = np.linspace(-16, 3, 2000)
    variance = np.exp(2 * grid[:, None]) + noise**2
    precision, weighted_sum = (1 / variance).sum(1) + 1 / 25, (y / variance).sum(1)
    log_joint = stats.norm.logpdf(y, 0, np.sqrt(variance)).sum(1)
    log_joint += (weighted_sum**2 / precision - np.log(25 * precision)) / 2  # integrates out mu
    log_joint += stats.halfnorm.logpdf(np.exp(grid), scale=2) + grid
    edges = np.interp([0.1, 0.5], special.softmax(log_joint).cumsum(), grid)
    return build_target_by_quadrature(model, "log_tau", grid, log_joint, edges.tolist())


def build_centred_8(seed: int) -> Target:
    """Build eight weakly measured groups in the centred form, which is a funnel."""
    return _build_hierarchy(seed, np.ones(8), True)


def build_noncentred_8(seed: int) -> Target:
    """Build eight weakly measured groups in the non-centred form."""
    return _build_hierarchy(seed, np.ones(8), False)


def build_centred_5000(seed: int) -> Target:
    """Build 5,000 weakly measured groups in the centred form."""
    return _build_hierarchy(seed, np.ones(5000), True)


def build_noncentred_5000(seed: int) -> Target:
    """Build 5,000 weakly measured groups in the non-centred form."""
    return _build_hierarchy(seed, np.ones(5000), False)


def build_uneven_groups(seed: int) -> Target:
    """Build 4 precisely and 96 weakly measured groups, so that neither form suits them all."""
    return _build_hierarchy(seed, np.repeat([0.02, 3.0], [4, 96]), True)


def build_centred_walk(seed: int, size: int = 150) -> Target:
    """Build a centred random walk whose steps are small relative to the observation noise."""
    rng, times = np.random.default_rng(seed), np.arange(size)
    y = rng.normal(rng.normal(0, 0.02, size).cumsum())
    with pm.Model() as model:
        step = pm.LogNormal("step", -4, 1.5)
        pm.Deterministic("log_step", pt.log(step))
        level = pm.GaussianRandomWalk(
            "level", 0, step, init_dist=pm.Normal.dist(0, step), shape=size
        )
        pm.Normal("y", level, 1, observed=y)
    variances, directions = np.linalg.eigh(np.minimum.outer(times, times) + 1.0)
    grid = np.linspace(-13, 1, 2000)
    sds = np.sqrt(1 + np.exp(2 * grid[:, None]) * variances)
    log_joint = stats.norm.logpdf(y @ directions, 0, sds).sum(1)
    return build_target_by_quadrature(
        model, "log_step", grid, log_joint + stats.norm.logpdf(grid, -4, 1.5), [-5.0]
    )


def build_centred_horseshoe(seed: int, size: int = 30) -> Target:
    """Build six large means among zeros, each with a half-Cauchy scale of its own."""
    y = np.random.default_rng(seed).normal(4.0 * (np.arange(size) < 6))
    with pm.Model() as model:
        effect = pm.Normal("effect", 0, pm.HalfCauchy("scale", 0.05, shape=size))
        pm.Normal("y", effect, 1, observed=y)
    grid = np.linspace(-19, 13, 4000)
    scale, observed = np.exp(grid), y[:, None]
    log_joint = stats.halfcauchy.logpdf(scale, scale=0.05) + grid
    log_joint = log_joint + stats.norm.logpdf(observed, 0, np.hypot(1, scale))
    p, shrinkage = special.softmax(log_joint, 1), special.expit(2 * grid)
    mean, second_moment = (
        (p * shrinkage * observed).sum(1),
        (p * (shrinkage + (shrinkage * observed) ** 2)).sum(1),
    )
    moments = {"effect": (mean, np.sqrt(second_moment - mean**2))}
    return Target(model, moments, log_evidence=integrate_out(log_joint, grid).sum())


def build_product_ridge(seed: int, noise: float = 0.003) -> Target:
    """Build a posterior on two thin hyperbolas, by observing only a × b."""
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a", 0.5, 2) * pm.Normal("b", 0, 2), noise, observed=1.0)
    grid = np.linspace(-14, 14, 100_000)
    log_joint = stats.norm.logpdf(grid, 0.5, 2) + stats.norm.logpdf(1, 0, np.hypot(2 * grid, noise))
    return build_target_by_quadrature(model, "a", grid, log_joint, [-1.0, 0.0, 1.0])


def build_orthant(seed: int, size: int = 30) -> Target:
    """Build means that a `Potential` constrains to be positive, many with negative data."""
    y = np.random.default_rng(seed).normal(0.5, 1, size)
    with pm.Model() as model:
        x = pm.Normal("x", shape=size, initval=np.ones(size))
        pm.Potential("positive", pt.switch(x.min() > 0, 0, -np.inf))
        pm.Normal("y", x, 1, observed=y)
    unconstrained = stats.norm(y / 2, 0.5**0.5)
    distribution = stats.truncnorm(
        -unconstrained.mean() / unconstrained.std(),
        np.inf,
        unconstrained.mean(),
        unconstrained.std(),
    )
    log_evidence = (stats.norm.logpdf(y, 0, 2**0.5) + unconstrained.logsf(0)).sum()
    return Target(
        model, {"x": (distribution.mean(), distribution.std())}, log_evidence=log_evidence
    )


FORMS = [build_centred_8, build_noncentred_8, build_centred_5000, build_noncentred_5000]
TARGETS = [
    build_uneven_groups,
    build_centred_walk,
    build_centred_horseshoe,
    build_product_ridge,
    build_orthant,
]
