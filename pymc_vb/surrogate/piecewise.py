"""A piecewise polynomial approximation of an expensive log density.

Each local model has a normal density, and a point belongs to the model whose normal is highest
there. A model's polynomial has 2d variables: d whitened coordinates, then d standardised ones. It
applies in a bounding box intersected with a ball, outside which the model has Student-t tails.
"""

import numpy as np

from pymc_vb.core.compiled import Bytes, Matrix, Vector, jit_allocating, jit_callback, jit_helper

# The table starts with the model count and each model's offset. A model is a header, its centre,
# the matrix that gives its variables, the bounds of its box, and a row for each term.
LOG_VOLUME, MAX_LOGP, RADIUS, TERM_COUNT, HEADER_SIZE = range(5)
# A term is an earlier term times a variable. It has a coefficient in the log density, and one in
# the log odds of being in the support.
PARENT, VARIABLE, COEFFICIENT, LOG_ODDS, TERM_SIZE = range(5)

_TAIL_DOF = 3.0  # degrees of freedom, for heavier tails than most posteriors'
_MIN_PROBABILITY = 0.02  # of being in the support, so that a misfitted boundary excludes no mass


@jit_helper
def _write_variables(model: Vector, position: Vector, out: Vector) -> float:
    """Write the variables of `model` at `position` to `out`, and return their sum of squares."""
    d, total = position.size, 0.0
    for i in range(out.size):
        value, row = 0.0, HEADER_SIZE + d * (1 + i)
        for j in range(d):
            value += model[row + j] * (position[j] - model[HEADER_SIZE + j])
        out[i] = value
        total += value * value
    return total


@jit_allocating
def _find_model(table: Vector, position: Vector) -> int:
    whitened, best_score, model_index = np.empty(position.size), -np.inf, 0
    for k in range(int(table[0]) if table[0] > 1 else 0):
        model = table[int(table[1 + k]) :]
        score = -model[LOG_VOLUME] - 0.5 * _write_variables(model, position, whitened)
        if score > best_score:
            best_score, model_index = score, k
    return model_index


@jit_allocating
def _evaluate_polynomial(terms: Vector, max_logp: float, z: Vector, z_gradient: Vector) -> float:
    """Return the log density at `z` inside the box, and add its gradient to `z_gradient`."""
    n = terms.size // TERM_SIZE
    values, adjoint = np.ones(n), np.empty(n)
    logp, log_odds = terms[COEFFICIENT], terms[LOG_ODDS]
    for m in range(1, n):
        offset = m * TERM_SIZE
        values[m] = values[int(terms[offset + PARENT])] * z[int(terms[offset + VARIABLE])]
        logp += terms[offset + COEFFICIENT] * values[m]
        log_odds += terms[offset + LOG_ODDS] * values[m]
    # A polynomial may diverge where it has no data. Reflecting it at `max_logp` limits that mass.
    sign = 1.0 if logp < max_logp else -1.0
    probability = 1 / (1 + np.exp(-log_odds))
    support_factor = _MIN_PROBABILITY + (1 - _MIN_PROBABILITY) * probability
    odds_derivative = (1 - _MIN_PROBABILITY) * probability * (1 - probability) / support_factor
    for m in range(n):
        term = m * TERM_SIZE
        adjoint[m] = sign * terms[term + COEFFICIENT] + odds_derivative * terms[term + LOG_ODDS]
    for m in range(n - 1, 0, -1):
        parent, variable = int(terms[m * TERM_SIZE + PARENT]), int(terms[m * TERM_SIZE + VARIABLE])
        adjoint[parent] += adjoint[m] * z[variable]
        z_gradient[variable] += adjoint[m] * values[parent]
    return max_logp - abs(logp - max_logp) + np.log(support_factor)


@jit_allocating
def _evaluate_model(model: Vector, position: Vector, gradient: Vector) -> tuple[float, float]:
    """Return the log density of `model`, and the factor by which `position` exceeds its box."""
    d = position.size
    z, z_gradient, box = np.empty(2 * d), np.zeros(2 * d), HEADER_SIZE + d + 2 * d * d
    _write_variables(model, position, z)
    radius = 0.0
    for i in range(d):
        radius += z[i] * z[i]
    excess, face, edge = max(np.sqrt(radius) / model[RADIUS], 1.0), -1, 1.0
    for i in range(2 * d):
        limit = model[box + i + 2 * d * (z[i] > 0)]
        if z[i] / limit > excess:
            excess, face, edge = z[i] / limit, i, limit
    for i in range(2 * d):
        z[i] /= excess
    terms = model[box + 4 * d : box + 4 * d + TERM_SIZE * int(model[TERM_COUNT])]
    logp = _evaluate_polynomial(terms, model[MAX_LOGP], z, z_gradient)
    if excess > 1:
        radial_term = d + _TAIL_DOF
        for i in range(2 * d):
            radial_term += z_gradient[i] * z[i]
        if face >= 0:
            z_gradient[face] -= radial_term / edge
        for i in range(d * (face < 0)):
            z_gradient[i] -= radial_term * z[i] / model[RADIUS] ** 2
    for j in range(d):
        gradient[j] = 0.0
    for i in range(2 * d):
        for j in range(d):
            gradient[j] += model[HEADER_SIZE + d * (1 + i) + j] * z_gradient[i] / excess
    return logp - (d + _TAIL_DOF) * np.log(excess), excess


@jit_callback
def compute_piecewise_logp(position: Vector, gradient: Vector, memory: Bytes) -> float:
    """Return the logp at `position` of the table in `memory`, and write its `gradient`."""
    table = memory.view(np.float64)
    model = table[int(table[1 + _find_model(table, position)]) :]
    return _evaluate_model(model, position, gradient)[0]


@jit_allocating
def write_predictions(table: Vector, positions: Matrix, out: Matrix) -> None:
    """Write to `out` the log density, model index and box excess factor of each of `positions`."""
    gradient = np.empty(positions.shape[1])
    for n in range(len(positions)):
        model_index = _find_model(table, positions[n])
        model = table[int(table[1 + model_index]) :]
        out[0, n], out[2, n] = _evaluate_model(model, positions[n], gradient)
        out[1, n] = model_index
