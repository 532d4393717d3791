"""Draws of a whole hidden Markov chain, by forward filtering and backward sampling."""

from typing import Self

import numpy as np

from pymc_vb.core.compiled import ZERO, Cube, Indices, Matrix, Vector, jit_helper
from pymc_vb.core.components import Mixture
from pymc_vb.core.kernel import Kernel
from pymc_vb.core.latent_block import DRAW, LatentBlock
from pymc_vb.core.mixture import draw_index
from pymc_vb.core.state import PROPOSAL_ROW, State, write_model_position
from pymc_vb.core.structure import ChainPlan, ModelStructure
from pymc_vb.kernels.coloured_sweep import ColouredSweepKernel, apply_coloured_sweep
from pymc_vb.kernels.terms import (
    NO_COMPONENT,
    UnitTerms,
    begin_term_update,
    compute_reference_term,
    evaluate_group,
    finish_term_update,
)


class HiddenChainKernel(Kernel):
    """An independence proposal from the chain's conditional distribution.

    `log_potentials[t, i, j]` is the log weight of state j at time t after state i. Row t + 1 of
    `log_filter` is the unnormalised log filtering distribution at time t.
    """

    links: UnitTerms
    fallback: ColouredSweepKernel
    log_potentials: Cube
    log_filter: Matrix
    weights: Vector

    def __init__(self, plan: ChainPlan, structure: ModelStructure) -> None:
        length, k = plan.links.members.size, plan.state_count
        self.links = UnitTerms(plan.links, structure.term_count)
        self.fallback = ColouredSweepKernel(plan.colouring, structure)
        self.log_potentials, self.log_filter = np.zeros((length, k, k)), np.zeros((length + 1, k))
        self.log_filter[0, 1:] = -np.inf  # state 0 is a dummy predecessor of time 0
        self.weights, self.evaluation_count = np.zeros(k), k**2 + 1
        self.pack_fields()

    @classmethod
    def build_kernels(cls, structure: ModelStructure, samples: Matrix | None) -> list[Self]:
        """Return a kernel for each of `structure.chain_plans`."""
        return [cls(plan, structure) for plan in structure.chain_plans]

    def create_latent_block(self) -> LatentBlock:
        """Return the conditional distribution of the hidden chain's path, as a `LatentBlock`."""
        return HiddenChainBlock(self)


class HiddenChainBlock(LatentBlock):
    """The conditional distribution of a hidden chain's path. `path` is a buffer."""

    members: Indices
    kernel: HiddenChainKernel
    path: Vector

    def __init__(self, kernel: HiddenChainKernel) -> None:
        self.members, self.kernel = kernel.links.members, kernel
        self.path = np.zeros(self.members.size)
        self.pack_fields()


@HiddenChainBlock.implement
def apply_chain_block(
    block: HiddenChainBlock, state: State, mixture: Mixture, operation: int
) -> float:
    """Apply SCORE or DRAW to the path in PROPOSAL_ROW; return its log probability, or NaN."""
    kernel, values = block.kernel, state.position[PROPOSAL_ROW, state.gradient.shape[1] :]
    for t in range(block.members.size):
        block.path[t] = values[block.members[t]]
    write_model_position(state, PROPOSAL_ROW)
    is_defined = _compute_potentials(kernel, state, mixture, NO_COMPONENT, 1.0)
    for t in range(block.members.size):
        values[block.members[t]] = block.path[t]
    log_normaliser = -np.inf
    if is_defined:
        _filter_forward(kernel)
        for log_weight in kernel.log_filter[-1]:
            log_normaliser = np.logaddexp(log_normaliser, log_weight)
    if not np.isfinite(log_normaliser):
        return np.nan
    if operation == DRAW:
        _sample_backward(kernel, state)
    return _score_path(kernel, state, PROPOSAL_ROW) - log_normaliser


@HiddenChainKernel.implement
def apply_hidden_chain(
    kernel: HiddenChainKernel, state: State, mixture: Mixture, row: int, beta: float
) -> None:
    """Propose a new path for `row`, or apply `kernel.fallback` if a potential is undefined.

    That choice depends only on the other variables, so it preserves reversibility.
    """
    k, expected_logp = begin_term_update(state, mixture, row, beta)
    if not _compute_potentials(kernel, state, mixture, k, beta):
        apply_coloured_sweep(kernel.fallback, state, mixture, row, beta)
        return
    _filter_forward(kernel)
    _sample_backward(kernel, state)
    expected_logp += _score_path(kernel, state, PROPOSAL_ROW) - _score_path(kernel, state, row)
    finish_term_update(state, mixture, row, beta, k, expected_logp)


@jit_helper
def _compute_potentials(
    kernel: HiddenChainKernel, state: State, mixture: Mixture, k: int, beta: float
) -> bool:
    """Write `kernel.log_potentials` at `beta`, and return whether every evaluation succeeded.

    An evaluation with one state at even times and one at odd times gives an entry of every link.
    """
    members, state_count = kernel.links.members, kernel.weights.size
    values = state.position[PROPOSAL_ROW, state.gradient.shape[1] :]
    for pair in range(state_count**2):
        even, odd = divmod(pair, state_count)
        for t in range(members.size):
            values[members[t]] = odd if t % 2 else even
        if evaluate_group(kernel.links, state, ZERO) != 0:
            return False
        for t in range(members.size):
            previous, current = (even, odd) if t % 2 else (odd, even)
            log_potential = beta * kernel.links.changes[t]
            if k != NO_COMPONENT:
                log_potential += compute_reference_term(mixture, k, beta, members[t], 1.0 * current)
            kernel.log_potentials[t, previous, current] = log_potential
    return True


@jit_helper
def _filter_forward(kernel: HiddenChainKernel) -> None:
    """Write `kernel.log_filter` by forward filtering, in log space to prevent underflow."""
    log_potentials, log_filter, k = kernel.log_potentials, kernel.log_filter, kernel.weights.size
    for t in range(len(log_potentials)):
        for j in range(k):
            maximum, argmax, total = -np.inf, 0, 1.0
            for i in range(k):
                if log_filter[t, i] + log_potentials[t, i, j] > maximum:
                    maximum, argmax = log_filter[t, i] + log_potentials[t, i, j], i
            for i in range(k if maximum > -np.inf else 0):
                if i != argmax:
                    total += np.exp(log_filter[t, i] + log_potentials[t, i, j] - maximum)
            log_filter[t + 1, j] = maximum + np.log(total)


@jit_helper
def _sample_backward(kernel: HiddenChainKernel, state: State) -> None:
    """Write a path drawn by backward sampling from `kernel.log_filter` to PROPOSAL_ROW."""
    members, weights, d = kernel.links.members, kernel.weights, state.gradient.shape[1]
    following = 0
    for t in range(members.size - 1, -1, -1):
        maximum = -np.inf
        for i in range(weights.size):
            weights[i] = kernel.log_filter[t + 1, i]
            if t + 1 < members.size:
                weights[i] += kernel.log_potentials[t + 1, i, following]
            maximum = max(maximum, weights[i])
        for i in range(weights.size):
            weights[i] = 1.0 if weights[i] == maximum else np.exp(weights[i] - maximum)
        following = draw_index(state, weights)
        state.position[PROPOSAL_ROW, d + members[t]] = following


@jit_helper
def _score_path(kernel: HiddenChainKernel, state: State, row: int) -> float:
    """Return the sum of the log potentials along the path in `row`."""
    members, d, previous, total = kernel.links.members, state.gradient.shape[1], 0, 0.0
    for t in range(members.size):
        current = int(state.position[row, d + members[t]])
        total += kernel.log_potentials[t, previous, current]
        previous = current
    return total
