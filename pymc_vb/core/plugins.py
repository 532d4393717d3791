"""Plugins: parameter structs with a compiled function, called through a table of addresses.

The drivers are compiled once and contain no plugin's code, so a model compiles only the plugins
that it uses.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, cast

import numpy as np
from numba import types

from pymc_vb.core.compiled import IndexMatrix, Struct, get_struct_type, jit_function
from pymc_vb.core.numba_internals import get_function_address, make_plugin_caller

call_plugin = make_plugin_caller(types.none)
evaluate_plugin = make_plugin_caller(types.float64)
_ADDRESSES: dict[type, int] = {}


class Plugin(Struct):
    """The parameters of a compiled function, which takes them as its first argument."""

    compiled_function: ClassVar[Any]

    @classmethod
    def get_signature(cls) -> Any:
        """Return the numba signature of the compiled function. Subclasses must override this."""
        raise NotImplementedError

    @classmethod
    def implement[F: Callable[..., Any]](cls, function: F) -> F:
        """Register and return the compiled `function`, which must not allocate arrays."""
        compiled = jit_function(function)
        cls.compiled_function = staticmethod(compiled)
        return compiled

    @classmethod
    def get_parameter_type(cls) -> Any:
        """Return the numba type of the compiled function's first argument, the parameter struct."""
        return get_struct_type(cast(Any, cls))

    def __getstate__(self) -> dict[str, Any]:
        # Addresses are valid in one process only.
        return vars(self) | dict.fromkeys(("_owned", "_address", "_numba_type_"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.pack_fields()


def compile_plugin(plugin_type: type[Plugin]) -> int:
    """Compile the function of `plugin_type`, and return its address in this process."""
    if plugin_type not in _ADDRESSES:
        signature = plugin_type.get_signature()
        _ADDRESSES[plugin_type] = get_function_address(plugin_type.compiled_function, signature)
    return _ADDRESSES[plugin_type]


def build_plugin_table(plugins: Sequence[Plugin | None]) -> IndexMatrix:
    """Return the function and parameter addresses of each of `plugins`, or zeros for None.

    The caller must hold references to `plugins` while the table is in use.
    """
    table = np.zeros((len(plugins), 2), np.int64)
    for row, plugin in zip(table, plugins, strict=True):
        if plugin:
            row[:] = compile_plugin(type(plugin)), vars(plugin)["_address"]
    return table
