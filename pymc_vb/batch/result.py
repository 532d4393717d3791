"""The result of `sample_batch`."""

import traceback
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import xarray as xr

from pymc_vb.diagnostics.report import format_count

FAILED = "failed"


class FitSummary(NamedTuple):
    """One row of `Batch.table`, and the traceback of a failure."""

    verdict: str
    min_ess: float = np.nan
    n_modes: int | None = None
    seconds: float = np.nan
    reason: str = ""
    traceback: str = ""

    @classmethod
    def from_error(cls, error: BaseException) -> Self:
        """Return the summary of a fit that raised `error`."""
        details = "".join(traceback.format_exception(error))
        return cls(FAILED, reason=f"{type(error).__name__}: {error}", traceback=details)


def load_run(path: Path) -> xr.DataTree:
    """Return the run in the netCDF file `path`, loaded into memory, and close the file."""
    with xr.open_datatree(path) as run:
        return run.load()


class Batch(Mapping[Hashable, xr.DataTree]):
    """The result of :func:`sample_batch`: a mapping from each name to its run.

    Failed fits are omitted, and their lookup raises a ``KeyError`` with the fit's traceback. A
    run that was saved in a directory is read again at each lookup.

    Attributes
    ----------
    table : DataFrame
        A row for each data set, with its ``verdict``, ``min_ess`` (the minimum bulk ESS),
        ``n_modes``, ``seconds`` and the ``reason`` for any verdict but "trusted". Such a verdict is
        "caution" or "untrusted", from :func:`diagnose`; "unchecked", if ``diagnose`` raises on the
        run; or "failed", if there is no run.
    failures : dict
        The reason for each failed fit.
    """

    def __init__(
        self, summaries: Mapping[Hashable, FitSummary], runs: Mapping[Hashable, xr.DataTree | Path]
    ) -> None:
        self._summaries = dict(summaries)
        self._runs = {name: runs[name] for name in summaries if name in runs}
        self.failures = {name: row.reason for name, row in summaries.items() if name not in runs}
        index = pd.Index(list(summaries), name="name", tupleize_cols=False)
        table = pd.DataFrame(list(summaries.values()), index, FitSummary._fields)
        self.table = table.drop(columns="traceback").astype({"n_modes": "Int64"})

    def __getitem__(self, name: Hashable) -> xr.DataTree:
        if name in self.failures:
            error = KeyError(f"The fit {name!r} failed. {self.failures[name]}")
            error.add_note(self._summaries[name].traceback)
            raise error
        run = self._runs[name]
        return load_run(run) if isinstance(run, Path) else run

    def __contains__(self, name: object) -> bool:
        return name in self._runs

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._runs)

    def __len__(self) -> int:
        return len(self._runs)

    def _format_headline(self) -> str:
        counts = [f"{n:,} {verdict}" for verdict, n in self.table["verdict"].value_counts().items()]
        return f"{format_count(len(self.table), 'fit')}: {', '.join(counts)}."

    def _round_table(self) -> pd.DataFrame:
        return self.table.round({"min_ess": 0, "seconds": 1}).astype({"min_ess": "Int64"})

    def __repr__(self) -> str:
        return f"{self._format_headline()}\n\n{self._round_table()!r}"

    def _repr_html_(self) -> str:
        table = self._round_table().to_html(max_rows=pd.get_option("display.max_rows"))
        return f"<p><strong>{self._format_headline()}</strong></p>{table}"
