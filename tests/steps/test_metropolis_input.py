"""The error messages for invalid input to the Metropolis kernels and the wrappers."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.exceptions import SamplingError

from pymc_vb.steps import (
    Langevin,
    Lazy,
    RandomScan,
    SubMetropolis,
    UMIDMetropolis,
    power_proposal,
)
from tests.steps.running import sample

with pm.Model() as MODEL:
    X, K = pm.Normal("x", shape=2), pm.Poisson("k", 3)
with pm.Model() as OTHER:
    Z = pm.Normal("z")


def propose_walk(x):
    return pm.Normal.dist(x, 1)


def make_builder(proposal=propose_walk, variables=(X,), **options):
    return lambda: SubMetropolis(list(variables), proposal=proposal, **options)


def build_step_pair():
    return [Langevin([X]), UMIDMetropolis([K])]


def propose_without_logp(x):
    return pm.CustomDist.dist(x, random=lambda x, rng, size: rng.normal(x, 1, size))


BUILDERS_BY_MESSAGE = {
    "must be a function from the current value": make_builder(pm.Normal.dist()),
    r"has shape \(\), but x has shape \(2,\)": make_builder(lambda x: pm.Normal.dist()),
    r"has shape \(3, 2\)": make_builder(lambda x: pm.Normal.dist(x, shape=(3, 2))),
    "'x' is continuous": make_builder(lambda x: pm.Poisson.dist(abs(x))),
    "continuous, but its proposal is not": make_builder(
        lambda x: x + pm.Bernoulli.dist(0.5, shape=2)
    ),
    "'k' is discrete": make_builder(propose_walk, [K]),
    "is not random": make_builder(lambda x: x + np.ones(2)),
    "no density that PyMC can derive": make_builder(lambda x: pm.Normal.dist(propose_walk(x))),
    "no density that": make_builder(lambda x: pt.sin(propose_walk(x))),
    "has no density": make_builder(propose_without_logp),
    "pt.switch in place of `if`": make_builder(
        lambda x: propose_walk(x) if x[0] > 0 else propose_walk(-x)
    ),
    "must take an argument for each": make_builder(lambda x, y: propose_walk(x)),
    "returned 1 distributions for 2": make_builder(lambda x, k: propose_walk(x), [X, K]),
    "parameters are invalid": make_builder(power_proposal(1)),
    r"mass must be a number in \[0, 1\].*1.5": make_builder(mass=1.5),
    "mass must be a number.*-0.1": make_builder(mass=-0.1),
    "mass must be a number.*nan": make_builder(mass=np.nan),
    "mass must return one number": make_builder(mass=lambda x: pm.math.sigmoid(x)),
    "mass is .* at a value that the model allows": make_builder(mass=lambda x: abs(x).sum()),
    "space must be one of": make_builder(space="log"),
    "transitions must be a whole number": make_builder(transitions=0),
    "not random variables in the model": make_builder(variables=[Z]),
    "c must be a finite number between 0 and 1": lambda: UMIDMetropolis(c=0),
    "mass and space describe a proposal": lambda: UMIDMetropolis(mass=0.5),
    "metric has shape": lambda: UMIDMetropolis([X], metric=[1.0]),
    r"cannot move the discrete \['k'\]": lambda: Langevin([K]),
    "truncate must be": lambda: Langevin(truncate=-1),
    "b must be": lambda: power_proposal(-1),
    r"must lie in \[0, 1\), not 1": lambda: Lazy(build_step_pair(), 1),
    r"must lie in \[0, 1\), not -0.1": lambda: Lazy(build_step_pair(), -0.1),
    "n must be an integer": lambda: Lazy.binomial(build_step_pair(), 0.5),
    "cannot wrap <class": lambda: Lazy(pm.NUTS),
    r"cannot wrap \[\]": lambda: RandomScan([]),
    "cannot wrap DEMetropolis,": lambda: Lazy([pm.DEMetropolis([X])]),
    "belong to another model": lambda: Lazy(Langevin(model=OTHER)),
    "one entry for each of the 2 steps": lambda: RandomScan(build_step_pair(), [1, 1, 1]),
    "none negative": lambda: RandomScan(build_step_pair(), [2, -1]),
    "not all zero": lambda: RandomScan(build_step_pair(), [0, 0]),
    "must be finite numbers": lambda: RandomScan(build_step_pair(), [1, np.nan]),
    r"\['k'\] has a weight of zero": lambda: RandomScan(build_step_pair(), [1, 0]),
}


@pytest.mark.parametrize("message", BUILDERS_BY_MESSAGE)
def test_invalid_input_is_rejected_before_sampling(message):
    with MODEL, pytest.raises((TypeError, ValueError), match=message):
        BUILDERS_BY_MESSAGE[message]()


def test_langevin_defaults_to_continuous_variables():
    assert [var.name for var in Langevin(model=MODEL).vars] == ["x"]


def test_invalid_mass_during_sampling_raises():
    step = SubMetropolis(proposal=propose_walk, mass=lambda z: 0.5 + abs(z) / 20, model=OTHER)
    with pytest.raises(ValueError, match=r"must lie in \[0, 1\]"):
        sample(step, OTHER, initvals={"z": 30.0})


def test_invalid_start_error_names_variable():
    with pytest.raises(SamplingError, match="'k'"):
        sample(UMIDMetropolis(model=MODEL), MODEL, initvals={"k": -1})
