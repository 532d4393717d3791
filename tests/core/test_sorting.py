"""Sorting, composed with transforms, preserves the density for vector and matrix parameters."""

from functools import cache
from itertools import permutations

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.adaptation.settings import Settings
from pymc_vb.adaptation.sorting import fit_sorting
from pymc_vb.core.jumps import apply_relabelling
from pymc_vb.core.local_moves import apply_kernels
from pymc_vb.core.sorting import Sorting
from pymc_vb.core.state import TARGET_ROW, evaluate_row
from pymc_vb.core.structure import Relabelling
from pymc_vb.density.density import Density
from pymc_vb.transforms.boundary import BoundaryTransform
from pymc_vb.transforms.softplus import SoftplusTransform
from tests.kernels.enumerable import MAX_Z_SCORE, compute_balance_z_score
from tests.transforms.test_contract import compute_jacobian


@cache
def compile_mixture():
    """Three components, whose orders are unequally likely unless `tilt` is zero."""
    with pm.Model() as model:
        w = pm.Dirichlet("w", np.ones(3))
        mu = pm.Normal("mu", pm.Data("tilt", 0.0) * np.arange(3), 2, shape=3)
        pm.Potential("fit", pt.logsumexp(pt.log(w) - (mu - 1) ** 2))
    return Density(model, model.value_vars, structured=True)


@cache
def compile_matrices():
    """Parameters with one, two and three component axes, simplices among them, and labels."""
    with pm.Model() as model:
        label, rate = pm.Categorical("label", np.ones(3) / 3, shape=5), pm.Normal("rate", shape=3)
        transition = pm.Dirichlet("transition", np.ones((3, 3)))
        pairs, triples = pm.Normal("pairs", shape=(3, 2, 3)), pm.Normal("triples", shape=(3, 3, 3))
        previous = label[np.arange(5) - 1]
        score = pt.log(transition)[previous, label] + pairs[previous, 1, label] * rate[label]
        pm.Potential("fit", 0.3 * (score + triples[label, previous, label]))
    return Density(model, model.value_vars, structured=True)


def create_context(density, rng, sorting, transforms=()):
    context = WarmupContext(density.target, Settings(), density.prior, rng)
    context.state.set_config(
        context.initial_config._replace(sorting=sorting, transforms=transforms)
    )
    return context


def compute_window_error(density, sorting, rng):
    """Return the log of the sum of the windows of all orders at a random position."""
    state, structure = create_context(density, rng, sorting).state, density.target.structure
    position = np.r_[
        rng.normal(size=structure.n_continuous), rng.integers(3, size=structure.n_swept)
    ]
    logps = []
    for order in map(np.array, permutations(range(3))):
        state.order[TARGET_ROW] = order
        unsorted = sorting.relabelling.permute_components(position, np.argsort(order))
        logps.append(state.set_position(TARGET_ROW, unsorted))
        np.testing.assert_allclose(state.get_model_point(TARGET_ROW)[0], position)
    return special.logsumexp(logps) - np.log(6) - density.compute_logp(position)


@pytest.mark.parametrize(
    ("compile_density", "key_count"), [(compile_mixture, 1), (compile_matrices, 4)]
)
@pytest.mark.parametrize("seed", range(3))
def test_windows_sum_to_one_for_every_key(compile_density, key_count, seed):
    density, rng = compile_density(), np.random.default_rng(seed)
    relabelling = density.target.structure.relabelling
    assert len(relabelling.keys) == key_count
    for weights in (*np.eye(key_count), rng.normal(size=key_count)):
        error = compute_window_error(density, Sorting(relabelling, weights), rng)
        assert error == pytest.approx(0, abs=1e-9)


def test_windows_of_a_matrix_row_do_not_sum_to_one():
    density = compile_matrices()
    relabelling = density.target.structure.relabelling
    sorting = Sorting(relabelling._replace(keys=relabelling.rows[-1:]), np.array([1.4]))
    assert abs(compute_window_error(density, sorting, np.random.default_rng(0))) > 0.01


def test_window_gradient_of_a_weighted_key_matches_finite_differences():
    density, rng = compile_matrices(), np.random.default_rng(0)
    structure = density.target.structure
    state = create_context(density, rng, Sorting(structure.relabelling, rng.normal(size=4))).state
    state.order[TARGET_ROW], z = rng.permutation(3), rng.normal(size=structure.n_continuous)

    def compute_logp(z):
        return np.array([state.set_position(TARGET_ROW, np.r_[z, np.arange(5) % 3])])

    expected = compute_jacobian(compute_logp, z)[0]
    compute_logp(z)
    np.testing.assert_allclose(state.gradient[TARGET_ROW], expected, rtol=1e-5, atol=1e-5)


def test_fitted_key_orders_components_that_no_single_parameter_separates():
    rng, keys = np.random.default_rng(0), np.arange(300).reshape(100, 3)
    positions = rng.normal(size=keys.size) + rng.normal(size=(200, keys.size))
    sorting = fit_sorting(Relabelling(keys, np.zeros(0, np.int64), keys), positions, rng)
    assert len(np.unique(np.argsort(sorting.weights @ positions[:, sorting.keys]), axis=0)) == 1
    assert all(len(np.unique(np.argsort(positions[:, key]), axis=0)) > 1 for key in keys)


@pytest.mark.full
@pytest.mark.parametrize("seed", range(4))
def test_gradient_and_inverse_pass_through_sorting_and_transforms(seed):
    density, rng = compile_mixture(), np.random.default_rng(seed)
    transforms = (
        BoundaryTransform(np.array([0, 2]), np.array([-1.0, 2.0]), np.array([0.5, -0.8])),
        SoftplusTransform(np.array([0]), np.array([0.3]), np.array([-1.0])),
    )
    sorting = Sorting(density.target.structure.relabelling, np.array([1.4]))
    state, z = create_context(density, rng, sorting, transforms).state, rng.normal(size=5)
    state.order[TARGET_ROW] = rng.permutation(3)
    expected = compute_jacobian(lambda z: np.array([state.set_position(TARGET_ROW, z)]), z)[0]
    state.set_position(TARGET_ROW, z)
    np.testing.assert_allclose(state.gradient[TARGET_ROW], expected, rtol=1e-5, atol=1e-6)
    x, logp = state.model_position.copy(), state.get_model_point(TARGET_ROW)[1]
    assert logp == pytest.approx(density.compute_logp(x))
    state.position[TARGET_ROW] = state.from_model(x, TARGET_ROW)
    evaluate_row(state, TARGET_ROW)
    np.testing.assert_allclose(state.get_model_point(TARGET_ROW)[0], x, atol=1e-8)


@pytest.mark.full
@pytest.mark.parametrize("beta", [1.0, 0.2])
def test_sweep_of_sorted_labels_is_exact_only_at_the_right_temperature(beta):
    density, rng = compile_matrices(), np.random.default_rng(0)
    structure = density.target.structure
    context = create_context(density, rng, Sorting(structure.relabelling, np.array([0, 1.4, 0, 0])))
    state, parameters = context.state, rng.normal(0, 2, structure.n_continuous)
    states = np.array([np.r_[parameters, labels] for labels in np.ndindex(*[3] * 5)])
    starts = rng.choice(states, 5000, p=special.softmax([density.compute_logp(x) for x in states]))
    mixture, ends = context.create_mixture([context.create_component(starts[0])]), starts.copy()
    for end in ends:
        state.set_position(TARGET_ROW, state.from_model(end, TARGET_ROW))
        apply_kernels(state, mixture, TARGET_ROW, beta, True)
        end[:] = state.get_model_point(TARGET_ROW)[0]
    z_score = compute_balance_z_score(starts[:, -5:], ends[:, -5:])
    assert (ends[:, -5:] != starts[:, -5:]).any(1).mean() > 0.3
    assert (z_score < MAX_Z_SCORE) == (beta == 1)


@pytest.mark.parametrize("has_metropolis_test", [True, False])
def test_relabelling_needs_its_metropolis_test_for_an_inexact_symmetry(has_metropolis_test):
    density, rng, count = compile_mixture(), np.random.default_rng(0), 10_000
    sorting = Sorting(density.target.structure.relabelling, np.array([1.4]))
    w, mu = rng.dirichlet(np.ones(3), 10 * count), rng.normal(np.arange(3), 2, (10 * count, 3))
    is_accepted = rng.random(10 * count) < (w * np.exp(-((mu - 1) ** 2))).sum(1)
    centred = np.log(w) - np.log(w).mean(1, keepdims=True)
    starts = np.hstack([centred[:, :2], mu])[is_accepted][:count]
    pm.set_data({"tilt": 1.0}, model=density.model)
    density.reload_data()
    state, ends = create_context(density, rng, sorting).state, starts.copy()
    for end in ends:
        state.set_position(TARGET_ROW, state.from_model(end, TARGET_ROW))
        state.logp[TARGET_ROW] -= 0 if has_metropolis_test else 100
        apply_relabelling(state)
        end[:] = state.get_model_point(TARGET_ROW)[0]
    pm.set_data({"tilt": 0.0}, model=density.model)
    density.reload_data()
    assert (np.abs(ends - starts) > 1e-6).any(1).mean() > 0.3
    z_score = np.abs(stats.ttest_1samp(ends - starts, 0).statistic).max()
    assert (z_score < MAX_Z_SCORE) == has_metropolis_test
