"""Proves that a graph is at most quadratic in a variable, and builds its Taylor coefficients."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.ops import ViewOp
from pytensor.graph import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import basic as scalar
from pytensor.tensor import basic, subtensor
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Sum
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape

from pymc_vb.density.dependence import is_dot

#: An array, followed by its coefficients of ε and ε², without trailing zeros.
type Series = list[Variable]

_MAX_DEGREE = 2
#: Ops, and the inputs in which each is jointly linear.
_LINEAR_INPUTS: list[tuple[Any, slice]] = [
    ((scalar.Add, scalar.Sub, scalar.Neg, basic.Join, basic.MakeVector), slice(None)),
    ((scalar.Switch, scalar.Second), slice(1, None)),
    ((subtensor.IncSubtensor, subtensor.AdvancedIncSubtensor), slice(2)),
    ((scalar.TrueDiv, scalar.Identity, scalar.Cast, DimShuffle, Sum, Reshape), slice(1)),
    ((SpecifyShape, basic.Alloc, basic.Split), slice(1)),
    ((subtensor.Subtensor, subtensor.AdvancedSubtensor), slice(1)),
]


def expand_quadratic(
    outputs: Sequence[Variable], variable: Variable, direction: np.ndarray
) -> list[Series] | None:
    """Return each of `outputs` at `variable` + ε `direction`, or None if not provably quadratic."""
    series = {variable: [variable, pt.constant(direction, dtype="float64")]}
    for node in toposort(outputs):
        inputs = [series.get(x, [x]) for x in node.inputs]
        if getattr(node.op, "scalar_op", None) == scalar.second:  # its first input gives a shape
            inputs[0] = inputs[0][:1]
        if isinstance(node.op, Shape | Shape_i) or max(map(len, inputs), default=1) == 1:
            continue
        is_float = getattr(node.outputs[0].type, "dtype", None) == "float64"
        coefficients = _expand_node(node, inputs) if is_float else None
        if coefficients is None:
            return None
        for i, output in enumerate(node.outputs):
            series[output] = [output, *(x[i] if isinstance(x, list) else x for x in coefficients)]
    return [series.get(output, [output]) for output in outputs]


def _expand_node(node: Apply, inputs: list[Series]) -> list[Any] | None:
    """Return the output or outputs of `node` for each power of ε, or None if it has no rule."""
    op = node.op.scalar_op if isinstance(node.op, Elemwise) else node.op
    degrees = [len(series) - 1 for series in inputs]
    exponent = getattr(_remove_broadcasting(node.inputs[-1]), "data", 0)
    is_square = isinstance(op, scalar.Pow) and np.ravel(exponent).tolist() == [2]
    if is_square or isinstance(op, scalar.Sqr):
        inputs, degrees, op = inputs[:1] * 2, degrees[:1] * 2, scalar.mul
    if isinstance(op, scalar.Mul) or is_dot(op):
        multiply = node.op if is_dot(op) else pt.mul
        product = reduce(lambda x, y: _multiply_series(multiply, x, y), inputs)
        return product[1:] if sum(degrees) <= _MAX_DEGREE else None
    if isinstance(op, ViewOp | CheckAndRaise):
        return None if any(degrees[1:]) else inputs[0][1:]
    selection = next((each for types, each in _LINEAR_INPUTS if isinstance(op, types)), slice(0))
    linear = range(len(inputs))[selection]
    if any(degree and i not in linear for i, degree in enumerate(degrees)):
        return None

    def get_input(i: int, power: int) -> Variable:
        if i not in linear:
            return inputs[i][0]
        return inputs[i][power] if power <= degrees[i] else pt.zeros_like(inputs[i][0])

    powers = range(1, max(degrees) + 1)
    return [node.op(*(get_input(i, power) for i in range(len(inputs)))) for power in powers]


def _remove_broadcasting(array: Variable) -> Variable:
    while array.owner and isinstance(array.owner.op, DimShuffle):
        array = array.owner.inputs[0]
    return array


def _multiply_series(multiply: Callable[..., Variable], first: Series, second: Series) -> Series:
    products: list[list[Variable]] = [[] for _ in range(len(first) + len(second) - 1)]
    for i, x in enumerate(first):
        for j, y in enumerate(second):
            products[i + j].append(multiply(x, y))
    return [reduce(pt.add, terms) for terms in products]
