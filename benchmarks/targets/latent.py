"""Models with a latent value for each unit, as BUGS and JAGS users write them.

The reference values come from the same models with the latent values marginalised.
"""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor import scan
from scipy import special, stats

from benchmarks.targets.target import Target, compute_weighted_moments, sample_importance

normal, expit, log_expit = stats.norm.logpdf, special.expit, special.log_expit


def _compute_log_jacobian(*logits: np.ndarray) -> np.ndarray:
    """Return the log density of uniform priors on probabilities, on the logit scale."""
    return sum(log_expit(x) + log_expit(-x) for x in logits).sum(-1)


def build_site_occupancy(seed: int, site_count: int = 300, visit_count: int = 4) -> Target:
    """Build the occupancy model with imperfect detection of MacKenzie et al. (2002)."""
    rng = np.random.default_rng(seed)
    forest, wind = rng.normal(size=site_count), rng.normal(size=(site_count, visit_count))
    present = rng.random(site_count) < expit(0.3 + 1.2 * forest)
    y = (rng.random(wind.shape) < expit(-0.5 - 0.8 * wind)) & present[:, None]
    with pm.Model() as model:
        a, b = pm.Normal("a", 0, 2, shape=2), pm.Normal("b", 0, 2, shape=2)
        z = pm.Bernoulli("z", logit_p=a[0] + a[1] * forest, initval=np.ones(site_count, int))
        pm.Bernoulli("y", z[:, None] * pm.math.sigmoid(b[0] + b[1] * wind), observed=y)

    def compute_log_joint(a0: Any, a1: Any, b0: Any, b1: Any) -> Any:
        log_present = log_expit(a0 + a1 * forest)
        log_present = log_present + log_expit(
            (2 * y - 1) * (b0[..., None] + b1[..., None] * wind)
        ).sum(-1)
        log_absent = np.where(y.any(1), -np.inf, log_expit(-a0 - a1 * forest))
        return np.logaddexp(log_present, log_absent).sum(-1) + normal([a0, a1, b0, b1], 0, 2).sum(
            (0, -1)
        )

    x, weights, _ = sample_importance(compute_log_joint, [0, 0, 0, 0])
    return Target(
        model,
        {
            "a": compute_weighted_moments(x[:, :2], weights),
            "b": compute_weighted_moments(x[:, 2:], weights),
        },
    )


def build_capture_recapture(
    seed: int, size: int = 150, occasion_count: int = 5, augmented_size: int = 500
) -> Target:
    """Build a closed population with data augmentation (Royle, Dorazio and Link, 2007)."""
    rng = np.random.default_rng(seed)
    caught = rng.random((size, occasion_count)) < rng.uniform(0.1, 0.3, occasion_count)
    caught = caught[caught.any(1)]
    captured_count, y = (
        len(caught),
        np.vstack([caught, np.zeros((augmented_size - len(caught), occasion_count))]),
    )
    with pm.Model() as model:
        proportion, p = pm.Uniform("share"), pm.Uniform("p", shape=occasion_count)
        is_member = pm.Bernoulli(
            "real", proportion, initval=np.ones(augmented_size, int), shape=augmented_size
        )
        pm.Bernoulli("y", is_member[:, None] * p, observed=y)
        pm.Deterministic("size", is_member.sum())

    # The size has a uniform prior, and given it each p has a beta posterior.
    n, capture_counts = np.arange(captured_count, augmented_size + 1), caught.sum(0)
    log_mass = special.gammaln(n + 1) - special.gammaln(n - captured_count + 1)
    mass = special.softmax(
        log_mass + special.betaln(capture_counts + 1, n[:, None] - capture_counts + 1).sum(1)
    )
    distribution = stats.beta(capture_counts + 1, n[:, None] - capture_counts + 1)
    mean, between_sd = compute_weighted_moments(distribution.mean(), mass)
    moments = {
        "size": compute_weighted_moments(n, mass),
        "p": (mean, np.sqrt(between_sd**2 + mass @ distribution.var())),
    }
    return Target(model, moments)


def build_latent_classes(seed: int, person_count: int = 600, item_count: int = 5) -> Target:
    """Build two exchangeable latent classes with binary responses (Goodman, 1974)."""
    rng = np.random.default_rng(seed)
    rates = np.array([rng.uniform(0.1, 0.3, item_count), rng.uniform(0.65, 0.9, item_count)])
    y = (
        rng.random((person_count, item_count))
        < rates[(rng.random(person_count) < 0.35).astype(int)]
    )
    with pm.Model() as model:
        w, rate = pm.Dirichlet("w", np.ones(2)), pm.Beta("rate", 1, 1, shape=(2, item_count))
        pm.Bernoulli("y", rate[pm.Categorical("kind", w, shape=person_count)], observed=y)
        pm.Deterministic("contrast", abs(rate[1] - rate[0]))
    patterns, counts = np.unique(2 * y - 1, axis=0, return_counts=True)

    def compute_log_joint(proportion: Any, *logits: Any) -> Any:
        by_class = np.reshape(logits, (2, item_count, -1)).transpose(0, 2, 1)[:, :, None]
        low, high = log_expit(patterns * by_class).sum(-1)
        log_likelihood = (
            np.logaddexp(low + log_expit(-proportion), high + log_expit(proportion)) @ counts
        )
        return log_likelihood + _compute_log_jacobian(proportion, *logits)

    x, weights, _ = sample_importance(compute_log_joint, [0, *special.logit(rates).ravel()])
    contrast = np.abs(expit(x[:, 1 + item_count :]) - expit(x[:, 1 : 1 + item_count]))
    return Target(
        model,
        {"contrast": compute_weighted_moments(contrast, weights)},
        lambda draws: (draws["rate"][..., 0, 0] < draws["rate"][..., 1, 0]).astype(int),
        np.full(2, 0.5),
    )


def build_explicit_labels(seed: int, point_count: int = 2000, marginalised: bool = False) -> Target:
    """Build a mixture of two normals, with a label for each point unless `marginalised`."""
    rng = np.random.default_rng(seed)
    y = rng.normal(np.where(rng.random(point_count) < 0.3, -1.5, 1.5), 1)
    with pm.Model() as model:
        proportion = pm.Beta("share", 1, 1)
        means = pt.stack([pm.Uniform("high", 0, 5), pm.Uniform("low", -5, 0)])
        if marginalised:
            pm.NormalMixture("y", pt.stack([1 - proportion, proportion]), means, 1, observed=y)
        else:
            pm.Normal(
                "y", means[pm.Bernoulli("label", proportion, shape=point_count)], 1, observed=y
            )

    def compute_log_joint(proportion: Any, high: Any, low: Any) -> Any:
        log_high = log_expit(-proportion) + normal(y, 5 * expit(high))
        log_likelihood = np.logaddexp(
            log_high, log_expit(proportion) + normal(y, -5 * expit(low))
        ).sum(-1)
        return log_likelihood + _compute_log_jacobian(proportion, high, low)

    x, weights, _ = sample_importance(compute_log_joint, [-1, -1, -1], 20_000)
    values = zip(("share", "high", "low"), (expit(x) * [1, 5, -5]).T, strict=True)
    return Target(model, {name: compute_weighted_moments(value, weights) for name, value in values})


def build_hidden_states(seed: int, day_count: int = 1000, marginalised: bool = False) -> Target:
    """Build a two-state hidden Markov model, with a state for each day unless `marginalised`."""
    rng = np.random.default_rng(seed)
    y = rng.normal(1.5 * (np.cumsum(rng.random(day_count) < 0.05) % 2), 1)

    def filter_step(value: Any, high: Any, change: Any, shift: Any, math: Any) -> Any:
        """Return the next day's probability of the high state, and the log density of `value`."""
        joint = high * math.exp(shift * value - shift**2 / 2)
        total = joint + 1 - high
        return joint / total * (1 - 2 * change) + change, math.log(total)

    with pm.Model() as model:
        change, shift = pm.Beta("change", 1, 5), pm.HalfNormal("rise", 3)
        if marginalised:
            _, log_likelihoods = scan(
                lambda *arguments: filter_step(*arguments, pt),
                [pt.as_tensor(y)],
                [np.float64(0.5), None],
                [change, shift],
                return_updates=False,
            )
            pm.Potential("y", log_likelihoods.sum())
        else:
            state = pm.Bernoulli("state", 0.5, shape=day_count)
            changed = pt.neq(state[1:], state[:-1])
            pm.Potential("persistence", pt.switch(changed, pt.log(change), pt.log1p(-change)))
            pm.Normal("y", shift * state, 1, observed=y)

    def compute_log_joint(change: Any, shift: Any) -> Any:
        high, total = (
            0.5,
            log_expit(change) + 5 * log_expit(-change) + shift - np.exp(2 * shift) / 18,
        )
        for value in y:
            high, log_likelihood = filter_step(value, high, expit(change), np.exp(shift), np)
            total = total + log_likelihood
        return total.ravel()

    x, weights, _ = sample_importance(compute_log_joint, [-3, 0.4], 20_000)
    values = {"change": expit(x[:, 0]), "rise": np.exp(x[:, 1])}
    return Target(
        model, {name: compute_weighted_moments(value, weights) for name, value in values.items()}
    )


def build_summed_labels(seed: int) -> Target:
    """Build `explicit_labels` with its labels marginalised, for NUTS."""
    return build_explicit_labels(seed, marginalised=True)


def build_summed_states(seed: int) -> Target:
    """Build `hidden_states` with its states marginalised, for NUTS."""
    return build_hidden_states(seed, marginalised=True)


def build_rare_signs(seed: int, group_count: int = 100) -> Target:
    """Build effects whose squares are observed, so that each is bimodal."""
    y = np.random.default_rng(seed).uniform(1.5, 2.5, group_count) ** 2
    with pm.Model() as model:
        x = pm.Normal("x", 1, 1, shape=group_count)
        pm.Normal("y", x**2, 0.4, observed=y)
        pm.Deterministic("negatives", (x < 0).sum())
    grid = np.linspace(-5, 5, 10_000)
    log_mass = normal(grid, 1) + normal(y[:, None], grid**2, 0.4) + np.log(grid[1] - grid[0])
    p = special.softmax(log_mass, axis=1)[:, grid < 0].sum(1)
    moments = {"negatives": (p.sum(), np.sqrt(p @ (1 - p)))}
    return Target(model, moments, log_evidence=special.logsumexp(log_mass, axis=1).sum())


TARGETS = [
    build_site_occupancy,
    build_capture_recapture,
    build_latent_classes,
    build_explicit_labels,
    build_hidden_states,
    build_rare_signs,
]
SUMMED = [build_summed_labels, build_summed_states]
