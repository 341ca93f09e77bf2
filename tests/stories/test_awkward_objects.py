"""Objects that plain pickle refuses travel all the same, and each item has its own copy."""

import pickletools

import pytest

from tests.stories.libraries import needs
from tests.stories.loop import check_like_the_loop, looped, mapped
from tests.stories.whole_loops import like_the_plain_loop, nearly, refusal


def saved_and_reused(notebook, body, over="j in range(2)"):
    """Map twice with one checkpoint. Afterwards `r` has what was read from its folder."""
    cell = f"%%gpu_map -o r {over} --checkpoint saved\n{body}"
    notebook.run(cell)
    notebook.run("del r")
    assert "reusing 2 of 2" in notebook.run(cell).text
    for file in (notebook.folder / "saved").rglob("*.pkl"):
        texts = [str(argument) for _, argument, _ in pickletools.genops(file.read_bytes())]
        assert not [text for text in texts if text.startswith("nbgpu._")]


PARAMETRIZED = """
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

class Symmetric(nn.Module):
    def forward(self, weight):
        return weight.triu() + weight.triu(1).T

def build(seed):
    torch.manual_seed(seed)
    layers = [nn.Linear(2, 2) for _ in range(6)]
    parametrizations.weight_norm(layers[0])
    parametrizations.spectral_norm(layers[1])
    parametrizations.orthogonal(layers[2])
    parametrize.register_parametrization(layers[3], "weight", Symmetric())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        nn.utils.weight_norm(layers[4])
    nn.utils.spectral_norm(layers[5])
    return nn.Sequential(*layers).eval()

net, x = build(0), torch.ones(2)
"""


def test_parametrized_modules_go_out_and_come_back(notebook):
    notebook.run(PARAMETRIZED)
    assert mapped(notebook, "net(x * j).tolist()") == nearly(looped(notebook, "net(x * j).tolist()"))
    saved_and_reused(notebook, "build(j)")
    expected = nearly(notebook.value("[build(j)(x).tolist() for j in range(2)]"))
    assert notebook.value("[each(x).tolist() for each in r]") == expected
    assert notebook.value("[each(x).tolist() for each in nbgpu.map(build, range(2))]") == expected
    assert mapped(notebook, "each(x).tolist()", "each in r --checkpoint others") == expected


@pytest.mark.libraries
def test_an_item_trains_and_strips_only_its_own_parametrizations(notebook):
    notebook.run(f"{PARAMETRIZED}\noptimizer = torch.optim.SGD(net.parameters(), 0.1)")
    body = """
        before = net(x).tolist()
        net(x).sum().backward()
        optimizer.step()
        parametrize.remove_parametrizations(net[0], "weight")
        before, net(x).tolist() != before
    """
    assert mapped(notebook, body, "j in range(6)") == nearly([(notebook.value("net(x).tolist()"), True)] * 6)


def test_a_whole_loop_reads_and_makes_parametrized_modules(notebook):
    loop = """
nets, outputs = [], []
for j in range(3):
    model = build(j)
    nets.append(model)
    outputs.append(net(x * j).tolist())
"""
    check = "outputs, [each(x).tolist() for each in nets], model is nets[-1]"
    like_the_plain_loop(notebook, PARAMETRIZED, loop, check, "--checkpoint saved")
    loop = "for layer in layers:\n    parametrizations.weight_norm(layer)"
    assert "changes `layer`" in refusal(notebook, f"{PARAMETRIZED}\nlayers = [nn.Linear(2, 2)]", loop)
    assert notebook.value("len(layers[0](x))") == 2


WEAK = """
import gc, weakref

class Node:
    def __init__(self, value=0):
        self.value = value
    def get(self):
        return self.value

def links(node):
    return dict(
        ref=weakref.ref(node), proxy=weakref.proxy(node), method=weakref.WeakMethod(node.get),
        members=weakref.WeakSet([node]), keys=weakref.WeakKeyDictionary({node: 0}),
        values=weakref.WeakValueDictionary(a=node),
    )

def follow(links):
    try:
        by_proxy = links["proxy"].value
    except ReferenceError:
        by_proxy = None
    node, method = links["ref"](), links["method"]()
    contained = [*links["members"], *links["keys"], *links["values"].values()]
    return [node and node.value, by_proxy, method and method(), *(each.value for each in contained)]

node = Node(1)
live, dead = links(node), links(Node())
"""


def test_weak_references_point_at_the_items_own_copy(notebook):
    notebook.run(WEAK)
    body = "target = live['ref']()\ntarget.value += 1\ntarget is node, follow(live), follow(dead)"
    assert mapped(notebook, body, "j in range(6)") == [(True, [2] * 6, [None] * 3)] * 6


@pytest.mark.parametrize(("kind", "target"), [("ref", "only()"), ("proxy", "only"), ("values", "only['a']")])
def test_a_change_behind_a_weak_reference_does_not_reach_the_next_item(notebook, kind, target):
    notebook.run(f"{WEAK}\nonly = live[{kind!r}]")
    assert mapped(notebook, f"n = {target}\nn.value += 1\nn.value", "j in range(8)") == [2] * 8


def test_a_referent_that_nothing_else_brings_along_stays_alive(notebook):
    notebook.run(f"{WEAK}\nother = Node(2)")
    assert mapped(notebook, "gc.collect()\nfollow(each)", "each in [live, links(other)]") == [
        [1] * 6,
        [2] * 6,
    ]
    saved_and_reused(notebook, "live, dead")
    assert notebook.value("gc.collect() < 0 or list(map(follow, r[0]))") == [[1] * 6, [None] * 3]


def test_weak_references_in_a_result_stay_weak(notebook):
    notebook.run(f"{WEAK}\ndef family(j):\n    parent = Node(j)\n    return [parent, links(parent)]")
    notebook.run("result = nbgpu.map(family, [5])[0]")
    assert notebook.value("result[1]['ref']() is result[0], follow(result[1])") == (True, [5] * 6)
    notebook.run("del result[0]\ngc.collect()")
    assert notebook.value("follow(result[0])") == [None] * 3


def test_weak_references_in_a_whole_loop(notebook):
    loop = """
kept, linked = [], []
for j in range(3):
    made = Node(j + live["ref"]().value)
    linked.append(links(made))
    made.value *= 10
    kept.append(made)
"""
    check = "list(map(follow, linked)), [a['ref']() is b for a, b in zip(linked, kept)]"
    like_the_plain_loop(notebook, WEAK, loop, check, "--checkpoint saved")
    bump = "ref = live['ref']\ndef bump(): ref().value += 1"
    assert "changes `ref.referent.value`" in refusal(notebook, WEAK + bump, "for j in range(3):\n    bump()")


@needs("beartype")
def test_beartype_checks_in_the_item_with_each_functions_own_settings(notebook):
    setup = """
        from typing import Optional
        from beartype import BeartypeConf, beartype
        @beartype
        def strict(x: float, extra: Optional["Later"] = None) -> float: return x
        @beartype(conf=BeartypeConf(is_pep484_tower=True, violation_type=ValueError))
        def lax(x: float) -> float: return x
        class Later: pass
        def attempt(function, *arguments):
            try:
                return function(*arguments)
            except Exception as error:
                return type(error).__name__
    """
    body = "attempt(strict, j), attempt(lax, j), attempt(strict, 1.0, j), BeartypeConf().is_pep484_tower"
    check_like_the_loop(notebook, setup, body, "j in [1, 2.0, 'a']")
    assert notebook.value("mapped[2][:2]") == ("BeartypeCallHintParamViolation", "ValueError")


@needs("typeguard")
def test_typeguard_checks_in_the_item(notebook):
    (notebook.folder / "guarded.py").write_text(
        "from typeguard import typechecked\n"
        "def scaler(by):\n    @typechecked\n"
        "    def scale(x: int) -> int:\n        return x * by\n    return scale\n"
    )
    notebook.run("from guarded import scaler\ndouble = scaler(2)")
    notebook.run("r = nbgpu.map(double, [4, 'a'], keep_going=True)")
    assert notebook.value("r[0], type(r.errors[1]).__name__") == (8, "TypeCheckError")


@needs("pydantic")
def test_pydantic_validates_a_call_in_the_item(notebook):
    notebook.run("""
import pydantic
class Settings(pydantic.BaseModel):
    rate: float
@pydantic.validate_call(validate_return=True)
def cost(steps: int, settings: Settings) -> int:
    return steps * settings.rate
""")
    saved_and_reused(notebook, "cost(j, {'rate': '2'})", "j in ['1', '2']")
    assert notebook.value("repr(list(r))") == "[2, 4]"
    assert "valid integer" in notebook.fail("nbgpu.map(lambda j: cost(j, {'rate': 1}), ['a'])").message


LOADER = """
import torch
__spec__ = None  # `%reset` has deleted it, and multiprocessing reads it unless it forks.
loader = torch.utils.data.DataLoader(range(6), 2, num_workers=1, persistent_workers=True)
first_epoch = list(loader)
"""


def test_a_loader_whose_persistent_workers_are_running(notebook):
    notebook.run(LOADER)
    try:
        assert mapped(notebook, "[b.tolist() for b in loader]") == [[[0, 1], [2, 3], [4, 5]]] * 3
        saved_and_reused(notebook, "loader")
        assert notebook.value("len(r[0]), len(list(loader))") == (3, 3)
        notebook.run(
            "%%gpu_map\nsums = []\nfor b in loader:\n    sums.append(torch.sum(b).item() / len(loader))"
        )
        assert notebook.value("sums") == [1 / 3, 5 / 3, 3]
    finally:
        notebook.run("loader._iterator._shutdown_workers()")


@needs("tqdm")
@pytest.mark.parametrize(
    "module", ["tqdm", "tqdm.auto", pytest.param("tqdm.notebook", marks=needs("ipywidgets"))]
)
def test_items_describe_a_named_bar_that_the_notebook_draws(notebook, module):
    notebook.run(f"from {module} import tqdm\npbar = tqdm(j * j for j in range(4))")
    body = "old = pbar.desc\npbar.set_description(f'loss {j}')\npbar.set_postfix(j=j)\nold, pbar.desc"
    cell = notebook.run(f"%%gpu_map -o r j in pbar\n{body}")
    assert notebook.value("list(r), pbar.n") == ([("", f"loss {j * j}: ") for j in range(4)], 4)
    assert "loss" not in cell.text and "Warning" not in cell.text
    assert "Make the bar where you loop over it" in notebook.fail("%%gpu_map j in [0]\nlist(pbar)").message


@needs("tqdm")
def test_a_bar_ties_a_checkpoint_to_nothing_else_in_the_notebook(notebook):
    cell = "%%gpu_map -o r j in pbar --checkpoint saved\npbar.set_description(str(j))\npbar"
    notebook.run("from tqdm import tqdm\npbar = tqdm(range(2))\ndef unrelated(): return 1")
    notebook.run(cell)
    notebook.run("pbar = tqdm(range(2))\ndef unrelated(): return 2")
    assert "reusing 2 of 2" in notebook.run(cell).text
    assert notebook.value("[(bar.desc, list(bar)) for bar in r]") == [("0: ", [0, 1]), ("1: ", [0, 1])]


@needs("tqdm")
def test_a_whole_loop_advances_a_bar_that_only_its_work_can_reach(notebook):
    notebook.run("""
from tqdm import tqdm
class Trainer:
    def __init__(self): self.bar = tqdm(total=3)
    def step(self, j):
        self.bar.update()
        return j * 2
trainer = Trainer()
""")
    cell = notebook.run("%%gpu_map\nout = []\nfor j in range(3):\n    out.append(trainer.step(j))")
    notebook.run("trainer.bar.close()")
    assert notebook.value("out, trainer.bar.n") == ([0, 2, 4], 3) and "Warning" not in cell.stderr


@pytest.fixture
def manager(notebook):
    notebook.run("__spec__ = None")  # %reset removes it, and any start method but a fork needs it.
    notebook.run("import multiprocessing\nmanager = multiprocessing.Manager()")
    yield
    notebook.run("manager.shutdown()")


def test_items_share_what_a_manager_holds(notebook, manager):
    notebook.run("""
seen, queue, lock, counts = manager.list(), manager.Queue(), manager.Lock(), manager.Namespace(n=0)
table = manager.dict(inner=manager.list())
def work(j, queue):
    seen.append(j)
    table["inner"].append(-j)
    queue.put(j)
    with lock:
        counts.n += 1
    return [key for key in table], seen
r = nbgpu.map(work, range(4), [queue] * 4)
""")
    assert notebook.value("sorted(seen), sorted(table['inner']), counts.n") == (
        [0, 1, 2, 3],
        [-3, -2, -1, 0],
        4,
    )
    assert notebook.value("sorted(queue.get() for _ in range(4))") == [0, 1, 2, 3]
    assert notebook.value("r[0][0], r[0][1].append(9), seen[-1]") == (["inner"], None, 9)
    notebook.run("%%gpu_map\nfor j in range(3):\n    work(j + 10, queue)")
    assert notebook.value("sorted(seen)[-3:], counts.n") == ([10, 11, 12], 7)


def test_a_checkpoint_outlasts_a_manager_and_never_has_its_key(notebook, manager):
    cell = "%%gpu_map -o r j in range(2) --checkpoint saved\nj + len(seen)"
    notebook.run("seen = manager.list()")
    notebook.run(cell)
    notebook.run("seen = manager.list()")
    assert "reusing 2 of 2" in notebook.run(cell).text
    assert "holds a proxy" in notebook.fail("%%gpu_map j in [0] --checkpoint other\nseen").message
    key = notebook.value("bytes(multiprocessing.current_process().authkey)")
    for file in filter(lambda path: path.is_file(), notebook.folder.rglob("*")):
        assert key not in file.read_bytes() and key.hex().encode() not in file.read_bytes()
    notebook.run("manager.shutdown()")
    failed = notebook.fail("%%gpu_map j in [0]\nlen(seen)")
    assert failed.error == "TransferError" and "has been shut down" in failed.message


def test_an_item_that_timed_out_on_a_queue_holds_up_no_later_one(notebook, manager):
    notebook.run("queue, names = manager.Queue(), manager.list(['a'])")
    notebook.run("%%gpu_map -o r j in range(3) --timeout 2 --keep-going\nqueue.get() if j < 2 else names[0]")
    assert notebook.value("sorted(r.errors), r[2]") == ([0, 1], "a")


def test_writing_to_what_a_manager_holds_needs_no_warning(notebook, manager):
    notebook.run("seen = manager.list()")
    mapped(notebook, "seen.append(j)")
    assert notebook.value("sorted(seen)") == [0, 1, 2]


def test_weak_proxies_as_variables_of_a_function_and_of_a_whole_loop(notebook):
    notebook.run(f"{WEAK}\ngone = dead['proxy']\ndef kind(): return type(gone).__name__")
    assert mapped(notebook, "kind()") == ["ProxyType"] * 3
    loop = "out = []\nfor j in range(3):\n    out.append(f(proxy.get() + j))"
    like_the_plain_loop(notebook, f"{WEAK}\nproxy = live['proxy']", loop, "out")
