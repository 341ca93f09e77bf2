"""A whole loop's passes find the user's modules just as the notebook has them, and no change goes unseen."""

import pytest

pytestmark = pytest.mark.local

LOOP = "out = []\nfor j in range(6):\n    out.append({})"

# Each has a function `f`, whose value depends on the calls before it.
CHANGERS = {
    "a table of names": """
ids = {}
def f(j):
    if j not in ids:
        ids[j] = "id" + str(sum(1 for _ in ids))
    return ids[j]
""",
    "a value made on first use": """
_first = None
def f(j):
    global _first
    if _first is None:
        _first = [j]
    return _first[0]
""",
    "an attribute made on first use": """
import functools
class Holder:
    @functools.cached_property
    def seen(self): return []
holder = Holder()
def f(j):
    holder.seen.append(j)
    return len(holder.seen)
""",
    "an element of a long list": """
counts = [0] * 20_000
def bump(table): table[7] += 1
def f(j):
    bump(counts)
    return counts[7]
""",
    "a large array": """
import numpy as np
sums = np.zeros(17_000_000, "int8")
def f(j):
    np.add.at(sums, 5, 1)
    return int(sums[5])
""",
    "a queue": """
import collections
ring = collections.deque("abc")
def f(j):
    ring.rotate()
    return ring[0]
""",
    "a table that the environment names": """
import os
seen = {"in": os.environ.get("HOME"), "n": 0}
def bump(table): table["n"] += 1
def f(j):
    bump(seen)
    return seen["n"]
""",
    "a count beside an open file": """
import tempfile
log, count = tempfile.TemporaryFile(), 0
def f(j):
    global count
    count += 1
    return count, log.closed
""",
    "a class with a library's metaclass": """
import typing
class Sized(typing.Protocol): ...
class Box(Sized):
    made = 0
def f(j):
    Box.made += 1
    return Box.made
""",
    "a default argument": """
def f(j, seen=[]):
    seen.append(j)
    return len(seen)
""",
    "a closure": """
def counter():
    count = 0
    def step(j):
        nonlocal count
        count += 1
        return count
    return step
f = counter()
""",
    "a decorator's closure": """
import functools
def counted(function):
    count = 0
    @functools.wraps(function)
    def wrapper(j):
        nonlocal count
        count += 1
        return function(count)
    return wrapper
@counted
def f(j): return j
""",
    "a decorator's instance": """
import functools
class Counted:
    def __init__(self, function):
        functools.update_wrapper(self, function)
        self.count = 0
    def __call__(self, j):
        self.count += 1
        return self.__wrapped__(self.count)
@Counted
def g(j): return j
def f(j): return g(j)
""",
    "a function's attribute": """
def f(j):
    f.calls = getattr(f, "calls", 0) + 1
    return f.calls
""",
    "a table under a computed name": """
import sys
TABLE_7 = [0] * 1000
def f(j):
    table = getattr(sys.modules[__name__], f"TABLE_{3 + len('abcd')}")
    table[0] += 1
    return table[0]
""",
}


def refusal_of(notebook, work):
    """The message of a loop that must not run in the workers."""
    return notebook.fail(f"%%gpu_map --strict\n{LOOP.format(work)}").message


def values_of(notebook, work):
    """The values of a loop that runs in the workers, with nothing to warn of."""
    cell = notebook.run(f"%%gpu_map --strict\n{LOOP.format(work)}")
    assert "Warning" not in cell.stderr, cell.stderr
    return notebook.value("out")


@pytest.mark.parametrize("kind", CHANGERS)
def test_a_change_is_seen_and_undone(notebook, write, kind):
    write("changer", CHANGERS[kind])
    notebook.run("from changer import f")
    assert "a pass changes `" in refusal_of(notebook, "f(j)")
    notebook.run("%%gpu_map --keep-going -o after\nfor j in [9, 9]:\n    raise ValueError(f(j))")
    assert (
        notebook.value("[error.args[0] for error in after.errors.values()]") == [notebook.value("f(9)")] * 2
    )


@pytest.mark.parametrize("kind", CHANGERS)
def test_a_pass_starts_from_the_notebooks_state(notebook, write, kind):
    write("changer", CHANGERS[kind])
    notebook.run("import changer\nfor j in (7, 8): changer.f(j)")
    cell = notebook.fail("%%gpu_map\nfor j in range(1):\n    raise ValueError(changer.f(j))")
    assert str(notebook.value("changer.f(0)")) == cell.message.splitlines()[0]


LAZY = """
import os
_model = None
def model():
    global _model
    if _model is None:
        _model = {"by": os.getpid()}
    return _model["by"]
"""


def test_what_the_notebook_has_loaded_is_sent_and_what_a_worker_has_is_not_used(notebook, write):
    write("lazy", LAZY)
    notebook.run("import lazy")
    notebook.run("%%gpu_map j in range(8) -o r\nlazy.model()")
    assert "`lazy._model`" in refusal_of(notebook, "lazy.model()")
    loaded = notebook.value("lazy.model()")
    assert values_of(notebook, "lazy.model()") == [loaded] * 6


def test_what_the_import_takes_from_its_process_is_the_notebooks(notebook, write):
    write("ranked", "import os\nPID = os.getpid()\nLOGS = [f'logs/{PID}']\ndef own(): return PID, LOGS[0]")
    notebook.run("import ranked")
    assert values_of(notebook, "ranked.own()") == [notebook.value("ranked.own()")] * 6


UNSENDABLE = """
import sqlite3, threading
LOCK, _db, _is_ready = threading.Lock(), None, False
guarded = [threading.Lock(), *range(1000)]
numbers = (n for n in range(99))
def read(j):
    with LOCK, guarded[0]:
        return guarded[j + 1]
def draw(): return next(numbers)
def query():
    global _db, _is_ready
    if not _is_ready:
        _db, _is_ready = sqlite3.connect(":memory:", check_same_thread=False), True
    return _db.execute("select 7").fetchone()[0]
"""


@pytest.fixture
def unsendable(notebook, write):
    write("unsendable", UNSENDABLE)
    notebook.run("import unsendable")


def test_what_cannot_travel_is_the_workers_own(notebook, unsendable):
    assert values_of(notebook, "unsendable.read(j)") == list(range(6))


@pytest.mark.parametrize("work", ["(lambda table: table.pop())(unsendable.guarded)", "unsendable.draw()"])
def test_a_change_to_the_workers_own_is_seen(notebook, unsendable, work):
    assert "a pass changes `unsendable." in refusal_of(notebook, work)


def test_what_the_notebook_has_made_and_cannot_travel_needs_a_setup(notebook, unsendable, forget):
    notebook.run("unsendable.query()")
    assert "`unsendable._db` cannot be sent" in refusal_of(notebook, "unsendable.query()")
    notebook.run("%%gpu_setup\nunsendable.query()")
    assert values_of(notebook, "unsendable.query()") == [7] * 6
