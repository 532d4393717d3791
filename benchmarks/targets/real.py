"""Models of real data, of kinds that the sampler's defaults were not tuned on."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt

from benchmarks.datasets import DATA_DIRECTORY
from benchmarks.targets.target import Target


def _load_returns(day_count: int) -> pd.DataFrame:
    """Load the last `day_count` log returns of the ECB's reference rates, in per cent."""
    return (
        100
        * np.log(pd.read_csv(DATA_DIRECTORY / "ecb_fx_30.csv", index_col="date")).diff()[
            -day_count:
        ]
    )


def _load_cases(fortnight_count: int) -> pd.DataFrame:
    """Load measles reports in two-week steps from 1950, with a column for each town."""
    weekly = pd.read_csv(DATA_DIRECTORY / "measles_cases.csv").pivot(
        index="date", columns="town", values="cases"
    )
    weekly = weekly["1950":][: 2 * fortnight_count]
    return weekly.groupby(np.arange(len(weekly)) // 2).sum()


def build_measles_transmission(seed: int) -> Target:
    """Build a negative binomial autoregression in 20 towns, with seasonal and town effects."""
    cases = _load_cases(105).to_numpy()
    log_previous, season = np.log1p(cases[:-1]), np.arange(104) % 26
    with pm.Model() as model:
        town = pm.Normal("town", pm.Normal("level"), pm.HalfNormal("spread"), shape=20)
        seasonal = pm.ZeroSumNormal("seasonal", 0.5, shape=26)[season, None]
        mean = pt.exp(town + seasonal + pm.Normal("mixing", 1, 0.3) * log_previous)
        pm.NegativeBinomial("cases", mean, pm.Exponential("size", 0.1), observed=cases[1:])
    return Target(model)


def build_measles_fadeouts(seed: int) -> Target:
    """Build an ordered logistic regression of a fortnight's outbreak size on the previous two."""
    cases = _load_cases(102).to_numpy()
    lags = np.log1p(np.column_stack([cases[1:-1].ravel(), cases[:-2].ravel()]))
    with pm.Model() as model:
        ordered = pm.distributions.transforms.ordered
        cutpoints = pm.Normal("cuts", [0, 3, 6, 9], 5, transform=ordered)
        size = np.digitize(cases[2:].ravel(), [1, 5, 30, 200])
        eta = lags @ pm.Normal("beta", 0, 2, shape=2)
        pm.OrderedLogistic("size", eta, cutpoints, observed=size, compute_p=False)
    return Target(model)


def build_currency_correlations(seed: int) -> Target:
    """Build a multivariate Student-t with an LKJ prior, for six currencies over 500 days."""
    returns = _load_returns(500)[["USD", "JPY", "GBP", "CAD", "AUD", "NZD"]].to_numpy()
    with pm.Model() as model:
        cholesky = pm.LKJCholeskyCov(
            "root", n=6, eta=2, sd_dist=pm.HalfNormal.dist(), store_in_trace=False
        )[0]
        mean = pm.Normal("mean", 0, 0.2, shape=6)
        pm.MvStudentT(
            "returns", nu=pm.Gamma("nu", 2, 0.1), mu=mean, chol=cholesky, observed=returns
        )
    return Target(model)


def build_currency_basket(seed: int) -> Target:
    """Build a robust regression of SGD on 29 currencies, with a shrinkage prior."""
    returns = _load_returns(750)
    y, x = returns.pop("SGD").to_numpy(), returns.to_numpy()
    with pm.Model() as model:
        scale = pm.HalfNormal("global", 0.1) * pm.HalfStudentT("local", nu=3, shape=29)
        mean = x @ (scale * pm.Normal("z", shape=29))
        pm.StudentT("y", nu=4, mu=mean, sigma=pm.HalfNormal("sd", 0.5), observed=y)
    return Target(model)


def build_volatility_curve(seed: int) -> Target:
    """Build sterling's log volatility over 2,000 days as a Hilbert-space Gaussian process."""
    returns = _load_returns(2000)["GBP"].to_numpy()
    with pm.Model() as model:
        kernel = pm.gp.cov.Matern52(1, ls=pm.LogNormal("length", -2.5, 0.5))
        process = pm.gp.HSGP(m=[80], c=1.3, cov_func=pm.HalfNormal("height", 0.5) ** 2 * kernel)
        log_sd = pm.Normal("level", -1, 1) + process.prior("f", X=np.linspace(-1, 1, 2000)[:, None])
        pm.Laplace("returns", 0, pt.exp(log_sd), observed=returns)
    return Target(model)


TARGETS = [
    build_measles_transmission,
    build_measles_fadeouts,
    build_currency_correlations,
    build_currency_basket,
    build_volatility_curve,
]
