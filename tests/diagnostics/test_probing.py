"""`variance_bounding` with `step=`: the signs beyond the sampled range, and the copy's tuning."""

from functools import cache

import numpy as np
import pymc as pm
import pytest
import zarr
from pymc.backends.zarr import ZarrTrace

from benchmarks.known_kernels import PAIRS, sample_with_step
from pymc_vb import diagnose, variance_bounding
from pymc_vb.analysis.retuning import copy_tuned_step, read_last_stats
from pymc_vb.steps import TAHMC, Langevin, Lazy, RandomScan, UMIDMetropolis

pytestmark = pytest.mark.full

CAUCHY, NARROW, POWER, QUARTIC = PAIRS
STICKS, DIFFUSES = "sticks_far_out", "diffuses_far_out"


@cache
def build_model_and_steps(name):
    with pm.Model() as model:
        return model, *PAIRS[name]()


def get_probe_signs(idata, step, **options):
    return set(variance_bounding(idata, step=step, **options)["sign"].values) & {STICKS, DIFFUSES}


@pytest.mark.parametrize(
    ("name", "sign"),
    [
        (CAUCHY, DIFFUSES),
        (NARROW, STICKS),
        (POWER, DIFFUSES),
        (QUARTIC, STICKS),
    ],
)
def test_probing_flags_only_the_faulty_kernel(name, sign):
    model, faulty, repaired = build_model_and_steps(name)
    assert sign in get_probe_signs(sample_with_step(faulty, model, 5), faulty)
    assert not get_probe_signs(sample_with_step(repaired, model, 5), repaired)


def test_probing_overrides_long_bounded_holds():
    model, _, step = build_model_and_steps(NARROW)
    runs = [sample_with_step(step, model, seed) for seed in range(4)]
    assert any("long_hold" in variance_bounding(idata)["sign"] for idata in runs)
    assert not any("long_hold" in variance_bounding(idata, step=step)["sign"] for idata in runs)


def test_diagnose_flags_only_the_faulty_step():
    def get_error_bar_findings(idata, **options):
        return [f for f in diagnose(idata, **options).findings if f.topic == "Error bars"]

    model, faulty, repaired = build_model_and_steps(NARROW)
    runs = [sample_with_step(repaired, model, seed) for seed in range(4)]
    flagged_runs = [
        idata for idata in runs if "pass step=" in get_error_bar_findings(idata)[0].message
    ]
    assert flagged_runs
    for idata in flagged_runs:
        assert [finding.level for finding in get_error_bar_findings(idata, step=repaired)] == ["ok"]
    assert (
        "almost never moves"
        in get_error_bar_findings(sample_with_step(faulty, model, 0), step=faulty)[0].message
    )


@pytest.fixture(scope="module")
def ill_scaled_model():
    """No untuned step can move x, and an untuned walk only diffuses in y."""
    with pm.Model() as model:
        pm.Normal("x", 0, 1e-4)
        pm.Laplace("y", 0, 1e4)
    return model


@pytest.mark.parametrize(
    "make",
    [
        lambda x, y: [Langevin([x]), UMIDMetropolis([y])],
        lambda x, y: Lazy(RandomScan([pm.Metropolis([y], scaling=100.0), Langevin([x])])),
        lambda x, y: pm.NUTS(),
        lambda x, y: TAHMC(),
    ],
    ids=["list", "wrappers", "nuts", "tahmc"],
)
def test_probing_recovers_tuning_from_worker_processes(ill_scaled_model, make):
    with ill_scaled_model:
        step = make(ill_scaled_model["x"], ill_scaled_model["y"])
    idata = sample_with_step(
        step, ill_scaled_model, 5, draws=300, tune=700, chains=2, cores=2, mp_ctx="fork"
    )
    assert not get_probe_signs(idata, step, model=ill_scaled_model)


@pytest.mark.parametrize("stored", [False, True], ids=["in memory", "zarr"])
def test_tuned_copy_matches_acceptance_rate_of_run(ill_scaled_model, stored):
    steps = [
        UMIDMetropolis([ill_scaled_model["y"]], model=ill_scaled_model),
        Langevin([ill_scaled_model["x"]], model=ill_scaled_model),
    ]
    trace = ZarrTrace(zarr.storage.MemoryStore(), draws_per_chunk=600) if stored else None
    idata = sample_with_step(steps, ill_scaled_model, 5, chains=1, trace=trace)
    stats = idata.sample_stats.to_dataset()
    draws = zip(idata.posterior["x"].values[0], idata.posterior["y"].values[0], strict=True)
    points = [{"x": np.array(x), "y": np.array(y)} for x, y in draws]
    for index, step_stats in enumerate(read_last_stats(stats, steps)):
        tuned = copy_tuned_step(
            steps[index], step_stats, points, ill_scaled_model, np.random.default_rng(0)
        )
        accepts = [tuned.step(point)[1][0]["accept"] for point in points]
        recorded = stats[f"sampler_{index}__accept"] if stored else stats["accept"][..., index]
        assert abs(np.mean(accepts) - recorded.mean()) < 4 * np.std(accepts) / np.sqrt(len(points))


def test_sign_names_the_heavy_tailed_parameter():
    with pm.Model() as model:
        pm.StudentT("x", nu=[1e6, 1e6, 2, 1e6])
        pm.Poisson("k", 4)
        step = pm.Metropolis()
        idata = sample_with_step(step, model, 5, draws=300, tune=500, chains=2)
        sign = variance_bounding(idata, step=step).sel(sign=DIFFUSES)
        assert not get_probe_signs(idata, step, var_names="k")
    assert sign["parameter"] == "x[2]"
    assert "tails are as heavy" in sign["remedy"].item()


def test_invalid_probing_input_raises():
    model, step, _ = build_model_and_steps(QUARTIC)
    idata = sample_with_step(step, model, 5, draws=60, chains=1)
    with pytest.raises(TypeError, match="step must be what"):
        variance_bounding(idata, step=Langevin)
    with pytest.raises(ValueError, match="Pass the whole result"):
        variance_bounding(idata.posterior.to_dataset(), step=step)
    with pytest.raises(ValueError, match="has no stats"):
        variance_bounding(idata, step=UMIDMetropolis(model=model))
    with pytest.raises(ValueError, match="not in the model"):
        variance_bounding(idata, step=step, model=build_model_and_steps(CAUCHY)[0])
