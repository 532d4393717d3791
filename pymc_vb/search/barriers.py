"""Density barriers along a sequence of points."""

import numpy as np


def compute_barrier_depths(logps: np.ndarray) -> np.ndarray:
    """Return each row's depth in `logps` below min(preceding maximum, following maximum)."""
    before, after = np.maximum.accumulate(logps), np.maximum.accumulate(logps[::-1])[::-1]
    return np.minimum(before, after) - logps
