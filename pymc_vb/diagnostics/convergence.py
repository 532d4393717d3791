"""The integrated convergence criterion (ICC)."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import xarray as xr

from pymc_vb.diagnostics.divergence import compute_half_chain_divergence
from pymc_vb.diagnostics.draws import Coords, Draws, Names, read_draws
from pymc_vb.diagnostics.ranks import compute_doubled_ranks, compute_normal_scores, normalise_ranks
from pymc_vb.diagnostics.screening import CONSTANT, FROZEN, NON_FINITE, OK
from pymc_vb.diagnostics.series import compute_rhat, estimate_ess

MIN_DRAWS = 20  # per chain: one for each batch of each half-chain
MAX_REPORTED_COUNT = 5  # parameters listed in `blame`
CALIBRATED_CHAINS = 4  # the chain count for which the threshold was chosen
MAX_RHAT_ALLOWANCE = 0.1  # on R̂², which corresponds to about ten effective draws per chain
TERMS = ("rhat_term", "ess_term", "kl_term")
WEIGHTS = {"calibrated": (0.05, 0.5), "paper": (1.0, 1.0)}  # default (λ, η) of each form


@dataclass(frozen=True)
class Criterion:
    """The settings of the ICC, which are described under :func:`icc`."""

    lam: float | None = None
    eta: float | None = None
    threshold: float = 0.05
    target_ess: float | None = None
    form: str = "calibrated"

    def __post_init__(self) -> None:
        if self.form not in WEIGHTS:
            raise ValueError(f"form must be one of {list(WEIGHTS)}, got {self.form!r}.")
        for name in ("lam", "eta"):
            if (weight := getattr(self, name)) is not None and not 0 <= weight < np.inf:
                raise ValueError(f"{name} must be a finite number ≥ 0, got {weight}.")
        for name in ("threshold", "target_ess"):
            if (level := getattr(self, name)) is not None and not 0 < level < np.inf:
                raise ValueError(f"{name} must be a finite number > 0, got {level}.")


DEFAULT_CRITERION = Criterion()


def icc(
    data: Any,
    sample_dims: Names = None,
    group: str = "posterior",
    var_names: Names = None,
    filter_vars: str | None = None,
    coords: Coords = None,
    *,
    lam: float | None = None,
    eta: float | None = None,
    threshold: float = 0.05,
    target_ess: float | None = None,
    form: Literal["calibrated", "paper"] = "calibrated",
    model: Any = None,
) -> xr.Dataset:
    """Compute the integrated convergence criterion, a scalar summary of a run.

    ::

        ICC² = mean ((R̂ - 1) / R̂)² + λ max(0, 1 - min ESS / N)² + η max KL

    R̂ is rank-normalised and split, ESS is the bulk ESS, and KL is the mean divergence of the
    half-chains from the pooled draws over ten quantile bins, less its Monte Carlo error.

    Parameters
    ----------
    data : DataTree, Dataset, DataArray, dict or array_like
        Draws from any sampler, at least 20 in each chain. Arrays are (chain, draw, ...).
    sample_dims : str or sequence of str, optional
        The chain and draw dimensions, or the draw dimension of a single chain. Defaults to
        ``rcParams["data.sample_dims"]``.
    group : str, default "posterior"
        The group of a DataTree to read.
    var_names : str or sequence of str, optional
        Variables to include. A leading "~" excludes one.
    filter_vars : {None, "like", "regex"}
        Read `var_names` as substrings or as regular expressions.
    coords : mapping, optional
        Coordinates to select.
    lam, eta : float, optional
        The weights λ and η: 0.05 and 0.5 by default, and both 1 in the paper's form.
    threshold : float, default 0.05
        The run counts as converged below this ICC.
    target_ess : float, optional
        N: 400 by default, and the number of draws in the paper's form.
    form : {"calibrated", "paper"}, default "calibrated"
        "paper" is the printed formula, which also penalises an ESS above N and makes no
        allowance for Monte Carlo error. It measures efficiency, and converged runs fail it.
    model : pymc.Model, optional
        If given, a constant continuous free variable has the status "frozen". Otherwise such a
        variable is indistinguishable from a constant.

    Returns
    -------
    Dataset
        ``icc``, ``converged``, and the terms ``rhat_term``, ``ess_term`` and ``kl_term`` that
        sum to its square. ``blame`` names the parameters with the highest scores. Along
        ``parameter`` are ``rhat``, ``ess``, ``kl``, the per-parameter ICC ``score``, and its
        ``status``: "ok", "constant", "rare", "frozen" or "non-finite". The last two statuses set
        ``icc`` to inf, as does an all-constant run. Constant and rare parameters are excluded.

    References
    ----------
    Young, Allen and Garcia. Assessing the application of Markov chain Monte Carlo methods in
    Bayesian statistical computation and inference.

    Vehtari et al. (2021). Rank-normalization, folding, and localization. *Bayesian Analysis* 16.
    """
    criterion = Criterion(lam, eta, threshold, target_ess, form)
    draws = read_draws(data, sample_dims, group, var_names, filter_vars, coords, MIN_DRAWS)
    return compute_icc(draws.apply_model(model), criterion)


def compute_icc(draws: Draws, criterion: Criterion = DEFAULT_CRITERION) -> xr.Dataset:
    """Return the result of :func:`icc` for `draws` under the settings in `criterion`."""
    status = draws.status
    calibrated = criterion.form == "calibrated"
    lam, eta = WEIGHTS[criterion.form]
    lam = lam if criterion.lam is None else criterion.lam
    eta = eta if criterion.eta is None else criterion.eta
    target = criterion.target_ess or (400 if calibrated else draws.values[0].size)

    rhat, ess, kl, allowance = _compute_statistics(draws)
    deficit, adjusted = 1 - ess / target, rhat
    if calibrated:
        deficit, kl = deficit.clip(min=0), (kl - allowance).clip(min=0)
        # Stationary chains have R̂² ≈ 1 + 2 * chains / ESS, which grows with the chain count.
        extra_chains = max(draws.values.shape[1] - CALIBRATED_CHAINS, 0)
        rhat_allowance = min(2 * extra_chains / target, MAX_RHAT_ALLOWANCE)
        adjusted = np.sqrt(rhat**2 - (rhat**2 - 1).clip(0, rhat_allowance))
    parts = np.array([((adjusted - 1) / adjusted) ** 2, lam * deficit**2, eta * kl])
    ok = status == OK
    terms = np.full(3, np.nan)
    if ok.any():
        terms[:] = parts[0, ok].mean(), parts[1, ok][ess[ok].argmin()], parts[2, ok].max()

    unusable = np.isin(status, (FROZEN, NON_FINITE)) | (status == CONSTANT).all()
    value = np.inf if unusable.any() else np.sqrt(terms.sum())
    score = np.where(unusable, np.inf, np.sqrt(np.where(ok, parts.sum(axis=0), np.nan)))
    # NaN, the score of a constant, sorts last.
    worst = np.argsort(-score, kind="stable")[
        : min(MAX_REPORTED_COUNT, np.count_nonzero(ok | unusable))
    ]
    columns = {"score": score, "rhat": rhat, "ess": ess, "kl": kl, "status": status}
    return xr.Dataset(
        {
            "icc": value,
            "converged": value < criterion.threshold,
            **dict(zip(TERMS, terms, strict=True)),
            "blame": ("rank", draws.labels[worst]),
            **{name: ("parameter", column) for name, column in columns.items()},
        },
        coords=draws.parameters,
        attrs={
            "lam": lam,
            "eta": eta,
            "threshold": criterion.threshold,
            "target_ess": target,
            "form": criterion.form,
        },
    )


def _compute_statistics(draws: Draws) -> np.ndarray:
    """Return R̂, ESS, KL and its allowance for `draws`, shape (4, parameter); NaN if undefined."""
    statistics = np.full((4, len(draws.values)), np.nan)
    usable, half = draws.varying_rows, draws.values.shape[2] // 2
    for rows, values in draws.iterate_blocks(usable):
        halves = np.concatenate([values[..., :half], values[..., -half:]], axis=1)
        ranks = compute_doubled_ranks(halves)
        scores = compute_normal_scores(ranks)
        folded = normalise_ranks(np.abs(halves - np.median(halves, axis=(1, 2), keepdims=True)))
        statistics[:, rows] = (
            np.maximum(compute_rhat(scores), compute_rhat(folded)),
            estimate_ess(scores),
            *compute_half_chain_divergence(ranks, len(usable)),
        )
    return statistics
