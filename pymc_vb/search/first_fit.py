"""Fitting the first mode, and choosing the sampler configuration for the whole run."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from pymc_vb.adaptation.config import (
    add_sorting,
    convert_positions,
    create_problem,
    fit_kernels,
    fit_proposals,
    fit_transforms,
    has_exact_transform,
)
from pymc_vb.adaptation.context import MAX_STEPS, WarmupContext
from pymc_vb.adaptation.counts import tune_count_kernels
from pymc_vb.adaptation.hamiltonian import FULL_WINDOWS, INITIAL_MAX_STEPS, HamiltonianKernel
from pymc_vb.core.compiled import Matrix, Vector
from pymc_vb.core.config import SamplerConfig
from pymc_vb.core.progress import Progress
from pymc_vb.core.state import TARGET_ROW
from pymc_vb.core.transform import FitStage
from pymc_vb.search.fitting import characterise_mode, fit_dominant_maximum, sample_mode
from pymc_vb.search.local_search import approach_mode, can_compute_hessian
from pymc_vb.search.marginal import get_field_transform
from pymc_vb.search.mode import Mode

_MAX_PILOT_COUNT = 3  # each refits the transforms; the first pilot misses a funnel's neck
_WINDOW_BUDGET = 1e5  # microseconds per window; a fit to the whole mode reduces later costs
_MAX_COST_RATIO = 0.85  # maximum cost of a new configuration, relative to the best one
_REFIT_COST_RATIO = 0.4  # below this ratio, the transforms are refitted once more
_EFFICIENT_EVALS = 4.0  # per independent draw, below which no transform is fitted
_TRANSPORTED_EVALS = 40.0  # per independent draw, above which plain and transported pilots compete
_RECENTRING_EVALS = 20.0  # per independent draw, above which the transport map is refitted
_TRANSPORTED_COST_RATIO = 3.0  # transported to plain cost; a slow pilot underestimates its cost
_MULTIMODAL_EVALS = 30.0  # per independent draw, which suggests rare moves between local maxima


class _Pilot(NamedTuple):
    """A mode in the coordinates of `config`, with its late draws as model `positions`.

    An independent draw takes `evals` evaluations and `cost` microseconds.
    """

    mode: Mode
    config: SamplerConfig
    positions: Matrix
    evals: float
    cost: float


def fit_first_mode(context: WarmupContext, start: Vector) -> Progress[tuple[Mode, SamplerConfig]]:
    """Return the mode fitted from the model position `start`, and the chosen configuration."""
    state, start = context.state, approach_mode(context, start)
    config, start = yield from tune_count_kernels(context, start)
    config = fit_transforms(context, config, start[None], FitStage.AT_START)
    best = yield from _choose_pilot(context, fit_proposals(context, config, start[None]), start)
    can_maximise = can_compute_hessian(context) and not get_field_transform(best.config)
    if best.evals > _MULTIMODAL_EVALS and can_maximise:
        draws = convert_positions(context, best.config, best.positions)
        if mode := (yield from fit_dominant_maximum(context, best.mode, draws)):
            return mode, best.config
    if best.evals > _EFFICIENT_EVALS:
        best = yield from _add_elementwise_transforms(context, best)
    state.set_config(best.config)
    state.angle_centres[:] = best.mode.component.centre[state.angles]
    characterise_mode(context, best.mode)
    return best.mode, best.config


def _choose_pilot(context: WarmupContext, config: SamplerConfig, start: Vector) -> Progress[_Pilot]:
    """Return the more efficient pilot from `start`: with a transport map, or without one."""
    best = yield from _run_transported_pilots(context, config, start[None], 0.0)
    if best and best.evals > _RECENTRING_EVALS:
        refit = yield from _run_transported_pilots(context, config, best.positions, best.cost)
        best = refit if refit and refit.cost < best.cost else best
    if best and best.evals < _TRANSPORTED_EVALS:
        return best
    plain = yield from _run_pilots(context, config, start)
    if best is None and plain.evals > _TRANSPORTED_EVALS:
        best = yield from _run_transported_pilots(context, config, plain.positions, plain.cost)
    return best if best and best.cost < _TRANSPORTED_COST_RATIO * plain.cost else plain


def _run_transported_pilots(
    context: WarmupContext, config: SamplerConfig, positions: Matrix, draw_cost: float
) -> Progress[_Pilot | None]:
    """Return the best pilot with FROM_DENSITY transforms fitted at `positions`, or None."""
    config = fit_transforms(context, config, positions, FitStage.FROM_DENSITY, draw_cost)
    max_steps = int(_TRANSPORTED_EVALS)  # a map that needs longer trajectories has failed
    for transform in config.transforms:
        if transform.typical_position is not None:
            return (yield from _run_pilots(context, config, transform.typical_position, max_steps))
    return None


def _run_pilots(
    context: WarmupContext, config: SamplerConfig, start: Vector, max_steps: int = MAX_STEPS
) -> Progress[_Pilot]:
    """Return the best pilot from `start`, refitting `config` while the cost per draw decreases."""
    state, is_exact = context.state, False
    best: _Pilot | None = None
    for index in range(_MAX_PILOT_COUNT):
        (position,) = convert_positions(context, config, start[None])
        if not index and any(each.stage == FitStage.AT_START for each in config.transforms):
            # Optimise again, since support boundaries stopped the first optimisation.
            position = approach_mode(context, position)
        can_stop = None if index or state.is_transformed else partial(has_exact_transform, context)
        adaptee = HamiltonianKernel(
            context, TARGET_ROW, context.create_component(position), max_steps=max_steps,
            window_budget=_WINDOW_BUDGET * context.effort, can_stop=can_stop,
        )  # fmt: skip
        mode = yield from sample_mode(adaptee, position, FULL_WINDOWS)
        evals = adaptee.evals_per_draw
        cost = evals * context.estimate_eval_cost(mode.component)
        # An exact transform or a new sorting may cost more only because it reaches a new region.
        is_comparable = best and not is_exact and config.sorting is best.config.sorting
        if best and is_comparable and cost > _MAX_COST_RATIO * best.cost:
            break
        positions = np.array([state.to_model(x) for x in adaptee.get_recent_draws(mode.draws)])
        start, used = state.to_model(mode.draws[-1]), config
        is_settled = is_exact or (best and cost > _REFIT_COST_RATIO * best.cost)
        config = fit_kernels(context, fit_proposals(context, config, positions), positions)
        best, is_exact = _Pilot(mode, config, positions, evals, cost), False
        if index + 1 < _MAX_PILOT_COUNT:
            config = add_sorting(context, config, positions)
            if not is_settled and evals > _EFFICIENT_EVALS:
                config = fit_transforms(context, config, positions, FitStage.WITH_PILOT)
        new_transforms = [each for each in config.transforms if each not in used.transforms]
        # Repeat the first pilot, whose swept proposals were fitted to a possibly atypical `start`.
        has_new_kernel = len(config.kernels) != len(used.kernels)
        has_new_kernel |= not index and context.structure.n_real > 0
        if not (new_transforms or has_new_kernel or config.sorting is not used.sorting):
            break
        is_exact = bool(new_transforms) and all(each.is_exact for each in new_transforms)
        if new_transforms and not is_exact:  # longer trajectories could not lower the cost
            max_steps = int(np.clip(_MAX_COST_RATIO * evals, INITIAL_MAX_STEPS, MAX_STEPS))
    assert best, "the first pilot is always kept"
    return best


def _add_elementwise_transforms(context: WarmupContext, pilot: _Pilot) -> Progress[_Pilot]:
    """Return `pilot` with the AFTER_PILOT transforms added, and retuned in one window."""
    config = fit_transforms(context, pilot.config, pilot.positions, FitStage.AFTER_PILOT)
    if config.transforms == pilot.config.transforms:
        return pilot
    indices = np.hstack([t.indices for t in config.transforms if t not in pilot.config.transforms])
    config, component = fit_kernels(context, config, pilot.positions), pilot.mode.component
    centre, scale = component.centre.copy(), component.metric.scale.copy()
    for power, each in ((-0.5, pilot.config), (0.5, config)):
        problem = create_problem(context, each, pilot.positions)
        positions, gradients = problem.positions[:, indices], problem.gradients[:, indices]
        scale[indices] *= (positions.std(0) / gradients.std(0)) ** power
        centre[indices] = positions.mean(0)
    metric = replace(component.metric, scale=scale)
    component = replace(component, centre=centre, metric=metric, reversals=1.0)
    adaptee = HamiltonianKernel(context, TARGET_ROW, component)
    mode = yield from sample_mode(adaptee, problem.positions[-1], FULL_WINDOWS[-1:])
    return pilot._replace(mode=mode, config=config)
