"""Model comparison by evidence, on runs of independent draws from the exact posterior."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import pymc_vb as vb
from tests.steps.tempering import MAX_Z_SCORE

Y = np.array([0.8, 1.9, 1.1, 0.4])


def build_fit(prior_sd, y=Y, name="y", potential=False):
    with pm.Model() as model:
        mean = pm.Normal("mean", 0, pm.Data("prior_sd", float(prior_sd)))
        if potential:
            pm.Potential(name, pm.logp(pm.Normal.dist(mean), y))
        else:
            pm.Normal(name, mean, observed=y)
    variance = 1 / (y.size + prior_sd**-2)
    draws = np.random.default_rng(0).normal(variance * y.sum(), np.sqrt(variance), (2, 300))
    return az.from_dict({"posterior": {"mean": draws}, "observed_data": {name: y}}), model


@pytest.mark.full
def test_table_has_exact_evidence_in_descending_order():
    fits = {
        "wide": build_fit(30),
        1: build_fit(1, Y[::-1], "reversed"),
        "<b>$narrow$": build_fit(0.3),
    }
    table = vb.compare_evidence(fits)
    expected = np.array(
        [stats.multivariate_normal.logpdf(Y, cov=np.eye(4) + s**2) for s in (1, 0.3, 30)]
    )
    assert table.index.tolist() == [1, "<b>$narrow$", "wide"]
    assert list(table) == ["rank", "log_evidence", "se", "log_bayes_factor", "probability"]
    assert table["rank"].tolist() == [0, 1, 2]
    assert (abs(table["log_evidence"] - expected) < MAX_Z_SCORE * table["se"]).all()
    error = MAX_Z_SCORE * np.hypot(table["se"], table["se"].iloc[0])
    assert (abs(table["log_bayes_factor"] - (expected - expected[0])) < error).all()
    assert (abs(np.log(table["probability"]) - special.log_softmax(expected)) < error).all()


@pytest.mark.parametrize("other", [Y[:3], Y + 0.01, np.log(Y)])
def test_models_of_different_data_are_rejected(other):
    with pytest.raises(ValueError, match="'a' and 'b' observe different data"):
        vb.compare_evidence({"a": build_fit(1), "b": build_fit(1, other)})


def test_run_with_different_data_than_its_model_is_rejected():
    with pytest.raises(ValueError, match="Model 'b': The run was fitted to other values of 'y'"):
        vb.compare_evidence({"a": build_fit(1), "b": (build_fit(1, 2 * Y)[0], build_fit(1)[1])})


def test_data_in_potential_emits_warning():
    with pytest.warns(UserWarning, match=r"\['b'\] are inside a Potential"):
        table = vb.compare_evidence({"a": build_fit(1), "b": build_fit(1, potential=True)})
    assert -table["log_bayes_factor"].min() < MAX_Z_SCORE * np.hypot(*table["se"])


def test_invalid_fits_argument_is_rejected():
    idata, model = pair = build_fit(1)
    with pytest.raises(TypeError, match="must be a dict"):
        vb.compare_evidence([pair, pair])
    with pytest.raises(ValueError, match="two models or more"):
        vb.compare_evidence({"a": pair})
    for invalid in (idata, (model, idata)):
        with pytest.raises(TypeError, match=r"Model 'b': Give the pair \(idata, model\)"):
            vb.compare_evidence({"a": pair, "b": invalid})
