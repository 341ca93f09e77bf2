"""Workers that die, at any moment."""

import os
import sys

import psutil
import pytest

from tests.kernel import is_running, wait_until
from tests.stories.marks import Marks, worker_pids

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs Unix signals or fork")


@posix_only
@pytest.mark.parametrize("value", ["i", "[i]", "[i, bytes(5000 * i * (i % 50 == 0))]"])
@pytest.mark.parametrize(
    ("crash", "cause"),
    [
        ("os._exit(7)", "exited with code 7"),
        ("__import__('ctypes').string_at(0)", "SIGSEGV"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "SIGKILL"),
    ],
)
def test_a_crash_among_quick_items_fails_one_and_runs_none_twice(notebook, marks, crash, cause, value):
    notebook.run(f"""%%gpu_map i in range(400) -o r --keep-going
mark(i)
if i == 222:
    print("last words")
    {crash}
{value}""")
    assert notebook.value("kinds(r), len(r.completed)") == ({222: "WorkerDied"}, 399)
    assert notebook.value(f"all(each == {value} for i, each in r.completed.items())")
    assert [marks.count(i) for i in range(400)] == [1] * 400
    message = notebook.value("str(r.errors[222])")
    assert cause in message and "last words" in message
    assert "nbgpu/_" not in message and "Extension modules" not in message


def test_the_last_output_is_that_of_the_item_that_crashed(notebook, marks):
    notebook.run(
        "%%gpu_map i in range(40) -o r --keep-going\nos._exit(1) if i == 30 else print('all is well')"
    )
    assert notebook.value("str(r.errors[30])").endswith("exited with code 1.")


def test_without_keep_going_a_crash_is_raised_and_finished_items_are_kept(notebook, marks):
    cell = notebook.fail("%%gpu_map i in range(400) -o r\nos._exit(1) if i == 222 else mark('done')")
    assert cell.error == "WorkerDied" and "nbgpu/_" not in cell.traceback
    assert notebook.value("list(r.errors), len(r.completed)") == ([222], marks.count("done"))


def test_every_item_may_crash(notebook, marks):
    notebook.run("%%gpu_map i in range(8) -o r --keep-going\nmark(i), os._exit(0)")
    assert notebook.value("kinds(r)") == dict.fromkeys(range(8), "WorkerDied")
    assert [marks.count(i) for i in range(8)] == [1] * 8


def test_a_result_that_was_unreadable_just_before_a_crash_has_its_own_error(notebook, marks):
    notebook.run("class Brittle:\n    def __reduce__(self): return int, ('text',)")
    notebook.run(
        "%%gpu_map i in range(400) -o r --keep-going\nos._exit(1) if i == 222 else i != 221 or Brittle()"
    )
    assert notebook.value("kinds(r)") == {221: "TransferError", 222: "WorkerDied"}


def test_a_call_whose_arrival_kills_workers_still_ends(notebook, marks):
    notebook.run("class Deadly:\n    def __reduce__(self): return os._exit, (3,)\ndeadly = Deadly()")
    assert "exited with code 3" in notebook.fail("%%gpu_map i in range(50)\ndeadly").message
    assert notebook.value("list(nbgpu.map(abs, [-1, -2]))") == [1, 2]


def test_workers_that_die_while_idle_are_replaced_unnoticed(notebook, marks):
    for _ in range(4):
        victims = [psutil.Process(pid) for pid in worker_pids(notebook)]
        for victim in victims:
            victim.kill()
        wait_until(lambda victims=victims: not any(map(is_running, victims)))
        cell = notebook.run("%%gpu_map i in range(4) -o r\ni")
        assert notebook.value("list(r)") == [0, 1, 2, 3] and "failed" not in cell.text


def test_a_worker_that_keeps_dying_while_idle_waits_for_the_next_call(notebook, marks):
    notebook.run("pool = nbgpu.Pool(1, gpus=[])")
    killed = []
    while len(killed) < 3:
        idle = f"[each.pid for each in pool.status() if each.state == 'idle' and each.pid not in {killed}]"
        killed += wait_until(lambda idle=idle: notebook.value(idle))
        psutil.Process(killed[-1]).kill()
    wait_until(lambda: notebook.value("len(pool.status())") == 0)
    assert notebook.value("len(pool.status()), list(pool.map(abs, [-1])), pool.terminate()") == (0, [1], None)


@posix_only
def test_many_workers_that_die_before_they_read_their_batch_fail_no_item(notebook, marks):
    notebook.run("pool = nbgpu.Pool(4, gpus=[])")
    notebook.run("%%gpu_all -o pids --pool pool\nos.getpid()")
    victims = [psutil.Process(pid) for pid in notebook.value("list(pids)")]
    for victim in victims:
        victim.suspend()
    notebook.run("job = pool.map(abs, range(8), background=True)")
    wait_until(lambda: notebook.value("[each.state for each in pool.status()]") == ["busy"] * 4)
    for victim in victims:
        victim.kill()
    assert notebook.value("list(job.result()), pool.terminate()") == (list(range(8)), None)


def test_a_slow_item_in_a_batch_holds_up_no_other(notebook, marks):
    notebook.run("%%gpu_map i in range(400) -o r\nuntil('done', 399) if i == 100 else mark('done')\ni")
    assert (notebook.value("list(r)"), marks.count("done")) == (list(range(400)), 399)


@posix_only
@pytest.mark.parametrize(
    ("ending", "code"),
    [("return 'child'", 0), ("sys.exit(5)", 5), ("sys.exit()", 0), ("os._exit(6)", 6), ("1 / 0", 1)],
)
def test_an_items_forked_child_ends_with_the_item(notebook, marks, ending, code):
    notebook.run(f"""%%gpu_map i in range(200) -o r
mark(i)
if i != 111:
    return i
if (child := os.fork()) == 0:
    {ending}
os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])""")
    assert notebook.value("list(r)") == [code if i == 111 else i for i in range(200)]
    assert [marks.count(i) for i in range(200)] == [1] * 200


@posix_only
def test_a_child_that_outlives_its_crashed_item_holds_up_nothing(notebook, marks):
    cell = notebook.fail("""%%gpu_map i in range(1)
if os.fork() == 0:
    mark("child"), time.sleep(600)
until("child"), os._exit(1)""")
    assert cell.error == "WorkerDied"
    wait_until(lambda: not psutil.pid_exists(marks.pids("child")[0]))


def test_workers_that_keep_dying_at_the_start_end_the_call_and_are_not_started_for_ever(light_notebook):
    notebook = light_notebook()
    marks = Marks(notebook)
    notebook.run("%gpu_pool -n 2 --gpus none")
    notebook.run("""%%gpu_setup
if count("broken") and not count("mended"):
    mark("start"), print("no licence server"), os._exit(9)
model = "loaded" """)
    marks.set("broken")
    cell = notebook.fail("%%gpu_map i in range(4) --keep-going\nos._exit(1)")
    assert cell.error == "WorkerDied" and "could not start" in cell.message
    assert "code 9" in cell.message and "no licence server" in cell.message
    wait_until(lambda: marks.count("start") >= 6 and not notebook.value("len(nbgpu.default_pool().status())"))
    assert marks.count("start") == 6
    marks.set("mended")
    notebook.run("%%gpu_map i in range(2) -o r\nmodel")
    assert notebook.value("list(r)") == ["loaded"] * 2


def test_an_interpreter_that_cannot_start_ends_the_call_with_its_output(notebook, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os; os.write(2, b'bad driver'); os._exit(4)")
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    cell = notebook.fail(f"with nbgpu.Pool(2, gpus=[], env={{'PYTHONPATH': {path!r}}}) as p: p.map(abs, [1])")
    assert cell.error == "WorkerDied" and "bad driver" in cell.message and "code 4" in cell.message


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="OpenMP has no such file here")
def test_a_dead_worker_leaves_no_file_of_openmp(notebook):
    notebook.run("""%%gpu_map i in [0] -o r --keep-going
name = f"/dev/shm/__KMP_REGISTERED_LIB_{os.getpid()}_{os.getuid()}"
open(name, "a").close()
with open("name", "w") as note: note.write(name)
os._exit(1)""")
    assert not os.path.exists((notebook.folder / "name").read_text())
