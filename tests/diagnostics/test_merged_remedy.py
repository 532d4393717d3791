"""The report has one remedy, which differs from the original call and keeps its step."""

import arviz as az
import numpy as np
import pytest

import pymc_vb as vb
from benchmarks import known_chains as known
from tests.analysis.synthetic_runs import build_labelled_run


def simulate_draws(fault=None):
    rng = np.random.default_rng(6)
    return (
        known.simulate_faulty_chains(rng, fault)
        if fault
        else known.simulate_autoregression(rng, 0.3)
    )


def make_tahmc_run(fault=None, tune=200, **stats):
    labels = np.zeros((4, 1000), int)
    idata = build_labelled_run({"x": simulate_draws(fault)}, labels, **{"n_scouts": 1024} | stats)
    idata["sample_stats"].attrs["tuning_steps"] = tune
    return idata


DIVERGING = np.arange(1000) % 50 == 0


def test_failed_findings_share_one_remedy():
    energy = known.simulate_autoregression(np.random.default_rng(0), 0.95)[..., 0]
    report = vb.diagnose(make_tahmc_run("ESS 200", diverging=DIVERGING, energy=energy, n_scouts=96))
    failed = [finding for finding in report.findings if finding.level != "ok"]
    assert {"Convergence", "Divergences", "Energy", "Modes"} <= {f.topic for f in failed}
    assert {finding.remedy for finding in failed if finding.level == "problem"} == {report.remedy}
    assert str(report).count("->") == report._repr_html_().count("<code>") == 1
    assert report.remedy.startswith("pm.sample(draws=")
    assert report.remedy.endswith("step=vb.TAHMC(scouts=384, transitions=4, target_accept=0.95))")


def test_remedy_is_extend_only_if_draw_count_alone_is_insufficient():
    assert vb.diagnose(make_tahmc_run("ESS 200")).remedy.startswith("vb.extend(")
    assert vb.diagnose(make_tahmc_run("ESS 200", n_scouts=0)).remedy.endswith("step=vb.TAHMC())")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"fault": "One chain frozen"}, "tune=1000, chains=4, step=vb.TAHMC()"),
        (
            {"fault": "One chain frozen", "tune": 3000, "n_scouts": 5000},
            "tune=6000, chains=4, step=vb.TAHMC(scouts=5000)",
        ),
        (
            {"diverging": DIVERGING, "acceptance_rate": 0.99},
            "chains=4, step=vb.TAHMC(target_accept=0.998)",
        ),
        (
            {"unvisited_weight": 0.4, "n_temperatures": 16},
            "chains=4, step=vb.TAHMC(n_temperatures=32)",
        ),
        ({"evals_wanted": 9000, "n_scouts": 20}, "chains=4, step=vb.TAHMC(max_evals=9000)"),
    ],
)
def test_remedy_exceeds_the_recorded_call(options, expected):
    assert vb.diagnose(make_tahmc_run(**options)).remedy == f"pm.sample({expected})"


@pytest.mark.parametrize(
    ("stats", "expected"),
    [
        (["scaling", "accept"], ", step=pm.Metropolis())"),
        (["metric_scale", "n_evals"], ", step=vb.Langevin())"),
        (["metric_scale", "c", "renewal", "n_evals"], ", step=vb.UMIDMetropolis())"),
        (["scaling", "n_calls", "n_evals"], ", step=step)"),
        (["scaling", "energy"], ")"),
    ],
)
def test_remedy_for_too_few_draws_keeps_the_step(stats, expected):
    values = np.random.default_rng(0).random((4, 1000))
    posterior = {"x": simulate_draws()[:, :100]}
    groups = {"posterior": posterior, "sample_stats": dict.fromkeys(stats, values[:, :100])}
    assert vb.diagnose(az.from_dict(groups)).remedy.endswith(f"chains=4{expected}")
