"""Nothing is left of a notebook's workers, however it ends and whatever they are doing."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.kernel import ROOT, is_running, wait_until
from tests.stories.marks import Marks

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="test_windows.py has its own")

BUSY = """%%gpu_map i in range(2) {options}
subprocess.Popen(["sleep", "600"], start_new_session=True)
len(data), mark("busy"), spin()"""


@pytest.fixture
def temp():
    """Short enough for a socket's path, which `tmp_path` may not be."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


@pytest.mark.parametrize(
    ("options", "end"),
    [
        pytest.param("", lambda notebook: notebook.process.kill(), id="kill"),
        pytest.param("", lambda notebook: notebook.manager.restart_kernel(), id="restart"),
        pytest.param("--background", lambda notebook: notebook.start("exit()"), id="exit"),
    ],
)
def test_busy_workers_their_children_and_their_files_go_with_the_notebook(new_notebook, temp, options, end):
    notebook = new_notebook(TMPDIR=str(temp), NBGPU_START="" if options else "spawn")
    marks = Marks(notebook)
    notebook.run("import subprocess, numpy\ndata = numpy.ones(1 << 20)\n%gpu_pool -n 2 --gpus none")
    notebook.start(BUSY.format(options=options))
    marks.wait("busy", 2)
    family = [notebook.process, *notebook.descendants()]
    assert [each.name() for each in family].count("sleep") == 2 and list(temp.glob("nbgpu-*"))
    end(notebook)
    wait_until(lambda: not any(map(is_running, family)) and not list(temp.glob("nbgpu-*")))


def test_a_script_that_ends_in_the_middle_of_a_call_starts_no_new_workers(temp):
    script = """
import atexit, os, time, nbgpu, psutil
def look():
    while pool.status():
        time.sleep(0.01)
    print(psutil.Process().children(), os.listdir(os.environ["TMPDIR"]))
atexit.register(look)
pool = nbgpu.Pool(1, gpus=[])
pool.map(abs, [1], quiet=True)
pool.map(time.sleep, [600], background=True, quiet=True)
"""
    env = {**os.environ, "TMPDIR": str(temp), "NBGPU_START": "spawn"}
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, env=env, capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stdout) == (0, "[] []\n") and "Traceback" not in done.stderr
