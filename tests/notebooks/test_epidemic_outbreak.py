import numpy as np
import pymc as pm
import pytest

import pymc_vb as vb
from notebooks import epidemic
from notebooks.epidemic.outbreak import PRIORS

OUTBREAK = epidemic.Outbreak()
SLOW = {"log_r": np.log(1.25), "log_first": np.log(4), "logit_reporting": 0.0}
REPORTS = OUTBREAK.compute_curves(SLOW).round().astype(int)


@pytest.fixture(scope="module")
def grid():
    return OUTBREAK.compute_posterior_grid(REPORTS, point_count=25)


def test_outbreak_satisfies_final_size_equation():
    p = {"log_r": np.log(2), "log_first": 0.0, "logit_reporting": 0.0}
    attack = (
        2
        * (OUTBREAK.compute_expected_reports(p, 100) - OUTBREAK.background).sum()
        / OUTBREAK.susceptible
    )
    assert attack == pytest.approx(1 - np.exp(-2 * attack), abs=1e-3)


@pytest.mark.full
def test_quadrature_matches_rejection_sampling(grid):
    rng, observed_steps = np.random.default_rng(0), list(OUTBREAK.observed_steps)
    prior = {name: rng.normal(*mean_and_sd, 600_000) for name, mean_and_sd in PRIORS.items()}
    errors = np.abs(
        OUTBREAK.simulate_reports(prior, seed=1)[:, observed_steps] - REPORTS[observed_steps]
    )
    rising = OUTBREAK.is_rising(prior)[(errors <= [0, 0, 6]).all(axis=1)]
    weight = OUTBREAK.compute_rising_probability(grid)
    assert len(rising) > 200
    assert abs(rising.mean() - weight) < 4 * np.sqrt(weight * (1 - weight) / len(rising))


def test_quadrature_is_stable_under_grid_refinement(grid):
    finer = OUTBREAK.compute_posterior_grid(REPORTS)
    assert OUTBREAK.compute_rising_probability(grid) == pytest.approx(
        OUTBREAK.compute_rising_probability(finer), abs=1e-3
    )


def test_single_scenario_forecast_has_higher_crps(grid):
    exact = epidemic.draw_from_grid(grid, 1500, seed=0)
    rising = OUTBREAK.is_rising(exact)
    single_scenarios = {
        str(up): {k: v[rising == up] for k, v in exact.items()} for up in (True, False)
    }
    table = OUTBREAK.score_fits({"both": exact, **single_scenarios}, exact, seed=0)
    assert table["expected CRPS"].idxmin() == "both"
    assert table["90% coverage"]["both"] == pytest.approx(0.9, abs=0.04)


def test_invalid_reports_raise():
    with pytest.raises(ValueError, match="every step"):
        OUTBREAK.compute_posterior_grid(REPORTS[:3])
    with pytest.raises(ValueError, match="whole numbers"):
        OUTBREAK.build_model(-REPORTS)


@pytest.mark.full
@pytest.mark.parametrize("seed", range(3))
def test_tahmc_recovers_exact_weights(seed):
    reports = OUTBREAK.simulate_reports(SLOW, seed=seed)
    with OUTBREAK.build_model(reports):
        idata = pm.sample(step=vb.TAHMC(), chains=2, cores=1, random_seed=seed, progressbar=False)
    rising = OUTBREAK.is_rising(idata.posterior).astype(float)
    error = np.sqrt(vb.asymptotic_variance({"rising": rising})["rising"].item() / rising.size)
    assert error < 0.03
    assert (
        abs(
            rising.mean()
            - OUTBREAK.compute_rising_probability(OUTBREAK.compute_posterior_grid(reports))
        )
        < 4 * error
    )
