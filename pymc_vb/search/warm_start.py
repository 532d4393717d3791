"""Rebuilding modes and their metrics from the draws of an earlier run."""

from dataclasses import dataclass

import numpy as np

from pymc_vb.adaptation.context import REFINEMENTS, WarmupContext
from pymc_vb.adaptation.hamiltonian import (
    FULL_WINDOWS,
    REFIT_WINDOWS,
    SHORT_WINDOWS,
    HamiltonianKernel,
    fit_component,
)
from pymc_vb.adaptation.histograms import fit_histograms
from pymc_vb.adaptation.proposals import fit_bin_edges_to_draws
from pymc_vb.core.angles import centre_angles
from pymc_vb.core.compiled import Cube, Indices, Matrix
from pymc_vb.core.components import Component
from pymc_vb.core.metric import Metric
from pymc_vb.core.mixture import compute_reference_logp
from pymc_vb.core.progress import Progress
from pymc_vb.core.state import SEARCH_ROW, TARGET_ROW
from pymc_vb.search.fitting import characterise_mode, sample_mode
from pymc_vb.search.local_search import approach_mode
from pymc_vb.search.mode import Mode

_MIN_DRAW_COUNT = 20  # to fit a metric
_FIT_EVALS = 10  # budget of the metric fit, in evaluations per draw
_MAX_SHIFT = 1.0  # mean square of the standardised mean gradient, which is 0 for exact draws
_MAX_SCALING = 4.0  # factor on the position-gradient covariance, which is -1 for exact draws


@dataclass(frozen=True)
class WarmStart:
    """Positions from each mode of an earlier run, and whether its mode list was complete.

    `transitions` is the number of transitions per draw in that run.
    """

    groups: list[Matrix]
    is_complete: bool = True
    transitions: int = 1


def rebuild_mode(context: WarmupContext, group: Matrix) -> tuple[Mode, Cube] | None:
    """Return a mode of the feasible rows of `group`, and their positions and gradients, or None."""
    state, group = context.state, _unwrap_group(group, context.structure.angles)
    state.angle_centres[:] = group.mean(0)[state.angles]
    logps, gradients = np.empty(len(group)), np.empty((len(group), context.dimension))
    for i, position in enumerate(group):
        logps[i] = state.set_position(SEARCH_ROW, position)
        gradients[i] = state.gradient[SEARCH_ROW]
    if not (valid := np.isfinite(logps)).any():
        return None
    draws, points = group[valid], np.stack([group[valid, : context.dimension], gradients[valid]])
    component = context.create_component(draws[-1])
    if len(draws) >= _MIN_DRAW_COUNT:
        component = fit_component(
            context, component, draws, points, points, _FIT_EVALS * len(draws)
        )
    component.refinements = REFINEMENTS
    return Mode(component, draws, logps[valid], log_mass=np.log(len(draws)), is_fitted=True), points


def refit_earlier_mode(
    context: WarmupContext, groups: list[Matrix], k: int
) -> Progress[Mode | None]:
    """Return the mode of `groups[k]`, retuned, or fully refitted if its draws are atypical."""
    if (rebuilt := rebuild_mode(context, groups[k])) is None:
        return None
    earlier, points = rebuilt
    context.state.set_config(fit_bin_edges_to_draws(context, earlier.draws[-1:]))
    if len(earlier.draws) >= _MIN_DRAW_COUNT and not are_typical_draws(context, points):
        context.state.angle_centres[:] = np.nan
        start = earlier.draws[earlier.logps.argmax()]
        start = approach_mode(context, start)
        mode = yield from sample_mode(
            HamiltonianKernel(context, TARGET_ROW, context.create_component(start)),
            start,
            FULL_WINDOWS,
        )
        characterise_mode(context, mode)
        return mode

    is_allowed = None
    if len(groups) > 1:  # keep the chain in its mode, or one component would cover two
        angles = context.structure.angles
        sd = _unwrap_group(max(groups, key=len), angles)[:, : context.dimension].std(0)
        default_sd = np.where(sd > 0, sd, 1.0)
        components = [
            _fit_diagonal_component(
                context, earlier.unwrap_angles(_unwrap_group(g, angles), angles), default_sd
            )
            for g in groups
        ]
        mixture = context.create_mixture(components, len(groups))

        def is_allowed(row: int) -> bool:
            compute_reference_logp(context.state, mixture, row)
            return bool(mixture.responsibilities.argmax() == k)

    adaptee = HamiltonianKernel(context, TARGET_ROW, earlier.component, is_allowed, points)
    windows = SHORT_WINDOWS if len(earlier.draws) >= _MIN_DRAW_COUNT else REFIT_WINDOWS
    mode = yield from sample_mode(adaptee, earlier.draws[-1], windows)
    characterise_mode(context, mode)
    return mode


def _fit_diagonal_component(
    context: WarmupContext, group: Matrix, default_sd: np.ndarray
) -> Component:
    """Return a diagonal component for `group`, with `default_sd` if it has too few draws."""
    positions, values = np.hsplit(group, [context.dimension])
    sd = positions.std(0) * (len(group) >= _MIN_DRAW_COUNT)
    metric = Metric(np.where(sd > 0, sd, default_sd))
    return Component(positions.mean(0), metric, fit_histograms(values, context.state))


def _unwrap_group(group: Matrix, angles: Indices) -> Matrix:
    group = group.copy()
    group[:, angles] = centre_angles(group[:, angles])
    return group


def are_typical_draws(context: WarmupContext, points: Cube) -> bool:
    """Return whether the positions and gradients in `points` are consistent with exact draws."""
    positions, gradients = points
    varies = gradients.std(0) > 0
    if not varies.any():
        return context.dimension == 0
    positions, gradients = positions[:, varies], gradients[:, varies]
    shift = np.mean((gradients.mean(0) / gradients.std(0)) ** 2)
    scaling = -np.median(((positions - positions.mean(0)) * gradients).mean(0))
    return bool(shift < _MAX_SHIFT and 1 / _MAX_SCALING < scaling < _MAX_SCALING)
