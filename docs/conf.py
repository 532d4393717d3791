"""Settings of the site. Its source is the whole repository, so links work as on a git host."""

import inspect
import logging
import shutil
from importlib import metadata
from pathlib import Path
from typing import Any

from docutils import nodes
from latex2mathml.converter import convert
from sphinx.application import Sphinx
from sphinx.util.inspect import stringify_signature
from sphinx.writers.html5 import HTML5Translator

CONTENTS = {
    "Manual": [
        "docs/getting-started",
        "docs/choosing",
        "docs/tahmc",
        "docs/batches",
        "docs/after-the-fit",
        "docs/processes",
        "docs/simulators",
        "docs/ecosystem",
        "docs/step-methods",
        "docs/diagnostics",
        "docs/finite",
        "docs/supported",
    ],
    "Notebooks": [
        "notebooks/workflow",
        "notebooks/galaxies",
        "notebooks/third_planet",
        "notebooks/paper_experiments",
        "notebooks/variance_bounding",
        "notebooks/measles",
        "notebooks/latent_epidemics",
        "notebooks/volatility",
        "notebooks/data/SOURCES",
    ],
    "Reference": ["docs/api", "docs/stats", "docs/how-it-works", "docs/differences"],
    "Measurements": ["docs/benchmarks", "docs/metropolis-benchmark", "docs/calibration"],
    "Project": ["docs/contributing", "CHANGELOG"],
}

# The theme's colour schemes would otherwise turn on every library's INFO messages.
logging.basicConfig(level=logging.WARNING, force=True)

project = "pymc_vb"
release = metadata.version(project)
extensions = [
    "myst_nb",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinx_copybutton",
]
root_doc = "README"
include_patterns = ["*.md", "docs/*", "notebooks/*.ipynb", "notebooks/data/*.md"]
exclude_patterns = [".*", "site"]

default_role = "literal"
smartquotes_action = "D"  # dashes only, since options are quoted as they are typed
highlight_language = "text"
autodoc_typehints = "none"
napoleon_use_ivar = True
napoleon_use_param = False
napoleon_use_rtype = False
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "off"

html_theme = "furo"
html_title = f"{project} {release}"
html_static_path = ["_static"]
html_css_files = ["site.css"]
html_math_renderer = "mathml"
html_copy_source = False
html_show_copyright = False


def add_contents(app: Sphinx, page: str, source: list[str]) -> None:
    """Give the README the sidebar's contents, which a git host would show as raw text."""
    if page == root_doc:
        for caption, pages in CONTENTS.items():
            lines = ["", "```{toctree}", ":hidden:", f":caption: {caption}", *pages, "```", ""]
            source[0] += "\n".join(lines)


def add_index(app: Sphinx, error: Exception | None) -> None:
    """Make the README the site's index page."""
    if error is None:
        shutil.copy(Path(app.outdir, f"{root_doc}.html"), Path(app.outdir, "index.html"))


def show_options(app: Sphinx, kind: str, name: str, item: Any, *_: Any) -> tuple[str, None] | None:
    """Take a step's signature from `__init__`, since its `__new__` accepts anything."""
    if kind != "class":
        return None
    _, *options = inspect.signature(item.__init__).parameters.values()
    return stringify_signature(inspect.Signature(options), show_annotation=False), None


def write_math(writer: HTML5Translator, node: nodes.Element) -> None:
    """Typeset as MathML, so that reading the site needs no script from elsewhere."""
    display = "block" if isinstance(node, nodes.math_block) else "inline"
    writer.body.append(convert(node.astext(), display=display))
    raise nodes.SkipNode


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_contents)
    app.connect("autodoc-process-signature", show_options)
    app.connect("build-finished", add_index)
    app.add_html_math_renderer("mathml", (write_math, None), (write_math, None))
