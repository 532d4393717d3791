"""TAHMC through Bambi and pymc-marketing, and beside pymc-bart and pymc-extras."""

import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pymc_bart as pmb
import pymc_extras as pmx
import pytest
from pymc_marketing.mmm import MMM, GeometricAdstock, LogisticSaturation
from scipy import stats

import pymc_vb as vb
from benchmarks.targets.target import Target
from tests.steps.tempering import MAX_Z_SCORE, compute_max_error, run_sampler

FIT = {"chains": 2, "cores": 1, "random_seed": 1, "progressbar": False}


def test_bambi_with_a_predictor_far_from_zero():
    """Bambi moves the intercept after sampling, here by thousands of its standard deviations."""
    rng = np.random.default_rng(0)
    x = rng.normal(200, 1, 50)
    data = pd.DataFrame({"x": x, "y": rng.normal(2 * (x - 200), 1)})
    wide = {name: bmb.Prior("Normal", mu=0, sigma=5) for name in ("Intercept", "x")}
    regression = bmb.Model("y ~ x", data, priors=wide | {"sigma": 1.0})
    cold = regression.fit(step=vb.TAHMC(), **FIT)
    model, centred = regression.backend.model, x - x.mean()
    precision = centred @ centred + 1 / 25
    target = Target(model, {"x": (centred @ data.y / precision, precision**-0.5)})
    assert compute_max_error(target, cold) < MAX_Z_SCORE

    covariance = np.eye(50) + 25 * (1 + np.outer(centred, centred))
    evidence = vb.log_evidence(cold, model=model)
    exact = stats.multivariate_normal.logpdf(data.y, cov=covariance)
    assert abs(evidence["log_evidence"] - exact) < MAX_Z_SCORE * evidence["se"] < 0.1

    warm = regression.fit(step=vb.TAHMC(warm_start=cold), **FIT)
    assert compute_max_error(target, warm) < MAX_Z_SCORE
    cost = [
        (r.sample_stats["n_evals"] / r.sample_stats["transitions"]).mean() for r in (cold, warm)
    ]
    assert cost[1] < 2 * cost[0]


def test_bambi_with_group_effects_raises_with_remedy():
    rng, group = np.random.default_rng(0), np.repeat(np.arange(6), 5)
    hierarchy = bmb.Model("y ~ (1|g)", pd.DataFrame({"g": group, "y": rng.normal(group)}))
    idata = hierarchy.fit(200, step=vb.TAHMC(), **FIT)
    with pytest.raises(ValueError, match="omit_offsets=False"):
        vb.log_evidence(idata, model=hierarchy.backend.model)
    idata = hierarchy.fit(step=vb.TAHMC(), omit_offsets=False, **FIT)
    assert vb.log_evidence(idata, model=hierarchy.backend.model)["se"] < 0.05


def test_a_marketing_mix_model_recovers_its_decay():
    rng = np.random.default_rng(0)
    spend = rng.exponential(1, 120) * (rng.random(120) < 0.4)
    carried = np.convolve(spend / spend.max(), 0.6 ** np.arange(6))[:120]
    sales = pd.Series(rng.normal(1 + np.tanh(carried), 0.02), name="y")
    data = pd.DataFrame({"week": pd.date_range("2020-01-06", periods=120, freq="W"), "tv": spend})
    mix = MMM(
        date_column="week", channel_columns=["tv"], target_column="y",
        adstock=GeometricAdstock(l_max=6), saturation=LogisticSaturation(),
    )  # fmt: skip
    idata = mix.fit(data, sales, step=vb.TAHMC(), **FIT)
    decay = idata.posterior["adstock_alpha"]
    assert abs(decay.mean() - 0.6) < MAX_Z_SCORE * decay.std() < 0.1
    assert "n_scouts" in idata.sample_stats


def test_bart_keeps_its_own_step():
    rng = np.random.default_rng(0)
    x = rng.uniform(-3, 3, (150, 1))
    y = rng.normal(3 * np.sign(x[:, 0]), 0.5)
    with pm.Model() as model:
        pm.Normal("y", pmb.BART("trees", x, y, m=20), pm.HalfNormal("noise", 5), observed=y)
    noise = run_sampler(model, 200, vb.TAHMC(), chains=1).posterior["noise"]
    assert abs(noise.mean() - 0.5) < MAX_Z_SCORE * noise.std() < 0.4


def test_a_model_that_pymc_extras_has_marginalised():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("x", 8.0 * pm.Bernoulli("k", 0.3) - 4, 0.5), 10, observed=0.0)
    marginal = pmx.marginalize(model, ["k"])
    target = Target(marginal, {}, lambda draws: 1 * (draws["x"] > 0), np.array([0.7, 0.3]))
    assert compute_max_error(target, run_sampler(marginal, step=vb.TAHMC())) < MAX_Z_SCORE
