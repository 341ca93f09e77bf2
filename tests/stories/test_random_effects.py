"""A random loop that prints, changes files, breaks or raises leaves the plain run's output and folder."""

import os
import textwrap

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from tests.stories.examples import few_and_many

pytestmark = pytest.mark.local

RUNS = """
import contextlib, glob, io, logging, os, pathlib, shutil, time

def f(x): return (x * 7 + 3) % 11
def put(name, text, mode="w"):
    with open(f"d/{name}", mode) as file: file.write(f"{text} ")
def size(name): return len(pathlib.Path("d", name).read_text()) if os.path.isfile(f"d/{name}") else 0
def move(old, new):
    if os.path.exists(f"d/{old}"): os.replace(f"d/{old}", f"d/{new}")
def lag(k): time.sleep(0.004 * (f(k) % 3))
log = logging.getLogger("random effects"); log.setLevel("INFO"); log.propagate = False

def run(loop, how):
    "Give all that the cell has printed, logged and left."
    shutil.rmtree("d", ignore_errors=True); os.mkdir("d")
    for name in ["shared", *(f"old{k}" for k in range(7))]: put(name, name)
    globals().update(out=[], total=0, step=0, a=0, b=[0], k=None, caught=None)
    printed, log.handlers = io.StringIO(), [logging.StreamHandler(logged := io.StringIO())]
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(io.StringIO()):
        exec(loop, globals()) if how is None else get_ipython().run_cell_magic("gpu_map", how, loop)
    files = {p.as_posix(): p.is_file() and p.read_text() for p in pathlib.Path("d").rglob("*")}
    return printed.getvalue(), logged.getvalue(), files, out, total, step, caught
"""
# Holds a process up around the system calls of the code for files, as a busy machine does now and then.
JITTER = """
def _add_jitter():
    import random, re, sys, time
    from nbgpu._files.accesses import Observer
    draw, of_files = random.SystemRandom().random, re.compile(r"nbgpu.*(files|file_turn)").search
    def pause(frame, event, function):
        is_system_call = event.startswith("c_") and getattr(function, "__module__", "") in ("posix", "io")
        if is_system_call and of_files(frame.f_code.co_filename) and draw() < 0.02:
            time.sleep(0.012 * draw() ** 2)
    begin = Observer.begin
    Observer.begin = lambda *arguments: sys.setprofile(pause) or begin(*arguments)
_add_jitter(); del _add_jitter
"""
LOOP = """try:
  for k in range(6):
    a = f(k); b = [f(a)]
{}
except (OSError, ValueError) as error:
  caught = type(error).__name__, k, a, b
"""
# In these, `{n}` is a number, `{file}` a file's name, and `{test}` a condition.
STATEMENTS = [
    "lag(k)",
    "print({n})",
    "print({n}, end=' ')",
    "log.info('at %s', {n})",
    "a = f({n})",
    "b = [f({n})]",
    "total += f({n})",
    "step += 1",
    "step += 1; a = f(step)",
    "out.append(f({n}))",
    "put({file}, {n})",
    "put({file}, {n}, 'a')",
    "put('log', {n}, 'a')",
    "name = {file}; put(name, {n}); put(name, {n}, 'a')",
    "out.append(sorted(glob.glob('d/' + {file} + '*')))",
    "a = size({file})",
    "out.append(size({file}))",
    "out.append(len(open('d/' + {file}).read()))",
    "out.append(sorted(os.listdir('d')))",
    "out.append(size({file} + '' * len(out)))",
    "out.append(os.path.isdir('d/sub'))",
    "move({file}, {file})",
    "put(f'new{{k}}.part', {n}); move(f'new{{k}}.part', {file})",
    "if os.path.exists('d/' + {file}): put({file}, 'seen')",
    "pathlib.Path('d', {file}).unlink(missing_ok=True)",
    "os.makedirs('d/sub/deep', exist_ok=True); put(f'sub/deep/{{k}}', {n})",
    "shutil.rmtree('d/sub', ignore_errors=True)",
    "if {test}: break",
    "if {test}: continue",
    "if {test}: raise ValueError",
]
PARTS = {
    "n": ["k", "k", "a", "b[0]", "total", "step", "len(out)"],
    "file": [
        "f'new{k}'",
        "f'new{k}'",
        "f'old{k}'",
        "f'old{k}'",
        "f'old{k + 1}'",
        "f'new{k - 1}'",
        "'shared'",
    ],
    "test": ["k == 3", "a == 9", "total > 15", "len(out) > 3"],
}


@st.composite
def loops(draw):
    class Parts(dict):
        def __missing__(self, name):
            return draw(st.sampled_from(PARTS[name]))

    templates = draw(st.lists(st.sampled_from(STATEMENTS), min_size=3, max_size=8))
    return LOOP.format(textwrap.indent("\n".join(each.format_map(Parts()) for each in templates), "    "))


@pytest.mark.timeout(600)
@few_and_many(40, 300)
def test_output_and_folder_are_the_plain_runs(notebook, examples):
    notebook.run(RUNS)
    if os.environ.get("NBGPU_TEST_JITTER"):
        for cell in ["%gpu_pool -n 4", JITTER, f"%%gpu_setup{JITTER}"]:
            notebook.run(cell)

    @seed(int(os.environ.get("NBGPU_TEST_SEED", 14)))
    @settings(max_examples=examples, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(loops())
    def check(loop):
        plain, mapped = notebook.value(f"run({loop!r}, None), run({loop!r}, '')")
        assert mapped == plain

    check()
