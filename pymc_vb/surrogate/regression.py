"""Sparse polynomials by forward selection, as in polynomial chaos (Blatman and Sudret, 2011).

A term is a sorted tuple of the variables that it multiplies. The first half of the variables are
whitened, which suits a smooth ridge in any direction. The second half are the model's own axes, in
which skew and curvature are often sparse. No term mixes the two.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations_with_replacement
from math import comb

import numpy as np
from scipy import linalg, special

from pymc_vb.core.compiled import Flags, Matrix, Vector

type Term = tuple[int, ...]

_MAX_DEGREE = 8  # of a term
_MAX_EXTRA_TERMS = 400  # beyond the quadratic
_MIN_POINTS_PER_TERM = 2.5  # to prevent overfitting
_CANDIDATE_COUNT = 150  # terms whose gain is computed exactly
_MAX_STAGE_TERMS = 60  # terms added in one stage
_MAX_STAGE_COUNT = 12  # of forward selection
_MAX_BLOCK_SIZE = 150  # terms that are added with no significance test
_MIN_GAIN = 12.0  # in residual variances, to correct for multiple comparisons
_RESIDUAL_TOLERANCE = 0.03  # nats of residual sd, which is negligible in a Metropolis test
_RIDGE = 1e-11  # relative to a column's squared norm
_RANK_TOLERANCE = 1e-8  # relative squared norm below which a column is dependent
_NEWTON_STEPS = 12  # of the logistic regression
_ODDS_RIDGE = (0.0, 0.003, 1.0)  # by degree, to favour a planar boundary


def list_quadratic_terms(variables: Sequence[int]) -> list[Term]:
    """Return all terms in `variables` of degree at most two."""
    return [t for degree in range(3) for t in combinations_with_replacement(variables, degree)]


def evaluate_terms(z: Matrix, terms: Sequence[Term]) -> Matrix:
    """Return a row of values for each of `terms`, at the points that are the columns of `z`."""
    values = np.ones((len(terms), z.shape[1]))
    for row, term in zip(values, terms, strict=True):
        for variable in term:
            row *= z[variable]
    return values


def fit_polynomial(z: Matrix, logps: Vector, weights: Vector) -> dict[Term, float]:
    """Return a quadratic plus significant higher terms, fitted to `logps` at `z` with `weights`."""
    d, n = len(z) // 2, logps.size
    terms = list_quadratic_terms(range(d))
    if n <= len(terms):
        terms = [term for term in terms if len(set(term)) < 2]
    max_terms = min(len(terms) + _MAX_EXTRA_TERMS, int(n / _MIN_POINTS_PER_TERM))
    design, norms = _normalise_rows(evaluate_terms(z, terms) * weights)
    target, gram = logps * weights, design @ design.T
    blocks, is_stalled = _iterate_blocks(d), True
    for stage in range(_MAX_STAGE_COUNT + 1):
        root = linalg.cholesky(gram + _RIDGE * np.eye(len(gram)), lower=True)
        coefficients = linalg.cho_solve((root, True), design @ target)
        residual = target - coefficients @ design
        variance, capacity = residual @ residual / max(n - len(terms), 1), max_terms - len(terms)
        if stage == _MAX_STAGE_COUNT or variance < _RESIDUAL_TOLERANCE**2 or capacity <= 0:
            break
        if is_stalled:
            candidates, min_gain = [term for term in next(blocks, []) if term not in terms], 0.0
            if not 0 < len(candidates) <= capacity:
                break
        else:
            candidates = _list_candidates(z, terms, residual, weights)
            min_gain, capacity = _MIN_GAIN * variance, min(_MAX_STAGE_TERMS, capacity)
        new, new_norms = _normalise_rows(evaluate_terms(z, candidates) * weights)
        cross_gram, new_gram = design @ new.T, new @ new.T
        projection = linalg.solve_triangular(root, cross_gram, lower=True)
        residual_gram = new_gram - projection.T @ projection
        selected = _select_columns(residual_gram, new @ residual, min_gain, capacity)
        is_stalled = not selected
        terms += [candidates[i] for i in selected]
        cross_gram = cross_gram[:, selected]
        gram = np.block([[gram, cross_gram], [cross_gram.T, new_gram[np.ix_(selected, selected)]]])
        design, norms = np.vstack([design, new[selected]]), np.append(norms, new_norms[selected])
    return dict(zip(terms, (coefficients / norms).tolist(), strict=True))


def _iterate_blocks(d: int) -> Iterator[list[Term]]:
    """Yield blocks of terms in `d` dimensions, to add when no single term is significant."""
    yield [(i,) * power for i in range(d, 2 * d) for power in (3, 4)]
    for degree in range(3, _MAX_DEGREE + 1):
        if comb(d + degree - 1, degree) <= _MAX_BLOCK_SIZE:
            yield list(combinations_with_replacement(range(d), degree))


def _normalise_rows(rows: Matrix) -> tuple[Matrix, Vector]:
    norms = np.maximum(np.linalg.norm(rows, axis=1), np.finfo(float).tiny)
    return rows / norms[:, None], norms


def _list_candidates(z: Matrix, terms: list[Term], residual: Vector, weights: Vector) -> list[Term]:
    """Return each variable's next powers, and the products most correlated with `residual`."""
    d, existing = len(z) // 2, set(terms)
    max_powers = dict.fromkeys(range(2 * d), 2)
    max_powers |= {t[0]: len(t) for t in sorted(terms, key=len) if len(t) > 2 and t[0] == t[-1]}
    candidates: list[Term] = [(i,) * (p + k) for i, p in max_powers.items() for k in (1, 2)]
    if len(terms) < len(list_quadratic_terms(range(d))) + 3 * d:  # the residual masks curvature
        candidates += [tuple(sorted((i, i, j))) for i in range(d, 2 * d) for j in range(d, 2 * d)]
    for variables in (range(d), range(d, 2 * d)):
        parents = [t for t in list_quadratic_terms(variables) if t]
        parents += [t for t in terms if len(t) > 2 and t[0] in variables]
        values = evaluate_terms(z, parents) * weights
        factors = np.vstack([z[variables], z[variables] ** 2])
        similarity = ((values * residual) @ factors.T) ** 2 / (values**2 @ (factors**2).T)
        for index in np.argsort(-np.nan_to_num(similarity), axis=None)[:_CANDIDATE_COUNT].tolist():
            parent, factor = divmod(index, 2 * d)
            term = parents[parent] + (variables[factor % d],) * (1 + factor // d)
            candidates.append(tuple(sorted(term)))
    return [t for t in dict.fromkeys(candidates) if t not in existing and 2 < len(t) <= _MAX_DEGREE]


def _select_columns(gram: Matrix, products: Vector, min_gain: float, capacity: int) -> list[int]:
    """Return up to `capacity` indices of `gram` with gain above `min_gain`, by pivoted Cholesky."""
    selected: list[int] = []
    pivots, factor = np.diag(gram).copy(), np.zeros((capacity, products.size))
    for row in factor if products.size else ():
        gains = products**2 / np.maximum(pivots, _RANK_TOLERANCE)
        gains = np.where(pivots > _RANK_TOLERANCE, gains, 0)
        if gains[best := int(gains.argmax())] <= min_gain:
            break
        row[:] = (gram[best] - factor[:, best] @ factor) / np.sqrt(pivots[best])
        products, pivots = products - row * products[best] / row[best], pivots - row**2
        selected.append(best)
    return selected


def fit_log_odds(whitened: Matrix, in_support: Flags) -> dict[Term, float]:
    """Return quadratic log odds of `in_support` at `whitened`, by ridge logistic regression."""
    terms = list_quadratic_terms(range(len(whitened)))
    design = evaluate_terms(whitened, terms)
    ridge = np.array([_ODDS_RIDGE[len(t)] for t in terms]) + _RANK_TOLERANCE
    coefficients = np.zeros(len(terms))
    for _ in range(_NEWTON_STEPS):
        probability = special.expit(coefficients @ design)
        weights = probability * (1 - probability) + _RESIDUAL_TOLERANCE**2
        curvature = (design * weights) @ design.T + np.diag(ridge)
        gradient = design @ (in_support - probability) - ridge * coefficients
        coefficients += np.linalg.solve(curvature, gradient)
    return dict(zip(terms, coefficients.tolist(), strict=True))
