"""Direct moves between modes: affine jumps, reflections and relabellings."""

import numpy as np

from pymc_vb.core.compiled import Matrix, jit_function
from pymc_vb.core.components import Mixture, whiten_row, write_displacement
from pymc_vb.core.histograms import compute_histogram_logp
from pymc_vb.core.latent_block import DRAW, SCORE, apply_latent_block
from pymc_vb.core.metric import INVERSE_ROOT
from pymc_vb.core.mixture import (
    compute_log_responsibility,
    compute_tempered_logp,
    draw_component,
    draw_index,
    draw_swept_value,
)
from pymc_vb.core.state import (
    JUMP_ACCEPTANCE_SUM,
    JUMP_COUNT,
    PROPOSAL_ROW,
    TARGET_ROW,
    WHITENED_VECTOR,
    State,
    apply_metropolis_test,
    compute_acceptance,
    copy_row,
    evaluate_row,
    shuffle_order,
)


@jit_function
def apply_jump(
    state: State, mixture: Mixture, row: int, beta: float, first: int, last: int
) -> None:
    """Propose the image of `row` under the affine map to another component.

    At β = 1, half of the jumps draw the latent block from its conditional distribution.
    """
    k, initial = draw_component(state, mixture, row, first, last)
    j = first + draw_index(state, mixture.weight[first:last])
    if j == k:
        return
    redraws_block = len(state.latent_table) > 0 and beta == 1 and state.rng.random() < 0.5
    if redraws_block:
        initial -= apply_latent_block(state, mixture, row, SCORE)
    whitened = state.work[WHITENED_VECTOR]
    whiten_row(state, mixture, k, row, INVERSE_ROOT, whitened)
    if state.rng.random() < 0.5:  # modes related by a sign change need the negated map
        for i in range(whitened.size):
            whitened[i] = -whitened[i]
    copy_row(state, row, PROPOSAL_ROW)
    write_displacement(state, mixture, j, mixture.centre[j], whitened, PROPOSAL_ROW)
    initial += compute_tempered_logp(state, mixture, row, beta)
    # A redraw of all swept coordinates has low acceptance, so half of the jumps redraw only those
    # whose interquartile ranges in the two components are disjoint.
    d, quartiles = whitened.size, mixture.quartiles
    redraws_all = quartiles.shape[1] > 0 and state.rng.random() < 0.5
    for i in range(quartiles.shape[1]):
        if redraws_block and state.is_latent[i]:
            continue
        is_below = quartiles[k, i, 1] <= quartiles[j, i, 0]
        if redraws_all or is_below or quartiles[j, i, 1] <= quartiles[k, i, 0]:
            state.position[PROPOSAL_ROW, d + i] = value = draw_swept_value(state, mixture, j, i)
            initial += compute_histogram_logp(mixture.edges[j], mixture.probability[j], i, value)
            value = state.position[row, d + i]
            initial -= compute_histogram_logp(mixture.edges[k], mixture.probability[k], i, value)
    if redraws_block:
        initial += apply_latent_block(state, mixture, PROPOSAL_ROW, DRAW)
    else:
        evaluate_row(state, PROPOSAL_ROW)
    final = compute_log_responsibility(state, mixture, PROPOSAL_ROW, j, first, last)
    final += compute_tempered_logp(state, mixture, PROPOSAL_ROW, beta)
    log_ratio = final - initial + mixture.log_volume[j] - mixture.log_volume[k]
    log_ratio += np.log(mixture.weight[k] / mixture.weight[j])
    apply_metropolis_test(state, row, log_ratio)
    if row == TARGET_ROW:
        state.counters[JUMP_COUNT] += 1
        state.counters[JUMP_ACCEPTANCE_SUM] += compute_acceptance(log_ratio)


@jit_function
def apply_reflection(state: State, symmetries: Matrix) -> None:
    """Propose a signed permutation of TARGET_ROW from `symmetries`, a set closed under inverse."""
    symmetry, position = symmetries[int(state.rng.random() * len(symmetries))], state.position
    if state.rng.random() < 0.5:  # a holding probability prevents a period-2 chain
        return
    copy_row(state, TARGET_ROW, PROPOSAL_ROW)
    for i in range(symmetry.size):
        source = int(abs(symmetry[i])) - 1
        position[PROPOSAL_ROW, i] = np.sign(symmetry[i]) * position[TARGET_ROW, source]
    log_ratio = evaluate_row(state, PROPOSAL_ROW) - state.logp[TARGET_ROW]
    apply_metropolis_test(state, TARGET_ROW, log_ratio)


@jit_function
def apply_relabelling(state: State) -> None:
    """Propose a uniformly random order of the sorted components of TARGET_ROW."""
    copy_row(state, TARGET_ROW, PROPOSAL_ROW)
    shuffle_order(state, PROPOSAL_ROW)
    log_ratio = evaluate_row(state, PROPOSAL_ROW) - state.logp[TARGET_ROW]
    apply_metropolis_test(state, TARGET_ROW, log_ratio)
