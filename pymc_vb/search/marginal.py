"""Local searches in a latent field model, where the joint maximum does not indicate the mass.

Each search has two stages. The first maximises the joint density, with the `changes_volume`
hyperparameters fixed. The second varies these hyperparameters on the Laplace marginal density: a
point joins the nearest higher point if no barrier separates them, and is otherwise maximised, as in
the hill-valley clustering of Maree et al. (2018).
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.core.compiled import Matrix, Vector
from pymc_vb.core.config import SamplerConfig
from pymc_vb.core.metric import Metric
from pymc_vb.core.state import SEARCH_ROW
from pymc_vb.search.assignment import LANGEVIN_UNCERTAINTY, NEGLIGIBLE_INDEX, Start
from pymc_vb.search.discarded import DiscardedRun
from pymc_vb.search.local_search import LocalSearch
from pymc_vb.search.mode import Mode
from pymc_vb.search.mode_set import NEGLIGIBLE_NATS, ModeSet
from pymc_vb.search.starts import StartGenerator
from pymc_vb.transforms.latent_field.laplace import LaplacePoint, compute_tolerance
from pymc_vb.transforms.latent_field.transform import LatentFieldTransform

_JOINT_TOLERANCE = 0.02  # nats of remaining gain in the first stage
_LOCATION_TOLERANCE = 0.5  # nats of remaining gain, when the first stage is repeated
_LOCATION_ITERATION_COUNT = 12  # of L-BFGS, when the first stage is repeated
_SAME_MAXIMUM_NATS = 2.0  # quadratic distance between two estimates of one maximum
_FIXED_SCALE = 1e-9  # factor on the scale of a coordinate that the optimiser must not move
_MAX_RETREAT_COUNT = 5  # halvings of the distance from the centre, where Newton's method fails
_MAX_TEST_COUNT = 3  # barrier tests on a segment, one per prior standard deviation of its length
_ERROR_FACTOR = 2.0  # multiplies the central maximum's Laplace error, to bound the other errors
_WEIGHT_FACTOR = 4.0  # on a log importance weight; Cauchy tails have 3.4 times that error
_MIN_Z_SCORE = 3.0  # of a mean log weight, beyond one nat, for it to exceed the centre's
_DRAW_COUNT = 6  # from a new maximum's approximation, as the draws of its candidate

#: The second stage's points from one result of the first, each with the index of its mode.
type _Branch = list[tuple[LaplacePoint, int]]


def get_field_transform(config: SamplerConfig) -> LatentFieldTransform | None:
    """Return the transport map of `config`, if it has one."""
    return next((t for t in config.transforms if isinstance(t, LatentFieldTransform)), None)


class MarginalAssigner:
    """Assigns starts to the modes in `known`, and adds new candidates to it."""

    #: Always empty, since the marginal density discards no candidate on a short run's estimate.
    discarded: Sequence[DiscardedRun] = ()

    def __init__(
        self, context: WarmupContext, known: ModeSet, transform: LatentFieldTransform
    ) -> None:
        self.context, self.known, self._base = context, known, context.clone_context()
        marginal = transform.marginal.bind_density(self._evaluate_density, context.rng)
        self._marginal, self._field = marginal, marginal.field
        self._centre, covariance = marginal.centres[0]
        indices, sd = self._field.hyper_indices, np.sqrt(np.diag(covariance))
        width = StartGenerator(context.prior, context.dimension, 0).width
        self._widths = np.maximum(width[indices], _MAX_TEST_COUNT * sd)
        component, self._scale = known.dominant.component, np.ones(context.dimension)
        self._scale[indices] = component.metric.conditional_sd[indices]
        scale = self._scale.copy()
        scale[indices[marginal.changes_volume]] *= _FIXED_SCALE
        self._search = LocalSearch(context, replace(component, metric=Metric(scale)), np.inf)
        # Calibrate the error of Laplace's approximation against the fitted modes' log masses.
        estimate = self._centre.estimate_log_mass(covariance)
        errors = [abs(m.log_mass - estimate) + m.uncertainty for m in known.modes if m.is_fitted]
        self._uncertainty = LANGEVIN_UNCERTAINTY + _ERROR_FACTOR * min(errors)
        k = self._assign_maximum(self._centre, covariance)
        self._main_branch: _Branch = [(self._centre, k), (marginal.maximum, k)]
        self._joint_maxima: list[tuple[Vector, _Branch]] = []
        self._central_weights = marginal.draw_log_weights(self._centre, _DRAW_COUNT)
        self._uncertain_points: _Branch = []

    def _evaluate_density(self, position: Vector) -> tuple[float, Vector]:
        self.context.add_eval_count(1)
        return self._base.evaluate_density(position)

    def assign_start(self, start: Start) -> int | None:
        """Return the index of the mode that `start` leads to, or None if it cannot be assigned."""
        marginal, position = self._marginal, self.context.state.to_model(start.position)
        if not (branch := self._find_branch(position)):
            return None
        (root, root_index), values = branch[0], position[self._field.hyper_indices]
        varied = np.flatnonzero(marginal.changes_volume)
        if root_index == NEGLIGIBLE_INDEX or not varied.size:
            return root_index
        # Also vary one random coordinate alone, since gains in the others can mask its barrier.
        if varied.size > 1:
            is_moved = np.arange(values.size) == self.context.rng.choice(varied)
            if point := self._approximate_field(np.where(is_moved, values, root.values), branch):
                self._assign_point(point, branch)
        moved = np.where(marginal.changes_volume, values, root.values)
        if not (point := self._approximate_field(self._maximise_locations(root, moved), branch)):
            return None
        if not self._can_hide_mode(point):
            return self._assign_point(point, branch)
        # An ascent could miss that mode, so the point becomes a candidate, which a fit samples.
        if (k := self._link_point(point, self._uncertain_points)) is None:
            k = self._assign_maximum(point, marginal.centres[0][1])
        self._uncertain_points.append((point, k))
        return k

    def _can_hide_mode(self, point: LaplacePoint) -> bool:
        """Return whether Laplace's error at `point` is large enough to remove a relevant maximum.

        That error is significantly above the centre's where a non-normal prior dominates the data.
        """
        log_weights = self._marginal.draw_log_weights(point, _DRAW_COUNT)
        differences = log_weights - self._central_weights
        if not np.isfinite(differences).all():
            return False
        excess, deficit = differences.mean(), self._centre.log_marginal - point.log_marginal
        is_significant = excess > _MIN_Z_SCORE * differences.std(ddof=1) / _DRAW_COUNT**0.5 + 1
        return bool(is_significant and _WEIGHT_FACTOR * excess + NEGLIGIBLE_NATS > deficit)

    def _maximise_locations(self, root: LaplacePoint, values: Vector) -> Vector:
        """Return `values` with the first stage's coordinates maximised again, from `root`.

        At a smaller field scale these coordinates fit a trend or cycle, and may reach another mode.
        """
        field, state, search = self._field, self.context.state, self._search
        if self._marginal.changes_volume.all():
            return values
        position = self._marginal.build_position(root, root.path)
        position[field.hyper_indices] = values
        start = state.from_model(position)
        start[field.indices] = 0  # the conditional mode
        if not search.set_position(start):
            return values
        search.find_maximum(_LOCATION_TOLERANCE, _LOCATION_ITERATION_COUNT)
        return state.to_model(search.position)[field.hyper_indices]

    def _find_branch(self, position: Vector) -> _Branch:
        """Run the first stage from the model's `position`, and return its maximum's branch."""
        marginal, field, state = self._marginal, self._field, self.context.state
        start, is_fixed = position.copy(), marginal.changes_volume
        start[field.hyper_indices[is_fixed]] = self._centre.values[is_fixed]
        if not self._search.set_position(state.from_model(start)):
            return []
        self._search.find_maximum(_JOINT_TOLERANCE)
        maximum = self._search.position
        for other, branch in self._joint_maxima:
            if (((maximum - other) / self._scale) ** 2).sum() < 2 * _SAME_MAXIMUM_NATS:
                return branch
        position = state.to_model(maximum)
        values, reference = position[field.hyper_indices], self._centre.log_marginal
        continued = marginal.approximate_field(values, self._centre.path, reference)
        if not (
            point := marginal.approximate_field(values, field.compute_path(position), reference)
        ):
            return []
        offset = point.path - (continued or self._centre).path
        distance = offset @ marginal.factor.multiply_vector(offset) / 2
        is_continued = (
            distance
            < _SAME_MAXIMUM_NATS * compute_tolerance(reference - point.log_marginal)
            + _SAME_MAXIMUM_NATS
        )
        if is_continued and self._link_point(point, self._main_branch[:2]) is not None:
            branch = self._main_branch
        elif (k := self._assign_draws(*self._draw_points(point))) is not None:
            branch = [(point, k)]  # reachable from mode `k` by local moves
        else:
            self._assign_point(point, branch := [])
        self._joint_maxima.append((maximum, branch))
        return branch

    def _approximate_field(self, values: Vector, branch: _Branch) -> LaplacePoint | None:
        """Return the approximation at `values` or, if that fails, at values nearer `branch`."""
        nearest = min(branch, key=lambda entry: self._measure_distance(entry[0], values))[0]
        for _ in range(_MAX_RETREAT_COUNT):
            point = self._marginal.approximate_field(
                values, nearest.path, self._centre.log_marginal
            )
            if point:
                return point
            values = (values + nearest.values) / 2
        return None

    def _assign_point(self, start: LaplacePoint, branch: _Branch) -> int | None:
        """Ascend from `start`, append the iterates to `branch`, and return a mode index or None."""
        iterates, k = [], None
        for point, covariance in self._marginal.iterate_ascent(start):
            iterates.append(point)
            if (k := self._link_point(point, branch)) is None and covariance is not None:
                k = self._assign_maximum(point, covariance)
            if k is not None:
                branch += [(visited, k) for visited in iterates]
                break
        return k

    def _measure_distance(self, point: LaplacePoint, values: Vector) -> float:
        return float(np.linalg.norm((point.values - values) / self._widths))

    def _compute_lower_bound(self, point: LaplacePoint) -> float:
        """Return the log marginal density of `point`, minus its tolerance."""
        deficit = self._centre.log_marginal - point.log_marginal
        return point.log_marginal - compute_tolerance(deficit)

    def _link_point(self, point: LaplacePoint, branch: _Branch) -> int | None:
        """Return the mode index of the nearest `branch` entry above `point`; None at a barrier."""
        better = [
            entry for entry in branch if entry[0].log_marginal > self._compute_lower_bound(point)
        ]
        if not better:
            return None
        end, k = min(better, key=lambda entry: self._measure_distance(entry[0], point.values))
        count = int(np.clip(self._measure_distance(end, point.values), 1, _MAX_TEST_COUNT))
        for remaining in range(count + 1, 1, -1):
            values = point.values + (end.values - point.values) / remaining
            path = point.path + (end.path - point.path) / remaining
            threshold = min(self._compute_lower_bound(point), self._compute_lower_bound(end))
            moved = self._marginal.approximate_field(values, path, self._centre.log_marginal)
            if moved is None or moved.log_marginal < threshold:
                return None
            point = moved
        return k

    def _draw_points(self, point: LaplacePoint) -> tuple[Matrix, Vector]:
        """Return draws near `point`, in the sampler's coordinates, and their log densities."""
        state, drawn = self.context.state, self._marginal.draw_positions(point, _DRAW_COUNT)
        # The approximation may extend beyond the support.
        is_outside = [self._evaluate_density(position)[0] == -np.inf for position in drawn]
        drawn[is_outside] = self._marginal.build_position(point, point.path)
        draws = np.array([state.from_model(position) for position in drawn])
        return draws, np.array([state.set_position(SEARCH_ROW, draw) for draw in draws])

    def _assign_draws(self, draws: Matrix, logps: Vector) -> int | None:
        indices = (
            self.known.assign_point(self.context, *x) for x in zip(draws, logps, strict=True)
        )
        return next((k for k in indices if k is not None), None)

    def _assign_maximum(self, point: LaplacePoint, covariance: Matrix) -> int:
        """Return the index of the mode or new candidate at `point`, or NEGLIGIBLE_INDEX."""
        context, best = self.context, self.known.dominant
        log_mass = point.estimate_log_mass(covariance)
        # The error depends on the hyperparameters, since the data make the field more normal.
        log_weights = self._marginal.draw_log_weights(point, _DRAW_COUNT)
        uncertainty = self._uncertainty + _WEIGHT_FACTOR * float(log_weights.max(initial=0))
        if log_mass + uncertainty < self.known.get_min_log_mass():
            return NEGLIGIBLE_INDEX
        draws, logps = self._draw_points(point)
        if (k := self._assign_draws(draws, logps)) is not None:
            return k
        scale = np.where(np.ptp(draws, axis=0) > 0, draws.std(0), best.sd)
        scale[self._field.hyper_indices] = np.diag(np.linalg.inv(covariance)) ** -0.5
        component = replace(best.component, centre=draws.mean(0), metric=Metric(scale), reversals=0)
        component = context.apply_user_settings(component)
        candidate = Mode(component, draws, logps, log_mass, uncertainty)
        candidate.measure_extent(context)
        return self.known.add_mode(candidate)
