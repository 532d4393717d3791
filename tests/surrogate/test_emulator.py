"""The fitted polynomials, their piecewise density, and delayed acceptance."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import pymc_vb as vb
from pymc_vb.core.state import TARGET_ROW
from pymc_vb.metrics.low_rank import build_dense_metric
from pymc_vb.surrogate import corrected as corrected_module
from pymc_vb.surrogate.corrected import CorrectedSchedule
from pymc_vb.surrogate.emulator import Emulator
from pymc_vb.surrogate.local_model import LocalModel
from pymc_vb.warmup.ladder import build_jump_schedule
from tests.steps.tempering import build_black_box_model


def fit_local_model(points, function):
    logps = function(points)
    in_support = logps > -np.inf
    metric = build_dense_metric(np.atleast_2d(np.cov(points[in_support].T)))
    return LocalModel(
        points[in_support].mean(0), metric, points[in_support], logps[in_support]
    ).fit_table(points, logps)


def create_context(function):
    with pytest.warns(UserWarning, match="no gradient"):
        step = vb.TAHMC(model=build_black_box_model(function)[0], rng=1)
    return step.create_context(500)


@pytest.mark.parametrize("seed", range(5))
def test_fit_recovers_narrow_curved_ridges(seed):
    rng = np.random.default_rng(seed)
    pair_count, curvature = rng.integers(1, 6), rng.uniform(0.5, 2)

    def compute_ridge_logp(x):
        return -(x[:, ::2] ** 2 / 2 + 20 * (curvature * x[:, ::2] ** 2 - x[:, 1::2]) ** 2).sum(1)

    points = rng.normal(size=(1100, 2 * pair_count))
    points[:, 1::2] = curvature * points[:, ::2] ** 2 + points[:, 1::2] / np.sqrt(40)
    predicted = Emulator([fit_local_model(points[:1000], compute_ridge_logp)]).predict_logps(
        points[1000:]
    )
    assert predicted.is_outside.mean() < 0.1
    assert (
        np.abs(predicted.logps - compute_ridge_logp(points[1000:]))[~predicted.is_outside].max()
        < 0.2
    )


@pytest.mark.parametrize("seed", range(5))
def test_gradient_matches_finite_differences_inside_and_outside_boxes(seed):
    rng = np.random.default_rng(seed)

    def compute_bounded_logp(x):
        return np.where(x @ [1, 1] < 1.5, (x - np.exp(x / 2) * 2 - np.cos(x)).sum(1), -np.inf)

    samples = [rng.normal(centre, 1, (300, 2)) for centre in (0, -4)]
    emulator = Emulator([fit_local_model(sample, compute_bounded_logp) for sample in samples])
    state = emulator.create_context(create_context(np.sum)).state
    points = rng.normal(-2, 4, (100, 2))
    assert 0.1 < emulator.predict_logps(points).is_outside.mean() < 0.9
    for point in points:
        probes = emulator.predict_logps(
            np.vstack([point + 1e-6 * np.eye(2), point - 1e-6 * np.eye(2)])
        )
        assert state.set_position(TARGET_ROW, point) == pytest.approx(
            emulator.predict_logps(point[None]).logps[0]
        )
        expected_gradient = (probes.logps[:2] - probes.logps[2:]) / 2e-6
        np.testing.assert_allclose(
            state.gradient[TARGET_ROW], expected_gradient, rtol=1e-3, atol=1e-4
        )


def test_fitted_support_boundary_keeps_positive_density_outside():
    points = np.random.default_rng(0).normal(size=(600, 2))
    model = fit_local_model(
        points, lambda x: np.where(x @ [1, 1] < 0.5, -(x**2).sum(1) / 2, -np.inf)
    )
    inside_logp, outside_logp = (
        Emulator([model]).predict_logps(np.array([[-0.1, -0.1], [0.45, 0.45]])).logps
    )
    assert inside_logp == pytest.approx(0, abs=0.1) and -6 < outside_logp < -2


@pytest.mark.parametrize("is_broken", [False, True])
def test_delayed_acceptance_is_invariant_with_inaccurate_emulator(is_broken):
    rng, n = np.random.default_rng(0), 3000
    context = create_context(
        lambda x: -(x @ x) / 2 * (1 - 1 / 100)
    )  # with the prior, a standard normal
    models = [
        fit_local_model(
            rng.normal(centre, 1, (200, 2)),
            lambda x, centre=centre: -((x - centre) ** 2).sum(1) / 1.5,
        )
        for centre in (1.0, -0.3)
    ]
    emulator = Emulator(models)
    surrogate = emulator.create_context(context)
    schedule = build_jump_schedule(
        surrogate, [replace(emulator.create_component(surrogate, k), weight=1 + k) for k in (0, 1)]
    )
    corrected = CorrectedSchedule(
        schedule.mixture, schedule.ladder, schedule.buffer, surrogate=surrogate.state, stride=1
    )
    state = emulator.create_context(context).state if is_broken else context.state  # always accepts
    starts, ends = rng.normal(size=(n, 2)), np.empty((n, 2))
    for start, end in zip(starts, ends, strict=True):
        state.set_position(TARGET_ROW, start)
        corrected.apply_transitions(state, 2)
        end[:] = state.position[TARGET_ROW]
    assert (starts != ends).any(1).mean() > 0.5
    p = min(stats.kstest(ends.sum(1) / np.sqrt(2), "norm")[1], stats.kstest(ends[:, 0], "norm")[1])
    assert (p < 1e-4) == is_broken


@pytest.mark.full
@pytest.mark.parametrize("is_broken", [False, True])
def test_chain_is_invariant_in_underpredicted_tail(is_broken, monkeypatch):
    rng, n = np.random.default_rng(0), 2000
    context = create_context(lambda x: -(x @ x) / 2 * (1 - 1 / 100))
    state, max_logp = context.state, context.state.set_position(TARGET_ROW, np.zeros(2))
    model = fit_local_model(rng.normal(size=(400, 2)), lambda x: max_logp - (x**2).sum(1))
    emulator = Emulator([model])  # has half the variance, so its error is |x|² / 2
    surrogate = emulator.create_context(context)
    component = replace(emulator.create_component(surrogate, 0), frequency=np.sqrt(2), path=1.1)
    schedule = build_jump_schedule(surrogate, [component])
    corrected = CorrectedSchedule(
        schedule.mixture, schedule.ladder, schedule.buffer, surrogate=surrogate.state, stride=8
    )
    if is_broken:  # omits the probability of choosing the part from the Metropolis test
        monkeypatch.setattr(corrected_module, "_compute_part_error", lambda error, _: error)
    paths = np.empty((n, 11, 2))
    for path in paths:
        path[0] = rng.normal(size=2)
        state.set_position(TARGET_ROW, path[0])
        for position in path[1:]:
            corrected.apply_transitions(state)
            position[:] = state.position[TARGET_ROW]
    squares = (paths**2).sum(2)
    assert (stats.kstest(squares[:, -1], "chi2", (2,))[1] < 1e-4) == is_broken
    # Independent proposals would leave these points with a probability under 0.1.
    assert (np.diff(squares) != 0)[squares[:, :-1] > 6].mean() > 0.3
