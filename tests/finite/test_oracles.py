"""Chains with known answers, from tiny and stiff to large and sparse."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, stats

from pymc_vb import finite


def build_ring_kernel(size, forward, backward):
    step = sparse.eye_array(size, k=1) + sparse.eye_array(size, k=1 - size)
    return forward * step + backward * step.T + (1 - forward - backward) * sparse.eye_array(size)


def test_example_9_matches_exact_values_with_p1_kept():
    states, stationary, P1, P2 = finite.example_9(keep="P1")
    assert_allclose(stationary, np.where(states == 0, 1 / 4, 3 / 8 * 0.5 ** np.abs(states)))
    assert_allclose(finite.stationary(P1), stationary)
    assert_allclose(finite.spectrum(P1)[[0, -1]], [2 * np.sqrt(2) / 3, -1], atol=5e-4)
    assert_allclose(finite.absolute_gap(P1), 0, atol=1e-12)
    assert_allclose(finite.asymptotic_variance(P1, states), 94.5)
    assert finite.absolute_gap(P2) > 0.04
    assert not finite.is_positive(P1)


def test_example_9_matches_exact_values_with_p2_kept():
    states, stationary, P1, P2 = finite.example_9(keep="P2")
    assert_allclose(stationary, 0.5 ** np.abs(states) / 3)
    assert 0 < 1 / 4 + 1 / np.sqrt(2) - finite.spectrum(P2)[0] < 4e-4
    assert_allclose(finite.asymptotic_variance(P2, states), 340 / 3)
    assert finite.absolute_gap(P1) > 0.04


@pytest.mark.parametrize("keep", ["P1", "P2"])
@pytest.mark.parametrize("radius", [1, 7])
def test_example_9_second_kernel_is_metropolis_and_dominated(keep, radius):
    states, stationary, P1, P2 = finite.example_9(radius, keep)
    q = (np.abs(states[:, None] - states) == 1) / 2
    assert_allclose(finite.sub_metropolis(stationary, q), P2.toarray())
    assert finite.peskun_dominates(P1, P2)


def test_example_9_is_accurate_when_tails_underflow():
    states, _, P1, P2 = finite.example_9(3000)
    assert_allclose(finite.spectral_gap(P1), 1 - 2 * np.sqrt(2) / 3, atol=1e-6)
    assert_allclose(finite.absolute_gap(P1), 0, atol=1e-9)
    assert_allclose(finite.asymptotic_variance(P1, states), 94.5)
    assert not finite.is_positive(P2)
    assert finite.is_positive(finite.lazy(P1))


@pytest.mark.parametrize(("scale", "gap"), [(0.5, 0.0823), (1, 0.2019), (2.4, 0.3483), (5, 0.1957)])
def test_random_walk_gap_matches_reference(scale, gap):
    x, width = np.linspace(-7, 7, 401, retstep=True)
    P = finite.sub_metropolis(stats.norm.pdf(x), width * stats.norm.pdf(x, x[:, None], scale))
    assert_allclose(finite.spectral_gap(P), gap, atol=5e-4)


def test_independence_sampler_gap_matches_theory():
    x, width = np.linspace(-7, 7, 281, retstep=True)
    q = np.tile(width * stats.norm.pdf(x, 0, 2), (len(x), 1))
    assert_allclose(finite.spectral_gap(finite.sub_metropolis(stats.norm.pdf(x), q)), 0.5, 1e-3)


def test_proposal_normalisation_changes_stationary_distribution():
    stationary, mass = np.array([0.2, 0.3, 0.5]), np.array([1, 0.5, 0.25])
    q = np.full((3, 3), 1 / 3)
    assert_allclose(
        finite.stationary(finite.sub_metropolis(stationary, mass[:, None] * q)), stationary
    )
    normalised_kernel = mass[:, None] * finite.sub_metropolis(stationary, q) + np.diag(1 - mass)
    assert_allclose(
        finite.stationary(normalised_kernel), stationary / mass / (stationary / mass).sum()
    )


@pytest.mark.parametrize("p", [1, 0.3, 1e-20])
def test_two_state_chain_matches_closed_form(p):
    P = [[1 - p, p], [p, 1 - p]]
    assert_allclose(finite.spectral_gap(P), 2 * p)
    assert_allclose(finite.asymptotic_variance(P, [-1, 1]), (1 - p) / p, atol=1e-12)


def test_bottleneck_below_machine_precision_is_resolved():
    P = sparse.block_diag([build_ring_kernel(3, 0.5, 0)] * 2).toarray()
    P[0, 3], P[3, 0] = 3e-20, 1e-20
    assert_allclose(finite.stationary(P), np.repeat([1, 3], 3) / 12)
    assert_allclose(finite.spectral_gap(P), 4e-20 / 3)


def test_deterministic_cycle_has_zero_absolute_gap():
    P = build_ring_kernel(5, 1, 0)
    assert_allclose(np.abs(finite.spectrum(P)), np.ones(4))
    assert_allclose([finite.absolute_gap(P), finite.variance_bound(P)], 0, atol=1e-12)


@pytest.mark.parametrize(("forward", "backward"), [(0.25, 0.25), (0.4, 0.1)])
def test_large_ring_matches_closed_form(forward, backward):
    size = 6000
    P, angle = build_ring_kernel(size, forward, backward), 2 * np.pi / size
    rate = forward * (1 - np.exp(1j * angle)) + backward * (1 - np.exp(-1j * angle))
    assert_allclose(finite.stationary(P), 1 / size)
    assert_allclose(finite.spectral_gap(P), rate.real, rtol=1e-6)
    cosine = np.cos(angle * np.arange(size))
    assert_allclose(finite.asymptotic_variance(P, cosine), (1 / rate).real - 0.5, rtol=1e-6)


def test_hypercube_matches_closed_form():
    bit_count = 14
    states = np.arange(2**bit_count)
    flipped = (states[:, None] ^ (1 << np.arange(bit_count))).ravel()
    P = sparse.coo_array(
        (np.full(flipped.size, 1 / bit_count), (states.repeat(bit_count), flipped))
    )
    assert_allclose(finite.spectral_gap(P), 2 / bit_count)
    assert_allclose(finite.absolute_gap(P), 0, atol=1e-9)
    assert_allclose(finite.asymptotic_variance(P, states & 1), (bit_count - 1) / 4)
