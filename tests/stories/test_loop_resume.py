"""`--resume` runs no finished pass again, whatever the first run's options, input and neighbours were."""

import pytest

# A pass that has finished leaves a mark. The large value stands for a model that each pass trains.
WORK = """
import itertools, numpy as np, queue, weakref
def work(i, size=1):
    assert i != 3 or count("mended"), "three"
    mark(f"ran {i}")
    return np.full(size, i)
def numbers(): yield from range(8)
out = []
"""
LARGE = 2_000_000  # elements, so that the records of three passes are more than a run keeps
ALL = list(range(8))


@pytest.fixture(autouse=True)
def with_work(notebook, marks):
    notebook.run(WORK)


def loop(items="range(8)", target="i", opening="", size=1):
    body = f"    y = work(i, {size})\n    out.append(int(y[len(out) % len(y)]))"
    return f"{opening}\nfor {target} in {items}:\n{body}"


def runs(marks):
    return [marks.count(f"ran {i}") for i in range(8)]


def fail_and_resume(notebook, marks, cell, first="", between="pass"):
    notebook.attempt(f"%%gpu_map {first}\n{cell}")
    assert notebook.value("out")[:3] == [0, 1, 2] and not marks.count("ran 3")
    marks.set("mended")
    notebook.attempt(between)
    return notebook.run(f"%%gpu_map --resume\n{cell}")


@pytest.mark.parametrize("size", [1, LARGE])
def test_a_cell_that_sets_its_variables_anew_runs_only_the_rest(notebook, marks, size):
    opening = "out, best = [], None"
    cell = loop(opening=opening, size=size) + "\n    if i == 1: best = out[-1]"
    assert "nbgpu:" not in fail_and_resume(notebook, marks, cell).text
    assert notebook.value("out, best, int(y[0])") == (ALL, 1, 7) and runs(marks) == [1] * 8


def test_passes_that_must_run_again_are_announced(notebook, marks):
    cell = loop(opening="out = []\nreport = {'rows': out}", size=LARGE)
    assert "runs finished passes again" in fail_and_resume(notebook, marks, cell).text
    assert notebook.value("out, report['rows'] is out") == (ALL, True)


def test_what_follows_the_loop_is_not_done_twice(notebook, marks):
    marks.set("mended")
    cell = loop(opening="out = []", size=LARGE) + "\nout.reverse()"
    notebook.run(f"%%gpu_map\n{cell}")
    assert "runs finished passes again" in notebook.run(f"%%gpu_map --resume\n{cell}").text
    assert notebook.value("out") == ALL[::-1]


def test_a_resumed_run_that_stops_among_the_finished_passes_can_be_resumed(notebook, marks):
    cell = loop()
    notebook.fail(f"%%gpu_map\n{cell}")
    notebook.run("out = []")
    notebook.fail(f"%%gpu_map --resume\n{loop('[0, 3]')}")
    assert notebook.value("out") == [0]
    marks.set("mended")
    notebook.run(f"%%gpu_map --resume\n{cell}")
    assert notebook.value("out") == ALL


@pytest.mark.parametrize("opening", ["", "out = []"])
def test_after_keep_going_the_failed_pass_takes_its_place(notebook, marks, opening):
    fail_and_resume(notebook, marks, loop(opening=opening), first="--keep-going")
    assert notebook.value("out, i") == (ALL, 7) and runs(marks) == [1] * 8


def test_after_keep_going_without_bookkeeping_the_names_are_the_last_passes(notebook, marks):
    cell = "for i in range(8):\n    y = int(work(i)[0])"
    notebook.run(f"%%gpu_map --keep-going\n{cell}")
    marks.set("mended")
    notebook.run(f"%%gpu_map --resume\n{cell}")
    assert notebook.value("i, y") == (7, 7) and runs(marks) == [1] * 8


@pytest.mark.parametrize("ending", ["", " + missing"])
def test_another_cell_may_run_in_between(notebook, marks, ending):
    other = f"%%gpu_map\nothers = []\nfor i in range(8):\n    others.append(np.sign(i){ending})"
    fail_and_resume(notebook, marks, loop(), between=other)
    assert notebook.value("out") == ALL and runs(marks) == [1] * 8


@pytest.mark.parametrize("opening", ["", "out = []"])
def test_after_the_end_there_is_nothing_left_to_do(notebook, marks, opening):
    marks.set("mended")
    for options in ("", "--resume", "--resume"):
        notebook.run(f"%%gpu_map {options}\n{loop(opening=opening)}")
    assert notebook.value("out") == ALL and runs(marks) == [1] * 8


def test_a_name_that_is_added_does_not_bring_back_an_older_run(notebook, marks):
    notebook.run("%%gpu_map -o passes\nfor i in range(2):\n    out.append(int(np.sign(i)))")
    notebook.run("out = []")
    notebook.fail(f"%%gpu_map\n{loop()}")
    marks.set("mended")
    notebook.run(f"%%gpu_map -o passes --resume\n{loop()}")
    assert notebook.value("out") == ALL and runs(marks) == [1] * 8


def test_a_cell_that_has_not_run_says_so_and_takes_nothing_from_another(notebook, marks):
    notebook.run("%%gpu_map\nfor i in range(3):\n    mark(f'first {i}')")
    cell = notebook.run("%%gpu_map --resume\nfor i in range(3):\n    mark('second')")
    assert cell.text.count("finds no earlier run") == 1 and marks.count("second") == 3
    assert "finds no results" in notebook.run("%%gpu_map i in range(3) -o unused --resume\ni").text


def test_a_refusal_takes_back_what_the_cell_has_set_anew(notebook):
    cell = "total = 0\nfor i in range(8):\n    y = work(i)\n    out.append(total := total + i)"
    notebook.fail(f"%%gpu_map\n{cell}")
    assert "`total` has been set anew" in notebook.fail(f"%%gpu_map --resume\n{cell}").message
    assert notebook.value("out, total") == ([0, 1, 3], 3)


def test_a_loop_that_ran_in_the_notebook_from_its_start_is_not_run_over(notebook):
    cell = "for i in range(8):\n    out.append(int(work(len(out))[0]))"
    assert "runs in the notebook" in notebook.fail(f"%%gpu_map\n{cell}").text
    assert "cannot be resumed" in notebook.fail(f"%%gpu_map --resume\n{cell}").message
    assert notebook.value("out") == [0, 1, 2]


def test_a_typo_in_a_later_loop_without_work_costs_no_pass(notebook, marks):
    marks.set("mended")
    cell = loop(opening="out = []") + "\nfor row in out:\n    print(row, {})"
    notebook.fail(f"%%gpu_map\n{cell.format('misspelt')}")
    assert "7 8" in notebook.run(f"%%gpu_map --resume\n{cell.format('len(out)')}").text
    assert runs(marks) == [1] * 8


def test_a_run_that_is_remembered_keeps_no_variable_alive(notebook, marks):
    marks.set("mended")
    notebook.run("table, rest = np.zeros(8), (np.zeros(10**6) + i for i in range(3))")
    notebook.run("%%gpu_map\nfor i, row in enumerate(rest):\n    table[i] = work(i)[0] + row[0]")
    notebook.run("gone = [weakref.ref(table), weakref.ref(row), weakref.ref(rest)]\ndel table, row, rest")
    assert notebook.value("__import__('gc').collect() >= 0 and [each() for each in gone]") == [None] * 3


# The cell that makes the source, the loop's items, and its target.
USED_UP = {
    "a product": ("rest = itertools.product(range(8), 'a')", "rest", "i, _"),
    "a generator": ("rest = numbers()", "enumerate(rest)", "i, _"),
    "a part of one": ("rest = itertools.count()", "itertools.islice(rest, 8)", "i"),
    "a list of one": ("rest = numbers()", "list(rest)", "i"),
    "a queue": ("q = queue.Queue()\nfor n in range(9): q.put(n)", "iter(q.get, 8)", "i"),
    "a file": (
        "print(*range(8), sep='\\n', file=open('rows', 'w'))\nrows = open('rows')",
        "map(int, rows)",
        "i",
    ),
    "a list that is emptied": ("todo = list(range(8))", "(todo.pop(0) for _ in range(len(todo)))", "i"),
}


@pytest.mark.parametrize("name", USED_UP)
def test_a_whole_loop_goes_on_with_an_input_that_is_used_up(notebook, marks, name):
    before, items, target = USED_UP[name]
    notebook.run(before)
    cell = loop(items, target, opening="out = []")
    fail_and_resume(notebook, marks, cell)
    notebook.run(f"%%gpu_map --resume\n{cell}")
    assert notebook.value("out") == ALL and runs(marks) == [1] * 8


@pytest.mark.parametrize("name", USED_UP)
@pytest.mark.parametrize("first", ["-o r", ""])
def test_a_heading_goes_on_with_an_input_that_is_used_up(notebook, marks, name, first):
    before, items, target = USED_UP[name]
    notebook.run(before)
    cell = f"%%gpu_map {target} in {items} {{}}\nint(work(i)[0])"
    notebook.fail(cell.format(first))
    marks.set("mended")
    for _ in range(2):
        notebook.run(cell.format("-o r --resume"))
        assert notebook.value("list(r)") == ALL and runs(marks) == [1] * 8


def test_a_grid_goes_on_with_an_input_that_is_used_up(notebook, marks):
    notebook.run("rest = iter(range(0, 8, 2))")
    cell = "for a in rest:\n    for i in (a, a + 1):\n        out.append(int(work(i)[0]))"
    fail_and_resume(notebook, marks, cell)
    assert notebook.value("out, a") == (ALL, 6) and runs(marks) == [1] * 8


def test_large_items_of_finished_passes_are_not_kept_and_not_needed(notebook, marks):
    notebook.run("seen = []\ndef kept(a): return seen.append(weakref.ref(a)) or a")
    notebook.run(f"rest = ((i, kept(np.full({LARGE} * 3, i))) for i in range(8))")
    cell = "out = []\nfor i, row in rest:\n    out.append(int(work(i)[0] + row[0] - i))"
    fail_and_resume(notebook, marks, cell, between="alive = seen[1]() is not None")
    assert notebook.value("out, alive") == (ALL, False) and runs(marks) == [1] * 8


@pytest.mark.parametrize(
    "form", ["\nfor i in {}:\n    out.append(int(work(i)[0]))", " i in {} -o out\nint(work(i)[0])"]
)
@pytest.mark.parametrize(
    ("source", "resumed", "words"),
    [
        ("numbers()", "map(int, rest)", "has changed since"),
        ("(i // (i != 2) for i in range(8))", "rest", "it raised"),
    ],
)
def test_where_items_are_lost_it_raises_and_its_advice_works(notebook, marks, form, source, resumed, words):
    notebook.run(f"rest = {source}")
    notebook.fail(f"%%gpu_map{form.format('rest')}")
    marks.set("mended")
    cell, before = f"%%gpu_map --resume{form.format(resumed)}", notebook.value("repr(list(out))")
    message = notebook.fail(cell).message
    assert words in message and "Make `rest` anew" in message and notebook.value("repr(list(out))") == before
    notebook.run("rest = numbers()")
    notebook.run(cell)
    assert notebook.value("list(out)") == ALL and runs(marks) == [1] * 8


def test_a_stopped_loop_keeps_the_items_that_it_has_read_ahead(notebook, marks):
    marks.set("mended")
    notebook.run("rest = iter(range(8))")
    cell = "for i in rest:\n    until('go', i == 1)\n    out.append(int(work(i)[0]))"
    running = notebook.start(f"%%gpu_map\n{cell}")
    marks.wait("ran 0"), marks.wait("ran 2")
    notebook.interrupt()
    assert "`rest` has been read ahead" in notebook.finish(running).text
    marks.set("go")
    notebook.run(f"%%gpu_map --resume\n{cell}")
    assert notebook.value("out") == ALL and marks.count("ran 0") == 1
