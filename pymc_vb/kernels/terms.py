"""Proposals from the terms of the log density, with a Metropolis test on the density itself.

A kernel updates PROPOSAL_ROW reversibly with respect to a surrogate: the sum of the terms, tempered
towards one component's histograms. The terms omit parameter checks, and their dependence structure
is inferred from the graph, so `finish_term_update` tests the result against the true density.
"""

import numpy as np

from pymc_vb.core.compiled import ONE, ZERO, Indices, Vector, jit_helper
from pymc_vb.core.components import Mixture
from pymc_vb.core.histograms import compute_histogram_logp
from pymc_vb.core.mixture import compute_log_responsibility, compute_tempered_logp, draw_component
from pymc_vb.core.numba_internals import call_with_fallback
from pymc_vb.core.plugins import Plugin
from pymc_vb.core.state import (
    PROPOSAL_ROW,
    State,
    apply_metropolis_test,
    copy_row,
    count_evaluations,
    evaluate_row,
    write_model_position,
)
from pymc_vb.core.structure import SweepPlan

NO_COMPONENT = -1  # the surrogate has no reference term: β is 1, or the reference is flat
IMPOSSIBLE_VALUE = 1.0  # the status of `Target.write_terms` for an impossible discrete value


class UnitTerms(Plugin):
    """A `SweepPlan`, with term buffers and `changes`: the log density difference per unit."""

    group_starts: Indices
    unit_starts: Indices
    members: Indices
    term_starts: Indices
    term_indices: Indices
    current: Vector
    proposed: Vector
    changes: Vector

    def __init__(self, plan: SweepPlan, term_count: int) -> None:
        vars(self).update(plan._asdict())
        self.current, self.proposed = np.zeros((2, term_count))
        self.changes = np.zeros(plan.unit_starts.size - 1)
        self.pack_fields()


@jit_helper
def evaluate_group(units: UnitTerms, state: State, group: int) -> float:
    """Evaluate the terms at the values of `group` in PROPOSAL_ROW, and write `units.changes`.

    Returns the status of `Target.write_terms`, or NaN after a numerical error.
    """
    write_group(units, state, group)
    count_evaluations(state, ONE)
    current, proposed, indices = units.current, units.proposed, units.term_indices
    for t in range(current.size):
        proposed[t] = current[t]
    arguments = state.model_position, proposed, state.memory
    status = call_with_fallback(np.nan, state.write_terms, arguments)
    for unit in range(units.group_starts[group], units.group_starts[group + 1]):
        total = 0.0
        for n in range(units.term_starts[unit], units.term_starts[unit + 1]):
            total += proposed[indices[n]] - current[indices[n]]
        units.changes[unit] = total if total < np.inf else -np.inf
    return status


@jit_helper
def write_group(units: UnitTerms, state: State, group: int) -> None:
    """Copy the values of `group` from PROPOSAL_ROW to the model position, mapping any labels."""
    d, order, starts = state.gradient.shape[1], state.order[PROPOSAL_ROW], units.unit_starts
    position, model = state.position[PROPOSAL_ROW], state.model_position
    for n in range(starts[units.group_starts[group]], starts[units.group_starts[group + 1]]):
        j = units.members[n]
        is_mapped = state.is_label[j] and 0 <= position[d + j] < order.size
        model[d + j] = order[int(position[d + j])] if is_mapped else position[d + j]


@jit_helper
def compute_reference_term(mixture: Mixture, k: int, beta: float, j: int, value: float) -> float:
    """Return the surrogate's reference term for swept coordinate `j` at `value`."""
    return (1 - beta) * compute_histogram_logp(mixture.edges[k], mixture.probability[k], j, value)


@jit_helper
def begin_term_update(state: State, mixture: Mixture, row: int, beta: float) -> tuple[int, float]:
    """Copy `row` to PROPOSAL_ROW and the model position, and draw the surrogate's component.

    Returns the component index, or NO_COMPONENT, and the joint log density of component and `row`.
    """
    k, logp = NO_COMPONENT, 0.0
    if beta < 1 and mixture.n_reference > 0:
        k, logp = draw_component(state, mixture, row, ZERO, mixture.n_reference)
    copy_row(state, row, PROPOSAL_ROW)
    write_model_position(state, PROPOSAL_ROW)
    return k, logp + compute_tempered_logp(state, mixture, row, beta)


@jit_helper
def finish_term_update(
    state: State, mixture: Mixture, row: int, beta: float, k: int, expected_logp: float
) -> None:
    """Apply a Metropolis test to PROPOSAL_ROW, with its logp minus `expected_logp` as log ratio."""
    if evaluate_row(state, PROPOSAL_ROW) == -np.inf:
        return
    logp = compute_tempered_logp(state, mixture, PROPOSAL_ROW, beta)
    if k != NO_COMPONENT:
        count = mixture.n_reference
        logp += compute_log_responsibility(state, mixture, PROPOSAL_ROW, k, ZERO, count)
    apply_metropolis_test(state, row, logp - expected_logp)
