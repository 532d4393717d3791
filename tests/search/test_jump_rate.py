"""The choice between jumps and a ladder, for two modes whose components fit them poorly."""

from dataclasses import replace

import numpy as np
import pytest

from pymc_vb.core.metric import Metric
from pymc_vb.core.progress import run_to_completion
from pymc_vb.parallel.tasks import SerialExecutor, TaskRunner
from pymc_vb.search.mode import Mode
from pymc_vb.search.result import ModeSearchResult
from pymc_vb.warmup.global_moves import choose_global_moves, update_jump_rate
from pymc_vb.warmup.ladder import build_jump_schedule, get_weighted_components
from tests.search.test_search_stages import (
    DIMENSION,
    SCALES,
    SEPARATION,
    compute_gumbel_logp,
    draw_position,
    make_context,
)


@pytest.mark.parametrize(("width_ratio", "expected_rate"), [(1.0, 0.5), (2.0, 0.0)])
def test_ladder_is_used_only_if_jumps_are_rejected(width_ratio, expected_rate):
    """Half of the jumps choose the other mode. With equal widths, half of those are exact maps."""
    context, modes = make_context(compute_gumbel_logp, DIMENSION, 0), []
    for label, width in enumerate([1.0, width_ratio]):
        draws = np.array([draw_position(context, label) for _ in range(40)])
        centre = SCALES * SEPARATION * label * (np.arange(DIMENSION) == DIMENSION - 1)
        component = context.create_component(centre, Metric(width * SCALES))
        modes.append(Mode(replace(component, step=0.1), draws, np.zeros(40), label=label))
    result = ModeSearchResult(modes, draws, np.zeros(0), context.initial_config, [50, 50], 100)
    run_to_completion(update_jump_rate(context, TaskRunner(context, SerialExecutor(), 0), result))
    assert result.jump_rate == pytest.approx(expected_rate, abs=4.5 * np.sqrt(0.375 / 500))

    context.state.set_angle_centres(result.angle_centres, draws[0])
    schedule = build_jump_schedule(context, get_weighted_components(result))
    schedule = run_to_completion(choose_global_moves(context, result, schedule))
    assert (schedule.ladder.beta.size == 1) == (expected_rate > 0)
