"""A joint move along the direction in which swept and continuous coordinates covary.

Latent counts and their rate, for example, are so correlated that separate updates mix slowly.
"""

from typing import Self

import numpy as np

from pymc_vb.core.compiled import Matrix, Vector
from pymc_vb.core.components import Mixture
from pymc_vb.core.kernel import Kernel
from pymc_vb.core.mixture import compute_tempered_logp
from pymc_vb.core.state import PROPOSAL_ROW, State, apply_metropolis_test, copy_row, evaluate_row
from pymc_vb.core.structure import ModelStructure

_MIN_VARIANCE_RATIO = 4.0  # marginal over conditional variance, above which separate moves are slow
_AUTOCORRELATION_TIME = 3.0  # draws, assumed for a swept coordinate in a pilot
_MAX_SAMPLE_COUNT = 400  # rows in the fit, whose cost is cubic in the row count
_LOG_LENGTH_SD = 0.7  # of the log of a step's scale, which a slow pilot underestimates


class DirectionalKernel(Kernel):
    """A symmetric random-walk step along `direction`, with integers rounded at random."""

    direction: Vector

    def __init__(self, direction: Vector) -> None:
        self.direction = direction
        self.pack_fields()

    @classmethod
    def build_kernels(cls, structure: ModelStructure, samples: Matrix | None) -> list[Self]:
        """Return a kernel if swept and continuous columns of `samples` are strongly dependent."""
        if samples is None or not (structure.n_continuous and structure.n_swept):
            return []
        direction = _fit_direction(structure, samples[:: 1 + len(samples) // _MAX_SAMPLE_COUNT])
        return [] if direction is None else [cls(direction)]


@DirectionalKernel.implement
def apply_directional(
    kernel: DirectionalKernel, state: State, mixture: Mixture, row: int, beta: float
) -> None:
    """Propose one step of `row` along `kernel.direction`, at the cost of one evaluation."""
    rng, d = state.rng, state.gradient.shape[1]
    length = rng.standard_normal() * np.exp(_LOG_LENGTH_SD * rng.standard_normal())
    copy_row(state, row, PROPOSAL_ROW)
    for i in range(kernel.direction.size):
        step, is_integer = length * kernel.direction[i], i >= d and state.is_integer[i - d]
        state.position[PROPOSAL_ROW, i] += np.floor(step + rng.random()) if is_integer else step
    evaluate_row(state, PROPOSAL_ROW)
    log_ratio = compute_tempered_logp(state, mixture, PROPOSAL_ROW, beta)
    apply_metropolis_test(state, row, log_ratio - compute_tempered_logp(state, mixture, row, beta))


def _fit_direction(structure: ModelStructure, samples: Matrix) -> Vector | None:
    """Return the slopes of `samples` on the best predictor of the swept coordinates, or None."""
    d, n = structure.n_continuous, len(samples)
    is_variable = np.logical_not(structure.has_exact_support) & (samples[:, d:].std(0) > 0)
    if not (swept := d + np.flatnonzero(is_variable)).size:
        return None
    centred = samples - samples.mean(0)
    standardised = centred / np.maximum(centred.std(0), np.finfo(float).tiny)
    # The leading singular vector of the cross-covariance, through the n × n Gram matrix.
    values, vectors = np.linalg.eigh(standardised[:, swept] @ standardised[:, swept].T)
    cross = standardised[:, :d].T @ (vectors * np.sqrt(np.abs(values)))
    score = standardised[:, :d] @ np.linalg.svd(cross, full_matrices=False)[0][:, 0]
    slopes = score @ centred / (n * score.std())
    variance = centred[:, swept].var(0)
    residual = np.maximum(variance - slopes[swept] ** 2, np.finfo(float).eps * variance)
    if not (slopes[swept] ** 2 / residual - _AUTOCORRELATION_TIME / n).sum() > _MIN_VARIANCE_RATIO:
        return None

    # Shrink `slopes` towards a linear fit on the means, since noisy slopes cause rejections.
    design = np.column_stack([np.ones(swept.size), samples[:, swept].mean(0)])
    line = design @ np.linalg.lstsq(design, slopes[swept])[0]
    noise = _AUTOCORRELATION_TIME * residual / n
    signal = max(np.mean((slopes[swept] - line) ** 2 - noise), 0)
    direction = np.concatenate([slopes[:d], np.zeros(structure.n_swept)])
    direction[swept] = line + (slopes[swept] - line) * signal / (signal + noise)
    return direction
