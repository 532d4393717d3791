"""Integrated latent blocks, against PyMC's joint density by enumeration and by Gaussian algebra."""

from itertools import product

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

from pymc_vb.density.density import OPTIMISED, Density
from pymc_vb.density.dependence import Trace
from pymc_vb.density.latent_blocks import selection
from pymc_vb.density.latent_blocks.discrete import ChainBlock, LabelBlock
from pymc_vb.density.latent_blocks.forward_backward import ForwardBackward
from pymc_vb.density.variables import count_categories, get_logp_factors

SIZE = 4  # entries of a block, few enough to enumerate


@pytest.fixture(autouse=True)
def allow_small_blocks(monkeypatch):
    monkeypatch.setattr(selection, "_MIN_BLOCK_SIZE", SIZE)


def add_indexed_labels(rng):
    z = pm.Categorical("z", pm.Dirichlet("w", np.ones(3)), shape=SIZE)
    p = pm.Beta("p", 2, 2, shape=(3, 2))
    pm.Bernoulli("y", p[z], observed=rng.integers(2, size=(SIZE, 2)))


def add_impossible_labels(rng):
    z = pm.Bernoulli("z", pm.Beta("psi", 2, 2), shape=SIZE)
    pm.Binomial("y", 3, z * pm.Beta("p", 2, 2), observed=rng.integers(2, size=SIZE))


def add_invalid_parameters(rng):
    """Category 1 gives some entries a negative sd, which PyMC checks for all entries at once."""
    z = pm.Bernoulli("z", 0.4, shape=SIZE)
    sd = pm.LogNormal("sd", 0, 0.1) - z * rng.permutation(np.arange(SIZE) % 2) * 5 + z / 2
    pm.Normal("y", 0, sd, observed=rng.normal(size=SIZE))


def add_grouped_labels(rng):
    """Each label has any number of observations, and some observations have no label."""
    z = pm.Bernoulli("z", 0.3, shape=(2, SIZE // 2)).T.ravel()
    mean = pt.concatenate([z[rng.integers(SIZE, size=11)], np.ones(2)]) * pm.Normal("shift")
    pm.Potential("fit", -2 * ((mean - rng.normal(size=13)) ** 2).sum())


def add_chain(rng, shape=(SIZE,), axis=0):
    z = pt.moveaxis(pm.Bernoulli("z", 0.4, shape=shape), axis, 0)
    transitions = pm.Dirichlet("transitions", np.ones(2), shape=(2, 2))
    pm.Potential("links", pt.log(transitions[z[:-1], z[1:]]))
    pm.Normal("y", z * pm.Normal("shift"), observed=rng.normal(size=z.type.shape))


def add_chains_in_columns(rng):
    add_chain(rng, (SIZE // 2, 2), 0)


def add_left_to_right_chain(rng):
    z = pm.Categorical("z", np.ones(3) / 3, shape=SIZE)
    rate, step = pm.Beta("rate", 2, 2), z[1:] - z[:-1]
    pm.Potential("links", pt.log(pt.eq(step, 0) * (1 - rate) + pt.eq(step, 1) * rate).sum())
    pm.Normal("y", 40 * z, observed=40 * rng.permutation(SIZE) / 4)


def add_centred_effects(rng):
    u = pm.Normal("u", pm.Normal("mu"), pm.HalfNormal("tau"), shape=SIZE)
    group = rng.integers(SIZE - 1, size=20)
    pm.Normal(
        "y", u[group] * rng.normal(size=20), pm.HalfNormal("sd"), observed=rng.normal(size=20)
    )


def add_noncentred_matrix(rng):
    u = pm.Normal("u", shape=(2, SIZE // 2)) * pm.HalfNormal("tau", shape=(2, 1))
    design = np.eye(SIZE)[rng.integers(SIZE, size=12)]
    mean = pt.where(rng.random(12) < 0.7, design @ u.T.ravel() / 3, 1.0) - pm.Normal("mu")
    pm.Normal("y", mean[:, None], 0.5, observed=rng.normal(size=(12, 2)))


def add_jumps(rng):
    z = pm.Bernoulli("z", pm.Beta("rate", 2, 2), shape=SIZE)
    u = pm.Normal("u", 0, pm.HalfNormal("size"), shape=SIZE)
    pm.Normal("y", z * u, 0.5, observed=rng.normal(size=SIZE))


def add_nested_effects(rng):
    outer = pm.Normal("v", 0, pm.HalfNormal("outer_sd"), shape=SIZE)
    u = pm.Normal("u", outer[rng.integers(SIZE, size=5)], pm.HalfNormal("inner_sd"), shape=5)
    pm.Normal("y", u, 1, observed=rng.normal(size=5))


def add_random_walk(rng):
    start = pm.Normal.dist(1, 3)
    u = pm.GaussianRandomWalk("u", pm.Normal("mu"), pm.HalfNormal("step"), init_dist=start, shape=6)
    pm.Normal("y", u[[0, 2, 2, 5]], pm.HalfNormal("noise"), observed=rng.normal(size=4))


def add_autoregressions_in_columns(rng):
    u = pm.Normal("u", 0, 10, shape=(3, 2))
    mean = pm.Normal("phi", shape=2) * u[:-1]
    pm.Potential("links", pm.logp(pm.Normal.dist(mean, pm.HalfNormal("sd")), u[1:]).sum())
    pm.Normal("y", u, observed=rng.normal(size=(3, 2)))


def add_chain_with_outliers(rng):
    z = pm.Bernoulli("z", 0.2, shape=SIZE)
    u = pm.GaussianRandomWalk("w", 0, pm.HalfNormal("step"), init_dist=pm.Normal.dist(), shape=SIZE)
    pm.Normal("y", u, 1 + 3 * z, observed=rng.normal(size=SIZE))


LATENT_NAMES = {
    add_random_walk: "u",
    add_autoregressions_in_columns: "u",
    add_chain_with_outliers: "z",
    add_indexed_labels: "z",
    add_impossible_labels: "z",
    add_invalid_parameters: "z",
    add_grouped_labels: "z",
    add_chain: "z",
    add_chains_in_columns: "z",
    add_left_to_right_chain: "z",
    add_centred_effects: "u",
    add_noncentred_matrix: "u",
    add_jumps: "uz",
    add_nested_effects: "uv",
}


def build_model(add_variables, seed=0):
    with pm.Model() as model:
        add_variables(np.random.default_rng(seed))
    return model


def integrate_model(model):
    given = {
        v: Trace.from_variable(v.name, np.shape(model.initial_point(0)[v.name]))
        for v in model.value_vars
    }
    factors = dict(zip(model.basic_RVs + model.potentials, get_logp_factors(model), strict=True))
    marginal = selection.MarginalModel(model, factors, model.value_vars, given)
    return marginal.factors, marginal.blocks


def compile_interpreted(model, outputs):
    mode = pm.pytensorf.get_mode("FAST_COMPILE")
    return model.compile_fn(outputs, inputs=model.value_vars, mode=mode, on_unused_input="ignore")


def draw_point(model, rng):
    point = model.initial_point(0)
    return {k: v + rng.normal(size=v.shape) if v.dtype == float else v for k, v in point.items()}


def integrate_reference(model, point, names):
    """Sum PyMC's joint density over `z`, and integrate it over normals by their exact Hessian."""
    normals = [model.rvs_to_values[model[name]] for name in names if name != "z"]
    compute_logp = compile_interpreted(model, model.logp())
    if normals:
        compute_gradient = compile_interpreted(model, model.dlogp([model[v.name] for v in normals]))

    def integrate_normals(point):
        if not normals:
            return compute_logp(point)
        ends = np.cumsum([point[v.name].size for v in normals])

        def set_normals(x):
            parts = zip(normals, np.split(x, ends), strict=False)
            return point | {v.name: part.reshape(point[v.name].shape) for v, part in parts}

        slope = compute_gradient(set_normals(np.zeros(ends[-1])))
        precision = [slope - compute_gradient(set_normals(x)) for x in np.eye(ends[-1])]
        mean = np.linalg.solve(precision, slope)
        log_determinant = np.linalg.slogdet(np.divide(precision, 2 * np.pi))[1]
        return compute_logp(set_normals(mean)) - log_determinant / 2

    if "z" not in names:
        return integrate_normals(point)
    paths = np.array(list(product(range(count_categories(model, "z")), repeat=SIZE)))
    logps = [integrate_normals(point | {"z": z.reshape(point["z"].shape)}) for z in paths]
    return special.logsumexp(np.nan_to_num(logps, nan=-np.inf, neginf=-np.inf))


SLOW_MODELS = (add_indexed_labels, add_left_to_right_chain, add_jumps)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "add_variables",
    [pytest.param(f, marks=[pytest.mark.full] * (f in SLOW_MODELS)) for f in LATENT_NAMES],
)
def test_marginal_density_matches_integral_of_joint_density(add_variables):
    model = build_model(add_variables)
    factors, blocks = integrate_model(model)
    assert "".join(block.variable.name for block in blocks) == LATENT_NAMES[add_variables]
    point = draw_point(model, np.random.default_rng(1))
    actual = compile_interpreted(model, pt.add(*(f.sum() for f in factors.values())))(point)
    expected = integrate_reference(model, point, LATENT_NAMES[add_variables])
    assert np.isfinite(expected)
    assert actual == pytest.approx(expected, rel=1e-7)


@pytest.mark.full
@pytest.mark.parametrize(
    "add_variables",
    [add_impossible_labels, add_chains_in_columns, add_jumps, add_autoregressions_in_columns],
)
def test_compiled_draws_factorise_joint_density_and_gradient_matches(add_variables):
    model, rng = build_model(add_variables, 2), np.random.default_rng(3)
    density = Density(model, model.value_vars, structured=True, marginal=True)
    assert density.fallback_level == OPTIMISED
    assert not set(LATENT_NAMES[add_variables]) & {block.name for block in density.layout.blocks}
    compute_logp, target = compile_interpreted(model, model.logp()), density.target
    for _ in range(3):
        point = draw_point(model, rng)
        position, gradient = density.layout.flatten_point(point), np.zeros(density.layout.size)
        logp = target.logp(position, gradient, target.memory)
        point, joint_logp = density.build_point(point, position, logp, rng)
        assert joint_logp == pytest.approx(compute_logp(point), rel=1e-7)
        differences = [
            density.compute_logp(position + offset) - density.compute_logp(position - offset)
            for offset in 1e-5 * np.eye(position.size)
        ]
        np.testing.assert_allclose(gradient, np.divide(differences, 2e-5), rtol=1e-4, atol=1e-4)


@pytest.mark.full
def test_category_whose_own_parameter_is_invalid_is_never_drawn():
    with pm.Model() as model:
        z, valid = pm.Bernoulli("z", 0.5, shape=SIZE), pm.Bernoulli.dist(pm.Normal("p", 0.7, 0.2))
        pm.Potential("fit", pt.where(z, pm.logp(valid, np.ones(SIZE, int)), -1.0))
    density, rng = (
        Density(model, model.value_vars, structured=True, marginal=True),
        np.random.default_rng(0),
    )
    assert density.layout.size == 1
    for p, expected in ((0.9, True), (1.1, False)):
        points = (density.build_point({}, np.array([p]), 0.0, rng)[0] for _ in range(20))
        assert any(point["z"].any() for point in points) == expected


def add_coupled_labels(rng):
    z = pm.Bernoulli("z", pm.Beta("rate", 2, 2), shape=SIZE)
    pm.Normal("y", z @ rng.normal(size=(SIZE, 3)), observed=rng.normal(size=3))


def add_check_inside_mixture(rng):
    sd = pm.HalfNormal("sd") - pm.Bernoulli("z", 0.5, shape=SIZE) * rng.random(SIZE)
    pm.Potential("fit", pt.logaddexp(pm.logp(pm.Normal.dist(0, sd), rng.normal(size=SIZE)), 0))


def add_discrete_child(rng):
    count = pm.Poisson("count", 1 + pm.Bernoulli("z", 0.5, shape=SIZE))
    pm.Normal("y", count, observed=rng.normal(size=SIZE))


def add_invalid_index(rng):
    z = pm.Categorical("z", [0.5, 0.5, 0.0], shape=SIZE)
    pm.Normal("y", pm.Normal("mean", shape=2)[z], observed=rng.normal(size=SIZE))


def add_nan_before_sparse_product(rng):
    roots = pt.sqrt(1 - pm.Bernoulli("z", 0.5, shape=SIZE) * np.array([2, 0.1, 0.1, 0.1]))
    design = np.eye(SIZE)[np.arange(9) % SIZE] * rng.normal(size=(9, 1))
    pm.Normal("y", design @ roots + pm.Normal("mean"), observed=rng.normal(size=9))


def add_two_chains(rng):
    """Summing out either chain would link all the states of the other."""
    z = [pm.Bernoulli(name, 0.5, shape=SIZE) for name in "ab"]
    pm.Potential("links", sum(pt.eq(x[1:], x[:-1]).sum() for x in z) * pm.Normal("strength"))
    pm.Normal("y", z[0] + 2 * z[1], observed=rng.normal(size=SIZE))


def build_effects_adder(transform_effects):
    def add_effects(rng):
        u = pm.Normal("u", 0, pm.HalfNormal("tau"), shape=SIZE)
        pm.Normal("y", transform_effects(u), observed=rng.normal(size=SIZE))

    return add_effects


@pytest.mark.parametrize(
    "add_variables",
    [
        add_coupled_labels,
        add_check_inside_mixture,
        add_discrete_child,
        add_invalid_index,
        add_nan_before_sparse_product,
        add_two_chains,
        *map(
            build_effects_adder,
            [
                pt.exp,
                pt.cumsum,
                lambda u: u * u,
                lambda u: 1 / u,
                lambda u: pt.where(u > 0, u, 0),
                lambda u: u.astype("float32"),
                lambda u: u.astype("int64"),
                lambda u: u + u[::-1],
                lambda u: u - u.mean(),
            ],
        ),
    ],
)
def test_block_without_proof_is_not_integrated(add_variables):
    assert not integrate_model(build_model(add_variables))[1]


def compute_path_p_value(draw_path, log_probabilities, paths):
    """Return the p-value of a chi-squared test of 1,000 draws, which must report their logp."""
    rng, counts = np.random.default_rng(0), np.zeros(len(paths))
    for _ in range(1000):
        path, logp = draw_path(rng)
        counts[index := paths.index(tuple(path))] += 1
        assert np.isfinite(logp)
    is_possible = log_probabilities > -np.inf
    expected = counts.sum() * np.exp(log_probabilities[is_possible])
    is_exact = logp == pytest.approx(log_probabilities[index]) and not counts[~is_possible].any()
    return stats.chisquare(counts[is_possible], expected).pvalue if is_exact else 0.0


@pytest.mark.parametrize("is_broken", [False, True])
def test_chain_draws_match_enumeration(is_broken):
    log_weights = np.random.default_rng(0).normal(0, 0.5, size=(3, 3, 3))
    log_weights[0, 1, 1], log_weights[2, 2, 2] = -np.inf, np.nan
    paths = list(product(range(3), repeat=3))
    sums = [log_weights[(0, *path[:-1]), path, range(3)].sum() for path in paths]
    sums = np.where(np.isnan(sums), -np.inf, sums)
    total, pairs = (
        x.eval(mode="FAST_COMPILE") for x in ForwardBackward()(pt.constant(log_weights))
    )
    assert total == pytest.approx(special.logsumexp(sums))
    parameters, block = (pairs ** (1 + is_broken)).reshape(9, 3), ChainBlock(None, np.arange(3), [])
    p_value = compute_path_p_value(
        lambda rng: block.draw_values(parameters, rng), sums - total, paths
    )
    assert (p_value < 1e-3) == is_broken


def test_label_draws_match_enumeration():
    with np.errstate(divide="ignore"):
        parameters = np.log([[0.2, 0.0], [0.0, 0.6], [0.8, 0.4]])
    paths, block = list(product(range(3), repeat=2)), LabelBlock(None, np.arange(2), [])
    expected = np.array([parameters[path, range(2)].sum() for path in paths])
    assert compute_path_p_value(lambda g: block.draw_values(parameters, g), expected, paths) > 1e-3
