"""The quantitative forms of Roberts and Rosenthal's results, on random finite chains."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, stats

from pymc_vb import finite


@pytest.fixture(params=range(12))
def rng(request):
    return np.random.default_rng(request.param)


@pytest.fixture
def stationary(rng):
    return rng.dirichlet(np.ones(rng.integers(2, 12)))


@pytest.fixture
def q(rng, stationary):
    size = len(stationary)
    return rng.dirichlet(np.ones(size), size) * rng.uniform(0.2, 1, (size, 1))


@pytest.fixture
def P(stationary, q):
    return finite.sub_metropolis(stationary, q)


@pytest.fixture
def h(rng, stationary):
    return rng.normal(size=(len(stationary), 5))


def compute_variance(stationary, h):
    return stationary @ (h - stationary @ h) ** 2


def test_sub_metropolis_is_reversible_for_its_target(P, stationary):
    assert finite.is_reversible(P)
    assert_allclose(finite.stationary(P), stationary)


def test_lazy_transforms_spectrum_and_variance(P, stationary, h, rng):
    a = rng.uniform()
    lazy_kernel = finite.lazy(P, a)
    assert_allclose(finite.spectrum(lazy_kernel), a + (1 - a) * finite.spectrum(P))
    assert_allclose(finite.spectral_gap(lazy_kernel), (1 - a) * finite.spectral_gap(P))
    expected = (finite.asymptotic_variance(P, h) + a * compute_variance(stationary, h)) / (1 - a)
    assert_allclose(finite.asymptotic_variance(lazy_kernel, h), expected)


def test_binomial_equals_mixture_of_powers(P, rng):
    n = int(rng.integers(1, 8))
    terms = [
        stats.binom.pmf(k, 2 * n, 0.5) * np.linalg.matrix_power(P, k) for k in range(2 * n + 1)
    ]
    assert_allclose(finite.binomial(P, n), sum(terms))
    assert finite.is_positive(finite.binomial(P, n))


def test_holding_probability_bounds_spectrum_from_below(P):
    assert finite.spectrum(P)[-1] >= 2 * P.diagonal().min() - 1 - 1e-12


def test_data_augmentation_is_positive(rng):
    joint = rng.dirichlet(np.ones(24)).reshape(6, 4)
    P = (joint / joint.sum(1, keepdims=True)) @ (joint / joint.sum(0)).T
    assert finite.is_reversible(P)
    assert finite.is_positive(P)
    assert_allclose(finite.absolute_gap(P), finite.spectral_gap(P))


def test_larger_proposal_dominates(P, stationary, q, h, rng):
    dominated = finite.sub_metropolis(stationary, q * rng.uniform(0.1, 0.9, q.shape))
    assert finite.peskun_dominates(P, dominated)
    assert not finite.peskun_dominates(dominated, P)
    assert finite.spectral_gap(P) >= finite.spectral_gap(dominated)
    assert (finite.asymptotic_variance(P, h) <= finite.asymptotic_variance(dominated, h)).all()


def test_minorised_proposal_keeps_fraction_of_gap(P, stationary, q, rng):
    c = rng.uniform(0.05, 1)
    mixed = c * q + (1 - c) * rng.dirichlet(np.full(len(stationary), 0.2), len(stationary))
    assert finite.spectral_gap(finite.sub_metropolis(stationary, mixed)) >= c * finite.spectral_gap(
        P
    )


def test_variance_bound_is_sharp(P, stationary, h):
    gap, K = finite.spectral_gap(P), finite.variance_bound(P)
    assert_allclose(K, (2 - gap) / gap)
    assert (
        finite.asymptotic_variance(P, h) <= K * compute_variance(stationary, h) * (1 + 1e-9)
    ).all()
    values, vectors = np.linalg.eig(P)
    slowest = vectors[:, np.argsort(values.real)[-2]].real
    assert_allclose(
        finite.asymptotic_variance(P, slowest), K * compute_variance(stationary, slowest)
    )


def test_non_reversible_variance_matches_summed_autocovariances(rng):
    P = rng.dirichlet(np.ones(6), 6)
    stationary = finite.stationary(P)
    assert_allclose(stationary @ P, stationary)
    assert not finite.is_reversible(P)

    basis = (np.eye(6) - stationary[:, None])[:, :5]
    basis = basis - stationary @ basis
    lagged = [basis.T * stationary @ np.linalg.matrix_power(P, t) @ basis for t in range(200)]
    total = sum(lagged) + sum(lagged).T - lagged[0]
    assert_allclose(finite.asymptotic_variance(P, basis), total.diagonal())
    assert_allclose(finite.variance_bound(P), linalg.eigvalsh(total, lagged[0])[-1])
    assert finite.variance_bound(P) <= 2 / finite.spectral_gap(P) - 1
    assert_allclose(finite.absolute_gap(P), 1 - np.sort(np.abs(np.linalg.eigvals(P)))[-2])


def test_reversibility_holds_for_mixtures_and_palindromes(rng):
    stationary = rng.dirichlet(np.ones(5))
    A, B = (finite.sub_metropolis(stationary, rng.dirichlet(np.ones(5), 5)) for _ in range(2))
    assert not finite.is_reversible(A @ B)
    assert finite.is_reversible(A @ B @ A)
    assert finite.is_reversible((A + B) / 2)
