from dataclasses import fields

import numpy as np
import pandas as pd
import pytest

from notebooks import epidemic

CASES, DEMOGRAPHY, TOWNS = epidemic.load_measles()
SUSPECT = epidemic.get_suspect_counts()
HULL = (CASES.town == "Hull") & (CASES.date == "1954-03-05")


def prepare_panel(**overrides):
    tables = {"cases": CASES, "demography": DEMOGRAPHY, "towns": TOWNS, "suspect": SUSPECT}
    return epidemic.prepare_panel(**tables | {"start": "1952", "end": "1961"} | overrides)


def assert_panels_equal(first, other):
    for field in fields(first):
        np.testing.assert_array_equal(getattr(first, field.name), getattr(other, field.name))
    assert first.get_dates().equals(other.get_dates())


@pytest.fixture(scope="module")
def panel():
    return prepare_panel()


def test_steps_are_two_week_sums(panel):
    london = CASES[CASES.town == "London"].set_index("date").cases
    assert panel.cases.shape == (261, 20)
    assert panel.towns[0] == "London"
    assert panel.cases.loc["1952-01-11", "London"] == london["1952-01-04":"1952-01-11"].sum()
    held_out = epidemic.extract_held_out(panel, CASES)
    assert held_out.index[0] - panel.cases.index[-1] == pd.Timedelta(days=14)
    assert held_out.London.sum() == london["1962":"1963"].sum()


def test_distances_are_great_circles(panel):
    assert panel.distance.loc["London", "Birmingham"] == pytest.approx(161, abs=1)


def test_suspect_counts_are_replaced_and_marked_unreliable(panel):
    assert (~panel.is_reliable).sum().sum() == 6
    step = panel.cases.index[~panel.is_reliable.Sheffield].item()
    assert step == pd.Timestamp("1961-05-19")
    assert panel.cases.Sheffield[step] == 2 * 346


def test_suspect_count_value_is_ignored(panel):
    rows = CASES.merge(SUSPECT, how="left", indicator=True)["_merge"] == "both"
    assert_panels_equal(panel, prepare_panel(cases=CASES[~rows]))
    assert_panels_equal(
        panel, prepare_panel(cases=CASES.assign(cases=CASES.cases.mask(rows, 9999)))
    )


def test_held_out_masks_suspect_steps():
    held_out = epidemic.extract_held_out(prepare_panel(end="1959"), CASES, suspect=SUSPECT)
    assert list(held_out.columns[held_out.isna().any()]) == ["Sheffield", "Nottingham"]


def test_panel_ignores_data_after_end(panel):
    truncated = prepare_panel(
        cases=CASES[CASES.date < "1962"], demography=DEMOGRAPHY.query("year < 1962")
    )
    assert_panels_equal(panel, truncated)
    np.testing.assert_array_equal(panel.compute_entrants(200), truncated.compute_entrants(200))


def test_entrants_lag_births_and_repeat_last_year(panel):
    births = DEMOGRAPHY.query("town == 'London'").set_index("year").births
    yearly = pd.Series(panel.compute_entrants(200)[:, 0] * 365.25 / 14, panel.get_dates(200))
    np.testing.assert_allclose(yearly["1963"], births[1959])
    np.testing.assert_allclose(yearly["1967"], births[1961])


def test_panel_ignores_row_order_dtypes_and_names(panel):
    codes = {town: 100 - i for i, town in enumerate(TOWNS.town)}

    def shuffle_and_recode(table):
        table = table.sample(frac=1, random_state=0).assign(
            note="", town=lambda t: t.town.map(codes)
        )
        return table.set_axis([0] * len(table))

    other = prepare_panel(
        cases=shuffle_and_recode(CASES).astype(
            {"date": str, "cases": "Float32", "town": "category"}
        ),
        demography=shuffle_and_recode(DEMOGRAPHY).astype({"year": str, "births": "Int64"}),
        towns=shuffle_and_recode(TOWNS).astype({"town": str}),
        suspect=shuffle_and_recode(SUSPECT).assign(
            date=lambda t: t.date.dt.tz_localize("Europe/London")
        ),
        start=1952,
        end=pd.Timestamp("1961-12-31"),
    )
    assert_panels_equal(panel, other)


def test_daily_and_fortnightly_reports_give_equal_steps(panel):
    fortnightly = panel.cases.stack().rename("cases").reset_index()
    days = pd.date_range(end=panel.cases.index[-1], periods=14 * len(panel.cases), name="date")
    daily = panel.cases.reindex(days, fill_value=0).stack().rename("cases").reset_index()
    for cases in (fortnightly, daily):
        other = prepare_panel(cases=cases, start=None, suspect=None)
        np.testing.assert_array_equal(other.cases, panel.cases)
        assert other.get_dates().equals(panel.get_dates())


def replace_count(value):
    return CASES.assign(cases=CASES.cases.astype(object).mask(HULL, value))


def replace_date(value):
    return CASES.assign(date=CASES.date.astype(str).mask(HULL, value))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"cases": CASES.drop(columns="date")}, "cases has no column date.*rename"),
        ({"cases": CASES[:0]}, "cases has no rows"),
        ({"cases": CASES[~HULL]}, "gaps: Hull, 1954-03-05.*suspect"),
        ({"cases": CASES[CASES.date != "1954-03-05"]}, "gaps: .*1954-03-05.* and 17 more"),
        ({"cases": pd.concat([CASES, CASES[HULL]])}, "duplicates: Hull, 1954-03-05.*one row"),
        ({"cases": replace_count(-1)}, "negative or fractional counts: Hull"),
        ({"cases": replace_count(0.5)}, "negative or fractional counts: Hull"),
        ({"cases": replace_count(np.inf)}, "negative or fractional counts: Hull"),
        ({"cases": replace_count("few")}, "unreadable values of cases: Hull"),
        ({"cases": replace_count(np.nan)}, "gaps: Hull"),
        ({"cases": replace_date("05/03/1954")}, "unreadable values of date.*1952-01-04"),
        ({"cases": replace_date("1954-03-06")}, "out of step.*1954-03-06"),
        ({"cases": replace_date(None)}, "blank town or date"),
        ({"cases": CASES[CASES.date.isin(CASES.date.unique()[::4])]}, "28 days apart"),
        ({"cases": CASES[CASES.town == "Hull"]}, "one town"),
        ({"cases": CASES.assign(cases=CASES.cases * (CASES.town != "Mold"))}, "No case.*Mold"),
        ({"start": "1961"}, "too short.*Widen"),
        ({"start": "1990", "end": None}, "runs from 1944-01-07"),
        ({"start": "spring"}, "start and end.*1952-01-04"),
        ({"towns": TOWNS[TOWNS.town != "Hull"]}, "not in towns: Hull.*spelling"),
        ({"towns": TOWNS.assign(lat=1e5 * TOWNS.lat)}, "impossible coordinates.*degrees"),
        ({"demography": DEMOGRAPHY.query("town != 'Hull'")}, "not in demography: Hull"),
        ({"demography": DEMOGRAPHY.query("year != 1955")}, "lacks positive.*1955"),
        ({"demography": DEMOGRAPHY.assign(births=0)}, "lacks positive births"),
        ({"suspect": SUSPECT.replace("Hull", "Hul")}, "match no report: Hul"),
        ({"entry_age": -1}, "entry_age is -1"),
    ],
)
def test_invalid_input_error_names_cause(overrides, message):
    with pytest.raises(ValueError, match=message):
        prepare_panel(**overrides)


def test_held_out_rejects_missing_reports(panel):
    with pytest.raises(ValueError, match=r"too short.*Hold out fewer"):
        epidemic.extract_held_out(panel, CASES, steps=200)
    with pytest.raises(ValueError, match="gaps: Hull"):
        epidemic.extract_held_out(panel, CASES[CASES.town != "Hull"])
    with pytest.raises(ValueError, match="gap between"):
        epidemic.extract_held_out(panel, CASES[CASES.date != "1962-01-05"])
    with pytest.raises(ValueError, match="gap between"):
        epidemic.extract_held_out(panel, CASES[~CASES.date.dt.year.isin([1962, 1963])])
