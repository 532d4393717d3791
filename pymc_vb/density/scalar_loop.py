"""Compiles a `scan` over small states as one loop of scalar arithmetic.

PyTensor's loop allocates an array for every intermediate result of every step. In an ODE solver,
a filter or an autoregression, allocation dominates the run time.
"""

import re
from collections.abc import Callable, Sequence
from hashlib import sha256
from typing import Any

import numba
import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, Op, Variable, rewrite_graph
from pytensor.scalar import ScalarType
from pytensor.tensor.basic import infer_static_shape
from pytensor.tensor.type import DenseTensorType

from pymc_vb.density.pytensor_internals import (
    compile_numba_function_src,
    copy_inner_graph,
    get_numba_backend,
)
from pymc_vb.density.unrolling import (
    MAX_LINE_COUNT,
    Unroller,
    UnrollError,
    format_dtype,
    format_entry,
    wrap_constant,
)

type Shape = tuple[int, ...]


class ScalarLoop(Op):
    """An Op that replaces a `Scan` whose buffers store every step, with equal inputs and outputs.

    `text` defines the function `loop`, which calls `scalar_nodes` by name. One step has
    `line_count` operations.
    """

    __props__ = ("text", "types", "scalar_ops")

    def __init__(
        self, text: str, types: Sequence[Any], scalar_nodes: dict[str, Apply], line_count: int
    ) -> None:
        self.text, self.types, self.line_count = text, tuple(types), line_count
        self.scalar_nodes = scalar_nodes
        self.scalar_ops = tuple(node.op for node in scalar_nodes.values())

    def make_node(self, *inputs: Variable) -> Apply:
        """Return a node with the output types of the `Scan`."""
        return Apply(self, list(inputs), [output_type() for output_type in self.types])

    def do_constant_folding(self, *_: Any) -> bool:
        """Return False, since the Op has only a numba implementation."""
        return False

    def perform(self, *_: Any) -> None:
        """Raise `NotImplementedError`, since the Op has only a numba implementation."""
        raise NotImplementedError


def make_numba_function(op: ScalarLoop, **_: Any) -> tuple[Callable[..., Any], str | None]:
    """Return the numba function of `op`, and its key in the disk cache."""
    scope, keys = {"np": np}, [op.text]
    for name, node in op.scalar_nodes.items():
        scope[name], key = get_numba_backend().numba_funcify_and_cache_key(node.op, node=node)
        keys.append(key)
    loop = numba.njit(compile_numba_function_src(op.text, "loop", scope), error_model="numpy")
    return loop, None if None in keys else sha256(repr(keys).encode()).hexdigest()


def unroll_scan(node: Apply, check_rewrite: str) -> list[Variable] | None:
    """Return replacements for the outputs of the `Scan` `node`, or None if it cannot be unrolled.

    `check_rewrite` names the rewrite for the parameter checks in its inner graph.
    """
    inputs = [pt.as_tensor(v) if isinstance(v.type, ScalarType) else v for v in node.inputs]
    dense = all(isinstance(v.type, DenseTensorType) for v in (*inputs, *node.outputs))
    if node.op.info.as_while or not dense:
        return None
    try:
        return _LoopWriter(node, inputs).write_loop(check_rewrite)(*inputs, return_list=True)
    except UnrollError:
        return None


class _LoopWriter:
    """Generates the loop source for one `Scan` node, in which argument k is named `a{k}`."""

    def __init__(self, node: Apply, inputs: Sequence[Variable]) -> None:
        self._node, op, names = node, node.op, [f"a{k}" for k in range(len(node.inputs))]
        self._names, info = names, op.info
        self._shapes = dict(zip(names, _infer_static_shapes(inputs), strict=True))
        self._constants = {
            a: v.data for a, v in zip(names, inputs, strict=True) if hasattr(v, "data")
        }
        self._recurrent = op.outer_mitmot(names) + op.outer_mitsot(names) + op.outer_sitsot(names)
        self._nit_sot, self._untraced = op.outer_nitsot(names), op.outer_untraced_sit_sot(names)
        taps = info.mit_mot_in_slices + info.mit_sot_in_slices + info.sit_sot_in_slices
        self._lags = {name: -min(*t, 0) for name, t in zip(self._recurrent, taps, strict=True)}
        output_taps = [*info.mit_mot_out_slices, *[(0,)] * (len(taps) - info.n_mit_mot)]
        self._mit_mot = self._recurrent[: info.n_mit_mot]
        # The number of rows that each array needs in addition to the number of steps.
        self._extra_rows = dict.fromkeys(op.outer_seqs(names) + self._nit_sot, 0)
        for name, read_taps, write_taps in zip(self._recurrent, taps, output_taps, strict=True):
            self._extra_rows[name] = self._lags[name] + max(*read_taps, *write_taps)

        def list_rows(all_taps: Sequence[Sequence[int]]) -> list[tuple[str, str | None]]:
            pairs = zip(self._recurrent, all_taps, strict=True)
            return [(name, f"i + {self._lags[name] + tap}") for name, t in pairs for tap in t]

        # The array and row of each input of a step, and of each output.
        self._reads = [(name, "i") for name in op.outer_seqs(names)] + list_rows(taps)
        self._reads += [(name, None) for name in self._untraced + op.outer_non_seqs(names)]
        self._writes = list_rows(output_taps) + [(name, "i") for name in self._nit_sot]
        self._writes += [(name, None) for name in self._untraced]

    def write_loop(self, check_rewrite: str) -> ScalarLoop:
        shapes = [self._shapes[name][row is not None :] for name, row in self._reads]
        if any(None in shape for shape in shapes) or sum(map(np.prod, shapes)) > MAX_LINE_COUNT:
            raise UnrollError
        inner = rewrite_graph(
            copy_inner_graph(self._node.op), ("canonicalize", "stabilize", check_rewrite)
        )
        inputs, outputs = inner.inputs, inner.outputs
        # Only a gradient has mit-mot outputs, and there 0 × ∞ may be 0.
        unroller = Unroller(absorb_zeros=bool(self._mit_mot))
        arrays = [
            wrap_constant(self._constants[name])
            if name in self._constants and row is None and name not in self._untraced
            else unroller.load_entries(_format_elements(name, row, shape))
            for (name, row), shape in zip(self._reads, shapes, strict=True)
        ]
        results = unroller.unroll_graph(inputs, outputs, arrays)
        step = unroller.get_lines([entry for result in results for entry in result.flat])

        prologue, epilogue = ["n = a0.item()", *self._write_length_checks()], []
        for name in self._recurrent + self._untraced:
            prologue.append(f"{name} = {name}.copy()")
        for name in self._recurrent[len(self._mit_mot) :]:
            epilogue.append(f"{name}[n + {self._lags[name]} :] = 0")
        output_shapes = dict(self._shapes)
        for (name, row), result, output in zip(self._writes, results, outputs, strict=True):
            if name in self._nit_sot:
                length = self._constants.get(name)
                output_shapes[name] = (length and int(length), *result.shape)
                size = ", ".join([f"{name}.item()", *map(str, result.shape)])
                prologue.append(f"{name}_ = np.zeros(({size},), {format_dtype(output.dtype)})")
            elif result.shape != self._shapes[name][row is not None :]:
                raise UnrollError
            elements = _format_elements(name + "_" * (name in self._nit_sot), row, result.shape)
            step += [
                f"{p} = {format_entry(e)}" for p, e in zip(elements.flat, result.flat, strict=True)
            ]
        names = self._recurrent + self._nit_sot + self._untraced
        returned = ", ".join(name + "_" * (name in self._nit_sot) for name in names)
        body = [*prologue, "for i in range(n):", *(f"    {line}" for line in step), *epilogue]
        text = "\n    ".join([f"def loop({', '.join(self._names)}):", *body, f"return {returned}"])
        called = set(re.findall(r"function\d+", text))
        scalar_nodes = {
            name: node for name, node in unroller.scalar_nodes.values() if name in called
        }
        types = [
            pt.specify_shape(output, output_shapes[name]).type if output.ndim else output.type
            for output, name in zip(self._node.outputs, names, strict=True)
        ]
        return ScalarLoop(text, types, scalar_nodes, len(step))

    def _write_length_checks(self) -> list[str]:
        """Return source lines that raise if an array is too short, as numba checks no bounds."""
        conditions, step_count = ["n < 0"], self._constants.get("a0", 0)
        for name, extra in self._extra_rows.items():
            is_size = name in self._nit_sot
            length = self._constants.get(name) if is_size else self._shapes[name][0]
            if length is not None and length < step_count + extra:
                raise UnrollError  # `Scan` uses a short output buffer as a ring buffer
            conditions.append(f"{f'{name}.item()' if is_size else f'len({name})'} < n + {extra}")
        message = "n_steps of a scan is negative or exceeds the length of a sequence."
        return [f"if {' or '.join(conditions)}: raise ValueError({message!r})"]


def _format_elements(name: str, row: str | None, shape: Shape) -> np.ndarray:
    """Return the source of each element of `row` of array `name`, or of the whole array."""
    indices = (", ".join(filter(None, [row, *map(str, index)])) for index in np.ndindex(shape))
    return np.array([f"{name}[{index or '()'}]" for index in indices], object).reshape(shape)


def _infer_static_shapes(variables: Sequence[Variable]) -> list[Any]:
    """Return the shape of each of `variables`, with None for a length known only at run time."""
    lengths = iter(infer_static_shape([v.shape[i] for v in variables for i in range(v.ndim)])[1])
    return [tuple(next(lengths) for _ in range(v.ndim)) for v in variables]
