"""Fitting one model to each of many data sets."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from contextlib import closing, nullcontext, suppress
from inspect import signature
from os import PathLike
from typing import Any

import cloudpickle
import numba
import numpy as np
import pymc as pm
import xarray as xr

from pymc_vb.batch import executors
from pymc_vb.batch.directory import BatchDirectory, format_name, hash_name
from pymc_vb.batch.fitter import Dataset, FitResult, FitTask, Fitter
from pymc_vb.batch.progress import BatchProgress
from pymc_vb.batch.result import FAILED, Batch, FitSummary, load_run
from pymc_vb.core.arguments import check_count
from pymc_vb.density.digest import hash_value
from pymc_vb.steps.live_display import show_live_table
from pymc_vb.steps.pymc_internals import get_multiprocessing_context
from pymc_vb.steps.tahmc import TAHMC
from pymc_vb.storage.stored_run import logger, require_model
from pymc_vb.storage.warm_start import convert_to_tree

_RESERVED_OPTIONS = ("trace", "return_inferencedata", "nuts_sampler")
_MAX_COMPILE_ATTEMPTS = 3  # data sets, after which compilation uses the model's original data
_INTERRUPTED = FitSummary(FAILED, reason="The batch was interrupted before this fit finished.")


def sample_batch(
    datasets: Mapping[Any, Dataset],
    model: pm.Model | None = None,
    *,
    cores: int | None = None,
    client: Any = None,
    warm_start: Any = None,
    directory: str | PathLike[str] | None = None,
    draws: int = 1000,
    chains: int = 4,
    step: Any = None,
    random_seed: Any = None,
    progressbar: bool = True,
    quiet: bool = False,
    mp_ctx: Any = None,
    **kwargs: Any,
) -> Batch:
    """Fit `model` to each entry of `datasets`, and diagnose each run.

    The model is compiled once for each shape of data. A fit's draws depend on its data, its name
    and the seed, and not on the other fits or the workers. Failures are isolated per fit, and
    Ctrl-C returns the finished fits.

    Parameters
    ----------
    datasets : mapping
        For each name, the dict that ``pm.set_data`` takes. Its key ``"coords"`` may hold that
        function's ``coords``. Omitted data keep the model's values.
    model : Model, optional
        By default the model in context. Its data are restored afterwards.
    cores : int, optional
        The number of fits to run at once, each in one process. By default, one for each CPU.
    client : distributed.Client, optional
        A Dask cluster to use in place of `cores`. Each worker process runs one fit at a time.
    warm_start : Batch, mapping, path or DataTree, optional
        Earlier runs by name, or the `directory` of an earlier batch, or one run for every fit.
        A name with no earlier run has no warm start.
    directory : path, optional
        The output directory, in which each finished run is saved instead of kept in memory. A
        second call fits only the missing names, and raises if a saved fit has other inputs.
    draws, chains, step, random_seed, progressbar, quiet, mp_ctx, **kwargs
        As for ``pm.sample``, but by default with 4 chains and ``step=TAHMC()``.

    Returns
    -------
    Batch
        A mapping from each name to its run, with a ``table`` of verdicts and the ``failures``.
    """
    model = require_model(model, "sample_batch")
    options = {"draws": draws, "chains": chains, "compute_convergence_checks": False} | kwargs
    _check_options(options, model, cores, client)
    _check_names(datasets)
    step = TAHMC(model=model) if step is None else step
    fitter = Fitter(model, step, options, should_serialise=directory is not None)
    if any(method.has_checkpoint for method in fitter.tahmc_steps):
        raise ValueError("A step's checkpoint holds one fit. Give sample_batch directory= instead.")
    if warm_start is not None and not fitter.tahmc_steps:
        raise ValueError("warm_start needs a TAHMC step. Leave out either step or warm_start.")
    entropy = int(np.random.default_rng(random_seed).integers(2**62))
    job = _BatchJob(datasets, fitter, entropy, _create_warm_start_lookup(warm_start, datasets))
    context = get_multiprocessing_context(mp_ctx)
    try:
        job.check_datasets()
        if directory is not None:
            steps = [(type(each).__name__, getattr(each, "settings", 0)) for each in fitter.steps]
            seed = None if random_seed is None else entropy
            job.open_directory(BatchDirectory(directory), hash_value([options, steps, seed]))
        cpu_count = numba.config.NUMBA_DEFAULT_NUM_THREADS  # the CPUs that this process may use
        worker_count = executors.count_workers(client) if client else cores or cpu_count
        job.run_pending_fits(worker_count, client, context, bool(progressbar) and not quiet)
    finally:
        fitter.set_dataset({})
    batch = Batch({name: job.summaries.get(name, _INTERRUPTED) for name in datasets}, job.runs)
    if batch.failures and not quiet:
        name, reason = next(iter(batch.failures.items()))
        logger.warning(
            f"{len(batch.failures):,} of {len(datasets):,} fits failed, as the result's `failures` "
            f"lists. The first is {name!r}. {reason}"
        )
    return batch


class _BatchJob:
    """Creates the task of each fit, and collects the `summaries` and `runs`."""

    def __init__(
        self,
        datasets: Mapping[Any, Dataset],
        fitter: Fitter,
        entropy: int,
        get_warm_start: Callable[[Hashable], Any],
    ) -> None:
        self._datasets, self._fitter, self._entropy = datasets, fitter, entropy
        self._get_warm_start = get_warm_start
        self._directory: BatchDirectory | None = None
        self.summaries: dict[Hashable, FitSummary] = {}
        self.runs: dict[Hashable, Any] = {}

    def check_datasets(self) -> None:
        """Raise the first data set's error if every data set is invalid."""
        errors = []
        for name in self._datasets:
            try:
                return self._fitter.check_dataset(self._datasets[name])
            except Exception as error:
                errors.append(error)
        raise errors[0]

    def open_directory(self, directory: BatchDirectory, options_digest: str) -> None:
        """Register the fits saved in `directory`, and raise if a saved digest does not match."""
        directory.create_directory()
        self._directory, self._options_digest = directory, options_digest
        for name in self._datasets:
            if not (record := directory.read_record(name)):
                continue
            self._fitter.set_dataset(self._datasets[name])
            self.summaries[name], saved_digests = record
            self.runs[name] = directory.get_run_path(name)
            for inputs, digest in self._get_digests(self._fitter.compute_digest()).items():
                if saved_digests[inputs] != digest:
                    raise ValueError(
                        f"The saved fit {name!r} differs from this call in its {inputs}. Give a "
                        f"new directory, or delete {self.runs[name]} to fit it again."
                    )

    def _get_digests(self, model_digest: str) -> dict[str, str]:
        return {"model or data": model_digest, "options or seed": self._options_digest}

    def run_pending_fits(
        self, worker_count: int, client: Any, context: Any, is_shown: bool
    ) -> None:
        """Run the fits that have no summary, until they finish or Ctrl-C is pressed."""
        pending = [name for name in self._datasets if name not in self.summaries]
        fitter, tasks = self._fitter, self._generate_tasks(pending)
        if client:
            results = executors.run_on_cluster(fitter, tasks, client)
        elif min(worker_count, len(pending)) > 1:
            results = executors.run_in_processes(fitter, tasks, worker_count, context)
        else:
            results = executors.run_serially(fitter, tasks)
        progress = BatchProgress(len(self._datasets), self.summaries.values(), worker_count)
        self._progress = progress
        display = show_live_table(progress.render_table) if is_shown else nullcontext()
        with display, closing(results):
            try:
                if pending:
                    self._compile_steps(pending)
                    progress.stage = "fitting"
                    for name, result in results:
                        self._record_result(name, result)
                progress.stage = "done"
            except KeyboardInterrupt:
                progress.stage = "stopped"

    def _compile_steps(self, pending: list[Hashable]) -> None:
        """Compile the steps for a `pending` data set, whose shapes may differ from the model's."""
        for name in pending[:_MAX_COMPILE_ATTEMPTS]:
            with suppress(Exception):  # its fit will record the error
                self._fitter.set_dataset(self._datasets[name])
                return self._fitter.prepare_steps()
        self._fitter.set_dataset({})
        self._fitter.prepare_steps()

    def _generate_tasks(self, pending: list[Hashable]) -> executors.Tasks:
        for name in pending:
            seed = [self._entropy, int(hash_name(name), 16)]
            try:
                task = FitTask(self._datasets[name], seed, self._get_warm_start(name))
                pickled = cloudpickle.dumps(task)
            except Exception as error:
                self._record_result(name, FitResult(FitSummary.from_error(error)))
            else:
                yield name, pickled

    def _record_result(self, name: Hashable, result: FitResult) -> None:
        if self._directory and isinstance(result.run, bytes):
            digests = self._get_digests(result.digest)
            self.runs[name] = self._directory.save_fit(name, result.run, result.summary, digests)
        elif result.run is not None:
            self.runs[name] = result.run
        self.summaries[name] = result.summary
        self._progress.record_fit(result.summary)


def _check_options(options: dict[str, Any], model: pm.Model, cores: Any, client: Any) -> None:
    check_count("cores", cores)
    for name, minimum in (("draws", 1), ("chains", 1), ("tune", 0)):
        check_count(name, options.get(name), minimum)
    if cores is not None and client is not None:
        raise ValueError("Give cores or client, not both.")
    if reserved := [name for name in _RESERVED_OPTIONS if name in options]:
        raise TypeError(
            f"sample_batch does not take {reserved[0]}. Leave it out, and use step= to choose the "
            "sampler or directory= to save the runs."
        )
    known = signature(pm.sample).parameters  # a dict may be the options of an assigned step
    if unknown := [k for k, v in options.items() if k not in known and not isinstance(v, dict)]:
        raise TypeError(
            f"pm.sample has no argument {unknown[0]!r}. Give an option of the step as in "
            "step=vb.TAHMC(target_accept=0.9)."
        )
    names = {variable.name for variable in model.unobserved_RVs}
    if missing := [name for name in options.get("var_names") or () if name not in names]:
        raise ValueError(f"The model has no unobserved variables {missing}. Check var_names.")


def _check_names(datasets: Any) -> None:
    if not isinstance(datasets, Mapping):
        raise TypeError(
            f"datasets must map each name to a data set, and is a {type(datasets).__name__}. "
            "For a list, pass dict(enumerate(datasets))."
        )
    if not datasets:
        raise ValueError("datasets is empty. Give at least one data set.")
    text, count = Counter(map(format_name, datasets)).most_common(1)[0]
    if count > 1:
        raise ValueError(f"{count} names in datasets have the text {text!r}. Make them distinct.")


def _create_warm_start_lookup(
    warm_start: Any, datasets: Mapping[Any, Dataset]
) -> Callable[[Hashable], Any]:
    """Return a function from a name in `datasets` to its run in `warm_start`, or to None."""
    if isinstance(warm_start, str | PathLike):
        directory = BatchDirectory(warm_start)
        saved = {name for name in datasets if directory.read_record(name)}

        def get_run(name: Hashable) -> Any:
            return load_run(directory.get_run_path(name)) if name in saved else None
    elif isinstance(warm_start, Mapping) and not isinstance(warm_start, xr.DataTree | xr.Dataset):
        saved, get_run = {name for name in datasets if name in warm_start}, warm_start.get  # type: ignore[assignment]
    else:
        run = None if warm_start is None else convert_to_tree(warm_start)
        return lambda _: run
    if not saved and warm_start:  # the first batch of a series may pass an empty mapping
        raise ValueError(
            "warm_start has no run for any name in datasets. Give the earlier runs by the names "
            "of the new fits, or leave it out."
        )
    return get_run
