"""Models whose structure is read from the graph, through pm.sample at default settings."""

import math

import arviz as az
import numpy as np
import pymc as pm
import pytest

import pymc_vb as vb
from benchmarks.targets import latent, multimodal
from benchmarks.targets.target import get_target_name
from tests.steps.tempering import MAX_Z_SCORE, compute_max_error, run_sampler

pytestmark = pytest.mark.full


@pytest.mark.parametrize("build", latent.TARGETS, ids=get_target_name)
def test_posterior_matches_known_answer(build):
    target = build(11)
    idata = run_sampler(target.model)
    assert compute_max_error(target, idata) < MAX_Z_SCORE
    assert (idata.sample_stats["n_temperatures"] == 1).all()


def test_evaluation_count_does_not_grow_with_group_count():
    def count_evals(groups):
        model = latent.build_rare_signs(0, groups).model
        idata = run_sampler(model, 50, vb.TAHMC(model=model, transitions=1, scouts=16), chains=1)
        return idata.sample_stats["n_evals"].mean()

    assert count_evals(2000) < 2 * count_evals(100) < 20


def test_narrow_component_inside_wide_component_is_found():
    centres = np.random.default_rng(0).normal(0, 3, (2, 20))
    target = multimodal.build_normal_mixture(centres, [[1], [0.1]] * np.ones(20), np.full(2, 0.5))
    assert compute_max_error(target, run_sampler(target.model)) < MAX_Z_SCORE


def test_mixture_with_empty_components_is_sorted():
    y = np.random.default_rng(0).normal(8 * (np.arange(60) % 2))
    with pm.Model() as model:
        w, mu = pm.Dirichlet("w", np.ones(8)), pm.Normal("mu", 4, 6, shape=8)
        pm.NormalMixture("y", w, mu, 1, observed=y)
    idata = run_sampler(model)
    assert vb.modes(idata)["relabellings"] == math.factorial(8)
    w = idata.posterior["w"]
    assert (abs(w.mean(("chain", "draw")) - 1 / 8) < MAX_Z_SCORE * az.mcse(idata)["w"]).all()


def test_exchangeable_entries_without_barrier_are_not_sorted():
    with pm.Model() as model:
        pm.Normal("total", pm.Normal("parts", shape=2).sum(), 0.01, observed=0)
    assert vb.modes(run_sampler(model))["relabellings"] == 1


def test_relabellings_are_one_mode():
    y = np.random.default_rng(0).normal(6 * (np.arange(100) % 5))
    with pm.Model() as model:
        pm.NormalMixture("y", np.full(5, 0.2), pm.Normal("mu", 12, 15, shape=5), 1, observed=y)
    idata = run_sampler(model)
    table = vb.modes(idata)
    assert table.sizes["mode"] == 1 and table["relabellings"] == 120
    assert len(np.unique(idata.posterior["mu"].values.argsort(-1).reshape(-1, 5), axis=0)) == 120
