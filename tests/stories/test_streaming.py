"""`imap`."""


def test_an_endless_input_is_read_only_a_little_ahead(notebook):
    notebook.run("""
import itertools
source = itertools.count()
stream = nbgpu.imap(lambda i: i * i, source)
first = list(itertools.islice(stream, 1000))
""")
    assert notebook.value("first") == [i * i for i in range(1000)]
    assert notebook.value("next(source)") <= 1000 + 128


def test_a_paused_stream_holds_no_worker_and_closing_it_ends_it(notebook):
    notebook.run("stream = nbgpu.imap(abs, range(1000)); next(stream)")
    notebook.run("%%gpu_all -o r\nnbgpu.worker().index")
    assert notebook.value("list(r), next(stream), stream.close(), list(stream)") == ([0, 1], 1, None, [])


def test_it_keeps_no_result_that_it_has_yielded(notebook):
    notebook.run("""
import weakref
class Box: pass
stream = nbgpu.imap(lambda i: Box(), range(50))
boxes = [weakref.ref(next(stream)) for _ in range(20)]
""")
    notebook.run("nbgpu.map(abs, range(9))")
    assert notebook.value("sum(box() is not None for box in boxes)") == 0


def test_it_has_the_globals_as_they_were_at_the_call(notebook):
    notebook.run("weights = [1]; stream = nbgpu.imap(lambda i: weights[0] * i, range(3)); weights[0] = 5")
    assert notebook.value("list(stream)") == [0, 1, 2]


def test_items_bring_their_own_classes_and_globals(notebook):
    notebook.run("""
SCALE = [10]
class Point:
    def __init__(self, x): self.x = x
    def scaled(self): return self.x * SCALE[0]
r = list(nbgpu.imap(lambda p: (p.scaled(), p), (Point(x) for x in range(5))))
""")
    assert notebook.value("[(value, type(p) is Point) for value, p in r]") == [
        (10 * x, True) for x in range(5)
    ]


def test_the_values_before_a_failure_come_first(notebook):
    cell = notebook.fail(
        "seen = []\nfor value in nbgpu.imap(lambda i: 1 // (i - 200), range(900)): seen.append(value)"
    )
    assert (cell.error, notebook.value("len(seen)")) == ("ZeroDivisionError", 200)
    notebook.run("r = list(nbgpu.imap(lambda i: 1 // i, range(2), keep_going=True))")
    assert notebook.value("type(r[0]) is nbgpu.Missing, r[1]") == (True, 1)


def test_an_error_of_the_input_comes_after_its_items(notebook):
    notebook.run("def source():\n    yield from range(3)\n    raise KeyError('dry')")
    cell = notebook.fail("seen = []\nfor value in nbgpu.imap(abs, source()): seen.append(value)")
    assert (cell.error, notebook.value("seen")) == ("KeyError", [0, 1, 2])


def test_unordered_values_do_not_wait_for_a_slow_item(notebook):
    notebook.run("""
import time
def work(i):
    while i == 0 and not os.path.exists("go"): time.sleep(0.01)
    return i
stream = nbgpu.imap(work, range(9), ordered=False)
early = [next(stream) for _ in range(8)]
open("go", "w").close()
""")
    assert notebook.value("sorted(early), list(stream)") == (list(range(1, 9)), [0])


def test_an_interrupt_ends_the_stream(notebook):
    cell = notebook.start(
        "import time\nlist(nbgpu.imap(lambda i: print('here') or time.sleep(600), range(9)))"
    )
    notebook.wait_for(lambda: "here" in cell.stdout)
    notebook.interrupt()
    assert notebook.finish(cell).error == "KeyboardInterrupt"
    assert notebook.value("list(nbgpu.map(abs, [-1, -2]))") == [1, 2]


def test_an_error_of_the_input_is_raised_even_if_it_is_false(notebook):
    notebook.run("""
class Problems(Exception):
    def __len__(self): return 0
def source():
    yield -1
    raise Problems
seen = []
try:
    seen.extend(nbgpu.imap(abs, source()))
except Problems:
    seen.append("raised")
""")
    assert notebook.value("seen") == [1, "raised"]
