"""Metropolis moves that transfer events between two entries of the latent counts.

Changing one count of a compartmental model changes every later compartment size. Moving an event to
another time changes only the sizes between the two times, and preserves the total.
"""

from collections.abc import Iterator, Sequence
from math import ceil
from typing import Self

import numpy as np

from pymc_vb.core.compiled import IndexMatrix, Indices, Matrix, Vector
from pymc_vb.core.components import Mixture
from pymc_vb.core.histograms import STRIDE
from pymc_vb.core.kernel import Kernel
from pymc_vb.core.mixture import compute_tempered_logp
from pymc_vb.core.state import PROPOSAL_ROW, State, apply_metropolis_test, copy_row, evaluate_row
from pymc_vb.core.structure import ModelStructure

_DISTANCES = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)  # between the entries of a pair, along one axis
_CROSS_DISTANCES = (0, 1, 2, 4)  # between a pair's entries in two arrays of one shape
_PRIOR_ATTEMPTS = 10.0  # pseudo-attempts added to each move, at its kind's acceptance rate
_MIN_ACCEPTANCE = 0.005  # added to each move's acceptance, so that no weight is zero
_SINGLE_WEIGHT = 6.0  # of a move of one entry, relative to that of a pair


class CountShiftKernel(Kernel):
    """Applies symmetric proposals, each from a row of `moves` drawn by `cumulative_weights`.

    The row (i, j, sign, kind) adds a step to coordinate i, and `sign` times that step to j. Rows of
    one kind differ only by a translation along their arrays.
    """

    moves: IndexMatrix
    cumulative_weights: Vector
    attempt_counts: Vector
    accept_counts: Vector

    def __init__(self, moves: IndexMatrix, weights: Vector) -> None:
        """Store `moves`, with `weights` as their expected proposal counts per application."""
        self.moves, self.cumulative_weights = moves, weights.cumsum()
        self.attempt_counts, self.accept_counts = np.zeros((2, len(moves)))
        self.evaluation_count = ceil(weights.sum())
        self.pack_fields()

    @classmethod
    def build_kernels(cls, structure: ModelStructure, samples: Matrix | None) -> list[Self]:
        """Return one kernel for the `structure.count_arrays` outside the sweep plans, or none."""
        arrays = [a for a in structure.count_arrays if not np.isin(a, structure.planned).all()]
        if not arrays:
            return []
        moves = np.vstack([
            np.column_stack(np.broadcast_arrays(first.ravel(), second.ravel(), sign, kind))
            for kind, (first, second, sign) in enumerate(_iterate_move_kinds(arrays))
        ])  # fmt: skip
        return [cls(moves, _divide_rates(moves, np.ones(len(moves)), np.ones(structure.n_swept)))]

    def reweight_moves(self, rates: Vector) -> Self:
        """Return a kernel with `rates` proposals per coordinate, weighted by acceptance rate."""
        kinds, attempts, accepts = self.moves[:, 3], self.attempt_counts, self.accept_counts
        prior = (np.bincount(kinds, accepts) + 1) / (np.bincount(kinds, attempts) + 2)
        acceptance = (accepts + _PRIOR_ATTEMPTS * prior[kinds]) / (attempts + _PRIOR_ATTEMPTS)
        weights = _divide_rates(self.moves, acceptance + _MIN_ACCEPTANCE, rates)
        kernel = type(self)(self.moves, weights)
        kernel.attempt_counts[:], kernel.accept_counts[:], kernel.is_tuned = attempts, accepts, True
        return kernel


@CountShiftKernel.implement
def apply_count_shift(
    kernel: CountShiftKernel, state: State, mixture: Mixture, row: int, beta: float
) -> None:
    """Apply random `kernel.moves` to `row`, in a reversible scan with one evaluation per move."""
    rng, d, cumulative = state.rng, state.gradient.shape[1], kernel.cumulative_weights
    logp = compute_tempered_logp(state, mixture, row, beta)
    for _ in range(int(cumulative[-1] + rng.random())):
        threshold, index, end = rng.random() * cumulative[-1], 0, cumulative.size - 1
        while index < end:
            middle = (index + end) // 2
            index, end = (index, middle) if threshold < cumulative[middle] else (middle + 1, end)
        i, j, sign = kernel.moves[index, 0], kernel.moves[index, 1], kernel.moves[index, 2]
        step = np.floor(min(state.support[i, STRIDE], state.support[j, STRIDE]) ** rng.random())
        step = step if rng.random() < 0.5 else -step
        copy_row(state, row, PROPOSAL_ROW)
        state.position[PROPOSAL_ROW, d + i] += step
        state.position[PROPOSAL_ROW, d + j] += sign * step
        evaluate_row(state, PROPOSAL_ROW)
        proposed_logp = compute_tempered_logp(state, mixture, PROPOSAL_ROW, beta)
        kernel.attempt_counts[index] += 1
        if apply_metropolis_test(state, row, proposed_logp - logp):
            logp = proposed_logp
            kernel.accept_counts[index] += 1


def _iterate_move_kinds(arrays: Sequence[np.ndarray]) -> Iterator[tuple[Indices, Indices, int]]:
    """Yield the coordinates i and j, and the sign, of each kind of move on `arrays`."""
    for array in arrays:
        yield array, array, 0
        for other in (other for other in arrays if other.shape == array.shape):
            for axis, length in enumerate(array.shape):
                first, second = np.moveaxis(array, axis, 0), np.moveaxis(other, axis, 0)
                distances = _DISTANCES if other is array else _CROSS_DISTANCES
                for distance in (n for n in distances if n < length):
                    for sign in (-1, 1):
                        yield first[: length - distance], second[distance:], sign
                        if distance:
                            yield first[distance:], second[: length - distance], sign


def _divide_rates(moves: IndexMatrix, scores: Vector, rates: Vector) -> Vector:
    """Return move weights that divide each coordinate's `rates` entry in proportion to `scores`."""
    first, weights = moves[:, 0], scores * np.where(moves[:, 2] == 0, _SINGLE_WEIGHT, 1)
    return weights * rates[first] / np.bincount(first, weights)[first]
