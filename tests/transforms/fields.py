"""Latent fields with analytic gradients, as problems for the transport map."""

import numpy as np
from scipy import signal

from pymc_vb.core.structure import ModelStructure
from pymc_vb.core.target import Prior, Target
from pymc_vb.core.transform import TransformProblem


def create_field_problem(rng, evaluate_density, hyperparameter_count, shape):
    dimension = hyperparameter_count + np.prod(shape)
    structure = ModelStructure(dimension, shapes=((),) * hyperparameter_count + (shape,))
    prior = Prior(np.zeros(dimension), rng.normal(size=(8, dimension)), np.zeros((0, 2)), None)
    target = Target(None, None, structure, has_gradient=True, cost=1.0)
    return TransformProblem(target, prior, rng, prior.draws, evaluate_density, draw_cost=1e6)


def build_lattice_laplacian(side):
    differences = np.diff(np.eye(side), axis=0)
    line = differences.T @ differences
    return np.kron(line, np.eye(side)) + np.kron(np.eye(side), line)


def generate_penalised_lattice(rng, side=5):
    """A centred intrinsic field with a soft sum-to-zero constraint, and Poisson counts."""
    laplacian, counts = build_lattice_laplacian(side), rng.poisson(3, side**2)

    def evaluate_density(position):
        (log_sd, level), field = position[:2], position[2:]
        force, rate = np.exp(-2 * log_sd) * laplacian @ field, np.exp(level + field)
        logp = counts @ (level + field) - rate.sum() - 50 * field.sum() ** 2
        logp -= (field @ force + log_sd**2 + level**2) / 2 + (field.size - 1) * log_sd
        by_scale, by_level = field @ force - field.size + 1 - log_sd, (counts - rate).sum() - level
        return logp, np.r_[by_scale, by_level, counts - rate - force - 100 * field.sum()]

    return create_field_problem(rng, evaluate_density, 2, (side**2,))


def generate_autoregression(rng, length=24):
    """The innovations of an AR(1) path with an unknown coefficient, observed with noise."""
    observed = signal.lfilter([1], [1, -0.7], rng.normal(size=length)) + rng.normal(0, 0.3, length)

    def evaluate_density(position):
        coefficient, innovations = 1 / (1 + np.exp(-position[0])), position[1:]
        path = signal.lfilter([1], [1, -coefficient], innovations)
        residuals = (observed - path) / 0.3
        adjoints = signal.lfilter([1], [1, -coefficient], residuals[::-1] / 0.3)[::-1]
        by_logit = adjoints[1:] @ path[:-1] * coefficient * (1 - coefficient)
        logp = -(residuals @ residuals + position @ position) / 2
        return logp, np.r_[by_logit, adjoints] - position

    return create_field_problem(rng, evaluate_density, 1, (length,))
