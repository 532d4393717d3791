import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import special, stats

import pymc_vb as vb
from benchmarks.targets import radial_velocity
from benchmarks.targets.radial_velocity import Priors
from notebooks import orbit_checks, orbit_plots

QUIET = {"cores": 1, "progressbar": False, "quiet": True, "compute_convergence_checks": False}


def simulate_velocities(period=11.0, amplitude=8.0, row_count=25):
    """Return a table with Julian dates, a non-default index and a text column."""
    rng = np.random.default_rng(0)
    time = rng.uniform(0, 60, row_count)
    velocity = rng.normal(2 + amplitude * np.sin(2 * np.pi * time / period + 1))
    table = {"note": "x", "rv_err_m_s": 1, "time_days": 2_457_000 + time, "rv_m_s": velocity}
    return pd.DataFrame(table, index=100 + np.arange(row_count))


def test_initial_values_and_exact_posterior_recover_simulated_orbit():
    start = radial_velocity.fit_initial_values(simulate_velocities())
    assert np.exp(start["log_period"]) == pytest.approx(11, abs=0.1)
    assert np.hypot(*start["coef"][:2]) == pytest.approx(8, abs=1)
    assert start["coef"][2] == pytest.approx(2, abs=0.7)
    table = orbit_checks.tabulate_period_probabilities(
        {}, *radial_velocity.compute_log_period_density(simulate_velocities()), [2, 10, 12, 100]
    )
    assert table.loc["10 to 12 days", "Exact"] > 0.999


def test_initial_period_stays_inside_prior_bounds():
    priors = Priors(max_period=10.5)
    start = radial_velocity.fit_initial_values(simulate_velocities(), priors)
    assert np.log(10.4) < start["log_period"] < np.log(10.5)


@pytest.mark.parametrize(("planets", "jitter"), [(0, True), (1, False), (2, True)])
def test_likelihood_matches_sum_of_sinusoids(planets, jitter):
    data = simulate_velocities()
    model = radial_velocity.build_orbit_model(data, planets, jitter)
    coef, periods = np.arange(1.0, 2 * planets + 2), np.array([7.0, 30.0])[:planets]
    point = {"coef": coef, "log_period": np.log(periods).squeeze(), "jitter": 2.0}
    phase = 2 * np.pi * np.outer(data.time_days - data.time_days.mean(), 1 / periods)
    mean = np.sin(phase) @ coef[:-1:2] + np.cos(phase) @ coef[1::2] + coef[-1]
    fixed = pm.do(model, {rv.name: point[rv.name] for rv in model.free_RVs})
    logp = pm.logp(fixed["rv"], data.rv_m_s.to_numpy()).eval(mode="FAST_COMPILE")
    assert logp == pytest.approx(stats.norm.logpdf(data.rv_m_s, mean, np.sqrt(1 + 4 * jitter)))


@pytest.mark.parametrize(
    ("planets", "jitter"), [(0, False), (0, True), (1, False), (1, True), (2, False), (2, True)]
)
def test_exact_evidence_matches_prior_monte_carlo(planets, jitter):
    data, priors, n = simulate_velocities(amplitude=2, row_count=6), Priors(5, 40, 3, 2), 20_000
    rng = np.random.default_rng(1)
    time = data.time_days.to_numpy()
    lag = time[:, None] - time
    periods = np.exp(rng.uniform(np.log(5), np.log(40), (planets, n, 1, 1)))
    noise = (1 + jitter * rng.normal(0, 2, (n, 1, 1)) ** 2) * np.eye(6)
    covariance = 9 * (1 + np.cos(2 * np.pi * lag / periods).sum(0)) + noise
    y = data.rv_m_s.to_numpy()
    likelihood = np.exp(-np.linalg.inv(covariance) @ y @ y / 2)
    likelihood /= np.sqrt(np.linalg.det(2 * np.pi * covariance))
    exact = radial_velocity.compute_log_evidence(data, planets, jitter, priors)
    error = likelihood.std() / likelihood.mean() / np.sqrt(n)
    assert exact == pytest.approx(np.log(likelihood.mean()), abs=4 * error + 1e-3)


@pytest.mark.full
def test_tahmc_recovers_mass_that_trusted_nuts_run_misses():
    data = radial_velocity.load_k2_24()
    with radial_velocity.build_orbit_model(data, jitter=False):
        options = {
            "chains": 4,
            "initvals": radial_velocity.fit_initial_values(data),
            "random_seed": 0,
        }
        runs = {step: pm.sample(step=step(), **options, **QUIET) for step in (pm.NUTS, vb.TAHMC)}
        evidence = vb.log_evidence(runs[vb.TAHMC])
    draws = {step.__name__: run.posterior["log_period"].values for step, run in runs.items()}
    exact = radial_velocity.compute_log_period_density(data, jitter=False)
    total_variation = orbit_checks.tabulate_period_probabilities(
        draws, *exact, [2, 3, 5, 17, 100]
    ).loc["Misplaced"]
    assert all(vb.diagnose(run).trusted for run in runs.values())
    assert total_variation["NUTS"] > 0.4
    assert total_variation["TAHMC"] < 0.04
    truth = radial_velocity.compute_log_evidence(data, jitter=False)
    assert float(evidence["log_evidence"]) == pytest.approx(truth, abs=5 * float(evidence["se"]))


@pytest.mark.parametrize(
    ("corrupt", "error", "message"),
    [
        (lambda d: d.to_numpy(), TypeError, "must be a DataFrame"),
        (lambda d: d.drop(columns="rv_m_s"), ValueError, r"no column \['rv_m_s'\]"),
        (lambda d: d.head(3), ValueError, "at least 4 rows"),
        (lambda d: d.assign(time_days=pd.Timestamp(0)), TypeError, "time_days must hold numbers"),
        (lambda d: d.assign(rv_m_s=d.rv_m_s.drop(103)), ValueError, "infinite in row 103"),
        (lambda d: d.assign(rv_err_m_s=0), ValueError, "not positive in row 100"),
        (lambda d: d.assign(time_days=1), ValueError, "same in every row"),
        (lambda d: d.assign(rv_m_s=d.rv_m_s + 30_000), ValueError, "Subtract the star's own"),
    ],
)
def test_invalid_data_raises(corrupt, error, message):
    with pytest.raises(error, match=message):
        radial_velocity.build_orbit_model(corrupt(simulate_velocities()))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Priors(jitter_sd=0), "jitter_sd must be"),
        (lambda: Priors(min_period=200), "less than max_period"),
        (
            lambda: radial_velocity.build_orbit_model(simulate_velocities(), -1),
            "planet_count must be",
        ),
        (lambda: radial_velocity.compute_log_evidence(simulate_velocities(), 3), "0, 1 or 2"),
        (
            lambda: radial_velocity.compute_log_evidence(
                simulate_velocities(), 2, True, Priors(0.01)
            ),
            "many cycles",
        ),
        (
            lambda: orbit_checks.tabulate_period_probabilities(
                {}, np.log([2, 9]), np.zeros(2), [3, 9]
            ),
            "cover",
        ),
        (lambda: orbit_checks.compute_predictive_intervals(xr.DataTree()), "no predictions"),
    ],
)
def test_invalid_options_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_misplaced_mass_equals_total_variation():
    grid, log_joint = np.log([2, 4, 8]), special.log_softmax([0, 0, np.log(2)])
    table = orbit_checks.tabulate_period_probabilities(
        {"stuck": np.log([[4, 4]])}, grid, log_joint, [2, 3, 5, 8]
    )
    assert table["Exact"].tolist() == pytest.approx([0.25, 0.25, 0.5, 0])
    assert table["stuck"].tolist() == pytest.approx([0, 1, 0, 0.75])


def test_predictive_intervals_match_quantiles_and_plot_title():
    simulated = np.linspace(0, 100, 101)[None, :, None] + np.zeros(3)
    idata = xr.DataTree.from_dict(
        {
            "posterior_predictive": xr.Dataset({"rv": (("chain", "draw", "row"), simulated)}),
            "observed_data": xr.Dataset({"rv": ("row", [4.0, 60.0, 96.0])}),
        }
    )
    intervals = orbit_checks.compute_predictive_intervals(idata)
    assert intervals.loc[1, ["low", "residual", "high"]].tolist() == pytest.approx([-45, 10, 45])
    assert intervals["inside"].tolist() == [False, True, False]
    figure = orbit_plots.plot_predictions({"Fit": idata})
    plt.close(figure)
    assert figure.axes[0].get_title() == "Fit: 1 of 3 inside"
