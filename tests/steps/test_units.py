"""The posterior does not depend on the units or the origin of a parameter."""

import warnings
from functools import cache

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import pymc_vb as vb
from tests.steps.running import compute_max_z_score, compute_z_score
from tests.steps.tempering import MAX_Z_SCORE, run_sampler

RNG = np.random.default_rng(0)
DESIGN = np.c_[np.ones(50), RNG.uniform(0, 1, 50)]
OUTCOMES = DESIGN @ [0.5, 1.0] + RNG.normal(0, 0.1, 50)
UNITS = [1e-20, 1e20, *(pytest.param(unit, marks=pytest.mark.full) for unit in (1e-60, 1e-7, 1e9))]


@cache
def build_regression(is_flat):
    with pm.Model() as model:
        unit, origin = pm.Data("unit", np.float64(1)), pm.Data("origin", np.float64(0))
        intercept = pm.Normal("intercept")
        slope = pm.Flat("slope") if is_flat else pm.Normal("slope", origin, unit)
        standard = pm.Deterministic("standard", pt.stack([intercept, (slope - origin) / unit]))
        pm.Normal("y", DESIGN @ standard, 0.1, observed=OUTCOMES)
    return model


@cache
def build_step(step_type, is_flat):
    return step_type(model=build_regression(is_flat))


def check_regression(unit, origin=0.0, is_flat=False, step_type=vb.TAHMC):
    model, step = build_regression(is_flat), build_step(step_type, is_flat)
    pm.set_data({"unit": unit, "origin": origin}, model=model)
    covariance = np.linalg.inv(DESIGN.T @ DESIGN / 0.01 + np.diag([1.0, not is_flat]))
    moments = covariance @ DESIGN.T @ OUTCOMES / 0.01, np.diag(covariance) ** 0.5
    idata = run_sampler(model, step=step)
    assert compute_max_z_score(idata, {"standard": moments}) < MAX_Z_SCORE
    assert vb.diagnose(idata).trusted


@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize("is_flat", [False, pytest.param(True, marks=pytest.mark.full)])
def test_regression_is_exact_in_any_unit(unit, is_flat):
    check_regression(unit, is_flat=is_flat)


@pytest.mark.parametrize("is_flat", [False, pytest.param(True, marks=pytest.mark.full)])
def test_regression_is_exact_when_the_sd_is_1e_13_of_the_value(is_flat):
    check_regression(1.0, origin=5e11, is_flat=is_flat)


@pytest.mark.full
@pytest.mark.parametrize("unit", [1e-20, 1e20])
@pytest.mark.parametrize("step_type", [vb.UMIDMetropolis, vb.Langevin])
def test_metropolis_steps_are_exact_in_any_unit(unit, step_type):
    check_regression(unit, step_type=step_type)


@pytest.mark.full
@pytest.mark.parametrize(("unit", "origin"), [(1e-20, 0.0), (1e20, 0.0), (1.0, 1e13)])
def test_hierarchy_modes_and_boundary_are_exact_in_any_unit(unit, origin):
    with pm.Model() as model, warnings.catch_warnings(action="ignore"):
        unit, origin = pm.Data("unit", np.float64(unit)), pm.Data("origin", np.float64(origin))
        location, scale = pm.Normal("location", origin, unit), pm.LogNormal("scale", pt.log(unit))
        effects = pm.Normal("effects", location, 3 * (scale + unit / 10), shape=4)
        bimodal = (pm.Normal("bimodal", origin + unit, 2 * unit) - origin) / unit
        bounded = (pm.Normal("bounded", origin + unit, unit) - origin) / unit
        pm.Normal("y", bimodal**2, 0.5, observed=9.0)
        pm.Potential("bound", pt.where(bounded > 0.5, 0, -np.inf))
        standard = [(location - origin) / unit, pt.log(scale / unit), bounded]
        standard.append((effects[0] - location) / (3 * (scale + unit / 10)))
        pm.Deterministic("standard", pt.stack(standard))
        pm.Deterministic("is_positive", 1.0 * (bimodal > 0))
    idata, truncated, grid = (
        run_sampler(model),
        stats.truncnorm(-0.5, np.inf, 1),
        np.linspace(-4, 4, 2001),
    )
    moments = np.array([0, 0, truncated.mean(), 0]), np.array([1, 1, truncated.std(), 1])
    mass = stats.norm.pdf(grid, 1, 2) * stats.norm.pdf(9, grid**2, 0.5)
    assert compute_max_z_score(idata, {"standard": moments}) < MAX_Z_SCORE
    assert (
        compute_z_score(idata.posterior["is_positive"], mass[grid > 0].sum() / mass.sum())
        < MAX_Z_SCORE
    )
