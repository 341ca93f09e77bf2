"""However a whole loop is stopped and taken up again, each pass's bookkeeping is done exactly once."""

import shutil

import pytest

from tests.kernel import ROOT
from tests.stories.whole_loops import start

WORK = """
def work(i):
    mark(f"ran {i}")
    if i == 2 and not count("mended"):
        until("ran 3")
        raise ValueError("two")
    return i * 10
"""
LOOP = "for i in range(5):\n    y = work(i)\n    out.append(y)\n    total += y"
FIRST_VALUES = "out, total = [], 0"
WHOLE = ([0, 10, 20, 30, 40], 100, 40)


@pytest.fixture(autouse=True)
def with_work(notebook, marks):
    notebook.run(f"{WORK}\n{FIRST_VALUES}")


def runs(marks):
    return [marks.count(f"ran {i}") for i in range(5)]


def test_a_failure_leaves_the_passes_before_it_and_points_at_the_cells_line(notebook):
    cell = notebook.fail(f"%%gpu_map\n{LOOP}\nafter = True")
    assert cell.error == "ValueError" and "----> 3     y = work(i)" in cell.traceback
    assert "nbgpu/_" not in cell.traceback
    assert notebook.value("out, total, 'after' in globals(), list(nbgpu.last().errors)") == (
        [0, 10],
        10,
        False,
        [2],
    )
    assert "--resume" in notebook.fail("nbgpu.last().retry()").message


def test_a_failure_in_the_bookkeeping_points_at_its_line_too(notebook):
    cell = notebook.fail("%%gpu_map\nfor i in (0, 1):\n    y = work(i)\n    out[i] = y")
    assert cell.error == "IndexError" and "----> 4     out[i] = y" in cell.traceback
    assert "nbgpu/_" not in cell.traceback


@pytest.mark.parametrize("options", ["", "-o passes", "--checkpoint saved"])
def test_resume_adds_only_the_rest_to_variables_of_an_earlier_cell(notebook, marks, options):
    notebook.fail(f"%%gpu_map {options}\n{LOOP}")
    marks.set("mended")
    notebook.run(f"%%gpu_map {options} --resume\n{LOOP}")
    assert notebook.value("out, total, y") == WHOLE and runs(marks)[:4] == [1, 1, 2, 1]


@pytest.mark.parametrize(("options", "first_runs"), [("", 1), ("-o passes", 1), ("--checkpoint saved", 1)])
def test_resume_does_all_again_for_variables_that_the_cell_sets_anew(notebook, marks, options, first_runs):
    notebook.fail(f"%%gpu_map {options}\n{FIRST_VALUES}\n{LOOP}")
    marks.set("mended")
    notebook.run(f"%%gpu_map {options} --resume\n{FIRST_VALUES}\n{LOOP}")
    assert notebook.value("out, total, y") == WHOLE and runs(marks)[:4] == [first_runs, first_runs, 2, 1]


def test_resume_tells_each_variable_apart(notebook, marks):
    cell = f"total = 0\n{LOOP}\n    with open('log', 'a') as log: log.write(f'{{y}} ')"
    notebook.fail(f"%%gpu_map -o passes\n{cell}")
    notebook.fail(f"%%gpu_map -o passes --resume\n{cell}")
    marks.set("mended")
    for _ in range(2):
        notebook.run(f"%%gpu_map -o passes --resume\n{cell}")
        assert notebook.value("out, total, y") == WHOLE
        assert (notebook.folder / "log").read_text() == "0 10 20 30 40 "


def test_resume_takes_up_a_cell_with_two_loops_in_the_second(notebook, marks):
    cell = f"for j in range(2):\n    out.append(os.getpid() * 0 - j)\n{LOOP}"
    notebook.fail(f"%%gpu_map\n{cell}")
    marks.set("mended")
    notebook.run(f"%%gpu_map --resume\n{cell}")
    assert notebook.value("out") == [0, -1, *WHOLE[0]]


def test_kept_records_are_not_spoilt_by_what_the_notebook_does_with_their_values(notebook):
    start(notebook)
    cell = (
        "total = None\nfor i in range(3):\n  v = np.full(2, f(i))\n  if total is None: total = v\n"
        "  else: total += v"
    )
    for options in ("", "--resume"):
        notebook.run(f"%%gpu_map -o passes {options}\n{cell}")
        assert notebook.value("total.tolist()") == [8, 8]


def test_records_of_other_bookkeeping_are_not_reused(notebook, marks):
    notebook.fail(f"%%gpu_map -o passes\n{FIRST_VALUES}\n{LOOP}")
    marks.set("mended")
    notebook.run(f"%%gpu_map -o passes --resume\n{FIRST_VALUES}\n{LOOP}\n    out.append(-i)")
    assert notebook.value("out") == [0, 0, 10, -1, 20, -2, 30, -3, 40, -4]


@pytest.mark.parametrize(
    ("edit", "loop", "words"),
    [
        ("out.append(7)", LOOP, "`out` is neither"),
        ("", LOOP.replace("(5)", "(1, 5)"), "item 0 is not the one"),
    ],
)
def test_resume_refuses_where_it_cannot_tell_what_is_done(notebook, edit, loop, words):
    notebook.fail(f"%%gpu_map\n{LOOP}")
    notebook.run(edit or "pass")
    before = notebook.value("out, total")
    assert words in notebook.fail(f"%%gpu_map --resume\n{loop}").message
    assert notebook.value("out, total") == before


@pytest.mark.libraries
def test_a_checkpoint_gives_a_notebook_that_starts_anew_the_variables_and_the_models(notebook):
    before = """
from sklearn.linear_model import Ridge
class Run:
    def __init__(self, y): self.y = y
def work(i):
    with open("runs", "a") as file: file.write("x")
    return Run(torch.full((2,), f(i)))
zoo, out = [Ridge(), Ridge(9)], []
"""
    cell = (
        "%%gpu_map --checkpoint saved\nfor i, m in enumerate(zoo):\n  m.fit(X, X[:, 0])\n"
        "  run = work(i)\n  out.append((run, m, lambda: i))"
    )
    check = (
        "[(r.y.tolist(), type(r) is Run, m in zoo, m.coef_.tolist(), g()) for r, m, g in out], "
        "run is out[1][0]"
    )
    values = []
    for _ in range(2):
        start(notebook, before)
        notebook.run(cell)
        values.append(notebook.value(check))
    assert values[0] == values[1] and values[0][0][1][:3] == ([2, 2], True, True) and values[0][1]
    assert (notebook.folder / "runs").read_text() == "xx"
    assert not any(b"nbgpu._" in file.read_bytes() for file in (notebook.folder / "saved").rglob("*.pkl"))


STORED = """%%gpu_map --checkpoint stored
for row in rows:
    values = np.arange(row["n"]) * float(os.environ["NBGPU_TEST_SCALE"])
    row["sum"] = values.sum().item()
    out.append((values, row))
    values += 1
"""


def test_records_of_format_1_are_replayed(notebook):
    shutil.copytree(ROOT / "tests/checkpoint/samples/loop-1", notebook.folder / "stored")
    notebook.run("import numpy as np\nrows = [{'n': 2}, {'n': 3}]")
    notebook.run(STORED)  # It would fail in a worker, for want of that variable.
    assert notebook.value(
        "[(v.tolist(), row) for v, row in out], out[0][1] is rows[0], values is out[1][0]"
    ) == (
        [([1, 3], {"n": 2, "sum": 2}), ([1, 3, 5], {"n": 3, "sum": 6})],
        True,
        True,
    )


def test_a_checkpoint_with_fewer_items_still_gives_the_last_values(notebook, marks):
    marks.set("mended")
    notebook.run("%%gpu_map --checkpoint saved\nfor i in range(4):\n    y = work(i)")
    notebook.run("%%gpu_map --checkpoint saved --resume\nfor i in range(2):\n    y = work(i)")
    assert notebook.value("y") == 10 and runs(marks) == [1, 2, 1, 1, 0]


@pytest.mark.parametrize("fault", ["1 / 0", "os._exit(1)", "time.sleep(600)"])
def test_a_retried_pass_counts_once(notebook, fault):
    timeout = "--timeout 2" if "sleep" in fault else ""
    notebook.run(f"""%%gpu_map --retries 1 {timeout}
for i in range(4):
    out.append(i)
    if i == 1 and mark("tried") == 1: {fault}
    total += i
""")
    assert notebook.value("out, total") == ([0, 1, 2, 3], 6)


def test_keep_going_leaves_out_all_of_a_failed_pass(notebook, marks):
    cell = notebook.run(f"%%gpu_map --keep-going -o passes\n{LOOP}")
    assert notebook.value("out, kinds(passes)") == ([0, 10, 30, 40], {2: "ValueError"})
    assert "1 of 5 items failed" in cell.stderr
    marks.set("mended")
    notebook.run(f"%%gpu_map -o passes --resume\n{LOOP}")
    assert notebook.value("out, total, y") == WHOLE


def test_an_interrupt_keeps_the_later_passes_for_resume(notebook, marks):
    loop = LOOP.replace("y = work(i)", "y = work(i) if i != 1 else until('go') or 10")
    marks.set("mended")
    cell = notebook.start(f"%%gpu_map\n{loop}\n    mark(f'replayed {{len(out)}}')")
    marks.wait("replayed 1"), marks.wait("ran 4")
    notebook.interrupt()
    assert notebook.finish(cell).error == "KeyboardInterrupt" and notebook.value("out") == [0]
    marks.set("go")
    notebook.run(f"%%gpu_map --resume\n{loop}\n    mark(f'replayed {{len(out)}}')")
    assert notebook.value("out, total, y") == WHOLE and runs(marks)[:4] == [1, 0, 1, 1]


def test_an_interrupt_waits_for_the_bookkeeping_of_the_pass(notebook, marks):
    marks.set("mended")
    loop = LOOP.replace("    total", "    if len(out) == 2: os.kill(os.getpid(), signal.SIGINT)\n    total")
    assert notebook.fail(f"%%gpu_map\n{loop}").error == "KeyboardInterrupt"
    assert notebook.value("out, total") == ([0, 10], 10)
    notebook.run(f"%%gpu_map --resume\n{loop}")
    assert notebook.value("out, total, y") == WHOLE


def test_an_input_that_raises_does_so_after_the_passes_before(notebook):
    cell = notebook.fail("%%gpu_map\nfor i in (1 // n for n in (1, 1, 0)):\n    out.append(work(i))")
    assert cell.error == "ZeroDivisionError" and notebook.value("out") == [10, 10]


def test_the_other_options_work(notebook):
    start(notebook, "net, out = make().eval(), []")
    loop = (
        "for i in range(2):\n  print('noise')\n  out.append((net(X).shape[0], random.random(), os.getpid()))"
    )
    assert "noise" not in notebook.run(f"%%gpu_map --share net --seed 1 -q --to cpu\n{loop}").text
    notebook.run(f"%%gpu_map --isolate --seed 1\n{loop}")
    out = notebook.value("out")
    assert [row[:2] for row in out[:2]] == [row[:2] for row in out[2:]] and out[2][2] != out[3][2]


def test_a_lasting_name_is_the_workers(notebook, forget):
    notebook.run("%%gpu_setup\nscale, calls = 3, []")
    notebook.run("%%gpu_map\nfor i in range(3):\n  calls.append(i)\n  out.append(scale)\n  os.getpid()")
    assert notebook.value("out, 'scale' in globals()") == ([3, 3, 3], False)


def test_the_debugger_opens_in_a_failed_pass(notebook, marks):
    notebook.fail(f"%%gpu_map\n{LOOP}")
    marks.set("mended")
    assert "item 2 ran to its end" in notebook.run("%gpu_debug").stdout
    assert notebook.value("out") == [0, 10]


def test_replayed_records_are_dropped(notebook):
    before = (
        "import weakref\ntotal, seen, most = np.zeros(9), [], 0\n"
        "def alive(): return sum(r() is not None for r in seen)"
    )
    start(notebook, before)
    notebook.run("""%%gpu_map
for i in range(300):
    v = np.full(2**15, f(i))
    seen.append(weakref.ref(v if len(seen) >= 0 else None))
    most = max(most, alive())
""")
    assert notebook.value("most <= 2, len(seen)") == (True, 300)
