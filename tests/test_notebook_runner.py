"""`./run notebooks`, on small notebooks in a temporary directory."""

import sys

import nbformat
import pytest
from nbformat import v4

from notebooks import execute


def write_notebook(directory, name, *sources):
    cells = [v4.new_code_cell("SHORT = False", metadata={"tags": ["parameters"]})]
    path = directory / f"{name}.ipynb"
    nbformat.write(v4.new_notebook(cells=cells + [v4.new_code_cell(s) for s in sources]), path)
    return path


def test_full_run_saves_clean_outputs(tmp_path, capsys):
    path = write_notebook(
        tmp_path,
        "noisy",
        f"import sys; print(SHORT, sys.prefix == {sys.prefix!r})",
        "import json, warnings; warnings.warn('beware'); warnings.warn_explicit("
        "'again', UserWarning, json.__file__, 10_000)",
        "from rich.progress import track\nfor _ in track(range(3)): pass",
        r"print('1 of 2', end='\r', flush=True); print('2 of 2')",
    )
    execute.main([], tmp_path)

    _, values, warnings, bar, counter = nbformat.read(path, 4).cells
    assert values.outputs[0].text == "False True\n"
    assert warnings.outputs[0].text.startswith("<cell>:1: UserWarning: beware")
    assert "\njson/__init__.py:10000: UserWarning: again" in warnings.outputs[0].text
    assert bar.outputs == []
    assert [output.text for output in counter.outputs] == ["2 of 2\n"]
    assert "papermill" not in path.read_text()
    assert "minutes" in capsys.readouterr().out
    assert list(tmp_path.iterdir()) == [path]


def test_short_run_sets_flag_and_saves_nothing(tmp_path):
    path = write_notebook(tmp_path, "chosen", "open('seen.txt', 'w').write(str(SHORT))")
    write_notebook(tmp_path, "other", "1 / 0")
    before = path.read_bytes()
    execute.main(["--short", "chosen"], tmp_path)
    assert (tmp_path / "seen.txt").read_text() == "True"
    assert path.read_bytes() == before


def test_failed_notebook_is_unchanged_and_others_run(tmp_path, capsys):
    broken, valid = (
        write_notebook(tmp_path, "broken", "1 / 0"),
        write_notebook(tmp_path, "valid", "6 * 7"),
    )
    before = broken.read_bytes()
    with pytest.raises(SystemExit, match=r"unchanged: broken$"):
        execute.main([], tmp_path)
    assert "ZeroDivisionError" in capsys.readouterr().err
    assert broken.read_bytes() == before
    assert nbformat.read(valid, 4).cells[1].outputs[0].data["text/plain"] == "42"


def test_unknown_name_error_lists_valid_names(tmp_path, capsys):
    write_notebook(tmp_path, "first")
    write_notebook(tmp_path, "second")
    with pytest.raises(SystemExit):
        execute.main(["third"], tmp_path)
    assert "'third'; choose from first, second" in capsys.readouterr().err
