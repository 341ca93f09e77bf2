"""A loop that is taken up again leaves the files of the plain cell, whatever the lines above it do."""

import pytest

from tests.kernel import wait_until
from tests.stories.marks import Marks
from tests.stories.test_loop_files import LOGGER, TOOLS, kill
from tests.stories.whole_loops import start

pytestmark = pytest.mark.local

WORK = """
import csv
shutil.rmtree("saved", ignore_errors=True)
def work(k):
    assert k != 2 or count("mended")
    mark(f"ran {k}")
    return f(k)
"""
LOOP = "for k in range(4):\n  "
EMPTYING = "shutil.rmtree('d'); os.mkdir('d')\n"
CELLS = {
    "a header, and rows of the work": f"put('rows', 'head ')\n{LOOP}put('rows', work(k), 'a')",
    "a header, and rows of the bookkeeping": f"put('rows', 'head ')\n{LOOP}"
    "total += work(k)\n  with open('d/rows', 'a') as file: file.write(f'{total} ')",
    "the same, with variables that are set anew": f"out = []; put('rows', 'head ')\n{LOOP}"
    "out.append(work(k))\n  with open('d/rows', 'a') as file: file.write(f'{sum(out)} ')",
    "a header that the first pass writes": f"{EMPTYING}{LOOP}put('rows', work(k), 'a' if k else 'w')",
    "a folder that is emptied": f"{EMPTYING}{LOOP}put(k, work(k))",
    "a file that each pass extends": f"out = []; put('all', '')\n{LOOP}"
    "out.append(work(k)); put('all', get('all') + str(len(out)))",
    "all results so far": f"out = []\n{LOOP}"
    "out.append(work(k))\n  with open('d/all', 'w') as file: json.dump(out, file)",
    "the same, saved by renaming": f"out = []\n{LOOP}out.append(work(k))\n"
    "  with open('d/new', 'w') as file: json.dump(out, file)\n  os.replace('d/new', 'd/all')",
    "only the latest is kept": f"out = []\n{LOOP}put(k, work(k)); out.append(f'd/{{k}}')\n"
    "  if len(out) > 1: os.remove(out[-2])",
    "a log that begins anew": f"logger().handlers.clear(); add('log')\n{LOOP}note(work(k))",
    "a writer on a file for appending": "with open('d/rows', 'a') as file:\n rows = csv.writer(file)\n"
    f" {LOOP}rows.writerow([work(k)])",
}


def begin(notebook):
    start(notebook, TOOLS + LOGGER + WORK)


@pytest.mark.parametrize("options", ["", "--checkpoint saved"])
@pytest.mark.parametrize("name", CELLS)
def test_resume_ends_with_the_files_of_the_plain_cell(notebook, marks, name, options):
    begin(notebook)
    assert notebook.fail(f"%%gpu_map {options}\n{CELLS[name]}").error == "AssertionError"
    runs = [marks.count("ran 0"), marks.count("ran 1")]
    marks.set("mended")
    notebook.run(f"%%gpu_map --resume {options}\n{CELLS[name]}")
    resumed = notebook.value("out, total, folder()")
    assert runs == [marks.count("ran 0"), marks.count("ran 1")]
    begin(notebook)
    marks.set("mended")
    notebook.run(CELLS[name])
    assert resumed == notebook.value("out, total, folder()")


COPYING = {
    "the best": f"total = 0\n{LOOP}y = work(k) % 2; put('last', k)\n"
    "  if y > total: total = y; shutil.copy('d/last', 'd/best')",
    "the best, and a header": f"total = 0\n{LOOP}y = work(k) % 2; put('last', k)\n"
    "  put('rows', k, 'a' if k else 'w')\n  if y > total: total = y; shutil.copy('d/last', 'd/best')",
    "a backup of the rows": f"out = []\n{LOOP}out.append(work(k))\n"
    "  with open('d/rows', 'a') as file: file.write(f'{sum(out)} ')\n  shutil.copy('d/rows', 'd/backup')",
}


@pytest.mark.parametrize("options", ["", "--checkpoint saved"])
@pytest.mark.parametrize("name", COPYING)
def test_bookkeeping_is_not_repeated_on_a_file_that_has_changed_since(notebook, marks, name, options):
    begin(notebook)
    notebook.fail(f"%%gpu_map {options}\n{COPYING[name]}")
    marks.set("mended")
    notebook.run(f"%%gpu_map --resume {options}\n{COPYING[name]}")
    resumed = notebook.value("out, total, folder()")
    begin(notebook)
    marks.set("mended")
    notebook.run(COPYING[name])
    assert resumed == notebook.value("out, total, folder()")


def test_nor_is_it_by_a_checkpoint_alone(notebook, marks):
    begin(notebook)
    marks.set("mended")
    cells = [
        notebook.run(f"%%gpu_map --checkpoint saved\n{COPYING['the best, and a header']}") for _ in range(2)
    ]
    assert "finished passes run again, as its bookkeeping has read `last`" in cells[1].stdout
    assert notebook.value("get('best'), get('last'), get('rows')") == ("0", "3", "0123")


@pytest.mark.parametrize("opening", ["pass", "out = []"])
def test_a_handler_that_raises_has_its_effect_and_the_loop_can_go_on(notebook, marks, opening):
    begin(notebook)
    notebook.run("failed = []")
    cell = f"{opening}\n{LOOP}out.append(-k)\n  try: out.append(work(k))\n  except AssertionError:\n"
    cell += "    with open('d/errors', 'a') as file: file.write(str(k))\n    failed.append(k); raise"
    assert notebook.fail(f"%%gpu_map\n{cell}").error == "AssertionError"
    assert notebook.value("out, failed, get('errors')") == ([0, 1, -1, 2], [2], "2")
    marks.set("mended")
    notebook.run(f"%%gpu_map --resume\n{cell}")
    assert notebook.value("out, failed, get('errors')") == ([0, 1, -1, 2, -2, 5, -3, 10], [2], "2")
    assert marks.count("ran 0") == 1


def test_a_checkpoint_brings_files_back_in_another_kernel(notebook, light_notebook, tmp_path):
    cell = f"%%gpu_map --checkpoint saved\n{EMPTYING}{LOOP}np.savetxt(f'd/{{k}}', [os.getpid()])"
    found = []
    for each in (notebook, light_notebook()):
        each.run(
            f"import os, shutil, numpy as np\nos.chdir({str(tmp_path)!r}); os.makedirs('d', exist_ok=True)"
        )
        each.run(cell)
        found.append({path.name: path.read_text() for path in (tmp_path / "d").iterdir()})
    assert found[0] == found[1] and len(found[0]) == 4


def test_a_checkpoint_keeps_the_output_of_passes_that_had_finished_ahead(light_notebook, tmp_path):
    cell = f"%%gpu_map --checkpoint saved\n{LOOP}if k == 1 and not count('mended'): until(3); 1 / 0\n"
    cell += "  logging.warning('%s', k, exc_info=ValueError(k), extra={'at': object()}); print(k); mark(k)"
    shown = []
    for is_mended in (False, True, True):
        notebook = light_notebook()
        notebook.run(f"import logging, os; os.chdir({str(tmp_path)!r})\n%gpu_pool start -n 2")
        Marks(notebook)
        notebook.run("logging.basicConfig(filename='log', format='%(message)s')")
        notebook.run("mark('mended')" if is_mended else "")
        shown.append([each for each in notebook.attempt(cell).stdout.splitlines() if each.isdigit()])
    assert shown == [["0"], ["1", "2", "3"], []]
    assert (tmp_path / "log").read_text() == "".join(f"{k}\nValueError: {k}\n" for k in range(4))


def test_a_checkpoint_that_cannot_take_a_passs_output_says_why(notebook, marks):
    begin(notebook)
    # Output around a step is stored, whichever pass is the oldest.
    cell = "%%gpu_map --checkpoint saved\nfor k in items:\n"
    cell += "  out.append(f(k)); print(out)\n  if f(k) > 2: print(k)"
    notebook.run("items, out = range(2), []")
    notebook.run(cell)
    notebook.run("items, out = range(6), []; open('saved/loop-1/output', 'w').close()")
    assert "did not take a result: a file is in its place" in notebook.fail(cell).message


# The last pass reads a file before the first writes it, and finishes before the loop ends.
EARLY = f"""out = []
{LOOP}if k == 0 and not count('mended'): until('ran 3'); time.sleep(0.1)
  if k == 0: put('x', 'new')
  if k == 1 and not count('mended'): until('go'); 1 / 0
  text = get('x') if k == 3 else ''; mark(f'ran {{k}}')
  out.append(text)"""


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_pass_that_has_read_a_file_too_early_is_not_taken_over(light_notebook, is_killed):
    notebook = light_notebook()
    marks, before = (
        Marks(notebook),
        "import os, pathlib\ndef get(name): return pathlib.Path(name).read_text()",
    )
    before += "\ndef put(name, text): pathlib.Path(name).write_text(text)\n%gpu_pool start -n 3"
    notebook.run(f"{before}\nput('x', 'old')")
    cell = notebook.start(f"%%gpu_map --checkpoint saved\n{EARLY}")
    wait_until(lambda: len(list(notebook.folder.glob("saved/loop-1*/**/*.pkl"))) >= 3)
    if is_killed:
        wait_until(lambda: list(notebook.folder.glob("saved/*/written.jsonl")))
        kill(notebook)
        notebook = light_notebook()
        Marks(notebook)
        notebook.run(before)
    else:
        marks.set("go")
        assert notebook.finish(cell).error == "ZeroDivisionError"
    marks.set("mended")
    notebook.run(f"%%gpu_map --checkpoint saved --resume\n{EARLY}")
    assert notebook.value("out") == ["", "", "", "new"] and marks.count("ran 0") == 1


def test_what_the_user_has_removed_stays_away(notebook, marks):
    begin(notebook)
    cell = f"os.makedirs('d', exist_ok=True)\n{LOOP}put(k, work(k))"
    notebook.fail(f"%%gpu_map\n{cell}")
    marks.set("mended")
    notebook.run("os.remove('d/0')")
    notebook.run(f"%%gpu_map --resume\n{cell}")
    assert notebook.value("sorted(os.listdir('d'))") == ["1", "2", "3"]


@pytest.mark.parametrize("opening", ["out = []", "pass"])
def test_a_large_file_that_the_cell_overwrites_is_never_taken_for_intact(notebook, marks, opening):
    begin(notebook)
    cell = f"{opening}; put(0, '')\n{LOOP}y = work(k); put(k, 'x' * 2_000_000); out.append(y)"
    notebook.fail(f"%%gpu_map\n{cell}")
    marks.set("mended")
    resumed = notebook.attempt(f"%%gpu_map --resume\n{cell}")
    if opening == "pass":
        assert "has removed or overwritten `0`" in resumed.message and notebook.value("out") == [1, 2]
    else:
        assert "finished passes run again" in resumed.stdout
        assert notebook.value("out, len(get(0))") == ([1, 2, 5, 10], 2_000_000)
