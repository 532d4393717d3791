"""Symmetries that are not along an array axis, as when components are separate variables.

A candidate symmetry maps each entry of one group of draws to an entry of a second group with the
same mean and variance. It is accepted if the model's density is invariant under it.
"""

from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from pymc_vb.analysis.alignment import are_same_mode, subsample_evenly
from pymc_vb.analysis.natural_density import NaturalDensity
from pymc_vb.analysis.symmetry_search import SymmetryTester
from pymc_vb.core.compiled import Indices, Matrix, Vector

_MAX_ENTRY_COUNT = 500  # continuous entries, since the cost of matching them is cubic
_MAX_GROUP_COUNT = 12  # largest groups, all pairs of which are compared
_MAX_MAP_COUNT = 120  # products of symmetries; 120 is the permutation count of 5 components
_SAMPLE_SIZE = 500  # draws that represent a group
_CHANGE_PENALTY = 0.01  # cost of a non-identity match, so that noise cannot swap entries
#: The offset and factor of each candidate map of an entry x: x, −x and 1 − x.
_AFFINE_FORMS = np.array([[0.0, 1.0], [0.0, -1.0], [1.0, -1.0]])


class _AffineMap(NamedTuple):
    """A map of rows: entry i of the result is `offset[i] + factor[i] * row[source[i]]`."""

    source: Indices
    offset: Vector
    factor: Vector

    def map_rows(self, rows: Matrix) -> Matrix:
        return self.offset + self.factor * rows[..., self.source]

    def map_rows_in_place(self, rows: Matrix) -> None:
        rows[:] = self.map_rows(rows)

    def compose_with(self, first: "_AffineMap") -> "_AffineMap":
        factor = self.factor * first.factor[self.source]
        return _AffineMap(first.source[self.source], self.map_rows(first.offset), factor)

    def get_key(self) -> bytes:
        return np.array(self).astype(np.int64).tobytes()


def merge_copies(tester: SymmetryTester, rows: Matrix, groups: list[Indices]) -> list[Indices]:
    """Return `groups` with symmetric copies merged, and align their `rows` in place."""
    density = tester.density
    groups = sorted(groups, key=len, reverse=True)
    if len(groups) < 2 or not 0 < density.get_continuous_indices().size <= _MAX_ENTRY_COUNT:
        return groups
    samples = [rows[subsample_evenly(group, _SAMPLE_SIZE)] for group in groups]
    maps = _find_maps(tester, samples[:_MAX_GROUP_COUNT])
    if len(maps) == 1:
        return groups
    merged: list[tuple[Matrix, list[Indices]]] = []
    for group, sample in zip(groups, samples, strict=True):
        for template, members in merged:
            best = _find_nearest_map(maps, sample, template)
            if are_same_mode(density, template, best.map_rows(sample)):
                members.append(group)
                break
        else:
            if merged:
                best = _find_nearest_map(maps, sample, merged[0][0])
            else:
                best = _find_canonical_map(maps, sample)
            merged.append((best.map_rows(sample), [group]))
        rows[group] = best.map_rows(rows[group])
    return [np.concatenate(members) for _, members in merged]


def _find_maps(tester: SymmetryTester, samples: list[Matrix]) -> list[_AffineMap]:
    """Return the identity, the symmetries found between pairs of `samples`, and their products."""
    size = tester.density.size
    identity = _AffineMap(np.arange(size), np.zeros(size), np.ones(size))
    maps, tried = {identity.get_key(): identity}, set[bytes]()
    for first, second in combinations(samples, 2):
        for candidate in _propose_maps(tester.density, identity, second, first):
            is_new = (key := candidate.get_key()) not in tried | maps.keys()
            if is_new and tester.is_symmetry(candidate.map_rows_in_place):
                maps[key] = candidate
            tried.add(key)
    generators, closure = list(maps.values()), list(maps.values())
    for known in closure:  # the list grows until it is closed under composition
        for product in (generator.compose_with(known) for generator in generators):
            if product.get_key() not in maps and len(closure) < _MAX_MAP_COUNT:
                maps[product.get_key()] = product
                closure.append(product)
    return closure


def _propose_maps(
    density: NaturalDensity, identity: _AffineMap, rows: Matrix, target: Matrix
) -> list[_AffineMap]:
    """Return the map matching the moments of `rows` to `target`, without and with a 0/1 swap."""
    continuous = density.get_continuous_indices()
    min_sd = np.finfo(float).eps * np.abs(target[:, continuous]).max() + np.finfo(float).tiny
    sd = rows[:, continuous].std(0) + min_sd
    target_sd = target[:, continuous].std(0)[:, None] + min_sd
    means = _AFFINE_FORMS[:, :1, None] + _AFFINE_FORMS[:, 1:, None] * rows[:, continuous].mean(0)
    cost = ((means - target[:, continuous].mean(0)[:, None]) / np.hypot(sd, target_sd)) ** 2
    cost += np.log(sd / target_sd) ** 2 + _CHANGE_PENALTY
    cost[0] -= _CHANGE_PENALTY * np.eye(continuous.size)
    entries, sources = linear_sum_assignment(np.nan_to_num(cost.min(0)))
    candidate = _AffineMap(*(part.copy() for part in identity))  # type: ignore[arg-type]
    candidate.source[continuous] = continuous[sources]
    forms = _AFFINE_FORMS[cost.argmin(0)[entries, sources]]
    candidate.offset[continuous], candidate.factor[continuous] = forms.T

    binary = np.isin(rows, (0, 1)).all(0)
    binary[continuous] = False
    offset, factor = np.where(binary, 1, candidate.offset), np.where(binary, -1, candidate.factor)
    return [candidate, _AffineMap(candidate.source, offset, factor)]


def _find_nearest_map(maps: list[_AffineMap], sample: Matrix, template: Matrix) -> _AffineMap:
    mean, target_mean = sample.mean(0), template.mean(0)
    scale = template.std(0) + np.finfo(float).eps * (1 + np.abs(target_mean))
    return min(maps, key=lambda each: (((each.map_rows(mean) - target_mean) / scale) ** 2).sum())


def _find_canonical_map(maps: list[_AffineMap], sample: Matrix) -> _AffineMap:
    """Return the entry of `maps` that lexicographically minimises the mapped mean of `sample`."""
    mean = sample.mean(0)
    return min(
        maps,
        key=lambda each: (np.abs(each.map_rows(mean)).tolist(), (-each.map_rows(mean)).tolist()),
    )
