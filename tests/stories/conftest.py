import itertools
import os
import sys
import time

import pytest

from tests.stories import inside
from tests.stories.marks import Marks

# It needs Windows, or Wine: see scripts/test-wine.sh.
collect_ignore = [] if sys.platform == "win32" else ["test_windows.py"]


@pytest.fixture
def marks(notebook):
    return Marks(notebook)


@pytest.fixture
def forget(notebook):
    """Afterwards, the shared pool has new workers, and none of the test's setup steps and lasting names."""
    yield
    notebook.run(inside.FORGET_WHAT_LASTS)


@pytest.fixture
def light_notebook(new_notebook):
    """Like `new_notebook`, for a test that needs no torch: its pools start in half the time."""

    def start(**env):
        kernel = new_notebook(**env)
        kernel.run(inside.POOLS_WITHOUT_TORCH)
        return kernel

    return start


_ticks = itertools.count(1)


@pytest.fixture
def write(notebook):
    """Writes a module. Each version is seconds newer, or Python would trust its cached bytecode."""
    names = set()

    def write(name, text):
        file = notebook.folder / f"{name}.py"
        file.parent.mkdir(exist_ok=True)
        file.write_text(text)
        os.utime(file, (time.time() + 2 * next(_ticks),) * 2)
        names.add(name.partition("/")[0])
        notebook.run("import importlib\nimportlib.invalidate_caches()")

    yield write
    notebook.run(f"for m in [*sys.modules]:\n    if m.partition('.')[0] in {names}: del sys.modules[m]")
