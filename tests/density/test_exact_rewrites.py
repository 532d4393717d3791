"""Each graph rewrite keeps the exact log density of a model at the edge of its assumptions."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.scan.op import Scan
from pytensor.tensor.optimize import root_scalar
from scipy import linalg, optimize, special, stats

from pymc_vb.density.matrix_exponential import StableExpm
from pymc_vb.density.rewriting import optimise_graph, stabilise_graph
from pymc_vb.density.scalar_loop import ScalarLoop
from tests.density.compiled_graphs import (
    CompiledModel,
    build_scan,
    each_backend,
    list_vectorised_functions,
)

COUNTS = np.array([2, 3, 4, 3, 1, 5])
LOG_SIZES = [-5.0, 1.0, 11.0, 12.0, 22.0, 30.0, 45.0, 150.0]
UP = np.array([[-1.0, 1, 0], [0, -1, 1], [0, 0, 0]])
DOWN = UP[::-1, ::-1]
TRANSITION_COUNTS = np.array([[30, 33, 37], [22, 31, 47], [20, 29, 51]])


def assert_matches(model, compute_logp, positions, jit, gradient=True, tolerance=1e-6):
    """Compare with `compute_logp` and its central differences, and return the compiled model."""
    compiled = CompiledModel(model, gradient, jit)
    for position in positions:
        logp, actual_gradient = compiled.evaluate_logp(position)
        assert logp == pytest.approx(compute_logp(position), abs=tolerance, rel=1e-12)
        for actual, step in zip(actual_gradient, 1e-5 * np.eye(np.size(position)), strict=True):
            step = step.reshape(np.shape(position))
            expected = (compute_logp(position + step) - compute_logp(position - step)) / 2e-5
            assert not gradient or actual == pytest.approx(expected, rel=1e-5, abs=1e-6)
    return compiled


@each_backend
def test_unrolled_join_treats_integer_input_as_data(jit):
    def update_state(state, rate, library=pt):
        return library.tanh(rate * library.concatenate([[1], state[:-1]]) + 0.5 * state)

    def compute_logp(rate):
        states = [initial]
        for _ in range(20):
            states.append(update_state(states[-1], rate, np))
        return stats.norm.logpdf(rate) + stats.norm.logpdf(0.5, np.array(states)[1:, 0], 0.1).sum()

    initial = np.array([0.5, 0.2, 0.1])
    with pm.Model() as model:
        states = build_scan(update_state, None, [pt.as_tensor(initial)], [pm.Normal("rate")], 20)
        pm.Normal("y", states[:, 0], 0.1, observed=np.full(20, 0.5))
    compiled = assert_matches(model, compute_logp, [-0.4, 0.3], jit)
    assert ScalarLoop in map(type, compiled.ops)


@each_backend
def test_root_finder_in_scan_is_not_inlined(jit):
    def solve_step(state, rate):
        unknown = pt.dscalar("unknown")
        residual = unknown + 0.1 * rate * unknown**3 - state
        solution, _ = root_scalar(residual, unknown, method="newton", jac=True)
        return pytensor.graph.graph_replace(solution, {unknown: state})

    def compute_logp(log_rate):
        states = [2.0]
        for _ in observed:
            states.append(
                optimize.brentq(lambda x: x + 0.1 * np.exp(log_rate) * x**3 - states[-1], 0, 2)
            )
        return stats.norm.logpdf(log_rate) + stats.norm.logpdf(observed, states[1:], 0.1).sum()

    observed = [1.59, 1.35, 1.18, 1.06]
    with pm.Model() as model:
        rate = pt.exp(pm.Normal("log_rate"))
        states = build_scan(solve_step, None, [pt.as_tensor(np.float64(2))], [rate], 4)
        pm.Normal("y", states, 0.1, observed=observed)
    compiled = assert_matches(model, compute_logp, [-0.4, 0.3], jit, gradient=False)
    assert Scan in map(type, compiled.ops)


def test_unrolled_scan_raises_for_short_sequence():
    with pm.Model() as model:
        step_count, values = pm.Data("step_count", np.array([3])), pm.Normal("values", shape=3)
        path = build_scan(
            lambda x, total: total / 2 + x, [values], [pt.zeros(())], None, step_count[0]
        )
        pm.Potential("fit", path[-1])
    compiled = CompiledModel(model, gradient=False)
    assert ScalarLoop in map(type, compiled.ops)
    expected = 1.75 + 3 * stats.norm.logpdf(1)
    assert compiled.evaluate_logp(np.ones(3))[0] == pytest.approx(expected)
    model.set_data("step_count", np.array([4]))
    with pytest.raises(ValueError, match="n_steps"):
        compiled.evaluate_logp(np.ones(3))


@each_backend
def test_censoring_at_log_of_detection_limits(jit):
    rng = np.random.default_rng(0)
    limits = rng.integers(1, 101, 400) / 10
    values = np.maximum(rng.lognormal(1.5, 1, 400), limits)
    with pm.Model() as model:
        lower = pt.log(pm.Data("limits", limits))
        pm.Censored("y", pm.Normal.dist(pm.Normal("mu")), lower, None, observed=np.log(values))

    def compute_logp(mu):
        residual = np.log(values) - mu
        terms = np.where(values > limits, stats.norm.logpdf(residual), special.log_ndtr(residual))
        return terms.sum() + stats.norm.logpdf(mu)

    assert_matches(model, compute_logp, [0.5, 1.5], jit, tolerance=1e-4)


def count_vectorised(inputs, output):
    return len(
        list_vectorised_functions([n.op for n in optimise_graph(inputs, [output]).apply_nodes])
    )


def compare_in_scan(x, bound):
    return build_scan(lambda a, b, total: total + (a > b), [x, bound], [pt.zeros(())])[-1]


@pytest.mark.parametrize(
    "consume",
    [
        pt.eq, pt.lt, compare_in_scan, lambda x, b: pt.where(x - b > 0, x, 0),
        lambda x, b: pt.where(x - b, 1, x), lambda x, b: pt.sign(x - b), lambda x, b: x % b,
        lambda x, b: pt.floor(x * b), lambda x, b: b[x.astype("int64")], lambda x, b: x.argmax(),
        lambda x, b: pt.sort(x) * b, lambda x, b: pt.searchsorted(b, x),
        lambda x, b: x.cumsum() >= b,
        lambda x, b: pytensor.OpFromGraph([u := x.type()], [pt.ceil(u)], inline=False)(x),
    ],
)  # fmt: skip
def test_input_of_discontinuous_op_is_not_vectorised(consume):
    x, bound, unrelated = inputs = [pt.tensor(shape=(200,)) for _ in range(3)]
    output = consume(pt.log(x), bound).sum() + pt.exp(unrelated).sum()
    assert count_vectorised(inputs, output) == 1


@pytest.mark.parametrize(
    ("make_distribution", "min_count"),
    [
        (lambda x, a: pm.NegativeBinomial.dist(mu=pt.exp(x), alpha=a), 4),
        (lambda x, a: pm.Weibull.dist(a, pt.exp(x)), 3),
        (lambda x, a: pm.Bernoulli.dist(logit_p=x), 2),
        (lambda x, a: pm.Poisson.dist(pt.exp(x) + pt.exp(a)), 2),
    ],
)
def test_common_likelihoods_are_vectorised(make_distribution, min_count):
    inputs = [pt.tensor(shape=(200,)), pt.dscalar()]
    logp = pm.logp(make_distribution(*inputs), np.arange(200) % 2).sum()
    assert count_vectorised(inputs, *stabilise_graph([logp], inputs)) >= min_count


def compute_log_rising(x, counts):
    """Return log Γ(x + count) − log Γ(x) as a sum of logarithms."""
    return np.array([np.log(x + np.arange(count)).sum() for count in np.atleast_1d(counts)])


def compute_negative_binomial(size):
    terms = compute_log_rising(size, COUNTS) - special.gammaln(COUNTS + 1)
    return (terms + COUNTS * np.log(3 / (3 + size)) - size * np.log1p(3 / size)).sum()


def compute_beta_binomial(size):
    terms = compute_log_rising(size, COUNTS) + compute_log_rising(size, 6 - COUNTS)
    return (terms - compute_log_rising(2 * size, 6) + np.log(special.comb(6, COUNTS))).sum()


def compute_student_t(nu):
    constant = np.log(special.poch(nu / 2, 0.5) / np.sqrt(nu * np.pi))
    return (constant - (nu + 1) / 2 * np.log1p(COUNTS**2 / nu)).sum()


@pytest.mark.parametrize(
    ("make_distribution", "observed", "compute_likelihood"),
    [
        (
            lambda a: pm.NegativeBinomial.dist(mu=3, alpha=a, size=6),
            COUNTS,
            compute_negative_binomial,
        ),
        (lambda a: pm.BetaBinomial.dist(a, a, 6, size=6), COUNTS, compute_beta_binomial),
        (lambda a: pm.StudentT.dist(a, size=6), COUNTS * 1.0, compute_student_t),
        (
            lambda a: pm.DirichletMultinomial.dist(6, a * np.ones(2), size=6),
            np.c_[COUNTS, 6 - COUNTS],
            compute_beta_binomial,
        ),
    ],
    ids=["negative_binomial", "beta_binomial", "student_t", "dirichlet_multinomial"],
)
@each_backend
def test_log_gamma_difference_is_accurate(make_distribution, observed, compute_likelihood, jit):
    with pm.Model() as model:
        model.register_rv(make_distribution(pt.exp(pm.Flat("log_size"))), "y", observed=observed)
    assert_matches(model, lambda x: compute_likelihood(np.exp(x)), LOG_SIZES, jit)


def test_stabilised_graph_compiles_without_other_rewrites():
    nu = pt.dscalar()
    (logp,) = stabilise_graph([pm.logp(pm.StudentT.dist(nu), 1.0)], [nu])
    assert pm.compile([nu], logp, mode="NUMBA")(1e30) == pytest.approx(stats.norm.logpdf(1))


def test_unpaired_log_gamma_rejects_only_in_selected_branch():
    with pm.Model() as model:
        x, selector = pm.Flat("x"), pm.Flat("selector")
        pm.Potential("fit", pt.where(selector > 0, pt.gammaln(x) - x * pt.log(x) + x, -1.0))
    compiled = CompiledModel(model, gradient=False, jit=False)
    assert compiled.evaluate_logp([1e20, -1])[0] == -1 and np.isnan(
        compiled.evaluate_logp([1e20, 1])[0]
    )


def compute_transition_matrix(log_rates):
    """Return exp(Q) from the symmetric form of Q, with its zero eigenvalue exact."""
    up, down = np.exp(log_rates)
    tilt = (up / down) ** (np.subtract.outer(np.arange(3), np.arange(3)) / 2)
    values, vectors = np.linalg.eigh((up * UP + down * DOWN) * tilt)
    return (vectors * np.exp([*values[:-1], 0])) @ vectors.T / tilt


def exponentiate_columns(generator):
    return pt.linalg.expm(pt.stack([generator.T, generator]))[0].T


def exponentiate_in_scan(generator):
    return build_scan(lambda t, q: pt.linalg.expm(t * q), [pt.arange(2.0)], None, [generator])[1]


@pytest.mark.parametrize(
    ("exponentiate", "jit"),
    [
        (pt.linalg.expm, False),
        (exponentiate_columns, False),
        pytest.param(exponentiate_in_scan, True, marks=pytest.mark.full),
    ],
)
def test_exponential_of_generator_is_accurate(exponentiate, jit):
    with pm.Model() as model:
        up, down = pt.exp(pm.Flat("log_rates", shape=2))
        pm.Potential("fit", TRANSITION_COUNTS * pt.log(exponentiate(up * UP + down * DOWN)))
    assert_matches(
        model,
        lambda x: (TRANSITION_COUNTS * np.log(compute_transition_matrix(x))).sum(),
        [np.array([level + 0.3, level]) for level in (-1, 1, 8, 15, 30, 45, 200)],
        jit,
    )


def test_exponential_of_generator_with_exit_keeps_slow_rate():
    """Two states that exchange at a rate of 2⁴⁰ act as one state with half the exit rate."""
    generator = 2.0**40 * np.array([[-1, 1], [1, -1]]) - np.diag([1.0, 0])
    matrix = pt.dmatrix()
    result = StableExpm(1)(matrix)
    function = pytensor.function([matrix], [result, pt.grad(result.sum(), matrix)], "FAST_COMPILE")
    value, gradient = function(generator)
    np.testing.assert_allclose(value, np.exp(-0.5) / 2, rtol=1e-11)
    assert gradient[0, 0] == pytest.approx(np.exp(-0.5))
    np.testing.assert_allclose(function(-generator / 2**40)[0], linalg.expm(-generator / 2**40))
