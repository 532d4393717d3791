"""Adapting a flat-reference ladder's top temperature (Young, Allen and Garcia, corrected)."""

from dataclasses import replace

import numpy as np

from pymc_vb.core.local_moves import apply_local_moves
from pymc_vb.core.progress import Progress
from pymc_vb.core.state import SEARCH_ROW
from pymc_vb.search.result import ModeSearchResult
from pymc_vb.warmup.ladder import TemperingPath

MAX_TEMPERATURE = 1e8  # upper bound on the adapted temperature
_INITIAL_TEMPERATURE = 2.0  # of the first round
_REPLICA_COUNT = 8  # whose means estimate the autocorrelation time
_ROUND_COUNT = 24  # enough to reach `MAX_TEMPERATURE`
_RUN_LENGTH_FACTOR = 8  # length of a replica's run, in units of `target_tau`
_MAX_TAU = 100  # `target_tau` above which the run length is constant


def adapt_top_temperature(path: TemperingPath, result: ModeSearchResult) -> Progress[float]:
    """Return the top temperature T ≥ 1, adapted by log T += γₜ (log τ̂ − log τ*) with decaying γₜ.

    τ̂ is the autocorrelation time at T, estimated from the variance of the means of replicas that
    start in different modes. One replica confined to a mode would underestimate τ.

    A single mode returns 1: tempering would only widen a funnel, which increases τ̂ and
    so would raise the temperature without bound.
    """
    if result.is_complete and len(result.visit_counts) == 1:
        return 1.0
    context, target_tau = path.context, path.context.settings.target_tau
    state, length = context.state, int(_RUN_LENGTH_FACTOR * min(target_tau, _MAX_TAU))
    starts = [result.modes[i % len(result.modes)].draws for i in range(_REPLICA_COUNT)]
    draws = np.empty((_REPLICA_COUNT, length, state.position.shape[1]))
    log_top = np.log(_INITIAL_TEMPERATURE)
    step = path.modes[0].step
    sign_changes = 0
    last_error = 0.0
    for t in range(_ROUND_COUNT):
        beta = float(np.exp(-log_top))
        component = path.build_rung_component(beta)
        if len(path.modes) == 1:  # the mode's own correlations hold at every temperature
            metric = path.modes[0].metric
            component = replace(
                path.modes[0], metric=replace(metric, scale=metric.scale / beta**0.5)
            )
        mixture = context.create_mixture([replace(component, step=step)])
        adapter = context.create_adapter(mixture)
        for replica, start in zip(draws, starts, strict=True):
            state.set_position(SEARCH_ROW, start[context.rng.integers(len(start))])
            for i in range(length):
                apply_local_moves(state, mixture, context.empty_buffer, SEARCH_ROW, beta, 0, 1, 1)
                adapter.update()
                replica[i] = state.position[SEARCH_ROW]
            yield None
        step = mixture.step[0]
        pooled = draws.var((0, 1))
        tau = length * (draws.mean(1).var(0, ddof=1) / np.where(pooled > 0, pooled, np.inf)).max()
        error = np.log(max(tau, 1.0) / target_tau)
        sign_changes += error * last_error < 0
        last_error = error
        log_top = np.clip(
            log_top + error / (1 + sign_changes + t / _ROUND_COUNT), 0, np.log(MAX_TEMPERATURE)
        )
    return float(np.exp(log_top))
