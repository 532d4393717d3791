"""TAHMC's progress display, which replaces PyMC's bar since tuning draws differ in duration."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from rich.table import Table

from pymc_vb.core.progress import Stage, WarmupStatus
from pymc_vb.diagnostics.report import format_count
from pymc_vb.steps.live_display import create_bar, create_table, format_duration, show_live_table

_MIN_TIMED_FRACTION = 0.05  # of a chain's draws, for a time estimate
_MIN_TIMED_SECONDS = 1.0  # of sampling after warm-up, for a time estimate
_MAXIMISED_STATS = ("n_scouts", "n_modes", "n_temperatures")  # reported as the maximum over chains
_STAGE_NAMES = {
    Stage.FIT: "fitting",
    Stage.CONDITIONAL_FIT: "fitting",
    Stage.SEARCH: "searching",
    Stage.CONDITIONAL_SEARCH: "searching",
}


class WarmupStats(dict[str, Any]):
    """A draw's stats, with a `status` that is sent to the parent process but is not stored."""

    def __init__(self, stats: dict[str, Any], status: WarmupStatus) -> None:
        super().__init__(stats)
        self.status = status


@dataclass
class _ChainProgress:
    """One chain's last `stats`, its counts (`draw_count` excludes tuning) and times in seconds."""

    start_time: float
    stats: dict[str, Any]
    tune_count: int = 0
    draw_count: int = 0
    divergence_count: int = 0
    first_draw_time: float = 0.0
    last_draw_time: float = 0.0


class ChainProgressDisplay(ExitStack):
    """A progress table with a row for each chain, from the stats of the step at `step_index`."""

    def __init__(self, step_index: int, chain_count: int, draws: int, tune: int) -> None:
        super().__init__()
        self._step_index, self._draws, self._tune = step_index, draws, tune
        self._chains: list[_ChainProgress | None] = [None] * chain_count
        self._start_time, self._eval_count = time.monotonic(), 0

    def __enter__(self) -> "ChainProgressDisplay":
        self.enter_context(show_live_table(self.render_table))
        return self

    def record_draw(self, chain_idx: int, draw: int, stats: Sequence[Any], **_: Any) -> None:
        """Record `stats` at index `draw`, which includes tuning. Ignore a repeated last draw."""
        now, own_stats = time.monotonic(), stats[self._step_index]
        if (chain := self._chains[chain_idx]) is None:
            was_queued = any(each and self._is_finished(each) for each in self._chains)
            chain = _ChainProgress(now if was_queued else self._start_time, own_stats)
            self._chains[chain_idx] = chain
        if self._is_finished(chain):
            return
        self._eval_count += own_stats["n_evals"]
        chain.stats, chain.last_draw_time = own_stats, now
        if draw < self._tune:
            chain.tune_count = draw + 1
            return
        chain.first_draw_time = chain.first_draw_time or now
        chain.draw_count += 1
        chain.divergence_count += any(each.get("diverging") for each in stats)

    def _is_finished(self, chain: _ChainProgress) -> bool:
        return chain.tune_count + chain.draw_count == self._tune + self._draws

    def render_table(self) -> Table:
        """Return the progress table, with a row for each chain and a caption for the run."""
        table, chains = create_table("Draws", "Divergences"), self._chains.copy()
        for chain in chains:
            table.add_row(*self._format_row(chain, is_compiling=not any(chains)))
        if started := [chain for chain in chains if chain]:
            items = _describe_run([chain.stats for chain in started])
            table.caption = " " + ", ".join([*items, format_count(self._eval_count, "call")])
        return table

    def _format_row(self, chain: _ChainProgress | None, is_compiling: bool) -> list[Any]:
        now = time.monotonic()
        draws = f"{chain.draw_count if chain else 0:,}/{self._draws:,}"
        draws = draws.rjust(2 * len(f"{self._draws:,}") + 1)
        if chain is None:
            elapsed = format_duration(now - self._start_time if is_compiling else None)
            stage = "compiling" if is_compiling else "waiting"
            return [stage, create_bar(0, 1, False), draws, "", elapsed]
        if self._is_finished(chain):
            stage, now = "done", chain.last_draw_time
        elif chain.draw_count:
            stage = "drawing"
        else:
            status = getattr(chain.stats, "status", WarmupStatus(Stage.PILOT))
            stage = _STAGE_NAMES.get(status.stage, "tuning")
        counts = chain.tune_count, self._tune
        if chain.draw_count:
            counts = chain.draw_count, self._draws
        return [
            stage,
            create_bar(*counts, is_failing=chain.divergence_count > 0),
            draws,
            f"{chain.divergence_count:,}" if chain.draw_count else "",
            format_duration(now - chain.start_time),
            format_duration(self._estimate_remaining_time(chain)),
        ]

    def _estimate_remaining_time(self, chain: _ChainProgress) -> float | None:
        """Return the remaining seconds of `chain` at its mean rate, or None if not estimable."""
        timed_count, seconds = chain.draw_count - 1, chain.last_draw_time - chain.first_draw_time
        has_enough = timed_count >= max(_MIN_TIMED_FRACTION * self._draws, 1)
        if not has_enough or seconds < _MIN_TIMED_SECONDS or self._is_finished(chain):
            return None
        return seconds / timed_count * (self._draws - chain.draw_count)


def _describe_run(chain_stats: list[dict[str, Any]]) -> list[str]:
    """Return caption items from `chain_stats`: search progress, or mode and temperature counts."""
    if finished := [stats for stats in chain_stats if not _is_searching(stats)]:
        maxima = {name: max(stats[name] for stats in finished) for name in _MAXIMISED_STATS}
        items = [format_count(maxima["n_scouts"], "start"), format_count(maxima["n_modes"], "mode")]
        if maxima["n_temperatures"] > 1:
            items.append(format_count(maxima["n_temperatures"], "temperature"))
            items.append(format_count(sum(s["round_trips"] for s in finished), "round trip"))
        return items
    statuses = (stats.status for stats in chain_stats if isinstance(stats, WarmupStats))
    status = max(statuses, key=lambda each: each.start_count)
    if not status.min_start_count:
        return []
    starts = f"{status.start_count:,} of at least {status.min_start_count:,} starts"
    return [starts, format_count(status.mode_count, "mode") + " so far"]


def _is_searching(stats: dict[str, Any]) -> bool:
    return isinstance(stats, WarmupStats) and stats.status.stage in _STAGE_NAMES
