"""One TAHMC chain, and the sample stats that it reports."""

from math import factorial
from typing import Any

import numpy as np
from pymc.stats.convergence import SamplerWarning

from pymc_vb.core.compiled import Vector
from pymc_vb.core.progress import Progress
from pymc_vb.core.state import (
    ACCEPTANCE_SUM,
    DIVERGENCE_COUNT,
    JUMP_ACCEPTANCE_SUM,
    JUMP_COUNT,
    KINETIC_ENERGY,
    MOVE_COUNT,
    STEP_SIZE,
    TARGET_ROW,
    evaluate_row,
)
from pymc_vb.core.tempering import ROUND_TRIP_COUNT
from pymc_vb.diagnostics.sampler_stats import FORMAT
from pymc_vb.warmup.plan import ChainTuning

_FLOAT_STATS = (
    "energy", "step_size", "acceptance_rate", "jump_acceptance", "unseen_share", "floor",
    "unvisited_weight",
)  # fmt: skip
_INTEGER_STATS = (
    "transitions", "n_temperatures", "round_trips", "mode", "n_modes", "mode_hits", "n_scouts",
    "n_shared_modes", "vb_format", "relabellings", "total_evals", "evals_wanted", "model_digest",
)  # fmt: skip
_RUNG_STATS = ("beta", "swap_rate")
_MISS_PROBABILITY = 0.01  # of a mode whose basin probability equals the `floor` stat


def get_declared_stats(rung_count: int) -> dict[str, tuple[Any, Any]]:
    """Return the dtype and shape of each stat for `rung_count` rungs. See docs/stats.md."""
    return {
        "diverging": (bool, []),
        "modes_listed": (bool, []),
        "warning": (SamplerWarning, None),
        "divergences": (int, []),  # PyMC requires the same type that NUTS declares
        **dict.fromkeys(_FLOAT_STATS, (np.float64, [])),
        **dict.fromkeys(_INTEGER_STATS, (np.int64, [])),
        **dict.fromkeys(_RUNG_STATS, (np.float64, [rung_count])),
    }


class TemperedChain:
    """One chain, which runs `warmup` and then samples with `tuning.schedule`."""

    def __init__(
        self, tuning: ChainTuning, warmup: Progress[None], model_digest: int, warning: Any = None
    ) -> None:
        self.state, self.tuning, self._warmup = tuning.context.state, tuning, warmup
        self._model_digest, self._warning = model_digest, warning
        self._is_frozen, self._divergence_count = False, 0
        self._unvisited_weights: dict[int, float] = {}  # of the listed modes with no draw yet
        self._padding = (np.nan,) * tuning.context.settings.max_rung_count
        self._previous_counters = self.state.counters.tolist()

    @property
    def evals(self) -> int:
        """The evaluation count of this chain, including its part of the shared search."""
        return self.tuning.charged_evals

    @property
    def local_evals(self) -> int:
        """The count of density evaluations executed by this chain."""
        return self.tuning.count_evals()

    def warm_up(self) -> Progress[None]:
        """Return the generator that runs warm-up."""
        return self._warmup

    def freeze_tuning(self) -> None:
        """End adaptation."""
        self.tuning.schedule.reset_counters()
        self._is_frozen, result = True, self.tuning.result
        if result.modes and result.is_complete and not self.tuning.context.is_conditioned:
            self._unvisited_weights = dict(enumerate(result.min_weights.tolist()))
        self._previous_counters = self.state.counters.tolist()

    def advance_draw(self) -> None:
        """Apply the moves of one stored draw."""
        self.tuning.schedule.advance_draw(self.state)

    def refresh_logp(self) -> None:
        """Recompute the log density of every replica."""
        for rung in range(self.tuning.context.replica_count):
            evaluate_row(self.state, TARGET_ROW + rung)

    def get_validation_positions(self) -> list[Vector]:
        """Return the first and last warm-up draw of each mode, or else the current position."""
        modes = self.tuning.result.modes
        positions = [self.state.to_model(mode.draws[index]) for mode in modes for index in (0, -1)]
        return positions or [self.state.get_model_point(TARGET_ROW)[0].copy()]

    def collect_stats(self) -> dict[str, Any]:
        """Return the stats of the moves since the last call."""
        schedule, result, state = self.tuning.schedule, self.tuning.result, self.state
        ladder, counters = schedule.ladder, state.counters.tolist()
        changes = [new - old for new, old in zip(counters, self._previous_counters, strict=True)]
        self._previous_counters, is_diverging = counters, changes[DIVERGENCE_COUNT] > 0
        self._divergence_count += is_diverging and self._is_frozen
        mode = result.modes[schedule.find_component(state)].label if result.modes else 0
        self._unvisited_weights.pop(mode, None)
        warning, self._warning = self._warning, None
        swap_rates = self._padding
        if ladder.beta.size > 1:
            swap_rates = self._pad_rungs(ladder.swaps / np.maximum(ladder.attempts, 1))
        start_count = result.start_count
        return {
            "diverging": is_diverging,
            "divergences": self._divergence_count,
            "energy": counters[KINETIC_ENERGY] - float(state.logp[TARGET_ROW]),
            "step_size": counters[STEP_SIZE],
            "acceptance_rate": changes[ACCEPTANCE_SUM] / (changes[MOVE_COUNT] or np.nan),
            "jump_acceptance": changes[JUMP_ACCEPTANCE_SUM] / (changes[JUMP_COUNT] or np.nan),
            "transitions": schedule.transitions,
            "n_temperatures": ladder.beta.size,
            "beta": self._pad_rungs(ladder.beta),
            "swap_rate": swap_rates,
            "round_trips": int(ladder.counts[ROUND_TRIP_COUNT]),
            "mode": mode,
            "n_modes": len(result.visit_counts),
            "n_shared_modes": result.shared_mode_count,
            "relabellings": factorial(state.order.shape[1]),
            "vb_format": FORMAT,
            "model_digest": self._model_digest,
            "modes_listed": result.is_complete,
            "mode_hits": result.visit_counts[mode],
            "n_scouts": start_count,
            "floor": 1 - _MISS_PROBABILITY ** (1 / start_count) if start_count else 1.0,
            "unseen_share": result.unseen_fraction,
            "unvisited_weight": sum(self._unvisited_weights.values(), 0.0),
            "total_evals": self.tuning.count_evals(1.0),
            "evals_wanted": self.tuning.recommended_max_evals,
            "warning": warning,
        }

    def _pad_rungs(self, values: np.ndarray) -> tuple[float, ...]:
        """Return `values` padded with NaN to `max_rung_count`, as a tuple for fast pickling."""
        return (*values.tolist(), *self._padding[values.size :])
