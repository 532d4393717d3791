"""Emits fused loops as vector instructions inside a numba function."""

import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial, reduce
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from pytensor.graph import Apply

from pymc_vb.density import lanes, vector_math
from pymc_vb.density.lanes import INDEX, LANE_COUNT, Lanes, emit_loop, select_lanes
from pymc_vb.density.loops import Loop, Statement, View

_TILE_SIZE = 1024  # elements of the vector axis, so that the rows of a nested loop stay in cache
_REMAINDER_COST = 2  # iterations that a second copy of a loop's code must save
_FLUSH_COST = 8  # instructions to reduce the lanes of an accumulator
_ACCUMULATOR_WIDTH = 4  # lanes in one AVX2 register, so that several sums do not spill


def _get_storage_dtype(dtype: str) -> str:
    """Return the dtype that stores `dtype` in memory, where a boolean occupies one byte."""
    return "uint8" if dtype == "bool" else dtype


def _fold_operands(function: Callable[[Lanes, Lanes], Lanes]) -> Callable[..., Lanes]:
    return lambda *operands: reduce(function, operands)


#: The vectorised operations. A capitalised name is that of a scalar Op of PyTensor.
OPERATIONS: dict[str, Callable[..., Lanes]] = {
    "Add": _fold_operands(operator.add), "Mul": _fold_operands(operator.mul),
    "AND": _fold_operands(operator.and_), "OR": _fold_operands(operator.or_),
    "Maximum": _fold_operands(lambda x, y: select_lanes((x > y) | x.is_nan(), x, y)),
    "Minimum": _fold_operands(lambda x, y: select_lanes((x < y) | x.is_nan(), x, y)),
    "Sub": operator.sub, "TrueDiv": operator.truediv, "Neg": operator.neg, "Abs": abs,
    "Invert": operator.invert, "Sqr": lambda x: x * x, "Reciprocal": lambda x: 1.0 / x,
    "Sqrt": lambda x: x.call_intrinsic("sqrt"), "Identity": lambda x: x, "Switch": select_lanes,
    "Floor": lambda x: x.call_intrinsic("floor"),
    "Clip": lambda x, low, high: select_lanes(x < low, low, select_lanes(x > high, high, x)),
    "LT": operator.lt, "LE": operator.le, "GT": operator.gt, "GE": operator.ge,
    "EQ": lambda x, y: x.compare_lanes("==", y), "NEQ": lambda x, y: x.compare_lanes("!=", y),
    "IsNan": Lanes.is_nan, "IsInf": lambda x: abs(x).compare_lanes("==", np.inf),
    "wrap_index": lambda index, length: select_lanes(index < 0, index + length, index),
    **vector_math.FUNCTIONS,
}  # fmt: skip
#: Scalar Ops that numba would compile to the C library's float64 function of the same name.
LIBM_NAMES = ("Exp", "Expm1", "Log", "Log1p", "Sin", "Cos", "Tanh", "Erf", "Erfc")
OPERATIONS |= {name: partial(lanes.call_libm, name.lower()) for name in LIBM_NAMES}


def get_identity(reducer: str, dtype: str) -> Any:
    """Return the identity element of `reducer` in `dtype`."""
    if reducer in ("Maximum", "Minimum"):
        return np.dtype(dtype).type(np.inf if reducer == "Minimum" else -np.inf)
    return np.dtype(dtype).type(reducer in ("Mul", "AND"))


def make_intrinsic(loops: Sequence[Loop], functions: Mapping[Apply, Any]) -> Any:
    """Return a numba intrinsic of `memory` that runs `loops`, with `functions` for scalar Ops."""

    @numba.extending.intrinsic
    def run_loops(_: Any, memory: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            base = context.make_array(memory)(context, builder, arguments[0]).data
            for loop in loops:
                _LoopEmitter(context, builder, base, functions, loop).emit_nest()

        return numba.none(memory), generate_code

    return run_loops


def _count_iterations(length: int, width: int) -> int:
    """Return the iteration cost of `length` elements at vector `width`, with a scalar remainder."""
    return length // width + (length % width and length % width + _REMAINDER_COST)


def _choose_width(length: int) -> int:
    widths = [1 << k for k in range(LANE_COUNT.bit_length())]
    return min(widths, key=partial(_count_iterations, length))


def _is_direct_along(view: View, axis: int) -> bool:
    return not (view.indirection and view.indirection.strides[axis])


def _is_constant_along(view: View, axis: int) -> bool:
    return _is_direct_along(view, axis) and not view.strides[axis]


def _is_contiguous_along(view: View, axis: int) -> bool:
    return _is_direct_along(view, axis) and abs(view.strides[axis]) == 1


def _estimate_element_cost(loop: Loop, axis: int) -> float:
    """Return the estimated instruction count per element of `loop` if `axis` is vectorised."""
    length, width = loop.shape[axis], _choose_width(loop.shape[axis])
    views = [view for view in loop.get_memory_accesses() if not _is_constant_along(view, axis)]
    strided_count = sum(not _is_contiguous_along(view, axis) for view in views)
    flush_count = sum(_is_constant_along(s.output, axis) for s in loop.statements)
    vector_cost = len(loop.statements) + width * strided_count
    return (_count_iterations(length, width) * vector_cost + _FLUSH_COST * flush_count) / length


class _LoopEmitter:
    """Emits one loop nest, whose innermost axis has a vector loop and then a scalar loop."""

    def __init__(
        self, context: Any, builder: Any, base: Any, functions: Mapping[Apply, Any], loop: Loop
    ) -> None:
        self._context, self._builder, self._base = context, builder, base
        self._functions, self._loop = functions, loop
        self._axis = min(range(len(loop.shape)), key=partial(_estimate_element_cost, loop))
        is_recurrence = loop.statements[0].is_recurrence()
        self._width = 1 if is_recurrence else _choose_width(loop.shape[self._axis])
        self._indices = [INDEX(0)] * len(loop.shape)
        self._values: dict[View, Lanes] = {}

    def emit_nest(self) -> None:
        builder, loop, axis = self._builder, self._loop, self._axis
        length = loop.shape[axis]
        vector_length = length - length % self._width
        for view in loop.get_memory_accesses() if length > 1 else ():
            is_read = any(view in statement.inputs for statement in loop.statements)
            if is_read and not any(view.strides) and not view.indirection:
                self._load_view(view)
        reductions = [
            (k, statement)
            for k, statement in enumerate(loop.statements)
            if statement.reducer and not statement.output.indirection
            if not statement.output.strides[axis]
        ]
        totals = [
            (k, statement) for k, statement in reductions if not any(statement.output.strides)
        ]
        with ExitStack() as nest:
            variables = self._open_accumulators(nest, totals)
            start, stop = INDEX(0), INDEX(vector_length)
            if len(loop.shape) > 1 and length > _TILE_SIZE:
                start = nest.enter_context(emit_loop(builder, 0, vector_length, _TILE_SIZE))
                tile_stop = builder.add(start, INDEX(_TILE_SIZE))
                stop = lanes.call_symbol(builder, "llvm.smin.i64", [tile_stop, stop])
            for outer, count in enumerate(loop.shape):
                if outer != axis:
                    self._indices[outer] = nest.enter_context(emit_loop(builder, 0, count))
            variables |= self._open_accumulators(nest, [r for r in reductions if r not in totals])
            self._emit_axis(start, stop, variables)
            if vector_length < length:
                self._width, self._values = 1, {}
                with builder.if_then(builder.icmp_signed("==", stop, INDEX(vector_length))):
                    self._emit_axis(INDEX(vector_length), INDEX(length), {})

    def _emit_axis(self, start: Any, stop: Any, accumulators: dict[int, Any]) -> None:
        """Emit the innermost loop from `start` to `stop`, with recurrence state in registers."""
        builder, axis, carried = self._builder, self._axis, {}
        self._indices[axis] = start
        for output, _, inputs, *_ in filter(Statement.is_recurrence, self._loop.statements):
            if output.offset - inputs[0].offset == output.strides[axis]:
                carried[inputs[0], output] = lanes.allocate_variable(self._load_view(inputs[0]))
        with emit_loop(builder, start, stop, self._width) as self._indices[axis]:
            for (previous, _), address in carried.items():
                self._values[previous] = self._values[previous].wrap_value(builder.load(address))
            for k, statement in enumerate(self._loop.statements):
                self._emit_statement(statement, accumulators.get(k))
            for (_, output), address in carried.items():
                builder.store(self._values[output].value, address)

    def _open_accumulators(
        self, nest: ExitStack, reductions: Sequence[tuple[int, Statement]]
    ) -> dict[int, Any]:
        """Return an accumulator for each of `reductions`, flushed to its output as `nest` exits."""

        def flush_accumulator(statement: Statement, address: Any) -> None:
            total = Lanes(self._builder, self._builder.load(address), statement.output.buffer.dtype)
            total = total.reduce_lanes(OPERATIONS[str(statement.reducer)])
            self._indices[self._axis] = INDEX(0)
            self._store_view(statement.output, total, statement.reducer)

        addresses = {}
        for k, statement in reductions:
            reducer = str(statement.reducer)
            identity = self._create_constant(get_identity(reducer, statement.output.buffer.dtype))
            identity = identity.reduce_lanes(OPERATIONS[reducer], _ACCUMULATOR_WIDTH)
            addresses[k] = lanes.allocate_variable(identity)
            nest.callback(flush_accumulator, statement, addresses[k])
        return addresses

    def _emit_statement(self, statement: Statement, accumulator: Any) -> None:
        builder, output, reducer = self._builder, statement.output, statement.reducer
        operands = [self._load_view(view) for view in statement.inputs]
        operands = [Lanes(builder, x.value, x.dtype, statement.flags) for x in operands]
        if isinstance(statement.operation, str):
            result = OPERATIONS[statement.operation](*operands).convert_dtype(output.buffer.dtype)
        else:
            call = partial(self._call_scalar_op, statement.operation)
            result = lanes.map_lanes(call, operands, output.buffer.dtype)
        if reducer and accumulator:
            result = result.reduce_lanes(OPERATIONS[reducer], _ACCUMULATOR_WIDTH)
            total = OPERATIONS[reducer](result, result.wrap_value(builder.load(accumulator)))
            builder.store(total.value, accumulator)
            return
        if output.buffer not in self._loop.temporaries:
            self._store_view(output, result, reducer)
        self._values[output] = result

    def _call_scalar_op(self, node: Apply, arguments: list[Any]) -> Any:
        context, builder = self._context, self._builder
        function = numba.typeof(self._functions[node])
        *types, output_type = (
            numba.from_dtype(np.dtype(v.dtype)) for v in (*node.inputs, node.out)
        )
        signature = function.get_call_type(context.typing_context, tuple(types), {})
        if isinstance(signature.args[0], numba.types.BaseTuple):  # a function of `*args`
            arguments = [context.make_tuple(builder, signature.args[0], arguments)]
        result = context.get_function(function, signature)(builder, arguments)
        return context.cast(builder, result, signature.return_type, output_type)

    def _create_constant(self, value: Any) -> Lanes:
        vector_type = ir.VectorType(lanes.get_element_type(value.dtype.name), self._width)
        return Lanes(self._builder, vector_type([value.item()] * self._width), value.dtype.name)

    def _locate_view(self, view: View, width: int) -> tuple[list[Any], bool]:
        """Return pointers to `view` (one vector or `width` lanes), and whether it is reversed."""
        builder, stride = self._builder, view.strides[self._axis]
        element = lanes.get_element_type(_get_storage_dtype(view.buffer.dtype))
        pointer = builder.gep(self._base, [INDEX(view.buffer.address)])
        pointer = builder.gep(builder.bitcast(pointer, element.as_pointer()), [INDEX(view.offset)])
        for index, step in zip(self._indices, view.strides, strict=True):
            pointer = builder.gep(pointer, [builder.mul(index, INDEX(step))]) if step else pointer
        offsets = self._load_view(view.indirection).get_elements() if view.indirection else []
        if is_vector := _is_contiguous_along(view, self._axis):
            steps, vector_type = [min(0, stride * (width - 1))], ir.VectorType(element, width)
        else:
            steps, vector_type = [stride * k for k in range(width)], ir.VectorType(element, 1)
        pointers = [builder.gep(pointer, [INDEX(step)]) for step in steps]
        pointers = [
            builder.gep(p, offsets[k : k + 1] or [INDEX(0)]) for k, p in enumerate(pointers)
        ]
        is_reversed = is_vector and stride < 0
        return [builder.bitcast(p, vector_type.as_pointer()) for p in pointers], is_reversed

    def _load_pointer(self, pointer: Any, dtype: str) -> Lanes:
        value = self._builder.load(pointer, align=1)
        return Lanes(self._builder, value, _get_storage_dtype(dtype)).convert_dtype(dtype)

    def _load_view(self, view: View) -> Lanes:
        buffer = view.buffer
        if buffer.data is not None and buffer.size == 1:
            return self._create_constant(buffer.data[0])
        if view not in self._values:
            count = 1 if _is_constant_along(view, self._axis) else self._width
            pointers, is_reversed = self._locate_view(view, count)
            parts = [self._load_pointer(pointer, buffer.dtype) for pointer in pointers]
            if parts[0].width < self._width or is_reversed:
                elements = [x for part in parts for x in part.get_elements()]
                elements = elements[:: -1 if is_reversed else 1] * (self._width // count)
                parts = [lanes.pack_elements(self._builder, elements, buffer.dtype)]
            self._values[view] = parts[0]
        return self._values[view]

    def _store_view(self, view: View, value: Lanes, reducer: str | None) -> None:
        pointers, is_reversed = self._locate_view(view, value.width)
        parts, dtype = [value], value.dtype
        if len(pointers) > 1 or is_reversed:
            elements = value.get_elements()
            groups = [elements[::-1]] if is_reversed else [[element] for element in elements]
            parts = [lanes.pack_elements(self._builder, group, dtype) for group in groups]
        for pointer, part in zip(pointers, parts, strict=True):
            total = (
                OPERATIONS[reducer](part, self._load_pointer(pointer, dtype)) if reducer else part
            )
            self._builder.store(
                total.convert_dtype(_get_storage_dtype(dtype)).value, pointer, align=1
            )
