"""Binding a step to its model."""

from abc import abstractmethod
from typing import Any

import pymc as pm
from pymc.step_methods.compound import BlockedStep
from pytensor.graph import Variable

from pymc_vb.steps.pymc_internals import get_sample_arguments, get_sampled_model


class BoundStep(BlockedStep):
    """A step that binds to the model in context at construction, or else when sampling starts.

    Bambi and pymc-marketing build or copy their model inside `fit`, after the step is created.
    """

    model: Any

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # BlockedStep.__new__ requires a model, and reads the first argument as `vars`.
        return object.__new__(cls)

    def __getnewargs_ex__(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (), {}

    def __init__(self, model: pm.Model | None, is_rebindable: bool) -> None:
        """Bind to `model` or the context's model. `is_rebindable` means `vars` has only names."""
        self.is_rebindable, self.model = is_rebindable and model is None, None
        if model := model or pm.Model.get_context(error_if_none=not self.is_rebindable):
            self._set_model(model)

    @abstractmethod
    def bind_model(self, model: pm.Model) -> list[Variable]:
        """Prepare to sample `model`, and return the value variables that the step updates."""

    def compile_step(self) -> None:
        """Run any compilation that `bind_model` has deferred."""

    def set_run_size(self, chains: int, draws: int, tune: int | None) -> None:
        """Record `chains`, `draws` and `tune` before the run starts. The default is a no-op."""

    def _set_model(self, model: pm.Model) -> None:
        self._vars = self.bind_model(model)
        self.model = model

    @property
    def vars(self) -> list[Variable]:
        """The value variables that the step updates. `pm.sample` reads this property first."""
        sampled_model = get_sampled_model()
        if self.is_rebindable and sampled_model not in (None, self.model):
            self._set_model(sampled_model)
        elif self.model is None:
            self._set_model(pm.modelcontext(None))
        self.compile_step()
        if sampled_model and (arguments := get_sample_arguments()):
            self.set_run_size(*arguments)
        return self._vars
