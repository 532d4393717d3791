"""Substitution in a graph, which vectorises it where a replacement has an extra leading axis."""

from collections.abc import Mapping, Sequence

import pytensor.tensor as pt
from pymc.pytensorf import constant_fold
from pytensor.compile.ops import ViewOp
from pytensor.graph import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Join, ScalarFromTensor
from pytensor.tensor.math import Dot
from pytensor.tensor.special import LogAddExp, LogSumExp
from pytensor.tensor.subtensor import Subtensor, indices_from_subtensor

from pymc_vb.processes.internals import vectorise_node

type Bindings = dict[Variable, Variable]


def substitute_variables(
    outputs: Sequence[Variable], replacements: Mapping[Variable, Variable]
) -> list[Variable]:
    """Return `outputs` with `replacements`. Outputs that use a batched replacement are batched.

    Unlike `vectorize_graph`, this expresses indexing, joins, mixtures and matrix-vector products
    without a `Blockwise`, so that dependence analysis can trace their elements.
    """
    rebuilt = dict(replacements)
    for node in toposort(outputs, blockers=list(replacements)):
        inputs = [rebuilt.get(variable, variable) for variable in node.inputs]
        batched = [is_batched(new, old) for new, old in zip(inputs, node.inputs, strict=True)]
        if any(batched):
            results = _batch_node(node, inputs, batched)
        elif inputs != list(node.inputs):
            results = node.clone_with_new_inputs(inputs, strict=False).outputs
        else:
            continue
        for old, new in zip(node.outputs, results, strict=True):
            rebuilt.setdefault(old, new)
    return [rebuilt.get(output, output) for output in outputs]


def is_batched(replacement: Variable, original: Variable) -> bool:
    """Return whether `replacement` has more axes than `original`."""
    return getattr(replacement.type, "ndim", 0) > getattr(original.type, "ndim", 0)


def broadcast_batch(replacement: Variable, original: Variable, length: Variable) -> Variable:
    """Return `replacement` with a batch axis, which has `length` entries if it is new."""
    if is_batched(replacement, original):
        return replacement
    return pt.broadcast_to(replacement, (length, *replacement.shape))


def evaluate_shape(variable: Variable) -> tuple[int, ...]:
    """Return the shape of `variable` for the current data, without sampling its value."""
    if None not in variable.type.shape:
        return variable.type.shape
    lengths = constant_fold(tuple(variable.shape), raise_not_constant=False)
    return tuple(
        int(n.eval(mode="FAST_COMPILE") if isinstance(n, Variable) else n) for n in lengths
    )


def _batch_node(node: Apply, inputs: list[Variable], batched: list[bool]) -> list[Variable]:
    op, length = node.op, inputs[batched.index(True)].shape[0]
    if isinstance(op, ScalarFromTensor):
        return inputs
    if isinstance(op, CheckAndRaise | ViewOp):
        return [op(inputs[0], *map(pt.all, inputs[1:]))]
    if isinstance(op, Subtensor) and any(batched[1:]):
        return [_batch_index(node, inputs, batched)]
    if isinstance(getattr(op, "core_op", op), Dot) and node.outputs[0].ndim == 2:
        if batched == [True, False] and node.inputs[0].type.shape[0] == 1:
            return [pt.dot(inputs[0].squeeze(1), inputs[1])[:, None]]
        if batched == [False, True] and node.inputs[1].type.shape[1] == 1:
            return [pt.dot(inputs[1].squeeze(2), inputs[0].T)[..., None]]
    if isinstance(op, LogSumExp):
        axes = range(node.inputs[0].ndim) if op.axis is None else op.axis
        return [pt.logsumexp(inputs[0], axis=tuple(axis + 1 for axis in axes))]
    if isinstance(op, LogAddExp):
        return [pt.logaddexp(*inputs)]
    if isinstance(op, Join):
        pairs = zip(inputs, node.inputs, strict=True)
        inputs = [broadcast_batch(new, old, length) for new, old in pairs]
    result = vectorise_node(op, node, *inputs)
    return result.outputs if isinstance(result, Apply) else list(result)


def _batch_index(node: Apply, inputs: list[Variable], batched: list[bool]) -> Variable:
    """Return the `Subtensor` `node` as advanced indexing, for `batched` integer `inputs`."""
    array, indices = inputs[0], list(indices_from_subtensor(inputs[1:], node.op.idx_list))
    if batched[0]:
        indices.insert(0, pt.arange(array.shape[0]))
    axes = [axis for axis, index in enumerate(indices) if not isinstance(index, slice)]
    sliced = array[tuple(index if isinstance(index, slice) else slice(None) for index in indices)]
    return pt.moveaxis(sliced, axes, range(len(axes)))[tuple(indices[axis] for axis in axes)]
