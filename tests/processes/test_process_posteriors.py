"""Posteriors of a `MarkovProcess`, against the forward algorithm."""

import arviz_stats as azs
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import pymc_vb as vb

pytestmark = pytest.mark.full

OPTIONS = {"chains": 2, "cores": 1, "random_seed": 0, "quiet": True}
OPTIONS |= {"compute_convergence_checks": False}
GRID = np.linspace(0.005, 0.995, 100)


def assert_posterior_mean(idata, name, expected):
    draws = idata["posterior"].to_dataset()[[name]]
    draws = draws.astype(float)
    assert azs.ess(draws)[name].min() > 100
    z_scores = (draws.mean(["chain", "draw"]) - expected) / azs.mcse(draws)
    assert abs(z_scores[name]).max() < 4.5


@pytest.mark.parametrize("use_tahmc", [True, False], ids=["tahmc", "pymc"])
def test_branching_process_has_exact_posterior(use_tahmc):
    reports = np.array([3, 1, 4, 2, 0, 2])
    with pm.Model():
        reproduction = pm.Beta("reproduction", 2, 2)

        def advance_state(cases):
            cases = pm.Poisson("cases", reproduction * cases + 1)
            pm.Binomial("y", cases, 0.5, observed=reports)
            return {"cases": cases}

        vb.MarkovProcess(advance_state, {"cases": 5}, steps=len(reports))
        idata = pm.sample(2000, step=vb.TAHMC() if use_tahmc else None, **OPTIONS)

    states = np.arange(40)
    transition = stats.poisson.pmf(states, GRID[:, None, None] * states[:, None] + 1)
    forward = stats.beta.pdf(GRID, 2, 2)[:, None] * (states == 5)
    for count in reports:
        forward = np.einsum("gi,gij->gj", forward, transition) * stats.binom.pmf(count, states, 0.5)
    forward /= forward.sum()
    assert_posterior_mean(idata, "reproduction", forward.sum(1) @ GRID)
    idata["posterior"]["last"] = idata["posterior"]["cases"][..., -1]
    assert_posterior_mean(idata, "last", forward.sum(0) @ states)


def test_regime_process_has_exact_posterior():
    returns, scales = np.array([0.3, -0.5, 2.9, -3.5, 0.2, 4.0, 0.1, -0.4]), np.array([0.7, 3.0])
    with pm.Model():
        stay = pm.Beta("stay", 4, 2)

        def advance_state(regime):
            regime = pm.Bernoulli("regime", pt.stack([1 - stay, stay])[regime])
            pm.Normal("y", 0, pt.as_tensor(scales)[regime], observed=returns)
            return {"regime": regime}

        vb.MarkovProcess(advance_state, {"regime": 0}, steps=len(returns))
        idata = pm.sample(step=vb.TAHMC(), **OPTIONS)

    forward = stats.beta.pdf(GRID, 4, 2)[:, None] * [1, 0]
    for y in returns:
        forward = GRID[:, None] * forward + (1 - GRID[:, None]) * forward[:, ::-1]
        forward *= stats.norm.pdf(y, 0, scales)
    forward /= forward.sum()
    assert_posterior_mean(idata, "stay", forward.sum(1) @ GRID)
    idata["posterior"]["last"] = idata["posterior"]["regime"][..., -1]
    assert_posterior_mean(idata, "last", forward[:, 1].sum())
