"""Values of the model's parameters, and returns simulated from them."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr


class Parameters(NamedTuple):
    """Arrays whose last axis is the paths, factors first. Any leading axis is of draws.

    The last path is the market's, which has no `level` or `leverage`. `nu` has a last axis of
    length 1, and `loadings` ends in assets by factors.
    """

    nu: np.ndarray
    level: np.ndarray
    persistence: np.ndarray
    vol_of_vol: np.ndarray
    leverage: np.ndarray
    loadings: np.ndarray

    @classmethod
    def from_dataset(cls, values: xr.Dataset) -> "Parameters":
        """Read a posterior's mean, or its draws stacked along "sample", from `values`."""
        values = values[list(cls._fields)].transpose(
            ..., "source", "path", "asset", "factor", missing_dims="ignore"
        )
        nu, *rest = (values[name].to_numpy() for name in cls._fields)
        return cls(nu[..., None], *rest)

    @property
    def exposures(self) -> np.ndarray:
        """Each asset's loading on each source of risk: the factors, then the assets."""
        *draws, n, _ = self.loadings.shape
        return np.concatenate([self.loadings, np.broadcast_to(np.eye(n), (*draws, n, n))], -1)

    @property
    def means(self) -> np.ndarray:
        """The mean of every path."""
        return np.concatenate([self.level, np.zeros_like(self.nu)], -1)

    def advance_paths(self, h: np.ndarray, shocks: np.ndarray) -> np.ndarray:
        """Return the next day's log variances."""
        return self.means + self.persistence * (h - self.means) + self.vol_of_vol * shocks

    def draw_moves(self, h: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Draw each source's return given the log variances `h`, and each path's next shock."""
        total = h[..., :-1] + h[..., -1:]
        shocks, noise = rng.standard_normal(h.shape), rng.standard_normal(total.shape)
        noise *= np.sqrt(self.nu / rng.chisquare(self.nu, (*h.shape[:-1], 1)))
        mixed = self.leverage * shocks[..., :-1] + np.sqrt(1 - self.leverage**2) * noise
        return np.exp(total / 2) * mixed, shocks


def simulate_returns(
    values: xr.Dataset, days: pd.Index, rng: np.random.Generator
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Simulate returns and log variances on `days`, from one value of each parameter."""
    p = Parameters.from_dataset(values)
    h, moves = np.empty((len(days), p.means.size)), np.empty((len(days), p.level.size))
    today = rng.normal(p.means, p.vol_of_vol / np.sqrt(1 - p.persistence**2))
    for t in range(len(days)):
        h[t] = today
        moves[t], shocks = p.draw_moves(today, rng)
        today = p.advance_paths(today, shocks)
    return (
        pd.DataFrame(moves @ p.exposures.T, days, values.indexes["asset"]),
        pd.DataFrame(h, days, values.indexes["path"]),
    )
