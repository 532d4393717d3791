"""The model digest, and what steps, checkpoints and `extend` do after `set_data`."""

import subprocess
import sys
from functools import cache

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from pymc.model.transform.optimization import freeze_dims_and_data
from scipy import special

import pymc_vb as vb
from pymc_vb.density.digest import compute_model_digest
from pymc_vb.density.variables import get_logp_factors
from pymc_vb.storage import checkpoint
from tests.steps.running import compute_z_score, sample

MAX_Z_SCORE = 4
EXTEND_OPTIONS = {"cores": 1, "quiet": True, "random_seed": 1}


def build_bounded_normal(lower=-10.0, upper=10.0):
    with pm.Model() as model:
        x = pm.Normal("x", initval=1.0)
        pm.Potential("bounds", pt.where((x > pm.Data("lower", lower)) & (x < upper), 0, -np.inf))
    return model


def build_model_with_inner_graphs(rate=0.5, axis=0, start=0, lag=-1, shift=0.0, link=pt.tanh):
    with pm.Model(coords={"row": range(4)}) as model:
        observed = pm.Data("observed", np.arange(4.0) + shift, dims="row")
        x = pm.Normal("x", shape=(4, 4)).sum(axis) + pm.Normal("offset", dims="row")
        path = pytensor.scan(
            lambda previous: link(previous * rate),
            outputs_info={"initial": x[start : start + 2], "taps": [lag - 1]},
            n_steps=4,
            return_updates=False,
        )
        pm.NormalMixture("y", [0.5, 0.5], pt.stack([path, x], -1), observed=observed, dims="row")
    return model


def get_digest(model):
    return compute_model_digest(get_logp_factors(model))


@cache
def sample_bounded_normal():
    model = build_bounded_normal()
    return sample(vb.TAHMC(scouts=0, model=model), model, 50)


def test_digest_is_stable_and_detects_each_change():
    model = build_model_with_inner_graphs()
    assert get_digest(model) == get_digest(build_model_with_inner_graphs())
    assert get_digest(model) == get_digest(model.copy())
    changes = {"rate": 0.6, "axis": 1, "start": 1, "lag": -2, "shift": 1e-9, "link": pt.sin}
    digests = {get_digest(build_model_with_inner_graphs(**{k: v})) for k, v in changes.items()}
    assert len(digests - {get_digest(model)}) == len(changes)


@pytest.mark.full
def test_digest_is_equal_in_another_process():
    source = "from tests.storage.test_changed_data import *\n"
    source += "print(get_digest(build_model_with_inner_graphs()))"
    output = subprocess.check_output([sys.executable, "-c", source])
    assert int(output) == get_digest(build_model_with_inner_graphs())


@pytest.mark.full
def test_set_data_changes_term_sizes_with_equal_total():
    values, new_groups = np.linspace(-2, 2, 12), (np.arange(12) >= 9).astype(int)
    with pm.Model() as model:
        groups = pm.Data("groups", (np.arange(12) >= 3).astype(int))
        z = pm.Bernoulli("z", 0.5, shape=12)
        pm.Potential("first", pm.logp(pm.Normal.dist(z, 1), values)[pt.eq(groups, 0)])
        pm.Potential("second", pm.logp(pm.Normal.dist(-z, 1), values)[pt.eq(groups, 1)])
        step = vb.TAHMC(scouts=0)
        pm.set_data({"groups": new_groups})
    draws = sample(step, model, 2000).posterior["z"].values
    assert step.density.target.structure.sweep_plan and not step.density.fallback_level
    for index, expected in enumerate(special.expit((1 - 2 * new_groups) * values - 0.5)):
        assert compute_z_score(draws[..., index], expected) < MAX_Z_SCORE


@pytest.mark.parametrize("change", [{"lower": -9.0}, {"upper": 9.0}])
def test_extend_rejects_change_that_keeps_log_density_of_draws(change):
    with pytest.raises(ValueError, match="model_digest differs"):
        vb.extend(sample_bounded_normal(), model=build_bounded_normal(**change))


def test_extend_compares_data_of_run_without_digest():
    idata = sample_bounded_normal().copy()
    idata["sample_stats"] = idata["sample_stats"].dataset.drop_vars("model_digest")
    with pytest.raises(ValueError, match="'lower' differs from its value in constant_data"):
        vb.extend(idata, model=build_bounded_normal(-9.0))
    model = build_bounded_normal()
    digests = vb.extend(idata, model=model, **EXTEND_OPTIONS).sample_stats["model_digest"]
    assert digests[0, [0, -1]].values.tolist() == [0, get_digest(model)]


def test_extend_accepts_digest_of_other_library_version(monkeypatch):
    idata = sample_bounded_normal()
    monkeypatch.setattr(pytensor, "__version__", "0.0")
    longer = vb.extend(idata, model=build_bounded_normal(), **EXTEND_OPTIONS)
    assert longer.posterior.sizes["draw"] == 100


@pytest.mark.full
def test_extend_accepts_run_of_frozen_model():
    with pm.Model(coords={"row": range(2)}) as model:
        pm.Normal("y", pm.Normal("x", dims="row"), observed=pm.Data("data", np.ones(2), dims="row"))
    frozen = freeze_dims_and_data(model)
    idata = sample(vb.TAHMC(scouts=0, model=frozen), frozen, 50)
    assert vb.extend(idata, model=model, **EXTEND_OPTIONS).posterior.sizes["draw"] == 100


def test_digest_round_trips_through_netcdf_and_zarr(tmp_path):
    stats = sample_bounded_normal().sample_stats.dataset[["model_digest"]]
    stats.to_netcdf(tmp_path / "run.nc", engine="h5netcdf")
    stats.to_zarr(tmp_path / "run.zarr", consolidated=False)
    for stored in (
        xr.load_dataset(tmp_path / "run.nc"),
        xr.open_zarr(tmp_path / "run.zarr", consolidated=False),
    ):
        assert (stored["model_digest"] == get_digest(build_bounded_normal())).all()


def test_warm_start_accepts_other_data():
    model = build_bounded_normal(0.0)
    idata = sample(vb.TAHMC(warm_start=sample_bounded_normal(), scouts=0, model=model), model)
    assert compute_z_score(idata.posterior["x"], np.sqrt(2 / np.pi)) < MAX_Z_SCORE


def test_checkpoint_rejects_other_data_other_build_and_corruption(tmp_path, monkeypatch):
    model = build_bounded_normal()
    step = vb.TAHMC(checkpoint=tmp_path, scouts=0, model=model)
    expected = sample(step, model, 10, tune=20).posterior["x"]

    def assert_rejected(message):
        with pytest.raises(ValueError, match=message):
            sample(step, model, 10, tune=20)

    model.set_data("lower", np.array(-9.0))
    assert_rejected("other data or another model")
    model.set_data("lower", np.array(-10.0))

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "get_build_version", lambda: "other")
        assert_rejected(r"another version of pymc_vb: .*\+[0-9a-f]{12},")

    (journal,) = tmp_path.glob("*.calls")
    for path in (journal, *tmp_path.glob("*.json")):
        content = path.read_bytes()
        path.write_bytes(content[:40] + content[41:] if path == journal else content[:0])
        assert_rejected(f"is damaged: {path.name} .* delete the directory")
        path.write_bytes(content)

    journal.write_bytes(journal.read_bytes()[:-3])
    xr.testing.assert_equal(sample(step, model, 10, tune=20).posterior["x"], expected)
