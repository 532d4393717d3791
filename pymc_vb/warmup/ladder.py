"""Building the ladder, and spacing its rungs for equal rejection (Syed et al., 2022)."""

from dataclasses import replace

import numpy as np
from scipy import special

from pymc_vb.adaptation.context import MAX_STEPS, WarmupContext
from pymc_vb.adaptation.histograms import fit_histograms
from pymc_vb.adaptation.step_size import GAIN
from pymc_vb.core.compiled import Vector
from pymc_vb.core.components import Component
from pymc_vb.core.metric import Metric
from pymc_vb.core.progress import Progress, Stage, StageStart
from pymc_vb.core.schedule import Schedule
from pymc_vb.core.state import TARGET_ROW
from pymc_vb.core.tempering import Ladder
from pymc_vb.search.result import ModeSearchResult

_ROUND_LENGTHS = (16, 16, 32, 64, 128)  # transitions between respacings of the rungs
_MIN_ROUND_LENGTH = 4  # transitions
_EARLY_ROUNDS = 2  # before equilibrium, in which the ladder cannot shrink
_INITIAL_RUNGS = {"modes": (4, 1), "broad": (10, 4), "flat": (10, 4)}  # count, spacing exponent
_RUNGS_PER_BARRIER = 2  # which Syed et al. find to maximise round trips
_MAX_REJECTION = 0.995  # keeps every gap finite
_MIN_GAP = 1e-3  # keeps every gap positive
_OFFSET_DIVISOR = 3  # β is interpolated in log(β + smallest positive β / this)
_UNIFORM_FRACTION = 0.1  # of the weight, uniform over the modes, in case a mass is misestimated
_HIGH_UNIFORM_FRACTION = 0.3  # for a reference, or if other steps change the masses
_JUMPS_PER_TRANSITION = 2  # one evaluation each; half use the wrong sign of the map
_BROAD_SCALE = 1.1  # width of the broad reference, relative to the candidates
_TEMPERED_STEP = 0.5  # initial step size of a tempered rung
_TEMPERED_PATH = 2.0  # path length of a tempered rung
_TEMPERED_REFINEMENTS = 2  # of a tempered rung; limited, since its metric is approximate


def get_weighted_components(
    result: ModeSearchResult, uniform_fraction: float = _UNIFORM_FRACTION
) -> list[Component]:
    """Return the components of `result`, weighted by mass mixed with `uniform_fraction` uniform."""
    weights = (1 - uniform_fraction) * result.weights + uniform_fraction / len(result.modes)
    return [replace(m.component, weight=w) for m, w in zip(result.modes, weights, strict=True)]


def build_jump_schedule(
    context: WarmupContext,
    components: list[Component],
    jumps: int = _JUMPS_PER_TRANSITION,
    max_steps: int = MAX_STEPS,
) -> Schedule:
    """Return a schedule of local moves at T = 1, with `jumps` if `components` has two or more."""
    return Schedule(
        context.create_mixture(components, max_steps=max_steps),
        Ladder(np.ones(1), [range(len(components))], jumps),
        context.empty_buffer,
    )


class TemperingPath:
    """The densities reference^(1 − β) · posterior^β, and the components that sample each.

    The reference is the mixture of the modes' components ("modes"), one component that covers every
    candidate of the search ("broad"), or "flat".
    """

    def __init__(self, context: WarmupContext, result: ModeSearchResult, reference: str) -> None:
        self.context, self.reference = context, reference
        is_high = reference == "modes" or context.is_conditioned
        fraction = _HIGH_UNIFORM_FRACTION if is_high else _UNIFORM_FRACTION
        self.modes = get_weighted_components(result, fraction)
        weights = np.array([component.weight for component in self.modes])
        self._curvature = weights @ [
            component.metric.conditional_sd**-2 * component.frequency**2 for component in self.modes
        ]
        d, draws = context.dimension, np.concatenate([mode.draws for mode in result.modes])
        within = weights @ [mode.sd**2 for mode in result.modes]
        spread = _BROAD_SCALE * np.sqrt(result.candidate_positions[:, :d].var(0) + within)
        values = np.concatenate([draws, result.candidate_positions])[:, d:]
        self.broad = Component(
            result.candidate_positions[:, :d].mean(0),
            Metric(spread),
            fit_histograms(values, context.state),
        )
        self._steps = np.array([[0.0, 1.0], [_TEMPERED_STEP, _TEMPERED_STEP]])  # rows: β, step size

    def build_rung_component(self, beta: float) -> Component:
        """Return a diagonal component with the curvature of the tempered density at `beta`."""
        precision = 0 if self.reference == "flat" else (1 - beta) / self.broad.metric.scale**2
        metric = Metric(1 / np.sqrt(beta * self._curvature + precision))
        step = float(np.interp(beta, *self._steps))
        anchor = 0 if self.reference == "broad" else None
        return replace(
            self.broad,
            metric=metric,
            step=step,
            path=_TEMPERED_PATH,
            gain=GAIN / 2,
            refinements=_TEMPERED_REFINEMENTS,
            anchor=anchor,
        )

    def build_schedule(self, beta: Vector) -> Schedule:
        """Return a replica exchange schedule at the inverse temperatures `beta`."""
        context, n = self.context, len(self.modes)
        if self.reference == "modes":  # similar rungs can share the modes' tuning
            components = [replace(component, gain=0.0) for component in self.modes]
            return Schedule(
                context.create_mixture(components, n),
                Ladder(beta, [range(n)] * beta.size),
                context.empty_buffer,
            )
        references = [self.broad] * (self.reference == "broad")
        components = [*references, *self.modes, *map(self.build_rung_component, beta[1:])]
        start, stop = len(references), len(references) + n
        rungs = [range(start, stop), *(range(k, k + 1) for k in range(stop, len(components)))]
        ladder = Ladder(beta, rungs, jumps=int(self.reference != "flat"))
        return Schedule(context.create_mixture(components, start), ladder, context.empty_buffer)

    def store_step_sizes(self, schedule: Schedule) -> None:
        """Store the step sizes that `schedule` has adapted."""
        tempered = np.flatnonzero(schedule.ladder.beta > 0)[:0:-1]
        if self.reference != "modes" and tempered.size:
            self._steps = np.array(
                [schedule.ladder.beta, schedule.mixture.step[schedule.ladder.first]]
            )[:, tempered]


def tune_ladder(path: TemperingPath, max_temperature: float) -> Progress[Schedule]:
    """Return a schedule on `path` with adapted rungs from T = 1 to `max_temperature`."""
    context, settings = path.context, path.context.settings
    state = context.state
    beta = settings.beta
    if beta is None:
        n, power = _INITIAL_RUNGS[path.reference]
        grid = np.linspace(1, 0, settings.rung_count or n)
        beta = max_temperature ** (grid - 1) if max_temperature < np.inf else grid**power
    for r in range(1, beta.size):
        state.set_position(TARGET_ROW + r, state.position[TARGET_ROW])

    lengths = np.maximum(np.multiply(_ROUND_LENGTHS, context.effort).astype(int), _MIN_ROUND_LENGTH)
    yield StageStart(Stage.LADDER, lengths.sum())
    for index, length in enumerate(lengths):
        schedule, context.replica_count = path.build_schedule(beta), beta.size
        adapter = context.create_adapter(schedule.mixture)
        for _ in range(length):
            schedule.apply_transitions(state)
            adapter.update()
            yield None
        path.store_step_sizes(schedule)
        if settings.beta is None:
            spaced = _respace_rungs(
                schedule.ladder, settings.rung_count, settings.max_rung_count, index < _EARLY_ROUNDS
            )
            nearest = np.abs(beta - spaced[:, None]).argmin(1)
            for rows in (state.position, state.gradient, state.logp, state.order):
                rows[TARGET_ROW : TARGET_ROW + spaced.size] = rows[TARGET_ROW + nearest]
            beta = spaced
            logps = state.logp[TARGET_ROW : TARGET_ROW + beta.size]
            for r in np.flatnonzero(logps == -np.inf).tolist():
                state.set_position(TARGET_ROW + r, state.position[TARGET_ROW])
    tuned, context.replica_count = path.build_schedule(beta), beta.size
    if context.is_conditioned:
        # A tempered transition's log ratio has a variance of about 2πΛ² / (steps per direction).
        steps = 2 * np.pi * _compute_rejection_rates(schedule.ladder).sum() ** 2
        tuned.subdivisions = int(steps / (beta.size - 1)) + 1
    return tuned


def _compute_rejection_rates(ladder: Ladder) -> Vector:
    return 1 - ladder.swaps / np.maximum(ladder.attempts, 1)


def _respace_rungs(
    ladder: Ladder, rung_count: int | None, max_count: int, is_early: bool
) -> Vector:
    """Return inverse temperatures that divide the communication barrier of `ladder` equally."""
    # Convert `rates`, which saturate near 1, to barrier lengths, assuming normal log ratios.
    rates = np.minimum(_compute_rejection_rates(ladder), _MAX_REJECTION)
    gaps = 2 / np.sqrt(np.pi) * special.erfinv(rates)
    barrier = np.cumsum([0, *(gaps + _MIN_GAP)])
    required = np.ceil(_RUNGS_PER_BARRIER * barrier[-1]) + 1
    n = rung_count or int(np.clip(required, ladder.beta.size if is_early else 2, max_count))
    offset = ladder.beta[-2] / _OFFSET_DIVISOR if ladder.beta[-1] == 0 else 0.0
    levels = np.interp(np.linspace(0, barrier[-1], n), barrier, np.log(ladder.beta + offset))
    beta = np.exp(levels) - offset
    beta[[0, -1]] = ladder.beta[[0, -1]]
    return beta
