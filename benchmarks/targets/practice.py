"""Multimodal posteriors from applied work, with reference values by quadrature."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special, stats

from benchmarks.targets.multimodal import build_label_switching
from benchmarks.targets.radial_velocity import compute_linear_evidence
from benchmarks.targets.target import Target, build_target_by_quadrature, integrate_out


def build_discordant_labs(seed: int) -> Target:
    """Build pooled measurements with outliers, with one mode 300 times narrower than the other."""
    rng = np.random.default_rng(seed)
    error = np.repeat([0.01, 3.0], [2, 5])
    y = np.repeat([20.0, -10.0], [2, 5]) + 0.7 * error * rng.normal(size=7)
    with pm.Model() as model:
        components = [
            pm.Normal.dist(pm.Normal("value", 0, 30), error),
            pm.Normal.dist(0, 30, shape=7),
        ]
        pm.Mixture("y", [0.7, 0.3], components, observed=y)
    grid = np.linspace(-100, 100, 400_001)
    likelihood = 0.7 * stats.norm.pdf(y, grid[:, None], error) + 0.3 * stats.norm.pdf(y, 0, 30)
    log_joint = np.log(likelihood).sum(1) + stats.norm.logpdf(grid, 0, 30)
    return build_target_by_quadrature(model, "value", grid, log_joint, [19.9, 20.1])


def build_mirrored_position(seed: int) -> Target:
    """Build ranges to nearly collinear beacons, with a prior 10⁵ times the posterior's width."""
    rng = np.random.default_rng(seed)
    east, north = np.linspace(-40, 40, 5), rng.normal(0, 0.06, 5)
    y = rng.normal(np.hypot(east - 10, north - 25), 0.2)
    with pm.Model() as model:
        a, b = pm.Normal("east", 0, 1e4), pm.Normal("north", 0, 1e4)
        pm.Normal("range", pt.sqrt((east - a) ** 2 + (north - b) ** 2), 0.2, observed=y)
    north_grid, east_grid = np.linspace(-28, 28, 5601), np.linspace(8, 12, 201)
    distance = np.hypot(east - east_grid[:, None], north - north_grid[:, None, None])
    log_joint = stats.norm.logpdf(y, distance, 0.2).sum(-1) + 2 * stats.norm.logpdf(0, 0, 1e4)
    return build_target_by_quadrature(
        model, "north", north_grid, integrate_out(log_joint, east_grid), [0.0]
    )


def build_flip_flop(seed: int) -> Target:
    """Build oral pharmacokinetics with interchangeable absorption and elimination rates."""
    t = np.array([0.25, 0.5, 1, 2, 3, 4, 6, 8, 12, 16, 24])

    def compute_log_curve(log_absorption: object, log_elimination: object, math: object) -> object:
        fast, slow = math.exp(log_absorption), math.exp(log_elimination)
        return log_absorption + math.log(
            (math.exp(-slow * t) - math.exp(-fast * t)) / (fast - slow)
        )

    y = np.random.default_rng(seed).normal(compute_log_curve(0.2, -1.8, np) - 0.5, 0.1)
    with pm.Model() as model:
        rates = pm.Normal("log_absorption", -0.5, 1.2), pm.Normal("log_elimination", -1, 1.2)
        pm.Normal(
            "y", compute_log_curve(*rates, pt) - pm.Normal("log_volume", 0, 2), 0.1, observed=y
        )
    absorption_grid, elimination_grid = (
        np.linspace(-2.5, 1.2, 741),
        np.linspace(-2.5, 1.2, 741) + 1e-3,
    )
    residual = y - compute_log_curve(absorption_grid[:, None, None], elimination_grid[:, None], np)
    log_joint = stats.multivariate_normal.logpdf(residual, cov=0.01 * np.eye(t.size) + 4)
    log_joint += stats.norm.logpdf(absorption_grid, -0.5, 1.2)[:, None] + stats.norm.logpdf(
        elimination_grid, -1, 1.2
    )
    return build_target_by_quadrature(
        model, "log_absorption", absorption_grid, integrate_out(log_joint, elimination_grid), [-0.8]
    )


def build_rival_change_points(seed: int) -> Target:
    """Build one smooth change of level, fitted to a series that has two."""
    t = np.arange(120.0)
    y = np.random.default_rng(seed).normal(1.0 * (t > 30) - 1.0 * (t > 90), 0.6)
    y = (y + y[::-1]) / np.sqrt(2) + 0.001 * t  # nearly symmetric, so that both matter
    with pm.Model() as model:
        step_function = pt.sigmoid(t - pm.Uniform("when", 0, 120))
        level = pm.Normal("level", 0, 5, shape=2)
        pm.Normal("y", level[0] + level[1] * step_function, 0.7, observed=y)
    grid = np.linspace(0, 120, 6001)
    design = np.stack([np.ones((grid.size, t.size)), special.expit(t - grid[:, None])], axis=1)
    log_joint = compute_linear_evidence(design, y, np.full(t.size, 0.49), 5.0) - np.log(120)
    return build_target_by_quadrature(model, "when", grid, log_joint, [60.0])


def build_moving_average(seed: int) -> Target:
    """Build an MA(1) series, whose likelihood is equal for a coefficient and its reciprocal."""
    n = 40
    shocks = np.random.default_rng(seed).normal(size=n + 1)
    # The sine transform diagonalises the covariance.
    angle = np.pi * np.arange(1, n + 1) / (n + 1)
    y = np.sqrt(2 / (n + 1)) * np.sin(np.outer(angle, np.arange(1, n + 1)))
    y = y @ (shocks[1:] + 0.4 * shocks[:-1])
    with pm.Model() as model:
        theta, log_sd = pm.Normal("theta", 0, 3), pm.Normal("log_sd", 0, 2)
        sd = pt.exp(log_sd) * pt.sqrt(1 + theta**2 + 2 * theta * np.cos(angle))
        pm.Normal("y", 0, sd, observed=y)
    grid, scales = np.linspace(-18, 18, 2401), np.linspace(-4.5, 1.5, 151)
    shape = np.sqrt(1 + grid[:, None] ** 2 + 2 * grid[:, None] * np.cos(angle))
    log_joint = stats.norm.logpdf(y, 0, np.exp(scales)[:, None] * shape[:, None]).sum(-1)
    log_joint += stats.norm.logpdf(grid, 0, 3)[:, None] + stats.norm.logpdf(scales, 0, 2)
    return build_target_by_quadrature(
        model, "theta", grid, integrate_out(log_joint, scales), [-1.0, 1.0]
    )


def build_unsigned_effect(seed: int, group_count: int = 300) -> Target:
    """Build random effects about a squared parameter. The two modes differ in one coordinate."""
    rng = np.random.default_rng(seed)
    y = rng.normal(2.25, np.hypot(1, 0.8), group_count)
    with pm.Model() as model:
        root, sd = pm.Normal("root", 0.4, 1), pm.HalfNormal("spread", 1)
        pm.Normal("y", root**2 + sd * pm.Normal("z", shape=group_count), 1, observed=y)
    grid, sd_grid = np.linspace(-2, 2, 2001), np.linspace(0, 2, 201)
    variance = 1 + sd_grid**2
    squares = ((y - grid[:, None] ** 2) ** 2).sum(1)[:, None]
    log_joint = -(squares / variance + group_count * np.log(2 * np.pi * variance)) / 2
    log_joint += stats.norm.logpdf(grid, 0.4)[:, None] + stats.halfnorm.logpdf(sd_grid)
    return build_target_by_quadrature(model, "root", grid, integrate_out(log_joint, sd_grid), [0.0])


def build_prior_conflict(seed: int) -> Target:
    """Build a heavy-tailed prior and likelihood, with a mode 60 prior scales from zero."""
    y = np.random.default_rng(seed).normal(60, 0.5, 2)
    with pm.Model() as model:
        pm.StudentT("y", nu=2, mu=pm.StudentT("effect", nu=5), sigma=1, observed=y)
    grid = np.linspace(-100, 200, 60_001)
    log_joint = stats.t.logpdf(grid, 5) + stats.t.logpdf(y, 2, grid[:, None]).sum(1)
    return build_target_by_quadrature(model, "effect", grid, log_joint, [30.0])


def build_unsigned_trend(seed: int) -> Target:
    """Build a random walk whose scale has either sign, with two non-normal modes."""
    rng = np.random.default_rng(seed)
    y = rng.normal(rng.normal(0, 0.1, 300).cumsum(), 0.3)
    with pm.Model() as model:
        trend = pm.Normal("scale", 0, 0.3) * pt.cumsum(pm.Normal("z", shape=300))
        pm.Normal("y", trend, pm.HalfNormal("noise"), observed=y)
    return Target(model, {}, lambda draws: 1 * (draws["scale"] > 0), np.full(2, 0.5))


def build_four_labels(seed: int) -> Target:
    """Build label switching among four components: 24 modes."""
    return build_label_switching(seed, 4)


TARGETS = [
    build_discordant_labs,
    build_mirrored_position,
    build_flip_flop,
    build_rival_change_points,
    build_moving_average,
    build_unsigned_effect,
    build_prior_conflict,
    build_unsigned_trend,
    build_four_labels,
]
