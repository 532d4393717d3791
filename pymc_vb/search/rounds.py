"""One round of local searches, from dispersed starts and from guesses based on known modes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.core.compiled import Matrix, Vector
from pymc_vb.core.progress import Progress
from pymc_vb.search.assignment import NEGLIGIBLE_INDEX, Start, StartAssigner, can_use_maxima
from pymc_vb.search.discarded import DiscardedRun
from pymc_vb.search.lbfgs import screen_points
from pymc_vb.search.local_search import LocalSearch
from pymc_vb.search.marginal import MarginalAssigner, get_field_transform
from pymc_vb.search.mode import Mode
from pymc_vb.search.mode_set import DISPERSED, GUESSED, ModeSet
from pymc_vb.search.starts import FLAT_WIDTH, StartGenerator, draw_crossovers, draw_symmetric_image

_MAX_WIDENING = 30.0  # factor on the prior width; chains from wider starts converge slowly
_MAX_OPTIMISER_WIDENING = 200.0  # factor on the prior width, if local searches use maxima
_FLAT_WIDTH_FACTOR = 3.0  # a flat prior's width, relative to the distance to the dominant mode
_MAX_BRANCH_COUNT = 128  # terms of log-sum-exp nodes to try
_DISABLED_LOG_WEIGHT = -1e30  # removes a term from its sum
_JITTER = 1e-3  # sd of the initial point's offset: leaves a saddle, but not a narrow mode
_STARTS_PER_GUESS = 16  # dispersed starts per local search from each kind of guess
_MIN_SCREENING_RATIO = 4  # guesses evaluated per local search
_MAX_PARENT_COUNT = 16  # modes with the largest mass, from which guesses are derived
_COORDINATE_COST = 0.2  # microseconds to generate one coordinate of a guess
_TRANSFORM_COST = 50.0  # microseconds to transform a guess
_NO_VARIANCES = np.zeros((0, 0))  # disables the Newton step of `screen_points`
_MAX_ENTRIES = 2_000_000  # array elements in one screening
_SHORTLIST_SIZE = 100  # screened points that are tested against the known modes


class RoundPlan(NamedTuple):
    """The plan of a round: `size` dispersed starts, divided into `part_count` tasks."""

    size: int
    part_count: int
    seed: int
    screening_budget: float
    is_first: bool
    is_past_minimum: bool


class RoundResult(NamedTuple):
    """New candidates, and the visit counts of the known modes followed by those candidates.

    `negligible_count` dispersed starts reached negligible mass. `discarded` has the uncertain runs.
    """

    found: list[Mode]
    visit_counts: np.ndarray
    negligible_count: int
    discarded: Sequence[DiscardedRun]


def search_from_guesses(
    context: WarmupContext, known: ModeSet, guesses: Sequence[Vector]
) -> Progress[RoundResult]:
    """Run a local search from each of `guesses`, and return the candidates and visit counts."""
    return (yield from _run_searches(context, known.create_branch(), map(Start, guesses)))


def rebuild_discarded_candidate(
    context: WarmupContext, known: ModeSet, position: Vector
) -> Progress[Mode | None]:
    """Return the candidate at the `position` of a discarded run, if it is in no known mode."""
    yield None
    return StartAssigner(context, known).build_candidate_at(position)


def run_round(
    context: WarmupContext, known: ModeSet, plan: RoundPlan, part: int
) -> Progress[RoundResult]:
    """Run the local searches of task `part` of `plan`; return the candidates and visit counts."""
    rng, known, best = context.rng, known.create_branch(), known.dominant
    real_count, max_widening = context.dimension + context.structure.n_real, _MAX_OPTIMISER_WIDENING
    draws = np.array([context.state.to_model(draw) for draw in best.draws[::_MIN_SCREENING_RATIO]])
    flat_width = _FLAT_WIDTH_FACTOR * np.abs(draws - context.prior.origin).max(0)[:real_count]
    if can_use_maxima(context, best):  # widen by a bounded ratio, to limit unit dependence
        flat_width = np.clip(FLAT_WIDTH, flat_width, FLAT_WIDTH**2 * flat_width)
    else:
        max_widening = _MAX_WIDENING
    starts = StartGenerator(context.prior, real_count, flat_width)

    def transform_positions(positions: Matrix) -> Matrix:
        if not context.state.is_transformed:
            return positions
        return np.reshape([context.state.from_model(x) for x in positions], positions.shape)

    shared_rng = np.random.default_rng(plan.seed)
    points = starts.draw_dispersed_starts(
        plan.size, max_widening, shared_rng, part, plan.part_count
    )
    points = transform_positions(points)
    chosen = [Start(position, DISPERSED) for position in points]
    if plan.is_first:  # a narrow mode may be at the model's initial point
        nearby, jitter = context.prior.origin.copy(), part * _JITTER * np.minimum(starts.width, 1)
        nearby[:real_count] += jitter * rng.standard_normal(real_count)
        chosen.append(Start(context.state.from_model(nearby)))
        chosen += map(Start, _maximise_branches(context, best, points, part, plan.part_count))

    def draw_points(n: int) -> Matrix:
        return transform_positions(starts.draw_marginal(n, max_widening, rng))

    count = int(len(points) / _STARTS_PER_GUESS * (1 + plan.is_past_minimum) + rng.random())
    kinds = _generate_guesses(context, known, plan, draw_points, count)
    guesses = chain.from_iterable(islice(kind, count) for kind in kinds)
    return (yield from _run_searches(context, known, chain(chosen, guesses)))


def _maximise_branches(
    context: WarmupContext, best: Mode, starts: Matrix, part: int, part_count: int
) -> Iterator[Vector]:
    """Yield maxima from `best` and `starts`, with each log-sum-exp reduced to one term.

    This finds a narrow mode in the tail of a wide one, which dispersed starts miss.
    """
    search = LocalSearch(context, best.component)
    branches = [(switch, i) for switch in context.target.switches for i in range(switch.size)]
    branches = branches[:_MAX_BRANCH_COUNT]
    jobs = [(*branch, start) for start in (best.draws[-1], starts[0]) for branch in branches]
    for switch, i, start in jobs[part::part_count]:
        switch[:], switch[i] = _DISABLED_LOG_WEIGHT, 0
        try:
            if is_feasible := search.set_position(start):
                search.find_maximum()
        finally:
            switch[:] = 0
        if is_feasible:
            yield search.position


def _generate_guesses(
    context: WarmupContext,
    known: ModeSet,
    plan: RoundPlan,
    draw_points: Callable[[int], Matrix],
    count: int,
) -> list[Iterator[Start]]:
    """Return iterators of crossovers, symmetric images and random points, by decreasing logp."""
    rng, d, size = context.rng, context.dimension, context.prior.origin.size
    relevant = known.list_relevant_modes()
    point_cost = 2 * context.estimate_eval_cost() + _COORDINATE_COST * size
    point_cost += _TRANSFORM_COST * context.state.is_transformed
    n = int(min(plan.screening_budget / point_cost, _MAX_ENTRIES / size))
    n = max(n, _MIN_SCREENING_RATIO * count, 1)
    best = [known.modes[k] for k in relevant[:_MAX_PARENT_COUNT]]
    fractions = np.sqrt(known.get_fractions(relevant)[:_MAX_PARENT_COUNT])
    choices = rng.choice(len(best), n, p=fractions / fractions.sum())
    parents = np.take(relevant, choices)
    positions = np.array([p.draws[-1] if p.maximum is None else p.maximum for p in best])[choices]
    variances = np.array([p.component.metric.conditional_sd**2 for p in best])[choices]
    # Coordinates in which the known modes are well separated are likely to have further modes.
    separation = np.ones(size)
    centres = [known.modes[k].component.centre for k in relevant]
    separation[:d] += np.std(centres, axis=0) / np.median([p.sd for p in best], axis=0)
    if field := get_field_transform(context.state.config):  # total weight 1 for the field
        separation[field.indices] = 1 / field.indices.size

    crossovers = draw_crossovers(positions, draw_points(n), separation, rng)
    sources = positions[: _MIN_SCREENING_RATIO * count]
    images = [draw_symmetric_image(x, context.structure.real_shapes, rng) for x in sources]
    variances = variances * (crossovers == positions)[:, :d]
    random_points = draw_points(n * (not plan.is_past_minimum))
    return [
        _iterate_unassigned_starts(context, known, crossovers, parents, variances),
        _iterate_unassigned_starts(context, known, np.reshape(images, (-1, size)), parents),
        _iterate_unassigned_starts(context, known, random_points, [None] * n),
    ]


def _iterate_unassigned_starts(
    context: WarmupContext,
    known: ModeSet,
    points: Matrix,
    parents: Sequence[int | None] | np.ndarray,
    variances: Matrix = _NO_VARIANCES,
) -> Iterator[Start]:
    """Yield starts from `points` by decreasing logp, skipping any inside a mode of `known`.

    Screening takes at most two evaluations per point, so it can find maxima with small basins.
    """
    logps = np.empty(len(points))
    screen_points(context.state, points, variances, logps)
    for i in np.argsort(-logps)[:_SHORTLIST_SIZE]:
        enclosing = known.find_enclosing_modes(points[i], context.structure.angles).tolist()
        roots = [known.find_root(k) for k in enclosing if logps[i] <= known.modes[k].logps.max()]
        if not roots:
            yield Start(points[i], GUESSED, parents[i])
        elif len(roots) == 1 and parents[i] not in roots:  # a visit that needs no local search
            known.visit_counts[roots[0], GUESSED] += 1


def _run_searches(
    context: WarmupContext, known: ModeSet, starts: Iterable[Start]
) -> Progress[RoundResult]:
    """Assign `starts` to modes of `known`, and return the new candidates and visit counts."""
    known_count, negligible_count = len(known.modes), 0
    field = get_field_transform(context.state.config)
    assigner = MarginalAssigner(context, known, field) if field else StartAssigner(context, known)
    for start in starts:
        yield None
        if (k := assigner.assign_start(start)) == NEGLIGIBLE_INDEX:
            negligible_count += start.kind == DISPERSED
        elif k is not None and k != start.parent:
            known.visit_counts[k, start.kind] += 1
    found = known.modes[known_count:]
    return RoundResult(found, known.visit_counts, negligible_count, assigner.discarded)
