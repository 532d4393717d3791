"""The support of a log density, as arrays that measure the violation of each constraint."""

from collections.abc import Iterator, Sequence

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph import Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc, Join, MakeVector, ScalarFromTensor
from pytensor.tensor.elemwise import CAReduce, DimShuffle
from pytensor.tensor.math import All, Sum
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.special import LogSumExp

from pymc_vb.processes.substitution import substitute_variables

_COMPARISONS = (ps.LT, ps.LE, ps.GT, ps.GE, ps.EQ, ps.NEQ)


def iterate_violations(logp: Variable) -> Iterator[Variable]:
    """Yield arrays that are all zero exactly where `logp` is finite and passes its checks.

    A false comparison contributes 1 plus the absolute difference of its operands, the branch
    distance of search-based testing. Any other cause contributes 1.
    """
    op, inputs = (logp.owner.op, logp.owner.inputs) if logp.owner else (None, [])
    if isinstance(op, CheckAndRaise):
        yield from iterate_violations(inputs[0])
        for condition in inputs[1:]:
            yield from (_measure_distance(part, True) for part in _split_condition(condition))
    elif isinstance(op, Sum | DimShuffle | Alloc) or op == pt.add:
        for summand in inputs if op == pt.add else inputs[:1]:
            yield from iterate_violations(summand)
    else:
        yield pt.switch(abs(logp) < np.inf, 0.0, pt.maximum(_measure_switches(logp), 1))


def replace_checks(outputs: Sequence[Variable], *, keep_support: bool) -> list[Variable]:
    """Return `outputs` without assertions. If `keep_support`, a failed check gives -inf."""
    replacements: dict[Variable, Variable] = {}
    for node in toposort(outputs):
        if isinstance(node.op, CheckAndRaise):
            value, *conditions = substitute_variables(node.inputs, replacements)
            if keep_support and isinstance(node.op, CheckParameterValue):
                value = pt.switch(pt.all(conditions), value, -np.inf)
            replacements[node.outputs[0]] = value
    return substitute_variables(outputs, replacements)


def _measure_switches(logp: Variable) -> Variable:
    """Return the summed distances of the switches in `logp` that select a constant -inf."""
    op, inputs = (logp.owner.op, logp.owner.inputs) if logp.owner else (None, [])
    if op == pt.switch:
        distances = [
            _measure_distance(inputs[0], not outcome)
            if _is_negative_infinity(branch)
            else _measure_switches(branch)
            for branch, outcome in zip(inputs[1:], (True, False), strict=True)
        ]
        return pt.switch(inputs[0], *distances)
    if isinstance(op, CheckAndRaise):
        return _measure_switches(inputs[0])
    if isinstance(op, LogSumExp):  # a mixture, of which every component is outside its support
        return _measure_components(inputs[0]).sum(op.axis)
    return pt.zeros((1,) * logp.ndim)


def _measure_components(logps: Variable) -> Variable:
    """Return `_measure_switches` of each component in the weighted stack `logps`."""
    op = logps.owner.op if logps.owner else None
    if op == pt.add or isinstance(op, Join | DimShuffle | Alloc | SpecifyShape):
        count = len(logps.owner.inputs) if op == pt.add or isinstance(op, Join) else 1
        arrays, shape = logps.owner.inputs[:count], logps.owner.inputs[count:]
        return op(*map(_measure_components, arrays), *shape)
    return pt.second(logps, _measure_switches(logps)).astype("float64")


def _is_negative_infinity(variable: Variable) -> bool:
    while variable.owner and isinstance(variable.owner.op, DimShuffle):
        variable = variable.owner.inputs[0]
    return isinstance(variable, Constant) and bool(np.all(variable.data == -np.inf))


def _split_condition(condition: Variable) -> Iterator[Variable]:
    """Yield the elementwise conditions of which `condition` is the conjunction."""
    op = condition.owner.op if condition.owner else None
    if isinstance(op, All | MakeVector | Join | ScalarFromTensor | DimShuffle) or op == pt.and_:
        for part in condition.owner.inputs:
            yield from _split_condition(part)
    else:
        yield pt.as_tensor(condition)


def _measure_distance(condition: Variable, outcome: bool) -> Variable:
    """Return 0 where `condition` equals `outcome`, and a branch distance ≥ 1 elsewhere."""
    node = condition.owner
    op = getattr(node.op, "scalar_op", None) if node else None
    if isinstance(op, ps.Invert) and condition.dtype == "bool":
        return _measure_distance(node.inputs[0], not outcome)
    if isinstance(op, ps.AND | ps.OR):
        parts = [_measure_distance(part, outcome) for part in node.inputs]
        needs_all = isinstance(op, ps.AND) == outcome
        if isinstance(node.op, CAReduce):
            return (pt.sum if needs_all else pt.min)(*parts, axis=node.op.axis)
        return (pt.add if needs_all else pt.minimum)(*parts)
    distance = 1.0
    if isinstance(op, _COMPARISONS):
        difference = abs(node.inputs[0].astype("float64") - node.inputs[1])
        distance += pt.switch(difference < np.inf, difference, 0)
    return pt.switch(condition, 0.0, distance) if outcome else pt.switch(condition, distance, 0.0)
