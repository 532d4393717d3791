"""A random mixture of steps."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike
from pymc.step_methods.compound import CompoundStep
from pytensor.graph import Variable

from pymc_vb.steps.compiled_step import Stats
from pymc_vb.steps.wrapper import Wrapper


class RandomScan(Wrapper):
    """The kernel Σ wᵢPᵢ: run one of `steps`, chosen at random, in each draw.

    It is reversible if each of `steps` is, unlike a list run in a fixed order. During warm-up
    all `steps` run in each draw, so that each is fully tuned.

    Parameters
    ----------
    steps : list of step methods, or a compound
        They may share variables. An entry that is itself a compound or a list runs in order.
    weights : array_like, optional
        One for each entry, not necessarily normalised. Equal by default.
    model : Model, optional
    rng : seed or Generator, optional
        Replaced by `pm.sample`, whose `random_seed` fixes the draws.

    Attributes
    ----------
    weights : ndarray
        The probability of each entry.
    reversible : bool
        Whether every entry is known to be reversible.

    References
    ----------
    Roberts and Rosenthal (2008). Variance bounding Markov chains, whose theorems all need a
    reversible kernel.
    """

    name = "random_scan"

    def __init__(
        self,
        steps: Any,
        weights: ArrayLike | None = None,
        *,
        model: pm.Model | None = None,
        rng: Any = None,
    ) -> None:
        if isinstance(steps, CompoundStep):
            steps = steps.methods
        members = steps if isinstance(steps, list | tuple) and steps else [steps]
        self.weights = _normalise_weights(weights, len(members))
        self._cumulative_weights = np.cumsum(self.weights)[:-1].tolist()
        super().__init__(members, ["chosen"], model, rng)

    def bind_model(self, model: pm.Model) -> list[Variable]:
        """Bind to `model` and return its variables, each of which needs a step of weight > 0."""
        variables = super().bind_model(model)
        updated = {
            var
            for member, weight in zip(self.members, self.weights, strict=True)
            for index in member
            for var in self.steps[index].vars
            if weight > 0
        }
        if fixed_names := [var.name for var in variables if var not in updated]:
            raise ValueError(
                f"Every step for {fixed_names} has a weight of zero, so they would never move. "
                "Give one of those steps a positive weight."
            )
        return variables

    def select_members(self) -> tuple[Sequence[int], Stats]:
        """Return one index drawn by `weights`, or all weighted ones in tuning, and the stats."""
        if self.tune:
            return np.flatnonzero(self.weights).tolist(), {"chosen": -1}
        chosen = bisect_right(self._cumulative_weights, self.rng.random())
        return [chosen], {"chosen": chosen}


def _normalise_weights(weights: ArrayLike | None, step_count: int) -> np.ndarray:
    array = np.ones(step_count) if weights is None else np.asarray(weights)
    if array.shape != (step_count,):
        raise ValueError(
            f"weights must have one entry for each of the {step_count} steps, not {weights!r}."
        )
    if array.dtype.kind not in "biuf" or not (array.min() >= 0 and 0 < array.sum() < np.inf):
        raise ValueError(
            f"weights must be finite numbers, none negative and not all zero, not {weights!r}."
        )
    return array / array.sum()
