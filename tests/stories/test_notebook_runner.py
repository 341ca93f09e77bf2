import json
import os
import subprocess
import sys

import pytest

from tests.kernel import PATIENCE, ROOT

pytestmark = pytest.mark.slow


def run(folder, *arguments, **env):
    command = [sys.executable, ROOT / "notebooks" / "run.py", *arguments]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]), **env}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=PATIENCE)


def test_the_quickstart_prints_its_sums_and_draws_a_figure(tmp_path):
    done = run(tmp_path, ROOT / "notebooks" / "quickstart.ipynb")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "sums: [12, 35, 127, 539]" in done.stdout
    assert "<Figure" in done.stdout


def test_it_uses_this_interpreter_and_stops_at_an_error(tmp_path):
    spec = tmp_path / "kernels" / "python3" / "kernel.json"
    spec.parent.mkdir(parents=True)
    spec.write_text('{"argv": ["another-python"], "display_name": "Other", "language": "python"}')
    sources = ["import sys; print(sys.executable)", "1 / 0", "print('too far')"]
    empty = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    cells = [empty | {"source": source} for source in sources]
    notebook = {"nbformat": 4, "nbformat_minor": 4, "metadata": {}, "cells": cells}
    (tmp_path / "broken.ipynb").write_text(json.dumps(notebook))

    done = run(tmp_path, "broken.ipynb", JUPYTER_PATH=str(tmp_path))
    assert done.stdout.splitlines()[0] == sys.executable
    assert "1 / 0" in done.stdout and "too far" not in done.stdout
    assert done.returncode == 1 and "ZeroDivisionError" in done.stderr


def test_a_missing_notebook_is_named(tmp_path):
    done = run(tmp_path, "nowhere.ipynb")
    assert done.returncode == 2 and "nowhere.ipynb cannot be read" in done.stderr
