"""The random walk that keeps a proposal UMID, and the accept step of every Metropolis move."""

import numpy as np

from pymc_vb.core.compiled import ZERO, Float, Struct, Vector, jit_helper
from pymc_vb.core.components import Mixture, compute_dot, write_displacement
from pymc_vb.core.state import (
    ACCEPTANCE_SUM,
    FIRST_DRIVER_VECTOR,
    MOVE_COUNT,
    PROPOSAL_ROW,
    TARGET_ROW,
    State,
    apply_metropolis_test,
    compute_acceptance,
)

#: Rows of `State.work`.
WHITENED_STEP, WHITENED_CURRENT, WHITENED_PROPOSAL = range(
    FIRST_DRIVER_VECTOR, FIRST_DRIVER_VECTOR + 3
)


class RandomWalk(Struct):
    """An MT-good increment: symmetric, positive everywhere and with exponential tails.

    It is normal in the continuous coordinates, with component 0's metric, and two-sided geometric
    in the discrete coordinates, with standard deviations `discrete_sd`. Component 0's step size
    scales both parts. `weight` is the walk's weight in the proposal mixture.
    """

    weight: Float
    discrete_sd: Vector

    def __init__(self, weight: float, discrete_sd: Vector) -> None:
        self.weight, self.discrete_sd = float(weight), discrete_sd
        self.pack_fields()


@jit_helper
def _compute_decay(sd: float) -> float:
    """Return the λ for which p(k) ∝ exp(−λ|k|) has standard deviation `sd`."""
    return 2 * np.arcsinh(np.sqrt(0.5) / sd)


@jit_helper
def propose_walk(state: State, mixture: Mixture, walk: RandomWalk, whitened: Vector) -> None:
    """Propose a random-walk step, and write its whitened continuous part to `whitened`."""
    rng, position, d = state.rng, state.position, whitened.size
    for i in range(d):
        whitened[i] = mixture.step[0] * rng.standard_normal()
    write_displacement(state, mixture, ZERO, position[TARGET_ROW], whitened, PROPOSAL_ROW)
    for j in range(walk.discrete_sd.size):
        decay = _compute_decay(mixture.step[0] * walk.discrete_sd[j])
        up, down = rng.standard_exponential() / decay, rng.standard_exponential() / decay
        increment = np.floor(up) - np.floor(down)
        position[PROPOSAL_ROW, d + j] = position[TARGET_ROW, d + j] + increment


@jit_helper
def compute_walk_logp(state: State, mixture: Mixture, walk: RandomWalk, whitened: Vector) -> float:
    """Return the log density of `walk` for the step `whitened` and the discrete increments."""
    position, step, d = state.position, mixture.step[0], whitened.size
    total = -0.5 * compute_dot(whitened, whitened) / step**2 - d * np.log(np.sqrt(2 * np.pi) * step)
    for j in range(walk.discrete_sd.size):
        decay = _compute_decay(step * walk.discrete_sd[j])
        distance = abs(position[PROPOSAL_ROW, d + j] - position[TARGET_ROW, d + j])
        total += np.log(np.tanh(decay / 2)) - decay * distance
    return total


@jit_helper
def compute_log_hastings(
    walk: RandomWalk, log_walk: float, forward: float, backward: float
) -> float:
    """Return the log Hastings factor of a mixture of `log_walk` with `forward` or `backward`."""
    log_walk, log_weight = log_walk + np.log(walk.weight), np.log1p(-walk.weight)
    reverse = np.logaddexp(backward + log_weight, log_walk)
    return reverse - np.logaddexp(forward + log_weight, log_walk)


@jit_helper
def resolve_proposal(state: State, log_ratio: float) -> bool:
    """Return whether the Metropolis test at `log_ratio` accepts, and update `state.counters`."""
    state.counters[MOVE_COUNT] += 1
    state.counters[ACCEPTANCE_SUM] += compute_acceptance(log_ratio)
    return apply_metropolis_test(state, TARGET_ROW, log_ratio)
