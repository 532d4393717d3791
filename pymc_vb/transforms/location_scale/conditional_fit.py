"""Fitting the conditional mean and scale of a variable's entries, given selected parents.

In a normal hierarchy the gradient in a child is exactly linear in the features used here, in both
the centred and non-centred forms. A regression on stored gradients therefore finds the child's
conditional distribution, also in parts of a funnel that no draw has reached.
"""

from collections.abc import Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

import numpy as np

from pymc_vb.core.compiled import Indices, Matrix
from pymc_vb.core.structure import Family
from pymc_vb.transforms.location_scale.columns import (
    COEFFICIENT_COUNT,
    CONSTANT_PRECISION,
    EXPONENTS,
    HAS_FACTOR,
    LINEAR,
    LINEAR_BY_LOCATION,
    OFFSET,
    QUADRATIC,
    SATURATION,
    SCALE_PARENT_COUNT,
    SCALED_PRECISION,
)

_SUBSET_SIZE = 16  # children, on which a variable's parents are selected
_POWERS = (2.0, -2.0, 1.0, -1.0)  # of a scale, or of a variance or a precision, in the precision
_MIN_GAIN = 0.1  # nats per gradient that each further parent must explain, above a chance fit
_MAX_EXACT_RESIDUAL = 1e-4  # fraction of the gradients' variance, which allows for rounding
_CHANCE_GAIN = 0.05  # nats per gradient that redundant terms explain by chance
_SATURATION_QUANTILES = (0.5, 0.8, 0.95)  # of e², at which it may saturate
_REWEIGHTING_COUNT = 3
_RIDGE = 1e-10  # of each feature's weight, so that exact fits stay exact
_MIN_FRACTION = 1e-6  # of the precision, for each of its two parts
_BLOCK_SIZE = 2**20  # feature values in one regression


class _Form(NamedTuple):
    """A choice among a family's parents: scale parents with their powers, and a location parent.

    A `factor` is a scale parent that multiplies the child directly, and is not on the log scale.
    The powers of e that are `omitted` are excluded from the linear term.
    """

    scales: tuple[tuple[int, float], ...] = ()
    location: int | None = None
    saturation: float | None = None
    is_quadratic: bool = False
    factor: int | None = None
    omitted: tuple[int, ...] = ()

    @property
    def is_scaled(self) -> bool:
        return bool(self.scales) or self.factor is not None


def fit_conditionals(
    families: Sequence[Family], positions: Matrix, gradients: Matrix
) -> tuple[np.ndarray, Matrix, bool]:
    """Return the `members` and `coefficients` tables of `families`, parents before children.

    Also return whether the tables explain `gradients` exactly, and so hold for all parent values.
    """
    selected = []
    for family in families:
        rows = np.unique(np.linspace(0, family.children.size - 1, _SUBSET_SIZE).astype(int))
        subset = Family(family.children[rows], family.parents[:, rows])
        form, gain = _select_form(subset, positions, gradients)
        if form.is_scaled or form.is_quadratic:
            selected.append((gain * family.children.size, family, form))

    kept: dict[int, tuple[Family, _Form]] = {}
    order: list[int] = []
    for _, family, form in sorted(selected, key=lambda entry: -entry[0]):
        trial = kept | {int(family.children[0]): (family, form)}
        graph = {
            name: [
                other
                for other in trial
                if np.isin(_get_parents(*trial[name]), trial[other][0].children).any()
            ]
            for name in trial
        }
        try:
            order, kept = list(TopologicalSorter(graph).static_order()), trial
        except CycleError:  # in a dependency cycle, keep the family with the larger gain
            continue

    members = [np.zeros((0, 2 + SCALE_PARENT_COUNT), np.int64)]
    tables = [np.zeros((0, COEFFICIENT_COUNT))]
    residuals = []
    for family, form in (kept[name] for name in order):
        members.append(np.column_stack([family.children, *_get_parents(family, form)]))
        block_count = 1 + family.children.size * len(positions) * COEFFICIENT_COUNT // _BLOCK_SIZE
        for part in np.array_split(np.arange(family.children.size), block_count):
            subset = Family(family.children[part], family.parents[:, part])
            coefficients, _, unexplained = _fit_form_coefficients(
                subset, form, positions, gradients
            )
            tables.append(coefficients)
            residuals.append(unexplained)
    table = np.vstack(tables)
    is_exact = bool(max(residuals, default=1) < _MAX_EXACT_RESIDUAL and np.isfinite(table).all())
    return np.vstack(members), table, is_exact


def _get_parents(family: Family, form: _Form) -> list[Indices]:
    """Return the location and scale parents of `form`, repeating a parent in unused columns."""
    used = [form.location, *(parent for parent, _ in form.scales)]
    used = [*used, *[None] * (SCALE_PARENT_COUNT - len(used)), form.factor]
    used = used[: 1 + SCALE_PARENT_COUNT]
    filler = next(parent for parent in used if parent is not None)
    return [family.parents[filler if parent is None else parent] for parent in used]


def _select_form(family: Family, positions: Matrix, gradients: Matrix) -> tuple[_Form, float]:
    """Return the greedily selected form of `family`, and its gain in nats over a linear form."""

    def compute_loss(form: _Form) -> float:
        return _fit_form_coefficients(family, form, positions, gradients)[1]

    best = _Form()
    min_loss = linear_loss = compute_loss(best)
    while True:
        value, form = min(
            ((compute_loss(form), form) for form in _iterate_neighbours(best, len(family.parents))),
            default=(np.inf, best),
            key=lambda entry: entry[0],
        )
        if not value < min_loss - _MIN_GAIN:
            break
        best, min_loss = form, value
        if not (best.is_scaled or best.is_quadratic):
            linear_loss = min_loss
    # Omit terms that only fit noise, since they extrapolate poorly to e outside the draws.
    for power in (2, 0, 1) if best.is_scaled else ():
        form = best._replace(omitted=(*best.omitted, power))
        if compute_loss(form) < min_loss + _CHANCE_GAIN:
            best = form
    return best, linear_loss - min_loss


def _iterate_neighbours(form: _Form, parents: int) -> Iterator[_Form]:
    used = [parent for parent, _ in form.scales] + [form.factor] * (form.factor is not None)
    for parent in range(parents):
        if parent != form.location:
            yield form._replace(location=parent)
        if parent not in used and len(used) < SCALE_PARENT_COUNT:
            yield from (form._replace(scales=(*form.scales, (parent, power))) for power in _POWERS)
            if form.factor is None:
                yield form._replace(factor=parent)
    if form.factor is not None:  # over a narrow range, a factor resembles a log scale
        for power in _POWERS:
            yield form._replace(scales=(*form.scales, (form.factor, power)), factor=None)
    for i, (parent, power) in enumerate(form.scales):
        others = (other for other in _POWERS if other != power)
        yield from (
            form._replace(scales=(*form.scales[:i], (parent, other), *form.scales[i + 1 :]))
            for other in others
        )
    if form.scales:
        levels = (level for level in (None, *_SATURATION_QUANTILES) if level != form.saturation)
        yield from (form._replace(saturation=level) for level in levels)
    if form.location is not None and not form.is_quadratic:
        yield form._replace(is_quadratic=True)


def _fit_form_coefficients(
    family: Family, form: _Form, positions: Matrix, gradients: Matrix
) -> tuple[Matrix, float, float]:
    """Return the weighted least-squares coefficients of `form` per child, and mean loss in nats.

    Also return the maximum unexplained fraction of a child's gradient.
    """
    x, g = positions[:, family.children].T, gradients[:, family.children].T
    table, power = np.zeros((len(x), COEFFICIENT_COUNT)), np.zeros(x.shape)
    for p, (parent, exponent) in enumerate(form.scales):
        table[:, EXPONENTS + p] = exponent
        power += exponent * positions[:, family.parents[parent]].T
    table[:, OFFSET] = -power.mean(1)
    square = np.exp(power + table[:, [OFFSET]])
    if form.saturation:
        table[:, SATURATION] = np.exp(-np.quantile(power, form.saturation) - table[:, OFFSET])
        square /= 1 + table[:, [SATURATION]] * square
    e = np.sqrt(square)
    if form.factor is not None:
        table[:, HAS_FACTOR], e = 1, e * positions[:, family.parents[form.factor]].T
    basis = np.stack([np.ones(x.shape), e, e**2][: 3 if form.is_scaled else 1], axis=1)
    location = (
        np.zeros(x.shape)
        if form.location is None
        else positions[:, family.parents[form.location]].T
    )
    x_mean, location_mean = x.mean(1, keepdims=True), location.mean(1, keepdims=True)
    x, centred, even_basis = x - x_mean, (location - location_mean)[:, None], basis[:, ::2]
    linear_basis = (
        basis if form.location is None else np.concatenate([basis, centred * basis], axis=1)
    )

    precision = even_basis.mean(1) * g.var(1, keepdims=True)
    for _ in range(_REWEIGHTING_COUNT if form.is_scaled else 1):
        features = (
            np.concatenate([linear_basis, centred**2 * precision[:, None]], axis=1)
            if form.is_quadratic
            else linear_basis
        )
        design = np.concatenate([-x[:, None] * even_basis, features], axis=1)
        parts = solve_least_squares(design, g, precision)[:, : even_basis.shape[1]]
        # Clip `parts` to positive values, so that a failed fit keeps the gradients' magnitude.
        typical = np.maximum(
            (parts * np.median(even_basis, axis=2)).sum(1),
            _MIN_FRACTION * np.median(precision, axis=1),
        )
        parts = np.maximum(parts, _MIN_FRACTION * typical[:, None] / even_basis.max(2))
        precision = np.einsum("cf,cfn->cn", parts, even_basis)
    if form.is_quadratic:
        features = np.concatenate([linear_basis, centred**2 * precision[:, None]], axis=1)
    features = features * ~np.isin(np.arange(features.shape[1]), form.omitted)[:, None]
    if form.omitted:
        x, x_mean = x + x_mean, 0 * x_mean
    coefficients = solve_least_squares(features, g + precision * x, precision)
    residual = g + precision * x - np.einsum("cf,cfn->cn", coefficients, features)
    unexplained, total = (residual**2 / precision).mean(1), (g**2 / precision).mean(1)
    loss = np.log(unexplained + _RIDGE**0.5 * total) + np.log(precision).mean(1)

    # Undo the centring. The square of the centred location adds lower-order terms.
    k, precisions = basis.shape[1], np.zeros((len(x), 3))
    precisions[:, : 2 * parts.shape[1] : 2] = parts
    table[:, CONSTANT_PRECISION], table[:, SCALED_PRECISION] = precisions[:, 0], precisions[:, 2]
    linear = table[:, LINEAR : LINEAR + 3]
    by_location = table[:, LINEAR_BY_LOCATION : LINEAR_BY_LOCATION + 3]
    linear[:, :k] = coefficients[:, :k]
    if form.location is not None:
        by_location[:, :k] = coefficients[:, k : 2 * k]
    linear += x_mean * precisions - location_mean * by_location
    if form.is_quadratic:
        table[:, QUADRATIC] = coefficients[:, -1]
        linear += coefficients[:, -1:] * location_mean**2 * precisions
        by_location -= 2 * coefficients[:, -1:] * location_mean * precisions
    mean_loss = float(np.nan_to_num(loss.mean() / 2, nan=np.inf))
    return table, mean_loss, float((unexplained / total).max())


def solve_least_squares(features: np.ndarray, target: Matrix, variance: Matrix) -> Matrix:
    """Return each child's coefficients of `target` on `features` (child, feature, point)."""
    weighted = np.nan_to_num(features / variance[:, None])
    gram = weighted @ features.transpose(0, 2, 1)
    norms = np.sqrt(np.diagonal(gram, axis1=1, axis2=2)) + np.finfo(float).tiny ** 0.25
    gram = np.nan_to_num(gram / (norms[:, None] * norms[..., None]))
    gram = gram + _RIDGE * np.eye(norms.shape[1])
    return np.linalg.solve(gram, weighted @ target[..., None] / norms[..., None])[..., 0] / norms
