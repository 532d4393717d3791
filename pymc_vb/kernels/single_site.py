"""Metropolis updates of single discrete coordinates, at one density evaluation each."""

from math import ceil
from typing import Self

import numpy as np

from pymc_vb.core.compiled import Flags, Indices, Matrix, Vector
from pymc_vb.core.components import Mixture
from pymc_vb.core.histograms import propose_integer
from pymc_vb.core.kernel import Kernel
from pymc_vb.core.mixture import compute_tempered_logp
from pymc_vb.core.state import (
    ACCEPTANCE_SUM,
    MOVE_COUNT,
    PROPOSAL_ROW,
    TARGET_ROW,
    State,
    apply_metropolis_test,
    compute_acceptance,
    copy_row,
    evaluate_row,
)
from pymc_vb.core.structure import ModelStructure

HOLD_PROBABILITY = 0.05  # of skipping an update; without it a fair Bernoulli would be periodic
_COUNT_HOLD_PROBABILITY = 0.95  # for a relaxed count, which needs only this kernel's long steps
_PAIR_PROBABILITY = 0.3  # that an update also moves a second coordinate


class SingleSiteKernel(Kernel):
    """Updates each swept coordinate in `indices` in turn.

    With _PAIR_PROBABILITY, a second coordinate moves by the same distance, as a fixed total or
    mutually exclusive indicators require. `hold_probabilities` has each update's skip probability.
    """

    indices: Indices
    hold_probabilities: Vector

    def __init__(self, indices: Indices, is_relaxed: Flags) -> None:
        self.indices = indices
        self.hold_probabilities = np.where(is_relaxed, _COUNT_HOLD_PROBABILITY, HOLD_PROBABILITY)
        self.evaluation_count = ceil((1 - _COUNT_HOLD_PROBABILITY * is_relaxed).sum())
        self.pack_fields()

    @classmethod
    def build_kernels(cls, structure: ModelStructure, samples: Matrix | None) -> list[Self]:
        """Return one kernel for the swept coordinates outside `structure.planned`, or none."""
        indices = np.setdiff1d(np.arange(structure.n_swept), structure.planned)
        return [cls(indices, np.isin(indices, structure.relaxed))] if indices.size else []


@SingleSiteKernel.implement
def apply_single_site(
    kernel: SingleSiteKernel, state: State, mixture: Mixture, row: int, beta: float
) -> None:
    """Update `kernel.indices` of `row`, in forward or reverse order at random for reversibility."""
    rng, d, indices, count = state.rng, state.gradient.shape[1], kernel.indices, kernel.indices.size
    logp, is_forward = compute_tempered_logp(state, mixture, row, beta), rng.random() < 0.5
    for step in range(count):
        n = step if is_forward else count - 1 - step
        j = indices[n]
        current = state.position[row, d + j]
        value = propose_integer(rng, current, state.support, j, state.has_exact_support[j])
        if value == current or rng.random() < kernel.hold_probabilities[n]:
            continue
        copy_row(state, row, PROPOSAL_ROW)
        state.position[PROPOSAL_ROW, d + j] = value
        if count > 1 and rng.random() < _PAIR_PROBABILITY:
            distance = int(count ** rng.random())  # log-uniform, to favour adjacent coordinates
            partner = indices[(n + (distance if rng.random() < 0.5 else count - distance)) % count]
            sign = 1 if rng.random() < 0.5 else -1
            state.position[PROPOSAL_ROW, d + partner] += sign * (value - current)
        evaluate_row(state, PROPOSAL_ROW)
        proposed_logp = compute_tempered_logp(state, mixture, PROPOSAL_ROW, beta)
        if d == 0 and row <= TARGET_ROW:
            state.counters[MOVE_COUNT] += 1
            state.counters[ACCEPTANCE_SUM] += compute_acceptance(proposed_logp - logp)
        if apply_metropolis_test(state, row, proposed_logp - logp):
            logp = proposed_logp
