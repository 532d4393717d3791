"""Fused loops match PyTensor's Python implementations on generated inputs."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

from pymc_vb.density.density import Density
from pymc_vb.density.fusion import FusedLoops
from pymc_vb.density.rewriting import optimise_graph
from tests.density.compiled_graphs import CompiledModel, compile_graph

DTYPES = ["bool", "int8", "uint8", "int64", "float32", "float64"]
SPECIAL_VALUES = [0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 1e30, -1e30, 800.0, -800.0]
PYTHON_MODE = pytensor.Mode("py", None)
# The first has a remainder after its vectors, and the last has several tiles.
SHAPES = [(37, 6), *(pytest.param(s, marks=pytest.mark.full) for s in [(3, 5), (1, 9), (5, 2077)])]


def assert_matches_pytensor(build_outputs, *arrays, rtol=1e-12, is_one_op=True):
    """Compare two calls, since the second starts from the buffers that the first has written."""
    inputs = [pt.tensor(dtype=array.dtype, shape=array.shape) for array in arrays]
    reference = pytensor.function(inputs, build_outputs(*inputs), mode=PYTHON_MODE)
    graph = optimise_graph(inputs, build_outputs(*inputs))
    assert is_one_op == ([type(node.op) for node in graph.toposort()] == [FusedLoops])
    function = compile_graph(graph, inputs)
    for arguments in ([np.flip(array).copy() for array in arrays], arrays):
        with np.errstate(all="ignore"):
            pairs = zip(function(*arguments), reference(*arguments), strict=True)
        for k, (actual, expected) in enumerate(pairs):
            tolerance = 1e-5 if expected.dtype == "float32" else rtol
            np.testing.assert_allclose(
                actual, expected, tolerance, tolerance, err_msg=f"output {k}"
            )
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)


def generate_values(rng, dtype, size):
    values = rng.integers(0, 2 if dtype == "bool" else 9, size) - 4 * dtype.startswith(("i", "f"))
    if dtype.startswith("float"):
        return np.where(rng.random(size) < 0.5, rng.choice(SPECIAL_VALUES, size), values).astype(
            dtype
        )
    return values.astype(dtype)


@pytest.mark.parametrize(
    "dtypes",
    [
        ("float64", "float64"),
        *(
            pytest.param(pair, marks=pytest.mark.full)
            for pair in zip(DTYPES, DTYPES[1:] + DTYPES[:1], strict=True)
        ),
    ],
)
def test_scalar_ops_match_at_special_values(dtypes):
    def build_outputs(x, y):
        binary = [pt.add, pt.mul, pt.sub, pt.maximum, pt.minimum, pt.lt, pt.ge, pt.eq, pt.neq]
        outputs = [function(x, y) for function in binary]
        outputs += [(x > 0) * (y <= 0), (x > 0) + ~(y < 1), pt.switch(x, y, 2), pt.clip(y, -1, x)]
        real = y.astype("float64")
        unary = [abs, pt.sqrt, pt.floor, pt.sign, pt.isnan, pt.isinf, pt.erfc, pt.arctan, pt.exp]
        return [*outputs, x / real, x.astype("float32"), *(function(real) for function in unary)]

    rng = np.random.default_rng(0)
    assert_matches_pytensor(build_outputs, *(generate_values(rng, t, 403) for t in dtypes))


@pytest.mark.parametrize("shape", SHAPES)
def test_reductions_and_views_match(shape):
    def build_outputs(x, row):
        y = x * row - x[::-1, ::-1]
        outputs = [f(y, axis=axis) for f in (pt.sum, pt.max) for axis in (0, 1, None)]
        outputs += [y.cumsum(0), y.cumsum(1)[:, ::-1], pt.cumprod(pt.sin(y), 0), pt.sin(y).prod(0)]
        outputs += [(y > 0).sum(1), (y > -1).all(0), (y > 1).any(), y.min(0), y.T.ravel()[1::2]]
        joined = pt.concatenate([y, row[None] > 0, x])
        return [*outputs, joined.T, pt.diagonal(joined, 1), pt.special.softmax(y, axis=1)]

    rng = np.random.default_rng(1)
    assert_matches_pytensor(build_outputs, rng.normal(size=shape), rng.normal(size=shape[1]))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("is_constant", [False, True])
def test_indexing_matches_with_duplicate_and_negative_indices(shape, is_constant):
    rng = np.random.default_rng(2)
    indices = np.array([rng.integers(-length, length, 43) for length in [min(shape)] * 2])

    def build_outputs(x, values, variable_indices):
        rows, columns = indices if is_constant else (variable_indices[0], variable_indices[1])
        y, cube = pt.sin(x), x[:, None] * values[:2, None]
        outputs = [y[rows], y[:, columns], y[rows, columns], y[-1, columns], cube[rows, :, columns]]
        outputs += [cube[:, 1:, columns], cube[rows[:, None], :, columns[:3]], y[rows][columns]]
        outputs += [
            y[rows].inc(values[:, None])[:, columns].inc(values),
            y[rows, columns].set(values),
        ]
        outputs += [pt.cos(x)[:, columns].set(values), y[:, 1:].inc(y[:, :-1])[::-2].set(1.0)]
        return [*outputs, variable_indices + 1]

    assert_matches_pytensor(build_outputs, rng.normal(size=shape), rng.normal(size=43), indices)


def test_update_of_empty_slice_changes_no_element():
    with pm.Model() as model:
        x, scale = pm.Normal("x", shape=(3, 2)), pm.Normal("scale")
        updated = pt.sin(x)[3:].set(scale)[:, 2:].inc(scale)[[0, 2], 1:1].inc(1.0)
        pm.Potential("fit", (updated * x).sum() + scale * x[5:].sum())
    CompiledModel(model).assert_matches_pymc()


def test_variable_index_out_of_range_gives_nan():
    values, rows = pt.tensor(shape=(4, 2)), pt.tensor(dtype="int64", shape=(11,))
    nested = values[pt.constant([3, 2, 1, 0])[rows]]
    outputs = [values[rows], nested, values[rows].inc(1.0), values[rows].set(1.0)]
    function = compile_graph(optimise_graph([values, rows], outputs), [values, rows])
    array = np.arange(8.0).reshape(4, 2)
    for position, invalid in enumerate([4, -5, 2**40, -(2**63)]):
        indices = np.arange(11) % 8 - 4
        assert np.isfinite(np.concatenate(function(array, indices))).all()
        expected = [array[indices], array[::-1][indices]]
        indices[3 * position] = invalid
        *gathered, incremented, assigned = function(array, indices)
        for actual, valid in zip(gathered, expected, strict=True):
            valid[3 * position] = np.nan
            np.testing.assert_array_equal(actual, valid)
        assert np.isnan(incremented).any() and np.isnan(assigned).any()


def test_new_data_index_out_of_range_gives_zero_density():
    with pm.Model() as model:
        groups = pm.Data("groups", np.arange(6) % 4)
        pm.Normal("y", pm.Normal("effect", shape=4)[groups], observed=np.arange(6.0))
    density = Density(model, model.value_vars)
    assert np.isfinite(density.compute_logp(np.ones(4)))
    model.set_data("groups", np.arange(6) % 4 + 1)
    density.reload_data()
    assert density.compute_logp(np.ones(4)) == -np.inf
    with pytest.raises(IndexError, match="index 4 is out of bounds"):
        density.explain_failure(model.initial_point())


@pytest.mark.parametrize(
    "shape", [(3, 5), (1031, 6), pytest.param((67, 67), marks=pytest.mark.full)]
)
def test_matrix_products_match(shape):
    rng = np.random.default_rng(3)
    constant = rng.normal(size=shape)

    def build_outputs(matrix, left, right):
        thin = pt.stack([right, right**2], axis=1)
        products = [(x @ right, left @ x, x @ thin) for x in (matrix, pt.constant(constant))]
        return [*products[0], *products[1], pt.stack([matrix, matrix**2]) @ thin, left @ left]

    assert_matches_pytensor(build_outputs, *(rng.normal(size=s) for s in (shape, *shape)))


@pytest.mark.full
def test_arrays_pass_between_loops_and_other_ops():
    """The Cholesky factorisation overwrites its input, and returns an array in Fortran order."""

    def build_outputs(x):
        covariance = pt.exp(-abs(x[:, None] - x)) + np.eye(40)
        factor = pt.linalg.cholesky(covariance)
        return [factor * covariance, pt.sort(factor.sum(0))[::-1] + x, pt.exp(x[x > 0]).sum()]

    assert_matches_pytensor(
        build_outputs, np.random.default_rng(4).normal(size=40), is_one_op=False
    )


def test_logistic_regression_has_one_loop_over_rows_and_reads_new_data():
    rng = np.random.default_rng(5)
    with pm.Model() as model:
        groups, outcomes = pm.Data("groups", rng.integers(7, size=99)), rng.integers(2, size=99)
        logit = pm.HalfNormal("scale") * pm.Normal("effect", shape=7)[groups]
        pm.Bernoulli("y", logit_p=logit, observed=pm.Data("outcomes", outcomes))
    compiled = CompiledModel(model)
    (op,) = compiled.ops
    (loop,) = (loop for loop in op.loops if loop.shape == (99,))
    assert [statement.operation for statement in loop.statements].count("exp") == 1
    compiled.assert_matches_pymc()
    model.set_data("groups", rng.integers(-7, 7, size=99))
    compiled.assert_matches_pymc()


def test_one_invalid_parameter_gives_zero_density():
    with pm.Model() as model:
        pm.Normal("y", 0, pm.Flat("sd", shape=35), observed=np.ones(35))
    compiled = CompiledModel(model)
    assert np.isfinite(compiled.evaluate_logp(np.ones(35))[0])
    for position in 1 - 2 * np.eye(35):
        assert compiled.evaluate_logp(position)[0] == -np.inf
