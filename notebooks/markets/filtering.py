"""Daily updates of a fit, without refitting."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import xarray as xr
from scipy import special

from notebooks.markets.parameters import Parameters
from notebooks.markets.returns import align_weights, to_float_table

#: Quadrature nodes in standard deviations. They extend further up, since shocks raise variances.
_Z_SCORES = np.linspace(-5, 7, 25)[:, None, None]
_ITERATION_COUNT = 4  # damped fixed-point iterations per day
_SIMULATION_COUNT = 50  # simulated returns per posterior draw


class Filter:
    """Normal approximations of the next day's log variances, for each of `draw_count` draws.

    This is assumed-density filtering. A particle filter would collapse, with 30 returns a day.
    `mean` and `variance` have a row for each draw and a column for each path.
    """

    def __init__(self, idata: xr.DataTree, draw_count: int = 200) -> None:
        posterior = idata["posterior"].dataset
        self.assets, self.paths = posterior.indexes["asset"], posterior.indexes["path"]
        self.last_day = posterior.indexes["day"][-1]
        stacked = posterior[list(Parameters._fields)].stack(sample=("chain", "draw"))
        indices = np.unique(np.linspace(0, stacked.sizes["sample"] - 1, draw_count).astype(int))
        self.parameters = Parameters.from_dataset(stacked.isel(sample=indices))
        h, ones = posterior["next_log_variance"], np.ones((indices.size, 1))
        self.mean = ones * h.mean(("chain", "draw")).to_numpy()
        self.variance = ones * h.var(("chain", "draw")).to_numpy()

    def update(self, returns: np.ndarray) -> None:
        """Condition on one day's `returns`, and advance to the next day.

        Each path is updated by quadrature, with the others fixed at their estimates. Changing
        one changes the covariance by rank one, or scales it, so no grid point needs a new solve.
        The returns are taken as Student-t given the variances, which is exact without leverage.
        """
        p, exposures, n = self.parameters, self.parameters.exposures, returns.size
        grid = self.mean + np.sqrt(self.variance) * _Z_SCORES
        estimate = self.mean
        for _ in range(_ITERATION_COUNT):
            variances = np.exp(estimate[:, :-1] + estimate[:, -1:])
            solved = np.linalg.solve((exposures * variances[:, None]) @ exposures.mT, exposures)
            precision, projection = (exposures * solved).sum(1), returns @ solved
            distance, log_change = (projection[:, -n:] @ returns)[:, None], grid - estimate
            change, scaling = variances * np.expm1(log_change[..., :-1]), log_change[..., -1:]
            growth = np.maximum(1 + change * precision, 1e-12)
            distances = np.dstack(
                [distance - change * projection**2 / growth, distance / np.exp(scaling)]
            )
            log_dets = np.dstack([np.log(growth), n * scaling])
            deviances = _Z_SCORES**2 + log_dets + (p.nu + n) * np.log1p(distances / p.nu)
            weights = special.softmax(-deviances / 2, axis=0)
            estimate = (estimate + (weights * grid).sum(0)) / 2

        # Leverage makes each source's standardised move informative about its next shock.
        gain = (p.nu + n) / (p.nu + distances[..., :-1]) / growth
        shock_means, explained = np.zeros((2, *grid.shape))
        shock_means[..., :-1] = p.leverage * np.sqrt(variances + change) * gain * projection
        explained[..., :-1] = p.leverage**2 * np.minimum((variances + change) * gain * precision, 1)
        advanced = p.advance_paths(grid, shock_means)
        self.mean = (weights * advanced).sum(0)
        second_moment = (advanced - self.mean) ** 2 + p.vol_of_vol**2 * (1 - explained)
        self.variance = (weights * second_moment).sum(0)

    def draw_portfolio(self, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw the next day's return on a portfolio with `weights` on the assets."""
        h = rng.normal(self.mean, np.sqrt(self.variance), (_SIMULATION_COUNT, *self.mean.shape))
        moves = self.parameters.draw_moves(h, rng)[0]
        return (moves * (weights @ self.parameters.exposures)).sum(-1).ravel()

    def forecast_value_at_risk(
        self,
        returns: pd.DataFrame,
        weights: pd.Series,
        levels: Sequence[float],
        rng: np.random.Generator,
    ) -> pd.DataFrame:
        """Return the loss quantiles at `levels`, for each day of `returns` after `last_day`.

        Each is forecast before the filter is updated with that day's returns.
        """
        if not all(0.5 < level < 1 for level in levels):
            raise ValueError(
                f"The levels are {list(levels)}. Give fractions, such as 0.95 and 0.99."
            )
        if missing := [asset for asset in self.assets if asset not in returns]:
            raise ValueError(f"The returns lack {missing}. Give every asset that was fitted.")
        returns, exposure = (
            to_float_table(returns[self.assets]),
            align_weights(weights, self.assets).to_numpy(),
        )
        new_returns, rows = returns[returns.index > self.last_day], []
        for day, row in zip(new_returns.index, new_returns.to_numpy(), strict=True):
            magnitudes = np.abs(
                self.draw_portfolio(exposure, rng)
            )  # gains and losses are symmetric
            rows.append(np.quantile(magnitudes, 2 * np.array(levels) - 1))
            self.update(row)
            self.last_day = day
        return pd.DataFrame(rows, new_returns.index, levels)
