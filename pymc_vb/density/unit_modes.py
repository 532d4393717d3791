"""Finds continuous variables whose entries form small, separately multimodal units.

A scan of one entry misses a mode that needs several entries to change, so this compares the
results of maximisations from several starts. The heuristic affects only the choice of moves.
"""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from pymc_vb.core.compiled import Indices, Matrix, Vector
from pymc_vb.core.units import compute_prior_scales
from pymc_vb.density.layout import Block, Layout
from pymc_vb.density.structure import TermStructure
from pymc_vb.density.sweep_plan import MAX_UNIT_SIZE, MIN_GROUP_SIZE, label_units
from pymc_vb.density.sweep_selection import MIN_BARRIER, Evaluator, maximise_coordinates

_MIN_UNIT_COUNT = 4  # multimodal units, whose combinations are slower to enumerate than to sweep
_MAX_TESTED_COUNT = 24  # units tested for a barrier, which bounds the evaluation count
_START_COUNT = 6  # maximisations; both of two equal basins are reached with probability 0.98
_MIN_START_COUNT = 2  # after which equal results end the search
_MIN_DISTANCE = 0.05  # prior standard deviations between distinct maxima
_MAX_DEFICIT = 7.0  # nats below a unit's highest maximum, beyond which a mode is ignored
_LINE_FRACTIONS = (0.5, 0.25, 0.75)  # at which a segment is tested for a barrier


def find_multimodal_units(
    structure: TermStructure, layout: Layout, origin: Vector, draws: Matrix, evaluate: Evaluator
) -> set[str]:
    """Return the names of unswept variables that form multimodal units, given the prior `draws`."""
    names, indices, labels = _find_units(structure, [b for b in layout.blocks if not b.is_swept])
    if not indices.size or np.bincount(labels).max() == 1:
        return set()
    draws = np.where(np.isfinite(draws), draws, origin)
    scales = compute_prior_scales(draws)
    continuous = np.arange(layout.n_continuous)
    maxima = [maximise_coordinates(origin, continuous, scales, evaluate)]
    for count, draw in enumerate(draws[:_START_COUNT], 1):
        start = maxima[0].copy()
        start[indices] = draw[indices]
        maxima.append(maximise_coordinates(start, indices, scales, evaluate))
        is_distinct = np.ptp(maxima, axis=0)[indices] > _MIN_DISTANCE * scales[indices]
        units = np.unique(labels[is_distinct])
        if count >= _MIN_START_COUNT and units.size < _MIN_UNIT_COUNT / 2:
            return set()
    tested = (indices[labels == unit] for unit in units[:_MAX_TESTED_COUNT])
    count = sum(_has_separate_maxima(np.array(maxima), unit, evaluate) for unit in tested)
    return names if count >= _MIN_UNIT_COUNT else set()


def _find_units(
    structure: TermStructure, blocks: Sequence[Block]
) -> tuple[set[str], Indices, Indices]:
    """Return the names, coordinates and unit labels of the largest `blocks` that form units."""
    chosen, rows, labels = list[Block](), list[sparse.csr_array](), np.zeros(0, np.int64)
    for block in sorted(blocks, key=lambda block: -block.size):
        if block.size >= MIN_GROUP_SIZE and block.name not in structure.coupled:
            incidence = structure.build_incidence(block.name, block.size)
            extended = label_units(sparse.vstack([*rows, incidence], format="csr"))
            sizes = np.bincount(extended)
            if sizes.max() <= MAX_UNIT_SIZE and np.count_nonzero(sizes) >= _MIN_UNIT_COUNT:
                chosen, rows, labels = [*chosen, block], [*rows, incidence], extended
    is_linked = np.bincount(labels)[labels] > 1
    owners = np.repeat([block.name for block in chosen], [block.size for block in chosen] or 0)
    indices = np.r_[(labels[:0], *(block.index_slice for block in chosen))]
    return set(owners[is_linked].tolist()), indices[is_linked], labels[is_linked]


def _has_separate_maxima(maxima: Matrix, unit: Indices, evaluate: Evaluator) -> bool:
    """Return whether a barrier in coordinates `unit` separates high-density rows of `maxima`."""
    position, values = maxima[0].copy(), maxima[:, unit]

    def compute_logp(value: Vector) -> float:
        position[unit] = value
        return evaluate(position)[0]

    logps = np.array([compute_logp(value) for value in values])
    best = values[logps.argmax()]
    return any(
        compute_logp(value + fraction * (best - value)) < logp - MIN_BARRIER
        for value, logp in zip(values, logps, strict=True)
        if logp > logps.max() - _MAX_DEFICIT
        for fraction in _LINE_FRACTIONS
    )
