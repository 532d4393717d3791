import io

import matplotlib.pyplot as plt
import numpy as np
import pytest
from arviz_base.labels import MapLabeller
from numpy.testing import assert_allclose

from benchmarks import known_chains as known
from pymc_vb import icc, spectral_gap
from pymc_vb.plots import plot_icc, plot_spectrum

NAME = r"$\oops^$ <b>"
PLOTS = [plot_icc, plot_spectrum]


@pytest.fixture
def data():
    rng = np.random.default_rng(7)
    return {
        "theta": known.simulate_with_ess(rng, 3000, 3),
        NAME: known.simulate_with_ess(rng, 100)[..., 0],
    }


def get_artist(collection, visual, panel):
    return collection.viz[visual][panel].item()


def test_icc_curve_matches_icc_of_each_prefix(data):
    line = get_artist(plot_icc(data, n_points=4, backend="none"), "line", "icc")
    assert line["x"].tolist() == [250, 500, 750, 1000]
    assert_allclose(line["y"], [icc(data, coords={"draw": slice(n - 1)})["icc"] for n in line["x"]])


def test_spectrum_plot_matches_estimate(data):
    collection, result = plot_spectrum(data, n_loadings=2, backend="none"), spectral_gap(data)
    assert_allclose(get_artist(collection, "points", "eigenvalues")["y"][0], 1 - result["gap"])
    labels = get_artist(collection, "ticks", "loadings")["labels"]
    assert len(labels) == 2
    assert labels[0] == NAME


@pytest.mark.parametrize("plot", PLOTS)
def test_names_render_as_plain_text(plot, data):
    figure = plot(data, backend="matplotlib").viz["figure"].item()
    svg = io.StringIO()
    with plt.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg, format="svg")
    plt.close(figure)
    assert r"$\oops^$ &lt;b&gt;" in svg.getvalue()


@pytest.mark.parametrize("plot", PLOTS)
@pytest.mark.parametrize(("backend", "escaped"), [("plotly", "&lt;b&gt;"), ("bokeh", "$\u200b")])
def test_web_backends_escape_names(plot, data, backend, escaped):
    pytest.importorskip(backend)
    collection = plot(data, backend=backend)
    if backend == "plotly":
        text = str(collection.viz["figure"].item().layout)
    else:
        target = collection.get_target("icc" if plot is plot_icc else "loadings", {})
        text = target.title.text + "".join(target.yaxis.major_label_overrides.values())
    assert escaped in text


def test_labeller_visuals_and_plot_collection_are_applied(data):
    visuals = {"threshold": False, "line": {"color": "red"}}
    first = plot_icc(data, backend="none", labeller=MapLabeller({NAME: "tau"}), visuals=visuals)
    assert get_artist(first, "title", "icc")["string"].endswith("tau")
    assert get_artist(first, "line", "kl_term")["color"] == "red"
    assert "threshold" not in first.viz
    assert plot_icc(data, plot_collection=first) is first
    with pytest.raises(ValueError, match="one for each panel"):
        plot_spectrum(data, plot_collection=first)


@pytest.mark.parametrize("plot", PLOTS)
def test_invalid_input_error_names_the_cause(plot, data):
    with pytest.raises(ValueError, match="Unknown visuals"):
        plot(data, backend="none", visuals={"lines": False})
    with pytest.raises(ValueError, match="backend"):
        plot(data, backend="gnuplot")
    data["theta"][0, 0, 1] = np.nan
    with pytest.raises(ValueError, match=r"NaN or inf in theta\[1\]"):
        plot(data, backend="none")
