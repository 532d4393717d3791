import numpy as np
import pymc as pm
import pytest
import xarray as xr

from benchmarks.targets import ordinary
from benchmarks.targets.target import Target
from notebooks import experiments


def build_split_normal():
    """Build N(0, 1), with the two signs as its regions."""
    with pm.Model() as model:
        pm.Normal("x")
    return Target(model, {"x": (0, 1)}, lambda draws: 1 * (draws["x"] > 0), np.full(2, 0.5))


def score_draws(x):
    dims = ("chain", "draw")
    groups = {
        "posterior": {"x": (dims, x)},
        "sample_stats": {"n_evals": (dims, np.full(x.shape, 3))},
        "warmup_sample_stats": {"n_evals": (dims, np.full((len(x), 50), 10))},
    }
    idata = xr.DataTree.from_dict({name: xr.Dataset(group) for name, group in groups.items()})
    return experiments.score_run(build_split_normal(), idata, seconds=2)


def draw_normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def test_transitions_are_counted_within_chains():
    assert experiments.compute_transition_rate(np.array([[0, 0, 0], [1, 1, 1]])) == 0
    assert experiments.compute_transition_rate(np.array([[0, 1, 1], [2, 2, 2]])) == 2500


def test_draws_to_converge_grows_with_initial_transient():
    draws = draw_normal(4, 4000)
    # The ICC needs an ESS of 311, which is 78 independent draws in each of four chains.
    assert 60 < experiments.count_draws_to_converge(draws) < 160
    draws[0, :50] += 5
    assert experiments.count_draws_to_converge(draws) > 300
    draws[0] += 5
    assert experiments.count_draws_to_converge(draws) is None


def test_scores_match_theory_for_independent_draws():
    scores = score_draws(draw_normal(4, 1000)).scores
    assert scores["ESS per second"] == pytest.approx(2000, rel=0.15)
    assert scores["Mode transitions"] == pytest.approx(5000, abs=320)
    assert scores["Weight error"] < 0.032
    assert scores["Evaluations to converge"] == 500 + 3 * (scores["Iterations to converge"] - 50)


def test_chains_in_one_mode_converge_with_wrong_weights():
    correct, wrong = score_draws(draw_normal(4, 1000)), score_draws(abs(draw_normal(4, 1000)))
    assert wrong.scores["ICC"] < 0.05
    assert wrong.scores["Mode transitions"] == 0
    assert wrong.scores["Weight error"] == 0.5
    assert experiments.compute_max_mean_difference(wrong, correct) == pytest.approx(
        np.sqrt(2 / np.pi), abs=0.07
    )


def test_frozen_run_has_zero_ess_and_never_converges():
    runs = {
        "moving": score_draws(draw_normal(4, 200)),
        "frozen": score_draws(draw_normal(4, 1) + np.zeros(200)),
    }
    row = experiments.tabulate_scores(runs).loc["frozen"]
    assert (row["ESS"], row["Iterations to converge"]) == ("0", "not reached")
    assert experiments.compute_speedup(runs, "moving", "frozen") == np.inf


def test_random_walk_acceptance_matches_theory():
    with build_split_normal().model:
        step = experiments.SAMPLERS["Random walk"]()["step"]
        idata = pm.sample(5000, step=step, chains=1, random_seed=0, progressbar=False, quiet=True)
    stats = idata.sample_stats
    scale = float(stats["step_size"][0, -1] * stats["metric_scale"][0, -1])
    # The acceptance rate of a normal random walk on N(0, 1).
    assert float(stats["accept"].mean()) == pytest.approx(
        2 / np.pi * np.arctan(2 / scale), abs=0.02
    )


@pytest.mark.full
def test_measured_run_recovers_normal_moments():
    run = experiments.measure_sampler(ordinary.build_correlated_normal(0, dim=5), "TAHMC", seed=0)
    assert run.scores["ICC"] < 0.05
    assert run.scores["Mean error"] < 4.5 / np.sqrt(run.scores["ESS"])
    assert run.n_temperatures == 1


def test_unknown_sampler_raises():
    with pytest.raises(ValueError, match="must be one of"):
        experiments.measure_sampler(build_split_normal(), "Gibbs", seed=0)
