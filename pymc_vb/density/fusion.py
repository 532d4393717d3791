"""Replaces the array Ops of a graph by fused loops that allocate no arrays.

PyTensor allocates and compiles each node separately. Here all the nodes that have a lowering rule
and lie between two other nodes, such as a Cholesky factorisation or a scan, become one Op.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from math import prod
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, FunctionGraph, Op, Variable, clone_replace, node_rewriter
from pytensor.tensor.math import Sum

from pymc_vb.density.loops import Buffer, Loop, schedule_loops
from pymc_vb.density.lowering import VIEW_OPS, Lowering, can_lower, has_rule
from pymc_vb.density.pytensor_internals import OpFromGraph, copy_inner_graph, is_inlinable

_MAX_COPIED_VIEW_SIZE = 1000  # elements; a smaller view is copied, which saves compiling its Op


class FusedLoops(Op):
    """An Op that runs `loops` from buffers `inputs` to `outputs`, only inside a `Program`."""

    def __init__(self, loops: list[Loop], inputs: list[Buffer], outputs: list[Buffer]) -> None:
        self.loops, self.inputs, self.outputs = loops, inputs, outputs

    def make_node(self, *_: Variable) -> Apply:
        """Raise `NotImplementedError`, since `fuse_graph` creates the Op's only node."""
        raise NotImplementedError

    def do_constant_folding(self, *_: Any) -> bool:
        """Return False, since the Op has no Python implementation."""
        return False

    def perform(self, *_: Any) -> None:
        """Raise `NotImplementedError`, since the Op has no Python implementation."""
        raise NotImplementedError


@node_rewriter([OpFromGraph])
def inline_symbolic_op(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Return the inlined graph of `node` if it is a PyTensor composite Op such as `logsumexp`."""
    if not (is_inlinable(node.op) and type(node.op).__module__.startswith("pytensor.tensor")):
        return None
    inner = copy_inner_graph(node.op)
    return clone_replace(inner.outputs, dict(zip(inner.inputs, node.inputs, strict=True)))


@node_rewriter([Sum])
def lift_parameter_check(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Return the sum `node` with its scalar check applied last, so that one loop computes both."""
    (terms,) = node.inputs
    if not (terms.owner and terms.owner.op == pt.switch and all(terms.type.shape)):
        return None
    check, valid, invalid = terms.owner.inputs
    is_impossible = np.all(getattr(invalid, "data", 0) == -np.inf)
    if not (all(check.broadcastable) and is_impossible and valid.type == terms.type):
        return None
    return [pt.switch(check.squeeze(), node.op(valid), np.array(-np.inf, node.out.dtype))]


def propagate_static_shapes(graph: FunctionGraph) -> None:
    """Rebuild each node of `graph` whose inputs have static lengths that its outputs lack."""
    for node in graph.toposort():
        is_dynamic = any(None in getattr(output.type, "shape", ()) for output in node.outputs)
        if is_dynamic and has_rule(node.op):
            changes = list(zip(node.outputs, node.op.make_node(*node.inputs).outputs, strict=True))
            is_refined = all(old.type.is_super(new.type) for old, new in changes)
            if is_refined and any(old.type != new.type for old, new in changes):
                graph.replace_all(changes)


def fuse_graph(graph: FunctionGraph, exact: Collection[Variable]) -> None:
    """Replace the nodes of `graph` that can be lowered. See `Lowering` for `exact`."""
    for nodes in _group_nodes(graph):
        lowering, members = Lowering(graph, exact), set(nodes)
        for node in nodes:
            lowering.lower_node(node)
        outputs = [
            output
            for node in nodes
            for output in node.outputs
            if any(client not in members for client, _ in graph.clients[output])
        ]
        buffers = list(map(lowering.export_variable, outputs))
        inputs = [view.buffer for view in lowering.inputs.values()]
        op = FusedLoops(schedule_loops(lowering.statements, buffers), inputs, buffers)
        node = Apply(op, list(lowering.inputs), [output.type() for output in outputs])
        graph.replace_all(list(zip(outputs, node.outputs, strict=True))[::-1])


def _group_nodes(graph: FunctionGraph) -> Sequence[list[Apply]]:
    """Return the nodes of `graph` to lower, in groups that no path exits and re-enters."""
    nodes = graph.toposort()
    clients = {n: [c for v in n.outputs for c, _ in graph.clients[v]] for n in nodes}
    lowered = set(filter(can_lower, nodes))
    for node in reversed(nodes):
        is_view = node in lowered and type(node.op) in VIEW_OPS
        is_exported = any(client in clients and client not in lowered for client in clients[node])
        if is_view and is_exported and prod(node.outputs[0].type.shape) > _MAX_COPIED_VIEW_SIZE:
            lowered.remove(node)
    # A node that is not lowered runs after the group of its stage.
    stages: dict[Apply, int] = {}
    for node in nodes:
        parents = [variable.owner for variable in node.inputs if variable.owner]
        delays = (stages[p] + (node in lowered and p not in lowered) for p in parents)
        stages[node] = max(delays, default=0 if node in lowered else -1)
    last_stage, groups = max(stages.values(), default=0), defaultdict(list)
    for node in reversed(nodes):
        if node in lowered:
            stages[node] = min(stages.get(client, last_stage) for client in clients[node])
            groups[stages[node]].append(node)
    return [groups[stage][::-1] for stage in sorted(groups)]
