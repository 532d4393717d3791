"""Converting the fitted candidates of a search into a list of modes."""

from copy import copy
from dataclasses import replace

import numpy as np
from scipy import special

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.adaptation.proposals import fit_bin_edges_to_draws
from pymc_vb.core.angles import TURN, wrap_angles
from pymc_vb.core.compiled import Indices, Vector
from pymc_vb.core.progress import Progress
from pymc_vb.parallel.tasks import TaskRunner
from pymc_vb.search.alignment import align_components
from pymc_vb.search.fitting import extend_fit
from pymc_vb.search.labels import label_modes
from pymc_vb.search.masses import estimate_log_mass
from pymc_vb.search.mode import Mode
from pymc_vb.search.mode_set import MAX_MODES, NEGLIGIBLE_NATS, ModeSet
from pymc_vb.search.result import FAIR_OVERLAP, POOR_OVERLAP, RELEVANT_FRACTION

_ANNEALING_STEPS = 100  # for the first estimate
_LONG_ANNEALING_STEPS = 400  # for masses that remain uncertain
_MAX_UNCERTAINTY = 3.0  # nats, above which the longer annealing is used
_CUT_COUNT = 24  # candidate positions of an angle's branch cut
_CLEARANCE = 0.5  # radians required between the cut and the draws


def refine_masses(context: WarmupContext, tasks: TaskRunner, known: ModeSet) -> Progress[None]:
    """Re-estimate the log masses of the modes in `known` whose `overlap` is low."""
    fitted = [known.modes[k] for k in known.list_relevant_modes() if known.modes[k].is_fitted]
    if len(fitted) < 2 or context.is_conditioned:
        return
    best, *others = fitted
    others = [mode for mode in others if min(mode.overlap, best.overlap) < FAIR_OVERLAP]
    ratios: dict[Mode, float] = {}
    if context.target.has_gradient and context.dimension:
        maps = yield from tasks.run_jobs(align_components, [(mode, best) for mode in others])
        for mode, (component, log_ratio, overlap) in zip(others, maps, strict=True):
            if overlap > max(POOR_OVERLAP, mode.overlap, 2 * min(mode.overlap, best.overlap)):
                mode.component, mode.overlap, ratios[mode] = component, overlap, log_ratio
        # Use the aligned modes' overlap for `best`, unless its fit may explain a failed alignment.
        if all(mode in ratios or mode.overlap < POOR_OVERLAP for mode in others):
            best.overlap = max(mode.overlap for mode in (best, *ratios))
    if len(ratios) < len(fitted) - 1:
        uncertain = [mode for mode in fitted if mode.uncertainty and mode not in ratios]
        yield from _anneal_modes(tasks, uncertain, _ANNEALING_STEPS)
        yield from _refine_uncertain_masses(tasks, known, [best, *ratios] if ratios else [])
    else:  # all mass ratios to `best` are known, so its absolute mass is not needed
        best.uncertainty, best.bounds = 0.0, (best.log_mass, best.log_mass)
    for mode, log_ratio in ratios.items():
        mode.log_mass, mode.uncertainty = best.log_mass + log_ratio, best.uncertainty
        mode.bounds = best.bounds[0] + log_ratio, best.bounds[1] + log_ratio


def _refine_uncertain_masses(
    tasks: TaskRunner, known: ModeSet, mapped: list[Mode]
) -> Progress[None]:
    """Extend the fits and annealing of modes whose `uncertainty` exceeds _MAX_UNCERTAINTY.

    In high dimensions, a fit in part of a funnel resembles a mode for hundreds of moves. The
    `mapped` modes keep their components.
    """
    modes = known.modes
    indices = [k for k in known.list_relevant_modes() if modes[k].is_fitted]
    threshold = max(modes[k].min_log_mass for k in indices) + np.log(RELEVANT_FRACTION)
    indices = [k for k in indices if modes[k].log_mass + modes[k].uncertainty > threshold]
    unmapped = [k for k in indices if modes[k] not in mapped]
    uncertain = [k for k in unmapped if modes[k].uncertainty > _MAX_UNCERTAINTY]
    if len(indices) < 2 or not uncertain:
        return
    # Also refit modes with one visit, which may be slowly mixing tails with overestimated mass.
    unconfirmed = [k for k in unmapped if k in uncertain or known.visit_counts[k].sum() == 1]
    stalled = [k for k in unconfirmed if modes[k].maximum is None]
    refits = yield from tasks.run_jobs(extend_fit, [(known, k) for k in stalled])
    for k, mode in zip(stalled, refits, strict=True):
        if mode.merged_into is None or known.find_root(mode.merged_into) != k:  # avoids a cycle
            known.replace_mode(k, mode)
    unmerged = [modes[k] for k in uncertain if modes[k].merged_into is None]
    remaining = [mode for mode in unmerged if mode.uncertainty]
    yield from _anneal_modes(tasks, remaining, _LONG_ANNEALING_STEPS)


def _anneal_modes(tasks: TaskRunner, modes: list[Mode], steps: int) -> Progress[None]:
    results = yield from tasks.run_jobs(_anneal_mode, [(mode, steps) for mode in modes])
    for mode, result in zip(modes, results, strict=True):
        mode.log_mass, mode.uncertainty, mode.bounds = result


def _anneal_mode(
    context: WarmupContext, mode: Mode, steps: int
) -> Progress[tuple[float, float, tuple[float, float]]]:
    yield None
    mode = copy(mode)
    context.state.set_config(fit_bin_edges_to_draws(context, mode.draws[-1:]))
    context.state.angle_centres[:] = mode.component.centre[context.structure.angles]
    estimate_log_mass(context, mode, annealing_steps=steps)
    return mode.log_mass, mode.uncertainty, mode.bounds


def list_modes(context: WarmupContext, known: ModeSet) -> tuple[list[Mode], list[int]]:
    """Return the labelled modes of `known` with non-negligible mass, and the label visit counts."""
    fitted = [k for k, m in enumerate(known.modes) if m.is_fitted and m.merged_into is None]
    modes = [known.modes[k] for k in fitted]
    exits = np.zeros((len(fitted), len(fitted)))
    for row, mode in zip(exits, modes, strict=True):
        for j, fraction in mode.exit_fractions.items():
            if known.find_root(j) in fitted:
                row[fitted.index(known.find_root(j))] += fraction
    weights = special.softmax([mode.log_mass for mode in modes]) + np.finfo(float).tiny
    labels = label_modes(weights, exits)

    threshold = max(mode.bounds[0] for mode in modes) - NEGLIGIBLE_NATS
    order = np.argsort(-weights)
    kept = [i for i in order if context.is_conditioned or modes[i].bounds[1] > threshold]
    kept = kept[:MAX_MODES]
    used, renumbered = np.unique(labels[kept], return_inverse=True)
    for i, label in zip(kept, renumbered.tolist(), strict=True):
        modes[i].label = label
    visit_counts = np.bincount(labels, known.visit_counts[fitted, 0])[used]
    return [modes[i] for i in kept], visit_counts.astype(int).tolist()


def centre_angle_windows(modes: list[Mode], angles: Indices) -> Vector:
    """Return window centres for `angles` with least mass at the cuts; shift `modes` to match."""
    weights = special.softmax([mode.log_mass for mode in modes])
    order = np.abs(wrap_angles(np.arange(_CUT_COUNT) * TURN / _CUT_COUNT)).argsort()
    window = np.empty(angles.size)
    for j, i in enumerate(angles):
        centres = modes[0].component.centre[i] + wrap_angles(order * TURN / _CUT_COUNT)
        penalty = np.zeros(_CUT_COUNT)
        for mode, weight in zip(modes, weights, strict=True):
            mode_centre = mode.component.centre[i]
            offsets = wrap_angles(mode_centre - centres)[:, None] + mode.draws[:, i] - mode_centre
            penalty += weight * (np.maximum(np.abs(offsets) - np.pi + _CLEARANCE, 0) ** 2).mean(1)
        window[j] = centres[penalty.argmin()]
    for mode in modes if angles.size else ():
        shift = np.zeros(mode.draws.shape[1])
        shift[angles] = TURN * np.rint((window - mode.component.centre[angles]) / TURN)
        centre = mode.component.centre
        mode.component = replace(mode.component, centre=centre + shift[: centre.size])
        mode.draws = mode.draws + shift
        mode.extent = mode.extent._replace(centre=mode.extent.centre + shift)
        mode.maximum = None if mode.maximum is None else mode.maximum + shift
    return window
