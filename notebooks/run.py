"""Runs notebooks in a fresh kernel each, and stores their outputs in them.

    python notebooks/run.py [NOTEBOOK ...]

The default is every notebook beside this file. One that fails or warns is left as it was.
"""

import argparse
import os
import re
import tempfile
from pathlib import Path

import nbformat
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}
PROGRESS_BAR = re.compile(r"\r[^\r\n]*")


def execute(notebook: nbformat.NotebookNode) -> None:
    """Runs the cells with this Python, in an empty directory and without the user's profile."""
    with tempfile.TemporaryDirectory() as folder:
        kernel = AsyncKernelManager(
            transport="ipc",  # Sockets in a private directory, so that no port is opened.
            ip=f"{folder}/kernel",
            kernel_name="python3",
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
        )
        environment = os.environ | {"IPYTHONDIR": folder}
        environment.pop("MPLBACKEND", None)  # The kernel's own backend stores the plots.
        client = NotebookClient(notebook, kernel, record_timing=False)
        client.execute(cwd=folder, env=environment, cleanup_kc=True)


def tidy(notebook: nbformat.NotebookNode) -> None:
    """Drops what tells of this run alone: progress bars, versions and an editor's state."""
    notebook.metadata = nbformat.from_dict(METADATA)
    for number, cell in enumerate(notebook.cells, 1):
        cell.metadata = {}
        if cell.cell_type != "code":
            continue
        errors = "".join(output.text for output in cell.outputs if output.get("name") == "stderr")
        if warning := PROGRESS_BAR.sub("", errors).strip():
            raise ValueError(f"cell {number}: expected no warning, found: {warning}")
        kept: list[nbformat.NotebookNode] = []
        for output in cell.outputs:
            if output.get("name") == "stdout" and kept and kept[-1].get("name") == "stdout":
                kept[-1].text += output.text  # Where a stream is cut depends on timing.
            elif output.get("name") != "stderr":
                kept.append(output)
        cell.outputs = kept


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("notebooks", nargs="*", type=Path, metavar="NOTEBOOK")
    paths = parser.parse_args(arguments).notebooks or sorted(Path(__file__).parent.glob("*.ipynb"))
    for path in paths:
        print(path.name, flush=True)
        try:
            notebook = nbformat.read(path, as_version=4)
            execute(notebook)
            tidy(notebook)
        except (CellExecutionError, OSError, ValueError) as error:
            raise SystemExit(f"{path}: {error}") from None
        nbformat.write(notebook, path)


if __name__ == "__main__":
    main()
