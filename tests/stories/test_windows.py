"""A real kernel and real workers, without torch."""

import os
import subprocess
import sys

import psutil
import pytest

from tests.kernel import PATIENCE, ROOT, is_running, wait_until


def test_a_map_runs_notebook_code_in_workers_twice(notebook):
    notebook.run("import dataclasses\n@dataclasses.dataclass\nclass Point:\n    x: int\n    pid: int")
    for scale in (2, 3):
        notebook.run(f"scale = {scale}")
        notebook.run("%%gpu_map i in range(500) -o r\nPoint(i * scale, os.getpid())")
        assert notebook.value("[p.x for p in r]") == [i * scale for i in range(500)]
        assert notebook.value("all(type(p) is Point and p.pid != os.getpid() for p in r)")
    assert notebook.value("list(nbgpu.map(lambda a, b: a + b, [1, 2], [10, 20]))") == [11, 22]


def test_prints_and_shell_commands_show_under_the_cell(notebook):
    cell = notebook.run("%%gpu_map i in range(2) -o r\nprint('grüße €', i)\n!echo from the shell")
    assert "grüße € 0" in cell.text and "grüße € 1" in cell.text and "from the shell" in cell.text


def test_an_error_keeps_its_type_and_source_line(notebook):
    cell = notebook.fail("%%gpu_map i in range(3) -o r\n6 // (2 - i)")
    assert cell.error == "ZeroDivisionError" and "6 // (2 - i)" in cell.traceback + cell.text
    assert notebook.value("r.completed") == {0: 3, 1: 6}


def test_an_error_that_cannot_be_unpickled_does_not_hang(notebook):
    notebook.run("class Odd(Exception):\n    def __init__(self, a, b):\n        super().__init__(f'{a}/{b}')")
    cell = notebook.fail("%%gpu_map i in [1]\nraise Odd(i, 2)")
    assert (cell.error, cell.message.splitlines()[0]) == ("Odd", "1/2")


def test_a_crash_fails_only_its_own_item(notebook):
    notebook.run("import faulthandler")
    body = "if i == 100: os._exit(7)\nif i == 300: faulthandler._read_null()\ni"
    notebook.run(f"%%gpu_map --keep-going -o r i in range(400)\n{body}")
    assert notebook.value("r.completed") == {i: i for i in range(400) if i not in (100, 300)}
    errors = notebook.value("{i: str(e) for i, e in r.errors.items() if type(e) is nbgpu.WorkerDied}")
    assert "code 7" in errors[100] and "access violation" in errors[300]


def test_an_interrupt_keeps_finished_results_and_the_workers(notebook):
    notebook.run("import time\n%gpu_pool restart")
    notebook.run("%%gpu_all -o before\nos.getpid()")
    body = "if i > 1:\n    open(f'busy{i}', 'w').close()\n    time.sleep(600)\ni"
    cell = notebook.start(f"%%gpu_map i in range(4) -o r\n{body}")
    wait_until(lambda: all((notebook.folder / f"busy{i}").exists() for i in (2, 3)))
    notebook.interrupt()
    assert notebook.finish(cell).error == "KeyboardInterrupt"
    assert notebook.value("r.completed") == {0: 0, 1: 1}
    notebook.run("%%gpu_all -o after\nos.getpid()")
    assert notebook.value("list(after)") == notebook.value("list(before)")


def test_an_interrupt_ends_c_code_that_never_looks_up(notebook):
    cell = notebook.start("%%gpu_map i in [0]\nopen('busy', 'w').close()\nsum(iter(int, 1))")
    wait_until((notebook.folder / "busy").exists)
    notebook.interrupt()
    assert notebook.finish(cell).error == "KeyboardInterrupt"
    notebook.run("%%gpu_all -o r\nnbgpu.worker().index")
    assert notebook.value("list(r)") == [0, 1]


def test_a_timeout_fails_sleeping_and_spinning_items(notebook):
    notebook.run("import time")
    body = "if i == 1: time.sleep(600)\nif i == 2: sum(iter(int, 1))\ni"
    notebook.run(f"%%gpu_map --timeout 3 --keep-going -o r i in range(4)\n{body}")
    assert notebook.value("r.completed") == {0: 0, 3: 3}
    assert notebook.value("[type(e).__name__ for e in r.errors.values()]") == ["ItemTimeout"] * 2


def test_large_arrays_travel_both_ways_and_each_item_has_its_own(notebook):
    notebook.run("import numpy as np\nX = np.arange(16_000_000, dtype=np.float64)")
    for _ in range(2):
        notebook.run("%%gpu_map i in range(1, 4) -o r\nX[:] = X * i\nX")
        assert notebook.value("[bool((a == X * i).all()) for i, a in enumerate(r, 1)]") == [True] * 3
        assert notebook.value("all(a.flags.writeable for a in r)")
        notebook.run("X[5] += 1")


def test_workers_and_their_children_die_with_the_notebook(new_notebook, tmp_path):
    temp = tmp_path / "temp"
    temp.mkdir()
    notebook = new_notebook(TMPDIR=str(temp))
    notebook.run("import os, subprocess, sys\n%gpu_pool -n 2")
    notebook.start("""%%gpu_map i in range(2)
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
open(f"{os.getpid()}.pid", "w").close()
open(f"{child.pid}.pid", "w").close()
sum(iter(int, 1))""")
    wait_until(lambda: len(list(tmp_path.glob("*.pid"))) == 4)
    family = [psutil.Process(int(file.stem)) for file in tmp_path.glob("*.pid")] + notebook.descendants()
    assert any(name.startswith("nbgpu-") for name in os.listdir(temp))
    notebook.process.kill()
    wait_until(lambda: not any(map(is_running, family)) and not list(temp.glob("nbgpu-*")))


@pytest.mark.parametrize(
    "call",
    [
        "list(nbgpu.imap(sleep, [0]))",
        "nbgpu.map(sleep, [0], background=True).result()",
        "nbgpu.default_pool().apply(sleep, [0])",
        "nbgpu.setup(sleep, 0)",
    ],
)
def test_every_wait_can_be_interrupted(notebook, call):
    """On Windows, Python heeds no signal while it waits for a lock."""
    notebook.run("import time\ndef sleep(_):\n    open('busy', 'w').close()\n    time.sleep(600)")
    cell = notebook.start(call)
    wait_until((notebook.folder / "busy").exists)
    notebook.interrupt()
    assert notebook.finish(cell).error == "KeyboardInterrupt"
    assert notebook.value("list(nbgpu.map(abs, [-1, -2]))") == [1, 2]


def test_a_checkpoint_is_reused(notebook):
    cell = "%%gpu_map i in range(3) --checkpoint saved -o {}\nos.urandom(8).hex()"
    notebook.run(cell.format("first"))
    notebook.run(cell.format("second"))
    assert notebook.value("list(second)") == notebook.value("list(first)")


def test_isolated_items_have_processes_of_their_own(notebook):
    notebook.run("%%gpu_map i in range(3) --isolate -o r\nsys.seen = getattr(sys, 'seen', 0) + 1\nsys.seen")
    assert notebook.value("list(r)") == [1, 1, 1]


def test_a_script_needs_no_main_guard(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import nbgpu\nbase = 10\nwith nbgpu.Pool(2) as pool:\n"
        "    print(list(pool.map(lambda i: base + i, range(3), quiet=True)))"
    )
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    output = subprocess.check_output([sys.executable, script], env=env, text=True, timeout=PATIENCE)
    assert output.splitlines()[-1] == "[10, 11, 12]"
