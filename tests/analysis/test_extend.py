"""Adding draws to a finished run."""

from functools import cache

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr

import pymc_vb as vb
from pymc_vb.analysis.mode_matching import compute_features, match_to_old_labels
from tests.steps.tempering import (
    MAX_Z_SCORE,
    compute_max_error,
    get_three_mode_run,
    get_three_mode_target,
    run_sampler,
)

EXTEND_OPTIONS = {"cores": 1, "quiet": True, "random_seed": 1}


def extend(idata, *args, model=None, **options):
    return vb.extend(
        idata, *args, model=model or get_three_mode_target().model, **EXTEND_OPTIONS | options
    )


def get_short_run(draws=200):
    return get_three_mode_run().isel(draw=slice(draws))


@cache
def sample_model_with_data():
    with pm.Model(coords={"row": list("abc")}) as model:
        y = pm.Data("given", [9.0, 8.6, 9.3], dims="row")
        fit = pm.Deterministic("fit", pm.Normal("x", 1, 2) ** 2 + pm.VonMises("angle", 3, 4) / 99)
        pm.Normal("y", fit, pm.Gamma("sd", 20, 40), observed=y, dims="row")
    return run_sampler(model, 100), model


def test_extend_keeps_old_draws_and_search_stats():
    idata = get_short_run()
    before, longer = idata.copy(deep=True), extend(idata, 800)
    xr.testing.assert_identical(idata, before)
    for group in ("posterior", "sample_stats"):
        xr.testing.assert_equal(longer.isel(draw=slice(200))[group].dataset, idata[group].dataset)
    np.testing.assert_array_equal(longer.posterior["draw"], np.arange(1000))
    assert (
        compute_max_error(get_three_mode_target(), longer.sel(draw=slice(200, None))) < MAX_Z_SCORE
    )
    search = ["n_scouts", "scout_share", "unseen_share", "listed", "shared"]
    xr.testing.assert_equal(vb.modes(longer)[search], vb.modes(idata)[search])
    assert (longer.sample_stats["total_evals"].diff("draw") > 0).all()
    assert [finding.level for finding in vb.diagnose(longer).findings] == ["ok"] * 5


def test_extend_keeps_labels_not_ordered_by_weight():
    idata = get_short_run().copy(deep=True)
    idata["sample_stats/mode"] = (idata.sample_stats["mode"] + 1) % 3
    longer = extend(idata)
    assert longer.posterior.sizes["draw"] == 400
    regions = get_three_mode_target().classify_draws({"x": longer.posterior["x"].values})
    np.testing.assert_array_equal(vb.mode_labels(longer), (regions + 1) % 3)


def test_label_matching_handles_angles_relabellings_and_noise():
    with pm.Model() as model:
        pm.Normal("mu", shape=3), pm.VonMises("angle", 0, 1), pm.Normal("noise", shape=500)
    rng = np.random.default_rng(0)

    def simulate_features(n):
        labels = rng.choice(3, n, p=[0.68, 0.3, 0.02])
        mu = rng.normal(np.array([[0, 5, 9], [0, 3, 11], [0, 5, 9]])[labels], 0.1)
        posterior = {
            "mu": rng.permuted(mu, axis=1),
            "angle": rng.vonmises(np.where(labels == 2, 0, np.pi), 50),
            "noise": rng.normal(size=(n, 500)),
        }
        idata = az.from_dict({"posterior": {k: v[None] for k, v in posterior.items()}})
        return compute_features(model, idata.posterior, relabelled=True), labels

    (old, old_labels), (new, labels) = simulate_features(500), simulate_features(1000)
    np.testing.assert_array_equal(match_to_old_labels(old, old_labels, new, 2 - labels), labels)
    joined = np.minimum(labels, 1)
    np.testing.assert_array_equal(match_to_old_labels(old, old_labels, new, joined), labels)


@pytest.mark.full
def test_extend_reaches_ess_or_warns_at_max_draws():
    longer = extend(get_short_run(10), ess=600)
    assert az.ess(longer)["x"].min() >= 600 and longer.posterior.sizes["draw"] < 1500
    xr.testing.assert_identical(extend(longer, ess=100), longer)
    with pytest.warns(UserWarning, match="short of 1,000,000, after adding max_draws=50"):
        assert extend(longer, ess=1e6, max_draws=50).posterior.sizes["draw"] == (
            longer.posterior.sizes["draw"] + 50
        )


@pytest.mark.full
def test_extend_updates_other_groups_and_is_reproducible():
    idata, model = sample_model_with_data()
    idata = idata.copy()
    with model:
        pm.compute_log_likelihood(idata, progressbar=False)
        pm.sample_posterior_predictive(idata, extend_inferencedata=True, progressbar=False)
        longer = vb.extend(idata, 60, **EXTEND_OPTIONS)
        expected = pm.compute_log_likelihood(longer, extend_inferencedata=False, progressbar=False)
    xr.testing.assert_allclose(longer.log_likelihood["y"], expected["y"])
    assert longer["posterior_predictive/y"].shape == (2, 160, 3)
    xr.testing.assert_identical(longer["observed_data"].dataset, idata["observed_data"].dataset)
    repeated = extend(sample_model_with_data()[0], 60, model=model)
    xr.testing.assert_equal(repeated.posterior.dataset, longer.posterior.dataset)


def test_extend_resumes_from_last_complete_draw():
    idata = get_short_run().copy(deep=True)
    idata.posterior["x"][1, 150:] = np.nan
    longer = extend(idata, 50)
    assert longer.posterior.sizes["draw"] == 200 and longer.posterior["x"].notnull().all()


def test_extend_warns_if_new_draws_do_not_change_mode():
    with pytest.warns(UserWarning, match="passed between modes 0 times"):
        extend(get_short_run(), 100, reference="flat", temperatures=[1])  # which turns jumps off


def test_extend_rejects_changed_data():
    idata, model = sample_model_with_data()
    changed = model.copy()
    changed.set_data("given", np.array([4.0, 4.1, 3.9]))
    with pytest.raises(ValueError, match="not of this model with its present data"):
        extend(idata, model=changed)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"draws": 0}, ValueError, "draws must be a whole number"),
        ({"draws": 1.5}, ValueError, "draws must be a whole number"),
        ({"ess": np.inf}, ValueError, "ess must be a finite number"),
        ({"draws": 9, "ess": 9}, ValueError, "not both"),
        ({"chains": 3}, ValueError, "the run's 2 chains"),
        ({"scouts": 3}, TypeError, "sets scouts itself"),
    ],
)
def test_extend_rejects_invalid_options(options, error, message):
    with pytest.raises(error, match=message):
        extend(get_short_run(), **options)


def test_extend_requires_model_and_tahmc_stats():
    with pytest.raises(TypeError, match="with model"):
        vb.extend(get_short_run())
    with pytest.raises(ValueError, match=r"this run has none.*warm_start=idata"):
        extend(get_short_run().posterior.to_dataset())


@pytest.mark.full
def test_extend_continues_compound_run_in_two_processes():
    with pm.Model() as model:
        x, z = pm.Normal("x"), pm.Normal("z", 3)
        idata = run_sampler(model, 300, [vb.TAHMC([x]), pm.NUTS([z])])
    longer = extend(idata, model=model, cores=2)
    assert longer.sample_stats.sizes["draw"] == 600 and vb.diagnose(longer).trusted
