"""Model types that TAHMC must sample unchanged, or reject with a specific error."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.exceptions import SamplingError
from scipy import special, stats

import pymc_vb as vb
from benchmarks.targets import multimodal
from benchmarks.targets.target import Target, build_target_by_quadrature
from tests.steps.tempering import MAX_Z_SCORE, build_black_box_model, compute_max_error, run_sampler

pytestmark = pytest.mark.full


def build_simplex():
    alpha, counts = np.array([1.0, 2.0, 3.0]), np.array([4, 0, 6])
    with pm.Model(coords={"kind": ["a$", "b", "c"]}) as model:
        pm.Multinomial("y", 10, pm.Dirichlet("p", alpha, dims="kind"), observed=counts, dims="kind")
    posterior = stats.dirichlet(alpha + counts)
    return Target(model, {"p": (posterior.mean(), np.sqrt(posterior.var()))})


def build_lkj():
    with pm.Model() as model:
        _, corr, _ = pm.LKJCholeskyCov("chol", n=3, eta=2, sd_dist=pm.Exponential.dist(1))
        pm.Deterministic("rho", corr[np.triu_indices(3, 1)])
    return Target(model, {"rho": (0.0, 6**-0.5), "chol_stds": (1.0, 1.0)})


def build_zero_sum():
    with pm.Model() as model:
        pm.ZeroSumNormal("x", 2, shape=(3, 4), n_zerosum_axes=2)
    return Target(model, {"x": (0.0, 2 * np.sqrt(2 / 3 * 3 / 4))})


def build_dependent_interval():
    with pm.Model() as model:
        pm.Uniform("inner", 0, pm.Uniform("outer", 0, 1))
    return Target(model, {"outer": (0.5, 12**-0.5), "inner": (0.25, np.sqrt(7) / 12)})


def build_missing_values():
    counts = np.ma.masked_invalid([4, np.nan, 7, 5, np.nan]).astype(int)
    with pm.Model() as model, pytest.warns(pm.exceptions.ImputationWarning):
        pm.Poisson("counts", pm.Gamma("rate", 2, 1), observed=counts)
        rows = np.array([[1.0, np.nan], [0.0, 0.5]])
        pm.MvNormal("pair", np.zeros(2), [[1, 0.6], [0.6, 1]], observed=rows)
    known = {"rate": (4.5, 18**0.5 / 4), "pair_unobserved": (0.6, 0.8)}
    return Target(model, known | {"counts_unobserved": (4.5, np.sqrt(4.5 + 18 / 16))})


def build_recursion():
    with pm.Model() as model:
        path = pytensor.scan(
            lambda shock, last: 0.5 * last + shock,
            pm.Normal("shocks", shape=4),
            pt.zeros(()),
            return_updates=False,
        )
        pm.Normal("y", path[-1], 1, observed=2.0)
    weights = 0.5 ** np.arange(4)[::-1]
    gain = weights / (1 + weights @ weights)
    return Target(model, {"shocks": (2 * gain, np.sqrt(1 - gain * weights))})


def build_gaussian_process():
    x, grid = np.linspace(0, 5, 12)[:, None], np.linspace(0.01, 12, 600)
    y = np.sin(x[:, 0])
    with pm.Model() as model:
        cov = pm.gp.cov.ExpQuad(1, ls=pm.Gamma("length", 3, 2))
        pm.gp.Marginal(cov_func=cov).marginal_likelihood("y", x, y, sigma=0.3, jitter=0)
    covs = np.exp(-0.5 * (x - x.T) ** 2 / grid[:, None, None] ** 2) + 0.09 * np.eye(12)
    log_joint = [stats.multivariate_normal.logpdf(y, cov=cov) for cov in covs]
    return build_target_by_quadrature(
        model, "length", grid, log_joint + stats.gamma.logpdf(grid, 3, 0, 0.5), [1.5]
    )


def build_bambi_regression():
    import bambi

    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=40), "y": rng.normal(size=40)})
    priors = {"x": bambi.Prior("Normal", mu=0, sigma=1), "sigma": 1.0}
    regression = bambi.Model("y ~ 0 + x", data, priors=priors)
    regression.build()
    precision = 1 + data.x @ data.x
    return Target(regression.backend.model, {"x": (data.x @ data.y / precision, precision**-0.5)})


def build_labelled_dims():
    import pymc.dims as pmd

    with pm.Model(coords={"town": ["a", "b", "c"]}) as model:
        x = pmd.HalfNormal("x", pmd.Data("scale", np.array([1.0, 2.0, 3.0]), dims=("town",)))
        pmd.Normal("z", x, 1)
    prior = stats.halfnorm(scale=[1, 2, 3])
    return Target(model, {"x": (prior.mean(), prior.std())})


@pytest.mark.parametrize(
    "build",
    [
        build_simplex, build_dependent_interval, build_missing_values, build_recursion,
        build_lkj, build_zero_sum, build_gaussian_process,
        build_bambi_regression, build_labelled_dims,
    ],
)  # fmt: skip
def test_model_type_matches_known_answer(build):
    target = build()
    assert compute_max_error(target, run_sampler(target.model)) < MAX_Z_SCORE


def test_float32_model_matches_target():
    with pytensor.config.change_flags(floatX="float32"):
        with pm.Model() as model:
            pm.Normal("y", pm.Normal("x", 0.5, 1) ** 2, 0.5, observed=4.0)
        idata = run_sampler(model)
    grid = np.linspace(-4, 4, 4000)
    log_joint = stats.norm.logpdf(grid, 0.5) + stats.norm.logpdf(4, grid**2, 0.5)
    assert idata.posterior["x"].dtype == np.float32
    assert (
        compute_max_error(build_target_by_quadrature(model, "x", grid, log_joint, [0.0]), idata)
        < MAX_Z_SCORE
    )


@pytest.mark.parametrize("cores", [1, 2])
def test_step_uses_data_set_after_construction(cores):
    with pm.Model() as model:
        data = pm.Data("data", np.zeros(2))
        pm.Normal("y", pm.Normal("x", shape=data.shape), observed=data)
        step = vb.TAHMC()
    for values in (np.array([4.0, -2.0]), np.array([1.0, 2.0, 3.0])):
        pm.set_data({"data": values}, model=model)
        target = Target(model, {"x": (values / 2, 0.5**0.5)})
        assert compute_max_error(target, run_sampler(model, step=step, cores=cores)) < MAX_Z_SCORE


@pytest.mark.parametrize("tahmc_first", [True, False])
def test_compound_step_matches_target(tahmc_first):
    """Each value of k moves the two modes of x and changes their weights."""
    centres, weights = np.array([[-6.0, 5.0], [-5.3, 5.6]]), np.array([[0.8, 0.2], [0.3, 0.7]])
    with pm.Model() as model:
        k = pm.Bernoulli("k", 0.4)
        x = pm.NormalMixture("x", pt.as_tensor(weights)[k], pt.as_tensor(centres)[k], 0.5)
        steps = [vb.TAHMC([x]), pm.BinaryGibbsMetropolis([k])]
    target = Target(
        model, {}, lambda d: 2 * d["k"] + (d["x"] > 0), (weights * [[0.6], [0.4]]).ravel()
    )
    assert (
        compute_max_error(target, run_sampler(model, 3000, steps if tahmc_first else steps[::-1]))
        < MAX_Z_SCORE
    )


def test_compound_step_with_incomplete_mode_list_matches_target():
    target = multimodal.build_many_wells(0, 10)
    with target.model:
        pm.Normal("follower", target.model["x"].sum(), 10)
        idata = run_sampler(target.model, 1500, vb.TAHMC([target.model["x"]], transitions=2))
    assert compute_max_error(target, idata) < MAX_Z_SCORE


def test_black_box_warns_counts_calls_and_matches_target():
    model, box = build_black_box_model(
        lambda x: np.logaddexp(-2 * (x - 6) @ (x - 6), 1 - 2 * (x + 6) @ (x + 6))
    )
    with pytest.warns(UserWarning, match="no gradient"):
        step = vb.TAHMC(model=model)
    idata = run_sampler(model, step=step, discard_tuned_samples=False)
    counted = idata.sample_stats["n_evals"].sum() + idata.warmup_sample_stats["n_evals"].sum()
    assert counted == box.calls
    weights, centre = special.softmax([1, 0]), 6 * 4 / 4.01
    mean = centre * (weights[1] - weights[0])
    moments = {"x": (mean, np.sqrt(centre**2 + 1 / 4.01 - mean**2))}
    assert (
        compute_max_error(
            Target(model, moments, lambda d: 1 * (d["x"][..., 0] > 0), weights), idata
        )
        < MAX_Z_SCORE
    )


class SolverError(Exception):
    pass


@pytest.mark.filterwarnings("ignore:The model has no gradient")
@pytest.mark.parametrize("cores", [1, 2])
def test_error_in_black_box_op_is_propagated(cores):
    def raise_in_tail(x):
        if x[0] > 5:
            raise SolverError("too stiff")
        return -x @ x

    with pytest.raises(Exception, match="too stiff") as raised:
        run_sampler(build_black_box_model(raise_in_tail)[0], cores=cores)
    assert isinstance(raised.value if cores == 1 else raised.value.__cause__, SolverError)


def test_zero_density_start_error_names_variable():
    with pm.Model() as model:
        pm.HalfNormal("heights", pm.HalfNormal("spread"), observed=[1.0, -2.0])
    with pytest.raises(SamplingError, match=r"of 'heights' is not finite.*initvals"):
        run_sampler(model)


def test_random_density_is_rejected():
    with pm.Model():
        batch = pm.Minibatch(np.arange(100.0), batch_size=10)
        pm.Normal("y", pm.Normal("x"), observed=batch, total_size=100)
        with pytest.raises(ValueError, match=r"Minibatch.*full data"):
            vb.TAHMC()
    with pm.Model():
        pm.Simulator(
            "y", lambda rng, x, size: rng.normal(x, size=size), pm.Normal("x"), observed=[0.0]
        )
        with pytest.raises(ValueError, match="sample_smc"):
            vb.TAHMC()
