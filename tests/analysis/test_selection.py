"""Mode labels, and selection of draws by mode."""

from functools import cache

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr

import pymc_vb as vb
from tests.steps.tempering import get_three_mode_run, get_three_mode_target, run_sampler


@cache
def get_bimodal_fit():
    with pm.Model(coords={"row": list("abc")}) as model:
        x = pm.Normal("x", 1, 2)
        pm.Normal("y", x**2, 0.5, observed=[9.0, 8.6, 9.3], dims="row")
        idata = run_sampler(model, 200)
        pm.compute_log_likelihood(idata, progressbar=False)
        idata.update(pm.sample_prior_predictive(30, random_seed=1))
    return idata, model


def test_labels_match_regions_and_mode_table():
    idata = get_three_mode_run()
    labels = vb.mode_labels(idata)
    assert labels.dims == ("chain", "draw")
    np.testing.assert_array_equal(
        labels, get_three_mode_target().classify_draws({"x": idata.posterior["x"].values})
    )
    means = idata.posterior["x"].groupby(labels).mean()
    np.testing.assert_allclose(means.transpose("mode", ...), vb.modes(idata)["location"])
    np.testing.assert_array_equal(vb.mode_labels(idata.sel(chain=1))[0], labels[1])


def test_all_groups_get_same_selection_and_input_is_unchanged():
    idata, _ = get_bimodal_fit()
    before, minor_mode = idata.copy(deep=True), vb.select_mode(idata, 1)
    xr.testing.assert_identical(idata, before)
    negative = idata.posterior["x"].values < 0
    for name in ("posterior/x", "log_likelihood/y", "sample_stats/lp"):
        np.testing.assert_array_equal(minor_mode[name][0], idata[name].values[negative])
    for name in ("prior", "observed_data"):
        xr.testing.assert_identical(minor_mode[name].dataset, idata[name].dataset)
    source = [minor_mode.sample_stats[f"source_{dim}"][0] for dim in ("chain", "draw")]
    np.testing.assert_array_equal(source, np.nonzero(negative))


def test_arviz_and_pymc_accept_the_result(tmp_path):
    idata, model = get_bimodal_fit()
    minor_mode = vb.select_mode(idata, 1)
    location = vb.modes(idata)["location"][1].item()
    assert az.summary(minor_mode, round_to="none").loc["x", "mean"] == pytest.approx(location)
    for plot in (az.plot_dist, az.plot_trace):
        assert plot(minor_mode, backend="none").viz.children
    predicted = pm.sample_posterior_predictive(minor_mode, model, progressbar=False, random_seed=1)
    assert predicted["posterior_predictive/y"].shape == (*minor_mode.posterior["x"].shape, 3)
    minor_mode.to_netcdf(tmp_path / "mode.nc")


def test_thinned_predictions_keep_their_draw_indices():
    idata = get_bimodal_fit()[0].copy()
    idata["predictions"] = idata.posterior.to_dataset().isel(draw=slice(None, None, 7))
    major_mode = vb.select_mode(idata, 0)
    predictions = major_mode["predictions/x"]
    assert predictions.size == (idata["predictions/x"] > 0).sum()
    np.testing.assert_array_equal(
        predictions, major_mode["posterior/x"].sel(draw=predictions["draw"])
    )


def test_all_collection_types_select_same_modes():
    idata = get_three_mode_run()
    both = vb.select_mode(idata, [0, 2])
    assert both.posterior.sizes["draw"] == (vb.mode_labels(idata) != 1).sum()
    assert "warmup_posterior" not in both and vb.modes(both)["mode"].values.tolist() == [0, 2]
    for form in ((2, 0), {0, 2}, range(0, 3, 2), np.array([0, 2, 2]), vb.modes(both)["mode"]):
        xr.testing.assert_identical(vb.select_mode(idata, form), both)
    xr.testing.assert_identical(vb.select_mode(both, np.int64(2)), vb.select_mode(idata, 2))


@pytest.mark.parametrize("mode", [1.5, "0", [], None, True])
def test_non_integer_mode_is_rejected(mode):
    with pytest.raises(TypeError, match="a mode's number"):
        vb.select_mode(get_three_mode_run(), mode)


def test_mode_without_draws_is_rejected():
    with pytest.raises(ValueError, match=r"mode 3\. Choose from \[0, 1, 2\]"):
        vb.select_mode(get_three_mode_run(), [0, 3])


def test_run_without_mode_stats_is_rejected():
    idata = az.from_dict(
        {"posterior": {"x": np.ones((2, 9))}, "sample_stats": {"lp": np.ones((2, 9))}}
    )
    for function in (vb.mode_labels, lambda data: vb.select_mode(data, 0)):
        with pytest.raises(ValueError, match="No other sampler records modes"):
            function(idata)


def test_extend_and_log_evidence_reject_selection():
    idata, model = get_bimodal_fit()
    part = vb.select_mode(idata, 0)
    with pytest.raises(ValueError, match="select_mode has left part"):
        vb.extend(part, model=model)
    with pytest.raises(ValueError, match="select_mode has left part"):
        vb.log_evidence(part, model=model)
