"""A loop that ends early leaves as much in what its items come from as the plain loop does."""

import pytest

from tests.stories.whole_loops import ends_as_plainly, falls_back, refusal

TOOLS = "import functools, io, itertools, queue, types\nout = []\ndef numbers():\n  yield from range(12)\n"
QUEUE = "q = queue.{}()\nfor _n in range(12): q.put(_n)"
READER = """
class Reader:
  def __init__(self): self.at = 0
  def rows(self):
    while self.at < 12:
      self.at += 1
      yield self.at - 1
reader = Reader()"""

# The cell before, the items, what is left of them, and the name that the line is to have.
OUTLIVING = {
    "a queue's method": (QUEUE.format("SimpleQueue"), "iter(q.get, 11)", "q.qsize()", "q"),
    "a queue in an expression": (QUEUE.format("Queue"), "(q.get() for _ in range(9))", "q.qsize()", "q"),
    "a file": (
        "text = io.StringIO('0\\n1\\n2\\n3\\n4')",
        "map(int, iter(text.readline, ''))",
        "text.read()",
        "text",
    ),
    "an attribute": ("job = types.SimpleNamespace(rest=numbers())", "job.rest", "list(job.rest)", "job"),
    "a dict": ("parts = {'a': iter(range(12))}", "zip(parts['a'], 'abcdefg')", "list(parts['a'])", "parts"),
    "a closure": (
        "def giver():\n  rest = numbers()\n  return lambda: rest\ngive = giver()",
        "itertools.islice(give(), 9)",
        "list(give())",
        "give",
    ),
    "a global of a generator": (
        "rest = numbers()\ndef some():\n  for n in rest: yield n",
        "some()",
        "list(rest)",
        "rest",
    ),
    "a list that is emptied": (
        "todo = list(range(12))\ndef jobs():\n  while todo: yield todo.pop(0)",
        "jobs()",
        "todo",
        "todo",
    ),
    "a position in an object": (READER, "reader.rows()", "reader.at", "reader"),
    "a descriptor": (
        "pipe, _end = os.pipe()\nos.write(_end, bytes(range(12)))",
        "map(ord, iter(functools.partial(os.read, pipe, 1), b'\\x0b'))",
        "os.read(pipe, 99), os.close(pipe), os.close(_end)",
        "iter",
    ),
}


@pytest.mark.parametrize("name", OUTLIVING)
def test_a_break_takes_no_more_from_what_outlives_the_loop(notebook, name):
    before, items, left, variable = OUTLIVING[name]
    loop = f"for n in {items}:\n  out.append(f(len(str(n))))\n  if len(out) == 2: break"
    assert f"`{variable}`" in falls_back(notebook, TOOLS + before, loop, f"({left})")


def test_a_loop_that_adds_to_its_own_queue_does_not_wait_for_itself(notebook):
    loop = "for n in iter(q.get, 26):\n  out.append(n)\n  q.put(f(n))"
    assert "`q`" in falls_back(notebook, TOOLS + "q = queue.SimpleQueue()\nq.put(1)", loop, "q.qsize()")


def test_a_generator_in_the_users_module_outlives_the_loop(notebook, write):
    write("feed", "rest = iter(range(12))\ndef rows():\n    yield from rest")
    loop = "for n in feed.rows():\n  if f(n) > 1: break"
    assert "`feed" in refusal(notebook, "import feed", loop)


LOADER = "loader = torch.utils.data.DataLoader({})"
WITH_A_FILE = """
class Rows:
  def __init__(self): self.file = io.BytesIO(bytes(range(12)))
  def __len__(self): return 12
  def __getitem__(self, at): return self.file.seek(at), self.file.read(1)[0]
"""
OWN = {
    "a product": ("", "itertools.product(range(3), 'abc')"),
    "a generator": ("", "enumerate(numbers())"),
    "one that logs": ("def told():\n  for n in range(9): print(n, file=sys.stderr); yield n", "told()"),
    "a file of its own": ("open('rows', 'w').write('a\\nb\\nc\\nd')", "iter(open('rows').readline, '')"),
    "the advice": ("rest = numbers()", "list(rest)"),
    "a loader": (LOADER.format("X, shuffle=False"), "enumerate(loader)"),
    "a data set with a file": (WITH_A_FILE + LOADER.format("Rows()"), "loader"),
}


@pytest.mark.parametrize("name", OWN)
def test_a_break_leaves_a_loop_over_its_own_iterator_in_the_workers(notebook, name):
    before, items = OWN[name]
    loop = f"for n in {items}:\n  here()\n  out.append(f(len(str(n))))\n  if len(out) == 2: break"
    assert "nbgpu:" not in ends_as_plainly(notebook, TOOLS + before, loop).text
    assert notebook.value("passes_at_home()") == 0


@pytest.mark.libraries
@pytest.mark.parametrize(
    ("before", "items"),
    [
        ("from sklearn.model_selection import KFold\nkf = KFold(4)", "enumerate(kf.split(X))"),
        (LOADER.format("X, num_workers=1, persistent_workers=True") + "\nlist(loader);", "loader"),
    ],
)
def test_a_librarys_items_begin_anew_and_so_stay_in_the_workers(notebook, before, items):
    loop = f"for n in {items}:\n  here()\n  out.append(f(len(n)))\n  if len(out) == 2: break"
    assert "nbgpu:" not in ends_as_plainly(notebook, TOOLS + before, loop).text
    assert notebook.value("passes_at_home()") == 0


def test_a_loop_without_a_break_uses_up_an_iterator_in_the_workers(notebook):
    loop = "for n in itertools.islice(rest, 5):\n  here()\n  out.append(f(n))"
    assert "nbgpu:" not in ends_as_plainly(notebook, TOOLS + "rest = numbers()", loop, "list(rest)").text
    assert notebook.value("passes_at_home()") == 0


@pytest.mark.parametrize("ending", ["if n == 1: break", "1 / f(n) / (n - 1)"])
def test_the_loops_own_generator_ends_with_the_loop(notebook, marks, ending):
    notebook.run(
        "def rows():\n  try: yield from range(9999)\n  finally: mark('ended')\ndef f(n): return n + 1"
    )
    cell = notebook.attempt(f"%%gpu_map\nfor n in rows():\n  f(n)\n  {ending}")
    assert cell.error == (None if "break" in ending else "ZeroDivisionError")
    assert "in the notebook" not in cell.text and marks.count("ended") == 1
