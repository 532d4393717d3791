"""Grouping components into modes, since one mode, such as a funnel, may need several."""

import numpy as np

from pymc_vb.core.compiled import Indices, Matrix, Vector

_MIN_EXIT_FRACTION = 0.005  # of moves, at which a region is merged, since local moves then exit it


def label_modes(weights: Vector, exits: Matrix) -> Indices:
    """Return each component's mode label, by decreasing mass, grouping those linked by `exits`.

    `exits[i, j]` is the fraction of moves from component i to j. The region with the highest exit
    rate is repeatedly merged into its main destination, so no low-mass region joins two modes.
    """
    flow = weights[:, None] * exits
    flow = np.maximum(flow, flow.T)  # symmetric by detailed balance
    mass, region = weights.copy(), np.arange(weights.size)
    while True:
        np.fill_diagonal(flow, 0)
        exit_rates = flow.sum(1) / np.where(mass > 0, mass, np.inf)
        if exit_rates.max() < _MIN_EXIT_FRACTION:
            return np.argsort(np.argsort(-mass, kind="stable"))[region]
        i = exit_rates.argmax()
        j = flow[i].argmax()
        flow[j], flow[:, j] = flow[j] + flow[i], flow[:, j] + flow[:, i]
        mass[j] += mass[i]
        flow[i] = flow[:, i] = mass[i] = 0
        region[region == i] = j
