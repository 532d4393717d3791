"""Digests of graphs, data and source files, stable across processes and model rebuilds."""

import dataclasses
from collections.abc import Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import pymc as pm
import pytensor
from pytensor.compile import SharedVariable
from pytensor.graph import Constant, Op, Variable
from pytensor.graph.traversal import toposort
from scipy import sparse

MODEL_BITS = 40  # the low bits, for the graph and data
VERSION_BITS = 12  # the high bits, for the library versions; float64 holds all 52 exactly


def compute_model_digest(factors: Sequence[Variable]) -> int:
    """Return the digest of `factors`, from `model.logp(sum=False)`, and of their current data.

    A Python Op contributes its class name and `__props__`. Its other attributes may be counters or
    caches, so callers also compare stored log densities.
    """
    versions = _hash_to_integer((pm.__version__, pytensor.__version__), VERSION_BITS) | 1
    return versions << MODEL_BITS | _hash_to_integer(sorted(hash_graph(factors, {})), MODEL_BITS)


def are_digests_comparable(first: int, second: int) -> bool:
    """Return whether digests `first` and `second` have the same PyMC and PyTensor versions."""
    return first >> MODEL_BITS == second >> MODEL_BITS


def hash_value(value: Any) -> str:
    """Return an address-independent hash of `value`: an array, an Op or a container of them."""
    return sha256(repr(_describe_value(value)).encode()).hexdigest()


def _hash_to_integer(value: Any, bit_count: int) -> int:
    return int(hash_value(value), 16) % 2**bit_count


def hash_graph(outputs: Sequence[Variable], inputs: Mapping[Variable, str]) -> list[str]:
    """Return a Merkle hash of each of `outputs`, independent of subexpression sharing."""
    hashes = dict(inputs)

    def get_hash(variable: Variable) -> str:
        if variable not in hashes:
            if isinstance(variable, SharedVariable):
                hashes[variable] = hash_value(variable.get_value(borrow=True))
            else:
                is_constant = isinstance(variable, Constant)
                hashes[variable] = hash_value(variable.data if is_constant else variable.name)
        return hashes[variable]

    for node in toposort(outputs):
        node_hash = hash_value((node.op, [get_hash(variable) for variable in node.inputs]))
        for index, output in enumerate(node.outputs):
            hashes[output] = f"{node_hash} {index} {getattr(output.type, 'dtype', '')}"
    return [get_hash(output) for output in outputs]


def _describe_value(value: Any) -> Any:
    """Return `value` as nested built-in types, or its class name if its type is unsupported."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        return value.dtype.str, value.shape, sha256(value.tobytes()).hexdigest()
    if value is None or isinstance(value, str | bytes | int | float | complex):
        return value
    if isinstance(value, list | tuple):
        return [_describe_value(item) for item in value]
    if isinstance(value, Mapping):
        return sorted(map(hash_value, value.items()))
    if isinstance(value, slice):
        return _describe_value(("slice", value.start, value.stop, value.step))
    if sparse.issparse(value):
        matrix = value.tocsr()
        return _describe_value((matrix.shape, matrix.data, matrix.indices, matrix.indptr))
    if isinstance(value, Op):
        return _describe_op(value)
    if dataclasses.is_dataclass(value):
        return _describe_value([getattr(value, field.name) for field in dataclasses.fields(value)])
    return type(value).__name__


def _describe_op(op: Op) -> Any:
    # `info` has the taps of a Scan.
    names = getattr(op, "__props__", ["info"] if hasattr(op, "fgraph") else [])
    description = [type(op).__name__, [getattr(op, name, None) for name in names]]
    if (graph := getattr(op, "fgraph", None)) is not None:
        inputs = {variable: f"input {index}" for index, variable in enumerate(graph.inputs)}
        description.append(hash_graph(graph.outputs, inputs))
    return _describe_value(description)


def hash_source_files(*paths: str | Path) -> str:
    """Return a digest of the files at `paths`, as the cache key of the code that they generate."""
    return sha256(b"".join(Path(path).read_bytes() for path in paths)).hexdigest()
