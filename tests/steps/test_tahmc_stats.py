"""TAHMC's sample stats, and their use by PyMC, ArviZ and the diagnostics."""

import subprocess
import sys

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr

import pymc_vb as vb
from benchmarks.targets import awkward
from tests.steps.tempering import (
    MAX_Z_SCORE,
    get_three_mode_run,
    get_three_mode_step,
    get_three_mode_target,
    run_sampler,
)

# The stored format. A change here needs a migration for the runs that users have saved.
STATS = {
    "lp", "diverging", "divergences", "energy", "step_size", "acceptance_rate", "jump_acceptance",
    "transitions", "n_evals", "n_temperatures", "beta", "swap_rate", "round_trips", "mode",
    "n_modes", "modes_listed", "mode_hits", "n_scouts", "unseen_share", "n_shared_modes",
    "vb_format", "relabellings", "floor", "unvisited_weight", "total_evals", "evals_wanted",
    "model_digest",
}  # fmt: skip


def test_stats_match_documented_names():
    stats = get_three_mode_run().sample_stats
    assert set(stats.data_vars) == STATS
    assert {stat.shape[2:] for stat in stats.values()} == {(), (32,)}


@pytest.mark.parametrize("build", [get_three_mode_target, lambda: awkward.build_opposite_angles(0)])
def test_lp_matches_model(build):
    model = build().model
    idata = run_sampler(model, 500, idata_kwargs={"include_transformed": True})
    (name,), logp = [value.name for value in model.value_vars], model.compile_logp()
    group = idata["unconstrained_posterior"] if name not in idata.posterior else idata.posterior
    values = group[name].values[0]
    np.testing.assert_allclose(idata.sample_stats["lp"][0], [logp({name: x}) for x in values])


def test_energy_includes_kinetic_energy():
    stats = get_three_mode_run().sample_stats
    kinetic = (stats["energy"] + stats["lp"]).values  # exponential, in two dimensions
    assert abs(kinetic.mean() - 1) < MAX_Z_SCORE / np.sqrt(kinetic.size)


def test_tuning_is_constant_after_warmup():
    stats = run_sampler(
        get_three_mode_target().model,
        step=vb.TAHMC(n_temperatures=4, model=get_three_mode_target().model),
    ).sample_stats
    for name in ("beta", "transitions", "n_scouts"):
        assert (stats[name].fillna(0) == stats[name].isel(draw=0).fillna(0)).all()
    assert all(np.unique(chain).size <= 3 for chain in stats["step_size"])
    rates = stats["swap_rate"][:, -1].values
    assert ((rates[:, :3] > 0.5) & (rates[:, :3] <= 1)).all() and np.isnan(rates[:, 3:]).all()


def test_n_evals_includes_search():
    warmup = get_three_mode_run().warmup_sample_stats
    assert warmup["n_evals"].sum() > 2 * warmup["n_scouts"].max()


def test_run_works_with_arviz_and_netcdf(tmp_path):
    idata = get_three_mode_run()
    assert (az.summary(idata)["r_hat"].astype(float) < 1.02).all()
    for plot in (az.plot_trace, az.plot_pair, az.plot_energy):
        assert "figure" in plot(idata, backend="matplotlib").viz
    idata.to_netcdf(tmp_path / "run.nc")
    with xr.open_datatree(tmp_path / "run.nc") as saved:
        xr.testing.assert_equal(saved["sample_stats"].dataset, idata["sample_stats"].dataset)
        xr.testing.assert_equal(vb.modes(saved), vb.modes(idata))


def test_pymc_progress_bar_shows_modes_and_temperatures(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    run_sampler(
        get_three_mode_target().model,
        20,
        get_three_mode_step(),
        progressbar="split+stats",
        quiet=False,
    )
    output = capsys.readouterr()
    assert all(word in output.out + output.err for word in ("Modes", "Temps", "Trips"))


def test_import_has_no_side_effects():
    script = (
        "import sys, warnings, pymc; before = list(pymc.step_methods.STEP_METHODS), "
        "list(warnings.filters); "
        "import pymc_vb; "
        "assert (list(pymc.step_methods.STEP_METHODS), warnings.filters) == before; "
        "assert 'arviz_plots' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reference": "prior"}, "'auto' or 'flat'"),
        ({"temperatures": [2, 4]}, "start at 1"),
        ({"temperatures": [1, 4, 3]}, "rise"),
        ({"temperatures": [1, 2], "n_temperatures": 2}, "one or the other"),
        ({"temperatures": [1, np.inf], "reference": "flat"}, "finite top"),
        ({"n_temperatures": 0}, "n_temperatures must"),
        ({"n_temperatures": 1, "max_temperature": 5}, "one temperature"),
        ({"max_temperature": 0.5}, "max_temperature must"),
        ({"step_size": -1}, "step_size must"),
        ({"path_length": np.nan}, "path_length must"),
        ({"target_accept": 1.0}, "between 0 and 1"),
        ({"transitions": 2.5}, "whole number"),
        ({"scouts": -1}, "scouts must"),
        ({"metric": "full"}, "metric must be one of"),
        ({"metric": [1.0, 1.0, 1.0]}, "2 unconstrained"),
        ({"metric": [[1.0, 2.0], [2.0, 1.0]]}, "positive definite"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        vb.TAHMC(model=get_three_mode_target().model, **options)


def test_variable_of_other_model_is_rejected():
    with pm.Model():
        other_variable = pm.Normal("other_variable")
    with pytest.raises(ValueError, match="other_variable"):
        vb.TAHMC([other_variable], model=get_three_mode_target().model)
