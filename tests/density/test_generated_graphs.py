"""On seeded random graphs, the compiled density is PyMC's and the dependence traces are sound."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.tensor.optimize import root_scalar

from pymc_vb.density.dependence import Trace, trace_graph
from pymc_vb.density.scalar_loop import ScalarLoop
from tests.density.compiled_graphs import CompiledModel, build_scan, list_vectorised_functions

DTYPES = ["bool", "int8", "uint8", "int64", "float32", "float64"]


def make_constant(rng, size, dtypes=DTYPES):
    return pt.constant(rng.integers(1, 4, size).astype(rng.choice(dtypes)))


def make_index(rng, size):
    return rng.integers(-size, size, size)


def call_inner_graph(x, y, size, rng):
    first, second = x.type(), y.type()
    return pytensor.OpFromGraph([first, second], [first * second[::-1]], inline=False)(x, y)


def join_constant(x, y, size, rng):
    parts = [make_constant(rng, 1, DTYPES[:4]), x[1:]]
    return pt.concatenate(parts[:: rng.choice([-1, 1])])


def index_matrix(x, y, size, rng):
    return pt.outer(x, y)[make_index(rng, size), make_index(rng, size)]


# Each maps two float vectors of length `size` to a third.
OPERATIONS = [
    call_inner_graph,
    join_constant,
    index_matrix,
    lambda x, y, size, rng: x * make_constant(rng, size) - y / make_constant(rng, size, DTYPES[1:]),
    lambda x, y, size, rng: x[make_index(rng, size)] + y[rng.integers(size)],
    lambda x, y, size, rng: pt.inc_subtensor(x[make_index(rng, size)], y),
    lambda x, y, size, rng: pt.set_subtensor(x[1:], y[:-1]),
    lambda x, y, size, rng: pt.set_subtensor(x[::2], make_constant(rng, 1)[0]),
    lambda x, y, size, rng: pt.where(x > y + 0.1, x, y**2),
    lambda x, y, size, rng: (x < rng.normal()).astype(rng.choice(DTYPES)) + y,
    # PyTensor's backends disagree on the cumulative sum of booleans, so those are cast first.
    lambda x, y, size, rng: pt.concatenate([x[:1] > 0, y[1:]]) + (x > 0).astype("int64").cumsum(),
    lambda x, y, size, rng: pt.maximum(x, y - 0.1) + pt.floor(y + rng.random()),
    lambda x, y, size, rng: pt.stack([x, y]).T.reshape((2, size)).sum(0),
    lambda x, y, size, rng: pt.logsumexp(pt.stack([x, y], axis=1), axis=1),
    lambda x, y, size, rng: x.cumsum() / size + y.mean(),
    lambda x, y, size, rng: rng.integers(-1, 2, (size, size)) @ x / size,
    lambda x, y, size, rng: pt.sigmoid(x) ** y + pt.log1p(pt.exp(y)),
    lambda x, y, size, rng: (
        pt.gammaln(pt.exp(x) + make_constant(rng, size)) - pt.gammaln(pt.exp(x))
    ),
]
# These need an index that depends on the parameters, so they prevent unrolling.
DYNAMIC_OPERATIONS = [
    lambda x, y, size, rng: x[(y > 0).astype("int64") * make_index(rng, size)],
    lambda x, y, size, rng: pt.stack([x, y])[(x > 0).astype("int8"), np.arange(size)],
    lambda x, y, size, rng: pt.stack([x, y], axis=1)[:, (x[0] > 0).astype("int64")],
    lambda x, y, size, rng: x[pt.argsort(y + rng.normal(size=size))],
    lambda x, y, size, rng: pt.inc_subtensor(x[y.argmax()], y[0]),
    lambda x, y, size, rng: y + x[y > 0].sum(),
]


def generate_vectors(operations, inputs, size, rng):
    """Apply `operations` in order, each to the last result and to a random earlier one."""
    vectors = list(inputs)
    for operation in operations:
        result = operation(vectors[-1], vectors[rng.integers(len(vectors))], size, rng)
        vectors.append(pt.specify_shape(pt.sin(result + 0.3), (size,)))
    return vectors[len(inputs) :]


def select_operations(operations, seed, group_count):
    """Return a group of `operations`. Consecutive seeds cover them all, then shuffle again."""
    order = np.random.default_rng(seed // group_count).permutation(len(operations))
    return [operations[i] for i in order[seed % group_count :: group_count]]


def list_cases(default_count, full_count):
    """Return (seed, jit) pairs. Only the full run compiles, for the first two seeds."""
    pairs = [(seed, False) for seed in range(full_count)] + [(0, True), (1, True)]
    full_pairs = (pytest.param(*pair, marks=pytest.mark.full) for pair in pairs[default_count:])
    return [*pairs[:default_count], *full_pairs]


def mark_seeds(default_count, full_count):
    full_seeds = range(default_count, full_count)
    return [*range(default_count), *(pytest.param(s, marks=pytest.mark.full) for s in full_seeds)]


@pytest.mark.parametrize(("seed", "jit"), list_cases(1, 12))
def test_generated_scan_matches_pymc(seed, jit):
    rng, size = np.random.default_rng(seed), 3
    operations = [join_constant, *select_operations(OPERATIONS, seed, 6)]

    def update_state(row, older, previous, weights):
        vectors = generate_vectors(operations, [row * weights, older, previous], size, rng)
        return (vectors[-1] + older * weights) / 2 + row / 9, sum(vectors).sum()

    with pm.Model() as model:
        initial = {"initial": pm.Normal("initial", shape=(2, size)), "taps": [-2, -1]}
        rows = pm.Data("rows", rng.integers(0, 4, (5, size)).astype(DTYPES[(3 + seed) % 6]))
        states, totals = build_scan(
            update_state, [rows], [initial, None], [pm.Normal("weights", shape=size)],
            go_backwards=bool(seed % 2),
        )  # fmt: skip
        pm.Potential("fit", states[-1].sum() + totals.sum())
    compiled = CompiledModel(model, jit=jit)
    assert compiled.has_gradient and ScalarLoop in map(type, compiled.ops)
    compiled.assert_matches_pymc()
    model.set_data("rows", rng.permuted(rows.get_value()))
    compiled.assert_matches_pymc()


@pytest.mark.parametrize(("seed", "jit"), list_cases(1, 3))
def test_generated_scan_with_solver_matches_pymc(seed, jit):
    rng = np.random.default_rng(seed)

    def solve_equation(x, y, size, rng):
        unknown = pt.dscalar()
        solution, _ = root_scalar(unknown + unknown**3 - x[0], unknown, "newton", jac=True)
        return y + pytensor.graph.graph_replace(solution, {unknown: x[1]})

    def update_state(state):
        operations = [*select_operations(OPERATIONS, seed, 9), solve_equation]
        return generate_vectors(operations, [state], 3, rng)[-1]

    with pm.Model() as model:
        pm.Potential(
            "fit", build_scan(update_state, None, [pm.Normal("initial", shape=3)], n_steps=3)
        )
    CompiledModel(model, gradient=False, jit=jit).assert_matches_pymc(rtol=1e-7)


@pytest.mark.parametrize(("seed", "jit"), list_cases(2, 8))
def test_generated_long_vectors_match_pymc(seed, jit):
    """Each function of the data is compared with PyMC's own result, so a last bit matters."""
    rng, size = np.random.default_rng(seed), 120
    data, mode = rng.uniform(0.1, 3, size), "NUMBA" if jit else "FAST_COMPILE"
    with pm.Model() as model:
        x, shared = pm.Normal("x", shape=size), pm.Data("data", data)
        operations = select_operations(OPERATIONS + DYNAMIC_OPERATIONS, seed, 4)
        vectors = generate_vectors(operations, [x * shared, x], size, rng)
        pm.Potential("fit", sum(vectors) + pt.exp(x * shared))
        values = [function(shared) for function in (pt.log, pt.exp, pt.log1p, pt.gammaln)]
        bounds = pm.Data("bounds", np.array(pm.compile([], values, mode=mode)()))
        comparisons = [pt.eq, lambda a, b: a - b < 0, lambda a, b: pt.floor(a - b), pt.gt]
        for i, j in enumerate(rng.permutation(4)):
            pm.Potential(f"tie{i}", x * comparisons[j](values[i], bounds[i]))
    compiled = CompiledModel(model, jit=jit)
    assert compiled.has_gradient and list_vectorised_functions(compiled.ops)
    compiled.assert_matches_pymc(mode=mode)


@pytest.mark.parametrize("seed", mark_seeds(24, 120))
def test_generated_trace_lists_every_dependence(seed):
    rng, size = np.random.default_rng(seed), [3, 5, 20][seed % 3]
    inputs = [pt.tensor(name, shape=(size,)) for name in "xy"]
    operations = select_operations(OPERATIONS + DYNAMIC_OPERATIONS, seed, 12)
    outputs = generate_vectors(operations, inputs, size, rng)
    traces = trace_graph(outputs, {v: Trace.from_variable(v.name, (size,)) for v in inputs})
    mode = pytensor.Mode("py", "minimum_compile")
    function = pytensor.function(inputs, outputs, mode=mode, on_unused_input="ignore")
    change_count = 0
    for point in rng.normal(size=(3, 2, size)):
        before = function(*point)
        for row, index in np.ndindex(point.shape):
            moved = point.copy()
            moved[row, index] = rng.normal(0, 2)
            for output, old, new in zip(outputs, before, function(*moved), strict=True):
                layers = traces[output].sources.get(inputs[row].name, [])
                is_listed = layers is None or sum(layer == index for layer in layers) > 0
                assert np.all(is_listed | (old == new))
                change_count += (old != new).sum()
    assert change_count
