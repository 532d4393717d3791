"""SIMD values whose Python operators emit LLVM instructions, and control flow for those values.

LLVM splits a vector into the processor's registers, so the results do not depend on their width.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partialmethod
from operator import or_
from typing import Any

import numba
import numpy as np
from llvmlite import ir

#: Lanes in a vector: two AVX2 registers, which overlaps the latencies of a polynomial.
LANE_COUNT = 8
INDEX = ir.IntType(64)


def get_element_type(dtype: str) -> Any:
    """Return the LLVM type of `dtype` in a register."""
    floats = {"float64": ir.DoubleType(), "float32": ir.FloatType()}
    return floats.get(dtype) or ir.IntType(1 if dtype == "bool" else 8 * np.dtype(dtype).itemsize)


class Lanes:
    """An LLVM vector of `dtype`, whose arithmetic instructions use the fast-math `flags`."""

    def __init__(self, builder: Any, value: Any, dtype: str, flags: Sequence[str] = ()) -> None:
        self.builder, self.value, self.dtype, self.flags = builder, value, dtype, flags
        self.width, self._kind = value.type.count, np.dtype(dtype).kind

    def wrap_value(self, value: Any, dtype: str = "") -> "Lanes":
        """Return `value` as lanes of this width and of `dtype`, which defaults to `self.dtype`."""
        dtype = dtype or self.dtype
        if isinstance(value, int | float):
            value = ir.VectorType(get_element_type(dtype), self.width)([value] * self.width)
        return Lanes(self.builder, getattr(value, "value", value), dtype, self.flags)

    def _emit_binary(self, name: str, other: Any, is_reflected: bool = False) -> "Lanes":
        operands = (self.value, self.wrap_value(other).value)[:: -1 if is_reflected else 1]
        if self._kind == "f":
            return self.wrap_value(getattr(self.builder, f"f{name}")(*operands, flags=self.flags))
        return self.wrap_value(getattr(self.builder, name)(*operands))

    def compare_lanes(self, operator: str, other: Any) -> "Lanes":
        """Return the lanewise comparison with `other` by `operator`, with IEEE NaN semantics."""
        float_method = "fcmp_unordered" if operator == "!=" else "fcmp_ordered"
        method = {"f": float_method, "i": "icmp_signed"}.get(self._kind, "icmp_unsigned")
        result = getattr(self.builder, method)(operator, self.value, self.wrap_value(other).value)
        return self.wrap_value(result, "bool")

    __add__ = __radd__ = partialmethod(_emit_binary, "add")
    __mul__ = __rmul__ = partialmethod(_emit_binary, "mul")
    __sub__ = partialmethod(_emit_binary, "sub")
    __rsub__ = partialmethod(_emit_binary, "sub", is_reflected=True)
    __truediv__ = partialmethod(_emit_binary, "div")
    __rtruediv__ = partialmethod(_emit_binary, "div", is_reflected=True)
    __and__, __or__ = partialmethod(_emit_binary, "and_"), partialmethod(_emit_binary, "or_")
    __lshift__, __rshift__ = partialmethod(_emit_binary, "shl"), partialmethod(_emit_binary, "lshr")
    __lt__, __le__ = partialmethod(compare_lanes, "<"), partialmethod(compare_lanes, "<=")
    __gt__, __ge__ = partialmethod(compare_lanes, ">"), partialmethod(compare_lanes, ">=")

    def __neg__(self) -> "Lanes":
        return self.wrap_value(
            (self.builder.fneg if self._kind == "f" else self.builder.neg)(self.value)
        )

    def __invert__(self) -> "Lanes":
        return self._emit_binary("xor", -1)

    def __abs__(self) -> "Lanes":
        return (
            self.call_intrinsic("fabs")
            if self._kind == "f"
            else select_lanes(self < 0, -self, self)
        )

    def is_nan(self) -> "Lanes":
        """Return whether each lane is NaN."""
        return self.compare_lanes("!=", self)

    def call_intrinsic(self, name: str) -> "Lanes":
        """Return the result of the unary LLVM intrinsic `name` on these float lanes."""
        symbol = f"llvm.{name}.v{self.width}f{self.dtype[-2:]}"
        return self.wrap_value(call_symbol(self.builder, symbol, [self.value]))

    def convert_dtype(self, dtype: str) -> "Lanes":
        """Return the values converted to `dtype`."""
        old, new = np.dtype(self.dtype), np.dtype(dtype)
        if new.kind == "b" and old != new:
            return self.compare_lanes("!=", 0)
        is_wider = new.itemsize > old.itemsize or old.kind == "b"
        sign = "s" if old.kind == "i" else "u"
        if old.kind == "f":
            name = "fptosi" if new.kind != "f" else "fpext" if is_wider else "fptrunc"
        else:
            extension = "sext" if sign == "s" else "zext"
            name = f"{sign}itofp" if new.kind == "f" else extension if is_wider else "trunc"
        return self.reinterpret_bits(dtype, name)

    def reinterpret_bits(self, dtype: str, instruction: str = "bitcast") -> "Lanes":
        """Return the same bits as `dtype`, or the result of another cast `instruction`."""
        vector_type = ir.VectorType(get_element_type(dtype), self.width)
        return self.wrap_value(getattr(self.builder, instruction)(self.value, vector_type), dtype)

    def get_elements(self) -> list[Any]:
        """Return the LLVM scalar in each lane."""
        return [self.builder.extract_element(self.value, INDEX(k)) for k in range(self.width)]

    def reduce_lanes(self, combine: Callable[..., "Lanes"], width: int = 1) -> "Lanes":
        """Return at most `width` lanes, by pairwise reduction of all lanes with `combine`."""
        if self.width <= width:
            return self
        halves = np.arange(self.width).reshape(2, -1).tolist()
        masks = (ir.VectorType(ir.IntType(32), len(half))(half) for half in halves)
        parts = (self.builder.shuffle_vector(self.value, self.value, mask) for mask in masks)
        return combine(*map(self.wrap_value, parts)).reduce_lanes(combine, width)


def select_lanes(condition: Lanes, if_true: Any, if_false: Any) -> Lanes:
    """Return `if_true` where `condition` holds, else `if_false`. Two numbers give float64."""
    dtype = getattr(if_true, "dtype", getattr(if_false, "dtype", "float64"))
    operands = (condition.wrap_value(x, dtype).value for x in (if_true, if_false))
    return condition.wrap_value(condition.builder.select(condition.value, *operands), dtype)


def select_rare_lanes(condition: Lanes, compute_rare: Callable[[], Lanes], usual: Lanes) -> Lanes:
    """Return `compute_rare()` where `condition` holds, else `usual`. Skip the call if unneeded."""
    builder, entry = usual.builder, usual.builder.block
    with builder.if_then(condition.reduce_lanes(or_).get_elements()[0], likely=False):
        rare, block = select_lanes(condition, compute_rare(), usual), builder.block
    result = builder.phi(usual.value.type)
    result.add_incoming(usual.value, entry)
    result.add_incoming(rare.value, block)
    return usual.wrap_value(result)


def pack_elements(builder: Any, elements: Sequence[Any], dtype: str) -> Lanes:
    """Return the LLVM scalars `elements` as one vector."""
    vector = ir.VectorType(elements[0].type, len(elements))(ir.Undefined)
    for k, element in enumerate(elements):
        vector = builder.insert_element(vector, element, INDEX(k))
    return Lanes(builder, vector, dtype)


def map_lanes(function: Callable[[list[Any]], Any], operands: Sequence[Lanes], dtype: str) -> Lanes:
    """Return the scalar `function` of each lane of `operands`, emitting `function` only once."""
    builder, first = operands[0].builder, operands[0]
    result = allocate_variable(first.wrap_value(0, dtype))
    with emit_loop(builder, 0, first.width) as lane:
        element = function([builder.extract_element(x.value, lane) for x in operands])
        builder.store(builder.insert_element(builder.load(result), element, lane), result)
    return first.wrap_value(builder.load(result), dtype)


def call_libm(name: str, *operands: Lanes) -> Lanes:
    """Return the C library's float64 function `name` applied to each lane of `operands`."""
    return map_lanes(lambda x: call_symbol(operands[0].builder, name, x), operands, "float64")


def call_symbol(builder: Any, name: str, arguments: Sequence[Any]) -> Any:
    """Emit a call of the external function `name`, whose result has the type of `arguments[0]`."""
    signature = ir.FunctionType(arguments[0].type, [argument.type for argument in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(function, arguments)


def allocate_variable(initial: Lanes) -> Any:
    """Return the address of a local variable that is set to `initial`."""
    builder = initial.builder
    with builder.goto_entry_block():
        address = builder.alloca(initial.value.type)
    builder.store(initial.value, address)
    return address


@contextmanager
def emit_loop(builder: Any, start: Any, stop: Any, step: int = 1) -> Iterator[Any]:
    """Emit a non-unrolled loop over the nonempty `range(start, stop, step)`; yield its index."""
    start, stop = (INDEX(x) if isinstance(x, int) else x for x in (start, stop))
    if getattr(stop, "constant", np.inf) <= getattr(start, "constant", -np.inf) + step:
        yield start
        return
    entry, body = builder.block, builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    index = builder.phi(INDEX)
    index.add_incoming(start, entry)
    yield index
    following, end = builder.add(index, INDEX(step)), builder.append_basic_block()
    index.add_incoming(following, builder.block)
    branch = builder.cbranch(builder.icmp_signed("<", following, stop), body, end)
    option = builder.module.add_metadata(["llvm.loop.unroll.disable"])
    loop_id = ir.MDValue(builder.module, [], str(len(builder.module.metadata)))
    loop_id.operands = (loop_id, option)  # LLVM identifies a loop by a self-reference
    branch.set_metadata("llvm.loop", loop_id)
    builder.position_at_end(end)


@numba.extending.intrinsic
def store_array(_: Any, target: Any, start: Any, source: Any) -> Any:
    """Copy the array `source` in C order to the contiguous `target`, from flat index `start`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        output = context.make_array(target)(context, builder, arguments[0])
        array = context.make_array(source)(context, builder, arguments[2])

        def copy_axis(axis: int, index: Any, pointer: Any) -> None:
            if axis == source.ndim:
                value = context.unpack_value(
                    builder, source.dtype, builder.bitcast(pointer, array.data.type)
                )
                value = context.cast(builder, value, source.dtype, target.dtype)
                address = builder.gep(output.data, [builder.add(arguments[1], index)])
                context.pack_value(builder, target.dtype, value, address)
                return
            length, stride = (builder.extract_value(x, axis) for x in (array.shape, array.strides))
            if source.layout == "C" and axis == source.ndim - 1:
                stride = INDEX(context.get_abi_sizeof(context.get_data_type(source.dtype)))
            with emit_loop(builder, 0, length) as i:
                element = builder.gep(pointer, [builder.mul(i, stride)])
                copy_axis(axis + 1, builder.add(builder.mul(index, length), i), element)

        with builder.if_then(builder.icmp_signed(">", array.nitems, INDEX(0))):
            copy_axis(0, INDEX(0), builder.bitcast(array.data, ir.IntType(8).as_pointer()))

    return numba.none(target, numba.intp, source), generate_code
