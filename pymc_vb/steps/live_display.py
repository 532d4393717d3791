"""A table that a background thread redraws in a terminal or a notebook."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta

from rich import box
from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table

_REFRESH_INTERVAL = 0.25  # seconds
_MAX_WIDTH = 100  # terminal columns, to keep rows readable
_MIN_BAR_WIDTH = 10  # columns
_STAGE_WIDTH = len("compiling")  # the longest name, so that the columns do not move
_BAR_COLOR = "rgb(31,119,180)"  # as in PyMC
_FAILING_COLOR = "rgb(214,39,40)"  # as in PyMC

#: Held during a redraw and a fork, so that no child process inherits a locked output stream.
_redraw_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_redraw_lock.acquire,
        after_in_parent=_redraw_lock.release,
        after_in_child=_redraw_lock.release,
    )


@contextmanager
def show_live_table(render_table: Callable[[], Table]) -> Iterator[None]:
    """Redraw the result of `render_table` from a thread. Without a terminal, print it on exit."""
    console, is_finished = Console(), threading.Event()

    def build_table() -> Table:
        table = render_table()
        table.width = min(console.width, _MAX_WIDTH)
        return table

    def redraw_until_finished() -> None:
        while not is_finished.wait(_REFRESH_INTERVAL):
            with _redraw_lock:
                redraw_table(build_table())

    with ExitStack() as stack:
        if console.is_jupyter:  # rich's own display needs ipywidgets
            from IPython.display import display

            redraw_table = display(build_table(), display_id=True).update
        else:
            live = stack.enter_context(Live(build_table(), console=console, auto_refresh=False))

            def redraw_table(table: Table) -> None:
                live.update(table, refresh=True)

        thread = threading.Thread(target=redraw_until_finished, daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_finished.set()
            thread.join()
            redraw_table(build_table())


def create_table(*headings: str) -> Table:
    """Return a table with columns for the stage, a bar, `headings`, "Elapsed" and "Remaining"."""
    numeric = [*headings, "Elapsed", "Remaining"]
    return Table(
        Column("Stage".ljust(_STAGE_WIDTH), no_wrap=True),
        Column("Progress", ratio=1, min_width=_MIN_BAR_WIDTH),
        *(Column(heading, justify="right", no_wrap=True) for heading in numeric),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        collapse_padding=True,
        expand=True,
        caption_justify="left",
        caption_style="none",
    )


def create_bar(completed: float, total: float, is_failing: bool) -> ProgressBar:
    """Return a progress bar at `completed` of `total`, which is red if `is_failing`."""
    color = _FAILING_COLOR if is_failing else _BAR_COLOR
    return ProgressBar(total, completed, complete_style=color, finished_style=color)


def format_duration(seconds: float | None) -> str:
    """Return `seconds` as H:MM:SS, or an empty string for None."""
    return "" if seconds is None else str(timedelta(seconds=round(seconds)))
