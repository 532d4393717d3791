"""Posteriors with known answers, generated from a seed for the audit.

Each mode is a product of one shape, placed along a random direction and then rotated and scaled
with the others. The likelihood cancels a normal prior, so the weights and moments are exact.
Support boundaries, discrete parts and latent structure are independent factors.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special, stats

from benchmarks.targets.latent_rivals import RIVALS, add_latent_rivals
from benchmarks.targets.target import Target, compute_weighted_moments

Moments = dict[str, tuple[np.ndarray, np.ndarray]]

# Each shape's log density for NumPy or PyTensor, and its distribution.
SHAPES = {
    "normal": (lambda z, m: -(z**2) / 2, stats.norm()),
    "skewed": (lambda z, m: 3 * z / 2 - 3 * m.exp(z / 2), stats.loggamma(3, -2 * np.log(3), 2)),
    "heavy": (lambda z, m: -3.5 * m.log1p(z**2 / 6), stats.t(6)),
    "logistic": (lambda z, m: -2 * m.logaddexp(z, -z), stats.logistic(scale=0.5)),
}
_ACTIVE_DIRECTION_COUNT = 3  # directions along which the centres differ


@dataclass(frozen=True)
class Case:
    """A target, its traits, and the minimum fraction of prior draws in any mode's basin."""

    target: Target
    traits: dict[str, Any]
    basin: float


def generate_case(seed: int) -> Case:
    """Generate a posterior. For a third of seeds x is unimodal.

    A fifth have structure, and another fifth have modes that differ in their latent variables.
    """
    rng = np.random.default_rng([seed, 2027])
    dimension = int(np.exp(rng.uniform(0, np.log(2001))))
    mode_count = 1 if seed % 3 == 0 else int(rng.choice([2, 2, 2, 3, 3, 4, 6, 9]))
    traits = {
        "dimension": dimension,
        "modes": mode_count,
        "shape": str(rng.choice(list(SHAPES))),
        "boundaries": int(rng.integers(1, 4)) * (rng.random() < 0.2),
        "discrete": str(rng.choice(["none", "index", "shifts"], p=[0.7, 0.15, 0.15])),
        "join": str(rng.choice(["sum", "max"])),
        "structure": list(STRUCTURES)[seed // 5 % len(STRUCTURES)] if seed % 5 == 1 else "none",
        "rivals": list(RIVALS)[seed // 5 % len(RIVALS)] if seed % 5 == 3 else "none",
    }
    mixture = _RotatedMixture(rng, dimension, mode_count, traits["shape"])
    with pm.Model() as model:
        x = pm.Normal("x", 0, mixture.prior_sd, shape=dimension)
        components = mixture.compute_log_components(x, pt)
        if traits["discrete"] == "index":  # a mode indicator, which x determines
            log_density = components[
                pm.Categorical("k", np.full(mode_count + 1, 1 / (mode_count + 1))) % mode_count
            ]
            log_density += pt.where(model["k"] < mode_count, np.log(mode_count + 1), -np.inf)
        elif traits["join"] == "max":  # the modes are so far apart that this is their sum
            log_density = components.max()
        else:
            log_density = pt.logsumexp(components)
        pm.Potential(
            "likelihood", log_density - pm.logp(pm.Normal.dist(0, mixture.prior_sd), x).sum()
        )
        moments = {"x": mixture.compute_moments()} | _add_truncated_normals(
            rng, traits["boundaries"]
        )
        if traits["discrete"] == "shifts":
            moments |= _add_shift_indicators(rng)
        if traits["structure"] != "none":
            moments |= STRUCTURES[traits["structure"]](np.random.default_rng([seed, 2028]))
        if traits["rivals"] != "none":
            moments |= add_latent_rivals(np.random.default_rng([seed, 2029]), str(traits["rivals"]))
    target = Target(model, moments, lambda draws: mixture.assign_modes(draws["x"]), mixture.weights)
    starts = rng.normal(0, mixture.prior_sd, (4000, dimension))
    basins = np.bincount(mixture.assign_modes(starts), minlength=mode_count) / len(starts)
    basin = 1 / mode_count if traits["discrete"] == "index" else basins.min()
    return Case(target, traits, basin / (1 + (traits["rivals"] != "none")))


class _RotatedMixture:
    """x = scale · R (centre + width · z), where R is two reflections and z has one shape."""

    def __init__(
        self, rng: np.random.Generator, dimension: int, mode_count: int, shape: str
    ) -> None:
        self.kernel, self.distribution = SHAPES[shape]
        self.weights = 0.5 * rng.dirichlet(np.ones(mode_count)) + 0.5 / mode_count
        self.scale = 10 ** (rng.uniform(-1, 1) + rng.uniform(0, 1) * rng.uniform(-1, 1, dimension))
        # The first reflection takes the first axis to a random direction.
        axis = (
            np.eye(1, dimension)[0]
            - stats.uniform_direction.rvs(dimension + 1, random_state=rng)[:dimension]
        )
        self.reflection_axes = [v / np.linalg.norm(v) for v in (axis, rng.normal(size=dimension))]
        active_count, separation = (
            min(dimension, _ACTIVE_DIRECTION_COUNT),
            rng.uniform(14, 30) * (2 if shape == "heavy" else 1),
        )
        locations = np.zeros((1, active_count))
        while len(locations) < mode_count:
            candidate = rng.normal(
                0, separation * mode_count ** (1 / active_count) / 2, active_count
            )
            locations = (
                np.vstack([locations, candidate])
                if min(np.linalg.norm(locations - candidate, axis=1)) > separation
                else locations
            )
        locations -= locations.mean(0)
        directions = (
            np.linalg.qr(rng.normal(size=(dimension, active_count)))[0].T
            if shape == "normal"
            else np.eye(active_count, dimension)
        )
        self.centres = locations @ directions + rng.normal(size=dimension)
        # Widths differ much along the modes' own directions, and a little in all the others.
        self.widths = np.exp(
            rng.normal(0, 0.3 / dimension, (mode_count, 1))
            + rng.normal(0, 0.5, dimension) * (mode_count == 1)
        )
        self.widths[:, :active_count] *= np.exp(rng.uniform(-1.2, 0.2, (mode_count, 1)))
        self.prior_sd = self.scale * max(np.abs(locations).max(), 3) * rng.uniform(0.6, 1.5)
        self.log_constant = np.log(self.weights) - np.log(self.widths).sum(1)

    def _reflect_rows(self, rows: Any, axes: list[np.ndarray]) -> Any:
        for v in axes:
            rows = rows - 2 * (rows @ v)[..., None] * v
        return rows

    def compute_log_components(self, x: Any, math: Any) -> Any:
        """Return each mode's weighted log density at `x`, up to a common constant."""
        rotated = self._reflect_rows(x / self.scale, self.reflection_axes[::-1])
        z = (rotated[..., None, :] - self.centres) / self.widths
        return self.kernel(z, math).sum(-1) + self.log_constant

    def assign_modes(self, x: np.ndarray) -> np.ndarray:
        """Return the index of the mode with the highest density at each row of `x`."""
        with np.errstate(over="ignore"):
            return np.array(
                [self.compute_log_components(rows, np).argmax(-1) for rows in np.split(x, 4)]
            ).reshape(x.shape[:-1])

    def compute_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the standard deviation of x."""
        rotation = self._reflect_rows(np.eye(self.scale.size), self.reflection_axes)
        means = (self.centres + self.widths * self.distribution.mean()) @ rotation
        variances = self.distribution.var() * self.widths**2 @ rotation**2
        mean = self.weights @ means
        return self.scale * mean, self.scale * np.sqrt(
            self.weights @ (variances + (means - mean) ** 2)
        )


def _add_truncated_normals(rng: np.random.Generator, size: int) -> Moments:
    """Add `size` normals that a Potential truncates near their means."""
    if not size:
        return {}
    lower_bound = rng.uniform(-1, 1, size)
    pm.Potential(
        "boundaries",
        pt.where(pm.Normal("cut", shape=size, initval=lower_bound + 1) > lower_bound, 0, -np.inf),
    )
    distribution = stats.truncnorm(lower_bound, np.inf)
    return {"cut": (distribution.mean(), distribution.std())}


def _add_shift_indicators(rng: np.random.Generator) -> Moments:
    """Add indicators that each shift a latent value, which is observed with noise."""
    size = int(rng.integers(1, 8))
    p, y = rng.uniform(0.2, 0.8, size), rng.normal(1, 1, size)
    pm.Normal("reading", pm.Normal("latent", 2.0 * pm.Bernoulli("flag", p), 1), 1, observed=y)
    flag_probability = special.expit(special.logit(p) + y - 1)
    return {
        "flag": (flag_probability, np.sqrt(flag_probability * (1 - flag_probability))),
        "latent": (
            y / 2 + flag_probability,
            np.sqrt(0.5 + flag_probability * (1 - flag_probability)),
        ),
    }


def _add_squared_effects(rng: np.random.Generator) -> Moments:
    """Add effects whose squares are observed, so that each is bimodal."""
    size, prior_mean = int(np.exp(rng.uniform(np.log(10), np.log(300)))), rng.uniform(0.1, 0.8)
    y = rng.uniform(1.5, 2.5, size) ** 2
    effect = pm.Normal("effect", prior_mean, 1, shape=size)
    pm.Normal("square", effect**2, 0.4, observed=y)
    pm.Deterministic("negatives", (effect < 0).sum())
    grid = np.linspace(-5, 5, 2000)
    mass = special.softmax(
        stats.norm.logpdf(grid, prior_mean) + stats.norm.logpdf(y[:, None], grid**2, 0.4), axis=1
    )
    mean, negative_probability = mass @ grid, mass @ (grid < 0)
    return {
        "effect": (mean, np.sqrt(mass @ grid**2 - mean**2)),
        "negatives": (
            negative_probability.sum(),
            np.sqrt(negative_probability @ (1 - negative_probability)),
        ),
    }


def _add_binary_labels(rng: np.random.Generator, chained: bool) -> Moments:
    """Add noisy binary labels, whose unknown rate is of a 1 or, if `chained`, of a change."""
    size, shift = int(np.exp(rng.uniform(np.log(30), np.log(1000)))), rng.uniform(1.5, 3)
    events = rng.random(size) < rng.uniform(0.05, 0.3)
    y = rng.normal(shift * (events.cumsum() % 2 if chained else events), 1)
    rate = pm.Beta("rate", 2, 5)
    label = pm.Bernoulli("label", 0.5 if chained else rate, shape=size)
    if chained:
        changed = pt.neq(label[1:], label[:-1])
        pm.Potential("persistence", pt.switch(changed, pt.log(rate), pt.log1p(-rate)))
    pm.Normal("signal", shift * label, 1, observed=y)
    pm.Deterministic("ones", label.sum())

    # The forward algorithm at each rate, carrying powers 0, 1 and 2 of the count of ones so far.
    grid = np.linspace(0, 1, 2001)[1:-1]
    log_mass = stats.beta.logpdf(grid, 2, 5)
    add_one = np.array([[1, 0, 0], [1, 1, 0], [1, 2, 1]])
    low = high = np.outer([0.5, 0, 0], np.ones_like(grid))
    for odds in np.exp(shift * y - shift**2 / 2):
        up = (1 - grid) * high + grid * low if chained else grid * (low + high)
        low, high = low + high - up, odds * add_one @ up
        total = low[0] + high[0]
        low, high, log_mass = low / total, high / total, log_mass + np.log(total)
    mass = special.softmax(log_mass)
    _, mean, second_moment = (low + high) @ mass
    return {
        "rate": compute_weighted_moments(grid, mass),
        "ones": (mean, np.sqrt(second_moment - mean**2)),
    }


def _add_exchangeable_mixture(rng: np.random.Generator) -> Moments:
    """Add a mixture of two or three equally weighted normals with exchangeable means."""
    k, points_per_component = int(rng.integers(2, 4)), int(rng.integers(25, 60))
    centres = rng.uniform(4, 8) * (np.arange(k) - (k - 1) / 2)
    y = rng.normal(centres, 1, (points_per_component, k))
    means = pm.Normal("means", 0, 10, shape=k)
    pm.NormalMixture("mixed", np.full(k, 1 / k), means, 1, observed=y.ravel())
    pm.Deterministic("in_order", pt.sort(means))

    # One labelling is summed on a grid. The others are its copies.
    offsets = np.meshgrid(*[np.linspace(-7, 7, 21) / np.sqrt(points_per_component)] * k)
    points = y.mean(0) + np.stack(offsets, -1).reshape(-1, k)
    log_mass = stats.norm.logpdf(points, 0, 10).sum(1)
    for value in y.ravel():
        log_mass += np.log(np.exp(-((value - points) ** 2) / 2).sum(1))
    mass = special.softmax(log_mass)
    return {
        "in_order": compute_weighted_moments(points, mass),
        "means": compute_weighted_moments(points.ravel(), mass.repeat(k) / k),
    }


STRUCTURES = {
    "signs": _add_squared_effects,
    "labels": partial(_add_binary_labels, chained=False),
    "chain": partial(_add_binary_labels, chained=True),
    "mixture": _add_exchangeable_mixture,
}
