"""Every registered factor agrees with its dense matrix, and a new one needs only a list entry."""

import pickle

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_vb as vb
from pymc_vb.adaptation import metric as metric_fit
from pymc_vb.core.metric import COVARIANCE, PRECISION, ROOT, CorrelationFactor, FactorProblem
from pymc_vb.core.structure import ModelStructure
from pymc_vb.metrics import FACTORS
from pymc_vb.metrics.low_rank import LowRankFactor
from tests.metrics.cholesky import CholeskyFactor
from tests.steps.running import compute_max_z_score, sample

DIMENSION = 6


def generate_problem(seed):
    covariance = stats.wishart.rvs(DIMENSION + 1, np.eye(DIMENSION), random_state=seed)
    positions = np.random.default_rng(seed).multivariate_normal(
        np.zeros(DIMENSION), covariance, 300
    )
    gradients = -np.linalg.solve(covariance, positions.T).T
    structure = ModelStructure(DIMENSION, shapes=((DIMENSION,),))
    return FactorProblem(structure, positions, gradients, eval_cost=100.0, budget=1e6)


@pytest.mark.parametrize("kind", [*FACTORS, CholeskyFactor])
@pytest.mark.parametrize("seed", range(3))
def test_factor_matches_its_dense_matrix(kind, seed):
    factor = pickle.loads(pickle.dumps(kind.fit_factor(generate_problem(seed))))
    identity = np.eye(DIMENSION)
    root = factor.multiply_rows(ROOT, identity).T
    inverse = np.linalg.inv(root)
    assert not np.allclose(root, identity)
    matrices = root, root.T, inverse, inverse.T, root @ root.T, inverse.T @ inverse
    for operation, expected in enumerate(matrices):
        for multiply_rows in (kind.multiply_rows, CorrelationFactor.multiply_rows):
            actual = multiply_rows(factor, operation, identity).T
            np.testing.assert_allclose(actual, expected, atol=1e-8)
    for operation in (COVARIANCE, PRECISION):
        np.testing.assert_allclose(factor.compute_diagonal(operation), np.diag(matrices[operation]))
    assert factor.log_determinant == pytest.approx(np.linalg.slogdet(root)[1])


class UnfittedFactor(LowRankFactor):
    @classmethod
    def fit_factor(cls, problem):
        return LowRankFactor(np.eye(DIMENSION)[:1], np.array([0.01]))


@pytest.mark.parametrize("step", [1, -1])
def test_fit_selects_the_factor_with_the_lowest_trajectory_cost(monkeypatch, step):
    monkeypatch.setattr(metric_fit, "FACTORS", [UnfittedFactor, CholeskyFactor][::step])
    metric = metric_fit.fit_metric(generate_problem(0), np.ones(DIMENSION), is_diagonal=False)
    assert isinstance(metric.factor, CholeskyFactor)


@pytest.mark.full
@pytest.mark.parametrize("step_type", [vb.TAHMC, vb.Langevin, vb.UMIDMetropolis])
def test_steps_are_exact_with_a_triangular_factor(monkeypatch, step_type):
    monkeypatch.setattr(metric_fit, "FACTORS", [CholeskyFactor])
    with pm.Model() as model:
        pm.Normal("y", 2 * pm.Normal("x"), 0.5)
        step = step_type()
    assert (
        compute_max_z_score(sample(step, model, 2000, chains=2), {"x": (0, 1), "y": (0, 4.25**0.5)})
        < 4.5
    )
