"""A model with a `MarkovProcess` has an initial point of positive density."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.exceptions import ImputationWarning, SamplingError
from pymc.initial_point import make_initial_point_fn

import pymc_vb as vb
from tests.processes.process_models import (
    REPORTS,
    build_observed_removals,
    build_sir,
    compute_logps,
    draw_prior,
)


def get_feasible_point(model, **overrides):
    point = make_initial_point_fn(model=model, overrides=overrides)(0)
    assert all(np.isfinite(logp).all() for logp in compute_logps(model, point).values())
    return point


def test_initial_path_has_final_size_and_supplies_removals():
    point = get_feasible_point(build_observed_removals([0, 0, 3, 0, 9, 1, 0, 4], final_size=23))
    assert point["new"].sum() == 23


@pytest.mark.full
def test_initial_path_follows_set_data_and_is_reproducible():
    model, reports = build_sir(observed_inside=False), np.array([0, 0, 30, 0, 0, 7])
    get_feasible_point(model)
    model.set_data("reports", reports)
    point = get_feasible_point(model)
    np.testing.assert_array_equal(point["new"], reports)  # these exhaust the population
    np.testing.assert_equal(point, build_sir(reports, observed_inside=False).initial_point())


@pytest.mark.full
def test_initial_path_of_large_epidemic_is_near_data():
    reports = np.rint(40_000 * np.exp(-(np.linspace(-3, 3, 60) ** 2))).astype(int)
    point = get_feasible_point(build_sir(reports, population=3_000_000))
    assert point["new"].sum() == pytest.approx(2 * reports.sum(), rel=0.25)  # rho starts at 0.5


@pytest.mark.full
def test_initial_path_passes_through_unobserved_compartments():
    with pm.Model() as model:
        deaths = pm.Data("deaths", np.zeros((40, 2), int))

        def advance_state(susceptible, exposed, infectious, hospitalised):
            new = pm.Binomial("new", susceptible, -pt.expm1(-0.5 * infectious.sum() / 500))
            onsets = pm.Binomial("onsets", exposed, 0.4)
            exits = pm.Multinomial("exits", infectious, [0.7, 0.1, 0.2])
            died = pm.Binomial("died", hospitalised, 0.3, observed=deaths)
            return {
                "susceptible": susceptible - new,
                "exposed": exposed + new - onsets,
                "infectious": exits[:, 0] + onsets,
                "hospitalised": hospitalised + exits[:, 2] - died,
            }

        init = {"susceptible": [500, 500], "exposed": [0, 0], "infectious": [8, 0]}
        vb.MarkovProcess(advance_state, init | {"hospitalised": [0, 0]}, steps=40)
    model.set_data("deaths", draw_prior(model)["died"])
    assert deaths.get_value().sum() > 300
    get_feasible_point(model)


@pytest.mark.full
def test_initial_path_supports_imputed_reports():
    with pm.Model() as model, pytest.warns(ImputationWarning):

        def advance_state(cases):
            cases = pm.Poisson("cases", cases)
            pm.Binomial("y", cases, 0.5, observed=np.array([0, np.nan, 0, 9, np.nan, 1]))
            return {"cases": cases}

        vb.MarkovProcess(advance_state, {"cases": 1}, steps=6)
    assert get_feasible_point(model)["y_unobserved"].shape == (2,)


@pytest.mark.full
def test_initial_path_reaches_support_of_mixture():
    reports = np.array([300, 0, 500, 190])
    with pm.Model() as model:

        def advance_state(remaining):
            cases = pm.Binomial("cases", remaining, 0.3)
            pm.ZeroInflatedBinomial("y", 0.9, cases, 0.5, observed=reports)
            return {"remaining": remaining - cases}

        vb.MarkovProcess(advance_state, {"remaining": reports.sum()}, steps=4)
    np.testing.assert_array_equal(get_feasible_point(model)["cases"], reports)


def test_initial_path_of_continuous_state_respects_bounded_noise():
    with pm.Model() as model:
        path = vb.MarkovProcess(lambda x: {"x": pm.LogNormal("x", pt.log(x))}, {"x": 1}, steps=3)
        pm.Uniform("y", path["x"] - 0.1, path["x"] + 0.1, observed=[4, 0.5, 70])
    get_feasible_point(model)


def test_initval_in_step_is_initial_path():
    with pm.Model() as model:
        vb.MarkovProcess(
            lambda x: {"x": pm.Poisson("x", x + 1, initval=REPORTS)}, {"x": 1}, steps=len(REPORTS)
        )
    np.testing.assert_array_equal(get_feasible_point(model)["x"], REPORTS)
    assert model.copy().free_RVs  # PyMC cannot copy a model that has an initval


@pytest.mark.full
def test_initial_path_uses_initvals_of_parameters():
    with pm.Model() as model:
        size = pm.Poisson("size", 5)

        def advance_state(remaining):
            caught = pm.Binomial("caught", remaining, 0.3)
            pm.Binomial("y", caught, 0.9, observed=[8, 5, 2])
            return {"remaining": remaining - caught}

        vb.MarkovProcess(advance_state, {"remaining": size}, steps=3)
    assert get_feasible_point(model, size=15)["caught"].tolist() == [8, 5, 2]


@pytest.mark.full
@pytest.mark.parametrize(("reports", "index"), [([1, 0, 2, 38, 1, 2], 3), ([9, 9, 9, 9, 9, 9], 4)])
def test_impossible_reports_raise_with_time_index(reports, index):
    with pytest.raises(SamplingError, match=f"'y' a positive probability at time index {index},"):
        pm.sample(model=build_sir(np.array(reports)), step=vb.TAHMC(), quiet=True)


@pytest.mark.full
def test_impossible_removals_raise_with_time_index():
    with pytest.raises(SamplingError, match="'removed' a positive probability at time index 0,"):
        build_observed_removals([2, 0, 0]).initial_point()
