"""The parts of the transport map, against dense linear algebra."""

import numpy as np
import pytest
from scipy import sparse, special

from pymc_vb.core.transform import FORWARD, INVERSE
from pymc_vb.transforms.latent_field.factor import FactorPlanner, factorise_entries
from pymc_vb.transforms.latent_field.field import Field
from pymc_vb.transforms.latent_field.regression import Design, evaluate_regression, fit_regression
from pymc_vb.transforms.latent_field.sparsity import find_pattern
from pymc_vb.transforms.latent_field.transform import LatentFieldTransform
from tests.transforms.fields import (
    build_lattice_laplacian,
    create_field_problem,
    generate_autoregression,
    generate_penalised_lattice,
)


def generate_sparse_precision(rng, size, density):
    weights = sparse.random_array((size, size), density=density, rng=rng).toarray()
    weights = np.tril(weights + (weights > 0), -1) * rng.choice([-1, 1], weights.shape)
    units = 10 ** rng.uniform(-2, 2, size)
    matrix = weights + weights.T
    return (matrix + np.diag(np.abs(matrix).sum(1) + 0.1)) * np.outer(units, units)


def create_normal_field(rng, precision):
    def evaluate_density(position):
        return -position @ precision @ position / 2, -precision @ position

    problem = create_field_problem(rng, evaluate_density, 0, (len(precision),))
    return Field(problem, problem.prior.origin, np.diag(precision) ** -0.5)


@pytest.mark.parametrize("seed", range(4))
def test_pattern_and_factor_reproduce_a_random_sparse_precision(seed):
    rng = np.random.default_rng(seed)
    precision = generate_sparse_precision(rng, rng.integers(30, 200), 0.015)
    field, vector = create_normal_field(rng, precision), rng.normal(size=len(precision))
    pattern = find_pattern(field)
    np.testing.assert_array_equal(pattern.matrix.toarray(), precision != 0)
    entries = pattern.compute_entries(field)
    np.testing.assert_allclose(entries, precision[*pattern.pairs], rtol=1e-8)
    factor = FactorPlanner(pattern.pairs, entries).build_factor(0)
    assert factorise_entries(factor, entries)
    np.testing.assert_allclose(factor.multiply_vector(vector), precision @ vector, rtol=1e-6)
    np.testing.assert_allclose(factor.solve_system(precision @ vector), vector, rtol=1e-5)
    assert np.log(factor.pivots).sum() == pytest.approx(np.linalg.slogdet(precision)[1])
    assert not factorise_entries(factor, -entries)


def test_pattern_of_a_lattice_is_found_in_any_order():
    rng = np.random.default_rng(0)
    order = rng.permutation(900)
    precision = (build_lattice_laplacian(30) + np.eye(900))[np.ix_(order, order)]
    pattern = find_pattern(create_normal_field(rng, precision))
    np.testing.assert_array_equal(pattern.matrix.toarray(), precision != 0)


def test_dense_precision_has_no_pattern():
    rng = np.random.default_rng(0)
    assert find_pattern(create_normal_field(rng, generate_sparse_precision(rng, 80, 0.9))) is None


@pytest.mark.parametrize("seed", range(3))
def test_regression_extrapolates_an_autoregressive_precision(seed):
    def compute_entries(logit, log_sd):
        coefficient, precision = 2 * special.expit(logit) - 1, np.exp(-2 * log_sd)
        return np.array([(1 + coefficient**2) * precision + 0.5, -coefficient * precision])

    points = np.random.default_rng(seed).normal([1, -2], 1, (60, 2))
    design = Design(np.arange(2), np.array([1.0, -2.0]), np.ones(2), points)
    regression = fit_regression(design, compute_entries(*points.T).T, np.ones(60), np.full(2, 1e3))
    evaluate_regression(regression, np.array([6.0, -9.0]))
    np.testing.assert_allclose(regression.outputs, compute_entries(6, -9), rtol=1e-5)


@pytest.mark.parametrize(
    ("generate", "tolerance"), [(generate_autoregression, 0.02), (generate_penalised_lattice, 0.4)]
)
def test_map_standardises_the_conditional_distribution(generate, tolerance):
    problem = generate(np.random.default_rng(0))
    transform = LatentFieldTransform.fit_transform(problem)
    centre, size = transform.typical_position.copy(), transform.indices.size
    centre[transform.parent_indices] += transform.precision.sd
    centre[transform.indices] = 0
    positions = centre + np.pad(np.eye(size + 1, size) / 100, [(0, 0), (centre.size - size, 0)])
    for position in positions:
        transform.compiled_function(transform, FORWARD, position, position)
    gradients = np.array([problem.evaluate_density(position)[1] for position in positions])
    gradients = transform.pull_back_gradients(positions, gradients)[:, transform.indices]
    assert np.abs(gradients[-1]).max() < tolerance
    curvatures = np.linalg.eigvals((gradients[-1] - gradients[:-1]) * 100).real
    assert np.abs(np.log(curvatures)).max() < 2 * tolerance


@pytest.mark.parametrize("log_sd", [-12.0, 12.0])
def test_map_is_invertible_far_from_its_fit(log_sd):
    rng = np.random.default_rng(0)
    transform = LatentFieldTransform.fit_transform(generate_penalised_lattice(rng))
    expected = np.r_[log_sd, -log_sd, rng.normal(size=transform.indices.size)]
    position = expected.copy()
    for operation in (FORWARD, INVERSE):
        transform.compiled_function(transform, operation, position, position)
    np.testing.assert_allclose(position, expected, atol=1e-3)
