import numpy as np
import pytest
from numpy.testing import assert_allclose

from benchmarks import known_chains as known
from pymc_vb import asymptotic_variance, geweke


@pytest.fixture
def rng():
    return np.random.default_rng(3)


@pytest.mark.parametrize("rho", [0, 0.9, -0.9, -0.99])
def test_variance_matches_ar1_formula(rng, rho):
    estimates = asymptotic_variance(known.simulate_autoregression(rng, rho, 50))["x"]
    assert_allclose(estimates.median(), (1 + rho) / (1 - rho), rtol=0.1)


def test_variance_has_no_low_outliers(rng):
    estimates = asymptotic_variance(known.simulate_autoregression(rng, 0.5, 1000))["x"]
    assert estimates.min() > 3 / 2


@pytest.mark.parametrize("period", [2, 3])
def test_periodic_component_adds_no_variance(rng, period):
    cycle = np.tile(np.arange(1000) % period, (4, 1))
    assert asymptotic_variance(cycle)["x"] < 1e-3
    noisy = cycle[..., None] + 0.1 * known.simulate_autoregression(rng, 0, 50)
    assert_allclose(asymptotic_variance(noisy)["x"].median(), 0.01, rtol=0.15)


def test_variance_matches_example_9(rng):
    draws = known.simulate_example_9(rng, "P1", (40, 10_000))
    assert_allclose(asymptotic_variance(draws)["x"], 94.5, rtol=0.15)


def test_variance_matches_lazy_chain_formula(rng):
    draws = known.make_lazy(rng, known.simulate_autoregression(rng, 0.5, 50), 0.5)
    assert_allclose(asymptotic_variance(draws)["x"].median(), (3 + 0.5) / 0.5, rtol=0.1)


def test_chain_in_separate_mode_inflates_variance(rng):
    assert (
        asymptotic_variance(known.simulate_faulty_chains(rng, "One chain stuck in another mode"))[
            "x"
        ]
        > 1000
    )


@pytest.mark.parametrize(
    "h", [lambda d: d["x"] ** 2, lambda d: d["x"].values ** 2, lambda d: {"h": d["x"] ** 2}]
)
def test_variance_of_user_function(rng, h):
    result = asymptotic_variance(known.simulate_autoregression(rng, -0.7, 50), h=h)
    assert_allclose(result["h"].median(), 2 * (1 + 0.49) / (1 - 0.49), rtol=0.1)


def test_function_that_reduces_over_draws_raises(rng):
    with pytest.raises(ValueError, match="every draw"):
        asymptotic_variance(known.simulate_autoregression(rng, 0), h=lambda d: d["x"].mean())


@pytest.mark.parametrize("rho", [0, 0.5, -0.7])
def test_geweke_scores_are_standard_normal(rng, rho):
    scores = geweke(known.simulate_autoregression(rng, rho, 200))["x"]
    assert scores.dims == ("chain", "x_dim_0")
    assert_allclose([scores.mean(), scores.std()], [0, 1], atol=0.15)


def test_geweke_detects_chain_with_transient(rng):
    draws = known.simulate_autoregression(rng, 0.3, 3)
    draws[2, :100, 1] += 1.5
    scores = geweke(draws)["x"].values
    assert np.argwhere(np.abs(scores) > 5).tolist() == [[2, 1]]
    assert scores[2, 1] > 0
    assert_allclose(geweke(draws * 1e-200)["x"], scores)


def test_geweke_windows_must_not_overlap(rng):
    with pytest.raises(ValueError, match="sum to at most 1"):
        geweke(known.simulate_autoregression(rng, 0), first=0.6)
