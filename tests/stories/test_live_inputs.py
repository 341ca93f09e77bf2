"""Generators and loaders as the input of a map: read as a `for` loop reads them."""

import sys

import pytest

REUSED_BUFFER = """
import numpy as np
def batches(size=3):
    buffer = np.zeros(size)
    for i in range(6):
        buffer[:] = i
        yield buffer
"""
FIRST_ELEMENTS = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0]


def test_work_begins_and_shows_its_output_before_the_loader_has_ended(notebook, marks):
    notebook.run("def loader():\n    yield 1\n    until('seen')\n    yield 2")
    cell = notebook.start("%%gpu_map i in loader() -o r\nprint('working on', i)\ni")
    notebook.wait_for(lambda: "working on 1" in cell.stdout)
    marks.set("seen")
    assert (notebook.finish(cell).error, notebook.value("list(r)")) == (None, [1, 2])


def test_reading_stays_a_little_ahead_of_the_work(notebook, marks):
    notebook.run("""
ahead = []
def loader():
    for i in range(30):
        ahead.append(i - count("done"))
        yield i
r = nbgpu.map(lambda i: time.sleep(0.01) or mark("done"), loader())
""")
    assert notebook.value("len(r), max(ahead) <= 4") == (30, True)


def test_the_panel_has_the_length_of_a_loader(notebook, marks):
    notebook.run("""
class Loader:
    def __len__(self): return 50
    def __iter__(self): yield from range(50)
""")
    cell = notebook.start("%%gpu_map i in Loader() -o r\nuntil('seen')")
    notebook.wait_for(lambda: cell.displays)
    marks.set("seen")
    assert "of 50 items" in notebook.finish(cell).displays[0]["text/plain"]


@pytest.mark.parametrize("size", [3, 300_000])
@pytest.mark.parametrize(
    "call",
    [
        "nbgpu.map(first, batches(size))",
        "nbgpu.map(lambda i, b: first(b), range(9), batches(size))",
        "nbgpu.map(first, batches(size), background=True).result()",
        "nbgpu.map(first, batches(size), checkpoint=f'reused{size}')",
        "nbgpu.default_pool().starmap(lambda i, b: first(b), enumerate(batches(size)))",
        "nbgpu.imap(first, batches(size))",
        "nbgpu.map(lambda _: nbgpu.map(first, batches(size)), [0])[0]",
    ],
)
def test_a_reused_buffer_is_taken_as_it_is_when_yielded(notebook, call, size):
    notebook.run(REUSED_BUFFER + f"size = {size}\ndef first(batch): return float(batch[0])")
    assert notebook.value(f"list({call})") == FIRST_ELEMENTS


def test_the_groups_of_groupby_are_whole(notebook):
    notebook.run("import itertools\nletters = (letter for letter in 'aaabbc')")
    notebook.run("%%gpu_map i, (key, group) in enumerate(itertools.groupby(letters)) -o r\n''.join(group)")
    assert notebook.value("list(r)") == ["aaa", "bb", "c"]


@pytest.mark.parametrize("size", [3, 300_000])
def test_after_a_failure_every_item_has_a_slot_and_is_as_it_was_yielded(notebook, size):
    notebook.run(REUSED_BUFFER)
    cell = notebook.fail(f"%%gpu_map b in batches({size}) -o r\nassert b[0] != 0\nfloat(b[0])")
    assert (cell.error, notebook.value("len(r), list(r.errors)")) == ("AssertionError", (6, [0]))
    assert notebook.value("[float(b[0]) for b in r.to_frame()['item']]") == FIRST_ELEMENTS
    assert notebook.value("list(r.retry(lambda b: float(b[0])))") == FIRST_ELEMENTS
    notebook.run(f"%%gpu_map b in batches({size}) -o r --resume\n1 / 0")
    assert notebook.value("list(r)") == FIRST_ELEMENTS


def test_closures_are_retried_with_the_values_that_they_had(notebook):
    notebook.run("""
def adders():
    for k in range(3):
        yield lambda x: x + k
r = nbgpu.map(lambda add: 1 / 0, adders(), keep_going=True)
""")
    assert notebook.value("list(r.retry(lambda add: add(10)))") == [10, 11, 12]


def test_unchanged_items_stay_the_very_objects(notebook):
    notebook.run("""
import numpy as np
class Model:
    def __init__(self, size): self.weights = np.ones(size)
models = [Model(3), Model(100_000)]
r = nbgpu.map(lambda model: len(model.weights), (model for model in models))
""")
    assert notebook.value("[a is b for a, b in zip(r.to_frame()['item'], models)]") == [True, True]


def test_an_input_that_raises_keeps_the_results_before_it(notebook):
    notebook.run("def source():\n    yield from range(3)\n    raise KeyError('dry')")
    cell = notebook.fail("%%gpu_map i in source() -o r\n-i")
    assert (cell.error, notebook.value("list(r)")) == ("KeyError", [0, -1, -2])
    assert "nbgpu/_" not in cell.traceback
    assert "cut short after 3 items" in notebook.run("r.retry()").stderr


def test_an_interrupt_while_reading_keeps_what_has_finished(notebook, marks):
    notebook.run("""
def source():
    yield 7
    while not nbgpu.last().completed: time.sleep(0.005)
    mark("blocked")
    time.sleep(600)
""")
    cell = notebook.start("%%gpu_map i in source() -o r\ni")
    marks.wait("blocked")
    notebook.interrupt()
    assert (notebook.finish(cell).error, notebook.value("list(r)")) == ("KeyboardInterrupt", [7])


def test_after_an_interrupt_of_the_work_a_retry_reads_on(notebook, marks):
    notebook.run("""
def source():
    for i in range(20):
        yield i
""")
    cell = notebook.start("%%gpu_map i in source() -o r\nmark('began'); until('go')\ni")
    notebook.wait_for(lambda: cell.displays)
    notebook.interrupt()
    assert notebook.finish(cell).error == "KeyboardInterrupt"
    marks.set("go")
    assert notebook.value("list(r.retry())") == list(range(20))


@pytest.mark.parametrize(("call", "seen"), [("nbgpu.map", [0, 1, 2]), ("nbgpu.imap", [0, 0, 0])])
def test_an_item_is_one_with_a_captured_object_until_the_input_changes_that(notebook, call, seen):
    notebook.run("""
state, table = {"step": 0}, [[1], [2]]
def steps():
    for step in range(3):
        state["step"] = step
        yield state, table[1]
def look(item): return item[0]["step"], state["step"], item[1] is table[1]
""")
    assert notebook.value(f"list({call}(look, steps()))") == [(j, seen[j], True) for j in range(3)]


@pytest.mark.parametrize(
    ("size", "later"), [(4, [(6, [0, 6, 0]), (1, [0, 5, 1])]), (200_000, [(6, [0, 0, 0]), (1, [0, 0, 1])])]
)
def test_a_view_of_a_captured_array_still_is_one_until_the_input_changes_it(notebook, size, later):
    notebook.run(f"""
import numpy as np
X = np.zeros((3, {size}))
def rows():
    yield X[0, ::-2]
    X[1] = 5
    yield X[1]
    yield X[2]
""")
    notebook.run("%%gpu_map row in rows() -o r\nrow += 1\nfloat(row[0]), X[:, -1].tolist()")
    assert notebook.value("list(r)") == [(1, [1, 0, 0]), *later]


@pytest.mark.parametrize(
    ("change", "look"),
    [
        ("cfg['lr'] = step", "cfg['lr'], holder[0] is cfg"),
        ("cfg['lr'] = step % 2", "helper()"),
        ("lr = step", "lr"),
        ("new = [step]", "new"),
        ("Settings.lr = step", "Settings().lr"),
        ("small[step] = 1", "small.tolist()"),
    ],
)
def test_the_body_sees_what_the_input_has_done_to_a_variable(notebook, change, look):
    setup = f"""
import copy, numpy
cfg, lr, small = {{"lr": 0}}, 0, numpy.zeros(4)
holder, _ = [cfg], globals().pop("new", None)
class Settings: lr = 0
def helper(): return cfg["lr"]
def steps():
    global lr, new
    for step in range(4):
        {change}
        yield step"""
    notebook.run(f"{setup}\nplain = [copy.deepcopy(({look})) for step in steps()]\n{setup}")
    cell = notebook.run(f"%%gpu_map step in steps() -o r\n{look}")
    assert notebook.value("list(r)") == notebook.value("plain") and "Warning" not in cell.text


@pytest.mark.parametrize(
    ("name", "call"),
    [("big", "nbgpu.map(lambda _: big[0], steps(big))"), ("look", "nbgpu.map(*closed())")],
)
def test_a_change_that_the_items_have_not_seen_is_named(notebook, name, call):
    notebook.run("""
import numpy
big = numpy.zeros(1 << 18)
def steps(state):
    for state[0] in range(3):
        yield 0
def closed():
    state = [0]
    def look(_): return state[0]
    return look, steps(state)""")
    assert f"The input changed `{name}` while" in notebook.run(f"r = {call}").text


def test_the_body_reads_the_earlier_value_of_the_name_that_takes_the_results(notebook):
    notebook.run("r = [5, 6]")
    notebook.run("%%gpu_map j in (j for j in range(2)) -o r\nr[j] + 1")
    assert notebook.value("list(r)") == [6, 7]


def test_a_retry_says_that_it_lacks_what_the_input_had_set(notebook):
    notebook.run("cfg = {}\nsteps = (cfg.update(lr=lr) for lr in range(3))")
    notebook.run("%%gpu_map _ in steps -o r --keep-going\n1 / cfg['lr']")
    assert "The input changed `cfg` from item to item" in notebook.run("r.retry()").text


@pytest.mark.parametrize(
    "chunks", ["(chain([first], islice(it, 2)) for first in it)", "(islice(it, 3) for _ in range(3))"]
)
@pytest.mark.parametrize("options", ["", ", background=True"])
@pytest.mark.skipif(sys.version_info >= (3, 14), reason="no iterator of itertools can be pickled there")
def test_lazy_chunks_of_one_iterator_are_refused(notebook, chunks, options):
    notebook.run("from itertools import chain, islice\nit, rows = iter(range(9)), [1, 2]")
    cell = notebook.fail(f"nbgpu.map(list, {chunks}{options})")
    assert cell.error == "OptionError" and "yield list(chunk)" in cell.message
    assert notebook.value("list(nbgpu.map(sum, (chain([j], islice(rows, 2)) for j in range(3))))") == [
        3,
        4,
        5,
    ]


def test_an_items_error_does_not_wait_for_an_input_without_end(notebook):
    notebook.run("import itertools, time\nendless = (time.sleep(0.01) or i for i in itertools.count())")
    assert notebook.fail("%%gpu_map i in endless -o r\n1 / (i - 20)").error == "ZeroDivisionError"
    assert notebook.value("list(r.errors), bool(r.completed)") == ([20], True)


def test_a_captured_item_that_changes_later_is_remembered_as_it_was(notebook):
    notebook.run("""
state = {"step": 0}
def steps():
    for state["step"] in range(3):
        yield state
r = nbgpu.map(lambda item: len(state), steps())
""")
    assert notebook.value("list(r.to_frame()['item'])") == [{"step": 0}, {"step": 1}, {"step": 2}]


def test_a_captured_object_in_every_item_is_not_sent_with_each(notebook):
    notebook.run("""
class Data:
    def __reduce__(self):
        open("pickled", "a").write("x")
        return Data, ()
X = Data()
r = nbgpu.map(lambda pair: pair[0] is X, ((X, j) for j in range(40)))
""")
    assert notebook.value("list(r)") == [True] * 40
    assert len((notebook.folder / "pickled").read_text()) < 10


def test_the_input_draws_the_numbers_that_a_plain_loop_would(notebook):
    notebook.run("""
import random
def draws(): return (random.random() for _ in range(9))
random.seed(1); plain = list(draws())
random.seed(1); mapped = nbgpu.map(float, draws())
first, second = (nbgpu.map(lambda _: random.random(), (i for i in [0]))[0] for _ in range(2))
""")
    assert notebook.value("list(mapped) == plain, first != second") == (True, True)


def test_an_items_own_code_has_its_source_in_a_traceback_and_finds_names_in_data(notebook):
    notebook.run("def broken():\n    return 'this very line' / 0")
    assert "this very line" in notebook.fail("nbgpu.map(lambda f: f(), (f for f in [broken]))").traceback
    notebook.run("alpha, beta = [1], [2]")
    notebook.run("%%gpu_map name in (name for name in ['alpha', 'beta']) -o r\nglobals()[name]")
    assert notebook.value("list(r)") == [[1], [2]]


@pytest.mark.parametrize(
    "items",
    [
        "range(10**10)",
        "range(10**30)",
        "enumerate(itertools.count())",
        "itertools.product(range(999), repeat=4)",
    ],
)
def test_a_length_that_cannot_fit_is_refused(notebook, items):
    notebook.run("import itertools")
    cell = notebook.fail(f"nbgpu.map(str, {items})")
    assert cell.error == "OptionError" and "nbgpu.imap" in cell.message
    assert notebook.value(f"len(nbgpu.map(lambda a, b: 0, {items}, 'ab'))") == 2


def test_imap_yields_while_its_input_waits_for_the_result(notebook):
    notebook.run("""
import queue
todo, seen = queue.Queue(), []
todo.put(0)
for value in nbgpu.imap(abs, iter(todo.get, None)):
    seen.append(value)
    todo.put(value + 1 if value < 4 else None)
""")
    assert notebook.value("seen") == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("call", ["nbgpu.map", "nbgpu.imap"])
@pytest.mark.parametrize("rows", ["db.execute(query)", "(row for row in db.execute(query))", "fetch()"])
def test_a_sqlite_cursor_is_read_in_its_own_thread(notebook, call, rows):
    notebook.run("""
import sqlite3
db, query = sqlite3.connect(":memory:"), "values (1), (2), (3)"
def fetch(): yield from db.execute(query)
""")
    assert notebook.value(f"list({call}(sum, {rows}))") == [1, 2, 3]


@pytest.mark.parametrize("call", ["nbgpu.map", "nbgpu.imap"])
def test_the_input_has_the_callers_grad_mode_and_cell(notebook, call):
    pytest.importorskip("torch")
    cell = notebook.run(f"""
import torch
def modes():
    for _ in range(2):
        print("reading")
        yield torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
with torch.no_grad(), torch.autocast("cpu"):
    r = list({call}(tuple, modes()))
""")
    assert (notebook.value("r"), cell.stdout.count("reading")) == ([(False, True)] * 2, 2)


@pytest.mark.gpu
def test_an_input_that_changes_gpu_memory_under_the_workers_stops_the_call(notebook):
    notebook.run("""
import torch
weights = torch.zeros(8 << 20, device="cuda")
def steps():
    for step in range(6):
        weights.add_(step > 2)
        yield step
""")
    cell = notebook.fail("%%gpu_map step in steps() -o r\nweights[0].item()")
    assert cell.error == "Error" and "`weights`" in cell.message
    assert notebook.value("set(nbgpu.last().completed.values()) <= {0.0}")


@pytest.mark.gpu
def test_a_row_of_a_captured_cuda_tensor_still_is_one(notebook):
    notebook.run("import torch\nX = torch.zeros(3, 4 << 20, device='cuda')")
    notebook.run("%%gpu_map row in (X[i] for i in range(3)) -o r\nrow += 1\nX[:, 0].tolist()")
    assert notebook.value("list(r)") == [[1, 0, 0], [0, 1, 0], [0, 0, 1]]


@pytest.mark.gpu
def test_a_reused_cuda_buffer_is_taken_as_it_is_when_yielded(notebook):
    notebook.run("""
import torch
weights = torch.ones(8 << 20, device="cuda")
def batches():
    buffer = torch.zeros(8 << 20, device="cuda")
    for i in range(6):
        yield buffer.fill_(i)
r = nbgpu.map(lambda batch: (batch * weights)[-1].item(), batches())
""")
    assert notebook.value("list(r)") == FIRST_ELEMENTS
    assert notebook.value("[(b.is_cuda, b[0].item()) for b in r.to_frame()['item']]") == [
        (True, i) for i in FIRST_ELEMENTS
    ]
