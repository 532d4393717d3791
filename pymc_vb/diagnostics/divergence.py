"""The KL divergence of each half-chain's histogram from the pooled histogram."""

import numpy as np
from scipy.special import fdtri, ndtri, rel_entr, stdtrit

BIN_COUNT = 10  # quantile bins of the pooled draws
BATCH_COUNT = 10  # per half-chain
#: Minimum degrees of freedom of the scatter matrix. More chains reach it with longer batches.
MIN_WITHIN_DF = 64
FALSE_POSITIVE_RATE = 0.01  # probability that a stationary run exceeds the allowance
SHIFT_FALSE_POSITIVE_RATE = 0.01  # of the t-tests of means, in a stationary run
#: Minimum ratio of the allowance to the expected divergence. The F quantile tends to 1 as chains
#: are added, but the bias from correlated batches and small bin counts does not shrink.
MIN_MARGIN = 1.4


def compute_half_chain_divergence(
    ranks: np.ndarray, parameter_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean KL divergence of the half-chains in `ranks`, and its Monte Carlo allowance.

    Under stationarity the divergence is approximately a scaled chi-squared statistic. Its scale
    and degrees of freedom are estimated from the scatter of batches *within* half-chains, which a
    disagreement *between* half-chains does not inflate.

    Parameters
    ----------
    ranks : ndarray of shape (parameter, half-chain, draw)
        Doubled ranks, with every chain's first half before the second halves.
    parameter_count : int
        The number of parameters in the whole run, for the multiple-comparison correction.

    Returns
    -------
    divergence, allowance : ndarray of shape (parameter,)
    """
    row_count, half_count, length = ranks.shape
    bins = (ranks + 1) * BIN_COUNT // (2 * half_count * length)
    batch = np.arange(length) * BATCH_COUNT // length
    cell = np.arange(row_count * half_count).reshape(row_count, half_count, 1) * BATCH_COUNT + batch
    flat = np.bincount((cell * BIN_COUNT + bins).ravel(), minlength=(cell.max() + 1) * BIN_COUNT)
    counts = flat.reshape(row_count, half_count, BATCH_COUNT, BIN_COUNT)
    is_shifted = _detect_mean_shift(counts / np.bincount(batch)[:, None], parameter_count)

    halves = counts.sum(axis=2) / length
    pooled = halves.mean(axis=1, keepdims=True)
    divergence = rel_entr(halves, pooled).sum(axis=2).mean(axis=1)

    batch_count = next((n for n in (2, 5) if half_count * (n - 1) >= MIN_WITHIN_DF), BATCH_COUNT)
    counts = counts.reshape(row_count, half_count, batch_count, -1, BIN_COUNT).sum(axis=3)
    sizes = counts.sum(axis=3, keepdims=True)
    scale = np.sqrt(sizes * np.where(pooled > 0, pooled, 1)[:, :, None])
    residuals = ((counts - sizes * halves[:, :, None]) / scale).reshape(row_count, -1, BIN_COUNT)
    within_df = half_count * (batch_count - 1)
    scatter = residuals.transpose(0, 2, 1) @ residuals / within_df
    trace = np.trace(scatter, axis1=1, axis2=2)
    # Satterthwaite's approximation: unequal eigenvalues reduce the degrees of freedom.
    squares = (scatter**2).sum(axis=(1, 2))
    directions = (trace**2 / squares.clip(min=np.finfo(float).tiny)).clip(min=1)
    expected = trace * (half_count - 1) / (2 * half_count * length)
    # Stricter than Bonferroni, because the approximation underestimates the far tail.
    level = 1 - FALSE_POSITIVE_RATE / parameter_count**1.25
    margin = fdtri((half_count - 1) * directions, within_df * directions, level)
    return divergence, expected * np.where(is_shifted, 1, margin.clip(min=MIN_MARGIN))


def _detect_mean_shift(fractions: np.ndarray, parameter_count: int) -> np.ndarray:
    """Return whether the mean differs between one chain and all others, or between halves.

    `fractions` has shape (parameter, half-chain, batch, bin). For these two alternatives a t-test
    has more power than the test on all bins, whose margin is then unnecessary.
    """
    means = fractions @ ndtri((np.arange(BIN_COUNT) + 0.5) / BIN_COUNT)
    half_count = means.shape[1]
    halves = means.mean(axis=2)
    residuals = means - halves[:, :, None]
    within_df = half_count * (BATCH_COUNT - 1)
    variance = (residuals**2).sum(axis=(1, 2)) / within_df
    # Adjacent batches of a slow chain are correlated. Centring biases their covariance downwards.
    lag_covariance = (residuals[..., 1:] * residuals[..., :-1]).sum(axis=(1, 2)) / within_df
    variance += 2 * (lag_covariance + variance / BATCH_COUNT).clip(min=0)

    chain_count = half_count // 2
    contrasts = np.vstack([np.tile(np.eye(chain_count), 2), np.arange(half_count) < chain_count])
    contrasts -= contrasts.mean(axis=1, keepdims=True)
    level = SHIFT_FALSE_POSITIVE_RATE / (2 * len(contrasts) * parameter_count)
    critical = stdtrit(within_df, level)
    bounds = critical**2 * variance[:, None] / BATCH_COUNT * (contrasts**2).sum(axis=1)
    return ((halves @ contrasts.T) ** 2 > bounds).any(axis=1)
