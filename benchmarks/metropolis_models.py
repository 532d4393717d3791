"""Posteriors of 2 to 50 dimensions for gradient-free samplers, each with its exact moments."""

from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Apply, Op
from scipy import special, stats


class ReferenceModel(NamedTuple):
    """A model, with the posterior mean and standard deviation of some of its variables."""

    model: pm.Model
    moments: dict[str, tuple[np.ndarray, np.ndarray]]


def _compute_moments(values: np.ndarray, log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    weights = special.softmax(log_weights)
    mean = weights @ values
    return mean, np.sqrt(weights @ (values - mean) ** 2)


def build_banana(rng: np.random.Generator) -> ReferenceModel:
    """Build a curved ridge in 2 dimensions."""
    curvature = rng.uniform(0.8, 1.2)
    with pm.Model() as model:
        pm.Normal("y", curvature * pm.Normal("x") ** 2, 0.5)
    return ReferenceModel(model, {"x": (0, 1), "y": (curvature, np.sqrt(2 * curvature**2 + 0.25))})


class EpidemicOp(Op):
    """Daily log prevalence in an SIR epidemic, integrated in plain Python, with no gradient."""

    __props__ = ()

    def make_node(self, rates: pt.TensorVariable) -> Apply:
        return Apply(self, [pt.as_tensor(rates)], [pt.tensor(shape=(30,))])

    def perform(self, node: Apply, inputs: list, outputs: list) -> None:
        outputs[0][0] = _simulate_epidemic(*np.exp(inputs[0].clip(-12, 1)).tolist())


def _simulate_epidemic(contact: float, recovery: float, infected: float) -> np.ndarray:
    susceptible, prevalence = 1.0, []
    for _ in range(30):
        for _ in range(10):
            cases = susceptible * (1 - 1 / (1 + 0.1 * contact * infected))
            susceptible = susceptible - cases
            infected = (infected + cases) / (1 + 0.1 * recovery)
        prevalence.append(infected)
    return np.log(prevalence)


def build_black_box(rng: np.random.Generator) -> ReferenceModel:
    """Build 3 log rates of an epidemic whose solver is a Python Op. Moments are by quadrature."""
    truth, prior = np.log([0.6, 0.2, 0.002]), np.array([-1.0, -2.0, -5.0])
    data = rng.normal(_simulate_epidemic(*np.exp(truth)), 0.2)
    with pm.Model() as model:
        pm.Normal("cases", EpidemicOp()(pm.Normal("rates", prior, 1)), 0.2, observed=data)
    axes = [np.linspace(-width, width, 61) for width in (0.2, 0.3, 0.7)]
    grid = truth + np.stack(np.meshgrid(*axes), -1).reshape(-1, 3)
    chi_square = ((_simulate_epidemic(*np.exp(grid).T).T - data) ** 2).sum(1) / 0.2**2
    return ReferenceModel(
        model, {"rates": _compute_moments(grid, -0.5 * (chi_square + ((grid - prior) ** 2).sum(1)))}
    )


def build_regression(rng: np.random.Generator) -> ReferenceModel:
    """Build 5 coefficients of uncentred predictors and a noise scale, from 200 rows."""
    n, k = 200, 5
    design = np.column_stack([np.ones(n), rng.normal(3, 1, (n, k - 1)) * [0.1, 1, 10, 100]])
    y = rng.normal(design @ rng.normal(size=k), 2)
    with pm.Model() as model:
        sigma = pm.math.exp(pm.Flat("log_sigma"))
        pm.Normal("y", design @ pm.Flat("beta", shape=k), sigma, observed=y)
    beta, (residual,), *_ = np.linalg.lstsq(design, y)
    sd = np.sqrt(np.diag(np.linalg.inv(design.T @ design)) * residual / (n - k - 2))
    log_sigma = (
        (np.log(residual / 2) - special.digamma((n - k) / 2)) / 2,
        np.sqrt(special.polygamma(1, (n - k) / 2)) / 2,
    )
    return ReferenceModel(model, {"beta": (beta, sd), "log_sigma": log_sigma})


def build_hierarchy(rng: np.random.Generator) -> ReferenceModel:
    """Build 8 non-centred group means with their mean and scale. Moments are by quadrature."""
    error = rng.uniform(9, 18, 8)
    y = rng.normal(rng.normal(5, 5, 8), error)
    with pm.Model() as model:
        mu, tau = pm.Normal("mu", 0, 5), pm.HalfNormal("tau", 10)
        pm.Normal("y", mu + tau * pm.Normal("z", shape=8), error, observed=y)
    axes = np.linspace(-25, 25, 201), np.arange(0.05, 60, 0.1)
    mus, taus = (axis.ravel() for axis in np.meshgrid(*axes))
    logp = stats.norm.logpdf(y, mus[:, None], np.hypot(taus[:, None], error)).sum(1)
    logp -= 0.5 * ((mus / 5) ** 2 + (taus / 10) ** 2)
    return ReferenceModel(
        model, {"mu": _compute_moments(mus, logp), "tau": _compute_moments(taus, logp)}
    )


def build_sparse_counts(rng: np.random.Generator) -> ReferenceModel:
    """Build 20 independent, skewed Poisson rates, which suit coordinate-wise samplers."""
    counts = rng.poisson(rng.gamma(2, 1, 20))
    with pm.Model() as model:
        pm.Poisson("counts", pm.Gamma("rate", 2, 1, shape=20), observed=counts)
    return ReferenceModel(model, {"rate": ((2 + counts) / 2, np.sqrt(2 + counts) / 2)})


def build_heavy_tails(rng: np.random.Generator) -> ReferenceModel:
    """Build 30 independent Student-t variables with `nu=5`, scaled over two decades."""
    scale = 10 ** rng.uniform(-1, 1, 30)
    centre = scale * rng.normal(size=30)
    with pm.Model() as model:
        pm.StudentT("x", nu=5, mu=centre, sigma=scale)
    return ReferenceModel(model, {"x": (centre, scale * np.sqrt(5 / 3))})


def build_correlated(rng: np.random.Generator) -> ReferenceModel:
    """Build a normal in 50 dimensions, with a dense covariance of condition number 100."""
    rotation = stats.ortho_group.rvs(50, random_state=rng)
    variances, mean = np.geomspace(0.1, 10, 50), rng.normal(0, 3, 50)
    with pm.Model() as model:
        whitened = (rotation / np.sqrt(variances)).T @ (pm.Flat("x", shape=50) - mean)
        pm.Potential("density", -0.5 * (whitened**2).sum())
    return ReferenceModel(model, {"x": (mean, np.sqrt(rotation**2 @ variances))})


MODELS = (
    build_banana,
    build_black_box,
    build_regression,
    build_hierarchy,
    build_sparse_counts,
    build_heavy_tails,
    build_correlated,
)
