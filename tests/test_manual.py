"""The manual's examples run, and its API page lists every public name."""

import doctest
import re
from pathlib import Path

import numpy as np
import pymc as pm
import pytest
import xarray as xr

import pymc_vb as vb

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
SEPARATELY_TESTED_PAGES = {"contributing.md", "finite.md", "getting-started.md"}


def extract_examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_examples(page):
    """Execute the examples of `page` in order, and return their shared namespace."""
    namespace = {}
    for number, example in enumerate(extract_examples(page), 1):
        exec(compile(example, f"{page.name}, example {number}", "exec"), namespace)
    return namespace


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.full
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem)
        for page in sorted(DOCS.glob("*.md"))
        if extract_examples(page) and page.name not in SEPARATELY_TESTED_PAGES
    ],
)
def test_page_examples_produce_finite_varying_draws(page):
    values = run_examples(page).values()
    fits = [x for x in values if isinstance(x, xr.DataTree) and "posterior" in x.children]
    assert fits
    for fit in fits:
        variables = fit["posterior"].data_vars.values()
        assert all(np.isfinite(draws).all() for draws in variables)
        assert any((draws != draws.isel(draw=0)).any() for draws in variables)


def test_finite_page_expressions_equal_commented_values():
    page = DOCS / "finite.md"
    namespace = run_examples(page)
    claims = re.findall(r"^(vb\..*)  # (.*)$", "".join(extract_examples(page)), re.MULTILINE)
    assert claims
    for expression, expected in claims:
        np.testing.assert_allclose(eval(expression, namespace), eval(expected), err_msg=expression)


@pytest.mark.full
def test_getting_started_finds_stated_modes():
    top_modes = run_examples(DOCS / "getting-started.md")["table"].isel(mode=[0, 1])
    frequencies = top_modes["location"].sel(parameter="frequency").values
    np.testing.assert_allclose(frequencies, [0.3, 0.7], atol=0.01)
    # The likelihood is the same at both, so the weights follow the prior, 2(1 - f).
    assert (abs(top_modes["weight"] - (1 - frequencies)) < 5 * top_modes["weight_se"]).all()
    assert Path("modes.png").stat().st_size > 0


@pytest.mark.full
@pytest.mark.parametrize("name", [n for n in vb.__all__ if ">>>" in getattr(vb, n).__doc__])
def test_step_docstring_example_samples_with_step(name):
    with pm.Model() as model:
        pm.Normal("x")
    namespace = {"pm": pm, "vb": vb, "model": model}
    for example in doctest.DocTestParser().get_examples(getattr(vb, name).__doc__):
        exec(example.source, namespace)
    assert "n_evals" in namespace["idata"].sample_stats


def test_lazy_exports_are_listed_by_dir():
    assert set(vb.__all__) <= set(dir(vb))


def test_api_page_lists_every_public_name():
    directives = re.findall(
        r"^\.\. auto\w+:: (?:pymc_vb\.)?(\w+)", (DOCS / "api.rst").read_text(), re.M
    )
    assert sorted(directives) == sorted(vb.__all__)
    assert all(getattr(vb, name).__doc__ for name in vb.__all__)
    assert all(getattr(vb.finite, name).__doc__ for name in vb.finite.__all__)


def test_readme_links_to_every_page_and_notebook():
    linked = set(re.findall(r"\]\((.*?)\)", (ROOT / "README.md").read_text()))
    pages = [*DOCS.glob("*.md"), *DOCS.glob("*.rst"), *ROOT.glob("notebooks/*.ipynb")]
    assert {page.relative_to(ROOT).as_posix() for page in pages} <= linked
