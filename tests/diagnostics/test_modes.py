"""The mode table, plots and report of sampled runs, and the input checks of `log_evidence`."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr

import pymc_vb as vb
from tests.steps.tempering import (
    MAX_Z_SCORE,
    get_three_mode_run,
    get_three_mode_step,
    get_three_mode_target,
    run_sampler,
)

CENTRES = np.array([[-9.0, 2.0], [1.0, -8.0], [8.0, 7.0]])


def sample_without_search():
    starts = [{"x": centre} for centre in CENTRES[:2]]
    return run_sampler(
        get_three_mode_target().model, 300, get_three_mode_step(), tune=0, initvals=starts
    )


def test_table_matches_exact_weights_and_locations():
    table = vb.modes(get_three_mode_run())
    assert (abs(table["weight"] - [0.5, 0.3, 0.2]) < MAX_Z_SCORE * table["weight_se"]).all()
    assert (table["weight_se"] < 0.02).all() and not table["chains_disagree"].any()
    np.testing.assert_allclose(table["location"], CENTRES, atol=0.3)
    assert table["parameter"].values.tolist() == ["x[0]", "x[1]"]
    assert 0.95 < table["scout_share"].sum() <= 1 and table["unseen_share"] == 0
    assert table["listed"] and table["n_scouts"] >= 512


def test_labels_are_shared_and_sorted_by_mass():
    idata = get_three_mode_run()
    np.testing.assert_array_equal(
        idata.sample_stats["mode"],
        get_three_mode_target().classify_draws({"x": idata.posterior["x"].values}),
    )


def test_format_1_table_is_invariant_to_per_chain_labels():
    idata = get_three_mode_run().copy(deep=True)
    idata["sample_stats"] = idata["sample_stats"].dataset.drop_vars(["vb_format", "n_shared_modes"])
    idata.sample_stats["mode"][1] = (idata.sample_stats["mode"][1] + 1) % 3
    fields = ["weight", "weight_se", "chain_weight", "location", "scout_share"]
    xr.testing.assert_equal(vb.modes(idata)[fields], vb.modes(get_three_mode_run())[fields])


def test_newer_format_raises():
    idata = get_three_mode_run().copy(deep=True)
    idata.sample_stats["vb_format"].values[:] = 99
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        vb.modes(idata)


def test_selectors_do_not_affect_mode_matching():
    full_table = vb.modes(get_three_mode_run())
    subset = vb.modes(get_three_mode_run(), coords={"x_dim_0": [1]})
    np.testing.assert_allclose(subset["location"], full_table["location"][:, 1:])
    one_chain = vb.modes(get_three_mode_run(), coords={"chain": 1})
    np.testing.assert_array_equal(one_chain["weight"], full_table["chain_weight"][:, 1])


def test_chains_in_different_modes_are_flagged():
    table = vb.modes(sample_without_search())
    assert table["chains_disagree"].all() and (table["weight_se"] > 0.3).all()


def test_report_includes_modes():
    assert "3 modes" in repr(vb.diagnose(get_three_mode_run()))
    assert "no search for modes" in repr(vb.diagnose(sample_without_search()))


@pytest.mark.parametrize("function", ["modes", "plot_modes", "plot_mode_pairs", "plot_ladder"])
def test_missing_tahmc_stats_raise(function):
    with pytest.raises(ValueError, match="sample_stats of one TAHMC"):
        getattr(vb, function)(get_three_mode_run().posterior.to_dataset())


@pytest.mark.parametrize("backend", ["none", "matplotlib", "plotly", "bokeh"])
def test_mode_plots_have_expected_panels(backend):
    assert set(vb.plot_modes(get_three_mode_run(), backend=backend).viz["points"]) == {
        "weights",
        "locations",
    }
    assert "pair_0" in vb.plot_mode_pairs(get_three_mode_run(), backend=backend).viz["points"]
    assert "temperatures" in vb.plot_ladder(get_three_mode_run(), backend=backend).viz["text"]


def test_plotted_weights_match_table():
    drawn = vb.plot_modes(get_three_mode_run(), backend="none").viz["points/weights"].item()
    np.testing.assert_array_equal(drawn["x"], vb.modes(get_three_mode_run())["weight"])


@pytest.mark.full
def test_evidence_standard_error_is_calibrated():
    results = [
        vb.log_evidence(get_three_mode_run(), model=get_three_mode_target().model, random_seed=seed)
        for seed in range(20)
    ]
    z = np.array([(result["log_evidence"] / result["se"]).item() for result in results])
    assert abs(z.mean()) < MAX_Z_SCORE / np.sqrt(z.size) and 0.5 < z.std() < 1.7


def test_evidence_requires_model_with_proper_priors():
    with pytest.raises(TypeError, match="with model"):
        vb.log_evidence(get_three_mode_run())
    with pm.Model():
        pm.Flat("x", shape=2)
        with pytest.raises(ValueError, match="'x' is improper"):
            vb.log_evidence(get_three_mode_run())
