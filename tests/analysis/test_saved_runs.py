"""Runs saved in each format open in every function that reads a run.

Each `format_*` directory has the README's model, sampled by the release that wrote that format.
"""

import shutil
from pathlib import Path

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import pymc_vb as vb
from benchmarks.targets.target import build_target_by_quadrature
from pymc_vb.diagnostics.sampler_stats import FORMAT, strip_step_prefix
from tests.steps.tempering import MAX_Z_SCORE, compute_max_error, run_sampler

FILES = sorted(Path(__file__).parent.glob("format_*/run.*"))


@pytest.fixture(params=FILES, ids=lambda path: f"{path.parent.name}{path.suffix}")
def saved(request, tmp_path):
    if request.param.suffix == ".nc":
        return xr.open_datatree(request.param).load()
    shutil.unpack_archive(request.param, tmp_path)
    return xr.open_datatree(tmp_path, engine="zarr", consolidated=False).load()


@pytest.fixture(scope="module")
def target():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("x", 1, 2) ** 2, 0.5, observed=9.0)
    grid = np.linspace(-5, 5, 5000)
    log_joint = stats.norm.logpdf(grid, 1, 2) + stats.norm.logpdf(9, grid**2, 0.5)
    return build_target_by_quadrature(model, "x", grid, log_joint, [0.0])


def get_stats(saved):
    return {strip_step_prefix(name): stat.values for name, stat in saved.sample_stats.items()}


def test_every_format_has_both_files():
    assert [(path.parent.name, path.name) for path in FILES] == [
        (f"format_{version}", name)
        for version in range(1, FORMAT + 1)
        for name in ("run.nc", "run.zarr.zip")
    ]


def test_search_stats_follow_format_version(saved):
    recorded, table = get_stats(saved), vb.modes(saved)
    scouts = recorded["n_scouts"][:, -1]
    if "vb_format" in recorded:
        assert (recorded["mode"] == (saved.posterior["x"].values < 0)).all()
        assert table["shared"].all() and (scouts == table["n_scouts"].item()).all()
    else:
        assert not table["shared"].any() and scouts.sum() == table["n_scouts"]


def test_later_format_is_rejected(saved):
    saved["sample_stats/vb_format"] = xr.full_like(saved.posterior["x"], FORMAT + 1)
    with pytest.raises(ValueError, match="Upgrade pymc_vb"):
        vb.modes(saved)


def test_modes_and_diagnose_read_saved_run(saved, target):
    table = vb.modes(saved)
    assert (abs(table["weight"] - target.weights[::-1]) < MAX_Z_SCORE * table["weight_se"]).all()
    np.testing.assert_allclose(table["location"][:, 0], [3, -3], atol=0.05)
    assert table["listed"] and table["n_scouts"] >= 1024 and 0.9 < table["scout_share"].sum() <= 1
    report = vb.diagnose(saved)
    assert report.trusted and "2 modes" in repr(report)


def test_other_diagnostics_and_plots_read_saved_run(saved):
    assert vb.icc(saved)["converged"] and vb.spectral_gap(saved)["gap"] > 0.5
    assert not vb.variance_bounding(saved)["evidence_against"]
    assert np.abs(vb.geweke(saved)["x"]).max() < MAX_Z_SCORE
    for plot in (vb.plot_icc, vb.plot_spectrum, vb.plot_modes, vb.plot_ladder):
        assert plot(saved, backend="none").viz.children


def test_asymptotic_variance_reads_saved_run(saved):
    x, variance = saved.posterior["x"], vb.asymptotic_variance(saved)["x"]
    assert variance == vb.asymptotic_variance({"x": x.values})["x"]
    if "vb_format" not in get_stats(saved):
        assert 0.5 < variance / x.var() < 2


def test_mode_labels_and_select_mode_read_saved_run(saved):
    positive = saved.posterior["x"] > 0
    xr.testing.assert_equal(vb.mode_labels(saved) == 0, positive.rename("mode"))
    minor_mode = vb.select_mode(saved, 1)
    np.testing.assert_array_equal(
        minor_mode.posterior["x"][0], saved.posterior["x"].values[~positive]
    )
    table = vb.modes(minor_mode)
    assert table["mode"] == 1 and table["relabellings"] == 1
    assert table["scout_share"] == vb.modes(saved)["scout_share"][1]
    assert "1 mode," in repr(table)


def test_relabel_keeps_modes_of_unequal_weight(saved, target):
    relabelled = vb.relabel(saved, model=target.model)
    xr.testing.assert_equal(relabelled.posterior.dataset, saved.posterior.dataset)


@pytest.mark.full
def test_saved_run_can_be_extended_and_saved(saved, target, tmp_path):
    longer = vb.extend(saved, 300, model=target.model, random_seed=1, cores=1, quiet=True)
    xr.testing.assert_equal(longer.posterior["x"][:, :200], saved.posterior["x"])
    assert longer.posterior.sizes["draw"] == 500 and compute_max_error(target, longer) < MAX_Z_SCORE
    assert ((vb.mode_labels(longer) == 0) == (longer.posterior["x"] > 0)).all()
    search = ["n_scouts", "scout_share", "unseen_share", "listed"]
    xr.testing.assert_equal(vb.modes(longer)[search], vb.modes(saved)[search])
    for group in longer.children.values():  # old xarray cannot write Zarr's encoding of strings
        for variable in group.variables.values():
            variable.encoding.clear()
    longer.to_netcdf(tmp_path / "longer.nc", engine="h5netcdf")
    with xr.open_datatree(tmp_path / "longer.nc", engine="h5netcdf") as reloaded:
        assert vb.diagnose(reloaded).trusted


def test_compare_evidence_reads_saved_run(saved, target):
    table = vb.compare_evidence(dict.fromkeys("ab", (saved, target.model)))
    assert (abs(table["log_evidence"] - target.log_evidence) < MAX_Z_SCORE * table["se"]).all()


@pytest.mark.full
def test_log_evidence_and_warm_start_read_saved_run(saved, target):
    evidence = vb.log_evidence(saved, model=target.model)
    assert abs(evidence["log_evidence"] - target.log_evidence) < MAX_Z_SCORE * evidence["se"] < 0.1
    step = vb.TAHMC(warm_start=saved, scouts=0, model=target.model)
    assert compute_max_error(target, run_sampler(target.model, step=step)) < MAX_Z_SCORE
