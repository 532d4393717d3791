"""`diagnose`, which combines the convergence and sampler checks into one report."""

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

import numpy as np
import xarray as xr

from pymc_vb.analysis import bounding
from pymc_vb.analysis.sampler_findings import (
    SLOW_TAIL_REMEDY,
    check_budget,
    check_hamiltonian_stats,
)
from pymc_vb.diagnostics import convergence, gap
from pymc_vb.diagnostics.draws import Coords, Draws, Names, format_labels, read_draws
from pymc_vb.diagnostics.mode_findings import check_modes
from pymc_vb.diagnostics.provenance import check_chains, check_source
from pymc_vb.diagnostics.remedies import Check, Remedy, SampleCall, merge_remedies
from pymc_vb.diagnostics.report import Report, format_count
from pymc_vb.diagnostics.sampler_stats import read_stats
from pymc_vb.diagnostics.screening import CONSTANT, FROZEN, NON_FINITE, RARE
from pymc_vb.diagnostics.signs import detect_unusable_draws
from pymc_vb.steps.tahmc import TAHMC

MIN_SLOWEST_ESS = 200  # of the slowest function; half the ICC's target ESS, as a worst case
MAX_RHAT = 1.05  # R-hat above which a failed ICC is attributed to disagreement between chains
SAFETY_FACTOR = 2  # on the draw count in a remedy, since an ESS estimate is noisy
RESTART_REMEDY = Remedy(longer_warmup=True, use_tahmc=True)


def diagnose(
    data: Any,
    sample_dims: Names = None,
    group: str = "posterior",
    var_names: Names = None,
    filter_vars: str | None = None,
    coords: Coords = None,
    *,
    step: Any = None,
    model: Any = None,
) -> Report:
    """Report whether the draws in `data` pass the diagnostics and, if not, how to sample again.

    This calls :func:`icc`, :func:`spectral_gap` and :func:`variance_bounding`, and reads
    divergences, tree depth, energy and modes from ``sample_stats`` where they are present.

    Parameters
    ----------
    data, sample_dims, group, var_names, filter_vars, coords, model
        As for :func:`icc`. Each chain needs 50 draws.
    step : step method or list of them, optional
        The `step` argument of ``pm.sample``, probed as in :func:`variance_bounding`. This tests
        `step` beyond the draws and accepts a slow but bounded tail. The remedy keeps its options.

    Returns
    -------
    Report
        It renders as text in a terminal and as a table in a notebook. ``trusted`` is the verdict,
        and ``icc``, ``spectral_gap`` and ``variance_bounding`` hold the full results.
        ``remedy`` is one line of code to run inside ``with model:``, where ``idata`` is the run.
    """
    draws = read_draws(data, sample_dims, group, var_names, filter_vars, coords, gap.MIN_DRAWS)
    draws = draws.apply_model(model)
    icc, spectrum = convergence.compute_icc(draws), gap.estimate_gap(draws)
    evidence = bounding.assess_bounding(data, draws, step, model)
    stats = read_stats(data, group, draws)

    checks = list(_check_usable_parameters(draws, icc, spectrum))
    checks += _check_bounding(evidence, probed=step is not None)
    mode_checks = list(check_budget(stats, draws))
    if (draws.status != NON_FINITE).any():
        mode_checks += check_modes(data, group, draws, stats)
    source_checks = list(check_source(data, group, draws))
    checks = [
        *(check for check in source_checks if check.level == "problem"),
        *_check_unusable_parameters(draws),
        *_order_checks(checks, mode_checks),
        *check_hamiltonian_stats(stats, draws),
        *check_chains(draws),
        *(check for check in source_checks if check.level != "problem"),
        *_list_excluded_parameters(draws),
    ]
    call = SampleCall(stats, draws, step is not None, _get_step_options(step))
    parameter_count, chain_count, draw_count = draws.values.shape
    run = f"{format_count(chain_count, 'chain')} of {draw_count:,} draws, "
    run += format_count(parameter_count, "parameter")
    return Report(run, tuple(merge_remedies(checks, call)), icc, spectrum, evidence)


def _get_step_options(step: Any) -> dict[str, Any]:
    """Return the scalar settings of a TAHMC `step` that differ from their defaults."""
    return {
        setting.name: value
        for setting in (fields(step.settings) if isinstance(step, TAHMC) else ())
        if isinstance(value := getattr(step.settings, setting.name), int | float | str)
        and value != setting.default
    }


def _order_checks(checks: list[Check], mode_checks: list[Check]) -> list[Check]:
    """Return `checks` after failed `mode_checks`, whose problems override the other remedies."""
    if all(check.level in ("ok", "note") for check in mode_checks):
        return [*checks, *mode_checks]
    if any(check.level == "problem" for check in mode_checks):
        checks = [check._replace(remedy="") for check in checks]
    if mode_checks[0].topic == "Calls":  # the recommended max_evals covers the default search only
        mode_checks[1:] = [
            check._replace(remedy="") if check.topic == "Modes" else check
            for check in mode_checks[1:]
        ]
    return [*mode_checks, *checks]


def _check_unusable_parameters(draws: Draws) -> Iterator[Check]:
    """Yield a check if a parameter of `draws` is non-finite or frozen."""
    if not (sign := detect_unusable_draws(draws)):
        return
    variables = draws.parameters["variable"].values[draws.status == NON_FINITE]
    exclusions = [f"~{name}" for name in dict.fromkeys(variables.tolist())]
    remedy: Remedy | str = RESTART_REMEDY
    if 0 < len(exclusions) < len(draws.dataset) and FROZEN not in draws.status:
        remedy = f"vb.diagnose(idata, var_names={exclusions})"
    yield Check("problem", "Draws", f"{sign.reason} {sign.remedy}", remedy)


def _check_usable_parameters(
    draws: Draws, icc: xr.Dataset, spectrum: xr.Dataset
) -> Iterator[Check]:
    """Yield the convergence and mixing checks of `draws`, without its unusable parameters."""
    if not len(draws.usable_rows):
        return
    prefix = ""
    if (unusable := np.isin(draws.status, (FROZEN, NON_FINITE))).any():
        prefix = f"Excluding {format_labels(draws.labels[unusable])}: "
        draws = replace(draws, status=np.where(unusable, CONSTANT, draws.status))
        icc, spectrum = convergence.compute_icc(draws), gap.estimate_gap(draws)
    for check in (_check_convergence(icc, draws), _check_mixing(spectrum, draws)):
        yield check._replace(message=prefix + check.message)


def _check_convergence(result: xr.Dataset, draws: Draws) -> Check:
    value, threshold = result["icc"].item(), result.attrs["threshold"]
    min_ess = result["ess"].values[draws.usable_rows].min()
    if result["converged"]:
        message = f"ICC is {value:.3f}, under {threshold}. The least bulk ESS is {min_ess:,.0f}."
        return Check("ok", "Convergence", message)
    scores = result["score"].values
    worst = result.isel(parameter=np.nanargmax(scores))
    failed_count = max(np.count_nonzero(scores >= threshold), 1)
    names = format_labels(draws.labels[np.argsort(-scores)[:failed_count]])
    remedy = Remedy(draw_factor=SAFETY_FACTOR * result.attrs["target_ess"] / min_ess)
    cause, advice = "There are too few effective draws", ""
    if worst["kl"] > 0 or worst["rhat"] > MAX_RHAT:
        cause = "The chains disagree, with each other or over time,"
        advice = " They may need a longer warm-up or more draws, or there may be several modes."
        remedy = RESTART_REMEDY._replace(draw_factor=remedy.draw_factor)
    message = (
        f"ICC is {value:.3f}, over {threshold}. {cause} in {names} "
        f"(for the worst, R-hat {worst['rhat'].item():.2f} and ESS {worst['ess'].item():,.0f})."
    )
    return Check("problem", "Convergence", message + advice, remedy)


def _check_mixing(result: xr.Dataset, draws: Draws) -> Check:
    ess = draws.values[0].size / max(result["K"].item(), 1)
    message = (
        f"The spectral gap is {result['gap'].item():.2g} ({result['gap_lower'].item():.2g} to "
        f"{result['gap_upper'].item():.2g}), and the slowest direction has an ESS of {ess:,.0f}."
    )
    if ess >= MIN_SLOWEST_ESS:
        return Check("ok", "Mixing", message)
    rows = gap.rank_by_loading(result)[:3]
    strength = gap.compute_loading_strength(result)[rows]
    names = format_labels(draws.labels[rows[strength >= strength[0] / 2]])
    message += f" Its largest loadings are on {names}, as plot_spectrum shows."
    return Check("problem", "Mixing", message, Remedy(SAFETY_FACTOR * MIN_SLOWEST_ESS / ess))


def _check_bounding(result: xr.Dataset, probed: bool) -> Iterator[Check]:
    if not result["evidence_against"]:
        yield Check("ok", "Error bars", result["verdict"].item())
    columns = (result[name].values.tolist() for name in ("sign", "reason", "remedy"))
    for sign, reason, advice in zip(*columns, strict=True):
        if sign in ("frozen", "non_finite"):  # reported under "Draws"
            continue
        if sign in bounding.AMBIGUOUS_SIGNS and not probed:
            advice += " A tail that is slow but bounded looks the same: pass step= to tell."
        message = f"{reason} That is evidence against variance bounding. {advice}"
        yield Check("problem", "Error bars", message, SLOW_TAIL_REMEDY)


def _list_excluded_parameters(draws: Draws) -> Iterator[Check]:
    if 0 < len(constant := draws.labels[draws.status == CONSTANT]) < len(draws.status):
        message = f"Excluded for having one value: {format_labels(constant)}."
        yield Check("note", "Constant", message)
    if len(rare := draws.labels[draws.status == RARE]):
        message = (
            f"Excluded for rarely leaving one value: {format_labels(rare)}. The probability of the "
            "other values is small, and its relative error may be large."
        )
        yield Check("note", "Rare", message)
