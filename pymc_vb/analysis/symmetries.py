"""Label switching and sign flips, as operations on rows of draws.

For each row, `find_nearest` chooses the group element that gives the copy nearest to a `Reference`,
and `apply_group_element` applies it in place. One element is broadcast to any number of rows.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from pymc_vb.core.compiled import IndexMatrix, Indices, Matrix, Vector

#: Minimum |mean| / sd, in one copy, of a quantity whose sign differs between copies, for the copies
#: to count as separated. A folded normal has a ratio of 1.3, and a folded uniform 1.7.
_MIN_SEPARATION = 2.0


class Reference(NamedTuple):
    """The target copy, as a `mean` and `precision` per entry. A precision of 0 ignores an entry."""

    mean: Vector
    precision: Vector


def _create_empty_indices() -> Indices:
    return np.empty(0, np.int64)


@dataclass(frozen=True)
class Permutation:
    """The permutations of `k` components.

    Attributes
    ----------
    tables : list of arrays of shape (n, k)
        Entries that are permuted, with a column for each component. A transition matrix has two.
    features : array of shape (n, k)
        The permuted entries that belong to a single component, and so identify it.
    labels : array
        Entries whose values are component indices.
    proportions : array
        Entries that are p for one of two components, and 1 − p for the other.
    signed : array
        The entries whose signs may flip as well.
    is_mixture : bool
        Whether the entries are known to be mixture components, even if the components overlap.
    """

    k: int
    tables: list[IndexMatrix]
    features: IndexMatrix
    labels: Indices = field(default_factory=_create_empty_indices)
    proportions: Indices = field(default_factory=_create_empty_indices)
    signed: Indices = field(default_factory=_create_empty_indices)
    is_mixture: bool = False

    @property
    def entries(self) -> Indices:
        """The indices of all entries that the symmetry changes."""
        parts = [self.labels, self.proportions, *map(np.ravel, self.tables)]
        return np.unique(np.concatenate(parts))

    def apply_group_element(self, rows: Matrix, order: IndexMatrix) -> None:
        """Move component `order[i, j]` of `rows[i]` to index j, in place."""
        for table in self.tables:
            rows[:, table] = np.take_along_axis(rows[:, table], order[:, None], axis=2)
        labels = rows[:, self.labels].astype(np.int64)
        rows[:, self.labels] = np.take_along_axis(np.argsort(order), labels, axis=1)
        proportions = rows[:, self.proportions]
        rows[:, self.proportions] = np.where(order[:, :1] == 0, proportions, 1 - proportions)

    def find_nearest(self, rows: Matrix, reference: Reference) -> IndexMatrix:
        """Return the orders that maximise the `reference` density of `rows`, ignoring signs."""
        values = self._extract_features(rows)
        mean = self._extract_features(reference.mean[None])[0]
        proportion_precision = np.tile(reference.precision[self.proportions, None], self.k)
        precision = np.vstack([reference.precision[self.features], proportion_precision])
        signed = np.zeros(len(mean), bool)
        signed[: len(self.features)] = np.isin(self.features, self.signed).all(1)
        centre = np.where(signed, 0, mean.mean(1))[:, None]  # avoids cancellation error
        values, weighted_mean = values - centre, (mean - centre) * precision
        # cost[i, j, c] is the cost of putting component c of row i at index j.
        cost = precision.T @ values**2 / 2 - weighted_mean[~signed].T @ values[:, ~signed]
        cost -= np.abs(weighted_mean[signed].T @ values[:, signed])
        if not len(mean):  # if there are only labels, count the labels that agree
            expected = np.rint(reference.mean[self.labels]) == np.arange(self.k)[:, None]
            cost -= 1.0 * expected @ (np.rint(rows[:, self.labels, None]) == np.arange(self.k))
        return np.array([linear_sum_assignment(each)[1] for each in np.nan_to_num(cost)])

    def find_canonical(self, rows: Matrix) -> IndexMatrix:
        """Return the component order that sorts the best-separated feature of aligned `rows`."""
        values = self._extract_features(rows)
        if not values.shape[1]:
            return np.arange(self.k)[None]
        mean = values.mean(0)
        centre = np.median(mean, axis=1, keepdims=True)
        separation = 1 + (_standardise_mean(values - centre) ** 2).sum(1)
        separation[np.isclose(mean.sum(1), 1)] = 0  # weights have the lowest priority
        return np.argsort(mean[separation.argmax()])[None]

    def select_separated_symmetry(self, rows: Matrix) -> "Permutation | None":
        """Return `self` if `is_mixture` or a gap in `rows` exceeds _MIN_SEPARATION, else None."""
        rows = rows.copy()
        # Components that differ only in sign are not separated.
        rows[:, self.signed] = np.abs(rows[:, self.signed])
        max_gap = self._compute_gaps(self._extract_features(rows)).max(initial=0)
        return self if self.is_mixture or max_gap > _MIN_SEPARATION else None

    def _extract_features(self, rows: Matrix) -> np.ndarray:
        """Return the features and proportions of `rows`, of shape (row, feature, component)."""
        if not self.proportions.size:
            return rows[:, self.features]
        proportions = rows[:, self.proportions, None]
        pairs = np.concatenate([1 - proportions, proportions], axis=2)
        return np.concatenate([rows[:, self.features], pairs], axis=1)

    @staticmethod
    def _compute_gaps(values: np.ndarray) -> Matrix:
        """Return the standardised gaps between adjacent components, per feature of `values`."""
        ascending = np.take_along_axis(values, np.argsort(values.mean(0))[None], axis=2)
        return _standardise_mean(np.diff(ascending))


@dataclass(frozen=True)
class SignFlips:
    """Sign symmetries. The entries in each column of `table` change sign together."""

    table: IndexMatrix

    @property
    def entries(self) -> Indices:
        """The indices of all entries that the symmetry changes."""
        return self.table.ravel()

    def apply_group_element(self, rows: Matrix, flipped: np.ndarray) -> None:
        """Negate the entries `table[:, j]` of `rows[i]` in place, where `flipped[i, j]` is true."""
        rows[:, self.table] *= np.where(flipped, -1.0, 1.0)[:, None]

    def find_nearest(self, rows: Matrix, reference: Reference) -> np.ndarray:
        """Return the flips that maximise the density of each of `rows` under `reference`."""
        weighted_mean = (reference.mean * reference.precision)[self.table]
        return np.einsum("iej,ej->ij", rows[:, self.table], weighted_mean) < 0

    def find_canonical(self, rows: Matrix) -> np.ndarray:
        """Return the flips that make each column's largest standardised mean in `rows` positive."""
        values = rows[:, self.table]
        best_entries = _standardise_mean(values).argmax(0)[None]
        return np.take_along_axis(values.mean(0), best_entries, axis=0) < 0

    def select_separated_symmetry(self, rows: Matrix) -> "SignFlips | None":
        """Return a copy with the `table` columns whose signs are separated in `rows`, or None."""
        is_separated = _standardise_mean(rows[:, self.table]).max(0) > _MIN_SEPARATION
        return replace(self, table=self.table[:, is_separated]) if is_separated.any() else None


type Symmetry = Permutation | SignFlips


def _standardise_mean(values: np.ndarray) -> np.ndarray:
    """Return the absolute mean of `values` over the rows, in standard deviations."""
    mean = np.abs(values.mean(0))
    return mean / (values.std(0) + np.finfo(float).eps * mean + np.finfo(float).tiny)
