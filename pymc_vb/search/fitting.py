"""Sampling a candidate until it is a fitted mode, or is merged into another."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from pymc_vb.adaptation.context import MAX_STEPS, WarmupContext
from pymc_vb.adaptation.hamiltonian import (
    FULL_WINDOWS,
    REFIT_WINDOWS,
    SHORT_WINDOWS,
    HamiltonianKernel,
    scale_windows,
)
from pymc_vb.adaptation.proposals import fit_bin_edges_to_draws
from pymc_vb.adaptation.windows import adapt_windows
from pymc_vb.core.compiled import Matrix, Vector
from pymc_vb.core.progress import Progress
from pymc_vb.core.state import TARGET_ROW
from pymc_vb.search.assignment import SEGMENT_COUNT, LangevinRun, build_laplace_candidate
from pymc_vb.search.local_search import FINE_TOLERANCE, LocalSearch, can_compute_hessian
from pymc_vb.search.masses import estimate_log_mass
from pymc_vb.search.mode import Mode
from pymc_vb.search.mode_set import ModeSet
from pymc_vb.search.result import POOR_OVERLAP

_FULL_FIT_NATS = 3.0  # log mass deficit to the dominant mode within which a maximum is fully fitted
_EXTENDED_WINDOWS = (80,) * 10 + (40,)  # transitions in each window
_HISTORY_LENGTH = 12  # moves
_MERGE_EXIT_COUNT = 4  # exits to one mode in the last _HISTORY_LENGTH moves, to merge
_MAX_FALSE_EXITS = 3  # false exits after which two overlapping modes are treated as distinct
_PROBE_COUNT = 16  # draws tested for separate maxima
_MIN_ASSIGNED_FRACTION = 0.6  # of the probed draws, for the maxima to replace the mode
_MAXIMISATION_COUNT = 3  # from a mode's draws, to test for a unique maximum
#: Number of Langevin log mass estimates, whose minimum sets `langevin_bias`. They vary by up to
#: 1/3 nat per dimension while the scales adapt.
_BLOCK_COUNT = 3


def fit_candidate(context: WarmupContext, known: ModeSet, k: int) -> Progress[Mode]:
    """Return candidate `k` as a fitted mode, or with `merged_into` set.

    A chain that crosses a barrier and does not return may leave a maximum with high mass, so
    that candidate is refitted by a confined chain.
    """
    candidate, monitor = known.modes[k], _ExitMonitor(context, known, k)
    context.state.set_config(fit_bin_edges_to_draws(context, candidate.draws[-1:]))
    mode = yield from _fit_monitored_mode(context, known, k, monitor)
    if candidate.maximum is None:
        return mode
    merged = mode if mode.merged_into is None else known.modes[mode.merged_into]
    is_outside = not merged.is_in_box(merged.unwrap_angles(candidate.maximum, context.state.angles))
    if not candidate.is_laplace:
        has_escaped = is_outside and mode.merged_into is not None
    elif mode.merged_into is None:
        upper = candidate.log_mass + candidate.uncertainty
        has_escaped = is_outside and mode.log_mass + mode.uncertainty < upper
    else:
        has_escaped = monitor.move_count > _HISTORY_LENGTH
    if has_escaped:
        mode = yield from _fit_monitored_mode(
            context, known, k, _ExitMonitor(context, known, k, True)
        )
    return mode


def extend_fit(context: WarmupContext, known: ModeSet, k: int) -> Progress[Mode]:
    """Return mode `k` refitted with _EXTENDED_WINDOWS, or merged if it is another mode's tail."""
    context.state.set_config(fit_bin_edges_to_draws(context, known.modes[k].draws[-1:]))
    return (yield from _fit_monitored_mode(context, known, k, _ExitMonitor(context, known, k)))


def fit_dominant_maximum(
    context: WarmupContext, mode: Mode, draws: Matrix
) -> Progress[Mode | None]:
    """Return a fit of the dominant maximum if `draws` cover several separate maxima, else None.

    One component would fit all the maxima poorly. The mode search rediscovers the other maxima.
    """
    known, search, assigned_count = ModeSet(context), LocalSearch(context, mode.component), 0
    context.state.angle_centres[:] = np.nan
    for draw in draws[np.linspace(0, len(draws) - 1, _PROBE_COUNT).astype(int)]:
        search.set_position(draw)
        logp = search.logp
        if known.assign_point(context, draw, logp) is None and search.find_maximum(FINE_TOLERANCE):
            is_new = known.find_by_maximum(context, search.position, search.logp) is None
            if is_new and (candidate := build_laplace_candidate(search)):
                candidate.measure_extent(context)
                known.add_mode(candidate)
        assigned_count += known.assign_point(context, draw, logp) is not None
    if len(known.modes) < 2 or assigned_count < _MIN_ASSIGNED_FRACTION * _PROBE_COUNT:
        return None
    k = known.list_relevant_modes()[0]
    fitted = yield from _fit_monitored_mode(
        context, known, k, _ExitMonitor(context, known, k, True)
    )
    fitted.exit_fractions.clear()
    return fitted


def _fit_monitored_mode(
    context: WarmupContext, known: ModeSet, k: int, monitor: "_ExitMonitor"
) -> Progress[Mode]:
    candidate, steps = known.modes[k], MAX_STEPS
    windows: Sequence[int] = _EXTENDED_WINDOWS if candidate.is_fitted else FULL_WINDOWS[2:]
    if candidate.is_laplace:
        threshold = known.modes[monitor.competitors[0]].log_mass - _FULL_FIT_NATS
        windows = REFIT_WINDOWS if candidate.log_mass > threshold else SHORT_WINDOWS
    else:
        steps = LocalSearch(context, known.dominant.component).max_steps
    adaptee = HamiltonianKernel(
        context, TARGET_ROW, candidate.component, monitor.is_allowed, max_steps=steps
    )
    start = candidate.maximum if monitor.is_confined else None
    stage = sample_mode(adaptee, candidate.draws[-1] if start is None else start, windows)
    try:
        while (merged_into := monitor.find_merge_target()) is None:
            yield next(stage)
    except StopIteration as finished:
        mode = finished.value
        for j, count in monitor.exit_counts.items():
            mode.exit_fractions[j] = (count - 1) / monitor.move_count
        characterise_mode(context, mode, candidate)
        return mode
    context.state.angle_centres[:] = np.nan
    return replace(candidate, merged_into=merged_into)


def sample_mode(
    adaptee: HamiltonianKernel, start: Vector, windows: Sequence[int]
) -> Progress[Mode]:
    """Adapt from `start`, with the angle windows centred there, and return the fitted mode."""
    context, state = adaptee.context, adaptee.context.state
    state.angle_centres[:] = start[state.angles]
    state.set_position(adaptee.row, start)
    last = yield from adapt_windows(adaptee, scale_windows(context, windows))
    return Mode(adaptee.component, last.draws, last.logps, is_fitted=True)


def characterise_mode(context: WarmupContext, mode: Mode, candidate: Mode | None = None) -> None:
    """Set the mass, maximum, Langevin bias and extent of a newly sampled `mode`."""
    state = context.state
    estimate_log_mass(context, mode)
    state.angle_centres[:] = np.nan
    if state.angles.size:
        mode.logps = np.array([state.set_position(TARGET_ROW, draw) for draw in mode.draws])
    search = LocalSearch(context, mode.component)
    if candidate and candidate.is_laplace and candidate.maximum is not None:
        mode.maximum = mode.unwrap_angles(candidate.maximum, state.angles)
        mode.maximum_logp, mode.is_maximisable = candidate.maximum_logp, True
    else:
        _locate_maximum(mode, search)
    run = LangevinRun(search)
    search.set_position(mode.draws[-1])
    segments, min_log_mass = search.iterate_langevin(), np.inf
    for _ in range(_BLOCK_COUNT):
        for position, logp in islice(segments, SEGMENT_COUNT):
            run.add_segment(mode.unwrap_angles(position, state.angles), logp)
        run.update_log_mass()
        min_log_mass = min(min_log_mass, run.rough_log_mass)
    mode.langevin_bias = mode.log_mass - mode.uncertainty - min_log_mass
    mode.measure_extent(context, run.get_latest_segments())
    # A hierarchical model's maximum may be far from its draws, or be a ridge with no unique point.
    if mode.maximum is None:
        mode.is_maximisable &= can_compute_hessian(context)
    elif not mode.is_in_box(mode.maximum):
        mode.is_maximisable = False


def _locate_maximum(mode: Mode, search: LocalSearch) -> None:
    maxima = []
    for draw in mode.draws[np.linspace(0, len(mode.draws) - 1, _MAXIMISATION_COUNT).astype(int)]:
        if not (search.set_position(draw) and search.find_maximum()):
            return
        maxima.append(mode.unwrap_angles(search.position, search.state.angles))
    mode.maximum, mode.maximum_logp, mode.is_maximisable = maxima[0], search.logp, True
    if not all(map(mode.is_at_maximum, maxima)) or _has_missing_mass(mode, search):
        mode.maximum, mode.maximum_logp = None, np.nan


def _has_missing_mass(mode: Mode, search: LocalSearch) -> bool:
    """Return whether the Laplace mass at `search.position` exceeds `mode.log_mass` by a margin."""
    if not can_compute_hessian(search.context):
        return False
    search.find_maximum(FINE_TOLERANCE)
    if (candidate := build_laplace_candidate(search)) is None:
        return False
    is_reliable = mode.overlap > POOR_OVERLAP
    margin = candidate.uncertainty + _FULL_FIT_NATS if is_reliable else -_FULL_FIT_NATS
    return candidate.log_mass > mode.log_mass + margin


class _ExitMonitor:
    """Rejects and counts the moves from candidate `k` into other modes.

    Otherwise one component could cover two modes, with no jump between them. If `is_confined`, the
    candidate is never merged, and a Laplace candidate stays in its box.
    """

    def __init__(
        self, context: WarmupContext, known: ModeSet, k: int, is_confined: bool = False
    ) -> None:
        self._context, self._known, self._k, self.is_confined = context, known, k, is_confined
        self._candidate = mode = known.modes[k]
        self.competitors = [j for j in known.list_relevant_modes() if known.modes[j].is_measured]
        self._eligible = {*self.competitors, k} if mode.is_laplace else set(self.competitors)
        self._search = None if mode.maximum is None else LocalSearch(context, mode.component)
        self._recent, self._false_exits = deque[int | None](maxlen=_HISTORY_LENGTH), Counter[int]()
        self.exit_counts, self.move_count = Counter[int](), 0

    def is_allowed(self, row: int) -> bool:
        """Record the move of `row`, and return whether it stays outside the other modes."""
        self.move_count += 1
        other = self._find_entered_mode(row)
        self._recent.append(other)
        if other is not None:
            self.exit_counts[other] += 1
        mode, context = self._candidate, self._context
        position = mode.unwrap_angles(context.state.position[row], context.state.angles)
        # A Laplace box has zero width in the swept coordinates, so those are not restricted.
        outside = (np.abs(position - mode.extent.centre) > mode.extent.radius)[: context.dimension]
        return other is None and not (self.is_confined and mode.is_laplace and outside.any())

    def _find_entered_mode(self, row: int) -> int | None:
        context, known = self._context, self._known
        position = context.state.position[row]

        def is_eligible(j: int) -> bool:
            return known.find_root(j) in self._eligible

        enclosing = known.find_enclosing_modes(position, context.structure.angles).tolist()
        if not any(j != self._k and is_eligible(j) for j in enclosing):
            return None
        logp = context.state.get_unwindowed_logp(row)
        other = known.assign_point(context, position, logp, is_eligible)
        if other is None or other == self._k:
            return None
        # In high dimensions, maxima distinguish modes whose draws are similar.
        search, mode = self._search, self._candidate
        has_maximum = known.modes[other].is_maximisable and known.modes[other].maximum is not None
        if search and has_maximum and search.set_position(position):
            search.find_maximum()
            if mode.is_at_maximum(mode.unwrap_angles(search.position, context.structure.angles)):
                self._false_exits[other] += 1
                if self._false_exits[other] > max(_MAX_FALSE_EXITS, self.move_count / 2):
                    self._eligible.discard(other)
                return None
        return other

    def find_merge_target(self) -> int | None:
        """Return the index of the mode to merge the candidate into, from recent exits, or None."""
        last = self._recent[-1] if self._recent else None
        if last is None or self.is_confined or self._recent.count(last) < _MERGE_EXIT_COUNT:
            return None
        mode, other = self._candidate, self._known.modes[last]
        is_kept = mode.is_laplace and other.is_laplace and other.log_mass <= mode.log_mass
        return None if is_kept else last
