"""`sample_batch`: accuracy, independence of fits, failures, saving and warm starts."""

import gc
import multiprocessing
import os
import signal
from functools import cache

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr

import pymc_vb as vb
from pymc_vb.batch import executors
from pymc_vb.batch.fitter import Fitter
from pymc_vb.density.compiled_functions import CompiledFunctions
from tests.steps.running import compute_max_z_score

DATASETS = {
    "north": {"readings": [1.0, 2.0, 3.0]},
    ("south", 2): {"readings": [-4.0, 0.0, 1.0], "noise": 2.0},
    3: {"readings": [0.5, 0.5, 8.0]},
}
LONGER = {"readings": [1.0, 2.0, 3.0, 9.0], "coords": {"day": list("abcd")}}
INVALID = {"readings": [1.0, 2.0, 3.0], "noise": -1.0}


@cache
def get_model():
    with pm.Model(coords={"day": list("abc")}) as model:
        readings = pm.Data("readings", np.zeros(3), dims="day")
        level = pm.Normal("level", dims="day")
        pm.Deterministic("residual", readings - level, dims="day")
        pm.Normal("y", level, pm.Data("noise", 1.0), observed=readings, dims="day")
    return model


@cache
def get_step():
    return vb.TAHMC(scouts=192, transitions=4, model=get_model())


def run_batch(datasets=DATASETS, **options):
    defaults = {"cores": 1, "draws": 300, "chains": 2, "random_seed": 1, "quiet": True}
    return vb.sample_batch(datasets, get_model(), **defaults | {"step": get_step()} | options)


@cache
def get_default_batch():
    return run_batch()


def assert_accurate(run, dataset):
    variance, readings = dataset.get("noise", 1.0) ** 2, np.array(dataset["readings"])
    moments = {"level": (readings / (1 + variance), np.sqrt(variance / (1 + variance)))}
    assert compute_max_z_score(run, moments) < 4.5
    np.testing.assert_allclose(run.posterior["residual"], readings - run.posterior["level"])


def assert_equal_draws(batch, names=DATASETS):
    for name in names:
        expected = get_default_batch()[name].posterior.dataset
        xr.testing.assert_equal(batch[name].posterior.dataset, expected)


def test_each_run_matches_its_exact_posterior():
    batch = get_default_batch()
    assert list(batch) == list(DATASETS) and not batch.failures
    for name, dataset in DATASETS.items():
        assert_accurate(batch[name], dataset)
        np.testing.assert_array_equal(batch[name].observed_data["y"], dataset["readings"])


def test_table_agrees_with_diagnose():
    batch = get_default_batch()
    row, report = batch.table.loc["north"], vb.diagnose(batch["north"])
    assert report.trusted and (row["verdict"], row["n_modes"], row["reason"]) == ("trusted", 1, "")
    assert row["min_ess"] == pytest.approx(report.icc["ess"].min()) and row["seconds"] > 0
    assert "3 fits: 3 trusted" in repr(batch) and "<table" in batch._repr_html_()


def test_draws_depend_only_on_seed_and_name():
    batch = run_batch({"longer": LONGER, 3: DATASETS[3], "copy": DATASETS[3]})
    assert_equal_draws(batch, [3])
    assert not batch["copy"].posterior["level"].equals(batch[3].posterior["level"])
    other_seed = run_batch({3: DATASETS[3]}, random_seed=2)
    assert not other_seed[3].posterior["level"].equals(batch[3].posterior["level"])
    assert_accurate(batch["longer"], LONGER)
    assert list(batch["longer"].posterior["day"]) == list("abcd")
    model = get_model()
    assert model.coords["day"] == tuple("abc") and model["readings"].get_value().tolist() == [0] * 3


def test_later_fits_compile_nothing(monkeypatch):
    get_default_batch()
    compiled, compile_function = [], pm.Model.compile_fn

    def record_call(model, *args, **kwargs):
        compiled.append(kwargs)
        return compile_function(model, *args, **kwargs)

    monkeypatch.delattr(CompiledFunctions, "__init__")
    monkeypatch.setattr(pm.Model, "compile_fn", record_call)
    assert not run_batch(draws=5).failures and len(compiled) == 1  # the function of the trace


def test_failed_fits_do_not_affect_other_fits(caplog, capsys):
    invalid = {"support": INVALID, "name": {"reading": [1.0]}, "ndim": {"noise": [1.0, 2.0]}}
    batch = run_batch(invalid | {3: DATASETS[3]}, quiet=False)
    assert list(batch) == [3] and list(batch.failures) == list(invalid) and "name" not in batch
    assert_equal_draws(batch, [3])
    assert "'y' is not finite" in batch.failures["support"] and "3 of 4 fits failed" in caplog.text
    assert list(batch.table["verdict"]) == ["failed"] * 3 + ["trusted"]
    with pytest.raises(KeyError, match=r"no pm.Data named"):
        batch["name"]
    assert "4/4" in capsys.readouterr().out


def test_short_run_is_kept_and_quiet_prints_nothing(capfd, caplog):
    batch = run_batch({"north": DATASETS["north"], "bad": INVALID}, draws=5, var_names=["level"])
    assert list(batch["north"].posterior) == ["level"] and capfd.readouterr() == ("", "")
    assert list(batch.table["verdict"]) == ["unchecked", "failed"] and not caplog.records


@pytest.mark.full
def test_directory_resumes_and_rejects_other_inputs(tmp_path, monkeypatch):
    run_batch({"north": DATASETS["north"], 3: INVALID}, directory=tmp_path)
    (saved,) = tmp_path.glob("*.nc")
    modified_time = saved.stat().st_mtime_ns
    batch = run_batch(directory=tmp_path)
    assert saved.stat().st_mtime_ns == modified_time
    assert_equal_draws(batch)
    assert vb.diagnose(batch[3]).trusted

    with pytest.raises(ValueError, match=r"'north' differs .* model or data"):
        run_batch({"north": DATASETS[3]}, directory=tmp_path)
    with pytest.raises(ValueError, match="options or seed"):
        run_batch(directory=tmp_path, draws=10)
    with monkeypatch.context() as patch:
        patch.delattr(Fitter, "fit_dataset")
        pd.testing.assert_frame_equal(run_batch(directory=tmp_path).table, batch.table)
    saved.write_bytes(saved.read_bytes()[:1000])
    assert_equal_draws(run_batch(directory=tmp_path))


@pytest.mark.parametrize(
    ("datasets", "options", "message"),
    [
        ([DATASETS[3]], {}, "enumerate"),
        ({}, {}, "is empty"),
        (DATASETS[3], {}, "Each data set must be a dict"),
        ({"a": {"y": [1.0]}}, {}, r"no pm.Data named \['y'\]"),
        ({1: {}, "1": {}}, {}, "Make them distinct"),
        (DATASETS, {"cores": 0}, "cores must be"),
        (DATASETS, {"client": object()}, "not both"),
        (DATASETS, {"target_accept": 0.9}, "no argument 'target_accept'"),
        (DATASETS, {"trace": None}, "does not take trace"),
        (DATASETS, {"var_names": ["lvl"]}, "Check var_names"),
        (DATASETS, {"warm_start": "missing"}, "no run for any name"),
        (DATASETS, {"warm_start": 3}, "Expected what pm.sample returns"),
    ],
)
def test_invalid_input_raises_before_any_fit(datasets, options, message, monkeypatch):
    monkeypatch.delattr(Fitter, "fit_dataset")
    with pytest.raises((TypeError, ValueError), match=message):
        run_batch(datasets, **options)


@pytest.mark.full
@pytest.mark.parametrize("kind", ["batch", "directory", "run"])
def test_warm_start_applies_to_names_with_earlier_run(kind, tmp_path):
    earlier = run_batch({"north": DATASETS["north"]}, directory=tmp_path)
    warm_start = {"batch": earlier, "directory": tmp_path, "run": earlier["north"]}[kind]
    batch = run_batch({"north": LONGER, 3: DATASETS[3]}, warm_start=warm_start)
    assert_accurate(batch["north"], LONGER)
    tune_counts = [run.posterior.attrs["tuning_steps"] for run in batch.values()]
    assert tune_counts == [50, 50 if kind == "run" else 200]


@pytest.mark.full
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_worker_processes_give_equal_draws(start_method):
    assert_equal_draws(run_batch(cores=2, mp_ctx=start_method))
    assert not multiprocessing.active_children()


@pytest.mark.full
def test_cluster_gives_equal_draws(tmp_path):
    from distributed import Client

    with Client(
        n_workers=1, processes=False, threads_per_worker=2, dashboard_address=None
    ) as client:
        batch = run_batch(
            DATASETS | {"bad": INVALID}, cores=None, client=client, directory=tmp_path
        )
    assert_equal_draws(batch)
    assert list(batch.failures) == ["bad"]


@pytest.mark.full
def test_worker_is_replaced_after_crash_or_max_shape_count(monkeypatch):
    def exit_on_large_reading(trace, draw):
        if trace.model["readings"].get_value()[0] > 100:
            os._exit(7)

    monkeypatch.setattr(executors, "_MAX_SHAPE_COUNT", 1)
    datasets = {"crash": {"readings": [200.0, 0, 0]}} | DATASETS
    batch = run_batch(datasets, cores=2, mp_ctx="fork", callback=exit_on_large_reading)
    assert list(batch.failures) == ["crash"] and "code 7" in batch.failures["crash"]
    assert_equal_draws(batch)


@pytest.mark.full
@pytest.mark.parametrize("cores", [1, 2])
def test_interrupt_returns_finished_fits(cores):
    parent_pid = os.getpid()

    def interrupt_last_fit(trace, draw):
        if trace.model["readings"].get_value()[2] == 8 and (draw.chain, draw.draw_idx) == (1, 250):
            os.kill(parent_pid, signal.SIGINT)

    batch = run_batch(cores=cores, mp_ctx="fork", callback=interrupt_last_fit)
    assert "interrupted" in batch.failures[3] and len(batch) >= 1
    assert_equal_draws(batch, list(batch))
    assert not multiprocessing.active_children()


@pytest.mark.full
def test_saved_runs_are_not_kept_in_memory(tmp_path):
    def count_data_trees():
        gc.collect()
        return sum(type(value) is xr.DataTree for value in gc.get_objects())

    initial_count, batch = count_data_trees(), run_batch(directory=tmp_path)
    assert len(batch) == 3 and count_data_trees() <= initial_count


@pytest.mark.full
def test_other_step_keeps_no_state_between_fits():
    with get_model():
        batches = [run_batch(d, step=pm.Slice()) for d in (DATASETS, {3: DATASETS[3]})]
    xr.testing.assert_equal(*(batch[3].posterior["level"] for batch in batches))
    assert batches[0].table["n_modes"].isna().all()
    assert_accurate(batches[0][3], DATASETS[3])


@pytest.mark.full
def test_process_is_fitted_to_series_of_different_lengths():
    with pm.Model(coords={"day": range(3)}) as model:
        reports = pm.Data("data", [3] * 3, dims="day")

        def advance_state(count):
            count = pm.Poisson("count", count + 1)
            pm.Poisson("reports", count + 1, observed=reports)
            return {"count": count}

        vb.MarkovProcess(advance_state, {"count": 3}, dims="day")
        step = vb.TAHMC(scouts=0)
    datasets = {n: {"data": [3] * n, "coords": {"day": range(n)}} for n in (3, 5)}
    batch = vb.sample_batch(
        datasets, model, step=step, cores=1, chains=1, draws=5, tune=5, quiet=True
    )
    assert [batch[n].posterior.sizes["day"] for n in datasets] == [3, 5]
