"""Small generated models whose states can be enumerated, and a test of detailed balance on them.

Each has one continuous parameter, which is enumerated on a fine grid. Its data are drawn from a
seed, so that one compiled density serves every instance.
"""

from contextlib import nullcontext
from functools import cache
from itertools import product
from unittest.mock import patch

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.adaptation.count_metric import fit_gradient_kernel
from pymc_vb.adaptation.histograms import fit_histograms
from pymc_vb.adaptation.settings import Settings
from pymc_vb.core.components import Component
from pymc_vb.core.config import SamplerConfig
from pymc_vb.core.local_moves import apply_kernels
from pymc_vb.core.metric import Metric
from pymc_vb.core.mixture import compute_reference_logp
from pymc_vb.core.state import TARGET_ROW
from pymc_vb.density.density import Density
from pymc_vb.kernels.count_gradient import CountGradientKernel

DRAW_COUNT = 20_000
MAX_Z_SCORE = 4.5
GRID = np.linspace(-6, 6, 81)
MAX_CELL_LOG_RATIO = 0.7  # nats between a grid point and any point of its cell


def add_hidden_chain(theta, weights):
    """Three states with asymmetric transitions, which are impossible for `weights` below -0.8."""
    state = pm.Categorical("state", [0.5, 0.3, 0.2], shape=4)
    links = pt.where((weights[:3, :3] < -0.8) & ~np.eye(3, dtype=bool), -np.inf, weights[:3, :3])
    # The large terms cancel, but only one step later, so unscaled filtering would underflow.
    pm.Potential("offsets", 2000.0 * state[:-1])
    pm.Potential("links", links[state[:-1], state[1:]] - 2000.0 * state[:-1])
    pm.Potential("emissions", 0.2 * theta * weights[3, :4] * state)
    return [3] * 4


def add_occupancy(theta, weights):
    """A hidden chain in which a positive count makes one state impossible."""
    occupied = pm.Bernoulli("occupied", 0.5, shape=4, initval=np.ones(4, int))
    pm.Potential("persistence", weights[0, :3] * pt.eq(occupied[1:], occupied[:-1]))
    pm.Binomial("count", 1, pt.sigmoid(theta + weights[1, :4]) * occupied, shape=4)
    return [2] * 8


def add_parameter_check(theta, weights):
    """The check that a probability is at most 1 rejects states whose terms are finite."""
    exposure = pm.Bernoulli("a", 0.5, shape=4) + pm.Bernoulli("b", 0.2, shape=4)
    probability = 0.1 + 0.9 * pt.sigmoid(theta + 0.3 * weights[0, :4]) * exposure
    pm.Potential("y", 1.0 * pm.logp(pm.Bernoulli.dist(probability), 1))
    return [2] * 8


def add_ring(theta, weights):
    """Spins that each interact with two neighbours."""
    spin = pm.Bernoulli("spin", pt.sigmoid(0.3 * theta - 0.2), shape=8)
    pm.Potential("coupling", (1 + weights.ravel()[:8]) * pt.eq(spin, spin[np.arange(8) - 1]))
    return [2] * 8


def add_fixed_total(theta, weights):
    """No single count can change."""
    pm.Multinomial("counts", 5, pt.special.softmax(weights[0, :3] + theta * np.r_[0.5, 0, 0]))
    return [6] * 3


def add_dependent_counts(theta, weights):
    """Counts that are strongly correlated with `theta`."""
    pm.Binomial("counts", 15, pt.sigmoid(1.2 * theta + 0.3 * weights[0, :2]))
    return [16] * 2


def add_compartment(theta, weights):
    """Two departures from one compartment, whose total is observed."""
    counts = pm.DiscreteUniform("counts", 0, 17, shape=2, initval=[5, 5])
    remaining = 17 - pt.cumsum(counts)
    departures = pm.Binomial.dist(
        remaining + counts, pt.sigmoid(0.5 * theta + 0.2 * weights[0, :2])
    )
    pm.Potential("departures", pm.logp(departures, counts))
    pm.Normal("remaining", remaining[-1], 1.2, observed=4.0)
    return [18] * 2


def add_table(theta, weights):
    """A table whose row totals are fixed."""
    log_odds = weights[:2, :2] + 0.3 * theta * np.eye(2)
    pm.Multinomial("table", [3, 2], pt.special.softmax(log_odds, axis=1))
    return [4, 4, 3, 3]


MODELS = [
    add_hidden_chain,
    add_occupancy,
    add_parameter_check,
    add_ring,
    add_fixed_total,
    add_dependent_counts,
    add_compartment,
    add_table,
]


def allow_short_counts(add_variables):
    """Give two counts the moves of an array, since a longer one would have too many states."""
    is_short = add_variables is add_compartment
    name = "pymc_vb.density.structure_fields._MIN_COUNT_ARRAY_SIZE"
    return patch(name, 2) if is_short else nullcontext()


@cache
def compile_model(add_variables):
    with pm.Model() as model:
        sizes = add_variables(pm.Normal("theta", 0, 1.2), pm.Data("weights", np.zeros((4, 4))))
    states = np.array(list(product(GRID, *map(range, sizes))))
    with allow_short_counts(add_variables):
        density = Density(model, model.value_vars, structured=True)
    return density, model.compile_logp(), states


@cache
def enumerate_model(add_variables, seed):
    """Return the data, and PyMC's own log density at every state."""
    density, compute_logp, states = compile_model(add_variables)
    data = {"weights": np.random.default_rng(seed).normal(size=(4, 4))}
    pm.set_data(data, model=density.model)
    point = density.model.initial_point(0)
    return data, np.array([compute_logp(density.layout.update_point(point, x)) for x in states])


def create_context(add_variables, seed, rng):
    """Return a context for the model with the data of `seed`."""
    density = compile_model(add_variables)[0]
    pm.set_data(enumerate_model(add_variables, seed)[0], model=density.model)
    with allow_short_counts(add_variables):
        density.reload_data()
    return WarmupContext(density.target, Settings(), density.prior, rng)


def prepare_case(add_variables, seed, beta):
    """Return a context, a reference with two components, and exact draws at `beta`."""
    components, starts = draw_exact_starts(add_variables, seed, beta)
    context = create_context(add_variables, seed, np.random.default_rng([seed, 1]))
    return context, context.create_mixture(components, n_reference=2), starts.copy()


@cache
def draw_exact_starts(add_variables, seed, beta):
    """Return the two components of a reference, and exact draws at `beta`."""
    context = create_context(add_variables, seed, np.random.default_rng(seed))
    states, logps = compile_model(add_variables)[2], enumerate_model(add_variables, seed)[1]
    state, rng = context.state, context.rng
    states, logps = states[np.isfinite(logps)], logps[np.isfinite(logps)]
    histograms = [fit_histograms(rng.choice(states, 12)[:, 1:], state) for _ in range(2)]
    components = [
        Component(np.array([centre]), Metric(np.array([0.8])), each)
        for centre, each in zip((-0.7, 0.5), histograms, strict=True)
    ]
    mixture = context.create_mixture(components, n_reference=2)
    for index, position in enumerate(states if beta < 1 else ()):
        state.position[TARGET_ROW] = position
        reference_logp = compute_reference_logp(state, mixture, TARGET_ROW)
        logps[index] = beta * logps[index] + (1 - beta) * reference_logp
    indices = rng.choice(len(states), 4 * DRAW_COUNT, p=special.softmax(logps))
    return components, jitter_parameter(state, mixture, beta, states[indices], logps[indices])


def jitter_parameter(state, mixture, beta, positions, grid_logps):
    """Move the parameter within its grid cell, and restore exactness by rejection sampling."""
    positions[:, 0] += (GRID[1] - GRID[0]) * (state.rng.random(len(positions)) - 0.5)
    kept = []
    for position, grid_logp in zip(positions, grid_logps, strict=True):
        logp = state.set_position(TARGET_ROW, position)
        logp = beta * logp + (1 - beta) * compute_reference_logp(state, mixture, TARGET_ROW)
        if logp - grid_logp > MAX_CELL_LOG_RATIO - state.rng.exponential():
            kept.append(position)
        if len(kept) == DRAW_COUNT:
            return np.array(kept)
    raise AssertionError("The compiled density is below PyMC's.")


def apply_once(context, mixture, kernels, starts, beta):
    """Return the result of one application of `kernels` to each of `starts`."""
    state, ends = context.state, np.empty_like(starts)
    state.set_config(SamplerConfig(tuple(kernels)))
    for start, end in zip(starts, ends, strict=True):
        state.set_position(TARGET_ROW, start)
        apply_kernels(state, mixture, TARGET_ROW, beta, True)
        end[:] = state.position[TARGET_ROW]
    return ends


def compute_balance_z_score(starts, ends):
    """Return the largest z-score against the hypothesis that (start, end) is exchangeable.

    That covers changes in the features' means and covariances, and any net flow between two.
    """
    thresholds = np.quantile(starts, [0.3, 0.7], axis=0, method="lower")[:, None]
    x, y = (np.hstack([np.ones((len(z), 1)), *(z > thresholds)]) for z in (starts, ends))
    scores = []
    for a in range(x.shape[1]):
        for changes in (x[:, [a]] * y - y[:, [a]] * x, x[:, [a]] * x - y[:, [a]] * y):
            scores.append(np.abs(changes.sum(0)) / np.sqrt(np.maximum((changes**2).sum(0), 1)))
    return np.max(scores)


def build_kernels(kind, context, pilot_draws):
    """Return the kernels of `kind` that warm-up would fit to `pilot_draws`."""
    if kind is CountGradientKernel and context.structure.relaxed.size:
        return [fit_gradient_kernel(context.target, pilot_draws, 0.7)]
    return kind.build_kernels(context.structure, pilot_draws)


def check_kernel_contract(kind, seed, beta):
    """Assert that `kind` moves and satisfies detailed balance, but not at a wrong temperature."""
    control_scores, move_rates = [], []
    for add_variables in MODELS:
        context, mixture, starts = prepare_case(add_variables, seed, beta)
        weights = special.softmax(enumerate_model(add_variables, seed)[1])
        pilot_draws = context.rng.choice(compile_model(add_variables)[2], 400, p=weights)
        for kernel in build_kernels(kind, context, pilot_draws):
            ends = apply_once(context, mixture, [kernel], starts, beta)
            move_rates.append((ends != starts).any(1).mean())
            z_score = compute_balance_z_score(starts, ends)
            assert z_score < MAX_Z_SCORE, f"z-score of {z_score:.1f} on {add_variables.__name__}"
            # Two applications give the control enough power for a kernel with small steps.
            ends = apply_once(context, mixture, [kernel, kernel], starts, beta / 3)
            control_scores.append(compute_balance_z_score(starts, ends))
    assert control_scores, f"Add a model to MODELS that {kind.__name__} applies to."
    assert np.median(move_rates) > 0.1, f"The kernel seldom moves: rates of {move_rates}."
    assert np.median(control_scores) > MAX_Z_SCORE, f"beta / 3 gives z-scores of {control_scores}."
