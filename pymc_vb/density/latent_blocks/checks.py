"""Converts the parameter checks that depend on a latent block to elementwise terms.

PyMC reduces a distribution's checks to one scalar. One entry's invalid category would then exclude
that category for all entries.
"""

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.ops import ViewOp
from pytensor.graph import Apply, Variable
from pytensor.graph.traversal import toposort, walk
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Sum
from pytensor.tensor.shape import SpecifyShape

from pymc_vb.density.parameter_checks import iterate_conditions
from pymc_vb.density.rewriting import rebuild_graph
from pymc_vb.density.variables import depends_on


def separate_checks(
    factors: list[Variable], variable: Variable, check_bounds: bool
) -> list[Variable] | None:
    """Return factors with the same sum as `factors`, in which no check depends on `variable`.

    Return None if such a check can fail without making that sum -inf, as inside a mixture.
    """
    checks = [
        node
        for node in toposort(factors)
        if isinstance(node.op, CheckParameterValue)
        and any(depends_on(condition, [variable]) for condition in node.inputs[1:])
    ]
    if not set(walk(factors, _get_summands)).issuperset(node.outputs[0] for node in checks):
        return None
    conditions = [x for node in checks for c in node.inputs[1:] for x in iterate_conditions(c)]

    def disable_check(node: Apply, inputs: list[Variable]) -> list[Variable]:
        return inputs[:1] + [pt.constant(True)] * (len(inputs) - 1) if node in checks else inputs

    penalties = [pt.where(x, np.float64(0), -np.inf) for x in conditions if check_bounds]
    return (rebuild_graph(factors, inputs=disable_check) if checks else factors) + penalties


def _get_summands(array: Variable) -> list[Variable]:
    """Return the inputs of `array` that make its sum -inf when all their entries are -inf."""
    node = array.owner
    if node and isinstance(node.op, CheckParameterValue | ViewOp | SpecifyShape | Alloc):
        return node.inputs[:1]
    return (
        node.inputs if node and (node.op == pt.add or isinstance(node.op, Sum | DimShuffle)) else []
    )
