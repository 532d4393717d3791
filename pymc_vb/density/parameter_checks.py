"""Elementwise forms of PyMC's parameter checks, for the terms that sweeps use.

PyMC reduces a distribution's checks to one scalar, which would couple all its entries, so the terms
omit them. A sweep that then accepted one invalid value would be rejected as a whole.
"""

from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph import Variable
from pytensor.graph.traversal import walk
from pytensor.tensor.basic import Alloc, MakeVector, ScalarFromTensor
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import All
from pytensor.tensor.shape import SpecifyShape

from pymc_vb.density.variables import depends_on


def add_elementwise_checks(factor: Variable, variables: Sequence[Variable]) -> Variable:
    """Return `factor`, with -inf in each entry where a check that depends on `variables` fails."""
    inner = factor
    while inner.owner and isinstance(inner.owner.op, Alloc | SpecifyShape):  # these only broadcast
        inner = inner.owner.inputs[0]
    if not (inner.owner and isinstance(inner.owner.op, CheckParameterValue)):
        return factor
    logp, *checks = inner.owner.inputs
    operands = set(walk([logp], _get_broadcast_inputs))
    conditions = [
        condition
        for check in checks
        for condition in iterate_conditions(check)
        if depends_on(condition, variables) and _can_broadcast(condition, operands)
    ]
    return pt.where(reduce(pt.and_, conditions), factor, -np.inf) if conditions else factor


def iterate_conditions(check: Variable) -> Iterator[Variable]:
    """Yield the boolean arrays whose conjunction is `check`."""
    if check.owner and isinstance(check.owner.op, All | MakeVector | ScalarFromTensor):
        for operand in check.owner.inputs:
            yield from iterate_conditions(operand)
    else:
        yield check


def _get_broadcast_inputs(array: Variable) -> list[Variable]:
    """Return the inputs of `array` if its Op is elementwise or a broadcast, or an empty list."""
    op = array.owner.op if array.owner else None
    is_elementwise = isinstance(op, Elemwise) or (
        isinstance(op, DimShuffle) and op.is_left_expand_dims
    )
    return array.owner.inputs if is_elementwise else []


def _can_broadcast(condition: Variable, operands: set[Variable]) -> bool:
    """Return whether `condition` is an elementwise function of scalars and of `operands`."""
    if condition.ndim == 0 or condition in operands:
        return True
    inputs = _get_broadcast_inputs(condition)
    return bool(inputs) and all(_can_broadcast(operand, operands) for operand in inputs)
