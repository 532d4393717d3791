"""A run samples a mode with 2.5% of the starts (0.5% if inexpensive) with probability 0.99."""

from functools import cache

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import pymc_vb as vb
from pymc_vb.search.assignment import StartAssigner
from pymc_vb.search.search import INEXPENSIVE_START_COUNT, MIN_START_COUNT
from pymc_vb.search.starts import StartGenerator
from tests.steps.tempering import run_sampler

MINOR_FRACTION = 0.025  # of the starts, in the smallest basin that MIN_START_COUNT covers
START_COUNT = 4000  # gives 100 expected visits, so that losing half is 5 standard deviations
SIGNIFICANCE = 0.01  # of the one-sided binomial tests


@cache
def build_two_basins(dimension, fraction, has_discrete, has_scale=False):
    """Return two equal normals separated by a hyperplane, with `fraction` of the starts beyond it.

    Each local search stays in the basin of its start, and the direction is random, so no guess
    from one mode leads to the other.
    """
    direction = stats.uniform_direction.rvs(dimension, random_state=0)
    with pm.Model() as model:
        x, offset = pm.Normal("x", 0, 10, shape=dimension), pm.Data("offset", 0.0)
        is_minor = pm.Deterministic("is_minor", x @ direction > offset)
        centre = direction * (offset + pt.where(is_minor, 7, -7))
        sd = pm.LogNormal("sd", 0, 0.02) if has_scale else 1  # makes `x` a latent field
        pm.Potential("likelihood", (x**2 / 200 - ((x - centre) / sd) ** 2 / 2 - np.log(sd)).sum())
        if has_discrete:
            pm.Bernoulli("flag", pt.where(is_minor, 0.8, 0.3), shape=3)
        prior = vb.TAHMC().density.prior
    starts = StartGenerator(prior, dimension + has_scale).draw_dispersed_starts(
        4000, 200, np.random.default_rng(0)
    )
    quantile = np.quantile(starts[:, :dimension] @ direction, 1 - fraction)
    pm.set_data({"offset": quantile}, model=model)
    return model


def count_missed_runs(model, run_count, **options):
    step = vb.TAHMC(model=model, transitions=1, **options)
    results = (
        run_sampler(model, 100, step, chains=1, tune=100, random_seed=seed, var_names=["is_minor"])
        for seed in range(run_count)
    )
    return sum(not 0.1 < idata.posterior["is_minor"].mean() < 0.9 for idata in results)


def has_excess_misses(model, run_count, **options):
    miss_count = count_missed_runs(model, run_count, **options)
    return stats.binomtest(miss_count, run_count, 0.01, alternative="greater").pvalue < SIGNIFICANCE


def compute_hit_rate_pvalue(model):
    """Return the p-value against a hit rate of at least MINOR_FRACTION in the minor basin."""
    step = vb.TAHMC(model=model, transitions=1, scouts=START_COUNT)
    idata = run_sampler(model, 100, step, chains=1, tune=100, random_seed=0, var_names=["is_minor"])
    is_minor = idata.posterior["is_minor"].values.astype(bool)
    (hit_count,) = np.unique(idata.sample_stats["mode_hits"].values[is_minor]).tolist()
    (start_count,) = np.unique(idata.sample_stats["n_scouts"]).tolist()
    assert start_count >= START_COUNT
    return stats.binomtest(hit_count, start_count, MINOR_FRACTION, alternative="less").pvalue


def test_minimum_start_counts_bound_the_miss_probability():
    assert 0.975**MIN_START_COUNT < 0.01 and 0.995**INEXPENSIVE_START_COUNT < 0.01


def test_hit_rate_matches_the_basin_fraction():
    assert compute_hit_rate_pvalue(build_two_basins(10, MINOR_FRACTION, False)) > SIGNIFICANCE


def test_hit_rate_test_fails_if_half_of_the_hits_are_lost(monkeypatch):
    model, rng = build_two_basins(10, MINOR_FRACTION, False), np.random.default_rng(0)
    direction = stats.uniform_direction.rvs(10, random_state=0)
    offset, assign_start = model["offset"].get_value(), StartAssigner.assign_start

    def assign_with_losses(self, start):
        """Reflect half of the starts in the minor basin into the major one."""
        distance = start.position @ direction - offset
        if distance > 0 and rng.random() < 0.5:
            start = start._replace(position=start.position - 2 * distance * direction)
        return assign_start(self, start)

    monkeypatch.setattr(StartAssigner, "assign_start", assign_with_losses)
    assert compute_hit_rate_pvalue(model) < SIGNIFICANCE


@pytest.mark.full
@pytest.mark.parametrize(
    ("dimension", "has_discrete", "run_count"),
    [(10, False, 15), (10, True, 20), (65, False, 20), (500, False, 12), (2000, False, 6)],
)
def test_minimum_start_count_samples_the_minor_mode(dimension, has_discrete, run_count):
    model = build_two_basins(dimension, MINOR_FRACTION, has_discrete)
    assert not has_excess_misses(model, run_count, scouts=MIN_START_COUNT)


@pytest.mark.full
def test_minimum_start_count_samples_the_minor_mode_of_a_field():
    model = build_two_basins(2000, MINOR_FRACTION, False, has_scale=True)
    assert not has_excess_misses(model, 3, scouts=MIN_START_COUNT)


@pytest.mark.full
def test_inexpensive_model_samples_a_smaller_basin():
    assert not has_excess_misses(build_two_basins(10, 0.005, False), 12)


@pytest.mark.full
def test_miss_rate_test_fails_with_too_few_starts():
    assert has_excess_misses(build_two_basins(10, MINOR_FRACTION, False), 15, scouts=4)
