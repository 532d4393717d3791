"""The daily filter, value at risk, and the tests of it."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import special, stats

from notebooks import markets
from notebooks.markets.backtest import run_coverage_tests
from notebooks.markets.parameters import Parameters
from tests.notebooks.small_market import ASSETS, build_true_parameters, simulate_market

WEIGHTS, LEVELS = pd.Series(1 / 6, ASSETS), (0.95, 0.99)


def draw_stationary_paths(rng, n):
    p = Parameters.from_dataset(build_true_parameters())
    return rng.normal(p.means, p.vol_of_vol / np.sqrt(1 - p.persistence**2), (n, 9))


def build_filter(draws=1, **overrides):
    """Build a filter with the true parameters, in its stationary state."""
    posterior = build_true_parameters().assign(overrides).expand_dims(chain=1, draw=2000)
    h = draw_stationary_paths(np.random.default_rng(0), 2000)[None]
    posterior["next_log_variance"] = ("chain", "draw", "path"), h
    posterior = posterior.assign_coords(day=[pd.Timestamp("1999-12-31")])
    return markets.Filter(xr.DataTree.from_dict({"posterior": posterior}), draws)


def run_particle_filter(returns, rng, n=20_000):
    """Return each next day's mean and sd of log variance, by an exact bootstrap filter."""
    p, h, moments = (
        Parameters.from_dataset(build_true_parameters()),
        draw_stationary_paths(rng, n),
        [],
    )
    for y in returns:
        shocks, s = rng.standard_normal(h.shape), np.exp((h[:, :-1] + h[:, -1:]) / 2)
        offset = y - (p.leverage * s * shocks[:, :-1]) @ p.exposures.T
        scale = (p.exposures * ((1 - p.leverage**2) * s**2)[:, None]) @ p.exposures.T
        distance = (offset * np.linalg.solve(scale, offset[..., None])[..., 0]).sum(1)
        log_weights = np.linalg.slogdet(scale)[1] + (p.nu + 6) * np.log1p(distance / p.nu)
        h = p.advance_paths(h, shocks)[rng.choice(n, n, p=special.softmax(-log_weights / 2))]
        moments.append([h.mean(0), h.std(0)])
    return np.array(moments).swapaxes(0, 1)


@pytest.mark.full
def test_filter_matches_particle_filter():
    returns, actual, means = simulate_market(60, seed=0)[0].to_numpy(), build_filter(), []
    for y in returns:
        actual.update(y)
        means.append(actual.mean[0])
    mean, sd = run_particle_filter(returns, np.random.default_rng(0))
    assert np.sqrt(np.mean(((means - mean) / sd) ** 2)) < 0.15
    unfiltered = Parameters.from_dataset(build_true_parameters()).means
    assert np.sqrt(np.mean(((unfiltered - mean) / sd) ** 2)) > 0.5
    np.testing.assert_allclose(np.sqrt(actual.variance[0]), sd[-1], rtol=0.15)


@pytest.mark.full
@pytest.mark.parametrize(
    "misspecification", [{}, {"loadings": build_true_parameters().loadings * [1, 0.0] / 5}]
)
def test_value_at_risk_has_nominal_breach_rate(misspecification):
    returns, n = simulate_market(1500, seed=1)[0], 1500
    risk = build_filter(20, **misspecification).forecast_value_at_risk(
        returns, WEIGHTS, [0.9], np.random.default_rng(1)
    )
    breaches = (returns @ WEIGHTS < -risk[0.9]).sum()
    assert (abs(breaches - 0.1 * n) > 4 * np.sqrt(0.09 * n)) == bool(misspecification)


def test_forecasts_ignore_same_day_returns():
    returns = simulate_market(40, seed=2)[0]
    shocked = returns.copy()
    shocked.iloc[30] = -20.0
    methods = [
        lambda r: build_filter().forecast_value_at_risk(
            r, WEIGHTS, LEVELS, np.random.default_rng(0)
        ),
        lambda r: markets.forecast_historical(r @ WEIGHTS, LEVELS, window=20),
        lambda r: markets.forecast_ewma(r @ WEIGHTS, LEVELS),
    ]
    for method in methods:
        before, after = method(returns), method(shocked[ASSETS[::-1]])
        pd.testing.assert_frame_equal(before[:31], after[:31])
        assert (after.iloc[31] > before.iloc[31]).all()


def test_filter_resumes_from_last_day():
    returns, one_pass, two_pass = simulate_market(10, seed=3)[0], build_filter(), build_filter()
    rng = np.random.default_rng(0)
    one_pass.forecast_value_at_risk(returns, WEIGHTS, LEVELS, rng)
    two_pass.forecast_value_at_risk(returns[:4], WEIGHTS, LEVELS, rng)
    assert len(two_pass.forecast_value_at_risk(returns, WEIGHTS, LEVELS, rng)) == 6
    np.testing.assert_array_equal(one_pass.mean, two_pass.mean)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"levels": [95]}, "fractions"),
        ({"weights": {"z": 1}}, r"name \['z'\]"),
        ({"returns": pd.DataFrame({"a": [0.1]})}, "lack"),
    ],
)
def test_invalid_arguments_raise(overrides, message):
    request = {
        "returns": simulate_market(5, seed=4)[0],
        "weights": WEIGHTS,
        "levels": LEVELS,
    } | overrides
    with pytest.raises(ValueError, match=message):
        build_filter().forecast_value_at_risk(**request, rng=np.random.default_rng(0))


def test_coverage_tests_match_g_tests():
    breached = np.random.default_rng(0).random(400) < 0.12
    actual, g = run_coverage_tests(breached, 0.9), {"lambda_": "log-likelihood"}
    rate = stats.power_divergence(np.bincount(breached), [360, 40], **g)
    runs = stats.chi2_contingency(pd.crosstab(breached[:-1], breached[1:]), correction=False, **g)
    both = stats.chi2.sf(rate.statistic + runs.statistic, 2)
    np.testing.assert_allclose(list(actual.values()), [rate.pvalue, runs.pvalue, both])


def test_backtest_detects_clusters_and_handles_zero_breaches():
    portfolio = pd.Series(np.where(np.arange(200) < 10, -2.0, 0.0))
    forecasts = {name: pd.DataFrame({0.95: [x] * 200}) for name, x in (("low", 1), ("high", 3))}
    table = markets.run_backtest(portfolio, forecasts).loc["95%"]
    assert table["Breaches"].tolist() == [10, 0]
    assert table.loc["low", "Kupiec p"] > 0.99 > 1e-6 > table.loc["low", "Independence p"]
    assert table.loc["high", "Kupiec p"] == pytest.approx(stats.chi2.sf(-400 * np.log(0.95), 1))
    assert table.loc["low", "Quantile loss"] == pytest.approx((10 * 0.95 + 190 * 0.05) / 200)
