"""Moves of a table of counts that keep its row and column totals (Diaconis and Sturmfels, 1998)."""

from typing import Self

import numpy as np

from pymc_vb.core.compiled import IndexMatrix, Int, Matrix
from pymc_vb.core.components import Mixture
from pymc_vb.core.histograms import STRIDE
from pymc_vb.core.kernel import Kernel
from pymc_vb.core.mixture import compute_tempered_logp
from pymc_vb.core.state import PROPOSAL_ROW, State, apply_metropolis_test, copy_row, evaluate_row
from pymc_vb.core.structure import ModelStructure

_CELLS_PER_PROPOSAL = 4  # so that an application proposes each cell about once


class TableSwapKernel(Kernel):
    """Adds ±step to the cells of a random 2 × 2 submatrix, preserving row and column totals.

    `cells` has the swept coordinates of a stack of tables, each with `row_count` rows.
    """

    cells: IndexMatrix
    row_count: Int

    def __init__(self, array: np.ndarray) -> None:
        self.cells, self.row_count = array.reshape(-1, array.shape[-1]).copy(), array.shape[-2]
        self.evaluation_count = array.size // _CELLS_PER_PROPOSAL
        self.pack_fields()

    @classmethod
    def build_kernels(cls, structure: ModelStructure, samples: Matrix | None) -> list[Self]:
        """Return a kernel for each of `structure.count_arrays` with last axes of at least 2 × 2."""
        return [cls(a) for a in structure.count_arrays if a.ndim > 1 and min(a.shape[-2:]) > 1]


@TableSwapKernel.implement
def apply_table_swap(
    kernel: TableSwapKernel, state: State, mixture: Mixture, row: int, beta: float
) -> None:
    """Apply symmetric swap proposals to the tables in `row`, at one evaluation each."""
    rng, cells, row_count = state.rng, kernel.cells, kernel.row_count
    values, column_count = state.position[PROPOSAL_ROW, state.gradient.shape[1] :], cells.shape[1]
    logp = compute_tempered_logp(state, mixture, row, beta)
    for _ in range(cells.size // _CELLS_PER_PROPOSAL):
        top, left = int(rng.random() * len(cells)), int(rng.random() * column_count)
        bottom = top - top % row_count + (top + 1 + int(rng.random() * (row_count - 1))) % row_count
        right = (left + 1 + int(rng.random() * (column_count - 1))) % column_count
        step = np.floor((1 + state.support[cells[top, left], STRIDE]) ** rng.random())
        step = step if rng.random() < 0.5 else -step
        copy_row(state, row, PROPOSAL_ROW)
        for i, sign in ((top, step), (bottom, -step)):
            values[cells[i, left]] += sign
            values[cells[i, right]] -= sign
        evaluate_row(state, PROPOSAL_ROW)
        proposed_logp = compute_tempered_logp(state, mixture, PROPOSAL_ROW, beta)
        if apply_metropolis_test(state, row, proposed_logp - logp):
            logp = proposed_logp
