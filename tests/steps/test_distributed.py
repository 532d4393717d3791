"""Sampling on a real Dask cluster, on this machine's loopback interface."""

import os
import signal
import threading
import time

import numpy as np
import pymc as pm
import pytensor
import pytest
import xarray as xr
from distributed import Client, LocalCluster

import pymc_vb as vb
from benchmarks.targets import multimodal, simulators
from benchmarks.targets.target import Target
from tests.steps.tempering import (
    MAX_Z_SCORE,
    compute_max_error,
    get_three_mode_step,
    get_three_mode_target,
)


@pytest.fixture(scope="module")
def client():
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=1, **options) as cluster, Client(cluster) as client:
        yield client


def sample_on_cluster(client, draws=1000, **options):
    defaults = {
        "step": get_three_mode_step(),
        "model": get_three_mode_target().model,
        "random_seed": 5,
    }
    return vb.sample_distributed(client, draws, **defaults | options)


def kill_busy_worker(client, pids, killed):
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        for address, keys in client.processing().items():
            if any("chain" in str(key) for key in keys):
                os.kill(pids[address], signal.SIGKILL)
                killed.append(address)
                return
        time.sleep(0.01)


@pytest.mark.full
def test_draws_depend_only_on_seed_after_worker_failure(client):
    first = sample_on_cluster(client, searches=6)
    assert compute_max_error(get_three_mode_target(), first) < MAX_Z_SCORE
    assert first.posterior.sizes["chain"] == 4 and (first.sample_stats["n_modes"] == 3).all()

    client.cluster.scale(2)
    client.wait_for_workers(2)
    killed = []
    killer = threading.Thread(target=kill_busy_worker, args=(client, client.run(os.getpid), killed))
    killer.start()
    second = sample_on_cluster(client, searches=6)
    killer.join()
    assert killed
    for group in ("posterior", "sample_stats"):
        xr.testing.assert_equal(first[group].dataset, second[group].dataset)


@pytest.mark.full
def test_distributed_search_reports_incomplete_mode_list(client):
    target = multimodal.build_many_wells(0, 12, rotated=True)
    idata = vb.sample_distributed(client, 500, chains=2, model=target.model, random_seed=1)
    assert not idata.sample_stats["modes_listed"].any()
    assert compute_max_error(target, idata) < MAX_Z_SCORE


@pytest.mark.full
def test_distributed_run_matches_moments_with_hundreds_of_modes(client):
    with pm.Model() as model:
        pm.Potential("comb", 30 * pm.math.cos(2 * np.pi * pm.Normal("x", 0, 60)))
    idata = vb.sample_distributed(client, chains=2, model=model, random_seed=1)
    assert compute_max_error(Target(model, {"x": (0.0, 60.0)}), idata) < MAX_Z_SCORE


@pytest.mark.full
def test_sample_distributed_accepts_pymc_step(client):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("x"), observed=2.0)
        idata = vb.sample_distributed(client, 200, tune=50, chains=2, step=pm.Slice())
    assert dict(idata.posterior.sizes) == {"chain": 2, "draw": 200}
    assert set(idata.observed_data) == {rv.name for rv in model.observed_RVs}


@pytest.mark.full
def test_threaded_worker_preserves_pytensor_config():
    def get_config():
        return str(pytensor.config.mode), pytensor.config.traceback__limit

    options = {"threads_per_worker": 4, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=1, **options) as cluster, Client(cluster) as client, pm.Model():
        pm.Normal("y", pm.Normal("x"), pm.HalfNormal("sigma"), observed=[1.0, 2.0])
        expected = client.run(get_config)
        vb.sample_distributed(client, 10, tune=10, step=pm.Slice(), random_seed=1)
        assert client.run(get_config) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cores": 2}, "one machine"),
        ({"searches": 0}, "searches"),
        ({"initvals": [{}]}, "one each"),
    ],
)
def test_invalid_options_are_rejected_before_submission(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sample_on_cluster(None, **options)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:The model has no gradient")
def test_python_op_with_max_evals_and_checkpoint(client, tmp_path):
    target = simulators.build_bananas(1)[1]

    def run_on_cluster():
        step = vb.TAHMC(max_evals=8000, checkpoint=tmp_path, model=target.model)
        return vb.sample_distributed(client, 500, chains=2, step=step, model=target.model)

    first = run_on_cluster()
    stored = {path: path.stat().st_size for path in tmp_path.glob("*.calls")}
    record_bytes = 4 * 8  # two coordinates, the log density and the checksum
    assert len(stored) > 1 and sum(stored.values()) <= 2 * 8000 * record_bytes
    assert (first.posterior["x"][0] != first.posterior["x"][1]).all()
    xr.testing.assert_equal(
        run_on_cluster().posterior["x"], first.posterior["x"]
    )  # with no seed given
    assert {path: path.stat().st_size for path in tmp_path.glob("*.calls")} == stored
