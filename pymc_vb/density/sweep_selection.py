"""Selects the continuous variables to sweep, by scanning each entry's conditional density."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from scipy import optimize

from pymc_vb.core.colouring import colour_rows
from pymc_vb.core.compiled import Indices, Matrix, Vector
from pymc_vb.core.units import compute_prior_scales
from pymc_vb.density.layout import Block, Layout
from pymc_vb.density.structure import TermStructure
from pymc_vb.search.barriers import compute_barrier_depths

type Evaluator = Callable[[Vector], tuple[float, Vector]]

_MAX_CONTINUOUS_COLOUR_COUNT = 4
_MIN_COMBINATION_COUNT = 16  # of the angles' modes, above which enumeration is slower than a sweep
_CIRCLE_POINT_COUNT = 48  # resolves about 8 modes
_MIN_MULTIMODAL_COUNT = 6  # multimodal entries, whose combinations are too many to enumerate
_MIN_LINKED_FRACTION = 0.25  # of a field's entries, since sweeps mix its smooth part slowly
_ITERATION_COUNT = 60  # of L-BFGS
_SCAN_COUNT = 3  # line scans between prior draws
_SCAN_POINT_COUNT = 25
_OVERSHOOT = 0.5  # fraction by which a scan extends beyond its end
MIN_BARRIER = 2.0  # nats
_MIN_DISCONTINUITY = 0.5  # nats
_MIN_COUPLING = 4.0  # nats by which a discrete partner must change a conditional density


def find_variables_to_sweep(
    structure: TermStructure, layout: Layout, generic: Matrix, draws: Matrix, evaluate: Evaluator
) -> set[str]:
    """Return the names of the continuous variables in `layout` that gradient moves cannot sample.

    Their entries are multimodal, have a discontinuous density or depend on a discrete partner.
    This is a heuristic, from scans that fix the other variables at the `generic` positions.
    """
    draws = np.where(np.isfinite(draws), draws, generic[0])
    blocks = [b for b in layout.blocks if b.size >= _MIN_MULTIMODAL_COUNT]
    blocks = [b for b in blocks if b.name not in structure.coupled]

    def is_paired(block: Block, other: Block) -> bool:
        return (
            other is not block
            and other.size == block.size
            and structure.find_paired_entries(block.name, block.size, other.name) is not None
        )

    found, mixed = set(), structure.find_mixture_variables()
    continuous = np.arange(layout.n_continuous)
    for block in (block for block in blocks if not block.is_swept):
        incidence = structure.build_incidence(block.name, block.size)
        colours = colour_rows(incidence, _MAX_CONTINUOUS_COLOUR_COUNT)
        partners = [other for other in blocks if other.is_swept and is_paired(block, other)]
        is_linked = colours.max() > 0
        needs_sweep = partial(
            _needs_sweep, block, colours, block.name in mixed and not is_linked, partners,
            draws=draws, evaluate=evaluate,
        )  # fmt: skip
        if colours.min() < 0 or not any(map(needs_sweep, generic)):
            continue
        # An entry's neighbours, while they are far from the data, can give it a second mode.
        if not is_linked or needs_sweep(
            maximise_coordinates(generic[0], continuous, compute_prior_scales(draws), evaluate)
        ):
            found.add(block.name)
    # A smooth partner, as in a horseshoe prior, needs joint updates, so HMC is better.
    smooth = [block for block in blocks if not block.is_swept and block.name not in found]
    flagged = (block for block in blocks if block.name in found)
    return {b.name for b in flagged if not any(is_paired(b, other) for other in smooth)}


def _needs_sweep(
    block: Block,
    colours: np.ndarray,
    is_mixture: bool,
    partners: Sequence[Block],
    origin: Vector,
    draws: Matrix,
    evaluate: Evaluator,
) -> bool:
    entries = np.arange(block.index_slice.start, block.index_slice.stop)[colours == 0]
    flagged = np.zeros(entries.size, bool)
    fractions = np.linspace(0, 1 + _OVERSHOOT, _SCAN_POINT_COUNT)
    low, high = draws[:, entries].min(0), draws[:, entries].max(0)
    padding = _MIN_MULTIMODAL_COUNT * (low == high)  # a flat prior has no draws
    low, high = low - padding, high + padding
    for line in range(_SCAN_COUNT):
        start = draws[line % len(draws), entries]
        end = np.where(start - low > high - start, low, high)
        start = start if line else low + high - end - _OVERSHOOT * (2 * end - low - high)
        path = start + fractions[:, None] * (end - start)
        logps, profile, error = _scan_line(origin, entries, path, evaluate)
        finite = np.isfinite(logps[1:] + logps[:-1])
        jumps = np.abs(np.diff(logps) - np.diff(profile.sum(1))) - error
        if jumps[finite].max(initial=0) > _MIN_DISCONTINUITY:
            return True
        flagged |= compute_barrier_depths(profile).max(0) > MIN_BARRIER
        if is_mixture:  # a spike on a slab has no barrier, but is far from log-concave
            flagged |= np.maximum(np.diff(profile, 2, axis=0), 0).sum(0) > MIN_BARRIER
        if partners:
            changed = origin.copy()
            for partner in partners:  # each entry at another of its values, if the draws have one
                values = np.roll(draws[:, partner.index_slice], line, axis=0)
                rows = (values != origin[partner.index_slice]).argmax(0)
                changed[partner.index_slice] = values[rows, np.arange(partner.size)]
            logqs = [
                p - np.logaddexp.reduce(p)
                for p in (profile, _scan_line(changed, entries, path, evaluate)[1])
            ]
            divergences = ((np.exp(a) * (a - b)).sum(0) for a, b in (logqs, logqs[::-1]))
            flagged |= np.maximum(*divergences) > _MIN_COUPLING
    min_count = max(_MIN_MULTIMODAL_COUNT, _MIN_LINKED_FRACTION * block.size * (colours.max() > 0))
    return bool(flagged.mean() * block.size >= min_count)


def _scan_line(
    origin: Vector, entries: np.ndarray, path: Matrix, evaluate: Evaluator
) -> tuple[Vector, Matrix, Vector]:
    """Return logp along `path`, each entry's integrated gradient, and the integration error."""
    position, logps, gradients = origin.copy(), np.empty(len(path)), np.zeros(path.shape)
    for i, values in enumerate(path):
        position[entries] = values
        logps[i], gradient = evaluate(position)
        gradients[i] = gradient[entries] if np.isfinite(logps[i]) else 0
    steps = np.diff(path, axis=0)
    increments = (gradients[1:] + gradients[:-1]) / 2 * steps
    profile = np.vstack([np.zeros(entries.size), increments]).cumsum(0)
    return logps, profile, np.abs(np.diff(gradients, axis=0) * steps).sum(1)


def find_angles_to_sweep(
    structure: TermStructure, layout: Layout, names: set[str], origin: Vector, evaluate: Evaluator
) -> set[str]:
    """Return the multimodal angles in `names`, if their mode combinations are too numerous."""
    log_counts = {}
    for block in (b for b in layout.blocks if b.size and b.name in names - structure.coupled):
        incidence = structure.build_incidence(block.name, block.size)
        colours = colour_rows(incidence, _MAX_CONTINUOUS_COLOUR_COUNT)
        if colours.min() < 0:
            continue
        entries = np.arange(block.index_slice.start, block.index_slice.stop)[colours == 0]
        path = np.outer(np.linspace(-np.pi, np.pi, _CIRCLE_POINT_COUNT), np.ones(entries.size))
        profile = _scan_line(origin, entries, path, evaluate)[1]
        # One period starting at the maximum has one barrier for each mode.
        rows = (profile.argmax(0) + np.arange(len(path))[:, None]) % (len(path) - 1)
        profile = np.take_along_axis(profile, rows, 0)
        is_minimum = np.diff(np.sign(np.diff(profile, axis=0)), axis=0) > 0
        counts = (is_minimum & (compute_barrier_depths(profile)[1:-1] > MIN_BARRIER)).sum(0)
        log_counts[block.name] = np.log(np.maximum(counts, 1)).mean() * block.size
    is_slow = sum(log_counts.values()) > np.log(_MIN_COMBINATION_COUNT)
    return {name for name, log_count in log_counts.items() if is_slow and log_count}


def maximise_coordinates(
    start: Vector, indices: Indices, scales: Vector, evaluate: Evaluator
) -> Vector:
    """Return `start` after bounded L-BFGS iterations in `indices`, preconditioned by `scales`."""
    position = start.copy()

    def compute_loss(offsets: Vector) -> tuple[float, Vector]:
        position[indices] = start[indices] + scales[indices] * offsets
        logp, gradient = evaluate(position)
        return -logp, -scales[indices] * gradient[indices]

    options = {"maxiter": _ITERATION_COUNT, "maxfun": 2 * _ITERATION_COUNT}
    zeros = np.zeros(indices.size)
    result = optimize.minimize(compute_loss, zeros, jac=True, method="L-BFGS-B", options=options)
    position[indices] = start[indices] + scales[indices] * result.x
    return position
