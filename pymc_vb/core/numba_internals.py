"""All uses of numba's private interfaces, which determine the supported numba versions."""

import pickle
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import caching, cgutils, codegen, compiler, imputils, registry
from numba.core.compiler_lock import global_compiler_lock
from numba.core.errors import NumbaExperimentalFeatureWarning
from numba.core.typing import templates
from numba.extending import (
    NativeValue,
    intrinsic,
    lower_getattr_generic,
    models,
    register_model,
    unbox,
)

from pymc_vb.core.failures import is_numerical_error

#: Name suffix of a function that is optimised once, and not again inside each of its callers.
SEPARATE_SUFFIX = "_separate"


class _SelfContainedLibrary(codegen.JITCodeLibrary):
    """Machine code that calls its own copies of the functions that it optimises.

    By default a call resolves to the first copy that the process loaded. The copies are optimised
    separately and so round differently, which would make draws depend on the cache's contents.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._separate_libraries: dict[Any, None] = {}

    def add_linking_library(self, library: Any) -> None:
        if library.name.endswith(SEPARATE_SUFFIX):
            self._separate_libraries[library] = None
        else:
            super().add_linking_library(library)

    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            is_copy = function.linkage == binding.Linkage.linkonce_odr
            if is_copy and function.name.startswith("_ZN"):  # not numba's own runtime
                # Not "internal": that keeps the symbol, which other code would then call, though
                # the optimiser may have changed its arguments.
                function.linkage = "private"
        super()._optimize_final_module()
        for library in self._separate_libraries:
            self._final_module.link_in(library._get_module_for_linking(), preserve=True)


class _SelfContainedCompiler(compiler.Compiler):
    def compile_extra(self, function: Callable[..., Any]) -> Any:
        self.state.library = _SelfContainedLibrary(
            self.state.targetctx.codegen(), function.__qualname__
        )
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


def jit_compile(function: Callable[..., Any], signature: Any = None, **options: Any) -> Any:
    """Return `numba.njit(function)`, with identical results for a cold, warm or corrupt cache."""
    dispatcher = numba.njit(pipeline_class=_SelfContainedCompiler, **options)(function)
    dispatcher.compile = _retry_on_corrupt_cache(dispatcher.compile)
    if signature is not None:
        with _release_modules(dispatcher.targetctx.codegen()):
            dispatcher.compile(signature)
        dispatcher.disable_compile()
    return dispatcher


@contextmanager
def _release_modules(generator: Any) -> Iterator[None]:
    """Remove the LLVM modules compiled inside the context, which the engine would never free.

    Their machine code remains loaded. The modules use megabytes of memory for each model.
    """
    engine = generator._engine._ee
    with global_compiler_lock:
        before = set(engine._modules)
        yield
        for module in engine._modules - before:
            engine.remove_module(module)


def _retry_on_corrupt_cache(compile_: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap `compile_` to flush each unreadable cache, including those of callees, and retry."""

    @wraps(compile_)
    def compile_with_retry(signature: Any) -> Any:
        flushed = set()
        while True:
            try:
                return compile_(signature)
            except (pickle.UnpicklingError, EOFError) as error:
                owners = [f.f_locals.get("self") for f, _ in traceback.walk_tb(error.__traceback__)]
                caches = [owner for owner in owners if isinstance(owner, caching.Cache)]
                if not caches or caches[-1] in flushed:
                    raise
                caches[-1].flush()
                flushed.add(caches[-1])

    return compile_with_retry


def _call_python_api(builder: Any, name: str, returns: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


@intrinsic
def handle_signals(_: Any) -> Any:
    """Run Python's pending signal handlers, so that Ctrl-C stops a long compiled call."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        python = context.get_python_api(builder)
        lock = python.gil_ensure()
        failed = _call_python_api(builder, "PyErr_CheckSignals", ir.IntType(32))
        python.gil_release(lock)
        with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, failed)):
            context.call_conv.return_exc(builder)

    return types.none(), generate_code


@intrinsic
def call_with_fallback(_: Any, fallback: Any, function: Any, values: Any) -> Any:
    """Return `function(*values)`, or the float `fallback` if it raises a numerical error.

    numba's own `try` can neither distinguish exception types nor re-raise.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        convention, callee = context.call_conv, function.signature
        fields = cgutils.create_struct_proxy(function)(context, builder, value=arguments[1])
        pointer = convention.get_function_type(callee.return_type, callee.args).as_pointer()
        given = zip(cgutils.unpack_tuple(builder, arguments[2]), values, callee.args, strict=True)
        status, result = convention.call_function(
            builder, builder.bitcast(fields.jit_addr, pointer), callee.return_type, callee.args,
            [context.cast(builder, *cast) for cast in given],
        )  # fmt: skip
        with cgutils.if_unlikely(builder, status.is_error):
            python = context.get_python_api(builder)
            lock = python.gil_ensure()
            convention.raise_error(builder, python, status)
            error = _call_python_api(builder, "PyErr_GetRaisedException", python.pyobj)
            handler = python.unserialize(python.serialize_object(_raise_unless_numerical))
            outcome = python.call_function_objargs(handler, [error])
            for reference in (handler, error, outcome):
                python.decref(reference)
            python.gil_release(lock)
            with builder.if_then(cgutils.is_null(builder, outcome)):
                convention.return_exc(builder)
        return builder.select(status.is_error, arguments[0], result)

    return types.float64(types.float64, function, values), generate_code


def make_plugin_caller(return_type: types.Type) -> Any:
    """Return an intrinsic `call(table, index, arguments)` for plugins that return `return_type`.

    Row `index` of `table` holds a function's address and the address of its first argument.
    Exceptions propagate to the caller.
    """

    @intrinsic
    def call_plugin(_: Any, table: Any, index: Any, values: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            convention, kinds = context.call_conv, (types.voidptr, *map(types.unliteral, values))
            data = context.make_array(table)(context, builder, arguments[0]).data
            row = builder.gep(data, [builder.add(arguments[1], arguments[1])])
            function, parameters = (builder.load(cgutils.gep(builder, row, i)) for i in (0, 1))
            pointer_type = convention.get_function_type(return_type, kinds).as_pointer()
            status, result = convention.call_function(
                builder, builder.inttoptr(function, pointer_type), return_type, kinds,
                [builder.inttoptr(parameters, cgutils.voidptr_t),
                 *cgutils.unpack_tuple(builder, arguments[2])],
            )  # fmt: skip
            with cgutils.if_unlikely(builder, status.is_error):
                convention.return_status_propagate(builder, status)
            return result

        return return_type(table, types.int64, values), generate_code

    return call_plugin


def get_function_address(dispatcher: Any, signature: Any) -> int:
    """Compile `dispatcher` for `signature`, and return the address of its machine code."""
    dispatcher.compile(signature)
    result = dispatcher.overloads[signature.args]
    return int(result.library.get_pointer_to_function(result.fndesc.llvm_func_name))


def _raise_unless_numerical(error: BaseException) -> None:
    if not is_numerical_error(error):
        raise error


@intrinsic
def get_address(_: Any, memory: Any, offset: Any) -> Any:
    """Return a pointer to the entry of `memory` at `offset`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(memory)(context, builder, arguments[0]).data
        return builder.gep(data, [arguments[1]])

    return types.voidptr(memory, types.intp), generate_code


class StructType(types.Type):
    """A pointer to named fields, whose memory a Python object owns.

    numba's structs update reference counts at every field access, which would double the code size.
    """

    def __init__(self, name: str, fields: dict[str, types.Type]) -> None:
        with ignore_function_type_warning():
            self.names, self.values = list(fields), types.Tuple(list(fields.values()))
        super().__init__(name)

    @property
    def key(self) -> Any:
        """The value by which numba compares two struct types."""
        return self.name, self.values


register_model(StructType)(models.OpaqueModel)


@templates.infer_getattr
class _FieldTypes(templates.AttributeTemplate):
    key = StructType

    def generic_resolve(self, kind: StructType, name: str) -> Any:
        return kind.values[kind.names.index(name)] if name in kind.names else None


@lower_getattr_generic(StructType)
def _read_field(context: Any, builder: Any, kind: StructType, struct: Any, name: str) -> Any:
    index = kind.names.index(name)
    fields = builder.bitcast(struct, context.get_value_type(kind.values).as_pointer())
    value = builder.load(cgutils.gep_inbounds(builder, fields, 0, index))
    return imputils.impl_ret_borrowed(context, builder, kind.values[index], value)


@unbox(StructType)
def _unbox_struct(_: StructType, owner: Any, c: Any) -> NativeValue:
    address = c.pyapi.object_getattr_string(owner, "_address")
    struct = c.pyapi.long_as_voidptr(address)
    c.pyapi.decref(address)
    return NativeValue(struct)


@intrinsic
def store_fields(_: Any, memory: Any, values: Any) -> Any:
    """Write the tuple `values` at the start of `memory`, as the fields of a struct."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(memory)(context, builder, arguments[0]).data
        builder.store(arguments[1], builder.bitcast(data, arguments[1].type.as_pointer()))

    return types.none(memory, values), generate_code


@cache
def get_struct_size(kind: StructType) -> int:
    """Return the size of the fields of `kind` in bytes."""
    context = registry.cpu_target.target_context
    return int(context.get_abi_sizeof(context.get_value_type(kind.values)))


def register_struct(owner: Any, kind: StructType, address: int) -> None:
    """Make numba unbox `owner` as a pointer to the struct of type `kind` at `address`."""
    owner._address, owner._numba_type_ = address, kind


def ignore_function_type_warning() -> warnings.catch_warnings:
    """Return a context that suppresses numba's warning for a tuple that holds a function."""
    return warnings.catch_warnings(action="ignore", category=NumbaExperimentalFeatureWarning)
