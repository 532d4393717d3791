"""Traces which entries of the variables each entry of a graph can depend on.

Only the zeros of a constant matrix remove a dependence; a zero factor or a `switch` does not. For
an Op with no rule, every output depends on all entries of the variables that its inputs depend on.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, product
from math import prod
from typing import Any

import numpy as np
from pytensor.compile.ops import TypeCastingOp, ViewOp
from pytensor.graph import Apply, Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar.basic import Second
from pytensor.tensor import basic, subtensor
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape

from pymc_vb.density.pytensor_internals import build_numpy_index, get_indexed_axis, is_inlinable

MAX_LAYER_COUNT = 16  # entries of one variable; above it, a dependence covers all entries
NO_DEPENDENCE = -1  # the layer value of an entry with no dependence

type Layers = list[np.ndarray] | None


@dataclass
class Trace:
    """The shape, dependences and constant value of an array in the graph.

    `sources` maps the name of each variable that it depends on to layers: integer arrays that
    broadcast to its `shape`, of flat indices into that variable, or `NO_DEPENDENCE`. In place
    of layers, None means every entry. An array that depends on nothing has its `value`, if known.
    """

    shape: tuple[int, ...] | None
    sources: dict[str, Layers] = field(default_factory=dict)
    value: Any = None

    @classmethod
    def from_variable(cls, name: str, shape: tuple[int, ...]) -> "Trace":
        """Return the trace of the variable `name`."""
        return cls(shape, {name: [np.arange(prod(shape)).reshape(shape)]})

    @classmethod
    def from_value(cls, value: Any) -> "Trace":
        """Return the trace of the constant `value`."""
        return cls(getattr(value, "shape", ()), value=value)

    def map_layers(self, shape: tuple[int, ...], transform: Callable[[np.ndarray], Any]) -> "Trace":
        """Return a trace of `shape` with the layers that `transform` makes from each layer."""
        input_shape = self.shape or ()
        sources = {
            name: layers
            and [new for layer in layers for new in transform(np.broadcast_to(layer, input_shape))]
            for name, layers in self.sources.items()
        }
        return _merge_traces(shape, [Trace(shape, sources)])


def trace_graph(
    outputs: Sequence[Variable], given: Mapping[Variable, Trace]
) -> dict[Variable, Trace]:
    """Return the trace of every variable between those in `given` and `outputs`."""
    traces = dict(given)

    def get_trace(variable: Variable) -> Trace:
        if variable not in traces:
            is_constant = isinstance(variable, Constant)
            traces[variable] = Trace.from_value(variable.data) if is_constant else Trace(None)
        return traces[variable]

    for node in toposort(outputs, blockers=list(given)):
        inputs = [get_trace(variable) for variable in node.inputs]
        traces |= zip(node.outputs, _trace_node(node, inputs), strict=True)
    return traces | {output: get_trace(output) for output in outputs}


def _trace_node(node: Apply, inputs: list[Trace]) -> list[Trace]:
    op = node.op
    if isinstance(op, CheckAndRaise | ViewOp | SpecifyShape | TypeCastingOp) and _preserves_ndim(
        node
    ):
        return inputs[:1]  # only the full density evaluates parameter checks
    if is_inlinable(op):
        inner = trace_graph(op.fgraph.outputs, dict(zip(op.fgraph.inputs, inputs, strict=True)))
        return [inner[output] for output in op.fgraph.outputs]
    if isinstance(op, basic.Split) and inputs[0].shape and inputs[1].value is not None:
        return _trace_split(inputs[0], np.cumsum([0, *inputs[1].value]), op.axis)
    if len(node.outputs) == 1 and all(trace.shape is not None for trace in inputs):
        rules = (rule for op_types, rule in _RULES if isinstance(op, op_types))
        rule = _trace_dot if is_dot(op) else next(rules, None)
        if rule and (result := _fold_constant(node, inputs) or rule(node, inputs)):
            return [result]
    names = dict.fromkeys(name for trace in inputs for name in trace.sources)
    shapes: list[Any] = [getattr(output.type, "shape", (None,)) for output in node.outputs]
    return [Trace(None if None in shape else shape, dict(names)) for shape in shapes]


def is_dot(op: Any) -> bool:
    """Return whether `op` is a matrix product, possibly wrapped in a `Blockwise`."""
    return isinstance(getattr(op, "core_op", op), Dot)


def _preserves_ndim(node: Apply) -> bool:
    """Return whether the first output of `node` has as many dimensions as its first input."""
    return getattr(node.inputs[0].type, "ndim", 0) == getattr(node.outputs[0].type, "ndim", 0)


def _fold_constant(node: Apply, inputs: list[Trace]) -> Trace | None:
    """Return the constant trace of an integer `node`, which may be an index or shape, or None."""
    if (
        any(trace.value is None for trace in inputs)
        or np.dtype(node.outputs[0].dtype).kind not in "biu"
    ):
        return None
    storage: list[list[Any]] = [[None]]
    node.op.perform(node, [trace.value for trace in inputs], storage)
    return Trace.from_value(np.asarray(storage[0][0]))


def _merge_traces(shape: tuple[int, ...], traces: Sequence[Trace]) -> Trace:
    """Return a trace of `shape` with the entrywise union of the dependences in `traces`."""
    sources: dict[str, Layers] = {}
    for name, layers in (entry for trace in traces for entry in trace.sources.items()):
        kept = sources.setdefault(name, [])
        for layer in layers or ():
            if kept is not None and len(kept) <= MAX_LAYER_COUNT:
                _add_layer(kept, layer)
        if layers is None or kept is None or len(kept) > MAX_LAYER_COUNT:
            sources[name] = None
    return Trace(shape, sources)


def _add_layer(layers: list[np.ndarray], new: np.ndarray) -> None:
    for i, old in enumerate(layers):
        if old is new:
            return
        if ((old == new) | (old == NO_DEPENDENCE) | (new == NO_DEPENDENCE)).all():
            layers[i] = np.maximum(old, new)
            return
    layers.append(new)


def _trace_elemwise(node: Apply, inputs: list[Trace]) -> Trace:
    shape = np.broadcast_shapes(*(trace.shape or () for trace in inputs))
    if isinstance(node.op.scalar_op, Second):  # the first input gives only a shape
        value = inputs[1].value
        return Trace(
            shape, inputs[1].sources, None if value is None else np.broadcast_to(value, shape)
        )
    return _merge_traces(shape, inputs)


def _reduce_trace(trace: Trace, axes: Sequence[int]) -> Trace:
    input_shape = trace.shape or ()
    kept = tuple(n for axis, n in enumerate(input_shape) if axis not in axes)

    def split_layer(layer: np.ndarray) -> Iterator[np.ndarray]:
        """Yield a layer per distinct index of `layer` on `axes`, up to `MAX_LAYER_COUNT` + 1."""
        remaining = np.moveaxis(layer, axes, range(len(axes))).reshape(
            prod(input_shape[a] for a in axes), *kept
        )
        for _ in range(MAX_LAYER_COUNT + 1):
            if ((largest := remaining.max(0, initial=NO_DEPENDENCE)) == NO_DEPENDENCE).all():
                return
            yield np.asarray(largest)
            remaining = np.where(remaining == largest, NO_DEPENDENCE, remaining)

    return trace.map_layers(kept, split_layer)


def _trace_reduction(node: Apply, inputs: list[Trace]) -> Trace:
    axes, ndim = node.op.axis, len(inputs[0].shape or ())  # a scalar may be reduced on axis 0
    return _reduce_trace(inputs[0], range(ndim) if axes is None or not ndim else axes)


def _trace_cumulative(node: Apply, inputs: list[Trace]) -> Trace | None:
    """Return the trace of the cumulative `node`, whose entry i depends on entries up to i."""
    axis = node.op.axis

    def split_layer(layer: np.ndarray) -> Iterator[np.ndarray]:
        for _ in range(MAX_LAYER_COUNT + 1):
            if (
                (largest := layer.max(axis, keepdims=True, initial=NO_DEPENDENCE)) == NO_DEPENDENCE
            ).all():
                return
            yield np.maximum.accumulate(np.where(layer == largest, layer, NO_DEPENDENCE), axis)
            layer = np.where(layer == largest, NO_DEPENDENCE, layer)

    return None if axis is None else inputs[0].map_layers(inputs[0].shape or (), split_layer)


def _trace_sparse_product(matrix: np.ndarray, other: Trace, axis: int) -> Trace | None:
    """Return the trace of `matrix` applied along `axis` of `other`, or None if it is too dense."""
    is_used = matrix != 0
    width = is_used.sum(1).max(initial=0)
    if is_used.all() or width > MAX_LAYER_COUNT:
        return None
    columns = np.argsort(~is_used, axis=1, kind="stable")[:, :width]
    masks = np.expand_dims(np.take_along_axis(is_used, columns, 1).T, 2 - axis)
    shape = tuple(len(matrix) if a == axis else n for a, n in enumerate(other.shape or ()))
    pairs = list(zip(columns.T, masks, strict=True))
    return other.map_layers(
        shape,
        lambda layer: [np.where(mask, layer.take(c, axis), NO_DEPENDENCE) for c, mask in pairs],
    )


def _trace_dot(node: Apply, inputs: list[Trace]) -> Trace | None:
    left, right = inputs
    if len(left.shape or ()) != 2 or len(right.shape or ()) != 2:
        return None
    if left.value is not None and (result := _trace_sparse_product(left.value, right, 0)):
        return result
    if right.value is not None and (result := _trace_sparse_product(right.value.T, left, 1)):
        return result
    rows, columns = _reduce_trace(left, [1]), _reduce_trace(right, [0])
    shape = (*(rows.shape or ()), *(columns.shape or ()))
    return _merge_traces(shape, [rows.map_layers(shape, lambda layer: [layer[:, None]]), columns])


def _make_rearrangement_rule(
    transform: Callable[..., np.ndarray],
) -> Callable[[Apply, list[Trace]], Trace | None]:
    """Return the rule for an Op that rearranges its first input as `transform(op, x, *rest)`."""

    def apply_rule(node: Apply, inputs: list[Trace]) -> Trace | None:
        first, rest = inputs[0], [trace.value for trace in inputs[1:]]
        if any(value is None for value in rest):
            return None
        if first.value is not None:
            return Trace.from_value(np.asarray(transform(node.op, np.asarray(first.value), *rest)))
        shape = transform(node.op, np.broadcast_to(NO_DEPENDENCE, first.shape or ()), *rest).shape
        return first.map_layers(shape, lambda layer: [np.asarray(transform(node.op, layer, *rest))])

    return apply_rule


def _apply_dimshuffle(op: DimShuffle, array: np.ndarray) -> np.ndarray:
    kept = [axis for axis in op.new_order if axis != "x"]
    dropped = [axis for axis in range(array.ndim) if axis not in kept]
    shape = [1 if axis == "x" else array.shape[axis] for axis in op.new_order]
    return array.transpose(*kept, *dropped).reshape(shape)


def _trace_join(node: Apply, inputs: list[Trace]) -> Trace:
    axis = getattr(node.op, "axis", None)
    empty_layers = [np.full(trace.shape or (1,), NO_DEPENDENCE) for trace in inputs]
    shape = np.concatenate(empty_layers, axis or 0).shape

    def embed_input(i: int) -> Trace:
        def embed_layer(layer: np.ndarray) -> list[np.ndarray]:
            return [
                np.concatenate(
                    [
                        *empty_layers[:i],
                        layer.reshape(empty_layers[i].shape),
                        *empty_layers[i + 1 :],
                    ],
                    axis or 0,
                )
            ]

        return inputs[i].map_layers(shape, embed_layer)

    return _merge_traces(shape, [embed_input(i) for i, trace in enumerate(inputs) if trace.sources])


def _trace_split(trace: Trace, bounds: np.ndarray, axis: int) -> list[Trace]:
    def select_part(start: int, stop: int) -> Trace:
        index = (slice(None),) * axis + (slice(start, stop),)
        shape = np.broadcast_to(NO_DEPENDENCE, trace.shape or ())[index].shape
        return trace.map_layers(shape, lambda layer: [layer[index]])

    return [select_part(*pair) for pair in pairwise(bounds)]


def _trace_subtensor(node: Apply, inputs: list[Trace]) -> Trace | None:
    """Return the trace of `x[index]`. A non-constant index may select any entry on its axis."""
    x, *indices = inputs
    input_shape = x.shape or ()
    varying = [i for i, trace in enumerate(indices) if trace.value is None]
    axes = [get_indexed_axis(node.op, i) for i in varying]
    if None in axes or (varying and any(variable.dtype == "bool" for variable in node.inputs[1:])):
        return None

    def build_index(selection: Mapping[int, Any]) -> tuple[Any, ...]:
        values = [
            np.broadcast_to(selection.get(i, 0), t.shape or ()) if i in varying else t.value
            for i, t in enumerate(indices)
        ]
        return build_numpy_index(node.op, values)

    shape = np.broadcast_to(NO_DEPENDENCE, input_shape)[build_index({})].shape
    lengths = [input_shape[axis] for axis in axes if axis is not None]
    if prod(lengths) > MAX_LAYER_COUNT:
        parts = [Trace(shape, dict.fromkeys(x.sources))]
    else:
        choices = [
            dict(zip(varying, selection, strict=True))
            for selection in product(*map(range, lengths))
        ]
        parts = [
            x.map_layers(shape, lambda layer: [np.asarray(layer[build_index(c)]) for c in choices])
        ]
    for i, axis in zip(varying, axes, strict=True):
        # Indexing an arange by an arange gives the index entry that each output entry uses.
        size = prod(indices[i].shape or ())
        expanded_shape = tuple(size if a == axis else n for a, n in enumerate(input_shape))
        positions = np.broadcast_to(
            np.arange(size).reshape([-1 if a == axis else 1 for a in range(len(input_shape))]),
            expanded_shape,
        )
        origins = positions[build_index({i: np.arange(size).reshape(indices[i].shape or ())})]
        parts.append(indices[i].map_layers(shape, lambda layer, k=origins: [layer.ravel()[k]]))  # type: ignore[misc]
    return _merge_traces(shape, parts)


def _trace_inc_subtensor(node: Apply, inputs: list[Trace]) -> Trace | None:
    """Return the trace of `node`, which sets or adds at a constant index, duplicates allowed."""
    x, y, *indices = inputs
    if any(trace.value is None for trace in indices):
        return None
    shape = x.shape or ()
    targets = np.arange(prod(shape)).reshape(shape)[
        build_numpy_index(node.op, [t.value for t in indices])
    ]

    def scatter_layer(layer: np.ndarray) -> Iterator[np.ndarray]:
        remaining = np.broadcast_to(layer, np.shape(targets))
        for _ in range(MAX_LAYER_COUNT + 1):
            if (remaining == NO_DEPENDENCE).all():
                return
            largest = np.full(prod(shape), NO_DEPENDENCE)
            np.maximum.at(largest, targets, remaining)
            yield largest.reshape(shape)
            remaining = np.where(remaining == largest[targets], NO_DEPENDENCE, remaining)

    return _merge_traces(shape, [x, y.map_layers(shape, scatter_layer)])


def _trace_shape(node: Apply, inputs: list[Trace]) -> Trace:
    lengths = np.array(inputs[0].shape, np.int64)
    return Trace.from_value(np.asarray(lengths[getattr(node.op, "i", ...)]))


_RULES: list[tuple[Any, Callable[[Apply, list[Trace]], Trace | None]]] = [
    (Elemwise, _trace_elemwise),
    (CAReduce, _trace_reduction),
    (CumOp, _trace_cumulative),
    (DimShuffle, _make_rearrangement_rule(_apply_dimshuffle)),
    (Reshape, _make_rearrangement_rule(lambda _, array, lengths: array.reshape(lengths))),
    (
        basic.Alloc,
        _make_rearrangement_rule(
            lambda _, array, *lengths: np.broadcast_to(array, np.array(lengths, int))
        ),
    ),
    (
        (basic.ScalarFromTensor, basic.TensorFromScalar),
        _make_rearrangement_rule(lambda _, array: array),
    ),
    ((basic.Join, basic.MakeVector), _trace_join),
    ((subtensor.Subtensor, subtensor.AdvancedSubtensor), _trace_subtensor),
    ((subtensor.IncSubtensor, subtensor.AdvancedIncSubtensor), _trace_inc_subtensor),
    ((Shape, Shape_i), _trace_shape),
    (basic.ARange, lambda *_: None),  # only ever folded
    (
        basic.AllocEmpty,
        lambda _, inputs: (
            None
            if any(t.value is None for t in inputs)
            else Trace(tuple(int(t.value) for t in inputs))
        ),
    ),
]
