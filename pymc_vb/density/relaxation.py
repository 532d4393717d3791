"""The relaxed log density: a smooth extension to real values of the latent counts.

It supplies only a proposal's gradient, so its errors lower the acceptance rate and add no bias. It
is finite outside the counts' support, where a penalty replaces the boundary.
"""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph import Apply, Variable, clone_replace
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar.basic import Cast
from pytensor.tensor.basic import MakeVector, get_underlying_scalar_constant_value
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.exceptions import NotScalarConstantError
from pytensor.tensor.math import Sum
from pytensor.tensor.shape import Shape, Shape_i

from pymc_vb.density.pytensor_internals import copy_inner_graph, is_inlinable

_MIN_ARGUMENT = 1e-10  # of a logarithm, since a relaxed compartment can be empty or negative
_PENALTY = 2.0  # nats per squared count beyond the cell of a boundary value


class RelaxationError(TypeError):
    """Raised if an Op, such as indexing or `scan`, requires integer counts."""


def relax_graph(
    outputs: Sequence[Variable],
    counts: Mapping[Variable, Variable],
    parameters: Collection[Variable] = (),
) -> tuple[list[Variable], list[bool]]:
    """Return `outputs` with real `counts`, and whether each varies smoothly with them.

    `counts` maps integer inputs to their replacements. `parameters` are the continuous inputs.
    """
    copies, smooth, parametric = dict(counts), set(counts.values()), set(parameters)

    def relax_nodes(variables: Sequence[Variable]) -> None:
        for node in toposort(variables, blockers=list(copies)):
            if not parametric.isdisjoint(node.inputs):
                parametric.update(node.outputs)
            if copies.keys().isdisjoint(node.inputs):
                continue
            inputs = [copies.get(variable, variable) for variable in node.inputs]
            if is_inlinable(node.op):
                graph = copy_inner_graph(node.op)
                arguments = dict(zip(graph.inputs, node.inputs, strict=True))
                inner = clone_replace(graph.outputs, arguments, rebuild_strict=False)
                relax_nodes(inner)
                results = [copies.get(variable, variable) for variable in inner]
            else:
                values = inputs[1:] if node.op in (pt.second, pt.switch) else inputs
                is_smooth = not (smooth.isdisjoint(values) or isinstance(node.op, Shape | Shape_i))
                results = _relax_node(node, inputs, is_smooth, node.outputs[0] in parametric)
                new = [each for each in results if is_smooth and each not in inputs]
                smooth.update(each for each in new if getattr(each, "dtype", "") != "bool")
            copies.update(zip(node.outputs, results, strict=True))

    relax_nodes(outputs)
    relaxed = [copies.get(output, output) for output in outputs]
    return relaxed, [output in smooth for output in relaxed]


def _relax_node(
    node: Apply, inputs: list[Variable], is_smooth: bool, is_parametric: bool
) -> list[Variable]:
    """Return the outputs of `node` at `inputs`. If `is_smooth`, a value input has real counts."""
    op = node.op
    if isinstance(op, CheckAndRaise):
        return inputs[:1]
    if op == pt.switch and any(is_excluded := [_is_minus_infinity(x) for x in inputs[1:]]):
        return [pt.second(inputs[0], inputs[1 + is_excluded[0]])]
    if not is_smooth:
        return op.make_node(*inputs).outputs
    if op == pt.log:
        return [pt.log(pt.maximum(inputs[0], _MIN_ARGUMENT))]
    if op == pt.gammaln and is_parametric:  # its argument may be small inside the support
        return [pt.gammaln(pt.maximum(inputs[0], _MIN_ARGUMENT))]
    if op == pt.gammaln:
        return [_build_relaxed_log_gamma(inputs[0])]
    if isinstance(op, Elemwise) and isinstance(op.scalar_op, Cast) and node.out.dtype != "bool":
        return inputs
    if isinstance(op, Sum):
        return [inputs[0].sum(op.axis)]
    if isinstance(op, MakeVector):
        return [pt.stack(inputs)]
    if getattr(op, "set_instead_of_inc", None) is not None:  # the output has the array's type
        inputs = [inputs[0].astype("float64"), *inputs[1:]]
    try:
        outputs = op.make_node(*inputs).outputs
    except (TypeError, IndexError, ValueError) as error:
        raise RelaxationError(str(op)) from error
    if any(getattr(output, "dtype", "").startswith(("int", "uint")) for output in outputs):
        raise RelaxationError(str(op))
    return outputs


def _is_minus_infinity(variable: Variable) -> bool:
    try:
        return bool(get_underlying_scalar_constant_value(variable) == -np.inf)
    except NotScalarConstantError:
        return False


def _build_relaxed_log_gamma(x: Variable) -> Variable:
    """Return log Γ(`x`) to within 0.006 for x ≥ 1, extended to a convex function of all real x.

    With t = x − ½, exp ψ(x) = t + 1 / (24 t) + …, as is (t + √(t² + 1/6)) / 2. So one logarithm
    gives the derivative and its integral.
    """
    t = x - 0.5
    root = pt.sqrt(t * t + 1 / 6)
    digamma = disconnected_grad(pt.log((t + root) / 2))
    penalty = _PENALTY * pt.minimum(t, 0) ** 2
    return t * digamma - disconnected_grad(root) + np.log(2 * np.pi) / 2 + penalty


def can_relax(count: Variable, factors: Sequence[Variable], tied: Sequence[bool]) -> bool:
    """Return whether `factors` accept a real `count`, and a `tied` factor is smooth in `count`."""
    try:
        is_smooth = relax_graph(factors, {count: count.type.clone(dtype="float64")()})[1]
    except RelaxationError:
        return False
    return bool(np.logical_and(is_smooth, tied).any())
