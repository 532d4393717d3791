"""Mapping one mode's component onto another mode, so that their fitting errors cancel.

Independent fitting errors accumulate with the dimension until every jump is rejected. For modes of
similar shape, the map that matches the gradients at paired draws has no sampling error, and its
density ratios give the mass ratio. As in a jump, swept coordinates are copied unless the modes
differ in them.
"""

from dataclasses import replace

import numpy as np

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.core.compiled import Matrix, Vector
from pymc_vb.core.components import Component
from pymc_vb.core.metric import INVERSE_ROOT_TRANSPOSE, ROOT, Metric
from pymc_vb.core.mixture import draw_reference
from pymc_vb.core.progress import Progress
from pymc_vb.core.state import SEARCH_ROW
from pymc_vb.metrics.low_rank import LowRankFactor
from pymc_vb.search.masses import estimate_log_ratio
from pymc_vb.search.mode import Mode

_PAIR_COUNT = 16  # paired draws; modes of identical shape need only two
_MAX_ITERATIONS = 30  # updates of the map
_MAX_FAILURE_COUNT = 4  # updates that increase the error
_TOLERANCE = 0.1  # nats of sd in the log ratios, at which 5% of jumps are rejected
_MAX_LOG_SCALE_STEP = 0.3  # per iteration
_MAX_CURVATURE_RATIO = 4.0  # along one direction, per iteration
_OUTLIER_RATIO = 3.0  # of a singular value of the mismatch to the median
_MAX_DIRECTION_COUNT = 4  # corrected per iteration
_MIN_LOG_SCALE = 0.01  # absolute log scale below which a low-rank direction is dropped


def align_components(
    context: WarmupContext, mode: Mode, reference: Mode
) -> Progress[tuple[Component, float, float]]:
    """Return the component of `reference` mapped to `mode`, the log mass ratio and the overlap."""
    source, own = reference.component, mode.component
    train, test = reference.draws[::2][:_PAIR_COUNT], reference.draws[1::2]
    whitened = source.metric.whiten_offsets(train[:, : context.dimension] - source.centre)
    standard = source.metric.apply_factor(ROOT, whitened)
    logps, whitened_gradients = _evaluate_whitened(context, source, whitened, train)
    gradients = source.metric.apply_factor(INVERSE_ROOT_TRANSPOSE, whitened_gradients)
    curvature = 1 + (standard**2).mean(0) * (gradients**2).mean(0)

    moved = _replace_swept_values(train, source, own, mode.draws)
    ratio = np.exp(np.log(mode.sd / reference.sd).mean())
    metric = replace(source.metric, scale=source.metric.scale * ratio)
    best = trial = replace(source, centre=own.centre, metric=metric, histograms=own.histograms)
    min_error, damping, failure_count = np.inf, 1.0, 0
    for _ in range(_MAX_ITERATIONS):
        yield None
        new_logps, new_gradients = _evaluate_whitened(context, trial, whitened, moved)
        if (error := np.std(new_logps - logps)) < min_error:
            best, min_error, mismatch = trial, error, new_gradients - whitened_gradients
        else:
            damping, failure_count = damping / 2, failure_count + 1
        if not _TOLERANCE < min_error < np.inf or failure_count > _MAX_FAILURE_COUNT:
            break
        # Rescale outlying directions separately, since no diagonal scaling can correct them.
        directions = _find_outlying_directions(mismatch)
        projected, offset = mismatch @ directions.T, mismatch.mean(0)
        before = whitened_gradients @ directions.T
        curvature_ratio = (before + projected).std(0) / (before.std(0) + np.finfo(float).eps)
        offset += (projected.mean(0) * (1 / np.maximum(curvature_ratio, 1) - 1)) @ directions
        residual = source.metric.apply_factor(
            INVERSE_ROOT_TRANSPOSE, mismatch - projected @ directions
        )
        scaling = ((standard - standard.mean(0)) * residual).mean(0) / curvature
        scaling = np.exp(damping * np.clip(scaling, -_MAX_LOG_SCALE_STEP, _MAX_LOG_SCALE_STEP))
        factors = np.clip(curvature_ratio, 1 / _MAX_CURVATURE_RATIO, _MAX_CURVATURE_RATIO)
        metric = _scale_directions(best.metric, directions, factors ** (-damping / 2))
        metric = replace(metric, scale=metric.scale * scaling)
        middle = best.centre + best.metric.unwhiten_offsets(whitened.mean(0) + damping * offset)
        trial = replace(
            best, centre=middle - metric.unwhiten_offsets(whitened.mean(0)), metric=metric
        )

    forward = _compute_log_ratios(context, test, source, best)
    backward = _compute_log_ratios(context, mode.draws[: len(test)], best, source)
    is_finite = np.isfinite(backward).all()
    log_ratio, overlap = estimate_log_ratio(-backward, forward) if is_finite else (0.0, 0.0)
    return best, log_ratio, overlap


def _find_outlying_directions(rows: Matrix) -> Matrix:
    """Return the right singular vectors of centred `rows` with outlying singular values."""
    _, sizes, directions = np.linalg.svd(rows - rows.mean(0), full_matrices=False)
    return directions[sizes > _OUTLIER_RATIO * np.median(sizes)][:_MAX_DIRECTION_COUNT]


def _scale_directions(metric: Metric, directions: Matrix, factors: Vector) -> Metric:
    """Return `metric`, scaled by `factors` along orthogonal whitened `directions`."""
    factor = metric.factor or LowRankFactor(directions[:0], factors[:0])
    if not (len(directions) and isinstance(factor, LowRankFactor)):
        return metric
    span = np.linalg.qr(np.vstack([factor.basis, directions]).T)[0].T
    scaled = span + (span @ directions.T * (factors - 1)) @ directions
    root = factor.multiply_rows(ROOT, scaled) @ span.T
    _, scaling, vectors = np.linalg.svd(root)
    kept = np.abs(np.log(scaling)) > _MIN_LOG_SCALE
    return Metric(metric.scale, LowRankFactor(vectors[kept] @ span, scaling[kept]))


def _evaluate_whitened(
    context: WarmupContext, component: Component, whitened: Matrix, template: Matrix
) -> tuple[Vector, Matrix]:
    """Return logps and whitened gradients at `whitened`, with the swept values of `template`."""
    state, metric, positions = context.state, component.metric, template.copy()
    positions[:, : context.dimension] = component.centre + metric.unwhiten_offsets(whitened)
    logps, gradients = np.empty(len(positions)), np.empty_like(whitened)
    for i, position in enumerate(positions):
        logps[i] = state.set_position(SEARCH_ROW, position)
        gradients[i] = state.gradient[SEARCH_ROW]
    return logps + metric.log_volume, metric.whiten_gradients(gradients)


def _replace_swept_values(
    draws: Matrix, source: Component, image: Component, others: Matrix
) -> Matrix:
    """Return `draws` with the swept values of `others` where `image` and `source` differ."""
    differing = np.flatnonzero(source.histograms.find_disjoint_rows(image.histograms))
    moved, columns = draws.copy(), source.centre.size + differing
    moved[:, columns] = np.resize(others, draws.shape)[:, columns]
    return moved


def _compute_log_ratios(
    context: WarmupContext, draws: Matrix, source: Component, image: Component
) -> Vector:
    """Return unweighted log acceptance ratios of jumps of `draws` from `source` to `image`."""
    d, moved, ratios = context.dimension, draws, np.zeros(len(draws))
    if (differing := source.histograms.find_disjoint_rows(image.histograms)).any():
        mixture, image_draws = context.create_mixture([image], 1), np.empty_like(draws)
        for row in image_draws:
            draw_reference(context.state, mixture, SEARCH_ROW)
            row[:] = context.state.position[SEARCH_ROW]
        moved = _replace_swept_values(draws, source, image, image_draws)
        ratios += source.histograms.compute_logp(draws[:, d:], differing)
        ratios -= image.histograms.compute_logp(moved[:, d:], differing)
    whitened = source.metric.whiten_offsets(draws[:, :d] - source.centre)
    ratios += _evaluate_whitened(context, image, whitened, moved)[0]
    return ratios - _evaluate_whitened(context, source, whitened, draws)[0]
