"""Detection and summaries of circular parameters."""

import numpy as np
from scipy.stats import circmean

from pymc_vb.core.angles import TURN, wrap_angles
from pymc_vb.diagnostics.draws import Draws, Names

_EDGE_DRAW_COUNT = 20  # draws at each end of the range, whose spacing estimates the edge density
_MAX_GAP_FRACTION = 0.25  # of the span of the edge draws, for a density continuous at the ends
_MAX_GAP = 0.05  # radians without draws at the ends of the range
_TOLERANCE = 1e-6  # radians of rounding error


def find_angles(draws: Draws, circ_var_names: Names = None) -> np.ndarray:
    """Return a mask of the angles in `draws`, from `circ_var_names` or else from the values.

    A stored run does not record which variables are circular. Wrapping affects only variables whose
    draws reach both ends of [−π, π] or [0, 2π] without exceeding them, which is detectable.
    """
    variables = draws.parameters["variable"].values
    if circ_var_names is not None:
        names = [circ_var_names] if isinstance(circ_var_names, str) else list(circ_var_names)
        if unknown := [name for name in names if name not in draws.dataset]:
            raise ValueError(
                f"circ_var_names has {unknown}, which are not among the selected variables "
                f"{list(draws.dataset)}. Check the names, and var_names."
            )
        return np.isin(variables, names)
    values = draws.values.reshape(len(variables), -1)
    low, high = values.min(1), values.max(1)
    in_one_period = np.zeros(len(values), bool)
    for start in (-np.pi, 0.0):
        outside = ~((low >= start - _TOLERANCE) & (high <= start + TURN + _TOLERANCE))
        in_one_period |= ~np.isin(variables, np.unique(variables[outside]))
    gap = TURN - (high - low)
    angles = in_one_period & (gap < _MAX_GAP)
    ordered, last = np.sort(values[angles]), min(_EDGE_DRAW_COUNT, values.shape[1] // 2)
    span = ordered[:, last] - ordered[:, 0] + ordered[:, -1] - ordered[:, -1 - last]
    angles[angles] = gap[angles] < _MAX_GAP_FRACTION * span
    return angles


def unwrap_about_mean(angles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the circular mean of each row of `angles`, and `angles` within π of that mean."""
    mean = circmean(angles, high=np.pi, low=-np.pi, axis=1)
    mean = np.where(angles.max(1) > np.pi + _TOLERANCE, mean % TURN, mean)  # range [0, 2π]
    return mean, mean[:, None] + wrap_angles(angles - mean[:, None])
