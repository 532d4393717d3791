"""The interface of transform plugins: bijections of the continuous coordinates.

A transform changes the coordinates in which the sampler works. Since it is a bijection with an
exact Jacobian, an inaccurate fit reduces efficiency but adds no bias.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from numba import types

from pymc_vb.core.compiled import Indices, Matrix, Vector, make_index_constants
from pymc_vb.core.plugins import Plugin
from pymc_vb.core.structure import NO_INDICES
from pymc_vb.core.target import Prior, Target

FORWARD, PULL_BACK, INVERSE = make_index_constants(3)


class FitStage(Enum):
    """The point of warm-up at which a transform is fitted."""

    #: Fitted to the start position only. The transform is always kept, and applies to every mode.
    AT_START = auto()
    #: From the density alone: before any pilot, or again if the pilots mix slowly. It sets
    #: `typical_position`, and is kept if a pilot from there is efficient or beats those without it.
    FROM_DENSITY = auto()
    #: From pilot draws. It is kept if `is_exact`, or if a new pilot shows a lower cost per draw.
    WITH_PILOT = auto()
    #: Fitted to the last pilot. Must be elementwise and increasing: the metric is only rescaled.
    AFTER_PILOT = auto()


@dataclass
class TransformProblem:
    """The input of `Transform.fit_transform`, in the coordinates that the transform outputs."""

    target: Target
    prior: Prior
    rng: np.random.Generator
    positions: Matrix
    #: Returns the log density at a position, and its gradient, which the next call overwrites.
    evaluate_density: Callable[[Vector], tuple[float, Vector]]
    #: The transforms of other types that are in use.
    other_transforms: Sequence["Transform"] = ()
    #: Microseconds for an independent draw without the transform, or 0 before any pilot.
    draw_cost: float = 0.0
    #: The mode label of each row of `positions`, or one label for all rows.
    labels: Indices | int = 0

    @cached_property
    def gradients(self) -> Matrix:
        """The gradient at each of `positions`."""
        return np.array([self.evaluate_density(x)[1].copy() for x in self.positions])

    @property
    def transformed_indices(self) -> Indices:
        """The coordinates that `other_transforms` change."""
        return np.concatenate([NO_INDICES, *(other.indices for other in self.other_transforms)])


class Transform(Plugin):
    """A bijection of the coordinates in `indices`, which may depend on those in `parent_indices`.

    Its compiled function is `apply(parameters, operation, values, gradient) -> float`:

    - FORWARD maps `values` in place towards the model, and returns the log Jacobian determinant.
    - PULL_BACK follows a FORWARD. It converts `gradient` in place from the output's coordinates to
      the input's, and adds the gradient of the log Jacobian determinant.
    - INVERSE undoes FORWARD in place.
    """

    stage: ClassVar[FitStage]
    indices: Indices
    parent_indices = NO_INDICES
    #: Whether the transform is exact for all positions, including those outside the fitted draws.
    is_exact = False
    #: The cost of FORWARD and PULL_BACK together, in multiply-add operations.
    operation_count = 0
    #: A model position in the posterior's typical set, or None if the fit provides none.
    typical_position: Vector | None = None

    @classmethod
    def get_signature(cls) -> Any:
        """Return the numba signature of the compiled function."""
        vector = types.float64[::1]
        return types.float64(cls.get_parameter_type(), types.int64, vector, vector)

    @classmethod
    def fit_transform(cls, problem: TransformProblem) -> Self | None:
        """Return a transform fitted to `problem`, or None if it would not improve sampling."""
        raise NotImplementedError

    def pull_back_gradients(self, positions: Matrix, gradients: Matrix) -> Matrix:
        """Return the `gradients` at output `positions` in the input's coordinates."""
        pulled_back = gradients.copy()
        for values, gradient in zip(positions.copy(), pulled_back, strict=True):
            for operation in (INVERSE, FORWARD, PULL_BACK):
                self.compiled_function(self, operation, values, gradient)
        return pulled_back
