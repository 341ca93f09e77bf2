"""%%time above or below the %%gpu_map of a whole loop."""

import pytest

BEFORE = "def work(i): return 6 // i, os.getpid()"
LOOP = "out = []\nfor i in items:\n    out.append(work(i))\n"


@pytest.fixture(params=["%%time\n%%gpu_map{}\n", "%%gpu_map{}\n%%time\n"], ids=["above", "below"])
def heading(request, notebook):
    notebook.run(f"{BEFORE}\nitems = [1, 2, 3]")
    return request.param


def values_shown(cell):
    return [content["data"]["text/plain"] for content in cell.contents("execute_result")]


def test_the_loop_is_mapped_and_timed_and_shows_its_value(notebook, heading):
    cell = notebook.run(f"{heading.format('')}{LOOP}[value for value, _ in out]")
    assert cell.stdout.count("CPU times") == cell.stdout.count("Wall time") == 1
    assert values_shown(cell) == ["[6, 3, 2]"]
    assert notebook.value("os.getpid() not in [pid for _, pid in out]")


def test_a_semicolon_hides_the_value(notebook, heading):
    assert values_shown(notebook.run(f"{heading.format('')}{LOOP}out;")) == []


def test_lines_keep_the_cells_numbers(notebook, heading):
    explained = notebook.run(heading.format(" --explain") + LOOP).stdout
    assert "  3 notebook | out = []" in explained and "Line 4:" in explained
    notebook.run("items = [1, 0]")
    cell = notebook.fail(heading.format("") + LOOP)
    assert cell.error == "ZeroDivisionError"
    assert "> 5     out.append(work(i))" in cell.traceback


def test_comments_may_stand_above_time(notebook):
    notebook.run(f"{BEFORE}\nitems = [1]")
    assert "Wall time" in notebook.run(f"%%gpu_map\n# slow\n\n%%time\n{LOOP}").stdout


def test_timeit_is_not_taken_for_time(notebook):
    assert "move %%timeit to the cell's first line" in notebook.fail(f"%%gpu_map\n%%timeit\n{LOOP}").traceback
