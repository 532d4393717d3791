"""Every registered transform has a consistent inverse, Jacobian and gradient."""

import pickle

import numpy as np
import pytest
from scipy import differentiate

from pymc_vb.core.structure import Family, ModelStructure
from pymc_vb.core.target import Prior, Target
from pymc_vb.core.transform import FORWARD, INVERSE, PULL_BACK, FitStage, TransformProblem
from pymc_vb.transforms import TRANSFORMS
from pymc_vb.transforms.location_scale import columns
from pymc_vb.transforms.location_scale.transform import LocationScaleTransform
from pymc_vb.transforms.softplus import SoftplusTransform
from tests.transforms.fields import generate_autoregression, generate_penalised_lattice

DIMENSION = 5
DRAW_COUNT = 400


def create_problem(rng, positions, evaluate_density, **structure):
    structure = ModelStructure(positions.shape[1], shapes=((),) * positions.shape[1], **structure)
    prior = Prior(positions[0], positions, np.zeros((0, 2)), None)
    target = Target(None, None, structure, has_gradient=True, cost=1.0)
    return TransformProblem(target, prior, rng, positions, evaluate_density)


def generate_truncated_normal(rng):
    signs = np.array([1, -1, 1, -1, 0])

    def evaluate_density(x):
        return (-x @ x / 2 if (signs * x >= 0).all() else -np.inf), -x

    positions = np.abs(rng.normal(size=(DRAW_COUNT, DIMENSION))) * np.where(signs, signs, 1)
    return create_problem(rng, positions, evaluate_density)


def generate_funnel(rng):
    def evaluate_density(x):
        z = x[1:] * np.exp(-x[0])
        gradient = np.r_[z @ z - z.size - x[0], -z * np.exp(-x[0])]
        return -(z @ z + x[0] ** 2) / 2 - z.size * x[0], gradient

    positions = rng.normal(size=(DRAW_COUNT, DIMENSION))
    positions[:, 1:] *= np.exp(positions[:, :1])
    family = Family(np.arange(1, DIMENSION), np.zeros((1, DIMENSION - 1), int))
    return create_problem(rng, positions, evaluate_density, families=(family,))


def generate_log_scales(rng):
    signs = np.array([1, -1, 1, -1, 1])

    def evaluate_density(x):
        scale = np.exp(signs * x)
        return (signs * x - (scale - 2) ** 2 / 2).sum(), signs * (1 - (scale - 2) * scale)

    positions = signs * np.log(np.abs(rng.normal(2, 1, (DRAW_COUNT, DIMENSION))))
    return create_problem(rng, positions, evaluate_density, bounded=np.arange(DIMENSION))


PROBLEMS = [
    generate_truncated_normal,
    generate_funnel,
    generate_log_scales,
    generate_penalised_lattice,
    generate_autoregression,
]


def compute_jacobian(function, x):
    def apply_to_columns(xs):
        return np.apply_along_axis(function, 0, xs)

    return differentiate.jacobian(apply_to_columns, x, initial_step=0.05).df


def check_transform_contract(transform, rng, dimension=DIMENSION):
    def apply_operation(operation, values, gradient=None):
        values = np.array(values)
        gradient = np.zeros(values.size) if gradient is None else gradient
        return values, transform.compiled_function(transform, operation, values, gradient)

    def compute_logp(z):
        x, log_jacobian = apply_operation(FORWARD, z)
        return np.array([np.sin(x).sum() + log_jacobian])

    z = rng.normal(size=dimension)
    jacobian = compute_jacobian(lambda z: apply_operation(FORWARD, z)[0], z)
    expected_gradient = compute_jacobian(compute_logp, z)[0]
    x, log_jacobian = apply_operation(FORWARD, z)
    apply_operation(PULL_BACK, x, gradient := np.cos(x))
    np.testing.assert_allclose(gradient, expected_gradient, rtol=1e-5, atol=1e-6)
    assert log_jacobian == pytest.approx(np.linalg.slogdet(jacobian)[1], abs=1e-5)
    np.testing.assert_allclose(apply_operation(INVERSE, x)[0], z, atol=1e-8)
    np.testing.assert_array_equal(np.flatnonzero(x != z), np.sort(transform.indices))
    if transform.stage == FitStage.AFTER_PILOT:
        np.testing.assert_allclose(jacobian, np.diag(np.abs(np.diag(jacobian))), atol=1e-7)


@pytest.mark.parametrize("kind", TRANSFORMS)
@pytest.mark.parametrize("seed", range(3))
def test_fitted_transform_is_consistent(kind, seed):
    rng = np.random.default_rng(seed)
    problems = [generate(rng) for generate in PROBLEMS]
    fits = [(fit, p.positions.shape[1]) for p in problems if (fit := kind.fit_transform(p))]
    assert fits, f"Add a problem to PROBLEMS that {kind.__name__} applies to."
    for transform, dimension in fits:
        check_transform_contract(pickle.loads(pickle.dumps(transform)), rng, dimension)


@pytest.mark.parametrize("seed", range(4))
def test_location_scale_is_consistent_with_every_coefficient_in_use(seed):
    rng = np.random.default_rng(seed)
    coefficients = rng.uniform(0.1, 0.6, (2, columns.COEFFICIENT_COUNT))
    signed = coefficients[:, columns.LINEAR :]
    signed *= rng.choice([-1, 1], signed.shape)
    coefficients[0, columns.HAS_FACTOR] = 0
    members = np.array([[3, 2, 0, 1, 2], [4, 3, 3, 2, 1]])
    check_transform_contract(LocationScaleTransform(members, coefficients), rng)


def test_wrong_log_jacobian_fails_the_contract():
    transform = SoftplusTransform(np.array([1]), np.array([0.3]), np.array([0.5]))
    apply_operation = transform.compiled_function
    transform.compiled_function = lambda *arguments: 1.01 * apply_operation(*arguments)
    with pytest.raises(AssertionError):
        check_transform_contract(transform, np.random.default_rng(0))


def test_funnel_is_fitted_exactly():
    problem = generate_funnel(np.random.default_rng(0))
    transform = LocationScaleTransform.fit_transform(problem)
    gradients = transform.pull_back_gradients(problem.positions, problem.gradients)
    assert transform.is_exact
    np.testing.assert_allclose(gradients[:, 0], -problem.positions[:, 0], atol=0.01)


@pytest.mark.parametrize("rate", [1.0, -1.0, 0.5])
def test_softplus_selects_only_the_coordinate_with_growing_curvature(rate):
    rng = np.random.default_rng(0)
    positions, gradients = rng.normal(size=(2, DRAW_COUNT, 30))
    gradients *= 20
    gradients[:, 7] *= np.exp(rate * positions[:, 7])
    problem = create_problem(rng, positions, None, bounded=np.arange(30))
    problem.gradients = gradients
    transform = SoftplusTransform.fit_transform(problem)
    assert transform.indices.tolist() == [7] and transform.rates[0] == rate
    assert transform.knees[0] == pytest.approx(-np.log(20 * 2**0.5) / rate, abs=0.3)
