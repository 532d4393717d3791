import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import pymc_vb as vb
from notebooks import assessment, epidemic
from notebooks.epidemic.dynamics import Dynamics

TABLES = epidemic.load_measles()


@pytest.fixture(scope="module")
def panel():
    return epidemic.prepare_panel(
        *TABLES, start="1954", end="1961", suspect=epidemic.get_suspect_counts()
    )


@pytest.fixture(scope="module")
def truth(panel):
    """Return parameters that are typical of measles."""
    rng = np.random.default_rng(0)
    size = np.log(panel.population.to_numpy() / 1e5)

    def draw_town_values(centre, spread):
        return "town", centre * np.exp(rng.normal(0, spread, len(size)))

    values = {
        "reporting": draw_town_values(0.5, 0.2),
        "level": ("town", rng.normal(-0.05, 0.02, len(size))),
        "amplitude": draw_town_values(1, 0.1),
        "pool": draw_town_values(2, 0.1),
        "mixing": draw_town_values(0.96, 0.02),
        "imports": draw_town_values(1.4 * np.exp(0.5 * size), 0.15),
        "clumping": draw_town_values(3.5, 0.15),
        "noise": draw_town_values(0.28 * np.exp(-0.25 * size), 0.15),
        "coupling": 0.2,
        "distance_decay": 1.5,
        "drift_sd": 0.05,
        "season": ("knot", 0.25 * np.cos(2 * np.pi * np.arange(26) / 26)),
        "drift": ("year", rng.normal(0, 0.05, Dynamics(panel).drift_basis.shape[1])),
    }
    return xr.Dataset(values, {"town": list(panel.towns)})


def compute_reference_moments(panel, truth, step, town):
    """Return the mean and variance of one count, from the notebook's equations."""
    p = {name: value.values for name, value in truth.sel(town=town).items()}
    i, others = panel.towns.get_loc(town), panel.towns != town
    intake = panel.compute_entrants()[:, i]
    infected = panel.cases / truth.reporting.values
    balance = intake.cumsum() - infected[town].cumsum().to_numpy()
    surplus = balance[step - 1] - balance.mean()
    gravity = ((panel.distance[town] + 10) / 110) ** -p["distance_decay"]
    last = infected.iloc[step - 1]
    imported = p["imports"] * (1 + p["coupling"] * (last * gravity)[others].sum() / 1000)
    phase = (panel.get_dates()[step].day_of_year - 1) * 26 / 365.25
    season = np.interp(phase, range(26), p["season"], period=26)
    drift = np.interp(step / 26, range(len(p["drift"])), p["drift"])
    beta = np.exp(p["level"] + p["amplitude"] * season + drift)
    rate = intake.mean()
    mean = p["reporting"] * rate * beta * np.exp(surplus / (26 * rate * p["pool"]))
    mean *= ((last[town] + imported) / rate) ** p["mixing"]
    return mean, (1 + p["clumping"]) * mean + (p["noise"] * mean) ** 2


@pytest.mark.parametrize("town", ["London", "Bradford", "Oswestry"])
def test_forecast_step_matches_reference_moments(panel, truth, town):
    early = epidemic.prepare_panel(*TABLES, start="1954", end="1955")
    truth = truth.isel(year=range(Dynamics(early).drift_basis.shape[1]))
    counts = epidemic.predict_one_step(early, truth.expand_dims(sample=2000), seed=0).sel(town=town)
    mean, variance = np.array(
        [compute_reference_moments(early, truth, step, town) for step in range(1, 52)]
    ).T
    z = (counts.values[:, :51] - mean) / variance**0.5
    assert np.abs(z.mean(0)).max() < 4.5 / np.sqrt(len(z))
    assert abs((z**2).mean() - 1) < 4 * (z**2).std() / np.sqrt(z.size)


def test_likelihood_matches_reference_on_reliable_steps(panel, truth):
    model = epidemic.build_model(panel)
    count = model["cases"]
    inputs = [model[name] for name in epidemic.PARAMETERS if name != "drift_sd"]
    values = {variable: truth[variable.name].values for variable in inputs}
    logp = pm.logp(count, model.rvs_to_values[count]).eval(values, mode="FAST_COMPILE")
    assert len(logp) == panel.cases[1:].size - 6

    table = np.full(panel.cases.shape, np.nan)
    table[1:][panel.is_reliable.to_numpy()[1:]] = logp
    for step, i in [(1, 0), (60, 5), (137, 12), (208, 19)]:
        mean, variance = compute_reference_moments(panel, truth, step, panel.towns[i])
        distribution = stats.nbinom(mean**2 / (variance - mean), mean / variance)
        assert table[step, i] == pytest.approx(distribution.logpmf(panel.cases.iloc[step, i]))


def test_replicated_infections_balance_births(panel, truth):
    paths = epidemic.simulate_replicates(panel, truth.expand_dims(sample=50), seed=0)
    stationary_steps = slice(
        -104, None
    )  # the first years also deplete the initial surplus of susceptibles
    reported_fraction = paths[:, stationary_steps].mean(
        ["sample", "date"]
    ) / panel.compute_entrants()[stationary_steps].mean(0)
    np.testing.assert_allclose(reported_fraction[:10], truth.reporting[:10], rtol=0.15)
    assert (paths.sel(town="London") > 0).mean() > 0.95
    assert (paths.sel(town="Halesworth") == 0).mean() > 0.5


def test_fitted_drift_affects_simulated_panel_and_not_replicates(panel, truth):
    other = truth.assign(drift=-truth.drift)
    one, two = (
        epidemic.simulate_replicates(panel, t.expand_dims(sample=2), seed=0) for t in (truth, other)
    )
    assert one.equals(two)
    one, two = (epidemic.simulate_panel(panel, t, seed=0).cases for t in (truth, other))
    assert not one.equals(two)


def test_rolling_forecast_ignores_data_within_horizon(panel, truth):
    draws, held_out = truth.expand_dims(sample=200), epidemic.extract_held_out(panel, TABLES[0], 8)
    changed = held_out.copy()
    changed.iloc[4] += 500
    one, other = (
        epidemic.forecast_rolling(panel, draws, each, 3, seed=0).mean("sample").sum("town")
        for each in (held_out, changed)
    )
    np.testing.assert_allclose(other[:7], one[:7], rtol=0.2)
    assert other[7] > 1.5 * one[7]


def test_rolling_and_direct_forecasts_agree_from_same_origin(panel, truth):
    draws, held_out = truth.expand_dims(sample=2000), epidemic.extract_held_out(panel, TABLES[0], 3)
    direct = epidemic.forecast_cases(panel, draws, 3, seed=0)[:, -1]
    rolling = epidemic.forecast_rolling(panel, draws, held_out, 3, seed=1)[:, -1]
    error = np.sqrt((direct.var("sample") + rolling.var("sample")) / 2000)
    assert (abs(direct.mean("sample") - rolling.mean("sample")) < 4 * error).all()


def test_future_drift_widens_forecast(panel, truth):
    spread = [
        np.log1p(epidemic.forecast_cases(panel, draws.expand_dims(sample=300), 26, seed=0))[
            :, -1, 0
        ].std()
        for draws in (truth, truth.assign(drift_sd=0.5))
    ]
    assert spread[1] > 1.3 * spread[0]


def test_draws_are_matched_to_towns_by_name(panel, truth):
    draws = truth.expand_dims(sample=5)
    reversed_draws = draws.isel(town=slice(None, None, -1))
    one, other = (
        epidemic.forecast_cases(panel, each, 4, seed=0) for each in (draws, reversed_draws)
    )
    assert one.equals(other)


def test_mismatched_arguments_raise(panel, truth):
    draws, held_out = truth.expand_dims(sample=5), epidemic.extract_held_out(panel, TABLES[0], 4)
    with pytest.raises(ValueError, match="other towns or years"):
        epidemic.forecast_cases(panel, draws.isel(town=range(5)), seed=0)
    with pytest.raises(TypeError, match="parameter_draws"):
        epidemic.forecast_cases(panel, xr.DataTree(), seed=0)
    with pytest.raises(ValueError, match="held_out"):
        epidemic.forecast_rolling(panel, draws, held_out[1:], 1, seed=0)
    with pytest.raises(ValueError, match="horizon is 0"):
        epidemic.forecast_rolling(panel, draws, held_out, 0, seed=0)


@pytest.mark.full
def test_fit_recovers_known_parameters(panel, truth):
    with epidemic.build_model(epidemic.simulate_panel(panel, truth, seed=0)):
        step = vb.TAHMC(scouts=0)
        idata = pm.sample(400, step=step, chains=2, cores=1, random_seed=0, progressbar=False)
    draws = epidemic.extract_parameter_draws(idata)
    table = assessment.tabulate_recovery(draws, truth)
    assert table.z.abs().max() < 4
    assert 0.8 < table.covered.mean() < 0.99

    # Wide intervals would pass the above, so the posterior must also distinguish the elements.
    for name in ("reporting", "season", "imports", "noise"):
        rows = table.loc[name]
        assert (rows.high - rows.low).mean() < 2 * rows.truth.std()
    wrong = assessment.tabulate_recovery(draws, truth.assign(reporting=1.25 * truth.reporting))
    assert wrong.loc["reporting"].z.abs().max() > 4


@pytest.mark.full
def test_short_warmup_finds_no_spurious_modes(panel):
    with epidemic.build_model(panel):
        idata = pm.sample(
            20, tune=30, step=vb.TAHMC(), chains=2, cores=1, random_seed=1, progressbar=False
        )
    assert (idata.sample_stats["n_modes"] == 1).all()
