from functools import partial

import numpy as np
import pytest

from benchmarks import known_chains as known
from pymc_vb import variance_bounding


@pytest.fixture
def rng():
    return np.random.default_rng(4)


def assess_each_parameter(draws):
    return [variance_bounding(run) for run in np.moveaxis(draws, 2, 0)]


@pytest.mark.parametrize(
    ("simulate", "sign", "rate"),
    [
        (partial(known.simulate_independence_sampler, scale=0.5), "long_hold", 0.9),
        (known.simulate_cauchy_walk, "slow_tail", 0.4),
    ],
)
def test_non_variance_bounding_chains_are_flagged(rng, simulate, sign, rate):
    assert (
        np.mean(
            [sign in result["sign"] for result in assess_each_parameter(simulate(rng, size=30))]
        )
        >= rate
    )


@pytest.mark.parametrize(
    "simulate",
    [
        known.simulate_cauchy_independence,
        partial(known.simulate_umid_mixture, scale=0.5),
        partial(known.simulate_power_proposal, b=2),
        partial(known.simulate_langevin, max_drift=1),
    ],
)
def test_variance_bounding_chains_are_not_flagged(rng, simulate):
    assert (
        np.mean([r["evidence_against"] for r in assess_each_parameter(simulate(rng, size=20))])
        <= 0.05
    )


def test_many_parameters_and_discrete_holds_are_not_flagged(rng):
    slow = known.simulate_autoregression(rng, 0.8, 100)
    result = variance_bounding({"x": slow, "rare": slow > 2.5, "clipped": slow.clip(min=1.5)})
    assert not result["evidence_against"]
    assert "never prove" in result["verdict"].item()


def test_sign_names_parameter_and_remedy(rng):
    draws = known.simulate_autoregression(rng, 0, 3)
    draws[1, 300:340, 2] = draws[1, 300, 2]
    sign = variance_bounding(draws).sel(sign="long_hold")
    assert sign["parameter"] == "x[2]"
    assert "40 draws" in sign["reason"].item()
    assert "random walk" in sign["remedy"].item()


def test_all_nan_draws_give_one_sign():
    assert variance_bounding(np.full((4, 200), np.nan))["sign"].values.tolist() == ["non_finite"]


def test_chains_in_separate_modes_have_shrinking_gap(rng):
    draws = known.simulate_faulty_chains(rng, "One chain stuck in another mode")
    assert "shrinking_gap" in variance_bounding(draws)["sign"]
