"""Unrolled scans and direct normal gradients match PyTensor's Python implementations."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.scan.op import Scan

from pymc_vb.density.normal_gradient import InverseFromFactor
from pymc_vb.density.scalar_loop import ScalarLoop
from tests.density.compiled_graphs import CompiledModel, build_scan, each_backend

Y = np.random.default_rng(0).normal(size=12)


def build_garch():
    pm.GARCH11("y", pm.HalfNormal("a"), pm.Beta("b", 2, 5), pm.Beta("c", 2, 5), 1.0, observed=Y)


def build_two_lags_with_check():
    rho, sd = pm.Normal("rho", shape=2), pm.Normal("sd", 1, 1)

    def update_state(y, older, old, rho, sd):
        mean = rho[0] * old + rho[1] * pt.tanh(older)
        return pt.where(y > 0, mean, y - mean), pm.logp(pm.StudentT.dist(4, mean, sigma=sd), y)

    start = {"initial": pm.Normal("start", shape=2), "taps": [-2, -1]}
    pm.Potential(
        "fit", build_scan(update_state, [pt.as_tensor(Y)], [start, None], [rho, sd])[1].sum()
    )


def build_hidden_markov():
    log_transition, means = pt.log(pm.Dirichlet("p", np.ones((3, 3)))), pm.Normal("means", shape=3)

    def update_state(y, before, log_transition, means):
        return pt.logsumexp(before[:, None] + log_transition, axis=0) - (y - means) ** 2 / 2

    pm.Potential(
        "fit",
        pt.logsumexp(
            build_scan(update_state, [pt.as_tensor(Y)], [pt.zeros(3)], [log_transition, means])[-1]
        ),
    )


def build_matrix_indexing():
    def update_state(count, x, a):
        moved = pt.inc_subtensor((a @ x)[[0, 0, 2]], x * count / 20)
        moved = pt.set_subtensor(moved[1], pt.maximum(x[::-1].cumsum()[1], x.max()))
        return pt.concatenate([pt.sin(moved[:2]), pt.diagonal(a @ a.T).mean()[None]])

    a, start = pm.Normal("a", shape=(3, 3)), pm.Normal("start", shape=3)
    path = build_scan(update_state, [pt.arange(12)], [start], [a], go_backwards=True)
    pm.Normal("y", path.sum(1), observed=Y)


def build_integer_state():
    def update_state(y, run, level, rate):
        return pt.where(y > 0, run + 1, 0), rate * level + run * y

    start = [pt.zeros((), "int64"), pm.Normal("start")]
    pm.Normal(
        "y", build_scan(update_state, [pt.as_tensor(Y)], start, [pm.Beta("r", 2, 2)])[1], observed=Y
    )


def build_dynamic_index():
    table = pm.Normal("table", shape=3)
    path = build_scan(lambda k, x, t: x / 2 + t[k], [pt.arange(12) % 3], [pt.zeros(())], [table])
    pm.Normal("y", path, observed=Y)


def build_covariance():
    distance = np.subtract.outer(Y[:4], Y[:4]) ** 2
    return pt.exp(-distance * pm.LogNormal("length")) + pm.LogNormal("noise") * np.eye(4)


def build_normal_vector():
    pm.MvNormal("x", pm.Normal("mean"), build_covariance())


def build_student_t_rows():
    pm.MvStudentT("y", pm.Gamma("nu", 5, 1), scale=build_covariance(), observed=Y.reshape(3, 4))


def build_asymmetric_covariance():
    pm.MvNormal(
        "y", np.zeros(4), build_covariance() * (3 - 2 * np.tri(4)), observed=Y.reshape(3, 4)
    )


@pytest.mark.full
@each_backend
@pytest.mark.parametrize(
    ("build", "expected_op"),
    [
        (build_garch, ScalarLoop),
        (build_two_lags_with_check, ScalarLoop),
        (build_hidden_markov, ScalarLoop),
        (build_matrix_indexing, ScalarLoop),
        (build_integer_state, ScalarLoop),
        (build_dynamic_index, Scan),
        (build_normal_vector, InverseFromFactor),
        (build_student_t_rows, InverseFromFactor),
        (build_asymmetric_covariance, InverseFromFactor),
    ],
)
def test_density_and_gradient_match_pymc(build, expected_op, jit):
    with pm.Model() as model:
        build()
    compiled = CompiledModel(model, jit=jit)
    assert set(map(type, compiled.ops)) & {ScalarLoop, Scan, InverseFromFactor} == {expected_op}
    assert compiled.has_gradient
    compiled.assert_matches_pymc(rtol=1e-12)


def test_failed_check_in_unrolled_scan_gives_zero_density():
    with pm.Model() as model:
        build_two_lags_with_check()
    assert CompiledModel(model, gradient=False).evaluate_logp(-np.ones(5))[0] == -np.inf
