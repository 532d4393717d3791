"""The evidence is that of the normalised model, or is rejected."""

import numpy as np
import pymc as pm
import pytest
from pymc.distributions import transforms
from pymc.distributions.transforms import Interval
from scipy import stats

import pymc_vb as vb
from pymc_vb.analysis.normalisation import compute_log_correction
from tests.steps.tempering import MAX_Z_SCORE, run_sampler

ASCENDING = np.array([0.1, 0.3, 0.6])


def estimate_evidence(add_variables):
    with pm.Model() as model:
        add_variables()
    return vb.log_evidence(run_sampler(model, 300), model=model)


@pytest.mark.full
@pytest.mark.parametrize(
    ("add_variables", "order_count"),
    [
        (
            lambda: pm.Normal(
                "x", pm.Normal("m"), shape=3, transform=transforms.ordered, initval=ASCENDING
            ),
            6,
        ),
        (
            lambda: pm.HalfNormal(
                "x", shape=(2, 3), transform=transforms.ordered, initval=np.tile(ASCENDING, (2, 1))
            ),
            36,
        ),
        (
            lambda: pm.Gamma(
                "x",
                2,
                1,
                shape=3,
                default_transform=transforms.Ordered(positive=True),
                initval=ASCENDING,
            ),
            6,
        ),
        (
            lambda: pm.Dirichlet(
                "x", np.full(3, 2.0), transform=transforms.ordered, initval=ASCENDING
            ),
            2,
        ),
        (lambda: pm.Gamma("x", 2, 1, default_transform=transforms.log_exp_m1), 1),
    ],
    ids=["hierarchical", "chained, in rows", "positive", "simplex", "another transform"],
)
def test_evidence_without_data_is_one(add_variables, order_count):
    result = estimate_evidence(add_variables)
    assert result["prior_correction"] == pytest.approx(np.log(order_count))
    assert abs(result["log_evidence"]) < MAX_Z_SCORE * result["se"] < 0.1


@pytest.mark.full
@pytest.mark.parametrize(
    ("add_variables", "message"),
    [
        (lambda: pm.Normal("x", ASCENDING, transform=transforms.ordered), "not exchangeable"),
        (
            lambda: pm.Normal(
                "x", shape=3, transform=transforms.Ordered(positive=True), initval=ASCENDING
            ),
            "negative part",
        ),
        (lambda: pm.Normal("x", 1, transform=transforms.log), "excludes part"),
        (
            lambda: pm.Uniform("x", -1, 1, default_transform=Interval(0, 1), initval=0.5),
            "excludes part",
        ),
    ],
    ids=["different priors", "positive", "truncated", "narrow interval"],
)
def test_prior_truncated_by_unknown_fraction_is_rejected(add_variables, message):
    with pytest.raises(ValueError, match=message):
        estimate_evidence(add_variables)


def compute_correction(add_variables):
    with pm.Model() as model:
        add_variables()
    return compute_log_correction(model, [model.initial_point(0)])


def bound_by_parent(prior, **options):
    lower = pm.Uniform("lower", -10, 0, initval=-9)
    transform = Interval(bounds_fn=lambda *_: (lower, None))
    return prior("x", default_transform=transform, initval=0.5, **options)


TRUNCATED_PRIORS = {
    "small units": lambda: pm.Uniform("x", 0, 3e-20, default_transform=Interval(0, 2e-20)),
    "one entry": lambda: pm.Uniform("x", [0, 0, -0.1], 1, default_transform=Interval(0, 1)),
    "variable bound": lambda: bound_by_parent(pm.Normal),
    "variable support": lambda: pm.Uniform(
        "x", 0, pm.Exponential("upper", 1), default_transform=Interval(0, 2)
    ),
    "chained": lambda: pm.HalfNormal("x", transform=transforms.log, initval=2),
    "zero sum in small units": lambda: pm.Normal(
        "x", 0, 1e-10, shape=3, transform=transforms.ZeroSumTransform([-1])
    ),
    "positive order": lambda: pm.Uniform(
        "x",
        -0.05,
        1,
        shape=3,
        default_transform=transforms.Ordered(positive=True),
        initval=ASCENDING,
    ),
}


@pytest.mark.parametrize("name", TRUNCATED_PRIORS)
def test_transform_narrower_than_support_is_rejected(name):
    with pytest.raises(ValueError, match="'x' excludes part"):
        compute_correction(TRUNCATED_PRIORS[name])


@pytest.mark.full
def test_transforms_that_cover_the_support_need_no_correction():
    def add_variables():
        bound_by_parent(pm.HalfNormal)
        upper = pm.Gamma("upper", 2, 1, default_transform=transforms.log_exp_m1)
        pm.Uniform("equal", -1, 1, default_transform=Interval(-1, 1))
        pm.Uniform("wider", 0, upper, default_transform=transforms.log)
        pm.TruncatedNormal("truncated", lower=-1, upper=upper)
        pm.Dirichlet("sparse", np.full(3, 1e-3))
        pm.ZeroSumNormal("effects", shape=3)
        pm.LKJCholeskyCov("factor", n=3, eta=1, sd_dist=pm.HalfNormal.dist())
        pm.LKJCorr("correlation", n=3, eta=1)

    assert compute_correction(add_variables) == 0


def test_random_walk_with_flat_initial_distribution_is_rejected():
    def build_random_walk():
        path = pm.GaussianRandomWalk("path", init_dist=pm.Flat.dist(), steps=3)
        pm.Normal("y", path, observed=np.zeros(4))

    with pytest.raises(ValueError, match="'path' is improper"):
        estimate_evidence(build_random_walk)


@pytest.mark.full
@pytest.mark.parametrize(("name", "dim"), [("sample", "site"), ("x", "sample")])
def test_variable_or_dimension_can_be_named_sample(name, dim):
    with pm.Model(coords={dim: ["a", "b"]}) as model:
        pm.Normal("y", pm.Normal(name, dims=dim), observed=[1.0, 2.0])
        idata = run_sampler(model, step=vb.TAHMC(warm_start=run_sampler(model, 200)))
        result = vb.log_evidence(idata)
    exact = stats.norm.logpdf([1, 2], 0, 2**0.5).sum()
    assert abs(result["log_evidence"] - exact) < MAX_Z_SCORE * result["se"] < 0.1
