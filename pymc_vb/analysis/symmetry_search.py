"""Numerical search for the permutations and sign flips under which a model's density is invariant.

The sampler uses a faster heuristic, in `density/relabelling.py`, which affects only efficiency.
This search uses stored draws, tests each axis separately, and can return several symmetries.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, combinations, islice, product

import numpy as np
from pytensor.graph import ancestors

from pymc_vb.analysis.natural_density import NaturalDensity, estimate_rounding_error, sum_terms
from pymc_vb.analysis.symmetries import Permutation, SignFlips, Symmetry
from pymc_vb.core.compiled import IndexMatrix, Indices, Matrix
from pymc_vb.density.variables import depends_on

type Move = Callable[[Matrix], None]

_MAX_COMPONENT_COUNT = 100  # a longer axis is not tested for permutations
_MAX_ENUMERATED_LENGTH = 20  # of an axis; all signs along a longer axis must flip independently
_MAX_SUBSET_COUNT = 256  # variable subsets tested in each of ascending and descending size


class SymmetryTester:
    """Tests the invariance of `density` at each of `rows` that has a finite log density."""

    def __init__(self, density: NaturalDensity, rows: Matrix) -> None:
        self.density, model = density, density.model
        baselines = [(row, density.compute_terms(row)) for row in rows]
        self._baselines = [
            (row, terms) for row, terms in baselines if np.isfinite(sum_terms(terms))
        ]
        if not self._baselines:
            raise ValueError("The model has no density at these draws. Pass the model of the run.")
        self._observed = [rv.name for rv in model.observed_RVs]
        free = set(model.free_RVs)
        self._roots = {rv.name for rv in free if free.isdisjoint(ancestors(rv.owner.inputs))}

    def is_symmetry(self, move: Move) -> bool:
        """Return whether `move` preserves the joint density and that of each observation."""
        for before, after in self._evaluate_move(move):
            tolerance = estimate_rounding_error(before)
            if not abs(sum_terms(after) - sum_terms(before)) <= tolerance or not all(
                np.allclose(after[name], before[name], 0, tolerance) for name in self._observed
            ):
                return False
        return True

    def preserves_prior(self, name: str, move: Move) -> bool:
        """Return whether `move`, of the variable `name` alone, could be part of a symmetry."""
        before, after = next(self._evaluate_move(move))
        change = abs(after[name].sum() - before[name].sum())
        if name in self._roots:
            return bool(change <= estimate_rounding_error(before))
        return bool(np.isfinite(change))

    def _evaluate_move(self, move: Move) -> Iterator[tuple[dict, dict]]:
        for row, before in self._baselines:
            moved = row[None].copy()
            move(moved)
            yield before, self.density.compute_terms(moved[0])


def find_symmetries(tester: SymmetryTester, rows: Matrix) -> list[Symmetry]:
    """Return the permutations, then the sign flips, that pass `tester` in the ranges of `rows`."""
    density = tester.density
    lengths = {n for columns in density.columns.values() for n in columns.shape}
    integers = [c for name, c in density.columns.items() if not density.is_continuous(name)]
    counts = lengths | {2} | {int(rows[:, c].max()) + 1 for c in integers if c.size}
    sizes = {1} | lengths | {columns.size for columns in density.columns.values()}
    flips = [
        found for k in sorted(sizes - {0}, reverse=True) for found in _find_sign_flips(tester, k)
    ]
    flips = _remove_products(flips)
    signed = np.concatenate([np.empty(0, np.int64), *(found.entries for found in flips)])
    permutations = [
        replace(found, signed=signed)
        for k in sorted(counts)
        if 1 < k <= _MAX_COMPONENT_COUNT
        for found in _find_permutations(tester, rows, k)
    ]
    return [*permutations, *flips]


def _find_permutations(tester: SymmetryTester, rows: Matrix, k: int) -> Iterator[Permutation]:
    # A transposition and a cyclic shift generate every permutation.
    orders = np.array([[[1, 0, *range(2, k)]], [np.roll(np.arange(k), 1)]])
    model = tester.density.model
    mixtures = [rv for rv in model.basic_RVs if "Mixture" in type(rv.owner.op).__name__]

    def merge_permutations(parts: Sequence[Permutation]) -> Permutation:
        features, labels, proportions = (
            np.concatenate([getattr(part, name) for part in parts])
            for name in ("features", "labels", "proportions")
        )
        tables = [table for part in parts for table in part.tables]
        return Permutation(k, tables, features, labels, proportions)

    def is_invariant(parts: Sequence[Permutation]) -> bool:
        apply_group_element = merge_permutations(parts).apply_group_element
        return all(
            tester.is_symmetry(partial(apply_group_element, order=order)) for order in orders
        )

    options = {
        name: [
            part
            for part in _propose_permutations(tester.density, name, rows, k)
            if tester.preserves_prior(name, partial(part.apply_group_element, order=orders[1]))
        ]
        for name in tester.density.columns
    }
    covered = np.empty(0, np.int64)
    for chosen in _find_minimal_sets(options, is_invariant):
        found = merge_permutations(list(chosen.values()))
        # Mapping only a proportion p to 1 − p is a reflection, not a relabelling.
        if (found.tables or found.labels.size) and not np.isin(found.entries, covered).all():
            covered, moved = np.union1d(covered, found.entries), [model[name] for name in chosen]
            affects_mixture = any(depends_on(x, moved) for rv in mixtures for x in rv.owner.inputs)
            has_labels = bool(found.labels.size and found.tables)
            yield replace(found, is_mixture=affects_mixture or has_labels)


def _propose_permutations(
    density: NaturalDensity, name: str, rows: Matrix, k: int
) -> Iterator[Permutation]:
    """Yield the permutations of `name`: along one or two axes, as labels, or as a proportion."""
    columns, no_features = density.columns[name], np.empty((0, k), np.int64)
    axes = [axis for axis, length in enumerate(columns.shape) if length == k]
    for axis in axes:
        yield Permutation(k, [_build_index_table(columns, axis)], _build_index_table(columns, axis))
    for pair in combinations(axes, 2):
        diagonal = np.diagonal(columns, 0, *pair).reshape(-1, k)
        yield Permutation(k, [_build_index_table(columns, axis) for axis in pair], diagonal)
    values = rows[:, columns]
    if values.size and values.min() >= 0 and values.max() <= k - 1:
        if not density.is_continuous(name):
            yield Permutation(k, [], no_features, labels=columns.ravel())
        elif k == 2:
            yield Permutation(k, [], no_features, proportions=columns.ravel())


def _find_sign_flips(tester: SymmetryTester, k: int) -> Iterator[SignFlips]:
    """Yield the sign symmetries at each index of axes of length `k` (1 for a whole variable)."""
    tables = {}
    for name, columns in tester.density.columns.items():
        if tester.density.is_continuous(name) and columns.size:
            axis_tables = [
                _build_index_table(columns, axis) for axis, n in enumerate(columns.shape) if n == k
            ]
            tables[name] = [columns.reshape(-1, k)] if k in (1, columns.size) else axis_tables
    for indices in np.arange(k)[:, None] if k <= _MAX_ENUMERATED_LENGTH else [np.arange(k)]:
        # For a long axis, test a random subset and its complement instead of all sign patterns.
        half = np.random.default_rng(0).random((1, len(indices))) < 0.5
        patterns = [half, ~half] if len(indices) > 1 else [np.ones((1, 1), bool)]

        def is_invariant(parts: Sequence[IndexMatrix], patterns: list = patterns) -> bool:
            apply_group_element = SignFlips(np.vstack(parts)).apply_group_element
            return all(
                tester.is_symmetry(partial(apply_group_element, flipped=each)) for each in patterns
            )

        options = {
            name: [
                table[:, indices]
                for table in axis_tables
                if tester.preserves_prior(
                    name,
                    partial(SignFlips(table[:, indices]).apply_group_element, flipped=patterns[0]),
                )
            ]
            for name, axis_tables in tables.items()
        }
        for chosen in _find_minimal_sets(options, is_invariant):
            yield SignFlips(np.vstack(list(chosen.values())))


def _remove_products(flips: list[SignFlips]) -> list[SignFlips]:
    """Return `flips` without the entries that are products of flips with smaller tables."""
    kept: list[SignFlips] = []
    for found in sorted(flips, key=lambda each: len(each.table)):
        inside: list[Indices] = [
            other.table[:, np.isin(other.table, found.table).all(0)].ravel() for other in kept
        ]
        if not np.isin(found.table, np.concatenate([np.empty(0, np.int64), *inside])).all():
            kept.append(found)
    return kept


def _find_minimal_sets[Part](
    options: dict[str, list[Part]], is_invariant: Callable[[Sequence[Part]], bool]
) -> Iterator[dict[str, Part]]:
    """Yield the minimal sets of variables, with one option each, that satisfy `is_invariant`."""
    names = [name for name in options if options[name]]

    def enumerate_subsets(sizes: Sequence[int]) -> Iterator[frozenset[tuple[str, int]]]:
        for subset in chain.from_iterable(combinations(names, size) for size in sizes):
            for choices in product(*(range(len(options[name])) for name in subset)):
                yield frozenset(zip(subset, choices, strict=True))

    sizes = range(1, len(names) + 1)
    candidates = chain(
        islice(enumerate_subsets(sizes), _MAX_SUBSET_COUNT),
        islice(enumerate_subsets(sizes[::-1]), _MAX_SUBSET_COUNT),
    )
    found: list[frozenset[tuple[str, int]]] = []
    for candidate in sorted(dict.fromkeys(candidates), key=len):
        choices = dict(candidate)
        chosen = {name: options[name][choices[name]] for name in names if name in choices}
        is_minimal = not any(smaller <= candidate for smaller in found)
        if is_minimal and is_invariant(list(chosen.values())):
            found.append(candidate)
            yield chosen


def _build_index_table(columns: np.ndarray, axis: int) -> IndexMatrix:
    """Return a variable's `columns` as a matrix, with a column for each index of `axis`."""
    return np.moveaxis(columns, axis, -1).reshape(-1, columns.shape[axis])
