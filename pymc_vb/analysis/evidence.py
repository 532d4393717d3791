"""The marginal likelihood, by bridging a ladder from a fitted reference to the posterior."""

from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from threadpoolctl import threadpool_limits

from pymc_vb.adaptation.config import convert_positions
from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.adaptation.settings import Settings
from pymc_vb.analysis.emulated_evidence import estimate_emulated_evidence
from pymc_vb.analysis.normalisation import check_priors_proper, compute_log_correction
from pymc_vb.core.arguments import check_between
from pymc_vb.core.compiled import Matrix, Vector
from pymc_vb.core.progress import run_to_completion
from pymc_vb.density.density import Density
from pymc_vb.diagnostics.draws import read_draws
from pymc_vb.diagnostics.mode_findings import list_mode_findings
from pymc_vb.diagnostics.mode_table import MIN_DRAWS
from pymc_vb.diagnostics.sampler_stats import read_stats
from pymc_vb.diagnostics.screening import NON_FINITE
from pymc_vb.parallel.tasks import SerialExecutor, TaskRunner
from pymc_vb.search.masses import compute_jackknife, estimate_log_ratio
from pymc_vb.search.result import ModeSearchResult
from pymc_vb.search.search import get_min_start_count
from pymc_vb.search.warm_start import WarmStart, are_typical_draws, rebuild_mode
from pymc_vb.storage.stored_run import require_model, require_unaltered_run
from pymc_vb.storage.warm_start import load_warm_start, stack_run
from pymc_vb.warmup.ladder import TemperingPath, tune_ladder
from pymc_vb.warmup.modes import find_modes
from pymc_vb.warmup.plan import WarmupPlan

_CHECK_COUNT = 3  # draws at which a prior's symmetry is checked
_INITIAL_TRANSITIONS = 1000  # doubled until the standard error meets its target
_MAX_TRANSITIONS = 64_000  # upper bound on the doubled transition count
_MAX_ROW_COUNT = 8000  # rows per bridge estimate; a longer run is autocorrelated, and is thinned
_REFERENCE_COST = 0.5  # microseconds for a swept coordinate's histograms, in a move on one rung
_COVERED_SD = 5.0  # standard deviations from its centre within which a component covers a draw
_MIN_COVERAGE = 0.85  # fraction of the run's draws that the components must cover
_MAX_COST = 2e7  # microseconds, beyond which the run is not doubled again


def log_evidence(
    data: Any, *, model: pm.Model | None = None, target_se: float = 0.02, random_seed: Any = 0
) -> xr.Dataset:
    """Estimate the log marginal likelihood, log p(data), of a model that has been sampled.

    The run's draws give a normalised reference: a mixture fitted to its modes, or one broad
    density if the mode list is incomplete. Replica exchange links it to the posterior,
    with Bennett's (1976) acceptance ratio between each pair of rungs. This evaluates `model`
    again, whether or not the run used tempering. The estimate omits modes that the run missed,
    and a run that :func:`diagnose` rejects for its modes raises an error. With a Python
    Op there is one bridge and no ladder, and an emulator selects 200 to 1,600 points to evaluate.

    Parameters
    ----------
    data : DataTree
        A run with all the model's free variables, from TAHMC or another sampler.
    model : Model, optional
        By default the model in context. Its priors must be proper; a ``Potential`` counts as data.
    target_se : float, default 0.02
        The run is doubled until ``se`` is below `target_se`, or a cost limit is reached.
    random_seed : int or Generator, default 0

    Returns
    -------
    Dataset
        ``log_evidence``, and its Monte Carlo standard error ``se`` from a block jackknife.
        ``prior_correction`` is the term that normalises ordered priors: log k! for each k
        exchangeable entries. Any other transform that truncates a prior raises an error.
    """
    check_between("target_se", target_se, 0)
    model = require_model(model, "log_evidence")
    require_unaltered_run(data, "The evidence")
    check_priors_proper(model)
    draws, stats = stack_run(data)
    _check_modes(data)
    density = Density(model, model.value_vars, structured=True, marginal=True)
    rng = np.random.default_rng(random_seed)
    context = WarmupContext(density.target, Settings(), density.prior, rng)
    with threadpool_limits(1, user_api="blas"), np.errstate(all="ignore"):
        estimate, se, last_draws = estimate_emulated_evidence(
            context, density, draws, stats, target_se
        ) or _estimate_ladder_evidence(context, load_warm_start(density, draws, stats), target_se)
        template = {v.name: np.empty(0) for v in model.value_vars}
        points = [density.build_point(template, x, 0.0, rng)[0] for x in last_draws[-_CHECK_COUNT:]]
        correction = compute_log_correction(model, points)
    return xr.Dataset(
        {"log_evidence": estimate + correction, "se": se, "prior_correction": correction}
    )


def _estimate_ladder_evidence(
    context: WarmupContext, warm_start: WarmStart, target_se: float
) -> tuple[float, float, Matrix]:
    """Return the log integral of `context.target`, its standard error, and the last positions."""
    state, result = context.state, _refit_modes(context, warm_start, context.draw_entropy())
    _cover_draws(context, result, warm_start.groups[0])
    last_draws = result.modes[0].draws[-_CHECK_COUNT:]
    positions = np.array([state.to_model(x) for x in last_draws])
    state.set_angle_centres(result.angle_centres, last_draws[-1])
    path = TemperingPath(context, result, "modes" if result.is_complete else "broad")
    schedule = run_to_completion(tune_ladder(path, np.inf))
    schedule.reset_counters()
    ratios, transitions = np.zeros((0, schedule.ladder.beta.size)), _INITIAL_TRANSITIONS
    while True:
        new_ratios = np.empty((transitions - len(ratios), ratios.shape[1]))
        for row in new_ratios:
            schedule.apply_transitions(state)
            row[:] = schedule.ladder.log_ratio
        ratios = np.concatenate([ratios, new_ratios])
        estimate, se = _bridge_ladder(
            schedule.ladder.beta, ratios[:: -(-transitions // _MAX_ROW_COUNT)]
        )
        cost = context.evals * context.estimate_eval_cost()
        cost += ratios.size * context.structure.n_swept * _REFERENCE_COST
        if se < target_se or transitions >= _MAX_TRANSITIONS or cost > _MAX_COST / 2:
            return estimate, se, positions
        transitions *= 2


def _cover_draws(context: WarmupContext, result: ModeSearchResult, positions: Matrix) -> None:
    """Add a mode fitted to `positions` to `result`, if its modes cover under `_MIN_COVERAGE`."""
    draws, angles = convert_positions(context, result.config, positions), context.structure.angles
    is_covered = np.zeros(len(draws), bool)
    for mode in result.modes:
        offsets = mode.unwrap_angles(draws, angles)[:, : context.dimension] - mode.component.centre
        is_covered |= (np.abs(offsets) < _COVERED_SD * mode.component.metric.marginal_sd).all(1)
    if is_covered.mean() < _MIN_COVERAGE and (rebuilt := rebuild_mode(context, draws)):
        result.modes.append(replace(rebuilt[0], log_mass=result.modes[0].log_mass))


def _check_modes(data: Any) -> None:
    """Raise ValueError if `data` fails a mode check of `diagnose`."""
    if not (isinstance(data, xr.DataTree) and "posterior" in data.children):
        return
    draws = read_draws(data, ("chain", "draw"), "posterior", None, None, None, min_draws=0)
    # An interrupted run has under `MIN_DRAWS` draws, or only non-finite parameters.
    if draws.values.shape[2] < MIN_DRAWS or (draws.status == NON_FINITE).all():
        return
    for finding in list_mode_findings(
        data, "posterior", draws, read_stats(data, "posterior", draws)
    ):
        if finding.level == "problem":
            raise ValueError(
                f"The run's modes cannot be trusted, and so neither could its evidence. "
                f"{finding.message} Sample again with {finding.remedy}."
            )


def _refit_modes(context: WarmupContext, warm_start: WarmStart, entropy: int) -> ModeSearchResult:
    """Return the `warm_start` modes refitted in `context`, with a search if draws are atypical."""
    search_context, min_starts = context.clone_context(), 0
    rebuilt = rebuild_mode(search_context, warm_start.groups[0])
    if rebuilt is None:
        raise ValueError(
            "The model has no density at these draws. Pass the model that produced them."
        )
    if context.target.has_gradient and not are_typical_draws(context, rebuilt[1]):
        min_starts = get_min_start_count(context)
    result = run_to_completion(
        find_modes(
            search_context,
            TaskRunner(search_context, SerialExecutor(), entropy),
            WarmupPlan(min_starts, warm_start),
        )
    )
    assert result, "the first group has a density"
    return result


def _bridge_ladder(beta: Vector, ratios: Matrix) -> tuple[float, float]:
    def sum_log_ratios(rows: Matrix) -> float:
        gaps = beta[:-1] - beta[1:]
        return sum(
            estimate_log_ratio(gap * rows[:, r], gap * rows[:, r + 1])[0]
            for r, gap in enumerate(gaps)
        )

    estimate, se = compute_jackknife(sum_log_ratios, ratios)
    # The jackknife cannot detect a part of the reference that no row has sampled.
    return estimate, max(se, 1 / len(ratios))
