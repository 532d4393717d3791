"""Uses of PyMC's private interfaces, which determine the supported PyMC versions."""

import inspect
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pymc as pm
from pymc.backends.ndarray import NDArray
from pymc.progress_bar.progress import MCMCProgressBarManager, in_marimo_notebook
from pymc.sampling.mcmc import assign_step_methods, get_default_tune_steps
from pymc.sampling.parallel import _initialize_multiprocessing_context
from pymc.step_methods.arraystep import PopulationArrayStepShared
from pymc.step_methods.compound import BlockedStep, CompoundStep, StepMethodState, flatten_steps
from pymc.step_methods.state import dataclass_state

__all__ = [
    "PopulationArrayStepShared",
    "StepMethodState",
    "TraceFactory",
    "assign_step_methods",
    "dataclass_state",
    "flatten_steps",
    "get_default_tune_steps",
    "get_multiprocessing_context",
    "get_progress_config",
    "get_sample_arguments",
    "get_sampled_model",
    "is_sampling_verbosely",
    "list_steps",
    "make_progress_updaters",
    "replace_progress_display",
]


def list_steps(step: Any) -> list[BlockedStep]:
    """Return the individual steps in `step`, which is a step, a compound or a list of them."""
    members = step if isinstance(step, list | tuple) else [step]
    return [each for member in members for each in flatten_steps(member)]


def get_sampled_model() -> pm.Model | None:
    """Return the model that PyMC is assigning steps to, which need not be in context."""
    return _get_caller_locals(assign_step_methods).get("model")


def get_sample_arguments() -> tuple[int, int, int | None] | None:
    """Return `chains`, `draws` and `tune` of the enclosing `pm.sample` call, if there is one."""
    variables = _get_caller_locals(pm.sample)
    return (variables["chains"], variables["draws"], variables["tune"]) if variables else None


def is_sampling_verbosely() -> bool:
    """Return whether there is an enclosing `pm.sample` call, without `quiet=True`."""
    return not _get_caller_locals(pm.sample).get("quiet", True)


def get_multiprocessing_context(mp_ctx: Any) -> Any:
    """Return the multiprocessing context that `pm.sample` uses for `mp_ctx` on this platform."""
    return _initialize_multiprocessing_context(mp_ctx)


class _CopyableTrace(NDArray):
    def __copy__(self) -> NDArray:
        # PyMC copies a given trace for each chain, and a plain copy would share its `samples`.
        shapes = {"var_shapes": self.var_shapes, "var_dtypes": self.var_dtypes}
        return NDArray(model=self.model, vars=self.vars, fn=self.fn, **shapes)


class TraceFactory:
    """Creates traces that share one compiled function, which PyMC would compile for each chain."""

    def __init__(self, model: pm.Model, var_names: Sequence[str] | None) -> None:
        self._model, self._vars, self._function = model, None, None
        if var_names is not None:
            selected = [variable for variable in model.unobserved_RVs if variable.name in var_names]
            self._vars = model.replace_rvs_by_values(selected)

    def create_trace(self) -> NDArray:
        """Return a value for `pm.sample(trace=...)`, for the shapes of the model's current data."""
        point = self._model.initial_point(0)  # a process's initial path depends on the data
        trace = _CopyableTrace(None, self._model, self._vars, point, fn=self._function)
        self._vars, self._function = trace.vars, trace.fn
        return trace


def get_progress_config(
    steps: Sequence[BlockedStep], chain_count: int
) -> tuple[list[Any], dict[str, list]]:
    """Return the progress bar columns of `steps`, and their initial values."""
    return CompoundStep(steps)._progressbar_config(chain_count)


def make_progress_updaters(steps: Sequence[BlockedStep]) -> list[Callable[..., dict[str, Any]]]:
    """Return a function for each of `steps` that maps its stats to progress bar fields."""
    return CompoundStep(steps)._make_progressbar_update_functions()


def replace_progress_display(step: BlockedStep, create_display: Callable[..., Any]) -> None:
    """Replace the display of the progress bar that PyMC is constructing, if `progressbar=True`.

    `create_display(step_index, chains, draws, tune)` returns a context manager with `record_draw`.
    A `step` inside a wrapper keeps PyMC's bar, since the wrapper renames its stats.
    """
    variables = _get_caller_locals(MCMCProgressBarManager.__init__)
    if variables.get("progressbar") is not True or in_marimo_notebook():
        return
    if step in (steps := flatten_steps(variables["step_method"])):
        sizes = (variables[name] for name in ("chains", "draws", "tune"))
        manager, display = variables["self"], create_display(steps.index(step), *sizes)
        manager._create_backend, manager.update = lambda **_: display, display.record_draw


def _get_caller_locals(function: Callable[..., Any]) -> Mapping[str, Any]:
    """Return the local variables of the innermost call of `function` on the stack, if any."""
    code = inspect.unwrap(function).__code__
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((frame.f_locals for frame in frames if frame.f_code is code), {})
