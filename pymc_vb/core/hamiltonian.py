"""Hamiltonian proposals whose step size is refined where the density is stiff."""

import numpy as np

from pymc_vb.core.compiled import Int, Matrix, Struct, Vector, jit_function, jit_helper, jit_inline
from pymc_vb.core.components import (
    Mixture,
    apply_factor,
    compute_dot,
    record_acceptance,
    whiten_row,
)
from pymc_vb.core.metric import COVARIANCE, INVERSE_ROOT_TRANSPOSE, PRECISION
from pymc_vb.core.mixture import compute_student_logp
from pymc_vb.core.state import (
    DIVERGENCE_COUNT,
    FIRST_DRIVER_VECTOR,
    FULLY_REFINED_COUNT,
    KINETIC_ENERGY,
    NONFINITE_GRADIENT_COUNT,
    OFFSET_VECTOR,
    PRODUCT_VECTOR,
    PROPOSAL_ROW,
    REFINED_COUNT,
    SCRATCH_ROW,
    SMOOTH_ACCEPTANCE_SUM,
    TARGET_ROW,
    State,
    compute_acceptance,
    copy_row,
    evaluate_row,
)

STABLE, UNSTABLE, OUTSIDE_SUPPORT = range(3)  # outcomes of a trajectory
COMMITTED, PENDING = range(2)  # entries of `TrajectoryBuffer.counts`
_VELOCITY, _FORCE, _ACCELERATION, _INITIAL_MOMENTUM, _MOMENTUM, _REVERSE_MOMENTUM = range(
    FIRST_DRIVER_VECTOR, FIRST_DRIVER_VECTOR + 6
)

_STABLE_ENERGY_RANGE = 4.0  # nats along a trajectory, above which the step size is halved
_DIVERGENT_ENERGY_RANGE = 1000.0  # nats, as in NUTS
_MIN_DISCONTINUITY = 0.01  # nats in one step; a smaller energy change is integration error
_DISCONTINUITY_RATIO = 50.0  # of one step's energy change to the mean of the earlier steps
_PATH_JITTER = 0.35  # relative half-width of the path length, which prevents resonance
_MAX_REFINEMENT_COST = 8  # times the unrefined step count, unless that takes under 1 ms


class TrajectoryBuffer(Struct):
    """Positions and gradients along accepted trajectories, recorded for adaptation."""

    points_per_trajectory: Int
    position: Matrix
    gradient: Matrix
    counts: Vector

    def __init__(
        self, state: State, trajectory_count: int = 0, points_per_trajectory: int = 1
    ) -> None:
        self.points_per_trajectory, self.counts = points_per_trajectory, np.zeros(2)
        shape = trajectory_count * points_per_trajectory, state.gradient.shape[1]
        self.position, self.gradient = np.empty(shape), np.empty(shape)
        self.pack_fields()


@jit_helper
def _compute_force(
    state: State, mixture: Mixture, k: int, row: int, beta: float, force: Vector
) -> float:
    """Write the scaled tempered gradient of `row` to `force`, and return the potential energy.

    One component approximates the reference. The move remains exact, since the Metropolis test
    uses the full density.
    """
    gradient, scale = state.gradient, mixture.scale
    for i in range(force.size):
        force[i] = beta * gradient[row, i] * scale[k, i]
    potential = -beta * state.logp[row]
    if beta < 1 and mixture.n_reference > 0:
        anchor, product = mixture.anchor[k], state.work[PRODUCT_VECTOR]
        whiten_row(state, mixture, anchor, row, PRECISION, product)
        radius_squared = compute_dot(product, state.work[OFFSET_VECTOR])
        potential -= (1 - beta) * compute_student_logp(mixture, radius_squared)
        coefficient = (1 - beta) * (mixture.df + force.size) / (mixture.df + radius_squared)
        for i in range(force.size):
            force[i] -= coefficient * product[i] * scale[k, i] / scale[anchor, i]
    return potential


@jit_function
def integrate_trajectory(
    state: State,
    mixture: Mixture,
    buffer: TrajectoryBuffer,
    k: int,
    row: int,
    beta: float,
    momentum: Vector,
    step_size: float,
    step_count: int,
    tolerance: float,
) -> tuple[int, float, float, float]:
    """Apply `step_count` leapfrog steps to `row` and `momentum` in place.

    The kick and drift coefficients solve a harmonic oscillator of the component's frequency
    exactly, so only the deviation of the curvature from its mean causes an energy error.

    Returns the outcome, the energy error that a smaller step would reduce, and the initial and
    final kinetic energies. That error excludes discontinuities of the density and steps with a
    non-finite gradient. It is NaN if the trajectory left the support.
    """
    position, scale, frequency = state.position, mixture.scale, mixture.frequency[k]
    velocity, force = state.work[_VELOCITY], state.work[_FORCE]
    acceleration = state.work[_ACCELERATION]
    kick = np.tan(frequency * step_size / 2) / frequency
    drift = np.sin(frequency * step_size) / frequency
    apply_factor(mixture, k, COVARIANCE, momentum, velocity)
    initial = kinetic = 0.5 * compute_dot(momentum, velocity)
    error = variation = 0.0
    previous = _compute_force(state, mixture, k, row, beta, force) + kinetic
    min_energy = max_energy = previous
    apply_factor(mixture, k, COVARIANCE, force, acceleration)
    stride = -(-step_count // buffer.points_per_trajectory)
    for n in range(step_count):
        power_change, nonfinite_count = 0.0, state.counters[NONFINITE_GRADIENT_COUNT]
        for i in range(momentum.size):
            momentum[i] += kick * force[i]
            velocity[i] += kick * acceleration[i]
            position[row, i] += drift * scale[k, i] * velocity[i]
            power_change -= force[i] * velocity[i]
        if evaluate_row(state, row) == -np.inf:
            if not 0.5 * compute_dot(momentum, velocity) - kinetic < _DIVERGENT_ENERGY_RANGE:
                return UNSTABLE, np.inf, initial, kinetic
            # At the first step, a logp of -inf may be an overflow that a smaller step avoids.
            return (OUTSIDE_SUPPORT if n else UNSTABLE), np.nan, initial, kinetic
        energy = _compute_force(state, mixture, k, row, beta, force)
        apply_factor(mixture, k, COVARIANCE, force, acceleration)
        for i in range(momentum.size):
            power_change += force[i] * velocity[i]
            momentum[i] += kick * force[i]
            velocity[i] += kick * acceleration[i]
        kinetic = 0.5 * compute_dot(momentum, velocity)
        energy += kinetic
        min_energy, max_energy = min(min_energy, energy), max(max_energy, energy)
        change, previous = energy - previous, energy
        # In a smooth density, a step's energy error is bounded by its change in force.
        limit = _MIN_DISCONTINUITY + _DISCONTINUITY_RATIO * variation / max(n, 1)
        is_sudden = abs(change) > (limit if n else _STABLE_ENERGY_RANGE)
        is_discontinuous = (
            abs(change) > drift * abs(power_change)
            and abs(kinetic - initial) < _DIVERGENT_ENERGY_RANGE
            and (is_sudden or state.counters[NONFINITE_GRADIENT_COUNT] > nonfinite_count)
        )
        if not is_discontinuous:
            error, variation = error + change, variation + abs(change)
        if not (np.isfinite(energy) and max_energy - min_energy < tolerance):
            return UNSTABLE, error if is_discontinuous else np.inf, initial, kinetic
        slot = int(buffer.counts[PENDING])
        is_recorded = row == PROPOSAL_ROW and (step_count - 1 - n) % stride == 0
        if is_recorded and slot < len(buffer.position):
            for i in range(momentum.size):
                buffer.position[slot, i] = position[row, i]
                buffer.gradient[slot, i] = state.gradient[row, i]
            buffer.counts[PENDING] += 1
    return STABLE, error, initial, kinetic


@jit_inline
def propose_hamiltonian(
    state: State,
    mixture: Mixture,
    buffer: TrajectoryBuffer,
    k: int,
    row: int,
    beta: float,
    path_factor: float,
) -> tuple[float, float]:
    """Write a proposal from `row` to PROPOSAL_ROW; return the initial and final kinetic energy.

    The step size is halved until the trajectory is stable. For reversibility the final energy is
    infinite if the reverse trajectory would have been stable at a larger step: the rule of
    WALNUTS (Bou-Rabee, Carpenter, Kleppe and Liu, 2025), applied to a whole trajectory.
    """
    rng, initial_momentum = state.rng, state.work[_INITIAL_MOMENTUM]
    momentum, reverse_momentum = state.work[_MOMENTUM], state.work[_REVERSE_MOMENTUM]
    for i in range(momentum.size):
        momentum[i] = rng.standard_normal()
    apply_factor(mixture, k, INVERSE_ROOT_TRANSPOSE, momentum, initial_momentum)
    path = path_factor * mixture.path[k] * (1 + _PATH_JITTER * (2 * rng.random() - 1))
    step_count = int(min(np.ceil(path / mixture.step[k]), mixture.max_steps))
    step_size = min(path / step_count, mixture.step[k])

    max_step_count = max(_MAX_REFINEMENT_COST * step_count, state.evals_per_millisecond)
    level, max_level, unrefined_acceptance = 0, mixture.refinements[k], 0.0
    while True:
        copy_row(state, row, PROPOSAL_ROW)
        for i in range(momentum.size):
            momentum[i] = initial_momentum[i]
        buffer.counts[PENDING] = buffer.counts[COMMITTED]
        outcome, error, initial, final = integrate_trajectory(
            state, mixture, buffer, k, PROPOSAL_ROW, beta, momentum,
            step_size / 2**level, min(step_count << level, max_step_count),
            _DIVERGENT_ENERGY_RANGE if level == max_level else _STABLE_ENERGY_RANGE,
        )  # fmt: skip
        if level == 0:
            unrefined_acceptance = compute_acceptance(-error)
        if outcome != UNSTABLE or level == max_level:
            break
        level += 1

    is_outside = outcome == OUTSIDE_SUPPORT  # no step size would prevent this outcome
    is_recorded = path_factor >= 1  # exclude short steps from step size adaptation
    if is_recorded and not is_outside:
        record_acceptance(mixture, k, unrefined_acceptance)
    if is_recorded and row <= TARGET_ROW:
        state.counters[DIVERGENCE_COUNT] += error == np.inf
        state.counters[REFINED_COUNT] += level > 0
        state.counters[FULLY_REFINED_COUNT] += level == max_level
        state.counters[SMOOTH_ACCEPTANCE_SUM] += 1.0 if is_outside else unrefined_acceptance
        state.counters[KINETIC_ENERGY] = initial
    if outcome != STABLE:
        return initial, np.inf

    for coarser in range(level - 1, -1, -1):
        copy_row(state, PROPOSAL_ROW, SCRATCH_ROW)
        for i in range(momentum.size):
            reverse_momentum[i] = -momentum[i]
        outcome = integrate_trajectory(
            state, mixture, buffer, k, SCRATCH_ROW, beta, reverse_momentum,
            step_size / 2**coarser, min(step_count << coarser, max_step_count),
            _STABLE_ENERGY_RANGE,
        )[0]  # fmt: skip
        if outcome != UNSTABLE:
            return initial, np.inf
    return initial, final
