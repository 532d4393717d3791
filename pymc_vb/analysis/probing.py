"""Evidence against variance bounding, from starting a kernel beyond the sampled range.

By Cheeger's inequality a reversible kernel has a gap only if every set has an exit rate bounded
away from zero. A move exits a tail if it changes the log density by about 1 nat. So the
*flow* from a point is the mean of min(1, Δ²), where Δ is the change that the move of one
coordinate makes. The flow tends to 0 both where a kernel rejects and where it only diffuses.
"""

from collections.abc import Iterable, Iterator
from itertools import cycle, islice, repeat
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import xarray as xr
from pymc.exceptions import SamplingError
from pymc.step_methods.compound import CompoundStep

from pymc_vb.analysis.retuning import copy_tuned_step, read_last_stats, read_positions, read_steps
from pymc_vb.density.density import Density
from pymc_vb.density.layout import Block, Point
from pymc_vb.density.variables import find_circular_variables
from pymc_vb.diagnostics.signs import Sign

#: Probe positions, as multiples of the distance from the median to the furthest draw.
DISTANCE_FACTORS = (1.25, 1.5, 2, 3, 4, 8, 16, 64, 256, 1024)
MIN_FLOW_RATIO = 0.01  # of the flow in the bulk, below which a probe fails
MAX_COORDINATES = 20  # to bound the cost
_TARGET_FLOW = 5.0  # cumulative flow at which an estimate terminates
_MAX_BULK_ATTEMPTS = 500  # transitions, to bound the cost
_MAX_LOGP_DROP = 1e6  # nats, beyond which rounding error could cause a false failure
_MAX_TRANSFORMED_VALUE = 25.0  # beyond this, a transform's inverse rounds to its bound
_MAX_COST_RATIO = 100  # of a probe's evaluations per transition to the bulk's
_EVALUATION_STATS = ("n_evals", "tree_size", "nstep_out")

REJECTION_REMEDY = (
    "Mix a random walk into the proposal with vb.UMIDMetropolis, truncate a gradient's drift as "
    "vb.Langevin does, or reparameterise so that the tail is not so steep."
)
DIFFUSION_REMEDY = (
    "Use a proposal whose tails are as heavy as the posterior's, or one whose steps grow with "
    "distance, or reparameterise so that the tail is lighter."
)


class ProbeResult(NamedTuple):
    """The `signs` found, one per kind, and the fully probed `passed_names` if `signs` is empty."""

    signs: list[Sign]
    passed_names: set[str]


class Flow(NamedTuple):
    """Means per transition: flow (`rate`), move indicator (`moved`) and evaluations (`evals`)."""

    rate: float
    moved: float
    evals: float


def probe_step(
    data: Any, step: Any, model: pm.Model | None, variables: Iterable[Any]
) -> ProbeResult:
    """Return the result of probing `step`, tuned as in `data`, in the tails of `variables`."""
    steps, model = read_steps(step, model)
    if not (isinstance(data, xr.DataTree) and {"posterior", "sample_stats"} <= set(data.children)):
        raise ValueError(
            "Probing a step needs the groups 'posterior' and 'sample_stats', which hold its "
            "tuning. Pass the whole result of pm.sample."
        )
    density, rng = Density(model, model.value_vars, gradient=False), np.random.default_rng(0)
    positions = rng.permutation(read_positions(data["posterior"].to_dataset(), density))
    empty_point = dict.fromkeys((value.name for value in model.value_vars), np.empty(0))
    points = [density.layout.update_point(empty_point, position) for position in positions]
    if not points:
        return ProbeResult([], set())
    stats = read_last_stats(data["sample_stats"].to_dataset(), steps)
    pairs = zip(steps, stats, strict=True)
    kernel = CompoundStep([copy_tuned_step(*pair, points, model, rng) for pair in pairs])
    prober = _Prober(kernel, density, points)
    signs: dict[str, Sign] = {}
    with np.errstate(all="ignore"):
        coordinates = prober.rank_coordinates(set(variables))
        for block, column in coordinates[:MAX_COORDINATES]:
            for sign in prober.probe_coordinate(block, column):
                signs.setdefault(sign.name, sign)
    probed, skipped = (
        {prober.rvs[block.name].name for block, _ in part}
        for part in (coordinates[:MAX_COORDINATES], coordinates[MAX_COORDINATES:])
    )
    return ProbeResult(list(signs.values()), set() if signs else probed - skipped)


class _Prober:
    def __init__(self, kernel: CompoundStep, density: Density, points: list[Point]) -> None:
        self.kernel, self.density, self.points, model = kernel, density, points, density.model
        self.positions = np.array([self.density.layout.flatten_point(point) for point in points])
        non_circular = set(kernel.vars) - set(find_circular_variables(model, kernel.vars))
        self.rvs = {value.name: model.values_to_rvs[value] for value in non_circular}
        self.transforms = {name: model.rvs_to_transforms[rv] for name, rv in self.rvs.items()}

    def rank_coordinates(self, variables: set[Any]) -> list[tuple[Block, int]]:
        """Return the non-circular coordinates of `variables`, the heaviest-tailed first."""
        offsets = np.abs(self.positions - np.median(self.positions, axis=0))
        tail_ratios = offsets.max(0) / offsets.mean(0)
        candidates = [
            (block, column)
            for block in self.density.layout.blocks
            if block.name in self.rvs and self.rvs[block.name].name in variables
            for column in range(block.index_slice.start, block.index_slice.stop)
            if tail_ratios[column] > 0
        ]
        return sorted(candidates, key=lambda entry: -tail_ratios[entry[1]])

    def probe_coordinate(self, block: Block, column: int) -> Iterator[Sign]:
        """Yield a sign for each tail of `column` in which two consecutive probes fail."""
        bulk = self._estimate_flow(islice(cycle(self.points), _MAX_BULK_ATTEMPTS), column)
        if bulk.rate == 0:  # already reported as a frozen parameter
            return
        min_flow = MIN_FLOW_RATIO * bulk.rate
        for side in (1, -1):
            first_failure = None
            for point, logp_drop in self._generate_tail_points(block, column, side):
                attempts = min(int(_TARGET_FLOW / min_flow), 20 * _MAX_BULK_ATTEMPTS)
                flow = self._estimate_flow(repeat(point, attempts), column, attempts * bulk.evals)
                if flow.rate >= min_flow:
                    first_failure = None
                elif first_failure is None:
                    first_failure = point, logp_drop
                else:
                    is_rejecting = flow.moved < 0.1 * bulk.moved
                    yield self._build_sign(block, column, *first_failure, is_rejecting)
                    break
                if first_failure is None and flow.evals > _MAX_COST_RATIO * bulk.evals:
                    break

    def _generate_tail_points(
        self, block: Block, column: int, side: int
    ) -> Iterator[tuple[Point, float]]:
        """Yield points beyond the extreme draw on `side` of `column`, with their logp decreases."""
        values = self.positions[:, column]
        row, median = np.argmax(side * values), np.median(values)
        position = self.positions[row].copy()
        reference_logp = self.density.compute_logp(position)
        distance = max(abs(values[row] - median), values.std())
        for distance_factor in DISTANCE_FACTORS:
            position[column] = median + side * distance_factor * distance
            if block.dtype.kind != "f":
                position[column] = side * np.ceil(side * position[column])
            logp_drop = reference_logp - self.density.compute_logp(position)
            is_extreme = abs(position[column]) > _MAX_TRANSFORMED_VALUE
            is_saturated = self.transforms[block.name] and is_extreme
            if is_saturated or not -np.inf < logp_drop < _MAX_LOGP_DROP:
                return
            yield self.density.layout.update_point(self.points[row], position), logp_drop

    def _estimate_flow(
        self, starts: Iterable[Point], column: int, max_evals: float = np.inf
    ) -> Flow:
        """Return the mean flow of `column` from `starts`, up to `_TARGET_FLOW` or `max_evals`."""
        flow = moved = evals = 0.0
        for attempts, start in enumerate(starts, 1):
            position = self.density.layout.flatten_point(start)
            try:
                end, stats = self.kernel.step(start)
            except SamplingError:  # NUTS raises if the initial gradient overflows
                end, stats = start, []
            evals += 1 + sum(each.get(name, 0) for each in stats for name in _EVALUATION_STATS)
            if (value := self.density.layout.flatten_point(end)[column]) != position[column]:
                before, position[column] = self.density.compute_logp(position), value
                flow += np.fmin((self.density.compute_logp(position) - before) ** 2, 1.0)
                moved += 1
            if flow >= _TARGET_FLOW or (evals > max_evals and attempts >= 20):
                break
        return Flow(flow / attempts, moved / attempts, evals / attempts)

    def _build_sign(
        self, block: Block, column: int, point: Point, logp_drop: float, is_rejecting: bool
    ) -> Sign:
        index = np.unravel_index(column - block.index_slice.start, block.shape)
        label = f"{block.name}[{', '.join(map(str, index))}]" if index else block.name
        prefix = (
            f"From {label} = {point[block.name][index]:.3g} outwards, where the log density is "
            f"{logp_drop:.3g} below that of the furthest draw, "
        )
        if is_rejecting:
            reason = prefix + "the step almost never moves it."
            return Sign("sticks_far_out", label, reason, REJECTION_REMEDY)
        reason = prefix + "the step's moves are too short to return at a rate bounded away from 0."
        return Sign("diffuses_far_out", label, reason, DIFFUSION_REMEDY)
