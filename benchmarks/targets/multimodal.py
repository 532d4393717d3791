"""Multimodal posteriors that defeat NUTS, SMC or plain tempering, each in its own way."""

from itertools import permutations
from math import factorial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special, stats

from benchmarks.targets import radial_velocity
from benchmarks.targets.target import Draws, Target, build_target_by_quadrature, integrate_out


def build_normal_mixture(centres: np.ndarray, widths: np.ndarray, weights: np.ndarray) -> Target:
    """Build a N(0, 10²) prior, and a likelihood that gives the components posterior `weights`."""
    shrinkage = 100 / (100 + widths**2)
    means, sds = shrinkage * centres, np.sqrt(shrinkage) * widths
    log_factor = np.log(weights) - stats.norm.logpdf(centres, 0, np.hypot(10, widths)).sum(1)
    with pm.Model() as model:
        x = pm.Normal("x", 0, 10, shape=centres.shape[1])
        components = pm.logp(pm.Normal.dist(centres, widths), x).sum(1)
        pm.Potential("likelihood", pt.logsumexp(log_factor + components))

    def classify_draws(draws: Draws) -> np.ndarray:
        return stats.norm.logpdf(draws["x"][..., None, :], means, sds).sum(-1).argmax(-1)

    mean = weights @ means
    sd = np.sqrt(weights @ (sds**2 + (means - mean) ** 2))
    return Target(model, {"x": (mean, sd)}, classify_draws, weights, 0.0)


def build_eight_modes(seed: int) -> Target:
    """Build eight normals in 50 dimensions, some 30 sd apart, with unequal weights."""
    centres = np.random.default_rng(seed).normal(0, 3, (8, 50))
    return build_normal_mixture(centres, np.ones((8, 50)), np.arange(1, 9) / 36)


def build_unequal_widths(seed: int) -> Target:
    """Build three modes, with half the mass in one with 1/1000 of the widest one's volume."""
    rng = np.random.default_rng(seed)
    widths = np.array([[0.85], [1.0], [1.2]]) * rng.uniform(0.9, 1.1, (3, 20))
    return build_normal_mixture(rng.choice([-9.0, 9.0], (3, 20)), widths, np.array([0.5, 0.3, 0.2]))


def build_many_wells(seed: int, dim: int = 16, rotated: bool = False) -> Target:
    """Build 2^`dim` modes, whose regions count the positive coordinates.

    If `rotated`, the modes do not factorise by coordinate, and are too many to enumerate.
    """
    rng = np.random.default_rng(seed)
    tilt = rng.uniform(-0.6, 0.6, dim)
    rotation = stats.ortho_group.rvs(dim, random_state=rng) if rotated else np.eye(dim)
    with pm.Model() as model:
        x = pm.Normal("x", 0, 1.5, shape=dim)
        x = x @ rotation if rotated else x
        pm.Potential("wells", pt.sum(tilt * x - 16 * (x**2 - 1) ** 2))
    grid = np.linspace(-3, 3, 6000)
    log_joint = stats.norm.logpdf(grid, 0, 1.5) + np.outer(tilt, grid) - 16 * (grid**2 - 1) ** 2
    p = special.softmax(log_joint, axis=1)
    weights = stats.poisson_binom.pmf(np.arange(dim + 1), p @ (grid > 0))
    moments = {"x": (rotation @ p @ grid, np.sqrt(rotation**2 @ (p @ grid**2 - (p @ grid) ** 2)))}
    log_evidence = float(integrate_out(log_joint, grid).sum())
    return Target(
        model, moments, lambda draws: (draws["x"] @ rotation > 0).sum(-1), weights, log_evidence
    )


def build_label_switching(seed: int, component_count: int = 3) -> Target:
    """Return a mixture with exchangeable priors: k! modes of equal weight."""
    rng = np.random.default_rng(seed)
    group = rng.choice(component_count, 200, p=special.softmax(np.linspace(0, 1, component_count)))
    y = rng.normal(
        5.5 * (group - (component_count - 1) / 2), np.linspace(0.6, 1.3, component_count)[group]
    )
    with pm.Model() as model:
        weights = pm.Dirichlet("w", np.full(component_count, 2.0))
        mu, sigma = (
            pm.Normal("mu", 0, 10, shape=component_count),
            pm.LogNormal("sigma", 0, 0.7, shape=component_count),
        )
        pm.NormalMixture("y", weights, mu, sigma, observed=y)
    orders = np.array(list(permutations(range(component_count))))

    def classify_draws(draws: Draws) -> np.ndarray:
        return (draws["mu"].argsort()[..., None, :] == orders).all(-1).argmax(-1)

    return Target(
        model,
        {},
        classify_draws,
        np.full(factorial(component_count), 1 / factorial(component_count)),
    )


def build_aliased_frequency(seed: int) -> Target:
    """Build a sinusoid observed about once a night, with three aliases and many side lobes."""
    rng = np.random.default_rng(seed)
    t = rng.choice(60, 40, replace=False) + rng.normal(0, 0.012, 40)
    y = rng.normal(2 * np.sin(2 * np.pi * 1.23 * t + 0.4))
    with pm.Model() as model:
        phase = 2 * np.pi * t * pm.Uniform("f", 0.6, 2.6)
        amplitude = pm.Normal("amplitude", 0, 3, shape=2)
        pm.Normal("y", amplitude[0] * pt.sin(phase) + amplitude[1] * pt.cos(phase), 1, observed=y)
    grid = np.linspace(0.6, 2.6, 40001)
    angle = 2 * np.pi * np.outer(grid, t)
    design = np.stack([np.sin(angle), np.cos(angle)], axis=1)
    log_joint = radial_velocity.compute_linear_evidence(design, y, np.ones(40), 3.0) - np.log(2)
    return build_target_by_quadrature(model, "f", grid, log_joint, [1.0, 1.5, 2.0])


def build_k2_24_period(seed: int) -> Target:
    """Build the multimodal orbital period of K2-24, from 32 real radial velocities."""
    data = radial_velocity.load_k2_24()
    model, edges = radial_velocity.build_orbit_model(data), list(np.log([3, 5, 13, 17, 28]))
    return build_target_by_quadrature(
        model, "log_period", *radial_velocity.compute_log_period_density(data), edges
    )


def build_signed_factor(seed: int) -> Target:
    """Build a one-factor model with 100 sampled scores and two modes of equal weight."""
    rng = np.random.default_rng(seed)
    truth = rng.choice([-1, 1], 8) * rng.uniform(0.6, 1.4, 8)
    y = rng.normal(np.outer(rng.normal(size=100), truth), 0.6)
    with pm.Model() as model:
        mean = pt.outer(pm.Normal("score", shape=100), pm.Normal("loading", shape=8))
        pm.Normal("y", mean, pm.HalfNormal("noise", shape=8), observed=y)
    return Target(model, {}, lambda draws: 1 * (draws["loading"] @ truth > 0), np.full(2, 0.5))


TARGETS = [
    build_eight_modes,
    build_unequal_widths,
    build_many_wells,
    build_label_switching,
    build_aliased_frequency,
    build_k2_24_period,
    build_signed_factor,
]
