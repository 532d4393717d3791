import subprocess
import sys

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr

import pymc_vb as vb
from benchmarks import known_chains as known

DIAGNOSTICS = [vb.icc, vb.geweke, vb.spectral_gap, vb.asymptotic_variance, vb.variance_bounding]
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def arrays():
    x = known.simulate_autoregression(np.random.default_rng(5), 0.3, 9, (4, 400))
    x = x.astype(np.float32).astype(float)
    theta = x[..., 3:].reshape(4, 400, 2, 3)
    return {
        "mu": x[..., 0],
        "k": x[..., 1].round().astype(int),
        "on": x[..., 2] > 0,
        "theta": theta,
    }


@pytest.fixture
def tree(arrays):
    return az.from_dict({"posterior": arrays})


@pytest.mark.parametrize("diagnostic", DIAGNOSTICS)
def test_input_types_give_equal_results(diagnostic, arrays, tree):
    dataset = tree["posterior"].to_dataset()
    forms = [
        arrays,
        dataset,
        tree["posterior"],
        dict(dataset),
        dataset.transpose(..., "draw", "chain"),
        dataset.astype(np.float32),
        {name: array.tolist() for name, array in arrays.items()},
    ]
    for form in forms:
        xr.testing.assert_allclose(diagnostic(form), diagnostic(tree))
    xr.testing.assert_allclose(diagnostic(dataset, sample_dims=["draw", "chain"]), diagnostic(tree))
    xr.testing.assert_allclose(diagnostic(arrays["mu"]), diagnostic(dataset["mu"].rename(None)))


def test_result_is_invariant_to_parameter_order():
    draws = known.simulate_slow_direction(np.random.default_rng(5), 40)
    for diagnostic, name in [(vb.icc, "icc"), (vb.spectral_gap, "gap"), (vb.spectral_gap, "K")]:
        np.testing.assert_allclose(
            diagnostic(draws[..., ::-1])[name], diagnostic(draws)[name], rtol=1e-4
        )


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize(("save", "engine"), [("to_netcdf", "h5netcdf"), ("to_zarr", "zarr")])
def test_reloaded_run_gives_equal_results(tree, tmp_path, save, engine):
    getattr(tree, save)(tmp_path / "run")
    with xr.open_datatree(tmp_path / "run", engine=engine) as reloaded:
        for diagnostic in DIAGNOSTICS:
            # Zarr lists the variables in its own order.
            xr.testing.assert_allclose(
                diagnostic(reloaded, var_names=[*tree.posterior]), diagnostic(tree)
            )


@pytest.mark.parametrize("diagnostic", DIAGNOSTICS)
def test_single_chain_inputs_give_equal_results(diagnostic, tree):
    mu = tree["posterior"]["mu"].rename("x")
    expected = diagnostic(mu.values[:1])
    for result in (
        diagnostic(mu.values[0]),
        diagnostic(mu.sel(chain=0)),
        diagnostic(mu[0], sample_dims="draw"),
    ):
        for name in expected.data_vars:
            np.testing.assert_array_equal(result[name], expected[name])


def test_selectors_filter_parameters(tree):
    def get_labels(data=tree, **selectors):
        return vb.icc(data, **selectors)["parameter"].values.tolist()

    assert get_labels(var_names="~theta") == ["mu", "k", "on"]
    assert get_labels(var_names="^[mk]", filter_vars="regex") == ["mu", "k"]
    assert get_labels(var_names="theta", coords={"theta_dim_1": [2]}) == [
        "theta[0, 2]",
        "theta[1, 2]",
    ]
    renamed = tree["posterior"].to_dataset().rename(chain="walker", draw="step")
    prior = xr.DataTree.from_dict({"prior": renamed})
    assert get_labels(prior, group="prior", sample_dims=["walker", "step"]) == get_labels()
    assert get_labels(az.extract(tree), sample_dims="sample") == get_labels()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_draw_fails_every_diagnostic(arrays, value):
    arrays["theta"][2, 17, 1, 0] = value
    result = vb.icc(arrays)
    assert not result["converged"]
    assert result["blame"][0] == "theta[1, 0]"
    assert np.isnan(vb.spectral_gap(arrays)["gap"])
    assert vb.variance_bounding(arrays)["parameter"].sel(sign="non_finite") == "theta[1, 0]"
    for diagnostic in (vb.geweke, vb.asymptotic_variance):
        assert diagnostic(arrays).attrs["non-finite"] == ["theta[1, 0]"]
        assert np.isfinite(diagnostic(arrays)["mu"]).all()
    assert not vb.diagnose(arrays).trusted


@pytest.mark.parametrize("name", ["mu", "k", "on"])
def test_frozen_chain_fails_every_diagnostic(arrays, name):
    arrays[name][1] = arrays[name][1, 0]
    result = vb.icc(arrays)
    assert not result["converged"]
    assert result["status"].sel(parameter=name) == "frozen"
    assert vb.spectral_gap(arrays)["gap"] == 0
    assert vb.asymptotic_variance(arrays)[name] == np.inf
    assert np.isinf(vb.geweke(arrays)[name]).values.tolist() == [False, True, False, False]
    assert vb.variance_bounding(arrays)["parameter"].sel(sign="frozen") == name


@pytest.mark.parametrize("draw", [7, 199])
def test_rare_indicator_is_not_frozen(arrays, draw):
    arrays["on"] = np.zeros((4, 400), bool)
    arrays["on"][0, draw] = True
    assert vb.diagnose(arrays, coords={"draw": slice(398)}).trusted


def test_constant_parameter_is_listed_and_passes(arrays):
    arrays["diagonal"] = np.sqrt(np.exp(arrays["mu"])) ** 2 / np.exp(arrays["mu"])
    assert np.ptp(arrays["diagonal"]) > 0
    result = vb.icc(arrays)
    assert result["converged"]
    assert result["status"].sel(parameter="diagonal") == "constant"
    assert vb.asymptotic_variance(arrays)["diagonal"] == 0


def test_all_constant_run_fails():
    report = vb.diagnose({"a": np.ones((4, 400))})
    assert not report.trusted
    assert report.icc["blame"].values.tolist() == ["a"]


def test_model_marks_constant_free_variable_as_frozen(arrays):
    with pm.Model() as model:
        pm.Normal("mu")
        pm.Poisson("k", 1e-9)
        pm.LKJCorr("corr", n=2, eta=1)
    arrays["k"][:] = 0
    arrays["corr"] = np.tile(np.eye(2), (4, 400, 1, 1))
    assert not vb.icc(arrays, model=model)["converged"]
    arrays["corr"][..., 1, 0] = np.tanh(arrays["mu"])
    assert vb.icc(arrays, model=model)["converged"]
    arrays["mu"][:] = 0
    assert vb.icc(arrays)["converged"]
    assert vb.icc(arrays, model=model)["blame"][0] == "mu"
    assert not vb.diagnose(arrays, model=model).trusted


@pytest.mark.parametrize("diagnostic", [*DIAGNOSTICS, vb.diagnose])
def test_too_few_draws_raise(diagnostic):
    with pytest.raises(ValueError, match=r"at least \d+ draws"):
        diagnostic(np.ones((1000, 4)))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ({"name": np.full((4, 50), "a")}, {}, 'var_names="~name"'),
        (xr.DataArray(np.ones((4, 50)), dims=["walker", "draw"]), {}, "sample_dims"),
        (np.ones((4, 50)), {"sample_dims": ["a", "b", "c"]}, "sample_dims"),
        (np.ones((4, 50)), {"var_names": "y"}, "not present"),
        (np.ones((4, 50)), {"var_names": "~x"}, "no draws"),
        (np.ones((4, 50)), {"model": "mine"}, "pymc.Model"),
        (xr.DataTree.from_dict({"prior": None}), {}, "no group 'posterior'"),
        (pd.DataFrame(np.ones((50, 4))), {}, "DataFrame"),
    ],
)
def test_invalid_input_error_names_the_cause(data, options, message):
    with pytest.raises((ValueError, TypeError, KeyError), match=message):
        vb.icc(data, **options)


@pytest.mark.full
def test_import_loads_no_plotting_library():
    code = (
        "import sys; from pymc_vb import icc; assert not {'matplotlib', 'arviz'} & {*sys.modules}"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
