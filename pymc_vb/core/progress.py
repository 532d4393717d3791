"""Warm-up runs as generators, so that PyMC can interleave it with its tuning draws.

An algorithm yields None after each unit of work, and does not track overall progress. The
functions that sequence warm-up also yield a `StageStart` as each stage begins. A search
yields a `RoundStart`, and an executor a `TaskCount`, which only update the displayed counts.
"""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

_LINEAR_FRACTION = 0.9  # of a stage's interval, that its expected steps cover


class Stage(Enum):
    """A stage of warm-up, with the interval of the tuning draws in which it runs."""

    FIT = 0.0, 0.2
    SEARCH = 0.2, 0.55
    CHAIN_SEARCH = 0.55, 0.6
    CONDITIONAL_FIT = 0.0, 0.42
    CONDITIONAL_SEARCH = 0.42, 0.6
    LADDER = 0.6, 0.8
    PILOT = 0.8, 1.0
    METROPOLIS = 0.0, 1.0


class StageStart(NamedTuple):
    """The start of `stage`, which is expected to yield about `step_count` times."""

    stage: Stage
    step_count: float


class RoundStart(NamedTuple):
    """A progress event: `start_count` starts are complete, and the next round has `round_size`."""

    start_count: int
    round_size: int
    min_start_count: int
    mode_count: int


class TaskCount(NamedTuple):
    """A progress event: `finished` of the `total` current tasks are complete, in all processes."""

    finished: int
    total: int


type Progress[T] = Generator[StageStart | RoundStart | TaskCount | None, None, T]


@dataclass
class WarmupStatus:
    """The current `stage` of warm-up, with the start and mode counts of its search."""

    stage: Stage = Stage.FIT
    start_count: int = 0
    min_start_count: int = 0
    mode_count: int = 0


def track_progress(warmup: Progress[None], status: WarmupStatus) -> Iterator[float]:
    """Run `warmup`, updating `status`, and yield the completed fraction after each step."""
    start, end, step_count, step, fraction = 0.0, 0.0, 1.0, 0, 0.0
    search = RoundStart(0, 0, 0, 0)
    for event in warmup:
        if isinstance(event, RoundStart):
            search = event
            status.start_count, _, status.min_start_count, status.mode_count = search
            continue
        if isinstance(event, TaskCount):
            done = search.start_count + search.round_size * event.finished // event.total
            status.start_count = max(status.start_count, done)
            continue
        step += 1
        if event:
            status.stage = event.stage
            (start, end), step_count, step = event.stage.value, max(event.step_count, 1), 0
        ratio = step / step_count
        completed = _LINEAR_FRACTION * ratio if ratio < 1 else 1 - (1 - _LINEAR_FRACTION) / ratio
        fraction = max(fraction, start + (end - start) * completed)
        yield fraction


def run_to_completion[T](stage: Progress[T]) -> T:
    """Run `stage` without interruption, and return its result."""
    try:
        while True:
            next(stage)
    except StopIteration as stop:
        return stop.value
