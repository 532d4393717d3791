"""A static estimate of a graph's run time, so that budgets need no timing measurements."""

from math import prod

from pytensor.graph import Apply, FunctionGraph, Variable
from pytensor.scalar import basic as scalar
from pytensor.scan.op import Scan
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import Subtensor

from pymc_vb.density.fusion import FusedLoops
from pymc_vb.density.latent_blocks.forward_backward import ForwardBackward
from pymc_vb.density.latent_blocks.tridiagonal import TridiagonalSolve
from pymc_vb.density.log_gamma import LogGammaDerivative, LogGammaDifference
from pymc_vb.density.loop_code import LIBM_NAMES
from pymc_vb.density.loops import Loop
from pymc_vb.density.matrix_exponential import StableExpm
from pymc_vb.density.pytensor_internals import runs_in_python
from pymc_vb.density.scalar_loop import ScalarLoop
from pymc_vb.density.vector_math import FUNCTIONS
from pymc_vb.density.vectorisation import Vectorised

_ALLOCATION_COST = 0.02  # microseconds for one array
_ARITHMETIC_COST = 0.0002  # microseconds for one arithmetic operation
_VECTOR_COST = 0.00004  # microseconds for one operation or access in a fused loop
_INDIRECT_ACCESS_WEIGHT = 8  # accesses that cost as much as one gather or scatter
_SPECIAL_FUNCTION_COST = 0.005  # microseconds for one call
_FLOP_COST = 0.0002  # microseconds for one multiply-add in linear algebra
_PYTHON_OP_COST = 50.0  # microseconds, assumed for an Op that runs in Python
_DEFAULT_STEP_COUNT = 100  # assumed for a scan of unknown length
_VIEW_OPS = (DimShuffle, Reshape, Shape, Shape_i, SpecifyShape, Subtensor)
_ARITHMETIC_OPS = (
    scalar.Add, scalar.Sub, scalar.Mul, scalar.TrueDiv, scalar.Neg, scalar.Sqr, scalar.Abs,
    scalar.Switch, scalar.Cast, scalar.Second, scalar.Reciprocal, scalar.Sign, scalar.Identity,
    scalar.LogicalComparison, scalar.FixedLogicalComparison, scalar.BinaryBitOp, scalar.Maximum,
    LogGammaDifference, LogGammaDerivative,
)  # fmt: skip


def estimate_cost(graph: FunctionGraph) -> float:
    """Return the estimated microseconds for one call of the optimised `graph`."""
    sizes: dict[Variable, int] = {}
    total = 0.0
    for node in graph.toposort():
        input_size = max(
            (sizes.get(variable) or _estimate_size(variable, 1) for variable in node.inputs),
            default=1,
        )
        sizes |= {output: _estimate_size(output, input_size) for output in node.outputs}
        total += _estimate_node_cost(
            node, max(sizes[output] for output in node.outputs), input_size
        )
    return total


def _estimate_size(variable: Variable, default: int) -> int:
    shape = getattr(variable.type, "shape", ())
    static_size = prod(length for length in shape if length is not None)
    return max(static_size, default) if None in shape else static_size


def _estimate_scalar_cost(op: scalar.ScalarOp) -> float:
    if isinstance(op, scalar.Composite):
        return sum(_estimate_scalar_cost(node.op) for node in op.fgraph.toposort())
    return _ARITHMETIC_COST if isinstance(op, _ARITHMETIC_OPS) else _SPECIAL_FUNCTION_COST


def _estimate_loop_cost(loop: Loop) -> float:
    """Return the estimated microseconds for `loop`, mainly from calls and memory accesses."""
    access_count = sum(
        _INDIRECT_ACCESS_WEIGHT if view.indirection else any(view.strides)
        for view in loop.get_memory_accesses()
    )
    cost = (access_count + len(loop.statements)) * _VECTOR_COST
    for statement in loop.statements:
        if isinstance(statement.operation, Apply):
            cost += _estimate_scalar_cost(statement.operation.op) + _SPECIAL_FUNCTION_COST / 4
        elif statement.operation in LIBM_NAMES:
            cost += _SPECIAL_FUNCTION_COST
        elif statement.operation in FUNCTIONS:
            cost += _SPECIAL_FUNCTION_COST / 4
        elif statement.operation in ("TrueDiv", "Sqrt") or statement.is_recurrence():
            cost += 2 * _ARITHMETIC_COST
    return prod(loop.shape) * cost


def _estimate_node_cost(node: Apply, output_size: int, input_size: int) -> float:
    op = node.op.core_op if isinstance(node.op, Blockwise) else node.op
    if isinstance(op, _VIEW_OPS):
        return 0.0
    if isinstance(op, FusedLoops):
        return sum(map(_estimate_loop_cost, op.loops))
    if isinstance(op, scalar.ScalarOp):
        return _estimate_scalar_cost(op)
    if isinstance(op, Elemwise):
        return _ALLOCATION_COST * node.nout + output_size * _estimate_scalar_cost(op.scalar_op)
    if isinstance(op, Vectorised):
        return _ALLOCATION_COST + output_size * _SPECIAL_FUNCTION_COST / 4
    if isinstance(op, ForwardBackward | TridiagonalSolve):
        return _ALLOCATION_COST + input_size * 2 * _SPECIAL_FUNCTION_COST
    if isinstance(op, Scan | ScalarLoop):
        step_count = int(getattr(node.inputs[0], "data", _DEFAULT_STEP_COUNT))
        if isinstance(op, Scan):
            return _ALLOCATION_COST + step_count * estimate_cost(op.fgraph)
        return _ALLOCATION_COST * node.nout + step_count * op.line_count * 2 * _ARITHMETIC_COST
    if hasattr(op, "fgraph"):
        return estimate_cost(op.fgraph)
    if runs_in_python(op):
        return _PYTHON_OP_COST
    if isinstance(op, Dot):
        inner = node.inputs[0].type.shape[-1]
        return _ALLOCATION_COST + (output_size * inner if inner else input_size) * _FLOP_COST
    if ".linalg" in type(op).__module__ or isinstance(op, StableExpm):
        order = node.inputs[0].type.shape[-1] or input_size**0.5
        return 10 * _ALLOCATION_COST + output_size * order * _FLOP_COST
    return _ALLOCATION_COST + max(output_size, input_size) * 2 * _ARITHMETIC_COST
