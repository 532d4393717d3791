"""Densities with undefined gradients, numerical failures, unusual dtypes or no integral."""

import gc
import warnings
import weakref

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.exceptions import SamplingError
from pytensor.graph import Apply, Op
from scipy import special, stats

import pymc_vb as vb
from benchmarks.targets.target import Target, build_target_by_quadrature
from pymc_vb.core import state
from pymc_vb.core.angles import compute_log_window, draw_turns
from pymc_vb.core.state import TARGET_ROW
from pymc_vb.density.density import Density
from tests.steps.running import compute_z_score
from tests.steps.tempering import MAX_Z_SCORE, build_black_box_model, compute_max_error, run_sampler

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore:The model has no gradient")]
parametrize_step_class = pytest.mark.parametrize(
    "step_class", [vb.TAHMC, vb.Langevin, vb.UMIDMetropolis]
)


def assert_matches_target(target, step_class=vb.TAHMC):
    idata = run_sampler(target.model, step=step_class(model=target.model))
    assert compute_max_error(target, idata) < MAX_Z_SCORE
    if step_class is vb.TAHMC and target.log_evidence is not None:
        evidence = vb.log_evidence(idata, model=target.model)
        assert (
            abs(evidence["log_evidence"] - target.log_evidence) < MAX_Z_SCORE * evidence["se"] < 0.2
        )


def build_onset_target():
    t, grid = np.arange(1.0, 9), np.linspace(-8, 8, 8001)
    y = np.sqrt(np.maximum(t - 2.6, 0))
    with pm.Model() as model:
        pm.Normal("y", pt.sqrt(pt.maximum(t - pm.Normal("start", 0, 3), 0)), 0.3, observed=y)
    log_likelihood = stats.norm.logpdf(y, np.sqrt(np.maximum(t - grid[:, None], 0)), 0.3).sum(1)
    return build_target_by_quadrature(
        model, "start", grid, log_likelihood + stats.norm.logpdf(grid, 0, 3), [2.5]
    )


@parametrize_step_class
@pytest.mark.parametrize("is_detected", [True, False])
def test_region_with_undefined_gradient_is_sampled(step_class, is_detected, monkeypatch):
    if not is_detected:  # simulates a NaN gradient that no prior draw detects
        monkeypatch.setattr(Density, "_has_nan_gradient", lambda *_: False)
    assert_matches_target(build_onset_target(), step_class)


def test_zero_times_infinity_in_the_chain_rule_is_zero():
    model = build_onset_target().model
    density = Density(model, model.value_vars)
    expected = (
        density.compute_logp(np.array([2.5 + 1e-6])) - density.compute_logp(np.array([2.5]))
    ) / 1e-6
    assert density._state.gradient[TARGET_ROW, 0] == pytest.approx(expected, rel=1e-3)


def test_unstable_trajectory_is_a_divergence():
    """No move can succeed where the funnel is far narrower than the minimum step size."""
    with pm.Model():
        pm.Normal("x", 0, pt.exp(pm.Normal("v", 0, 9) / 2), shape=9)
        step = vb.TAHMC(scouts=0, transitions=1, step_size=0.5, path_length=2, metric=np.ones(10))
    rng = np.random.default_rng(0)
    step.setup_chain(rng, 0, 0)

    def is_divergent(v):
        point = {"v": np.array(v), "x": np.exp(v / 2) * rng.normal(size=9)}
        return step.step(point)[1][0]["diverging"]

    assert all(is_divergent(v) for v in np.linspace(-20, -60, 200))
    assert not any(is_divergent(v) for v in np.linspace(-3, 3, 200))


def test_discontinuity_is_not_a_divergence():
    with pm.Model() as model:
        pm.Potential("cliff", pt.where(pm.Normal("x") > 1, -1e5, 0))
    idata = run_sampler(model)
    assert idata.sample_stats["diverging"].mean() < 0.001
    expected = stats.truncnorm(-np.inf, 1)
    assert (
        compute_max_error(Target(model, {"x": (expected.mean(), expected.std())}), idata)
        < MAX_Z_SCORE
    )


class CachingOp(Op):
    """A normal log likelihood that caches its last input and result."""

    last = result = None

    def make_node(self, x):
        return Apply(self, [x], [x.type()])

    def perform(self, node, inputs, outputs):
        if not np.array_equal(inputs[0], self.last):
            self.last, self.result = inputs[0], -0.5 * (inputs[0] - 4) ** 2
        outputs[0][0] = self.result


@pytest.mark.parametrize("step_class", [vb.TAHMC, vb.UMIDMetropolis])
def test_op_that_caches_input_and_output_matches_target(step_class):
    with pm.Model() as model:
        pm.Potential("likelihood", 3 * CachingOp()(pm.Normal("x", shape=2)))
    assert_matches_target(Target(model, {"x": (3.0, 0.5)}), step_class)


@pytest.mark.parametrize("step_class", [vb.TAHMC, vb.UMIDMetropolis])
def test_narrow_and_complex_dtypes_are_supported(step_class):
    waves = np.exp(1j * np.arange(40.0))
    with pm.Model() as model:
        pm.Bernoulli("b", 0.3, dtype="bool")
        pm.DiscreteUniform("small", 100, 127, dtype="int8")
        data, after = pm.Data("waves", waves), pm.Data("after", np.ones(40))
        pm.Normal("y", pm.Normal("x"), observed=pt.real(data).sum() + after.mean())
    known = {"b": (0.3, 0.21**0.5), "small": (113.5, np.sqrt((28**2 - 1) / 12))}
    assert_matches_target(
        Target(model, known | {"x": ((waves.real.sum() + 1) / 2, 0.5**0.5)}), step_class
    )


@pytest.mark.parametrize("fault", [None, "turns not redrawn"])
def test_angle_shared_with_another_step_matches_target(fault, monkeypatch):
    if fault:
        monkeypatch.setattr(state, "draw_turns", lambda offsets, _: offsets)
    with pm.Model() as model:
        pm.VonMises("angle", 1.0, 1.0)
        step = vb.RandomScan([vb.TAHMC(transitions=1), pm.Metropolis(scaling=3, tune=False)])
    cosines = np.cos(run_sampler(model, 10_000, step).posterior["angle"].values - 1)
    assert (compute_z_score(cosines, special.i1(1) / special.i0(1)) > MAX_Z_SCORE) == bool(fault)


def test_angle_period_follows_window_weights():
    turns = draw_turns(np.full(20_000, 2.9 + 6 * np.pi), np.random.default_rng(0))
    is_unchanged = np.isclose(turns, 2.9)
    assert np.allclose(turns[~is_unchanged], 2.9 - 2 * np.pi)
    assert (
        stats.binomtest(
            is_unchanged.sum(), is_unchanged.size, np.exp(compute_log_window(2.9)[0])
        ).pvalue
        > 1e-4
    )


def test_angle_with_labelled_dims_is_detected():
    import pymc.dims as pmd

    with pm.Model(coords={"site": ["a", "b"]}) as model:
        pmd.VonMises("angle", 1.0, 2.0, dims="site")
        step = vb.TAHMC()
    idata = run_sampler(model, step=step)
    assert (
        idata.sample_stats["n_modes"] == 1
    ).all() and step.density.target.structure.angles.size == 2
    cosines = np.cos(idata.posterior["angle"].values[..., 0] - 1)
    assert compute_z_score(cosines, special.i1(2) / special.i0(2)) < MAX_Z_SCORE


def build_matrix_target(function):
    """Return a target whose log scale enters through a matrix that is singular in the tails."""
    y, grid = np.array([0.5, -1.0]), np.linspace(-6, 40, 9000)
    with pm.Model() as model:
        log_sd = pm.Normal("log_sd", 0, 3)
        pm.Normal("y", 0, function(pt.exp(50 * log_sd) * np.array([[1.0, 0], [1, 1]])), observed=y)
    log_likelihood = stats.norm.logpdf(y, 0, np.exp(grid)[:, None]).sum(1)
    return build_target_by_quadrature(
        model, "log_sd", grid, log_likelihood + stats.norm.logpdf(grid, 0, 3), [0.0]
    )


@parametrize_step_class
def test_singular_matrix_rejects_proposal(step_class):
    assert_matches_target(
        build_matrix_target(lambda m: pt.linalg.inv(m)[0, 0] ** -0.02), step_class
    )


@pytest.mark.parametrize(
    "function",
    [
        pt.linalg.inv, pt.linalg.det, pt.linalg.expm, pt.linalg.pinv,
        lambda m: pt.linalg.eigh(m)[0], lambda m: pt.linalg.svd(m, compute_uv=False),
    ],
    ids=["inv", "det", "expm", "pinv", "eigh", "svd"],
)  # fmt: skip
def test_linear_algebra_overflow_gives_zero_density(function):
    with pm.Model() as model:
        matrix = pt.exp(pm.Normal("x", shape=(2, 2)))
        pm.Normal("y", function(matrix + matrix.T).sum(), observed=1.0)
    density = Density(model, model.value_vars, gradient=False)
    assert (
        density.compute_logp(np.full(4, 800.0)) == -np.inf < density.compute_logp(np.arange(4) / 9)
    )


def test_linear_algebra_error_in_user_op_is_raised():
    model, _ = build_black_box_model(lambda x: np.linalg.inv(np.zeros((2, 2))))
    with pytest.raises(np.linalg.LinAlgError):
        run_sampler(model)


def add_separated_data(shift=0.0):
    x = np.linspace(-1, 1, 20) + shift
    intercept = pm.Flat("intercept") if shift else 0
    pm.Bernoulli("y", logit_p=intercept + pm.Flat("culprit") * x, observed=x > shift)


def add_flat_log_scale(centred):
    scale = pt.exp(pm.Flat("culprit"))
    effect = pm.Normal("effect", 0, scale, shape=8) if centred else scale * pm.Normal("z", shape=8)
    pm.Normal("y", effect, 1, observed=np.linspace(-6, 6, 8))


@parametrize_step_class
@pytest.mark.parametrize(
    "build",
    [
        add_separated_data,
        lambda: add_separated_data(3.0),
        lambda: add_flat_log_scale(True),
        lambda: add_flat_log_scale(False),
    ],
    ids=["separated", "separated off the axes", "centred", "non-centred"],
)
def test_improper_posterior_error_names_variable(step_class, build):
    with pm.Model() as model:
        build()
    with pytest.raises(SamplingError, match=r"improper.*'culprit'.*proper prior"):
        run_sampler(model, step=step_class(model=model))


def test_flat_priors_with_a_proper_posterior_are_sampled():
    y, grid = np.linspace(-6, 6, 8), np.linspace(0.001, 60, 6000)
    with pm.Model() as model:
        scale = pm.HalfFlat("scale")
        pm.Normal("y", pm.Normal("effect", pm.Flat("mean"), scale, shape=8), 1, observed=y)
    log_joint = -3.5 * np.log1p(grid**2) - y @ y / (2 + 2 * grid**2)
    known = build_target_by_quadrature(model, "scale", grid, log_joint, [3.0, 6.0])
    assert_matches_target(Target(model, {}, known.classify_draws, known.weights))


@parametrize_step_class
def test_valid_model_emits_no_warning(step_class):
    with pm.Model() as model:
        scale = pm.HalfCauchy("scale", 5)
        pm.Poisson("y", pt.exp(pm.Normal("x", 0, scale, shape=3)), observed=[0, 3, 9])
    with warnings.catch_warnings(action="error"):
        assert run_sampler(model, 100, step_class(model=model)).posterior.sizes["draw"] == 100


def test_deleted_step_frees_data_and_compiled_code():
    from numba.core.registry import cpu_target

    def run_one_step(scale):
        with pm.Model():
            pm.Normal("y", pm.Normal("x", 0, scale), observed=np.zeros(1000))
            step = vb.TAHMC()
        step.step(step.model.initial_point())
        return [weakref.ref(step.density.target.memory), weakref.ref(step.density.target.logp)]

    modules = cpu_target.target_context.codegen()._engine._ee._modules
    with pytensor.config.change_flags(numba__cache=False):
        run_one_step(1.5)
        before, references = len(modules), run_one_step(2.5)
    gc.collect()
    assert [reference() for reference in references] == [None, None] and len(modules) == before


@pytest.mark.parametrize("seed", range(3))
def test_chain_leaves_large_gradient_region_near_poisson_limit(seed):
    counts, grid = np.array([2, 3, 4, 3, 1, 5]), np.linspace(-20, 150, 1701)
    with pm.Model() as model:
        alpha = pt.exp(pm.Normal("log_alpha", 0, 30))
        pm.NegativeBinomial("y", mu=3, alpha=alpha, observed=counts)
    size = np.exp(np.minimum(grid, 20))[:, None]  # Poisson to within 1e-8 from there on
    log_mass = stats.nbinom.logpmf(counts, size, size / (size + 3)).sum(1) - grid**2 / 1800
    weights = np.exp(log_mass) / np.exp(log_mass).sum()
    moments = weights @ grid, np.sqrt(np.cov(grid, aweights=weights, ddof=0))
    idata = run_sampler(model, chains=4, random_seed=seed)
    assert compute_max_error(Target(model, {"log_alpha": moments}), idata) < MAX_Z_SCORE
    assert np.unique_counts(idata.posterior["log_alpha"].values).counts.max() < 10
