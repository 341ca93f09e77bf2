import psutil
import pytest

from tests.stories.marks import worker_pids


def test_an_item_that_obeys_shows_where_it_was_and_keeps_its_worker(notebook, marks):
    before = worker_pids(notebook)
    cell = notebook.fail("%%gpu_map i in range(1) --timeout 0.2\nx = 1\ntime.sleep(600)")
    assert cell.error == "ItemTimeout" and "0.2 s" in cell.message
    assert "time.sleep(600)" in cell.traceback and "nbgpu/_" not in cell.traceback
    assert worker_pids(notebook) == before


def test_an_item_in_c_code_costs_its_worker_and_nothing_else(notebook, marks):
    notebook.run("%%gpu_map i in range(5) -o r --timeout 1 --keep-going\nspin() if i == 1 else i")
    assert notebook.value("r.completed, kinds(r)") == ({0: 0, 2: 2, 3: 3, 4: 4}, {1: "ItemTimeout"})
    assert "its worker was replaced" in notebook.value("str(r.errors[1])")


def test_an_item_that_swallows_the_interrupt_gives_no_half_done_value(notebook, marks):
    cell = notebook.fail("""%%gpu_map i in range(1) --timeout 0.2
try:
    time.sleep(600)
except KeyboardInterrupt:
    pass
"half done" """)
    assert cell.error == "ItemTimeout"


def test_the_wait_for_a_worker_does_not_count(notebook, marks):
    notebook.run("%%gpu_map i in range(2) -o blockers --background\nmark('blocking'), until('go')")
    marks.wait("blocking", 2)
    notebook.run("%%gpu_map i in range(2) -o queued --background --timeout 1\ni")
    notebook.fail("queued.result(timeout=1.1)")
    marks.set("go")
    assert notebook.value("list(queued.result())") == [0, 1]


def test_a_coroutine_that_timed_out_does_not_go_on_in_the_next_item(notebook, marks):
    notebook.run("import asyncio")
    notebook.run("""%%gpu_map i in range(2) -o r --timeout 0.3 --keep-going
try:
    await asyncio.sleep(600)
finally:
    mark("cleaned up")""")
    assert notebook.value("kinds(r)") == {0: "ItemTimeout", 1: "ItemTimeout"}
    notebook.run("%%gpu_map i in range(2) -o r\nawait asyncio.sleep(0)\nlen(asyncio.all_tasks())")
    assert (notebook.value("list(r)"), marks.count("cleaned up")) == ([1, 1], 2)


def test_an_isolated_item_times_out_too(notebook, marks):
    notebook.run("%%gpu_map i in range(3) -o r --timeout 1 --isolate --keep-going\ntime.sleep(600 * (i % 2))")
    assert notebook.value("r.completed, kinds(r)") == ({0: None, 2: None}, {1: "ItemTimeout"})


def test_packing_the_value_does_not_count(notebook, marks):
    notebook.run("class Large:\n    def __reduce__(self): return time.sleep(2.5) or (int, (7,))")
    assert notebook.value("nbgpu.map(lambda i: Large(), [0], timeout=0.5)") == [7]


def test_a_slow_checkpoint_disk_costs_no_worker(notebook, marks):
    before = worker_pids(notebook)
    notebook.run("""
import threading
from unittest import mock
def slow(descriptor): time.sleep(1.2 * (threading.current_thread() is not threading.main_thread()))
with mock.patch("os.fsync", slow):
    r = nbgpu.map(abs, range(2), timeout=0.5, checkpoint="saved")""")
    assert (notebook.value("list(r)"), worker_pids(notebook)) == ([0, 1], before)


@pytest.mark.local
def test_a_worker_that_hangs_while_it_loads_the_variables_times_out(notebook, marks):
    notebook.run("""
class Client:
    def __init__(self): self.address = 1
    def __setstate__(self, state): time.sleep(600)
client = Client()""")
    assert notebook.fail("nbgpu.map(lambda i: client, [0], timeout=0.5)").error == "ItemTimeout"


@pytest.mark.local
def test_a_frozen_worker_times_out(notebook, marks):
    for pid in worker_pids(notebook):
        psutil.Process(pid).suspend()
    notebook.run("r = nbgpu.map(abs, range(2), timeout=0.5, retries=1)")
    assert notebook.value("list(r)") == [0, 1]
