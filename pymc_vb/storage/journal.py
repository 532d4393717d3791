"""A checkpoint's append-only files of density evaluations.

A record is a row of float64: the position, the log density, any gradient, and their CRC-32.
"""

import os
import zlib
from functools import cache
from pathlib import Path
from typing import Any, NoReturn
from uuid import uuid4
from weakref import WeakValueDictionary

import numba
import numpy as np

from pymc_vb.core.compiled import Bytes, Matrix, Vector
from pymc_vb.core.failures import is_numerical_error
from pymc_vb.core.target import LOGP_SIGNATURE, Target
from pymc_vb.density.density import Density

_journals_by_address: WeakValueDictionary[int, "Journal"] = WeakValueDictionary()


class Journal:
    """The evaluations of `density` stored in `directory`, and this process's file for new ones."""

    def __init__(self, directory: Path, density: Density) -> None:
        self._process_id, self._target, size = os.getpid(), density.target, density.layout.size
        records = read_records(directory, density)
        self._results = {record[:size].tobytes(): record[size:] for record in records}
        self._path = directory / f"{uuid4().hex}{_get_suffix(density)}"
        _journals_by_address[self._target.memory.ctypes.data] = self

    def is_open_for_target(self, target: Target) -> bool:
        """Return whether this process opened the journal, and its target is `target`."""
        return self._process_id == os.getpid() and self._target is target

    def wrap_target(self) -> Target:
        """Return the target with `evaluate_logp` as its log density."""
        return self._target._replace(logp=_compile_dispatcher())

    def evaluate_logp(self, position: Vector, gradient: Vector) -> float:
        """Return the log density at `position`, and write any gradient to `gradient`."""
        target = self._target
        gradient = gradient[: target.structure.n_continuous * target.has_gradient]
        if any(switch.any() for switch in target.switches):  # a switch alters the model's density
            return target.logp(position, gradient, target.memory)
        if (stored := self._results.get(position.tobytes())) is not None:
            gradient[:] = stored[1:]
            return stored[0]
        try:
            logp = target.logp(position, gradient, target.memory)
        except Exception as error:
            if not is_numerical_error(error):
                raise
            logp = np.nan
        record = np.concatenate([position, [logp], gradient])
        with self._path.open("ab") as file:
            file.write(np.append(record, zlib.crc32(record.data)).tobytes())
        return logp


def read_records(directory: Path, density: Density) -> Matrix:
    """Return the complete records of `density` in `directory`, without their checksums."""
    target = density.target
    width = density.layout.size + target.structure.n_continuous * target.has_gradient + 2
    arrays = [np.zeros((0, width))]
    for path in sorted(directory.glob(f"*{_get_suffix(density)}")):
        record_count = path.stat().st_size // (8 * width)  # the last record may be truncated
        arrays.append(np.fromfile(path, count=record_count * width).reshape(-1, width))
        for index, record in enumerate(arrays[-1]):
            if zlib.crc32(record[:-1]) != record[-1]:
                raise_corrupt_checkpoint(path, f"has a wrong checksum in record {index}")
    return np.concatenate(arrays)[:, :-1]


def raise_corrupt_checkpoint(path: Path, problem: str) -> NoReturn:
    """Raise ValueError for the unreadable checkpoint file `path`, with `problem` as the cause."""
    raise ValueError(
        f"The checkpoint in {path.parent} is damaged: {path.name} {problem}. Restore that file "
        "from a backup, or delete the directory to start again."
    ) from None


def _get_suffix(density: Density) -> str:
    """Return the file suffix for the fallback level of `density`, whose records may differ."""
    return f".{density.fallback_level}.calls"


def _dispatch_evaluation(position: Vector, gradient: Vector, memory: Bytes) -> float:
    return _journals_by_address[memory.ctypes.data].evaluate_logp(position, gradient)


@cache
def _compile_dispatcher() -> Any:
    """Return a compiled log density that calls the journal registered for its `memory`."""

    @numba.njit(LOGP_SIGNATURE)
    def dispatch_logp(position: Vector, gradient: Vector, memory: Bytes) -> float:
        with numba.objmode(result="float64"):
            result = _dispatch_evaluation(position, gradient, memory)
        return result

    return dispatch_logp
