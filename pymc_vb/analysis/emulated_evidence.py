"""The evidence of an expensive density, from a run's recorded log densities and an emulator.

Let q be a mixture of normals, and f = 1 / (1 + c q / π) for any constant c. Then the integral of
π is c E_q[f] / E_π[1 - f] (Bennett, 1976). The run's draws give the second mean. An emulator gives
the first from up to 10⁶ draws of q, and evaluations at a weighted subsample correct its bias. Since
f is at most 1, no region that the emulator overpredicts can dominate the mean.
"""

import numpy as np
import xarray as xr
from scipy import special

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.core.compiled import Matrix, Vector
from pymc_vb.core.progress import run_to_completion
from pymc_vb.density.density import Density
from pymc_vb.density.unconstrain import SAMPLE_DIM, unconstrain_draws
from pymc_vb.parallel.tasks import SerialExecutor, TaskRunner
from pymc_vb.search.masses import compute_jackknife
from pymc_vb.surrogate.design_points import evaluate_logps
from pymc_vb.surrogate.model_set import LocalModelSet
from pymc_vb.warmup.emulated import find_emulation_incompatibility

_MIN_DRAW_COUNT = 100  # minimum draws for fitting an emulator
_MAX_DRAW_COUNT = 4000  # draws; a longer run is thinned
_CHECK_COUNT = 3  # draws whose recorded log density is verified
_LOGP_TOLERANCE = 1e-3  # nats, between a recorded and a recomputed log density
_BATCH_SIZE = 50_000  # draws of q
_MAX_BATCH_COUNT = 20  # limits the emulator's cost
_RESAMPLE_SIZE = 1600  # draws kept from each batch
_INITIAL_EVAL_COUNT = 200  # doubled until the standard error meets its target
_LOGP_OFFSET = 0.5  # nats by which resampling favours underpredicted points
_MAX_STANDARD_ERROR = 0.15  # nats; a larger error selects the ladder estimate


def estimate_emulated_evidence(
    context: WarmupContext, density: Density, draws: xr.Dataset, stats: xr.Dataset, target_se: float
) -> tuple[float, float, Matrix] | None:
    """Return the log integral, its standard error and the positions of `draws`; None on failure."""
    recorded = next((stats[name] for name in ("lp", "model_logp") if name in stats), None)
    total = draws.sizes[SAMPLE_DIM]
    can_emulate = context.target.calls_python and not find_emulation_incompatibility(context)
    if not can_emulate or recorded is None or recorded.ndim > 1 or total < _MIN_DRAW_COUNT:
        return None
    chosen = np.linspace(0, total - 1, min(total, _MAX_DRAW_COUNT)).astype(int)
    positions = unconstrain_draws(density, draws.isel({SAMPLE_DIM: chosen}))
    logps = recorded.values[chosen]
    checked = slice(None, None, 1 + chosen.size // _CHECK_COUNT)
    current_logps = run_to_completion(evaluate_logps(context, positions[checked]))
    is_consistent = np.allclose(current_logps, logps[checked], 0, _LOGP_TOLERANCE)
    if not (np.isfinite(positions).all() and is_consistent):
        return None

    # A normal density overfits its training draws, so half of the draws are held out.
    labels = stats["mode"].values[chosen] if "mode" in stats else np.zeros(chosen.size)
    is_training = np.arange(chosen.size) < chosen.size // 2
    model_set = LocalModelSet(context.dimension)
    tasks = TaskRunner(context, SerialExecutor(), context.draw_entropy())
    training = positions[is_training], logps[is_training], labels[is_training]
    run_to_completion(model_set.fit_to_draws(context, tasks, *training))
    if not model_set.models:
        return None
    ratios = logps[~is_training] - _compute_mixture_logp(model_set, positions[~is_training])
    log_c = float(np.median(ratios))
    posterior_term, posterior_se = compute_jackknife(
        lambda rows: np.log(special.expit(log_c - rows).mean()), ratios
    )
    mixture_term, mixture_se = _estimate_log_mean(context, model_set, log_c, target_se)
    se = float(np.hypot(posterior_se, mixture_se))
    log_integral = log_c + mixture_term - posterior_term
    return (log_integral, se, positions) if se < _MAX_STANDARD_ERROR else None


def _compute_mixture_logp(model_set: LocalModelSet, positions: Matrix) -> Vector:
    scores = np.array([model.compute_score(positions) for model in model_set.models])
    return special.logsumexp(scores, 0, model_set.weights[:, None])


def _estimate_log_mean(
    context: WarmupContext, model_set: LocalModelSet, log_c: float, target_se: float
) -> tuple[float, float]:
    """Return log E_q[f] for the mixture q of `model_set` and c = exp(`log_c`), and its error."""
    rng, emulator, moments, batches = context.rng, model_set.emulator, [], []
    for _ in range(_MAX_BATCH_COUNT):
        counts = rng.multinomial(_BATCH_SIZE, model_set.weights)
        pairs = zip(model_set.models, counts, strict=True)
        points = np.vstack([model.draw_normal(count, rng) for model, count in pairs])
        levels = log_c + _compute_mixture_logp(model_set, points)
        predicted = special.expit(emulator.predict_logps(points).logps - levels + _LOGP_OFFSET)
        indices = rng.choice(_BATCH_SIZE, _RESAMPLE_SIZE, p=predicted / predicted.sum())
        batches.append(np.column_stack([points, levels, predicted])[indices])
        moments.append([predicted.mean(), (predicted**2).mean()])
        mean, square = np.mean(moments, 0)
        if (variance := (square / mean**2 - 1) / _BATCH_SIZE / len(moments)) < (target_se / 2) ** 2:
            break

    samples, corrections, n = rng.permutation(np.vstack(batches)), np.zeros(0), _INITIAL_EVAL_COUNT
    while True:
        batch = samples[corrections.size : n]
        logps = run_to_completion(evaluate_logps(context, batch[:, :-2]))
        corrections = np.append(corrections, special.expit(logps - batch[:, -2]) / batch[:, -1])
        se = np.sqrt(variance + corrections.var() / corrections.mean() ** 2 / corrections.size)
        if se < target_se or n >= _RESAMPLE_SIZE:
            return float(np.log(mean * corrections.mean())), float(se)
        n *= 2
