"""Small posteriors with difficult geometry, priors or discrete variables."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special, stats

from benchmarks.targets.target import Target, build_target_by_quadrature, integrate_out


def build_funnel(seed: int) -> Target:
    """Build Neal's centred funnel, with three regions of its log variance."""
    with pm.Model() as model:
        pm.Normal("x", 0, pt.exp(pm.Normal("v", 0, 3) / 2), shape=9)
    grid = np.linspace(-20, 20, 8000)
    return build_target_by_quadrature(model, "v", grid, stats.norm.logpdf(grid, 0, 3), [-4.0, 4.0])


def build_cauchy_tails(seed: int) -> Target:
    """Build cauchy variables, whose density to the power 1/T has no integral for T ≥ 2."""
    with pm.Model() as model:
        pm.Cauchy("x", 0, 1, shape=3)
    edges = [-10.0, -1.0, 1.0, 10.0]
    weights = np.diff(stats.cauchy.cdf([-np.inf, *edges, np.inf]))
    return Target(model, {}, lambda draws: np.digitize(draws["x"][..., 0], edges), weights, 0.0)


def build_hidden_mode(seed: int) -> Target:
    """Build a posterior where chains that start near zero miss three quarters of the mass."""
    with pm.Model() as model:
        pm.NormalMixture(
            "y", [0.2, 0.8], pm.Normal("x", 0, 20) - np.array([0, 15]), 1, observed=0.0
        )
    grid = np.linspace(-10, 25, 7000)
    likelihood = 0.2 * stats.norm.pdf(grid) + 0.8 * stats.norm.pdf(grid, 15)
    return build_target_by_quadrature(
        model, "x", grid, np.log(likelihood) + stats.norm.logpdf(grid, 0, 20), [7.5]
    )


def build_ordered_normals(seed: int) -> Target:
    """Build an ordered variable, whose prior draws are not ordered."""
    with pm.Model() as model:
        ordered = pm.distributions.transforms.ordered
        x = pm.Normal("x", shape=3, transform=ordered, initval=[-1.0, 0.0, 1.0])
        pm.Normal("y", x, 1, observed=np.zeros(3))
    order_statistic = stats.order_statistic(
        stats.Normal(mu=0, sigma=0.5**0.5), r=np.arange(1, 4), n=3
    )
    return Target(model, {"x": (order_statistic.mean(), order_statistic.standard_deviation())})


def build_uniform_bound(seed: int) -> Target:
    """Build a posterior whose maximum is on its support boundary, inside the prior's range."""
    with pm.Model() as model:
        bound = pm.Exponential("bound", 0.2, initval=9.0)
        pm.Uniform("y", 0, bound, observed=[1.0, 2.5, 4.0, 5.5, 7.0])
    grid = np.arange(7.0005, 100, 0.001)
    log_joint = stats.expon.logpdf(grid, scale=5) - 5 * np.log(grid)
    return build_target_by_quadrature(model, "bound", grid, log_joint, [8.0])


def build_discrete_switch(seed: int) -> Target:
    """Build an indicator and a continuous vector that can only change mode together."""
    prior, centres = [0.5, 0.3, 0.2], np.outer([-6.0, 0.0, 6.0], np.ones(4))
    with pm.Model() as model:
        x = pm.Normal("x", pt.as_tensor(centres)[pm.Categorical("k", prior)], 0.5)
        pm.Normal("y", x, 10, observed=np.full(4, 3.0))
    log_joint = np.log(prior) + stats.norm.logpdf(3, centres, np.hypot(10, 0.5)).sum(1)
    return build_target_by_quadrature(model, "k", np.arange(3.0), log_joint, [1, 2])


def build_latent_labels(seed: int) -> Target:
    """Build a mixture with 40 sampled binary labels, all of which flip between the two modes."""
    y = np.random.default_rng(seed).normal(np.repeat([-2, 2], 20))
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 5, shape=2)
        pm.Normal("y", mu[pm.Bernoulli("z", 0.5, shape=40)], 1, observed=y)
    grid = np.linspace(-4, 4, 201)
    likelihood, prior = stats.norm.pdf(y, grid[:, None]), stats.norm.logpdf(grid, 0, 5)
    log_joint = np.log((likelihood + likelihood[:, None]) / 2).sum(-1) + prior + prior[:, None]
    log_evidence = float(integrate_out(integrate_out(log_joint, grid), grid))
    return Target(
        model, {}, lambda draws: 1 * (draws["mu"][..., 0] > 0), np.full(2, 0.5), log_evidence
    )


def build_aligned_spins(seed: int, spin_count: int = 30) -> Target:
    """Build positively coupled binary variables, with modes near all 0 and all 1."""
    with pm.Model() as model:
        total = pt.sum(2 * pm.Bernoulli("spin", 0.5, shape=spin_count) - 1)
        pm.Potential("coupling", total**2 / spin_count + 0.02 * total)
    one_counts = np.arange(spin_count + 1)
    log_joint = (
        stats.binom.logpmf(one_counts, spin_count, 0.5)
        + (2 * one_counts - spin_count) ** 2 / spin_count
        + 0.02 * (2 * one_counts - spin_count)
    )
    weights = np.bincount(one_counts > spin_count / 2, special.softmax(log_joint))
    log_evidence = float(special.logsumexp(log_joint))
    return Target(
        model, {}, lambda draws: 1 * (draws["spin"].sum(-1) > spin_count / 2), weights, log_evidence
    )


def build_change_point(seed: int) -> Target:
    """Build a discrete change point in counts that have two."""
    first_half = np.random.default_rng(seed).poisson(np.repeat([3.0, 1.0], 25))
    y, t = np.concatenate([first_half, first_half[::-1]]), np.arange(100)
    with pm.Model() as model:
        change_time, rate = pm.DiscreteUniform("when", 0, 99), pm.Exponential("rate", 1, shape=2)
        pm.Poisson("y", pt.where(t < change_time, rate[0], rate[1]), observed=y)
    sums, lengths = np.cumsum(y) - y, t
    log_joint = -special.gammaln(y + 1).sum() - np.log(100)
    for total, n in ((sums, lengths), (y.sum() - sums, 100 - lengths)):
        log_joint = log_joint + special.gammaln(total + 1) - (total + 1) * np.log(n + 1)
    return build_target_by_quadrature(model, "when", 1.0 * t, log_joint, [50])


def build_unknown_total(seed: int) -> Target:
    """Build a count and a detection rate, of which the data identify mainly the product."""
    y = np.array([31, 28, 35, 30, 25])
    with pm.Model() as model:
        pm.Binomial("y", pm.Poisson("total", 200), pm.Beta("p", 1, 1), observed=y)
    total = np.arange(35.0, 400)
    log_joint = stats.poisson.logpmf(total, 200) + np.log(special.comb(total[:, None], y)).sum(1)
    log_joint += special.betaln(y.sum() + 1, y.size * total - y.sum() + 1)
    return build_target_by_quadrature(model, "total", total, log_joint, [200])


def build_opposite_angles(seed: int) -> Target:
    """Build an angle with two modes, one of them where -π meets π."""
    with pm.Model() as model:
        pm.Potential("axis", 12 * pt.cos(2 * (pm.VonMises("angle", 3.0, 0.5) - 3.1)))
    grid = np.pi * np.linspace(-0.9999, 0.9999, 10_000)
    log_joint = stats.vonmises.logpdf(grid, 0.5, 3.0) + 12 * np.cos(2 * (grid - 3.1))
    return build_target_by_quadrature(model, "angle", grid, log_joint, [-1.6, 1.6])


def build_undefined_region(seed: int) -> Target:
    """Build a log density that is NaN on half of the line."""
    with pm.Model() as model:
        pm.Normal("y", pt.sqrt(pm.Normal("x", 1, 2)), 1, observed=0.5)
    grid = np.arange(0.0005, 15, 0.001)
    log_joint = stats.norm.logpdf(grid, 1, 2) + stats.norm.logpdf(0.5, np.sqrt(grid))
    return build_target_by_quadrature(model, "x", grid, log_joint, [1.0])


def build_flat_priors(seed: int) -> Target:
    """Build flat and half-flat priors on a root and a scale, with data far from the origin."""
    y = np.random.default_rng(seed).normal(400, 3, 20)
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("root") ** 2, pm.HalfFlat("sd"), observed=y)
    grid = np.linspace(-21, 21, 42_000)
    log_joint = -(y.size - 1) / 2 * np.log(((y - grid[:, None] ** 2) ** 2).sum(1))
    reference = build_target_by_quadrature(model, "root", grid, log_joint, [0.0])
    return Target(model, reference.moments, reference.classify_draws, reference.weights)


TARGETS = [
    build_funnel,
    build_cauchy_tails,
    build_hidden_mode,
    build_ordered_normals,
    build_uniform_bound,
    build_discrete_switch,
    build_latent_labels,
    build_aligned_spins,
    build_change_point,
    build_unknown_total,
    build_opposite_angles,
    build_undefined_region,
    build_flat_priors,
]
