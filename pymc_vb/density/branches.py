"""Adds switches that isolate one component of a density that is a small mixture or a maximum."""

from collections.abc import Mapping, Sequence
from math import prod

import pytensor.tensor as pt
from pytensor.graph import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.math import Max, Sum
from pytensor.tensor.special import LogAddExp, LogSumExp

from pymc_vb.density.dependence import Trace
from pymc_vb.density.rewriting import rebuild_graph

_MAX_COMPONENT_COUNT = 64  # each component costs one local search
_MAX_RESULT_SIZE = 8  # entries; in a mixture over many observations, no one component dominates


def add_switches(
    logp: Variable, traces: Mapping[Variable, Trace]
) -> tuple[Variable, list[Variable]]:
    """Return `logp` with a vector added to each mixture's log components, and those vectors.

    The vectors are zero, except when a local search suppresses all components but one.
    """
    shifts: dict[Apply, dict[int, Variable]] = {}
    switches: list[Variable] = []
    for node in toposort([logp]):
        result = traces.get(node.outputs[0])
        if not (result and result.sources and result.shape is not None):
            continue
        uses, axis = _find_log_components(node)
        is_float = uses and node.outputs[0].dtype.startswith("float")  # an integer may be an index
        if not is_float or prod(result.shape) > _MAX_RESULT_SIZE:
            continue
        shape = traces[uses[0][0].inputs[uses[0][1]]].shape or ()
        count = len(uses) if axis is None else shape[axis] if shape else 0
        if 1 < count <= _MAX_COMPONENT_COUNT:
            switches.append(switch := pt.tensor(dtype=logp.dtype, shape=(count,)))
            for i, (consumer, index) in enumerate(uses):
                trailing = () if axis is None else (None,) * (len(shape) - 1 - axis)
                shift = switch[i] if axis is None else switch[:, *trailing]
                shifts.setdefault(consumer, {})[index] = shift.astype(consumer.inputs[index].dtype)

    def shift_inputs(node: Apply, inputs: list[Variable]) -> list[Variable]:
        node_shifts = shifts.get(node, {})
        return [
            variable + node_shifts[i] if i in node_shifts else variable
            for i, variable in enumerate(inputs)
        ]

    return (rebuild_graph([logp], inputs=shift_inputs)[0] if switches else logp), switches


def _find_log_components(node: Apply) -> tuple[list[tuple[Apply, int]], int | None]:
    """Return the (node, input index) of each log component of `node`, and any stacking axis."""
    op = node.op
    if isinstance(op, LogAddExp):
        return [(node, i) for i in range(len(node.inputs))], None
    if isinstance(op, LogSumExp | Max):
        axis = _get_single_axis(op.axis, node.inputs[0])
        return [(node, 0)] * (axis is not None), axis
    total = node.inputs[0].owner if op == pt.log else None
    if total and (total.op == pt.add or isinstance(total.op, Sum)):  # an explicit log-sum-exp
        exponentials = [_find_exp_factor(variable) for variable in total.inputs]
        axis = None if total.op == pt.add else _get_single_axis(total.op.axis, total.inputs[0])
        if all(exponentials) and (total.op == pt.add or axis is not None):
            return [(exponential, 0) for exponential in exponentials], axis
    return [], None


def _get_single_axis(axes: Sequence[int] | None, array: Variable) -> int | None:
    axes = range(array.ndim) if axes is None else axes
    return axes[0] % array.ndim if len(axes) == 1 else None


def _find_exp_factor(component: Variable) -> Apply | None:
    """Return the `exp` node that computes `component` or one of its factors."""
    node = component.owner
    if node and node.op == pt.mul:
        return next(filter(None, map(_find_exp_factor, node.inputs)), None)
    return node if node and node.op == pt.exp else None
