"""A move that complements all categorical coordinates, as between Ising lattice phases."""

from typing import Self

import numpy as np

from pymc_vb.core.compiled import Indices, Matrix
from pymc_vb.core.components import Mixture
from pymc_vb.core.histograms import HIGH
from pymc_vb.core.kernel import Kernel
from pymc_vb.core.mixture import compute_tempered_logp
from pymc_vb.core.state import PROPOSAL_ROW, State, apply_metropolis_test, copy_row, evaluate_row
from pymc_vb.core.structure import ModelStructure

_PROPOSAL_PROBABILITY = 0.5  # makes successive phases independent if they have equal mass


class ComplementKernel(Kernel):
    """Proposes replacing category k by K − 1 − k, in each swept coordinate of `indices`."""

    indices: Indices

    def __init__(self, indices: Indices) -> None:
        self.indices = indices
        self.pack_fields()

    @classmethod
    def build_kernels(cls, structure: ModelStructure, samples: Matrix | None) -> list[Self]:
        """Return one kernel if categorical coordinates of `structure` share a term, or none."""
        if not (plan := structure.sweep_plan):
            return []
        is_categorical = np.broadcast_to(structure.has_exact_support, structure.n_swept)
        is_single = np.diff(plan.unit_starts) == 1
        is_counted = is_single & is_categorical[plan.members[plan.unit_starts[:-1]]]
        terms = plan.term_indices[np.repeat(is_counted, np.diff(plan.term_starts))]
        return [cls(np.flatnonzero(is_categorical))] if np.unique(terms).size < terms.size else []


@ComplementKernel.implement
def apply_complement(
    kernel: ComplementKernel, state: State, mixture: Mixture, row: int, beta: float
) -> None:
    """Propose the complement of `row`, a self-inverse move that costs one evaluation."""
    if state.rng.random() > _PROPOSAL_PROBABILITY:
        return
    copy_row(state, row, PROPOSAL_ROW)
    values = state.position[PROPOSAL_ROW, state.gradient.shape[1] :]
    for j in kernel.indices:
        values[j] = state.support[j, HIGH] - values[j]
    evaluate_row(state, PROPOSAL_ROW)
    log_ratio = compute_tempered_logp(state, mixture, PROPOSAL_ROW, beta)
    apply_metropolis_test(state, row, log_ratio - compute_tempered_logp(state, mixture, row, beta))
