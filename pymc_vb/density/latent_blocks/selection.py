"""Chooses the latent blocks of a model, and replaces their terms by the integrals."""

from collections.abc import Mapping, Sequence
from math import prod

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.shape import Shape, Shape_i

from pymc_vb.density.dependence import Trace, is_dot, trace_graph
from pymc_vb.density.latent_blocks.block import Factors, Integral, IntegratedBlock, find_block_terms
from pymc_vb.density.latent_blocks.checks import separate_checks
from pymc_vb.density.latent_blocks.discrete import count_copies, sum_out_categories
from pymc_vb.density.latent_blocks.normal import integrate_normal
from pymc_vb.density.latent_blocks.polynomial import expand_quadratic
from pymc_vb.density.layout import is_continuous
from pymc_vb.density.propriety import find_improper_variables
from pymc_vb.density.pytensor_internals import iterate_nested_ops
from pymc_vb.density.variables import count_categories, depends_on

_MIN_BLOCK_SIZE = 8  # entries; for fewer, the compile time exceeds the time saved
_MAX_COPY_COUNT = 16  # of a term, over all blocks, which bounds the time to compile
_MAX_NODE_COUNT = 2000  # in those copies, which a chain written as a Python loop exceeds
_MIN_NORMAL_FRACTION = 0.25  # of the continuous coordinates, since a gradient's cost doubles


class MarginalModel:
    """The `factors` of a model's density in the variables of `sizes`, without its `blocks`.

    The blocks are a strict subset of `variables`. Each block is conditional on the later blocks.
    Normal blocks are first, since a sum over categories is not quadratic.
    """

    def __init__(
        self,
        model: pm.Model,
        factors: Factors,
        variables: Sequence[Variable],
        given: Mapping[Variable, Trace],
    ) -> None:
        self.factors, self.blocks = factors, list[IntegratedBlock]()
        self.sizes = {variable: prod(given[variable].shape or ()) for variable in variables}
        self._model, self._given, self._max_copy_count = model, given, _MAX_COPY_COUNT
        improper = {model.rvs_to_values[rv] for rv in find_improper_variables(model)}
        candidates = [v for v in variables if self.sizes[v] >= _MIN_BLOCK_SIZE]
        candidates.sort(key=lambda v: (not is_continuous(v), -self.sizes[v]))
        while any(
            self._marginalise_variable(v) for v in candidates if v in self.sizes.keys() - improper
        ):
            pass

    def _marginalise_variable(self, variable: Variable) -> bool:
        """Integrate out `variable` if exact and efficient; return whether it was removed."""
        model, rv = self._model, self._model.values_to_rvs[variable]
        others = {v: size for v, size in self.sizes.items() if v is not variable}
        owners = [owner for owner, factor in self.factors.items() if depends_on(factor, [variable])]
        # A discrete variable's own factor is evaluated first, to reject an invalid index.
        has_discrete_child = any(
            model.values_to_rvs[v] in owners for v in others if not is_continuous(v)
        )
        if has_discrete_child or not sum(others.values()):
            return False
        integrate = self._integrate_normal if is_continuous(variable) else self._sum_categories
        integral = integrate(variable, [self.factors[owner] for owner in owners])
        if integral is None or self._links_entries(integral.block, others):
            return False
        self.factors = {owner: f for owner, f in self.factors.items() if owner not in owners}
        self.factors[rv] = pt.add(*(term.sum() for term in integral.terms))
        self.blocks.append(integral.block)
        self.sizes = others
        self._max_copy_count //= integral.copy_count
        return True

    def _integrate_normal(self, variable: Variable, factors: list[Variable]) -> Integral | None:
        """Return the integral over `variable`, or None if non-normal or of constant precision."""
        total = sum(size for v, size in self.sizes.items() if is_continuous(v))
        if variable.dtype != "float64" or self.sizes[variable] < _MIN_NORMAL_FRACTION * total:
            return None
        if not expand_quadratic(factors, variable, np.ones(self._given[variable].shape or ())):
            return None
        terms = find_block_terms(variable, factors, self._given)
        integral = terms and integrate_normal(variable, terms, self._given)
        is_varying = integral and depends_on(integral.block.parameters[-1], self._model.value_vars)
        return integral if is_varying else None

    def _sum_categories(self, variable: Variable, factors: list[Variable]) -> Integral | None:
        count = count_categories(self._model, variable.name) or 0
        checked = (
            separate_checks(factors, variable, self._model.check_bounds) if count > 1 else None
        )
        terms = find_block_terms(variable, checked, self._given) if checked else None
        if terms is None or count_copies(terms, count) > self._max_copy_count:
            return None
        nodes = _list_dependent_nodes([term.logp for term in terms.terms], variable)
        is_large = len(nodes) * count_copies(terms, count) > _MAX_NODE_COUNT
        if is_large or any(_can_spread_invalid_entry(*entry) for entry in nodes.items()):
            return None
        try:
            return sum_out_categories(variable, terms, count, self._given)
        except IndexError:  # categories that the model rules out give an invalid index
            return None

    def _links_entries(self, block: IntegratedBlock, others: Mapping[Variable, int]) -> bool:
        """Return whether `block` links the entries of an array that relies on sparse terms.

        Sweeps of a discrete array and the transport map of a continuous one need sparse terms. The
        map is unavailable with a discrete block, and has little effect on a smaller array.
        """
        min_size = block.order.size if is_continuous(block.variable) else np.inf
        names = [
            v.name
            for v, size in others.items()
            if size >= (min_size if is_continuous(v) else _MIN_BLOCK_SIZE)
        ]
        traces = trace_graph(block.parameters, self._given) if names else {}
        sources = [traces[x].sources.get(name, []) for x in block.parameters for name in names]
        return any(layers is None or len(layers) > 1 for layers in sources)


def _list_dependent_nodes(
    outputs: list[Variable], variable: Variable
) -> dict[Apply, list[Variable]]:
    """Return a map from each node of `outputs` to its inputs that depend on `variable`, if any."""
    dependent, nodes = {variable}, {}
    for node in toposort(outputs):
        if inputs := [x for x in node.inputs if x in dependent]:
            nodes[node] = inputs
            dependent.update(() if isinstance(node.op, Shape | Shape_i) else node.outputs)
    return nodes


def _can_spread_invalid_entry(node: Apply, dependent_inputs: list[Variable]) -> bool:
    """Return whether `node` could propagate one entry's invalid category to other entries.

    Traces ignore checks in inner graphs, and the zeros of a matrix, although 0 × NaN is NaN.
    """
    if hasattr(node.op, "fgraph"):
        return any(
            isinstance(op, CheckAndRaise) or is_dot(op) for op in iterate_nested_ops(node.op)
        )
    return is_dot(node.op) and any(map(is_continuous, dependent_inputs))
