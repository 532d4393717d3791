"""The asymptotic variance Var(h, P), from draws."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from pymc_vb.diagnostics.draws import Coords, Names, flatten_draws, select_draws
from pymc_vb.diagnostics.screening import CONSTANT, FROZEN
from pymc_vb.diagnostics.series import estimate_long_run_variance

MIN_DRAWS = 20  # per chain, for an autoregression of order 5


def asymptotic_variance(
    data: Any,
    sample_dims: Names = None,
    group: str = "posterior",
    var_names: Names = None,
    filter_vars: str | None = None,
    coords: Coords = None,
    *,
    h: Callable[[xr.Dataset], Any] | None = None,
) -> xr.Dataset:
    """Estimate Var(h, P): the variance of a mean over n stored draws is Var(h, P) / n.

    The estimate has no lower bound, so it can be far below Var(h) for an antithetic chain.

    Parameters
    ----------
    data, sample_dims, group, var_names, filter_vars, coords
        The draws and their selection, as for :func:`icc`. Each chain needs 20 draws.
    h : callable, optional
        Maps the Dataset of selected draws to a DataArray, a Dataset, a dict or a
        (chain, draw, ...) array, as in ``lambda draws: draws["mu"] > 0``. By default `h` is
        the identity.

    Returns
    -------
    Dataset
        A variance for each variable, or for "h" if `h` returns one array. It is 0 for a
        constant, inf where a chain is frozen, and NaN where a draw is not finite. The
        attributes name those parameters.

    References
    ----------
    Roberts and Rosenthal (2008). Variance bounding Markov chains, equation 1.

    Berk (1974). Consistent autoregressive spectral estimates. *Annals of Statistics* 2.
    """
    dataset, dims = select_draws(data, sample_dims, group, var_names, filter_vars, coords)
    if h is not None:
        dataset = _apply_function(h, dataset.transpose(*dims, ...), dims)
    draws = flatten_draws(dataset, dims, MIN_DRAWS)
    variances = np.select([draws.status == CONSTANT, draws.status == FROZEN], [0, np.inf], np.nan)
    for rows, values in draws.iterate_blocks(draws.varying_rows):
        variances[rows] = estimate_long_run_variance(values)
    return draws.reshape_to_variables(variances)


def _apply_function(h: Callable[[xr.Dataset], Any], dataset: xr.Dataset, dims: tuple) -> xr.Dataset:
    if not callable(h):
        raise TypeError('h must be a function of the draws, as in lambda draws: draws["mu"] > 0.')
    result = h(dataset)
    shape = tuple(dataset.sizes[dim] for dim in dims)
    variables = {}
    for name, values in (result if isinstance(result, Mapping) else {"h": result}).items():
        if not isinstance(values, xr.DataArray) and np.shape(values)[:2] == shape:
            extra = [f"{name}_dim_{axis}" for axis in range(np.ndim(values) - 2)]
            values = xr.DataArray(values, dims=[*dims, *extra])
        if not set(dims) <= set(getattr(values, "dims", ())):
            raise ValueError(
                f"h must return a value for every draw, along {dims} of shape {shape}, but "
                f"{name!r} has shape {np.shape(values)}. Do not reduce over the draws."
            )
        variables[name] = values
    return xr.Dataset(variables)
