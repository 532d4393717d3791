"""The interface of a latent block, and the assignment of a model's terms to its entries."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable

from pymc_vb.core.compiled import Indices, Matrix
from pymc_vb.density.dependence import NO_DEPENDENCE, Trace, trace_graph
from pymc_vb.density.structure import split_term

#: The log density of each random variable and potential.
type Factors = Mapping[Variable, Variable]


class IntegratedBlock(ABC):
    """The conditional distribution of `variable`, given the variables that remain in the density.

    Entry `order[t]` of the flattened variable has index t in the block. `parameters` are vectors
    with one entry for each index.
    """

    def __init__(self, variable: Variable, order: Indices, parameters: list[Variable]) -> None:
        self.variable, self.order, self.parameters = variable, order, parameters

    @abstractmethod
    def draw_values(self, parameters: Matrix, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        """Return a draw of the block given the values `parameters`, and the draw's log density."""


class Integral(NamedTuple):
    """The `terms` that replace a block's factors, with up to `copy_count` copies of a term."""

    block: IntegratedBlock
    terms: list[Variable]
    copy_count: int = 1


class Term(NamedTuple):
    """An array of log densities, with the lowest and highest block index that each entry uses."""

    logp: Variable
    first: np.ndarray
    last: np.ndarray

    @property
    def is_pairwise(self) -> bool:
        """Whether any entry of `logp` depends on two block indices."""
        return bool((self.first != self.last).any())


class BlockTerms(NamedTuple):
    """The terms that depend on a block in this `order`, and the `other_terms` of their factors."""

    order: Indices
    terms: list[Term]
    other_terms: list[Variable]


def find_block_terms(
    variable: Variable, factors: list[Variable], given: Mapping[Variable, Trace]
) -> BlockTerms | None:
    """Return the terms of `factors` if each uses only adjacent entries of `variable`, or None."""
    parts = [part.astype("float64") for factor in factors for part in split_term(factor)]
    traces, name = trace_graph(parts, given), variable.name
    dependent = [part for part in parts if name in traces[part].sources]
    if not all(traces[part].sources[name] for part in dependent):
        return None
    shape = given[variable].shape or ()
    for axis in reversed(range(len(shape))):
        order = np.moveaxis(np.arange(np.prod(shape)).reshape(shape), axis, -1).ravel()
        terms = [_locate_term(part, traces[part], name, np.argsort(order)) for part in dependent]
        if all((term.last - term.first <= 1).all() for term in terms):
            return BlockTerms(order, terms, [part for part in parts if part not in dependent])
    return None


def _locate_term(logp: Variable, trace: Trace, name: str, ranks: Indices) -> Term:
    """Return `logp` as a `Term`. An entry that is independent of variable `name` gets index 0."""
    layers = np.array([np.broadcast_to(x, trace.shape or ()) for x in trace.sources[name] or ()])
    is_used = layers != NO_DEPENDENCE
    last = np.where(is_used, ranks[layers], 0).max(0)
    return Term(logp, np.where(is_used, ranks[layers], last).min(0), last)


def sum_by_index(arrays: list[tuple[Variable, np.ndarray]], size: int) -> Variable:
    """Return a vector of length `size` that sums the (values, indices) `arrays` by index."""
    totals = [pt.zeros(size, dtype="float64")]
    for array, indices in arrays:
        axes = [a for a in range(indices.ndim) if indices.size and not np.ptp(indices, a).any()]
        indices = indices[tuple(0 if a in axes else slice(None) for a in range(indices.ndim))]
        flat, indices = array.sum(axes).reshape((np.size(indices),)), np.ravel(indices)
        is_aligned = np.array_equal(indices, np.arange(size))
        totals.append(flat if is_aligned else totals[0][indices].inc(flat))
    return pt.add(*totals)
