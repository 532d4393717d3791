"""Reversibility of tuned step methods."""

import pymc as pm
from pymc.step_methods.compound import BlockedStep


def is_reversible(step: BlockedStep, model: pm.Model) -> bool:
    """Return whether one call of `step` is known to satisfy detailed balance.

    A coordinate sweep satisfies it if `shuffle_dims` is set, or if there is only one coordinate.
    """
    if isinstance(step, pm.NUTS | pm.HamiltonianMC | pm.Metropolis | pm.BinaryMetropolis):
        return True
    if isinstance(step, pm.Slice | pm.BinaryGibbsMetropolis | pm.CategoricalGibbsMetropolis):
        point = model.initial_point(0)
        size = sum(point[var.name].size for var in step.vars)
        return size == 1 or getattr(step, "shuffle_dims", False)
    return getattr(step, "reversible", False)
