"""Fitting one data set, with a model and steps that are compiled once in each process."""

import tempfile
import time
from collections.abc import Mapping
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import pymc as pm
import xarray as xr
from pytensor.compile import SharedVariable
from threadpoolctl import threadpool_limits

from pymc_vb.analysis.diagnosis import diagnose
from pymc_vb.batch.result import FitSummary
from pymc_vb.density.digest import compute_model_digest, hash_value
from pymc_vb.density.variables import get_logp_factors
from pymc_vb.steps.pymc_internals import TraceFactory, assign_step_methods, list_steps
from pymc_vb.steps.tahmc import TAHMC
from pymc_vb.storage.stored_run import StoredRun
from pymc_vb.storage.warm_start import stack_run

COORDS_KEY = "coords"

type Dataset = Mapping[str, Any]


class FitTask(NamedTuple):
    """The inputs that differ between fits: `dataset`, `seed` and `warm_start`."""

    dataset: Dataset
    seed: list[int]
    warm_start: Any


class FitResult(NamedTuple):
    """A `run`, or the bytes of its netCDF file, and the `digest` of its model and data.

    `shape_count` is the number of distinct shapes of data that its process has compiled for.
    """

    summary: FitSummary
    run: xr.DataTree | bytes | None = None
    digest: str = ""
    shape_count: int = 0


class Fitter:
    """Samples `model` with `step` and the `options` of `pm.sample`, independently for each fit."""

    def __init__(
        self, model: pm.Model, step: Any, options: dict[str, Any], should_serialise: bool
    ) -> None:
        self._model, self._options, self._should_serialise = model, options, should_serialise
        steps = list_steps(step)
        self.steps = [copy(method) if isinstance(method, TAHMC) else method for method in steps]
        self.tahmc_steps = [method for method in self.steps if isinstance(method, TAHMC)]
        self._default_warm_starts = [method.earlier_run for method in self.tahmc_steps]
        self._data_names = [v.name for v in model.data_vars if isinstance(v, SharedVariable)]
        inputs = [*model.data_vars, *model.dim_lengths.values()]
        self._values = {v: v.get_value() for v in inputs if isinstance(v, SharedVariable)}
        self._coords, self._shapes = dict(model.coords), set[tuple[Any, ...]]()

    def check_dataset(self, dataset: Any) -> None:
        """Raise unless `dataset` maps names of the model's data to values."""
        if not isinstance(dataset, Mapping):
            raise TypeError(
                "Each data set must be a dict from the name of a pm.Data to its values, as for "
                f"pm.set_data, not {type(dataset).__name__}."
            )
        if unknown := [key for key in dataset if key not in (*self._data_names, COORDS_KEY)]:
            raise ValueError(
                f"The model has no pm.Data named {unknown}, only {self._data_names}. Wrap each "
                "input that differs between fits in pm.Data, and use its name."
            )

    def set_dataset(self, dataset: Dataset) -> None:
        """Restore the model's original data and coordinates, and then apply `dataset`."""
        self.check_dataset(dataset)
        for variable, value in self._values.items():
            variable.set_value(value)
        self._model.coords.update(self._coords)
        values = dict(dataset)
        coords = None if COORDS_KEY in self._data_names else values.pop(COORDS_KEY, None)
        pm.set_data(values, self._model, coords=coords)

    def compute_digest(self) -> str:
        """Return a digest of the model with its current data and coordinates."""
        values = [variable.get_value(borrow=True) for variable in self._values]
        coords = {dim: list(map(str, labels or ())) for dim, labels in self._model.coords.items()}
        return hash_value([compute_model_digest(get_logp_factors(self._model)), values, coords])

    def prepare_steps(self, warm_start: Any = None) -> None:
        """Compile the steps for the current data, and reset their state with `warm_start`."""
        for step, default in zip(self.tahmc_steps, self._default_warm_starts, strict=True):
            step.reset_step(default if warm_start is None else stack_run(warm_start))
        assign_step_methods(self._model, self.steps)
        for step, state in self._initial_states:
            step.sampling_state = state

    @cached_property
    def _initial_states(self) -> list[tuple[Any, Any]]:
        return [(step, step.sampling_state) for step in self.steps if not isinstance(step, TAHMC)]

    @cached_property
    def _trace_factory(self) -> TraceFactory:
        return TraceFactory(self._model, self._options.get("var_names"))

    def fit_dataset(self, pickled_task: bytes) -> FitResult:
        """Run `pickled_task` and return its `FitResult`, whose summary records any exception."""
        start = time.perf_counter()
        try:
            with self._model, threadpool_limits(1):
                run = self._sample_model(cloudpickle.loads(pickled_task))
                output = serialise_run(run) if self._should_serialise else run
                result = FitResult(_summarise_run(run), output, self.compute_digest())
        except Exception as error:
            result = FitResult(FitSummary.from_error(error))
        summary = result.summary._replace(seconds=time.perf_counter() - start)
        return result._replace(summary=summary, shape_count=len(self._shapes))

    def _sample_model(self, task: FitTask) -> xr.DataTree:
        self.set_dataset(task.dataset)
        self._shapes.add(tuple(np.shape(v.get_value(borrow=True)) for v in self._values))
        self.prepare_steps(task.warm_start)
        return pm.sample(
            step=self.steps, cores=1, random_seed=np.random.default_rng(task.seed), quiet=True,
            trace=self._trace_factory.create_trace(), **self._options,
        )  # fmt: skip


def serialise_run(run: xr.DataTree) -> bytes:
    """Return `run` as a netCDF file, since a worker may not share the caller's file system."""
    with tempfile.TemporaryDirectory() as directory:
        run.to_netcdf(path := Path(directory, "run.nc"))
        return path.read_bytes()


def _summarise_run(run: xr.DataTree) -> FitSummary:
    try:
        stored = StoredRun(run)
        mode_count = int(stored.get_stat("n_modes").max()) if stored.has_modes else None
        report = diagnose(run)
    except Exception as error:  # such as a chain under 50 draws; the run is still returned
        return FitSummary("unchecked", reason=str(error))
    ess = report.icc["ess"].values
    summary = FitSummary("trusted", float(np.fmin.reduce(ess, initial=np.nan)), mode_count)
    for level, verdict in (("problem", "untrusted"), ("caution", "caution")):
        if messages := [finding.message for finding in report.findings if finding.level == level]:
            return summary._replace(verdict=verdict, reason=messages[0])
    return summary
