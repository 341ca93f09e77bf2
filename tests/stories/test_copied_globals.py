"""Each item has its own copy of the globals, as one graph, and is told where that differs from a loop."""

import pytest

from tests.stories.loop import check_like_the_loop, mapped
from tests.stories.whole_loops import like_the_plain_loop, refusal

WRITERS = """
out, total, memo = [0] * 4, 0, {}
def fill(j, into): into[j] = j
def note(j): out.append(j)
def improve(j):
    global total
    total = max(total, j)
def remembered(j):
    if j not in memo:
        memo[j] = j * j
    return memo[j]
def plus_total(j): return j + total
"""

TRAINING = """
import torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1))
adam = torch.optim.Adam(model.parameters(), lr=0.1)
schedule = torch.optim.lr_scheduler.StepLR(adam, 1, 0.5)
X = torch.randn(16, 4)
def train():
    for _ in range(3):
        adam.zero_grad()
        loss = model(X).square().mean()
        loss.backward()
        adam.step()
        schedule.step()
    return loss.item()
train()
"""


@pytest.mark.libraries
def test_six_items_train_a_model_with_its_adam_from_the_same_start(notebook):
    notebook.run(TRAINING)
    before = notebook.value("model[0].weight.tolist()")
    losses = mapped(notebook, "model = model.to('cpu')\ntrain()", "j in range(6)")
    assert notebook.value("model[0].weight.tolist()") == before
    assert len(set(losses)) == 1
    assert losses[0] == pytest.approx(notebook.value("train()"), rel=1e-4)


@pytest.mark.parametrize(
    ("setup", "change"),
    [
        ("n = 0", "n = n + 1"),
        ("box = [0]", "box[0] += 1\nn = box[0]"),
        ("n = 0\ndef bump():\n    global n\n    n += 1", "bump()"),
        ("def f(seen=[]):\n    seen.append(1)\n    return len(seen)", "n = f()"),
        ("def f(): pass", "f.calls = n = getattr(f, 'calls', 0) + 1"),
        ("import functools\n@functools.cache\ndef f(): return [0]", "f()[0] += 1\nn = f()[0]"),
        ("", "n = globals().get('mine', 0) + 1\nmine = n"),
        ("import numpy\nA = numpy.zeros(3)", "A += 1\nn = int(A.max())"),
        ("import numpy\nA = numpy.zeros(1 << 20)", "A += 1\nn = int(A.max())"),
        ("import torch\nT = torch.zeros(1 << 20)", "n = int(T.add_(1).max())"),
    ],
)
def test_no_item_sees_anothers_change(notebook, setup, change):
    notebook.run(setup)
    assert mapped(notebook, f"{change}\nn", "j in range(8)") == [1] * 8


def test_only_what_the_body_may_read_is_sent(notebook):
    notebook.run("import threading\nunused = assigned = j = threading.Lock()\ndef f(): return assigned")
    assert mapped(notebook, "assigned = j\nf()") == [0, 1, 2]


def test_a_background_call_has_the_values_from_when_it_began(notebook):
    notebook.run("import numpy\nA, box = numpy.ones(1 << 20), [1]\ndef f(j): return int(A[-1]) + box[0]")
    notebook.run("job = nbgpu.map(f, range(20), background=True)\nA[:] = box[0] = 100")
    assert notebook.value("list(job.result())") == [2] * 20


def test_an_item_that_is_part_of_a_captured_object_still_is(notebook):
    notebook.run("import torch\nnet = torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in range(3)))")
    assert mapped(notebook, "[each is layer for each in net].index(True)", "layer in net") == [0, 1, 2]


def test_an_item_that_views_captured_memory_still_does(notebook):
    notebook.run(
        "import numpy, torch\nA = numpy.ones((3, 2))\nnet = torch.nn.Linear(2, 1)\ncorner = A[0, :1]"
    )
    notebook.run("for p in net.parameters(): torch.nn.init.ones_(p)")
    assert mapped(notebook, "row *= 0\nrow.size, A[:, 0].tolist().index(0)", "row in A") == [
        (2, j) for j in range(3)
    ]
    assert mapped(notebook, "column.fill(5)\ncorner.tolist()", "column in A.T") == [[5], [1]]
    assert mapped(notebook, "w.zero_()\nnet(torch.ones(2)).item()", "w in net.state_dict().values()") == [
        1,
        2,
    ]


def test_the_views_in_an_item_stay_together_when_one_reaches_into_captured_memory(notebook):
    notebook.run("import numpy\nA = numpy.zeros(9)\nhead, items = A[:2], [(A[1:], A[5:])]")
    assert mapped(notebook, "a[:] = 1\nhead.tolist(), b.tolist()", "a, b in items") == [([0, 1], [1] * 4)]


def test_items_that_hold_one_object_each_have_their_own(notebook):
    notebook.run("import numpy\nbox, A = [], numpy.zeros(1 << 18)\nitems = [(box, A, j) for j in range(6)]")
    body = "b.append(j)\na += 1\nb, int(a[0])"
    assert mapped(notebook, body, "b, a, j in items") == [([j], 1) for j in range(6)]


@pytest.mark.parametrize(
    ("call", "name"),
    [
        ("%%gpu_map j in range(4)\nout[j] = j", "out"),
        ("%%gpu_map j in range(4)\nout.append(j)", "out"),
        ("%%gpu_map j in range(4)\ntotal += j", "total"),
        ("def f(j): out.append(j)\nnbgpu.map(f, range(4))", "out"),
        ("def f(j):\n    global total\n    total += j\nnbgpu.map(f, range(4))", "total"),
        ("%%gpu_map j in range(4)\nif j > total:\n    total = j\nj", "total"),
        ("%%gpu_map j in range(4)\nfill(j, out)", "out"),
        ("%%gpu_map j in range(4)\nfill(j, into=out)", "out"),
        ("%%gpu_map j in range(4)\nnote(j)", "out"),
        ("%%gpu_map j in range(4)\nimprove(j)", "total"),
        ("nbgpu.map(lambda j: fill(j, out), range(4))", "out"),
    ],
)
def test_writing_back_gives_one_warning(notebook, call, name):
    notebook.run(WRITERS)
    for _ in range(2):
        text = notebook.run(call).stderr
        assert text.count(f"its own copy of `{name}`") == text.count("Return the value instead") == 1
        assert "run_cell_magic" not in text
    assert notebook.value("out, total") == ([0] * 4, 0)


@pytest.mark.parametrize(
    ("value", "what"),
    [
        ("random.Random(1)", "random generator"),
        ("numpy.random.default_rng(1)", "random generator"),
        ("{'inner': numpy.random.RandomState(1)}", "random generator"),
        ("numpy.random.PCG64(1)", "random generator"),
        ("torch.Generator()", "random generator"),
        ("numpy.memmap('file', mode='w+', shape=4)", "np.memmap"),
        ("torch.zeros(4).share_memory_()", "shared memory"),
    ],
)
def test_state_that_was_meant_to_be_shared_is_named(notebook, value, what):
    notebook.run(f"import random, numpy, torch\nthing = {value}\ndef f(): return thing is not None")
    text = notebook.run("%%gpu_map j in range(4)\nf()").stderr
    assert text.count("`thing` is copied for each item") == 1 and what in text


def test_items_that_are_parts_of_a_writable_memmap_give_one_warning(notebook):
    notebook.run("import numpy\nout = numpy.memmap('file', mode='w+', shape=(4, 2))")
    text = notebook.run("%%gpu_map row in out\nrow[:] = 1\nrow.flush()").stderr
    assert text.count("writable np.memmap") == 1 and "`items[0]`" in text
    assert notebook.value("int(out.sum())") == 0


@pytest.mark.parametrize("items", ["[holder(rng) for _ in range(3)]", "(holder(rng) for _ in range(3))"])
def test_a_generator_deep_inside_several_items_is_named(notebook, items):
    notebook.run("import numpy, types\nrng = numpy.random.default_rng(0)")
    notebook.run("def holder(rng): return types.SimpleNamespace(tools={'rng': rng})")
    text = notebook.run(f"%%gpu_map each in {items}\neach.tools['rng'].random()").stderr
    assert text.count("`items[0]` is copied for each item") == 1 and "random generator" in text


def test_imap_names_a_generator_that_its_items_share(notebook):
    notebook.run("import random\nrng = random.Random(0)")
    cell = notebook.run("r = list(nbgpu.imap(lambda each: each[0].random(), ([rng] for _ in range(3))))")
    assert cell.stderr.count("`items[0]` is copied for each item") == 1


@pytest.mark.libraries
def test_the_sampler_of_optuna_trials_is_named(notebook):
    pytest.importorskip("optuna")
    notebook.run("import optuna\nstudy = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))")
    cell = notebook.run("%%gpu_map -o r t in [study.ask(), study.ask()]\nt.suggest_float('x', 0, 1)")
    assert "random generator" in cell.stderr and notebook.value("r[0] == r[1]")


def test_items_whose_generators_act_as_in_the_plain_loop_need_no_warning(notebook):
    notebook.run("""
import numpy, types
def holder(rng): return types.SimpleNamespace(rng=rng)
def reseeded(rng=numpy.random.RandomState()):
    for seed in range(3):
        rng.seed(seed)
        yield holder(rng)
""")
    for items in ("reseeded()", "[holder(numpy.random.default_rng(0)) for _ in range(3)]"):
        check_like_the_loop(notebook, "", "each.rng.random()", f"each in {items}")


def test_a_whole_loop_advances_its_items_generators_and_refuses_a_common_one(notebook):
    loop = "out = []\nfor (rng,) in items:\n    out.append(f(rng.random()))"
    own = "items = [[np.random.default_rng(j)] for j in range(3)]"
    like_the_plain_loop(notebook, own, loop, "out, items[0][0].random()")
    common = "items = [[rng] for rng in [np.random.default_rng(0)] * 3]"
    assert "Give each pass an object of its own" in refusal(notebook, common, loop)


def test_a_generator_for_each_item_needs_no_warning(notebook):
    notebook.run("import random\nrngs = [random.Random(j) for j in range(3)]")
    assert mapped(notebook, "rng.random()", "rng in rngs") == notebook.value("[r.random() for r in rngs]")


def test_a_copy_that_costs_more_than_the_work_is_named_once(notebook):
    notebook.run("""
import time
class Slow:
    def __reduce__(self): return time.sleep, (0.11,)
table, k = [Slow()], [1]
""")
    text = notebook.run("%%gpu_map j in range(10)\ntable.append(k[0]), len(table)").text
    assert text.count("copying `table` for each item") == 1 and "%%gpu_setup" in text


@pytest.mark.parametrize(
    ("setup", "culprit"),
    [
        ("cfg = Box(logger=Box(lock=threading.Lock()))", "cfg.logger.lock is a _thread.lock"),
        ("cfg = {'log': open('log', 'w')}", "cfg['log'] is an open file"),
        ("open('log', 'w').close()\ncfg = [1, open('log')]", "cfg[1] is an open file"),
        ("cfg = Box(data=open('log', 'wb'))", "cfg.data is an open file"),
        ("cfg = Box(rows=(i for i in range(3)))", "cfg.rows is a generator"),
        ("cfg = Box(db=sqlite3.connect(':memory:'))", "cfg.db is a sqlite3.Connection"),
        ("lock = threading.Lock()\ndef cfg(): return lock", "lock is a _thread.lock"),
        ("cfg = (lambda lock: lambda: lock)(threading.Lock())", "cfg's variable lock is a _thread.lock"),
        ("class cfg: guard = threading.RLock()", "cfg.guard is a _thread.RLock"),
        ("cfg = torch.nn.Sequential(torch.nn.ReLU())\ncfg[0].lock = threading.Lock()", "cfg.0.lock is a"),
    ],
)
def test_what_cannot_be_sent_is_named_before_any_item_runs(notebook, setup, culprit):
    notebook.run(f"import sqlite3, threading, torch\nfrom types import SimpleNamespace as Box\n{setup}")
    cell = notebook.fail("%%gpu_map j in range(2)\nopen('ran', 'w').close()\ncfg")
    assert cell.error == "TransferError" and culprit in cell.message and "%%gpu_setup" in cell.message
    assert not (notebook.folder / "ran").exists()


def test_an_item_or_result_that_cannot_be_sent_is_named(notebook):
    notebook.run("import threading\nitems = [1, {'lock': threading.Lock()}]")
    assert "items[1]['lock'] is a _thread.lock" in notebook.fail("nbgpu.map(str, items)").message
    assert "result[1] is a _thread.lock" in notebook.fail("%%gpu_map j in [0]\nj, threading.Lock()").message


@pytest.mark.parametrize(
    "body",
    [
        "fill(j, out)\nsum(out)",
        "note(j)\nlen(out)",
        "improve(j)\ntotal",
        "remembered(j)",
        "total = total + j\nplus_total(j)",
        "for k in range(3):\n    if k > total:\n        total = k\nj",
        "out = list(out)\nfill(j, out)\nj",
    ],
)
def test_a_write_that_the_item_uses_itself_needs_no_warning(notebook, body):
    notebook.run(WRITERS)
    assert not notebook.run(f"%%gpu_map j in range(4) -o r\n{body}").text
