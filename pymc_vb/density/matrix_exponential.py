"""A matrix exponential that stays accurate for the generator of a Markov process with large rates.

Scaling and squaring doubles the rounding error of the row sums with every squaring, so transition
probabilities can greatly exceed 1 once the rates reach 1e16. This module normalises every square.
"""

from collections.abc import Callable
from hashlib import sha256
from typing import Any

import numba
import numpy as np
import pytensor.tensor as pt
from numba.extending import register_jitable
from pytensor.graph import Apply, Op, Variable
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.linalg import Expm
from scipy import linalg

from pymc_vb.density.digest import hash_source_files
from pymc_vb.density.pytensor_internals import get_numba_backend

_MIN_STIFF_RATE = 1e6  # below it, scaling and squaring has an error under 1e-9
_EXTRA_SQUARING_COUNT = 32  # makes the step h so small that I + hQ is exp(hQ) to rounding
_ROW_SUM_TOLERANCE = 2.0**-52  # rounding error for each state, relative to the diagonal entry


class StableExpm(Op):
    """exp(A) for inputs (A), or its pullback for inputs (A, cotangent)."""

    __props__ = ("gufunc_signature",)

    def __init__(self, input_count: int) -> None:
        self.gufunc_signature = ",".join(["(m,m)"] * input_count) + "->(m,m)"

    def make_node(self, *inputs: Variable) -> Apply:
        """Return a node whose output has the type of A."""
        return Apply(self, list(inputs), [inputs[0].type()])

    def perform(self, node: Apply, inputs: list[np.ndarray], outputs: list[list[Any]]) -> None:
        """Evaluate `node` on `inputs` in Python, for constant folding."""
        outputs[0][0] = _make_functions(linalg.expm)[len(inputs) - 1](*inputs)

    def pullback(self, inputs: Any, outputs: Any, gradients: Any) -> list[Variable]:
        """Return the pullback of `gradients` to the matrix A."""
        return [Blockwise(StableExpm(2))(*inputs, *gradients)]

    def infer_shape(self, *arguments: Any) -> Any:
        """Return the shape of A."""
        return arguments[-1][:1]


def replace_expm(node: Apply) -> list[Variable]:
    """Return the outputs of `node`, computed by `StableExpm` if it is a matrix exponential."""
    return [Blockwise(StableExpm(1))(*node.inputs)] if is_expm(node) else node.outputs


def is_expm(node: Apply) -> bool:
    """Return whether `node` is PyTensor's matrix exponential in double precision."""
    return type(getattr(node.op, "core_op", node.op)) is Expm and node.inputs[0].dtype == "float64"


def make_numba_function(
    op: StableExpm, node: Apply, **_: Any
) -> tuple[Callable[..., np.ndarray], str]:
    """Return the numba function of `op`, and its key in the disk cache."""
    expm, key = get_numba_backend().numba_funcify_and_cache_key(
        Expm(overwrite_a=True), node=Expm().make_node(pt.dmatrix())
    )
    key = f"{key}{op.gufunc_signature}{hash_source_files(__file__)}"
    return numba.njit(_make_functions(expm)[node.nin - 1]), sha256(key.encode()).hexdigest()


def _make_functions(expm: Callable[..., np.ndarray]) -> list[Callable[..., np.ndarray]]:
    """Return the exponential and its pullback, which use `expm` except for a stiff generator."""

    def compute_value(matrix: np.ndarray) -> np.ndarray:
        if matrix.size and matrix.min() < -_MIN_STIFF_RATE:
            # Copies have one array type, for which numba compiles each function once.
            rows, columns = matrix.copy(), matrix.T.copy()
            if _is_generator(rows):
                return _exponentiate_generator(rows, rows, False)
            if _is_generator(columns):
                return _exponentiate_generator(columns, columns, False).T.copy()
        return np.ascontiguousarray(expm(matrix.copy()))

    def compute_pullback(matrix: np.ndarray, cotangent: np.ndarray) -> np.ndarray:
        if matrix.size and matrix.min() < -_MIN_STIFF_RATE:
            rows, columns = matrix.copy(), matrix.T.copy()
            if _is_generator(rows):
                return _exponentiate_generator(rows, cotangent.copy(), True)
            if _is_generator(columns):
                return _exponentiate_generator(columns, cotangent.T.copy(), True).T.copy()
        size = len(matrix)
        block = np.zeros((2 * size, 2 * size))
        for i, j in np.ndindex(size, size):
            block[i, j] = block[size + i, size + j] = matrix[j, i]
            block[i, size + j] = cotangent[i, j]
        return expm(block)[:size, size:].copy()

    return [compute_value, compute_pullback]


@register_jitable
def _get_exit_rate(matrix: np.ndarray, i: int) -> float:
    """Return minus the sum of row `i` of `matrix`, or 0 if the sum is within rounding error."""
    rate = -matrix[i].sum()
    return 0.0 if abs(rate) <= len(matrix) * _ROW_SUM_TOLERANCE * abs(matrix[i, i]) else rate


@register_jitable
def _is_generator(matrix: np.ndarray) -> bool:
    """Return whether all transition and exit rates of `matrix` are finite and nonnegative."""
    for i, j in np.ndindex(matrix.shape):
        rate = _get_exit_rate(matrix, i) if i == j else matrix[i, j]
        if not (rate >= 0 and np.isfinite(matrix[i, j])):
            return False
    return True


@register_jitable
def _exponentiate_generator(matrix: np.ndarray, cotangent: np.ndarray, pullback: bool) -> Any:
    """Return exp(`matrix`), or the pullback of `cotangent`, using an absorbing state for exits.

    Nothing is subtracted after the first step, so every entry keeps its relative accuracy.
    """
    size = len(matrix)
    count = int(np.log2(-matrix.min())) + _EXTRA_SQUARING_COUNT
    step, powers = 0.5**count, np.zeros((count + 1, size + 1, size + 1))
    powers[0, size, size] = 1.0
    for i, j in np.ndindex(size, size):
        powers[0, i, j] = (i == j) + step * matrix[i, j]
        powers[0, i, size] = step * _get_exit_rate(matrix, i)
    for k, i in np.ndindex(count, size + 1):
        row = powers[k + 1, i]
        for m, j in np.ndindex(size + 1, size + 1):
            row[j] += powers[k, i, m] * powers[k, m, j]
        total = row.sum()
        for j in range(size + 1):
            row[j] /= total
    result, adjoint = np.empty((size, size)), np.zeros((size + 1, size + 1))
    for i, j in np.ndindex(size, size):
        result[i, j], adjoint[i, j] = powers[count, i, j], cotangent[i, j]
    if not pullback:
        return result
    for k in range(count - 1, -1, -1):
        previous = np.zeros((size + 1, size + 1))
        for i in range(size + 1):
            mean = 0.0
            for j in range(size + 1):
                mean += adjoint[i, j] * powers[k + 1, i, j]
            for m, j in np.ndindex(size + 1, size + 1):
                # The factor of 1/2 at each squaring accumulates to `step` without overflow.
                previous[i, m] += (adjoint[i, j] - mean) * powers[k, m, j] / 2
                previous[m, j] += (adjoint[i, j] - mean) * powers[k, i, m] / 2
        adjoint = previous
    for i, j in np.ndindex(size, size):
        # A row that sums to 0 is differentiated subject to that constraint.
        result[i, j] = adjoint[i, j] - adjoint[i, size if _get_exit_rate(matrix, i) else i]
    return result
