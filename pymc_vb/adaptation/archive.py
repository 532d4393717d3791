"""An archive of points in the modes of each continuous unit, from parallel short random walks."""

import numpy as np

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.core.compiled import Matrix, Vector
from pymc_vb.core.units import compute_prior_scales
from pymc_vb.kernels.coloured_sweep import scan_group
from pymc_vb.kernels.terms import UnitTerms

_WALK_COUNT = 192  # for each unit, as many as the search's minimum number of starts
_STEP_COUNT = 120  # per walk, enough to reduce its scale 1,000-fold and converge
_ROUND_COUNT = 2  # walks that end below the _MAX_DEFICIT threshold restart in the next round
_GROWTH = 1.5  # factor on a walk's scale after an acceptance
_SHRINKAGE = 0.88  # factor after a rejection, for an acceptance rate of a quarter
_MAX_DEFICIT = 9.0  # nats below a unit's maximum logp, plus one per member, to be archived


def build_archive(context: WarmupContext, position: Vector) -> Matrix | None:
    """Return an archive of swept values, conditional on the rest of the model `position`.

    Return None unless the sweep plan has multi-member units, whose members are all continuous.
    """
    plan, state, rng, d = (
        context.structure.sweep_plan,
        context.state,
        context.rng,
        context.dimension,
    )
    assert plan, "a continuous coordinate is swept only as part of a plan"
    starts = plan.unit_starts[plan.group_starts[-2] :]  # multi-member units are in the last group
    sizes, members = np.diff(starts), plan.members[starts[0] :]
    if sizes.max() == 1 or state.is_integer[members].any():
        return None
    units, unit_of = (
        UnitTerms(plan, context.structure.term_count),
        np.repeat(range(sizes.size), sizes),
    )

    def evaluate_units(points: Matrix) -> Matrix:
        state.model_position[:], logps = position, np.empty((len(points), sizes.size))
        scan_group(units, state, plan.group_starts.size - 2, np.ascontiguousarray(points), logps)
        return logps

    draws = context.prior.get_finite_draws(position)[:, d + members]
    widths = compute_prior_scales(draws)
    points = np.tile(position[d + members], (_WALK_COUNT, 1))
    is_kept, scales = np.zeros((_WALK_COUNT, sizes.size), bool), np.ones((_WALK_COUNT, sizes.size))
    is_kept[0] = True
    for _ in range(_ROUND_COUNT):
        fresh = rng.choice(draws, _WALK_COUNT) + widths / 2 * rng.standard_normal(points.shape)
        points, scales = np.where(is_kept[:, unit_of], points, fresh), np.where(is_kept, scales, 1)
        logps = evaluate_units(points)
        for _ in range(_STEP_COUNT):
            proposals = points + scales[:, unit_of] * widths * rng.standard_normal(points.shape)
            proposed = evaluate_units(proposals)
            is_accepted = proposed > logps - rng.standard_exponential(logps.shape)
            points = np.where(is_accepted[:, unit_of], proposals, points)
            logps = np.where(is_accepted, proposed, logps)
            scales *= np.where(is_accepted, _GROWTH, np.where(logps > -np.inf, _SHRINKAGE, 1))
        is_kept = logps >= logps.max(0) - _MAX_DEFICIT - sizes
    rows = np.column_stack([np.resize(np.flatnonzero(column), _WALK_COUNT) for column in is_kept.T])
    archive = np.zeros((_WALK_COUNT, context.structure.n_real))
    archive[:, members] = np.take_along_axis(points, rows[:, unit_of], 0)
    return archive
