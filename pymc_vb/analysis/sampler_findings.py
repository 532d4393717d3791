"""Checks of the sample stats: divergences, tree depth, energy and the evaluation budget."""

from collections.abc import Iterator

import numpy as np
import xarray as xr

from pymc_vb.diagnostics.draws import Draws
from pymc_vb.diagnostics.remedies import Check, Remedy
from pymc_vb.diagnostics.sampler_stats import find_stat

MIN_BFMI = 0.3  # Betancourt's (2016) threshold
MAX_DIVERGENT_FRACTION = 0.001  # of draws, above which divergences are a problem
MAX_SATURATED_FRACTION = 0.05  # of draws at the maximum tree depth
#: The name of the tree depth flag in PyMC, nutpie and NumPyro.
MAX_DEPTH_STATS = ("reached_max_treedepth", "maxdepth_reached", "reached_max_tree_depth")
#: Selects TAHMC or, for a TAHMC run, multiplies the transitions per draw by 4.
SLOW_TAIL_REMEDY = Remedy(use_tahmc=True, transition_factor=4)


def check_hamiltonian_stats(stats: xr.Dataset, draws: Draws) -> Iterator[Check]:
    """Yield a check for each of divergences, tree depth and energy that `stats` records."""
    diverging = find_stat(stats, draws, "diverging")
    if (diverged := (diverging > 0).any(axis=0)).any():
        yield Check(
            "problem" if diverged.mean() > MAX_DIVERGENT_FRACTION else "caution",
            "Divergences",
            f"{diverged.sum():,} of {diverged.size:,} draws diverged, so part of the posterior may "
            "be missing. A higher target_accept or a non-centred form often helps.",
            Remedy(use_tahmc=True, target_accept=0.95),
        )
    elif len(diverging):
        yield Check("ok", "Divergences", "None.")

    saturated = find_stat(stats, draws, *MAX_DEPTH_STATS)
    if (fraction := (saturated > 0).any(axis=0).mean()) > MAX_SATURATED_FRACTION:
        yield Check(
            "caution",
            "Tree depth",
            f"{fraction:.0%} of draws reached the maximum depth, which costs speed but adds no "
            "bias. It helps to rescale or decorrelate the parameters, as TAHMC's metric does.",
            Remedy(use_tahmc=True),
        )

    energies = find_stat(stats, draws, "energy")
    bfmi = min(map(_compute_bfmi, energies.reshape(-1, energies.shape[-1])), default=np.inf)
    if bfmi < MIN_BFMI:
        yield Check(
            "caution",
            "Energy",
            f"A chain's BFMI is {bfmi:.2f}, under {MIN_BFMI}, so it reaches the tails slowly. "
            "Funnels and heavy tails cause that.",
            SLOW_TAIL_REMEDY,
        )


def check_budget(stats: xr.Dataset, draws: Draws) -> Iterator[Check]:
    """Yield a check if `stats` records that `max_evals` truncated TAHMC's warm-up."""
    if required_evals := int(find_stat(stats, draws, "evals_wanted").max(initial=0)):
        message = "max_evals was too low to complete the mode search and fit the emulator."
        yield Check("problem", "Calls", message, Remedy(max_evals=required_evals))


def _compute_bfmi(energy: np.ndarray) -> float:
    """Return the Bayesian fraction of missing information, ignoring repeated `energy` values."""
    energy = energy[np.isfinite(energy)]
    changes = np.diff(energy)
    changes = changes[changes != 0]
    return float(np.mean(changes**2) / energy.var()) if len(changes) else np.inf
