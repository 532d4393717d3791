"""A mode or candidate, and the test of whether a point belongs to it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.core.angles import wrap_angles
from pymc_vb.core.compiled import Indices, Matrix, Vector
from pymc_vb.core.components import Component, Mixture
from pymc_vb.core.mixture import compute_reference_logp
from pymc_vb.core.state import SCRATCH_ROW

_LOGP_SD_COUNT = 4.0  # standard deviations by which a draw's logp may deviate
_LOGP_MARGIN = 2.0  # additional nats
_MIN_RADIUS = 4.0  # of the bounding box, in standard deviations
_RADIUS_FACTOR = 1.25  # multiplies the upper quartile of the draws' largest standardised offsets
_STUDENT_EXCESS = 0.15  # nats per dimension by which a normal may exceed the Student-t component
BOUND_MARGIN = 3.5  # nats; two single-run bounds err by twice this margin with probability 0.001
_MIN_BARRIER = 2.0  # nats; a lower barrier does not confine local moves
_LINE_FRACTIONS = (0.5, 0.25, 0.75, 0.1, 0.9)  # at which a segment is tested for a barrier
_ADJACENT = 1.0  # squared whitened distance that is too short to contain a barrier


class Extent(NamedTuple):
    """Bounds on a mode's draws, with a margin.

    The draws lie within `radius` of `centre` in each coordinate. Their logp is at least `min_logp`
    and exceeds the component's by at most `max_excess`.
    """

    centre: Vector
    radius: Vector
    min_logp: float
    max_excess: float


@dataclass(eq=False)
class Mode:
    """A region with a `component`, `draws` and a mass estimate.

    Unless `is_fitted`, it is a candidate from a Laplace approximation or a Langevin run. `maximum`
    is the unique local maximum, if any. `is_maximisable` means that the optimiser reaches maxima
    among the draws. `log_mass` may be too low by `uncertainty`, and lies within `bounds`.
    `overlap`, from 0 to 1, is that of the component with the density. `langevin_bias` converts a
    Langevin run's `rough_log_mass` to the scale of `log_mass`. `exit_fractions` has the fraction of
    local moves into each other mode. Components with the same `label` form one mode.
    """

    component: Component
    draws: Matrix
    logps: Vector
    log_mass: float = 0.0
    uncertainty: float = 0.0
    bounds: tuple[float, float] = (-np.inf, np.inf)
    overlap: float = 0.0
    langevin_bias: float = 0.0
    is_fitted: bool = False
    maximum: Vector | None = None
    maximum_logp: float = np.nan
    is_maximisable: bool = False
    exit_fractions: dict[int, float] = field(default_factory=dict)
    merged_into: int | None = None
    label: int = 0
    extent: Extent = Extent(np.zeros(0), np.zeros(0), np.inf, -np.inf)  # noqa: RUF009

    @property
    def is_laplace(self) -> bool:
        """Return whether this is a candidate from a Laplace approximation."""
        return len(self.draws) == 1

    @property
    def is_measured(self) -> bool:
        """Return whether `log_mass` is from a fit or a Laplace approximation."""
        return self.is_fitted or self.is_laplace

    @property
    def min_log_mass(self) -> float:
        """Return a lower estimate of the log mass, since a poor fit can overestimate `log_mass`."""
        bound = self.bounds[0] + BOUND_MARGIN if self.is_fitted else np.inf
        return min(self.log_mass - self.uncertainty, bound)

    @cached_property
    def sd(self) -> Vector:
        """Return the larger of the draw sd and the component sd in each continuous coordinate."""
        draw_sd = self.draws[:, : self.component.centre.size].std(0)
        return np.maximum(draw_sd, self.component.metric.marginal_sd)

    @cached_property
    def mixture(self) -> Mixture:
        """Return the component as a normalised density."""
        return Mixture([self.component], n_reference=1)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "mixture"}

    def unwrap_angles(self, position: Vector, angles: Indices) -> Vector:
        """Return `position` with its `angles` wrapped to within π of the component's centre."""
        if angles.size:
            position, centre = position.copy(), self.component.centre[angles]
            position[..., angles] = centre + wrap_angles(position[..., angles] - centre)
        return position

    def compute_component_logp(self, context: WarmupContext, position: Vector) -> float:
        """Return the log density of the component at `position`."""
        context.state.position[SCRATCH_ROW] = position
        return compute_reference_logp(context.state, self.mixture, SCRATCH_ROW)

    def measure_extent(
        self, context: WarmupContext, langevin_draws: tuple[Matrix, Vector] | None = None
    ) -> None:
        """Set `extent` from the draws, widened for the bias of `langevin_draws`."""
        d, size = context.dimension, self.draws.shape[1]
        centre = np.concatenate([self.component.centre, self.draws[-1, d:]])
        radius = max(_MIN_RADIUS, np.sqrt(2 * np.log(size)) + 1)
        if self.is_laplace:  # use the bounds of a normal distribution
            log_volume = self.component.metric.log_volume + d / 2 * np.log(2 * np.pi)
            depth = d / 2 + _LOGP_SD_COUNT * np.sqrt(d / 2) + _LOGP_MARGIN
            excess = self.logps[0] + log_volume + _STUDENT_EXCESS * d + _LOGP_MARGIN + (size > d)
            box = np.concatenate([radius * self.sd, np.zeros(size - d)])
            self.extent = Extent(centre, box, self.logps[0] - depth, excess)
            return

        scores = np.abs(self.draws[:, :d] - centre[:d]) / self.component.metric.marginal_sd
        radius = max(radius, _RADIUS_FACTOR * np.quantile(scores.max(1, initial=0), 0.75))
        excess = self.logps - [self.compute_component_logp(context, x) for x in self.draws]
        min_logp = self.logps.mean() - _LOGP_SD_COUNT * self.logps.std() - _LOGP_MARGIN
        max_excess = np.median(excess) + _LOGP_SD_COUNT * excess.std() + _LOGP_MARGIN
        if langevin_draws:
            positions, logps = langevin_draws
            langevin_excess = logps - [self.compute_component_logp(context, x) for x in positions]
            min_logp -= max(np.median(self.logps) - np.median(logps), 0)
            max_excess += max(np.median(langevin_excess) - np.median(excess), 0)
        box = np.concatenate([radius * self.sd, np.full(size - d, np.inf)])
        self.extent = Extent(centre, box, min_logp, max_excess)

    def is_in_box(self, position: Vector) -> bool:
        """Return whether `position` is inside the box of `extent`."""
        return bool((np.abs(position - self.extent.centre) <= self.extent.radius).all())

    def is_at_maximum(self, position: Vector) -> bool:
        """Return whether `position` is within one whitened unit of `maximum`."""
        if self.maximum is None:
            return False
        offset, d = position - self.maximum, self.component.centre.size
        if np.abs(offset[:d] / self.sd).max(initial=0) > _ADJACENT:
            return False
        whitened = self.component.metric.whiten_offsets(offset[:d])
        return bool(whitened @ whitened < _ADJACENT and not offset[d:].any())

    def contains_point(self, context: WarmupContext, position: Vector, logp: float) -> bool:
        """Return whether `position`, inside the box, passes a conservative membership test.

        `logp` must satisfy the `min_logp` and `max_excess` bounds of `extent`; the second bound
        detects a narrow mode. The line to the nearest known point must cross no barrier.
        """
        excess = logp - self.compute_component_logp(context, position)
        if logp < self.extent.min_logp or excess > self.extent.max_excess:
            return False
        d = context.dimension
        known = self.draws if self.maximum is None else np.vstack([self.maximum, self.draws])
        offsets = known[:, :d] - position[:d]
        scale = self.component.metric.scale
        nearest = int(((offsets / scale) ** 2).sum(1).argmin())
        whitened = self.component.metric.whiten_offsets(offsets[nearest])
        if whitened @ whitened < _ADJACENT:
            return True

        def compute_logp_at(fraction: float) -> float:
            point = position.copy()
            point[:d] += fraction * offsets[nearest]
            return context.state.set_position(SCRATCH_ROW, point)

        threshold = min(logp, compute_logp_at(1.0)) - _MIN_BARRIER
        return threshold > -np.inf and all(
            compute_logp_at(fraction) > threshold for fraction in _LINE_FRACTIONS
        )
