"""Geweke's comparison of the start of each chain with its end."""

from typing import Any

import numpy as np
import xarray as xr

from pymc_vb.diagnostics.draws import Coords, Names, read_draws
from pymc_vb.diagnostics.screening import FROZEN, OK, RARE
from pymc_vb.diagnostics.series import estimate_long_run_variance

MIN_WINDOW = 10  # draws, for a spectral density estimate


def geweke(
    data: Any,
    sample_dims: Names = None,
    group: str = "posterior",
    var_names: Names = None,
    filter_vars: str | None = None,
    coords: Coords = None,
    *,
    first: float = 0.1,
    last: float = 0.5,
) -> xr.Dataset:
    """Compute z-scores for the difference between the early and late means of each chain.

    In a stationary chain the scores are about standard normal. The standard error comes from
    the larger of the two windows' spectral densities at zero: they are equal in a stationary
    chain, and the estimate from a short window is biased downwards.

    Parameters
    ----------
    data, sample_dims, group, var_names, filter_vars, coords
        The draws and their selection, as for :func:`icc`.
    first, last : float, default 0.1 and 0.5
        The fraction of each chain in the early and in the late window. Each needs 10 draws.

    Returns
    -------
    Dataset
        A score for each variable and chain. It is inf for a frozen chain, and NaN for a
        parameter that is constant or not finite. The attributes name those parameters.

    References
    ----------
    Geweke (1992). Evaluating the accuracy of sampling-based approaches to the calculation of
    posterior moments. *Bayesian Statistics 4*.
    """
    if not (first > 0 and last > 0 and first + last <= 1):
        raise ValueError(
            f"first and last must be positive and sum to at most 1, got {first} and {last}."
        )
    min_draws = int(np.ceil(MIN_WINDOW / min(first, last)))
    draws = read_draws(data, sample_dims, group, var_names, filter_vars, coords, min_draws)
    draw_count = draws.values.shape[2]
    scores = np.full(draws.values.shape[:2], np.nan)
    finite_rows = np.flatnonzero(np.isin(draws.status, (OK, RARE, FROZEN)))
    for rows, values in draws.iterate_blocks(finite_rows):
        # Subtracting the last draw makes a constant chain exactly zero.
        chains = (values - values[:, :, -1:]).reshape(-1, 1, draw_count)
        chains /= np.abs(chains).max(axis=2, keepdims=True).clip(min=np.finfo(float).tiny)
        early, late = chains[..., : int(first * draw_count)], chains[..., -int(last * draw_count) :]
        shift = early.mean(axis=(1, 2)) - late.mean(axis=(1, 2))
        density = np.maximum(estimate_long_run_variance(early), estimate_long_run_variance(late))
        variance = density * (1 / early.shape[2] + 1 / late.shape[2])
        with np.errstate(divide="ignore", invalid="ignore"):
            z = np.where(shift == 0, 0, shift / np.sqrt(variance)).reshape(len(rows), -1)
        frozen = (draws.status[rows, None] == FROZEN) & (np.ptp(values, axis=2) == 0)
        scores[rows] = np.where(frozen, np.inf, z)
    return draws.reshape_to_variables(scores)
