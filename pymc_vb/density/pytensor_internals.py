"""All uses of PyTensor's private interfaces, which determine the supported PyTensor versions."""

from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import Any

import numpy as np
from pytensor.compile.aliasing import add_supervisor_to_fgraph
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import deep_copy_op
from pytensor.graph import FunctionGraph, Op
from pytensor.link.numba.cache import compile_numba_function_src, hash_from_pickle_dump
from pytensor.tensor.random.op import RandomVariableWithCoreShape

__all__ = [
    "OpFromGraph",
    "RandomVariableWithCoreShape",
    "add_supervisor_to_fgraph",
    "build_numpy_index",
    "compile_numba_function_src",
    "copy_inner_graph",
    "deep_copy_op",
    "get_indexed_axis",
    "get_numba_backend",
    "hash_from_pickle_dump",
    "is_inlinable",
    "iterate_nested_ops",
    "runs_in_python",
]


def get_numba_backend() -> Any:
    """Return PyTensor's numba dispatch module, imported lazily since it adds warning filters."""
    return import_module("pytensor.link.numba.dispatch.basic")


def iterate_nested_ops(op: Op) -> Iterator[Op]:
    """Yield `op`, and every Op that it wraps or contains in an inner graph."""
    yield op
    if hasattr(op, "core_op"):
        yield from iterate_nested_ops(op.core_op)
    if hasattr(op, "fgraph"):
        for node in op.fgraph.toposort():
            yield from iterate_nested_ops(node.op)


def copy_inner_graph(op: Op) -> FunctionGraph:
    """Return a mutable copy of the inner graph of `op`."""
    return op.fgraph.unfreeze()


def is_inlinable(op: Op) -> bool:
    """Return whether `op` evaluates its inner graph directly, unlike a root finder, for example."""
    return isinstance(op, OpFromGraph) and type(op).perform is OpFromGraph.perform


def runs_in_python(op: Op) -> bool:
    """Return whether `op` has no numba implementation, so that its `perform` is called."""
    dispatch = get_numba_backend().numba_funcify.dispatch
    return dispatch(type(op)) is dispatch(object)


def build_numpy_index(op: Op, values: Sequence[Any]) -> tuple[Any, ...]:
    """Return the NumPy index of the indexing `op` whose index inputs have `values`."""

    def fill_entry(entry: Any) -> Any:
        if isinstance(entry, slice):
            return slice(fill_entry(entry.start), fill_entry(entry.stop), fill_entry(entry.step))
        return None if entry is None else np.asarray(values[entry])[()]

    return tuple(map(fill_entry, op.idx_list))


def get_indexed_axis(op: Op, position: int) -> int | None:
    """Return the axis that index input `position` of `op` indexes, or None for a slice bound."""
    return op.idx_list.index(position) if position in op.idx_list else None
