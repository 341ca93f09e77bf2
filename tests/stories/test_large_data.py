"""Large data crosses once, and is sent again only when its content has changed."""

import sys

import pytest

from tests.kernel import wait_until
from tests.stories.loop import mapped

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs anonymous shared files")

SETUP = """
import contextlib, gc, numpy as np, torch
def files():
    "The sizes of nbgpu's anonymous files that this process holds, by their identity."
    found = {}
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{number}") == "/memfd:nbgpu (deleted)":
                status = os.fstat(int(number))
                found[status.st_ino] = status.st_size
    return found
"""
MIB = 1 << 20


@pytest.fixture
def notebook(notebook):
    notebook.run(f"{SETUP}\nnbgpu.map(abs, [0])\ngc.collect()")
    wait_until(lambda: notebook.value("files()") == {})
    return notebook


def held(notebook, count):
    """The notebook's files, once the call has let go of all others."""
    return wait_until(lambda: len(files := notebook.value("files()")) == count and files)


@pytest.mark.parametrize("change", ["T.numpy()[-1] = 7", "T.data[-1] = 7", "T = torch.full_like(T, 7)"])
def test_only_what_has_changed_is_sent_again(notebook, change):
    notebook.run("T, A = torch.ones(4 << 20), np.ones(3 << 20)")
    body = "T[-1].item(), A[-1].item()"
    assert mapped(notebook, body) == [(1, 1)] * 3
    first = held(notebook, 2)
    assert mapped(notebook, body) == [(1, 1)] * 3
    assert held(notebook, 2) == first
    notebook.run(change)
    assert mapped(notebook, body) == [(7, 1)] * 3
    assert [size for inode, size in held(notebook, 2).items() if inode in first] == [24 * MIB]


def test_equal_bytes_in_another_shape_or_type_keep_their_own(notebook):
    notebook.run("A, B = np.zeros(3 << 20), np.zeros((2, 3 << 20), 'int32')")
    body = "A[0] = 1\nA.shape, B.shape, B.dtype.name, int(B.max())"
    assert mapped(notebook, body) == [((3 << 20,), (2, 3 << 20), "int32", 0)] * 3


@pytest.mark.parametrize("make", ["np.ones(1 << 20)", "torch.ones(1 << 20)", "torch.nn.Linear(999, 999)"])
def test_the_copy_goes_when_the_notebook_drops_the_object(notebook, make):
    notebook.run(f"big = {make}")
    assert mapped(notebook, "big is None") == [False] * 3
    held(notebook, 1)
    notebook.run("del big")
    wait_until(lambda: notebook.value("files()") == {})


def test_the_number_of_kept_copies_is_bounded(notebook):
    notebook.run("arrays = [np.full(1 << 17, j) for j in range(50)]")
    assert notebook.value("[nbgpu.map(lambda _: int(a[-1]), [0])[0] for a in arrays]") == list(range(50))
    wait_until(lambda: 0 < len(notebook.value("files()")) <= 32)


@pytest.mark.parametrize(
    "items",
    [
        "[(X, j) for j in range(40)]",
        "[(X if j < 10 else X[:1], j) for j in range(40)]",
        "[(X[j:], j) for j in range(40)]",
    ],
)
def test_data_that_many_items_use_crosses_once(notebook, items):
    notebook.run(f"X = np.ones(1 << 20)\nitems = {items}")
    assert mapped(notebook, "x[0] += j\nint(x[0])", "x, j in items") == list(range(1, 41))
    assert sum(notebook.value("files()").values()) <= 8 * MIB


def test_as_a_stream_nothing_is_shared(notebook):
    notebook.run("os.environ['NBGPU_TRANSFER'] = 'stream'\nT = torch.ones(1 << 21)\nhalf = T.numpy()[::2]")
    try:
        notebook.run("%%gpu_map -o r j in range(3)\nT += j\nT, half")
        assert notebook.value("[(t[-1].item(), h[-1].item()) for t, h in r]") == [(1, 1), (2, 2), (3, 3)]
        assert notebook.value("files(), 'memfd:nbgpu (' in open('/proc/self/maps').read()") == ({}, False)
        notebook.run("os.environ['NBGPU_TRANSFER'] = 'pigeon'")
        assert "Set it to 'host' or 'stream'" in notebook.fail("nbgpu.map(abs, [1])").message
    finally:
        notebook.run("del os.environ['NBGPU_TRANSFER']")
