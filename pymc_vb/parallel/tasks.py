"""Seeded search tasks, whose results do not depend on the process that runs them."""

import pickle
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.core.config import SamplerConfig
from pymc_vb.core.progress import Progress, TaskCount

_SEARCH_STREAM = 2**31  # a spawn key that no chain's generator has
_DEFAULT_PART_COUNT = 8  # tasks per round, for load balancing across workers

#: Held by each task on a Dask worker, since PyTensor's configuration and the BLAS thread limit are
#: process-wide, and concurrent threads would restore each other's temporary values.
worker_lock = threading.Lock()


class Task(NamedTuple):
    """A call `function(context, *arguments)`, with the context's seed and configuration."""

    function: Callable[..., Progress[Any]]
    arguments: tuple[Any, ...]
    seed: np.random.SeedSequence
    config: SamplerConfig

    def run_task(self, context: WarmupContext) -> Progress[bytes]:
        """Run `function` in `context`, and return the pickled result and evaluation count."""
        _reset_context(context, self.seed, self.config)
        context.state.angle_centres[:] = np.nan
        initial_evals = context.evals
        result = yield from self.function(context, *self.arguments)
        context.state.angle_centres[:] = np.nan
        return pickle.dumps((result, context.evals - initial_evals))


def _reset_context(
    context: WarmupContext, seed: np.random.SeedSequence, config: SamplerConfig
) -> None:
    """Set `seed` and `config` on `context`, with any components in their sorted order."""
    context.reset_seed(seed)
    if context.state.config is not config or config.sorting:
        context.state.set_config(config)


class Executor(Protocol):
    """Runs tasks, in this process or in others."""

    def run_tasks(self, context: WarmupContext, tasks: Mapping[str, Task]) -> Progress[list[bytes]]:
        """Return the results of the named `tasks`, in order."""


class SerialExecutor:
    """Runs every task in this process."""

    def run_tasks(self, context: WarmupContext, tasks: Mapping[str, Task]) -> Progress[list[bytes]]:
        """Return the results of the named `tasks`, in order."""
        results = []
        for task in tasks.values():
            results.append((yield from task.run_task(context)))
            yield TaskCount(len(results), len(tasks))
        return results


class TaskRunner:
    """Numbers and seeds a search's tasks, runs them under `config`, and counts their `evals`.

    `part_count` is the maximum number of tasks into which a round of work is split.
    """

    def __init__(
        self,
        context: WarmupContext,
        executor: Executor,
        entropy: Any,
        part_count: int | None = None,
    ) -> None:
        self._context, self._executor, self._entropy = context, executor, entropy
        self.config, self.part_count = context.initial_config, part_count or _DEFAULT_PART_COUNT
        self._seed_count = self.evals = 0

    def _create_seed(self) -> np.random.SeedSequence:
        self._seed_count += 1
        return np.random.SeedSequence(self._entropy, spawn_key=(_SEARCH_STREAM, self._seed_count))

    def run_jobs[T](
        self, function: Callable[..., Progress[T]], jobs: Sequence[tuple[Any, ...]]
    ) -> Progress[list[T]]:
        """Return `function(context, *job)` for each of `jobs`, then synchronise the context."""
        seeded = [Task(function, job, self._create_seed(), self.config) for job in jobs]
        tasks = {str(task.seed.spawn_key[-1]): task for task in seeded}
        pickled = yield from self._executor.run_tasks(self._context, tasks)
        results = list(map(pickle.loads, pickled))
        self.evals += sum(evals for _, evals in results)
        self.synchronise_context()
        return [result for result, _ in results]

    def synchronise_context(self) -> None:
        """Reset the context's seed and configuration, so that they are equal in every process."""
        _reset_context(self._context, self._create_seed(), self.config)
