"""Checks that the draws are independent Markov chains, which the other diagnostics assume."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr
from scipy import fft

from pymc_vb.diagnostics.draws import Draws, format_labels
from pymc_vb.diagnostics.ranks import normalise_ranks
from pymc_vb.diagnostics.remedies import Check, Remedy

RECOMMENDED_CHAINS = 4
MAX_PARAMETERS = 16  # evenly spaced, to bound the cost of each test
MAX_DRAWS = 2000  # at the end of each chain, to bound the cost of each test
MIN_SERIAL_Z = 5.0  # standard errors of a lag-1 autocorrelation that shows serial dependence
MIN_CROSS_CORRELATION = 0.2  # of two chains' increments, below which the ESS bias is negligible
MIN_CROSS_Z = 6.0  # standard errors, which allows for all lags and pairs of 1,000 chains
MIN_PEAK_RATIO = 6.0  # of a cross-correlation to its RMS at other lags; periodic chains give 2


def check_source(data: Any, group: str, draws: Draws) -> Iterator[Check]:
    """Yield a check if `data` has no evidence that a Markov chain produced `draws`.

    Independent draws from any distribution pass every convergence diagnostic.
    """
    groups = data.children if isinstance(data, xr.DataTree) else {}
    attrs = getattr(groups.get(group, data), "attrs", {})
    stats = groups["sample_stats"].data_vars if "sample_stats" in groups else {}
    is_single_chain, remedy = draws.values.shape[1] == 1, Remedy(use_tahmc=True)
    if str(group if groups else getattr(data, "name", "")).startswith("prior"):
        yield Check("problem", "Source", "These are prior draws, not posterior draws.", remedy)
    elif "log_marginal_likelihood" in stats:
        message = (
            "These are SMC particles, whose order is not time, so the ESS and the gap do not "
            "apply. Only agreement between two or more chains is evidence of convergence."
        )
        yield Check("problem" if is_single_chain else "caution", "Source", message, remedy)
    elif not stats and attrs.get("tuning_steps") is None and len(draws.usable_rows):
        is_library_result = attrs.get("inference_library") == "pymc" or len(groups) > 1
        is_independent = not _has_serial_dependence(draws)
        if is_library_result and (is_independent or is_single_chain):
            message = (
                "The result has no record of an MCMC sampler. Draws from ADVI, Laplace, Pathfinder "
                "or the prior pass the checks below however far they are from the posterior."
            )
            yield Check("problem", "Source", message, remedy)
        elif is_independent:
            message = (
                "The draws are serially independent and have no sample_stats. The checks below "
                "hold only if an exact sampler produced them, and not an approximation."
            )
            yield Check("caution", "Source", message)


def check_chains(draws: Draws) -> Iterator[Check]:
    """Yield a check if `draws` has only one chain, or any pair of dependent chains."""
    if draws.values.shape[1] == 1:
        message = "A single chain cannot show that it missed part of the posterior."
        yield Check("caution", "Chains", message, Remedy(chains=RECOMMENDED_CHAINS))
    elif len(draws.usable_rows) and (pairs := find_dependent_chains(draws)):
        labels = draws.dataset[draws.sample_dims[0]].values
        names = [f"({labels[first]}, {labels[second]})" for first, second in pairs]
        message = (
            f"The chains in {format_labels(names)} are copies or share a random stream, so the "
            "ESS is overstated and R-hat is invalid. Sample all chains in one call, with one seed."
        )
        yield Check("problem", "Chains", message, Remedy(chains=RECOMMENDED_CHAINS, new_seed=True))


def find_dependent_chains(draws: Draws) -> list[tuple[int, int]]:
    """Return index pairs of the chains in `draws` whose increments are correlated at any lag.

    A chain is paired only with the first chain that it depends on. The signs of the increments
    are used, since they are bounded and robust to slow mixing or drift.
    """
    signs = np.sign(np.diff(_select_subset(draws)))
    signs -= signs.mean(axis=2, keepdims=True)
    _, chain_count, length = signs.shape
    size = fft.next_fast_len(2 * length, real=True)
    spectra, norms = fft.rfft(signs, size), np.sqrt((signs**2).sum(axis=(0, 2)))
    sources: dict[int, int] = {}
    for first in range(chain_count - 1):
        cross = np.einsum("pf,pcf->cf", spectra[:, first].conj(), spectra[:, first + 1 :])
        sums = np.abs(fft.irfft(cross, size))
        peaks = sums.max(axis=1)
        background = np.sqrt(((sums**2).sum(axis=1) - peaks**2).clip(min=0) / size)
        minimum = MIN_CROSS_CORRELATION * norms[first] * norms[first + 1 :]
        for offset in np.flatnonzero(peaks > np.maximum(minimum, MIN_PEAK_RATIO * background)):
            second, lag = int(first + 1 + offset), sums[offset].argmax()
            if second not in sources and (
                _compute_cross_z(signs[:, first], signs[:, second], lag, size) > MIN_CROSS_Z
            ):
                sources[second] = first
    return [(first, second) for second, first in sources.items()]


def _compute_cross_z(first: np.ndarray, second: np.ndarray, lag: int, size: int) -> float:
    """Return the self-normalised cross-product of `first` and `second` at a circular `lag`.

    Both have shape (parameter, draw). Unlike a correlation, the result is at most √n for n terms.
    """
    length = first.shape[1]
    shifted = np.roll(np.pad(second, ((0, 0), (0, size - length))), -lag, axis=1)
    products = (first * shifted[:, :length]).sum(axis=0)
    return float(abs(products.sum()) / np.linalg.norm(products))


def _has_serial_dependence(draws: Draws) -> bool:
    """Return whether any parameter of `draws` has a significant lag-1 autocorrelation."""
    scores = normalise_ranks(_select_subset(draws))
    scores -= scores.mean(axis=2, keepdims=True)
    centring_bias = scores.var(axis=2, keepdims=True) / (scores.shape[2] - 1)
    products = scores[..., 1:] * scores[..., :-1] + centring_bias
    error = np.sqrt((products**2).sum(axis=(1, 2)))
    return bool((np.abs(products.sum(axis=(1, 2))) > MIN_SERIAL_Z * error).any())


def _select_subset(draws: Draws) -> np.ndarray:
    """Return the last `MAX_DRAWS` draws of at most `MAX_PARAMETERS` usable parameters."""
    stride = -(-len(draws.usable_rows) // MAX_PARAMETERS)
    return draws.values[draws.usable_rows[::stride], :, -MAX_DRAWS:]
