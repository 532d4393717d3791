"""Running the remedy that `diagnose` prints resolves the finding."""

from functools import cache, partial
from types import SimpleNamespace

import arviz as az
import numpy as np
import pymc as pm
import pytest

import pymc_vb as vb
from benchmarks import known_chains as known
from tests.steps.running import QUIET_OPTIONS
from tests.steps.tempering import (
    get_three_mode_run,
    get_three_mode_step,
    get_three_mode_target,
    run_sampler,
)

OPTIONS = QUIET_OPTIONS | {"cores": 1, "random_seed": 2}
full = pytest.mark.full


def get_failed_findings(result, topic):
    report = result if isinstance(result, vb.Report) else vb.diagnose(result)
    return [f for f in report.findings if f.topic == topic and f.level != "ok"]


def apply_remedy(model, idata, topic, expected_text):
    """Evaluate the printed remedy with a seed, and assert that the finding on `topic` passes."""
    report = vb.diagnose(idata)
    finding = get_failed_findings(report, topic)[0]
    assert expected_text in finding.message and f"-> {report.remedy}\n" in f"{report}\n"
    scope = {
        "idata": idata,
        "pm": SimpleNamespace(sample=partial(pm.sample, chains=2, **OPTIONS)),
        "vb": SimpleNamespace(**vars(vb) | {"extend": partial(vb.extend, **OPTIONS)}),
    }
    with model:
        result = eval(report.remedy, scope)
    assert not get_failed_findings(result, topic)
    return result


@cache
def build_normal_model():
    with pm.Model() as model:
        pm.Normal("x", shape=3)
    return model


@cache
def build_funnel_model():
    with pm.Model() as model:
        pm.Normal("x", 0, pm.math.exp(pm.Normal("v", 0, 3) / 2), shape=5)
    return model


def make_faulty_run(fault):
    return az.from_dict(
        {"posterior": {"x": known.simulate_faulty_chains(np.random.default_rng(6), fault, size=3)}}
    )


@pytest.mark.full
@pytest.mark.parametrize(
    ("topic", "expected_text"), [("Convergence", "too few"), ("Mixing", "slowest")]
)
def test_remedy_extends_short_tahmc_run(topic, expected_text):
    idata = get_three_mode_run().isel(draw=slice(60))
    longer = apply_remedy(get_three_mode_target().model, idata, topic, expected_text)
    np.testing.assert_array_equal(longer.posterior["x"][:, :60], idata.posterior["x"])


@full
@pytest.mark.parametrize(
    ("topic", "expected_text"), [("Convergence", "too few"), ("Mixing", "slowest")]
)
def test_remedy_fixes_short_nuts_run(topic, expected_text):
    apply_remedy(
        build_normal_model(),
        run_sampler(build_normal_model(), 60, pm.NUTS(model=build_normal_model())),
        topic,
        expected_text,
    )


@full
def test_remedy_fixes_nuts_chains_in_different_modes():
    model, starts = (
        get_three_mode_target().model,
        [{"x": np.array(x)} for x in ([-9.0, 2], [8.0, 7])],
    )
    apply_remedy(
        model,
        run_sampler(model, 300, pm.NUTS(model=model), initvals=starts),
        "Convergence",
        "disagree",
    )


@full
def test_remedy_fixes_unconverged_tahmc_chains():
    step = vb.TAHMC(model=build_normal_model(), step_size=0.02, path_length=0.02, transitions=1)
    idata = run_sampler(build_normal_model(), 200, step)
    apply_remedy(build_normal_model(), idata, "Convergence", "disagree")


def test_remedy_fixes_frozen_chain():
    apply_remedy(build_normal_model(), make_faulty_run("One chain frozen"), "Draws", "never moves")


def test_remedy_excludes_non_finite_variable():
    idata = get_three_mode_run().copy()
    idata["posterior/it's"] = idata.posterior["x"].where(idata.posterior["x"] > 0)
    assert apply_remedy(build_normal_model(), idata, "Draws", "NaN or inf").trusted


def test_remedy_restores_mode_search():
    model = get_three_mode_target().model
    rerun = apply_remedy(
        model, run_sampler(model, 100, get_three_mode_step(), tune=0), "Modes", "no search"
    )
    assert vb.modes(rerun).sizes["mode"] == 3


@full
def test_remedy_adds_chains():
    apply_remedy(
        build_normal_model(), run_sampler(build_normal_model(), chains=1), "Chains", "single chain"
    )


@full
@pytest.mark.parametrize(
    ("topic", "expected_text"), [("Divergences", "diverged"), ("Energy", "BFMI")]
)
def test_remedy_fixes_nuts_on_funnel(topic, expected_text):
    apply_remedy(
        build_funnel_model(),
        run_sampler(build_funnel_model(), 1000, pm.NUTS(model=build_funnel_model()), chains=4),
        topic,
        expected_text,
    )


@full
def test_remedy_fixes_tahmc_divergences():
    idata = run_sampler(build_normal_model(), 300, vb.TAHMC(model=build_normal_model()))
    idata["sample_stats/diverging"][:, ::10] = True
    apply_remedy(build_normal_model(), idata, "Divergences", "diverged")


@full
def test_remedy_fixes_tree_depth_saturation():
    idata = run_sampler(
        build_normal_model(), 300, pm.NUTS(model=build_normal_model(), max_treedepth=1)
    )
    apply_remedy(build_normal_model(), idata, "Tree depth", "maximum depth")


@full
def test_remedy_fixes_random_walk_on_heavy_tail():
    with pm.Model() as model:
        pm.Cauchy("x", 0, 1)
        idata = run_sampler(model, 5000, pm.Metropolis(), chains=4)
    apply_remedy(model, idata, "Error bars", "against variance bounding")


@full
def test_remedy_fixes_inconsistent_mode_weights():
    idata = get_three_mode_run().copy(deep=True)
    mode_0_draws = np.resize(np.flatnonzero(idata.sample_stats["mode"][1] == 0), 900)
    for name in ("posterior/x", "sample_stats/mode", "sample_stats/mode_hits"):
        idata[name].values[1, np.arange(1000) % 10 > 0] = idata[name].values[1, mode_0_draws]
    apply_remedy(get_three_mode_target().model, idata, "Modes", "rarely switch")


@full
def test_remedy_adds_scouts_for_rarely_reached_mode():
    model = get_three_mode_target().model
    idata = get_three_mode_run().copy(deep=True)
    idata["sample_stats/n_scouts"].values[:] = 20
    idata["sample_stats/mode_hits"].values[:] = np.array([10, 8, 2])[idata.sample_stats["mode"]]
    apply_remedy(model, idata, "Modes", "Of the dispersed starts, 2 reached")


@full
def test_remedy_keeps_the_options_of_a_given_step():
    step = vb.TAHMC(model=build_normal_model(), metric="diagonal", target_accept=0.95)
    idata = run_sampler(build_normal_model(), 500, step, chains=1)
    assert vb.diagnose(idata, step=step).remedy.endswith("chains=4, step=step)")
    idata["sample_stats/diverging"][:, ::10] = True
    expected = "step=vb.TAHMC(metric='diagonal', target_accept=0.99))"
    assert vb.diagnose(idata, step=step).remedy.endswith(expected)
