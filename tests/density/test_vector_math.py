"""The vectorised functions match NumPy's, and are used only for long float64 arrays."""

import numpy as np
import pytensor.tensor as pt
import pytest
from scipy import special

from pymc_vb.density import vectorisation
from pymc_vb.density.rewriting import optimise_graph
from tests.density.compiled_graphs import compile_graph, list_vectorised_functions

RNG = np.random.default_rng(0)
SPECIAL_VALUES = [0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 709.7, 709.9, -745, -746, 5e-324]
VALUES = np.concatenate(
    [
        RNG.normal(size=5000) * 10 ** RNG.uniform(-20, 3, 5000),
        10 ** RNG.uniform(-323, 308, 2000),
        SPECIAL_VALUES,
    ]
)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-15, atol=1e-307)


def list_functions(graph):
    return list_vectorised_functions([node.op for node in graph.apply_nodes])


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p"])
def test_scalar_functions_match_numpy(name):
    with np.errstate(all="ignore"):
        assert_close(vectorisation.make_array_function(name)(VALUES), getattr(np, name)(VALUES))


def test_sigmoid_and_softplus_share_one_exponential():
    x = pt.tensor(shape=VALUES.shape)
    graph = optimise_graph([x], [pt.sigmoid(x), pt.softplus(-x), pt.log(x[::-1])])
    assert list_functions(graph) == ["exp", "log", "unit_log1p"]
    sigmoid, softplus, log = compile_graph(graph, [x])(VALUES)
    with np.errstate(all="ignore"):
        assert_close(sigmoid, special.expit(VALUES))
        assert_close(softplus, np.logaddexp(0, -VALUES))
        assert_close(log, np.log(VALUES[::-1]))


def test_gamma_functions_match_scipy():
    values = np.concatenate(
        [VALUES[np.abs(VALUES) > 1e-300], RNG.uniform(0, 30, 3000), SPECIAL_VALUES[:-1]]
    )
    values = values[values != -np.inf]  # libraries differ on the sign of its log gamma
    x = pt.tensor(shape=values.shape)
    graph = optimise_graph([x], [pt.gammaln(x), pt.psi(x)])
    assert list_functions(graph) == ["gammaln", "psi"]
    actual = compile_graph(graph, [x])(values)
    for result, function in zip(actual, (special.gammaln, special.psi), strict=True):
        # Below zero, both lose precision near the poles.
        for mask, tolerance in ((values > 0, 2e-14), (~(values > 0), 1e-12)):
            np.testing.assert_allclose(result[mask], function(values[mask]), tolerance, tolerance)


def test_tanh_and_log1mexp_match_numpy():
    x = pt.tensor(shape=VALUES.shape)
    outputs = [pt.tanh(x), pt.log1mexp(x)]
    graph = optimise_graph([x], outputs)
    assert "expm1" in list_functions(graph)
    tanh, log1mexp = compile_graph(graph, [x])(VALUES)
    with np.errstate(all="ignore"):
        assert_close(tanh, np.tanh(VALUES))
        far, near = np.log1p(-np.exp(VALUES)), np.log(-np.expm1(VALUES))
        np.testing.assert_allclose(log1mexp, np.where(VALUES < -1, far, near), 2e-15, 1e-307)


def test_power_matches_numpy():
    x, y = RNG.lognormal(0, 5, 1000), RNG.normal(0, 5, 1000)
    pairs = np.meshgrid(
        [-np.inf, -2.5, -1, 0, 1, 3, np.inf, np.nan],
        [-np.inf, -3, -2, -0.5, 0, 0.5, 2, 3, np.inf, np.nan],
    )
    x, y = (
        np.append(regular_values, special_values)
        for regular_values, special_values in zip((x, y), pairs, strict=True)
    )
    inputs = [pt.tensor(shape=x.shape), pt.tensor(shape=x.shape)]
    graph = optimise_graph(inputs, [pt.pow(*inputs)])
    assert list_functions(graph) == ["exp", "log"]
    (actual,) = compile_graph(graph, inputs)(x, y)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(actual, x**y, rtol=1e-13)


def test_short_and_float32_arrays_are_not_vectorised():
    short, single = pt.tensor(shape=(5,)), pt.tensor(dtype="float32", shape=(500,))
    graph = optimise_graph([short, single], [pt.exp(short), pt.exp(single)])
    assert not list_functions(graph)


def test_scaled_logits_of_both_signs_share_one_exponential():
    x, slope = pt.tensor(shape=VALUES.shape), pt.dscalar()
    graph = optimise_graph([x, slope], [pt.sigmoid(2 * slope * x), pt.softplus(-2 * slope * x)])
    assert list_functions(graph) == ["exp", "unit_log1p"]
    sigmoid, softplus = compile_graph(graph, [x, slope])(VALUES, 0.25)
    with np.errstate(all="ignore"):
        assert_close(sigmoid, special.expit(VALUES / 2))
        assert_close(softplus, np.logaddexp(0, -VALUES / 2))


def test_log_and_sign_of_exponential_need_no_exponential():
    values = np.r_[RNG.normal(0, 30, 95), np.nan, np.inf, -np.inf, 1, 1]
    exposure = np.r_[RNG.lognormal(0, 3, 98), 0, -1]
    x, scale = pt.tensor(shape=values.shape), pt.dscalar()
    graph = optimise_graph([x, scale], [pt.log(factor * pt.exp(x)) for factor in (exposure, scale)])
    assert not list_functions(graph)
    for actual, factor in zip(
        compile_graph(graph, [x, scale])(values, 3), (exposure, 3), strict=True
    ):
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(actual, np.log(factor * np.exp(values)), atol=1e-13, rtol=0)
    values[:3] = -746, -745.1332191019412, -745.1332191019411
    graph = optimise_graph([x], [pt.exp(x) > 0])
    assert not list_functions(graph)
    np.testing.assert_array_equal(compile_graph(graph, [x])(values)[0], np.exp(values) > 0)
