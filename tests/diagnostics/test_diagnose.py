import arviz as az
import numpy as np
import pymc as pm
import pytest

from benchmarks import known_chains as known
from pymc_vb import diagnose
from tests.analysis.synthetic_runs import build_labelled_run

SINGLE_MODE = np.zeros((4, 1000), int)


@pytest.fixture
def rng():
    return np.random.default_rng(6)


def get_levels(report):
    return {finding.topic: finding.level for finding in report.findings}


def make_run_with_stats(rng, **stats):
    return az.from_dict(
        {"posterior": {"x": known.simulate_autoregression(rng, 0, 2)}, "sample_stats": stats}
    )


def test_converged_run_is_trusted(rng):
    report = diagnose(known.simulate_autoregression(rng, 0.3, 5))
    assert report.trusted
    assert get_levels(report) == {"Convergence": "ok", "Mixing": "ok", "Error bars": "ok"}
    assert "4 chains of 1,000 draws, 5 parameters" in str(report)


@pytest.mark.parametrize(
    ("fault", "expected_text"),
    [
        ("One chain stuck in another mode", "several modes"),
        ("One chain frozen", "never moves in x[0]"),
        ("ESS 200", "pm.sample(draws="),
    ],
)
def test_first_finding_describes_the_fault(rng, fault, expected_text):
    report = diagnose(known.simulate_faulty_chains(rng, fault, size=3))
    assert not report.trusted
    assert expected_text in report.findings[0].message + report.remedy


def make_indicator_run(rng, indicator):
    return {"x": known.simulate_autoregression(rng, 0.3, 2), "z": indicator}


def test_rare_indicators_that_are_constant_in_a_chain_are_trusted(rng):
    indicators = (known.simulate_autoregression(rng, 0.93, 50) > 2.2) & (
        rng.random((4, 1000, 50)) < 0.5
    )
    indicators[..., 0] = False
    indicators[1:, 100:160:2, 0] = True  # 30 entries in each chain, but in one burst
    assert (~indicators.any(axis=1)).sum() > 5
    report = diagnose(make_indicator_run(rng, indicators))
    assert report.trusted and get_levels(report)["Rare"] == "note"
    assert report.icc["status"].sel(parameter="z[0]") == "rare"


@pytest.mark.parametrize(("probability", "value"), [(0.02, 0), (0.3, 0), (0.02, 1)])
def test_frozen_indicator_is_a_problem_and_suppresses_no_finding(rng, probability, value):
    indicator = rng.random((4, 1000)) < probability
    indicator[0] = value
    report = diagnose(
        build_labelled_run(make_indicator_run(rng, indicator), SINGLE_MODE, n_scouts=200)
    )
    expected = {"Draws": "problem", "Convergence": "ok", "Mixing": "ok", "Modes": "ok"}
    assert expected.items() <= get_levels(report).items()
    assert not report.icc["converged"]


def test_single_long_excursion_is_not_excluded_as_rare(rng):
    indicator = np.zeros((4, 1000), bool)
    indicator[0, 400:550] = True
    assert get_levels(diagnose(make_indicator_run(rng, indicator)))["Convergence"] == "problem"


@pytest.mark.parametrize(
    ("scout_count", "level", "expected_text"),
    [
        (0, "caution", "no search for modes"),
        (1, "caution", "by 1 scout. That can miss any mode that attracts under 99.0% of starts"),
        (50, "caution", "under 8.8% of starts"),
        (192, "ok", "One mode found by 192 scouts."),
    ],
)
def test_modes_level_depends_on_search_coverage(rng, scout_count, level, expected_text):
    posterior = {"x": known.simulate_autoregression(rng, 0)}
    report = diagnose(build_labelled_run(posterior, SINGLE_MODE, n_scouts=scout_count))
    (finding,) = (finding for finding in report.findings if finding.topic == "Modes")
    assert finding.level == level and expected_text in finding.message
    assert report.trusted and ("1 caution" in report.headline) == (level == "caution")


@pytest.mark.parametrize(("rho", "shape"), [(0.5, (128, 100)), (0.8, (32, 200))])
def test_many_short_stationary_chains_are_trusted(rng, rho, shape):
    assert (
        sum(diagnose(known.simulate_autoregression(rng, rho, 5, shape)).trusted for _ in range(10))
        >= 9
    )


@pytest.mark.parametrize(
    ("rho", "offset"),
    [
        pytest.param(0.5, 5 * (np.arange(128)[:, None] == 0), id="one chain in another mode"),
        pytest.param(0.5, np.arange(128)[:, None] % 2, id="half of the chains shifted"),
        pytest.param(0.5, np.linspace(0, 0.5, 100), id="common trend"),
        pytest.param(0.97, 0, id="shorter than their mixing time"),
    ],
)
def test_many_short_unconverged_chains_are_not_trusted(rng, rho, offset):
    draws = known.simulate_autoregression(rng, rho, 5, (128, 100))
    draws[..., 0] += offset
    assert get_levels(diagnose(draws))["Convergence"] == "problem"


def test_mixing_check_detects_slow_direction_that_passes_icc(rng):
    report = diagnose(known.simulate_slow_direction(rng, 300, slow=0.96, fast=0))
    assert get_levels(report)["Convergence"] == "ok"
    assert get_levels(report)["Mixing"] == "problem"


@pytest.mark.parametrize("name", ["diverging", "sampler_1__diverging"])
@pytest.mark.parametrize("steps", [(), (2,)])
@pytest.mark.parametrize(("count", "level"), [(0, "ok"), (2, "caution"), (30, "problem")])
def test_divergence_level_depends_on_count(rng, name, steps, count, level):
    diverging = np.zeros((4, 1000, *steps), bool)
    diverging[0, :count] = True
    data = make_run_with_stats(rng, **{name: diverging})
    assert get_levels(diagnose(data))["Divergences"] == level
    assert get_levels(diagnose(data, coords={"chain": [1, 2]}))["Divergences"] == "ok"


def test_divergences_follow_chain_selection(rng):
    data = make_run_with_stats(rng, diverging=np.arange(4000).reshape(4, 1000) < 30)
    assert get_levels(diagnose(data, coords={"chain": 0}))["Divergences"] == "problem"
    assert get_levels(diagnose(data, coords={"chain": 1}))["Divergences"] == "ok"
    assert get_levels(diagnose(data.sel(chain=0)))["Divergences"] == "problem"


def test_tree_depth_and_low_bfmi_are_cautions(rng):
    slow = known.simulate_autoregression(rng, 0.95)[..., 0]
    report = diagnose(make_run_with_stats(rng, maxdepth_reached=slow > 0, energy=slow))
    assert get_levels(report)["Tree depth"] == get_levels(report)["Energy"] == "caution"
    assert report.trusted
    held = known.make_lazy(rng, known.simulate_autoregression(rng, 0.3), 0.9)[..., 0]
    assert "Energy" not in get_levels(diagnose(make_run_with_stats(rng, energy=held)))


def test_variable_names_are_escaped(rng):
    name = "<b>$x$[bold]"
    report = diagnose({name: known.simulate_faulty_chains(rng, "One chain frozen")[..., 0]})
    assert name in str(report)
    assert "&lt;b&gt;<span>$</span>x<span>$</span>[bold]" in report._repr_html_()


@pytest.mark.full
@pytest.mark.parametrize("sampler", ["pymc", "nutpie"])
def test_only_non_centred_funnel_is_trusted(sampler):
    def sample_and_diagnose(centred):
        with pm.Model() as model:
            scale = pm.math.exp(pm.Normal("v", 0, 3) / 2)
            pm.Normal("x", 0, scale if centred else 1, shape=5)
            data = pm.sample(
                chains=4, cores=1, nuts_sampler=sampler, random_seed=6, progressbar=False
            )
        return diagnose(data, model=model)

    assert get_levels(non_centred := sample_and_diagnose(centred=False))["Divergences"] == "ok"
    assert non_centred.trusted
    assert not sample_and_diagnose(centred=True).trusted
