"""Trials of an emulator: proposals from its design points, tested on the true density."""

from typing import NamedTuple

import numpy as np

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.core.compiled import Matrix, Vector
from pymc_vb.core.local_moves import apply_local_moves
from pymc_vb.core.progress import Progress
from pymc_vb.core.state import SCRATCH_ROW, TARGET_ROW
from pymc_vb.surrogate.emulator import Emulator
from pymc_vb.surrogate.local_model import LocalModel

MAX_STEPS = 128  # in a trajectory on the emulator
PROPOSAL_MOVE_COUNT = 10  # trajectories in a proposal
_TUNING_MOVE_COUNT = 20  # trajectories that first adapt the step size
_TEMPERATURE_SCALE = 2.0  # c in T = 1 + c / sqrt(d), which reaches the extreme quantiles
_POINTS_PER_OUTLIER = 2  # design points for each outlier
_TEMPERED_CANDIDATES = 12  # tempered moves for each outlier
_NORMAL_CANDIDATES = 50  # draws of a widened normal for each outlier
_NORMAL_SCALE = 1.5  # factor by which the normal of the outlier candidates is widened
_UNDERPREDICTION = 1.5  # nats of true logp above the prediction that count as underprediction


class Trial(NamedTuple):
    """The `positions` of proposals then outliers, their true `logps`, and the tuned `step` size."""

    positions: Matrix
    logps: Vector
    step: float


def count_trial_evals(point_count: int) -> int:
    """Return the maximum evaluation count of a trial of `point_count` design points."""
    return point_count + -(-point_count // _POINTS_PER_OUTLIER)


def evaluate_logps(context: WarmupContext, positions: Matrix) -> Progress[Vector]:
    """Return the true log density at each of `positions`."""
    logps = np.empty(len(positions))
    for i, position in enumerate(positions):
        yield None
        logps[i] = context.state.set_position(SCRATCH_ROW, position)
    return logps


def propose_points(
    context: WarmupContext, emulator: Emulator, k: int, starts: Matrix, tempered_count: int = 0
) -> tuple[Matrix, float]:
    """Return proposals from `starts` in model `k` plus `tempered_count` more, and the step size."""
    surrogate = emulator.create_context(context)
    state, component = surrogate.state, emulator.create_component(surrogate, k)
    mixture = surrogate.create_mixture([component], max_steps=MAX_STEPS)
    adapter = surrogate.create_adapter(mixture)
    tempered_beta = 1 / (1 + _TEMPERATURE_SCALE / np.sqrt(context.dimension))

    def apply_moves(start: Vector, beta: float, n: int) -> Vector:
        state.set_position(TARGET_ROW, start)
        apply_local_moves(state, mixture, surrogate.empty_buffer, TARGET_ROW, beta, 0, 1, n)
        return state.position[TARGET_ROW].copy()

    for start in np.resize(starts, (_TUNING_MOVE_COUNT, context.dimension)):
        apply_moves(start, 1.0, 1)
        adapter.update()
    ends = [apply_moves(start, 1.0, PROPOSAL_MOVE_COUNT) for start in starts]
    for i in range(tempered_count):  # each point's tempered chain continues from its last state
        ends.append(apply_moves(ends[i], tempered_beta, 1))
    return np.array(ends), float(mixture.step[0])


def validate_local_model(
    context: WarmupContext, emulator: Emulator, k: int, starts: Matrix
) -> Progress[Trial]:
    """Return a `Trial` of model `k`: true densities at proposals from `starts` and at outliers.

    Outliers are the most distant candidates predicted above `min_logp`. They extend the bounding
    box to a run's extreme draws, and detect where the polynomial diverges.
    """
    model, n = emulator.models[k], len(starts)
    count = count_trial_evals(n) - n  # of outliers
    positions, step = propose_points(context, emulator, k, starts, _TEMPERED_CANDIDATES * count)
    draws = model.draw_normal(_NORMAL_CANDIDATES * count, context.rng, _NORMAL_SCALE)
    candidates = np.vstack([positions[n:], draws])
    logps, model_indices, _ = emulator.predict_logps(candidates)
    candidates = candidates[(logps > model.min_logp) & (model_indices == k)]
    outliers = candidates[np.argsort(model.compute_score(candidates))[:count]]
    positions = np.vstack([positions[:n], outliers])
    return Trial(positions, (yield from evaluate_logps(context, positions)), step)


def apply_trials(
    emulator: Emulator,
    k: int,
    rows: list[np.ndarray],
    trials: list[Trial],
    rng: np.random.Generator,
) -> LocalModel:
    """Return model `k` after a Metropolis test of the proposals of the design points in `rows`.

    Proposals outside the region of `k` are rejected, so that a low-mass model keeps its points.
    """
    model, chosen = emulator.models[k], np.concatenate(rows)
    design_points, logps = model.design_points[chosen], model.logps[chosen]
    positions = np.concatenate([trial.positions for trial in trials])
    true_logps = np.concatenate([trial.logps for trial in trials])
    pairs = zip(rows, trials, strict=True)
    is_proposal = np.concatenate([np.arange(trial.logps.size) < r.size for r, trial in pairs])
    predicted, model_indices, is_outside = emulator.predict_logps(positions)
    errors = true_logps - predicted
    old_errors = logps - emulator.predict_logps(design_points).logps
    probability = np.exp(np.minimum(errors[is_proposal] - old_errors, 0))
    probability *= (positions[is_proposal] != design_points).any(1)
    is_accepted = (rng.random(probability.size) < probability) & (model_indices[is_proposal] == k)
    design_points[is_accepted] = positions[is_proposal][is_accepted]
    logps[is_accepted] = true_logps[is_proposal][is_accepted]

    model = model.replace_design_points(design_points, logps)
    model.step, model.age = float(np.mean([trial.step for trial in trials])), model.age + 1
    model.rejection_rate = 1 - probability.mean()
    model.outside_rate = (probability * is_outside[is_proposal]).mean()
    model.underprediction_rate = np.mean(errors[is_proposal] > _UNDERPREDICTION)
    return model
