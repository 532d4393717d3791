"""The gradient of a multivariate normal density in its covariance K = L Lᵀ, without that of L.

The density needs only log |K| and bᵀK⁻¹b, whose derivatives are K⁻¹ and −(K⁻¹b)(K⁻¹b)ᵀ. These need
a sixth of the arithmetic of the chain rule through the Cholesky factor.
"""

from collections.abc import Callable
from typing import Any

import llvmlite.binding
import numba
import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph import Apply, Op, Variable
from pytensor.tensor.basic import ExtractDiag
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.linalg import Cholesky, SolveTriangular
from pytensor.tensor.math import Sum
from scipy.linalg import lapack

from pymc_vb.density.digest import hash_source_files

_SYMBOL = "pymc_vb_dpotri"  # cached code finds LAPACK by name, since its address changes
_POINTER = numba.types.voidptr
_dpotri = numba.types.ExternalFunction(_SYMBOL, numba.void(*[_POINTER] * 5))
_UPPER = ord("U")  # selects the lower triangle of a C-ordered array


class InverseFromFactor(Op):
    """Computes the lower triangle of K⁻¹ from the Cholesky factor L."""

    __props__ = ()

    def make_node(self, factor: Variable) -> Apply:
        """Return a node whose output has the type of `factor`."""
        return Apply(self, [factor], [factor.type()])

    def perform(self, node: Apply, inputs: list[np.ndarray], outputs: list[list[Any]]) -> None:
        """Evaluate `node` on `inputs` in Python, for constant folding."""
        outputs[0][0] = lapack.dpotri(inputs[0], lower=True)[0]

    def infer_shape(self, *arguments: Any) -> Any:
        """Return the shape of the input."""
        return arguments[-1]


def _invert_from_factor(factor: np.ndarray) -> np.ndarray:
    result, triangle = factor.copy(), np.full(1, _UPPER, np.uint8)
    size, status = np.full(1, len(factor), np.int32), np.zeros(1, np.int32)
    _dpotri(triangle.ctypes, size.ctypes, result.ctypes, size.ctypes, status.ctypes)
    return result


def make_numba_function(
    op: InverseFromFactor, **_: Any
) -> tuple[Callable[[np.ndarray], np.ndarray], str]:
    """Return the numba function of `op`, and its key in the disk cache."""
    address = numba.extending.get_cython_function_address("scipy.linalg.cython_lapack", "dpotri")
    llvmlite.binding.add_symbol(_SYMBOL, address)
    return numba.njit(_invert_from_factor), hash_source_files(__file__)


def is_factorisation(node: Apply) -> bool:
    """Return whether `node` computes the lower Cholesky factor of one float64 matrix."""
    op, output_type = getattr(node.op, "core_op", node.op), node.outputs[0].type
    if not isinstance(op, Cholesky):
        return False
    return op.lower and output_type.dtype == "float64" and all(output_type.broadcastable[:-2])


def attach_direct_gradient(node: Apply) -> list[Variable]:
    """Return the outputs of `node`, with the direct gradient if it is log |K| or bᵀK⁻¹b."""
    terms = node.inputs[0] if isinstance(node.op, Sum) else None
    if terms is None or not (
        terms.owner and terms.owner.inputs and (source := terms.owner.inputs[0].owner)
    ):
        return node.outputs
    op = getattr(source.op, "core_op", source.op)
    sums_last_axis = node.op.axis is None or terms.ndim - 1 in node.op.axis
    if not (sums_last_axis and isinstance(op, ExtractDiag | SolveTriangular)):
        return node.outputs
    factor, covariance = _match_cholesky(source.inputs[0])
    if factor is None:
        return node.outputs
    if isinstance(op, ExtractDiag):
        uses_last_axes = {op.axis1, op.axis2} == {terms.ndim - 1, terms.ndim}
        if terms.owner.op == pt.log and op.offset == 0 and uses_last_axes:
            return _attach_gradient(
                node.outputs[0],
                (disconnected_grad(InverseFromFactor()(factor)) * covariance).sum() / 2,
            )
    elif _is_square(terms.owner) and op.b_ndim == 1 and op.lower and not op.unit_diagonal:
        b, whitened = source.inputs[1], source.outputs[0]
        solved = disconnected_grad(
            pt.linalg.solve_triangular(factor.T, whitened, lower=False, b_ndim=1)
        )
        return _attach_gradient(
            node.outputs[0], node.op(solved * (2 * b - pt.dot(solved, covariance)))
        )
    return node.outputs


def _is_square(node: Apply) -> bool:
    # An exponent with several entries could broadcast the base.
    exponent = np.ravel(getattr(node.inputs[-1], "data", 0)).tolist()
    return bool(node.op == pt.sqr or (node.op == pt.pow and exponent == [2]))


def _match_cholesky(x: Variable) -> tuple[Variable | None, Variable | None]:
    """If `x` is a Cholesky factor, return it and tril(K) with the off-diagonal entries doubled."""
    if x.owner and isinstance(x.owner.op, DimShuffle) and x.owner.op.is_left_expand_dims:
        x = x.owner.inputs[0]
    if not (x.owner and is_factorisation(x.owner)):
        return None, None
    factor, covariance = (v.squeeze(tuple(range(x.ndim - 2))) for v in (x, x.owner.inputs[0]))
    rows = pt.arange(covariance.shape[0])
    return factor, covariance * (1.0 + pt.sign(rows[:, None] - rows))


def _attach_gradient(value: Variable, surrogate: Variable) -> list[Variable]:
    """Return `value` with the gradient of `surrogate`."""
    return [disconnected_grad(value) + (surrogate - disconnected_grad(surrogate))]
