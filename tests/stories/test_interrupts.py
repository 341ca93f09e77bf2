"""The stop button, at any moment of a call."""

import sys

import psutil
import pytest

from tests.kernel import wait_until
from tests.stories import inside
from tests.stories.marks import Marks, worker_pids

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs Unix signals")


def stop(notebook, cell):
    notebook.interrupt()
    assert notebook.finish(cell).error == "KeyboardInterrupt"
    assert "nbgpu/_" not in cell.traceback


def assert_the_next_call_works(notebook):
    notebook.run("%%gpu_map i in range(4) -o afterwards\ni * 2")
    assert notebook.value("list(afterwards)") == [0, 2, 4, 6]


@pytest.mark.parametrize(
    "wait",
    [
        "time.sleep(600)",
        "while True: pass",
        "__import__('threading').Event().wait()",
        "__import__('subprocess').run(['sleep', '600'])",
        "await __import__('asyncio').sleep(600)",
    ],
)
def test_workers_that_obey_live_on_and_finished_items_are_kept(notebook, marks, wait):
    before = worker_pids(notebook)
    cell = notebook.start(f"%%gpu_map i in range(8) -o r\nif i < 3:\n    return i\nmark('waiting')\n{wait}")
    wait_until(lambda: len(set(marks.pids("waiting"))) == 2)
    stop(notebook, cell)
    assert notebook.value("r.completed, r.errors, r is nbgpu.last()") == ({0: 0, 1: 1, 2: 2}, {}, True)
    assert (marks.count("waiting"), worker_pids(notebook)) == (2, before)
    notebook.run("%%gpu_map i in range(8) -o r --resume\n-i")
    assert notebook.value("list(r)") == [0, 1, 2, -3, -4, -5, -6, -7]


def test_an_interrupt_that_a_finalizer_swallows_is_repeated_and_not_shown(notebook, marks):
    before = worker_pids(notebook)
    notebook.run("class Slow:\n    def __del__(self): mark('finalizing'), time.sleep(600)")
    cell = notebook.start("%%gpu_map i in range(1)\nSlow()\ntime.sleep(600)")
    marks.wait("finalizing")
    stop(notebook, cell)
    assert "Exception ignored" not in cell.text
    assert worker_pids(notebook) == before


SORT_IN_C = """
import ctypes
def sort_in_c():
    comparisons = []
    def compare(left, right):
        comparisons.append((left, right))
        mark("went on" if len(comparisons) > 1 else "comparing")
        time.sleep(600)
    callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(compare)
    ctypes.CDLL(None).qsort((ctypes.c_int * 4)(), ctypes.c_size_t(4), ctypes.c_size_t(4), callback)
"""


def test_c_code_does_not_go_on_after_its_callback_was_interrupted(notebook, marks):
    notebook.run(SORT_IN_C)
    cell = notebook.start("%%gpu_map i in range(4) -o r\nif i == 3:\n    sort_in_c()\ni")
    (sorting,) = marks.wait("comparing")
    stop(notebook, cell)
    assert (marks.count("went on"), notebook.value("r.errors")) == (0, {})
    assert "Exception ignored" not in cell.text and sorting not in worker_pids(notebook)
    notebook.run("%%gpu_map i in range(4) -o r --resume\ni")
    assert notebook.value("list(r)") == [0, 1, 2, 3]


def test_a_loop_that_breaks_while_a_later_pass_is_in_a_callback_ends_as_the_plain_one(notebook, marks):
    notebook.run("%gpu_pool restart")  # The loss of an earlier test's `%%gpu_all` would rightly be told.
    assert len(worker_pids(notebook)) == 2
    notebook.run(SORT_IN_C)
    notebook.run("def work(i): return sort_in_c() if i else until('comparing') or 7\nout = []")
    cell = notebook.run("%%gpu_map --strict\nfor i in range(2):\n    out.append(work(i))\n    if out: break")
    assert (notebook.value("out, i"), marks.count("went on")) == (([7], 0), 0)
    assert "worker" not in cell.stderr
    assert_the_next_call_works(notebook)


@pytest.mark.parametrize(
    "deaf",
    [
        "mark('deaf'), spin()",
        "signal.signal(signal.SIGINT, signal.SIG_IGN), mark('deaf'), time.sleep(600)",
    ],
)
def test_only_a_worker_that_does_not_obey_is_replaced(notebook, marks, deaf):
    before = worker_pids(notebook)
    cell = notebook.start(f"%%gpu_map i in range(2) -o r\nmark(i)\nif i:\n    {deaf}\ntime.sleep(600)")
    (obedient,), (stubborn,) = marks.wait(0), marks.wait("deaf")
    if "spin" in deaf:  # It can leave no mark from in there.
        used = psutil.Process(stubborn).cpu_times().user
        wait_until(lambda: psutil.Process(stubborn).cpu_times().user > used + 0.05)
    stop(notebook, cell)
    assert notebook.value("r.errors, list(r.to_frame().status)") == ({}, ["interrupted"] * 2)
    assert "ignored the interrupt for 1.5 s, so it was killed" in cell.text
    assert set(before) & set(worker_pids(notebook)) == {obedient} and not psutil.pid_exists(stubborn)


def test_a_second_and_third_interrupt_spoil_nothing(notebook, marks):
    cell = notebook.start("""%%gpu_map i in range(2) -o r
if i == 0:
    return "kept"
try:
    until("first is in"), mark("waiting"), time.sleep(600)
finally:
    mark("cleaning up"), spin()""")
    notebook.wait_for(lambda: any("1/2" in d["text/plain"].replace(" of ", "/") for d in cell.displays))
    marks.set("first is in"), marks.wait("waiting")
    notebook.interrupt()
    marks.wait("cleaning up")
    notebook.interrupt()
    stop(notebook, cell)
    assert notebook.value("r.completed") == {0: "kept"}
    assert notebook.value("list(r.retry(lambda i: 'again'))") == ["kept", "again"]


def test_an_interrupt_while_the_last_output_is_shown_spoils_nothing(notebook, marks):
    cell = notebook.start("""
import contextlib, io

class Interrupting(io.StringIO):
    def write(self, text):
        if "goodbye" in text:
            signal.raise_signal(signal.SIGINT)
        return super().write(text)

with contextlib.redirect_stdout(Interrupting()) as shown:
    body = "print('goodbye', end=''), mark('waiting'), time.sleep(600)"
    get_ipython().run_cell_magic("gpu_map", "i in [0]", body)""")
    marks.wait("waiting")
    stop(notebook, cell)
    assert "goodbye" in notebook.value("shown.getvalue()")


def test_among_quick_items_every_finished_one_is_kept(notebook, marks):
    cell = notebook.start("%%gpu_map i in range(1_000_000) -o r\nif i == 5000: mark(i)\ntime.sleep(1e-5)\n-i")
    marks.wait(5000)
    stop(notebook, cell)
    assert notebook.value("all(value == -i for i, value in r.completed.items()), r.errors") == (True, {})
    assert 1000 < notebook.value("len(r.completed)") < 1_000_000
    assert_the_next_call_works(notebook)


def test_after_an_error_the_wait_for_running_items_can_be_cut_short(notebook, marks):
    cell = notebook.start("%%gpu_map i in range(2) -o r\nmark(i), until(1)\ntime.sleep(600) if i else 1 / 0")
    notebook.wait_for(lambda: "item 0 (0) failed" in cell.text)
    stop(notebook, cell)
    assert notebook.value("kinds(r)") == {0: "ZeroDivisionError"}


@pytest.mark.parametrize(
    ("reduce", "where"),
    [
        pytest.param("mark('stuck'), time.sleep(600)", "slow", id="packing"),
        pytest.param("return stick, ()", "slow", id="unpacking in the worker"),
        pytest.param("mark('stuck'), until('go')", "Slow()", id="packing the result"),
    ],
)
def test_while_values_travel(notebook, marks, reduce, where):
    notebook.run("def stick(): mark('stuck'), time.sleep(600)")
    notebook.run(f"class Slow:\n    def __reduce__(self): {reduce}\nslow = Slow()")
    cell = notebook.start(f"%%gpu_map i in range(2)\n{where}")
    marks.wait("stuck")
    stop(notebook, cell)
    marks.set("go")
    assert_the_next_call_works(notebook)


def test_while_a_large_message_waits_for_a_worker_that_does_not_read(notebook, marks):
    for pid in worker_pids(notebook):
        psutil.Process(pid).suspend()
    notebook.run("text = 'x' * 20_000_000")
    cell = notebook.start("%%gpu_map i in range(2)\nlen(text)")
    notebook.wait_for(lambda: cell.displays)
    stop(notebook, cell)
    assert_the_next_call_works(notebook)


def test_other_calls_go_on(notebook, marks):
    notebook.run("%%gpu_map i in range(1) -o job --background\nmark('job'), until('go')\n'finished'")
    cell = notebook.start("%%gpu_map i in range(3)\nmark('cell'), time.sleep(600)")
    marks.wait("job"), marks.wait("cell")
    stop(notebook, cell)
    marks.set("go")
    assert notebook.value("list(job.result())") == ["finished"]


def test_an_import_is_not_left_half_done(notebook, marks, tmp_path):
    (tmp_path / "slow_library.py").write_text(
        "import __main__\n__main__.mark('importing'), __main__.until('go')\nREADY = True"
    )
    body = f"mark, until, sys.path.append({str(tmp_path)!r})\nimport slow_library\n"
    cell = notebook.start(f"%%gpu_map i in range(2)\n{body}time.sleep(600)")
    marks.wait("importing", 2)
    notebook.interrupt()
    marks.set("go")
    assert notebook.finish(cell).error == "KeyboardInterrupt"
    notebook.run(f"%%gpu_map i in range(2) -o r\n{body}slow_library.READY")
    assert (notebook.value("list(r)"), marks.count("importing")) == ([True, True], 2)


def test_an_isolated_item_goes_with_its_process(notebook, marks):
    before = worker_pids(notebook)
    cell = notebook.start("%%gpu_map i in range(4) --isolate\nmark('waiting'), time.sleep(600)")
    guests = marks.wait("waiting", 2)
    stop(notebook, cell)
    assert not any(map(psutil.pid_exists, guests)) and worker_pids(notebook) == before


def test_while_the_workers_start(light_notebook, tmp_path):
    notebook = light_notebook()
    marks = Marks(notebook)
    (tmp_path / "slow").mkdir()
    (tmp_path / "slow" / "sitecustomize.py").write_text(
        f"import os, time\nwhile not os.path.exists({str(tmp_path / 'mark-go.lock')!r}): time.sleep(0.01)"
    )
    notebook.run(f"os.environ['PYTHONPATH'] = {str(tmp_path / 'slow')!r}")
    cell = notebook.start("%%gpu_map i in range(4) -o r\nmark('ran')")
    notebook.wait_for(lambda: cell.displays)
    stop(notebook, cell)
    marks.set("go")
    assert_the_next_call_works(notebook)
    assert marks.count("ran") == 0


SAVING = """%%gpu_map i in range(3) -o r
if i == 0:
    return "kept"
try:
    mark("waiting"), time.sleep(600)
except KeyboardInterrupt:
    until("disk is ready"), mark("saved")
    raise"""


def test_items_that_save_their_work_outlast_the_prompt_and_keep_their_workers(notebook, marks):
    before, cell = worker_pids(notebook), notebook.start(SAVING)
    marks.wait("waiting", 2)
    stop(notebook, cell)
    assert "still handling the interrupt" in cell.text and not marks.count("saved")
    marks.set("disk is ready")
    notebook.run("%%gpu_map i in range(3) -o r --resume\n'again'")
    assert notebook.value("list(r)") == ["kept", "again", "again"]
    assert (marks.count("saved"), worker_pids(notebook)) == (2, before)


def test_an_item_that_never_stops_is_killed_in_the_end_and_the_next_call_says_so(
    light_notebook, pool_options
):
    notebook = light_notebook()
    marks = Marks(notebook)
    notebook.run(f"%gpu_pool {pool_options}\n{inside.kill_stopping_items_after(4)}")
    deaf = "while True:\n    try: mark('deaf'), time.sleep(600)\n    except BaseException: pass"
    cell = notebook.start(f"%%gpu_map i in [0] -o r\n{deaf}")
    (stubborn,) = marks.wait("deaf")
    stop(notebook, cell)
    assert stubborn not in worker_pids(notebook) and not psutil.pid_exists(stubborn)
    assert "still stopping after 4 s, so it was killed" in notebook.run("nbgpu.map(abs, [1])").text


def test_a_restart_ends_the_items_that_are_still_stopping(notebook, marks):
    cell = notebook.start(SAVING)
    marks.wait("waiting", 2)
    stop(notebook, cell)
    notebook.run("%gpu_pool restart")
    assert notebook.value("list(r.to_frame().status)") == ["done", "interrupted", "interrupted"]
    assert "3 items: 1 done, 2 interrupted" in notebook.run("r").displays[0]["text/plain"]


def test_a_value_that_is_being_packed_is_kept(notebook, marks):
    notebook.run("""
class Large:
    def __reduce__(self):
        mark("packing"), until("go")
        return int, (7,)""")
    notebook.run("%%gpu_map i in [0] -o r\n'an earlier run'")
    cell = notebook.start("%%gpu_map i in [0] -o r\nLarge()")
    marks.wait("packing")
    stop(notebook, cell)
    marks.set("go")
    assert (notebook.value("list(r.retry())"), marks.count("packing")) == ([7], 1)


def test_an_item_whose_command_was_stopped_is_not_done(notebook, marks):
    cell = notebook.start(
        "%%gpu_map i in range(2) -o r\nos.system('echo 0 >> mark-begun.lock; exec sleep 600')\ni"
    )
    marks.wait("begun", 2)
    stop(notebook, cell)
    assert notebook.value("r.completed") == {}


def test_an_imap_that_is_interrupted_while_it_shows_output_leaves_no_gap(notebook, marks):
    notebook.run("""
import contextlib, io
from concurrent.futures import CancelledError

class Interrupting(io.StringIO):
    def write(self, text):
        if "three" in text and not self.tell():
            super().write(text)
            signal.raise_signal(signal.SIGINT)

def work(i):
    if i == 3:
        until("first is in"), print("three"), mark("printed")
    return i

with contextlib.redirect_stdout(Interrupting()):
    values = nbgpu.imap(work, range(8))
got = [next(values)]
mark("first is in"), until("printed"), time.sleep(0.5)
for expected in (KeyboardInterrupt, CancelledError):
    with contextlib.suppress(expected):
        for value in values:
            got.append(value)""")
    got = notebook.value("got")
    assert got == list(range(len(got)))
