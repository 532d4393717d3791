"""UMIDMetropolis and Langevin at their defaults, on posteriors with known moments."""

import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytest
from scipy import stats

from benchmarks import metropolis_models as known
from pymc_vb.steps import Langevin, UMIDMetropolis
from tests.steps.running import compute_max_z_score, compute_z_score, sample


def build_bounded_uniform(rng):
    """One coordinate has a zero gradient and hard bounds, and the other has a tiny scale."""
    with pm.Model() as model:
        pm.Uniform("flat", 0, 50, default_transform=None)
        pm.Normal("tiny", 1e-3, 1e-6, initval=0.0)
    return known.ReferenceModel(model, {"flat": (25, 50 / np.sqrt(12)), "tiny": (1e-3, 1e-6)})


def build_funnel(rng):
    with pm.Model() as model:
        pm.Normal("x", 0, pm.math.exp(pm.Normal("v", 0, 3) / 2), shape=4)
    return known.ReferenceModel(model, {"v": (0, 3)})


def build_float32_model(rng):
    with pytensor.config.change_flags(floatX="float32"), pm.Model() as model:
        pm.Normal("y", pm.Gamma("x", 3, 1), 2)
    return known.ReferenceModel(model, {"x": (3, np.sqrt(3)), "y": (3, np.sqrt(7))})


SLOW_BUILDERS = (
    known.build_banana,
    known.build_hierarchy,
    known.build_heavy_tails,
    known.build_correlated,
    build_funnel,
    build_float32_model,
)


@pytest.mark.parametrize("step", [UMIDMetropolis, Langevin])
@pytest.mark.parametrize(
    "build",
    [
        known.build_regression,
        build_bounded_uniform,
        *(pytest.param(b, marks=pytest.mark.full) for b in SLOW_BUILDERS),
    ],
)
def test_default_step_matches_moments(build, step):
    model, moments = build(np.random.default_rng(11))
    idata = sample(step(model=model), model, chains=2)
    assert compute_max_z_score(idata, moments) < 4.5
    assert min(float(ess.min()) for ess in az.ess(idata, var_names=list(moments)).values()) > 400
    assert (
        not compute_max_z_score(idata, {k: (mean, 1.25 * sd) for k, (mean, sd) in moments.items()})
        < 4.5
    )


@pytest.mark.full
def test_umid_samples_python_op_and_counts_calls(monkeypatch):
    model, moments = known.build_black_box(np.random.default_rng(11))
    with pytest.raises(ValueError, match="Use UMIDMetropolis"):
        Langevin(model=model)
    step, calls, solve = UMIDMetropolis(model=model), [], known._simulate_epidemic
    monkeypatch.setattr(
        known, "_simulate_epidemic", lambda *rates: calls.append(rates) or solve(*rates)
    )
    counts = []
    idata = sample(
        step, model, discard_tuned_samples=False, callback=lambda **_: counts.append(len(calls))
    )
    assert compute_max_z_score(idata, moments) < 4.5
    assert (idata.sample_stats["n_evals"].values[0] == np.diff(counts)[199:]).all()
    evals = idata.warmup_sample_stats["n_evals"].sum() + idata.sample_stats["n_evals"].sum()
    # A perfectly tuned random walk gives about 0.1 in three dimensions, warm-up aside.
    assert az.ess(idata)["rates"].min() / evals > 0.1


def test_umid_samples_angle_across_branch_cut():
    with pm.Model() as model:
        pm.VonMises("angle", 3.1, 2)
    idata = sample(UMIDMetropolis(model=model), model)
    expected = stats.vonmises(2).expect(np.cos)
    assert compute_z_score(np.cos(idata.posterior["angle"].values - 3.1), expected) < 4
    assert idata.sample_stats["axis_share"].max() < 0.15


def test_umid_samples_many_binary_variables():
    p = np.linspace(0.05, 0.95, 20)
    with pm.Model() as model:
        pm.Bernoulli("on", p)
    on = sample(UMIDMetropolis(model=model), model).posterior["on"].values
    assert max(compute_z_score(on[..., i], p[i]) for i in range(20)) < 4.5
