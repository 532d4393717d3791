"""The indices of a step's variables in the flat position vector."""

from collections.abc import Collection, Mapping, Sequence
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pytensor.graph import Variable

from pymc_vb.core.angles import wrap_angles

Point = dict[str, np.ndarray]


class Block(NamedTuple):
    """One variable's contiguous coordinates. If `is_swept`, they are updated one at a time."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    index_slice: slice
    is_swept: bool

    @property
    def size(self) -> int:
        """The number of coordinates."""
        return self.index_slice.stop - self.index_slice.start


def is_continuous(variable: Variable) -> bool:
    """Return whether `variable` has a floating-point dtype."""
    return np.dtype(variable.dtype).kind == "f"


class Layout:
    """The float64 position: unswept continuous, then `swept` continuous, then discrete variables.

    `n_continuous` counts the unswept coordinates, and `n_real` the swept continuous ones.
    Swept variables among `angles` are kept within [−π, π].
    """

    def __init__(
        self,
        variables: Sequence[Variable],
        shapes: Mapping[str, tuple[int, ...]],
        swept: Collection[str] = (),
        angles: Sequence[Variable] = (),
    ) -> None:
        self.blocks: list[Block] = []
        self.size = 0
        for variable in sorted(variables, key=lambda v: (not is_continuous(v), v.name in swept)):
            shape, dtype = shapes[variable.name], np.dtype(variable.dtype)
            is_swept = variable.name in swept or not is_continuous(variable)
            index_slice = slice(self.size, self.size + prod(shape))
            self.blocks.append(Block(variable.name, shape, dtype, index_slice, is_swept))
            self.size = index_slice.stop
        self.n_continuous = sum(block.size for block in self.blocks if not block.is_swept)
        self.n_real = sum(block.size for block in self.blocks if block.name in swept)
        self._wrapped = self.get_indices([angle for angle in angles if angle.name in swept])

    def get_indices(self, variables: Sequence[Variable]) -> NDArray[np.int64]:
        """Return the indices in a position of all the entries of `variables`."""
        names, indices = {variable.name for variable in variables}, np.arange(self.size)
        return np.concatenate(
            [indices[:0], *(indices[b.index_slice] for b in self.blocks if b.name in names)]
        )

    def flatten_point(self, point: Mapping[str, ArrayLike]) -> NDArray[np.float64]:
        """Return the position of `point`."""
        position = np.concatenate([np.ravel(point[b.name]) for b in self.blocks], dtype=float)
        if self._wrapped.size:
            position[self._wrapped] = wrap_angles(position[self._wrapped])
        return position

    def update_point(self, point: Point, position: NDArray[np.float64]) -> Point:
        """Return a copy of `point` with the values of `position`. PyMC needs the same key order."""
        updated = dict(point)
        for name, shape, dtype, index_slice, _ in self.blocks:
            updated[name] = position[index_slice].astype(dtype).reshape(shape)
        return updated
