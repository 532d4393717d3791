"""The density of a `MarkovProcess` equals that of a loop over SciPy's distributions."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from pytensor.graph import ancestors
from pytensor.scan.op import Scan
from pytensor.tensor.blockwise import Blockwise
from scipy import special, stats

import pymc_vb as vb
from tests.processes.process_models import build_sir, compute_logps, draw_prior

STEP_COUNT = 7


def list_sequential_ops(model):
    """Return the Ops in the log density that loop over time."""
    ops = (variable.owner.op for variable in ancestors([model.logp()]) if variable.owner)
    return [op for op in ops if isinstance(op, Scan | Blockwise)]


def assert_logps_match(model, point, expected_by_time):
    logps = compute_logps(model, point)
    for name in expected_by_time[0]:
        np.testing.assert_allclose(logps[name], [row[name] for row in expected_by_time], atol=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_patch_seir_with_covariate_matches_scipy(seed):
    rng = np.random.default_rng(seed)
    patch_count = seed + 1
    contacts = rng.uniform(0.1, 1, (patch_count, patch_count))
    sizes, temperature = rng.integers(50, 500, patch_count), rng.normal(size=STEP_COUNT)
    reports = rng.poisson(3, (STEP_COUNT, patch_count))
    with pm.Model(coords={"day": range(STEP_COUNT), "patch": range(patch_count)}) as model:
        log_beta = pm.Normal("log_beta", 0, 0.3, dims="day")

        def advance_state(susceptible, exposed, infectious, beta, temperature):
            hazard = beta * pt.exp(0.2 * temperature) * pt.dot(contacts, infectious / sizes)
            new = pm.Binomial("new", susceptible, -pt.expm1(-hazard))
            onsets = pm.Binomial("onsets", exposed, 0.4)
            recovered = pm.Binomial("recovered", infectious, 0.2)
            pm.NegativeBinomial("y", mu=onsets + 0.5, alpha=5, observed=reports)
            return {
                "susceptible": susceptible - new,
                "exposed": new - onsets + exposed,
                "infectious": infectious - (recovered - onsets),
            }

        seeds = np.full(patch_count, 9)
        init = {"susceptible": sizes - 18, "exposed": seeds, "infectious": seeds}
        inputs = {"beta": pt.exp(log_beta), "temperature": temperature}
        vb.MarkovProcess(advance_state, init, dims=("day", "patch"), inputs=inputs)

    draws, expected = draw_prior(model, seed=seed), []
    susceptible, exposed, infectious = init.values()
    for t in range(STEP_COUNT):
        new, onsets, recovered = (draws[name][t] for name in ("new", "onsets", "recovered"))
        rate = np.exp(draws["log_beta"][t] + 0.2 * temperature[t])
        p = -np.expm1(-rate * contacts @ (infectious / sizes))
        expected.append(
            {
                "new": stats.binom.logpmf(new, susceptible, p),
                "onsets": stats.binom.logpmf(onsets, exposed, 0.4),
                "recovered": stats.binom.logpmf(recovered, infectious, 0.2),
                "y": stats.nbinom.logpmf(reports[t], 5, 5 / (5.5 + onsets)),
            }
        )
        susceptible, exposed = susceptible - new, exposed + new - onsets
        infectious = infectious + onsets - recovered
        np.testing.assert_array_equal(draws["infectious"][t], infectious)
    assert_logps_match(model, {rv.name: draws[rv.name] for rv in model.free_RVs}, expected)
    assert not list_sequential_ops(model)
    assert {model.named_vars_to_dims[name] for name in ("new", "exposed", "y")} == {
        ("day", "patch")
    }


@pytest.mark.parametrize("newest_first", [True, False])
def test_renewal_process_with_lags_matches_scipy(newest_first):
    weights, initial = np.array([0.2, 0.5, 0.3]), np.array([4, 9, 6])
    with pm.Model() as model:

        def advance_state(history):
            cases = pm.NegativeBinomial("cases", mu=1 + weights @ history, alpha=8)
            parts = [[cases], history[:-1]] if newest_first else [history[1:], [cases]]
            return {"history": pt.concatenate(parts)}

        vb.MarkovProcess(advance_state, {"history": initial}, steps=STEP_COUNT)

    draws, history, expected = draw_prior(model), initial, []
    for cases, stored in zip(draws["cases"], draws["history"], strict=True):
        expected.append({"cases": stats.nbinom.logpmf(cases, 8, 8 / (9 + weights @ history))})
        history = np.r_[cases, history[:-1]] if newest_first else np.r_[history[1:], cases]
        np.testing.assert_array_equal(stored, history)
    assert_logps_match(model, {"cases": draws["cases"]}, expected)
    assert not list_sequential_ops(model)


def test_regime_switching_volatility_matches_scipy():
    rng = np.random.default_rng(0)
    returns, transition = rng.normal(size=STEP_COUNT), rng.dirichlet(np.ones(3), 3)
    with pm.Model() as model:
        levels = pm.Normal("levels", shape=3)

        def advance_state(regime, h):
            regime = pm.Categorical("regime", pt.as_tensor(transition)[regime])
            h = pm.Normal("h", levels[regime] + 0.9 * (h - levels[regime]), 0.3)
            pm.NormalMixture("y", [0.9, 0.1], 0, pt.exp(h / 2) * [1, 3], observed=returns)
            return {"regime": regime, "h": h}

        vb.MarkovProcess(advance_state, {"regime": 1, "h": pm.Normal.dist(0, 2)}, steps=STEP_COUNT)

    draws, expected = draw_prior(model), []
    regimes, h = np.r_[1, draws["regime"]], np.r_[draws["h_init"], draws["h"]]
    for t in range(STEP_COUNT):
        level = draws["levels"][regimes[t + 1]]
        components = stats.norm.logpdf(returns[t], 0, np.exp(h[t + 1] / 2) * np.array([1, 3]))
        expected.append(
            {
                "regime": np.log(transition[regimes[t], regimes[t + 1]]),
                "h": stats.norm.logpdf(h[t + 1], level + 0.9 * (h[t] - level), 0.3),
                "y": special.logsumexp(components, b=[0.9, 0.1]),
            }
        )
    point = {rv.name: draws[rv.name] for rv in model.free_RVs}
    assert_logps_match(model, point, expected)
    assert not list_sequential_ops(model)
    # PyMC's Metropolis step proposes values that are not categories.
    assert compute_logps(model, point | {"regime": np.full(STEP_COUNT, 3)})["regime"][0] == -np.inf


def test_nonlinear_recurrence_on_observations_matches_scipy():
    returns = np.random.default_rng(0).normal(size=STEP_COUNT)
    with pm.Model() as model:
        persistence = pm.Normal("persistence", 0.7, 0.01)

        def advance_state(variance, count, y):
            y = pm.Normal("y", 0, pt.sqrt(variance), observed=y)
            pm.Potential("penalty", -count * variance)
            return {"variance": 0.1 + 0.2 * y**2 + persistence * variance, "count": count + 1}

        vb.MarkovProcess(
            advance_state, {"variance": 1, "count": 0}, steps=STEP_COUNT, inputs={"y": returns}
        )

    variance, expected = 1, []
    for t, y in enumerate(returns):
        expected.append({"y": stats.norm.logpdf(y, 0, variance**0.5), "penalty": -t * variance})
        variance = 0.1 + 0.2 * y**2 + 0.6 * variance
    assert_logps_match(model, {"persistence": 0.6}, expected)


def test_multinomial_exits_match_scipy():
    with pm.Model() as model:

        def advance_state(ill):
            exits = pm.Multinomial("exits", ill, [0.7, 0.2, 0.1])
            return {"ill": exits[0] + 2}

        vb.MarkovProcess(advance_state, {"ill": 30}, steps=STEP_COUNT)

    draws = draw_prior(model)
    logps = compute_logps(model, {rv.name: draws[rv.name] for rv in model.free_RVs})
    sizes = np.r_[30, draws["exits"][:-1, 0] + 2]
    expected = stats.multinomial.logpmf(draws["exits"], sizes, [0.7, 0.2, 0.1])
    np.testing.assert_allclose(sum(logps.values()), expected)
    assert not list_sequential_ops(model)


def test_constrained_series_have_transforms_unless_bound_is_state():
    with pm.Model() as model:
        upper = pm.Data("upper", 5.0)

        def advance_state(x):
            noise, bounded = pm.Gamma("noise", 4, 4), pm.Uniform("bounded", 1, upper)
            return {"x": pm.Uniform("x", 0, x + noise + bounded)}

        vb.MarkovProcess(advance_state, {"x": 1.0}, steps=STEP_COUNT)

    model.set_data("upper", 3.0)
    u, x = np.linspace(-1, 1, STEP_COUNT), np.linspace(0.2, 1.5, STEP_COUNT)
    logps = compute_logps(model, {"noise_log__": u, "bounded_interval__": u, "x": x})
    np.testing.assert_allclose(logps["noise"], stats.gamma.logpdf(np.exp(u), 4, scale=0.25))
    bound = np.r_[1, x[:-1]] + np.exp(u) + 1 + 2 * special.expit(u)
    np.testing.assert_allclose(logps["x"], -np.log(bound))


def test_observations_inside_and_outside_step_give_one_density():
    point = {"beta_log__": 0.1, "gamma_log__": -1.0, "rho_logodds__": 0.3}
    point |= {"new": np.array([2, 1, 3, 3, 4, 2]), "recovered": np.array([0, 1, 2, 0, 1, 3])}
    inside, outside = (compute_logps(build_sir(observed_inside=x), point) for x in (True, False))
    np.testing.assert_equal(inside, outside)
    assert np.isfinite(inside["y"]).all()


def test_containers_and_dimension_orders_give_one_density():
    means = np.arange(6.0).reshape(3, 2)

    def compute_total(create_input):
        with pm.Model(coords={"day": range(3), "site": range(2)}) as model:
            vb.MarkovProcess(
                lambda x, mean: {"x": pm.Normal("x", x + mean)}, {"x": [0, 1]}, dims="day",
                inputs={"mean": create_input()},
            )  # fmt: skip
        return compute_logps(model, {"x": np.ones((3, 2))})["x"].sum()

    expected = stats.norm.logpdf(1, means + np.array([[0, 1], [1, 1], [1, 1]])).sum()
    for create_input in (
        means.tolist,
        lambda: xr.DataArray(means, dims=("day", "site")).to_pandas(),
        lambda: xr.DataArray(means.T, dims=("site", "day")),
        lambda: pm.Data("means", means.T, dims=("site", "day")),
    ):
        assert compute_total(create_input) == pytest.approx(expected)
