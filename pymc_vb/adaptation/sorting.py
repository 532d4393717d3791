"""Deciding whether to sort a mixture's components, and by which key."""

import numpy as np

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.core.compiled import Cube, Matrix, Vector
from pymc_vb.core.sorting import Sorting
from pymc_vb.core.structure import Relabelling

_TEST_DRAW_COUNT = 32  # draws at which the barrier is measured
_MIN_BARRIER_FRACTION = 0.9  # of the tested draws that must show a barrier
_MIN_BARRIER = 1.0  # nats
_CONTRAST_COUNT = 32  # random candidate sort keys, so that one spaces the components evenly
_ITERATION_COUNT = 2  # iteration 1 uses the last draw, and iteration 2 the sorted draws' means
_SOFTNESS = 0.5  # of the key's median sd: smooth enough for HMC, with little overlap between orders


def has_label_barrier(context: WarmupContext, relabelling: Relabelling, positions: Matrix) -> bool:
    """Return whether a density barrier separates the model `positions` from their relabellings.

    The mean of a draw's relabellings has identical components. Its density is at least the draw's
    if the density is log-concave, and at least _MIN_BARRIER nats lower if there is a barrier.
    """
    d, k, has_barrier = context.dimension, relabelling.rows.shape[1], []
    orders = [np.roll(np.arange(k), i) for i in range(k)]
    for draw in positions[:: 1 + len(positions) // _TEST_DRAW_COUNT]:
        rotations = np.array([relabelling.permute_components(draw, order) for order in orders])
        mean_logp = context.evaluate_density(np.r_[rotations[:, :d].mean(0), draw[d:]])[0]
        has_barrier.append(not mean_logp > context.evaluate_density(draw)[0] - _MIN_BARRIER)
    return bool(np.mean(has_barrier) >= _MIN_BARRIER_FRACTION)


def fit_sorting(relabelling: Relabelling, positions: Matrix, rng: np.random.Generator) -> Sorting:
    """Return a `Sorting` by the key that maximises the gaps between components in `positions`.

    The candidate keys are the single parameters and random contrasts between components. A contrast
    sums small differences over parameters, such as the allele frequencies of populations.
    """
    parameters = positions[:, relabelling.keys]  # draw, parameter, component
    parameters = parameters - parameters.mean(2, keepdims=True)
    means, variances = parameters[-1], (parameters**2).mean((0, 2))
    for _ in range(_ITERATION_COUNT):
        contrasts = rng.normal(size=(_CONTRAST_COUNT, means.shape[1])) @ means.T
        weights = _select_key(parameters, contrasts / np.where(variances > 0, variances, np.inf))
        aligned = np.take_along_axis(parameters, np.argsort(weights @ parameters)[:, None], 2)
        means, variances = aligned.mean(0), aligned.var(0).mean(1)
    return Sorting(relabelling, weights)


def _select_key(parameters: Cube, contrasts: Matrix) -> Vector:
    """Return weights for the row of `parameters` or `contrasts` with the largest relative gaps."""
    values = np.sort(np.hstack([parameters, contrasts @ parameters]), axis=-1)
    sd, count = np.maximum(values.std(0), np.finfo(float).tiny), parameters.shape[1]
    gaps = np.diff(values.mean(0)) / ((sd[:, 1:] + sd[:, :-1]) / 2)
    best = int(np.log(gaps + 1).sum(1).argmax())
    weights = np.eye(1, count, best)[0] if best < count else contrasts[best - count]
    return weights / (_SOFTNESS * np.median(sd[best]))
