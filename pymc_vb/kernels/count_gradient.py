"""Hamiltonian moves of the latent counts together with the continuous coordinates.

A move adds noise within the counts' lattice cell, integrates the relaxed density, and rounds. The
noise is exponentially tilted by the gradient, to cancel the relaxed density's slope. The
Metropolis test uses the exact density. The trajectory is in the model's coordinates.
"""

from math import ceil
from typing import Self

import numpy as np

from pymc_vb.core.compiled import ONE, Indices, Int, Matrix, Vector, jit_helper
from pymc_vb.core.components import Mixture, compute_dot
from pymc_vb.core.kernel import Kernel
from pymc_vb.core.mixture import compute_tempered_logp
from pymc_vb.core.numba_internals import call_with_fallback
from pymc_vb.core.plugins import evaluate_plugin
from pymc_vb.core.state import (
    PROPOSAL_ROW,
    State,
    apply_metropolis_test,
    compute_acceptance,
    copy_row,
    count_evaluations,
    evaluate_row,
    write_model_position,
)
from pymc_vb.core.structure import ModelStructure
from pymc_vb.core.transform import INVERSE

#: Entries of `tuning`: the step size, the integration time and the proposal probability, then the
#: integration and overall acceptance probabilities of the latest proposal.
STEP_SIZE, PATH_LENGTH, RATE, INTEGRATION_ACCEPTANCE, ACCEPTANCE = range(5)
# Rows of `work`.
_START, _ORIGIN, _ORIGIN_VELOCITY, _FORCE, _VELOCITY, _NOISE, _SLOPE, _OFFSET = range(8)
_MAX_STEP_COUNT = 256  # in a trajectory
_MAX_ENERGY_RANGE = 10.0  # nats along a trajectory, above which it is unstable
_MAX_REFINEMENT_COUNT = 3  # step size halvings, for tails where the metric is inaccurate
_STEP_JITTER = 0.3  # half-width of the log step size, which randomises the stability limit
_PATH_JITTER = 0.4  # relative half-width of the integration time, which prevents resonance
_MIN_SLOPE = 1e-8  # below which the noise is uniform


class CountGradientKernel(Kernel):
    """Moves the coordinates `indices`, of which the continuous ones come first.

    Counts change by integer combinations of the rows of `basis`, and `dual` gives the coefficients
    of a displacement. The velocity is `root` times a standard normal vector. A count x whose entry
    k of `log_rates` is positive moves in the coordinate log(x + 1) / k.
    """

    is_tuned = True
    indices: Indices
    continuous_count: Int
    basis: Matrix
    dual: Matrix
    root: Matrix
    covariance: Matrix
    log_rates: Vector
    tuning: Vector
    position: Vector
    gradient: Vector
    work: Matrix

    def __init__(
        self,
        structure: ModelStructure,
        indices: Indices,
        basis: Matrix,
        root: Matrix,
        log_rates: Vector,
        step_size: float,
        path_length: float,
    ) -> None:
        self.indices, self.tuning = indices, np.array([step_size, path_length, 1, 0, 0])
        self.basis, self.root = np.ascontiguousarray(basis), np.ascontiguousarray(root)
        self.dual, self.covariance = np.linalg.solve(basis @ basis.T, basis).copy(), root @ root.T
        self.position, self.gradient = np.zeros((2, structure.n_continuous + structure.n_swept))
        self.log_rates, self.work = log_rates, np.zeros((_OFFSET + 1, indices.size))
        self.continuous_count = int((indices < structure.n_continuous).sum())
        self.pack_fields()

    @property
    def evaluation_count(self) -> int:  # type: ignore[override]
        """The mean evaluation count per application, including the trajectory's endpoints."""
        step_count = min(self.tuning[PATH_LENGTH] / self.tuning[STEP_SIZE], _MAX_STEP_COUNT)
        return ceil(self.tuning[RATE] * (step_count + 4))

    @classmethod
    def build_kernels(cls, structure: ModelStructure, samples: Matrix | None) -> list[Self]:
        """Return an empty list: `adaptation.counts` fits this kernel to the relaxed density."""
        return []


@CountGradientKernel.implement
def apply_count_gradient(
    kernel: CountGradientKernel, state: State, mixture: Mixture, row: int, beta: float
) -> None:
    """Propose a trajectory from `row` with probability `beta` × RATE, omitting reference forces."""
    if state.rng.random() > beta * kernel.tuning[RATE]:
        return
    position, indices, start = kernel.position, kernel.indices, kernel.work[_START]
    noise, slope, offset = kernel.work[_NOISE], kernel.work[_SLOPE], kernel.work[_OFFSET]
    d, rank = kernel.continuous_count, len(kernel.basis)
    kernel.tuning[INTEGRATION_ACCEPTANCE], kernel.tuning[ACCEPTANCE] = np.nan, 0.0
    log_ratio = write_model_position(state, row) - compute_tempered_logp(state, mixture, row, beta)
    for i in range(position.size):
        position[i] = state.model_position[i]
    for i in range(indices.size):
        start[i] = position[indices[i]]
    if not _write_slopes(kernel, state, beta):
        return
    for r in range(rank):
        noise[r] = _draw_noise(slope[r], state.rng.random())
        log_ratio -= _compute_noise_logp(slope[r], noise[r])
    _write_counts(kernel, d, noise)
    log_ratio -= _propose_trajectory(kernel, state, beta)
    if not log_ratio > -np.inf:
        return

    for i in range(indices.size):
        offset[i] = position[indices[i]] - start[i]
    for r in range(rank):
        noise[r] = compute_dot(kernel.dual[r], offset)
    for r in range(rank):
        offset[r] = np.floor(noise[r] + 0.5)
        noise[r] -= offset[r]
    _write_counts(kernel, d, offset)
    copy_row(state, row, PROPOSAL_ROW)
    proposal = state.position[PROPOSAL_ROW]
    for i in range(position.size):
        proposal[i] = position[i]
    for index in range(len(state.transform_table) - 1, -1, -1):
        evaluate_plugin(state.transform_table, index, (INVERSE, proposal, proposal))
    if evaluate_row(state, PROPOSAL_ROW) == -np.inf or not _write_slopes(kernel, state, beta):
        return
    for r in range(rank):
        log_ratio += _compute_noise_logp(slope[r], noise[r])
    log_ratio += compute_tempered_logp(state, mixture, PROPOSAL_ROW, beta)
    log_ratio -= write_model_position(state, PROPOSAL_ROW)
    kernel.tuning[ACCEPTANCE] = compute_acceptance(log_ratio)
    apply_metropolis_test(state, row, log_ratio)


@jit_helper
def _evaluate_force(kernel: CountGradientKernel, state: State, beta: float) -> float:
    """Write the force at `kernel.position`, and return the potential, or NaN if non-finite."""
    count_evaluations(state, ONE)
    arguments, force = (kernel.position, kernel.gradient, state.memory), kernel.work[_FORCE]
    logp, total = call_with_fallback(np.nan, state.relaxed_logp, arguments), 0.0
    for i in range(force.size):
        force[i] = beta * kernel.gradient[kernel.indices[i]]
        total += force[i]
    return -beta * logp if np.isfinite(logp + total) else np.nan


@jit_helper
def _write_slopes(kernel: CountGradientKernel, state: State, beta: float) -> bool:
    """Write the derivative along each row of `kernel.basis`; return whether the force is finite."""
    is_finite = np.isfinite(_evaluate_force(kernel, state, beta))
    for r in range(len(kernel.basis)):
        kernel.work[_SLOPE, r] = compute_dot(kernel.basis[r], kernel.work[_FORCE])
    return is_finite


@jit_helper
def _write_counts(kernel: CountGradientKernel, d: int, coefficients: Vector) -> None:
    """Set the counts in `kernel.position` to their start plus `coefficients` @ `kernel.basis`."""
    basis, counts = kernel.basis, kernel.work[_VELOCITY]
    for i in range(counts.size):
        counts[i] = kernel.work[_START, i]
    for r in range(len(basis)):
        coefficient = coefficients[r]
        for i in range(counts.size):
            counts[i] += coefficient * basis[r, i]
    for i in range(d, counts.size):
        kernel.position[kernel.indices[i]] = counts[i]


@jit_helper
def _draw_noise(slope: float, uniform: float) -> float:
    """Return the `uniform` quantile of the density proportional to exp(`slope` u) on (−½, ½)."""
    if abs(slope) < _MIN_SLOPE:
        return uniform - 0.5
    return np.sign(slope) * (0.5 + np.log1p(uniform * np.expm1(-abs(slope))) / abs(slope))


@jit_helper
def _compute_noise_logp(slope: float, noise: float) -> float:
    if abs(slope) < _MIN_SLOPE:
        return 0.0
    return slope * noise - abs(slope) / 2 - np.log(-np.expm1(-abs(slope)) / abs(slope))


@jit_helper
def _propose_trajectory(kernel: CountGradientKernel, state: State, beta: float) -> float:
    """Integrate `kernel.position`; return minus the log Hastings factor, or NaN to reject.

    As in `core.hamiltonian`, the step size is halved until the trajectory is stable, and the
    reverse trajectory must be unstable at each larger step size.
    """
    rng, tuning, work = state.rng, kernel.tuning, kernel.work
    step_size = tuning[STEP_SIZE] * np.exp(_STEP_JITTER * (2 * rng.random() - 1))
    path_length = tuning[PATH_LENGTH] * (1 + _PATH_JITTER * (2 * rng.random() - 1))
    step_count = int(min(np.ceil(path_length / step_size), _MAX_STEP_COUNT))
    for i in range(len(kernel.root)):
        work[_OFFSET, i], work[_ORIGIN, i] = (
            rng.standard_normal(),
            kernel.position[kernel.indices[i]],
        )
    for i in range(len(kernel.root)):
        work[_ORIGIN_VELOCITY, i] = compute_dot(kernel.root[i], work[_OFFSET])
    level = 0
    log_loss, error = _integrate_trajectory(kernel, state, beta, step_size, step_count)
    tuning[INTEGRATION_ACCEPTANCE] = compute_acceptance(-error)
    while np.isnan(log_loss) and level < _MAX_REFINEMENT_COUNT:
        level += 1
        log_loss, _ = _integrate_trajectory(
            kernel, state, beta, step_size / 2**level, step_count << level
        )
    if np.isnan(log_loss):
        return np.nan
    for i in range(len(kernel.root)):
        work[_ORIGIN, i], work[_ORIGIN_VELOCITY, i] = (
            kernel.position[kernel.indices[i]],
            -work[_VELOCITY, i],
        )
    for coarser in range(level):
        reverse, _ = _integrate_trajectory(
            kernel, state, beta, step_size / 2**coarser, step_count << coarser
        )
        if not np.isnan(reverse):
            return np.nan
    for i in range(len(kernel.root)):
        kernel.position[kernel.indices[i]] = work[_ORIGIN, i]
    return log_loss


@jit_helper
def _integrate_trajectory(
    kernel: CountGradientKernel, state: State, beta: float, step_size: float, step_count: int
) -> tuple[float, float]:
    """Apply `step_count` leapfrog steps; return minus the log Hastings factor and energy error.

    Both return values are NaN if the trajectory is unstable. The change in kinetic energy is the
    work of the force, so no momentum is stored.
    """
    position, indices, rates = kernel.position, kernel.indices, kernel.log_rates
    force, velocity = kernel.work[_FORCE], kernel.work[_VELOCITY]
    for i in range(velocity.size):
        position[indices[i]] = kernel.work[_ORIGIN, i]
        velocity[i] = kernel.work[_ORIGIN_VELOCITY, i]
    kinetic, log_jacobian, initial, energy, lowest, highest = 0.0, 0.0, 0.0, 0.0, np.inf, -np.inf
    for n in range(step_count + 1):
        potential, power, curvature = _evaluate_force(kernel, state, beta) - log_jacobian, 0.0, 0.0
        for i in range(force.size):
            if rates[i]:
                force[i] = rates[i] * ((position[indices[i]] + 1) * force[i] + 1)
        # The half-step momentum updates that end the previous step and begin the next.
        before, after = step_size / 2 * (n > 0), step_size / 2 * (n < step_count)
        for i in range(velocity.size):
            acceleration = compute_dot(kernel.covariance[i], force)
            power += force[i] * velocity[i]
            curvature += force[i] * acceleration
            velocity[i] += (before + after) * acceleration
            drift = 2 * after * velocity[i]
            if rates[i]:
                log_jacobian += rates[i] * drift
                drift = (position[indices[i]] + 1) * np.expm1(rates[i] * drift)
            position[indices[i]] += drift
        energy = potential + kinetic + before * (power + before * curvature / 2)
        kinetic += (before + after) * (power + (before + after) * curvature / 2)
        initial = initial if n else energy
        lowest, highest = min(lowest, energy), max(highest, energy)
        if not (np.isfinite(energy) and highest - lowest < _MAX_ENERGY_RANGE):
            return np.nan, np.nan
    return kinetic - log_jacobian, energy - initial
