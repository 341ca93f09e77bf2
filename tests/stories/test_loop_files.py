"""A whole loop leaves the files as the plain one does. Passes with files of their own run side by side."""

import os
import signal
import tempfile
from pathlib import Path

import pytest

from tests.kernel import is_running, wait_until
from tests.stories.marks import Marks
from tests.stories.whole_loops import start

pytestmark = pytest.mark.local

# `behind(k)` holds the first pass back until the second has come as far as `ahead(k)`.
TOOLS = """
import glob, gzip, pathlib, tempfile, zipfile
shutil.rmtree("d", ignore_errors=True); os.mkdir("d")
for _each in glob.glob("mark-*"): os.remove(_each)
out, total = [], 0
def one(): return int(np.ones(()))  # A sum of this is bookkeeping, and no counter.
def put(name, text, mode="w"):
    with open(f"d/{name}", mode) as file: file.write(str(text))
def get(name): return pathlib.Path("d", str(name)).read_text()
def ahead(k):
    if k == 1: mark("ahead")
def behind(k):
    if k == 0 and nbgpu.worker():
        until("ahead")
        time.sleep(0.05)  # The test holds without this, which only makes the bad order likelier.
def folder():
    found = sorted(pathlib.Path("d").rglob("*"))
    return [(p.as_posix(), p.read_bytes() if p.is_file() else None, p.stat().st_mode) for p in found]
"""
OLD = "for _k in range(5): put(_k, f'old {_k}')"

LOGGER = """
import logging
def logger(name="folds"): return logging.getLogger(name)
for _name in ["folds", *map(str, range(4))]:
    logger(_name).setLevel("INFO"); logger(_name).propagate = False
    while logger(_name).handlers: logger(_name).handlers.pop().close()
def note(k, name="folds"): logger(name).info(k)
def add(file, mode="w", name="folds"): logger(name).addHandler(logging.FileHandler(f"d/{file}", mode))
"""

# The second pass comes to its files first.
MEETING = {
    "one file that each pass reads back": (
        "",
        "ahead(k); put('best', k); behind(k)\nout.append(get('best'))",
    ),
    "the same, written late": ("", "behind(k); put('best', k); ahead(k)\nout.append(get('best'))"),
    "the last one's": ("put('last', 'old')", "behind(k); put('last', f(k)); ahead(k)"),
    "a header, and then rows": ("", "behind(k); put('rows', k, 'a' if k else 'w'); ahead(k)"),
    "a header where there is no file": (
        "",
        "behind(k); head = '' if os.path.exists('d/rows') else 'head '\n"
        "put('rows', f'{head}{k} ', 'a'); ahead(k)",
    ),
    "a header where the file is empty": (
        "def row(k):\n  with open('d/rows', 'a') as file: file.write(f'{file.tell()}:{k} ')",
        "ahead(k); behind(k); row(k)",
    ),
    "a new file that begins with a mark": (
        "def row(k):\n  with open('d/rows', 'a', encoding='utf-8-sig') as file: file.write(str(k))",
        "behind(k); row(k); ahead(k)",
    ),
    "read, extended and written": (
        "put('all', '')",
        "old = get('all'); ahead(k); behind(k)\nput('all', old + str(k))",
    ),
    "read early, and written by a later pass": (
        OLD,
        "behind(k); out.append(get(k + 1)); put(k, k); ahead(k)",
    ),
    "the file of the pass before": (OLD, "behind(k); out.append(get(k)); put(k + 1, k); ahead(k)"),
    "one that is not there yet": ("put(0, 1)", "ahead(k); behind(k); put(k + 1, get(k) * 2)"),
    "an archive": (
        "def add(k):\n  with zipfile.ZipFile('d/z', 'a') as z: z.writestr(zipfile.ZipInfo(str(k)), 'x')",
        "ahead(k); behind(k); add(k)",
    ),
    "a compressed log": (
        "def add(k):\n  with gzip.GzipFile('d/z', 'ab', mtime=0) as z: z.write(b'x' * k)",
        "behind(k); add(k); ahead(k)",
    ),
    "a temporary file that is renamed": (
        "",
        "behind(k); put(f'new{k}', k); os.replace(f'd/new{k}', 'd/best'); ahead(k)\nout.append(get('best'))",
    ),
    "a hidden folder": (
        "os.mkdir('d/.h')",
        "ahead(k); put('.h/best', k); behind(k)\nout.append(get('.h/best'))",
    ),
    "a scratch folder": (
        "",
        "behind(k); os.makedirs('d/s', exist_ok=True); put(f's/{k}', k); ahead(k)\n"
        "out.append(sorted(os.listdir('d/s'))); shutil.rmtree('d/s')",
    ),
    "folders that are numbered": (
        "",
        "behind(k); n = len(os.listdir('d')); os.mkdir(f'd/{n}'); put(f'{n}/k', k); ahead(k)",
    ),
    "a folder that says it is done": (
        "",
        "behind(k)\nif not os.path.isdir('d/run'):\n  os.mkdir('d/run'); put('run/k', k)\nahead(k)",
    ),
    "under two names": (
        "os.symlink('best', 'd/link')",
        "ahead(k); put('link' if k else 'best', k); behind(k)\nout.append(get('best'))",
    ),
    "written by the bookkeeping": (
        "put('best', 0)",
        "n = int(get('best')) + 1; ahead(k); behind(k)\nif n > total:\n  total = n; put('best', n)",
    ),
    "read by the bookkeeping": (OLD, "behind(k); put(k, k); ahead(k)\nout.append(get(len(out) + 1))"),
    "written by the bookkeeping for its own pass": (
        OLD,
        "total += one(); put(k, total)\nout.append(f(int(get(k)[-1])))",
    ),
    "made by the bookkeeping for its own pass": (
        "",
        "total += one(); put(k, total)\nout.append(f(int(get(k))))",
    ),
    "appended to by work and bookkeeping": (
        "",
        "behind(k); put('log', f'<{k}', 'a')\ntotal += k * one(); put('log', f' {total} ', 'a')\n"
        "put('log', '>', 'a'); ahead(k)",
    ),
    "a file that the notebook has open": (
        "log = open('d/log', 'w', buffering=1)",
        "n = len(get('log')); ahead(k); behind(k)\nlog.write(f'{n}\\n')",
    ),
    "looked for by the work after the bookkeeping has made it": (
        "def need(k):\n  if not os.path.exists(f'd/{k}'): raise OSError\n  return k",
        "total += one(); put(k, total)\nout.append(need(k))",
    ),
    "read by the bookkeeping before the work writes and appends": (
        OLD,
        "out.append(get(k + 0 * len(out)))\nput(k, 'n'); put(k, 'ew', 'a')",
    ),
    "read by the bookkeeping before the work removes and makes it": (
        OLD,
        "out.append(get(k + 0 * len(out)))\nos.remove(f'd/{k}'); put(k, 'new')",
    ),
    "the same after a line in a log": (
        f"{OLD}\n{LOGGER}\nadd('log')",
        "note(len(out))\nout.append(get(k + 0 * len(out)))\nput(k, 'new')",
    ),
    "a folder that the bookkeeping looks for before the work makes it": (
        "",
        "out.append(os.path.isdir(f'd/{k + 0 * len(out)}'))\nf(k)\nos.mkdir(f'd/{k}')",
    ),
    "a folder that passes in the notebook remove": (
        "",
        "out.append(os.listdir('d')); os.makedirs('d/sub', exist_ok=True)\n"
        "if len(out) > 1: shutil.rmtree('d/sub')\nf(k)\nif k == 1: os.makedirs('d/sub', exist_ok=True)\n"
        "total += len(os.listdir('d'))",
    ),
    "found by a pattern": (
        "",
        "behind(k); put(f'{k}.x', k); ahead(k)\nout.append(sorted(glob.glob('d/*.x')))",
    ),
    "written and appended to": (
        OLD,
        "behind(k); put('last', k); put('last', '.', 'a'); ahead(k)\nif k == 1: break",
    ),
    "the notebook's log": (
        f"{LOGGER}\nlogger().addHandler(logging.FileHandler('d/log'))",
        "behind(k); note(k); ahead(k)\nshutil.copy('d/log', f'd/{k}')",
    ),
    "under a lock": (
        "from filelock import FileLock\nput('n', 0)",
        "ahead(k); behind(k)\nwith FileLock('n.lock'): put('n', get('n') + str(k))",
    ),
}
# The second pass ends the loop, and the third has done its work by then.
LATER = "if k == 1 and nbgpu.worker(): until('done 2')"
TRACES = {
    "made": "os.makedirs(f'd/sub/{k}', exist_ok=True); put(f'sub/{k}/new', k)",
    "overwritten": "put(k, 'new')",
    "appended": "put(k, 'new', 'a'); put('log', k, 'a')",
    "renamed": "os.rename(f'd/{k}', f'd/moved{k}'); put(f'moved{k}', 'new', 'a')",
    "a folder renamed": "os.rename(f'd/folder{k}', f'd/moved{k}')",
    "removed": "os.remove(f'd/{k}'); shutil.rmtree(f'd/folder{k}')",
}
FOLDERS = OLD + "; os.makedirs(f'd/folder{_k}/sub'); put(f'folder{_k}/sub/x', _k); os.chmod(f'd/{_k}', 0o640)"


def loop_of(body, count=4):
    return f"for k in range({count}):\n  " + body.replace("\n", "\n  ")


def ends_alike(notebook, before, loop, options="", check="out, total, folder()"):
    """Run a cell plainly and mapped. Both must end alike, also in their error. Gives the mapped one."""
    start(notebook, f"{TOOLS}\n{before}")
    error = notebook.finish(notebook.start(loop, history=False)).error
    expected = notebook.value(check)
    start(notebook, f"{TOOLS}\n{before}")
    cell = notebook.attempt(f"%%gpu_map {options}\n{loop}")
    assert cell.error == error and "Warning" not in cell.text, cell.traceback
    assert notebook.value(check) == expected
    return cell


@pytest.mark.parametrize("name", MEETING)
def test_passes_that_meet_in_a_file_find_it_as_in_the_plain_loop(notebook, marks, name):
    before, body = MEETING[name]
    assert ends_alike(notebook, before, loop_of(body)).error is None


@pytest.mark.parametrize("name", list(MEETING)[:10])
def test_they_do_so_in_the_workers_where_the_loop_needs_those(notebook, marks, name):
    before, body = MEETING[name]
    assert ends_alike(notebook, before, loop_of(body), "--timeout 60").error is None


@pytest.mark.parametrize("ending", ["raise ValueError", "1 / (total - 2)"])
@pytest.mark.parametrize("name", TRACES)
def test_a_pass_after_an_error_leaves_no_trace(notebook, marks, name, ending):
    condition = "total" if "total" in ending else "k + 1"
    body = f"{TRACES[name]}; mark(f'done {{k}}')\n{LATER}\ntotal += one()\nif {condition} == 2: {ending}"
    assert ends_alike(notebook, FOLDERS, loop_of(body), check="folder()").error


@pytest.mark.parametrize("name", TRACES)
def test_a_pass_after_a_break_leaves_no_trace(notebook, marks, name):
    body = f"mark(f'done {{k}}'); {TRACES[name]}\n{LATER}\ntotal += one()\nif total == 2: break"
    ends_alike(notebook, FOLDERS, loop_of(body))


@pytest.mark.parametrize("name", TRACES)
def test_nor_does_the_work_that_follows_a_break_in_its_own_pass(notebook, marks, name):
    ends_alike(
        notebook, FOLDERS, loop_of(f"put(k, 'early')\ntotal += one()\nif total == 2: break\n{TRACES[name]}")
    )


def test_a_folder_that_an_earlier_pass_has_removed_does_not_come_back(notebook, marks):
    body = """shutil.rmtree('d/sub', ignore_errors=True)
total += one()
if total == 3: break
os.makedirs('d/sub/deep'); put(f'sub/deep/{k}', k)"""
    ends_alike(notebook, "", loop_of(body))


def test_a_folder_goes_that_only_the_work_after_a_break_and_a_later_pass_have_made(notebook, marks):
    body = """total += one()
if total == 2: break
f(k)
if k: os.makedirs('d/sub', exist_ok=True)
mark(f'done {k}')
if k == 1 and nbgpu.worker(): until('done 2')"""
    ends_alike(notebook, "", loop_of(body))


def test_work_that_would_fail_after_a_break_is_no_failure(notebook, marks):
    loop = loop_of("total += one()\nif total == 3: break\nout.append(get(k))")
    assert ends_alike(notebook, "put(0, 'a'); put(1, 'b')", loop).error is None


@pytest.mark.parametrize(
    "save",
    [
        "torch.save(k, f'd/fold{k}.pt'); out.append(torch.load(f'd/fold{k}.pt', weights_only=True))",
        "os.makedirs('d/a/b', exist_ok=True); np.save(f'd/a/b/{k}', k)",
        "if not os.path.exists('d/a'): os.makedirs('d/a')\nput(f'a/{k}', k); put('log', k, 'a')",
        "shutil.rmtree(f'd/{k}', ignore_errors=True); os.mkdir(f'd/{k}'); put(f'{k}/x', k)",
        "p = f'd/{k}-*'\nfor old in glob.glob(p): os.remove(old)\nput(f'{k}-a', k); out += glob.glob(p)",
        "with tempfile.TemporaryDirectory() as own: shutil.move(shutil.copy('d/in', own), f'd/{k}')",
    ],
)
def test_passes_with_files_of_their_own_run_side_by_side_each_time(notebook, marks, save):
    start(notebook, f"{TOOLS}\nput('in', 'x')")
    for run in range(2):
        loop = loop_of(
            f"get('in'); mark('began {run}')\n{save}\nmark('saved {run}'); until('saved {run}', 2)", 2
        )
        assert not notebook.run(f"%%gpu_map\n{loop}").text
        assert len(set(marks.pids(f"began {run}"))) == marks.count(f"began {run}") == 2


HANDLERS = {
    "unless there is one": ("if not logger().handlers: add('log')\nnote(k)", True),
    "by the first pass": ("if k == 0: add('log', 'a')\nnote(k)", True),
    "in place of the last one": ("logger().handlers.clear(); add(k)\nnote(k)", True),
    "for a logger of its own": ("add(k, name=str(k)); note(k, str(k))", True),
    "beside the earlier ones": ("add(k); note(k)", False),
}


@pytest.mark.parametrize("name", HANDLERS)
def test_a_log_handler_that_a_pass_adds_gets_what_it_would_in_the_plain_loop(notebook, marks, name):
    body, is_independent = HANDLERS[name]
    before = f"{LOGGER}\ndef fold(k):\n  " + body.replace("\n", "\n  ")
    loop = loop_of("behind(k); fold(k); ahead(k)") + "\nnote('end'); note('end', '3')"
    assert ("in the notebook" not in ends_alike(notebook, before, loop).text) == is_independent
    notebook.run(LOGGER)


def test_a_pass_that_fails_leaves_what_it_has_logged_and_written(notebook, marks):
    body = "log.info('fold %s', k)\ntry: y = f(1 // (2 - k))\nexcept Exception as error:\n"
    body += "  log.exception('lost')\n  with open('d/errors', 'a') as file: file.write(str(error))\n  raise\n"
    body += "out.append(y); log.info(out)"
    check = "[each for each in get('log').splitlines() if each[0] != ' '], get('errors')"
    cell = ends_alike(notebook, f"{LOGGER}\nadd('log'); log = logger()", loop_of(body), check=check)
    assert cell.error == "ZeroDivisionError" and "in the notebook" not in cell.text
    notebook.run(LOGGER)


def test_the_bookkeeping_logs_to_a_handler_that_its_pass_has_added(notebook, marks):
    before = f"""{LOGGER}
log = logger()
@contextlib.contextmanager
def logged(k): add(k); yield; log.handlers.pop().close()"""
    assert (
        ends_alike(notebook, before, loop_of("with logged(k):\n  out.append(f(k)); log.info(out)")).error
        is None
    )
    assert notebook.value("get(1)") == "[1, 2]\n"


def test_the_bookkeeping_finds_its_passs_temporary_file(notebook, marks):
    body = "with tempfile.TemporaryDirectory() as own:\n  np.savetxt(f'{own}/x', [f(k)])\n"
    body += "  if f(k) > total: total = f(k); shutil.copy(f'{own}/x', 'd/best')"
    assert ends_alike(notebook, "", loop_of(body)).error is None


def test_a_compressed_file_around_the_loop_gets_each_row(notebook, marks):
    loop = "with gzip.open('d/z', 'wt') as rows:\n for k in range(4): rows.write(f'{f(k)} ')"
    assert ends_alike(notebook, "", loop, check="gzip.open('d/z').read()").error is None


def test_resume_logs_no_line_of_the_bookkeeping_twice(notebook, marks):
    start(notebook, f"{TOOLS}\n{LOGGER}\nadd('log', 'a'); log = logger()")
    loop = "out = []\n" + loop_of("out.append(1 / (count('mended') + 2 - k))\nlog.info(len(out))", 3)
    notebook.fail(f"%%gpu_map\n{loop}")
    marks.set("mended")
    notebook.run(f"%%gpu_map --resume\n{loop}")
    assert notebook.value("get('log').split()") == ["1", "2", "3"]
    notebook.run(LOGGER)


@pytest.mark.parametrize(
    "saving",
    [
        "with open('d/all', 'w') as file: json.dump(out, file)",
        "json.dump(out, open('d/all', 'w'))",
        "file = open(f'd/{k}', 'w'); rows = csv.writer(file); rows.writerow(out); file.close()",
    ],
)
def test_a_file_that_the_bookkeeping_writes_to_is_opened_in_the_notebook(notebook, marks, saving):
    cell = ends_alike(notebook, "import csv", loop_of(f"out.append(f(k))\n{saving}"), "--strict")
    assert cell.error is None and "nbgpu:" not in cell.text


def test_passes_that_rewrite_one_file_as_they_end_stay_in_the_workers(notebook, marks):
    before = "put('all', '')\ndef extend(k): put('all', get('all') + str(k))"
    cell = ends_alike(notebook, before, loop_of("time.sleep(0.02 * (2 - k % 3)); extend(k)", 12))
    assert "in the notebook" not in cell.text


def test_a_finished_pass_whose_file_an_earlier_one_needs_does_not_run_again(notebook, marks):
    start(notebook, TOOLS)
    notebook.run(
        "%%gpu_map\n" + loop_of("if k == 0: until('ran 2')\nmark(f'ran {k}')\nif k < 2: put('last', k)", 3)
    )
    assert notebook.value("get('last')") == "1" and marks.count("ran 1") == 1


def test_passes_that_keep_taking_turns_are_told_of(notebook, marks):
    start(notebook, TOOLS)
    cell = notebook.run("%%gpu_map\n" + loop_of("put('best', k); time.sleep(0.15)", 6))
    assert cell.stdout.count("nbgpu: ") == 1 and "take turns at `best`" in cell.stdout


def test_the_journal_goes_with_the_loop(notebook, marks):
    start(notebook, f"{TOOLS}\n{OLD}")
    before = set(Path(tempfile.gettempdir()).glob(f"nbgpu-files-{notebook.process.pid}-*"))
    notebook.run("%%gpu_map\n" + loop_of("put(k, k)"))
    assert set(Path(tempfile.gettempdir()).glob(f"nbgpu-files-{notebook.process.pid}-*")) <= before


FAILING = """mark(f'ran {k}'); put(k, 'new'); put('log', f'{k} ', 'a')
if k == 1 and not count('mended'): until('ran 3'); 1 / 0"""
MENDED = ["new"] * 4 + ["old 4", "0 1 2 3 "]


@pytest.mark.parametrize("options", ["", "-o passes", "--checkpoint saved"])
def test_resume_brings_back_the_files_of_later_passes(notebook, marks, options):
    start(notebook, f"{TOOLS}\n{OLD}\nshutil.rmtree('saved', ignore_errors=True)")
    cell = notebook.fail(f"%%gpu_map {options}\n{loop_of(FAILING)}")
    assert "are set aside, until --resume" in cell.stdout
    assert notebook.value("[get(k) for k in (1, 2, 3, 'log')]") == ["new", "old 2", "old 3", "0 1 "]
    marks.set("mended")
    notebook.run(f"%%gpu_map {options} --resume\n{loop_of(FAILING)}")
    assert notebook.value("[get(k) for k in (*range(5), 'log')]") == MENDED
    assert [marks.count(f"ran {k}") for k in range(4)] == [1, 2, 1, 1]


def test_a_stop_ends_passes_that_wait_for_their_turn(notebook, marks):
    start(notebook, TOOLS)
    loop = loop_of("if k: until('began')\nmark(f'came {k}'); put('best', k); mark('began'); time.sleep(600)")
    cell = notebook.start(f"%%gpu_map\n{loop}")
    marks.wait("came 1")
    notebook.interrupt()
    assert notebook.finish(cell).error == "KeyboardInterrupt" and notebook.value("get('best')") == "0"


def test_a_worker_that_dies_ahead_of_its_turn_loses_no_file(notebook, marks):
    start(notebook, f"{TOOLS}\n{OLD}")
    body = "if k == 0: until('done'); 1 / 0\nos.remove('d/1'); put(2, 'new'); mark('done'); os._exit(1)"
    notebook.fail(f"%%gpu_map\n{loop_of(body, 2)}")
    assert notebook.value("get(1), get(2)") == ("old 1", "old 2")


def kill(notebook):
    """Kill the kernel, and wait until all that it has started has ended."""
    others = notebook.descendants()
    os.kill(notebook.process.pid, signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, others)))


def contents(notebook):
    return {each.name: each.read_text() for each in (notebook.folder / "d").iterdir()}


@pytest.mark.skipif(os.name == "nt", reason="needs Unix signals")
def test_a_killed_notebook_loses_no_file_and_its_checkpoint_adds_each_row_once(light_notebook):
    tools = TOOLS.replace('shutil.rmtree("d", ignore_errors=True); os.mkdir("d")', "import shutil")
    cell = """%%gpu_map --checkpoint saved
with open("d/rows", "a") as rows:
    for k in range(5):
        mark(f"ran {k}"); put(k, "new"); put("log", f"{k} ", "a")
        if k == 3: os.remove("d/gone")
        if k in (1, 3) and os.environ["HANGS"]: mark("hangs"); time.sleep(600)
        rows.write(f"{k} ")
"""
    first = light_notebook(HANGS="1")
    marks = Marks(first)
    first.run(f"{tools}\nos.mkdir('d')\n{OLD}\nput('gone', 'old')\n%gpu_pool start -n 2")
    first.start(cell)
    marks.wait("hangs", 2)
    wait_until(lambda: contents(first)["rows"] == "0 ")
    kill(first)
    old = {str(k): f"old {k}" for k in range(2, 5)}
    found = contents(first)
    assert found.pop("log") in ("0 ", "0 1 ")  # The second pass may have appended ahead of its turn.
    assert found == {"0": "new", "1": "new", **old, "gone": "old", "rows": "0 "}

    second = light_notebook(HANGS="")
    second.run(f"import os\nos.chdir({str(first.folder)!r})")
    marks = Marks(second)
    second.run(f"{tools}\n%gpu_pool start -n 2")
    for _ in range(2):
        second.run(cell)
        assert contents(first) == {**dict.fromkeys("01234", "new"), "log": "0 1 2 3 4 ", "rows": "0 1 2 3 4 "}
    assert [marks.count(f"ran {k}") for k in range(5)] == [0, 1, 0, 1, 1]
    assert not (first.folder / "saved/loop-1/set-aside").exists()


@pytest.mark.gpu
def test_compiled_folds_on_a_gpu_save_side_by_side_and_a_handler_finds_their_tensors(notebook, marks):
    before = """
def fold(k):
    net = make(k).cuda().eval()
    torch.save(net.state_dict(), f"d/fold{k}.pt")
    if nbgpu.worker(): mark("saved"); until("saved", 2)
    net.load_state_dict(torch.load(f"d/fold{k}.pt"))
    return torch.compile(torch.sin)(net(X.cuda()).detach())
"""
    loop = "try:\n  for k in range(4):\n    y = fold(k)\n    out.append(y / (1 // (2 - k) + 1))\n"
    loop += "except ZeroDivisionError: total = y.device.type, y.tolist()"
    cell = ends_alike(notebook, before, loop, check="len(out), total, sorted(os.listdir('d'))")
    assert "nbgpu: " not in cell.text and notebook.value("total[0]") == "cuda"
