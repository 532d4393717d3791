"""Time-series estimates on arrays of shape (parameter, chain, draw)."""

import numpy as np
from scipy import fft

SIGNIFICANT_Z = 2.5  # standard errors by which a coarser time scale overrides a finer one
MIN_BATCHES = 32  # over all chains, for an autoregression on batch means


def compute_lagged_sums(series: np.ndarray) -> np.ndarray:
    """Return Σ x[s] x[s + t] along the last axis of `series`, for every lag t."""
    length = series.shape[-1]
    padded = fft.next_fast_len(2 * length, real=True)
    transform = fft.rfft(series, padded)
    return fft.irfft(transform.real**2 + transform.imag**2, padded)[..., :length]


def compute_batch_means(series: np.ndarray, size: int) -> np.ndarray:
    """Return the means of batches of `size` along the last axis, dropping the remainder."""
    count = series.shape[-1] // size
    return series[..., : count * size].reshape(*series.shape[:-1], count, size).mean(axis=-1)


def compute_rhat(series: np.ndarray) -> np.ndarray:
    """Return the potential scale reduction factor, which is 1 for a constant `series`."""
    length = series.shape[2]
    within = series.var(axis=2, ddof=1).mean(axis=1)
    between = series.mean(axis=2).var(axis=1, ddof=1)
    tiny = np.finfo(float).eps
    return np.where(within + between > tiny, np.sqrt(1 - 1 / length + between / (within + tiny)), 1)


def estimate_ess(series: np.ndarray) -> np.ndarray:
    """Return the multi-chain ESS of `series` (Vehtari et al., 2021; Geyer's monotone sequence)."""
    _, chain_count, length = series.shape
    means = series.mean(axis=2, keepdims=True)
    covariance = compute_lagged_sums(series - means).mean(axis=1) / length
    within = covariance[:, :1] * length / (length - 1)
    pooled = covariance[:, :1] + means.var(axis=1, ddof=1)
    rho = (pooled - within + covariance) / pooled.clip(min=np.finfo(float).tiny)
    rho[:, 0] = 1
    pairs = 2 * compute_batch_means(rho, 2)
    tau = 2 * np.minimum.accumulate(pairs, axis=1).clip(min=0).sum(axis=1) - 1
    # Noise can make `tau` negative for an antithetic chain, so the ESS needs an upper bound.
    total = chain_count * length
    return total / tau.clip(min=1 / np.log10(total))


def estimate_long_run_variance(series: np.ndarray) -> np.ndarray:
    """Return the spectral density of `series` at zero, Var(h, P), about the mean of all chains.

    An autoregression is accurate for antithetic and oscillating series, where a sum of
    autocovariances is mostly noise, but it misses a low-variance slow component. So it is also
    fitted to successively longer batch means, and the finest scale that is consistent with all
    coarser scales is kept (Lepski's rule).
    """
    series = series - series.mean(axis=(1, 2), keepdims=True)
    levels = [series]
    while (coarser := compute_batch_means(levels[-1], 4))[0].size >= MIN_BATCHES:
        levels.append(coarser)
    sizes = 4.0 ** np.arange(len(levels))[:, None]
    densities, errors = np.array([_fit_spectral_density(level) for level in levels]).swapaxes(0, 1)
    coarse = sizes * densities
    fine, margin = coarse[:, None], np.exp(SIGNIFICANT_Z * errors)
    # In an antithetic series, terms at batch boundaries do not cancel, which inflates `coarse`.
    edge_bias = (series.var(axis=(1, 2)) - fine).clip(min=0) / sizes
    # A fit to about `MIN_BATCHES` batches can underestimate by more than its standard error.
    agree = (fine <= coarse * margin**2) & (coarse <= (fine + edge_bias) * margin)
    finer = np.tri(len(levels), dtype=bool)[:, :, None]
    return np.choose((agree | finer).all(axis=1).argmax(axis=0), coarse)


def _fit_spectral_density(series: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the AR spectral density of `series` at zero, and its relative standard error.

    AICc sets the order. Burg's method is used, since Yule-Walker is biased near a unit root.
    """
    count, total = len(series), series[0].size
    max_order = min(int(5 * np.log10(total)), series.shape[2] // 4)

    def compute_inner_product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return np.vecdot(left, right).sum(axis=1)

    partials = np.zeros((max_order + 1, count))
    forward = backward = series
    for k in range(1, max_order + 1):
        forward, backward = forward[..., 1:], backward[..., :-1]
        energy = compute_inner_product(forward, forward) + compute_inner_product(backward, backward)
        energy = energy.clip(min=np.finfo(float).tiny)
        partials[k] = 2 * compute_inner_product(forward, backward) / energy
        partial = partials[k, :, None, None]
        forward, backward = forward - partial * backward, backward - partial * forward
    # A series that is exactly predictable has a partial autocorrelation of ±1.
    partials = partials.clip(-1 + np.finfo(float).eps, 1 - 1 / total)
    orders = np.arange(max_order + 1)[:, None]
    penalty = 2 * (orders + 1) * total / (total - orders - 2)  # corrected for a short series
    aic = total * np.log1p(-(partials**2)).cumsum(axis=0) + penalty
    order = aic.argmin(axis=0)
    tau = ((1 + partials) / (1 - partials)).cumprod(axis=0)[order, np.arange(count)]
    # An autocorrelation time above the chain length is not identifiable.
    tau = tau.clip(max=series.shape[2])
    error = np.sqrt((2 + 4 * order + 4 * tau) / total)
    return compute_inner_product(series, series) / total * tau, error
