"""All chains share one search, which tolerates killed processes and leaves no files."""

import errno
import gc
import os
import tempfile
from pathlib import Path

import numpy as np
import pymc as pm
import pytest
from pymc.sampling.parallel import ParallelSamplingError

import pymc_vb as vb
from benchmarks.targets import multimodal
from tests.steps.tempering import (
    MAX_Z_SCORE,
    build_black_box_model,
    compute_max_error,
    get_three_mode_target,
    run_sampler,
)

pytestmark = pytest.mark.filterwarnings("ignore:The model has no gradient")


@pytest.fixture
def list_directories(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return lambda: list(tmp_path.glob("pymc_vb*"))


@pytest.fixture(scope="module")
def step():
    return vb.TAHMC(model=get_three_mode_target().model)


def count_warmup_evaluations(step, **options):
    idata = run_sampler(step.model, 10, step, discard_tuned_samples=False, **options)
    return idata.warmup_sample_stats["n_evals"].sum().item()


@pytest.mark.full
@pytest.mark.parametrize("cores", [1, 2])
def test_search_runs_once_and_leaves_no_directory(step, cores, list_directories):
    single_chain_count = count_warmup_evaluations(step, chains=1)
    total = count_warmup_evaluations(step, chains=4, cores=cores, mp_ctx="fork")
    assert single_chain_count < total < 1.5 * single_chain_count
    assert not list_directories()  # while `step` is alive, so its finalizer has not run


@pytest.mark.full
def test_spawned_workers_give_sequential_draws_and_leave_no_directory(step, list_directories):
    expected, actual = (run_sampler(step.model, 10, step, cores=n, mp_ctx="spawn") for n in (1, 2))
    np.testing.assert_array_equal(actual.posterior["x"], expected.posterior["x"])
    assert not list_directories()


def test_unusable_temporary_directory_error_reaches_the_caller(step, list_directories, monkeypatch):
    def raise_disk_full(*args, **kwargs):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "touch", raise_disk_full)
    with pytest.raises(ParallelSamplingError, match=r"No space left.*TMPDIR"):
        run_sampler(step.model, 10, step, cores=2, mp_ctx="fork")
    assert not list_directories()


@pytest.mark.full
def test_worker_death_during_search_leaves_no_directory(list_directories):
    model, box = build_black_box_model(lambda x: os._exit(1) if box.calls > 200 else -x @ x)
    with pytest.raises((EOFError, ConnectionError)):
        run_sampler(model, chains=4, cores=2, mp_ctx="fork")
    gc.collect()
    assert not list_directories()


@pytest.mark.full
def test_mode_known_to_one_chain_is_reported_with_a_working_remedy():
    model, _ = build_black_box_model(
        lambda x: np.logaddexp(-x @ x / 8, 20 - 5e7 * (x - 5) @ (x - 5))
    )
    starts = [{"x": np.full(2, 5.0)}, None]
    idata = run_sampler(model, 500, vb.TAHMC(model=model, scouts=50), initvals=starts)
    first, *other_findings = vb.diagnose(idata).findings
    assert first.level == "problem" and "Only chain 0 knows of mode 1 (x[" in first.message
    assert {finding.remedy for finding in other_findings} <= {first.remedy, ""}
    assert vb.modes(idata)["shared"].values.tolist() == [True, False]
    with pytest.raises(ValueError, match="Only chain 0"):
        vb.log_evidence(idata, model=model)
    with model:
        rerun = eval(first.remedy[:-1] + ", chains=2, cores=1, random_seed=1, quiet=True)")
    assert vb.diagnose(rerun).trusted and vb.modes(rerun)["shared"].values.tolist() == [True, True]


@pytest.mark.full
def test_remedy_for_too_few_round_trips_gives_enough_draws():
    target = multimodal.build_many_wells(0, 12, rotated=True)
    idata = run_sampler(target.model, 100, vb.TAHMC(model=target.model, transitions=2))
    first = vb.diagnose(idata).findings[0]
    assert first.level == "problem" and "round trips" in first.message
    with target.model:
        rerun = eval(first.remedy[:-1] + ", chains=2, cores=1, random_seed=1, quiet=True)")
    assert vb.diagnose(rerun).trusted and compute_max_error(target, rerun) < MAX_Z_SCORE


@pytest.mark.full
def test_funnel_and_angle_at_the_branch_cut_have_one_mode_each():
    y, sd = [28, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]
    with pm.Model() as schools:
        effect = pm.Normal("effect", pm.Normal("mean", 0, 5), pm.HalfCauchy("spread", 5), shape=8)
        pm.Normal("y", effect, sd, observed=y)
    with pm.Model() as winds:
        pm.VonMises("direction", np.pi, 30, shape=12)
    for model in (schools, winds):
        idata = run_sampler(model)
        assert (idata.sample_stats["n_modes"] == 1).all() and vb.diagnose(idata).trusted
