"""Angles, and units of several entries, move among their own modes without a list or a ladder."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.adaptation.settings import Settings
from pymc_vb.core.state import TARGET_ROW
from pymc_vb.density.density import Density
from pymc_vb.kernels.coloured_sweep import ColouredSweepKernel
from tests.kernels.enumerable import apply_once, compute_balance_z_score
from tests.steps.running import compute_z_score
from tests.steps.tempering import MAX_Z_SCORE, run_sampler

pytestmark = pytest.mark.full

UNIT_COUNT = 12
PRIOR_MEANS = np.linspace(-0.2, 0.2, UNIT_COUNT)


def run_without_ladder(model):
    idata = run_sampler(model)
    assert (idata.sample_stats["n_temperatures"] == 1).all()
    assert (idata.sample_stats["n_modes"] == 1).all()
    return idata


def test_angles_with_three_modes_match_quadrature():
    """One mode of each angle spans ±π, and the initial point is outside that interval."""
    phases, grid = np.arange(5.0), np.linspace(-np.pi, np.pi, 3000, endpoint=False)[:, None]
    with pm.Model() as model:
        angle = pm.VonMises("angle", phases, 0.5)
        pm.Potential("torsion", -20 * pt.cos(3 * angle))
    masses = special.softmax(0.5 * np.cos(grid - phases) - 20 * np.cos(3 * grid), axis=0)
    draws = run_without_ladder(model).posterior["angle"].values
    for lower in (-2, 0, 2, 3):
        expected = (masses * (grid > lower)).sum(0)
        assert max(map(compute_z_score, (draws > lower).transpose(2, 0, 1), expected)) < MAX_Z_SCORE


@pytest.fixture(scope="module")
def reflected_model():
    """Each pair is known up to a common sign, and changing one entry alone reaches no mode."""
    with pm.Model() as model:
        a, b = pm.Normal("a", PRIOR_MEANS), pm.Normal("b", shape=UNIT_COUNT)
        pm.Normal("square", (a + b) ** 2, 0.3, observed=np.full(UNIT_COUNT, 9.0))
        pm.Normal("difference", a - b, 0.1, observed=np.zeros(UNIT_COUNT))
    return model


def compute_reflected_masses():
    total, difference = np.meshgrid(np.linspace(-4, 4, 2001), np.linspace(-0.6, 0.6, 61))
    a, b = (total + difference).ravel() / 2, (total - difference).ravel() / 2
    log_masses = stats.norm.logpdf(a, PRIOR_MEANS[:, None]) + stats.norm.logpdf(b)
    log_masses += stats.norm.logpdf((a + b) ** 2, 9, 0.3) + stats.norm.logpdf(a - b, 0, 0.1)
    return a, b, special.softmax(log_masses, axis=1)


def test_pairs_with_joint_modes_match_quadrature(reflected_model):
    a, _, masses = compute_reflected_masses()
    is_positive = run_without_ladder(reflected_model).posterior["a"].values > 0
    assert max(map(compute_z_score, is_positive.transpose(2, 0, 1), masses @ (a > 0))) < MAX_Z_SCORE


@pytest.mark.parametrize("beta", [1.0, 0.1])
def test_archive_moves_satisfy_detailed_balance_only_at_their_temperature(reflected_model, beta):
    density, rng = (
        Density(reflected_model, reflected_model.value_vars, structured=True),
        np.random.default_rng(0),
    )
    context = WarmupContext(density.target, Settings(), density.prior, rng)
    a, b, masses = compute_reflected_masses()
    rows = np.column_stack([rng.choice(a.size, 4000, p=each) for each in masses])
    starts = np.hstack([a[rows], b[rows]])
    kernel = ColouredSweepKernel(
        context.structure.sweep_plan, context.structure, starts[:50].copy()
    )
    mixture = context.create_mixture([context.create_component(context.state.position[TARGET_ROW])])
    ends = apply_once(context, mixture, [kernel], starts, beta)
    assert (np.sign(ends) != np.sign(starts)).mean() > 0.02
    columns = [0, UNIT_COUNT]
    z_score = compute_balance_z_score(np.abs(starts[:, columns]), np.abs(ends[:, columns]))
    assert (z_score < MAX_Z_SCORE) == (beta == 1)
