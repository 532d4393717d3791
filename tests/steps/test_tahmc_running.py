"""TAHMC under each execution option of pm.sample."""

import logging
import os
import shutil
import signal
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pymc as pm
import pytest
import xarray as xr
import zarr
from pymc.backends.zarr import ZarrTrace

import pymc_vb as vb
from benchmarks.targets import multimodal
from benchmarks.targets.target import Target
from tests.steps.tempering import (
    MAX_Z_SCORE,
    build_black_box_model,
    compute_max_error,
    get_three_mode_run,
    get_three_mode_step,
    get_three_mode_target,
    run_sampler,
)

ignore_gradient_warning = pytest.mark.filterwarnings("ignore:The model has no gradient")


def sample_three_modes(draws=1000, **options):
    return run_sampler(get_three_mode_target().model, draws, get_three_mode_step(), **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cores": 2, "mp_ctx": "fork"},
        pytest.param({"cores": 2, "mp_ctx": "spawn"}, marks=pytest.mark.full),
        pytest.param({"cores": 2, "mp_ctx": "forkserver"}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_seed_determines_draws(options):
    first = get_three_mode_run()
    assert (
        sample_three_modes(50, random_seed=2).posterior["x"] != first.posterior["x"][:, :50]
    ).all()
    repeated = sample_three_modes(discard_tuned_samples=False, **options)
    for group in ("posterior", "sample_stats", "warmup_posterior", "warmup_sample_stats"):
        # Which chain makes which of the search's evaluations depends on timing.
        timing_dependent = ["n_evals", "total_evals"] * (group == "warmup_sample_stats")
        xr.testing.assert_equal(
            *(r[group].dataset.drop_vars(timing_dependent) for r in (repeated, first))
        )


@pytest.mark.parametrize("tune", [0, 1, 5])
def test_short_warmup_warns_and_samples_initial_mode(tune, caplog):
    with caplog.at_level(logging.WARNING):
        idata = sample_three_modes(
            tune=tune, chains=1, initvals={"x": np.array([8.0, 7.0])}, quiet=False
        )
    assert "too short for TAHMC to search" in caplog.text
    shrink = 100 / (100 + np.array([0.6, 1.2]) ** 2)
    expected = {"x": (shrink * [8, 7], np.sqrt(shrink) * [0.6, 1.2])}
    assert compute_max_error(Target(get_three_mode_target().model, expected), idata) < MAX_Z_SCORE


@pytest.mark.full
@pytest.mark.parametrize("tune", [20, 1000])
def test_nondefault_tune_matches_moments(tune):
    assert compute_max_error(get_three_mode_target(), sample_three_modes(tune=tune)) < MAX_Z_SCORE


@pytest.mark.full
def test_initvals_add_mode_that_search_misses():
    centres, widths = np.array([[0.0] * 8, [5.0] * 8]), np.array([[2.0] * 8, [0.01] * 8])
    target = multimodal.build_normal_mixture(centres, widths, np.array([0.4, 0.6]))
    assert (
        compute_max_error(target, run_sampler(target.model, initvals={"x": centres[1]}))
        < MAX_Z_SCORE
    )


def test_sigint_interrupts_compiled_call_and_keeps_draws():
    step = vb.TAHMC(model=get_three_mode_target().model)

    def increase_transitions(trace, draw):
        if draw.draw_idx == 249:
            step.chain.tuning.schedule.transitions = 10**12
            threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()

    idata = run_sampler(
        get_three_mode_target().model, step=step, chains=1, callback=increase_transitions
    )
    xr.testing.assert_equal(idata.posterior["x"], get_three_mode_run().posterior["x"][:1, :50])


@ignore_gradient_warning
def test_worker_exit_raises_in_parent():
    parent = os.getpid()
    model, _ = build_black_box_model(lambda x: os._exit(1) if os.getpid() != parent else 0.0)
    with pytest.raises((EOFError, ConnectionError)):
        run_sampler(model, cores=2, mp_ctx="fork")


def make_zarr_trace(path):
    return ZarrTrace(store=zarr.storage.LocalStore(path), draws_per_chunk=50)


@pytest.mark.full
@pytest.mark.parametrize("cores", [1, 2])
def test_zarr_backend_stores_equal_draws(tmp_path, cores):
    stored = sample_three_modes(trace=make_zarr_trace(tmp_path), cores=cores)
    np.testing.assert_array_equal(stored.posterior["x"], get_three_mode_run().posterior["x"])
    xr.testing.assert_allclose(vb.modes(stored), vb.modes(get_three_mode_run()))


def check_warm_start(earlier, target=None, tune=None, draws=1000, **options):
    target = target or get_three_mode_target()
    step = vb.TAHMC(warm_start=earlier, model=target.model, **options)
    idata = run_sampler(target.model, draws, step, tune=tune, discard_tuned_samples=False)
    assert compute_max_error(target, idata) < MAX_Z_SCORE
    return idata


@pytest.mark.parametrize("tune", [None, 0])
def test_warm_start_restores_modes_without_search(tune):
    idata = check_warm_start(get_three_mode_run(), tune=tune, scouts=0)
    assert (idata.sample_stats["n_modes"] == 3).all()
    assert tune == 0 or idata.warmup_posterior.sizes["draw"] == 50


@pytest.mark.full
@pytest.mark.parametrize(("given", "expected"), [(None, 150), (5, 5)])
def test_warm_start_keeps_transition_count(given, expected):
    earlier = get_three_mode_run().copy(deep=True)
    earlier["sample_stats"]["transitions"].values[:] = 150
    idata = check_warm_start(earlier, scouts=0, transitions=given)
    assert (idata.sample_stats["transitions"] == expected).all()


def test_warm_start_finds_modes_missing_from_earlier_run():
    check_warm_start(sample_three_modes(tune=0, initvals={"x": np.array([8.0, 7.0])}))


@pytest.mark.full
def test_warm_start_reads_interrupted_zarr_run(tmp_path):
    def raise_at_draw(trace, draw):
        if draw.draw_idx == 420:
            raise RuntimeError("interrupted")

    with pytest.raises(RuntimeError, match="interrupted"):
        sample_three_modes(trace=make_zarr_trace(tmp_path), callback=raise_at_draw)
    check_warm_start(xr.open_datatree(tmp_path, engine="zarr", consolidated=False), scouts=0)


@pytest.mark.full
@pytest.mark.parametrize("days", [range(41), range(3, 43)], ids=["grown", "rolled"])
def test_warm_start_aligns_resized_latent_path(days):
    y = np.random.default_rng(0).normal(size=50).cumsum()

    def build_local_level(days):
        with pm.Model(coords={"day": days}) as model:
            start = pm.Normal.dist(0, 1)
            level = pm.GaussianRandomWalk("level", sigma=1, init_dist=start, dims="day")
            pm.Normal("y", level, 1, observed=y[days])
        steps = np.eye(len(days)) - np.eye(len(days), k=-1)
        covariance = np.linalg.inv(steps.T @ steps + np.eye(len(days)))
        return Target(model, {"level": (covariance @ y[days], np.sqrt(np.diag(covariance)))})

    earlier = run_sampler(build_local_level(range(40)).model, discard_tuned_samples=False)
    check_warm_start(earlier, build_local_level(days), scouts=0)


@pytest.mark.full
@pytest.mark.parametrize(("shift", "scale"), [(200, 1), (0, 100), (0, 0.01)])
def test_warm_start_from_distant_draws_has_bounded_cost(shift, scale):
    with pm.Model() as model:
        pm.Gumbel("x", 0, 1, shape=5)
    cold = run_sampler(model, step=vb.TAHMC(model=model, transitions=1))
    shifted = cold.copy(deep=True)
    shifted.posterior["x"].values[:] = scale * shifted.posterior["x"].values + shift
    # A Gumbel's squares are so skewed that their mean needs many draws to be normal.
    expected = Target(model, {"x": (np.euler_gamma, np.pi / 6**0.5)})
    idata = check_warm_start(shifted, expected, draws=8000, transitions=1)
    assert idata.sample_stats["n_evals"].mean() < 2 * cold.sample_stats["n_evals"].mean()


def test_warm_start_rejects_other_model():
    with pm.Model():
        pm.Normal("other")
        with pytest.raises(ValueError, match="no draws of 'other'"):
            vb.TAHMC(warm_start=get_three_mode_run())
        with pytest.raises(TypeError, match="open_datatree"):
            vb.TAHMC(warm_start="run.nc")


@pytest.mark.full
def test_memory_is_linear_in_dimension_and_constant_in_draws():
    peak_bytes = {}
    for d, draws in ((2000, 20), (20_000, 20), (20_000, 200)):
        with pm.Model() as model:
            pm.Normal("y", pm.Normal("x", pm.Normal("mean"), shape=d), observed=np.ones(d))
            step = vb.TAHMC(scouts=8)
        tracemalloc.start()
        idata = run_sampler(model, draws, step, chains=1, var_names=["mean"])
        peak_bytes[d, draws] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak_bytes[20_000, 20] < 10 * peak_bytes[2000, 20]
    assert peak_bytes[20_000, 200] < 1.1 * peak_bytes[20_000, 20]
    expected = {"mean": (1e4 / (1 + 1e4), (1 + 1e4) ** -0.5)}
    assert compute_max_error(Target(model, expected), idata, min_ess=30) < MAX_Z_SCORE


SCRIPT = """
import pymc as pm, pymc_vb as vb
with pm.Model():
    pm.Gamma("x", 3, 1)
    idata = pm.sample(step=vb.TAHMC(), chains=1, random_seed=1, quiet=True)
print(vb.__file__, idata.posterior["x"].mean().item())
"""


@pytest.mark.full
def test_read_only_wheel_works_with_shared_empty_and_corrupt_caches(
    tmp_path,
):
    root, site = Path(__file__).parents[2], tmp_path / "site"
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=root, check=True, capture_output=True)
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), site, "zip")
    # Permissions would not stop root, but a file at the path of each cache directory does.
    for package in site.rglob("__init__.py"):
        package.with_name("__pycache__").touch()
    env = os.environ | {
        "PYTHONPATH": str(site),
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
        "PYTENSOR_FLAGS": f"base_compiledir={tmp_path / 'pytensor'}",
    }
    env.pop("NUMBA_CACHE_DIR", None)
    command = [sys.executable, "-c", SCRIPT]
    pair = [
        subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True)
        for _ in "ab"
    ]
    outputs = [process.communicate()[0] for process in pair]
    outputs.append(subprocess.check_output(command, cwd=tmp_path, env=env, text=True))
    for cached in [*(tmp_path / "cache").rglob("*.nb?"), *tmp_path.glob("pytensor/*/*program*")]:
        cached.write_bytes(cached.read_bytes()[:100])  # truncated, as by a full disk
    outputs.append(subprocess.check_output(command, cwd=tmp_path, env=env, text=True))
    assert len(set(outputs)) == 1
    path, mean = outputs[0].split()
    assert Path(path).is_relative_to(site) and abs(float(mean) - 3) < MAX_Z_SCORE * np.sqrt(
        3 / 1000
    )
