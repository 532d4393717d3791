"""The pattern of a field's Hessian by bisection, and its entries by coloured differences."""

import numpy as np
from scipy import sparse

from pymc_vb.core.colouring import colour_rows
from pymc_vb.core.compiled import IndexMatrix, Indices, Vector
from pymc_vb.transforms.latent_field.field import MAX_DEGREE, MIN_RESPONSE, Field

_BRANCH_COUNT = 4  # parts of a range of columns at each level; 2 and 4 need equally many products
_MAX_COLOUR_COUNT = 40  # each costs one gradient in every Hessian


class HessianPattern:
    """The indices `pairs` of the diagonal and then of one triangle, with the columns' `colours`."""

    def __init__(self, pattern: sparse.csr_array, colours: Indices) -> None:
        triangle, diagonal = sparse.tril(pattern, -1).coords, np.arange(colours.size)
        self.pairs: IndexMatrix = np.hstack([[diagonal, diagonal], triangle])
        self.matrix, self.colours = pattern, colours
        self._masks = colours == np.arange(colours.max() + 1)[:, None]
        self._lookup = colours[self.pairs[1]] * colours.size + self.pairs[0]

    def compute_entries(self, field: Field) -> Vector:
        """Return the negative Hessian of `field` at `pairs`, without penalties (Curtis, 1974)."""
        field.measure_penalties()
        products = [field.multiply_hessian(field.scales * mask) for mask in self._masks]
        return np.take(products, self._lookup) / field.scales[self.pairs[1]]


def find_pattern(field: Field) -> HessianPattern | None:
    """Return the Hessian pattern of `field`, or None if it exceeds the degree or colour limit.

    Each level splits the ranges of columns that affect each row. One product tests every range of
    one colour, so the product count grows at most as the square root of the field's size.
    """
    n = field.indices.size
    rows, ranges, width = np.arange(n), np.zeros(n, np.int64), 1
    while width < n:
        width *= _BRANCH_COUNT
    probe = field.scales * field.rng.uniform(1, 2, n) * field.rng.choice([-1, 1], n)
    while True:
        pattern = sparse.csr_array((np.ones(rows.size, bool), (ranges, rows)), (-(-n // width), n))
        if width == 1:
            pattern = pattern + pattern.T + sparse.eye_array(n, dtype=bool)
        if np.bincount(rows, minlength=1).max() > MAX_DEGREE:
            return None
        # If neighbours have distant indices, most of the wide ranges need distinct colours.
        colours = colour_rows(pattern, n)
        if width == 1:
            return HessianPattern(pattern, colours) if colours.max() < _MAX_COLOUR_COUNT else None
        width //= _BRANCH_COUNT
        parents, branches = np.divmod(np.arange(n) // width, _BRANCH_COUNT)
        groups = colours[parents] * _BRANCH_COUNT + branches
        products = (field.multiply_hessian(probe * (groups == g)) for g in range(groups.max() + 1))
        responds = np.array([np.abs(product) * field.scales > MIN_RESPONSE for product in products])
        ranges = (ranges[:, None] * _BRANCH_COUNT + np.arange(_BRANCH_COUNT)).ravel()
        rows, ranges = (x[ranges * width < n] for x in (np.repeat(rows, _BRANCH_COUNT), ranges))
        is_kept = responds[groups[ranges * width], rows]
        rows, ranges = rows[is_kept], ranges[is_kept]
