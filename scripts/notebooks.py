"""Runs the notebooks, each in a fresh kernel and an empty folder: `python -m scripts.notebooks`.

A notebook fails if a cell raises or writes to stderr, which is where warnings go. If `claims/`
beside it has a script of the same name, that runs as one more cell, and is not saved.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError
from traitlets.config import Config

FOLDER = Path(__file__).parent.parent / "notebooks"
SECONDS_PER_CELL = 900


def run(path: Path, *, save: bool) -> str:
    """Runs one notebook, and gives what went wrong, or "". Only a clean run is saved."""
    notebook = nbformat.read(path, as_version=4)
    cell_count, claims = len(notebook.cells), path.parent / "claims" / f"{path.stem}.py"
    if claims.exists():
        notebook.cells.append(nbformat.v4.new_code_cell(claims.read_text(encoding="utf-8")))
    try:
        with tempfile.TemporaryDirectory() as folder:
            # Sockets in the folder, so that the kernel opens no network port.
            config = Config(KernelManager={"transport": "ipc", "ip": f"{folder}/kernel"})
            NotebookClient(
                notebook,
                config=config,
                timeout=SECONDS_PER_CELL,
                record_timing=False,
                coalesce_streams=True,
            ).execute(cwd=folder)
    except (CellExecutionError, CellTimeoutError) as error:
        return str(error)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    warnings = "".join(output.text for output in outputs if output.get("name") == "stderr")
    if save and not warnings:
        del notebook.cells[cell_count:]
        nbformat.write(notebook, path)
    return warnings


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.notebooks", description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, help="by default, all of notebooks/")
    parser.add_argument("--save", action="store_true", help="store the new outputs in the files")
    arguments = parser.parse_args()
    has_failed = False
    for path in arguments.paths or sorted(FOLDER.glob("*.ipynb")):
        start = time.perf_counter()
        fault = run(path, save=arguments.save)
        verdict = f"FAILED\n{fault}" if fault else "ok"
        print(f"{path.name} ({time.perf_counter() - start:.0f} s): {verdict}", flush=True)
        has_failed |= bool(fault)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
