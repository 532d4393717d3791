"""Prior and posterior prediction, log likelihoods and forecasts of a `MarkovProcess`."""

import arviz_plots as azp
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import stats

import pymc_vb as vb
from pymc_vb.density.density import Density
from tests.processes.process_models import (
    REPORTS,
    UNCOMPILED,
    assert_mean_close,
    build_observed_removals,
    build_posterior,
    build_sir,
    draw_prior,
)

NEW, RECOVERED = np.array([2, 1, 3, 3, 4, 2]), np.array([0, 1, 2, 0, 1, 3])
SIR_DRAW = {"beta": 0.8, "gamma": 0.3, "rho": 0.6, "new": NEW, "recovered": RECOVERED}
OPTIONS = {"compile_kwargs": UNCOMPILED, "random_seed": 0}


def test_prior_predictive_of_branching_process_has_exact_means():
    with pm.Model():
        path = vb.MarkovProcess(lambda x: {"x": pm.Poisson("x", 0.8 * x + 3)}, {"x": 40}, steps=4)
        pm.Binomial("y", path.previous["x"], 0.5, observed=np.zeros(4))
        idata = pm.sample_prior_predictive(300, **OPTIONS)
    means = 15 + 25 * 0.8 ** np.arange(5)
    assert_mean_close(idata["prior"]["x"].values, means[1:])
    assert_mean_close(idata["prior_predictive"]["y"].values, means[:-1] / 2)


def test_set_data_changes_step_count():
    model = build_sir()
    model.set_data("reports", np.zeros(9, int), coords={"day": range(9)})
    draws = draw_prior(model, 20)
    assert draws["y"].shape == (20, 9) and (draws["y"] <= draws["new"]).all()
    np.testing.assert_array_equal(draws["susceptible"], 37 - draws["new"].cumsum(1))


def test_posterior_predictive_and_log_likelihood_condition_on_path():
    model = build_sir()
    idata = build_posterior(model, 200, **SIR_DRAW)
    predictive = pm.sample_posterior_predictive(idata, model, progressbar=False, **OPTIONS)
    assert_mean_close(predictive["posterior_predictive"]["y"].values, 0.6 * NEW)
    pm.compute_log_likelihood(idata, model=model, progressbar=False, compile_kwargs=UNCOMPILED)
    log_likelihood = idata["log_likelihood"]["y"].isel(chain=0, draw=0)
    np.testing.assert_allclose(log_likelihood, stats.binom.logpmf(REPORTS, NEW, 0.6))
    assert log_likelihood.dims == ("day",)


def test_state_pairs_simulated_removals_with_prior_and_data_with_posterior():
    model = build_observed_removals()
    draws = draw_prior(model, 20)
    np.testing.assert_array_equal(
        draws["infectious"], 1 + np.cumsum(draws["new"] - draws["removed"], axis=1)
    )
    idata = build_posterior(model, 20, beta=0.5, new=NEW)
    predictive = pm.sample_posterior_predictive(
        idata,
        model,
        var_names=["removed", "infectious"],
        freeze_vars="new",
        progressbar=False,
        **OPTIONS,
    )["posterior_predictive"]
    removals = np.array([0, 1, 0, 2, 1, 1])
    infectious = 1 + np.cumsum(NEW - removals)
    assert (predictive["infectious"] == infectious).all()
    assert predictive["removed"].std(["chain", "draw"]).sum() > 0
    pm.compute_log_likelihood(idata, model=model, progressbar=False, compile_kwargs=UNCOMPILED)
    expected = stats.binom.logpmf(removals, np.r_[1, infectious[:-1]], 0.3)
    np.testing.assert_allclose(idata["log_likelihood"]["removed"][0, 0], expected)
    future = vb.forecast(idata, 1, model=model, **OPTIONS)["predictions"]
    assert (future["infectious"] == infectious[-1] + future["new"] - future["removed"]).all()


@pytest.mark.parametrize("observed_inside", [True, False])
def test_forecast_continues_last_state_of_each_draw(observed_inside):
    model = build_sir(observed_inside=observed_inside)
    idata = build_posterior(model, 400, **SIR_DRAW)
    idata["posterior"]["new"][1, :, -1] = 9
    future = vb.forecast(idata, steps=2, model=model, **OPTIONS)["predictions"]
    assert future["y"].dims == ("chain", "draw", "day")
    assert future["day"].values.tolist() == [6, 7]
    for chain, (susceptible, infectious) in enumerate([(22, 11), (15, 18)]):
        draws = future.isel(chain=chain)
        assert (draws["susceptible"] == susceptible - draws["new"].cumsum("day")).all()
        expected = susceptible * -np.expm1(-0.8 * infectious / 40)
        assert_mean_close(draws["new"].values[:, 0], expected)
        assert_mean_close(draws["y"].values[:, 0], 0.6 * expected)
    assert (future["y"] <= future["new"]).all()


def build_drift_model(labels=range(3)):
    with pm.Model(coords={"day": labels}) as model:
        covariate = pm.Data("covariate", [1.0, 2.0, 3.0], dims="day")
        path = vb.MarkovProcess(
            lambda x, drift: {"x": x + drift}, {"x": 0}, dims="day", inputs={"drift": 2 * covariate}
        )
        pm.Deterministic("lagged", path.previous["x"] + covariate, dims="day")
        pm.Normal("mean")
    return model, build_posterior(model, 2, mean=0.0)


def test_forecast_takes_future_values_of_data_or_input():
    model, idata = build_drift_model()
    future = vb.forecast(idata, 2, model=model, inputs={"covariate": [5, 7]}, **OPTIONS)
    assert (future["predictions"]["x"] == [22, 36]).all()
    assert (future["predictions"]["lagged"] == [17, 29]).all()
    assert "x" in azp.plot_forest(future, group="predictions", backend="none").data

    drift = xr.DataArray([[1, 2], [1, 2]], dims=("day", "chain"))
    with pytest.warns(UserWarning, match="omits 'lagged'"):
        future = vb.forecast(idata, 2, model=model, inputs={"drift": drift}, **OPTIONS)
    assert future["predictions"]["x"].values[:, 0].tolist() == [[13, 14], [14, 16]]


def test_forecast_draws_time_varying_parameters_and_chained_processes():
    with pm.Model(coords={"day": range(3)}) as model:
        walk = pm.GaussianRandomWalk("walk", 1, 0.5, init_dist=pm.Normal.dist(), dims="day")
        noise = pm.Normal("noise", 2, 1, dims="day")
        first = vb.MarkovProcess(
            lambda x, u: {"x": x + u}, {"x": 0}, dims="day", inputs={"u": walk + noise}
        )
        second = vb.MarkovProcess(
            lambda z, x: {"z": pm.Normal("z", z + x)}, {"z": 0}, dims="day",
            inputs={"x": first["x"]},
        )  # fmt: skip
        pm.ZeroInflatedPoisson("y", 0.5, pt.abs(second["z"]), observed=[0, 1, 2])
    idata = build_posterior(model, 200, walk=[0, 1, 9.0], noise=[0, 0, 0.0], z=[0, 0, 5.0])
    future = vb.forecast(idata, 2, model=model, **OPTIONS)["predictions"]
    assert_mean_close(future["x"].values, np.array([22, 35]))
    assert_mean_close(future["y"].values, np.array([27, 62]) / 2)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([1950.0, 1950.5, 1951.0], [1951.5]),
        (pd.date_range("2020-01-31", periods=3, freq="ME"), [pd.Timestamp("2020-04-30")]),
        (["a", "b", "c"], [3]),
    ],
)
def test_forecast_continues_time_labels(labels, expected):
    model, idata = build_drift_model(labels)
    future = vb.forecast(idata, 1, model=model, inputs={"covariate": [0]}, **OPTIONS)
    assert list(future["predictions"].indexes["day"]) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": {}}, "'drift' uses an array that ends with the data"),
        ({"inputs": {"covariate": [1]}}, r"'covariate' must have shape \(2,\)"),
        ({"inputs": {"unknown": [1, 2]}}, "`inputs` has 'unknown'"),
        ({"var_names": "mean"}, "no variable 'mean' with the dimension 'day'"),
        ({"coords": {"day": [1]}}, "1 labels of 'day' for 2 steps"),
        ({"steps": 1.5}, "must be a positive integer"),
        ({"model": pm.Model()}, "has no process"),
        ({"idata": xr.DataTree()}, "with a posterior group"),
    ],
)
def test_invalid_forecast_raises(options, message):
    model, idata = build_drift_model()
    defaults = {"idata": idata, "steps": 2, "model": model, "inputs": {"covariate": [1, 2]}}
    with pytest.raises((ValueError, TypeError), match=message):
        vb.forecast(**defaults | options)


def test_forecast_rejects_posterior_of_other_length():
    model = build_sir()
    idata = build_posterior(model, 2, **SIR_DRAW)
    model.set_data("reports", np.zeros(9, int), coords={"day": range(9)})
    with pytest.raises(ValueError, match="posterior has 6 entries of 'day' and the model has 9"):
        vb.forecast(idata, 2, model=model)


def test_forecast_rejects_other_data_of_the_same_length():
    model, idata = build_drift_model()
    idata["constant_data"] = xr.Dataset({"covariate": ("day", model["covariate"].get_value())})
    model.set_data("covariate", model["covariate"].get_value() + 1)
    with pytest.raises(ValueError, match="values of 'covariate' differ from those of the fit"):
        vb.forecast(idata, 2, model=model, inputs={"covariate": [1, 2]})


def test_deterministic_inside_a_step_needs_no_python_op():
    with pm.Model() as model:
        rate = pm.LogNormal("rate")

        def advance_state(count):
            return {"count": pm.Poisson("count", pm.Deterministic("mean", rate * count + 1))}

        vb.MarkovProcess(advance_state, {"count": 3}, steps=10)
    assert not Density(model, model.value_vars, should_load=False).has_python_op()


def test_compartments_that_share_an_initial_distribution_are_independent():
    def advance_state(a, b):
        return {"a": pm.Normal("next_a", a), "b": pm.Normal("next_b", b)}

    with pm.Model() as model:
        vb.MarkovProcess(advance_state, dict.fromkeys("ab", pm.Normal.dist()), steps=3)
    draws = pm.draw([model["a_init"], model["b_init"]], 200, random_seed=0, mode="FAST_COMPILE")
    assert abs(np.corrcoef(draws)[0, 1]) < 0.3
