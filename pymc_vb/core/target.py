"""The sampler's inputs: the compiled log density `Target`, and the `Prior`."""

from collections.abc import Callable
from typing import Annotated, NamedTuple

import numpy as np
from numba import types

from pymc_vb.core.compiled import Bytes, Flags, Matrix, Vector
from pymc_vb.core.histograms import BIN_COUNT
from pymc_vb.core.structure import ModelStructure

LOGP_SIGNATURE = types.float64(types.float64[::1], types.float64[::1], types.uint8[::1])
LogpFunction = Annotated[
    Callable[[Vector, Vector, Bytes], float], types.FunctionType(LOGP_SIGNATURE)
]


class Target(NamedTuple):
    """A compiled log density of a flat position.

    `logp(position, gradient, memory)` returns the log density and, if `has_gradient`, writes its
    gradient. For a discrete value outside its support it returns +inf without evaluating the model.
    """

    logp: LogpFunction
    #: The model's data, and the values of the variables that other steps sample.
    memory: Bytes
    structure: ModelStructure
    has_gradient: bool
    #: Static estimate of the microseconds per call, so that adaptation is independent of timing.
    cost: float
    calls_python: bool = False
    #: `write_terms(position, terms, memory)` writes the terms of the log density without parameter
    #: checks, and returns 0. At an impossible discrete value it returns 1 after that value's term.
    write_terms: LogpFunction | None = None
    #: Vectors in `memory`, each added to the log summands of one mixture in the graph.
    switches: tuple[Vector, ...] = ()
    #: A smooth approximation to `logp` at real values of the counts in `structure.relaxed`. Its
    #: gradient has an entry for every coordinate, and it writes the continuous and relaxed ones.
    relaxed_logp: LogpFunction | None = None


class Prior(NamedTuple):
    """The initial point, prior draws and support, which require no density evaluation.

    `origin` is the model's initial point. `draws` are rows from the prior, with NaN where it
    cannot be sampled, and `draw(count, seed)` returns up to `count` more. `support` has the range
    of each swept coordinate.
    """

    origin: Vector
    draws: Matrix
    support: Matrix
    draw: Callable[[int, int], Matrix]

    def get_finite_draws(self, fill: Vector | None = None) -> Matrix:
        """Return `draws` with missing entries taken from `fill`, by default `origin`."""
        return np.where(np.isfinite(self.draws), self.draws, self.origin if fill is None else fill)

    def get_proposal_range(self, has_exact_support: Flags | bool) -> Matrix:
        """Return per swept coordinate an exact or sub-BIN_COUNT `support`, else the draw range."""
        values = self.get_finite_draws()[:, self.origin.size - len(self.support) :]
        is_small = np.ptp(self.support, axis=1, keepdims=True) < BIN_COUNT
        is_small |= np.reshape(has_exact_support, (-1, 1))
        limits = np.where(is_small, self.support, np.column_stack([values.min(0), values.max(0)]))
        is_empty = (limits[:, 0] == limits[:, 1]) & np.logical_not(has_exact_support)
        return limits + np.outer(is_empty, [-1, 1])
