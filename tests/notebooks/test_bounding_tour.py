from functools import partial

import numpy as np
import pymc as pm
import pytest
from scipy import signal, stats

import pymc_vb as vb
from notebooks import bounding_tour


def simulate_autoregression(rho, chains, draws):
    noise = np.random.default_rng(0).normal(0, np.sqrt(1 - rho**2), (chains, draws))
    return signal.lfilter([1], [1, -rho], noise)


def test_exact_summary_matches_example_9():
    states, _, P1, _ = vb.finite.example_9()
    summary = bounding_tour.compute_exact_summary(P1, states)
    assert summary["Gap"] == pytest.approx(1 - 2 * np.sqrt(2) / 3, abs=5e-4)
    assert summary["Absolute gap"] == pytest.approx(0, abs=1e-9)
    assert summary["K"] == pytest.approx(2 / summary["Gap"] - 1)
    assert summary["Asymptotic variance"] == pytest.approx(94.5)


def test_estimated_summary_matches_autoregression():
    summary = bounding_tour.estimate_summary({"x": simulate_autoregression(0.5, 4, 10_000)}, "x")
    expected = {"Gap": 0.5, "Absolute gap": 0.5, "K": 3, "Asymptotic variance": 3}
    assert summary == pytest.approx(expected, rel=0.1)


def test_tv_distance_decays_at_eigenvalue_rate():
    distances = bounding_tour.compute_tv_distances(
        np.array([[0.9, 0.1], [0.3, 0.7]]), start=0, step_count=5
    )
    assert distances == pytest.approx(0.25 * 0.6 ** np.arange(6))


@pytest.mark.parametrize(("b", "shape"), [(0.5, 1), (1, 1), (2, 3), (3, 3)])
@pytest.mark.parametrize("x", [1e-4, 1.0, 100.0])
def test_acceptance_matches_simulated_proposals(x, b, shape):
    n, target = 200_000, stats.gamma(shape)
    y = np.random.default_rng(0).normal(x, x ** (b / 2), n)
    y = y[y > 0]
    log_forward = target.logpdf(x) + stats.norm.logpdf(y, x, x ** (b / 2))
    log_reverse = target.logpdf(y) + stats.norm.logpdf(x, y, y ** (b / 2))
    simulated = np.exp(np.minimum(log_reverse - log_forward, 0)).sum() / n
    assert bounding_tour.compute_acceptance(x, b, shape) == pytest.approx(
        simulated, abs=2 / np.sqrt(n)
    )


def test_intervals_cover_true_mean_and_exclude_shifted_mean():
    values = simulate_autoregression(0.7, 400, 2000)
    assert bounding_tour.compute_coverage(values, 0, [2000]).item() == pytest.approx(0.95, abs=0.04)
    widths = bounding_tour.compute_intervals(values)["half_width"]
    assert widths.median() == pytest.approx(1.96 * np.sqrt(1.7 / 0.3 / 2000), rel=0.05)
    short, long = bounding_tour.compute_coverage(values, 0.3, [100, 2000])
    assert long < 0.01 < 0.5 < short


def test_invalid_input_raises():
    with pytest.raises(ValueError, match="must be positive"):
        bounding_tour.compute_acceptance(np.array([1, 0]), 2, 1)
    with pytest.raises(ValueError, match="have 50 draws, not 100"):
        bounding_tour.compute_coverage(np.zeros((2, 50)), 0, [100])


@pytest.mark.full
def test_probes_flag_cubic_proposal_and_pass_quadratic():
    quiet = {"progressbar": False, "quiet": True, "compute_convergence_checks": False}
    sample = partial(pm.sample, 2000, tune=200, chains=4, cores=1, random_seed=0, **quiet)
    assert bounding_tour.diagnose_power_proposal(2, 3, sample)["Signs with probes"] == "none"
    assert "far_out" in bounding_tour.diagnose_power_proposal(3, 3, sample)["Signs with probes"]
