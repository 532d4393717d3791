"""Groups the swept coordinates that can be updated together."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from pymc_vb.core.colouring import colour_rows
from pymc_vb.core.compiled import Indices
from pymc_vb.core.structure import NO_INDICES, ChainPlan, SweepPlan
from pymc_vb.density.layout import Block, Layout
from pymc_vb.density.structure import TermStructure

MIN_GROUP_SIZE = 4  # entries in a colour; below it, full evaluations are as fast
_MAX_COLOUR_COUNT = 32
_MAX_STATE_COUNT = 8  # of a hidden chain; a draw costs the squared count in evaluations
MAX_UNIT_SIZE = 8  # coupled entries that are updated jointly


class _Group(NamedTuple):
    """The concatenated swept coordinates of a set of units, with each unit's size and terms."""

    members: Indices
    sizes: Indices
    terms: sparse.csr_array


def plan_sweeps(
    structure: TermStructure, layout: Layout, categories: Mapping[str, int | None]
) -> tuple[SweepPlan | None, tuple[ChainPlan, ...], Indices]:
    """Return the sweep plan, the hidden chains, and the coordinates of `layout` that they cover.

    `categories` maps each discrete variable to its category count, or None if that is unknown.
    """
    groups, local, chains = list[_Group](), list[_Group](), list[ChainPlan]()
    for block in layout.blocks:
        if not block.is_swept or block.name in structure.coupled:
            continue
        indices = np.arange(block.index_slice.start, block.index_slice.stop) - layout.n_continuous
        incidence = structure.build_incidence(block.name, block.size)
        group = _Group(indices, np.ones_like(indices), incidence)
        if block.size >= MIN_GROUP_SIZE:  # a smaller one is a hyperparameter of all units
            local.append(group)
        colouring, state_count = _split_by_colour(group), categories.get(block.name) or 0
        if 0 < state_count <= _MAX_STATE_COUNT and (links := _find_chain_links(block, group)):
            chains.append(ChainPlan(state_count, _pack_groups([links]), _pack_groups(colouring)))
        else:
            groups += [
                g for g in colouring if g.members.size >= MIN_GROUP_SIZE or block.dtype.kind == "f"
            ]
    planned = np.concatenate(
        [NO_INDICES, *(each.members for each in groups + [c.links for c in chains])]
    )
    groups += _find_coupled_units(local) if planned.size else []
    return _pack_groups(groups) if groups else None, tuple(chains), planned


def _split_by_colour(group: _Group) -> list[_Group]:
    """Return conditionally independent subsets of `group`, whose units are single coordinates."""
    colours = colour_rows(group.terms, _MAX_COLOUR_COUNT)
    subsets = (np.flatnonzero(colours == c) for c in range(colours.max(initial=-1) + 1))
    return [_Group(group.members[rows], group.sizes[rows], group.terms[rows]) for rows in subsets]


def _pack_groups(groups: Sequence[_Group]) -> SweepPlan:
    members, sizes, terms = zip(*groups, strict=True)
    incidence = sparse.vstack(terms, format="csr")
    return SweepPlan(
        np.cumsum([0, *map(len, sizes)]), np.cumsum([0, *np.concatenate(sizes)]),
        np.concatenate(members),
        incidence.indptr.astype(np.int64), incidence.indices.astype(np.int64),
    )  # fmt: skip


def _find_chain_links(block: Block, group: _Group) -> _Group | None:
    """Return `group` in chain order, or None unless its terms link only neighbours on one axis.

    Each term is then listed under the last coordinate that it depends on.
    """
    for axis in range(len(block.shape) if block.size >= MIN_GROUP_SIZE else 0):
        order = np.moveaxis(np.arange(block.size).reshape(block.shape), axis, -1).ravel()
        by_term = group.terms[order].tocsc()
        by_term.sort_indices()
        used = np.flatnonzero(np.diff(by_term.indptr))
        first = by_term.indices[by_term.indptr[used]]
        last = by_term.indices[by_term.indptr[used + 1] - 1]
        if (last - first).max(initial=0) == 1:
            entries = np.ones(used.size, bool), (last, used)
            terms = sparse.csr_array(entries, shape=group.terms.shape)
            return _Group(group.members[order], group.sizes, terms)
    return None


def label_units(incidence: sparse.csr_array) -> Indices:
    """Return the connected component of each row of `incidence`, where shared terms link rows."""
    graph = sparse.block_array([[None, incidence], [incidence.T, None]])
    return connected_components(graph, directed=False)[1][: incidence.shape[0]]


def _find_coupled_units(blocks: list[_Group]) -> list[_Group]:
    """Return at most one group: the connected sets of 2 to `MAX_UNIT_SIZE` entries in `blocks`."""
    members = np.concatenate([np.zeros(0, np.int64), *(block.members for block in blocks)])
    if not members.size:
        return []
    rows = sparse.vstack([block.terms for block in blocks], format="csr")
    unit = label_units(rows)
    sizes = np.bincount(unit)
    kept = np.flatnonzero((sizes[unit] > 1) & (sizes[unit] <= MAX_UNIT_SIZE))
    if not kept.size:
        return []
    _, unit, sizes = np.unique(unit[kept], return_inverse=True, return_counts=True)
    membership = sparse.csr_array(
        (np.ones(kept.size, bool), (unit, kept)), shape=(sizes.size, members.size)
    )
    return [_Group(members[kept[np.argsort(unit, kind="stable")]], sizes, membership @ rows)]
