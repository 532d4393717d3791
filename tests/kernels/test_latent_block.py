"""The hidden chain's conditional distribution, and the jumps that use it, against enumeration."""

import numpy as np
import pytest
from scipy import special

from pymc_vb.adaptation.context import build_all_kernels
from pymc_vb.core.config import SamplerConfig
from pymc_vb.core.jumps import apply_jump
from pymc_vb.core.latent_block import DRAW, SCORE, apply_latent_block
from pymc_vb.core.state import TARGET_ROW
from tests.kernels import enumerable
from tests.kernels.enumerable import MAX_Z_SCORE, compute_balance_z_score


def prepare_block(add_variables, seed):
    context, mixture, starts = enumerable.prepare_case(add_variables, seed, 1.0)
    context.state.set_config(SamplerConfig(build_all_kernels(context.structure, None)))
    assert context.state.is_latent.any()
    return context.state, mixture, starts


@pytest.mark.parametrize("seed", range(2))
def test_block_scores_and_draws_the_exact_conditional(seed):
    state, mixture, _ = prepare_block(enumerable.add_hidden_chain, seed)
    states = enumerable.compile_model(enumerable.add_hidden_chain)[2]
    is_selected = states[:, 0] == enumerable.GRID[45]
    logps = enumerable.enumerate_model(enumerable.add_hidden_chain, seed)[1][is_selected]
    states, expected = states[is_selected], special.log_softmax(logps)
    for position, log_probability in zip(states, expected, strict=True):
        state.set_position(TARGET_ROW, position)
        score = apply_latent_block(state, mixture, TARGET_ROW, SCORE)
        np.testing.assert_allclose(score, log_probability, atol=1e-8)

    counts, draw_count = np.zeros(len(states)), 20_000
    for _ in range(draw_count):
        score = apply_latent_block(state, mixture, TARGET_ROW, DRAW)
        index = (states == state.position[TARGET_ROW]).all(1).argmax()
        counts[index] += 1
        assert abs(score - expected[index]) < 1e-8
    mean_counts = draw_count * np.exp(expected)
    assert (np.abs(counts - mean_counts) < MAX_Z_SCORE * np.sqrt(mean_counts + 1)).all()


@pytest.mark.parametrize("add_variables", [enumerable.add_hidden_chain, enumerable.add_occupancy])
@pytest.mark.parametrize("is_broken", [False, True])
def test_jumps_with_a_block_satisfy_detailed_balance(add_variables, is_broken):
    state, mixture, starts = prepare_block(add_variables, 0)
    mixture.log_volume[0] += 1.5 * is_broken
    ends = np.empty_like(starts)
    for start, end in zip(starts, ends, strict=True):
        state.set_position(TARGET_ROW, start)
        apply_jump(state, mixture, TARGET_ROW, 1.0, 0, 2)
        end[:] = state.position[TARGET_ROW]
    assert (compute_balance_z_score(starts, ends) > MAX_Z_SCORE) == is_broken
