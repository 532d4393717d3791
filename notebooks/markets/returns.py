"""Daily returns: from prices, and checked before they are modelled."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import pandas as pd

from benchmarks.datasets import DATA_DIRECTORY

MIN_DAY_COUNT = 30  # fewer returns do not identify the volatility paths


def load_currency_returns() -> pd.DataFrame:
    """Load the daily returns in euros of 30 currencies, from the ECB's reference rates."""
    file = DATA_DIRECTORY / "ecb_fx_30.csv"
    return compute_returns(1 / pd.read_csv(file, index_col="date", parse_dates=True))


def compute_returns(prices: pd.DataFrame) -> pd.DataFrame:
    """Return log returns in per cent, from `prices` with a row per day and a column per asset."""
    prices = to_float_table(prices, "prices")
    if (non_positive := prices.columns[(prices <= 0).any()]).size:
        raise ValueError(
            f"The prices of {list(non_positive)} are not all positive. If these are "
            "returns already, pass them to the model as they are, in per cent."
        )
    return 100 * np.log(prices).diff().iloc[1:]


def split_pegs(
    returns: pd.DataFrame, weights: pd.Series, pegs: Mapping[Hashable, Hashable]
) -> tuple[pd.DataFrame, pd.Series]:
    """Measure each pegged asset against its peg, with weights that give the same portfolio.

    Otherwise the data show how far the two differ, and not whose noise that is.
    """
    if unknown := [name for name in (*pegs, *pegs.values()) if name not in returns]:
        raise ValueError(f"The pegs name {unknown}. Use columns of the returns.")
    if chained := [peg for peg in pegs.values() if peg in pegs]:
        raise ValueError(f"{chained} are both pegs and pegged. Name the asset that floats.")
    returns, weights = validate_returns(returns), align_weights(weights, returns.columns)
    for pegged, peg in pegs.items():
        returns[pegged] -= returns[peg]
        weights[peg] += weights[pegged]
    return returns, weights


def align_weights(
    weights: pd.Series | Mapping[Hashable, float], assets: Sequence[Hashable]
) -> pd.Series:
    """Return `weights` reindexed to `assets`, with zero for each missing asset."""
    weights = pd.Series(weights, dtype=float)
    if unknown := [name for name in weights.index if name not in assets]:
        raise ValueError(f"The weights name {unknown}. Label them by columns of the returns.")
    if not (np.isfinite(weights).all() and weights.any()):
        raise ValueError("The weights must be finite, and not all zero.")
    return weights.reindex(assets, fill_value=0.0)


def validate_returns(returns: pd.DataFrame) -> pd.DataFrame:
    """Return `returns` as floats sorted by day, or raise if the model cannot fit them."""
    returns = to_float_table(returns)
    if len(returns) < MIN_DAY_COUNT:
        raise ValueError(f"There are {len(returns)} days of returns. Give {MIN_DAY_COUNT} or more.")
    if (constant := returns.columns[(returns == 0).mean() > 0.5]).size:
        raise ValueError(
            f"The returns of {list(constant)} are zero on most days, which a volatility cannot "
            "describe. Leave those assets out."
        )
    if not 0.05 < (median_sd := returns.std().median()) < 20:
        raise ValueError(
            f"The median asset's returns have a standard deviation of {median_sd:.2g}, but "
            "the priors are for daily returns in per cent. Multiply fractions by 100, or use "
            "`compute_returns`."
        )
    return returns


def to_float_table(table: pd.DataFrame, name: str = "returns") -> pd.DataFrame:
    """Return a copy of `table` as finite floats, in the order of its days."""
    if not isinstance(table, pd.DataFrame):
        raise TypeError(f"Give the {name} as a DataFrame, with a column for each asset.")
    if non_numeric := list(table.select_dtypes(exclude="number").columns):
        raise ValueError(
            f"The columns {non_numeric} of the {name} are not numbers. Put the dates in the "
            "index with `set_index`, and keep a column for each asset."
        )
    if pd.api.types.is_string_dtype(table.index.dtype):  # text would sort in the wrong order
        days = pd.to_datetime(table.index, format="ISO8601", errors="coerce")
        if days.hasnans:
            raise ValueError(
                f"The {name} have the day {table.index[days.isna()][0]!r}. Write dates as "
                "2020-12-31, or convert the index with `pd.to_datetime`."
            )
        table = table.set_axis(days)
    for kind, labels in (("days", table.index), ("assets", table.columns)):
        if labels.has_duplicates:
            repeated = list(labels[labels.duplicated()][:3])
            raise ValueError(f"The {name} repeat the {kind} {repeated}. Keep one of each.")
    table = table.astype(float).sort_index()
    if (non_finite := table.columns[~np.isfinite(table).all()]).size:
        raise ValueError(
            f"The {name} of {list(non_finite)} have missing or infinite values. Drop those "
            "days with `dropna`, or leave those assets out."
        )
    return table
