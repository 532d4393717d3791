"""Mapping of each draw to one copy of its mode, and merging of the groups that then coincide."""

from collections.abc import Sequence

import numpy as np

from pymc_vb.analysis.natural_density import NaturalDensity
from pymc_vb.analysis.symmetries import Permutation, Reference, Symmetry
from pymc_vb.core.compiled import Indices, Matrix
from pymc_vb.diagnostics.mode_labels import match_by_location

_FIT_ENTRY_COUNT = 1_000_000  # entries of the draws that a reference is fitted to
_FIT_DRAW_RANGE = (50, 1000)  # minimum and maximum draw count for fitting a reference
_BLOCK_ENTRY_COUNT = 2_000_000  # entries mapped at once, which bounds the temporary arrays
_MAX_ITERATIONS = 20  # upper bound on the iterations of one k-means run
_CONVERGED_FRACTION = 0.002  # of draws that may still change in the last iteration
_MAX_START_COUNT = 4  # k-means initialisations, to bound the cost as the variable count grows
_MIN_RELATIVE_VARIANCE = 1e-12  # of an entry's mean square, to keep every precision finite
_MIN_TEMPLATE_SIZE = 10  # minimum draws for the variance estimates that alignment uses
_LOGP_DRAW_COUNT = 12  # draws of each group whose log densities are compared
_MAX_LOGP_Z_SCORE = 5.0  # between the mean log densities of two copies of one mode


class Template:
    """Aligned draws `rows` of one mode, the `symmetries` that map to them, and its `groups`."""

    def __init__(self, rows: Matrix, symmetries: list[Symmetry]) -> None:
        self.rows, self.symmetries, self.reference = rows, symmetries, _fit_reference(rows)
        self.groups: list[Indices] = []

    def find_nearest_copies(self, rows: Matrix) -> Matrix:
        """Return the copy of each of `rows` that is nearest to the template."""
        return _map_to_reference(rows, self.symmetries, self.reference)


def align_groups(
    density: NaturalDensity, symmetries: list[Symmetry], rows: Matrix, groups: list[Indices]
) -> list[Indices]:
    """Align `rows` in place by `symmetries`, and return `groups` with copies of a mode merged.

    A group is a mode or a chain. In descending size, each is merged into the first template that
    it maps onto, or else becomes a template. So distinct modes are never merged.
    """
    templates: list[Template] = []
    sample_size = int(np.clip(_FIT_ENTRY_COUNT // density.size, *_FIT_DRAW_RANGE))
    for group in sorted(groups, key=len, reverse=True):
        sample = rows[subsample_evenly(group, sample_size)]
        matches = (
            t for t in templates if are_same_mode(density, t.rows, t.find_nearest_copies(sample))
        )
        if (template := next(matches, None)) is None:
            template = _build_template(density, symmetries, sample, templates[:1])
            templates.append(template)
        template.groups.append(group)
        block_size = max(_BLOCK_ENTRY_COUNT // density.size, 1)
        for block in np.split(group, range(block_size, len(group), block_size)):
            rows[block] = template.find_nearest_copies(rows[block])
    return [np.concatenate(template.groups) for template in templates]


def subsample_evenly(array: np.ndarray, max_count: int) -> np.ndarray:
    """Return up to `max_count` entries of `array`, evenly spaced along its first axis."""
    return array[np.linspace(0, len(array) - 1, min(max_count, len(array)), dtype=int)]


def are_same_mode(density: NaturalDensity, first: Matrix, second: Matrix) -> bool:
    """Return whether the draws `first` and `second` agree in location and in log density."""
    continuous = density.get_continuous_indices()
    columns = continuous if continuous.size else slice(None)
    if len(match_by_location([first[:, columns], second[:, columns]], [0, 1])) > 1:
        return False
    samples = (subsample_evenly(rows, _LOGP_DRAW_COUNT) for rows in (first, second))
    logps = [np.array([density.compute_logp(row) for row in sample]) for sample in samples]
    error = max(each.std() for each in logps) * np.sqrt(sum(1 / each.size for each in logps))
    return not abs(logps[0].mean() - logps[1].mean()) > _MAX_LOGP_Z_SCORE * max(error, 1.0)


def _build_template(
    density: NaturalDensity, symmetries: list[Symmetry], sample: Matrix, first: Sequence[Template]
) -> Template:
    """Return a template for a mode's `sample`, aligned to `first[0]` unless `first` is empty."""
    if first and len(sample) < _MIN_TEMPLATE_SIZE:
        return Template(first[0].find_nearest_copies(sample), first[0].symmetries)
    # Undoing one symmetry can make the copies of another appear separated, so repeat the test.
    while True:
        rows = _map_to_one_copy(density, symmetries, sample)
        separated = [kept for each in symmetries if (kept := each.select_separated_symmetry(rows))]
        if sum(s.entries.size for s in separated) == sum(s.entries.size for s in symmetries):
            break
        symmetries = separated
    # Apply the sign flips first, since the component order may depend on the signs.
    for each in reversed(separated):
        each.apply_group_element(rows, each.find_canonical(rows))
    for each in separated if first else ():
        each.apply_group_element(rows, each.find_nearest(rows.mean(0)[None], first[0].reference))
    return Template(rows, separated)


def _map_to_one_copy(density: NaturalDensity, symmetries: list[Symmetry], sample: Matrix) -> Matrix:
    """Return `sample` mapped to one copy: the k-means result with the minimum variance.

    Each k-means run starts at the same draw. The first uses all variables, and each later run uses
    one variable, since noise from an uninformative variable can dominate the distances.
    """
    pivot, features = sample[len(sample) // 2], np.zeros(density.size, bool)
    precision = _fit_reference(sample).precision
    for each in symmetries:
        if isinstance(each, Permutation):  # the components are not yet distinguished
            features[each.features] = True
            variance = sample[:, each.features].var((0, 2))[:, None]
            precision[each.features] = 1 / np.where(variance > 0, variance, np.inf)
    starts = [precision]
    for columns in density.columns.values():
        if features[columns].any() and features[columns].sum() < features.sum():
            ignored = features.copy()
            ignored[columns] = False
            starts.append(np.where(ignored, 0, precision))
    fits = [
        _run_k_means(sample, symmetries, Reference(pivot, p)) for p in starts[:_MAX_START_COUNT]
    ]
    continuous = density.get_continuous_indices()
    return max(fits, key=lambda rows: np.log(_fit_reference(rows).precision[continuous]).sum())


def _run_k_means(rows: Matrix, symmetries: list[Symmetry], reference: Reference) -> Matrix:
    rows = _map_to_reference(rows, symmetries, reference)
    for _ in range(_MAX_ITERATIONS):
        rows, previous = _map_to_reference(rows, symmetries, _fit_reference(rows)), rows
        if (rows != previous).any(1).mean() <= _CONVERGED_FRACTION:
            break
    return rows


def _map_to_reference(rows: Matrix, symmetries: list[Symmetry], reference: Reference) -> Matrix:
    rows = rows.copy()
    for each in symmetries:
        each.apply_group_element(rows, each.find_nearest(rows, reference))
    return rows


def _fit_reference(rows: Matrix) -> Reference:
    square = (rows**2).mean(0)
    min_variance = _MIN_RELATIVE_VARIANCE * np.where(square > 0, square, 1)
    return Reference(rows.mean(0), 1 / np.maximum(rows.var(0), min_variance))
