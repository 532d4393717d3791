"""Metric plugins: correlation factors. See `core.metric` for the interface."""

from pymc_vb.core.metric import CorrelationFactor
from pymc_vb.metrics import low_rank

#: Every factor type. `fit_metric` fits each and selects the lowest estimated trajectory cost.
FACTORS: list[type[CorrelationFactor]] = [
    low_rank.LowRankFactor,
]
