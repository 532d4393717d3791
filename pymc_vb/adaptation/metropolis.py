"""The Metropolis kernels and their tuning parameters."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.adaptation.step_size import GAIN, StepSizeAdapter
from pymc_vb.core.angles import centre_angles
from pymc_vb.core.compiled import Indices, Matrix, Vector
from pymc_vb.core.components import Component
from pymc_vb.core.state import TARGET_ROW
from pymc_vb.metropolis.crank_nicolson import MoveWeights, apply_pcn_moves
from pymc_vb.metropolis.hastings import Proposal, apply_hastings_moves
from pymc_vb.metropolis.langevin import apply_langevin_moves
from pymc_vb.metropolis.walk import RandomWalk

_POOR_FIT_AXIS_FRACTION = 0.7  # of continuous moves, if the fit is no better than a random walk
_AXIS_FRACTION = 0.15  # of continuous moves otherwise, since pCN mixes slowly in heavy tails
_MAX_STEP_SIZE = 1e100
_INITIAL_DF = 4.0  # heavy tails until the first fit
_INITIAL_PCN_STEP = 0.5
_EXPLORING_USER_WALK_WEIGHT = 0.5  # minimum while exploring, with a user's proposal
_EXPLORING_LEARNED_WALK_WEIGHT = 0.3  # minimum while exploring, with a learned proposal
_MIN_DISCRETE_SD = 0.3  # so that the walk still updates a coordinate that never changed


class MetropolisKernel(ABC):
    """A kernel with its component, degrees of freedom `df` and `discrete_sd`.

    Call `pack_tuning` after any change. `is_exploring` selects moves for an unreliable component,
    and `has_poor_fit` moves for a density that no component fits. `angles` are the coordinates
    in which the density has a period of 2π.
    """

    def __init__(self, context: WarmupContext, angles: Indices) -> None:
        self.context, self.state, self.angles = context, context.state, angles
        self.size = self.state.position.shape[1]
        self.discrete_sd, self.df = np.ones(self.size - context.dimension), _INITIAL_DF
        self.is_exploring = self.has_poor_fit = False
        self.reset_component(context.create_component(self.state.position[TARGET_ROW]))
        self.pack_tuning()

    def reset_component(self, component: Component) -> None:
        """Set `component`, with its step size reset to `get_optimal_step()`."""
        self.component = self.context.apply_user_settings(
            replace(component, step=self.get_optimal_step(), reversals=0.0)
        )

    def get_optimal_step(self) -> float:
        """Return the optimal step size on a standard normal (Roberts and Rosenthal, 2001)."""
        return 2.38 / np.sqrt(self.size)

    def pack_tuning(self) -> None:
        """Copy the tuning parameters into the compiled structs."""
        self.mixture = self.context.create_mixture([self.component])

    def create_adapter(self) -> StepSizeAdapter:
        """Return an adapter of `mixture.step`, whose entry 1, if present, is the pCN step size."""
        return self.context.create_adapter(self.mixture, np.array([_MAX_STEP_SIZE, 1.0]))

    def estimate_cost(self) -> float:
        """Return the estimated microseconds per transition."""
        return self.context.estimate_eval_cost(self.component)

    def get_axis_fraction(self) -> float:
        """Return the fraction of transitions that are axis moves."""
        return 0.0

    def centre_angle_columns(self, positions: Matrix) -> None:
        """Shift the angle columns of `positions` in place to within π of their circular means."""
        positions[:, self.angles] = centre_angles(positions[:, self.angles])

    @abstractmethod
    def apply_moves(self, n: int) -> None:
        """Apply `n` transitions."""

    def get_tuning(self) -> dict[str, float]:
        """Return the stats from which `restore_tuning` rebuilds the kernel, given its draws."""
        return {
            "step_size": float(self.mixture.step[0]),
            "metric_scale": self._compute_scale(),
            "axis_share": self.get_axis_fraction(),
        }

    def restore_tuning(self, tuning: Mapping[str, float]) -> None:
        """Restore `tuning`, a result of `get_tuning`, by rescaling the current component."""
        factor, metric = tuning["metric_scale"] / self._compute_scale(), self.component.metric
        metric = replace(metric, scale=metric.scale * factor)
        self.component = replace(self.component, metric=metric, step=tuning["step_size"])
        self.discrete_sd = self.discrete_sd * factor
        self.has_poor_fit = tuning["axis_share"] > _AXIS_FRACTION

    def _compute_scale(self) -> float:
        """Return the geometric mean of the metric's standard deviations."""
        return float(
            np.exp((self.component.metric.log_volume + np.log(self.discrete_sd).sum()) / self.size)
        )


class UserProposalKernel(MetropolisKernel):
    """A kernel that mixes the user's `proposal` with a random walk of weight `c`."""

    def __init__(
        self, context: WarmupContext, angles: Indices, proposal: Proposal, c: float
    ) -> None:
        self.proposal, self.c = proposal, c
        super().__init__(context, angles)

    def estimate_cost(self) -> float:
        """Return the estimated microseconds per transition."""
        return super().estimate_cost() + self.proposal.cost

    def pack_tuning(self) -> None:
        """Copy the tuning parameters into the compiled structs."""
        super().pack_tuning()
        weight = max(self.c, _EXPLORING_USER_WALK_WEIGHT * self.is_exploring)
        self.walk = RandomWalk(weight, self.discrete_sd)

    def apply_moves(self, n: int) -> None:
        """Apply `n` transitions."""
        apply_hastings_moves(self.state, self.mixture, self.walk, self.proposal, n)


class LearnedKernel(MetropolisKernel):
    """pCN moves for the component's Student-t, discrete sweeps, and a random walk of weight `c`."""

    def __init__(self, context: WarmupContext, angles: Indices, c: float) -> None:
        self.c = c
        super().__init__(context, angles)

    def estimate_cost(self) -> float:
        """Return the estimated microseconds per transition."""
        eval_count = 1 + self.weights.sweep_fraction * (self.discrete_sd.size - 1)
        return super().estimate_cost() * eval_count

    def reset_component(self, component: Component) -> None:
        """Set `component`, and reset the random-walk and pCN step sizes to their initial values."""
        super().reset_component(component)
        self.pcn_component = replace(self.component, step=_INITIAL_PCN_STEP, gain=GAIN)

    def pack_tuning(self) -> None:
        """Copy the tuning parameters into the compiled structs."""
        c = max(self.c, _EXPLORING_LEARNED_WALK_WEIGHT * self.is_exploring)
        sweeps = (1 - c) * bool(self.discrete_sd.size) * (0.5 if self.context.dimension else 1.0)
        axis_fraction = _POOR_FIT_AXIS_FRACTION if self.has_poor_fit else _AXIS_FRACTION
        axes = (1 - c - sweeps) * axis_fraction
        self.mixture = self.context.create_mixture([self.component, self.pcn_component])
        self.walk = RandomWalk(c / (1 - sweeps - axes), self.discrete_sd)
        self.weights = MoveWeights(sweeps, axes, self.df, self.angles)

    def get_axis_fraction(self) -> float:
        """Return the fraction of transitions that are axis moves."""
        return self.weights.axis_fraction

    def apply_moves(self, n: int) -> None:
        """Apply `n` transitions."""
        apply_pcn_moves(self.state, self.mixture, self.walk, self.weights, n)

    def get_tuning(self) -> dict[str, float]:
        """Return the stats from which `restore_tuning` rebuilds the kernel, given its draws."""
        return super().get_tuning() | {"renewal": float(self.mixture.step[1]), "freedom": self.df}

    def restore_tuning(self, tuning: Mapping[str, float]) -> None:
        """Restore `tuning`, a result of `get_tuning`, including the pCN step size and `df`."""
        super().restore_tuning(tuning)
        self.pcn_component.step, self.df = tuning["renewal"], tuning["freedom"]


class LangevinKernel(MetropolisKernel):
    """Langevin moves whose whitened gradient is clipped to the norm `max_norm`.

    Axis moves are disabled if `settings.step_size` is set or `max_norm` is infinite.
    """

    def __init__(self, context: WarmupContext, angles: Indices, max_norm: float) -> None:
        self.max_norm = max_norm
        self._is_plain = max_norm == np.inf or context.settings.step_size is not None
        super().__init__(context, angles)

    def get_optimal_step(self) -> float:
        """Return the optimal step size on a standard normal (Roberts and Rosenthal, 2001)."""
        return 1.65 / self.size ** (1 / 6)

    def get_axis_fraction(self) -> float:
        """Return the fraction of transitions that are axis moves."""
        return _POOR_FIT_AXIS_FRACTION * (self.has_poor_fit and not self._is_plain)

    def apply_moves(self, n: int) -> None:
        """Apply `n` transitions."""
        apply_langevin_moves(
            self.state, self.mixture, self.angles, self.max_norm, self.get_axis_fraction(), n
        )


def estimate_discrete_sd(values: Matrix) -> Vector:
    """Return the random walk's standard deviations for the discrete columns `values`."""
    return np.maximum(values.std(0), _MIN_DISCRETE_SD)
