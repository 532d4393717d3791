"""Sub-Metropolis-Hastings moves with a user's proposal, alone or mixed with a random walk."""

from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
from numba import types

from pymc_vb.core.compiled import (
    ZERO,
    Bytes,
    Rng,
    Struct,
    jit_function,
    jit_helper,
    make_index_constants,
)
from pymc_vb.core.components import Mixture, record_acceptance, whiten_row
from pymc_vb.core.metric import INVERSE_ROOT
from pymc_vb.core.numba_internals import call_with_fallback
from pymc_vb.core.state import PROPOSAL_ROW, TARGET_ROW, State, compute_acceptance, evaluate_row
from pymc_vb.metropolis.walk import (
    WHITENED_CURRENT,
    WHITENED_STEP,
    RandomWalk,
    compute_log_hastings,
    compute_walk_logp,
    propose_walk,
    resolve_proposal,
)

# The values of a proposal function's `request` argument.
MASS, DRAW, DENSITY = make_index_constants(3)

PROPOSAL_SIGNATURE = types.float64(
    types.int64,
    types.float64[::1],
    types.float64[::1],
    Rng.__metadata__[0],  # type: ignore[attr-defined]
    types.uint8[::1],
)

INVALID_MASS_MESSAGE = (
    "mass is the probability of making a proposal, so it must lie in [0, 1] wherever the "
    "posterior is positive. Rescale it, or clip it with pt.clip."
)


class Proposal(Struct):
    """A compiled `function(request, origin, destination, rng, memory)` of two positions.

    MASS returns the total mass of q(origin, ·), or -inf if the distribution's parameters are
    invalid there. DRAW fills `destination`, and returns -inf if the draw is not a valid position.
    DENSITY returns the log of the normalised density of `destination`. `cost` is a static
    estimate of the microseconds that `function` adds to a transition.
    """

    function: Annotated[Callable[..., float], types.FunctionType(PROPOSAL_SIGNATURE)]
    memory: Bytes

    def __init__(self, function: Any, memory: Bytes, cost: float) -> None:
        self.function, self.memory, self.cost = function, memory, cost
        self.pack_fields()


@jit_function
def call_proposal(
    state: State, proposal: Proposal, request: int, origin: int, destination: int
) -> float:
    """Return the result of `request` on rows `origin` and `destination`, or -inf if it fails."""
    position = state.position
    arguments = request, position[origin], position[destination], state.rng, proposal.memory
    return call_with_fallback(-np.inf, proposal.function, arguments)


@jit_helper
def _compute_mass(state: State, proposal: Proposal, row: int) -> float:
    mass = call_proposal(state, proposal, MASS, row, row)
    if mass == -np.inf:
        return 0.0
    if not 0 <= mass <= 1:
        raise ValueError(INVALID_MASS_MESSAGE)
    return mass


@jit_helper
def _compute_log_q(
    state: State, proposal: Proposal, mass: float, origin: int, destination: int
) -> float:
    """Return the log of the unnormalised q(origin, destination), whose total is `mass`."""
    if mass == 0:
        return -np.inf
    density = call_proposal(state, proposal, DENSITY, origin, destination)
    return -np.inf if np.isnan(density) else np.log(mass) + density


@jit_function
def apply_hastings_moves(
    state: State, mixture: Mixture, walk: RandomWalk, proposal: Proposal, n: int
) -> None:
    """Apply `n` transitions of M_q, where q mixes `proposal` with `walk`.

    See Roberts and Rosenthal (2008), section 6. The ratio uses the unnormalised q, so includes both
    masses. The target is evaluated before q(y, x), which may be undefined outside the support.
    """
    whitened, current = state.work[WHITENED_STEP], state.work[WHITENED_CURRENT]
    for _ in range(n):
        mass, is_walk = _compute_mass(state, proposal, TARGET_ROW), state.rng.random() < walk.weight
        is_proposed, log_ratio = is_walk, -np.inf
        if is_walk:
            propose_walk(state, mixture, walk, whitened)
        elif state.rng.random() < mass:
            is_proposed = call_proposal(state, proposal, DRAW, TARGET_ROW, PROPOSAL_ROW) > -np.inf
        if is_proposed and evaluate_row(state, PROPOSAL_ROW) > -np.inf:
            forward = _compute_log_q(state, proposal, mass, TARGET_ROW, PROPOSAL_ROW)
            new_mass = _compute_mass(state, proposal, PROPOSAL_ROW)
            backward = _compute_log_q(state, proposal, new_mass, PROPOSAL_ROW, TARGET_ROW)
            hastings = backward - forward
            if walk.weight > 0:
                if not is_walk:
                    whiten_row(state, mixture, ZERO, PROPOSAL_ROW, INVERSE_ROOT, whitened)
                    whiten_row(state, mixture, ZERO, TARGET_ROW, INVERSE_ROOT, current)
                    for i in range(whitened.size):
                        whitened[i] -= current[i]
                density = compute_walk_logp(state, mixture, walk, whitened) - mixture.log_volume[0]
                hastings = compute_log_hastings(walk, density, forward, backward)
            if is_walk or forward > -np.inf:
                log_ratio = state.logp[PROPOSAL_ROW] - state.logp[TARGET_ROW] + hastings
        resolve_proposal(state, log_ratio)
        if is_walk:
            record_acceptance(mixture, ZERO, compute_acceptance(log_ratio))
