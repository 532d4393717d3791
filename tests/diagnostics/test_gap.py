from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

from benchmarks import known_chains as known
from pymc_vb import spectral_gap


@pytest.fixture
def rng():
    return np.random.default_rng(2)


@pytest.mark.parametrize(
    ("simulate", "gap", "absolute"),
    [
        (partial(known.simulate_autoregression, rho=0), 1, 1),
        (partial(known.simulate_autoregression, rho=0.9), 0.1, 0.1),
        (partial(known.simulate_autoregression, rho=-0.7), 0.51, 0.3),
        (partial(known.simulate_random_scan_gibbs, r=0.9), 0.05, 0.05),
        (partial(known.simulate_random_walk, scale=1), 0.2019, 0.2019),
        pytest.param(
            partial(known.simulate_slow_direction, size=40), 0.05, 0.05, marks=pytest.mark.full
        ),
        pytest.param(
            partial(known.simulate_slow_direction, size=150), 0.05, 0.05, marks=pytest.mark.full
        ),
        pytest.param(
            partial(known.simulate_autoregression, rho=0.9, size=150),
            0.1,
            0.1,
            marks=pytest.mark.full,
        ),
    ],
)
def test_gap_matches_exact_value(rng, simulate, gap, absolute):
    results = [spectral_gap(simulate(rng)) for _ in range(30)]
    medians = np.median([(r["gap"], r["absolute_gap"], r["K"]) for r in results], axis=0)
    assert_allclose(medians, [gap, absolute, (2 - gap) / gap], rtol=0.2)
    assert np.mean([r["gap_lower"] <= gap <= r["gap_upper"] for r in results]) >= 0.8


def test_loadings_recover_off_axis_direction(rng):
    direction = np.repeat([1, -1, 0], 10) / np.sqrt(20)
    draws = known.simulate_autoregression(rng, 0, 30)
    draws += (known.simulate_autoregression(rng, 0.9) - draws @ direction[:, None]) * direction
    data = dict(zip("abc", np.split(draws, 3, axis=2), strict=True))
    result = spectral_gap(data)
    assert abs(np.corrcoef(result["loadings"], direction)[0, 1]) > 0.95
    assert abs(result["loadings"]).groupby("variable").mean().idxmin() == "c"
    assert spectral_gap(data, method="autocorrelation")["gap"] > 3 * result["gap"]


def test_slow_factor_is_found_with_more_parameters_than_draws(rng):
    shape = (4, 250)
    factor = known.simulate_autoregression(rng, 0.8, shape=shape) * rng.normal(0, 0.2, 1600)
    result = spectral_gap(factor + known.simulate_autoregression(rng, 0, 1600, shape))
    assert_allclose(result["gap"], 0.2, rtol=0.4)


def test_noise_is_not_fitted_with_more_parameters_than_draws(rng):
    assert spectral_gap(rng.normal(size=(4, 100, 600)))["gap"] > 0.8


def test_slow_component_under_noise_determines_gap(rng):
    shape = (4, 10_000)
    draws = known.simulate_autoregression(
        rng, 0, shape=shape
    ) + 0.45 * known.simulate_autoregression(rng, 0.95, shape=shape)
    assert_allclose(spectral_gap(draws)["gap"], 0.05, rtol=0.5)


def test_gap_is_unaffected_by_duplicates_and_rare_indicators(rng):
    slow = known.simulate_autoregression(rng, 0.9)
    rare = np.zeros((4, 1000, 60), bool)
    rare[rng.integers(4, size=60), rng.integers(1000, size=60), np.arange(60)] = True
    result = spectral_gap({"slow": slow, "copy": np.exp(slow), "rare": rare})
    assert_allclose(result["gap"], spectral_gap(slow)["gap"], rtol=0.15)


def test_isolated_event_has_unit_gap():
    draws = np.zeros((4, 200), bool)
    draws[0, 5] = True
    assert_allclose(spectral_gap(draws)["gap"], 1, atol=0.01)


def test_gap_is_unaffected_by_collinear_parameters(rng):
    draws = known.simulate_autoregression(rng, 0.7)
    copies = spectral_gap(draws.repeat(200, axis=2))
    assert_allclose(copies["gap"], spectral_gap(draws)["gap"], rtol=0.05)


def test_chain_in_separate_mode_gives_near_zero_gap(rng):
    assert (
        spectral_gap(known.simulate_faulty_chains(rng, "One chain stuck in another mode", size=3))[
            "gap"
        ]
        < 0.01
    )


def test_periodic_chain_has_zero_absolute_gap(rng):
    result = spectral_gap((np.arange(1000) + np.arange(4)[:, None]) % 2)
    assert_allclose([result["gap"], result["absolute_gap"], result["K"]], [2, 0, 0], atol=1e-3)


@pytest.mark.parametrize("setting", [{"method": "tica"}, {"ci_prob": 90}])
def test_invalid_setting_is_named_in_error(rng, setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        spectral_gap(known.simulate_autoregression(rng, 0), **setting)


def test_collinear_indicators_do_not_reduce_gap():
    rng = np.random.default_rng(0)
    side = rng.random((4, 1000, 1)) < 0.65
    labels = np.concatenate([np.repeat(side, 30, 2), np.repeat(~side, 60, 2)], axis=2)
    means = rng.normal(8.0 * side * [1, -1], 0.2)
    result = spectral_gap(np.concatenate([labels, means], axis=2))
    assert result["K"] < 2 and result["gap"] > 0.8
