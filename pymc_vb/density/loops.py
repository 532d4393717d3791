"""Statements on strided views of static buffers, and their fusion into loops."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np
from pytensor.graph import Apply

type Shape = tuple[int, ...]


@dataclass(eq=False)
class Buffer:
    """`size` elements at byte `address` of a program's memory. A constant has `data`."""

    dtype: str
    size: int
    data: np.ndarray | None = None
    address: int | None = None


class View(NamedTuple):
    """An array in `buffer`. `strides`, `offset` and the added `indirection` count elements."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int = 0
    indirection: "View | None" = None

    def derive_view(self, function: Callable[[np.ndarray], np.ndarray]) -> "View":
        """Return the view that the NumPy `function` creates. `function` must not copy data."""
        base = np.empty(self.buffer.size, np.int8)
        result = function(np.ndarray(self.shape, np.int8, base, self.offset, self.strides))
        indirection = self.indirection and self.indirection.derive_view(function)
        strides = tuple(s * (n > 1) for s, n in zip(result.strides, result.shape, strict=True))
        offset = result.ctypes.data - base.ctypes.data
        return View(self.buffer, result.shape, strides, offset, indirection)

    def broadcast_axes(self, shape: Shape) -> "View":
        """Return the view broadcast to `shape`."""
        return (
            self if shape == self.shape else self.derive_view(lambda x: np.broadcast_to(x, shape))
        )

    def select_axes(self, axes: Sequence[int]) -> "View":
        """Return the view with only `axes`, in that order. Omitted axes must have length 1."""
        shape, strides = (tuple(x[axis] for axis in axes) for x in (self.shape, self.strides))
        indirection = self.indirection and self.indirection.select_axes(axes)
        return View(self.buffer, shape, strides, self.offset, indirection)


def allocate_view(dtype: str, shape: Shape, order: Sequence[int] | None = None) -> View:
    """Return a view of a new buffer with axes in `order`, by default with the longest last."""
    order = sorted(range(len(shape)), key=shape.__getitem__) if order is None else order
    strides = {axis: prod(shape[a] for a in order[k + 1 :]) for k, axis in enumerate(order)}
    return View(
        Buffer(dtype, prod(shape)), shape, tuple(strides[a] * (n > 1) for a, n in enumerate(shape))
    )


def create_constant(data: Any) -> View:
    """Return a view of `data`. A matrix and its transpose get buffers with equal bytes."""
    data = np.asarray(data)
    order = sorted(range(data.ndim), key=lambda axis: (data.shape[axis], -data.strides[axis]))
    view = allocate_view(data.dtype.name, data.shape, order)
    view.buffer.data = data.transpose(order).ravel()
    return view


class Statement(NamedTuple):
    """An elementwise `output = operation(*inputs)`, combined with `output` by any `reducer`.

    `operation` is the name of a vectorised operation, or a node with any scalar Op. `flags` are
    LLVM's fast-math flags.
    """

    output: View
    operation: str | Apply
    inputs: tuple[View, ...]
    reducer: str | None = None
    flags: tuple[str, ...] = ()

    def get_reads(self) -> list[View]:
        """Return the inputs, and the offsets of the indirect views."""
        return [*self.inputs, *filter(None, (v.indirection for v in (self.output, *self.inputs)))]

    def is_recurrence(self) -> bool:
        """Return whether an element depends on earlier elements of the output."""
        return any(view.buffer is self.output.buffer for view in self.inputs)


class Loop(NamedTuple):
    """Statements of one `shape`. The buffers in `temporaries` exist only in registers."""

    shape: Shape
    statements: list[Statement]
    temporaries: set[Buffer]

    def get_memory_accesses(self) -> list[View]:
        """Return the views that the loop reads from memory or writes to it."""
        written = {statement.output.buffer for statement in self.statements}
        views = [v for s in self.statements for v in s.get_reads() if v.buffer not in written]
        views += [s.output for s in self.statements if s.output.buffer not in self.temporaries]
        return list(dict.fromkeys(views))


def schedule_loops(statements: Sequence[Statement], outputs: Sequence[Buffer]) -> list[Loop]:
    """Fuse `statements` into loops that compute the same `outputs` as sequential execution.

    No statement may write a buffer that an earlier statement has read, except for a recurrence.
    """
    live, required = set(outputs), []
    for statement in reversed(statements):
        if statement.output.buffer in live:
            live.update(view.buffer for view in statement.get_reads())
            required.append(statement)
    statements = required[::-1]
    kinds = [(statement.output.shape, statement.is_recurrence()) for statement in statements]

    # A dependence has a delay of 0 levels if both statements can share a loop, and 1 otherwise.
    writers: dict[Buffer, list[int]] = defaultdict(list)
    dependences: list[list[tuple[int, bool]]] = []
    levels: list[int] = []
    for k, statement in enumerate(statements):
        edges = [
            (j, view != statements[j].output or kinds[j] != kinds[k] or len(indices) > 1)
            for view in statement.get_reads()
            for indices in [writers[view.buffer]]
            for j in indices
        ]
        edges += [
            (j, not (kinds[j] == kinds[k] and _can_reorder(statements[j], statement)))
            for j in writers[statement.output.buffer]
        ]
        writers[statement.output.buffer].append(k)
        dependences.append(edges)
        levels.append(max((levels[j] + delay for j, delay in edges), default=0))

    # Each statement moves to the last loop that its consumers allow, which avoids storing results.
    candidates = {kind: set[int]() for kind in kinds}
    for kind, level in zip(kinds, levels, strict=True):
        candidates[kind].add(level)
    limits, stored = [max(levels)] * len(levels), set(outputs)
    for k in reversed(range(len(statements))):
        levels[k] = max(level for level in candidates[kinds[k]] if level <= limits[k])
        for j, delay in dependences[k]:
            limits[j] = min(limits[j], levels[k] - delay)
    groups = defaultdict(list)
    for k, statement in enumerate(statements):
        groups[levels[k], *kinds[k]].append(statement)
        stored.update(
            statements[j].output.buffer for j, _ in dependences[k] if levels[j] < levels[k]
        )
    return [
        Loop(key[1], group, {statement.output.buffer for statement in group} - stored)
        for key, group in sorted(groups.items(), key=lambda item: item[0])
    ]


def _can_reorder(*statements: Statement) -> bool:
    """Return whether `statements` are sums or scatters, which may add to a buffer in any order."""
    return all(
        s.reducer == "Add" and (s.output.indirection or 0 in s.output.strides) for s in statements
    )
