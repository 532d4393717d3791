"""The terms of a model's log density, and the variable entries that each depends on."""

from collections.abc import Iterator, Mapping
from math import prod

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, Variable
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Sum
from pytensor.tensor.special import LogAddExp, LogSumExp
from scipy import sparse

from pymc_vb.core.compiled import Indices
from pymc_vb.core.structure import Family
from pymc_vb.density.dependence import NO_DEPENDENCE, Trace, is_dot, trace_graph
from pymc_vb.density.layout import Layout

_MAX_FAMILY_COUNT = 12  # only the largest variables may be children
_MAX_PARENT_COUNT = 6  # per family, in graph order
_MAX_SCALAR_CHILD_DIMENSION = 4  # continuous coordinates, up to which a scalar may be a child
_MAX_PART_COUNT = 256  # per term, which bounds the cost of a long unrolled loop


def split_term(factor: Variable) -> list[Variable]:
    """Return arrays whose entries sum to those of `factor`, with the outermost sums removed.

    A `Potential` then has the same terms whether or not the user summed it.
    """
    return list(_iterate_parts(factor, _MAX_PART_COUNT))


def _iterate_parts(term: Variable, max_parts: int) -> Iterator[Variable]:
    node = term.owner if max_parts else None
    if node and isinstance(node.op, Sum):
        yield from (part.astype("float64") for part in _iterate_parts(node.inputs[0], max_parts))
    elif not node or set(term.type.shape) - {1}:  # an array is summed as it is
        yield term
    elif isinstance(node.op, DimShuffle):
        yield from _iterate_parts(node.inputs[0], max_parts)
    elif is_dot(node.op):
        yield node.inputs[0].ravel() * node.inputs[1].ravel()
    elif node.op in (pt.add, pt.sub, pt.neg):
        for i, operand in enumerate(node.inputs):
            sign = -1.0 if node.op == pt.neg or (node.op == pt.sub and i == 1) else 1.0
            parts = _iterate_parts(operand, max_parts // len(node.inputs))
            yield from (sign * part for part in parts)
    elif node.op in (pt.mul, pt.true_div):
        yield from _distribute_product(node, max_parts)
    else:
        yield term


def _distribute_product(node: Apply, max_parts: int) -> list[Variable]:
    """Return the parts of the scalar product or quotient `node`, split on one array factor."""
    for i, factor in enumerate(node.inputs[: 1 if node.op == pt.true_div else None]):
        parts = list(_iterate_parts(factor, max_parts // len(node.inputs)))
        if any(set(part.type.shape) - {1} for part in parts):
            others = [operand.squeeze() for operand in node.inputs]
            return [node.op(*others[:i], part, *others[i + 1 :]) for part in parts]
    return node.outputs


class TermStructure:
    """The terms of `factors`, their `owners`, and the variable entries that each term depends on.

    Attributes
    ----------
    sizes : list of int
        The entry count of each term. A term of unknown shape is summed to one entry.
    coupled : set of str
        The variables whose entries may all occur in one term.
    """

    def __init__(
        self, factors: Mapping[Variable, Variable], given: Mapping[Variable, Trace]
    ) -> None:
        parts = [(owner, part) for owner, factor in factors.items() for part in split_term(factor)]
        self.owners, terms = [owner for owner, _ in parts], [part for _, part in parts]
        self.traces = trace_graph(terms, given)
        self._terms = [self.traces[term] for term in terms]
        self.terms = [
            term.sum() if trace.shape is None else term
            for term, trace in zip(terms, self._terms, strict=True)
        ]
        self.sizes = [prod(trace.shape or ()) for trace in self._terms]
        self.coupled = {
            name
            for trace in self._terms
            for name, layers in trace.sources.items()
            if layers is None
        }

    def build_incidence(self, name: str, size: int) -> sparse.csr_array:
        """Return the sparse (`size` × term count) incidence matrix of uncoupled variable `name`."""
        entries, terms, start = [np.zeros(0, int)], [np.zeros(0, int)], 0
        for trace, count in zip(self._terms, self.sizes, strict=True):
            for layer in trace.sources.get(name) or ():
                flat = np.broadcast_to(layer, trace.shape or ()).ravel()
                entries.append(flat[flat != NO_DEPENDENCE])
                terms.append(start + np.flatnonzero(flat != NO_DEPENDENCE))
            start += count
        indices = np.concatenate(entries), np.concatenate(terms)
        return sparse.csr_array((np.ones(indices[0].size, bool), indices), shape=(size, start))

    def find_mixture_variables(self) -> set[str]:
        """Return the names of the variables whose entries each occur in a separate mixture."""
        mixtures = (
            t
            for v, t in self.traces.items()
            if v.owner and isinstance(v.owner.op, LogSumExp | LogAddExp)
        )
        return {
            name
            for trace in mixtures
            for name, layers in trace.sources.items()
            if layers and len(layers) == 1
        }

    def find_paired_entries(self, name: str, size: int, other: str) -> tuple[int, Indices] | None:
        """Return a graph index, and the one entry of `other` paired with each entry of `name`."""
        for graph_index, trace in enumerate(self.traces.values()):
            layers, other_layers = trace.sources.get(name), trace.sources.get(other)
            if layers and other_layers and len(layers) == len(other_layers) == 1:
                entries, paired = map(np.ravel, np.broadcast_arrays(layers[0], other_layers[0]))
                is_used = entries != NO_DEPENDENCE
                entries, paired = entries[is_used], paired[is_used]
                partner_of = np.full(size, NO_DEPENDENCE)
                partner_of[entries] = paired
                if (partner_of != NO_DEPENDENCE).all() and (partner_of[entries] == paired).all():
                    return graph_index, partner_of
        return None


def find_families(structure: TermStructure, layout: Layout, angles: Indices) -> tuple[Family, ...]:
    """Return a `Family` of candidate parents for each of the largest unswept blocks of `layout`."""
    blocks = [
        b for b in layout.blocks if not b.is_swept and b.size and b.index_slice.start not in angles
    ]
    families = []
    for block in sorted(blocks, key=lambda block: -block.size)[:_MAX_FAMILY_COUNT]:
        others = [other for other in blocks if other is not block and other.size <= block.size]
        pairs = [
            (structure.find_paired_entries(block.name, block.size, other.name), other)
            for other in others
        ]
        matches = sorted(((m, o) for m, o in pairs if m), key=lambda entry: entry[0][0])
        parents = [other.index_slice.start + match[1] for match, other in matches]
        # A scalar may be a parent of all the entries, as a covariance parameter is.
        scalars = (other for match, other in pairs if not match and other.size == 1)
        parents += [np.full(block.size, other.index_slice.start) for other in scalars]
        if parents and (block.size > 1 or layout.n_continuous <= _MAX_SCALAR_CHILD_DIMENSION):
            children = np.arange(block.index_slice.start, block.index_slice.stop)
            families.append(Family(children, np.array(parents[:_MAX_PARENT_COUNT])))
    return tuple(families)
