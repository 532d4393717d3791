"""Sweeps keep exact draws exact on models with continuous or unbounded swept coordinates."""

from functools import cache

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.adaptation.settings import Settings
from pymc_vb.density.density import Density
from pymc_vb.kernels.directional import DirectionalKernel
from tests.kernels.enumerable import MAX_Z_SCORE, apply_once, compute_balance_z_score

DRAW_COUNT = 20_000


def build_nested_counts(rng):
    """Counts whose support depends on other counts, with a continuous rate."""
    with pm.Model() as model:
        events = pm.Poisson("events", pt.exp(pm.Normal("log_rate", 1.5, 0.4)), shape=5)
        pm.Binomial("seen", events, 0.7)
    log_rate = rng.normal(1.5, 0.4, DRAW_COUNT)
    events = rng.poisson(np.exp(log_rate)[:, None], (DRAW_COUNT, 5))
    return model, {"log_rate": log_rate, "events": events, "seen": rng.binomial(events, 0.7)}


def build_spike_and_slab(rng):
    """Continuous values whose scale an indicator selects."""
    with pm.Model() as model:
        pm.Normal("effect", 0, pt.where(pm.Bernoulli("on", 0.4, shape=6), 2, 0.05))
    on = rng.random((DRAW_COUNT, 6)) < 0.4
    return model, {"on": on, "effect": rng.normal(0, np.where(on, 2, 0.05))}


@cache
def compile_case(build):
    model, values = build(np.random.default_rng(0))
    density = Density(model, model.value_vars, structured=True)
    columns = [values[block.name].reshape(DRAW_COUNT, -1) for block in density.layout.blocks]
    return density, np.hstack(columns, dtype=float)


def compute_z_score(build, beta, kernels=None):
    density, starts = compile_case(build)
    context = WarmupContext(density.target, Settings(), density.prior, np.random.default_rng(1))
    mixture = context.create_mixture([context.create_component(starts[0])])
    ends = apply_once(context, mixture, kernels or context.initial_config.kernels, starts, beta)
    assert (ends != starts).any(1).mean() > 0.3
    return compute_balance_z_score(*(np.hstack([x, np.abs(x)]) for x in (starts, ends)))


@pytest.mark.full
@pytest.mark.parametrize("build", [build_nested_counts, build_spike_and_slab])
@pytest.mark.parametrize("beta", [1.0, 0.6])
def test_sweep_is_exact_only_at_the_right_temperature(build, beta):
    assert (compute_z_score(build, beta) < MAX_Z_SCORE) == (beta == 1)


def test_cases_have_paired_units_and_continuous_sweeps():
    for build, real_count in ((build_nested_counts, 0), (build_spike_and_slab, 6)):
        structure = compile_case(build)[0].target.structure
        assert np.diff(structure.sweep_plan.unit_starts).max() == 2
        assert structure.n_real == real_count


@pytest.mark.parametrize("beta", [1.0, 0.5])
def test_directional_move_is_exact_only_at_the_right_temperature(beta):
    kernel = DirectionalKernel(np.array([0.2, *[0.9] * 5, *[0.6] * 5]))
    assert (compute_z_score(build_nested_counts, beta, [kernel]) < MAX_Z_SCORE) == (beta == 1)
