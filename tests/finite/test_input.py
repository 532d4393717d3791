from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from pymc_vb import finite

P = finite.sub_metropolis([2, 3, 5], np.full((3, 3), 1 / 3))
FLIP = [[0, 1], [1, 0]]


@pytest.mark.parametrize(
    "convert", [np.ndarray.tolist, np.float32, pd.DataFrame, sparse.csc_matrix, sparse.dok_array]
)
def test_matrix_formats_give_equal_results(convert):
    assert finite.is_reversible(convert(P))
    assert finite.peskun_dominates(convert(P), P)
    for function in (
        finite.stationary,
        finite.spectrum,
        finite.spectral_gap,
        finite.variance_bound,
    ):
        assert_allclose(function(convert(P)), function(P), atol=1e-6)
    for kernel in (finite.lazy, finite.binomial):
        assert sparse.issparse(kernel(convert(P))) == sparse.issparse(convert(P))


def test_asymptotic_variance_accepts_fractions_and_callable():
    half = Fraction(1, 2)
    assert_allclose(finite.asymptotic_variance([[half, half], [half, half]], lambda x: x), 0.25)


def test_transient_states_are_excluded():
    chain = [[0.5, 0.5, 0], [0, 0.7, 0.3], [0, 0.3, 0.7]]
    assert_allclose(finite.stationary(chain), [0, 0.5, 0.5])
    assert_allclose(finite.spectrum(chain), [0.4])
    assert finite.asymptotic_variance([[0.5, 0.5], [0, 1]], [3, 4]) == 0


def test_sub_metropolis_gives_zero_mass_outside_support():
    kernel = finite.sub_metropolis([0, 1, 3], np.full((3, 3), 1 / 3))
    assert_allclose(finite.stationary(kernel), [0, 0.25, 0.75])


def test_binomial_converges_to_stationary_distribution():
    assert_allclose(finite.binomial(P, 10**15), np.tile([0.2, 0.3, 0.5], (3, 1)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: finite.stationary([[0.5, 0.5]]), "square"),
        (lambda: finite.stationary([[0.5, 0.4], [0.2, 0.8]]), "row 0 sums to 0.9"),
        (lambda: finite.stationary(P.T), "transpose"),
        (lambda: finite.stationary([[1.5, -0.5], [0, 1]]), "negative"),
        (lambda: finite.stationary([[np.nan, 1], [0, 1]]), "NaN"),
        (lambda: finite.stationary([["a"]]), "real numbers"),
        (lambda: finite.stationary(np.eye(3)), "no unique stationary distribution"),
        (lambda: finite.spectral_gap([[0.5, 0.5], [0, 1]]), "absorbing state 1"),
        (lambda: finite.spectrum(finite.example_9(3000).P1), "limited to 5,000"),
        (lambda: finite.asymptotic_variance(P, [1, 2]), "each of the 3 states"),
        (lambda: finite.asymptotic_variance(P, [1, 2, np.inf]), "finite"),
        (lambda: finite.lazy(P, 1), r"\[0, 1\)"),
        (lambda: finite.binomial(P, 1.5), "integer"),
        (lambda: finite.sub_metropolis([1, 1], [[1, 1], [0, 1]]), "at most 1"),
        (lambda: finite.sub_metropolis([-1, -2], FLIP), "not their logs"),
        (lambda: finite.sub_metropolis([1], FLIP), "each of the 2 states"),
        (lambda: finite.peskun_dominates(P, FLIP), "same states"),
        (lambda: finite.peskun_dominates(P, np.full((3, 3), 1 / 3)), "different stationary"),
        (lambda: finite.example_9(0), "radius"),
        (lambda: finite.example_9(keep="law"), "keep"),
    ],
)
def test_invalid_input_error_names_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
