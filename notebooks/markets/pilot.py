"""A factor analysis with constant variances, which sets the parameterisation of the paths.

Nothing here changes the posterior. It only changes how fast that is sampled.
"""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

_DEGREES_OF_FREEDOM = 20  # assumed for the Student-t returns


class Pilot(NamedTuple):
    """Estimates for each path, the factors' first and the market's last.

    `level` is its log variance, `information` the Fisher information of a day's returns about
    `level`, and `innovations` its standardised return on each day.
    """

    level: np.ndarray
    information: np.ndarray
    innovations: np.ndarray


def run_pilot(returns: np.ndarray, anchors: list[int]) -> Pilot:
    """Fit by EM (Rubin and Thayer, 1982), and rotate the factors to the columns `anchors`."""
    y = np.clip(returns, *np.quantile(returns, [0.01, 0.99], axis=0))
    covariance, k = y.T @ y / len(y), len(anchors)
    total = np.diag(covariance)
    loadings, unique_variance = covariance[:, anchors] / np.sqrt(2 * total[anchors]), total / 2
    for _ in range(200):
        weights = np.linalg.solve(loadings @ loadings.T + np.diag(unique_variance), loadings)
        cross = covariance @ weights
        loadings = cross @ np.linalg.inv(np.eye(k) + weights.T @ (cross - loadings))
        unique_variance = np.maximum(total - (loadings * cross).sum(1), 1e-4 * total)

    rotation, triangle = np.linalg.qr(loadings[anchors].T)
    columns = np.hstack(
        [loadings @ rotation * np.sign(np.diag(triangle)), np.diag(np.sqrt(unique_variance))]
    )
    weights = np.linalg.solve(columns @ columns.T, columns)
    explained, moves = (columns * weights).sum(0), y @ weights
    local_sd = np.sqrt(ndimage.gaussian_filter1d(moves**2, 10, axis=0)) + 1e-12
    level = np.log([*np.diag(triangle) ** 2 + 1e-4 * total[anchors], *unique_variance])
    # The Fisher information about the log scale of a Student-t.
    market = len(total) / 2 * _DEGREES_OF_FREEDOM / (_DEGREES_OF_FREEDOM + len(total) + 2)
    innovations = np.pad(np.sqrt(explained) * moves / local_sd, ((0, 0), (0, 1)))
    return Pilot(np.append(level, 0), np.append(explained**2 / 2, market), innovations)
