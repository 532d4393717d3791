"""Fitting one exponent of a scale parent, shared by all of its possibly correlated children.

A random walk's entries are too correlated for separate conditional fits. The gradient in their
scale parent determines the partial non-centring that minimises the parent's dependence on them.
"""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from pymc_vb.core.compiled import IndexMatrix, Indices, Matrix
from pymc_vb.core.structure import Family
from pymc_vb.transforms.location_scale.columns import (
    COEFFICIENT_COUNT,
    EXPONENTS,
    LINEAR,
    OFFSET,
    SCALE_PARENT_COUNT,
    SCALED_PRECISION,
)
from pymc_vb.transforms.location_scale.conditional_fit import solve_least_squares

_MIN_CHILD_COUNT = 8  # per parent
_MIN_GAIN = 0.2  # in the log root mean square of a parent's gradient
_MIN_POWER = 0.1  # below it, the gain is from a shift, which the metric can represent


def fit_shared_scales(
    families: Sequence[Family], positions: Matrix, gradients: Matrix
) -> tuple[IndexMatrix, Matrix]:
    """Return the `members` and `coefficients` tables of `families`, parents before children."""
    members = [np.zeros((0, 2 + SCALE_PARENT_COUNT), np.int64)]
    tables = [np.zeros((0, COEFFICIENT_COUNT))]
    for children, rows in sorted(families, key=lambda family: family.children.size):
        shared = (row for row in rows if _MIN_CHILD_COUNT * np.unique(row).size <= children.size)
        fits = [(*_fit_power(children, row, positions, gradients), row) for row in shared]
        if fits:
            _, table, row = max(fits, key=lambda fit: fit[0])
            used = table[:, EXPONENTS] != 0
            members.append(np.column_stack([children, *[row] * (1 + SCALE_PARENT_COUNT)])[used])
            tables.append(table[used])
    return np.vstack(members), np.vstack(tables)


def _fit_power(
    children: Indices, parents: Indices, positions: Matrix, gradients: Matrix
) -> tuple[float, Matrix]:
    """Return the total gain, and the coefficients of `children` for x = m + exp(power × parent) z.

    The map adds power × Σ ((x − m) g + 1) to the parent's gradient, which is linear in the unknowns
    if m is linear in the child's mean.
    """
    distinct, group = np.unique(parents, return_inverse=True)
    x, g, parent_gradient = (
        positions[:, children].T,
        gradients[:, children].T,
        gradients[:, distinct].T,
    )
    group_sum = sparse.csr_array((np.ones(group.size), (group, np.arange(group.size))))
    mean = x.mean(1, keepdims=True)
    features = np.stack([group_sum @ part for part in ((x - mean) * g + 1, mean * g, g)], axis=1)
    weights = solve_least_squares(features, -parent_gradient, np.ones_like(parent_gradient))
    residual = parent_gradient + np.einsum("pf,pfn->pn", weights, features)
    gain = np.log((parent_gradient**2).mean(1) / (residual**2).mean(1)) / 2
    kept = (gain > _MIN_GAIN) & (np.abs(weights[:, 0]) > _MIN_POWER)
    power, by_mean, constant = weights[group].T
    table = np.zeros((group.size, COEFFICIENT_COUNT))
    table[:, SCALED_PRECISION], table[:, EXPONENTS] = 1, -2 * power * kept[group]
    table[:, OFFSET] = 2 * power * positions[:, parents].mean(0)
    table[:, LINEAR + 2] = mean[:, 0] - (by_mean * mean[:, 0] + constant) / power
    return float(gain[kept].sum()), table
