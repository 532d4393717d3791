"""Pilot runs of the final schedule, which tune its step sizes and choose its thinning."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.adaptation.thinning import (
    choose_transition_count,
    estimate_max_autocorrelation,
    select_monitored_columns,
)
from pymc_vb.core.compiled import Matrix, Vector
from pymc_vb.core.progress import Progress, Stage, StageStart
from pymc_vb.core.schedule import Schedule
from pymc_vb.core.state import TARGET_ROW
from pymc_vb.core.tempering import ROUND_TRIP_COUNT, Ladder
from pymc_vb.parallel.tasks import TaskRunner
from pymc_vb.search.result import ModeSearchResult
from pymc_vb.warmup.ladder import build_jump_schedule, get_weighted_components

TYPICAL_CHAIN_COUNT = 4  # chains that are assumed to share the cost of the search
_BASE_ROW_COUNT = 80  # rows in a pilot of an expensive model
_COORDINATES_PER_ROW = 6  # extra rows, to distinguish the slowest of many coordinates from noise
_EXPENSIVE_COST = 100.0  # microseconds per transition, below which a pilot gets more rows
_MIN_ROW_COUNT = 4  # after scaling by the effort, so that a correlation exists
_MAX_ROW_COUNT = 600  # before that scaling; more rows would not change the thinning
_SLOW_CORRELATION = 0.8  # between rows; above it the pilot may have missed the slowest direction
_STRIDE_GROWTH = 4  # factor on the transitions between rows when the pilot is repeated
_REPEAT_BUDGET = 3e5  # microseconds for all repeats
_MAX_CONDITIONAL_CORRELATION = 0.5  # upper limit if other steps add autocorrelation
_TRANSITION_COST = 0.3  # microseconds of overhead in a transition
_SCORE_COST_FRACTION = 1 / 3  # of a leapfrog step's arithmetic, to score one component
_SEPARATION_DRAW_COUNT = 5  # draws that decorrelate chains that start from the same pilot


class _Pilot(NamedTuple):
    """A pilot's monitored `draws`, its evaluation count `evals`, and its final `step_sizes`."""

    draws: Matrix
    evals: int
    step_sizes: Vector


def run_pilot(
    context: WarmupContext, schedule: Schedule, search_cost: float, shared_transitions: int = 0
) -> Progress[None]:
    """Tune `schedule` and set its `transitions`, or use `shared_transitions` if it is nonzero."""
    if shared_transitions:
        schedule.transitions = shared_transitions
        yield StageStart(Stage.PILOT, _SEPARATION_DRAW_COUNT)
        for _ in range(_SEPARATION_DRAW_COUNT):
            schedule.advance_draw(context.state)
            yield None
        return

    def run_pilots(stride: int) -> Progress[list[_Pilot]]:
        return [(yield from _sample_pilot(context, schedule, stride, 1))]

    yield StageStart(Stage.PILOT, _count_rows(context, schedule, 1))
    cost = context.evals * _get_eval_costs(context, schedule).max()
    cost += search_cost / TYPICAL_CHAIN_COUNT
    schedule.transitions = yield from _choose_thinning(context, schedule, run_pilots, cost)
    ladder = schedule.ladder
    if context.is_conditioned:
        context.replica_count = 1
        if ladder.beta.size > 1:
            components = [range(ladder.first[0], ladder.last[0])]
            schedule.target_rung = Ladder(np.ones(1), components, int(ladder.jumps[0]))


def run_shared_pilot(
    context: WarmupContext, tasks: TaskRunner, result: ModeSearchResult
) -> Progress[None]:
    """Set the step sizes and `transitions` of `result`, for all chains, from pooled pilots.

    Pooling detects longer autocorrelation times. Equal `transitions` are efficient: the maximum
    over chains sets the run time and the minimum limits the effective sample size.
    """

    def run_pilots(stride: int) -> Progress[list[_Pilot]]:
        pilots = yield from tasks.run_jobs(
            _sample_jump_pilot, [(result, stride)] * TYPICAL_CHAIN_COUNT
        )
        step_sizes = np.exp(np.log([pilot.step_sizes for pilot in pilots]).mean(0))
        for mode, step_size in zip(result.modes, step_sizes.tolist(), strict=True):
            if mode.component.gain:
                mode.component = replace(mode.component, step=step_size)
        return pilots

    tasks.config, cost = result.config, result.cost / TYPICAL_CHAIN_COUNT
    schedule = build_jump_schedule(context, get_weighted_components(result))
    result.transitions = yield from _choose_thinning(context, schedule, run_pilots, cost)


def _sample_jump_pilot(
    context: WarmupContext, result: ModeSearchResult, stride: int
) -> Progress[_Pilot]:
    context.state.set_angle_centres(result.angle_centres, result.draw_position(context.rng))
    schedule = build_jump_schedule(context, get_weighted_components(result))
    return (yield from _sample_pilot(context, schedule, stride, TYPICAL_CHAIN_COUNT))


def _get_eval_costs(context: WarmupContext, schedule: Schedule) -> Vector:
    return np.array([context.estimate_eval_cost(each) for each in schedule.mixture.components])


def _count_rows(context: WarmupContext, schedule: Schedule, pilot_count: int) -> int:
    """Return the number of rows in each of `pilot_count` pooled pilots."""
    column_count = select_monitored_columns(
        context.prior.origin.size, context.structure.shapes
    ).size
    cost = _get_eval_costs(context, schedule).max() * (1 + context.kernel_evals)
    min_count = _BASE_ROW_COUNT + column_count / _COORDINATES_PER_ROW / pilot_count
    count = np.clip(_BASE_ROW_COUNT * (_EXPENSIVE_COST / cost) ** 0.5, min_count, _MAX_ROW_COUNT)
    return max(int(count * context.effort * (1 + (schedule.ladder.beta.size > 1))), _MIN_ROW_COUNT)


def _sample_pilot(
    context: WarmupContext, schedule: Schedule, stride: int, pilot_count: int
) -> Progress[_Pilot]:
    """Return one of `pilot_count` pilot runs of `schedule`, with `stride` transitions per row."""
    state, initial_evals = context.state, context.evals
    adapter = context.create_adapter(schedule.mixture)
    columns = select_monitored_columns(state.position.shape[1], context.structure.shapes)
    draws = np.empty((_count_rows(context, schedule, pilot_count), columns.size))
    for draw in draws:
        schedule.apply_transitions(state, stride)
        adapter.update()
        draw[:] = state.position[TARGET_ROW, columns]
        yield None
    return _Pilot(draws, context.evals - initial_evals, schedule.mixture.step)


def _choose_thinning(
    context: WarmupContext,
    schedule: Schedule,
    run_pilots: Callable[[int], Progress[list[_Pilot]]],
    warmup_cost: float,
) -> Progress[int]:
    """Return the transitions per draw, from `run_pilots` and `warmup_cost` in microseconds."""
    ladder, costs = schedule.ladder, _get_eval_costs(context, schedule)
    stride, transition_count, evals, is_tempered = 1, 0, 0.0, ladder.beta.size > 1
    while True:
        pilots = yield from run_pilots(stride)
        correlation = estimate_max_autocorrelation(np.array([pilot.draws for pilot in pilots]))
        transition_count += len(pilots[0].draws) * stride
        evals += sum(pilot.evals for pilot in pilots) / len(pilots)
        is_expensive = (1 + _STRIDE_GROWTH) * evals * costs.max() > _REPEAT_BUDGET
        if correlation < _SLOW_CORRELATION or is_expensive or is_tempered or context.is_conditioned:
            break
        stride *= _STRIDE_GROWTH
    correlation **= 1 / stride
    if context.is_conditioned:
        correlation = min(correlation, _MAX_CONDITIONAL_CORRELATION)
    elif is_tempered:
        correlation = max(correlation, 1 - (ladder.counts[ROUND_TRIP_COUNT] + 1) / transition_count)
    # A move among several components scores all of them at both endpoints.
    score_count = int(2 * (ladder.jumps + 1) @ (ladder.last - ladder.first - 1))
    cost = evals / transition_count * costs.max() + _TRANSITION_COST
    cost += score_count * (costs.mean() - context.target.cost) * _SCORE_COST_FRACTION
    transitions = choose_transition_count(correlation, cost, warmup_cost + evals * costs.max())
    return context.settings.transitions or transitions
