"""Relabelling. Most tests permute draws with known labels, and expect the original draws."""

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr

import pymc_vb as vb
from benchmarks.targets import latent
from tests.analysis.synthetic_runs import build_labelled_run
from tests.steps.running import compute_z_score
from tests.steps.tempering import MAX_Z_SCORE, run_sampler

SHAPE = (2, 200)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def draw_normal(rng, centre, sd=0.1):
    return rng.normal(centre, sd, (*SHAPE, *np.shape(centre)))


def draw_permutations(rng, k):
    return rng.permuted(np.tile(np.arange(k), (*SHAPE, 1)), axis=-1)


def permute_axis(values, order, axis=-1):
    values = np.moveaxis(values, axis, -1)
    order = order.reshape(*SHAPE, *[1] * (values.ndim - 3), -1)
    return np.moveaxis(np.take_along_axis(values, order, -1), -1, axis)


def assert_restored(model, permuted, expected):
    idata = permuted if isinstance(permuted, xr.DataTree) else az.from_dict({"posterior": permuted})
    before, result = idata.copy(deep=True), vb.relabel(idata, model=model)
    xr.testing.assert_identical(idata, before)
    for name, values in expected.items():
        np.testing.assert_allclose(result.posterior[name], values, err_msg=name)
        assert result.posterior[name].dtype == idata.posterior[name].dtype
    return result


def test_weights_labels_and_deterministics_are_permuted_with_means(rng):
    with pm.Model() as model:
        w, mu = pm.Dirichlet("w", np.ones(3)), pm.Normal("mu", 1, 10, shape=3)
        z = pm.Categorical("z", w, shape=12)
        beta = pm.Normal("beta", 1, 1, shape=3)  # of the same length, by coincidence
        pm.Deterministic("first", mu[0])
        pm.Normal("y", mu[z] + rng.normal(size=(12, 3)) @ beta, 1, observed=rng.normal(size=12))
    expected = {
        "w": rng.dirichlet([4, 5, 6], SHAPE),
        "mu": draw_normal(rng, [-2, 1, 5]),
        "z": rng.integers(3, size=(*SHAPE, 12)),
        "beta": draw_normal(rng, [3, 1, 2]),
    }
    order = draw_permutations(rng, 3)
    permuted = expected | {name: permute_axis(expected[name], order) for name in ("w", "mu")}
    permuted["z"] = np.take_along_axis(order.argsort(), expected["z"], -1)
    permuted["first"] = permuted["mu"][..., 0]
    assert_restored(model, permuted, expected | {"first": expected["mu"][..., 0]})


def test_components_are_identified_by_several_variables_jointly(rng):
    with pm.Model() as model:
        mu, sd = pm.Normal("mu", 1, 10, shape=3), pm.HalfNormal("sd", 5, shape=3)
        pm.NormalMixture("y", np.full(3, 1 / 3), mu, sd, observed=rng.normal(size=9))
    expected = {"mu": draw_normal(rng, [0, 0, 9]), "sd": draw_normal(rng, [1, 3, 1])}
    order = draw_permutations(rng, 3)
    permuted = az.from_dict({"posterior": {k: permute_axis(v, order) for k, v in expected.items()}})
    result = vb.relabel(permuted, model=model).posterior
    indices = [np.abs(result["mu"][0, 0].values - value).argmin() for value in expected["mu"][0, 0]]
    for name, values in expected.items():
        np.testing.assert_array_equal(result[name][..., indices], values)


def test_proportion_is_complemented_when_two_clusters_swap(rng):
    with pm.Model() as model:
        centre, p = pm.Normal("centre", 1, 5, shape=(2, 2)), pm.Beta("p", 2, 2)
        pm.Normal("y", centre[pm.Bernoulli("z", p, shape=8)], observed=rng.normal(size=(8, 2)))
    expected = {
        "centre": draw_normal(rng, [[-4, 1], [4, 0]]),
        "p": draw_normal(rng, 0.3, 0.02),
        "z": rng.integers(2, size=(*SHAPE, 8)),
    }
    order = draw_permutations(rng, 2)
    permuted = {
        "centre": permute_axis(expected["centre"], order, -2),
        "p": np.where(order[..., 0], 1 - expected["p"], expected["p"]),
        "z": expected["z"] ^ order[..., :1],
    }
    assert_restored(model, permuted, expected)


def test_transition_matrix_is_permuted_on_both_axes(rng):
    with pm.Model() as model:
        moves = pm.Dirichlet("moves", 1 + np.eye(3))
        state, mu = pm.Categorical("state", np.ones(3) / 3, shape=20), pm.Normal("mu", 1, shape=3)
        pm.Potential("path", pt.log(moves[state[:-1], state[1:]]))
        pm.Normal("y", mu[state], observed=rng.normal(size=20))
    expected = {
        "moves": rng.dirichlet(np.ones(3), (*SHAPE, 3)),
        "state": rng.integers(3, size=(*SHAPE, 20)),
        "mu": draw_normal(rng, [0, 2, 4]),
    }
    order = draw_permutations(rng, 3)
    permuted = {
        "moves": permute_axis(permute_axis(expected["moves"], order), order, -2),
        "state": np.take_along_axis(order.argsort(), expected["state"], -1),
        "mu": permute_axis(expected["mu"], order),
    }
    assert_restored(model, permuted, expected)


def test_factor_permutations_and_sign_flips_are_undone(rng):
    with pm.Model() as model:
        loadings, scores = pm.Laplace("L", 0, 1, shape=(4, 2)), pm.Normal("F", shape=(7, 2))
        pm.Normal("y", scores @ loadings.T, observed=rng.normal(size=(7, 4)))
    expected = {
        "L": draw_normal(rng, [[9, -1], [-1, 9], [1, 1], [2, -1]]),
        "F": draw_normal(rng, rng.normal(size=(7, 2))),
    }
    order, signs = draw_permutations(rng, 2), rng.choice([-1, 1], (*SHAPE, 1, 2))
    permuted = {name: permute_axis(values, order) * signs for name, values in expected.items()}
    result = vb.relabel(az.from_dict({"posterior": permuted}), model=model).posterior
    indices = np.argsort(-result["L"].values[0, 0, 0])
    for name, values in expected.items():
        np.testing.assert_array_equal(result[name][..., indices], values)


def test_joint_and_independent_sign_flips_are_undone(rng):
    with pm.Model() as model:
        a, b, each = pm.Normal("a"), pm.Normal("b"), pm.Normal("each", shape=30)
        pm.Normal("ab", a * b, observed=-6)
        pm.Normal("squares", each**2, observed=np.full(30, 4))
        pm.Normal("tilted", pm.Normal("c", 1) ** 2, observed=4)  # its prior favours one sign
        pm.Normal("unobserved", shape=3)  # symmetric in every way, but unimodal
    expected = {
        "a": draw_normal(rng, 3),
        "b": draw_normal(rng, -2),
        "each": draw_normal(rng, np.full(30, 2)),
    }
    expected["each"][..., 0] = draw_normal(rng, 0)
    expected |= {
        "c": draw_normal(rng, 2) * rng.choice([-1, 1], SHAPE),
        "unobserved": draw_normal(rng, np.zeros(3), 1),
    }
    together, alone = rng.choice([-1, 1], SHAPE), rng.choice([-1, 1], (*SHAPE, 30))
    alone[..., 0] = 1
    flipped = {
        "a": expected["a"] * together,
        "b": expected["b"] * together,
        "each": expected["each"] * alone,
    }
    assert_restored(model, expected | flipped, expected)


@pytest.mark.parametrize("separate", [False, True])
def test_copies_are_merged_and_distinct_modes_are_not(rng, separate):
    with pm.Model() as model:
        if separate:
            mu = pt.stack([pm.Normal("mu0", 1, 9), pm.Normal("mu1", 1, 9)])
        else:
            mu = pm.Normal("mu", 1, 9, shape=2)
        p = pm.Beta("p", 1, 1)
        pm.NormalMixture("y", [1 - p, p], mu, 5, observed=rng.normal(size=5))
    other, order = rng.random(SHAPE) < 0.3, draw_permutations(rng, 2)
    mu, p = (
        np.where(other[..., None], draw_normal(rng, [1, 9]), draw_normal(rng, [1, 4])),
        draw_normal(rng, 0.3, 0.01),
    )

    def build_posterior(mu, p):
        return {"p": p} | ({"mu0": mu[..., 0], "mu1": mu[..., 1]} if separate else {"mu": mu})

    permuted = build_posterior(permute_axis(mu, order), np.where(order[..., 0], 1 - p, p))
    idata = build_labelled_run(permuted, 2 * other + order[..., 0])
    result = assert_restored(model, idata, build_posterior(mu, p))
    np.testing.assert_array_equal(vb.mode_labels(result), other)
    np.testing.assert_array_equal(vb.modes(result)["scout_share"], [0.5, 0.5])


def test_overlapping_exchangeable_parameters_are_not_sorted(rng):
    with pm.Model() as model:
        pm.Binomial("wins", 100, pm.Beta("rate", 1, 1, shape=2), observed=[10, 10])
        pm.Normal("total", pm.Normal("parts", 1, shape=5).sum(), observed=5)
    expected = {"rate": rng.beta(11, 91, (*SHAPE, 2)), "parts": draw_normal(rng, np.ones(5), 1)}
    assert not assert_restored(model, expected, expected).posterior.attrs.get("vb_altered_by")


def test_missing_or_mismatched_model_is_rejected(rng):
    idata = az.from_dict({"posterior": {"x": draw_normal(rng, [-1, -2])}})
    with pytest.raises(TypeError, match="with model"):
        vb.relabel(idata)
    for build, message in [
        (lambda: pm.Normal("z"), "no draws of 'z'"),
        (lambda: pm.Normal("x", shape=3), r"shape \(3,\) in the model and \(2,\)"),
        (lambda: pm.HalfNormal("x", shape=2), "no density at these draws"),
    ]:
        with pm.Model(), pytest.raises(ValueError, match=message):
            build()
            vb.relabel(idata)


@pytest.mark.full
@pytest.mark.parametrize("sampler", ["TAHMC", "NUTS"])
def test_relabelled_mixture_matches_exact_component_posteriors(rng, sampler):
    y = rng.normal(10 * (np.arange(60) % 3))
    with pm.Model() as model:
        pm.NormalMixture("y", np.ones(3) / 3, pm.Normal("mu", 10, 15, shape=3), 1, observed=y)
        starts = [{"mu": np.array(start)} for start in ([0.0, 10, 20], [20.0, 0, 10])]
        idata = run_sampler(
            model, 500, getattr(vb if sampler == "TAHMC" else pm, sampler)(), initvals=starts
        )
        if sampler == "TAHMC":
            (note,) = (f for f in vb.diagnose(idata).findings if f.topic == "Labels")
            assert "6 relabellings" in note.message
        result = eval(note.remedy) if sampler == "TAHMC" else vb.relabel(idata)
    precision = 20 + 15**-2
    exact = (y.reshape(20, 3).sum(0) + 10 / 15**2) / precision
    standard = np.moveaxis((result.posterior["mu"].values - exact) * np.sqrt(precision), -1, 0)
    assert max(max(compute_z_score(z, 0), compute_z_score(z**2, 1)) for z in standard) < MAX_Z_SCORE
    assert "Labels" not in repr(vb.diagnose(result))
    with pytest.raises(ValueError, match="relabel has left part"):
        vb.extend(result, model=model)


@pytest.mark.full
def test_latent_classes_keep_log_likelihood_and_contrast():
    target = latent.build_latent_classes(11)
    idata = run_sampler(target.model, 300)
    pm.compute_log_likelihood(idata, model=target.model, progressbar=False)
    result = vb.relabel(idata, model=target.model)
    assert (result.posterior["rate"].diff("rate_dim_0") > 0).all()
    xr.testing.assert_allclose(result.posterior["contrast"], idata.posterior["contrast"])
    recomputed = pm.compute_log_likelihood(
        result, model=target.model, extend_inferencedata=False, progressbar=False
    )
    np.testing.assert_allclose(recomputed["y"], idata.log_likelihood["y"])
