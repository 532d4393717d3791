"""The spectral gap of a sampler, from its draws."""

from typing import Any, Literal, NamedTuple

import numpy as np
import xarray as xr
from scipy.special import stdtrit

from pymc_vb.diagnostics.draws import Coords, Draws, Names, read_draws
from pymc_vb.diagnostics.ritz import Features, fit_slowest_functions, make_features
from pymc_vb.diagnostics.screening import NON_FINITE
from pymc_vb.diagnostics.series import compute_lagged_sums, estimate_long_run_variance

MIN_DRAWS = 50  # per chain: ten for each cross-validation fold
METHODS = ("rayleigh_ritz", "autocorrelation")
#: Autocorrelation below which noise dominates. Longer lags have less bias from fast components.
MIN_CORRELATION = 0.2
SIGNIFICANT_Z = 2  # standard errors in a significant difference


class Decay(NamedTuple):
    """The `gap` of one function, its interval `lower` to `upper`, and its `autocorrelation`."""

    gap: float
    lower: float
    upper: float
    autocorrelation: np.ndarray


def spectral_gap(
    data: Any,
    sample_dims: Names = None,
    group: str = "posterior",
    var_names: Names = None,
    filter_vars: str | None = None,
    coords: Coords = None,
    *,
    method: Literal["rayleigh_ritz", "autocorrelation"] = "rayleigh_ritz",
    ci_prob: float = 0.9,
) -> xr.Dataset:
    """Estimate the spectral gap γ = 1 - sup σ(P), per stored draw.

    The gap is near 1 for independent draws and near 0 for a slow chain. The estimate uses only the
    sampled regions and a finite basis, so the true gap can be smaller and the true K larger.
    For a chain that is not reversible, the gap is the decay rate of the most persistent
    function and need not be an eigenvalue. K is measured directly, and remains valid.

    Parameters
    ----------
    data, sample_dims, group, var_names, filter_vars, coords
        The draws and their selection, as for :func:`icc`. Each chain needs 50 draws.
    method : {"rayleigh_ritz", "autocorrelation"}, default "rayleigh_ritz"
        "rayleigh_ritz" searches combinations of parameters. "autocorrelation" takes the slowest
        single feature, which is faster and misses combinations of parameters.
    ci_prob : float, default 0.9
        Probability of the jackknife interval.

    Returns
    -------
    Dataset
        ``gap`` with ``gap_lower`` and ``gap_upper``; ``absolute_gap``, which is ``1 - max |σ(P)|``;
        ``K``, the ratio Var(h, P) / Var(h) of the slowest function h; the leading
        ``eigenvalues`` and the ``lowest_eigenvalue``; and the ``autocorrelation`` of h. Along
        ``parameter``, ``loadings`` is the correlation of h with each normal score,
        ``spread_loadings`` the correlation with ``|score|``, and ``status`` as for :func:`icc`.
        The gap is 0 if a chain is frozen, and NaN if a draw is not finite.

    References
    ----------
    Noé and Nüske (2013). A variational approach to modeling slow processes in stochastic
    dynamical systems. *Multiscale Modeling & Simulation* 11.

    McGibbon and Pande (2015). Variational cross-validation of slow dynamical modes in
    molecular kinetics. *Journal of Chemical Physics* 142.
    """
    draws = read_draws(data, sample_dims, group, var_names, filter_vars, coords, MIN_DRAWS)
    return estimate_gap(draws, method, ci_prob)


def estimate_gap(draws: Draws, method: str = METHODS[0], ci_prob: float = 0.9) -> xr.Dataset:
    """Return the result of :func:`spectral_gap` for `draws`."""
    if method not in METHODS:
        raise ValueError(f"method must be one of {METHODS}, got {method!r}.")
    if not 0 < ci_prob < 1:
        raise ValueError(f"ci_prob must lie between 0 and 1, got {ci_prob}.")
    loadings = np.full((2, len(draws.values)), np.nan)
    if NON_FINITE in draws.status or draws.is_frozen:
        gap, K = (np.nan, np.nan) if NON_FINITE in draws.status else (0.0, np.inf)
        decays, lowest = [Decay(gap, gap, gap, np.empty(0))], np.nan
    else:
        features, joint = make_features(draws), method == "rayleigh_ritz"
        functions = fit_slowest_functions(features, 1, joint)
        decays = [estimate_decay(function, ci_prob) for function in functions]
        antithetic = fit_slowest_functions(features, -1, joint)[0]
        lowest = estimate_decay(antithetic * (-1) ** np.arange(antithetic.shape[-1])).gap - 1
        chains = np.concatenate(functions[0], axis=-1)
        K = estimate_long_run_variance(chains[None])[0] / chains.var() if chains.any() else 1.0
        loadings[:, draws.usable_rows] = _compute_loadings(features, functions[0])

    slowest = decays[0]
    return xr.Dataset(
        {
            "gap": slowest.gap,
            "gap_lower": slowest.lower,
            "gap_upper": slowest.upper,
            "absolute_gap": np.fmin(slowest.gap, 1 - abs(lowest)),
            "K": K,
            "eigenvalues": ("rank", [1 - each.gap for each in decays]),
            "lowest_eigenvalue": lowest,
            "autocorrelation": ("lag", slowest.autocorrelation),
            "loadings": ("parameter", loadings[0]),
            "spread_loadings": ("parameter", loadings[1]),
            "status": ("parameter", draws.status),
        },
        coords=draws.parameters,
        attrs={"method": method, "ci_prob": ci_prob},
    )


def estimate_decay(function: np.ndarray, ci_prob: float = 0.9) -> Decay:
    """Return the gap from the autocorrelation ρ of `function`, of shape (fold, chain, draw).

    The gap is 1 - ρ(t)^(1/t) at an odd lag t, where a negative eigenvalue keeps its sign.
    If ρ decays significantly more slowly after t, the function is a mixture of a slow part and
    noise, so the decay rate after t is returned.
    """
    rho, replicates = _compute_autocorrelation(function.reshape(-1, function.shape[-1]))
    quantile = stdtrit(len(replicates) - 1, (1 + ci_prob) / 2)

    def estimate_log_gap(early: int, late: int) -> tuple[float, float]:
        ratios = np.append(replicates[:, late] / replicates[:, early], rho[late] / rho[early])
        rates = np.sign(ratios) * np.abs(ratios) ** (1 / (late - early))
        # The smallest resolvable gap is the reciprocal of the draw count.
        log_gaps = np.log(np.clip(1 - rates, 1 / function.size, 2))
        return log_gaps[-1], _compute_jackknife_error(log_gaps[:-1])

    lag = _find_last_odd_lag(rho > MIN_CORRELATION)
    log_gap, error = estimate_log_gap(0, lag)
    significant = rho > SIGNIFICANT_Z * _compute_jackknife_error(replicates)
    significant &= (replicates > 0).all(axis=0)
    if (late := _find_last_odd_lag(significant)) > lag:
        late_gap, late_error = estimate_log_gap(lag, late)
        if late_gap + SIGNIFICANT_Z * late_error < log_gap - error:
            log_gap, error = late_gap, late_error
    gap, lower, upper = np.exp(log_gap + quantile * error * np.array([0, -1, 1])).clip(max=2)
    return Decay(gap, lower, upper, rho)


def compute_loading_strength(result: xr.Dataset) -> np.ndarray:
    """Return the larger of absolute `loadings` and `spread_loadings` in `result`, per parameter."""
    return np.fmax(abs(result["loadings"].values), abs(result["spread_loadings"].values))


def rank_by_loading(result: xr.Dataset) -> np.ndarray:
    """Return the indices of the usable parameters of `result`, by descending loading strength."""
    strength = compute_loading_strength(result)
    return np.argsort(-strength, kind="stable")[: np.isfinite(strength).sum()]


def _compute_loadings(features: Features, function: np.ndarray) -> np.ndarray:
    basis = features.values[: 2 * features.parameter_count]
    unit = (function / max(function.std(), np.finfo(float).tiny)).astype(basis.dtype)
    loadings = np.tensordot(basis, unit, 3).reshape(2, -1) / function.size
    return loadings * np.sign(loadings.flat[np.abs(loadings).argmax()])


def _compute_autocorrelation(blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the autocorrelation over all `blocks`, and its leave-one-block-out replicates."""
    lag_count = blocks.shape[1] // 2
    # Adding epsilon gives an identically zero function an autocorrelation of 0.
    epsilon = np.finfo(float).eps
    products = compute_lagged_sums(blocks)[:, :lag_count]
    products[:, 0] += epsilon
    # Normalising by the draws that each lag uses keeps ρ within [-1, 1], and at 1 if constant.
    heads, tails = (np.cumsum(end**2, axis=1)[:, ::-1] for end in (blocks, blocks[:, ::-1]))
    squares = (heads + tails)[:, :lag_count] / 2 + epsilon
    product, square = products.sum(axis=0), squares.sum(axis=0)
    replicates = (product - products) / (square - squares).clip(min=epsilon)
    replicates[:, 0] = 1
    return product / square, replicates


def _find_last_odd_lag(condition: np.ndarray) -> int:
    """Return the largest odd lag up to which `condition` holds at all odd lags, or else 1."""
    return max(2 * int(np.logical_and.accumulate(condition[1::2]).sum()) - 1, 1)


def _compute_jackknife_error(replicates: np.ndarray) -> Any:
    # The factor 2 bounds the added variance from fitting each fold's function to the other folds.
    return np.sqrt(2 * (len(replicates) - 1) * replicates.var(axis=0))
