"""Text and HTML rendering of the mode table."""

import textwrap

import numpy as np
import pandas as pd
import xarray as xr

from pymc_vb.diagnostics.report import WIDTH, escape_html, format_count, render_html_table

_MAX_MODES = 10  # rows, to fit on one screen
_MAX_PARAMETERS = 3  # columns, to fit in one line
_RESOLUTION = 0.1  # maximum value of the last digit, as a fraction of the interval's width
_MIN_DIGITS = 3  # significant digits
_MAX_DIGITS = 9  # significant digits, to bound the column width
_REQUIRED_FIELDS = (
    "weight", "weight_se", "chains_disagree", "location", "sd", "lower", "upper", "n_scouts",
    "listed", "relabellings",
)  # fmt: skip


class ModeTable(xr.Dataset):
    """The Dataset that :func:`modes` returns. It overrides only the text and HTML output."""

    __slots__ = ()

    def __repr__(self) -> str:
        if not _is_complete_table(self):
            return repr(xr.Dataset(self.data_vars, self.coords, self.attrs))
        notes = [line for note in _format_notes(self) for line in textwrap.wrap(note, WIDTH)]
        cells = _format_cells(self).to_string(index=False)
        return "\n".join([_format_headline(self), "", cells, "", *notes])

    def _repr_html_(self) -> str:
        if not _is_complete_table(self):
            return super()._repr_html_()
        cells = _format_cells(self)
        rows = "".join(
            "<tr>" + "".join(f"<{tag}>{escape_html(text)}</{tag}>" for text in row) + "</tr>"
            for tag, row in [("th", cells.columns), *(("td", row) for row in cells.values)]
        )
        return render_html_table(_format_headline(self), rows, " ".join(_format_notes(self)))


def rank_by_separation(table: xr.Dataset) -> np.ndarray:
    """Return the parameter indices of `table`, by descending between-mode variance fraction.

    Ties, as with one mode, put constants last and smaller variables first, so that global
    parameters precede the elements of a latent series.
    """
    _, inverse, sizes = np.unique(table["variable"], return_inverse=True, return_counts=True)
    weight = table["weight"].values / table["weight"].values.sum()
    location, sd = table["location"].values, table["sd"].values
    with np.errstate(invalid="ignore"):
        between = weight @ (location - weight @ location) ** 2
        fraction = between / (between + weight @ sd**2)
    return np.lexsort((sizes[inverse], ~(sd > 0).any(0), -np.nan_to_num(fraction)))


def _is_complete_table(table: xr.Dataset) -> bool:
    """Return whether `table` has all fields and dimensions, which indexing can remove."""
    return (
        set(_REQUIRED_FIELDS) <= set(table)
        and "variable" in table.coords
        and "ci_prob" in table.attrs
        and table["location"].dims == ("mode", "parameter")
        and table["location"].size > 0
        and table["chains_disagree"].dtype == bool
    )


def _format_headline(table: xr.Dataset) -> str:
    scouts = format_count(table["n_scouts"].item(), "scout")
    return f"{format_count(table.sizes['mode'], 'mode')}, from {scouts}."


def _format_cells(table: xr.Dataset) -> pd.DataFrame:
    columns = np.sort(rank_by_separation(table)[:_MAX_PARAMETERS])
    shown = table.isel(mode=slice(_MAX_MODES), parameter=columns)
    rows = []
    for index in range(shown.sizes["mode"]):
        row = shown.isel(mode=index)
        mark = "*" * bool(row["chains_disagree"])
        weight = f"{row['weight'].item():.3f} ± {row['weight_se'].item():.3f}{mark}"
        intervals = map(_format_interval, *(row[k].values for k in ("location", "lower", "upper")))
        rows.append([str(row["mode"].item()), weight, *intervals])
    return pd.DataFrame(rows, columns=["mode", "weight", *shown["parameter"].values])


def _format_interval(mean: float, lower: float, upper: float) -> str:
    """Return `mean` and its interval as text, with digits to distinguish `lower` from `upper`."""
    digits = _MIN_DIGITS
    if 0 < upper - lower < np.inf:
        required = np.log10(max(abs(lower), abs(upper)) / (_RESOLUTION * (upper - lower)))
        digits = int(np.clip(np.ceil(required) + 1, _MIN_DIGITS, _MAX_DIGITS))
    return f"{mean:.{digits}g} [{lower:.{digits}g}, {upper:.{digits}g}]"


def _format_notes(table: xr.Dataset) -> list[str]:
    notes = [f"Weights ± their standard errors; means [{table.attrs['ci_prob']:.0%} intervals]."]
    if (mode_count := table.sizes["mode"]) > _MAX_MODES:
        rest = table["weight"].values[_MAX_MODES:].sum()
        omitted = format_count(mode_count - _MAX_MODES, "mode")
        notes.append(f"Not shown: {omitted} of weight {rest:.3f}.")
    if (parameter_count := table.sizes["parameter"]) > _MAX_PARAMETERS:
        notes.append(
            f"Showing {_MAX_PARAMETERS} of {parameter_count:,} parameters. "
            'Choose with var_names, or see ["location"].'
        )
    if table["chains_disagree"].any():
        notes.append("* The chains disagree on this weight. See vb.diagnose.")
    if not table["listed"]:
        notes.append("There were too many modes to list, so a row is the region nearest to one.")
    if (relabellings := table["relabellings"].item()) > 1:
        notes.append(
            f"Each mode represents {relabellings:,} relabellings of its components, and the means "
            "average over them. Use vb.relabel(idata) first."
        )
    return notes
