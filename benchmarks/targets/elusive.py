"""Posteriors on which a mode search can miss mass or find spurious modes, with no diagnostic."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import optimize, special, stats

from benchmarks.datasets import DATA_DIRECTORY
from benchmarks.targets.target import Target, build_target_by_quadrature


def build_oblique_modes(seed: int, dimension: int = 500) -> Target:
    """Build a field whose squared total is observed, so that its modes differ off the axes."""
    y = np.random.default_rng(seed).normal(0, 2**0.5, dimension)
    y -= y.mean() + 1.9 / np.sqrt(dimension)
    with pm.Model() as model:
        x = pm.Normal("x", shape=dimension)
        pm.Normal("y", x, observed=y)
        pm.Normal(
            "square",
            pm.Deterministic("total", x.sum() / np.sqrt(dimension) + 1) ** 2,
            3,
            observed=25.0,
        )
    grid = np.linspace(-10, 10, 8000)
    log_joint = stats.norm.logpdf(grid, 0.05, 0.5**0.5) + stats.norm.logpdf(25, grid**2, 3)
    return build_target_by_quadrature(
        model, "total", grid, log_joint + stats.norm.logpdf(y, 0, 2**0.5).sum(), [0.0]
    )


def build_null_or_effects(seed: int, group_count: int = 100) -> Target:
    """Build group effects that are either all in a spike at zero, or all outside it."""
    y, scales = (
        np.random.default_rng(seed).normal(0, 1.5**0.5, group_count),
        np.array([[0.02], [1.0]]),
    )
    log_prior = special.log_softmax(-stats.norm.logpdf(y, 0, np.hypot(1, scales)).sum(1))
    with pm.Model() as model:
        x = pm.Flat("x", shape=group_count)
        pm.Potential(
            "prior", pt.logsumexp(log_prior + pm.logp(pm.Normal.dist(0, scales), x).sum(1))
        )
        pm.Normal("y", x, observed=y)
    return Target(model, {}, lambda draws: 1 * (draws["x"].std(-1) > 0.12), np.full(2, 0.5))


def build_two_scales(seed: int, group_count: int = 100) -> Target:
    """Build a centred hierarchy whose prior favours a small sd, and whose data a large one."""
    y = np.random.default_rng(seed).normal(size=group_count)
    y *= 1.31 / np.sqrt(np.mean(y**2))
    with pm.Model() as model:
        effect_sd = pm.LogNormal("spread", -4, 1)
        pm.Deterministic("log_spread", pt.log(effect_sd))
        pm.Normal("y", pm.Normal("effect", 0, effect_sd, shape=group_count), observed=y)
    grid = np.linspace(-11, 2, 2000)
    log_joint = stats.norm.logpdf(y, 0, np.hypot(1, np.exp(grid[:, None]))).sum(1)
    return build_target_by_quadrature(
        model, "log_spread", grid, log_joint + stats.norm.logpdf(grid, -4), [-1.5]
    )


def build_shared_sign(seed: int, group_count: int = 40) -> Target:
    """Build effects with observed squares, whose signs are coupled by a common mean."""
    y = np.random.default_rng(seed).normal(4, 0.3, group_count)
    with pm.Model() as model:
        effect = pm.Normal("effect", pm.Normal("mean", 0.3, 2), 0.8, shape=group_count)
        pm.Normal("y", effect**2, 0.3, observed=y)
    grid, values = np.linspace(-4, 4, 800), np.linspace(-3, 3, 1200)
    prior = stats.norm.pdf(values, grid[:, None], 0.8) * np.gradient(values)
    log_joint = np.log(prior @ stats.norm.pdf(y, values[:, None] ** 2, 0.3)).sum(1)
    return build_target_by_quadrature(
        model, "mean", grid, log_joint + stats.norm.logpdf(grid, 0.3, 2), [0.0]
    )


def build_two_prevalences(seed: int, person_count: int = 200) -> Target:
    """Build a low or high prevalence with noisy tests. Only the low one has high density."""
    rates, noise = (
        np.array([[0.01], [0.4]]),
        np.random.default_rng(seed).normal(0, 1.5, person_count),
    )

    def compute_log_joint(y: np.ndarray) -> np.ndarray:
        positive, negative = stats.norm.pdf(y, [[1], [0]], 1.5)
        return np.log(rates * positive + (1 - rates) * negative).sum(1) - np.log(2)

    y = noise + optimize.brentq(
        lambda shift: np.diff(compute_log_joint(noise + shift)).item(), -2, 2
    )
    with pm.Model() as model:
        rate = pt.switch(pm.Bernoulli("common", 0.5), *rates[::-1, 0])
        pm.Normal("y", pm.Bernoulli("ill", rate, shape=person_count), 1.5, observed=y)
    return build_target_by_quadrature(model, "common", np.arange(2.0), compute_log_joint(y), [1])


def build_rare_category(seed: int, dimension: int = 10) -> Target:
    """Build a category with a prior of 1% that the data favour, and that shifts a latent vector."""
    y = np.random.default_rng(seed).normal(size=dimension)
    y += 1.5 + 2.2 / dimension - y.mean()
    with pm.Model() as model:
        pm.Normal(
            "y", pm.Normal("x", 3.0 * pm.Bernoulli("k", 0.01), 0.3, shape=dimension), observed=y
        )
    log_joint = np.log([0.99, 0.01]) + stats.norm.logpdf(y, [[0], [3]], np.hypot(1, 0.3)).sum(1)
    return build_target_by_quadrature(model, "k", np.arange(2.0), log_joint, [1])


def build_many_hypotheses(seed: int, template_count: int = 100) -> Target:
    """Build a choice among templates for a latent vector, observed between the last two."""
    templates = np.random.default_rng(seed).normal(0, 2, (template_count, 10))
    templates[-1] = templates[-2] + 1.5
    y = templates[-2] + 0.73
    with pm.Model() as model:
        template_index = pm.Categorical("k", np.full(template_count, 1 / template_count))
        pm.Normal("y", pm.Normal("x", pt.as_tensor(templates)[template_index], 0.3), observed=y)
    log_joint = stats.norm.logpdf(y, templates, np.hypot(1, 0.3)).sum(1) - np.log(template_count)
    reference = build_target_by_quadrature(
        model, "k", np.arange(float(template_count)), log_joint, [template_count - 1]
    )
    return Target(model, {}, reference.classify_draws, reference.weights, reference.log_evidence)


def build_excluded_band(seed: int, dimension: int = 10) -> Target:
    """Build a support of two components, each with negligible prior probability."""
    with pm.Model() as model:
        x = pm.Normal("x", 0.2, 0.7, shape=dimension, initval=np.full(dimension, 2.0))
        pm.Potential("allowed", pt.where((abs(x[0]) > 1.5) & (x[1:] > 0).all(), 0, -np.inf))
    mass = special.ndtr(np.array([-1.3, -1.7]) / 0.7)
    log_evidence = np.log(mass.sum()) + (dimension - 1) * special.log_ndtr(0.2 / 0.7)
    return Target(
        model, {}, lambda draws: 1 * (draws["x"][..., 0] < 0), mass / mass.sum(), log_evidence
    )


def build_vague_concentration(seed: int) -> Target:
    """Build a beta-binomial whose computed density is rounding noise in the prior's tail."""
    rng = np.random.default_rng(seed)
    y, grid = rng.binomial(50, rng.beta(6, 6, 30)), np.linspace(-3, 12, 3000)
    with pm.Model() as model:
        size = pt.exp(pm.Normal("log_size", 2, 5))
        pm.BetaBinomial("y", n=50, alpha=size, beta=size, observed=y)
    sizes = np.exp(grid)[:, None]
    log_joint = stats.betabinom.logpmf(y, 50, sizes, sizes).sum(1) + stats.norm.logpdf(grid, 2, 5)
    return build_target_by_quadrature(model, "log_size", grid, log_joint, [2.0])


def build_vague_tails(seed: int) -> Target:
    """Build a Student-t whose computed density is rounding noise for very large `nu`."""
    y, grid = np.random.default_rng(seed).standard_t(3, 200), np.linspace(-2, 12, 3000)
    with pm.Model() as model:
        pm.StudentT("y", nu=pt.exp(pm.Normal("log_nu", 2, 5)), observed=y)
    log_joint = stats.t.logpdf(y, np.exp(grid)[:, None]).sum(1) + stats.norm.logpdf(grid, 2, 5)
    return build_target_by_quadrature(model, "log_nu", grid, log_joint, [1.0])


def build_third_planet(seed: int) -> Target:
    """Build the period of a third planet of HD 164922, from 1 to 1,000 days, on real data.

    The reference values are from a grid of 70,000 frequencies, with the linear terms integrated
    exactly and the other parameters by importance sampling.
    """
    table = np.genfromtxt(DATA_DIRECTORY / "rv_hd164922.csv", delimiter=",", names=True, dtype=None)
    t, instrument = (
        table["time"] - 2_455_000,
        np.unique(table["instrument"], return_inverse=True)[1],
    )
    with pm.Model() as model:
        mean = pm.Normal("offset", 0, 5, shape=3)[instrument]
        third_period = pt.exp(pm.Uniform("log_period", 0, np.log(1000)))
        periods = pm.Normal("period_b", 1200, 20), pm.Normal("period_c", 75.75, 0.1), third_period
        for name, period, sd in zip("bcd", periods, (5, 5, 2), strict=True):
            phase, amplitude = (
                2 * np.pi * t / period,
                pm.Normal(f"amplitude_{name}", 0, sd, shape=2),
            )
            mean += amplitude[0] * pt.sin(phase) + amplitude[1] * pt.cos(phase)
        jitter = pm.HalfNormal("jitter", 5, shape=3)[instrument]
        pm.Normal("y", mean, pt.sqrt(table["error"] ** 2 + jitter**2), observed=table["velocity"])

    def is_outside_main_mode(draws: dict) -> np.ndarray:
        return 1 * (np.abs(np.exp(draws["log_period"]) - 12.469) > 0.04)

    return Target(model, {}, is_outside_main_mode, np.array([0.961, 0.039]), -1024.41)


TARGETS = [
    build_oblique_modes,
    build_null_or_effects,
    build_two_scales,
    build_shared_sign,
    build_two_prevalences,
    build_rare_category,
    build_many_hypotheses,
    build_excluded_band,
    build_vague_concentration,
    build_vague_tails,
    build_third_planet,
]
