"""Differences of log gamma functions without cancellation.

The beta-binomial, negative binomial and Student's t densities contain log Γ(x + d) − log Γ(x). For
large x both terms round to the same number, so the computed density is an incorrect constant.
"""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import numba
import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import grad_not_implemented
from pytensor.graph import Apply, Variable
from pytensor.scalar import basic as scalar
from pytensor.tensor.elemwise import DimShuffle, Elemwise

from pymc_vb.density.continuity import mark_inexact
from pymc_vb.density.digest import hash_source_files
from pymc_vb.density.variables import depends_on

type LinearForm = dict[Variable, float]  # the coefficient of each term

_MIN_ASYMPTOTIC_ARGUMENT = 1e5  # below it, log Γ has a rounding error under 1e-9
_MAX_UNPAIRED_ARGUMENT = 1e11  # above it, log Γ has a rounding error over 5e-4 in every term


def _compute_difference(x: float, offset: float) -> float:
    """Return log Γ(`x` + `offset`) − log Γ(`x`) by Stirling's series, or 0 for small arguments."""
    if x > _MIN_ASYMPTOTIC_ARGUMENT and x + offset > _MIN_ASYMPTOTIC_ARGUMENT:
        leading = (x + offset - 0.5) * math.log1p(offset / x) - offset
        return leading + offset * math.log(x) - offset / x / (12 * (x + offset))
    return 0.0


def _compute_derivative(x: float, offset: float) -> float:
    """Return the derivative of `_compute_difference` with respect to `x`."""
    if x > _MIN_ASYMPTOTIC_ARGUMENT and x + offset > _MIN_ASYMPTOTIC_ARGUMENT:
        return math.log1p(offset / x) + offset / x / (2 * (x + offset))
    return 0.0


class LogGammaDifference(scalar.BinaryScalarOp):
    """`_compute_difference` as a scalar Op. A branch skips the series for small arguments."""

    impl = staticmethod(_compute_difference)

    def pullback(self, inputs: Any, outputs: Any, gradients: Any) -> list[Variable]:
        """Return the gradient with respect to `x`. The offset depends on no parameter."""
        derivative = LogGammaDerivative()(*inputs)
        return [gradients[0] * derivative, grad_not_implemented(self, 1, inputs[1])]


class LogGammaDerivative(scalar.BinaryScalarOp):
    """`_compute_derivative` as a scalar Op."""

    impl = staticmethod(_compute_derivative)


def make_numba_function(op: scalar.ScalarOp, **_: Any) -> tuple[Callable[..., float], str]:
    """Return the numba function of `op`, and its key in the disk cache."""
    key = type(op).__name__ + hash_source_files(__file__)
    return numba.njit(op.impl, error_model="numpy"), key


class LogGammaStabiliser:
    """Rewrites the `gammaln` nodes whose arguments depend on `parameters`, in topological order."""

    def __init__(self, parameters: Sequence[Variable]) -> None:
        self._dependent = set(parameters)
        self._forms: dict[Variable, LinearForm] = {}
        self._arguments: dict[Variable, Variable] = {}  # of each rewritten log gamma

    def rewrite_node(self, node: Apply) -> list[Variable]:
        """Return the replacements for the outputs of `node`."""
        if self._dependent.isdisjoint(node.inputs):
            return node.outputs
        outputs = node.outputs
        if node.op == pt.gammaln:
            # Unlike a cutoff on the whole density, a NaN has no effect in an unselected branch.
            is_accurate = mark_inexact(node.inputs[0] < _MAX_UNPAIRED_ARGUMENT)
            outputs = [pt.where(is_accurate, outputs[0], np.array(np.nan, outputs[0].dtype))]
            self._arguments[outputs[0]] = node.inputs[0]
        elif form := self._expand_node(node):
            if self._pair_log_gammas(form):
                outputs = [pt.atleast_Nd(_build_sum(form), n=outputs[0].ndim)]
            self._forms[outputs[0]] = form
        self._dependent.update(outputs)
        return outputs

    def _get_form(self, variable: Variable) -> LinearForm:
        variable = _strip_leading_axes(variable)
        return self._forms.get(variable, {variable: 1.0})

    def _expand_node(self, node: Apply) -> LinearForm:
        """Return the output of `node` as a linear form, which is empty for a nonlinear Op."""
        if type(node.op) is not Elemwise or node.outputs[0].dtype != "float64":
            return {}
        constants = [_get_scalar_constant(variable) for variable in node.inputs]
        if node.op in (pt.add, pt.sub, pt.neg):
            weights = {pt.sub: [1.0, -1.0], pt.neg: [-1.0]}.get(node.op, [1.0] * node.nin)
            return _combine_forms(list(map(self._get_form, node.inputs)), weights)
        if node.op == pt.true_div and constants[1]:
            return _combine_forms([self._get_form(node.inputs[0])], [1 / constants[1]])
        if node.op == pt.mul and constants.count(0.0) == 1:
            form = self._get_form(node.inputs[constants.index(0.0)])
            return _combine_forms([form], [math.prod(filter(None, constants))])
        return {}

    def _pair_log_gammas(self, form: LinearForm) -> bool:
        """Stabilise each difference of log gammas in `form`; return whether any was found."""
        log_gammas, has_pair = [term for term in form if term in self._arguments], False
        for added, subtracted in product(log_gammas, repeat=2):
            weight = min(form.get(added, 0), -form.get(subtracted, 0))
            if weight <= 0:
                continue
            x, shifted = self._arguments[subtracted], self._arguments[added]
            terms = _combine_forms([self._get_form(shifted), self._get_form(x)], [1.0, -1.0])
            terms = {term: coefficient for term, coefficient in terms.items() if coefficient}
            if x.dtype != "float64" or not self._dependent.isdisjoint(terms):
                continue
            offset = _build_sum(terms)
            is_large = (x > _MIN_ASYMPTOTIC_ARGUMENT) & (x + offset > _MIN_ASYMPTOTIC_ARGUMENT)
            asymptotic = Elemwise(LogGammaDifference())(x, offset)
            difference = pt.where(mark_inexact(is_large), asymptotic, added - subtracted)
            self._dependent.add(difference)
            form[difference], has_pair = weight, True
            for term, change in ((added, -weight), (subtracted, weight)):
                form[term] += change
                if not form[term]:
                    del form[term]
        return has_pair


def has_log_gamma(nodes: Sequence[Apply], parameters: Sequence[Variable]) -> bool:
    """Return whether any of `nodes` is a log gamma that depends on `parameters`."""
    return any(node.op == pt.gammaln and depends_on(node.inputs[0], parameters) for node in nodes)


def _combine_forms(forms: Sequence[LinearForm], weights: Sequence[float]) -> LinearForm:
    total: LinearForm = {}
    for form, weight in zip(forms, weights, strict=True):
        for term, coefficient in form.items():
            total[term] = total.get(term, 0.0) + weight * coefficient
    return total


def _build_sum(form: LinearForm) -> Variable:
    products = (np.float64(weight) * term.astype("float64") for term, weight in form.items())
    return sum(products, pt.constant(0.0, dtype="float64"))


def _strip_leading_axes(variable: Variable) -> Variable:
    """Return `variable` without the axes that broadcasting has prepended."""
    while (node := variable.owner) and type(node.op) is DimShuffle and node.op.is_left_expand_dims:
        variable = node.inputs[0]
    return variable


def _get_scalar_constant(variable: Variable) -> float:
    """Return the value of a finite scalar constant, and 0 for any other `variable`."""
    variable = _strip_leading_axes(variable)
    is_scalar = isinstance(variable, pt.TensorConstant) and variable.data.size == 1
    return float(variable.data.item()) if is_scalar and np.isfinite(variable.data).all() else 0.0
