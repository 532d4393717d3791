"""Local searches that share their optimiser paths, so that most can stop early."""

from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.core.compiled import Indices, Matrix, Vector
from pymc_vb.core.components import Component
from pymc_vb.core.metric import Metric
from pymc_vb.core.progress import Progress
from pymc_vb.core.state import SCRATCH_ROW
from pymc_vb.search.assignment import NEGLIGIBLE_INDEX
from pymc_vb.search.barriers import compute_barrier_depths
from pymc_vb.search.local_search import LocalSearch
from pymc_vb.surrogate.design_points import evaluate_logps
from pymc_vb.surrogate.emulator import Emulator

_GAIN_TOLERANCE = 0.01  # nats of predicted gain at convergence
_MAX_STEP_COUNT = 150  # optimiser steps in a local search
_MERGE_DISTANCE = 0.2  # fraction of a path's remaining distance
_PROBE_FACTOR = 4.0  # times the last step, to probe for a support boundary
_FIXED_SCALE = 1e-9  # factor on the scale of a fixed coordinate
_CHECK_INTERVAL = 8  # evaluations between merge checks, for densities with a gradient
_LINE_FRACTIONS = (0.5, 0.1, 0.25, 0.75)  # where a segment is tested for a barrier
_MAX_LINE_COUNT = 2  # segments tested in a merge check
_LOGP_TOLERANCE = 0.1  # nats between two paths to one maximum
PREDICTION_TOLERANCE = 1.0  # nats between the emulator and the true density
_RATE_WINDOW = 3  # steps over which the rate of gain is measured
_STEP_HORIZON = 30  # steps at the measured rate within which a search must reach `min_logp`
MAX_STEP_OVERHEAD = 100  # evaluations for start repair, backtracking and merge checks


class PathSet(NamedTuple):
    """The `positions` and `logps` of earlier paths, with their `basins` and basin `ends`."""

    positions: Matrix
    logps: Vector
    basins: Indices
    ends: Matrix

    @classmethod
    def create_empty_set(cls, d: int) -> "PathSet":
        """Return an empty set in `d` dimensions."""
        return cls(np.zeros((0, d)), np.zeros(0), np.zeros(0, np.int64), np.zeros((0, d)))

    def select_points(self, mask: np.ndarray) -> "PathSet":
        """Return the points in `mask`."""
        return PathSet._make(part[mask] for part in self)

    def copy_with_path(self, positions: Matrix, logps: Vector, basin: int) -> "PathSet":
        """Return a copy with the path of `positions` and `logps` to `basin` appended."""
        earlier = self.ends[self.basins == basin][: int(basin != NEGLIGIBLE_INDEX)]
        ends = np.broadcast_to(earlier if earlier.size else positions[-1], positions.shape)
        new = positions, logps, np.full(logps.size, basin), ends
        return PathSet._make(map(np.concatenate, zip(self, new, strict=True)))


class OptimiserPath(NamedTuple):
    """The points of one local search, and its `basin`, which is None for a new maximum."""

    positions: Matrix
    logps: Vector
    basin: int | None


class SearchInputs(NamedTuple):
    """The inputs of a local search. A maximum below `min_logp` is negligible at any width."""

    paths: PathSet
    emulator: Emulator | None
    component: Component
    min_logp: float
    basin_count: int
    prior_width: Vector
    step_horizon: int = _STEP_HORIZON


def run_local_searches(
    context: WarmupContext, inputs: SearchInputs, starts: Matrix, max_evals: float
) -> Progress[list[OptimiserPath]]:
    """Return the paths maximised from each feasible row of `starts`, within `max_evals` in all.

    New basins are numbered after the known ones, and later searches may merge into them.
    """
    search, new_paths = LocalSearch(context, inputs.component), list[OptimiserPath]()
    fallback = inputs.paths.positions[inputs.paths.logps.argmax()] if inputs.basin_count else None
    eval_limit = context.evals + max_evals - 2 * context.dimension - MAX_STEP_OVERHEAD
    for start in starts:
        yield None
        if context.evals > eval_limit:
            break
        if not (
            search.set_position(start)
            if fallback is None
            else search.set_feasible_start(start, fallback)
        ):
            continue
        path = yield from _maximise_with_boundaries(search, inputs, eval_limit)
        if context.evals > eval_limit and inputs.basin_count:  # a truncated search is not counted
            break
        if path is None:
            continue
        new_paths.append(path)
        new = path.basin is None
        basin = inputs.basin_count if path.basin is None else path.basin
        paths = inputs.paths.copy_with_path(path.positions, path.logps, basin)
        inputs = inputs._replace(paths=paths, basin_count=inputs.basin_count + new)
    return new_paths


def _maximise_with_boundaries(
    search: LocalSearch, inputs: SearchInputs, eval_limit: float
) -> Progress[OptimiserPath | None]:
    """Return the path of `search`, with each coordinate fixed once it is at a support boundary.

    Return None if the search ends at a boundary with a low density, so that its basin is unknown.
    """
    context, scale = search.context, inputs.component.metric.scale
    is_free, probe_count = np.ones(context.dimension, bool), 2 * context.dimension
    path = yield from _maximise_logp(search, inputs, eval_limit)
    is_stalled = path.basin == NEGLIGIBLE_INDEX and np.ptp(path.logps[-2:]) < _LOGP_TOLERANCE
    if is_stalled and context.evals + probe_count < eval_limit:
        # Retry with the prior's width, at which a plateau may have a measurable gradient.
        resolved = inputs.paths.select_points(inputs.paths.basins != NEGLIGIBLE_INDEX)
        retry = inputs._replace(paths=resolved, step_horizon=_MAX_STEP_COUNT)
        path = yield from _continue_path(context, retry, path, inputs.prior_width, eval_limit)
    while path.basin in (None, NEGLIGIBLE_INDEX) and context.evals + probe_count < eval_limit:
        end, last_step = path.positions[-1], np.ptp(path.positions[-2:], axis=0)
        offsets = np.diag(_PROBE_FACTOR * last_step + scale / _PROBE_FACTOR)[is_free]
        probe_logps = yield from evaluate_logps(context, end + np.vstack([offsets, -offsets]))
        if not (is_blocked := (probe_logps == -np.inf).reshape(2, -1).any(0)).any():
            break
        is_free[np.flatnonzero(is_free)[is_blocked]] = False
        if not is_free.any():
            break
        fixed_scale = scale * np.where(is_free, 1, _FIXED_SCALE)
        path = yield from _continue_path(context, inputs, path, fixed_scale, eval_limit)
    return None if path.basin == NEGLIGIBLE_INDEX and not is_free.all() else path


def _continue_path(
    context: WarmupContext, inputs: SearchInputs, path: OptimiserPath, scale: Vector, limit: float
) -> Progress[OptimiserPath]:
    """Return `path`, extended by a local search with the coordinate scales `scale`."""
    search = LocalSearch(context, replace(inputs.component, metric=Metric(scale)))
    search.set_position(path.positions[-1])
    extension = yield from _maximise_logp(search, inputs, limit)
    positions = np.vstack([path.positions, extension.positions])
    return OptimiserPath(positions, np.append(path.logps, extension.logps), extension.basin)


def _maximise_logp(
    search: LocalSearch, inputs: SearchInputs, eval_limit: float
) -> Progress[OptimiserPath]:
    context, basin = search.context, None
    positions, logps = [search.position], [search.logp]
    next_check = context.evals + _CHECK_INTERVAL
    for gain in islice(search.iterate_ascent(_GAIN_TOLERANCE), _MAX_STEP_COUNT):
        yield None
        positions.append(search.position)
        logps.append(search.logp)
        if context.evals > eval_limit or (basin := _match_prediction(inputs, search)) is not None:
            break
        if len(logps) > _RATE_WINDOW and context.evals >= next_check:
            rate = max(gain, (logps[-1] - logps[-1 - _RATE_WINDOW]) / _RATE_WINDOW)
            if logps[-1] + inputs.step_horizon * rate < inputs.min_logp:
                basin = NEGLIGIBLE_INDEX
            else:
                basin = _match_path(context, inputs, positions[-1], logps[-1])
            if basin is not None:
                break
            next_check = context.evals + _CHECK_INTERVAL
    else:
        basin = _match_prediction(inputs, search)
        if basin is None:
            basin = match_maximum(context, inputs, positions[-1], logps[-1])
    return OptimiserPath(np.array(positions), np.array(logps), basin)


def _match_prediction(inputs: SearchInputs, search: LocalSearch) -> int | None:
    """Return the basin of the local model that predicts `search.logp` correctly, or None."""
    if inputs.emulator is None:
        return None
    (logp,), (model_index,), (is_outside,) = inputs.emulator.predict_logps(search.position[None])
    model = inputs.emulator.models[model_index]
    # At a low density, the prediction may match by chance.
    tolerance = PREDICTION_TOLERANCE if search.logp > model.min_logp else _LOGP_TOLERANCE
    return model.basin if not is_outside and abs(logp - search.logp) < tolerance else None


def _match_path(
    context: WarmupContext, inputs: SearchInputs, position: Vector, logp: float
) -> int | None:
    """Return the basin of a path point above `logp`, if no barrier separates it from `position`.

    Far from a maximum, logp increases along any segment, even from another basin. So that point
    must be within max(`_MERGE_DISTANCE` * its distance to the path's end, sqrt(d)) of `position`.
    """
    paths, whiten = inputs.paths, inputs.component.metric.whiten_offsets
    higher = np.flatnonzero(paths.logps > logp)
    distances = np.linalg.norm(whiten(paths.positions[higher] - position), axis=1)
    remaining = np.linalg.norm(whiten(paths.ends[higher] - paths.positions[higher]), axis=1)
    is_close = np.zeros(paths.logps.size, bool)
    max_distances = np.maximum(_MERGE_DISTANCE * remaining, np.sqrt(context.dimension))
    is_close[higher] = distances < max_distances
    return _find_connected_basin(context, inputs, position, logp, is_close)


def match_maximum(
    context: WarmupContext, inputs: SearchInputs, position: Vector, logp: float
) -> int | None:
    """Return a known basin that reaches `logp` with no density barrier to `position`, or None."""
    if logp < inputs.min_logp:
        return NEGLIGIBLE_INDEX
    is_eligible = inputs.paths.logps > logp - _LOGP_TOLERANCE
    is_eligible &= inputs.paths.basins != NEGLIGIBLE_INDEX
    return _find_connected_basin(context, inputs, position, logp, is_eligible)


def _find_connected_basin(
    context: WarmupContext, inputs: SearchInputs, position: Vector, logp: float, mask: np.ndarray
) -> int | None:
    """Return the basin of the nearest path point in `mask` with no barrier to `position`."""
    paths, rows = inputs.paths, np.flatnonzero(mask)
    offsets = paths.positions[rows] - position
    distances = (inputs.component.metric.whiten_offsets(offsets) ** 2).sum(1)
    tested_basins = set()
    for i in np.argsort(distances).tolist():
        if (basin := int(paths.basins[rows[i]])) in tested_basins:
            continue
        profile = {0.0: logp, 1.0: paths.logps[rows[i]]}
        for fraction in _LINE_FRACTIONS:
            point = position + fraction * offsets[i]
            profile[fraction] = context.state.set_position(SCRATCH_ROW, point)
            if _has_barrier(np.array([profile[s] for s in sorted(profile)])):
                break
        else:
            return basin
        tested_basins.add(basin)
        if len(tested_basins) == min(_MAX_LINE_COUNT, inputs.basin_count):
            break
    return None


def _has_barrier(profile: Vector) -> bool:
    return bool((compute_barrier_depths(profile) > _LOGP_TOLERANCE).any())
