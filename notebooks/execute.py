"""Execute the notebooks, and save each with machine-independent outputs."""

import argparse
import os
import re
import sys
import sysconfig
import time
from pathlib import Path
from typing import Any

import nbformat
import papermill
from nbformat import NotebookNode
from traitlets.config import Config

NOTEBOOK_DIRECTORY = Path(__file__).resolve().parent
KERNEL_SPEC = {"name": "python3", "display_name": "Python 3", "language": "python"}
# Each directory precedes any directory that may contain it.
PATH_REPLACEMENTS = {
    re.escape(sysconfig.get_path("purelib") + os.sep): "",
    re.escape(sysconfig.get_path("stdlib") + os.sep): "",
    re.escape(f"{NOTEBOOK_DIRECTORY.parent}{os.sep}"): "",
    r"/\S*/ipykernel_\d+/\d+\.py": "<cell>",
    re.escape(f"{Path.home()}{os.sep}"): "~/",
}
# The residual output of a live display by rich.
LIVE_DISPLAY = re.compile(r'\A\s*\Z|[━╸╺]{10}.*\d:\d\d:\d\d|install "ipywidgets"', re.DOTALL)


def execute_notebook(path: Path, *, short: bool = False) -> NotebookNode:
    """Run the notebook at `path` in its own directory, without modifying its file."""
    # A user's own kernel of the same name must not shadow this environment's.
    os.environ["JUPYTER_PATH"] = str(Path(sys.prefix, "share", "jupyter"))
    notebook = papermill.execute_notebook(
        path,
        None,
        parameters={"SHORT": True} if short else None,
        kernel_name=KERNEL_SPEC["name"],
        language=KERNEL_SPEC["language"],
        cwd=path.parent,
        config=Config({"KernelManager": {"transport_encryption": "auto"}}),
        progress_bar={"desc": path.stem},
    )
    return clean_notebook(notebook)


def clean_notebook(notebook: NotebookNode) -> NotebookNode:
    """Remove run-specific metadata and progress output, and shorten the paths in warnings."""
    notebook.metadata = {
        "kernelspec": KERNEL_SPEC,
        "language_info": notebook.metadata.language_info,
    }
    for cell in notebook.cells:
        cell.metadata = {"tags": cell.metadata.tags} if cell.metadata.get("tags") else {}
        if cell.cell_type == "code":
            kept = [output for output in cell.outputs if not is_progress_output(output)]
            cell.outputs = nbformat.from_dict(shorten_paths(join_streams(kept)))
    return notebook


def is_progress_output(output: NotebookNode) -> bool:
    """Return whether an output is a progress bar or a widget."""
    if output.output_type != "display_data":
        return False
    if "application/vnd.jupyter.widget-view+json" in output.data:
        return True
    return "text/plain" in output.data and bool(LIVE_DISPLAY.search(output.data["text/plain"]))


def join_streams(outputs: list[NotebookNode]) -> list[NotebookNode]:
    """Merge consecutive outputs of one stream, and drop overwritten lines."""
    joined: list[NotebookNode] = []
    for output in outputs:
        if output.output_type == "stream" and joined and joined[-1].get("name") == output.name:
            joined[-1].text += output.text
        else:
            joined.append(output)
    for output in joined:
        if output.output_type == "stream":
            output.text = re.sub(r"(?m)^.*\r(?!\n)", "", output.text)
    return joined


def shorten_paths(value: Any) -> Any:
    """Apply `PATH_REPLACEMENTS` to every string in `value`, recursively."""
    if isinstance(value, list):
        return [shorten_paths(item) for item in value]
    if isinstance(value, dict):
        return {key: shorten_paths(item) for key, item in value.items()}
    if isinstance(value, str):
        for pattern, replacement in PATH_REPLACEMENTS.items():
            # The look-behind skips encoded images and URLs, which may contain the same text.
            value = re.sub(rf"(?<![\w+/:]){pattern}", replacement, value)
    return value


def save_notebook(notebook: NotebookNode, path: Path) -> None:
    """Write `notebook` to `path` atomically."""
    temporary_path = path.with_suffix(".draft")
    nbformat.write(notebook, temporary_path)
    temporary_path.replace(path)


def main(arguments: list[str] | None = None, directory: Path = NOTEBOOK_DIRECTORY) -> None:
    paths = {path.stem: path for path in sorted(directory.glob("*.ipynb"))}
    names = ", ".join(paths)
    parser = argparse.ArgumentParser(prog="./run notebooks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{names} (default: all)")
    parser.add_argument("--short", action="store_true", help="run small fits and store nothing")
    options = parser.parse_args(arguments)
    for name in options.names:
        if name not in paths:
            parser.error(f"no notebook is named {name!r}; choose from {names}")

    failed = []
    for name in options.names or paths:
        start = time.perf_counter()
        try:
            notebook = execute_notebook(paths[name], short=options.short)
        except papermill.PapermillExecutionError as error:
            print(error, file=sys.stderr)
            failed.append(name)
            continue
        if not options.short:
            save_notebook(notebook, paths[name])
        print(f"{name}: {(time.perf_counter() - start) / 60:.1f} minutes", flush=True)
    if failed:
        sys.exit(f"Failed, and left unchanged: {', '.join(failed)}")


if __name__ == "__main__":
    main()
