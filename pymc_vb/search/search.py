"""The search for modes: rounds of local searches and fits, with a budget and a stopping rule."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import batched, islice

import numpy as np

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.adaptation.proposals import fit_bin_edges_to_draws
from pymc_vb.core.progress import Progress, RoundStart
from pymc_vb.parallel.tasks import TaskRunner
from pymc_vb.search.assignment import LANGEVIN_UNCERTAINTY
from pymc_vb.search.discarded import DiscardedRun, iterate_clusters
from pymc_vb.search.dismissed import list_dismissed_maxima, sample_dismissed_maximum
from pymc_vb.search.finalisation import centre_angle_windows, list_modes, refine_masses
from pymc_vb.search.fitting import fit_candidate
from pymc_vb.search.marginal import get_field_transform
from pymc_vb.search.merge_region import MergeRegion
from pymc_vb.search.mode import Mode
from pymc_vb.search.mode_set import DISPERSED, GUESSED, MAX_MODES, ModeSet
from pymc_vb.search.result import ModeSearchResult
from pymc_vb.search.rounds import (
    RoundPlan,
    RoundResult,
    rebuild_discarded_candidate,
    run_round,
    search_from_guesses,
)

MIN_START_COUNT = 192  # 0.975^192 < 1%, the probability of missing a basin with 2.5% of the starts
INEXPENSIVE_START_COUNT = 1024  # 0.995^1024 < 1%, for a basin with 0.5% of the starts
INEXPENSIVE_COST = 10.0  # microseconds per evaluation
_SWEEP_COST = 0.25  # relative cost of each evaluation in a sweep

FIRST_ROUND_SIZE = 16  # starts; early rounds are small, so that later rounds use their results
_MAX_ROUND_SIZE = 1024  # starts
_MAX_ENTRIES = 8_000_000  # array elements in the starts of a round
_SCREENING_BUDGET = 1e5  # microseconds per INEXPENSIVE_START_COUNT starts
_SCREENING_FACTOR = 3.0  # screening cost relative to local searches, after the minimum start count
_OVERLAP_DRAW_COUNT = 20  # draws that estimate the fraction of a mode inside a new mode
_MIN_CALIBRATION_COUNT = 4  # fits of Langevin candidates, to calibrate the Langevin error
_CORRECTION_FRACTION = 0.8  # of the smallest error that is subtracted, if all were overestimates
_MAX_DISCARD_FRACTION = 0.2  # of local searches that may be discarded without a check
_MAX_CHECKED_COUNT = 6  # clusters of discarded runs, each of which costs up to one fit
_FIT_BATCH_SIZE = 2  # Langevin candidates, since a fit may merge the remaining candidates

BUDGET_FACTOR = 3.0  # multiplies the cost of the minimum start count
_BUDGET_FIT_COUNT = 12  # fits added to the budget
_MIN_BUDGET = 3e6  # microseconds
_UNRESOLVED_FACTOR = 4.0  # relative budget increase per unit of unresolved mass fraction
_START_COST = 250.0  # microseconds of Python per local search
_CANDIDATE_COST = 1000.0  # microseconds of Python per candidate

MAX_UNRESOLVED_FRACTION = 0.02  # of the mass, in a complete mode list
_STOPPING_FRACTION = 0.005  # unresolved mass below which no more starts are needed
RUGGED_FRACTION = 0.05  # single-visit maxima per start, above which the search continues
_MAJOR_FRACTION = 0.05  # of the mass; a larger mode with few visits suggests undiscovered modes
_MIN_VISIT_COUNT = 4  # for a mode above _MAJOR_FRACTION, before the search stops
_IMPORTANT_NATS = 5.0  # log mass deficit; the search stops at 2 * MAX_MODES modes within it
_INCOMPLETE_FRACTION = 0.5  # unresolved mass above which the number of fits is limited
_MAX_FITS_IF_INCOMPLETE = 4  # candidates
_PROPOSAL_MODE_COUNT = 8  # largest modes, to which the swept proposals are fitted
_EXTRA_POSITION_COUNT = 32  # extra maxima that the ladder covers if the mode list is incomplete


def get_min_start_count(context: WarmupContext) -> int:
    """Return the minimum dispersed start count, from the settings and cost in `context`."""
    if context.settings.scouts is not None:
        return context.settings.scouts
    target = context.target
    cost = context.estimate_eval_cost() * (1 + _SWEEP_COST * context.kernel_evals)
    speed = INEXPENSIVE_COST / cost / (1 if target.has_gradient else 1 + context.dimension)
    count = INEXPENSIVE_START_COUNT * speed**2
    return int(np.clip(count, MIN_START_COUNT, INEXPENSIVE_START_COUNT))


class ModeSearch:
    """Finds the modes, with at least `min_starts` dispersed starts.

    All processes that share `tasks` make the same decisions, and divide only the tasks.
    """

    def __init__(self, context: WarmupContext, tasks: TaskRunner, min_starts: int) -> None:
        # Use few rounds on a marginal density, since each round restarts its clustering.
        self._is_marginal = get_field_transform(tasks.config) is not None
        if self._is_marginal:  # the transport map increases the cost of an evaluation
            context.state.set_config(tasks.config)
            min_starts = min(min_starts, get_min_start_count(context))
        self.context, self.min_starts = context, min_starts
        self._tasks, self._part_count = tasks, tasks.part_count
        self.known = ModeSet(context)
        self._attempt_count, self._negligible_count, self._langevin_errors = 0, 0, list[float]()
        self._discarded: list[DiscardedRun] = []
        self._regions: dict[int, MergeRegion] = {}
        self._base_cost = self._fit_cost = self._exempt_cost = 0.0

    def add_known_modes(self, modes: list[Mode]) -> None:
        """Add `modes` with two visits each, so that they do not count as unresolved."""
        for mode in modes:
            k = self.known.add_mode(mode)
            self.known.visit_counts[k, GUESSED] += 2
        self._fit_cost = self._get_cost() / len(modes)

    def find_modes(self, guesses: Sequence[np.ndarray] = ()) -> Progress[ModeSearchResult]:
        """Search from `guesses` and dispersed starts, and return the modes that are found."""
        if guesses:
            jobs = [(self.known, guesses)]
            self._merge_results((yield from self._tasks.run_jobs(search_from_guesses, jobs)))
        while self._should_continue():
            had_minimum = self._attempt_count >= self.min_starts
            yield from self._run_round()
            yield from self._fit_required_candidates()
            if not had_minimum and self._attempt_count >= self.min_starts:
                yield from self._check_discarded_candidates()
        yield from self._fit_relevant_candidates()
        yield from self._check_dismissed_maxima()
        yield from refine_masses(self.context, self._tasks, self.known)
        return self._build_result()

    @property
    def start_count(self) -> int:
        """Return the number of dispersed starts that were assigned or found negligible."""
        return int(self.known.visit_counts[:, DISPERSED].sum()) + self._negligible_count

    def _get_cost(self) -> float:
        overhead = _START_COST * self._attempt_count + _CANDIDATE_COST * len(self.known.modes)
        component = self.known.modes and self.known.dominant.component
        return self._tasks.evals * self.context.estimate_eval_cost(component or None) + overhead

    def _has_budget(self) -> bool:
        """Return whether budget remains, excluding the cost of fits that found separate modes."""
        base_cost = self._base_cost * max(self.min_starts / max(self._attempt_count, 1), 1)
        budget = max(BUDGET_FACTOR * base_cost + _BUDGET_FIT_COUNT * self._fit_cost, _MIN_BUDGET)
        budget *= 1 + _UNRESOLVED_FACTOR * self.known.get_unresolved_fraction()
        return self._get_cost() - self._exempt_cost < budget

    def _should_continue(self) -> bool:
        """Return whether `min_starts` is unmet, or mass is unresolved and budget remains."""
        known = self.known
        if self._attempt_count < self.min_starts or self.min_starts == 0:
            return self._attempt_count < self.min_starts
        relevant = known.list_relevant_modes()
        masses = np.array([known.modes[k].log_mass for k in relevant])
        if (masses > masses[0] - _IMPORTANT_NATS).sum() > 2 * MAX_MODES or not self._has_budget():
            return False
        is_rare = np.isin(known.visit_counts[relevant, DISPERSED], range(1, _MIN_VISIT_COUNT))
        pairs = zip(known.modes, known.visit_counts.sum(1), strict=True)
        singleton_count = sum(mode.is_laplace and count == 1 for mode, count in pairs)
        return (
            self.start_count < self.min_starts
            or known.get_unresolved_fraction() > _STOPPING_FRACTION
            or singleton_count > RUGGED_FRACTION * self.start_count
            or bool((known.get_fractions(relevant)[is_rare] > _MAJOR_FRACTION).any())
        )

    def _get_round_size(self) -> int:
        attempts, missing = self._attempt_count, self.min_starts - self.start_count
        remaining = self.min_starts - attempts
        if remaining <= 0 < missing:  # replace unassigned starts
            remaining = missing * attempts // (self.start_count + 1) + FIRST_ROUND_SIZE
        size = max(3 * attempts, remaining * self._is_marginal) if remaining > 0 else attempts // 2
        size = max(min(size, _MAX_ENTRIES // self.context.prior.origin.size), FIRST_ROUND_SIZE)
        return int(min(size, _MAX_ROUND_SIZE, remaining if remaining > 0 else size))

    def _run_round(self) -> Progress[None]:
        size, initial_cost = self._get_round_size(), self._get_cost()
        (seed,) = self.context.rng.integers(2**62, size=1).tolist()
        part_count = min(self._part_count, max(size // 4, 1))
        is_past_minimum = self.start_count >= self.min_starts
        budget = _SCREENING_BUDGET / INEXPENSIVE_START_COUNT
        if is_past_minimum:  # the density is rugged, so screening is more efficient than searching
            budget = _SCREENING_FACTOR * self._base_cost / self.min_starts
        budget, is_first = budget * size / part_count, self._attempt_count == 0
        plan = RoundPlan(size, part_count, seed, budget, is_first, is_past_minimum)
        jobs = [(self.known, plan, i) for i in range(part_count)]
        mode_count = sum(self.known.modes[k].is_measured for k in self.known.list_relevant_modes())
        yield RoundStart(self._attempt_count, size, self.min_starts, mode_count)
        self._merge_results((yield from self._tasks.run_jobs(run_round, jobs)))
        is_required = self._attempt_count < self.min_starts
        self._attempt_count += size
        self._base_cost += (self._get_cost() - initial_cost) * is_required

    def _merge_results(self, results: list[RoundResult]) -> None:
        """Add the candidates and visit counts of `results` to `known`, merging duplicates."""
        known, known_count = self.known, len(self.known.modes)
        for found, visit_counts, negligible_count, discarded in results:
            self._negligible_count += negligible_count
            self._discarded += discarded
            known.visit_counts[:known_count] += visit_counts[:known_count]
            first = len(known.modes)
            for candidate, count in zip(found, visit_counts[known_count:], strict=True):
                k = self._find_duplicate(candidate, lambda j, first=first: known_count <= j < first)  # type: ignore[misc]
                k = known.add_mode(candidate) if k is None else k
                known.visit_counts[k] += count

    def _find_duplicate(self, candidate: Mode, is_eligible: Callable[[int], bool]) -> int | None:
        """Return the index of the `is_eligible` mode that contains `candidate`, or None."""
        known, point, logp = self.known, candidate.draws[-1], candidate.logps[-1]
        if candidate.maximum is not None and not candidate.is_laplace:
            point, logp = candidate.maximum, candidate.maximum_logp
        return known.assign_point(self.context, point, logp, is_eligible)

    def _fit_required_candidates(self) -> Progress[None]:
        """Fit the Langevin candidates and any new dominant maximum, which later rounds need."""
        known = self.known
        best = known.list_relevant_modes()[0]
        if known.modes[best].is_laplace and known.dominant.log_mass < known.get_min_log_mass():
            yield from self._fit_candidates([best])
        while (unfitted := self._merge_langevin_candidates()) and self._has_budget():
            yield from self._fit_candidates(unfitted[:_FIT_BATCH_SIZE])

    def _check_discarded_candidates(self) -> Progress[None]:
        """Fit the largest clusters of discarded runs, and singletons above the discard limit."""
        known, is_common = (
            self.known,
            len(self._discarded) > _MAX_DISCARD_FRACTION * self.start_count,
        )
        clusters = islice(iterate_clusters(self._discarded), _MAX_CHECKED_COUNT)
        checked = [
            x for i, x in enumerate(clusters) if x[1] > 1 or (is_common and i < _FIT_BATCH_SIZE)
        ]
        for batch in batched(checked, _FIT_BATCH_SIZE):
            jobs, indices = [(known, position) for position, _ in batch], []
            candidates = yield from self._tasks.run_jobs(rebuild_discarded_candidate, jobs)
            for candidate, (_, count) in zip(candidates, batch, strict=True):
                if candidate:
                    indices.append(k := known.add_mode(candidate))
                    known.visit_counts[k, DISPERSED] = count
                    self._negligible_count -= count
            if indices:
                yield from self._fit_candidates(indices)

    def _check_dismissed_maxima(self) -> Progress[None]:
        """Fit the maxima whose masses are negligible only by their Laplace approximations."""
        known, indices = self.known, list_dismissed_maxima(self.known)
        jobs = [(known, k) for k in indices]
        candidates = yield from self._tasks.run_jobs(sample_dismissed_maximum, jobs)
        for k, candidate in zip(indices, candidates, strict=True):
            if candidate:
                index = known.add_mode(candidate)
                known.replace_mode(k, replace(known.modes[k], merged_into=index))
                yield from self._fit_candidates([index])

    def _merge_langevin_candidates(self) -> list[int]:
        """Merge Langevin candidates that are in a merge region; return the unmerged indices."""
        for k in self._list_unfitted_modes(is_langevin=True):
            candidate = self.known.modes[k]
            enclosing = (j for j, region in self._regions.items() if region.can_merge(candidate))
            candidate.merged_into = next(enclosing, None)
            self.known.replace_mode(k, candidate)
        return self._list_unfitted_modes(is_langevin=True)

    def _fit_relevant_candidates(self) -> Progress[None]:
        """Fit the unfitted candidates in `known.list_relevant_modes()`, until none remains."""
        yield from self._fit_required_candidates()
        limit, is_long = MAX_MODES, len(self.known.list_relevant_modes()) > MAX_MODES // 4
        if is_long and self.known.get_unresolved_fraction() > _INCOMPLETE_FRACTION:
            limit = _MAX_FITS_IF_INCOMPLETE
        while maxima := self._list_unfitted_modes(is_langevin=False, limit=limit):
            yield from self._fit_candidates(maxima)

    def _list_unfitted_modes(self, is_langevin: bool, limit: int | None = None) -> list[int]:
        modes = self.known.modes
        if len(self._langevin_errors) >= _MIN_CALIBRATION_COUNT:  # the Langevin error is calibrated
            max_error = max(self._langevin_errors)  # negative if all were overestimates
            uncertainty = max(max_error, _CORRECTION_FRACTION * max_error) + LANGEVIN_UNCERTAINTY
            uncertainty += np.std(self._langevin_errors).item()
            for candidate in (mode for mode in modes if not mode.is_measured):
                candidate.uncertainty = min(candidate.uncertainty, uncertainty)
        can_fit = sum(mode.is_fitted for mode in modes) < 2 * MAX_MODES
        unfitted = [k for k in self.known.list_relevant_modes()[:limit] if not modes[k].is_fitted]
        return [k for k in unfitted if can_fit and modes[k].is_laplace != is_langevin]

    def _fit_candidates(self, indices: list[int]) -> Progress[None]:
        known, initial_cost = self.known, self._get_cost()
        batch_count = min(self._part_count, len(indices))
        batches = [indices[i::batch_count] for i in range(batch_count)]
        results = yield from self._tasks.run_jobs(_fit_batch, [(known, batch) for batch in batches])
        cost = (self._get_cost() - initial_cost) / len(indices)
        for batch, modes in zip(batches, results, strict=True):
            for k, mode in zip(batch, modes, strict=True):
                if mode.merged_into is None and not known.modes[k].is_laplace:
                    mode.merged_into = self._find_duplicate(
                        mode, lambda j: j in indices and known.modes[j].is_fitted
                    )
                if mode.merged_into is None and not known.modes[k].is_laplace:
                    self._langevin_errors.append(mode.bounds[1] - known.modes[k].log_mass)
                elif mode.merged_into is not None and not known.modes[k].is_laplace:
                    root = known.find_root(mode.merged_into)
                    region = MergeRegion(known.modes[root], self.context.structure.shapes)
                    self._regions.setdefault(root, region).add_candidate(known.modes[k])
                known.replace_mode(k, mode)
                is_separate = mode.merged_into is None and not mode.exit_fractions
                if is_separate and mode.log_mass > known.dominant.log_mass - _IMPORTANT_NATS:
                    self._exempt_cost += cost
        for k, candidate in enumerate(known.modes):
            if candidate.is_fitted and candidate.maximum is None and k not in indices:
                self._subtract_overlap(k, indices)
        for k in self._list_unfitted_modes(is_langevin=True):
            candidate = known.modes[k]
            candidate.merged_into = self._find_duplicate(candidate, lambda j: j in indices)
            known.replace_mode(k, candidate)

    def _subtract_overlap(self, k: int, indices: list[int]) -> None:
        """Subtract from mode `k` the mass fraction of its draws inside the modes at `indices`."""
        known, modes, mode = self.known, self.known.modes, self.known.modes[k]
        fitted = [j for j in indices if modes[j].is_fitted and modes[j].maximum is not None]
        maxima = [j for j in fitted if mode.is_in_box(modes[j].draws[-1])]
        rows = np.linspace(0, len(mode.draws) - 1, _OVERLAP_DRAW_COUNT * bool(maxima)).astype(int)
        points = ((mode.draws[i], mode.logps[i]) for i in rows)
        enclosing = [known.assign_point(self.context, *p, maxima.__contains__) for p in points]
        if counts := Counter(j for j in enclosing if j is not None):
            ((main_index, count),) = counts.most_common(1)
            mode.log_mass += np.log1p(-counts.total() / (_OVERLAP_DRAW_COUNT + 1))
            mode.exit_fractions[main_index] = count / _OVERLAP_DRAW_COUNT

    def _build_result(self) -> ModeSearchResult:
        known = self.known
        relevant = known.list_relevant_modes()
        is_complete = known.get_unresolved_fraction() < MAX_UNRESOLVED_FRACTION
        ranked = sorted((p for p in known.modes if p.is_laplace), key=lambda p: -p.log_mass)
        modes, visit_counts = list_modes(self.context, known)
        config = self._tasks.config
        if len(modes) > 1:
            draws = [mode.draws[-1] for mode in modes[:_PROPOSAL_MODE_COUNT]]
            config = fit_bin_edges_to_draws(self.context, draws)
        centres = centre_angle_windows(modes, self.context.structure.angles)
        extra = [] if is_complete else ranked[:_EXTRA_POSITION_COUNT]
        candidates = [known.modes[k] for k in relevant] + extra
        positions = np.array([candidate.extent.centre for candidate in candidates])
        singleton_count = int((known.visit_counts.sum(1) == 1).sum())
        unseen = min(singleton_count / self.start_count, 1.0) if self.start_count else np.nan
        return ModeSearchResult(
            modes, positions, centres, config, visit_counts, self.start_count, unseen, is_complete,
            cost=self._get_cost(),
        )  # fmt: skip


def _fit_batch(context: WarmupContext, known: ModeSet, indices: list[int]) -> Progress[list[Mode]]:
    modes = []
    for k in indices:
        stage = fit_candidate(context, known, k)
        modes.append((yield from stage))
    return modes
