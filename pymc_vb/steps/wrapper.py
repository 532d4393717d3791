"""The base class of steps that run other steps."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import field
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
from pymc.step_methods.compound import BlockedStep, CompoundStep
from pymc.util import get_random_generator
from pytensor.graph import Variable

from pymc_vb.density.layout import Point
from pymc_vb.steps.binding import BoundStep
from pymc_vb.steps.compiled_step import Stats
from pymc_vb.steps.merged_stats import MergedStats
from pymc_vb.steps.pymc_internals import (
    PopulationArrayStepShared,
    StepMethodState,
    dataclass_state,
    flatten_steps,
    get_default_tune_steps,
    get_progress_config,
    make_progress_updaters,
)
from pymc_vb.steps.reversibility import is_reversible


@dataclass_state
class WrapperState(StepMethodState):
    """A wrapper's generator, and the sampling states of its steps."""

    step_states: list[Any] = field(default_factory=list)


class Wrapper(BoundStep):
    """Runs the members from `select_members` in each draw, and every member during warm-up.

    A member is a step, a compound or a list. `steps` lists the distinct steps, and `members`
    their indices. Warm-up runs every member, because a step schedules its adaptation by counting
    its own calls.
    """

    _state_class = WrapperState
    _stats: Stats
    _last_point: Point | None

    def __init__(
        self,
        members: Sequence[Any],
        own_stat_names: Sequence[str],
        model: pm.Model | None,
        rng: Any,
    ) -> None:
        groups = [self._flatten_member(member) for member in members]
        self.steps = list({id(step): step for group in groups for step in group}.values())
        self.members = [[self.steps.index(step) for step in group] for group in groups]
        self._own_stat_names, self.rng = own_stat_names, get_random_generator(rng)
        super().__init__(model, all(getattr(step, "is_rebindable", False) for step in self.steps))

    def bind_model(self, model: pm.Model) -> list[Variable]:
        """Check `steps` against `model`, merge their stats, and return their value variables."""
        with model:  # for steps that have no model yet
            owned = [set(step.vars) for step in self.steps]
        variables = list(dict.fromkeys(var for step in self.steps for var in step.vars))
        if unknown := [var.name for var in variables if var not in model.value_vars]:
            raise ValueError(
                f"The variables {unknown} belong to another model. Build {type(self).__name__} "
                "and the steps inside it in the same model."
            )
        self._updates_all_variables = all(
            set().union(*(owned[index] for index in member)) == set(model.value_vars)
            for member in self.members
        )
        self.merged_stats = MergedStats(self.steps, self._own_stat_names)
        self.stats_dtypes = [self.merged_stats.dtypes]
        self.stats_dtypes_shapes = self.merged_stats.shapes
        self.default_tune_steps = get_default_tune_steps(CompoundStep(self.steps), None)
        self._initial_step_states = self.step_states
        self._reset_chain(self.rng, True)
        self.__dict__.pop("_compiled_logp", None)
        return variables

    def _flatten_member(self, member: Any) -> list[BlockedStep]:
        name = type(self).__name__
        if isinstance(member, list | tuple) and member:
            return [step for part in member for step in self._flatten_member(part)]
        if not isinstance(member, BlockedStep | CompoundStep):
            raise TypeError(
                f"{name} cannot wrap {member!r}. Give it a step instance, such as "
                "pm.NUTS(), or a list of them."
            )
        steps = flatten_steps(member)
        for step in steps:
            if isinstance(step, PopulationArrayStepShared):
                raise TypeError(
                    f"{name} cannot wrap {type(step).__name__}, which updates all the chains "
                    "jointly. Use pm.DEMetropolisZ, which uses only one chain."
                )
        return steps

    @abstractmethod
    def select_members(self) -> tuple[Sequence[int], Stats]:
        """Return the indices of the members to run in this draw, and the wrapper's own stats."""

    @property
    def reversible(self) -> bool:
        """Whether every member is known to be reversible, as variance bounding requires."""
        return all(
            member == member[::-1] and all(is_reversible(self.steps[i], self.model) for i in member)
            for member in self.members
        )

    def step(self, point: Point) -> tuple[Point, list[Stats]]:
        """Run the selected members from `point`, and return the draw and its merged stats."""
        start, calls = point, []
        chosen, stats = self.select_members()
        for member in chosen:
            for index in self.members[member]:
                point, (step_stats,) = self.steps[index].step(point)
                calls.append((index, step_stats))
        stats = self.merged_stats.merge_calls(self._stats, calls, stats)
        stats["held"] = not calls or self._are_points_equal(point, start)
        if not (calls and self._updates_all_variables):
            # In a worker the input arrays are shared memory, which the next draw overwrites.
            point = {name: value.copy() for name, value in point.items()}
        is_logp_missing = "model_logp" in stats and not (calls and "model_logp" in calls[-1][1])
        if is_logp_missing and (
            calls or self._last_point is None or not self._are_points_equal(point, self._last_point)
        ):
            stats["model_logp"] = float(self._compiled_logp(point))
            stats["n_evals"] += 1
        self._stats, self._last_point = stats, point
        return point, [stats.copy()]  # a compound removes `model_logp` from this dict

    @staticmethod
    def _are_points_equal(first: Point, second: Point) -> bool:
        for name, value in first.items():  # noqa: SIM110  A generator costs a microsecond more.
            if value.tobytes() != second[name].tobytes():
                return False
        return True

    @cached_property
    def _compiled_logp(self) -> Callable[[Point], np.ndarray]:
        """The model's log density, for draws whose last step does not report `model_logp`."""
        return self.model.compile_logp()

    def setup_chain(self, rng: Any, tune: int, draws: int) -> None:
        """Restore the initial state of each step, and give it a generator spawned from `rng`."""
        self._reset_chain(get_random_generator(rng, copy=False), tune > 0)
        self.step_states = self._initial_step_states
        self.reset_tuning()
        for step, child in zip(self.steps, self.rng.spawn(len(self.steps)), strict=True):
            step.setup_chain(child, tune, draws)
            step.tune = tune > 0

    def _reset_chain(self, rng: np.random.Generator, tune: bool) -> None:
        self.rng, self.tune, self._stats = rng, tune, self.merged_stats.make_defaults()
        self._last_point = None

    def stop_tuning(self) -> None:
        """End the warm-up of every step."""
        self.tune = False
        CompoundStep(self.steps).stop_tuning()

    def reset_tuning(self) -> None:
        """Reset the tuning of every step."""
        CompoundStep(self.steps).reset_tuning()

    @property
    def step_states(self) -> list[Any]:
        """The sampling state of each step."""
        return [step.sampling_state for step in self.steps]

    @step_states.setter
    def step_states(self, states: list[Any]) -> None:
        for step, state in zip(self.steps, states, strict=True):
            step.sampling_state = state

    def __copy__(self) -> "Wrapper":
        # With a population step, PyMC gives each chain a shallow copy.
        clone = object.__new__(type(self))
        clone.__dict__ = self.__dict__ | {"steps": [copy(step) for step in self.steps]}
        return clone

    def _progressbar_config(self, n_chains: int = 1) -> tuple[list[Any], dict[str, list]]:
        return get_progress_config(self.steps, n_chains)

    def _make_progressbar_update_functions(self) -> tuple[Callable[[Stats], Stats]]:
        functions = make_progress_updaters(self.steps)

        def update_fields(stats: Stats) -> Stats:
            parts = [
                updater(self.merged_stats.get_step_stats(i, stats))
                for i, updater in enumerate(functions)
            ]
            fields = {name: value for part in reversed(parts) for name, value in part.items()}
            return fields | {"failing": any(part.get("failing") for part in parts)}

        return (update_fields,)
