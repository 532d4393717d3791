"""Components as probability densities: evaluation, sampling and selection."""

import numpy as np

from pymc_vb.core.compiled import ZERO, Vector, jit_function, jit_helper
from pymc_vb.core.components import Mixture, compute_dot, whiten_row, write_displacement
from pymc_vb.core.histograms import BIN_COUNT, compute_histogram_logp
from pymc_vb.core.metric import INVERSE_ROOT
from pymc_vb.core.state import PRODUCT_VECTOR, WHITENED_VECTOR, State, evaluate_row, shuffle_order


@jit_helper
def draw_index(state: State, weights: Vector) -> int:
    """Return an index drawn with probability proportional to `weights`."""
    remainder = 0.0
    for weight in weights:
        remainder += weight
    remainder *= state.rng.random()
    for k in range(weights.size - 1):
        remainder -= weights[k]
        if remainder < 0:
            return k
    return weights.size - 1


@jit_helper
def draw_swept_value(state: State, mixture: Mixture, k: int, j: int) -> float:
    """Return a draw of swept coordinate `j` from component `k`."""
    edges, b = mixture.edges[k], draw_index(state, mixture.probability[k, j])
    offset = state.rng.random()
    while (b == 0 or b == BIN_COUNT - 1) and state.rng.random() < 0.5:
        offset += 1 if b else -1
    value = edges[j, b] + offset * (edges[j, b + 1] - edges[j, b])
    return np.floor(value) if state.is_integer[j] else value


@jit_helper
def compute_student_logp(mixture: Mixture, radius_squared: float) -> float:
    """Return a component's log density at whitened `radius_squared`, relative to its centre."""
    return -0.5 * (mixture.df + mixture.centre.shape[1]) * np.log1p(radius_squared / mixture.df)


@jit_function
def compute_mixture_logp(state: State, mixture: Mixture, row: int, first: int, last: int) -> float:
    """Return the log density at `row` of the weighted components in range(`first`, `last`).

    Also writes those components' entries of `mixture.responsibilities`.
    """
    whitened, scores, max_score = state.work[PRODUCT_VECTOR], mixture.responsibilities, -np.inf
    for k in range(first, last):
        whiten_row(state, mixture, k, row, INVERSE_ROOT, whitened)
        score = compute_student_logp(mixture, compute_dot(whitened, whitened))
        edges, probability = mixture.edges[k], mixture.probability[k]
        for j in range(len(edges)):
            value = state.position[row, whitened.size + j]
            score += compute_histogram_logp(edges, probability, j, value)
        scores[k] = mixture.log_constant[k] + score
        max_score = max(max_score, scores[k])
    total = 0.0
    for k in range(first, last):
        scores[k] = np.exp(scores[k] - max_score)
        total += scores[k]
    for k in range(first, last):
        scores[k] /= total
    return max_score + np.log(total)


@jit_function
def compute_reference_logp(state: State, mixture: Mixture, row: int) -> float:
    """Return the log density of the reference at `row`, which is zero for a flat reference."""
    if mixture.n_reference == 0:
        return 0.0
    return compute_mixture_logp(state, mixture, row, ZERO, mixture.n_reference)


@jit_helper
def compute_tempered_logp(state: State, mixture: Mixture, row: int, beta: float) -> float:
    """Return the log of reference^(1 − β) · posterior^β at `row`, for β > 0."""
    if beta == 1:
        return state.logp[row]
    return beta * state.logp[row] + (1 - beta) * compute_reference_logp(state, mixture, row)


@jit_helper
def draw_component(
    state: State, mixture: Mixture, row: int, first: int, last: int
) -> tuple[int, float]:
    """Return a component drawn by its responsibility for `row`, and the log responsibility.

    The component is an auxiliary variable, so a move that uses it must include the
    responsibilities at both endpoints in its acceptance ratio.
    """
    if last - first == 1:
        return first, 0.0
    compute_mixture_logp(state, mixture, row, first, last)
    k = first + draw_index(state, mixture.responsibilities[first:last])
    return k, np.log(mixture.responsibilities[k])


@jit_helper
def compute_log_responsibility(
    state: State, mixture: Mixture, row: int, k: int, first: int, last: int
) -> float:
    """Return the log probability that `draw_component` returns `k` at `row`."""
    if last - first == 1:
        return 0.0
    compute_mixture_logp(state, mixture, row, first, last)
    return np.log(mixture.responsibilities[k])


@jit_helper
def draw_continuous(state: State, mixture: Mixture, k: int, row: int) -> float:
    """Draw the continuous part of `row` from component `k`; return its squared whitened radius."""
    whitened, rng = state.work[WHITENED_VECTOR], state.rng
    scale = np.sqrt(0.5 * mixture.df / rng.standard_gamma(0.5 * mixture.df))
    for i in range(whitened.size):
        whitened[i] = scale * rng.standard_normal()
    write_displacement(state, mixture, k, mixture.centre[k], whitened, row)
    return compute_dot(whitened, whitened)


@jit_function
def draw_reference(state: State, mixture: Mixture, row: int) -> float:
    """Write an exact draw from the reference to `row`, and return its posterior log density."""
    k = draw_index(state, mixture.weight[: mixture.n_reference])
    draw_continuous(state, mixture, k, row)
    for j in range(state.is_integer.size):
        state.position[row, mixture.centre.shape[1] + j] = draw_swept_value(state, mixture, k, j)
    shuffle_order(state, row)
    return evaluate_row(state, row)
