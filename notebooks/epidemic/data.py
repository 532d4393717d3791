"""From tables of reports, births and coordinates to a panel of towns in two-week steps."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from notebooks.epidemic import tables

STEP_DURATION = pd.Timedelta(days=14)  # about one generation of measles
STEPS_PER_YEAR = 26  # rounded
MIN_STEP_COUNT = 2 * STEPS_PER_YEAR  # one two-year epidemic cycle
EARTH_RADIUS = 6371.0  # km


@dataclass(frozen=True)
class Panel:
    """The inputs of a fit or a forecast, with no data from after the last fitted year.

    Towns run from the largest to the smallest, and a step is labelled by its last day.
    """

    cases: pd.DataFrame
    """Reports by step and town, with suspect counts replaced."""
    is_reliable: pd.DataFrame
    """False where a step holds a replaced count."""
    births: pd.DataFrame
    """Births by year and town."""
    population: pd.Series
    """Each town's mean population."""
    distance: pd.DataFrame
    """Kilometres between towns."""
    entry_age: int
    """Years from birth until a child mixes enough to count as susceptible."""
    origin: pd.Series
    """Each town's mean cumulative reports, from which its susceptibles are measured."""

    @property
    def towns(self) -> pd.Index:
        return self.cases.columns

    @property
    def observed(self) -> pd.DataFrame:
        """The reports, with NaN where `is_reliable` is False."""
        return self.cases.where(self.is_reliable)

    def get_dates(self, extra_steps: int = 0) -> pd.DatetimeIndex:
        """Return the dates of the panel's steps, and of `extra_steps` more."""
        first, steps = self.cases.index[0], len(self.cases) + extra_steps
        return pd.date_range(first, periods=steps, freq=STEP_DURATION, name="date")

    def compute_entrants(self, extra_steps: int = 0) -> np.ndarray:
        """Return new susceptibles by step and town. A year without births data uses the nearest."""
        birth_year = np.clip(
            self.get_dates(extra_steps).year - self.entry_age, *self.births.index[[0, -1]]
        )
        return self.births.loc[birth_year].to_numpy() * STEP_DURATION.days / 365.25


def prepare_panel(
    cases: pd.DataFrame,
    demography: pd.DataFrame,
    towns: pd.DataFrame,
    *,
    start: str | int | pd.Timestamp | None = None,
    end: str | int | pd.Timestamp | None = None,
    suspect: pd.DataFrame | None = None,
    entry_age: int = 4,
) -> Panel:
    """Validate the tables, and sum the reports from `start` to `end` into two-week steps.

    `cases` has the columns date, town and cases. Its reports are daily, weekly or fortnightly,
    and dated by their last day. `demography` has year, town, births and population, best from
    `entry_age` years before `start`. `towns` has town, lon and lat.

    `suspect` has the town and date of counts that are wrong or missing. Each is replaced by the
    town's previous report, so that transmission continues, and its step is not fitted.
    `start` and `end` are included, and may be years such as "1961". An odd week at the end is
    dropped.
    """
    if entry_age < 0 or entry_age % 1:
        raise ValueError(f"entry_age is {entry_age}. Give a whole number of years from 0.")
    counts = tables.pivot_counts(cases)
    window = slice(*(str(bound) if isinstance(bound, int) else bound for bound in (start, end)))
    try:
        selected = counts.loc[window]
    except (TypeError, KeyError) as error:
        raise ValueError(
            f"start and end are {start!r} and {end!r}. Give years, or dates such as 1952-01-04."
        ) from error
    if (
        selected.empty
        or selected.index[-1] - selected.index[0] < (MIN_STEP_COUNT - 1) * STEP_DURATION
    ):
        raise ValueError(
            f"The chosen dates are too short: the model needs {MIN_STEP_COUNT} two-week steps. "
            "Widen start and end. "
            f"cases runs from {counts.index[0].date()} to {counts.index[-1].date()}."
        )
    if selected.shape[1] < 2:
        raise ValueError("cases has one town. Give at least two, since the model couples them.")
    steps, is_reliable = _sum_fortnights(selected, suspect)
    if len(zero_case_towns := steps.columns[steps.sum() == 0]):
        raise ValueError(
            f"No case is reported in {tables.format_items(zero_case_towns)}, so there is no "
            "reporting rate to estimate. Drop those towns, or widen start and end."
        )

    names, years = list(steps.columns), range(steps.index[0].year, steps.index[-1].year + 1)
    births, population = tables.pivot_demography(demography, names, years, int(entry_age))
    coordinates = tables.select_coordinates(towns, names).assign(population=population.mean())
    coordinates = coordinates.sort_values(["population", "lon", "lat"], ascending=False)
    order = coordinates.index
    return Panel(
        cases=steps[order],
        is_reliable=is_reliable[order],
        births=births[order],
        population=coordinates.population,
        distance=_compute_distances(coordinates),
        entry_age=int(entry_age),
        origin=steps[order].cumsum().mean(),
    )


def extract_held_out(
    panel: Panel,
    cases: pd.DataFrame,
    steps: int = 2 * STEPS_PER_YEAR,
    suspect: pd.DataFrame | None = None,
) -> pd.DataFrame:
    """Return the reports of the `steps` that follow `panel`, with NaN where they are suspect."""
    if steps < 1:
        raise ValueError(f"steps is {steps}. Hold out at least one.")
    counts, dates = tables.pivot_counts(cases), panel.get_dates(steps)[-steps:]
    if counts.index[-1] < dates[-1]:
        raise ValueError(
            f"cases is too short: it ends on {counts.index[-1].date()}, and {steps} steps end on "
            f"{dates[-1].date()}. Hold out fewer, or end the panel earlier."
        )
    held_out = counts.loc[dates[0] - STEP_DURATION + pd.Timedelta(days=1) : dates[-1]]
    if not held_out.empty:
        summed, is_reliable = _sum_fortnights(held_out.reindex(columns=panel.towns), suspect)
        if summed.index.equals(dates):
            return summed.where(is_reliable)
    raise ValueError(
        f"cases has a gap between {dates[0].date()} and {dates[-1].date()}. Give reports "
        "that continue from the panel's."
    )


def _sum_fortnights(
    counts: pd.DataFrame, suspect: pd.DataFrame | None
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return two-week sums of `counts`, and whether each is free of suspect counts."""
    spacing = counts.index.to_series().diff().mode()
    period = spacing.iloc[0] if len(spacing) else STEP_DURATION
    if STEP_DURATION % period:
        raise ValueError(
            f"The reports are {period.days} days apart. Give daily, weekly or fortnightly ones."
        )
    grid = pd.date_range(counts.index[0], counts.index[-1], freq=period, name="date")
    if len(off_grid_dates := counts.index.difference(grid)):
        raise ValueError(
            f"Dates are out of step with the first: {tables.format_items(off_grid_dates.date)}. "
            f"Date the reports of all towns alike, every {period.days} days."
        )
    counts = counts.reindex(grid)
    is_suspect = tables.build_suspect_mask(suspect, counts)
    counts = counts.mask(is_suspect)
    gaps = (counts.isna() & (~is_suspect | is_suspect.all())).stack()
    if gaps.any():
        missing = tables.format_items(f"{town}, {day.date()}" for day, town in gaps.index[gaps])
        raise ValueError(
            f"cases has gaps: {missing}. "
            "Add a 0 if there was no case, or list the town and date in suspect if it is unknown."
        )
    reports_per_step = STEP_DURATION // period
    ends = slice(reports_per_step - 1, None, reports_per_step)
    summed = (
        counts.ffill().bfill().rolling(reports_per_step).sum().iloc[ends].round().astype("int64")
    )
    return summed, is_suspect.rolling(reports_per_step).sum().iloc[ends] == 0


def _compute_distances(coordinates: pd.DataFrame) -> pd.DataFrame:
    """Return great-circle distances in km, by the haversine formula."""
    lon, lat = np.radians(coordinates[["lon", "lat"]].to_numpy()).T
    longitude_term = np.outer(np.cos(lat), np.cos(lat)) * np.sin((lon[:, None] - lon) / 2) ** 2
    haversine = np.minimum(np.sin((lat[:, None] - lat) / 2) ** 2 + longitude_term, 1)
    return pd.DataFrame(
        2 * EARTH_RADIUS * np.arcsin(haversine**0.5), coordinates.index, coordinates.index
    )
