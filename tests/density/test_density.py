"""The compiled density equals PyMC's, for each kind of variable and data."""

import cloudpickle
import numpy as np
import pymc as pm
import pytensor
import pytensor.sparse as ps
import pytensor.tensor as pt
import pytest
from scipy import sparse

from pymc_vb.density.density import Density

RNG = np.random.default_rng(0)
DESIGN = RNG.normal(size=(300, 4))


def build_mixed_model(y):
    with pm.Model(coords={"column": list("abcd")}) as model:
        beta = pm.Normal("beta", dims="column")
        k = pm.Categorical("k", [0.2, 0.3, 0.5])
        centre = pm.Normal("centre", pt.as_tensor([-1.0, 0.0, 4.0])[k])
        scale = pm.Gamma("scale", 2, 1, shape=(2, 1))
        parts = [pm.Normal.dist(centre, [1.0, 2.0, 3.0]), pm.Normal.dist(0, 9, shape=3)]
        pm.Mixture("m", [0.7, 0.3], parts, observed=[0.1, 0.5, 3.0])
        linear = pm.Data("x", DESIGN) @ beta + np.asfortranarray(DESIGN) @ beta[::-1]
        pm.Bernoulli("y", logit_p=0.02 * linear * scale.sum(), observed=pm.Data("outcome", y))
    return model


def evaluate_density(density, point):
    density.condition_on(point)
    gradient = np.zeros(density.layout.n_continuous)
    logp = density.target.logp(density.layout.flatten_point(point), gradient, density.target.memory)
    return logp, gradient


def assert_matches_pymc(density, model):
    point = {
        name: value + RNG.normal(size=value.shape) if value.dtype.kind == "f" else value
        for name, value in model.initial_point().items()
    }
    continuous = [
        model.values_to_rvs[value] for value in density.variables if value.dtype == "float64"
    ]
    logp, gradient = evaluate_density(density, point)
    assert logp == pytest.approx(model.compile_logp(mode="FAST_COMPILE")(point), rel=1e-12)
    expected = model.compile_dlogp(continuous, mode="FAST_COMPILE")(point)
    np.testing.assert_allclose(gradient, expected, rtol=1e-9)


@pytest.fixture
def model():
    return build_mixed_model(RNG.integers(2, size=300))


@pytest.mark.full
def test_density_matches_pymc_after_pickling(model):
    density = Density(model, model.value_vars)
    assert_matches_pymc(density, model)
    assert_matches_pymc(*cloudpickle.loads(cloudpickle.dumps((density, model))))


def test_density_conditions_on_other_variables(model):
    assert_matches_pymc(Density(model, [model.rvs_to_values[model["centre"]]]), model)


def test_refresh_reads_new_data(model):
    density = Density(model, model.value_vars)
    pm.set_data({"x": DESIGN[::-1], "outcome": RNG.integers(2, size=300)}, model=model)
    density.reload_data()
    assert_matches_pymc(density, model)


def test_refresh_handles_resized_variable():
    with pm.Model() as model:
        data = pm.Data("data", np.ones(3))
        pm.Normal("y", pm.Normal("z", shape=data.shape), observed=data)
        density = Density(model, model.value_vars)
        pm.set_data({"data": np.arange(7.0)})
    density.reload_data()
    assert_matches_pymc(density, model)


@pytest.mark.full
@pytest.mark.parametrize("k", [-1, 3, 10**9])
def test_unsupported_discrete_value_is_not_used_as_index(model, k):
    density = Density(model, model.value_vars)
    assert evaluate_density(density, model.initial_point() | {"k": np.array(k)})[0] == np.inf


def test_invalid_parameters_give_zero_density():
    with pm.Model() as model:
        pm.Normal("y", 0, pm.Normal("sd"), observed=1.0)
    assert evaluate_density(Density(model, model.value_vars), {"sd": np.array(-1.0)})[0] == -np.inf


def test_new_constant_data_hits_compile_cache():
    def build_regression(y):
        with pm.Model() as model:
            pm.Normal("y", DESIGN @ pm.Normal("beta", shape=4), observed=y)
        return Density(model, model.value_vars), model

    build_regression(RNG.normal(size=300))
    density, model = build_regression(RNG.normal(size=300))
    assert density.target.logp.stats.cache_hits
    assert_matches_pymc(density, model)


def test_density_accepts_sparse_data():
    matrix = sparse.random(30, 4, density=0.4, format="csr", rng=0)
    with pm.Model() as model:
        beta = pm.Normal("beta", shape=(4, 1))
        pm.Normal("y", ps.structured_dot(pytensor.shared(matrix), beta)[:, 0], observed=np.ones(30))
    assert_matches_pymc(Density(model, model.value_vars), model)


def test_prior_sampler_skips_variables_without_random_method():
    with pm.Model() as model:
        pm.Flat("flat")
        pm.CustomDist("custom", logp=lambda x: -(x**2))
        pm.Normal("normal", 100, 10)
    flat, custom, normal = Density(model, model.value_vars).prior.draws.T
    assert flat.std() == custom.std() == 0
    assert abs(normal.mean() - 100) < 5 < normal.std()
