"""The order of magnitude of each continuous coordinate, before any draws exist."""

from collections.abc import Callable

import numpy as np

from pymc_vb.core.compiled import Matrix, Vector
from pymc_vb.core.target import Prior, Target

_ADAPTABLE_RATIO = 1024.0  # maximum ratio between a unit and the true scale; warm-up adapts it
_MAX_SCALE_CHANGE = 2.0**16  # in one iteration, upwards or after leaving the support
_MAX_ITERATION_COUNT = 24  # reaches scales of 1e±100


def compute_prior_scales(draws: Matrix) -> Vector:
    """Return a robust sd of each column of `draws`, or 1 for a constant column (a flat prior)."""
    scales = np.subtract(*np.quantile(draws, [0.84, 0.16], axis=0)) / 2
    return np.where(scales > 0, scales, 1.0)


def estimate_units(
    target: Target,
    prior: Prior,
    evaluate_density: Callable[[Vector], tuple[float, Vector]],
    position: Vector,
) -> Vector:
    """Return, per coordinate, the scale nearest 1 within a factor 1,024 of its conditional sd.

    Jitter and initial metrics use these units, so that sampling is insensitive to the model's
    scaling. Coordinates that PyMC has transformed are dimensionless, with a unit of 1. Where the
    curvature is unknown, or a Python Op makes it expensive, the prior sd is an upper bound.
    """
    structure, d = target.structure, target.structure.n_continuous
    is_dimensionless = np.isin(range(d), np.r_[structure.bounded, structure.angles])
    sd = np.full(d, np.nan)
    if not (target.calls_python or is_dimensionless.all()):
        sd = _estimate_conditional_sd(target, evaluate_density, position, is_dimensionless)
    prior_sd = prior.get_finite_draws()[:, :d].std(0)
    sd = np.where(np.isfinite(sd), sd, np.where(prior_sd > 0, np.fmin(prior_sd, 1), 1))
    return np.where(is_dimensionless, 1, np.clip(1, sd / _ADAPTABLE_RATIO, sd * _ADAPTABLE_RATIO))


def _estimate_conditional_sd(
    target: Target,
    evaluate_density: Callable[[Vector], tuple[float, Vector]],
    position: Vector,
    is_dimensionless: np.ndarray,
) -> Vector:
    """Return conditional sds at `position` by Ruiz (2001) equilibration, non-finite if unknown."""
    d, rng = is_dimensionless.size, np.random.default_rng(0)
    logp, gradient = evaluate_density(position)
    gradient, scale, sd = gradient.copy(), np.ones(d), np.full(d, np.nan)

    def evaluate_offset(offset: Vector) -> tuple[float, Vector]:
        return evaluate_density(position + np.pad(offset, (0, position.size - d)))

    for _ in range(_MAX_ITERATION_COUNT if logp > -np.inf else 0):
        if target.has_gradient:
            step = scale * rng.choice([-1, 1], d) * rng.uniform(0.5, 1, d)
            moved_logp, moved_gradient = evaluate_offset(step)
            curvature = np.abs(moved_gradient - gradient) * scale
            curvature[:] = curvature if moved_logp > -np.inf else np.inf
        else:
            steps = (scale * (np.arange(d) == i) for i in range(d))
            sums = [evaluate_offset(step)[0] + evaluate_offset(-step)[0] for step in steps]
            curvature = np.abs(np.array(sums) - 2 * logp)
        with np.errstate(divide="ignore"):
            ratio = np.where(np.isfinite(curvature), curvature**-0.5, np.nan)
        sd = np.where(np.isnan(ratio), sd, scale * ratio)
        if (np.abs(np.log(ratio)) < np.log(_ADAPTABLE_RATIO))[~is_dimensionless].all():
            break
        scale *= np.minimum(np.nan_to_num(ratio, nan=1 / _MAX_SCALE_CHANGE), _MAX_SCALE_CHANGE)
        scale[is_dimensionless] = np.minimum(scale[is_dimensionless], 1)
    return sd
