"""The committed notebooks are fully executed and machine-independent, and their short forms run."""

import re

import nbformat
import pytest

from notebooks import execute

parametrize_notebooks = pytest.mark.parametrize(
    "path", sorted(execute.NOTEBOOK_DIRECTORY.glob("*.ipynb")), ids=lambda path: path.stem
)
ABSOLUTE_PATH = re.compile(r"(?<![\w+/:.<])/(home|root|Users|tmp|usr|opt|var)/|site-packages")


def get_code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


@parametrize_notebooks
def test_notebook_has_outputs_of_one_complete_run(path):
    cells = get_code_cells(nbformat.read(path, 4))
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not [output for output in outputs if output.output_type == "error"]

    (parameters,) = [cell for cell in cells if "parameters" in cell.metadata.get("tags", [])]
    assert "SHORT = False" in parameters.source


@parametrize_notebooks
def test_notebook_has_no_machine_specific_content(path):
    assert not ABSOLUTE_PATH.search(path.read_text())
    assert execute.clean_notebook(nbformat.read(path, 4)) == nbformat.read(path, 4)


@pytest.mark.full
@parametrize_notebooks
def test_notebook_runs_in_short_mode(path):
    cells = get_code_cells(execute.execute_notebook(path, short=True))
    assert any("SHORT = True" in cell.source for cell in cells)
    assert cells[-1].execution_count == len(cells)
