"""Stochastic Lanczos quadrature of the Hessian's log determinant (Ubaru, Chen and Saad, 2017)."""

import numpy as np

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.core.compiled import Vector
from pymc_vb.core.components import Mixture
from pymc_vb.search.lanczos import GRADIENT, LATEST, run_lanczos

_MAX_STEPS = 12  # Hessian products, which resolve a condition number of about 100
_MIN_CURVATURE = 0.1  # relative to the median; a smaller curvature does not determine a width


def compute_log_volume(context: WarmupContext, mixture: Mixture, scales: Vector) -> float:
    """Return minus half the log determinant of the negative Hessian at SEARCH_ROW.

    Component 0's metric times `scales` is the preconditioner. Its errors bias the result down.
    """
    d = context.dimension
    scratch, matrix = np.zeros((GRADIENT + 1, d)), np.zeros((min(_MAX_STEPS, d),) * 2)
    scratch[LATEST] = np.sign(context.rng.random(d) - 0.5) / np.sqrt(d)
    n = run_lanczos(context.state, mixture, scales, scratch, matrix)
    volume = mixture.log_volume[0] + np.log(scales).sum()
    if n == 0:
        return volume
    values, vectors = np.linalg.eigh(matrix[:n, :n])
    values, weights = np.abs(values), vectors[0] ** 2
    min_value = _MIN_CURVATURE * max(values[np.searchsorted(weights.cumsum(), 0.5)], _MIN_CURVATURE)
    return volume - d / 2 * weights @ np.log(np.maximum(values, min_value))
