"""A stochastic local search for a feasible path with a high likelihood."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np

#: Moves evaluated in one call, which amortises the overhead of an uncompiled graph.
BATCH_SIZE = 64
#: Batches without progress before a repair fails. Each batch can double a constraint's weight.
MAX_STALLED_BATCH_COUNT = 40
#: The relative decrease of the total violation that counts as progress.
MIN_PROGRESS = 0.1
#: Weight of a constraint that propagation has satisfied, which dominates all later constraints.
VISITED_PRIORITY = 1e9
#: Cost per unit of absolute change to a path, relative to a unit violation, to minimise repairs.
CHANGE_COST = 0.1
#: Maximum batches of score ascent. The result is an initial value, so it need not converge.
MAX_ASCENT_BATCH_COUNT = 120
#: Consecutive batches without a score increase after which the ascent terminates.
MAX_IDLE_BATCH_COUNT = 4
#: The maximum count that a move adds if a violation has no distance, as for a Python Op.
MAX_UNGUIDED_CHANGE = 1e7
#: The minimum relative change of a move that is proportional to a path.
MIN_RELATIVE_CHANGE = 0.01

#: One array for each series, of shape (time, width) or (batch, time, width).
type Paths = list[np.ndarray]


@dataclass
class PathSearch:
    """A local search whose moves add an increment to a time window of one or more series.

    `compute_violations` maps a batch of paths to an array of shape (batch, rows, width) for each
    constraint, whose rows are assumed to span the time axis. `compute_scores` maps the batch to
    one score per batch entry, which is -inf if that entry's paths are infeasible.
    """

    compute_violations: Callable[[Paths], list[np.ndarray]]
    compute_scores: Callable[[Paths], np.ndarray]
    rng: np.random.Generator

    def repair_paths(
        self, paths: Paths, movable: list[int], weights: list[np.ndarray]
    ) -> Paths | None:
        """Return `paths` repaired to satisfy each constraint with positive `weights`, or None.

        This is the breakout method: at a local minimum of the weighted violation, the `weights`
        of the violated constraints are doubled in place.
        """
        paths = self._propagate_deficits(paths, movable, weights)
        min_total, stalled_count = np.inf, 0
        while True:
            violations = self._measure_violations(paths, weights)
            if (total := sum(violation.sum() for violation in violations)) == 0:
                return paths
            stalled_count += 1
            if total < (1 - MIN_PROGRESS) * min_total:
                min_total, stalled_count = total, 0
            if stalled_count > MAX_STALLED_BATCH_COUNT or not movable:
                return None
            violated = [violation for violation in violations if violation.any()]
            compute_scores = partial(self._score_repairs, paths, weights)
            if improved := self._improve_paths(paths, movable, violated, compute_scores):
                paths = improved
            else:
                for weight, violation in zip(weights, violations, strict=True):
                    weight[violation > 0] *= 2

    def _propagate_deficits(
        self, paths: Paths, movable: list[int], weights: list[np.ndarray]
    ) -> Paths:
        """Return `paths` after adding each constraint's deficit in turn to one `movable` series.

        In a chain of compartments, this propagates the observed flow upstream with no excess.
        """
        priorities, unvisited = list(weights), set(range(len(weights)))
        for _ in movable:
            violations = self._measure_violations(paths, weights)
            target = max(unvisited, key=lambda index: violations[index].sum(), default=None)
            if target is None or not (violation := violations[target]).any():
                break
            unvisited.remove(target)
            priorities[target] = VISITED_PRIORITY * weights[target]
            indices = [index for index in movable if paths[index].shape == violation.shape]
            moves = list(product(indices, _compute_deficits(violation), (0, 1)))
            batch = [np.repeat(path[None], len(moves) + 1, axis=0) for path in paths]
            for row, (index, deficit, lag) in enumerate(moves, 1):
                _add_change(batch[index][row], deficit, lag)
            best = np.argmax(self._score_repairs(paths, priorities, batch))
            paths = [candidates[best] for candidates in batch]
        return paths

    def _measure_violations(self, paths: Paths, weights: list[np.ndarray]) -> list[np.ndarray]:
        pairs = zip(self.compute_violations([path[None] for path in paths]), weights, strict=True)
        return [violation[0] * (weight > 0) for violation, weight in pairs]

    def _score_repairs(self, paths: Paths, weights: list[np.ndarray], batch: Paths) -> np.ndarray:
        pairs = zip(self.compute_violations(batch), weights, strict=True)
        costs = [violation * weight for violation, weight in pairs]
        costs += [CHANGE_COST * abs(new - old) for new, old in zip(batch, paths, strict=True)]
        return -np.sum([cost.sum((1, 2)) for cost in costs], axis=0)

    def maximise_score(self, paths: Paths, movable: list[int]) -> Paths:
        """Return `paths` after a stochastic ascent of `compute_scores` in the `movable` series."""
        idle_count = 0
        for _ in range(MAX_ASCENT_BATCH_COUNT if movable else 0):
            improved = self._improve_paths(paths, movable, [], self.compute_scores)
            paths, idle_count = (improved, 0) if improved else (paths, idle_count + 1)
            if idle_count == MAX_IDLE_BATCH_COUNT:
                break
        return paths

    def _improve_paths(
        self,
        paths: Paths,
        movable: list[int],
        violations: list[np.ndarray],
        compute_scores: Callable[[Paths], np.ndarray],
    ) -> Paths | None:
        """Return `paths` plus the best partial sum of a batch's moves, or None if none improves."""
        moves = [np.zeros((BATCH_SIZE, *path.shape), path.dtype) for path in paths]
        for row in range(1, BATCH_SIZE):  # row 0 scores the current paths
            self._draw_move(paths, movable, violations, [move[row] for move in moves])
        scores = compute_scores([path + move for path, move in zip(paths, moves, strict=True)])
        rows = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > scores[0])]
        if not rows.size:
            return None
        sums = [path + move[rows].cumsum(0) for path, move in zip(paths, moves, strict=True)]
        best = np.argmax(compute_scores(sums))
        return [candidates[best] for candidates in sums]

    def _draw_move(
        self, paths: Paths, movable: list[int], violations: list[np.ndarray], move: Paths
    ) -> None:
        """Write to `move` a random change of `movable` series, with a sign and lag per series."""
        shape = paths[self._choose_item(movable)].shape
        indices = [index for index in movable if paths[index].shape == shape]
        change = self._draw_change(paths[self._choose_item(indices)], violations)
        signs = [self._choose_item([1, -1]) for _ in range(2)]
        lags = [
            self._choose_item([0, 0, 1, 1, -1]) * int(self._draw_log_uniform(1, shape[0]))
            for _ in range(2)
        ]
        kind = self._choose_item(["single", "pair", "cohort"])
        if kind == "cohort":  # the same individuals pass through successive compartments
            ordered = indices[:: self._choose_item([1, -1])][self.rng.integers(len(indices)) :]
            spacing = self._choose_item([1, 1, lags[1]])
            first_lag = self._choose_item([0, spacing])
            parts = [(index, signs[0], first_lag + k * spacing) for k, index in enumerate(ordered)]
        else:  # the second part of a pair can cancel the first, also in another column
            parts = [(self._choose_item(indices), signs[k], lags[k]) for k in range(len(signs))]
        for index, sign, lag in parts[:1] if kind == "single" else parts:
            _add_change(move[index], sign * change, lag)
            if kind == "pair" and shape[1] > 1:
                shift = self._choose_item([0, int(self.rng.integers(shape[1]))])
                change = np.roll(change, shift, 1)

    def _draw_change(self, path: np.ndarray, violations: list[np.ndarray]) -> np.ndarray:
        """Return a random change in a window of `path`, centred on one of `violations` if any."""
        length, width = path.shape
        time, column = self._choose_item(range(length)), self._choose_item(range(width))
        amounts = [
            path * self._draw_log_uniform(MIN_RELATIVE_CHANGE, 1),
            self._draw_log_uniform(1, 2 + 2 * abs(float(path[time, column]))),
        ]
        if violations:
            violation = self._choose_item(violations)
            row, entry = divmod(self._choose_item(np.flatnonzero(violation)), violation.shape[1])
            time = row * length // len(violation) if len(violation) > 1 else time
            column = entry if violation.shape[1] == width else column
            if violation.shape not in (path.shape, (length, 1)):
                violation = violation[row : row + 1, entry : entry + 1]
            deficits = _compute_deficits(violation)
            amounts += [*deficits, deficits[0] * self._draw_log_uniform(0.25, 4)]
            amounts.append(self._draw_log_uniform(1, MAX_UNGUIDED_CHANGE))
        else:
            padded = np.concatenate([path[:1], path, path[-1:]])
            amounts.append((padded[:-2] + padded[2:] - 2 * path) / 3)  # smooths the path
        radius = self._choose_item([0, int(self._draw_log_uniform(1, length)), length])
        is_changed = np.zeros(path.shape, bool)
        columns = self._choose_item([slice(column, column + 1), slice(None)])
        is_changed[max(time - radius, 0) : time + radius + 1, columns] = True
        return is_changed * self._choose_item(amounts)

    def _choose_item[Item](self, items: Sequence[Item] | np.ndarray) -> Item:
        return items[int(self.rng.random() * len(items))]

    def _draw_log_uniform(self, lower: float, upper: float) -> float:
        return lower * (upper / lower) ** self.rng.random()


def _compute_deficits(violation: np.ndarray) -> list[np.ndarray]:
    """Return the increments that remove `violation` if it bounds a series or a cumulative sum."""
    # A violation of exactly 1 is a strict inequality at equality, or has an unknown cause.
    distance = np.where(violation > 1, violation - 1, violation)
    return [distance, np.diff(np.maximum.accumulate(distance), axis=0, prepend=0)]


def _add_change(path: np.ndarray, change: np.ndarray, lag: int) -> None:
    """Add `change` to `path`, `lag` steps earlier. Out-of-range time indices are clipped."""
    change = change if path.dtype.kind == "f" else np.rint(change)
    times = np.arange(-lag, len(path) - lag).clip(0, len(path) - 1)
    np.add.at(path, times, change.astype(path.dtype))
