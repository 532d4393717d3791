"""Classifying the parameters for which R-hat and ESS are undefined or unreliable."""

from typing import Any

import numpy as np

from pymc_vb.diagnostics.series import compute_batch_means, compute_lagged_sums

OK = "ok"
CONSTANT = "constant"
RARE = "rare"
FROZEN = "frozen"
NON_FINITE = "non-finite"

FROZEN_FALSE_POSITIVE_RATE = 1e-3  # for each variable, divided among its parameters
MAX_RARE_PROBABILITY = 0.05  # of the values other than the most frequent value
#: Maximum standard error of a rare probability, equal to an ESS of 400 at a probability of 0.1.
MAX_RARE_ERROR = 0.015


def classify_parameters(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return the status of each parameter of `values` (parameter, chain, draw), given `dtype`."""
    low, high = values.min(axis=2), values.max(axis=2)
    finite = np.isfinite(low).all(axis=1) & np.isfinite(high).all(axis=1)
    low, high = np.where(finite[:, None], (low, high), 0)
    # The diagonal of a computed correlation matrix is 1 only up to rounding.
    tolerance = (8 * np.finfo(dtype).eps if dtype.kind == "f" else 0) * np.abs(high)
    constant_chains = high - low <= tolerance
    constant = high.max(axis=1) - low.min(axis=1) <= tolerance.max(axis=1)

    status = np.select([~finite, constant], [NON_FINITE, CONSTANT], OK)
    for row in np.flatnonzero((status == OK) & constant_chains.any(axis=1)):
        p_value = _compute_constant_chain_p_value(values[row], constant_chains[row])
        if p_value < FROZEN_FALSE_POSITIVE_RATE / len(values):
            status[row] = FROZEN
    return status


def mark_rare_indicators(values: np.ndarray, status: np.ndarray) -> np.ndarray:
    """Return `status` with RARE for rows of `values` within the two `MAX_RARE_*` limits.

    The ESS and R-hat of such a parameter are dominated by the excursion lengths, so the
    standard error of its probability is tested instead. If no other parameter varies, none is
    marked.
    """
    marked = status.copy()
    change_counts = np.count_nonzero(values[..., 1:] != values[..., :-1], axis=(1, 2))
    candidates = (status == OK) & (change_counts <= 2 * MAX_RARE_PROBABILITY * values[0].size)
    for row in np.flatnonzero(candidates):
        indicator = values[row] != np.median(values[row])
        if (probability := indicator.mean()) <= MAX_RARE_PROBABILITY:
            variance = probability * _estimate_autocorrelation_time(indicator) / indicator.size
            marked[row] = RARE if variance <= MAX_RARE_ERROR**2 else OK
    return marked if OK in marked else status


def mark_frozen_variables(model: Any, status: np.ndarray, variables: np.ndarray) -> np.ndarray:
    """Return `status` with FROZEN for constants that are continuous free variables of `model`."""
    if not hasattr(model, "free_RVs"):
        raise TypeError(f"model must be a pymc.Model, got {type(model).__name__}.")
    status = status.copy()
    for rv in model.free_RVs:
        in_variable = variables == rv.name
        constant = in_variable & (status == CONSTANT)
        # A matrix sampled as a vector, such as a correlation matrix, has fixed entries.
        packed = model.rvs_to_values[rv].ndim < rv.ndim
        if np.dtype(rv.dtype).kind == "f" and (not packed or np.array_equal(constant, in_variable)):
            status[constant] = FROZEN
    return status


def _compute_constant_chain_p_value(chains: np.ndarray, is_constant: np.ndarray) -> float:
    """Return the probability that all independent excursions are in the non-constant `chains`.

    The draws spent in excursions, divided by the autocorrelation time, are a lower bound on their
    count. The result is 0 unless the constant chains hold the other chains' majority value.
    """
    constants = chains[is_constant, 0]
    indicator = chains[~is_constant] != constants[0]
    if is_constant.all() or np.ptp(constants) > 0 or indicator.mean() > 0.5:
        return 0.0
    excursion_count = indicator.sum() / _estimate_autocorrelation_time(indicator)
    return float((1 - is_constant.mean()) ** excursion_count)


def _estimate_autocorrelation_time(indicator: np.ndarray) -> float:
    """Return Geyer's autocorrelation time, at least 1, of the (chain, draw) `indicator`."""
    covariance = compute_lagged_sums(indicator - indicator.mean()).sum(axis=0)
    pair_sums = 2 * compute_batch_means(covariance / covariance[0], 2)
    return max(2 * np.minimum.accumulate(pair_sums).clip(min=0).sum() - 1, 1.0)
