"""Distributing the search and the chains over a Dask cluster."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import cloudpickle
import numpy as np
import pymc as pm
import xarray as xr
from pymc.stats.convergence import log_warnings, run_convergence_checks

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.core.arguments import check_count
from pymc_vb.core.progress import Progress, run_to_completion
from pymc_vb.parallel.tasks import Task, worker_lock
from pymc_vb.steps.pymc_internals import assign_step_methods, list_steps
from pymc_vb.steps.tahmc import TAHMC

_STEP_CACHE_SIZE = 2  # jobs in each worker process, so that two concurrent runs are cached
_LOCAL_OPTIONS = ("cores", "trace", "callback", "return_inferencedata", "progressbar", "mp_ctx")


def sample_distributed(
    client: Any,
    draws: int = 1000,
    *,
    tune: int | None = None,
    chains: int = 4,
    searches: int | None = None,
    step: Any = None,
    initvals: Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None = None,
    random_seed: Any = None,
    compute_convergence_checks: bool = True,
    model: pm.Model | None = None,
    **kwargs: Any,
) -> xr.DataTree:
    """Sample as `pm.sample` does, with each part of the search and each chain as a Dask task.

    The mode search is the same as in `pm.sample`. Each task has its own seed, so the draws do not
    depend on the number of workers, and Dask can rerun the tasks of a failed worker.

    Parameters
    ----------
    client : distributed.Client
        Its workers need this package, and the same versions of PyMC and PyTensor. Each worker
        process runs one task at a time, so use `threads_per_worker=1`.
    draws, tune, chains, initvals, random_seed, compute_convergence_checks, model
        As for `pm.sample`.
    searches : int, optional
        The maximum number of tasks that a round of the search is split into. By default 8.
    step : step method or list of them, optional
        By default ``TAHMC()``. The search is distributed only if one TAHMC updates all variables.
    **kwargs
        Passed to `pm.sample` for each chain.

    Returns
    -------
    DataTree
        The same groups that `pm.sample` returns.
    """
    check_count("chains", chains)
    check_count("searches", searches)
    if unsupported := [name for name in _LOCAL_OPTIONS if name in kwargs]:
        raise TypeError(f"{', '.join(unsupported)} applies to one machine only. Leave it out.")
    starts = [initvals] * chains if initvals is None or isinstance(initvals, Mapping) else initvals
    if len(starts) != chains:
        raise ValueError(f"initvals has {len(starts)} entries for {chains} chains. Give one each.")
    model = pm.modelcontext(model)
    step = TAHMC(model=model) if step is None else step
    assign_step_methods(model, step)  # binds steps that were built with no model
    rng = np.random.default_rng(random_seed)
    for method in _find_tahmc_steps(step):
        method.set_run_size(chains, draws, tune)
        rng = method.restore_generator(rng)
    # Each task unpickles its own copy. The task graph stores the bytes, so Dask can recompute them.
    job = client.submit(bytes, cloudpickle.dumps((model, step, starts, kwargs)), pure=False)
    search_rng, chain_rng = rng.spawn(2)

    search_result = None
    tune_count = getattr(step, "default_tune_steps", 0) if tune is None else tune
    if isinstance(step, TAHMC) and step.can_share_search(tune_count):
        step.density.reload_data()
        entropy = search_rng.integers(2**62).item()
        executor = _DaskExecutor(client, job, tune_count)
        with step.limit_threads(), np.errstate(all="ignore"):
            context = step.create_context(tune_count)
            search = step.run_search(context, tune_count, entropy, executor, searches)
            search_result = client.submit(bytes, run_to_completion(search), pure=False)
    seeds = chain_rng.integers(2**62, size=chains).tolist()
    options = {"job": job, "search_result": search_result, "draws": draws, "tune": tune}
    runs = client.map(_sample_chain, range(chains), seeds, **options)
    result = _concatenate_runs(client.gather(runs))
    if compute_convergence_checks:
        log_warnings(run_convergence_checks(result, model))
    return result


def _find_tahmc_steps(step: Any) -> list[TAHMC]:
    return [method for method in list_steps(step) if isinstance(method, TAHMC)]


class _DaskExecutor:
    """Runs the search's tasks on Dask's workers."""

    def __init__(self, client: Any, job: Any, tune: int) -> None:
        self._client, self._job, self._tune = client, job, tune

    def run_tasks(self, context: WarmupContext, tasks: Mapping[str, Task]) -> Progress[list[bytes]]:
        yield None
        pickled = [cloudpickle.dumps(task) for task in tasks.values()]
        futures = self._client.map(
            _run_search_task, pickled, job=self._job, tune=self._tune, pure=False
        )
        return self._client.gather(futures)


def _run_search_task(task: bytes, job: bytes, tune: int) -> bytes:
    with worker_lock:
        step = _load_step(job)
        with step.limit_threads(), np.errstate(all="ignore"):
            context = step.create_context(tune).clone_context()
            return run_to_completion(cloudpickle.loads(task).run_task(context))


@lru_cache(maxsize=_STEP_CACHE_SIZE)
def _load_step(job: bytes) -> TAHMC:
    """Return the step in `job`, with its density compiled."""
    step = cloudpickle.loads(job)[1]
    step.density.reload_data()
    return step


def _sample_chain(
    index: int, seed: int, job: bytes, search_result: bytes | None, draws: int, tune: int | None
) -> xr.DataTree:
    with worker_lock:
        model, step, starts, kwargs = cloudpickle.loads(job)
        for method in _find_tahmc_steps(step):
            method.search_result, method.is_preconfigured = search_result, True
        with model:
            return pm.sample(
                draws, tune=tune, step=step, chains=1, cores=1, initvals=starts[index],
                random_seed=seed, progressbar=False, compute_convergence_checks=False, **kwargs,
            )  # fmt: skip


def _concatenate_runs(runs: list[xr.DataTree]) -> xr.DataTree:
    groups = {}
    for name, group in runs[0].children.items():
        groups[name] = group.to_dataset()
        if "chain" in group.dims:
            joined = xr.concat([run[name].to_dataset() for run in runs], "chain", data_vars="all")
            groups[name] = joined.assign_coords(chain=np.arange(len(runs)))
    return xr.DataTree.from_dict(groups)
