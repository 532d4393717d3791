"""Assigning a start to a known mode or a new candidate, by a local search."""

from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.adaptation.histograms import estimate_entropy, fit_histograms
from pymc_vb.core.compiled import Matrix, Vector
from pymc_vb.core.metric import NORMAL_ENTROPY, Metric
from pymc_vb.search.discarded import DiscardedRun
from pymc_vb.search.initial_ascent import UntransformedSearch, maximise_to_logp
from pymc_vb.search.latent import score_latent_values
from pymc_vb.search.local_search import (
    COARSE_TOLERANCE,
    FINE_TOLERANCE,
    MAX_ITERATIONS,
    LocalSearch,
    can_compute_hessian,
)
from pymc_vb.search.mode import Mode
from pymc_vb.search.mode_set import DISPERSED, GUESSED, ModeSet

SEGMENT_COUNT = 12  # per block of a Langevin run, enough to adapt the scales
_MAX_BLOCK_COUNT = 6  # per Langevin run
_TRANSFORMED_FRACTION = 0.3  # of local searches that keep conditional transforms throughout
_ITERATION_FACTOR = 2  # multiplies MAX_ITERATIONS, for a distant start
_MINOR_NATS = 4.5  # log mass deficit (a ratio of 1%) at which a maximum joins its enclosing mode
_LAPLACE_STEP = 0.7  # initial step size, where the metric is the inverse Hessian
_LAPLACE_UNCERTAINTY = 0.25  # nats per dimension by which a Laplace log mass may be too low
LANGEVIN_UNCERTAINTY = 6.0  # nats by which a Langevin run's log mass may be too low
_LINEAR_UNCERTAINTY = 0.5  # additional nats per dimension, in low dimensions
_SQRT_UNCERTAINTY = 2.0  # nats per square root of the dimension, where errors partly cancel
_MAX_ERROR = 3.0  # maximum underestimate of a discarded run's log mass, in nats per dimension
NEGLIGIBLE_INDEX = -1  # index of every unstored candidate with negligible mass


class Start(NamedTuple):
    """The start of a local search. `parent` is the mode that a guess was derived from."""

    position: Vector
    kind: int = GUESSED
    parent: int | None = None


class LangevinRun:
    """The positions and logps of an unadjusted Langevin run."""

    def __init__(self, search: LocalSearch) -> None:
        self._search, self._segments = search, list[tuple[Vector, float]]()
        self.rough_log_mass = -np.inf

    def add_segment(self, position: Vector, logp: float) -> None:
        """Append a segment's final `position` and `logp`."""
        self._segments.append((position, logp))

    def get_latest_segments(self) -> tuple[Matrix, Vector]:
        """Return the final positions and logps of the last SEGMENT_COUNT / 2 segments."""
        positions, logps = zip(*self._segments[-SEGMENT_COUNT // 2 :], strict=True)
        return np.array(positions), np.array(logps)

    def update_log_mass(self) -> float:
        """Update `rough_log_mass`, which omits a constant, and return its increase."""
        previous, search, (positions, logps) = (
            self.rough_log_mass,
            self._search,
            self.get_latest_segments(),
        )
        is_latent, conditionals = score_latent_values(search.context, search.mixture, positions)
        self.rough_log_mass = (logps - conditionals).mean() + search.estimate_log_volume()
        # For equal mass, a mode with more uncertain labels has a lower logp.
        d = search.context.dimension
        values = np.array([x[d:] for x, _ in self._segments[-SEGMENT_COUNT:]])
        self.rough_log_mass += estimate_entropy(values * ~is_latent, search.state)
        return self.rough_log_mass - previous if previous > -np.inf else 2 * (logps[-1] - logps[0])


def can_use_maxima(context: WarmupContext, dominant: Mode) -> bool:
    """Return whether local maxima are inexpensive, or reachable from the draws of `dominant`."""
    return dominant.is_maximisable or can_compute_hessian(context)


def build_laplace_candidate(search: LocalSearch) -> Mode | None:
    """Return the Laplace approximation at the position of `search`, or None if it is not smooth."""
    maximum, logp, d = search.position, search.logp, search.context.dimension
    if (metric := search.fit_laplace_metric()) is None:
        return None
    component = search.context.create_component(maximum, metric, _LAPLACE_STEP)
    log_mass = logp + metric.log_volume + d / 2 * np.log(2 * np.pi)
    return Mode(
        component, maximum[None], np.array([logp]), log_mass, _LAPLACE_UNCERTAINTY * d,
        maximum=maximum, maximum_logp=logp, is_maximisable=True,
    )  # fmt: skip


class StartAssigner:
    """Assigns starts to the modes in `known`, and adds new candidates to it.

    Local maxima identify modes without sampling noise. If none is reachable, sampling is used.
    """

    def __init__(self, context: WarmupContext, known: ModeSet) -> None:
        self.context, self.known, self._best = context, known, known.dominant
        self._search = LocalSearch(context, self._best.component, self._best.logps.mean())
        #: Discarded runs from dispersed starts, whose estimated mass may be too low.
        self.discarded: list[DiscardedRun] = []
        self._min_log_mass = known.get_min_log_mass()
        is_mode_specific = context.state.config.is_mode_specific
        self._untransformed = UntransformedSearch(context, self._best) if is_mode_specific else None

    def assign_start(self, start: Start) -> int | None:
        """Return the index of the mode that `start` leads to, or None if it cannot be assigned."""
        search = self._search
        if not search.set_feasible_start(start.position, self._best.draws[-1]):
            return None
        # Conditional transforms fit only the best mode, but sampling a funnel's neck needs them.
        keeps_transforms = (
            any(each.parent_indices.size for each in self.context.state.config.transforms)
            and self.context.rng.random() < _TRANSFORMED_FRACTION
        )
        untransformed = None if keeps_transforms else self._untransformed
        for position in untransformed.iterate_positions(search.position) if untransformed else ():
            if not search.set_position(position):
                return None
            if (k := self.known.assign_point(self.context, position, search.logp)) is not None:
                return k
        if not can_use_maxima(self.context, self._best):
            if not maximise_to_logp(search, self._best.logps.mean()):
                return NEGLIGIBLE_INDEX
        elif search.find_maximum(COARSE_TOLERANCE, _ITERATION_FACTOR * MAX_ITERATIONS):
            sampling_start = search.sampling_start.copy()
            if (k := self._assign_maximum()) is not None:
                return k
            search.sampling_start[:] = sampling_start
        search.set_position(search.sampling_start)
        k, run = self._run_langevin(None)
        if k is not None and not self.known.modes[k].is_maximisable:
            return k
        # A maximum confirms the assignment and improves a new mass estimate. Unadapted scales can
        # underestimate the mass of a run whose logp is as high as the best draws'.
        is_negligible = k is None and sum(self._estimate_log_mass(run)) < self._min_log_mass
        is_promising = not is_negligible or search.logp > self._best.extent.min_logp
        is_useful = k is not None or (is_promising and can_use_maxima(self.context, self._best))
        if is_useful and search.find_maximum() and (index := self._assign_maximum()) is not None:
            return index
        if is_negligible:
            if start.kind == DISPERSED:
                self._record_discarded_run(run)
            return NEGLIGIBLE_INDEX
        return self._add_candidate(self._build_candidate(run)) if k is None else k

    def _record_discarded_run(self, run: LangevinRun) -> None:
        """Append `run` to `discarded`, unless the upper bound on its mass is negligible."""
        (positions, logps), best = run.get_latest_segments(), self._best
        by_logp = best.log_mass + logps.mean() - best.logps.mean()
        estimate = max(by_logp, self._estimate_log_mass(run)[0])
        if estimate + _MAX_ERROR * positions.shape[1] > self._min_log_mass:
            self.discarded.append(DiscardedRun(positions[-1], logps.mean(), self._search.scales))

    def build_candidate_at(self, position: Vector) -> Mode | None:
        """Return the candidate of a Langevin run from `position`, or None if it is not new."""
        k, run = self._run_langevin(None) if self._search.set_position(position) else (0, None)
        candidate = self._build_candidate(run) if run and k is None else None
        if candidate:
            candidate.measure_extent(self.context)
        return candidate

    def _assign_maximum(self) -> int | None:
        """Return the mode index of the current maximum, or None if the maximum is spurious."""
        search, known, context = self._search, self.known, self.context
        if (k := known.find_by_maximum(context, search.position, search.logp)) is not None:
            return k
        has_converged = search.find_maximum(FINE_TOLERANCE)
        maximum, logp = search.position, search.logp
        if (k := known.find_by_maximum(context, maximum, logp)) is not None:
            return k
        k = known.assign_point(context, maximum, logp)
        if not has_converged or search.is_rounding_noise():
            return k
        if can_compute_hessian(context):
            if (candidate := build_laplace_candidate(search)) is None:
                return k
            # A fit that spans several maxima contains them all, but approximates each poorly.
            is_minor = k is not None and candidate.log_mass < known.modes[k].log_mass - _MINOR_NATS
            return k if is_minor else self._add_candidate(candidate)
        if k is None:
            k, run = self._run_langevin(maximum)
        if k is None and (summary := self._build_candidate(run)):
            summary.maximum, summary.maximum_logp = maximum, logp
            return self._add_candidate(summary)
        return k

    def _run_langevin(self, maximum: Vector | None) -> tuple[int | None, LangevinRun]:
        """Return the mode index that a Langevin run reaches, or None, and the `LangevinRun`."""
        search, candidates, run = self._search, self.known.modes, LangevinRun(self._search)

        def is_eligible(k: int) -> bool:
            return maximum is None or candidates[k].maximum is None

        segments, used_local_moves = search.iterate_langevin(), False
        for remaining in reversed(range(_MAX_BLOCK_COUNT)):
            for position, logp in islice(segments, SEGMENT_COUNT):
                k = self.known.assign_point(self.context, position, logp, is_eligible)
                if k is not None:
                    return k, run
                run.add_segment(position, logp)
            gain = run.update_log_mass()
            deficit = self._min_log_mass - sum(self._estimate_log_mass(run))
            if maximum is not None or deficit > remaining * max(gain, 0) or used_local_moves:
                break
            if deficit < 0:
                segments, used_local_moves = search.iterate_local_moves(), True
        return None, run

    def _estimate_log_mass(self, run: LangevinRun) -> tuple[float, float]:
        """Return the log mass estimated from `run`, and its uncertainty in nats."""
        size = self._best.draws.shape[1]
        growth = min(_LINEAR_UNCERTAINTY * size, _SQRT_UNCERTAINTY * np.sqrt(size))
        # The bias corrects for correlated swept coordinates, which may be independent here.
        bias, entropy = self._best.langevin_bias, self._best.component.histograms.excess_entropy
        excess = np.clip(self.context.dimension * NORMAL_ENTROPY - bias, 0, entropy)
        return run.rough_log_mass + bias, LANGEVIN_UNCERTAINTY + growth + excess

    def _build_candidate(self, run: LangevinRun) -> Mode | None:
        context, best, d = self.context, self._best.component, self.context.dimension
        positions, logps = run.get_latest_segments()
        if self._search.set_position(positions[-1]) and self._search.is_rounding_noise():
            return None
        component = replace(
            best,
            centre=positions[:, :d].mean(0),
            metric=Metric(self._search.scales),
            histograms=fit_histograms(positions[:, d:], context.state),
            reversals=0.0,
            frequency=1.0,
        )
        log_mass, uncertainty = self._estimate_log_mass(run)
        return Mode(context.apply_user_settings(component), positions, logps, log_mass, uncertainty)

    def _add_candidate(self, candidate: Mode | None) -> int | None:
        if candidate is None:
            return None
        candidate.measure_extent(self.context)
        return self.known.add_mode(candidate)
