"""A worker opens a variable again only if an item has changed it, and no item can tell."""

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from tests.kernel import Notebook
from tests.stories import object_graphs
from tests.stories.examples import few_and_many
from tests.stories.loop import mapped

numbers = st.integers(0, 500)
recipes = st.lists(st.tuples(numbers, numbers, numbers), min_size=1, max_size=6)
actions = st.sampled_from(["change", "change", "change", "read", "store", "store a view"])
steps = st.lists(st.tuples(actions, numbers, numbers), min_size=2, max_size=12)

COUNTED = """
class Counted:
    "Notes each time that a worker opens it."
    def __init__(self, name, content): self.name, self.content = name, content
    def __setstate__(self, state):
        vars(self).update(state)
        with open(f"opened-{self.name}", "a") as file: file.write("x")
"""


def openings(notebook, name):
    return len((notebook.folder / f"opened-{name}").read_text())


@pytest.fixture(scope="module")
def one_worker(tmp_path_factory):
    kernel = Notebook(tmp_path_factory.mktemp("graphs"), {"CUDA_VISIBLE_DEVICES": ""})
    kernel.run("%gpu_pool -n 1\nimport nbgpu" + object_graphs.CODE)
    kernel.run("""
def differences(recipe, steps):
    "The items that see something else than a new copy shows."
    global first, middle, last
    nodes = build(recipe)
    first, middle, last = nodes[1], nodes[len(nodes) // 2], nodes[-1]
    run = lambda step: run_item(*step, [first, middle, last])
    reused = nbgpu.map(run, [*steps, ("read", 0, 0)], quiet=True)
    [new] = nbgpu.map(run, [("read", 0, 0)], quiet=True)
    return [index for index, seen in enumerate(reused) if seen != new]
""")
    yield kernel
    kernel.close()


@few_and_many(40, 150)
def test_random_changes_to_random_graphs_reach_no_other_item(one_worker, examples):
    @seed(11)
    @settings(max_examples=examples, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(recipe=recipes, steps=steps)
    def check(recipe, steps):
        assert one_worker.value(f"differences({recipe}, {steps})") == []

    check()


def test_no_change_to_any_kind_of_object_reaches_another_item(one_worker):
    one_worker.run("""
def each_change(maker, target):
    "The reads in between keep the worker watching."
    def first_allowed(choice):
        describe([build([(maker, 0, 0)])[1]], seen := [])
        return choice if isinstance(x := pick(seen, target), type) else change(x, choice)
    choices = sorted(set(map(first_allowed, range(len(CHANGES)))) - {None})
    return [step for choice in choices for step in [("change", target, choice), ("read", 0, 0)]]
cases = [(maker, target) for maker in range(len(MAKERS)) for target in (0, 1)]
""")
    assert one_worker.value("[(m, t) for m, t in cases if differences([(m, 0, 0)], each_change(m, t))]") == []


@pytest.mark.libraries
@pytest.mark.parametrize(
    ("content", "use"),
    [
        (
            "torch.nn.Sequential(torch.nn.Linear(600, 600), torch.nn.BatchNorm1d(600)).eval()",
            "x(torch.ones(2, 600))",
        ),
        pytest.param("torch.compile(torch.nn.Linear(2, 2), backend='eager')", None, marks=pytest.mark.slow),
        ("[str(i) for i in range(1000)]", "x[j:j + 5]"),
        (
            "pd.DataFrame({'s': list('abcdefghijkl'), 'n': 1.0}, list('mnopqrstuvwx'))",
            "x['s'].str.upper(), x.loc['m'], x.iloc[j:]",
        ),
        ("{'path': pathlib.Path('a/b'), 'rng': np.random.default_rng(0)}", "str(x['path']), x['path'].parts"),
        ("Counted('inner', [np.ones(1 << 18)])", "x, x.content[0][j:]"),
        ("sklearn.ensemble.RandomForestRegressor(3).fit([[0], [1]], [0, 1])", "x.predict([[j]])"),
    ],
    ids=["module", "compiled", "list", "frame", "path", "returned", "forest"],
)
def test_what_items_only_read_is_opened_once_in_each_worker(notebook, content, use):
    notebook.run(f"import pathlib, numpy as np, pandas as pd, sklearn.ensemble, torch{COUNTED}")
    notebook.run(f"thing, changing = Counted('thing', {content}), Counted('changing', [])")
    body = f"x = thing.content\nchanging.content.append(j)\n{use or 'x(torch.ones(2))'}, changing.content"
    notebook.run(f"%%gpu_map j in range(12) -o r\n{body}")
    assert notebook.value("[seen for *_, seen in r]") == [[j] for j in range(12)]
    # Compiling leaves the first copy in the compiler's hands.
    assert openings(notebook, "thing") <= (2 if use else 4) and openings(notebook, "changing") == 12


def test_variables_that_share_an_object_are_opened_again_together(notebook):
    notebook.run("import numpy\ninner, A = [0], numpy.zeros(9)\nouter, tail = {'inner': inner}, A[4:]")
    body = "inner[0] += 1\nnumpy.add(A, 1, out=A)\nouter['inner'] is inner, outer['inner'][0], int(tail[0])"
    assert mapped(notebook, body, "j in range(9)") == [(True, 1, 1)] * 9


def test_an_item_that_refers_into_a_variable_leaves_nothing_in_it(notebook):
    notebook.run("rows = [[j] for j in range(9)]")
    assert mapped(notebook, "row.append(0)\nsum(map(len, rows))", "row in rows") == [10] * 9


@pytest.mark.parametrize(
    "thread",
    ["threading.Thread(target=lambda: (go.wait(), data.append(j)))", "Late(go, data.append)"],
    ids=["by its globals", "by a reference"],
)
def test_a_thread_that_an_item_leaves_running_does_not_reach_the_next(light_notebook, thread):
    notebook = light_notebook(CUDA_VISIBLE_DEVICES="")
    (notebook.folder / "late.py").write_text(
        "import threading\ndef Late(go, act): return threading.Thread(target=lambda: (go.wait(), act(1)))"
    )
    notebook.run("%gpu_pool -n 1\nimport sys, threading\nfrom late import Late\ndata = []")
    body = f"""
for event, earlier in vars(sys).pop("left", ()):
    event.set(), earlier.join()
go = threading.Event()
sys.left = [(go, {thread})]
sys.left[0][1].start()
len(data)"""
    assert mapped(notebook, body, "j in range(5)") == [0] * 5


def test_copies_in_reference_cycles_do_not_pile_up(notebook):
    notebook.run("""
import gc, torch
class Trainer:
    def __init__(self): self.weights, self.callbacks = torch.zeros(2 << 20), [self.log]
    def log(self): pass
trainer = Trainer()""")
    body = "trainer.weights.add_(1)\nsum(type(each) is Trainer for each in gc.get_referrers(Trainer))"
    assert max(mapped(notebook, body, "j in range(30)")) <= 4


@pytest.mark.parametrize(
    "call",
    ["nbgpu.map(functools.partial(spoil, table), range(12))", "nbgpu.map(spoil, [table] * 12, range(12))"],
)
def test_a_costly_copy_is_named_however_it_is_passed(notebook, call):
    notebook.run("""
import functools, time
class Slow:
    def __reduce__(self): return time.sleep, (0.11,)
table = [Slow()]
def spoil(rows, j): rows.append(j)""")
    text = notebook.run(f"r = {call}").text
    assert text.count("copying `table` for each item") == 1 and "--share table" in text


def test_quick_checks_are_not_named_however_many_items_add_them_up(one_worker):
    one_worker.run("factors = [3]\ndef scale(j): return factors[0] * j")
    cell = one_worker.run("r = nbgpu.map(scale, range(150_000), seed='off')")
    assert "than the work" not in cell.text
    assert one_worker.value("r[-1]") == 449_997


@pytest.mark.parametrize("make", ["list", "tuple", "set", "dict.fromkeys"])
@pytest.mark.parametrize("brackets", ["[{}]", "({})"], ids=["list", "generator"])
def test_a_long_container_of_plain_values_is_one_object_wherever_it_is_held(notebook, make, brackets):
    notebook.run(f"""
long = {make}([*range(2000), "\\ud800", b"x", -0.0, 2**70, None, 1j, "long" * 2000])
pair, later = [long, long], {{"long": long}}
own = {make}(range(2000))""")
    items = brackets.format("[long, own, own] for _ in range(5)")
    body = "pair[0] is pair[1] is later['long'] is item[0] is long, item[1] is item[2], long"
    notebook.run(f"%%gpu_map item in {items} -o r\n{body}")
    assert notebook.value("list(r) == [(True, True, long)] * 5")


@pytest.mark.parametrize("options", ["", "--share other"])
def test_a_lazy_module_is_new_in_each_item(notebook, options):
    notebook.run("import torch\nnet, other = torch.nn.LazyLinear(2), torch.nn.LazyLinear(2)")
    body = "net(torch.ones(j + 1))\nnet.in_features, other.in_features"
    cell = notebook.run(f"%%gpu_map j in (j for j in range(6)) -o r {options}\n{body}")
    assert notebook.value("list(r)") == [(j + 1, 0) for j in range(6)] and "Warning" not in cell.text


@pytest.mark.parametrize(
    ("value", "look", "change"),
    [
        ("torch.nn.Parameter(torch.ones(2))", "str(x.grad_dtype)", "x.grad_dtype = torch.float64"),
        ("torch.ones(2)", "x.untyped_storage().resizable()", "x.numpy()"),
        (
            "tokenizers.Tokenizer(tokenizers.models.BPE())",
            "x.encode_special_tokens",
            "x.encode_special_tokens = True",
        ),
    ],
)
def test_state_that_a_pickle_leaves_out_reaches_no_other_item(notebook, value, look, change):
    notebook.run(f"import tokenizers, torch\nx = {value}")
    if "grad_dtype" in look and not notebook.value("hasattr(x, 'grad_dtype')"):
        pytest.skip("this torch has no grad_dtype")
    assert len(set(mapped(notebook, f"seen = {look}\n{change}\nseen", "j in range(9)"))) == 1
