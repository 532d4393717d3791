"""Six assets with two factors, whose parameters are known."""

import numpy as np
import pandas as pd
import xarray as xr

from notebooks import markets

ASSETS = list("abcdef")
SOURCES = ["a factor", "b factor", *ASSETS]
LOADINGS = [[1, 0], [0.3, 1], [0.9, 0.2], [0.5, -0.8], [-0.6, 0.7], [0.8, 0.9]]


def build_true_parameters():
    return xr.Dataset(
        {
            "nu": 10.0,
            "level": ("source", [-1.0, -1.5, -3.0, -3.0, -2.5, -2.0, -3.5, -2.0]),
            "persistence": ("path", np.linspace(0.97, 0.9, 9)),
            "vol_of_vol": ("path", np.linspace(0.18, 0.3, 9)),
            "leverage": ("source", [-0.4, 0.2, 0, 0, -0.2, 0.1, 0, -0.3]),
            "loadings": (("asset", "factor"), LOADINGS),
        },
        {"asset": ASSETS, "source": SOURCES, "path": [*SOURCES, markets.MARKET]},
    )


def simulate_market(days, seed):
    dates = pd.date_range("2000-01-01", periods=days)
    return markets.simulate_returns(build_true_parameters(), dates, np.random.default_rng(seed))
