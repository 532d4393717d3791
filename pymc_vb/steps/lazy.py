"""Lazy versions of any step, and the binomial modification."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import pymc as pm

from pymc_vb.steps.compiled_step import Stats
from pymc_vb.steps.wrapper import Wrapper


class Lazy(Wrapper):
    """The kernel aI + (1 − a)P: hold a whole draw with probability `a`, or else run `step`.

    This removes periodicity, so a reversible, variance bounding P becomes geometrically ergodic.
    It never lowers an asymptotic variance. Holding starts when warm-up ends.

    Parameters
    ----------
    step : step method, compound or list of them
        Any of this package's or PyMC's, except `pm.DEMetropolis`. A list runs in order.
    a : float, default 0.5
        The probability of holding, in [0, 1).
    model : Model, optional
    rng : seed or Generator, optional
        Replaced by `pm.sample`, whose `random_seed` fixes the draws.

    Attributes
    ----------
    reversible : bool
        Whether `step` is known to be reversible.

    References
    ----------
    Roberts and Rosenthal (2008). Variance bounding Markov chains, Theorem 2.
    """

    name = "lazy"

    def __init__(
        self, step: Any, a: float = 0.5, *, model: pm.Model | None = None, rng: Any = None
    ) -> None:
        if not (isinstance(a, Real) and 0 <= a < 1):
            raise ValueError(f"a is the probability of holding and must lie in [0, 1), not {a!r}.")
        self.a: float = float(a)
        self.repeats: int = 1
        super().__init__([step], ["n_calls"], model, rng)

    @classmethod
    def binomial(
        cls, step: Any, n: int = 1, *, model: pm.Model | None = None, rng: Any = None
    ) -> "Lazy":
        """Return the binomial modification, which runs `step` Binomial(2n, ½) times per draw.

        It equals [(I + P) / 2]^(2n), and costs as much as `n` draws of `step` on average.

        Parameters
        ----------
        step : step method, compound or list of them
        n : int, default 1
            The mean number of runs.
        model : Model, optional
        rng : seed or Generator, optional

        References
        ----------
        Roberts and Rosenthal (2008). Variance bounding Markov chains, Theorem 6.
        """
        if not (isinstance(n, Integral) and n >= 1):
            raise ValueError(f"n must be an integer of at least 1, not {n!r}.")
        lazy = cls(step, 0.5, model=model, rng=rng)
        lazy.repeats = 2 * n
        return lazy

    def select_members(self) -> tuple[Sequence[int], Stats]:
        """Return member index 0 repeated a random `n_calls` times, and the stat `n_calls`."""
        if self.tune:
            call_count = 1
        elif self.repeats == 1:  # several times faster than a binomial draw
            call_count = int(self.rng.random() >= self.a)
        else:
            call_count = int(self.rng.binomial(self.repeats, 1 - self.a))
        return [0] * call_count, {"n_calls": call_count}
