"""Known weights, moments and evidence, at default settings, through pm.sample."""

import numpy as np
import pymc as pm
import pytest

import pymc_vb as vb
from benchmarks.targets import awkward, elusive, multimodal, practice
from benchmarks.targets.target import Target, get_target_name
from pymc_vb.core.schedule import Schedule
from tests.steps.tempering import (
    MAX_Z_SCORE,
    compute_max_error,
    get_three_mode_run,
    get_three_mode_step,
    get_three_mode_target,
    run_sampler,
)

FAST_TARGETS = {
    "unequal_widths", "unsigned_effect", "uniform_bound", "discrete_switch", "opposite_angles",
    "rare_category",
}  # fmt: skip
TARGETS = [
    pytest.param(
        build,
        id=get_target_name(build),
        marks=[] if get_target_name(build) in FAST_TARGETS else pytest.mark.full,
    )
    for build in (*multimodal.TARGETS, *practice.TARGETS, *awkward.TARGETS, *elusive.TARGETS[:-1])
]


@pytest.mark.parametrize("build", TARGETS)
def test_posterior_matches_known_answer(build):
    target = build(11)
    idata = run_sampler(target.model, 2000)
    assert compute_max_error(target, idata) < MAX_Z_SCORE
    if target.log_evidence is not None:
        evidence = vb.log_evidence(idata, model=target.model, target_se=0.04)
        assert (
            abs(evidence["log_evidence"] - target.log_evidence) < MAX_Z_SCORE * evidence["se"] < 0.6
        )


@pytest.mark.full
@pytest.mark.parametrize("seed", range(2, 6))
def test_periodogram_mode_is_kept_when_its_fit_leaves_the_basin(seed):
    target = multimodal.build_k2_24_period(0)
    assert (
        compute_max_error(target, run_sampler(target.model, 2000, random_seed=seed)) < MAX_Z_SCORE
    )


@pytest.mark.full
def test_first_fit_that_ends_in_another_basin_keeps_both_modes():
    target = multimodal.build_aliased_frequency(901)
    assert (
        compute_max_error(target, run_sampler(target.model, random_seed=901, chains=4))
        < MAX_Z_SCORE
    )


def test_three_modes_use_jumps_without_tempering():
    idata = get_three_mode_run()
    assert compute_max_error(get_three_mode_target(), idata) < MAX_Z_SCORE
    assert (idata.sample_stats["n_modes"] == 3).all()
    assert (idata.sample_stats["n_temperatures"] == 1).all()


def test_jump_without_jacobian_is_biased(monkeypatch):
    def zero_log_volumes(schedule):
        schedule.mixture.log_volume[:] = 0

    monkeypatch.setattr(Schedule, "reset_counters", zero_log_volumes)
    assert (
        MAX_Z_SCORE
        < compute_max_error(
            get_three_mode_target(),
            run_sampler(get_three_mode_target().model, step=get_three_mode_step()),
        )
        < np.inf
    )


def build_normal_target():
    sd = np.array([0.01, 1.0, 100.0])
    with pm.Model() as model:
        pm.Normal("x", 3 * sd, sd)
    return Target(model, {"x": (3 * sd, sd)})


def get_max_temperature(idata):
    return 1 / idata.sample_stats["beta"].min(idata.sample_stats["beta"].dims[1:]).values


def test_single_mode_is_not_tempered():
    target = build_normal_target()
    idata = run_sampler(target.model)
    assert compute_max_error(target, idata) < MAX_Z_SCORE
    assert (get_max_temperature(idata) == 1).all() and (idata.sample_stats["n_modes"] == 1).all()


def test_flat_reference_does_not_temper_a_normal():
    target = build_normal_target()
    idata = run_sampler(target.model, step=vb.TAHMC(reference="flat", model=target.model))
    assert compute_max_error(target, idata) < MAX_Z_SCORE
    assert (get_max_temperature(idata) == 1).all()


@pytest.mark.full
def test_flat_reference_tempers_two_modes():
    target = awkward.build_hidden_mode(0)
    idata = run_sampler(target.model, step=vb.TAHMC(reference="flat", model=target.model))
    assert compute_max_error(target, idata) < MAX_Z_SCORE
    assert (get_max_temperature(idata) > 5).all() and np.isfinite(get_max_temperature(idata)).all()
    assert idata.sample_stats["jump_acceptance"].isnull().all()
    assert (idata.sample_stats["round_trips"][:, -1] > 100).all()


@pytest.mark.full
@pytest.mark.parametrize(
    "options",
    [
        {"temperatures": [1, 2, 10, np.inf]},
        {"n_temperatures": 3, "max_temperature": 4.0},
        {"n_temperatures": 40},
        {"step_size": 0.4, "path_length": 1.5, "transitions": 5},
        {"metric": "dense", "target_accept": 0.95, "scouts": 100},
        {"metric": "diagonal"},
        {"metric": [0.5, 0.5]},
        {"metric": np.array([[0.5, 0.1], [0.1, 0.5]])},
    ],
    ids=lambda options: ",".join(options),
)
def test_user_settings_are_applied_and_preserve_target(options):
    target = get_three_mode_target()
    step = vb.TAHMC(model=target.model, **options)
    idata = run_sampler(target.model, step=step)
    assert compute_max_error(target, idata) < MAX_Z_SCORE
    last = idata.sample_stats.isel(chain=-1, draw=-1)
    for name in options.keys() & {"n_temperatures", "step_size", "transitions"}:
        assert last[name] == options[name]
    if "temperatures" in options:
        np.testing.assert_allclose(last["beta"][:5], [1, 0.5, 0.1, 0, np.nan])
    if "max_temperature" in options:
        assert last["beta"].min() == pytest.approx(0.25)
    metric = step.chain.tuning.schedule.mixture.components[0].metric
    if isinstance(given := options.get("metric"), str):
        assert (metric.factor.rank if metric.factor else 0) == (2 if given == "dense" else 0)
    elif given is not None:
        np.testing.assert_allclose(metric.marginal_sd**2, 0.5)
