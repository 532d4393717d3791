"""The Op and the graph rewrite that apply `vector_math` to long arrays."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
import pytensor.tensor as pt
from llvmlite import ir
from pytensor.graph import Apply, Constant, Op, Variable
from pytensor.scalar import basic as scalar
from pytensor.scalar.math import GammaLn, Log1mexp, Psi, Sigmoid, Softplus
from scipy import special

from pymc_vb.density import lanes, vector_math
from pymc_vb.density.digest import hash_source_files
from pymc_vb.density.lanes import LANE_COUNT, Lanes, store_array
from pymc_vb.density.vector_math import FUNCTIONS, MAX_UNDERFLOWING_EXPONENT

_MIN_SIZE = 16  # elements; for fewer, the compile time exceeds the time saved
_DIGEST = hash_source_files(__file__, lanes.__file__, vector_math.__file__)
_NAMES = {scalar.Exp: "exp", scalar.Expm1: "expm1", scalar.Log: "log", scalar.Log1p: "log1p"}
_NAMES |= {GammaLn: "gammaln", Psi: "psi"}


class Vectorised(Op):
    """Applies the entry `function` of `FUNCTIONS` to each element of an array."""

    __props__ = ("function",)

    def __init__(self, function: str) -> None:
        self.function = function

    def make_node(self, x: Variable) -> Apply:
        """Return a node whose output has the type of `x`."""
        return Apply(self, [x], [x.type()])

    def perform(self, node: Apply, inputs: list[np.ndarray], outputs: list[list[Any]]) -> None:
        """Evaluate `node` on `inputs` in Python, for constant folding."""
        name = self.function.rpartition("_")[2]
        outputs[0][0] = getattr(special if name in ("gammaln", "psi") else np, name)(inputs[0])

    def infer_shape(self, *arguments: Any) -> Any:
        """Return the shape of the input."""
        return arguments[-1]


@cache
def make_array_function(name: str) -> Callable[[np.ndarray], np.ndarray]:
    """Return `FUNCTIONS[name]` as a numba function, for an array that is in no fused loop."""

    @numba.extending.intrinsic
    def update_vector(_: Any, array: Any, start: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            data = context.make_array(array)(context, builder, arguments[0]).data
            vector_type = ir.VectorType(ir.DoubleType(), LANE_COUNT)
            pointer = builder.bitcast(builder.gep(data, arguments[1:]), vector_type.as_pointer())
            result = FUNCTIONS[name](Lanes(builder, builder.load(pointer, align=8), "float64"))
            builder.store(result.value, pointer, align=8)

        return numba.none(array, start), generate_code

    @numba.njit(no_cfunc_wrapper=True)
    def map_elements(x: np.ndarray) -> np.ndarray:
        padded = np.empty(x.size + LANE_COUNT)
        for i in range(LANE_COUNT):
            padded[x.size + i] = 1.0
        store_array(padded, 0, x)
        for start in range(0, x.size, LANE_COUNT):
            update_vector(padded, start)
        return padded[: x.size].reshape(x.shape)

    return map_elements


def make_numba_function(op: Vectorised, **_: Any) -> tuple[Callable[[np.ndarray], np.ndarray], str]:
    """Return the numba function of `op`, and its key in the disk cache."""
    return make_array_function(op.function), f"{op.function}_{_DIGEST[:32]}"


def _build_power(x: Variable, y: Variable) -> Variable:
    """Return `x` ** `y` as ±exp(y log |x|). The relative error reaches 1e-13 near overflow."""
    log_magnitude = Vectorised("log")(abs(x))
    magnitude = Vectorised("exp")(
        pt.where(pt.eq(y, 0) | pt.eq(log_magnitude, 0), 0.0, y * log_magnitude)
    )
    even_sign = pt.where(pt.eq(pt.floor(y), y) | pt.eq(x, -np.inf), 1.0, np.nan)
    sign = pt.where(pt.eq(y - 2 * pt.floor(y / 2), 1), -1.0, even_sign)
    return magnitude * pt.where(x < 0, sign, 1.0)


def vectorise_node(node: Apply) -> Variable | None:
    """Return a non-differentiable vectorised replacement for the `Elemwise` `node`, or None."""
    x, op_type, output_type = node.inputs[0], type(node.op.scalar_op), node.outputs[0].type
    size = np.inf if None in output_type.shape else np.prod(output_type.shape)
    is_tabulated = op_type is GammaLn and x.dtype.startswith("int")
    is_sign_test = op_type is scalar.GT and np.all(getattr(node.inputs[1], "data", 1) == 0)
    if is_sign_test and _is_exponential(x) and x.type.shape == output_type.shape:
        return x.owner.inputs[0] > np.float64(MAX_UNDERFLOWING_EXPONENT)
    if output_type.dtype != "float64" or size < _MIN_SIZE:
        return None
    if is_tabulated:
        return Vectorised("integer_gammaln")(x.astype("float64"))
    if op_type is scalar.Pow:
        return _build_power(*(variable.astype("float64") for variable in node.inputs))
    if x.dtype != "float64":
        return None
    if op_type is scalar.Log and (terms := _expand_log(x)):
        return pt.add(*terms)
    if op_type in _NAMES:
        return Vectorised(_NAMES[op_type])(x)
    if op_type is scalar.Tanh:
        decay = Vectorised("expm1")(-2 * abs(x))
        return pt.where(x < 0, decay, -decay) / (2 + decay)
    if op_type is Log1mexp:
        far_from_zero, near_zero = -Vectorised("exp")(x), -Vectorised("expm1")(x)
        return pt.where(x < -1, Vectorised("log1p")(far_from_zero), Vectorised("log")(near_zero))
    if op_type not in (Sigmoid, Softplus):
        return None
    # Without the sign, both outcomes of a logistic model and its gradient share one exponential.
    exponential = Vectorised("exp")(-abs(_remove_sign(x)))
    if op_type is Sigmoid:
        return pt.where(x >= 0, 1.0, exponential) * pt.reciprocal(1.0 + exponential)
    return pt.where(x > 0, x, 0.0) + Vectorised("unit_log1p")(exponential)


def _is_exponential(x: Variable) -> bool:
    return bool(x.owner) and x.owner.op == Vectorised("exp")


def _expand_log(x: Variable) -> list[Variable]:
    """Return the terms of log `x`, if `x` is eᶻ times constants or scalars, such as exposures."""
    factors = x.owner.inputs if x.owner and x.owner.op == pt.mul else []
    others = [factor for factor in factors if not _is_exponential(factor)]
    arrays = [f for f in others if not all(f.broadcastable)]
    if len(others) == len(factors) or any(factor.dtype != x.dtype for factor in factors):
        return []
    terms = [factor.owner.inputs[0] for factor in factors if factor not in others]
    if not arrays:
        return [*terms, pt.log(pt.mul(np.float64(1), *others))]
    if all(isinstance(factor, Constant) for factor in others):
        with np.errstate(all="ignore"):
            return [*terms, pt.constant(np.log(math.prod(factor.data for factor in others)))]
    return []


def _remove_sign(x: Variable) -> Variable:
    """Return `x` without a negation or constant sign, so that `x` and −`x` share a subgraph."""
    if x.owner and x.owner.op == pt.neg:
        return x.owner.inputs[0]
    if not (x.owner and x.owner.op == pt.mul and isinstance(x.owner.inputs[0], Constant)):
        return x
    constant, *factors = x.owner.inputs
    if constant.data.size > 1 or any(factor.dtype != x.dtype for factor in factors):
        return x
    magnitude = np.abs(constant.data.astype(x.dtype))
    factors = factors if magnitude == 1 else [pt.constant(magnitude), *factors]
    return pt.mul(*factors) if len(factors) > 1 else factors[0]
