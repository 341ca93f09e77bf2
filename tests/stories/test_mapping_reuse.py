"""A large array's mapping serves several items only where none of them can tell."""

import sys

import pytest

from tests.kernel import wait_until
from tests.stories import inside

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems send plain bytes")

MAPPED = "nbgpu.map(lambda _: open('/proc/self/maps').read().count('memfd:nbgpu (deleted)'), range(2))"


def test_no_item_sees_a_write_to_a_mapping_that_was_read_before(notebook):
    notebook.run("import numpy; A = numpy.zeros(2_000_000)")
    for _ in range(2):
        notebook.run("%%gpu_map i in range(12) -o r\nseen = A.sum()\nif i % 3 == 2: A[-i] = 1\nfloat(seen)")
        assert notebook.value("list(r)") == [0] * 12


def test_a_view_that_an_item_has_kept_is_not_lent_again(notebook):
    notebook.run("import numpy; A = numpy.zeros(2_000_000)")
    notebook.run("%%gpu_map i in range(6)\nA.sum(); sys.kept = vars(sys).get('kept', []) + [A[:1]]")
    notebook.run("%%gpu_map i in range(6)\nA.sum(); A[0] = 1")
    notebook.run("%%gpu_all -o r\n[float(view[0]) for view in vars(sys).pop('kept', [])]")
    assert notebook.value("sum(r, [])") == [0] * 6


def test_workers_let_go_when_the_notebook_drops_the_array(light_notebook):
    notebook = light_notebook()
    notebook.run("%gpu_pool -n 1\nimport nbgpu, numpy; A = numpy.ones(2_000_000)")
    notebook.run("%%gpu_map i in range(3) -o r\nfloat(A.sum())")
    assert notebook.value(f"list({MAPPED})") == [1, 1]
    notebook.run("del A")
    wait_until(lambda: notebook.value(f"list({MAPPED})") == [0, 0])


@pytest.mark.local
def test_a_write_while_an_array_is_sent_does_not_reach_later_calls(notebook):
    notebook.run(f"""{inside.AROUND_EACH_COPY}
import numpy as np
data = np.zeros(1 << 20)
with around_each_copy(lambda: data.put(0, 1), lambda: data.put(0, 0)):  # as a thread might
    during = nbgpu.map(lambda i: float(data[0]), [0])""")
    assert notebook.value("during, nbgpu.map(lambda i: float(data[0]), range(2))") == ([1], [0, 0])


HELD_BY_WORKERS = """
import contextlib, glob, os, nbgpu, numpy
def held():
    links = []
    for worker in nbgpu.default_pool().status():
        for path in glob.glob(f"/proc/{worker.pid}/fd/*"):
            with contextlib.suppress(OSError):
                links.append(os.readlink(path))
    return links.count("/memfd:nbgpu (deleted)")
"""


@pytest.mark.local
def test_an_idle_worker_holds_no_descriptor_of_the_last_calls_data(light_notebook):
    notebook = light_notebook()
    notebook.run(f"%gpu_pool -n 2{HELD_BY_WORKERS}")
    for cell in [
        "%%gpu_map i in range(4)\nfloat(X.sum())",
        "%%gpu_map i in range(4) --keep-going\nX[i:].sum() / {}[i]",
        "%%gpu_map\ntotal = 0\nfor i in range(4): total += float(X[i:].sum())",
        "%%gpu_all\nfloat(X.sum())",
        "sum(nbgpu.imap(lambda i: float(X.sum()), range(4)))",
    ]:
        notebook.run("X = numpy.ones(2 << 20)")
        notebook.run(cell)
        notebook.run("del X")
        wait_until(lambda: notebook.value("held()") == 0)
