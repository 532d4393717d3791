"""Factor stochastic volatility for daily returns, with value at risk and its backtest."""

from notebooks.markets.backtest import forecast_ewma, forecast_historical, run_backtest
from notebooks.markets.filtering import Filter
from notebooks.markets.model import MARKET, PARAMETERS, build_factor_model
from notebooks.markets.parameters import simulate_returns
from notebooks.markets.plots import plot_backtest, plot_bands, plot_loadings
from notebooks.markets.returns import compute_returns, load_currency_returns, split_pegs
from notebooks.markets.summaries import (
    compute_correlation,
    compute_filter_error,
    compute_volatility,
)

__all__ = [
    "MARKET",
    "PARAMETERS",
    "Filter",
    "build_factor_model",
    "compute_correlation",
    "compute_filter_error",
    "compute_returns",
    "compute_volatility",
    "forecast_ewma",
    "forecast_historical",
    "load_currency_returns",
    "plot_backtest",
    "plot_bands",
    "plot_loadings",
    "run_backtest",
    "simulate_returns",
    "split_pegs",
]
