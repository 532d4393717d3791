"""Converts the nodes of a graph with static shapes to statements on views.

Only the exact Op types listed here are converted, since a subclass may override the computation.
"""

from collections.abc import Collection, Sequence
from math import prod
from operator import itemgetter
from typing import Any

import numpy as np
import pytensor
from pytensor import scalar
from pytensor.graph import Apply, Constant, FunctionGraph, Variable
from pytensor.tensor import basic, math
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
)
from pytensor.tensor.type import DenseTensorType

from pymc_vb.density.continuity import Inexact
from pymc_vb.density.loop_code import LIBM_NAMES, OPERATIONS, get_identity
from pymc_vb.density.loops import Buffer, Shape, Statement, View, allocate_view, create_constant
from pymc_vb.density.pytensor_internals import build_numpy_index, get_indexed_axis
from pymc_vb.density.vectorisation import Vectorised

VIEW_OPS = (DimShuffle, Subtensor, Reshape, SpecifyShape, basic.ExtractDiag, basic.Split)
_REDUCTIONS = (CAReduce, math.Sum, math.Prod, math.Max, math.Min, math.All, math.Any)
_UPDATE_OPS = (IncSubtensor, AdvancedIncSubtensor)
_INDEXING_OPS = (Subtensor, AdvancedSubtensor, *_UPDATE_OPS)
_OTHER_OPS = (basic.Alloc, basic.AllocEmpty, basic.Join, basic.MakeVector, Vectorised)
_BITWISE_NAMES = ("AND", "OR", "Invert", "Switch", "Identity")  # valid for a boolean output
_ROW_COUNT = 4  # rows of a matrix in one loop, whose sums fit in the registers
_MAX_THIN_LENGTH = 4  # of a matrix product's shortest axis; BLAS is faster above it
_MAX_SMALL_PRODUCT = 4096  # multiply-adds in a matrix product, up to which BLAS is no faster


def has_rule(op: Any) -> bool:
    """Return whether `Lowering` has a rule for the type of `op`."""
    types = (*VIEW_OPS, *_REDUCTIONS, *_INDEXING_OPS, *_OTHER_OPS, Elemwise, CumOp)
    return type(op) in types or _is_matrix_product(op)


def _is_matrix_product(op: Any) -> bool:
    return type(op.core_op if type(op) is Blockwise else op) is math.Dot


def can_lower(node: Apply) -> bool:
    """Return whether `Lowering` can convert `node`."""
    op, first = node.op, (node.inputs or node.outputs)[0]
    if not has_rule(op) or not all(map(_is_static, (*node.inputs, *node.outputs))):
        return False
    kind = np.dtype(node.outputs[0].dtype).kind
    if type(op) is Elemwise:
        return node.nout == 1
    if type(op) in _REDUCTIONS:
        names = {"f": ("Add", "Mul", "Maximum", "Minimum"), "b": ("AND", "OR")}
        return type(op.scalar_op).__name__ in names.get(kind, ("Add", "Mul"))
    if _is_matrix_product(op):
        lengths = (*first.type.shape[-2:], node.outputs[0].type.shape[-1])
        is_small = min(lengths) <= _MAX_THIN_LENGTH or prod(lengths) <= _MAX_SMALL_PRODUCT
        return kind == "f" and is_small
    if type(op) in _INDEXING_OPS:
        return kind != "b" and _can_lower_index(node)
    if type(op) is CumOp:
        return kind != "b" and op.axis is not None and first.dtype == node.outputs[0].dtype
    return True


def _is_static(variable: Variable) -> bool:
    if isinstance(variable.type, scalar.ScalarType):
        return isinstance(variable, Constant)
    if not isinstance(variable.type, DenseTensorType) or not all(variable.type.shape):
        return False
    return variable.dtype.startswith(("bool", "int", "uint", "float32", "float64"))


def _get_index_inputs(node: Apply) -> list[Variable]:
    return node.inputs[2 if type(node.op) in _UPDATE_OPS else 1 :]


def _can_lower_index(node: Apply) -> bool:
    op, indices = node.op, _get_index_inputs(node)
    if None in op.idx_list or getattr(op, "ignore_duplicates", False):
        return False
    for position, index in enumerate(indices):
        axis = get_indexed_axis(op, position)
        if index.dtype == "bool" or (axis is None and not isinstance(index, Constant)):
            return False
        if axis is not None and isinstance(index, Constant):
            length = node.inputs[0].type.shape[axis]
            if not -length <= int(np.min(index.data)) <= int(np.max(index.data)) < length:
                return False
    # The last duplicate is assigned, and a loop nest keeps the order of only one axis.
    return not getattr(op, "set_instead_of_inc", False) or all(
        getattr(index.type, "ndim", 0) <= 1 for index in indices
    )


class Lowering:
    """Accumulates `statements` for nodes of `graph`, and the `inputs` that they read.

    Arithmetic that computes a variable in `exact` omits fast-math flags, to round as NumPy does.
    """

    def __init__(self, graph: FunctionGraph, exact: Collection[Variable]) -> None:
        self._graph, self._exact = graph, exact
        self._views: dict[Variable, View] = {}
        self._readers: dict[Buffer, set[Variable]] = {}  # the variables that view each buffer
        self._temporaries: set[View] = set()  # each covers a buffer that this object computes
        self._flags: tuple[str, ...] = ()
        self.statements: list[Statement] = []
        self.inputs: dict[Variable, View] = {}

    def lower_node(self, node: Apply) -> None:
        """Add the statements that compute the outputs of `node`."""
        is_fast = pytensor.config.numba__fastmath and node.outputs[0] not in self._exact
        self._flags = ("arcp", "contract") if is_fast else ()
        if type(node.op) is basic.Split:
            views = _split_view(self.get_view(node.inputs[0]), node.op.axis, node.outputs)
        else:
            views = [self._lower_output(node, node.outputs[0].dtype, node.outputs[0].type.shape)]
        for output, view in zip(node.outputs, views, strict=True):
            self._views[output] = view
            self._readers.setdefault(view.buffer, set()).add(output)

    def get_view(self, variable: Variable) -> View:
        """Return the view of `variable`, which is an input if no lowered node computes it."""
        if variable not in self._views and isinstance(variable, Constant):
            self._views[variable] = create_constant(np.asarray(variable.data, variable.dtype))
        elif variable not in self._views:
            view = allocate_view(variable.dtype, variable.type.shape, range(variable.ndim))
            self._views[variable] = self.inputs[variable] = view
        return self._views[variable]

    def export_variable(self, variable: Variable) -> Buffer:
        """Return a buffer with `variable` in C order, which a later Op may overwrite."""
        view = self.get_view(variable)
        is_private = view in self._temporaries and self._readers[view.buffer] == {variable}
        return self._make_contiguous(view, must_copy=not is_private).buffer

    def _make_contiguous(self, view: View, must_copy: bool = False) -> View:
        output = allocate_view(view.buffer.dtype, view.shape, range(len(view.shape)))
        is_copied = must_copy or view.strides != output.strides
        return self._assign_view(output, view) if is_copied else view

    def _lower_output(self, node: Apply, dtype: str, shape: Shape) -> View:
        op = node.op
        if type(op) is basic.AllocEmpty:
            return create_constant(np.zeros((), dtype)).broadcast_axes(shape)
        if type(op) in _INDEXING_OPS:
            return self._lower_indexing(node, dtype, shape)
        if type(op) is Elemwise:
            return self._lower_elemwise(op.scalar_op, list(map(self.get_view, node.inputs)), dtype)
        if type(op) in (basic.Join, basic.MakeVector):
            output = allocate_view(dtype, shape)
            parts = _split_view(output, getattr(op, "axis", 0), node.inputs)
            for part, variable in zip(parts, node.inputs, strict=True):
                self._assign_view(part, self.get_view(variable))
            return output
        x = self.get_view(node.inputs[0])
        if type(op) is Vectorised:
            return self._apply_operation(op.function, [x], dtype)
        if type(op) is DimShuffle:
            kept = x.select_axes([axis for axis in op.new_order if axis != "x"])
            return kept.derive_view(lambda array: np.expand_dims(array, tuple(op.augment)))
        if type(op) is basic.ExtractDiag:
            return x.derive_view(lambda array: array.diagonal(op.offset, op.axis1, op.axis2))
        if type(op) is Reshape:
            return self._make_contiguous(x).derive_view(lambda array: array.reshape(shape))
        if type(op) in (basic.Alloc, SpecifyShape):
            return x.broadcast_axes(shape)
        if type(op) is CumOp:
            return self._lower_cumulative(x, op.axis, op.mode.capitalize())
        if type(op) in _REDUCTIONS:
            x = self._cast_view(x, getattr(op, "acc_dtype", None) or dtype)
            output = self._reduce_view(x, type(op.scalar_op).__name__, op.axis)
            return self._cast_view(output, dtype)
        return self._lower_product(*(self._cast_view(self.get_view(v), dtype) for v in node.inputs))

    def _reduce_view(self, x: View, reducer: str, axes: Collection[int] | None = None) -> View:
        axes = range(len(x.shape)) if axes is None else axes
        output, target = self._start_reduction(reducer, x.buffer.dtype, x.shape, axes)
        self._add_statement(target, "Identity", [x], reducer)
        return output

    def _lower_product(self, left: View, right: View) -> View:
        """Return the product `left @ right`. Each loop shares loads among `_ROW_COUNT` rows."""
        left = left.derive_view(lambda array: array[..., None])
        right = right.derive_view(lambda array: array[..., None, :, :])
        shape, dtype = np.broadcast_shapes(left.shape, right.shape), left.buffer.dtype
        matrix = max(left, right, key=lambda view: prod(view.shape))
        row_axis, inner_axis = int(np.argmax(np.abs(matrix.strides))) - len(matrix.shape), -2
        output, target = self._start_reduction("Add", dtype, shape, [len(shape) + inner_axis])
        count = shape[row_axis] // _ROW_COUNT * (prod(shape) > _MAX_SMALL_PRODUCT)
        blocks = [slice(k * count, (k + 1) * count) for k in range(_ROW_COUNT)]
        for rows in (blocks, [slice(_ROW_COUNT * count, None)]):
            index = [(..., block, *[slice(None)] * (-1 - row_axis)) for block in rows]
            targets, *factors = (
                [view.broadcast_axes(shape).derive_view(itemgetter(i)) for i in index]
                for view in (target, left, right)
            )
            terms = [
                self._apply_operation("Mul", list(f), dtype) for f in zip(*factors, strict=True)
            ]
            if row_axis == inner_axis:
                terms = [self._apply_operation("Add", terms, dtype)]
            for part, term in zip(targets, terms, strict=False):
                self._add_statement(part, "Identity", [term], "Add")
        return output

    def _lower_elemwise(self, op: Any, operands: list[View], dtype: str) -> View:
        name = type(op).__name__ if type(op).__module__.startswith("pytensor.scalar") else ""
        name = {"Add": "OR", "Mul": "AND"}.get(name, name) if dtype == "bool" else name
        dtypes = [view.buffer.dtype for view in operands]
        if isinstance(op, Inexact) or (name == "Cast" and np.can_cast(dtypes[0], dtype)):
            return self._cast_view(operands[0], dtype)
        if name == "Second":
            return operands[1].broadcast_axes(
                np.broadcast_shapes(*(view.shape for view in operands))
            )
        if name and isinstance(op, scalar.LogicalComparison):
            dtypes = [np.result_type(*dtypes).name] * 2
        elif name in ("IsNan", "IsInf"):
            dtypes = ["float64"]
        elif (
            name not in OPERATIONS
            or (dtype == "bool" and name not in _BITWISE_NAMES)
            or (name in (*LIBM_NAMES, "Floor") and dtype != "float64")
        ):
            node = op.make_node(*(scalar.get_scalar_type(t)() for t in dtypes))
            return self._apply_operation(node, operands, dtype)
        else:
            dtypes = ["bool" if name == "Switch" else dtype, *[dtype] * (len(operands) - 1)]
        return self._apply_operation(name, list(map(self._cast_view, operands, dtypes)), dtype)

    def _lower_cumulative(self, x: View, axis: int, operation: str) -> View:
        def slice_axis(view: View, *bounds: int | None) -> View:
            return view.derive_view(lambda array: array.swapaxes(0, axis)[slice(*bounds)])

        output = allocate_view(x.buffer.dtype, x.shape)
        self._assign_view(slice_axis(output, 1), slice_axis(x, 1))
        operands = [slice_axis(output, -1), slice_axis(x, 1, None)]
        self._add_statement(slice_axis(output, 1, None), operation, operands)
        return output

    def _lower_indexing(self, node: Apply, dtype: str, shape: Shape) -> View:
        x = self.get_view(base := node.inputs[0])
        if type(node.op) not in _UPDATE_OPS:
            x, is_valid = self._index_view(x, node)
            return self._mask_values(x, is_valid) if x.indirection else x
        is_shared = self._readers.get(x.buffer) != {base} or len(self._graph.clients[base]) > 1
        if is_shared or x not in self._temporaries:
            x = self._assign_view(allocate_view(dtype, shape), x)
        self._readers[x.buffer] = set()
        values = self._cast_view(self.get_view(node.inputs[1]), dtype)
        reducer = None if node.op.set_instead_of_inc else "Add"
        target, is_valid = self._index_view(x, node)
        if is_valid:
            # A valid assignment could overwrite a single NaN.
            is_valid = is_valid if reducer else self._reduce_view(is_valid, "AND")
            values = self._mask_values(values, is_valid)
        self._add_statement(target, "Identity", [values], reducer)
        return x

    def _mask_values(self, x: View, is_valid: View | None) -> View:
        """Return a copy of `x` with NaN, or the extreme integer, where `is_valid` is false."""
        dtype = x.buffer.dtype
        if is_valid is None:
            return self._apply_operation("Identity", [x], dtype)
        fill = np.nan if dtype.startswith("float") else np.iinfo(dtype).min or np.iinfo(dtype).max
        operands = [is_valid, x, create_constant(np.array(fill, dtype))]
        return self._apply_operation("Switch", operands, dtype)

    def _index_view(self, x: View, node: Apply) -> tuple[View, View | None]:
        """Return the elements of `x` that `node` selects, and where variable indices are in range.

        An out-of-range index selects the first element and does not raise, since such an index
        may occur in a rejected proposal or an unselected branch.
        """
        indices = _get_index_inputs(node)
        entries = build_numpy_index(node.op, [getattr(index, "data", 0) for index in indices])
        slices = [entry if isinstance(entry, slice) else slice(None) for entry in entries]
        x = x.derive_view(itemgetter((*slices, ...)))
        axes = [axis for axis, entry in enumerate(entries) if not isinstance(entry, slice)]
        constant, terms, checks = np.zeros((), "int64"), [], []
        for axis in axes:
            index, length, stride = indices[node.op.idx_list[axis]], x.shape[axis], x.strides[axis]
            if isinstance(index, Constant):
                constant = constant + np.asarray(index.data, "int64") % length * stride
                continue
            operands = [self._cast_view(self.get_view(index), "int64"), create_constant(length)]
            # As an unsigned integer, an index that is still negative exceeds the length.
            wrapped = self._apply_operation("wrap_index", operands, "uint64")
            checks.append(self._apply_operation("LT", [wrapped, operands[1]], "bool"))
            clamped = self._apply_operation(
                "Switch", [checks[-1], wrapped, create_constant(0)], "int64"
            )
            terms.append(self._apply_operation("Mul", [clamped, create_constant(stride)], "int64"))
        kept = [axis for axis in range(len(x.shape)) if axis not in axes]
        if not terms and not constant.ndim:
            return x.select_axes(kept)._replace(offset=x.offset + int(constant)), None
        # NumPy puts the axes of the indices first, unless the indexed axes are adjacent.
        start = axes[0] if axes[-1] - axes[0] < len(axes) else 0
        x, append_axes = x.select_axes(kept), itemgetter((..., *[None] * (len(kept) - start)))
        if terms:
            offsets = self._apply_operation("Add", [*terms, create_constant(constant)], "int64")
            is_valid = self._apply_operation("AND", checks, "bool").derive_view(append_axes)
        else:
            offset_dtype = "int32" if x.buffer.size < 2**31 else "int64"
            offsets, is_valid = create_constant(constant.astype(offset_dtype)), None
        shape = (*x.shape[:start], *offsets.shape, *x.shape[start:])
        strides = (*x.strides[:start], *[0] * len(offsets.shape), *x.strides[start:])
        offsets = offsets.derive_view(append_axes).broadcast_axes(shape)
        return View(x.buffer, shape, strides, x.offset, offsets), is_valid

    def _start_reduction(
        self, reducer: str, dtype: str, shape: Shape, axes: Collection[int]
    ) -> tuple[View, View]:
        """Return the initial output of a reduction over `axes`, and its broadcast to `shape`."""
        output = allocate_view(dtype, tuple(n for axis, n in enumerate(shape) if axis not in axes))
        self._assign_view(output, create_constant(get_identity(reducer, dtype)))
        return output, output.derive_view(lambda x: np.expand_dims(x, tuple(axes))).broadcast_axes(
            shape
        )

    def _cast_view(self, x: View, dtype: str) -> View:
        old = x.buffer
        if old.dtype == dtype:
            return x
        if old.data is not None and (
            old.size == 1 or old.data.itemsize >= np.dtype(dtype).itemsize
        ):
            return x._replace(buffer=create_constant(old.data.astype(dtype)).buffer)
        return self._apply_operation("Identity", [x], dtype)

    def _apply_operation(self, operation: str | Apply, inputs: list[View], dtype: str) -> View:
        output = allocate_view(dtype, np.broadcast_shapes(*(view.shape for view in inputs)))
        self._add_statement(output, operation, inputs)
        return output

    def _assign_view(self, output: View, x: View) -> View:
        self._add_statement(output, "Identity", [x])
        return output

    def _add_statement(
        self, output: View, operation: str | Apply, inputs: list[View], reducer: str | None = None
    ) -> None:
        """Add a statement for `output` with axes sorted by length, so transposed arrays fuse."""
        shape = output.shape
        if 0 in shape:  # an empty slice of a nonempty array
            return
        if reducer is None and prod(shape) == output.buffer.size and not output.indirection:
            self._temporaries.add(output)
        axes = sorted((a for a, length in enumerate(shape) if length > 1), key=shape.__getitem__)
        output, *inputs = (
            view.broadcast_axes(shape).select_axes(axes) for view in (output, *inputs)
        )
        if not axes:
            output, *inputs = (view.broadcast_axes((1,)) for view in (output, *inputs))
        self.statements.append(Statement(output, operation, tuple(inputs), reducer, self._flags))


def _split_view(x: View, axis: int, parts: Sequence[Variable]) -> list[View]:
    """Return consecutive slices of `x` along `axis`, with the lengths of `parts`."""
    views, offset = [], x.offset
    for part in parts:
        shape = part.type.shape or (1,)
        strides = tuple(stride * (n > 1) for stride, n in zip(x.strides, shape, strict=True))
        views.append(View(x.buffer, shape, strides, offset))
        offset += shape[axis] * x.strides[axis]
    return views
