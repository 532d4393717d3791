"""The run-time comparison with PyMC's log density, tested with injected faults."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import special, stats

import pymc_vb as vb
from pymc_vb.density import structure, vectorisation
from pymc_vb.density.density import NO_REWRITES, NO_STRUCTURE, OPTIMISED, Density
from pymc_vb.density.validation import ReferenceDensity
from pymc_vb.density.variables import get_logp_factors
from tests.steps.running import compute_z_score, sample

MAX_Z_SCORE = 4
GRID = np.linspace(-8, 14, 4000)
WEIGHTS = (stats.norm.pdf(GRID, 0, 0.5) + stats.norm.pdf(GRID, 6, 0.5)) * np.exp(-np.arctan(GRID))
UPPER_MODE_WEIGHT = WEIGHTS[GRID > 3].sum() / WEIGHTS.sum()


def build_bimodal_model():
    with pm.Model() as model:
        x = pm.NormalMixture("x", [0.5, 0.5], [0.0, 6.0], 0.5, initval=0.0)
        pm.Potential("tilt", -pt.arctan(x))
    return model


def inject_faulty_rewrite(monkeypatch, threshold):
    """Make a rewrite subtract 2 from arctan(x) where x > `threshold`, and more above 3."""

    def rewrite_arctan(node):
        if node.op != pt.arctan:
            return None
        (x,) = node.inputs
        return pt.arctan2(x, 1.0) - 2.0 * (x > threshold) - 1.0 * (x > 3)

    monkeypatch.setattr(vectorisation, "vectorise_node", rewrite_arctan)


def count_fallback_warnings(caplog):
    return sum("without its own optimisations" in message for message in caplog.messages)


def sample_bimodal_model(step, model, **options):
    return sample(step, model, 500, **{"chains": 2, "quiet": False} | options)


@pytest.mark.parametrize(("threshold", "initial_level"), [(-1, NO_REWRITES), (3, OPTIMISED)])
def test_faulty_rewrite_falls_back(monkeypatch, caplog, threshold, initial_level):
    inject_faulty_rewrite(monkeypatch, threshold)
    model = build_bimodal_model()
    step = vb.TAHMC(scouts=32, model=model)
    assert step.density.fallback_level == initial_level
    idata = sample_bimodal_model(step, model)
    assert compute_z_score(idata.posterior["x"] > 3, UPPER_MODE_WEIGHT) < MAX_Z_SCORE
    assert step.density.fallback_level == NO_REWRITES and count_fallback_warnings(caplog) == 1


@pytest.mark.full
def test_faulty_rewrite_biases_posterior_without_validation(monkeypatch):
    inject_faulty_rewrite(monkeypatch, 3)
    monkeypatch.setattr(Density, "_find_mismatch", lambda *_: None)
    model = build_bimodal_model()
    idata = sample_bimodal_model(vb.TAHMC(scouts=32, model=model), model)
    assert compute_z_score(idata.posterior["x"] > 3, UPPER_MODE_WEIGHT) > 2 * MAX_Z_SCORE


@pytest.mark.full
def test_fallback_draws_do_not_depend_on_cores_or_checkpoint(monkeypatch, tmp_path):
    inject_faulty_rewrite(monkeypatch, 3)
    model = build_bimodal_model()
    first, *others = (
        sample_bimodal_model(vb.TAHMC(scouts=32, checkpoint=path, model=model), model, cores=cores)
        for path, cores in [(None, 1), (tmp_path, 2), (tmp_path, 1)]
    )
    for other in others:
        xr.testing.assert_equal(other.posterior["x"], first.posterior["x"])


@pytest.mark.full
def test_metropolis_step_falls_back_after_warmup(monkeypatch):
    inject_faulty_rewrite(monkeypatch, 3)
    with pm.Model() as model:
        pm.Potential("tilt", -pt.arctan(pm.Normal("x", 6, 0.5, initval=0.0)))
    step = vb.Langevin(model=model)
    idata = sample(step, model, 5)
    logp = model.compile_logp()
    expected = [logp({"x": x}) for x in idata.posterior["x"].values[0]]
    np.testing.assert_allclose(idata.sample_stats["lp"][0], expected)


@pytest.mark.full
@pytest.mark.parametrize("fault", ["terms", "incidence"])
def test_faulty_sweep_falls_back(monkeypatch, caplog, fault):
    if fault == "terms":
        monkeypatch.setattr(structure, "split_term", lambda factor: [2 * factor])
    else:
        get_incidence = structure.TermStructure.build_incidence
        monkeypatch.setattr(
            structure.TermStructure,
            "build_incidence",
            lambda *args: get_incidence(*args)[np.roll(np.arange(8), 1)],
        )
    observed = np.linspace(-1, 2, 8)
    with pm.Model() as model:
        pm.Normal("y", pm.Bernoulli("z", 0.5, shape=8), observed=observed)
    step = vb.TAHMC(scouts=0, model=model)
    draws = sample_bimodal_model(step, model).posterior["z"].values
    assert step.density.fallback_level == NO_STRUCTURE and count_fallback_warnings(caplog) == 1
    for index, expected in enumerate(special.expit(observed - 0.5)):
        assert compute_z_score(draws[..., index], expected) < MAX_Z_SCORE


def test_rounding_and_overflow_are_not_mismatches():
    with pm.Model() as model:
        pm.Bernoulli("y", pt.sigmoid(pm.Flat("x")), observed=0)
        alpha = pt.exp(pm.Flat("log_alpha"))
        pm.Potential("cancellation", pt.gammaln(alpha + 3) - pt.gammaln(alpha))
    reference = ReferenceDensity(model, get_logp_factors(model))
    # Without stabilisation, log(1 - sigmoid(x)) is imprecise at 36 and overflows at 800.
    for x, log_alpha in [(0.0, 0.0), (36.0, 0.0), (800.0, 0.0), (0.0, 29.0)]:
        point = {"x": np.array(x), "log_alpha": np.array(log_alpha)}
        exact = np.log(np.exp(log_alpha) + np.arange(3)).sum() - np.logaddexp(0, x)
        with np.errstate(all="ignore"):
            assert reference.find_mismatch(point, exact) is None
            assert x == 800 or reference.find_mismatch(point, -np.inf)
            assert log_alpha or reference.find_mismatch(point, exact + 0.01)
