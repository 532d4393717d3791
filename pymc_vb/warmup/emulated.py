"""Warm-up on an expensive density: fitting an emulator, and tuning the kernels on the emulator."""

import pickle
from dataclasses import dataclass, replace

import numpy as np
from pymc.exceptions import SamplingError
from scipy import special

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.adaptation.thinning import choose_transition_count
from pymc_vb.core.compiled import Vector
from pymc_vb.core.progress import Progress, Stage, StageStart, run_to_completion
from pymc_vb.core.state import TARGET_ROW
from pymc_vb.parallel.tasks import SerialExecutor, TaskRunner
from pymc_vb.search.labels import label_modes
from pymc_vb.search.mode import Mode
from pymc_vb.search.result import ModeSearchResult
from pymc_vb.search.search import MAX_UNRESOLVED_FRACTION, MIN_START_COUNT
from pymc_vb.surrogate.corrected import CorrectedSchedule
from pymc_vb.surrogate.design_points import MAX_STEPS, PROPOSAL_MOVE_COUNT, propose_points
from pymc_vb.surrogate.emulator import Emulator
from pymc_vb.surrogate.mode_search import EmulatedModeSearch, SearchHistory, estimate_search_evals
from pymc_vb.surrogate.model_set import MAX_MODEL_COUNT
from pymc_vb.warmup.ladder import build_jump_schedule, get_weighted_components
from pymc_vb.warmup.modes import renumber_modes
from pymc_vb.warmup.pilot import TYPICAL_CHAIN_COUNT, run_pilot
from pymc_vb.warmup.plan import WarmupPlan

MAX_EMULATED_DIMENSION = 32  # above it, a quadratic alone has too many terms
_MAX_REJECTION_RATE = 0.8  # of corrected proposals, above which the emulator may omit a region
_JITTER = 0.01  # units, to leave the saddle point at a symmetric initial point
_CALL_COST = 1e4  # microseconds assumed for a call, in choosing the calls in a draw
_MAX_PROPOSAL_COST = 2e3  # microseconds on the emulator for each call
_COST_SAMPLE_SIZE = 20  # transitions from which their cost is estimated
_STRIDE_FACTOR = 2  # times the pilot's thinning, since autocorrelation lowers the ESS per call


@dataclass(kw_only=True)
class EmulatedSearchResult(ModeSearchResult):
    """A search result whose components are the local models in `history.model_set`."""

    history: SearchHistory

    @property
    def is_reliable(self) -> bool:
        """Whether the search completed with coverage, and rejection below _MAX_REJECTION_RATE."""
        model_set = self.history.model_set
        is_finished = self.is_complete and not self.history.is_truncated
        is_covered = is_finished and model_set.has_coverage
        return is_covered and model_set.rejection_rate < _MAX_REJECTION_RATE


def find_emulation_incompatibility(context: WarmupContext) -> str | None:
    """Return the reason that the density of `context` cannot be emulated, or None."""
    structure, settings, d = context.structure, context.settings, context.dimension
    is_tempered = max(settings.rung_count or 1, settings.top_temperature or 1) > 1
    is_fixed = settings.step_size or settings.path_length or context.fixed_metric
    reasons = {
        "other steps sample some of its variables": context.is_conditioned,
        "it has discrete variables, or ones that are updated singly": structure.n_swept,
        "it has angles": structure.angles.size,
        f"it has {d} parameters, which is over {MAX_EMULATED_DIMENSION}": d
        > MAX_EMULATED_DIMENSION,
        "a ladder of temperatures was asked for": settings.reference == "flat" or is_tempered,
        "the step size, path length or metric is fixed": is_fixed,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def fit_emulator(
    context: WarmupContext, tasks: TaskRunner, plan: WarmupPlan
) -> Progress[EmulatedSearchResult | None]:
    """Search for modes within `plan.budget`, and return them with an emulator, or None.

    If `max_evals` is infinite, None means that the density must be sampled directly.
    """
    warm_start, budget = plan.warm_start, plan.budget.search_evals
    start_count = plan.min_start_count
    if warm_start and not warm_start.is_complete and budget == np.inf:
        return None
    yield StageStart(Stage.SEARCH, min(estimate_search_evals(context.dimension) / 4, budget))
    tasks.synchronise_context()
    origin = context.prior.origin
    origin = (
        origin + context.estimate_units(origin) * context.rng.uniform(-1, 1, origin.size) * _JITTER
    )
    guesses = [group[-1] for group in warm_start.groups] if warm_start else [origin]
    history = SearchHistory(context.dimension)
    start_count = (
        min(start_count, MIN_START_COUNT) if context.settings.scouts is None else start_count
    )
    yield from EmulatedModeSearch(context, tasks, history, budget).run_search(guesses, start_count)
    if not history.model_set.models and budget < np.inf:
        raise SamplingError(
            "No point with a density was found within max_evals. Raise it, or give the variables "
            "an `initval` at which the model can be evaluated."
        )
    result = _build_result(context, history, tasks.evals) if history.model_set.models else None
    return result if result and (result.is_reliable or budget < np.inf) else None


def add_chain_maximum(
    context: WarmupContext, shared: EmulatedSearchResult, start: Vector, budget: float
) -> Progress[ModeSearchResult]:
    """Return `shared`, plus any new mode found from `start` in `budget` evaluations."""
    history = pickle.loads(pickle.dumps(shared.history))
    tasks = TaskRunner(context, SerialExecutor(), context.draw_entropy())
    yield from EmulatedModeSearch(context, tasks, history, budget).run_search([start], 0)
    models, shared_models = history.model_set.models, shared.history.model_set.models
    if all(model.basin < len(shared.history.maxima) for model in models):
        return shared
    found, visit_counts = _build_result(context, history, shared.eval_count), shared.visit_counts[:]
    known = {m.basin: mode.label for m, mode in zip(shared_models, shared.modes, strict=True)}
    pairs = zip(models, found.modes, strict=True)
    labels = {mode.label: known[model.basin] for model, mode in pairs if model.basin in known}
    renumber_modes(found.modes, labels, visit_counts)
    found.visit_counts, found.is_complete = visit_counts, shared.is_complete
    return replace(found, shared_mode_count=shared.shared_mode_count)


def _build_modes(context: WarmupContext, emulator: Emulator) -> list[Mode]:
    """Return a `Mode` for each of `emulator.models`, labelled by `label_modes`."""
    surrogate, count = emulator.create_context(context), len(emulator.models)
    modes, exits = [], np.zeros((count, count))
    for k, model in enumerate(emulator.models):
        ends, model.step = propose_points(context, emulator, k, model.design_points)
        end_counts = np.bincount(emulator.predict_logps(ends).model_indices, minlength=count)
        exits[k] = end_counts / len(ends) / PROPOSAL_MOVE_COUNT
        component = emulator.create_component(surrogate, k)
        modes.append(
            Mode(component, model.design_points, model.logps, model.log_mass, is_fitted=True)
        )
    weights = special.softmax([mode.log_mass for mode in modes]) + np.finfo(float).tiny
    for mode, label in zip(modes, label_modes(weights, exits).tolist(), strict=True):
        mode.label = label
    return modes


def _build_result(
    context: WarmupContext, history: SearchHistory, eval_count: int
) -> EmulatedSearchResult:
    model_set = history.model_set
    modes = _build_modes(context, model_set.emulator)
    labels = np.array([mode.label for mode in modes])
    predicted = model_set.emulator.predict_logps(np.array([m.position for m in history.maxima]))
    is_fitted = np.isin(range(len(history.maxima)), [model.basin for model in model_set.models])
    visits = history.visit_counts * (~predicted.is_outside | is_fitted)
    visits = np.bincount(labels[predicted.model_indices], visits, labels.max() + 1)
    unresolved = model_set.weights[visits[labels] == 1].sum() * (labels.max() > 0)
    return EmulatedSearchResult(
        modes,
        np.array([model.centre for model in model_set.models]),
        np.zeros(0),
        context.initial_config,
        visits.astype(int).tolist(),
        history.start_count,
        (history.visit_counts == 1).sum() / history.start_count if history.start_count else np.nan,
        unresolved < MAX_UNRESOLVED_FRACTION
        and len(modes) < MAX_MODEL_COUNT
        and not history.is_rugged,
        eval_count,
        history=history,
    )


def build_corrected_schedule(
    context: WarmupContext, result: EmulatedSearchResult, max_calls: float
) -> CorrectedSchedule:
    """Return a schedule tuned on the emulator, with at most `max_calls` density calls per draw."""
    model_set = result.history.model_set
    surrogate = model_set.emulator.create_context(context)
    # Freeze the step sizes: they were tuned at high true density, a region that a pilot may leave.
    components = [replace(component, gain=0.0) for component in get_weighted_components(result)]
    surrogate.state.set_position(TARGET_ROW, context.state.position[TARGET_ROW])
    schedule = build_jump_schedule(surrogate, components, max_steps=MAX_STEPS)
    run_to_completion(run_pilot(surrogate, schedule, 0.0))
    initial_evals = surrogate.evals
    schedule.apply_transitions(surrogate.state, _COST_SAMPLE_SIZE)
    evals = max(surrogate.evals - initial_evals, 1) / _COST_SAMPLE_SIZE
    stride = _MAX_PROPOSAL_COST / (evals * surrogate.estimate_eval_cost(components[0]))
    search_cost = _CALL_COST * result.eval_count / TYPICAL_CHAIN_COUNT
    calls = choose_transition_count(model_set.rejection_rate, _CALL_COST, search_cost)
    return CorrectedSchedule(
        schedule.mixture,
        schedule.ladder,
        schedule.buffer,
        int(max(min(context.settings.transitions or calls, max_calls), 1)),
        surrogate=surrogate.state,
        stride=int(np.clip(stride, 1, _STRIDE_FACTOR * schedule.transitions)),
    )
