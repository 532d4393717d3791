"""The optimisation, sampling and curvature estimates of a local search."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import count

import numpy as np

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.core.compiled import Indices, Vector
from pymc_vb.core.components import Component, Mixture
from pymc_vb.core.local_moves import apply_kernels, apply_local_moves
from pymc_vb.core.metric import Metric
from pymc_vb.core.state import PROPOSAL_ROW, SCRATCH_ROW, SEARCH_ROW
from pymc_vb.kernels.coloured_sweep import ColouredSweepKernel
from pymc_vb.kernels.count_gradient import CountGradientKernel
from pymc_vb.kernels.count_shift import CountShiftKernel
from pymc_vb.metrics.low_rank import build_dense_metric
from pymc_vb.search.count_paths import RelaxedSearch
from pymc_vb.search.langevin import MOVE, SCALE, apply_langevin_steps
from pymc_vb.search.lbfgs import SPACING, create_scratch, maximise_logp, write_whitened_gradient
from pymc_vb.search.volume import compute_log_volume

COARSE_TOLERANCE = 1e-3  # nats of remaining gain, enough to distinguish maxima
FINE_TOLERANCE = 1e-6  # nats of remaining gain, enough to compute a Hessian
MAX_ITERATIONS = 100  # of L-BFGS with a fitted metric, after which a search is unconverged
_TOLERANCE_FACTOR = 10  # multiplies the tolerance in the convergence test
_MIN_SEGMENT_STEPS = 10  # Langevin steps between checks, about one autocorrelation time
_SEGMENT_COST = 50.0  # microseconds, about the cost of a check
_MAX_SEGMENT_STEPS = 40  # for an inexpensive density
_MAX_INITIAL_GRADIENT = 3.0  # whitened, which limits the initial Langevin scales
_TRAJECTORY_FACTOR = 2  # multiplies the component's trajectory length
_STEP_LIMITS = (12, 256)  # minimum and maximum leapfrog steps
_MAX_REPAIR_EVALS = 48  # to move a start into the support
_COUNT_SWEEP_COUNT = 4  # sweeps that fit a start's small counts to its continuous coordinates

_MAX_RESTART_COUNT = 8  # restarts; each follows a change in a scale by a factor of at least e²
_MIN_ULPS = 16  # units in the last place, enough to change the rounding of a result
_MAX_HESSIAN_DIMENSION = 64  # above it, a Langevin run estimates the scales at lower cost
_GRADIENT_SPACING = 0.003  # standard deviations, for a Hessian from gradients
_LOGP_SPACING = 0.03  # standard deviations, for a Hessian from logps
_MAX_CONDITION = 1e12  # above it, the smallest eigenvalue is rounding error
_MAX_SQUARED_GRADIENT = 0.01, 0.21  # whitened, at a maximum: exact, and by finite differences
_MIN_DECREASE = 0.15  # nats at one sd, where a normal has 0.5; less indicates a kink
_MAX_DECREASE = 2.0  # nats at one sd; more indicates a plateau
_MAX_HALVINGS = 20  # halvings of the estimated width of a plateau

_PERTURBATION = 1e-10  # relative, too small to change a smooth logp by a nat
_PERTURBATION_COUNT = 3  # for the median
_NOISE_THRESHOLD = 1.0  # nats of change that indicate rounding noise


def can_compute_hessian(context: WarmupContext) -> bool:
    """Return whether the model of `context` is small enough for a Hessian at every maximum."""
    return 0 < context.dimension <= _MAX_HESSIAN_DIMENSION and not context.structure.term_count


def approach_mode(context: WarmupContext, start: Vector) -> Vector:
    """Return the position at which maximisation from `start` slows to the rate of sampling.

    The optimisation restarts while any scale of the local metric changes by a factor above e².
    """
    component = context.create_component(start)
    for _ in range(_MAX_RESTART_COUNT):
        units = component.metric.scale
        start = LocalSearch(context, component).find_sampling_start(start)
        component = context.create_component(start)
        if np.allclose(np.log(units), np.log(component.metric.scale), atol=2):
            break
    return start


class LocalSearch:
    """A local search in SEARCH_ROW, preconditioned by `component`, towards `target_logp`."""

    def __init__(
        self, context: WarmupContext, component: Component, target_logp: float = -np.inf
    ) -> None:
        self.context, self.state, self.component = context, context.state, component
        self._target_logp, self.mixture = target_logp, context.create_mixture([component])
        # Use a diagonal metric: far from the mode, correlations would make every axis stiff.
        self._diagonal = context.create_mixture(
            [replace(component, metric=Metric(component.metric.conditional_sd))]
        )
        steps = _SEGMENT_COST / context.estimate_eval_cost()
        self._segment_steps = int(np.clip(steps, _MIN_SEGMENT_STEPS, _MAX_SEGMENT_STEPS))
        self._scratch = create_scratch(self.state)
        self._buffer = np.zeros((MOVE + 1, context.dimension))
        self.sampling_start = np.zeros(self.state.position.shape[1])

    @property
    def position(self) -> Vector:
        """Return a copy of the current position."""
        return self.state.position[SEARCH_ROW].copy()

    @property
    def logp(self) -> float:
        """Return the log density at the current position."""
        return float(self.state.logp[SEARCH_ROW])

    def set_position(self, position: Vector) -> bool:
        """Move to `position`, and return whether its logp is finite."""
        self.sampling_start[:] = position
        return self.state.set_position(SEARCH_ROW, position) > -np.inf

    def set_feasible_start(self, start: Vector, fallback: Vector) -> bool:
        """Move to `start`, with infeasible entries from `fallback`; return whether it succeeded.

        Rejected groups of coordinates are bisected. A line search towards `fallback` would instead
        end in the same part of the support as `fallback`. Counts are then fitted to `start`.
        """
        counts = self.context.dimension + self.context.structure.relaxed
        if not counts.size:
            return self._repair_start(start, fallback)
        replaced = start.copy()
        replaced[counts] = fallback[counts]
        logps = [self.state.set_position(SEARCH_ROW, each) for each in (replaced, start)]
        if not self._repair_start(start if logps[1] > logps[0] else replaced, fallback):
            return False
        self._sweep_counts(counts)
        search = self._relaxed_search
        position = search.find_position(self.position, fallback) if search else None
        return self.set_position(self.position if position is None else position)

    def _sweep_counts(self, counts: Indices) -> None:
        """Sample the coordinates `counts`, and restore the others if that is feasible."""
        restored = self.position
        for kernel in self.state.config.kernels * _COUNT_SWEEP_COUNT:
            if isinstance(kernel, CountShiftKernel | ColouredSweepKernel):
                kernel.compiled_function(kernel, self.state, self.mixture, SEARCH_ROW, 1.0)
        swept = self.position
        restored[counts] = swept[counts]
        if not self.set_position(restored):
            self.set_position(swept)

    @cached_property
    def _relaxed_search(self) -> RelaxedSearch | None:
        kernels = (k for k in self.state.config.kernels if isinstance(k, CountGradientKernel))
        return next((RelaxedSearch(self.context, kernel) for kernel in kernels), None)

    def _repair_start(self, start: Vector, fallback: Vector) -> bool:
        if self.set_position(start):
            return True
        position, order = fallback.copy(), self.context.rng.permutation(start.size)
        groups = np.array_split(order, 2) if start.size > 1 else []
        for group, _ in zip(groups, range(_MAX_REPAIR_EVALS), strict=False):
            trial = position.copy()
            trial[group] = start[group]
            if self.set_position(trial):
                position = trial
            elif group.size > 1:
                groups += np.array_split(group, 2)
        return bool((position != fallback).any()) and self.set_position(position)

    def find_sampling_start(self, start: Vector) -> Vector:
        """Maximise from `start`; return the position where progress slows to the sampling rate."""
        if self.set_position(start):
            self._run_lbfgs(int(MAX_ITERATIONS * min(self.context.effort, 1)), np.inf)
        return self.sampling_start.copy()

    def find_maximum(
        self, tolerance: float = COARSE_TOLERANCE, iterations: int = MAX_ITERATIONS
    ) -> bool:
        """Maximise to `tolerance`; return True on convergence if a sweep changes no swept value."""
        if self.context.dimension and not self._run_lbfgs(iterations, tolerance):
            return False
        if not self.context.structure.n_swept:
            return True
        maximum, d = self.position, self.context.dimension
        self._apply_sweep()
        if (self.position[d:] != maximum[d:]).any():
            return False
        if (self.position != maximum).any():  # a kernel may move the continuous coordinates alone
            self.state.set_position(SEARCH_ROW, maximum)
        return True

    def iterate_ascent(self, tolerance: float) -> Iterator[float]:
        """Yield the gain of each L-BFGS step with a diagonal metric, until convergence."""
        for step in count():
            previous_logp = self.logp
            self._run_lbfgs(1, tolerance, self._diagonal, resume=step > 0)
            if self.logp == previous_logp:
                return
            yield self.logp - previous_logp

    def _run_lbfgs(
        self,
        iterations: int,
        tolerance: float,
        mixture: Mixture | None = None,
        resume: bool = False,
    ) -> bool:
        if self.context.dimension == 0:
            return False
        remaining = maximise_logp(
            self.state, mixture or self.mixture, self._scratch, iterations, tolerance,
            self._target_logp, self.sampling_start, resume,
        )  # fmt: skip
        return remaining < _TOLERANCE_FACTOR * tolerance

    def _apply_sweep(self) -> None:
        apply_kernels(self.state, self.mixture, SEARCH_ROW, 1.0, True)

    def _probe_curvature(self, mixture: Mixture) -> tuple[Vector, Vector]:
        """Return the gradient whitened by `mixture`, and its absolute directional derivative."""
        d, state, metric = self.context.dimension, self.state, mixture.components[0].metric
        gradient, moved_gradient, moved = np.zeros(d), np.zeros(d), self.position
        spacing = SPACING if state.has_gradient else np.sqrt(SPACING)
        moved[:d] += spacing * metric.unwhiten_offsets(np.sign(self.context.rng.random(d) - 0.5))
        write_whitened_gradient(state, mixture, SEARCH_ROW, SPACING, gradient)
        if state.set_position(PROPOSAL_ROW, moved) == -np.inf:
            return gradient, moved_gradient
        write_whitened_gradient(state, mixture, PROPOSAL_ROW, SPACING, moved_gradient)
        return gradient, np.abs(moved_gradient - gradient) / spacing

    def iterate_langevin(self) -> Iterator[tuple[Vector, float]]:
        """Yield the position and logp after each segment of an unadjusted Langevin run."""
        buffer, d = self._buffer, self.context.dimension
        gradient, curvature = self._probe_curvature(self._diagonal)
        buffer[:] = 0
        inverse_scale = np.maximum(np.abs(gradient) / _MAX_INITIAL_GRADIENT, np.sqrt(curvature))
        buffer[SCALE] = 1 / np.maximum(inverse_scale, 1)
        while True:
            if d:
                apply_langevin_steps(self.state, self._diagonal, buffer, self._segment_steps)
            context = self.context  # equalise the costs of a segment's sweeps and steps
            is_swept = context.structure.n_swept > 0
            count = max(self._segment_steps // context.kernel_evals, 1) if is_swept else 0
            for _ in range(count):
                self._apply_sweep()
            yield self.position, self.logp

    def iterate_local_moves(self) -> Iterator[tuple[Vector, float]]:
        """Yield the position and logp after local moves, which use the component's correlations."""
        component = replace(self.component, refinements=0, reversals=0.0)
        mixture = self.context.create_mixture([component], max_steps=self.max_steps)
        adapter, state = self.context.create_adapter(mixture), self.state
        move_count = self._segment_steps // _MIN_SEGMENT_STEPS
        move_count *= 1 if state.has_gradient else self.context.dimension + 1
        while True:
            apply_local_moves(
                state, mixture, self.context.empty_buffer, SEARCH_ROW, 1.0, 0, 1, move_count
            )
            adapter.update()
            yield self.position, self.logp

    @property
    def max_steps(self) -> int:
        """Return the leapfrog step limit, since the step size collapses outside a mode."""
        steps = _TRAJECTORY_FACTOR * self.component.path / self.component.step
        return int(np.clip(steps, *_STEP_LIMITS))

    @property
    def scales(self) -> Vector:
        """Return the conditional scale of each coordinate, as adapted by the Langevin run."""
        return self._buffer[SCALE] * self._diagonal.scale[0]

    def estimate_log_volume(self) -> float:
        """Return the log volume implied by the local curvature, after a Langevin run."""
        if self.context.dimension == 0:
            return 0.0
        # Either preconditioner may be the more accurate, and a poor one underestimates the volume.
        adapted = self._buffer[SCALE]
        uniform = np.full_like(adapted, np.median(adapted))
        choices = (self._diagonal, adapted), (self.mixture, uniform)
        return max(compute_log_volume(self.context, m, scales) for m, scales in choices)

    def is_rounding_noise(self) -> bool:
        """Return whether perturbations of relative size _PERTURBATION show noise in `logp`."""
        if np.spacing(abs(self.logp)) > _NOISE_THRESHOLD:  # such a logp may not change at all
            return True
        position, d, changes = self.position, self.context.dimension, []
        # Limit a perturbation to SPACING standard deviations or, if larger, _MIN_ULPS ulps.
        magnitude = np.abs(position[:d])
        limit = np.maximum(SPACING * self._diagonal.scale[0], _MIN_ULPS * np.spacing(magnitude))
        size = np.minimum(_PERTURBATION * magnitude, limit)
        for _ in range(_PERTURBATION_COUNT):
            perturbation = np.zeros(position.size)
            perturbation[:d] = size * self.context.rng.standard_normal(d)
            sides = [
                self.state.set_position(SCRATCH_ROW, position + sign * perturbation)
                for sign in (-1, 1)
            ]
            changes.append(min(abs(side - self.logp) for side in sides))
        return bool(_NOISE_THRESHOLD < np.median(changes) < np.inf)

    def fit_laplace_metric(self) -> Metric | None:
        """Return the inverse negative Hessian as a metric, or None if non-smooth or too large."""
        maximum = self.position
        root = self._compute_covariance_root(maximum) if can_compute_hessian(self.context) else None
        self.state.set_position(SEARCH_ROW, maximum)
        return None if root is None else build_dense_metric(root @ root.T)

    def _compute_covariance_root(self, maximum: Vector) -> np.ndarray | None:
        d, metric = self.context.dimension, self.component.metric
        state, logp = self.state, self.logp
        offsets = metric.unwhiten_offsets(np.eye(d))
        spacing = _GRADIENT_SPACING if state.has_gradient else _LOGP_SPACING
        spacing /= np.sqrt(max(self._probe_curvature(self.mixture)[1].max(), 1.0))
        gradients, moved = np.empty((2 * d + 1, d)), maximum.copy()

        def compute_decrease(offset: Vector) -> float:
            moved[:d] = maximum[:d] + offset
            return logp - state.set_position(SEARCH_ROW, moved)

        for gradient, offset in zip(gradients, [*offsets, *-offsets, np.zeros(d)], strict=True):
            if compute_decrease(spacing * offset) == np.inf:
                return None
            write_whitened_gradient(
                state, self.mixture, SEARCH_ROW, spacing / _TOLERANCE_FACTOR, gradient
            )
        hessian = (gradients[d:-1] - gradients[:d]) / (2 * spacing)
        values, vectors = np.linalg.eigh(np.nan_to_num(hessian + hessian.T) / 2)
        if not values[0] * _MAX_CONDITION > values[-1] > 0:
            return None
        root = offsets.T @ vectors / np.sqrt(values)
        squared_gradient = ((gradients[-1] @ vectors) ** 2 / values).sum()
        if squared_gradient > _MAX_SQUARED_GRADIENT[not state.has_gradient]:
            return None
        if max(compute_decrease(root[:, -1]), compute_decrease(-root[:, -1])) < _MIN_DECREASE:
            return None
        for _ in range(_MAX_HALVINGS):
            if min(compute_decrease(root[:, 0]), compute_decrease(-root[:, 0])) < _MAX_DECREASE:
                break
            root[:, 0] /= 2
        return root
