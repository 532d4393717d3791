"""Converts a graph of small arrays to straight-line source, with one local variable per entry.

An array is represented by a NumPy object array of variable names and constants. Only Ops of the
exact types listed here are converted, since a subclass may override the computation.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from pytensor import scalar
from pytensor.graph import Apply, Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import basic, subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import All, Dot, Max, Min, Prod, Sum
from pytensor.tensor.math import Any as AnyOp
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape

from pymc_vb.density.pytensor_internals import is_inlinable

type Entry = str | np.generic

MAX_LINE_COUNT = 2000  # in a step; more take seconds to compile, and array Ops are then as fast
_INFIX_OPERATORS = {
    scalar.add: " + ", scalar.mul: " * ", scalar.sub: " - ", scalar.true_div: " / ",
}  # fmt: skip
#: Ops whose output entries are sums of entries of their data inputs, with the number of leading
#: inputs that are data (None for all). The other inputs are indices and shapes.
_DATA_INPUT_COUNTS = {
    DimShuffle: 1, Reshape: 1, SpecifyShape: 1, CumOp: 1, basic.Alloc: 1, basic.ExtractDiag: 1,
    basic.Split: 1, basic.ScalarFromTensor: 1, basic.TensorFromScalar: 1, subtensor.Subtensor: 1,
    subtensor.AdvancedSubtensor: 1, subtensor.IncSubtensor: 2, subtensor.AdvancedIncSubtensor: 2,
    basic.Join: None, basic.MakeVector: None,
}  # fmt: skip
_REDUCTIONS = (CAReduce, Sum, Prod, Max, Min, All, AnyOp)
#: Ops that are evaluated in Python if all their inputs are constant.
_FOLDABLE = (*_DATA_INPUT_COUNTS, *_REDUCTIONS, Dot, basic.ARange, basic.Eye, basic.AllocEmpty)


class UnrollError(Exception):
    """The graph is too large, or has an Op with no unrolling rule."""


class Unroller:
    """Accumulates scalar assignments. `scalar_nodes` has each called function's name and node.

    If `absorb_zeros` is true, a product with the constant 0 is 0 even for a non-finite factor.
    """

    def __init__(self, absorb_zeros: bool) -> None:
        self._absorb_zeros = absorb_zeros
        self.scalar_nodes: dict[tuple[Any, ...], tuple[str, Apply]] = {}
        self._names: dict[str, str] = {}  # by expression, so that none is computed twice
        self._assignments: dict[str, tuple[str, Sequence[Entry]]] = {}

    def load_entries(self, elements: np.ndarray) -> np.ndarray:
        """Return variables assigned from `elements`, an array of source expressions."""
        return _map_entries(lambda element: self._assign_variable(element, []), [elements])

    def unroll_graph(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], arrays: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        """Return the entries of `outputs`, given the entries `arrays` of `inputs`."""
        values = dict(zip(inputs, arrays, strict=True))

        def get_entries(variable: Variable) -> np.ndarray:
            return (
                wrap_constant(variable.data) if isinstance(variable, Constant) else values[variable]
            )

        for node in toposort(outputs, blockers=inputs):
            if not all(hasattr(v.type, "dtype") for v in (*node.inputs, *node.outputs)):
                raise UnrollError
            results = self._unroll_node(node, [get_entries(variable) for variable in node.inputs])
            values |= zip(node.outputs, results, strict=True)
        return [get_entries(output) for output in outputs]

    def get_lines(self, required: Sequence[Entry]) -> list[str]:
        """Return the assignments that the `required` entries depend on, in order."""
        needed, lines = set(required), []
        for name, (expression, operands) in reversed(self._assignments.items()):
            if name in needed:
                needed.update(operands)
                lines.append(f"{name} = {expression}")
        if len(lines) > MAX_LINE_COUNT:
            raise UnrollError
        return lines[::-1]

    def _unroll_node(self, node: Apply, arrays: list[np.ndarray]) -> Sequence[Any]:
        op, dtypes = node.op, [variable.type.dtype for variable in node.inputs]
        if type(op) in (Shape, Shape_i):
            return _perform_node(node, [np.zeros(arrays[0].shape, dtypes[0])])
        if is_inlinable(op):
            return self.unroll_graph(op.fgraph.inputs, op.fgraph.outputs, arrays)
        if isinstance(op, CheckAndRaise) and all(_is_constant(x) and x.all() for x in arrays[1:]):
            return arrays[:1]
        if type(op) is Elemwise or isinstance(op, scalar.ScalarOp):
            apply_op = partial(self._apply_scalar_op, getattr(op, "scalar_op", op), dtypes)
            if np.prod(np.broadcast_shapes(*(x.shape for x in arrays))) > MAX_LINE_COUNT:
                raise UnrollError
            return [_map_entries(partial(apply_op, k), arrays) for k in range(len(node.outputs))]
        if all(map(_is_constant, arrays)) and type(op) in _FOLDABLE:
            return _perform_node(node, [x.astype(t) for x, t in zip(arrays, dtypes, strict=True)])
        dtype = node.outputs[0].type.dtype
        if type(op) in _DATA_INPUT_COUNTS and (type(op) is not CumOp or op.mode == "add"):
            return self._unroll_linear_op(node, arrays)
        arrays = [
            _map_entries(partial(self._cast_entry, dtype, t), [x])
            for x, t in zip(arrays, dtypes, strict=True)
        ]
        if type(op) in _REDUCTIONS:
            axes = range(arrays[0].ndim) if op.axis is None else op.axis
            return [self._reduce_axes(op.scalar_op, dtype, arrays[0], tuple(axes))]
        if type(op.core_op if type(op) is Blockwise else op) is Dot:
            pairs = arrays[0][..., None], arrays[1][..., None, :, :]
            products = _map_entries(
                partial(self._apply_scalar_op, scalar.mul, [dtype] * 2, 0), pairs
            )
            return [self._reduce_axes(scalar.add, dtype, products, (products.ndim - 2,))]
        raise UnrollError

    def _reduce_axes(self, op: Any, dtype: str, x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
        if x.size == 0:
            raise UnrollError
        rows = np.moveaxis(x, axes, range(len(axes)))
        rows = rows.reshape(-1, *rows.shape[len(axes) :], 1)
        combine = partial(self._apply_scalar_op, op, [dtype] * 2, 0)
        return reduce(lambda a, b: _map_entries(combine, [a, b]), rows)[..., 0]

    def _unroll_linear_op(self, node: Apply, arrays: list[np.ndarray]) -> list[np.ndarray]:
        """Return the outputs of `node`, a linear Op, by evaluating it on one-hot arrays."""
        dtype = node.outputs[0].type.dtype
        data_count = len(node.inputs[: _DATA_INPUT_COUNTS[type(node.op)]])
        is_data = [i < data_count for i in range(node.nin)]
        if not all(data or _is_constant(x) for data, x in zip(is_data, arrays, strict=True)):
            raise UnrollError
        probes = [
            np.zeros(x.shape, variable.type.dtype) if data else x.astype(variable.type.dtype)
            for x, variable, data in zip(arrays, node.inputs, is_data, strict=True)
        ]
        results = _perform_node(node, probes)
        add = partial(self._apply_scalar_op, scalar.add, [dtype] * 2, 0)
        for i in np.flatnonzero(is_data):
            for index, entry in np.ndenumerate(arrays[i]):
                probes[i][index] = 1
                entry = self._cast_entry(dtype, node.inputs[i].type.dtype, entry)
                for result, counts in zip(results, _perform_node(node, probes), strict=True):
                    for j in np.repeat(np.arange(counts.size), counts.astype(int).ravel()):
                        result.flat[j] = add(result.flat[j], entry)
                probes[i][index] = 0
        return results

    def _cast_entry(self, dtype: str, old_dtype: str, entry: Entry) -> Entry:
        if not isinstance(entry, str):
            return np.dtype(dtype).type(entry)
        if dtype == old_dtype:
            return entry
        # An Op might cast after its arithmetic, so a narrowing cast of its inputs is unsafe.
        if not np.can_cast(old_dtype, dtype):
            raise UnrollError
        return self._assign_variable(f"{format_dtype(dtype)}({entry})", [entry])

    def _apply_scalar_op(
        self, op: Any, dtypes: Sequence[str], output: int, *entries: Entry
    ) -> Entry:
        """Return the output of the scalar `op` at index `output`."""
        key = op, *dtypes
        if key not in self.scalar_nodes:
            placeholders = [scalar.get_scalar_type(dtype)() for dtype in dtypes]
            self.scalar_nodes[key] = (
                f"function{len(self.scalar_nodes)}",
                op.make_node(*placeholders),
            )
        name, node = self.scalar_nodes[key]
        dtype = node.outputs[output].type.dtype
        if not any(isinstance(entry, str) for entry in entries):
            with np.errstate(all="ignore"):
                return _perform_node(node, entries)[output].item()
        if op == scalar.second:
            return entries[1]
        if op in (scalar.add, scalar.mul) or (op in _INFIX_OPERATORS and dtype == "float64"):
            entries = tuple(
                self._cast_entry(dtype, *combine) for combine in zip(dtypes, entries, strict=True)
            )
            if op == scalar.mul and 0 in entries and self._absorb_zeros:
                return np.dtype(dtype).type(0)
            if op in (scalar.add, scalar.mul):
                entries = tuple(entry for entry in entries if entry != op.identity)
            if len(entries) == 1:
                return entries[0]
            text = _INFIX_OPERATORS[op].join(map(format_entry, entries))
            return self._assign_variable(
                text if dtype == "float64" else f"{format_dtype(dtype)}({text})", entries
            )
        text = f"{name}({', '.join(map(format_entry, entries))})"
        return self._assign_variable(text + f"[{output}]" * (len(node.outputs) > 1), entries)

    def _assign_variable(self, expression: str, operands: Sequence[Entry]) -> str:
        name = self._names.setdefault(expression, f"v{len(self._names)}")
        self._assignments[name] = expression, operands
        if len(self._names) > 2 * MAX_LINE_COUNT:
            raise UnrollError
        return name


def format_dtype(dtype: str) -> str:
    """Return the source of the NumPy scalar constructor for `dtype`."""
    return f"np.{dtype}" + "_" * (dtype == "bool")


def format_entry(entry: Entry) -> str:
    """Return the source of `entry`, a variable name or a constant."""
    if isinstance(entry, str):
        return entry
    text = repr(entry.item()).replace("inf", "np.inf").replace("nan", "np.nan")
    return f"({text})" if entry.dtype == "float64" else f"{format_dtype(entry.dtype.name)}({text})"


def wrap_constant(data: Any) -> np.ndarray:
    """Return the numeric array `data` as an object array of constant entries."""
    data = np.asarray(data)
    if data.size > MAX_LINE_COUNT or data.dtype.kind not in "biuf":
        raise UnrollError
    return np.fromiter(data.flat, object, data.size).reshape(data.shape)


def _is_constant(x: np.ndarray) -> bool:
    return not any(isinstance(entry, str) for entry in x.flat)


def _map_entries(function: Any, arrays: Sequence[np.ndarray]) -> np.ndarray:
    broadcast = np.broadcast_arrays(*arrays)
    results = (function(*entries) for entries in zip(*(x.flat for x in broadcast), strict=True))
    return np.fromiter(results, object, broadcast[0].size).reshape(broadcast[0].shape)


def _perform_node(node: Apply, inputs: Sequence[Any]) -> list[np.ndarray]:
    """Return the outputs of `node`, evaluated in Python on the constant `inputs`."""
    storage: list[list[Any]] = [[None] for _ in node.outputs]
    copies = [
        x[()] if isinstance(variable.type, scalar.ScalarType) else np.array(x)
        for x, variable in zip(inputs, node.inputs, strict=True)
    ]
    node.op.perform(node, copies, storage)
    pairs = zip(storage, node.outputs, strict=True)
    return [wrap_constant(np.asarray(value, output.type.dtype)) for (value,), output in pairs]
