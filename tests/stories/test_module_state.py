"""An item finds the user's own modules as the notebook has them, and leaves them so for the next."""

import pytest

from tests.stories.loop import check_like_the_loop, mapped

PROJECT = """
import dataclasses, os, threading, types
from os import environ
import numpy as np

LR, NAME, LIMIT, ACT = 0.1, "a", 5, abs
PARAMS, HISTORY, WEIGHTS = {"depth": 2}, [], np.ones(3)
ARGS = types.SimpleNamespace(seed=1)
MISSING, LOCK, STEPS = object(), threading.Lock(), 0
OPTIONS = {"limit": MISSING}
SCALED = {"by": lambda x: x * LR}

@dataclasses.dataclass
class Config:
    size = 3
    width: int = 4
cfg = Config()

def f(): return LR + getattr(f, "offset", 0)
def width(): return cfg.width
def by_default(config=cfg): return config.width
def use(act):
    global ACT
    ACT = act
def step():
    global STEPS
    STEPS += 1
    HISTORY.append(STEPS)
    WEIGHTS[0] += 1
    return STEPS, len(HISTORY), float(WEIGHTS[0])
def state():
    with LOCK:
        plain = LR, NAME, LIMIT, globals().get("NEW"), ACT(-2), OPTIONS["limit"] is MISSING
        return *plain, PARAMS, ARGS.seed, Config.size, cfg.width, f(), WEIGHTS.tolist(), environ is os.environ
"""


@pytest.fixture
def project(notebook, write):
    write("project", PROJECT)
    notebook.run("import project")


@pytest.mark.parametrize(
    "change",
    [
        "project.LR = 0.5",
        "project.LIMIT = None",
        "project.NEW = 1",
        "setattr(project, 'NA' + 'ME', 'b')",
        "project.PARAMS['depth'] = 9",
        "project.ARGS.seed = 9",
        "project.Config.size = 9",
        "project.cfg.width = 9",
        "project.cfg = project.Config(7)",
        "project.f = lambda: 0",
        "project.ACT = float",
        "project.use(float)",
        "project.step()",
        "project.f.offset = 2",
    ],
)
def test_what_the_notebook_has_changed_arrives(notebook, project, change):
    before = mapped(notebook, "project.state()")
    check_like_the_loop(notebook, change, "project.state()")
    assert notebook.value("list(mapped)") != before


@pytest.mark.parametrize(
    "body",
    [
        "cfg.width = j\nwidth(), by_default()",
        "project.LR = j\nproject.f(), project.SCALED['by'](2)",
        "Config.size = j\nproject.state()",
        "from project import cfg as own\nown.width = j\nwidth()",
    ],
)
def test_an_imported_object_is_the_modules_own(notebook, project, body):
    check_like_the_loop(notebook, "from project import Config, by_default, cfg, width", body)


def test_a_function_and_its_items_reach_the_module_too(notebook, project):
    notebook.run("project.LR, project.cfg.width = 0.5, 9")
    assert notebook.value("list(nbgpu.map(lambda f: f(), [project.f, project.width]))") == [0.5, 9]
    assert notebook.value("list(nbgpu.imap(lambda f: f(), iter([project.f, project.width])))") == [0.5, 9]


def test_no_item_sees_what_another_has_changed(notebook, project):
    notebook.run("from project import step")
    for _ in range(2):
        assert mapped(notebook, "step()", "j in range(20)") == [(1, 1, 2.0)] * 20
    body = "seen = project.Config.size, hasattr(project, 'NEW')\nproject.Config.size = project.NEW = 0\nseen"
    assert mapped(notebook, body, "j in range(20)") == [(3, False)] * 20


def test_a_module_that_a_call_does_not_use_gets_no_warning(notebook, project):
    assert mapped(notebook, "project.f()", "j in range(8)") == [0.1] * 8
    notebook.run("project.LR = 0.5")
    assert mapped(notebook, "j") == [0, 1, 2]


LOADERS = """
import functools, os, uuid
_model, _size, _models = None, -1, {}
def load(): return [os.getpid(), uuid.uuid4().int]
def if_none():
    global _model, _size
    if _model is None:
        _model, _size = load(), 1
    return _model * _size
def if_missing():
    if "k" not in _models:
        _models["k"] = load()
    return _models["k"]
_got = {}
def unless_got():
    if (model := _got.get("k")) is not None:
        return model
    return _got.setdefault("k", load())
_tried = {}
def after_an_error():
    try:
        return _tried["k"]
    except KeyError:
        _tried["k"] = load()
    return _tried["k"]
class Holder:
    instance = None
def in_a_class():
    if not Holder.instance:
        Holder.instance = load()
    return Holder.instance
class Predictor:
    def __init__(self): self._model = None
    def model(self):
        if self._model is None:
            self._model = load()
        return self._model
    @functools.cached_property
    def cached(self): return load()
predictor = Predictor()
def in_an_object(): return predictor.model()
def as_a_property(): return predictor.cached
_named, _name = None, None
def by_name(name="a"):
    global _named, _name
    if _named is None or _name != name:
        _named, _name = load(), name
    return _named
"""


@pytest.mark.parametrize(
    "loader",
    [
        "if_none",
        "if_missing",
        "unless_got",
        "after_an_error",
        "in_a_class",
        "in_an_object",
        "as_a_property",
        "by_name",
    ],
)
def test_what_a_module_loads_on_first_use_stays_loaded(notebook, write, loader):
    write("lazy", f"{LOADERS}model = {loader}")
    notebook.run("import lazy")
    loaded = [tuple(each) for _ in range(2) for each in mapped(notebook, "lazy.model()", "j in range(12)")]
    assert len(set(loaded)) == len(dict(loaded))
    notebook.run("own = lazy.model()")
    assert mapped(notebook, "lazy.model()") == [notebook.value("own")] * 3


@pytest.mark.local
def test_what_the_import_makes_for_its_own_process_stays(notebook, write):
    write("ranked", "import os\nPID = os.getpid()\nLOGS = [f'logs/{PID}']\ndef own(): return PID, LOGS[0]")
    notebook.run("import ranked")
    cell = notebook.run("%%gpu_map j in range(2) -o r\nranked.own() == (os.getpid(), f'logs/{os.getpid()}')")
    assert notebook.value("list(r)") == [True, True]
    assert "`ranked.PID` is" in cell.stderr


def test_what_a_setup_cell_has_changed_lasts(notebook, project, forget):
    notebook.run("from project import cfg, width")
    notebook.run("%%gpu_setup\nproject.LR = 0.2\nproject.cfg.width = 8")
    notebook.run("project.NAME = 'b'")
    assert mapped(notebook, "project.f(), width(), cfg.width, project.NAME") == [(0.2, 8, 8, "b")] * 3
    notebook.run("project.LR = 0.5")
    text = notebook.run("%%gpu_map j in [0]\nproject.f()").stderr
    assert text.count("`project.LR` is 0.5 in the notebook but 0.2") == 1


def test_a_lasting_object_reads_the_modules_present_state(notebook, write, forget):
    write("nets", "cfg = {'lr': 1}\nclass Net:\n    def lr(self): return cfg['lr']")
    notebook.run("import nets")
    notebook.run("%%gpu_setup\nnet = nets.Net()")
    notebook.run("nets.cfg['lr'] = 2")
    assert mapped(notebook, "net.lr()") == [2] * 3


def test_an_object_that_cannot_be_copied_is_the_workers_own(notebook, project):
    notebook.run("from project import LOCK")
    cell = notebook.run("%%gpu_map j in range(2) -o r\nLOCK is project.LOCK")
    assert notebook.value("list(r)") == [True, True]
    assert "`LOCK` is not sent: each worker has its own" in cell.text


def test_a_change_that_cannot_be_sent_is_named(notebook, project):
    notebook.run("project.PARAMS['lock'] = project.threading.Lock()")
    text = notebook.run("%%gpu_map j in range(4) -o r\nproject.state()[6]").stderr
    assert text.count("The notebook's `project.PARAMS` cannot be") == text.count("Warning") == 1
    assert notebook.value("list(r)") == [{"depth": 2}] * 4


def test_a_variable_that_cannot_be_rebuilt_is_the_workers_own(notebook, write):
    write(
        "odd",
        "class Table:\n    __slots__ = ()\n    def __reduce__(self): return Table, (1,)\nT, N = Table(), [1]",
    )
    notebook.run("import odd\nodd.N.append(2)")
    assert mapped(notebook, "type(odd.T).__name__, odd.N") == [("Table", [1, 2])] * 3
    notebook.run("odd.T = odd.Table()")
    assert "`odd.T` cannot be rebuilt" in notebook.run("%%gpu_map j in [0]\nid(odd.T)").stderr


HOLDERS = """
import functools, io, logging, tempfile, types
import numpy as np
class AttrDict(dict):
    def __init__(self, **values):
        super().__init__(values)
        self.__dict__ = self
class Model:
    def __init__(self, config): self.config = config
class Trainer:
    def __init__(self, weights): self.weights, self.log = weights, tempfile.TemporaryFile()
    def fit(self, value): np.copyto(self.weights, value)
cfg, table, PAD = types.SimpleNamespace(lr=1), AttrDict(lr=1), object()
weights, text = np.zeros(1), io.StringIO()
trainer, _model, log = Trainer(weights), None, logging.Logger("own")
log.addHandler(logging.StreamHandler(text))
@functools.cache
def cached(): return cfg, PAD
def through_a_loaded_model(j):
    global _model
    _model = _model or Model(cfg)
    cfg.lr = j
    return _model.config.lr
def through_a_cache(j):
    cached()[0].lr = j
    return cfg.lr, cached()[1] is PAD
def through_its_own_dict(j):
    table.lr = j
    return table["lr"]
def through_a_trainer(j):
    trainer.fit(j)
    return weights.tolist()
def through_a_handler(j):
    log.error(j)
    return text.getvalue().split()[-1]
"""


@pytest.mark.parametrize("way", ["a_loaded_model", "a_cache", "its_own_dict", "a_trainer", "a_handler"])
def test_a_modules_objects_stay_tied_to_all_that_holds_them(notebook, write, way):
    write("holders", HOLDERS)
    notebook.run("import holders\nfrom holders import cfg")
    for _ in range(2):
        assert mapped(notebook, f"holders.through_{way}(j)", "j in range(8)") == [
            notebook.value(f"__import__('runpy').run_path('holders.py')['through_{way}']({j})")
            for j in range(8)
        ]


def test_a_worker_does_what_a_flag_says_that_the_notebook_has_done(notebook, write):
    source = """
import sqlite3
_db, _is_ready = None, False
def query():
    global _db, _is_ready
    if not _is_ready:
        _db, _is_ready = sqlite3.connect(":memory:"), True
    return _db.execute("select 7").fetchone()
"""
    write("flagged", source)
    check_like_the_loop(notebook, "import flagged\nflagged.query()", "flagged.query()")


def test_what_was_loaded_is_dropped_when_a_setting_changes(notebook, write):
    source = """
import functools
NAME, _model = "a", None
def model():
    global _model
    if _model is None:
        _model = [NAME]
    return _model[0], cached()
@functools.cache
def cached(): return NAME
"""
    write("named", source)
    notebook.run("import named")
    assert mapped(notebook, "named.model()", "j in range(8)") == [("a", "a")] * 8
    notebook.run("named.NAME = 'b'")
    assert mapped(notebook, "named.model()", "j in range(8)") == [("b", "b")] * 8


def test_what_the_notebook_has_not_touched_is_not_sent(notebook, write):
    source = """
import os, tempfile
import numpy as np
class Scratch:
    def __init__(self): self.path = tempfile.mkdtemp(dir=".")
    def __del__(self): os.rmdir(self.path)
scratch, rng = Scratch(), np.random.default_rng()
def draw(): return int(rng.integers(1 << 62)), os.path.isdir(scratch.path)
"""
    write("untouched", source)
    notebook.run("import untouched, types\nunrelated = types.SimpleNamespace(rng=1).rng")
    cell = notebook.run("%%gpu_map j in range(8) -o r\nuntouched.draw()")
    assert "random generator" not in cell.stderr
    assert notebook.value("len({number for number, is_there in r if is_there}), untouched.draw()[1]") == (
        8,
        True,
    )


def test_an_object_that_the_notebook_names_arrives(notebook, write):
    write("queues", "import collections\nwaiting = collections.deque([1, 2])\ndef first(): return waiting[0]")
    check_like_the_loop(notebook, "import queues as q\nq.waiting.rotate()", "q.first()")


@pytest.mark.libraries
def test_a_model_that_a_modules_function_has_trained_arrives(notebook, write):
    source = """
import torch
net = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(net.parameters(), 0.5)
def train():
    optimizer.zero_grad()
    net(torch.ones(1)).backward()
    optimizer.step()
    return net.weight.item()
"""
    write("trained", source)
    notebook.run("from trained import train\ntrain()")
    assert mapped(notebook, "train()") == [notebook.value("train()")] * 3


def test_a_changed_variable_that_the_call_does_not_read_gets_no_warning(notebook, project):
    notebook.run("project.PARAMS['depth'] = project.Config.size = project.cfg.width = 9")
    assert mapped(notebook, "project.f()") == [0.1] * 3


TALLIES = """
numbers, best, seen = {}, None, set()
def number(j):
    if j not in numbers:
        numbers[j] = len(numbers)
    return numbers[j]
def is_first(j):
    global best
    if best is None:
        best = j
    return best == j
def is_new(j):
    if j in seen:
        return False
    seen.add(j)
    return True
"""


@pytest.mark.parametrize(
    ("function", "alone", "in_a_loop"),
    [
        ("number", 0, [0, 1, 2] * 2),
        ("is_first", True, [True, False, False] * 2),
        ("is_new", True, [True] * 3 + [False] * 3),
    ],
)
def test_a_tally_that_looks_like_a_cache_is_none(notebook, write, function, alone, in_a_loop):
    write("tallies", TALLIES)
    notebook.run(f"from tallies import {function} as f")
    assert mapped(notebook, "f(j % 3)", "j in range(12)") == [alone] * 12
    notebook.run("%%gpu_map\nout = []\nfor j in range(6):\n    out.append(f(j % 3))")
    assert notebook.value("out") == in_a_loop


def test_a_whole_loop_keeps_a_part_of_a_module_that_it_does_not_name(notebook, write):
    write(
        "folded", "class Config:\n    folds = [0, 1]\nNAMES = ['a']\ndef run(j): return Config.folds, NAMES"
    )
    notebook.run("from folded import run")
    notebook.run("%%gpu_map\nout = []\nfor j in range(3):\n    out.append(run(j))")
    assert notebook.value("[(folds is run(0)[0], names) for folds, names in out]") == [(True, ["a"])] * 3


@pytest.mark.parametrize("assignment", ["cfg.width", "project.cfg.width"])
def test_a_whole_loop_sets_what_a_modules_function_reads(notebook, project, assignment):
    notebook.run("from project import cfg, width")
    notebook.run(f"%%gpu_map\nseen = []\nfor j in range(4):\n    {assignment} = j\n    seen.append(width())")
    assert notebook.value("seen, project.cfg.width") == ([0, 1, 2, 3], 3)


def test_a_strict_loop_whose_passes_change_a_module_is_refused(notebook, project):
    notebook.run("from project import step\ndel project")
    cell = notebook.finish(
        notebook.start("%%gpu_map --strict\nseen = []\nfor j in range(4):\n    seen.append(step())")
    )
    assert cell.error == "Error" and "`project." in cell.message


def test_a_network_that_the_import_makes_at_random_is_the_notebooks(notebook, write):
    write("drawn", "import torch\nnet = torch.nn.Linear(1, 1)\ndef weight(): return net.weight.item()")
    check_like_the_loop(notebook, "from drawn import weight", "weight()")


def test_a_singleton_that_the_notebook_has_changed_arrives(notebook, write):
    source = """
class Singleton(type):
    made = {}
    def __call__(cls):
        if cls not in cls.made:
            cls.made[cls] = super().__call__()
        return cls.made[cls]
class Settings(metaclass=Singleton):
    def __init__(self): self.size = 1
def size(): return Settings().size
"""
    write("single", source)
    check_like_the_loop(notebook, "import single\nsingle.Settings().size = 2", "single.size()")


def test_a_module_keeps_the_class_that_it_imported_before_a_reload(notebook, write):
    write("sizes", "class Config: size = 1")
    write("user", "from sizes import Config\ndef size(): return Config.size")
    notebook.run("import sizes, user\nfrom sizes import Config")
    write("sizes", "class Config: size = 2")
    check_like_the_loop(notebook, "importlib.reload(sizes)", "user.size(), sizes.Config.size")


# In each, `change` alters the value of `read` in a way that its text does not show.
HIDDEN_CHANGES = {
    "a frame": """
import pandas as pd
frame = pd.DataFrame({"a": [1.0, None, 3.0]})
def fill(data): data.fillna(0, inplace=True)
def change(): fill(frame)
def read(): return float(frame.a.mean())
""",
    "a long list": """
import heapq
heap = list(range(20_000))
def change(): heapq.heappop(heap)
def read(): return heap[0]
""",
    "a part of a small object, beside one without a pickle": """
import collections, queue, types
state = types.SimpleNamespace(ring=collections.deque([1, 2]), inbox=queue.Queue())
def change(): state.ring.rotate()
def read(): return state.ring[0], state.inbox.qsize()
""",
    "the object of a bound method": """
import collections
first = collections.UserList([1, 2]).__getitem__
def change(): first.__self__.reverse()
def read(): return first(0)
""",
    "a function in a class": """
class Config:
    act = abs
def choose(owner, name): setattr(owner, name, float)
def change(): choose(Config, "act")
def read(): return Config.act(-2)
""",
    "a function in a table": """
ACTS = {"by": lambda x: x}
def register(table, factor): table["by"] = lambda x: x * factor
def change(): register(ACTS, 3)
def read(): return ACTS["by"](2)
""",
}


@pytest.mark.parametrize("kind", HIDDEN_CHANGES)
def test_what_a_helper_has_changed_arrives(notebook, write, kind):
    write("helped", HIDDEN_CHANGES[kind])
    notebook.run("from helped import change, read")
    before = notebook.value("read()")
    check_like_the_loop(notebook, "change()", "read()")
    assert notebook.value("looped[0]") != before
    notebook.run("%%gpu_map\nout = []\nfor j in range(3):\n    out.append(read())")
    assert notebook.value("out == looped")


@pytest.mark.parametrize("kind", HIDDEN_CHANGES)
def test_no_item_sees_what_a_helper_has_changed_in_another(notebook, write, kind):
    write("helped", HIDDEN_CHANGES[kind])
    notebook.run("from helped import change, read")
    assert (
        mapped(notebook, "seen = read()\nchange()\nseen", "j in range(8)") == [notebook.value("read()")] * 8
    )


def test_a_table_of_names_is_no_cache(notebook, write):
    source = """
ids = {}
def id_of(word):
    if word not in ids:
        ids[word] = f"id{len(ids)}"
    return ids[word]
"""
    write("vocabulary", source)
    notebook.run("import vocabulary")
    assert mapped(notebook, "vocabulary.id_of(word)", "word in 'abcdef'") == ["id0"] * 6


@pytest.mark.local
def test_a_setup_cell_leaves_a_large_object_to_the_workers(notebook, write, forget):
    write("large", "import os\ntable = list(range(1000))\ndef first(): return table[0]")
    notebook.run("import large")
    notebook.run("%%gpu_setup\nfrom large import table")
    notebook.run("large.table.reverse()")
    assert mapped(notebook, "large.first()") == [0] * 3
