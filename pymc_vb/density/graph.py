"""Generates the programs that compute a model's log density and gradient at a flat position."""

from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.pytensorf import rewrite_pregrad
from pytensor.gradient import NullTypeGradError
from pytensor.graph import Apply, FunctionGraph, Variable, ancestors, clone_replace
from pytensor.graph.traversal import toposort

from pymc_vb.density.cost import estimate_cost
from pymc_vb.density.layout import Block, Layout, is_continuous
from pymc_vb.density.normal_gradient import attach_direct_gradient, is_factorisation
from pymc_vb.density.program import Program
from pymc_vb.density.relaxation import relax_graph
from pymc_vb.density.rewriting import (
    find_python_nodes,
    optimise_graph,
    rebuild_graph,
    stabilise_graph,
)
from pymc_vb.density.variables import count_categories

_CALL_COST = 0.1  # microseconds to enter the function and unpack a position


class Summary(NamedTuple):
    """Properties of a generated density. `cost` is the estimated time of a call in microseconds."""

    has_gradient: bool
    cost: float
    calls_python: bool


class DensityWriter:
    """Generates the functions of a position, which share one block of memory.

    `placeholders` maps each value variable, shared variable and switch to a constant or to an input
    of static shape. If `rewrite` is false, none of this package's graph rewrites is applied.
    """

    def __init__(
        self,
        model: pm.Model,
        layout: Layout,
        placeholders: Mapping[Variable, Variable],
        rewrite: bool = True,
    ) -> None:
        self._rewrite = rewrite
        self._model, self._layout, self._prologue = model, layout, Program()
        self._inputs = [new for new in placeholders.values() if not hasattr(new, "data")]
        self._replacements = {
            old: old.type.filter_variable(new) for old, new in placeholders.items()
        }
        self._values = {value.name: placeholders[value] for value in model.value_vars}
        self._names = {
            variable: self._prologue.declare_input(variable) for variable in self._inputs
        }

    def _start_program(self, substitutes: Mapping[Variable, Variable]) -> Program:
        """Return a program that copies the position to the inputs, or to their `substitutes`."""
        program = self._prologue.create_fork()
        for block in self._layout.blocks:
            value, start = self._values[block.name], block.index_slice.start
            name = (
                program.declare_input(substitutes[value])
                if value in substitutes
                else self._names[value]
            )
            program.write_lines(f"store_array({name}, 0, position[{start} : {start + block.size}])")
            # A narrow type, such as bool, would overflow.
            if block.dtype.kind != "f" and value not in substitutes:
                program.write_lines(
                    f"flat = {name}.flat",
                    f"for i in range({block.size}):",
                    f"    if flat[i] != position[{start} + i]: return np.inf",
                )
        return program

    def _substitute_inputs(self, outputs: Sequence[Variable]) -> list[Variable]:
        copies = clone_replace(list(outputs), self._replacements, rebuild_strict=False)
        parameters = [value for value in self._values.values() if value.dtype.startswith("float")]
        return stabilise_graph(copies, parameters) if self._rewrite else copies

    def _optimise_outputs(
        self, outputs: Sequence[Variable], check_bounds: bool = True, gradient_count: int = 0
    ) -> FunctionGraph:
        return optimise_graph(self._inputs, outputs, check_bounds, self._rewrite, gradient_count)

    def _group_discrete_variables(self, categorical: bool = True) -> list[list[Variable]]:
        """Return discrete variables in validation order, since they may index out of bounds."""
        names = [block.name for block in self._layout.blocks if block.dtype.kind != "f"]
        # A sweep never proposes a category that does not exist.
        return _group_by_depth(
            self._model, [n for n in names if categorical or not count_categories(self._model, n)]
        )

    def write_density(
        self, logp: Variable, gradient: bool, absorbing_zeros: bool
    ) -> tuple[Program, Summary]:
        """Return the program `logp(position, gradient, memory)` for `logp`, and its summary.

        If `absorbing_zeros` is true, the chain rule evaluates 0 × ∞ as 0, which is slower.
        """
        program, model = self._start_program({}), self._model
        for group in self._group_discrete_variables():
            (prior,) = program.write_graph_call(
                self._optimise_outputs(self._substitute_inputs([model.logp(group)]))
            )
            program.write_lines(f"if not {prior}.item() > -np.inf: return np.inf")

        logp = rewrite_pregrad(self._substitute_inputs([logp])[0])
        continuous_blocks = [block for block in self._layout.blocks if not block.is_swept]
        gradients = (
            _differentiate_logp(
                logp, [self._values[block.name] for block in continuous_blocks], self._rewrite
            )
            if gradient
            else []
        )
        if absorbing_zeros:
            gradients = _absorb_zeros(gradients, logp)
        graph = self._optimise_outputs([logp, *gradients], model.check_bounds, len(gradients))
        summary = Summary(
            bool(gradients), _CALL_COST + estimate_cost(graph), bool(find_python_nodes(graph))
        )
        _write_results(program, graph, continuous_blocks)
        return program, summary

    def write_relaxed_density(self, logp: Variable, names: Collection[str]) -> Program | None:
        """Return the program of `logp` with the counts `names` relaxed, or None if no gradient."""
        counts = {self._values[n]: self._values[n].type.clone(dtype="float64")() for n in names}
        parameters = [value for value in self._values.values() if is_continuous(value)]
        logp = clone_replace(logp, self._replacements, rebuild_strict=False)
        logp = rewrite_pregrad(relax_graph([logp], counts, parameters)[0][0])
        blocks = [b for b in self._layout.blocks if not b.is_swept or b.name in names]
        variables = [counts.get(self._values[b.name], self._values[b.name]) for b in blocks]
        if not (gradients := _differentiate_logp(logp, variables, self._rewrite)):
            return None
        program, inputs = self._start_program(counts), [counts.get(v, v) for v in self._inputs]
        graph = optimise_graph(inputs, [logp, *gradients], False, self._rewrite, len(blocks) + 1)
        _write_results(program, graph, blocks)
        return program

    def write_terms(
        self, terms: Sequence[Variable], sizes: Sequence[int], owners: Sequence[Variable]
    ) -> Program:
        """Return the program that writes `terms`. `owners` has the variable of each term."""
        program, starts = self._start_program({}), np.cumsum([0, *sizes])
        remaining = set(range(len(terms)))
        for group in [*self._group_discrete_variables(categorical=False), None]:
            selected = sorted(i for i in remaining if group is None or owners[i] in group)
            remaining -= set(selected)
            outputs = self._substitute_inputs([terms[i].astype("float64") for i in selected])
            names = (
                program.write_graph_call(self._optimise_outputs(outputs, check_bounds=False))
                if selected
                else []
            )
            for i, name in zip(selected, names, strict=True):
                program.write_lines(f"store_array(terms, {starts[i]}, {name})")
            for i in selected if group else ():
                program.write_lines(
                    f"for i in range({starts[i]}, {starts[i + 1]}):",
                    "    if not terms[i] > -np.inf: return 1.0",
                )
        program.write_lines("return 0.0")
        return program

    def write_vectors(self, vectors: Sequence[Variable], size: int) -> Program:
        """Return the program that writes `vectors`, each of length `size`, to its `output`."""
        program = self._start_program({})
        graph = self._optimise_outputs(self._substitute_inputs(vectors), self._model.check_bounds)
        for index, name in enumerate(program.write_graph_call(graph)):
            program.write_lines(f"store_array(output, {index * size}, {name})")
        program.write_lines("return 0.0")
        return program


def _write_results(program: Program, graph: FunctionGraph, blocks: Sequence[Block]) -> None:
    """Make `program` return the first output of `graph`, and store the gradients of `blocks`."""
    result, *gradient_names = program.write_graph_call(graph)
    for block, name in zip(blocks, gradient_names, strict=False):
        program.write_lines(f"store_array(gradient, {block.index_slice.start}, {name})")
    program.write_lines(f"return {result}.item()")


def _differentiate_logp(
    logp: Variable, variables: Sequence[Variable], rewrite: bool
) -> list[Variable]:
    if rewrite and any(map(is_factorisation, toposort([logp]))):
        (logp,) = rebuild_graph([logp], results=attach_direct_gradient)
    try:
        return pt.grad(logp, variables, disconnected_inputs="ignore") if variables else []
    except (NotImplementedError, NullTypeGradError):
        return []


def _absorb_zeros(gradients: list[Variable], logp: Variable) -> list[Variable]:
    """Return `gradients`, with each product or quotient of the chain rule 0 if a factor is 0.

    The gradient of sqrt(maximum(x, 0)) at a negative x is otherwise ∞ × 0, which is NaN.
    """

    def absorb_node(node: Apply) -> list[Variable]:
        if node.op not in (pt.mul, pt.true_div):
            return node.outputs
        factors = node.inputs if node.op == pt.mul else node.inputs[:1]
        has_zero_factor = reduce(pt.or_, [pt.eq(factor, 0) for factor in factors])
        return [pt.where(has_zero_factor, np.zeros((), node.outputs[0].dtype), node.outputs[0])]

    return rebuild_graph(gradients, results=absorb_node, keep=ancestors([logp]))


def _group_by_depth(model: pm.Model, names: Sequence[str]) -> list[list[Variable]]:
    """Return the variables `names` in groups, each dependent only on earlier groups."""
    depths: dict[Variable, int] = {}
    for rv in model.free_RVs:
        if model.rvs_to_values[rv].name in names:
            depths[rv] = 1 + max((depths.get(a, 0) for a in ancestors([rv])), default=0)
    return [[rv for rv in depths if depths[rv] == depth] for depth in sorted(set(depths.values()))]
