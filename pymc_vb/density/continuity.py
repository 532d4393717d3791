"""Finds the arrays of a graph in which a last-bit error could change a result discontinuously.

`pm.Censored`, for example, tests `value == log(limit)`, so that logarithm must be PyTensor's own.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph import Apply, Constant, FunctionGraph, Op, Variable, node_rewriter
from pytensor.graph.traversal import toposort
from pytensor.scalar import basic as scalar
from pytensor.scalar.math import GammaLn, Psi, Sigmoid, Softplus
from pytensor.scan.op import Scan
from pytensor.tensor import basic, subtensor
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape

from pymc_vb.density.latent_blocks.forward_backward import ForwardBackward
from pymc_vb.density.latent_blocks.tridiagonal import TridiagonalSolve
from pymc_vb.density.pytensor_internals import is_inlinable
from pymc_vb.density.scalar_loop import ScalarLoop

# The accuracy that an array's consumers require, in increasing order.
_APPROXIMATE = 0
_EXACT_SIGN = 1  # the array is compared with 0
_EXACT = 2

_DISCONTINUOUS_SCALAR_OPS = (
    scalar.Floor, scalar.Ceil, scalar.Trunc, scalar.RoundHalfToEven, scalar.RoundHalfAwayFromZero,
    scalar.Mod, scalar.IntDiv, scalar.Sign, scalar.Cast, scalar.ArcTan2,
)  # fmt: skip
_COPYING_OPS = (
    DimShuffle, Reshape, SpecifyShape, basic.Alloc, subtensor.Subtensor,
    subtensor.AdvancedSubtensor,
)  # fmt: skip
_CONTINUOUS_TENSOR_OPS = (
    *_COPYING_OPS, CAReduce, CumOp, Dot, basic.Join, basic.Split, basic.MakeVector,
    basic.ExtractDiag, subtensor.IncSubtensor, subtensor.AdvancedIncSubtensor, ForwardBackward,
    TridiagonalSolve,
)  # fmt: skip
_CONTINUOUS_MODULES = ("pytensor.scalar", "pytensor.tensor.blas", "pytensor.tensor.linalg")
_POSITIVE_OPS = (scalar.Exp, Sigmoid, Softplus)
#: Ops for which the signs of the inputs determine the sign of the output.
_SIGN_OPS = (
    *_COPYING_OPS, scalar.Mul, scalar.TrueDiv, scalar.Reciprocal, scalar.Sqr, scalar.Sqrt,
    scalar.Abs,
)  # fmt: skip


class Inexact(scalar.UnaryScalarOp):
    """The identity Op, which marks a condition whose threshold tolerates a rounding error."""

    def impl(self, condition: Any) -> Any:
        """Return `condition`."""
        return condition

    def pullback(self, inputs: Any, outputs: Any, gradients: Any) -> list[Variable]:
        """Return a zero gradient, since the input is boolean."""
        return [inputs[0].zeros_like(dtype="float64")]


mark_inexact = Elemwise(Inexact())


def make_numba_function(op: Inexact, **_: Any) -> tuple[Callable[[Any], Any], str]:
    """Return the numba function of `op`, and its key in the disk cache."""

    def return_condition(condition: Any) -> Any:
        return condition

    return numba.njit(return_condition), "pymc_vb_inexact"


@node_rewriter([CheckParameterValue])
def mark_parameter_check(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Return the check `node` with its conditions marked inexact, before it becomes a `switch`."""
    return [node.op(node.inputs[0], *(mark_inexact(pt.as_tensor(c)) for c in node.inputs[1:]))]


@node_rewriter([mark_inexact])
def remove_mark(graph: FunctionGraph, node: Apply) -> list[Variable]:
    """Return the input of `node`, which removes its `mark_inexact` Op from `graph`."""
    return node.inputs


def find_exact_variables(outputs: Sequence[Variable]) -> set[Variable]:
    """Return the ancestors of `outputs` that must not be computed by an approximation.

    An approximation is assumed to keep the sign of a result, and to keep a finite result finite.
    """
    nodes = list(toposort(outputs))
    nonnegative = _find_nonnegative_variables(nodes)
    required = dict.fromkeys(outputs, _APPROXIMATE)
    for node in reversed(nodes):
        levels = [required[output] for output in node.outputs if output in required]
        if levels and not isinstance(_get_core_op(node), Inexact | Shape | Shape_i):
            level = _get_input_requirement(node, max(levels), nonnegative)
            for variable in node.inputs:
                # An integer or boolean array has no rounding error: its producer sets the level.
                own_level = _APPROXIMATE if _is_discrete(variable) else level
                required[variable] = max(required.get(variable, _APPROXIMATE), own_level)
    # These are approximated with an absolute error near their zeros, which can change the sign.
    cancelling_ops = GammaLn | Psi | scalar.Log
    cancelling = {n.outputs[0] for n in nodes if isinstance(_get_core_op(n), cancelling_ops)}
    return {
        variable
        for variable, level in required.items()
        if level >= (_EXACT_SIGN if variable in cancelling else _EXACT)
    }


def _get_input_requirement(node: Apply, output_level: int, nonnegative: set[Variable]) -> int:
    """Return the accuracy that the float inputs of `node` require to meet `output_level`."""
    op = _get_core_op(node)
    if isinstance(op, scalar.IsInf | scalar.IsNan):
        return _APPROXIMATE
    if isinstance(op, scalar.LogicalComparison):
        constants = [np.asarray(v.data) for v in node.inputs if isinstance(v, Constant)]
        if any(np.isinf(constant).all() for constant in constants):
            return _APPROXIMATE
        return _EXACT_SIGN if any(not constant.any() for constant in constants) else _EXACT
    if not _is_continuous(node):
        return _EXACT
    if output_level != _EXACT_SIGN:
        return output_level
    if isinstance(op, _POSITIVE_OPS):
        return _APPROXIMATE
    keeps_sign = isinstance(op, (*_SIGN_OPS, scalar.Neg)) or node.outputs[0] in nonnegative
    return _EXACT_SIGN if keeps_sign else _EXACT


def _is_continuous(node: Apply) -> bool:
    """Return whether `node` is known to be continuous in its float inputs."""
    op = _get_core_op(node)
    if all(map(_is_discrete, node.inputs)):
        return True
    if isinstance(op, scalar.IsInf | scalar.IsNan | Shape | Shape_i):
        return True
    if isinstance(op, ScalarLoop):
        return all(map(_is_continuous, op.scalar_nodes.values()))
    if isinstance(op, Scan | scalar.Composite) or is_inlinable(op):
        return all(map(_is_continuous, op.fgraph.toposort()))
    if hasattr(op, "fgraph") or any(map(_is_discrete, node.outputs)):
        return False
    if isinstance(op, scalar.Switch):
        return _is_discrete(node.inputs[0])
    is_listed = isinstance(op, _CONTINUOUS_TENSOR_OPS)
    is_listed |= type(op).__module__.startswith(_CONTINUOUS_MODULES)
    return is_listed and not isinstance(op, _DISCONTINUOUS_SCALAR_OPS)


def _find_nonnegative_variables(nodes: Sequence[Apply]) -> set[Variable]:
    """Return the outputs of `nodes` that are sums and products of nonnegative arrays."""
    found = {
        variable
        for node in nodes
        for variable in node.inputs
        if isinstance(getattr(variable, "data", None), np.ndarray) and (variable.data >= 0).all()
    }
    for node in nodes:
        op = _get_core_op(node)
        operands = node.inputs[:1] if isinstance(op, _COPYING_OPS) else node.inputs
        is_closed = isinstance(op, (*_SIGN_OPS, scalar.Add, Sum, Dot))
        if isinstance(op, _POSITIVE_OPS) or (is_closed and found.issuperset(operands)):
            found.update(node.outputs)
    return found


def _get_core_op(node: Apply) -> Op:
    """Return the Op of `node`, without an `Elemwise` or `Blockwise` wrapper."""
    return node.op.scalar_op if type(node.op) is Elemwise else getattr(node.op, "core_op", node.op)


def _is_discrete(variable: Variable) -> bool:
    return getattr(variable.type, "dtype", "").startswith(("bool", "int", "uint"))
