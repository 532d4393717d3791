"""A spatial time-series SIR model: prepare the data, fit, check, forecast and score."""

from notebooks.epidemic.baselines import (
    forecast_cycle_average,
    forecast_persistence,
    forecast_seasonal_naive,
)
from notebooks.epidemic.data import Panel, extract_held_out, prepare_panel
from notebooks.epidemic.measles import get_suspect_counts, load_measles
from notebooks.epidemic.model import PARAMETERS, build_model
from notebooks.epidemic.outbreak import Outbreak, draw_from_grid
from notebooks.epidemic.plots import (
    plot_checks,
    plot_forecast,
    plot_recovery,
    plot_reports,
    plot_scenarios,
    plot_transmission,
)
from notebooks.epidemic.scoring import score_forecasts
from notebooks.epidemic.simulation import (
    extract_parameter_draws,
    forecast_cases,
    forecast_rolling,
    predict_one_step,
    simulate_panel,
    simulate_replicates,
)

__all__ = [
    "PARAMETERS",
    "Outbreak",
    "Panel",
    "build_model",
    "draw_from_grid",
    "extract_held_out",
    "extract_parameter_draws",
    "forecast_cases",
    "forecast_cycle_average",
    "forecast_persistence",
    "forecast_rolling",
    "forecast_seasonal_naive",
    "get_suspect_counts",
    "load_measles",
    "plot_checks",
    "plot_forecast",
    "plot_recovery",
    "plot_reports",
    "plot_scenarios",
    "plot_transmission",
    "predict_one_step",
    "prepare_panel",
    "score_forecasts",
    "simulate_panel",
    "simulate_replicates",
]
