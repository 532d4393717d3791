"""Windows that make a density proper along angles, which PyMC leaves periodic on the real line.

A window with a given centre multiplies the density. Its shifts by multiples of 2π sum to one, so
the distribution of the angle is unchanged, and the window only selects the period.
"""

import numpy as np
from scipy import stats

from pymc_vb.core.compiled import Vector, jit_function

TURN = 2 * np.pi
_SOFTNESS = 0.2  # radians: smooth enough for HMC, and the shifts sum to 1 within exp(-2π / 0.2)


@jit_function
def compute_log_window(offset: float) -> tuple[float, float]:
    """Return the log of σ((x + π) / s) − σ((x − π) / s) at x = `offset`, and its derivative."""
    above, below = (offset - np.pi) / _SOFTNESS, (-offset - np.pi) / _SOFTNESS
    derivative = (1 / (1 + np.exp(-below)) - 1 / (1 + np.exp(-above))) / _SOFTNESS
    return -np.logaddexp(0.0, above) - np.logaddexp(0.0, below), derivative


def wrap_angles(offsets: np.ndarray) -> np.ndarray:
    """Return `offsets` shifted by multiples of 2π into [−π, π]."""
    return offsets - TURN * np.rint(offsets / TURN)


def centre_angles(angles: np.ndarray) -> np.ndarray:
    """Return each column of `angles` shifted by multiples of 2π into its circular mean ± π."""
    mean = stats.circmean(angles, np.pi, -np.pi, axis=0) if angles.size else 0.0
    return mean + wrap_angles(angles - mean)


def draw_turns(offsets: Vector, rng: np.random.Generator) -> Vector:
    """Return `offsets` shifted by multiples of 2π drawn from their conditional distribution.

    The window is the density of a uniform variable on [−π, π] plus a logistic variable.
    """
    noise = rng.logistic(0, _SOFTNESS, offsets.size)
    return noise + wrap_angles(offsets - noise)
