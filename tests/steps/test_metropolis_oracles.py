"""Variances, gaps and acceptance rates, against their theoretical values."""

import numpy as np
import pymc as pm
import pytest
from scipy import integrate, stats

from pymc_vb import spectral_gap
from pymc_vb.steps import Langevin, Lazy, RandomScan, SubMetropolis, power_proposal
from tests.steps.running import compute_z_score, continue_chain, sample, step_from_points

RHO = -0.6


@pytest.fixture(scope="module")
def normal():
    with pm.Model() as model:
        pm.Normal("x")
    return model


@pytest.fixture(scope="module")
def autoregression(normal):
    """Every proposal is accepted, so the chain is a Gaussian AR(1)."""
    return SubMetropolis(proposal=lambda x: pm.Normal.dist(RHO * x, 0.8), model=normal)


def compute_variance_z_score(values, expected, batch):
    """Return the z-score of the asymptotic variance, by batch means of negligible bias."""
    squares = batch * values.reshape(-1, batch).mean(1) ** 2
    return abs(squares.mean() - expected) / (expected * np.sqrt(2 / squares.size))


@pytest.mark.full
@pytest.mark.parametrize("a", [0, 0.5, 0.75])
def test_lazy_chain_variance_matches_theory(normal, autoregression, a):
    idata = sample(Lazy(autoregression, a, model=normal), normal, 30_000, tune=20)
    x, variance = idata.posterior["x"].values, ((1 + RHO) / (1 - RHO) + a) / (1 - a)
    assert compute_variance_z_score(x, variance, 100) < 4
    assert compute_variance_z_score(x, variance / 2, 100) > 4
    assert compute_z_score(x[:, 1:] * x[:, :-1], a + (1 - a) * RHO) < 4
    assert float(idata.sample_stats["accept"].min()) == pytest.approx(1)


def compute_gap_z_score(idata, expected):
    result = spectral_gap(idata, ci_prob=0.9)
    standard_error = np.log(result["gap_upper"] / result["gap_lower"]) / (2 * stats.norm.ppf(0.95))
    assert standard_error < 0.08
    return float(abs(np.log(result["gap"] / expected)) / standard_error)


@pytest.mark.full
def test_random_walk_gap_matches_theory(normal):
    step = SubMetropolis(proposal=lambda x: pm.Normal.dist(x, 1), model=normal)
    idata = sample(step, normal, 25_000, chains=4)
    assert compute_gap_z_score(idata, 0.2019) < 4
    assert compute_z_score(idata.sample_stats["accept"], 2 / np.pi * np.arctan(2)) < 4


@pytest.mark.full
def test_independence_acceptance_at_mode_equals_gap(normal):
    step = SubMetropolis(proposal=lambda x: pm.Normal.dist(0, 4), model=normal)
    assert compute_z_score(sample_acceptances(step, {"x": np.array(0.0)}), 1 / 4) < 4


@pytest.mark.full
def test_random_scan_gibbs_gap_matches_theory():
    with pm.Model() as model:
        x = pm.Normal("x")
        y = pm.Normal("y", 0.6 * x, 0.8)
        step = RandomScan([
            SubMetropolis([x], proposal=lambda _: pm.Normal.dist(0.6 * y, 0.8)),
            SubMetropolis([y], proposal=lambda _: pm.Normal.dist(0.6 * x, 0.8)),
        ])  # fmt: skip
    draws = sample(step, model, 40_000).posterior
    slowest = (draws["x"] + draws["y"]).values / np.sqrt(3.2)
    assert compute_z_score(np.diff(slowest) ** 2 / 2, (1 - 0.6) / 2) < 4


@pytest.mark.full
def test_example_9_variance_matches_theory():
    """P₂ is Metropolis for 2^−|x|, with steps of ±1."""
    with pm.Model() as model:
        x = pm.DiscreteUniform("x", -100, 100)
        pm.Potential("shape", -abs(x) * np.log(2))
        step = SubMetropolis(proposal=lambda x: x - 1 + pm.Categorical.dist([0.5, 0, 0.5]))
    sample(step, model, 10)
    x = continue_chain(step, 400_000)
    assert compute_variance_z_score(x, 340 / 3, 1000) < 4
    assert compute_variance_z_score(x, 340 / 6, 1000) > 4


def sample_acceptances(step, point):
    return [[entry["accept"] for entry in step_from_points(step, [point] * 5000)[1]]]


@pytest.mark.full
def test_linear_variance_proposal_has_low_acceptance_near_zero():
    with pm.Model():
        pm.Exponential("x", 1)
        step = SubMetropolis(proposal=power_proposal(1))
    for x, expected in ((1e-4, 0.127), (1e-8, 0.015)):
        assert compute_z_score(sample_acceptances(step, {"x_log__": np.log(x)}), expected) < 4


@pytest.mark.parametrize(("truncate", "bound"), [(False, np.inf), (True, 4), (2.5, 2.5)])
def test_langevin_acceptance_in_light_tail_matches_quadrature(truncate, bound):
    with pm.Model():
        pm.Potential("quartic", -(pm.Flat("x") ** 4))
        step = Langevin(truncate=truncate, step_size=0.7, metric=[1.0], transitions=1)

    def compute_log_flow(x, y):
        drift = 0.7**2 / 2 * np.clip(-4 * x**3, -bound, bound)
        return stats.norm.logpdf(y, x + drift, 0.7) - x**4

    y = np.linspace(-12, 12, 20_001)
    expected = integrate.trapezoid(
        np.exp(np.minimum(compute_log_flow(2.0, y), compute_log_flow(y, 2.0)) + 2**4), y
    )
    actual = sample_acceptances(step, {"x": np.array(2.0)})
    if truncate:
        assert compute_z_score(actual, expected) < 4
    else:
        assert expected < 1e-7
        assert np.mean(actual) < 1e-5
