"""Fitting a Student-t to a window of draws, with selection on held-out draws."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.core.compiled import Matrix
from pymc_vb.core.components import Component

_DF_GRID = 2.0 ** np.arange(10)
_MAX_DENSE_DIMENSION = 100  # up to this dimension, a dense metric is always used
_FIT_BUDGET = 1e5  # microseconds


class StudentFit(NamedTuple):
    """A Student-t `component` with `df` degrees of freedom, and its mean log density `score`."""

    score: float
    component: Component
    df: float


def fit_tails(component: Component, draws: Matrix, rescale: bool) -> StudentFit:
    """Return `component` with `df` fitted to `draws`, and its scale too if `rescale`."""
    d, metric = component.centre.size, component.metric
    radii = (metric.whiten_offsets(draws - component.centre) ** 2).sum(1)
    nu = np.minimum(_DF_GRID, 8.0 + 4 * d)  # underestimating `df` is the safer error
    median = np.median(radii)
    squares = median / (d * special.fdtri(d, nu, 0.5)) if rescale and median else np.ones(nu.size)
    scores = special.gammaln((nu + d) / 2) - special.gammaln(nu / 2) - d / 2 * np.log(nu * squares)
    scores -= (nu + d) / 2 * np.log1p(radii[:, None] / (nu * squares)).mean(0) + metric.log_volume
    best = int(np.argmax(np.nan_to_num(scores, nan=-np.inf)))
    metric = replace(metric, scale=metric.scale * np.sqrt(squares[best]))
    return StudentFit(float(scores[best]), replace(component, metric=metric), float(nu[best]))


def fit_component(
    context: WarmupContext,
    component: Component,
    positions: Matrix,
    gradients: Matrix | None,
    kind: str,
) -> Component:
    """Return `component` fitted to `positions`, and to `gradients` unless they are None."""
    centre = positions.mean(0)
    if gradients is not None:
        # Between boundaries logp may be constant or linear, so its gradient determines no scale.
        sd = positions.std(0)
        is_flat = (gradients.std(0) * sd < 1e-7) & (sd > 0)
        gradients = np.where(
            is_flat, (centre - positions) / np.where(is_flat, sd, 1) ** 2, gradients
        )
    if kind == "auto" and context.dimension <= _MAX_DENSE_DIMENSION:
        kind = "dense"
    metric = context.fit_metric(positions, gradients, component.metric, kind, _FIT_BUDGET)
    if gradients is not None:
        # A Newton step of bounded length corrects the Monte Carlo error of the mean.
        whitened = metric.whiten_gradients(gradients.mean(0))
        whitened /= max(np.linalg.norm(whitened) / (2 * np.sqrt(context.dimension)), 1.0)
        centre = centre + metric.unwhiten_offsets(whitened)
    return context.apply_user_settings(replace(component, centre=centre, metric=metric))


def refit_student_t(
    context: WarmupContext,
    component: Component,
    draws: Matrix,
    pairs: Matrix,
    has_mixed: bool,
    cross_validate: bool,
) -> tuple[StudentFit, bool]:
    """Return the top-scoring fit to `draws`, and whether more than `component`'s scale changed.

    `pairs` stacks positions and their gradients, from the first two thirds of the window.
    Gradients extrapolate beyond the draws, and moments are robust to kinks and noise, so the last
    third selects the estimator if `cross_validate`. The scale is fitted only if `has_mixed`.
    """
    split = 2 * len(draws) // 3
    train, test = draws[:split], draws[split:]
    requested = "diagonal" if context.fixed_metric else context.settings.metric
    kinds = (
        (requested, "diagonal") if requested == "auto" and context.dimension > 1 else (requested,)
    )
    has_gradients = len(np.unique(pairs[0, :, 0])) > 2
    if has_gradients and not cross_validate:
        fitted = fit_component(context, component, pairs[0], pairs[1], requested)
        return fit_tails(fitted, draws, False), True

    def iterate_candidates() -> Iterator[tuple[Component, str | None]]:
        yield component, None
        for kind in kinds:
            if has_gradients:
                yield fit_component(context, component, pairs[0], pairs[1], kind), None
            yield fit_component(context, component, train, None, kind), kind

    best, moment_kind = max(
        iterate_candidates(), key=lambda entry: fit_tails(entry[0], test, has_mixed).score
    )
    if moment_kind:
        best = fit_component(context, component, draws, None, moment_kind)
    return fit_tails(best, draws, has_mixed), best is not component
