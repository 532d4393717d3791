"""The stats of Lazy and RandomScan, and the lifecycle of their member steps."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

from pymc_vb.steps import TAHMC, Langevin, Lazy, RandomScan, UMIDMetropolis
from tests.steps.running import compute_max_z_score, sample

MOMENTS = {"x": (3, np.sqrt(3)), "y": (3, np.sqrt(7))}


@pytest.fixture(scope="module")
def model():
    with pm.Model() as model:
        pm.Normal("y", pm.Gamma("x", 3, 1), 2, shape=2)
    return model


@pytest.fixture(scope="module")
def lazy_nuts(model):
    with model:
        step = Lazy(pm.NUTS(), 0.7)
    return sample(step, model, 2000, tune=300, discard_tuned_samples=False)


def assert_lp_matches_model(idata):
    x, y = idata.posterior["x"].values, idata.posterior["y"].values
    logp = stats.gamma.logpdf(x, 3) + np.log(x) + stats.norm.logpdf(y, x[..., None], 2).sum(-1)
    np.testing.assert_allclose(idata.sample_stats["lp"], logp)


def test_lazy_holds_only_after_warmup(lazy_nuts):
    assert (lazy_nuts.warmup_sample_stats["n_calls"] == 1).all()
    assert stats.binomtest(int(lazy_nuts.sample_stats["n_calls"].sum()), 2000, 0.3).pvalue > 1e-4
    assert compute_max_z_score(lazy_nuts, MOMENTS) < 4.5


def test_held_draw_has_complete_stats(lazy_nuts):
    all_stats = lazy_nuts.sample_stats.to_dataset().isel(chain=0)
    held, ran = (all_stats.isel(draw=(all_stats["n_calls"] == calls).values) for calls in (0, 1))
    assert held["held"].all()
    assert not (held["diverging"].any() or held["n_evals"].any() or held["n_steps"].any())
    assert np.isnan(held["energy"]).all() and np.isnan(held["accept"]).all()
    assert (all_stats["step_size_bar"] == ran["step_size_bar"][0]).sum() >= 1990
    assert (ran["n_evals"] == ran["n_steps"]).all()
    assert (ran["accept"] == ran["acceptance_rate"]).all()
    assert_lp_matches_model(lazy_nuts)


@pytest.mark.parametrize(
    "make",
    [
        lambda x, y: [pm.Metropolis([x]), Lazy(Langevin([y]))],
        lambda x, y: RandomScan([pm.Metropolis([x]), Langevin([y])]),
    ],
    ids=["another step moved", "the step reports none"],
)
def test_lp_is_never_stale(model, make):
    with model:
        assert_lp_matches_model(sample(make(model["x"], model["y"]), model, 200, tune=20))


def test_random_scan_tunes_rare_step_and_suffixes_duplicate_stats(model):
    with model:
        step = RandomScan([UMIDMetropolis(), Langevin()], [0.02, 0.98])
    idata = sample(step, model, 2000, discard_tuned_samples=False)
    assert idata.warmup_posterior.sizes["draw"] == 200
    assert (idata.warmup_sample_stats["chosen"] == -1).all()
    sample_stats = idata.sample_stats
    assert stats.binomtest(int((sample_stats["chosen"] == 0).sum()), 2000, 0.02).pvalue > 1e-4
    for index in (0, 1):
        assert np.unique(sample_stats[f"step_size_{index}"]).size == 1
        ran = (sample_stats["chosen"] == index).values
        # A step evaluates the point once more if the other has moved it.
        assert np.isin(
            (sample_stats["n_evals"] - sample_stats[f"transitions_{index}"]).values[ran], (0, 1)
        ).all()


@pytest.mark.parametrize(
    "make",
    [
        pm.Metropolis,
        pytest.param(pm.Slice, marks=pytest.mark.full),
        pytest.param(pm.HamiltonianMC, marks=pytest.mark.full),
        pytest.param(TAHMC, marks=pytest.mark.full),
    ],
)
@pytest.mark.parametrize("wrap", [Lazy, RandomScan])
def test_wrapped_step_matches_moments(model, wrap, make):
    with model:
        idata = sample(wrap(make()), model, 5000, tune=500)
    assert compute_max_z_score(idata, MOMENTS) < 4.5


def test_reversible_attribute_follows_members(model):
    with model:
        one, both = pm.Slice([model["x"]]), Langevin()
        assert both.reversible and Lazy(one).reversible and RandomScan([one, both]).reversible
        assert not Lazy([one, both]).reversible
        assert not RandomScan([both, pm.Slice([model["y"]])]).reversible
        assert not Lazy(pm.DEMetropolisZ([model["y"]])).reversible
