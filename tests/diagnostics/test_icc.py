import arviz as az
import numpy as np
import pytest
from numpy.testing import assert_allclose

from benchmarks import known_chains as known
from pymc_vb import icc


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.mark.parametrize(("rho", "size"), [(0, 1), (2 / 3, 1), (2 / 3, 30), (-0.9, 10)])
def test_stationary_runs_pass(rng, rho, size):
    passed = [icc(known.simulate_autoregression(rng, rho, size))["converged"] for _ in range(40)]
    assert np.mean(passed) >= 0.95


@pytest.mark.parametrize("fault", known.FAULTS)
def test_faulty_parameter_fails_and_ranks_first(rng, fault):
    results = [icc(known.simulate_faulty_chains(rng, fault, size=10)) for _ in range(20)]
    assert np.mean([not r["converged"] and r["blame"][0] == "x[0]" for r in results]) >= 0.95


def test_mean_shift_is_detected_in_slow_chains(rng):
    runs = (
        known.simulate_faulty_chains(rng, "One chain shifted by 0.5 sd", ess=800)
        for _ in range(100)
    )
    assert np.mean([not icc(draws)["converged"] for draws in runs]) >= 0.95


@pytest.mark.full
def test_thousands_of_slow_parameters_pass(rng):
    assert icc(known.simulate_with_ess(rng, 800, 5000))["converged"]


def test_rhat_and_ess_match_arviz(rng):
    draws = known.simulate_faulty_chains(rng, "One chain twice as wide", 1000, 6)[:, :999]
    draws[..., 1] = draws[..., 1].round()
    result = icc(draws)
    assert_allclose(result["rhat"], az.rhat(draws), rtol=1e-9)
    # ArviZ also adds the first lag after Geyer's truncation point.
    assert_allclose(result["ess"], az.ess(draws), rtol=0.02)


def test_terms_sum_to_squared_icc_and_scale_with_weights(rng):
    draws = known.simulate_faulty_chains(rng, "All chains drift by 1 sd")
    result, reweighted = icc(draws, lam=1, eta=1), icc(draws, lam=2, eta=3, threshold=10)
    assert_allclose(result["icc"] ** 2, result.rhat_term + result.ess_term + result.kl_term)
    assert_allclose(
        [reweighted.ess_term, reweighted.kl_term], [2 * result.ess_term, 3 * result.kl_term]
    )
    assert reweighted["converged"] and not result["converged"]
    assert icc(draws, target_ess=10)["ess_term"] == 0


def test_paper_form_matches_published_formula(rng):
    draws = known.simulate_autoregression(rng, -0.4)
    result = icc(draws, form="paper")
    edges = np.quantile(draws, np.linspace(0, 1, 11))
    fractions = np.array([np.histogram(half, edges)[0] for half in draws.reshape(8, -1)]) / 500
    assert_allclose(result["kl_term"], (fractions * np.log(10 * fractions)).sum() / 8)
    assert_allclose(result["ess_term"], (1 - result["ess"][0] / 4000) ** 2)
    assert not result["converged"]


@pytest.mark.parametrize(
    "setting", [{"lam": -1}, {"eta": np.nan}, {"threshold": 0}, {"target_ess": 0}, {"form": "x"}]
)
def test_invalid_setting_is_named_in_error(rng, setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        icc(known.simulate_autoregression(rng, 0), **setting)
