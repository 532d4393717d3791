"""`diagnose` on dependent chains, and on draws that no Markov chain produced."""

import arviz as az
import numpy as np
import pymc as pm
import pytest

from benchmarks import known_chains as known
from pymc_vb import diagnose


@pytest.fixture
def rng():
    return np.random.default_rng(8)


def get_level(report, topic):
    return next((finding.level for finding in report.findings if finding.topic == topic), None)


def simulate_shared_stream(rng):
    """Return random-walk Metropolis chains with different scales and the same random numbers."""
    draws, scales = np.zeros((4, 1000)), np.array([1.5, 2.0, 2.5, 3.0])
    for t in range(1, 1000):
        state = draws[:, t - 1]
        proposal = state + scales * rng.normal()
        draws[:, t] = np.where(-2 * np.log(rng.random()) > proposal**2 - state**2, proposal, state)
    return draws


@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(lambda x: x[[0, 0, 0, 0]], id="four copies"),
        pytest.param(lambda x: x[[0, 1, 2, 1]], id="one copy"),
        pytest.param(lambda x: x[[0, 1, 0], :50], id="shortest run"),
        pytest.param(lambda x: np.stack([x[0, :900], x[0, 100:]]), id="offset in time"),
        pytest.param(lambda x: np.stack([x[0], -x[0]]), id="antithetic"),
        pytest.param(lambda x: x[0] + x[1:], id="half of the noise shared"),
        pytest.param(lambda x: x[[0, 0]] > 0, id="copied indicators"),
    ],
)
def test_dependent_chains_are_a_problem(rng, transform):
    assert (
        get_level(diagnose(transform(known.simulate_autoregression(rng, 0.72, 2))), "Chains")
        == "problem"
    )


def test_chains_with_one_random_stream_are_a_problem(rng):
    report = diagnose(simulate_shared_stream(rng))
    assert get_level(report, "Chains") == "problem" and "random_seed=" in report.remedy


@pytest.mark.parametrize(
    "simulate",
    [
        pytest.param(lambda rng: known.simulate_autoregression(rng, -0.99), id="antithetic"),
        pytest.param(lambda rng: known.simulate_autoregression(rng, 0.9) > 2, id="rare moves"),
        pytest.param(lambda rng: np.tile(np.arange(1000) % 2, (4, 1)), id="periodic"),
        pytest.param(
            lambda rng: known.simulate_faulty_chains(rng, "All chains drift by 1 sd"),
            id="common trend",
        ),
        pytest.param(
            lambda rng: known.simulate_autoregression(rng, 0.5).repeat(20, 2), id="collinear"
        ),
    ],
)
def test_independent_chains_are_not_flagged(rng, simulate):
    assert not any(get_level(diagnose(simulate(rng)), "Chains") for _ in range(5))


def test_source_of_plain_arrays_depends_on_serial_dependence(rng):
    independent = diagnose(known.simulate_autoregression(rng, 0, 2))
    assert independent.trusted and get_level(independent, "Source") == "caution"
    assert get_level(diagnose(known.simulate_autoregression(rng, 0.3, 2)), "Source") is None


def test_independent_draws_need_a_sampler_record(rng):
    groups = {
        "posterior": {"x": known.simulate_autoregression(rng, 0)},
        "observed_data": {"y": [1.0]},
    }
    assert get_level(diagnose(az.from_dict(groups)), "Source") == "problem"
    gibbs = az.from_dict(groups)  # PyMC's Gibbs steps record no stats
    gibbs["posterior"].attrs["tuning_steps"] = 1000
    assert get_level(diagnose(gibbs), "Source") is None
    groups["sample_stats"] = {"lp": rng.normal(size=(4, 1000))}
    assert get_level(diagnose(az.from_dict(groups)), "Source") is None


@pytest.mark.full
def test_source_check_flags_non_mcmc_results_of_pymc():
    with pm.Model():
        pm.Normal("y", pm.Normal("x", shape=2).sum(), 0.3, observed=1.0)
        advi = pm.fit(100, progressbar=False, random_seed=0).sample(1000, random_seed=0)
        prior = pm.sample_prior_predictive(1000, random_seed=0)
        smc = pm.sample_smc(1000, chains=2, cores=1, progressbar=False, random_seed=0)
    for data in (advi, advi["posterior"], prior["prior"], prior["prior"].to_dataset()):
        assert get_level(diagnose(data), "Source") == "problem"
    assert get_level(diagnose(prior, group="prior"), "Source") == "problem"
    assert get_level(diagnose(smc), "Source") == "caution"
    assert get_level(diagnose(smc, coords={"chain": [0]}), "Source") == "problem"
