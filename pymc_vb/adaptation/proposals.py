"""Proposal bins for continuous swept coordinates, from scans of their conditional densities.

Each proposal density is proportional to the square root of the conditional density, which
increases the mass on minor modes and on the region between a spike and its slab.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.core.compiled import Matrix, Vector
from pymc_vb.core.config import SamplerConfig
from pymc_vb.core.histograms import HIGH, LOW, PROPOSAL_BIN_COUNT
from pymc_vb.kernels.coloured_sweep import scan_group
from pymc_vb.kernels.terms import UnitTerms

_SCAN_COST = 1e4  # microseconds for the uniform grid
_GRID_SIZE_RANGE = 128, 4096  # minimum and maximum point counts of the uniform grid
_REFINEMENT_COUNT = 4  # rounds of further points, at quantiles of the current estimate
_REFINEMENT_LEVELS = (np.arange(48) + 0.5) / 48  # quantile levels of each refinement
_MARGIN = 0.25  # of the range of the prior's and the chain's draws, added on each side
_UNIFORM_WEIGHT = 0.05  # of the proposal, uniform over the range including the margins


def fit_bin_edges_to_draws(context: WarmupContext, draws: Iterable[Vector]) -> SamplerConfig:
    """Return `context.state.config`, with `bin_edges` fitted conditionally on each of `draws`."""
    state = context.state
    if not context.structure.n_real:
        return state.config
    positions = np.array([state.to_model(draw) for draw in draws])
    return state.config._replace(bin_edges=fit_bin_edges(context, positions))


def fit_bin_edges(context: WarmupContext, positions: Matrix) -> Matrix:
    """Return the bin edges of each continuous swept coordinate, conditional on `positions`."""
    state, plan, edges = context.state, context.structure.sweep_plan, context.state.bin_edges.copy()
    assert plan, "a continuous coordinate is swept only as part of a plan"
    units = UnitTerms(plan, context.structure.term_count)
    conditions = list(_generate_conditions(context, positions, plan.unit_starts))
    observed = np.vstack([context.prior.get_finite_draws(positions[-1]), positions])
    grid_size = int(np.clip(_SCAN_COST / context.estimate_eval_cost(), *_GRID_SIZE_RANGE))
    for group, (first, last) in enumerate(pairwise(plan.group_starts)):
        members = plan.members[plan.unit_starts[first] : plan.unit_starts[last]]
        if members.size != last - first or state.is_integer[members[0]]:
            continue
        values = observed[:, context.dimension + members]
        low = np.minimum(values.min(0), edges[members, 0])
        high = np.maximum(values.max(0), edges[members, -1])
        margin = _MARGIN * (high - low)
        points = np.vstack([np.linspace(low - margin, high + margin, grid_size), values])
        grid, logps = np.zeros((0, members.size)), np.zeros((len(conditions), 0, members.size))
        final_levels = np.linspace(0, 1, PROPOSAL_BIN_COUNT + 1)
        for levels in [_REFINEMENT_LEVELS] * _REFINEMENT_COUNT + [final_levels]:
            new_logps = np.empty((len(conditions), *points.shape))
            for position, output in zip(conditions, new_logps, strict=True):
                state.model_position[:] = position
                scan_group(units, state, group, np.ascontiguousarray(points), output)
            grid, logps = np.vstack([grid, points]), np.concatenate([logps, new_logps], axis=1)
            points = _compute_quantiles(grid, logps, levels)
        edges[members] = points.T
    return edges


def _generate_conditions(
    context: WarmupContext, positions: Matrix, unit_starts: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield `positions`, then `positions[-1]` with its discrete members at each support bound."""
    yield from positions
    state, d = context.state, context.dimension
    if (np.diff(unit_starts) > 1).any() and state.is_integer.any():
        for extreme in state.support[:, [LOW, HIGH]].T:
            values = np.where(state.has_exact_support, extreme, positions[-1, d:])
            yield np.r_[positions[-1, :d], values]


def _compute_quantiles(grid: Matrix, logps: np.ndarray, levels: np.ndarray) -> Matrix:
    """Return each `grid` column's quantiles at `levels`, of the mean density ∝ exp(`logps` / 2)."""
    order = np.argsort(grid, axis=0)
    grid, logps = np.take_along_axis(grid, order, 0), np.take_along_axis(logps, order[None], 1)
    roots = np.nan_to_num(np.exp((logps - logps.max(1, keepdims=True)) / 2))
    widths = np.diff(grid, axis=0)
    masses = (roots[:, 1:] + roots[:, :-1]) * widths
    masses = np.nan_to_num(masses / masses.sum(1, keepdims=True)).mean(0)
    masses += _UNIFORM_WEIGHT * widths / widths.sum(0)
    cdfs = np.vstack([np.zeros(grid.shape[1]), masses.cumsum(0) / masses.sum(0)])
    return np.array([np.interp(levels, cdf, x) for cdf, x in zip(cdfs.T, grid.T, strict=True)]).T
