"""Data whose copy would not fit in the host's memory is refused by name, before the system kills anything."""

import sys

import pytest

from tests.stories import inside
from tests.stories.loop import mapped
from tests.stories.whole_loops import falls_back

pytestmark = [pytest.mark.local, pytest.mark.skipif(sys.platform != "linux", reason="counts shared memory")]

MIB = 1 << 20
KEPT = f"sorted(size >> 20 for size in {inside.CACHED_SEGMENT_SIZES})"


@pytest.fixture
def notebook(notebook):
    """A notebook with 100 MiB to spare, which is enough for one copy of 50."""
    notebook.run("import numpy as np\ndef array(mib, value=1): return np.full(mib << 20, value, 'u1')")
    notebook.run(inside.host_memory_for_copies(100 * MIB))
    yield notebook
    notebook.run(inside.REAL_HOST_MEMORY)


@pytest.fixture
def small_workers(notebook):
    notebook.run(f"%%gpu_all\nexec({inside.host_memory_for_copies(100 * MIB)!r}, {{}})")
    yield
    notebook.run(f"%%gpu_all\nexec({inside.REAL_HOST_MEMORY!r}, {{}})")


def test_the_largest_variable_is_named_before_any_copy_and_the_advice_works(notebook):
    notebook.run(f"{inside.AROUND_EACH_COPY}\nsmall, X, copies = array(20), array(60, 2), []")
    cell = notebook.fail("""
with around_each_copy(lambda: copies.append(1), lambda: None):
    nbgpu.map(lambda i: small[i] + X[i], range(3))""")
    assert cell.error == "TransferError" and notebook.value("copies") == []
    for part in ("`X` (60 MiB)", "160 MiB of host memory", "100 MiB is free", "np.load(file, mmap_mode='r')"):
        assert part in cell.message
    notebook.run("np.save('X.npy', X)\nX = np.load('X.npy', mmap_mode='r')")
    assert mapped(notebook, "int(small[0] + X[-1])") == [3] * 3


def test_bytes_need_room_in_the_receiver_too(notebook):
    notebook.run("X = array(40)\nos.environ['NBGPU_TRANSFER'] = 'stream'")
    try:
        assert "`X` (40 MiB)" in notebook.fail("nbgpu.map(lambda i: X[i], range(3))").message
    finally:
        notebook.run("del os.environ['NBGPU_TRANSFER']")


def test_content_that_a_segment_has_needs_no_room_and_its_older_content_gives_way(notebook):
    notebook.run("X = array(48)")
    assert mapped(notebook, "int(X[0])") == mapped(notebook, "int(X[-1])") == [1] * 3
    notebook.run("X[0] = 5")
    assert mapped(notebook, "int(X[0])") == [5] * 3


def test_kept_segments_give_way_only_as_far_as_that_makes_room(notebook):
    notebook.run("A, B, C, D = array(20), array(21), array(36), array(60)")
    assert mapped(notebook, "int(A[0])") == mapped(notebook, "int(B[0])") == [1] * 3
    notebook.fail("nbgpu.map(lambda i: D[i], range(3))")
    assert notebook.value(KEPT) == [20, 21]
    assert mapped(notebook, "int(A[0] + C[0])") == [2] * 3
    assert notebook.value(KEPT) == [20, 36]


def test_the_items_of_a_list_count_together(notebook):
    cell = notebook.fail("nbgpu.map(len, [array(8, i) for i in range(8)])")
    assert "`items` (64 MiB)" in cell.message


def test_a_large_item_of_a_generator_costs_no_earlier_result(notebook):
    cell = notebook.fail("%%gpu_map x in (array(mib) for mib in [1, 2, 60]) -o r\nlen(x) >> 20")
    assert "`items[2]` (60 MiB)" in cell.message and notebook.value("r[0], r[1]") == (1, 2)


def test_a_large_result_fails_only_its_item(notebook, small_workers):
    notebook.run("%%gpu_map mib in [1, 60, 2] -o r --keep-going\narray(mib)")
    assert notebook.value("list(r.completed)") == [0, 2]
    assert "The result (60 MiB) cannot be sent" in notebook.value("str(r.errors[1])")


def test_a_whole_loop_runs_plainly(notebook):
    loop = "out = []\nfor i in range(4):\n    out.append(f(int(data.large[i:].max())))"
    line = falls_back(notebook, "import types\ndata = types.SimpleNamespace(large=array(60))", loop, "out")
    assert "`data` (60 MiB)" in line and "100 MiB is free" in line and "mmap_mode" in line


@pytest.mark.parametrize(
    "loop",
    [
        "for x in (array(mib) for mib in [1, 2, 60, 3]):\n    out.append(f(len(x)))",
        "for mib in [1, 2, 60, 3]:\n    x = array(mib)\n    out.append(x)\nout = [f(len(x)) for x in out]",
    ],
    ids=["item", "result"],
)
def test_a_pass_with_too_much_data_runs_in_the_notebook(notebook, small_workers, loop):
    notebook.run("def f(size): return size >> 20")
    cell = notebook.run(f"%%gpu_map\nout = []\n{loop}")
    assert notebook.value("out") == [1, 2, 60, 3]
    assert "the loop runs in the notebook" in cell.stdout and "60 MiB" in cell.stdout
