"""Metropolis updates of many conditionally independent units, with one evaluation per group."""

from typing import Self

import numpy as np

from pymc_vb.core.compiled import ONE, Matrix, Vector, jit_function, jit_helper
from pymc_vb.core.components import Mixture
from pymc_vb.core.histograms import HIGH, STRIDE, propose_from_bins, propose_integer
from pymc_vb.core.kernel import Kernel
from pymc_vb.core.numba_internals import call_with_fallback
from pymc_vb.core.state import PROPOSAL_ROW, State, count_evaluations
from pymc_vb.core.structure import ModelStructure, SweepPlan
from pymc_vb.kernels.single_site import HOLD_PROBABILITY
from pymc_vb.kernels.terms import (
    IMPOSSIBLE_VALUE,
    NO_COMPONENT,
    UnitTerms,
    begin_term_update,
    compute_reference_term,
    evaluate_group,
    finish_term_update,
    write_group,
)

_INDEPENDENT_FRACTION = 0.6  # of continuous proposals, drawn from the bins; the rest are steps
_DIFFERENCE_FRACTION = 0.8  # of a unit's joint proposals, if there is an archive
_LOG_STEP_SD = 1.5  # of the log scale factor of a random-walk step or a difference move
_MAX_SUPPORT_CHECKS = 8  # evaluations, each of which finds one generation's impossible values


class ColouredSweepKernel(Kernel):
    """Updates the groups of a `SweepPlan` in turn. Each unit has its own Metropolis test.

    Each row of `archive` has values of the continuous swept coordinates from any of their modes.
    A multi-member unit may move by the difference of two rows (ter Braak and Vrugt, 2008).
    """

    units: UnitTerms
    archive: Matrix
    previous: Vector
    log_hastings: Vector

    def __init__(
        self, plan: SweepPlan, structure: ModelStructure, archive: Matrix | None = None
    ) -> None:
        self.units, self.is_tuned = UnitTerms(plan, structure.term_count), archive is not None
        self.archive = np.zeros((0, 0)) if archive is None else archive
        self.previous, self.log_hastings = np.zeros((2, structure.n_swept))
        self.evaluation_count = plan.group_starts.size + 1
        self.pack_fields()

    @classmethod
    def build_kernels(cls, structure: ModelStructure, samples: Matrix | None) -> list[Self]:
        """Return a kernel for `structure.sweep_plan`, or no kernel if that is None."""
        return [cls(structure.sweep_plan, structure)] if structure.sweep_plan else []


@ColouredSweepKernel.implement
def apply_coloured_sweep(
    kernel: ColouredSweepKernel, state: State, mixture: Mixture, row: int, beta: float
) -> None:
    """Update the groups of `row` in forward or reverse order, then apply a Metropolis test.

    The order is random, since a fixed order with that full-density test would not be invariant.
    """
    units, is_forward = kernel.units, state.rng.random() < 0.5
    k, expected_logp = begin_term_update(state, mixture, row, beta)
    count_evaluations(state, ONE)
    arguments = state.model_position, units.current, state.memory
    if call_with_fallback(np.nan, state.write_terms, arguments) != 0:
        return
    group_count = units.group_starts.size - 1
    for n in range(group_count):
        group = n if is_forward else group_count - 1 - n
        _propose_group(kernel, state, group)
        is_valid = _evaluate_possible_values(kernel, state, group)
        expected_logp += _test_units(kernel, state, mixture, group, k, beta if is_valid else np.nan)
        write_group(units, state, group)
    finish_term_update(state, mixture, row, beta, k, expected_logp)


@jit_function
def scan_group(units: UnitTerms, state: State, group: int, grid: Matrix, output: Matrix) -> None:
    """Write each unit's log density, up to a constant, at each row of `grid` to `output`.

    `grid` has a column for each member of `group`. `state.model_position` has all other values.
    """
    first, d = units.group_starts[group], state.gradient.shape[1]
    units.current[:] = 0.0
    for row in range(len(grid)):
        for n in range(grid.shape[1]):
            j = units.members[units.unit_starts[first] + n]
            state.position[PROPOSAL_ROW, d + j] = grid[row, n]
        is_valid = evaluate_group(units, state, group) == 0
        for u in range(output.shape[1]):
            output[row, u] = units.changes[first + u] if is_valid else -np.inf


@jit_helper
def _propose_group(kernel: ColouredSweepKernel, state: State, group: int) -> None:
    """Write a proposal to PROPOSAL_ROW for each unit of `group`: all members or a discrete pair."""
    rng, starts, members = state.rng, kernel.units.unit_starts, kernel.units.members
    is_integer, is_exact, support = state.is_integer, state.has_exact_support, state.support
    values, edges = state.position[PROPOSAL_ROW, state.gradient.shape[1] :], state.bin_edges
    previous, log_hastings, archive = kernel.previous, kernel.log_hastings, kernel.archive
    for unit in range(kernel.units.group_starts[group], kernel.units.group_starts[group + 1]):
        first, size, uniform = starts[unit], starts[unit + 1] - starts[unit], rng.random()
        # Continuous members come first, so the unit is discrete if its first member is.
        is_pair = size > 1 and uniform > (1 + HOLD_PROBABILITY) / 2 and is_integer[members[first]]
        is_difference = size > 1 and len(archive) > 0 and uniform > 1 - _DIFFERENCE_FRACTION
        for n in range(first, first + size):
            j = members[n]
            previous[j], log_hastings[j] = values[j], 0.0
            if uniform < HOLD_PROBABILITY or is_pair or is_difference:
                continue
            if is_exact[j] and support[j, HIGH] == 1:
                values[j] = 1 - values[j]
            elif is_integer[j]:
                values[j] = propose_integer(rng, values[j], support, j, is_exact[j])
            elif rng.random() < _INDEPENDENT_FRACTION:
                values[j], log_hastings[j] = propose_from_bins(rng, edges, j, values[j])
            else:
                b = int(rng.random() * (edges.shape[1] - 1))
                factor = np.exp(_LOG_STEP_SD * rng.standard_normal())
                values[j] += (edges[j, b + 1] - edges[j, b]) * factor * rng.standard_normal()
        if is_difference:
            source, destination = int(rng.random() * len(archive)), int(rng.random() * len(archive))
            factor = min(np.exp(_LOG_STEP_SD * rng.standard_normal()), 1.0)  # 1 moves between modes
            for j in members[first : first + size]:
                values[j] += factor * (archive[destination, j] - archive[source, j])
        elif is_pair:
            offset = int(rng.random() * size)
            i = members[first + offset]
            j = members[first + (offset + 1 + int(rng.random() * (size - 1))) % size]
            stride = np.ceil(support[i, STRIDE] * rng.random())
            values[i] += stride if rng.random() < 0.5 else -stride
            values[j] += stride if rng.random() < 0.5 else -stride
            is_outside = is_exact[i] and not 0 <= values[i] <= support[i, HIGH]
            if is_outside or (is_exact[j] and not 0 <= values[j] <= support[j, HIGH]):
                values[i], values[j] = previous[i], previous[j]


@jit_helper
def _evaluate_possible_values(kernel: ColouredSweepKernel, state: State, group: int) -> bool:
    """Evaluate `group`, reverting infeasible units, and return whether all terms were written."""
    units, values = kernel.units, state.position[PROPOSAL_ROW, state.gradient.shape[1] :]
    for _ in range(_MAX_SUPPORT_CHECKS):
        status = evaluate_group(units, state, group)
        if status != IMPOSSIBLE_VALUE:
            return status == 0
        for unit in range(units.group_starts[group], units.group_starts[group + 1]):
            if units.changes[unit] == -np.inf:
                for n in range(units.unit_starts[unit], units.unit_starts[unit + 1]):
                    j = units.members[n]
                    values[j], kernel.log_hastings[j] = kernel.previous[j], 0.0
    return False


@jit_helper
def _test_units(
    kernel: ColouredSweepKernel, state: State, mixture: Mixture, group: int, k: int, beta: float
) -> float:
    """Accept or reject each unit of `group`; return the change in the surrogate log density."""
    units, values = kernel.units, state.position[PROPOSAL_ROW, state.gradient.shape[1] :]
    starts, members, previous, total = units.unit_starts, units.members, kernel.previous, 0.0
    current, proposed, indices = units.current, units.proposed, units.term_indices
    for unit in range(units.group_starts[group], units.group_starts[group + 1]):
        change, log_hastings = beta * units.changes[unit], 0.0
        for n in range(starts[unit], starts[unit + 1]):
            j = members[n]
            log_hastings += kernel.log_hastings[j]
            if k != NO_COMPONENT:
                change += compute_reference_term(mixture, k, beta, j, values[j])
                change -= compute_reference_term(mixture, k, beta, j, previous[j])
        log_ratio = change + log_hastings
        if log_ratio >= 0 or log_ratio > -state.rng.standard_exponential():
            total += change
            for n in range(units.term_starts[unit], units.term_starts[unit + 1]):
                current[indices[n]] = proposed[indices[n]]
        else:
            for n in range(starts[unit], starts[unit + 1]):
                values[members[n]] = previous[members[n]]
    return total
