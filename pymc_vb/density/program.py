"""Compiling PyTensor graphs to numba functions that read their inputs from one block of memory.

The kernels are compiled once for all models, so a density's arguments must have one type.
Data arrays are also stored in that memory, not in the code: numba cannot cache a function that
contains a large array, and a model refitted to new data then needs no recompilation.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from hashlib import sha256
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numba
import numpy as np
import pytensor
from pytensor.graph import Apply, Constant, FunctionGraph, Variable
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.type import DenseTensorType

from pymc_vb.core.numba_internals import get_address, jit_compile
from pymc_vb.density.digest import hash_source_files
from pymc_vb.density.fusion import FusedLoops
from pymc_vb.density.lanes import store_array
from pymc_vb.density.loop_code import make_intrinsic
from pymc_vb.density.pytensor_internals import (
    RandomVariableWithCoreShape,
    compile_numba_function_src,
    get_numba_backend,
)
from pymc_vb.density.rewriting import register_with_numba

_MAX_INLINE_SIZE = 16  # entries; such constants are shapes or parameters, and aid optimisation
_ALIGNMENT = 64  # bytes in a cache line
_SOURCES = ("lanes", "loops", "loop_code", "vector_math")  # the modules that generate instructions
_DIGEST = hash_source_files(*(Path(__file__).with_stem(stem) for stem in _SOURCES))
_GENERATOR_TYPE = numba.typeof(np.random.default_rng(0))


@numba.njit
def _spawn_generator(rng: np.random.Generator) -> np.random.Generator:
    seed = rng.integers(0, 2**63 - 1)
    with numba.objmode(child=_GENERATOR_TYPE):
        child = np.random.default_rng(seed)
    return child


def _updates_rng_inplace(graph: FunctionGraph) -> bool:
    """Return whether every random Op of `graph` updates its input generator in place."""
    return all(
        isinstance(node.op, RandomVariableWithCoreShape) and node.op.core_op.inplace
        for node in graph.apply_nodes
        if any(isinstance(node_input.type, RandomType) for node_input in node.inputs)
    )


class Program:
    """Generated source that calls graphs on arrays held in `memory`.

    Reserve each input with `declare_input`, add lines with `write_graph_call` and `write_lines`,
    then call `allocate_memory`. A program can be pickled; what `compile_source` returns cannot.
    """

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._nodes: list[Apply] = []  # `op{k}` in the source computes entry k
        self._inline_constants: dict[str, Constant] = {}
        self._names: dict[Variable, str] = {}
        self._offsets: dict[Variable, int] = {}
        self._constants: dict[tuple[Any, ...], tuple[int, np.ndarray]] = {}
        self._heap = SimpleNamespace(size=0, memory=np.zeros(0, np.uint8))  # shared by forks

    @property
    def memory(self) -> np.ndarray:
        """The bytes that the inputs are read from."""
        return self._heap.memory

    def declare_input(self, variable: Variable) -> str:
        """Reserve memory for the static-shape input `variable`; return its name in the source."""
        byte_count = np.prod(variable.type.shape) * np.dtype(variable.dtype).itemsize
        self._offsets[variable] = self._reserve_bytes(byte_count)
        return self._bind_variable(variable, self._offsets[variable], variable.type.shape)

    def write_graph_call(self, graph: FunctionGraph) -> list[str]:
        """Add a call to the optimised `graph`, and return the names of its outputs.

        All random generators of `graph` are taken from the function argument `rng`.
        """
        for node_input in dict.fromkeys(v for node in graph.toposort() for v in node.inputs):
            is_dense = isinstance(node_input.type, DenseTensorType)
            if is_dense and np.size(getattr(node_input, "data", 0)) > _MAX_INLINE_SIZE:
                graph.replace(node_input, self._replace_with_input(node_input), import_missing=True)
        # A copy of `rng` would consume random numbers that the next draw from `rng` repeats.
        if generators := [v for v in graph.inputs if isinstance(v.type, RandomType)]:
            rng = "rng" if _updates_rng_inplace(graph) else "spawn_generator(rng)"
            self.write_lines(*(f"{self._declare_name(v)} = {rng}" for v in generators))
        for node in graph.toposort():
            if isinstance(node.op, FusedLoops):
                self._write_fused_loops(node)
            else:
                arguments = ", ".join(map(self._get_name, node.inputs))
                results = ", ".join(map(self._declare_name, node.outputs))
                self.write_lines(f"{results} = op{len(self._nodes)}({arguments})")
            self._nodes.append(node)
        return list(map(self._get_name, graph.outputs))

    def _write_fused_loops(self, node: Apply) -> None:
        """Assign addresses to the buffers of `node`, and add lines that copy inputs and call it."""
        for variable, buffer in zip(node.inputs, node.op.inputs, strict=True):
            buffer.address = self._offsets.get(variable)
            if buffer.address is None:
                source, target = self._get_name(variable), variable.type()
                message = f"An Op returned an array whose shape is not {target.type.shape}."
                self.write_lines(
                    f"if {source}.shape != {target.type.shape}: raise ValueError({message!r})",
                    f"store_array({self.declare_input(target)}, 0, {source})",
                )
                buffer.address = self._offsets[target]
        for buffer in (
            view.buffer for loop in node.op.loops for view in loop.get_memory_accesses()
        ):
            if buffer.address is None and buffer.data is None:
                buffer.address = self._reserve_bytes(buffer.size * np.dtype(buffer.dtype).itemsize)
            elif buffer.address is None and buffer.size > 1:
                buffer.address, buffer.data = self._reserve_constant(buffer.data), None
        self.write_lines(f"op{len(self._nodes)}(memory)")
        for variable, buffer in zip(node.outputs, node.op.outputs, strict=True):
            self._offsets[variable] = buffer.address
            self._bind_variable(variable, buffer.address, variable.type.shape)

    def _declare_name(self, variable: Variable) -> str:
        self._names[variable] = f"v{len(self._lines)}_{len(self._names)}"
        return self._names[variable]

    def _get_name(self, variable: Variable) -> str:
        if variable not in self._names:
            self._inline_constants[self._declare_name(variable)] = variable
        return self._names[variable]

    def write_lines(self, *lines: str) -> None:
        """Append `lines` to the source."""
        self._lines.extend(lines)

    @contextmanager
    def write_if_block(self, condition: str) -> Iterator[None]:
        """Indent the lines written in this context under `if condition:`."""
        self.write_lines(f"if {condition}:")
        start = len(self._lines)
        yield
        self._lines[start:] = [f"    {line}" for line in self._lines[start:]]

    def create_fork(self) -> "Program":
        """Return a second program on the same memory, which starts with the current lines.

        Add all lines to both programs before calling `allocate_memory` on either.
        """
        clone = copy(self)
        clone._lines, clone._nodes = list(self._lines), list(self._nodes)
        clone._names, clone._inline_constants = dict(self._names), dict(self._inline_constants)
        return clone

    def allocate_memory(self) -> None:
        """Allocate the memory, and copy the constants into it."""
        padded = np.zeros(self._heap.size + 2 * _ALIGNMENT, np.uint8)
        self._heap.memory = padded[-padded.ctypes.data % _ALIGNMENT :][: padded.size - _ALIGNMENT]
        for offset, data in self._constants.values():
            self.memory[offset : offset + data.nbytes] = data.reshape(-1).view(np.uint8)
        self._constants.clear()

    def get_view(self, variable: Variable) -> np.ndarray:
        """Return the array in `memory` that the declared input `variable` is read from."""
        return np.ndarray(variable.type.shape, variable.dtype, self.memory, self._offsets[variable])

    def compile_source(self, arguments: str, signature: Any) -> Any:
        """Return the source compiled with `signature`. `arguments` must include `memory`."""
        scope = {"__name__": __name__, "np": np, "carray": numba.carray, "address": get_address}
        scope |= {"spawn_generator": _spawn_generator, "store_array": store_array}
        source = "\n    ".join([f"def program({arguments}):", *self._lines])
        register_with_numba()
        keys = [source, str(pytensor.config.numba__fastmath), pytensor.__version__, _DIGEST]
        backend = get_numba_backend()
        for name, constant in self._inline_constants.items():
            scope[name] = backend.numba_typify(constant.data, variable=constant)
            keys.append(backend.cache_key_for_constant(constant.data))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Numba will use object mode")
            for index, node in enumerate(self._nodes):
                scope[f"op{index}"] = _make_function(node, keys)
        key = None if None in keys else sha256(repr(keys).encode()).hexdigest()
        function = compile_numba_function_src(source, "program", scope, cache_key=key)
        cache = key is not None and pytensor.config.numba__cache
        return jit_compile(function, signature, cache=cache)

    def _reserve_bytes(self, byte_count: int) -> int:
        offset = self._heap.size
        self._heap.size += -(-int(byte_count) // _ALIGNMENT) * _ALIGNMENT
        return offset

    def _bind_variable(
        self, variable: Variable, offset: int, shape: tuple[int, ...], suffix: str = ""
    ) -> str:
        name = self._declare_name(variable)
        dtype = np.dtype(variable.dtype).type.__name__.replace("bool", "bool_")
        self.write_lines(f"{name} = carray(address(memory, {offset}), {shape}, np.{dtype}){suffix}")
        return name

    def _replace_with_input(self, constant: Constant) -> Variable:
        """Return an input that replaces `constant`. A matrix shares memory with its transpose."""
        transposed = constant.data.flags.f_contiguous and not constant.data.flags.c_contiguous
        data = np.ascontiguousarray(constant.data.T if transposed else constant.data)
        variable, offset = constant.type(), self._reserve_constant(data)
        self._bind_variable(variable, offset, data.shape, ".T" * transposed)
        return variable

    def _reserve_constant(self, data: np.ndarray) -> int:
        key = (data.dtype, sha256(data).digest())
        if key not in self._constants:
            self._constants[key] = self._reserve_bytes(data.nbytes), data
        return self._constants[key][0]


def _make_function(node: Apply, keys: list[str | None]) -> Any:
    """Return the numba function of `node`, and append its keys in the disk cache to `keys`."""
    if not isinstance(node.op, FusedLoops):
        function, key = get_numba_backend().numba_funcify_ensure_cache(node.op, node=node)
        keys.append(key)
        return function
    functions, numbers = {}, dict[Any, int]()

    def describe_view(view: Any) -> Any:
        buffer, number = view.buffer, numbers.setdefault(view.buffer, len(numbers))
        data = None if buffer.data is None else buffer.data.tobytes()
        indirection = view.indirection and describe_view(view.indirection)
        return number, buffer.dtype, buffer.address, data, view[1:-1], indirection

    for loop in node.op.loops:
        for output, operation, inputs, *options in loop.statements:
            if isinstance(operation, Apply):
                functions[operation] = _make_function(operation, keys)
            name = operation if isinstance(operation, str) else None
            keys.append(repr([name, options, *map(describe_view, (output, *inputs))]))
        keys.append("end of loop")
    return make_intrinsic(node.op.loops, functions)
