"""Execute a notebook with this interpreter, and print its outputs. The file is left as it is."""

import argparse
import os
import re
import sys
import tempfile
from pathlib import Path

try:
    import nbformat
    from jupyter_client.kernelspec import KernelSpecManager
    from jupyter_client.manager import AsyncKernelManager
    from nbclient import NotebookClient
    from nbclient.exceptions import CellExecutionError, DeadKernelError
except ModuleNotFoundError as missing:
    sys.exit(f"{missing}. In the checkout, run: pip install '.[examples]'")


class ThisPython(AsyncKernelManager):
    """Sees no installed kernel specs, which leaves only this interpreter's ipykernel."""

    def __init__(self, **options):
        super().__init__(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), **options)
        if os.name == "posix":  # Sockets in a private folder, which no other user can reach.
            self.folder = tempfile.TemporaryDirectory()
            self.transport, self.ip = "ipc", os.path.join(self.folder.name, "kernel")


def as_text(output):
    if output.output_type == "stream":
        return output.text
    if output.output_type == "error":
        return re.sub(r"\x1b\[[0-9;]*m", "", "\n".join(output.traceback))
    return output.data.get("text/plain", "")


def print_outputs(cell, **_):
    for text in map(as_text, cell.outputs):
        if text.strip():
            print(text.rstrip("\n"), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    quickstart = Path(__file__).with_name("quickstart.ipynb")
    parser.add_argument("notebook", nargs="?", type=Path, default=quickstart, help="default: the quickstart")
    path = parser.parse_args().notebook
    try:
        notebook = nbformat.read(path, as_version=4)
    except (OSError, ValueError, nbformat.ValidationError) as error:
        parser.error(f"{path} cannot be read as a notebook: {error}")
    sys.stdout.reconfigure(errors="replace")  # Not every console has the characters of a progress bar.
    os.environ.setdefault("PYDEVD_DISABLE_FILE_VALIDATION", "1")  # Or debugpy prints four lines of advice.
    client = NotebookClient(
        notebook,
        kernel_name="python3",
        kernel_manager_class=ThisPython,
        on_cell_executed=print_outputs,
        resources={"metadata": {"path": str(path.parent)}},
    )
    try:
        client.execute()
    except CellExecutionError as error:
        sys.exit(f"{path.name} stopped at a {error.ename}: {error.evalue}")
    except DeadKernelError:
        sys.exit(f"The kernel died while it ran {path.name}.")


if __name__ == "__main__":
    main()
