"""The widths of a local maximum, and its images under possible symmetries."""

import numpy as np

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.core.compiled import Matrix, Vector
from pymc_vb.core.progress import Progress
from pymc_vb.surrogate.design_points import evaluate_logps

_MAX_ITERATIONS = 6  # for each axis, of two evaluations each
_DROP_RANGE = 0.1, 2.0  # nats of logp decrease that determine a width; a normal gives 0.5
_MAX_WIDTH_FACTOR = 30.0  # change of a width in one iteration


def count_width_evals(d: int) -> int:
    """Return the maximum evaluation count of `measure_widths` in `d` dimensions."""
    return 2 * _MAX_ITERATIONS * d


def measure_widths(
    context: WarmupContext, maximum: Vector, logp: float, initial_widths: Vector
) -> Progress[Vector]:
    """Return the distance along each axis at which `logp` decreases by 0.5, on the flatter side.

    Steps of that size are robust to solver noise, a kink, or a support boundary on one side.
    """
    widths = initial_widths.copy()
    for i, axis in enumerate(np.eye(context.dimension)):
        for _ in range(_MAX_ITERATIONS):
            probes = maximum + np.outer([-1, 1], widths[i] * axis)
            drop = logp - (yield from evaluate_logps(context, probes)).max()
            factor = np.sqrt(0.5 / max(drop, np.finfo(float).eps))
            widths[i] *= np.clip(factor, 1 / _MAX_WIDTH_FACTOR, _MAX_WIDTH_FACTOR)
            if _DROP_RANGE[0] < drop < _DROP_RANGE[1]:
                break
    return widths


def build_symmetric_images(maximum: Vector) -> Matrix:
    """Return `maximum` with each sign flipped, with all flipped, and with each pair swapped.

    A simulator does not expose which parameters are exchangeable, such as two decay rates.
    """
    pairs = np.transpose(np.triu_indices(maximum.size, 1))
    swapped = np.tile(maximum, (len(pairs), 1))
    np.put_along_axis(swapped, pairs, maximum[pairs[:, ::-1]], axis=1)
    return np.vstack([maximum * (1 - 2 * np.eye(maximum.size)), -maximum, swapped])
