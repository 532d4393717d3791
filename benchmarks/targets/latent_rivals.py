"""Generated pairs of modes that differ in the spread or the entropy of their latent variables.

A scalar `side` is near -1 or 1, and sets the latent prior. The joint maxima of the two modes then
differ by many nats, while a smooth step in `side` gives them comparable masses.
"""

from collections.abc import Callable

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special, stats

from benchmarks.targets.target import compute_weighted_moments, integrate_out

#: Adds `size` latent variables given `side`, and returns their log marginal likelihood on `SIDES`.
type LatentAdder = Callable[[np.random.Generator, pt.TensorVariable, int], np.ndarray]

_SQUARE_SD = 0.02  # of the observation of side², which makes both modes narrow
SIDES = np.add.outer([-1.0, 1.0], np.linspace(-0.08, 0.08, 65)).ravel()


def _add_centred_effects(
    rng: np.random.Generator, side: pt.TensorVariable, size: int
) -> np.ndarray:
    """Add effects of binomial outcomes, whose sd differs up to 20-fold between the modes."""
    slope, outcomes = rng.uniform(0.7, 1.5), rng.binomial(4, rng.beta(6, 6, size))
    effect = pm.Normal("spread", 0, 0.4 * pt.exp(slope * side), shape=size)
    pm.Binomial("outcomes", 4, logit_p=effect, observed=outcomes)
    scores = np.linspace(-8, 8, 401)
    probabilities = special.expit(np.outer(0.4 * np.exp(slope * SIDES), scores))
    by_outcome = stats.binom.logpmf(np.arange(5)[:, None, None], 4, probabilities)
    return integrate_out(by_outcome + stats.norm.logpdf(scores), scores)[outcomes].sum(0)


def _add_latent_counts(rng: np.random.Generator, side: pt.TensorVariable, size: int) -> np.ndarray:
    """Add noisy counts that are nearly all 0 in one mode, and uncertain in the other."""
    slope, readings = rng.uniform(0.7, 1.5), rng.normal(0.5, 4, size)
    counts = pm.Poisson("counts", 0.4 * pt.exp(slope * side), shape=size)
    pm.Normal("readings", counts, 4, observed=readings)
    values = np.arange(30)[:, None]
    prior = stats.poisson.pmf(values, 0.4 * np.exp(slope * SIDES))
    return np.log(stats.norm.pdf(readings, values, 4).T @ prior).sum(0)


def _add_persistent_states(
    rng: np.random.Generator, side: pt.TensorVariable, size: int
) -> np.ndarray:
    """Add a weakly observed chain of 2 to 6 states, which is persistent in one mode only."""
    count, readings = int(rng.integers(2, 7)), rng.normal(0.5, 2, size)
    states = pm.Categorical("states", np.full(count, 1 / count), shape=size)
    pm.Potential("links", 2 * (1 + side) * pt.eq(states[1:], states[:-1]))
    pm.Normal("readings", states / count, 2, observed=readings)
    transitions = np.exp(2 * (1 + SIDES)[:, None, None] * np.eye(count))
    predicted, total = np.ones((SIDES.size, count)), np.zeros(SIDES.size)
    for reading in readings:
        joint = predicted * stats.norm.pdf(reading, np.arange(count) / count, 2)
        total += np.log(joint.sum(1))
        predicted = np.einsum("si,sij->sj", joint / joint.sum(1, keepdims=True), transitions)
    return total


RIVALS: dict[str, LatentAdder] = {
    "spread": _add_centred_effects,
    "counts": _add_latent_counts,
    "persistence": _add_persistent_states,
}


def add_latent_rivals(
    rng: np.random.Generator, kind: str
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Add two modes of this `kind` to the model in context, and return the moments of `side`."""
    side, size = pm.Normal("side", 0, 2), int(np.exp(rng.uniform(np.log(10), np.log(150))))
    pm.Normal("side_squared", side**2, _SQUARE_SD, observed=1.0)
    log_mass = RIVALS[kind](rng, side, size) + stats.norm.logpdf(SIDES, 0, 2)
    log_mass += stats.norm.logpdf(1.0, SIDES**2, _SQUARE_SD)
    log_odds = np.diff(special.logsumexp(log_mass.reshape(2, -1), axis=1)).item()
    offset = special.logit(rng.uniform(0.25, 0.75)) - log_odds
    pm.Potential("balance", offset * pt.sigmoid(20 * side))
    masses = special.softmax(log_mass + offset * special.expit(20 * SIDES))
    return {"side": compute_weighted_moments(SIDES, masses)}
