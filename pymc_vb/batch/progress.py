"""The progress display of a batch."""

import time
from collections import Counter
from collections.abc import Iterable

from rich.table import Table

from pymc_vb.batch.result import FAILED, FitSummary
from pymc_vb.steps.live_display import create_bar, create_table, format_duration

_MIN_TIMED_COUNT = 4  # minimum fits for a time estimate, excluding each worker's compiling fit
_MIN_PENDING_FACTOR = 3  # pending fits per worker, below which the slowest fit dominates the time


class BatchProgress:
    """Counts the verdicts of `total` fits, including the `saved` fits of an earlier call."""

    def __init__(self, total: int, saved: Iterable[FitSummary], worker_count: int) -> None:
        self.stage, self._total, self._worker_count = "compiling", total, worker_count
        self._verdicts = Counter(summary.verdict for summary in saved)
        self._saved_count = self._verdicts.total()
        self._start_time, self._finish_times = time.monotonic(), list[float]()

    def record_fit(self, summary: FitSummary) -> None:
        """Record the verdict in `summary` and the finish time of one fit."""
        self._verdicts[summary.verdict] += 1
        self._finish_times.append(time.monotonic())

    def _estimate_remaining_time(self, pending_count: int) -> float | None:
        times = self._finish_times[self._worker_count - 1 :]
        has_enough = len(times) > max(_MIN_TIMED_COUNT, self._worker_count)
        if not has_enough or pending_count < _MIN_PENDING_FACTOR * self._worker_count:
            return None
        return (times[-1] - times[0]) / (len(times) - 1) * pending_count

    def render_table(self) -> Table:
        """Return a table of the stage, the fit counts, and the elapsed and remaining times."""
        count, verdicts = self._saved_count + len(self._finish_times), self._verdicts
        table = create_table("Fits", "Untrusted", "Failed")
        table.add_row(
            self.stage,
            create_bar(count, self._total, verdicts[FAILED] + verdicts["untrusted"] > 0),
            f"{count:,}/{self._total:,}",
            str(verdicts["untrusted"]),
            str(verdicts[FAILED]),
            format_duration(time.monotonic() - self._start_time),
            format_duration(self._estimate_remaining_time(self._total - count)),
        )
        return table
