"""Models whose latent blocks are integrated out give their joint posteriors through `pm.sample`."""

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import pymc_vb as vb
from pymc_vb.density.density import OPTIMISED
from pymc_vb.density.latent_blocks.normal import NormalBlock
from tests.steps.running import compute_max_z_score, compute_z_score
from tests.steps.tempering import MAX_Z_SCORE, run_sampler

pytestmark = pytest.mark.full

SIZE = 30
LOG_SCALES = np.linspace(-22, 3, 2501)


def get_sampled_names(step):
    assert step.density.fallback_level == OPTIMISED
    return [block.name for block in step.density.layout.blocks]


def test_walk_with_a_vanishing_step_matches_quadrature():
    """A fifth of the posterior has steps below 1e-7, whose precisions cancel in a plain solver."""
    observed = np.random.default_rng(0).normal(size=SIZE)
    with pm.Model() as model:
        log_scale = pm.Uniform("log_scale", LOG_SCALES[0], LOG_SCALES[-1])
        start = pm.Normal.dist(0, 2)
        level = pm.GaussianRandomWalk("level", 0, np.exp(log_scale), init_dist=start, shape=SIZE)
        pm.Normal("y", level, 1, observed=observed)
    covariances = 4 + np.exp(2 * LOG_SCALES)[:, None, None] * np.minimum.outer(*[range(SIZE)] * 2)
    precisions = np.linalg.inv(covariances + np.eye(SIZE))
    log_masses = (np.linalg.slogdet(precisions)[1] - precisions @ observed @ observed) / 2
    masses, means = special.softmax(log_masses), observed - precisions @ observed
    variances = 1 - np.diagonal(precisions, axis1=1, axis2=2)
    mean = masses @ means
    moments = {"level": (mean, np.sqrt(masses @ (variances + (means - mean) ** 2)))}
    idata = run_sampler(model, 2000, step := vb.TAHMC(model=model))
    assert get_sampled_names(step) == ["log_scale_interval__"]
    assert compute_max_z_score(idata, moments) < MAX_Z_SCORE
    expected = masses[LOG_SCALES < -16].sum()
    assert compute_z_score(idata.posterior["log_scale"] < -16, expected) < MAX_Z_SCORE


@pytest.fixture(scope="module")
def jump_model():
    with pm.Model() as model:
        observed = pm.Data("observed", np.zeros(SIZE))
        jump = pm.Bernoulli("is_jump", 0.2, shape=SIZE)
        size = pm.Normal("size", 0, pm.LogNormal("scale", 1, 0.5), shape=SIZE)
        pm.Normal("y", jump * size, 1, observed=observed)
    return model, vb.TAHMC(model=model)


def sample_jumps(model, step, seed):
    """Return a run on new data, with the exact moments and evidence."""
    rng = np.random.default_rng(seed)
    observed = rng.normal(size=SIZE) + 4 * (rng.random(SIZE) < 0.2)
    pm.set_data({"observed": observed}, model=model)
    variance = np.exp(2 * LOG_SCALES)[:, None]
    on = np.log(0.2) + stats.norm.logpdf(observed, 0, np.sqrt(1 + variance))
    total = np.logaddexp(on, np.log(0.8) + stats.norm.logpdf(observed))
    log_masses = total.sum(1) + stats.norm.logpdf(LOG_SCALES, 1, 0.5) + np.log(0.01)
    masses, probability = special.softmax(log_masses), np.exp(on - total)
    shrinkage = variance / (1 + variance)
    mean = masses @ (probability * shrinkage * observed)
    square = probability * (shrinkage + (shrinkage * observed) ** 2) + (1 - probability) * variance
    moments = {"size": (mean, np.sqrt(masses @ square - mean**2))}
    return run_sampler(model, step=step), moments, special.logsumexp(log_masses)


@pytest.mark.parametrize("seed", range(2))
def test_jumps_and_their_sizes_match_quadrature(jump_model, seed):
    model, step = jump_model
    idata, moments, log_evidence = sample_jumps(model, step, seed)
    assert get_sampled_names(step) == ["scale_log__"]
    assert compute_max_z_score(idata, moments) < MAX_Z_SCORE
    last = idata.posterior.isel(chain=0, draw=-1)
    point = {name: last[name].values for name in ("is_jump", "size")}
    expected = model.compile_logp(mode="FAST_COMPILE")(
        point | {"scale_log__": np.log(last.scale.item())}
    )
    assert idata.sample_stats["lp"][0, -1].item() == pytest.approx(expected)
    evidence = vb.log_evidence(idata, model=model)
    assert abs(evidence["log_evidence"] - log_evidence) < MAX_Z_SCORE * evidence["se"] + 1e-3


def test_wrong_conditional_draws_fail_that_comparison(jump_model, monkeypatch):
    draw_values = NormalBlock.draw_values
    model, step = jump_model
    monkeypatch.setattr(type(step.density), "validate_logp", lambda *_: True)
    monkeypatch.setattr(
        NormalBlock, "draw_values", lambda b, p, g: draw_values(b, p * [[1], [2]], g)
    )
    assert compute_max_z_score(*sample_jumps(model, step, 0)[:2]) > MAX_Z_SCORE


def test_given_metric_covers_every_variable():
    with pm.Model() as model:
        pm.Normal("effect", 0, pm.LogNormal("scale", 0, 0.1), shape=8)
    assert get_sampled_names(vb.TAHMC(model=model, metric=np.ones(9))) == ["scale_log__", "effect"]
