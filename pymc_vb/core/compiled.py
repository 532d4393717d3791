"""Compilation decorators, array types, and structs that Python shares with compiled code."""

from collections.abc import Callable
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any, cast, get_type_hints

import numba
import numpy as np
from numba import types
from numpy.typing import NDArray

from pymc_vb.core.numba_internals import (
    SEPARATE_SUFFIX,
    StructType,
    get_struct_size,
    ignore_function_type_warning,
    jit_compile,
    register_struct,
    store_fields,
)

Int = Annotated[int, types.int64]
Float = Annotated[float, types.float64]
Flag = Annotated[bool, types.boolean]
Vector = Annotated[NDArray[np.float64], types.float64[::1]]
Matrix = Annotated[NDArray[np.float64], types.float64[:, ::1]]
Cube = Annotated[NDArray[np.float64], types.float64[:, :, ::1]]
Indices = Annotated[NDArray[np.int64], types.int64[::1]]
IndexMatrix = Annotated[NDArray[np.int64], types.int64[:, ::1]]
Flags = Annotated[NDArray[np.bool_], types.boolean[::1]]
Bytes = Annotated[NDArray[np.uint8], types.uint8[::1]]
Rng = Annotated[np.random.Generator, types.NumPyRandomGeneratorType("NumPyRandomGeneratorType")]

_OPTIONS = {
    "fastmath": {"reassoc", "contract"},  # not "nnan" or "ninf": -inf and NaN must be detected
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "_nrt": False,  # Python owns the arrays, and code without reference counts compiles faster
}


def make_index_constants(count: int) -> list[int]:
    """Return `count` NumPy integers, since numba specialises a callee for each Python int."""
    return cast(list[int], list(np.arange(count)))


ZERO, ONE = make_index_constants(2)


@cache
def _hash_sources(directory: Path) -> str:
    """Return a digest of the source files in `directory` and in `core`.

    numba checks only a cached function's own source file, although the cache includes its callees.
    """
    paths = sorted({*directory.glob("*.py"), *Path(__file__).parent.glob("*.py")})
    return sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:10]


def jit_function[F: Callable[..., Any]](function: F, **options: Any) -> F:
    """Compile `function` on first use, for Python or compiled callers, and cache it on disk."""
    digest = _hash_sources(Path(function.__code__.co_filename).parent)
    function.__qualname__ += f"_{digest}{SEPARATE_SUFFIX}"
    return cast(F, jit_compile(function, **_OPTIONS | {"cache": True, "nogil": True} | options))


def jit_allocating[F: Callable[..., Any]](function: F) -> F:
    """Compile as `jit_function` does, with reference counting so that `function` can allocate."""
    return jit_function(function, _nrt=True)


def jit_callback[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` as `jit_function` does, for use in a struct field of function type."""
    return jit_function(function, no_cfunc_wrapper=False)


def jit_helper[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` for compiled callers only, which compiles faster than `jit_function`."""
    return jit_function(function, no_cpython_wrapper=True, cache=False)


def jit_inline[F: Callable[..., Any]](function: F) -> F:
    """Inline `function` into its only caller, which saves one optimisation pass of its callees."""
    return cast(F, numba.njit(inline="always", **_OPTIONS)(function))


@jit_function
def _write_fields(memory: Bytes, values: tuple[Any, ...]) -> None:
    store_fields(memory, values)


@cache
def get_struct_type(cls: Any) -> Any:
    """Return the numba type of the `Struct` subclass `cls`, from its annotated fields."""
    fields = {}
    for name, hint in get_type_hints(cls, include_extras=True).items():
        if hasattr(hint, "__metadata__"):
            fields[name] = hint.__metadata__[0]
        elif isinstance(hint, type) and issubclass(hint, Struct):
            fields[name] = get_struct_type(cast(Any, hint))
    return StructType(cls.__name__, fields)


@cache
def _compile_field_writer(kind: Any) -> Callable[..., Any]:
    with ignore_function_type_warning():
        return cast(Any, _write_fields).compile((types.uint8[::1], kind.values))


class Struct:
    """Annotated fields that compiled code receives through one pointer.

    Arrays are shared between Python and compiled code, so modify them in place. Scalars are
    copied when `pack_fields` is called.
    """

    def pack_fields(self) -> None:
        """Write the annotated fields, which must all be set, to the compiled struct's memory."""
        kind = get_struct_type(cast(Any, type(self)))
        values = tuple(getattr(self, name) for name in kind.names)
        memory = np.empty(get_struct_size(kind), np.uint8)
        _compile_field_writer(kind)(memory, values)
        self._owned = values, memory.data  # a memoryview, so that pickling addresses fails
        register_struct(self, kind, memory.ctypes.data)
