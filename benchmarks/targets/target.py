"""A model with reference values of its posterior, and the errors of draws against them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import pymc as pm
from scipy import optimize, special, stats

Draws = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Target:
    """`moments` maps names to a mean and an sd. `classify_draws` gives indices into `weights`."""

    model: pm.Model
    moments: dict[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    classify_draws: Callable[[Draws], np.ndarray] | None = None
    weights: np.ndarray | None = None
    log_evidence: float | None = None

    def compute_errors(self, draws: Draws) -> dict[str, float]:
        """Return the weights' total variation, and the worst errors of mean (in sds) and log sd."""
        errors = {}
        if self.classify_draws is not None:
            labels = self.classify_draws(draws).ravel()
            fractions = np.bincount(labels, minlength=len(self.weights)) / labels.size
            errors["weight_error"] = np.abs(fractions - self.weights).sum() / 2
        if references := [(draws[name], mean, sd) for name, (mean, sd) in self.moments.items()]:
            errors["mean_error"] = max(
                np.max(abs(x.mean((0, 1)) - m) / s) for x, m, s in references
            )
            errors["sd_error"] = max(np.max(_compute_sd_error(x, s)) for x, _, s in references)
        return {name: float(error) for name, error in errors.items()}


def get_target_name(build: Callable) -> str:
    """Return the name that the command line and the tables use for the builder `build`."""
    return build.__name__.removeprefix("build_")


def _compute_sd_error(draws: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """Return |log(sd / true sd)|, scaled down where four standard errors exceed 0.15.

    The standard errors assume 1,000 independent draws.
    """
    kurtosis = np.nan_to_num(stats.kurtosis(draws, (0, 1), fisher=False))
    error_bound = 4 * np.sqrt(np.maximum(kurtosis - 1, 0) / 4000)
    return np.abs(np.log(draws.std((0, 1)) / sd)) / np.maximum(error_bound / 0.15, 1)


def build_target_by_quadrature(
    model: pm.Model, name: str, grid: np.ndarray, log_joint: np.ndarray, edges: list[float]
) -> Target:
    """Build the target whose scalar `name` has the log joint density `log_joint` on `grid`."""
    log_mass = log_joint + np.log(np.gradient(grid))
    p = special.softmax(log_mass)
    mean = p @ grid
    return Target(
        model,
        {name: (mean, np.sqrt(p @ (grid - mean) ** 2))},
        lambda draws: np.digitize(draws[name], edges),
        np.bincount(np.digitize(grid, edges), p, len(edges) + 1),
        float(special.logsumexp(log_mass)),
    )


def integrate_out(log_joint: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """Integrate over the last axis, which runs along `grid`."""
    return special.logsumexp(log_joint + np.log(np.gradient(grid)), axis=-1)


def sample_importance(
    log_joint: Callable[..., np.ndarray], initial_point: list[float], sample_count: int = 40_000
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return points of one smooth mode, their weights and its log integral, by a Student-t.

    `log_joint` takes a column of values for each parameter, on an unbounded scale.
    """
    rng = np.random.default_rng(0)
    # The default finite differences are too small for the noise of an ODE solver.
    optimum = optimize.minimize(
        lambda x: -log_joint(*x[:, None, None]).item(), initial_point, jac="3-point"
    )
    centre, covariance = optimum.x, optimum.hess_inv
    for size in (*[sample_count // 10] * 5, sample_count):
        proposal = stats.multivariate_t(centre, 1.3 * covariance, df=4)
        points = proposal.rvs(size, random_state=rng)
        batches = [log_joint(*batch.T[..., None]) for batch in np.array_split(points, size // 1000)]
        log_weights = np.concatenate(batches).ravel() - proposal.logpdf(points)
        weights = special.softmax(log_weights)
        centre, covariance = weights @ points, np.cov(points.T, aweights=weights)
    if 1 / (weights @ weights) < sample_count / 10:
        raise ValueError("The importance sampling ESS is under 10% of sample_count.")
    return points, weights, float(special.logsumexp(log_weights) - np.log(sample_count))


def compute_weighted_moments(
    values: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the sd of `values`, along whose first axis the `weights` run."""
    mean = weights @ values
    return mean, np.sqrt(weights @ (values - mean) ** 2)
