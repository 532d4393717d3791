"""Local searches and jumps on high-dimensional, hierarchical and bounded targets."""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr

import pymc_vb as vb
from benchmarks.targets import elusive, generated, ordinary
from benchmarks.targets.simulators import Simulator
from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.adaptation.settings import Settings
from pymc_vb.core.progress import run_to_completion
from pymc_vb.density.density import Density
from pymc_vb.search import assignment
from pymc_vb.search.fitting import fit_dominant_maximum
from pymc_vb.search.mode import Mode
from tests.steps.running import compute_z_score
from tests.steps.tempering import (
    MAX_Z_SCORE,
    compute_max_error,
    get_three_mode_run,
    get_three_mode_target,
    run_sampler,
)

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("without_latent_blocks")]


def test_jumps_change_one_discrete_variable_among_many():
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        side = pm.Bernoulli("side", 0.3)
        pm.Normal("x", 40 * side, 1 + side, shape=3)
        label = pm.Bernoulli("label", pm.Beta("rate", 20, 20), shape=400)
        pm.Normal("y", label, 1, observed=rng.normal(0.5, 1, 400))
    idata = run_sampler(model, 400, vb.TAHMC(model=model, scouts=32))
    assert (idata.posterior["side"].diff("draw") != 0).mean() > 0.1
    assert compute_z_score(idata.posterior["side"], 0.3) < MAX_Z_SCORE


def test_jumps_connect_skewed_modes_with_different_oblique_widths():
    d, narrowing = 400, 4.0
    direction = np.full(d, d**-0.5)
    with pm.Model() as model:
        x = pm.Normal("x", 0, 20, shape=d)
        projection = pm.Deterministic("along", x @ direction)
        parts = x + 20 * direction, x + ((narrowing - 1) * projection - 20 * narrowing) * direction
        wide, narrow = ((3 * z / 2 - 3 * pt.exp(z / 2)).sum() for z in parts)
        pm.Potential("modes", pt.logaddexp(wide, narrow + np.log(narrowing)) + x @ x / 800)
    idata = run_sampler(model, 500)
    assert (idata.sample_stats["n_temperatures"] == 1).all()
    assert idata.sample_stats["jump_acceptance"].mean() > 0.2
    assert compute_z_score(idata.posterior["along"] > 0, 0.5) < MAX_Z_SCORE


def test_noisy_mass_estimates_discard_no_mode():
    target = generated.generate_case(3134).target  # six heavy-tailed modes in 863 dimensions
    assert (
        compute_max_error(replace(target, moments={}), run_sampler(target.model, 500, chains=4))
        < MAX_Z_SCORE
    )


def test_mode_differing_in_every_swept_element_has_correct_weight():
    target = elusive.build_shared_sign(1, 20)
    idata = run_sampler(target.model, 500, vb.TAHMC(model=target.model, scouts=64))
    assert compute_max_error(target, idata) < MAX_Z_SCORE


def test_local_searches_are_not_biased_by_first_mode_proposals():
    target = elusive.build_shared_sign(1, 20)
    table = vb.modes(run_sampler(target.model, 100, vb.TAHMC(model=target.model, scouts=64)))
    assert len(table["scout_share"]) == 2 and table["scout_share"].min() > 0.15


@pytest.mark.parametrize("seed", range(4))
def test_both_scales_of_a_centred_hierarchy_are_sampled(seed):
    target = elusive.build_two_scales(0)
    idata = run_sampler(
        target.model, step=vb.TAHMC(model=target.model, scouts=64), random_seed=seed
    )
    assert compute_max_error(target, idata) < MAX_Z_SCORE


@pytest.mark.parametrize("seed", range(4))
def test_mode_with_low_logp_and_high_label_entropy_is_kept(seed):
    target = elusive.build_two_prevalences(0)
    idata = run_sampler(
        target.model, 500, vb.TAHMC(model=target.model, scouts=48), random_seed=seed
    )
    assert compute_max_error(replace(target, moments={}), idata) < MAX_Z_SCORE


def test_search_refits_candidate_with_high_discard_fraction(monkeypatch):
    monkeypatch.setattr(assignment, "estimate_entropy", lambda values, state: -200 * values.mean())
    target = elusive.build_two_prevalences(0)
    idata = run_sampler(target.model, 500, vb.TAHMC(model=target.model, scouts=48))
    assert compute_max_error(replace(target, moments={}), idata) < MAX_Z_SCORE


def test_first_fit_covering_two_maxima_is_replaced_by_the_dominant_one():
    with pm.Model() as model:
        pm.NormalMixture("x", [0.7, 0.3], [-6.0, 6.0], 1)
    density, rng = Density(model, model.value_vars), np.random.default_rng(0)
    context = WarmupContext(density.target, Settings(), density.prior, rng)

    def refit_mode(centres):
        draws = rng.normal(rng.choice(centres, (100, 1)))
        mode = Mode(context.create_component(draws.mean(0)), draws, np.zeros(100))
        return run_to_completion(fit_dominant_maximum(context, mode, draws))

    assert refit_mode([6.0]) is None
    mode = refit_mode([-6.0, 6.0])
    assert mode.draws.max() < 0 and mode.log_mass == pytest.approx(np.log(0.7), abs=0.05)


def test_a_listed_mode_with_no_draws_is_flagged_and_the_remedy_works():
    idata = get_three_mode_run().copy()
    weight = idata.sample_stats["unvisited_weight"]
    # The count of visits starts when warm-up ends, which may be before the last tuning draw.
    max_weight = np.maximum(weight[:, 0], idata.warmup_sample_stats["unvisited_weight"].max("draw"))
    assert (max_weight > 0.3).all() and (weight[:, -1] == 0).all()
    idata["sample_stats/unvisited_weight"] = xr.full_like(weight, 0.4)
    first = vb.diagnose(idata).findings[0]
    assert first.level == "problem" and "40% of the mass" in first.message
    with get_three_mode_target().model:
        rerun = eval(
            first.remedy[:-1] + ", draws=500, chains=2, cores=1, random_seed=1, quiet=True)"
        )
    assert vb.diagnose(rerun).trusted


def test_most_local_searches_reach_the_mode_of_a_large_hierarchy():
    model = ordinary.build_hierarchical_logistic(1, row_count=4000, group_count=60).model
    table = vb.modes(run_sampler(model, 100, vb.TAHMC(model=model, scouts=48)))
    assert table["scout_share"].item() > 0.75


def test_flat_reference_uses_no_tempering_on_a_hierarchy():
    model = ordinary.build_hierarchical_logistic(1, row_count=300, group_count=10).model
    idata = run_sampler(model, 50, vb.TAHMC(model=model, reference="flat"))
    assert (idata.sample_stats["n_temperatures"] == 1).all()


@pytest.mark.filterwarnings("ignore:The model has no gradient")
def test_gradient_free_local_searches_follow_a_boundary():
    def compute_log_likelihood(x):
        sides = np.logaddexp(-50 * (x[:2] - 4) @ (x[:2] - 4), -50 * (x[:2] + 4) @ (x[:2] + 4))
        return sides - 50 * (x[2] + 1) ** 2 if x[2] > 0 else -np.inf

    model = Simulator(
        compute_log_likelihood, np.full(3, 0.0), np.full(3, 4.0), normal=True
    ).build_model()
    idata = run_sampler(model, 500, vb.TAHMC(model=model, scouts=48))
    assert vb.modes(idata)["scout_share"].sum() > 0.75
    assert compute_z_score(idata.posterior["x"][..., 0] > 0, 0.5) < MAX_Z_SCORE
