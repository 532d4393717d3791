"""Validate long tables of cases, demography and coordinates, and pivot them by town."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd


def pivot_counts(cases: pd.DataFrame) -> pd.DataFrame:
    """Return counts by date and town, with NaN where there is none."""
    table = _parse_table(cases, "cases", ["town", "date"], ["cases"])
    counts = table.cases.astype(float)
    is_invalid = counts.notna() & ((counts < 0) | (counts % 1 != 0))
    _reject_rows(
        table[is_invalid], "cases has negative or fractional counts", "Give whole numbers from 0."
    )
    return table.pivot(index="date", columns="town", values="cases")


def build_suspect_mask(suspect: pd.DataFrame | None, counts: pd.DataFrame) -> pd.DataFrame:
    """Return a mask of the entries of `counts` in `suspect`, ignoring dates outside its range."""
    mask = pd.DataFrame(False, counts.index, counts.columns)
    if suspect is None or suspect.empty:
        return mask
    table = _parse_table(suspect.drop_duplicates(), "suspect", ["town", "date"], [])
    table = table[table.date.between(counts.index[0], counts.index[-1])]
    known = table.town.isin(counts.columns) & table.date.isin(counts.index)
    _reject_rows(
        table[~known], "suspect has rows that match no report", "Use the towns and dates of cases."
    )
    for town, date in zip(table.town, table.date, strict=True):
        mask.loc[date, town] = True
    return mask


def pivot_demography(
    demography: pd.DataFrame, towns: Sequence[str], years: range, lead_years: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return births and population by year and town, for `years` and up to `lead_years` before."""
    table = _parse_table(demography, "demography", ["town", "year"], ["births", "population"])
    _require_towns(table, "demography", towns)
    table = table[table.town.isin(towns) & table.year.between(years[0] - lead_years, years[-1])]
    first = int(min([years[0], *table.year]))
    required_index = pd.MultiIndex.from_product(
        [towns, range(first, years.stop)], names=["town", "year"]
    )
    table = table.set_index(["town", "year"]).reindex(required_index)
    is_valid = (np.isfinite(table) & (table > 0)).all(axis=1)
    _reject_rows(
        table[~is_valid].reset_index(),
        "demography lacks positive births and population",
        f"Give both for every town in each year from {first} to {years[-1]}.",
    )
    births, population = (table[name].unstack("town")[towns] for name in ("births", "population"))
    return births, population.loc[years[0] :]


def select_coordinates(coordinates: pd.DataFrame, towns: Sequence[str]) -> pd.DataFrame:
    """Return longitude and latitude in degrees, by town."""
    table = _parse_table(coordinates, "towns", ["town"], ["lon", "lat"])
    _require_towns(table, "towns", towns)
    table = table[table.town.isin(towns)]
    is_valid = table.lon.between(-180, 360) & table.lat.between(-90, 90)
    _reject_rows(
        table[~is_valid], "towns has impossible coordinates", "Give lon and lat in degrees."
    )
    return table.set_index("town").loc[list(towns)]


def format_items(items: Iterable[object]) -> str:
    """Format the first three `items` and the count of the rest, for an error message."""
    names = [str(item) for item in items]
    return "; ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _parse_table(
    frame: pd.DataFrame, name: str, keys: list[str], values: list[str]
) -> pd.DataFrame:
    """Return the named columns in standard types, with one row for each key."""
    columns = keys + values
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(f"{name} is a {type(frame).__name__}. Pass a DataFrame with {columns}.")
    if missing := [column for column in columns if column not in frame]:
        raise ValueError(
            f"{name} has no column {', '.join(missing)}. It needs {columns}: rename yours, "
            "or use reset_index or melt to make them."
        )
    if frame.empty:
        raise ValueError(f"{name} has no rows. Check how it was read or filtered.")
    raw = frame[columns].reset_index(drop=True).astype(object)
    _reject_rows(
        raw[raw[keys].isna().any(axis=1)],
        f"{name} has blank {' or '.join(keys)}",
        "Fill or drop them.",
    )
    table = raw.assign(town=raw.town.astype(str))
    for column in columns[1:]:
        if column == "date":
            dates = pd.to_datetime(
                raw.date.astype(str).str[:10], errors="coerce", format="%Y-%m-%d"
            )
            table[column], kind = dates.dt.as_unit("s"), "dates, or text such as 1952-01-04"
        else:
            table[column], kind = (
                pd.to_numeric(raw[column], errors="coerce").astype(float),
                "numbers",
            )
        is_unparsed = table[column].isna() & raw[column].notna()
        _reject_rows(raw[is_unparsed], f"{name} has unreadable values of {column}", f"Give {kind}.")
    repeated = table[table.duplicated(keys)]
    _reject_rows(repeated, f"{name} has duplicates", f"Keep one row for each {' and '.join(keys)}.")
    return table


def _require_towns(table: pd.DataFrame, name: str, towns: Sequence[str]) -> None:
    if unknown := sorted(set(towns) - set(table.town)):
        raise ValueError(
            f"cases has towns that are not in {name}: {format_items(unknown)}. "
            "Add them there with the same spelling, or drop them from cases."
        )


def _reject_rows(rows: pd.DataFrame, problem: str, remedy: str) -> None:
    if len(rows):
        listed = format_items(", ".join(map(str, row)) for row in rows.astype(str).to_numpy())
        raise ValueError(f"{problem}: {listed}. {remedy}")
