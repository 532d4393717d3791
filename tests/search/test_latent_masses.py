"""Modes whose joint maximum over latent variables says nothing about their mass."""

from functools import reduce

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import optimize, special, stats

import pymc_vb as vb
from benchmarks.targets.target import Target
from pymc_vb.search.marginal import get_field_transform
from tests.steps.tempering import MAX_Z_SCORE, compute_max_error, run_sampler

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("without_latent_blocks")]


def compute_markov_log_likelihood(log_emissions, change_probability):
    log_transition = np.log(np.where(np.eye(2), 1 - change_probability, change_probability))
    log_filter = np.log([0.5, 0.5]) + log_emissions[0]
    for row in log_emissions[1:]:
        log_filter = special.logsumexp(log_filter[:, None] + log_transition, axis=0) + row
    return special.logsumexp(log_filter)


@pytest.mark.parametrize("changes", [(0.03, 0.5), (0.5, 0.03)])
def test_modes_that_differ_in_the_persistence_of_a_hidden_chain(changes):
    rng, length = np.random.default_rng(3), 150
    y = rng.normal(0.3 * (np.cumsum(rng.random(length) < 0.1) % 2), 1)
    log_emissions = stats.norm.logpdf(y[:, None], [0, 0.3])
    log_masses = [compute_markov_log_likelihood(log_emissions, change) for change in changes]
    with pm.Model() as model:
        change = pt.as_tensor(changes)[pm.Bernoulli("k", 0.5)]
        state = pm.Bernoulli("state", 0.5, shape=length)
        pm.Potential("links", pt.log(pt.where(pt.neq(state[1:], state[:-1]), change, 1 - change)))
        pm.Normal("y", 0.3 * state, 1, observed=y)
    idata = run_sampler(model)
    target = Target(model, {}, lambda draws: draws["k"], special.softmax(log_masses))
    assert compute_max_error(target, idata) < MAX_Z_SCORE
    evidence = vb.log_evidence(idata, model=model, target_se=0.05)
    expected = special.logsumexp(log_masses) + length * np.log(0.5)
    assert abs(evidence["log_evidence"] - expected) < MAX_Z_SCORE * evidence["se"]


def test_narrow_mode_of_swept_effects_is_kept_despite_its_low_entropy_estimate():
    """The effects are seen through an asymmetric V. In its steep branch they seldom move."""
    observed = 3 + 0.6 * stats.zscore(np.random.default_rng(0).normal(size=60))
    with pm.Model() as model:
        effect = pm.Normal("effect", pm.Normal("mu", 0, 3), pm.LogNormal("sd", -0.7, 0.8), shape=60)
        pm.Normal("y", pt.maximum(effect, -2.5 * effect), 0.3, observed=observed)
    # No effect is near 0, so each mode is a normal hierarchy with one slope.
    slope = np.array([1, -2.5])[:, None, None]
    mean, log_sd = np.meshgrid(np.linspace(2, 4, 201), np.linspace(-5, 1, 121))
    total_sd = np.hypot(0.3, slope * np.exp(log_sd))[..., None]
    log_mass = stats.norm.logpdf(observed, mean[..., None], total_sd).sum(-1) - np.log(abs(slope))
    log_mass += stats.norm.logpdf(mean / slope, 0, 3) + stats.norm.logpdf(log_sd, -0.7, 0.8)
    weights = special.softmax(log_mass).sum((1, 2))
    target = Target(model, {}, lambda draws: draws["mu"] < 0, weights)
    assert compute_max_error(target, run_sampler(model)) < MAX_Z_SCORE


@pytest.mark.parametrize("seed", range(2))
def test_funnel_mode_is_kept_despite_its_laplace_approximation(seed):
    """With a positive slope the group effects are redundant, and their maximum is in the neck."""
    rng = np.random.default_rng(seed)
    x = stats.zscore(rng.normal(size=14))
    y = 3 * x + rng.normal(size=x.size)
    slope, log_sd = np.meshgrid(np.linspace(-4, 4, 801), np.linspace(-5, 4, 91))
    total_sd = np.sqrt(1 + np.exp(2 * log_sd))[..., None]
    log_mass = stats.norm.logpdf(y, slope[..., None] * x, total_sd).sum(-1)
    log_mass += stats.norm.logpdf(log_sd, 0, 0.7) + stats.norm.logpdf(9, slope**2, 0.5)

    def compute_positive_weight(prior_mean):
        return special.softmax(log_mass + stats.norm.logpdf(slope, prior_mean))[slope > 0].sum()

    prior_mean = min(np.arange(-8, 0, 0.05), key=lambda m: abs(compute_positive_weight(m) - 0.5))
    with pm.Model() as model:
        coefficient = pm.Normal("slope", prior_mean, 1)
        pm.Normal("square", coefficient**2, 0.5, observed=9.0)
        effect = pm.Normal("effect", 0, pm.LogNormal("sd", 0, 0.7), shape=x.size)
        pm.Normal("y", coefficient * x + effect, 1, observed=y)
    weight = compute_positive_weight(prior_mean)
    target = Target(model, {}, lambda draws: draws["slope"] > 0, np.array([1 - weight, weight]))
    assert compute_max_error(target, run_sampler(model, random_seed=seed)) < MAX_Z_SCORE


def assert_sides_are_balanced(model, step):
    target = Target(model, {}, lambda draws: draws["side"] > 0, np.array([0.5, 0.5]))
    assert compute_max_error(target, run_sampler(model, 500, step)) < MAX_Z_SCORE


@pytest.mark.parametrize("barrier", [9, 300])
def test_mode_is_kept_where_laplace_underestimates_a_non_normal_field(barrier):
    """The error is 0.12 nats for each logistic effect that the data do not constrain.

    That removes the maximum beyond a low `barrier`, and makes it negligible beyond a high one.
    A polynomial cancels the marginal likelihood, so the posterior of `side` is a double well.
    """
    rng, scores = np.random.default_rng(0), np.linspace(-14, 14, 1401)
    y, grid = rng.normal(0, 1.3, 500), np.linspace(-1.5, 1.5, 61)
    likelihoods = (stats.norm.pdf(y[:, None], np.exp(1.5 * x - 1.5) * scores) for x in grid)
    log_marginals = [np.log(each @ stats.logistic.pdf(scores)).sum() for each in likelihoods]
    coefficients = np.polyfit(grid, log_marginals, 16)
    assert np.abs(np.polyval(coefficients, grid) - log_marginals).max() < 0.02
    with pm.Model() as model:
        side = pm.Normal("side", initval=1.0)
        polynomial = reduce(lambda total, c: total * pt.clip(side, -1.5, 1.5) + c, coefficients)
        pm.Potential("wells", -polynomial - barrier * (side**2 - 1) ** 2)
        pm.Normal("y", pt.exp(1.5 * side - 1.5) * pm.Logistic("effect", shape=500), 1, observed=y)
        walk = pm.GaussianRandomWalk("walk", sigma=0.1, init_dist=pm.Normal.dist(), shape=300)
        pm.Poisson("counts", pt.exp(walk), observed=rng.poisson(2, 300))
    assert_sides_are_balanced(model, step := vb.TAHMC(model=model))
    assert get_field_transform(step.chain.state.config)


def test_swept_counts_are_fitted_to_a_start_before_its_parameters_move():
    """Precise readings favour a small positive effect per count, and the others a negative one."""
    sd, values = np.repeat([0.25, 1.0], [30, 60]), np.arange(14)[:, None]
    y = np.random.default_rng(0).normal(np.repeat([0.7, -2.2], [30, 60]), sd)
    grid = np.linspace(-4, 1.6, 561)
    joint = stats.poisson.logpmf(values, 1) + stats.norm.logpdf(y, grid[:, None, None] * values, sd)
    log_mass = special.logsumexp(joint, axis=1).sum(1) + stats.norm.logpdf(grid, 0, 1.5)
    slope = optimize.brentq(lambda s: special.softmax(log_mass + s * grid) @ np.sign(grid), -40, 40)
    with pm.Model() as model:
        effect = pm.Normal("side", 0, 1.5, initval=0.5)
        pm.Potential("balance", slope * effect)
        pm.Normal("y", effect * pm.Poisson("count", 1.0, shape=y.size), sd, observed=y)
    assert_sides_are_balanced(model, vb.TAHMC(model=model, scouts=192))
