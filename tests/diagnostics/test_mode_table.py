"""The mode table's intervals, angles and text output, and the mode plots' titles."""

import pickle

import numpy as np
import pytest
import xarray as xr
from scipy import stats

import pymc_vb as vb
from pymc_vb.core.angles import wrap_angles
from tests.analysis.synthetic_runs import build_labelled_run
from tests.steps.tempering import MAX_Z_SCORE

SHAPE = (4, 1000)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def make_multimodal_run(rng, name="x", **recorded):
    labels = rng.integers(14, size=SHAPE)
    posterior = {"noise": rng.normal(size=(*SHAPE, 6)), name: rng.normal(10 * labels)}
    return build_labelled_run(posterior, labels, **recorded)


def test_intervals_match_per_mode_quantiles(rng):
    labels = (rng.random(SHAPE) < 0.3).astype(int)
    table = vb.modes(
        build_labelled_run({"x": rng.normal(10 * labels, 1 + labels)}, labels), ci_prob=0.8
    )
    z, sd = stats.norm.ppf(0.9), np.array([1, 2])
    se = sd * np.sqrt(0.09 / np.bincount(labels.ravel())) / stats.norm.pdf(z)
    for end, sign in (("lower", -1), ("upper", 1)):
        assert (abs(table[end][:, 0] - ([0, 10] + sign * z * sd)) < MAX_Z_SCORE * se).all()
    with pytest.raises(ValueError, match="ci_prob"):
        vb.modes(make_multimodal_run(rng), ci_prob=90)


@pytest.mark.parametrize("start", [-np.pi, 0])
def test_wrapped_angle_has_circular_mean(rng, start):
    angle = start + rng.normal(0.1, 0.3, SHAPE) % (2 * np.pi)
    posterior = {"angle": angle, "plain": rng.normal(0, 0.8, SHAPE)}
    idata = build_labelled_run(posterior, np.zeros(SHAPE, int))
    table, se = vb.modes(idata).isel(mode=0), 0.3 / np.sqrt(angle.size)
    assert abs(table["location"][0] - start - 0.1) < MAX_Z_SCORE * se
    assert abs(table["sd"][0] - 0.3) < MAX_Z_SCORE * se
    assert table["lower"][0] < start < table["location"][0] < table["upper"][0]
    np.testing.assert_allclose(table["location"][1], posterior["plain"].mean())
    np.testing.assert_allclose(vb.modes(idata, circ_var_names=[])["location"][0, 0], angle.mean())


def test_circ_var_names_selects_angles(rng):
    turns = rng.normal(1, 0.1, SHAPE) + 2 * np.pi * rng.integers(3, size=SHAPE)
    idata = build_labelled_run({"phase": turns}, np.zeros(SHAPE, int))
    location = vb.modes(idata, circ_var_names="phase")["location"].item()
    assert abs(wrap_angles(location - 1)) < MAX_Z_SCORE * 0.1 / np.sqrt(turns.size)
    with pytest.raises(ValueError, match=r"circ_var_names has \['phi'\]"):
        vb.modes(idata, circ_var_names="phi")


def test_repr_is_truncated_and_reports_omissions(rng):
    name = "<b>$x$"
    table = vb.modes(make_multimodal_run(rng, name, relabellings=6))
    text = repr(table)
    assert len(text.splitlines()) < 20 and max(map(len, text.splitlines())) <= 100
    for expected_text in (
        "14 modes",
        name,
        "Not shown: 4 modes",
        "3 of 7 parameters",
        "6 relabellings",
    ):
        assert expected_text in text
    assert "&lt;b&gt;<span>$</span>x" in table._repr_html_() and name not in table._repr_html_()


def test_repr_resolves_narrow_interval(rng):
    idata = build_labelled_run({"period": rng.normal(1200.5, 0.01, SHAPE)}, np.zeros(SHAPE, int))
    assert "[1200.48" in repr(vb.modes(idata))


def test_table_supports_dataset_operations(rng, tmp_path):
    table = vb.modes(make_multimodal_run(rng))
    assert isinstance(table, xr.Dataset) and len(table[["weight"]].to_dataframe()) == 14
    for part in (table[["weight", "sd"]], table.isel(mode=0), table.mean("parameter")):
        assert repr(part).startswith("<xarray.Dataset>") and part._repr_html_()
    assert repr(pickle.loads(pickle.dumps(table))) == repr(table)
    table.to_netcdf(tmp_path / "modes.nc")
    assert xr.load_dataset(tmp_path / "modes.nc").equals(table)


def test_plot_titles_report_truncation(rng):
    def get_title(plot, panel, **options):
        return plot(idata, backend="none", **options).viz["title"][panel].item()["string"]

    idata = make_multimodal_run(rng)
    assert get_title(vb.plot_modes, "weights").startswith("12 of 14 modes")
    assert "of 14" not in get_title(vb.plot_modes, "weights", n_modes=14)
    assert get_title(vb.plot_mode_pairs, "pair_0") == "8 of 14 modes, 3 of 7 parameters"


def test_pair_plot_has_one_color_per_mode(rng):
    idata = make_multimodal_run(rng, "$x$")
    plot = vb.plot_mode_pairs(idata, n_parameters=2, n_modes=3, backend="matplotlib")
    axes = plot.get_target("pair_0", {})
    rest, *modes = axes.collections
    assert axes.get_ylabel() == r"\$x\$" and len(rest.get_offsets()) > 0
    assert len({tuple(each.get_facecolor()[0]) for each in axes.collections}) == 4
    for mode, drawn in enumerate(modes):
        expected = idata.posterior["$x$"].values[idata.sample_stats["mode"] == mode]
        np.testing.assert_array_equal(drawn.get_offsets()[:, 1], expected)
    with pytest.raises(ValueError, match="two parameters or more"):
        vb.plot_mode_pairs(idata, var_names="$x$")


def test_unimodal_plots_show_global_parameters(rng):
    posterior = {"path": rng.normal(size=(*SHAPE, 30)), "fixed": np.ones(SHAPE)}
    posterior |= {"rates": rng.normal(size=(*SHAPE, 2)), "scale": rng.normal(size=SHAPE)}
    idata = build_labelled_run(posterior, np.zeros(SHAPE, int))
    pairs = vb.plot_mode_pairs(idata, backend="none").viz
    names = {label.item()["string"] for axis in "xy" for label in pairs[f"{axis}label"].values()}
    assert names == {"rates[0]", "rates[1]", "scale"}
    assert vb.plot_modes(idata, backend="none").viz["xlabel/locations"].item()["string"] == "scale"


@pytest.mark.parametrize(
    ("stats", "expected_text"),
    [
        ({}, "one mode was found"),
        ({"n_modes": 3}, "jumps link 3 modes"),
        ({"n_scouts": 0}, "no mode search"),
        ({"modes_listed": False}, "tempering was off"),
    ],
)
def test_ladder_plot_explains_missing_ladder(rng, stats, expected_text):
    idata = build_labelled_run({"x": rng.normal(size=SHAPE)}, np.zeros(SHAPE, int), **stats)
    add_ladder(idata, [1.0, np.nan])
    text = vb.plot_ladder(idata, backend="none").viz["text/temperatures"].item()
    assert expected_text in text["string"]


@pytest.mark.parametrize("backend", ["none", "matplotlib", "plotly", "bokeh"])
def test_ladder_plot_draws_each_rung(rng, backend):
    idata = make_multimodal_run(rng)
    add_ladder(idata, [1.0, 0.5, 0.0, np.nan])
    viz = vb.plot_ladder(idata, backend=backend).viz
    assert "round_trips" in viz["line"] and "text" not in viz
    assert backend != "none" or viz["points/temperatures"].item()["y"].tolist() == [1, 0.5, 0]


def add_ladder(idata, betas):
    for name in ("beta", "swap_rate"):
        values = np.tile(betas, (*SHAPE, 1))
        idata[f"sample_stats/{name}"] = xr.DataArray(values, dims=("chain", "draw", "rung"))
