import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

from notebooks import epidemic
from notebooks.latent_counts import backtest, london, school, summaries

SCHOOL_PARAMETERS = {"beta": 2.0, "gamma": 0.5, "rho": 0.8, "noise": 0.2}
LONDON_PARAMETERS = {
    "log_beta": np.linspace(3, 4, 26),
    "alpha": 0.97,
    "rho": 0.45,
    "noise": 0.15,
    "S_init": 130_000.0,
    "I_init": 150.0,
}


@pytest.fixture(scope="module")
def london_table():
    return london.load_table("1952", "1956")


def create_table(reported):
    dates = pd.date_range("2000-01-01", periods=len(reported), name="date")
    return pd.DataFrame({"reported": reported}, dates)


def create_fit(**values):
    """Return a run with one chain, from arrays whose first axis is the draw."""
    variables = {
        name: (("chain", "draw", f"{name}_dim")[: np.ndim(x) + 1], np.asarray(x)[None])
        for name, x in values.items()
    }
    return xr.DataTree.from_dict({"posterior": xr.Dataset(variables)})


def evaluate_logps(model, names, values):
    """Return the log density of the series in `names`, at the untransformed `values`."""
    point = {}
    for rv in (rv for rv in model.free_RVs if rv.name in values):
        transform, value = model.rvs_to_transforms[rv], np.asarray(values[rv.name], rv.dtype)
        if transform:
            value = transform.forward(value, *rv.owner.inputs).eval(mode="FAST_COMPILE")
        point[model.rvs_to_values[rv]] = value
    logps = model.logp([model[name] for name in names], sum=False)
    function = pm.compile(list(point), logps, mode="FAST_COMPILE", on_unused_input="ignore")
    return function(*point.values())


def compute_negative_binomial_logp(count, mean, shape):
    return stats.nbinom.logpmf(count, shape, shape / (shape + mean))


def compute_tsir_moments(table, cases):
    """Return the mean and the shape of each step's cases, given the earlier `cases`."""
    sources = np.r_[150, cases[:-1]] + 0.5
    susceptible = 130_000 + np.r_[0, np.cumsum(table["births"].values - cases)[:-1]]
    beta = np.exp(LONDON_PARAMETERS["log_beta"])[table["season"]]
    return beta * susceptible / 3.3e6 * sources**0.97, 1 / (1 / sources + 0.15**2)


def test_stochastic_school_model_is_chain_binomial():
    table = school.load_table()[:4]
    infections, recoveries = np.array([3, 7, 25, 60]), np.array([0, 2, 3, 12])
    values = SCHOOL_PARAMETERS | {"infections": infections, "recoveries": recoveries}
    susceptible, infectious = np.array([762, 759, 752, 727]), np.array([1, 4, 9, 31, 79])
    expected = [
        stats.binom.logpmf(infections, susceptible, -np.expm1(-2 * infectious[:-1] / 763)),
        stats.binom.logpmf(recoveries, infectious[:-1], -np.expm1(-0.5)),
        stats.poisson.logpmf([3, 8, 26, 76], 0.8 * infectious[1:]),
    ]
    names = ["infections", "recoveries", "reports"]
    logps = evaluate_logps(school.build_stochastic_model(table), names, values)
    np.testing.assert_allclose(logps, expected, rtol=1e-6)


def test_deterministic_school_model_follows_mean_transitions():
    table, susceptible, infectious = school.load_table(), 762, [1]
    for _ in range(len(table)):
        infections = susceptible * -np.expm1(-2 * infectious[-1] / 763)
        susceptible -= infections
        infectious.append(infectious[-1] + infections - infectious[-1] * -np.expm1(-0.5))
    expected = compute_negative_binomial_logp(table["reported"], 0.8 * np.array(infectious[1:]), 25)
    (logp,) = evaluate_logps(
        school.build_deterministic_model(table), ["reports"], SCHOOL_PARAMETERS
    )
    np.testing.assert_allclose(logp, expected, rtol=1e-6)


def test_stochastic_london_model_thins_latent_cases(london_table):
    cases = 2 * london_table["reported"].values + 7
    expected = [
        compute_negative_binomial_logp(cases, *compute_tsir_moments(london_table, cases)),
        stats.binom.logpmf(london_table["reported"], cases, 0.45),
    ]
    model = london.build_stochastic_model(london_table)
    logps = evaluate_logps(model, ["cases", "reports"], LONDON_PARAMETERS | {"cases": cases})
    np.testing.assert_allclose(logps, expected, rtol=1e-6)


def test_deterministic_london_model_scales_reports(london_table):
    reported = london_table["reported"].values
    mean, shape = compute_tsir_moments(london_table, reported / 0.45)
    model = london.build_deterministic_model(london_table)
    (logp,) = evaluate_logps(model, ["reports"], LONDON_PARAMETERS)
    expected = compute_negative_binomial_logp(reported, 0.45 * mean, shape)
    np.testing.assert_allclose(logp, expected, rtol=1e-6)


def test_london_table_sums_two_weeks_and_lags_births(london_table):
    weekly = epidemic.load_measles()[0].query("town == 'London'").set_index("date")["cases"]
    first = london_table.loc["1952-01-11"]
    assert first["reported"] == weekly["1952-01-04":"1952-01-11"].sum()
    assert first["births"] == pytest.approx(60_805 * 14 / 365.25)  # the births of 1948
    assert list(london_table.loc["1952", "season"]) == list(range(26))


def test_splits_are_adjacent_and_datasets_omit_future():
    table = create_table(np.arange(10))
    splits = backtest.create_splits(table, [4, 8, 10], horizon=3, window=4)
    assert list(splits) == ["2000-01-04", "2000-01-08", "2000-01-10"]
    assert [list(x.future["reported"]) for x in splits.values()] == [[4, 5, 6], [8, 9], []]
    dataset = backtest.build_datasets(splits)["2000-01-08"]
    assert list(dataset["reported"]) == [4, 5, 6, 7]
    assert dataset["coords"]["date"].equals(table.index[4:8])
    assert backtest.create_splits(table, [8], horizon=3)["2000-01-08"].past.equals(table[:8])


@pytest.mark.parametrize(("origin", "window"), [(0, None), (11, None), (3, 4)])
def test_splits_reject_origin_outside_table(origin, window):
    with pytest.raises(ValueError, match=f"origin {origin} must be"):
        backtest.create_splits(create_table(np.arange(10)), [origin], 3, window)


def test_naive_forecast_is_exact_on_periodic_series():
    splits = backtest.create_splits(create_table([5, 40, 9] * 5), [7, 15], horizon=8)
    (paths,) = backtest.forecast_naive(splits, period=3, seed=0).values()
    assert (paths == splits["2000-01-07"].future["reported"].values).all()
    with pytest.raises(ValueError, match="period is 7"):
        backtest.forecast_naive(splits, period=7, seed=0)


def test_persistence_variance_grows_with_horizon():
    splits = backtest.create_splits(create_table(np.array([100, 102] * 4) ** 2), [4], horizon=4)
    (paths,) = backtest.forecast_naive(splits, period=1, seed=0).values()
    squared_errors = (np.sqrt(paths) - 102) ** 2
    expected = 2**2 * np.arange(1, 5)
    assert (abs(squared_errors.mean(0) - expected) < 4 * stats.sem(squared_errors)).all()


def test_scores_pair_each_forecast_with_its_future():
    splits = backtest.create_splits(create_table([1, 4, 9, 16, 25]), [1, 3], horizon=2)
    forecasts = {"2000-01-03": np.tile([25, 36], (99, 1)), "2000-01-01": np.tile([9, 16], (99, 1))}
    expected = {
        "CRPS from 2000-01-03": 10,
        "CRPS from 2000-01-01": 6,
        "CRPS": 8,
        "CRPS of roots": 1,
        "50% coverage": 0,
        "90% coverage": 0,
    }
    scores = backtest.score_forecasts({"biased": forecasts}, splits)
    assert scores["biased"].to_dict() == pytest.approx(expected)


def test_interval_table_omits_missing_parameters():
    fits = {"a": create_fit(x=np.arange(101.0)), "b": create_fit(y=np.full(5, 0.12345))}
    assert summaries.tabulate_intervals(fits, ["x", "y"]).to_dict() == {
        "a": {"x": "50 (5 to 95)", "y": ""},
        "b": {"x": "", "y": "0.123 (0.123 to 0.123)"},
    }


@pytest.mark.full
def test_forecast_uses_data_of_each_split(london_table):
    splits = backtest.create_splits(london_table, [40, 85], horizon=1, window=30)
    values = LONDON_PARAMETERS | {"level": 3.5, "spread": 0.3}
    fit = create_fit(**{name: [value] * 1000 for name, value in values.items()})
    model = london.build_deterministic_model(london_table[:30])
    forecasts = backtest.forecast_reports(model, dict.fromkeys(splits, fit), splits, seed=0)
    for name, split in splits.items():
        table = pd.concat([split.past, split.future])
        expected = 0.45 * compute_tsir_moments(table, table["reported"].values / 0.45)[0][-1]
        assert abs(forecasts[name].mean() - expected) < 4 * stats.sem(forecasts[name], None)
