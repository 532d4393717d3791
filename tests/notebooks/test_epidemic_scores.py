from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

from notebooks import epidemic
from notebooks.epidemic.scoring import compute_crps, compute_pit_coverage

TABLES = epidemic.load_measles()


@pytest.fixture(scope="module")
def panel():
    return epidemic.prepare_panel(*TABLES, start="1952", end="1961")


def test_crps_matches_its_definition_for_counts():
    rng = np.random.default_rng(0)
    samples, observed = rng.poisson(4, (50, 3)), np.array([0, 4, 15])
    levels = np.arange(40)[:, None]
    cdf = (samples[:, None] <= levels).mean(0)
    np.testing.assert_allclose(
        compute_crps(samples, observed), ((cdf - (observed <= levels)) ** 2).sum(0)
    )


@pytest.mark.parametrize("mean", [0.05, 2, 500])
def test_calibrated_forecast_has_nominal_coverage_despite_ties(mean):
    counts = np.random.default_rng(0).poisson(mean, (41, 20_000))
    coverages = compute_pit_coverage(counts[1:], counts[0], 0.05, 0.95)
    assert abs(coverages.mean() - 0.9) < 4 * stats.sem(coverages)


def test_narrow_forecast_undercovers():
    rng = np.random.default_rng(0)
    coverages = compute_pit_coverage(
        rng.normal(0, 0.5, (400, 5000)), rng.normal(size=5000), 0.05, 0.95
    )
    expected = 2 * stats.norm.cdf(0.5 * stats.norm.ppf(0.95)) - 1
    assert abs(coverages.mean() - expected) < 4 * stats.sem(coverages)


def test_score_aligns_labels_and_skips_nan(panel):
    held_out = epidemic.extract_held_out(panel, TABLES[0])
    off_by_two = xr.DataArray(held_out + 2).expand_dims(sample=3)
    held_out.iloc[3, 0] = np.nan
    scores = epidemic.score_forecasts({"off": off_by_two}, held_out.iloc[::-1, ::-1])
    assert scores.CRPS["off"] == pytest.approx(2)
    with pytest.raises(ValueError, match="not observed"):
        epidemic.score_forecasts({"off": off_by_two}, held_out[:10])


def test_two_year_baselines_are_exact_on_two_year_cycle(panel):
    cycle = np.random.default_rng(0).poisson(30, (52, 20))
    series = cycle[np.arange(len(panel.cases) + 70) % 52]
    periodic = replace(panel, cases=pd.DataFrame(series[:-70], panel.cases.index, panel.towns))
    assert (epidemic.forecast_seasonal_naive(periodic, 52, steps=70) == series[-70:]).all()
    assert (epidemic.forecast_seasonal_naive(periodic, 26, steps=70) != series[-70:]).mean() > 0.5
    assert (
        (epidemic.forecast_cycle_average(periodic, 52, steps=70) == series[-70:])
        .any("sample")
        .all()
    )


def test_baselines_are_calibrated_on_stationary_series(panel):
    series = np.random.default_rng(0).poisson(200, (len(panel.cases) + 52, 20))
    noisy = replace(panel, cases=pd.DataFrame(series[:-52], panel.cases.index, panel.towns))
    held_out = pd.DataFrame(series[-52:], panel.get_dates(52)[-52:], panel.towns)
    baselines = {
        "naive": epidemic.forecast_seasonal_naive(noisy),
        "last": epidemic.forecast_persistence(noisy, held_out, 2),
    }
    coverage = epidemic.score_forecasts(baselines, held_out)["90% coverage"]
    assert (abs(coverage - 0.9) < 4 * np.sqrt(0.09 / held_out.size)).all()


def test_persistence_is_centred_on_origin_count(panel):
    held_out = epidemic.extract_held_out(panel, TABLES[0])
    median = epidemic.forecast_persistence(panel, held_out, 3).sel(town="London").median("sample")
    np.testing.assert_allclose(median[3:], held_out.London[:-3], atol=1)


def test_seasonal_naive_rejects_short_panel():
    with pytest.raises(ValueError, match=r"too short.*more steps"):
        epidemic.forecast_seasonal_naive(epidemic.prepare_panel(*TABLES, start="1960", end="1961"))
