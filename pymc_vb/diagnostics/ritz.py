"""Cross-validated Rayleigh-Ritz: the slowest function of the draws within a basis.

A fit to a large basis overestimates the autocorrelation on its training draws. So the
run is split into folds in time, and each fold's function is fitted to the other folds.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import linalg

from pymc_vb.diagnostics.draws import Draws
from pymc_vb.diagnostics.ranks import normalise_ranks
from pymc_vb.diagnostics.series import compute_batch_means

FOLD_COUNT = 5  # contiguous in time, for cross-validation
FUNCTION_COUNT = 6  # leading eigenfunctions to estimate
HINGES = (-1.5, -0.7, 0.7, 1.5)  # normal scores at the knots of a piecewise-linear basis
MAX_HINGED_PARAMETERS = 5  # with more parameters, the piecewise-linear basis overfits
SUBSET_SIZES = (1, 4, 48)  # counts of the slowest single features to fit jointly
MAX_JOINT_FEATURES = 1_500  # since the cost of a joint fit is cubic
COMPONENT_COUNT = 8  # principal components of the batch means
BATCH_COUNT = 400  # batch means over the whole run
RIDGE = 1e-4  # added to the covariance, since features may be collinear
#: Fraction of a feature's variance in one fold above which the other folds cannot validate it.
MAX_FOLD_FRACTION = 0.98

type Fit = Callable[[int], np.ndarray]


@dataclass(frozen=True)
class Features:
    """Standardised functions of the draws, of shape (feature, fold, chain, draw).

    The first `parameter_count` features are the normal scores z, and the next block is |z|.
    """

    values: np.ndarray
    parameter_count: int


def make_features(draws: Draws) -> Features:
    """Return the features of the usable parameters of `draws`."""
    usable_count = len(draws.usable_rows)
    _, chain_count, draw_count = draws.values.shape
    length = draw_count // FOLD_COUNT
    hinges = HINGES if usable_count <= MAX_HINGED_PARAMETERS else ()
    feature_count = (2 + len(hinges)) * usable_count + 1
    values = np.zeros((feature_count, FOLD_COUNT, chain_count, length), np.float32)
    feature_groups = values[:-1].reshape(-1, usable_count, *values.shape[1:])
    radius, start = np.zeros(values.shape[1:]), 0
    for rows, block in draws.iterate_blocks(draws.usable_rows):
        z = normalise_ranks(block[..., -FOLD_COUNT * length :])
        z = z.reshape(len(rows), chain_count, FOLD_COUNT, length).swapaxes(1, 2)
        basis = [z, np.abs(z), *(np.maximum(np.sign(knot) * (z - knot), 0) for knot in hinges)]
        for feature_group, shape in zip(feature_groups, basis, strict=True):
            standardised = _standardise_features(shape)
            feature_group[start : start + len(rows)] = _zero_isolated_events(standardised)
        radius += (z**2).sum(axis=0)
        start += len(rows)
    # The squared radius is a proxy for the log density, which mixes slowly under HMC.
    values[-1] = _zero_isolated_events(_standardise_features(radius[None]))[0]
    return Features(values, usable_count)


def fit_slowest_functions(features: Features, sign: int, joint: bool) -> np.ndarray:
    """Return held-out values of the slowest functions, of shape (function, fold, chain, draw).

    Parameters
    ----------
    features : Features
    sign : {1, -1}
        1 maximises the lag-1 autocorrelation, and -1 minimises it.
    joint : bool
        Whether to combine features, or only to select the slowest one.
    """
    values = features.values
    ranking = _rank_features(values, sign)
    sizes = SUBSET_SIZES if joint else SUBSET_SIZES[:1]
    fits: list[Fit] = [partial(_fit_subset, values, sign, ranking[:, :size]) for size in sizes]
    if joint and len(values) > SUBSET_SIZES[-1]:
        scores = values[: features.parameter_count]
        fits.append(_make_component_fit(scores, sign))
        if len(scores) <= min(MAX_JOINT_FEATURES, values[0].size // 2):
            fits.append(partial(_solve_ritz, scores, _compute_moments(scores), sign))
    candidates = [_evaluate_held_out(fit_fold) for fit_fold in fits]
    best = max(candidates, key=lambda f: (f[0].any(), sign * _compute_lag_correlation(f[0])))
    if len(best) < FUNCTION_COUNT:
        best = np.concatenate([best[:1], candidates[len(sizes) - 1][1:]])
    # A basis of low rank yields fewer functions.
    return best[: max(1, best.any(axis=(1, 2, 3)).sum())]


def _standardise_features(basis: np.ndarray) -> np.ndarray:
    # Use the pooled mean: per-chain centring would remove differences between chains' modes.
    centred = basis - basis.mean(axis=(1, 2, 3), keepdims=True)
    scale = np.sqrt((centred**2).mean(axis=(1, 2, 3), keepdims=True))
    return centred / np.where(scale > 1e-9, scale, np.inf)


def _zero_isolated_events(basis: np.ndarray) -> np.ndarray:
    """Return `basis` with zeros for features over `MAX_FOLD_FRACTION`, unless they mix slowly."""
    fractions = (basis**2).mean(axis=(2, 3)).max(axis=1) / FOLD_COUNT
    for row in np.flatnonzero(fractions > MAX_FOLD_FRACTION):
        basis[row] *= _compute_lag_correlation(basis[row]) > 0.7
    return basis


def _compute_lag_correlation(function: np.ndarray) -> float:
    before, after = function[..., :-1], function[..., 1:]
    return 2 * (before * after).sum() / ((before**2 + after**2).sum() + np.finfo(float).tiny)


def _rank_features(values: np.ndarray, sign: int) -> np.ndarray:
    """Return indices of `values` per fold, by descending `sign` × out-of-fold autocorrelation."""
    products = np.einsum("ifct,ifct->fi", values[..., :-1], values[..., 1:]).astype(float)
    squares = np.einsum("ifct,ifct->fi", values, values).astype(float)
    products, squares = products.sum(axis=0) - products, squares.sum(axis=0) - squares
    correlations = np.divide(
        sign * products, squares, out=np.full(squares.shape, -2.0), where=squares > 0
    )
    return np.argsort(-correlations, axis=1, kind="stable")


def _compute_moments(values: np.ndarray) -> np.ndarray:
    """Return the covariance and symmetrised lag-1 covariance of `values` in each fold."""
    moments = np.empty((FOLD_COUNT, 2, len(values), len(values)))
    for fold in range(FOLD_COUNT):
        fold_values = values[:, fold].astype(float)
        before, after = fold_values[..., :-1], fold_values[..., 1:]
        sums, steps = ((after + s * before).reshape(len(values), -1) for s in (1, -1))
        sum_products, dirichlet = sums @ sums.T, steps @ steps.T
        moments[fold] = sum_products + dirichlet, sum_products - dirichlet
    return moments / (4 * before[0].size * (FOLD_COUNT - 1))


def _solve_ritz(values: np.ndarray, moments: np.ndarray, sign: int, fold: int) -> np.ndarray:
    """Return the slowest combinations of `values`, fitted without `fold` and evaluated on all."""
    size = len(values)
    covariance, lagged = moments.sum(axis=0) - moments[fold]
    # The ridge gives a null direction a rate near -3, outside the valid range [-1, 1]. The
    # rates are distinct, because LAPACK omits eigenvalues if `index_range` ends in a tie.
    ridge = RIDGE * np.eye(size)
    penalty = ridge * np.linspace(3, 3.001, size)
    index_range = (max(size - FUNCTION_COUNT, 0), size - 1)
    rates, vectors = linalg.eigh(
        sign * lagged - penalty, covariance + ridge, subset_by_index=index_range
    )
    vectors[:, rates < -2] = 0
    return np.tensordot(vectors[:, ::-1].T.astype(values.dtype), values, 1)


def _fit_subset(values: np.ndarray, sign: int, subsets: np.ndarray, fold: int) -> np.ndarray:
    subset = values[subsets[fold]]
    return _solve_ritz(subset, _compute_moments(subset), sign, fold)


def _make_component_fit(scores: np.ndarray, sign: int) -> Fit:
    """Return a fit on the principal components of batch means of `scores`, at linear cost.

    Averaging suppresses fast components, so this finds a slow direction that involves more than
    `MAX_JOINT_FEATURES` parameters.
    """
    length = scores.shape[-1]
    size = int(np.clip(scores[0].size // BATCH_COUNT, 1, length))
    alternation = (sign ** np.arange(length)).astype(scores.dtype)
    means = np.stack(
        [compute_batch_means(scores[:, f] * alternation, size) for f in range(FOLD_COUNT)], 1
    )
    means = means.reshape(len(scores), -1)
    folds = np.arange(means.shape[1]) * FOLD_COUNT // means.shape[1]

    def fit_fold(fold: int) -> np.ndarray:
        training = means[:, folds != fold]
        wide = len(training) < training.shape[1]
        gram = training @ training.T if wide else training.T @ training
        sizes, vectors = (part[..., -COMPONENT_COUNT:] for part in np.linalg.eigh(gram))
        # For collinear parameters the small components are rounding error, so drop them.
        vectors = vectors * (sizes > RIDGE * sizes[-1])
        components = np.tensordot((vectors if wide else training @ vectors).T, scores, 1)
        components = _standardise_features(components.astype(float))
        return _solve_ritz(components, _compute_moments(components), sign, fold)

    return fit_fold


def _evaluate_held_out(fit_fold: Fit) -> np.ndarray:
    """Return the values on each fold of the functions that `fit_fold` fitted without that fold."""
    held_out, reference = [], None
    for fold in range(FOLD_COUNT):
        functions = _standardise_features(fit_fold(fold).astype(float))
        reference = functions if reference is None else reference
        # An eigenvector's sign is arbitrary, and must not flip between folds.
        flipped = np.einsum("ifct,ifct->i", functions, reference) < 0
        held_out.append(np.where(flipped, -1.0, 1.0)[:, None, None] * functions[:, fold])
    return np.stack(held_out, axis=1)
