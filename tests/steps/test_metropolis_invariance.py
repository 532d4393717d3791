"""Each kernel preserves the distribution of exact draws, and a broken kernel does not."""

from types import FunctionType

import numba
import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

from pymc_vb.adaptation import metropolis
from pymc_vb.core.state import PROPOSAL_ROW, TARGET_ROW
from pymc_vb.density.proposal_graph import ProposalGraph
from pymc_vb.metropolis.axes import apply_axis_move
from pymc_vb.metropolis.walk import resolve_proposal
from pymc_vb.steps import Langevin, SubMetropolis, UMIDMetropolis, power_proposal
from tests.steps.running import step_from_points

DRAW_COUNT, MIN_P_VALUE = 6000, 1e-4


@pytest.fixture(scope="module")
def model():
    with pm.Model() as model:
        pm.Normal("y", pm.Gamma("x", 3, 1), 1, shape=2)
    return model


def compute_ks_p_value(*columns):
    return min(stats.kstest(column, "uniform").pvalue for column in columns)


def draw_from_points(step, points):
    """Return the values after a draw from each point, most of which must have moved."""
    moved, draw_stats = step_from_points(step, points)
    assert np.mean([entry["held"] for entry in draw_stats]) < 0.5
    return [np.array([point[name] for point in moved]) for name in points[0]]


def compute_p_value(step):
    rng = np.random.default_rng(2)
    exact = [(x, rng.normal(x, 1, 2)) for x in rng.gamma(3, size=DRAW_COUNT)]
    log_x, y = draw_from_points(step, [{"x_log__": np.log(x), "y": y} for x, y in exact])
    x = np.exp(log_x)
    noise = y.T - x
    return compute_ks_p_value(
        stats.gamma.cdf(x, 3), *special.ndtr(noise), stats.chi2.cdf(sum(noise**2), 2)
    )


def propose_gumbel(x):
    return pm.Gumbel.dist(0.5 * x + 1, 1)


def force_axis_moves(step):
    """Return `step` with the axis moves that warm-up enables after a poor fit."""
    make_kernel = step.make_kernel

    def make_poor_fit_kernel(context, angles):
        kernel = make_kernel(context, angles)
        kernel.has_poor_fit = True
        kernel.pack_tuning()
        return kernel

    step.make_kernel = make_poor_fit_kernel
    return step


COVARIANCE = np.array([[0.4, 0.6, 0.6], [0.6, 4, 3], [0.6, 3, 4]])
STEPS = {
    "sub": lambda m: SubMetropolis(proposal=propose_gumbel, transitions=20),
    "umid": lambda m: UMIDMetropolis(
        proposal=propose_gumbel,
        mass=lambda x, y: 1 / (1 + x),
        c=0.4,
        metric=COVARIANCE,
        transitions=20,
    ),
    "learned": lambda m: UMIDMetropolis(c=0.4, metric=COVARIANCE, transitions=20),
    "axes": lambda m: force_axis_moves(UMIDMetropolis(transitions=20)),
    "langevin with axes": lambda m: force_axis_moves(Langevin(transitions=20)),
    "langevin": lambda m: Langevin(metric=COVARIANCE, truncate=1.0, transitions=20),
    "mala": lambda m: Langevin(truncate=False, step_size=0.6, transitions=20),
    "power": lambda m: SubMetropolis([m["x"]], proposal=power_proposal(1), transitions=20),
}
FULL_SUITE_STEPS = {
    "unconstrained": lambda m: SubMetropolis(
        proposal=lambda x: pm.Gumbel.dist(x, 0.5), space="unconstrained", transitions=20
    ),
    "joint": lambda m: SubMetropolis(
        proposal=lambda x, y: (
            n := pm.TruncatedNormal.dist(x, 2, lower=0),
            pm.Normal.dist(n + y - x),
        ),
        transitions=5,
    ),
    "model variable": lambda m: SubMetropolis(
        [m["y"]],
        proposal=lambda y: pm.MvNormal.dist(m["x"] + np.zeros(2), 2 * np.eye(2)),
        transitions=5,
    ),
    "mixture": lambda m: SubMetropolis(
        [m["x"]],
        proposal=lambda x: pm.NormalMixture.dist([0.3, 0.7], [x - 1, x + 1], 1),
        transitions=20,
    ),
    "drawn in a loop": lambda m: SubMetropolis(
        [m["x"]],
        proposal=lambda x: pm.Truncated.dist(pm.Gamma.dist(4, 4 / x), upper=30),
        transitions=3,
    ),
}


@pytest.mark.parametrize(
    "name", [*STEPS, *(pytest.param(name, marks=pytest.mark.full) for name in FULL_SUITE_STEPS)]
)
def test_kernel_preserves_target_distribution(model, name):
    with model:
        assert compute_p_value((STEPS | FULL_SUITE_STEPS)[name](model)) > MIN_P_VALUE


@numba.njit
def omit_hastings(walk, log_walk, forward, backward):
    return 0.0


def mutate_function(function, fault):
    """Recompile `function` with the globals in `fault` replaced."""
    source = function.py_func
    return numba.njit(
        FunctionType(source.__code__, source.__globals__ | fault), error_model="numpy"
    )


@numba.njit
def accept_as_symmetric(state, log_ratio):
    return resolve_proposal(state, state.logp[PROPOSAL_ROW] - state.logp[TARGET_ROW])


apply_biased_axis_move = mutate_function(apply_axis_move, {"resolve_proposal": accept_as_symmetric})


@numba.njit
def accept_always(state, log_ratio):
    return resolve_proposal(state, 0.0)


@pytest.mark.parametrize(
    ("name", "kernel", "fault"),
    [
        pytest.param(
            "umid",
            "apply_hastings_moves",
            {"compute_log_hastings": omit_hastings},
            marks=pytest.mark.full,
        ),
        ("learned", "apply_pcn_moves", {"compute_log_hastings": omit_hastings}),
        ("axes", "apply_pcn_moves", {"apply_axis_move": apply_biased_axis_move}),
        ("langevin", "apply_langevin_moves", {"resolve_proposal": accept_always}),
    ],
)
def test_broken_kernel_fails_invariance(model, monkeypatch, name, kernel, fault):
    monkeypatch.setattr(metropolis, kernel, mutate_function(getattr(metropolis, kernel), fault))
    with model:
        assert compute_p_value(STEPS[name](model)) < MIN_P_VALUE**2


def test_proposal_density_without_jacobian_fails_invariance(model, monkeypatch):
    density = ProposalGraph.build_log_density
    log_x = model.rvs_to_values[model["x"]]
    monkeypatch.setattr(
        ProposalGraph, "build_log_density", lambda g: density(g) - g.destination[log_x]
    )
    with model:
        assert compute_p_value(STEPS["sub"](model)) < MIN_P_VALUE**2


@pytest.mark.parametrize(
    "proposal",
    [
        None,
        pytest.param(
            lambda x, k: (propose_gumbel(x), pm.Poisson.dist(k - 1.5)), marks=pytest.mark.full
        ),
    ],
    ids=["learned", "invalid at small counts"],
)
def test_joint_discrete_and_continuous_moves_are_invariant(proposal):
    with pm.Model():
        pm.Normal("x", pm.Poisson("k", 4), 1)
        variables = [pm.modelcontext(None)[name] for name in "xk"]
        step = UMIDMetropolis(variables, proposal=proposal, c=0.4, transitions=20)
    rng = np.random.default_rng(2)
    k, x = draw_from_points(
        step, [{"k": k, "x": rng.normal(k, size=())} for k in rng.poisson(4, DRAW_COUNT)]
    )
    smoothed = stats.poisson.cdf(k, 4) - rng.random(DRAW_COUNT) * stats.poisson.pmf(k, 4)
    assert compute_ks_p_value(smoothed, special.ndtr(x - k)) > MIN_P_VALUE


@pytest.mark.full
def test_simplex_mixture_proposal_normalises_both_components():
    with pm.Model():
        pm.Dirichlet("p", [2.0, 3, 5])
        step = UMIDMetropolis(
            proposal=lambda p: pm.Dirichlet.dist([6.0, 2, 2]), c=0.5, transitions=40
        )
        with pytest.raises(ValueError, match="never meet the variable's constraint"):
            SubMetropolis(proposal=lambda p: pm.Normal.dist(p, 0.1))
    logs = np.log(np.random.default_rng(2).dirichlet([2, 3, 5], DRAW_COUNT))
    (u,) = draw_from_points(step, [{"p_simplex__": (row - row.mean())[:2]} for row in logs])
    p = special.softmax(np.column_stack([u, -u.sum(1)]), axis=1)
    assert compute_ks_p_value(*stats.beta.cdf(p, [2, 3, 5], [8, 7, 5]).T) > MIN_P_VALUE


@pytest.mark.full
@pytest.mark.parametrize(
    "proposal", [None, lambda x: pm.Normal.dist(x, 0.3)], ids=["learned", "given"]
)
def test_dependent_bounds_and_angle_are_invariant(proposal):
    with pm.Model():
        pm.Uniform("b", 0, pm.Uniform("a"))
        pm.VonMises("angle", 3, 1)
        step = UMIDMetropolis(proposal=proposal, c=0.3, transitions=20)
    rng = np.random.default_rng(2)
    exact = np.column_stack([rng.logistic(size=(DRAW_COUNT, 2)), rng.vonmises(3, 1, DRAW_COUNT)])
    names = ("a_interval__", "b_interval__", "angle_circular__")
    a, b, angle = draw_from_points(step, [dict(zip(names, row, strict=True)) for row in exact])
    offset = np.angle(np.exp(1j * (angle - 3)))
    assert (
        compute_ks_p_value(special.expit(a), special.expit(b), stats.vonmises.cdf(offset, 1))
        > MIN_P_VALUE
    )


@pytest.mark.full
def test_proposal_reloads_data_after_set_data():
    with pm.Model() as data_model:
        centre = pm.Data("centre", 0.0)
        pm.Normal("x", centre)
        step = SubMetropolis(proposal=lambda x: pm.Normal.dist(centre))
    data_model.set_data("centre", 50.0)
    moved, draw_stats = step_from_points(step, [{"x": np.array(50.0)}] * 500)
    assert min(entry["accept"] for entry in draw_stats) == pytest.approx(1)
    assert compute_ks_p_value(special.ndtr([point["x"] - 50 for point in moved])) > MIN_P_VALUE
