"""The structure that `density` reads from a model's graph, as arrays."""

from typing import NamedTuple

import numpy as np

from pymc_vb.core.compiled import Flags, IndexMatrix, Indices, Vector

#: Sentinel index for the last entry of a simplex, which is minus the sum of the other entries.
IMPLIED_INDEX = -1
NO_INDICES = np.zeros(0, np.int64)


class Family(NamedTuple):
    """A variable's coordinates, with a row of candidate `parents` for each other variable."""

    children: Indices
    parents: IndexMatrix


class Relabelling(NamedTuple):
    """A permutation symmetry of k components.

    Each of `rows` has k coordinates that are permuted together, and the coordinates in `labels`
    hold component indices. Each row of `keys` has one coordinate of each component, so a
    relabelling permutes its values. For a k × k matrix only the diagonal has that property.
    """

    rows: IndexMatrix
    labels: Indices
    keys: IndexMatrix

    def permute_components(self, position: Vector, order: Indices) -> Vector:
        """Return `position`, or a stack of them, with component i moved to index `order[i]`."""
        permuted = position.copy()
        for row in self.rows:
            values = permuted[..., row]
            if row[-1] == IMPLIED_INDEX:
                values[..., -1] = -values[..., :-1].sum(-1)
            is_stored = row != IMPLIED_INDEX
            permuted[..., row[is_stored]] = values[..., np.argsort(order)][..., is_stored]
        permuted[..., self.labels] = order[position[..., self.labels].astype(int)]
        return permuted


class SweepPlan(NamedTuple):
    """Groups of units, where a unit is a set of swept coordinates that are proposed jointly.

    The arrays are in compressed sparse row form: `group_starts` partitions the units, and
    `unit_starts` and `term_starts` partition `members` and `term_indices` by unit.
    """

    group_starts: Indices
    unit_starts: Indices
    members: Indices
    term_starts: Indices
    term_indices: Indices


class ChainPlan(NamedTuple):
    """A hidden Markov chain with `state_count` states.

    `links` has one group, in which unit t has the terms that depend on state t and on no later
    state. `colouring` covers the same coordinates by conditionally independent groups.
    """

    state_count: int
    links: SweepPlan
    colouring: SweepPlan


class ModelStructure(NamedTuple):
    """The layout of a position, and the structure of the log density in it.

    A position has `n_continuous` coordinates that HMC moves, from variables of these `shapes`,
    then `n_swept` coordinates that kernels update, of which the first `n_real` are continuous.
    """

    n_continuous: int
    n_swept: int = 0
    n_real: int = 0
    shapes: tuple[tuple[int, ...], ...] = ()
    #: Coordinates with a period of 2π.
    angles: Indices = NO_INDICES
    #: Coordinates that PyMC has transformed from a bounded support.
    bounded: Indices = NO_INDICES
    #: For each swept coordinate, whether its range in `Prior.support` is the entire support.
    has_exact_support: Flags | bool = False
    #: The number of terms that `Target.write_terms` writes, or 0 if there is no such function.
    term_count: int = 0
    #: Groups in which no two units share a term.
    sweep_plan: SweepPlan | None = None
    chain_plans: tuple[ChainPlan, ...] = ()
    #: Swept coordinates that `sweep_plan` or `chain_plans` update individually.
    planned: Indices = NO_INDICES
    relabelling: Relabelling | None = None
    families: tuple[Family, ...] = ()
    #: The swept coordinates of each array of counts, in that array's shape.
    count_arrays: tuple[np.ndarray, ...] = ()
    #: The coordinates of `count_arrays` in which `Target.relaxed_logp` accepts real values.
    relaxed: Indices = NO_INDICES

    @property
    def real_shapes(self) -> tuple[tuple[int, ...], ...]:
        """`shapes`, followed by the continuous swept coordinates as one variable."""
        return self.shapes + ((self.n_real,),) * bool(self.n_real)
