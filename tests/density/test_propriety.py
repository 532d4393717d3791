"""Non-identifiable directions under flat priors are rejected, and proper posteriors are not."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.exceptions import SamplingError

import pymc_vb as vb
from pymc_vb.density.layout import Layout
from pymc_vb.density.propriety import ProprietyChecks
from tests.steps.running import sample

ROW_COUNT = 60
GROUP = np.arange(ROW_COUNT) % 3
X, Z, NOISE = np.random.default_rng(0).normal(size=(3, ROW_COUNT))
RING = np.roll(np.eye(ROW_COUNT, dtype=int), 1, 0) + np.roll(np.eye(ROW_COUNT, dtype=int), -1, 0)


def add_observations(predictor, link="identity", unit=1.0):
    noise = np.random.default_rng(1).normal(size=predictor.shape.eval())
    if link == "logit":
        pm.Bernoulli("y", logit_p=predictor, observed=noise > 0)
    elif link == "log":
        pm.Poisson("y", pt.exp(predictor), observed=np.rint(np.exp(noise + 1)))
    else:
        pm.Normal("y", predictor, pm.HalfFlat("sigma"), observed=unit * noise)


def build_dummies(level_count=3, prior=pm.Flat, constraint_sd=None, **options):
    effect = pm.Flat("effect", shape=level_count)
    if constraint_sd:
        pm.Potential("constraint", -((effect.sum() / constraint_sd) ** 2) / 2)
    add_observations(
        prior("intercept") + effect[np.arange(60 + 3 * level_count) % level_count], **options
    )


def build_bounded_dummies():
    build_dummies()
    pm.Potential("bounds", pt.where(abs(pm.modelcontext(None)["intercept"]) < 1e20, 0, -np.inf))


def build_uniform_location():
    centre = pm.Flat("centre")
    pm.Uniform("y", centre - 1e15, centre + 1e15, observed=X)


def build_regression(*columns, **options):
    add_observations(np.column_stack(columns) @ pm.Flat("beta", shape=len(columns)), **options)


def build_crossed_factors():
    first, second = pm.Flat("first", shape=3), pm.Flat("second", shape=4)
    add_observations(first[GROUP] + second[np.arange(ROW_COUNT) % 4] + pm.Flat("slope") * X)


def build_unconstrained_icar():
    field = pm.Flat("field", shape=ROW_COUNT)
    pm.Potential("icar", -(field @ (0.3 * (2 * np.eye(ROW_COUNT) - RING)) @ field) / 2)
    add_observations(pm.Flat("intercept") + field, "log")


def build_hierarchy():
    add_observations(pm.Flat("intercept") + pm.Normal("effect", pm.Flat("mean"), shape=3)[GROUP])


def build_softmax():
    pm.Categorical("y", logit_p=X[:, None] * pm.Flat("beta", shape=3), observed=GROUP)


def build_decay():
    add_observations(pm.Flat("offset") + pm.Flat("amplitude") * pt.exp(pm.Normal("rate") * X))


def build_single_potential():
    a, b = pm.Flat("a"), pm.Flat("b")
    pm.Potential("all", -((1e3 + X - a - b) ** 2).sum() - pt.log1p(a**2))


def find_errors(build):
    """Return the messages for the initial point and a jittered one, with no coordinate axis."""
    with pm.Model() as model:
        build()
    point = model.initial_point(0)
    layout = Layout(model.value_vars, {name: value.shape for name, value in point.items()})
    rays, jitter = (
        ProprietyChecks(model, layout),
        np.random.default_rng(0).uniform(-1, 1, layout.size),
    )
    starts = point, layout.update_point(point, layout.flatten_point(point) + jitter)
    return [rays.check_initial_point(start, lambda position: -np.inf) for start in starts]


DUMMY_NAMES = "'effect', 'intercept'"
IMPROPER_MODELS = {
    "logistic": (lambda: build_dummies(link="logit"), DUMMY_NAMES),
    "Poisson": (lambda: build_dummies(link="log"), DUMMY_NAMES),
    "large data": (lambda: build_dummies(unit=1e10), DUMMY_NAMES),
    "positive intercept": (lambda: build_dummies(prior=pm.HalfFlat), DUMMY_NAMES),
    "1,000 dummies": (lambda: build_dummies(1000), DUMMY_NAMES),
    "5,000 dummies": (lambda: build_dummies(5000), DUMMY_NAMES),
    "crossed factors": (build_crossed_factors, "'first', 'second'"),
    "collinear": (lambda: build_regression(X, Z, 0.1 * X - 0.7 * Z), "'beta'"),
    "mixed units": (lambda: build_regression(1e10 * X, 1e-10 * Z, X + Z), "'beta'"),
    "logistic, large units": (lambda: build_regression(1e10 * X, Z, X + Z, link="logit"), "'beta'"),
    "also near-collinear": (lambda: build_regression(X, X + 1e-9 * NOISE, Z, 3 * Z), "'beta'"),
    "ICAR": (build_unconstrained_icar, "'field', 'intercept'"),
    "hierarchy": (build_hierarchy, "'intercept', 'mean', 'effect'"),
    "softmax": (build_softmax, "'beta'"),
}
PROPER_MODELS = {
    "near-collinear": lambda: build_regression(X, X + 1e-12 * Z),
    "large offset": lambda: build_regression(np.ones(ROW_COUNT), 1e10 + X),
    "small units": lambda: build_regression(1e-10 * X, 1e-10 * Z, link="logit"),
    "mixed units": lambda: build_regression(1e10 * X, 1e-10 * Z),
    "soft sum-to-zero": lambda: build_dummies(constraint_sd=1e-3),
    "weak constraint, large data": lambda: build_dummies(constraint_sd=1e16, unit=1e10),
    "very weak constraint": lambda: build_dummies(constraint_sd=1e30, link="log"),
    "wide uniform likelihood": build_uniform_location,
    "distant bounds": build_bounded_dummies,
    "proper intercept": lambda: build_dummies(prior=lambda name: pm.Normal(name, 0, 1e15)),
    "pm.ICAR": lambda: add_observations(pm.Flat("intercept") + pm.ICAR("field", W=RING), "log"),
    "collinear only at the initial point": build_decay,
    "heavy tail in a large term": build_single_potential,
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.full] * ("1,000" in n)) for n in IMPROPER_MODELS]
)
def test_invariant_direction_is_reported_with_its_variables(name):
    build, expected = IMPROPER_MODELS[name]
    for message in find_errors(build):
        assert f"direction in {expected}, which" in message


@pytest.mark.parametrize("name", PROPER_MODELS)
def test_proper_posterior_is_accepted(name):
    assert find_errors(PROPER_MODELS[name]) == [None, None]


@pytest.mark.full
def test_sampling_rejects_intercept_with_full_dummy_coding():
    with pm.Model() as model:
        build_dummies()
    with pytest.raises(SamplingError, match=f"improper.*{DUMMY_NAMES}.*proper prior"):
        sample(vb.TAHMC(model=model), model)
