"""Properties of the metric, histograms, bridge sampling, starts and thinning."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import signal, stats

from pymc_vb.adaptation import thinning
from pymc_vb.adaptation.histograms import fit_histograms
from pymc_vb.adaptation.metric import fit_metric
from pymc_vb.adaptation.thinning import choose_transition_count, estimate_max_autocorrelation
from pymc_vb.core.metric import FactorProblem
from pymc_vb.core.target import Prior
from pymc_vb.diagnostics.mode_labels import match_by_location
from pymc_vb.metrics.low_rank import build_dense_metric
from pymc_vb.search.masses import estimate_log_ratio
from pymc_vb.search.starts import StartGenerator

parametrize_seed = pytest.mark.parametrize("seed", range(4))


def compute_covariance(metric):
    root = metric.unwhiten_offsets(np.eye(metric.scale.size))
    return root.T @ root


def fit_normal_metric(positions, covariance, kind="auto", cost=1e3):
    gradients = -np.linalg.solve(covariance, positions.T).T
    problem = FactorProblem(None, positions, gradients, cost, 1e6, kind == "dense")
    return fit_metric(problem, np.ones(positions.shape[1]), is_diagonal=False)


@parametrize_seed
def test_dense_metric_reproduces_its_covariance(seed):
    covariance = stats.wishart.rvs(8, np.diag(np.geomspace(1e-4, 1e4, 6)), random_state=seed)
    metric = build_dense_metric(covariance)
    np.testing.assert_allclose(compute_covariance(metric), covariance, rtol=1e-8)
    np.testing.assert_allclose(metric.conditional_sd**-2, np.diag(np.linalg.inv(covariance)))
    assert metric.log_volume == pytest.approx(np.linalg.slogdet(covariance)[1] / 2)


@parametrize_seed
def test_gradients_recover_normal_covariance_from_arbitrary_points(seed):
    covariance = stats.wishart.rvs(12, np.eye(10), random_state=seed)
    positions = np.random.default_rng(seed).uniform(2, 3, (30, 10))
    np.testing.assert_allclose(
        compute_covariance(fit_normal_metric(positions, covariance, "dense")), covariance, atol=1e-5
    )


@parametrize_seed
def test_rank_depends_on_correlation_and_cost(seed):
    rng, d = np.random.default_rng(seed), 200
    direction = rng.choice([-1, 1], d) / np.sqrt(d)
    covariance = np.eye(d) - 0.999 * np.outer(direction, direction)
    positions = rng.multivariate_normal(np.zeros(d), covariance, 1000)
    metric = fit_normal_metric(positions, covariance, cost=0.1)
    assert 1 <= metric.factor.rank <= 5
    assert abs(metric.factor.basis[0] @ direction) > 0.99
    assert fit_normal_metric(rng.normal(size=(1000, d)), np.eye(d), cost=0.1).factor is None


@parametrize_seed
def test_histograms_are_normalised_and_match_the_mean(seed):
    rng = np.random.default_rng(seed)
    values = np.column_stack([rng.binomial(1, 0.2, 500), rng.poisson(5000, 500)]).astype(float)
    support = np.array([[0.0, 1.0], [0.0, 1e6]])
    histograms = fit_histograms(
        values, SimpleNamespace(is_integer=np.ones(2, bool), support=support)
    )
    np.testing.assert_allclose(histograms.probability.sum(1), 1)
    midpoints = (histograms.edges[:, 1:] + histograms.edges[:, :-1] - 1) / 2
    error = (histograms.probability * midpoints).sum(1) - values.mean(0)
    assert (np.abs(error) < 0.1 * values.std(0)).all()
    assert histograms.probability.min() > 0


@parametrize_seed
def test_bridge_sampling_estimates_known_constant_with_a_boundary(seed):
    rng = np.random.default_rng(seed)

    def compute_log_ratio(x):
        return 7 + stats.halfnorm.logpdf(x) - stats.norm.logpdf(x, 0.5, 1.5)

    inside, outside = np.abs(rng.normal(size=20_000)), rng.normal(0.5, 1.5, 20_000)
    estimate, overlap = estimate_log_ratio(compute_log_ratio(inside), compute_log_ratio(outside))
    assert abs(estimate - 7) < 4.5 * np.sqrt(2 * (1 / overlap - 1) / 20_000)


@parametrize_seed
def test_starts_cover_the_prior_its_tails_and_the_origin(seed):
    rng = np.random.default_rng(seed)
    prior = np.column_stack([rng.normal(0, 1e4, 64), np.zeros(64), rng.integers(3, size=64)])
    prior[:, 2] = np.minimum(prior[:, 2], 1)  # the last value is absent from the prior draws
    known = Prior(np.zeros(3), prior, np.array([[0.0, 2.0]]), lambda n, _: rng.choice(prior, n))
    starts = StartGenerator(known, 2).draw_dispersed_starts(800, 30, rng)
    vague, flat = np.abs(starts[:, :2]).T
    assert (vague < 10).mean() > 0.03 and (vague > 5e4).mean() > 0.03
    assert ((vague > 1e3) & (vague < 3e4)).mean() > 0.45
    assert (flat < 3).mean() > 0.1 and (flat > 100).mean() > 0.1
    assert set(starts[:, 2]) == {0, 1, 2}


@pytest.mark.parametrize("rho", [0.0, 0.5, 0.9])
def test_thinning_finds_the_slowest_of_many_columns(rho):
    draws = np.random.default_rng(0).normal(size=(4000, 50))
    draws[:, 7] = signal.lfilter([1], [1, -rho], draws[:, 7])
    assert estimate_max_autocorrelation(draws) == pytest.approx(rho, abs=0.06)


def test_between_chain_variance_increases_the_correlation():
    chains = np.random.default_rng(0).normal(size=(4, 200, 10))
    assert estimate_max_autocorrelation(chains) < 0.1
    chains[0, :, 3] += 8
    assert estimate_max_autocorrelation(chains) > 0.8


def test_transition_count_increases_with_correlation_and_decreases_with_cost():
    assert choose_transition_count(0.0, 1e5, 0) == 1
    assert choose_transition_count(0.9, 20, 0) > choose_transition_count(0.3, 20, 0)
    assert choose_transition_count(0.3, 1, 0) > choose_transition_count(0.3, 100, 0)
    assert choose_transition_count(0.8, 1e4, 1e9) == choose_transition_count(0.8, 1e4, 1e8) <= 3


def test_matching_merges_similar_groups_only_across_sources():
    rng = np.random.default_rng(0)
    groups = [rng.normal(mean, 1, (n, 5)) for mean, n in [(0, 90), (9, 80), (9, 2), (0, 50)]]
    assert match_by_location(groups, [0, 0, 1, 1]) == [[0, 3], [1, 2]]
    assert len(match_by_location(groups, [0, 0, 0, 0])) == 4


def test_thinning_monitors_every_entry_of_small_variables():
    columns = thinning.select_monitored_columns(50_203, [(), (500, 100), (200,)])
    assert {0, *range(50_001, 50_203)} <= set(columns)
    assert columns.size < 2000
