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

def f(): return LR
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
import os, uuid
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
"""


@pytest.mark.parametrize("loader", ["if_none", "if_missing", "unless_got", "after_an_error", "in_a_class"])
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


def test_what_a_setup_cell_has_changed_lasts(notebook, project):
    notebook.run("from project import cfg, width")
    notebook.run("%%gpu_setup\nproject.LR = 0.2\nproject.cfg.width = 8")
    try:
        notebook.run("project.NAME = 'b'")
        assert mapped(notebook, "project.f(), width(), cfg.width, project.NAME") == [(0.2, 8, 8, "b")] * 3
        notebook.run("project.LR = 0.5")
        text = notebook.run("%%gpu_map j in [0]\nproject.f()").stderr
        assert text.count("`project.LR` is 0.5 in the notebook but 0.2") == 1
    finally:
        notebook.run("%gpu_pool stop")


def test_a_lasting_object_reads_the_modules_present_state(notebook, write):
    write("nets", "cfg = {'lr': 1}\nclass Net:\n    def lr(self): return cfg['lr']")
    notebook.run("import nets")
    notebook.run("%%gpu_setup\nnet = nets.Net()")
    try:
        notebook.run("nets.cfg['lr'] = 2")
        assert mapped(notebook, "net.lr()") == [2] * 3
    finally:
        notebook.run("%gpu_pool stop")


def test_an_object_that_cannot_be_copied_is_the_workers_own(notebook, project):
    notebook.run("from project import LOCK")
    cell = notebook.run("%%gpu_map j in range(2) -o r\nLOCK is project.LOCK")
    assert notebook.value("list(r)") == [True, True]
    assert "`LOCK` is not sent: each worker has its own" in cell.text


def test_a_change_that_cannot_be_sent_is_named(notebook, project):
    notebook.run("project.PARAMS['lock'] = project.threading.Lock()")
    text = notebook.run("%%gpu_map j in range(4) -o r\nproject.state()[6]").stderr
    assert text.count("The notebook has changed `project.PARAMS`, but that cannot be sent") == 1
    assert notebook.value("list(r)") == [{"depth": 2}] * 4


def test_a_variable_that_cannot_be_rebuilt_is_the_workers_own(notebook, write):
    write(
        "odd", "class Table(dict):\n    def __reduce__(self): return Table, (1, 2)\nT = Table(a=1)\nN = [1]"
    )
    notebook.run("import odd\nodd.N.append(2)")
    assert mapped(notebook, "odd.T['a'], odd.N") == [(1, [1, 2])] * 3
    notebook.run("odd.T['a'] = 2")
    assert "`odd.T`, but that cannot be rebuilt" in notebook.run("%%gpu_map j in [0]\nodd.T['a']").stderr


@pytest.mark.parametrize("assignment", ["cfg.width", "project.cfg.width"])
def test_a_whole_loop_sets_what_a_modules_function_reads(notebook, project, assignment):
    notebook.run("from project import cfg, width")
    notebook.run(f"%%gpu_map\nseen = []\nfor j in range(4):\n    {assignment} = j\n    seen.append(width())")
    assert notebook.value("seen, project.cfg.width") == ([0, 1, 2, 3], 3)


def test_a_whole_loop_whose_passes_change_a_module_is_refused(notebook, project):
    notebook.run("from project import step\ndel project")
    cell = notebook.finish(
        notebook.start("%%gpu_map\nseen = []\nfor j in range(4):\n    seen.append(step())")
    )
    assert cell.error == "Error" and "`project." in cell.message
