"""Summing out an array of categories: independent labels, or the states of a hidden chain.

The terms are copied with the variable set to constants. One copy for each category gives every
label's weights. A chain also needs one for each pair of categories at its even and odd indices.
"""

from collections.abc import Mapping
from itertools import product

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, Variable, graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor.special import logaddexp
from pytensor.tensor.subtensor import AdvancedSubtensor

from pymc_vb.core.compiled import Cube, Indices, Matrix, Vector, jit_function
from pymc_vb.density.dependence import Trace, trace_graph
from pymc_vb.density.latent_blocks.block import (
    BlockTerms,
    Integral,
    IntegratedBlock,
    Term,
    sum_by_index,
)
from pymc_vb.density.latent_blocks.forward_backward import ForwardBackward
from pymc_vb.density.rewriting import rebuild_graph


class LabelBlock(IntegratedBlock):
    """Independent categories. Each parameter has the log probabilities of one category."""

    def draw_values(self, parameters: Matrix, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        """Return labels drawn from log probabilities `parameters`, and their log probability."""
        cumulative = np.exp(parameters).cumsum(0)
        labels = (cumulative[:-1] <= rng.random(self.order.size) * cumulative[-1]).sum(0)
        return labels, float(parameters[labels, np.arange(labels.size)].sum())


class ChainBlock(IntegratedBlock):
    """A Markov chain. Each parameter has the probabilities of one pair of consecutive states."""

    def draw_values(self, parameters: Matrix, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        """Return a path drawn from the pair probabilities `parameters`, and its log probability."""
        path, k = np.empty(self.order.size, np.int64), round(len(parameters) ** 0.5)
        return path, _draw_path(parameters.reshape(k, k, -1), rng.random(path.size), path)


@jit_function
def _draw_path(pairs: Cube, uniforms: Vector, path: Indices) -> float:
    previous, log_probability = 0, 0.0
    for t in range(path.size):
        total = 0.0
        for j in range(len(pairs)):
            total += pairs[previous, j, t]
        state, remainder = 0, uniforms[t] * total
        while state + 1 < len(pairs) and remainder >= pairs[previous, state, t]:
            state, remainder = state + 1, remainder - pairs[previous, state, t]
        log_probability += np.log(pairs[previous, state, t] / total)
        path[t] = previous = state
    return log_probability


def count_copies(block: BlockTerms, category_count: int) -> int:
    """Return the number of copies of a term that summing out `block` needs."""
    return category_count ** (1 + any(term.is_pairwise for term in block.terms))


def sum_out_categories(
    variable: Variable, block: BlockTerms, category_count: int, given: Mapping[Variable, Trace]
) -> Integral:
    """Return the sum of the terms of `block` over all the values of `variable`."""
    size, categories = block.order.size, range(category_count)
    is_odd = np.arange(size) % 2 == 1

    def sum_terms(terms: list[Term], even: int, odd: int) -> Variable:
        values = np.where(is_odd, odd, even)[np.argsort(block.order)].astype(variable.dtype)
        copies = _substitute_values([term.logp for term in terms], variable, values, given)
        return sum_by_index([(x, term.last) for x, term in zip(copies, terms, strict=True)], size)

    pairwise = [term for term in block.terms if term.is_pairwise]
    unary = [sum_terms([t for t in block.terms if not t.is_pairwise], j, j) for j in categories]
    if not pairwise:
        unary = [pt.where(x < np.inf, x, -np.inf) for x in unary]  # NaN is a density of 0
        total = logaddexp(*unary)
        labels = LabelBlock(variable, block.order, [x - total for x in unary])
        return Integral(labels, [total, *block.other_terms], category_count)
    pairs = list(product(categories, repeat=2))
    links = {pair: sum_terms(pairwise, *pair) for pair in pairs}
    log_weights = pt.stack(
        [pt.where(is_odd, links[i, j], links[j, i]) + unary[j] for i, j in pairs]
    )
    total, probabilities = ForwardBackward()(log_weights.reshape((category_count,) * 2 + (size,)))
    chain = ChainBlock(variable, block.order, [probabilities[pair] for pair in pairs])
    return Integral(chain, [total, *block.other_terms], len(pairs))


def _substitute_values(
    outputs: list[Variable], variable: Variable, values: Indices, given: Mapping[Variable, Trace]
) -> list[Variable]:
    """Return `outputs` at these flat `values` of `variable`.

    An index array with equal entries is reduced to one entry, to avoid repeated arithmetic.
    """
    constant = pt.constant(values.reshape(given[variable].shape or ()))
    copies = graph_replace(outputs, {variable: constant}, strict=False)
    traces = trace_graph(copies, {x: Trace(t.shape, value=t.value) for x, t in given.items()})
    originals, shapes = set(ancestors(outputs)), list[tuple[int, ...] | None]()

    def shorten_indices(node: Apply, inputs: list[Variable]) -> list[Variable]:
        is_indexing = isinstance(node.op, AdvancedSubtensor)
        indices = [traces[index].value for index in node.inputs[1:] if is_indexing]
        is_uniform = is_indexing and all(_is_uniform_index(index) for index in indices)
        shapes.append(traces[node.outputs[0]].shape if is_uniform else None)
        if shapes[-1] is None:
            return inputs
        return [inputs[0], *(pt.constant(x[(slice(1),) * x.ndim]) for x in indices)]

    def restore_shape(node: Apply) -> list[Variable]:
        shape = shapes[-1]
        return node.outputs if shape is None else [pt.broadcast_to(node.outputs[0], shape)]

    return rebuild_graph(copies, shorten_indices, restore_shape, keep=originals)


def _is_uniform_index(index: np.ndarray | None) -> bool:
    if index is None or not (index.ndim and index.size):
        return False
    return index.dtype.kind in "iu" and not np.ptp(index)
