"""Fitting the latent counts of a start to its continuous coordinates.

Independent draws of counts that constrain each other are almost never feasible. A known mode's
counts are feasible, but would make every start converge to that mode. So the counts are first
optimised given the start's continuous coordinates, and then all coordinates are updated jointly.
"""

from collections import deque

import numpy as np

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.core.compiled import Matrix, Vector
from pymc_vb.core.components import Component, Mixture
from pymc_vb.core.metric import Metric
from pymc_vb.core.state import EVAL_COUNT, SCRATCH_ROW, SEARCH_ROW, State
from pymc_vb.core.structure import ModelStructure
from pymc_vb.kernels.count_gradient import PATH_LENGTH, CountGradientKernel
from pymc_vb.metrics.low_rank import LowRankFactor, build_dense_factor
from pymc_vb.search.langevin import MOVE, SCALE, apply_langevin_steps
from pymc_vb.search.lbfgs import create_scratch, maximise_logp

_CONDITIONAL_ITERATIONS = 30  # of L-BFGS, in the counts alone
_JOINT_ITERATIONS = 200  # of L-BFGS, in all coordinates
_SEGMENT_STEPS = 20  # Langevin steps between checks
_MAX_SEGMENT_COUNT = 40  # enough to follow a curved ridge for tens of standard deviations
_RECENT_SEGMENT_COUNT = 4  # if none rounds to a feasible path, the search has left the support
_INITIAL_SCALE = 0.3  # of the Langevin steps, since the metric is that of another region
_NEAR_VARIANCE = 2.0  # mean squared distance between two draws of a mode, in standard deviations
_LOGP_SD_COUNT = 2.0  # standard deviations of the logp difference between two draws of a mode
_FIXED_VARIANCE = 1e-30  # of a coordinate that must not move


class RelaxedSearch:
    """A local search on the relaxed density, along the directions of `kernel` with its metric."""

    def __init__(self, context: WarmupContext, kernel: CountGradientKernel) -> None:
        target, size, d = context.target, context.prior.origin.size, kernel.continuous_count
        assert target.relaxed_logp
        relaxed = target._replace(
            logp=target.relaxed_logp, structure=ModelStructure(size), has_gradient=True
        )
        self._context, self._kernel, self._state = context, kernel, State(relaxed, context.rng)
        self._scratch, joint = create_scratch(self._state), kernel.covariance
        conditional = joint - joint[:, :d] @ np.linalg.solve(joint[:d, :d], joint[:d])
        conditional[:d] = conditional[:, :d] = 0
        self._conditional, self._joint = map(self._create_mixture, (conditional, joint))
        self._sd = np.sqrt(joint.diagonal()[:d]) * kernel.tuning[PATH_LENGTH] / (np.pi / 2)

    def _create_mixture(self, covariance: Matrix) -> Mixture:
        size, indices = self._state.position.shape[1], self._kernel.indices
        covariance = covariance + _FIXED_VARIANCE * np.eye(indices.size)
        scale = np.full(size, np.sqrt(_FIXED_VARIANCE))
        scale[indices] = np.sqrt(covariance.diagonal())
        factor = build_dense_factor(covariance)
        basis = np.zeros((indices.size, size))
        basis[:, indices] = factor.basis
        metric = Metric(scale, LowRankFactor(basis, factor.root_values))
        return Mixture([Component(np.zeros(size), metric)])

    def find_position(self, start: Vector, known: Vector) -> Vector | None:
        """Return the last feasible position of a search from `start` towards `known`, or None.

        The search maximises up to the logp of `known`, and then samples. A joint maximum has
        too few events, since its density ignores the number of neighbouring paths.
        """
        context, state = self._context, self._state
        continuous = self._kernel.indices[: self._kernel.continuous_count]
        start, known = context.state.to_model(start), context.state.to_model(known)
        target_logp, end = state.set_position(SEARCH_ROW, known), start.copy()
        is_fixed = np.arange(end.size) < context.dimension
        is_fixed[continuous] = False
        end[is_fixed] = known[is_fixed]  # so that these terms are equal in both densities
        stages = (self._conditional, _CONDITIONAL_ITERATIONS), (self._joint, _JOINT_ITERATIONS)
        for mixture, iterations in stages:
            if state.set_position(SEARCH_ROW, end) == -np.inf:
                return None
            maximise_logp(
                state, mixture, self._scratch, iterations, np.inf, target_logp, end, False
            )

        min_logp = target_logp - _LOGP_SD_COUNT * np.sqrt(self._kernel.indices.size)
        recent = deque[Vector | None](maxlen=_RECENT_SEGMENT_COUNT)
        buffer = np.zeros((MOVE + 1, start.size))
        buffer[SCALE], end = _INITIAL_SCALE, state.position[SEARCH_ROW]
        for remaining in reversed(range(_MAX_SEGMENT_COUNT)):
            previous_logp = state.logp[SEARCH_ROW]
            apply_langevin_steps(state, self._joint, buffer, _SEGMENT_STEPS)
            buffer[SCALE] = buffer[SCALE].clip(max=1)
            position, logp = self._round_counts(start, end), state.logp[SEARCH_ROW]
            recent.append(position)
            offsets = (end - known)[continuous] / self._sd
            is_near = offsets @ offsets <= _NEAR_VARIANCE * offsets.size
            is_stalled = logp + remaining * abs(logp - previous_logp) < min_logp - start.size
            if is_stalled or (is_near and logp > min_logp and position is not None):
                break
        context.add_eval_count(int(state.counters[EVAL_COUNT]))
        state.counters[EVAL_COUNT] = 0
        return next((each for each in reversed(recent) if each is not None), None)

    def _round_counts(self, start: Vector, end: Vector) -> Vector | None:
        """Return `end` rounded to the lattice of `start`, as a sampler position, if feasible."""
        kernel, state, rounded = self._kernel, self._context.state, start.copy()
        continuous = kernel.indices[: kernel.continuous_count]
        rounded[continuous] = end[continuous]
        rounded[kernel.indices] += (
            np.rint(kernel.dual @ (end - start)[kernel.indices]) @ kernel.basis
        )
        position = state.from_model(rounded)
        return position if state.set_position(SCRATCH_ROW, position) > -np.inf else None
