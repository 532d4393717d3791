"""The graph of one time step."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Variable, ancestors
from pytensor.tensor.random.basic import BernoulliRV, CategoricalRV


@dataclass(frozen=True, eq=False)
class Draw:
    """A named distribution in a step. The rest of the step uses the placeholder `value`.

    `rv` may have an extra leading axis of length 1, and `options` has the keyword arguments
    `dims`, `initval`, `observed`, `transform` and `default_transform`.
    """

    name: str
    rv: Variable
    value: Variable
    options: dict[str, Any]

    @property
    def is_observed(self) -> bool:
        return self.options["observed"] is not None

    @property
    def category_count(self) -> int | None:
        """The number of values of a Bernoulli or categorical draw, or else None."""
        if isinstance(self.rv.owner.op, CategoricalRV):
            return self.options["category_count"]
        return 2 if isinstance(self.rv.owner.op, BernoulliRV) else None

    def drop_extra_axis(self, variable: Variable) -> Variable:
        """Return `variable` without its leading axis if `rv` has more axes than `value`."""
        return variable.squeeze(0) if self.rv.ndim > self.value.ndim else variable

    def build_logp(self) -> Variable:
        """Return the log density of `value` in one step."""
        return self.drop_extra_axis(pm.logp(self.rv, pt.atleast_Nd(self.value, n=self.rv.ndim)))


@dataclass(frozen=True, eq=False)
class Step:
    """A step's placeholders, draws and results, by name.

    `arguments` has every variable that the step uses, except for the draws' values and constants.
    Bindings map each argument to a model variable: a state to its initial value, an input to its
    series, and `length` to the number of steps.
    """

    length: Variable
    arguments: list[Variable]
    draws: list[Draw]
    states: dict[str, Variable] = field(default_factory=dict)
    updates: dict[str, Variable] = field(default_factory=dict)
    inputs: dict[str, Variable] = field(default_factory=dict)
    deterministics: dict[str, Variable] = field(default_factory=dict)
    potentials: dict[str, Variable] = field(default_factory=dict)

    def find_dependencies(self, outputs: Sequence[Variable]) -> set[Variable]:
        """Return the variables that `outputs` depend on within one step."""
        return set(ancestors(outputs, blockers=self.arguments))

    def select_draws(self, draws: list[Draw]) -> "Step":
        """Return the subgraph of this step that `draws` depend on."""
        states: dict[str, Variable] = {}
        while True:
            updates = {name: self.updates[name] for name in states}
            used = self.find_dependencies([*(draw.rv for draw in draws), *updates.values()])
            required = {name: state for name, state in self.states.items() if state in used}
            if len(required) == len(states):
                arguments = [self.length, *(a for a in self.arguments if a in used)]
                return Step(self.length, arguments, draws, states, updates)
            states = required
