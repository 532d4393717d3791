"""Black-box likelihoods with no graph or gradient, as substitutes for slow simulators."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Apply, Op
from scipy import integrate, special, stats

from benchmarks.datasets import DATA_DIRECTORY
from benchmarks.targets.target import Target, compute_weighted_moments, sample_importance


class _BlackBoxOp(Op):
    """A function of a vector. Unlike `pytensor.wrap_py`, it can serialise a closure."""

    itypes, otypes = (pt.dvector,), (pt.dscalar,)

    def __init__(self, function: Callable[[np.ndarray], np.ndarray]) -> None:
        self.function = function

    def perform(self, node: Apply, inputs: list[np.ndarray], outputs: list[list[Any]]) -> None:
        outputs[0][0] = self.function(inputs[0])


@dataclass
class Simulator:
    """A log likelihood that counts its `calls`, under a uniform prior or a normal one.

    `prior_a` and `prior_b` are the prior's bounds or, if it is `normal`, its mean and sd.
    """

    function: Callable[[np.ndarray], float]
    prior_a: np.ndarray
    prior_b: np.ndarray
    normal: bool = False
    initval: np.ndarray | None = None
    calls: int = 0

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Return the log likelihood."""
        self.calls += 1
        with np.errstate(all="ignore"):
            return np.array(self.function(x), float)

    def build_model(self) -> pm.Model:
        """Build the model in the vector `x`."""
        with pm.Model() as model:
            prior = pm.Normal if self.normal else pm.Uniform
            x = prior("x", self.prior_a, self.prior_b, initval=self.initval)
            pm.Potential("likelihood", _BlackBoxOp(self)(x))
        return model

    def build_priors(self) -> list:
        """Return each parameter's prior, as a SciPy distribution."""
        pairs = zip(self.prior_a, self.prior_b, strict=True)
        return [stats.norm(a, b) if self.normal else stats.uniform(a, b - a) for a, b in pairs]


def build_mrna() -> tuple[Simulator, Target]:
    """Build mRNA transfection on real data, with symmetric rates. The evidence is by nautilus."""
    t, y = np.loadtxt(DATA_DIRECTORY / "mrna.csv", delimiter=",", skiprows=1, unpack=True)

    def compute_log_likelihood(x: np.ndarray) -> float:
        start, gain, a, b, sd = 10**x
        age = np.maximum(t - start, 0)
        residuals = (y - gain * (np.exp(-a * age) - np.exp(-b * age)) / (b - a)) / sd
        return -0.5 * residuals @ residuals - y.size * np.log(sd * np.sqrt(2 * np.pi))

    low, high = np.array([-2.0, -5, -5, -5, -2]), np.array([1.0, 5, 5, 5, 2])
    simulator = Simulator(
        compute_log_likelihood, low, high, initval=np.array([-0.5, 0, -0.5, 0, 0])
    )
    classify_order = lambda draws: 1 * (draws["x"][..., 2] > draws["x"][..., 3])  # noqa: E731
    return simulator, Target(simulator.build_model(), {}, classify_order, np.full(2, 0.5), 10.15)


def build_bananas(pair_count: int = 5) -> tuple[Simulator, Target]:
    """Build independent Rosenbrock pairs, as in pocoMC's first example."""

    def compute_log_density(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return -10 * (a**2 - b) ** 2 - (a - 1) ** 2

    ones = np.ones(2 * pair_count)
    simulator = Simulator(
        lambda x: compute_log_density(x[::2], x[1::2]).sum(), 0 * ones, 3 * ones, normal=True
    )
    grid = np.mgrid[-3:4.5:0.01, -2:16:0.01].reshape(2, -1)
    log_mass = compute_log_density(*grid) + stats.norm.logpdf(grid, 0, 3).sum(0) + 2 * np.log(0.01)
    moments = np.tile(compute_weighted_moments(grid.T, special.softmax(log_mass)), pair_count)
    evidence = pair_count * special.logsumexp(log_mass)
    return simulator, Target(simulator.build_model(), {"x": tuple(moments)}, log_evidence=evidence)


def build_log_gamma(dimension: int = 10) -> tuple[Simulator, Target]:
    """Build four equal modes with skewed tails on the unit cube, a nested sampling benchmark."""
    skewed = (np.arange(dimension) < 1 + dimension // 2) & (np.arange(dimension) != 1)

    def compute_log_likelihood(x: np.ndarray) -> float:
        z = 30 * (x - np.array([[1 / 3], [2 / 3]]))
        terms = np.where(skewed, z - np.exp(z), -(z**2) / 2 - np.log(2 * np.pi) / 2) + np.log(30)
        return (np.logaddexp(*terms[:, :2]) - np.log(2)).sum() + terms[1, 2:].sum()

    simulator = Simulator(compute_log_likelihood, np.zeros(dimension), np.ones(dimension))
    classify_quadrant = lambda draws: (draws["x"][..., :2] > 0.45) @ np.array([1, 2])  # noqa: E731
    return simulator, Target(simulator.build_model(), {}, classify_quadrant, np.full(4, 0.25), 0.0)


def build_spectrum() -> tuple[Simulator, Target]:
    """Build the heights, positions and widths of six spectral lines on a linear background."""
    rng, grid = np.random.default_rng(0), np.linspace(0, 7, 140)
    mean = np.concatenate([np.zeros(6), np.arange(1.0, 7), np.full(6, -1.5), [0, 0]])
    sd = np.repeat([0.5, 0.15, 0.3, 1.0], [6, 6, 6, 2])

    def compute_curve(x: np.ndarray) -> np.ndarray:
        heights, positions, widths = (x[..., i : i + 6, None] for i in (0, 6, 12))
        lines = np.exp(heights) / (1 + ((grid - positions) / np.exp(widths)) ** 2)
        return lines.sum(-2) + x[..., 18:19] + x[..., 19:] * grid / 7

    truth = mean + 0.7 * sd * rng.standard_normal(20)
    y = compute_curve(truth) + 0.08 * rng.standard_normal(grid.size)

    def compute_log_likelihood(x: np.ndarray) -> np.ndarray:
        return -0.5 * (((y - compute_curve(x)) / 0.08) ** 2).sum(-1)

    simulator = Simulator(compute_log_likelihood, mean, sd, normal=True)
    return simulator, _build_target_by_importance(simulator, compute_log_likelihood, truth)


def build_outbreak() -> tuple[Simulator, Target]:
    """Build an epidemic by SciPy's ODE solver, which gives NaN above a growth rate.

    The NaN region holds half of the prior's mass, and overlaps the likelihood's bulk.
    """
    days, max_growth_rate = np.arange(1.0, 15), 1.27

    def compute_derivative(
        state: np.ndarray, _: float, beta: float, gamma: float
    ) -> list[np.ndarray]:
        return [-beta * state[0] * state[1], (beta * state[0] - gamma) * state[1]]

    def simulate_infected(x: np.ndarray) -> np.ndarray:
        beta, gamma, initial_infected, scale = np.exp(x)
        return (
            scale
            * integrate.odeint(
                compute_derivative, [1, initial_infected], [0, *days], (beta, gamma)
            )[1:, 1]
        )

    truth = np.log([1.7, 0.45, 0.002, 700])
    y = np.random.default_rng(0).poisson(simulate_infected(truth))

    def is_solvable(x: np.ndarray) -> np.ndarray:
        return (np.exp(x[..., 0]) - np.exp(x[..., 1]) < max_growth_rate) & (np.abs(x).max(-1) < 20)

    def compute_log_likelihood(x: np.ndarray) -> float:
        expected = np.maximum(simulate_infected(x), 1e-9)
        return (y * np.log(expected) - expected - special.gammaln(y + 1)).sum()

    prior = np.array([0.5, -1, -6, 6]), np.ones(4)
    simulator = Simulator(
        lambda x: compute_log_likelihood(x) if is_solvable(x) else np.nan, *prior, normal=True
    )
    return simulator, _build_target_by_importance(
        simulator,
        lambda rows: [compute_log_likelihood(x) for x in rows],
        truth,
        is_solvable,
        10_000,
    )


def build_eggbox() -> tuple[Simulator, Target]:
    """Build 18 narrow modes in two dimensions, ten of them truncated by the prior's bounds."""

    def compute_log_likelihood(x: np.ndarray) -> np.ndarray:
        return (2 + np.cos(x[0] / 2) * np.cos(x[1] / 2)) ** 5

    def get_cell_index(x: np.ndarray) -> np.ndarray:
        return (np.rint(x / (2 * np.pi)).astype(int) @ np.array([6, 1])) // 2

    n, side = 2000, 10 * np.pi
    grid = (np.mgrid[:n, :n].reshape(2, -1) + 0.5) * side / n
    log_mass = compute_log_likelihood(grid) - 2 * np.log(n)
    p, simulator = (
        special.softmax(log_mass),
        Simulator(compute_log_likelihood, np.zeros(2), np.full(2, side)),
    )
    return simulator, Target(
        simulator.build_model(),
        {"x": compute_weighted_moments(grid.T, p)},
        lambda draws: get_cell_index(draws["x"]),
        np.bincount(get_cell_index(grid.T), p),
        special.logsumexp(log_mass),
    )


def _build_target_by_importance(
    simulator: Simulator,
    batch_log_likelihood: Callable[[np.ndarray], Any],
    initial_point: np.ndarray,
    is_allowed: Callable[[np.ndarray], Any] = lambda _: True,
    sample_count: int = 40_000,
) -> Target:
    def compute_log_joint(*columns: np.ndarray) -> np.ndarray:
        x = np.hstack(columns)
        return batch_log_likelihood(x) + stats.norm.logpdf(
            x, simulator.prior_a, simulator.prior_b
        ).sum(1)

    points, weights, evidence = sample_importance(
        compute_log_joint, initial_point.tolist(), sample_count
    )
    allowed_mass = (weights := weights * is_allowed(points)).sum()
    moments = {"x": compute_weighted_moments(points, weights / allowed_mass)}
    return Target(simulator.build_model(), moments, log_evidence=evidence + np.log(allowed_mass))


TARGETS = [build_mrna, build_bananas, build_log_gamma, build_spectrum, build_outbreak, build_eggbox]
