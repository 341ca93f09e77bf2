"""A bar around a loop's items counts finished passes, and closes as it does in the plain loop."""

import re

import pytest

from tests.stories.libraries import needs

pytestmark = needs("tqdm")

# The bars' options lie in a module, since a nested loop whose heading names a file is not part of a grid.
# The bookkeeping notes how much the bars have drawn by then, which shows the order of the two.
BEFORE = """
import io, tqdm as package
from tqdm import tqdm, trange
events, out, state = [], [], [0]
screen = io.StringIO()
sys.shown = dict(file=screen, mininterval=0, miniters=1, bar_format="{desc} {n}/{total}{postfix}")
def f(x): return x, os.getpid()
def numbers(n): yield from range(n)
def drifts(x):
    state[0] += x > 1
    return f(state[0])
"""
STEP = "events.append((f(x)[0], screen.tell()))"
LOOPS = {
    "a generator": f"for x in tqdm(numbers(5), total=5, **sys.shown):\n  {STEP}",
    "trange": f"for x in trange(5, **sys.shown):\n  {STEP}",
    "in enumerate": f"for i, x in enumerate(tqdm('abcd', **sys.shown)):\n  {STEP}",
    "around enumerate": f"for i, x in package.tqdm(enumerate('abcd'), **sys.shown):\n  {STEP}",
    "first in zip": f"for x, y in zip(tqdm('abcd', **sys.shown), range(9)):\n  {STEP}",
    "last in zip": f"for y, x in zip(range(3), tqdm('abcd', **sys.shown)):\n  {STEP}",
    "filtered": f"for x in (n for n in trange(7, **sys.shown) if n % 3):\n  {STEP}",
    "empty": f"for x in tqdm([], **sys.shown):\n  {STEP}",
    "a list that is written to": "xs = [0, 1, 2]\nfor i, x in enumerate(tqdm(xs, **sys.shown)):\n"
    f"  xs[i] = f(x + 1)[0]\n  {STEP}",
    "break": f"for x in trange(9, **sys.shown):\n  {STEP}\n  if x == 3: break",
    "an error in the work": f"for x in trange(9, **sys.shown):\n  y = f(1 / (3 - x))\n  {STEP}",
    "an error in the items": f"for x in tqdm((1 / (3 - n) for n in range(9)), **sys.shown):\n  {STEP}",
    "a variable": "bar = trange(5, **sys.shown)\nfor x in bar:\n  y = f(x)[0]\n  bar.set_postfix(y=y)\n"
    "  events.append(bar.n)",
    "with": f"with tqdm(enumerate('abcd'), **sys.shown) as bar:\n"
    f"  for i, x in bar:\n    {STEP}\n    if i == 2: break",
    "a grid": "for y in tqdm('ab', desc='outer', **sys.shown):\n"
    "  for x in trange(3, desc=y, leave=False, **sys.shown):\n"
    f"    {STEP}",
    "an error in a grid": "for y in trange(3, **sys.shown):\n"
    "  for x in package.tqdm(range(2), **sys.shown):\n"
    "    events.append(f(1 / (y + x - 2))[0])",
}
IN_THE_NOTEBOOK = {
    "from the start": "y = 0\nfor x in trange(9, **sys.shown):\n"
    "  y = f(y)[0]\n  events.append(y)\n  if x == 3: break",
    "midway": "for x in trange(7, **sys.shown):\n  events.append(drifts(x)[0])",
    "a list that grows": "xs = [0, 1]\nfor x in tqdm(xs, **sys.shown):\n  y = f(x)[0]\n"
    "  if len(xs) < 5: xs.append(y)",
    "without work": "for x in trange(3, **sys.shown):\n  events.append(x)",
}


@pytest.fixture(autouse=True)
def without_options_afterwards(notebook):
    yield
    notebook.run("del sys.shown")


def run_both(notebook, loop):
    """Compare what the bars have drawn, and give the mapped cell."""
    seen = []
    for magic in ("", "%%gpu_map\n"):
        notebook.run(BEFORE)
        cell = notebook.attempt(magic + loop)
        seen.append((cell.error, notebook.value("events, screen.getvalue(), len(tqdm._instances)")))
    assert seen[1] == seen[0]
    return cell


@pytest.mark.parametrize("name", LOOPS)
def test_a_bar_draws_what_it_does_in_the_plain_loop(notebook, name):
    assert "in the notebook" not in run_both(notebook, LOOPS[name]).text


@pytest.mark.parametrize("name", IN_THE_NOTEBOOK)
def test_a_bar_goes_on_where_the_loop_runs_in_the_notebook(notebook, name):
    assert "runs in the notebook" in run_both(notebook, IN_THE_NOTEBOOK[name]).text


@needs("ipywidgets")
@pytest.mark.parametrize(("ending", "state"), [("pass", (5, "success")), ("if x == 2: break", (2, "danger"))])
@pytest.mark.parametrize("module", ["tqdm.auto", "tqdm.notebook"])
def test_a_widget_ends_with_the_plain_loops_count_and_colour(notebook, module, ending, state):
    notebook.run(f"{BEFORE}\nfrom {module} import tqdm")
    notebook.run(f"%%gpu_map\nbar = tqdm(numbers(5), total=5)\nfor x in bar:\n  out.append(f(x))\n  {ending}")
    assert notebook.value("bar.n, bar.container.children[1].bar_style") == state
    assert notebook.value("os.getpid() not in dict(out).values()")


def test_the_panel_knows_the_total_of_a_bar(notebook, marks):
    notebook.run(BEFORE)
    cell = notebook.start(
        "%%gpu_map\nfor i, x in enumerate(tqdm(numbers(50), total=50, **sys.shown)):\n  until('go')\n"
        "  if x == 40: break"
    )
    notebook.wait_for(lambda: any(each["text/plain"] for each in cell.displays))
    panel = cell.displays[-1]["text/plain"]
    marks.set("go")
    assert notebook.finish(cell).error is None and re.search(r"\b0 ?(/|of) ?50\b", panel)


@pytest.mark.parametrize("items", ["range(6)", "rest"])
def test_a_resumed_loop_has_a_bar_of_its_own_that_ends_full(notebook, marks, items):
    loop = (
        f"for x in tqdm({items}, total=6, **sys.shown):\n  out.append(f(1 / (x - 3 + count('mended') * 9)))"
    )
    notebook.run(f"{BEFORE}\nrest = numbers(6)")
    notebook.fail(f"%%gpu_map\n{loop}")
    assert notebook.value("screen.getvalue().split()[-1], screen.seek(0), screen.truncate()") == ("3/6", 0, 0)
    marks.set("mended")
    notebook.run(f"%%gpu_map --resume\n{loop}")
    counts = notebook.value("list(dict.fromkeys(screen.getvalue().split()))")
    assert counts == [f"{n}/6" for n in range(7)] and notebook.value("len(out), len(tqdm._instances)") == (
        6,
        0,
    )
