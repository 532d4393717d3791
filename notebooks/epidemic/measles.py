"""Measles in 20 towns of England and Wales, 1944 to 1965. The credit is in data/SOURCES.md."""

import pandas as pd

from benchmarks.datasets import DATA_DIRECTORY


def load_measles() -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """Load the weekly reports, the yearly births and populations, and the coordinates."""
    return (
        pd.read_csv(DATA_DIRECTORY / "measles_cases.csv", parse_dates=["date"]),
        pd.read_csv(DATA_DIRECTORY / "measles_demography.csv"),
        pd.read_csv(DATA_DIRECTORY / "measles_towns.csv"),
    )


def get_suspect_counts() -> pd.DataFrame:
    """Return the town and date of the six reports that pypomp marks as suspect."""
    marked = [
        ("London", "1955-08-26"),
        ("Liverpool", "1955-11-18"),
        ("Hull", "1956-07-06"),
        ("Liverpool", "1959-05-01"),
        ("Sheffield", "1961-05-19"),
        ("Nottingham", "1961-09-01"),
    ]
    return pd.DataFrame(
        [(town, pd.Timestamp(day)) for town, day in marked], columns=["town", "date"]
    )
