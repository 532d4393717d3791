"""A factor stochastic volatility model with heavy tails and leverage."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from notebooks.markets.pilot import Pilot, run_pilot
from notebooks.markets.returns import validate_returns

PARAMETERS = ["nu", "level", "persistence", "vol_of_vol", "leverage", "free_loadings"]
MARKET = "whole market"


def build_factor_model(returns: pd.DataFrame, anchors: Sequence[Hashable]) -> pm.Model:
    """Build a model of `returns` with one factor for each of `anchors`, and noise for each asset.

    Every factor and asset has a path of log variances h, an AR(1) process with standard normal
    shocks η. One more path m, the market's, has a mean of zero and adds to them all. With
    C = [loadings, I], s = exp((h + m) / 2) and ρ the leverage, a day's returns are multivariate
    Student-t, with location C (ρ s η) and scale matrix C diag((1 − ρ²) s²) Cᵀ. Here η is the shock
    that takes h to the next day.

    Parameters
    ----------
    returns : DataFrame
        Log returns in per cent, with a row for each day and a column for each asset.
    anchors : sequence of column names
        The k-th has a loading of 1 on factor k and of 0 on later factors, which fixes their
        signs, scales and order. Choose assets that lead distinct groups.
    """
    returns, anchors = validate_returns(returns), list(anchors)
    assets, k = list(returns.columns), len(anchors)
    if not (0 < k == len(set(anchors) & set(assets)) <= (len(assets) - 1) // 2):
        raise ValueError(
            f"The anchors are {anchors}. Give a list of distinct columns of the returns: at least "
            f"one, and fewer than half of {assets}."
        )
    rows, factors = [assets.index(a) for a in anchors], [f"{a} factor" for a in anchors]
    fixed = np.full((len(assets), k), np.nan)
    fixed[rows] = np.where(np.tri(k, k, -1), np.nan, np.eye(k))
    free = np.nonzero(np.isnan(fixed))
    coords = {
        "day": returns.index,
        "asset": assets,
        "factor": factors,
        "source": [*factors, *map(str, assets)],
        "path": [*factors, *map(str, assets), MARKET],
        "loading": [f"{assets[i]} on {factors[j]}" for i, j in zip(*free, strict=True)],
    }
    with pm.Model(coords=coords) as model:
        nu = pm.Gamma("nu", 2, 0.1)
        level = pm.Normal("level", -3, 2, dims="source")
        persistence = pm.Beta("persistence", 60, 4, dims="path")
        vol_of_vol = pm.LogNormal("vol_of_vol", np.log(0.2), 0.5, dims="path")
        leverage = pm.TruncatedNormal("leverage", 0, 0.2, lower=-1, upper=1, dims="source")
        loadings = pt.as_tensor(np.nan_to_num(fixed))[free].set(
            pm.Normal("free_loadings", 0, 1, dims="loading")
        )
        pm.Deterministic("loadings", loadings, dims=("asset", "factor"))

        pilot = run_pilot(returns.to_numpy(), rows)
        levels, leverages = (pt.concatenate([x, [0.0]]) for x in (level, leverage))
        h, shocks = _build_paths(levels, persistence, vol_of_vol, leverages, pilot)
        pm.Deterministic("log_variance", h[:-1], dims=("day", "path"))
        pm.Deterministic("next_log_variance", h[-1], dims="path")

        total = h[:-1, :-1] + h[:-1, -1:]
        moves = leverage * pt.exp(total / 2) * shocks[:, :-1]
        residuals = returns.to_numpy() - moves[:, :k] @ loadings.T - moves[:, k:]
        log_scales = total + pt.log1p(-(leverage**2))
        pm.Potential("returns", compute_factor_t_logp(residuals, loadings, log_scales, nu, k).sum())
    return model


def compute_factor_t_logp(
    residuals: TensorVariable,
    loadings: TensorVariable,
    log_scales: TensorVariable,
    nu: TensorVariable,
    k: int,
) -> TensorVariable:
    """Return each day's multivariate Student-t log density, with `k` factors integrated out.

    By Woodbury's identity, a day needs only a k by k system. All days' are eliminated together.
    """
    n, precision = residuals.shape[1], pt.exp(-log_scales)
    weighted = residuals * precision[:, k:]
    products = (loadings.T[:, None] * loadings.T[None]).reshape((k * k, -1))
    system = (products @ precision[:, k:].T).reshape((k, k, -1))
    system += np.eye(k)[..., None] * precision[:, :k].T
    projection = loadings.T @ weighted.T
    distance, log_det = (residuals * weighted).sum(1), log_scales.sum(1)
    for _ in range(k):
        pivot, column = system[0, 0], system[1:, 0]
        distance, log_det = distance - projection[0] ** 2 / pivot, log_det + pt.log(pivot)
        projection = projection[1:] - column * (projection[0] / pivot)
        system = system[1:, 1:] - column[:, None] * (column / pivot)
    constant = pt.gammaln((nu + n) / 2) - pt.gammaln(nu / 2) - n / 2 * pt.log(nu * np.pi)
    return constant - log_det / 2 - (nu + n) / 2 * pt.log1p(distance / nu)


def _build_paths(
    level: TensorVariable,
    persistence: TensorVariable,
    vol_of_vol: TensorVariable,
    leverage: TensorVariable,
    pilot: Pilot,
) -> tuple[TensorVariable, TensorVariable]:
    """Build stationary AR(1) paths that extend one day past the data, and their shocks.

    The data constrain only a path's low frequencies, so it mixes slowly both centred and
    non-centred. With a day's information fixed at the pilot's estimate, its posterior is
    close to another AR(1) process. The free variables are that process's shocks, which are then
    near standard normal whatever the parameters (after Kleppe, 2019). A potential swaps their
    nominal prior for the true one.
    """
    first, later = pm.Normal("first", dims="path"), pm.Normal("later", dims=("day", "path"))
    precision_diagonal = 1 + persistence**2 + pilot.information * vol_of_vol**2
    shrinkage = 2 / (precision_diagonal + pt.sqrt(precision_diagonal**2 - 4 * persistence**2))
    ar_coefficient, step = persistence * shrinkage, vol_of_vol * pt.sqrt(shrinkage)
    initial_sd = step / pt.sqrt(1 - ar_coefficient**2)
    deviations = pytensor.scan(
        lambda innovation, previous, ar_coefficient: ar_coefficient * previous + innovation,
        sequences=[step * (later + leverage * pilot.innovations)],
        outputs_info=[initial_sd * first],
        non_sequences=[ar_coefficient],
        return_updates=False,
    )
    data_weight = 1 / (1 + (1 - persistence) ** 2 / (pilot.information * vol_of_vol**2))
    centred_path = pt.concatenate([(initial_sd * first)[None], deviations]) + data_weight * (
        pilot.level - level
    )
    shocks = (centred_path[1:] - persistence * centred_path[:-1]) / vol_of_vol

    stationary = vol_of_vol / pt.sqrt(1 - persistence**2)
    log_jacobian = pt.log(initial_sd / stationary) + len(pilot.innovations) / 2 * pt.log(shrinkage)
    start = first**2 - (centred_path[0] / stationary) ** 2
    pm.Potential("paths", (log_jacobian + start / 2).sum() + (later**2 - shocks**2).sum() / 2)
    return level + centred_path, shocks
