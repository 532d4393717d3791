"""Estimating the mass of a mode by bridge sampling with its component."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np
from scipy import optimize, special

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.core.compiled import Vector
from pymc_vb.core.latent_block import DRAW, SCORE, apply_latent_block
from pymc_vb.core.local_moves import apply_local_moves
from pymc_vb.core.metric import NORMAL_ENTROPY
from pymc_vb.core.mixture import compute_reference_logp, draw_reference
from pymc_vb.core.state import SEARCH_ROW
from pymc_vb.search.latent import score_latent_values
from pymc_vb.search.mode import BOUND_MARGIN, Mode

_MIN_OVERLAP = 0.02  # below it, the bridge has about one effective draw
_MIN_DRAW_COUNT = 40  # from the component
_MAX_DRAW_COUNT = 200  # from the component, and from the mode
_LATENT_DRAW_COUNT = 8  # draws that estimate the mean marginal logp
_DRAW_BUDGET = 1e3  # microseconds for the component's draws
_BASE_UNCERTAINTY = 5.0  # nats of error in the log mass of a poor fit
_LINEAR_UNCERTAINTY = 0.25  # additional nats per dimension
_BLOCK_COUNT = 20  # for the jackknife, each far longer than the autocorrelation time
_BRACKET_MARGIN = 30.0  # nats beyond all log ratios, which brackets the root of Bennett's equation


def estimate_log_mass(context: WarmupContext, mode: Mode, annealing_steps: int = 0) -> None:
    """Set the log mass of `mode`, with its bounds and uncertainty.

    With low overlap, the forward and backward weights give lower and upper bounds. Annealing
    with `annealing_steps` steps tightens both (bidirectional Monte Carlo; Grosse et al., 2015).
    """
    draws, beta = mode.draws, np.array([0.0, 1.0])
    affordable = _DRAW_BUDGET / context.estimate_eval_cost(mode.component)
    n = int(np.clip(affordable, _MIN_DRAW_COUNT, _MAX_DRAW_COUNT))
    if annealing_steps:  # the steps are smallest at the ends, where the variance is largest
        draws, beta, n = draws[-1:], np.sin(np.linspace(0, np.pi / 2, annealing_steps + 1)) ** 2, 1
    thinned = draws[:: 1 + len(draws) // _MAX_DRAW_COUNT]
    rows = np.linspace(0, len(mode.draws) - 1, _LATENT_DRAW_COUNT).astype(int)
    is_latent, conditionals = score_latent_values(context, mode.mixture, mode.draws[rows])
    compute_weight = partial(_compute_log_weight, context, mode, beta)
    if is_latent.any() and not annealing_steps:
        compute_weight = partial(_compute_marginal_log_weight, context, mode)
    backward = np.array([compute_weight(x) for x in thinned])
    forward = np.array([compute_weight(None) for _ in range(n)])
    mode.log_mass, overlap = estimate_log_ratio(backward, forward)
    mode.uncertainty, mode.bounds = 0.0, (mode.log_mass, mode.log_mass)
    if not annealing_steps:
        mode.overlap = overlap
    if annealing_steps or overlap < _MIN_OVERLAP:
        lower, upper = special.logsumexp(forward) - np.log(n), backward.mean()
        # Poor mixing inflates the upper bound, but not an estimate from the normal entropy. If that
        # estimate is below `lower`, it is reflected about `lower`.
        histograms = mode.component.histograms
        entropy = mode.component.metric.entropy + histograms.entropy[~is_latent].sum()
        logps = mode.logps[rows] - conditionals if is_latent.any() else mode.logps
        approximate = logps.mean() + entropy - _compute_unsampled_entropy(context, mode)
        estimate = min(upper, max(approximate, 2 * lower - approximate))
        max_uncertainty = _get_max_uncertainty(draws.shape[1])
        mode.uncertainty = min(abs(estimate - lower) / 2, max_uncertainty)
        mode.log_mass = estimate - mode.uncertainty
        if context.structure.n_swept:  # the mass is at least that of one swept value
            margin = 2 * _get_max_uncertainty(context.dimension)
            lower = max(lower, estimate - histograms.excess_entropy - margin)
        upper = min(upper + BOUND_MARGIN, estimate + max_uncertainty)
        mode.bounds = min(lower, estimate) - BOUND_MARGIN, upper


def _get_max_uncertainty(size: int) -> float:
    return _BASE_UNCERTAINTY + _LINEAR_UNCERTAINTY * size


def _compute_unsampled_entropy(context: WarmupContext, mode: Mode) -> float:
    """Return the entropy of `mode`'s continuous histograms beyond that implied by the draws' range.

    Draws in a funnel's neck span less than one bin, so the histograms overestimate their entropy.
    """
    values = mode.draws[:, context.dimension :][:, : context.structure.n_real]
    normal = NORMAL_ENTROPY + np.log(np.ptp(values, axis=0) + np.finfo(float).tiny)
    return float(np.maximum(mode.component.histograms.entropy[: normal.size] - normal, 0).sum())


def _compute_log_weight(
    context: WarmupContext, mode: Mode, beta: Vector, start: Vector | None
) -> float:
    """Return the annealed log importance weight along `beta`, from a component draw.

    If `start` is not None, the annealing runs backwards from `start`.
    """
    state, mixture, total = context.state, mode.mixture, 0.0
    if start is None:
        draw_reference(state, mixture, SEARCH_ROW)
    else:
        state.set_position(SEARCH_ROW, start)
    for before, after in pairwise((beta if start is None else beta[::-1]).tolist()):
        total += abs(after - before) * (
            state.logp[SEARCH_ROW] - compute_reference_logp(state, mixture, SEARCH_ROW)
        )
        if 0 < after < 1 and total > -np.inf:
            apply_local_moves(state, mixture, context.empty_buffer, SEARCH_ROW, after, 0, 1, 1)
    return total


def _compute_marginal_log_weight(context: WarmupContext, mode: Mode, start: Vector | None) -> float:
    """Return the log importance weight of `start` or a new draw, marginal of the latent block."""
    state, mixture = context.state, mode.mixture
    if start is None:
        draw_reference(state, mixture, SEARCH_ROW)
    else:
        state.set_position(SEARCH_ROW, start)
    conditional = apply_latent_block(state, mixture, SEARCH_ROW, DRAW if start is None else SCORE)
    log_weight = state.logp[SEARCH_ROW] - compute_reference_logp(state, mixture, SEARCH_ROW)
    if not np.isfinite(conditional):  # the component's histograms remain the proposal
        return log_weight
    values = state.position[[SEARCH_ROW], context.dimension :]
    replaced = mode.component.histograms.compute_logp(values, state.is_latent)[0]
    return log_weight + replaced - conditional


def estimate_log_ratio(at_target: Vector, at_reference: Vector) -> tuple[float, float]:
    """Return Bennett's (1976) estimate of log(Z_target / Z_reference), and the overlap.

    `at_target` and `at_reference` are log(target / reference) at draws from each distribution. The
    overlap is 1 for identical distributions, and near 0 if the estimate is unreliable.
    """

    def compute_imbalance(log_ratio: float) -> float:
        forward = _sum_log_sigmoids(at_reference - log_ratio)
        backward = _sum_log_sigmoids(log_ratio - at_target)
        return float(forward - backward + np.log(at_target.size / at_reference.size))

    finite = at_reference[np.isfinite(at_reference)]
    if finite.size == 0:
        return float(at_target.min()), 0.0
    low, high = min(at_target.min(), finite.max()), max(at_target.max(), finite.max())
    margin = _BRACKET_MARGIN + np.finfo(np.float32).eps * max(abs(low), abs(high))
    estimate = optimize.brentq(
        compute_imbalance, low - margin, high + margin, xtol=1e-4, maxiter=2000
    )
    return estimate, float(2 * special.expit(estimate - at_target).mean())


def _sum_log_sigmoids(values: Vector) -> float:
    """Return the log of the sum of sigmoid(`values`), without underflow."""
    shift = min(values.max(), 0.0)
    with np.errstate(over="ignore"):
        return shift + np.log((1 / (np.exp(shift) + np.exp(shift - values))).sum())


def compute_jackknife(
    estimate: Callable[[np.ndarray], float], rows: np.ndarray
) -> tuple[float, float]:
    """Return `estimate(rows)` and its block jackknife standard error."""
    block = np.arange(len(rows)) * _BLOCK_COUNT // len(rows)
    estimates = [estimate(rows[block != b]) for b in range(_BLOCK_COUNT)]
    return estimate(rows), float(np.std(estimates) * np.sqrt(_BLOCK_COUNT - 1))
