"""The factor volatility model's density, its input, and its recovery of known parameters."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import pymc_vb as vb
from notebooks import markets
from notebooks.markets.model import compute_factor_t_logp
from tests.notebooks.small_market import build_true_parameters, simulate_market

PYTHON_MODE = "FAST_COMPILE"


@pytest.mark.parametrize("k", [1, 2, 3])
def test_factor_t_logp_matches_dense_student_t(k):
    rng = np.random.default_rng(k)
    y, loadings, h = rng.normal(size=(4, 7)), rng.normal(size=(7, k)), rng.normal(size=(4, 7 + k))
    columns = np.hstack([loadings, np.eye(7)])
    exact = [
        stats.multivariate_t(shape=columns * np.exp(row) @ columns.T, df=5.0).logpdf(day)
        for day, row in zip(y, h, strict=True)
    ]
    actual = compute_factor_t_logp(*map(pt.as_tensor, (y, loadings, h, np.float64(5))), k).eval(
        mode=PYTHON_MODE
    )
    np.testing.assert_allclose(actual, exact)


def test_whitened_paths_match_reference_density():
    returns = simulate_market(30, seed=0)[0].iloc[:, :3]
    model, rng = markets.build_factor_model(returns, ["a"]), np.random.default_rng(0)
    names = ["log_variance", "next_log_variance", "loadings", *markets.PARAMETERS[:5], "paths"]
    outputs = model.replace_rvs_by_values([model[name] for name in [*names, "returns"]])
    evaluate = model.compile_fn(outputs, inputs=model.value_vars, mode=PYTHON_MODE)
    point = {k: v + rng.normal(0, 0.5, v.shape) for k, v in model.initial_point().items()}
    past, last, loadings, nu, level, phi, sigma, rho, prior_correction, likelihood = evaluate(point)
    h, level = np.vstack([past, last]), np.append(level, 0)

    # The map is linear and triangular, with one slope for the first day and one for the rest.
    first = evaluate(point | {"first": point["first"] + 1})[0][0] - h[0]
    later = evaluate(point | {"later": point["later"] + 1})[0][1] - h[1]
    shocks = (h[1:] - level - phi * (h[:-1] - level)) / sigma
    prior = stats.norm.logpdf(h[0], level, sigma / np.sqrt(1 - phi**2)).sum()
    prior += (stats.norm.logpdf(shocks) - np.log(sigma)).sum()
    nominal = sum(stats.norm.logpdf(point[name]).sum() for name in ("first", "later"))
    assert nominal + prior_correction == pytest.approx(
        prior + (np.log(first) + 30 * np.log(later)).sum()
    )

    columns, s = np.hstack([loadings, np.eye(3)]), np.exp((past[:, :-1] + past[:, -1:]) / 2)
    exact = sum(
        stats.multivariate_t.logpdf(
            y, columns @ (rho * sd * shock), columns * ((1 - rho**2) * sd**2) @ columns.T, nu
        )
        for y, sd, shock in zip(returns.to_numpy(), s, shocks[:, :-1], strict=True)
    )
    assert likelihood == pytest.approx(exact)


@pytest.mark.full
def test_simulated_paths_match_stationary_moments():
    values, n = build_true_parameters(), 40_000
    returns, h = simulate_market(n, seed=1)
    phi, sigma = values.persistence.values, values.vol_of_vol.values
    mean_se = sigma / (1 - phi) / np.sqrt(n)
    assert (np.abs(h.mean() - np.append(values.level, 0)) < 4.5 * mean_se).all()
    shocks = (h.shift(-1) - phi * h)["a factor"]
    assert shocks.std() == pytest.approx(sigma[0], rel=4.5 / np.sqrt(2 * n))
    assert shocks.corr(returns["a"]) < -4.5 / np.sqrt(n)  # the leverage of that factor


def test_split_pegs_preserves_portfolio_returns():
    returns = markets.load_currency_returns()
    weights = pd.Series(np.random.default_rng(0).normal(size=30), returns.columns)
    split, exposures = markets.split_pegs(returns, weights, {"HKD": "USD"})
    np.testing.assert_allclose(split @ exposures, returns @ weights, atol=1e-12)
    assert split["HKD"].std() < 0.1 * returns["HKD"].std()


def test_currency_return_is_positive_when_rate_falls():
    assert (
        markets.load_currency_returns().loc["2015-01-15", "CHF"] > 15
    )  # the franc's cap was lifted


def test_table_formats_give_equal_density():
    returns = simulate_market(40, seed=2)[0].round(1)
    other = returns.sample(frac=1, random_state=0).astype("Float64").rename(index=str)
    logps = []
    for table in (returns, other):
        model = markets.build_factor_model(table, ("a", "b"))
        logps.append(model.compile_logp(mode=PYTHON_MODE)(model.initial_point()))
    assert logps[0] == logps[1]


@pytest.mark.parametrize(
    ("corrupt", "anchors", "message"),
    [
        (lambda r: r.reset_index(), ["a"], "set_index"),
        (lambda r: r.assign(b=r.b.where(r.b > 0)), ["a"], r"\['b'\] have missing"),
        (lambda r: r.assign(c=0), ["a"], r"\['c'\] are zero"),
        (lambda r: r.set_axis(r.index.strftime("%d/%m/%Y")), ["a"], "to_datetime"),
        (lambda r: r / 100, ["a"], "per cent"),
        (lambda r: r[:10], ["a"], "10 days"),
        (lambda r: pd.concat([r, r[-1:]]), ["a"], "repeat the days"),
        (lambda r: r, ["z"], "distinct columns"),
        (lambda r: r, ["a", "b", "c"], "fewer than half"),
    ],
)
def test_invalid_returns_raise(corrupt, anchors, message):
    with pytest.raises(ValueError, match=message):
        markets.build_factor_model(corrupt(simulate_market(40, seed=3)[0]), anchors)


@pytest.mark.full
def test_fit_recovers_known_parameters():
    values, (returns, h) = build_true_parameters(), simulate_market(400, seed=4)
    with markets.build_factor_model(returns, ["a", "b"]):
        posterior = pm.sample(
            400, step=vb.TAHMC(scouts=0), chains=2, cores=1, random_seed=4, progressbar=False
        ).posterior.dataset
    mean, sd = posterior.mean(("chain", "draw")), posterior.std(("chain", "draw"))
    for name in values:
        assert (abs(mean[name] - values[name]) <= 4.5 * sd[name]).all(), name
    assert sd["loadings"].max() < 0.3  # the prior sd is 1
    scores = (mean["log_variance"].values - h.to_numpy()) / sd["log_variance"].values
    assert 0.7 < scores.std() < 1.3
