"""A density with exact draws: skewed modes, a funnel, a support boundary and a count."""

import numba
import numpy as np
from scipy import stats

from pymc_vb.adaptation.context import build_all_kernels
from pymc_vb.adaptation.histograms import fit_histograms
from pymc_vb.core.components import Component
from pymc_vb.core.config import SamplerConfig
from pymc_vb.core.state import State
from pymc_vb.core.structure import ModelStructure
from pymc_vb.core.target import LOGP_SIGNATURE, Target
from tests.metrics.cholesky import build_cholesky_metric

UPPER_BOUND = 3.0
SUPPORT = np.array([[0.0, 4.0]])


@numba.njit(cache=True)
def compute_log_density(a, b, k):
    if b > UPPER_BOUND or not 0 <= k <= 4:
        return -np.inf
    z, width = (a + 3) / 0.5, np.exp(0.9 * (a + 3))
    left = np.exp(-z - np.exp(-z) - 0.5 * (b / width) ** 2) / (0.5 * width * np.sqrt(2 * np.pi))
    right = np.exp(-0.5 * (a - 1) ** 2 - 0.5 * ((b - 0.8 * a) / 0.3) ** 2) / (0.6 * np.pi)
    binomial = (1, 4, 6, 4, 1)[int(k)]
    return np.log(
        binomial * (0.35 * left * 0.2**k * 0.8 ** (4 - k) + 0.65 * right * 0.7**k * 0.3 ** (4 - k))
    )


@numba.njit(LOGP_SIGNATURE, cache=True)
def compute_logp(position, gradient, memory):
    a, b, k = position
    gradient[0] = (compute_log_density(a + 1e-5, b, k) - compute_log_density(a - 1e-5, b, k)) / 2e-5
    gradient[1] = (compute_log_density(a, b, k) - compute_log_density(a, b - 1e-6, k)) / 1e-6
    return compute_log_density(a, b, k)


def draw_untruncated(rng, n):
    left = rng.random(n) < 0.35
    a = np.where(left, rng.gumbel(-3, 0.5, n), rng.normal(1, 1, n))
    b = np.where(left, rng.normal(0, np.exp(0.9 * (a + 3))), rng.normal(0.8 * a, 0.3))
    return np.column_stack([a, b, rng.binomial(4, np.where(left, 0.2, 0.7))])


def draw_exact(rng, n):
    draws = draw_untruncated(rng, 2 * n)
    return draws[draws[:, 1] < UPPER_BOUND][:n]


def make_state(seed, has_gradient=True, replicas=4):
    target = Target(compute_logp, np.zeros(1, np.uint8), ModelStructure(2, 1), has_gradient, 1.0)
    state = State(target, np.random.default_rng(seed), SUPPORT, replicas)
    state.set_config(SamplerConfig(build_all_kernels(target.structure, None)))
    return state


def build_mode_components():
    """Return inexact, overlapping components, whose step sizes require refinement."""
    rng = np.random.default_rng(0)
    tuning = {"step": 1.3, "path": 2.0, "frequency": 1.2, "refinements": 3}
    return [
        Component(
            np.array(centre),
            build_cholesky_metric(np.array(covariance)),
            fit_histograms(rng.binomial(4, p, (30, 1)).astype(float), make_state(0)),
            weight=weight,
            **tuning,
        )
        for centre, covariance, p, weight in [
            ([-2.4, 0.2], [[1.2, 0.3], [0.3, 3.0]], 0.3, 0.55),
            ([0.7, 0.6], [[1.0, 0.6], [0.6, 0.6]], 0.6, 0.45),
        ]
    ]


def build_broad_component():
    histograms = fit_histograms(np.arange(5.0)[:, None], make_state(0))
    metric = build_cholesky_metric(np.array([[6.0, 1.0], [1.0, 4.0]]))
    return Component(np.array([-0.5, 0.0]), metric, histograms, step=0.4, refinements=2, anchor=0)


def compute_features(positions):
    """Return bounded statistics that detect changes in location, scale, mode and dependence."""
    a, b, k = positions.T
    thresholds = [a < x for x in (-3.3, -2.7, -1.5, 0, 1, 2)] + [
        b < x for x in (-2, -0.3, 0.3, 1, 2.2)
    ]
    joint = [(a < -1.5) & (abs(b) < 0.4), (a > -1.5) & (abs(b - 0.8 * a) < 0.2), (a > 0) & (k > 2)]
    return np.array([*thresholds, *(k == x for x in range(5)), *joint], float)


def compute_max_shift(before, after):
    """Return the largest z-score among the changes in the features' means."""
    changes = compute_features(after) - compute_features(before)
    return np.abs(stats.ttest_1samp(changes[changes.any(1)], 0, axis=1).statistic).max()
