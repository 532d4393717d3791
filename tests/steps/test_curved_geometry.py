"""Funnels, ridges and support boundaries are sampled correctly and efficiently."""

import arviz as az
import numpy as np
import pymc as pm
import pytest

import pymc_vb as vb
from benchmarks.targets import curved
from benchmarks.targets.target import Target
from pymc_vb.adaptation.config import fit_transforms
from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.adaptation.settings import Settings
from pymc_vb.core.transform import FitStage
from pymc_vb.density.density import Density
from pymc_vb.transforms.boundary import BoundaryTransform
from pymc_vb.transforms.latent_field.transform import LatentFieldTransform
from pymc_vb.transforms.location_scale import transform as location_scale
from tests.steps.tempering import MAX_Z_SCORE, compute_max_error, run_sampler

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("without_latent_blocks")]


def measure_evals_per_ess(target, name):
    idata = run_sampler(target.model, 1000, vb.TAHMC(model=target.model, scouts=0))
    assert compute_max_error(target, idata) < MAX_Z_SCORE
    return float(idata.sample_stats["n_evals"].sum() / az.ess(idata, var_names=name)[name].min())


@pytest.mark.parametrize("build", curved.TARGETS)
def test_posterior_matches_known_answer(build):
    target = build(11)
    assert compute_max_error(target, run_sampler(target.model, 2000)) < MAX_Z_SCORE


def test_hierarchy_cost_is_similar_in_both_parameterisations():
    centred_cost = measure_evals_per_ess(curved.build_centred_8(11), "tau")
    assert centred_cost < 3 * measure_evals_per_ess(curved.build_noncentred_8(11), "tau")


def test_rescaling_reduces_cost_of_centred_random_walk(monkeypatch):
    monkeypatch.setattr(LatentFieldTransform, "fit_transform", lambda problem: None)
    assert measure_evals_per_ess(curved.build_centred_walk(11, 60), "step") < 300
    monkeypatch.setattr(location_scale, "_MIN_GRADIENT_REDUCTION", np.inf)
    model = curved.build_centred_walk(11, 60).model
    untransformed = run_sampler(model, 1000, vb.TAHMC(model=model, scouts=0, transitions=10))
    assert (
        untransformed.sample_stats["n_evals"].sum()
        / az.ess(untransformed, var_names="step")["step"]
        > 300
    )


def test_chain_without_search_does_not_start_at_funnel_maximum():
    with pm.Model() as model:
        pm.Normal("x", 0, pm.math.exp(pm.Normal("v") / 2), shape=100)
    idata = run_sampler(model, 500, vb.TAHMC(model=model, scouts=0, transitions=1), chains=4)
    assert compute_max_error(Target(model, {"v": (0, 1)}), idata) < MAX_Z_SCORE


def test_location_scale_transform_samples_narrow_hyperbola():
    target = curved.build_product_ridge(11)
    idata = run_sampler(target.model)
    assert compute_max_error(target, idata) < MAX_Z_SCORE
    assert idata.sample_stats["n_evals"].sum() / az.ess(idata, var_names="a")["a"] < 1000


def test_boundary_transform_reduces_cost_of_orthant(monkeypatch):
    transformed_cost = measure_evals_per_ess(curved.build_orthant(11, 15), "x")
    monkeypatch.setattr(BoundaryTransform, "fit_transform", lambda problem: None)
    assert 3 * transformed_cost < measure_evals_per_ess(curved.build_orthant(11, 15), "x")


def test_all_boundaries_are_found_from_corner_start():
    model = curved.build_orthant(11, 15).model
    density = Density(model, model.value_vars)
    context = WarmupContext(density.target, Settings(), density.prior, np.random.default_rng(0))
    start = np.append(np.full(14, 1e-9), 1.0)
    config = fit_transforms(context, context.initial_config, start[None], FitStage.AT_START)
    assert sorted(config.transforms[0].indices) == list(range(15))
