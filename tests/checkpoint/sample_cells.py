"""The cells that wrote samples/e259e08. They are part of the samples: an edit here changes their recipes.

To add a sample, add its cells here. Then have a checkout of the release write those that are missing:

    PYTHONPATH=RELEASE python tests/checkpoint/sample_cells.py

Stored bytecode names the files of that Python and of its libraries, so keep both in a neutral place.
"""

import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).parent / "samples" / "e259e08"
WRITTEN_WITH = {
    "python": (3, 11),
    "torch": (2, 13),
    "pandas": (3, 1),
    "scikit-learn": (1, 9),
    "pydantic": (2, 14),
    "beartype": (0, 23),
    "tqdm": (4, 70),
    "optuna": (5, 1),
}

# A module of the user's, beside the notebook.
MODULE_NAME = "sample_module"
MODULE = """
FACTOR = 3
TABLE = {"a": [1, 2]}

class Shelf:
    books = ["one"]

def scaled(x, offset=1):
    return x * FACTOR + offset

def table():
    return TABLE["a"], Shelf.books
"""

# Every sample begins with this. `work` fails unless the sample is being written, so nothing can run again.
COMMON = """
import argparse, collections, dataclasses, datetime, decimal, enum, fractions, functools, io, operator
import os, pathlib, pickle, random, re, threading, types, typing, warnings, weakref
import nbgpu, numpy as np, torch

def work(value):
    assert "NBGPU_TEST_WRITING" in os.environ, "it ran again"
    return value

class Size(enum.Enum):
    SMALL = 1
    LARGE = 2

@dataclasses.dataclass
class Trial:
    number: int
    size: Size = Size.SMALL
    notes: list = dataclasses.field(default_factory=list)

class Point(typing.NamedTuple):
    x: int
    y: float = 0.5

class Slotted:
    __slots__ = ("a", "b")
    def __init__(self, a):
        self.a = a
    def __repr__(self):
        return f"Slotted({getattr(self, 'a', None)}, {getattr(self, 'b', None)})"

class Diverged(ValueError):
    pass

class Net(torch.nn.Module):
    def __init__(self, weight=1.0):
        super().__init__()
        self.layer, self.drop = torch.nn.Linear(2, 1, bias=False), torch.nn.Dropout(0.0)
        torch.nn.init.constant_(self.layer.weight, weight)
    def forward(self, x):
        return self.drop(self.layer(x))

def about(net):
    return type(net), net.training, [(name, p, p.grad) for name, p in net.named_parameters()]
"""


class Sample(NamedTuple):
    """A checkpoint in the folder `saved`, which `cell` fills after `before` has run."""

    before: str
    cell: str
    counts: list[int]  # of the items, or of each loop's passes
    state: str = ""  # of a loop: an expression for all that it leaves behind
    is_exact: bool = False  # it holds bytecode, or keys that only the same torch gives
    libraries: tuple[str, ...] = ()


LOOP = "%%gpu_map -o r --checkpoint saved\n"

LOOPS = {
    "loop-values": Sample(
        """
import sample_module
rng = np.random.default_rng(0)
shared = {"rows": [[1], [2]], (1, 2): Trial(0), Size.LARGE: types.SimpleNamespace(deep=[np.ones(2)])}
CFG, weight = types.SimpleNamespace(lr=0), torch.ones(2, requires_grad=True)
""",
        LOOP
        + """out, total, best, seen, squares = [], 0, None, {1: 10, 2: 20, 3: 30, 4: 40}, np.zeros(5)
for n in [1, 2, 3, 4]:
    CFG.lr = n / 10
    value = work(n) + CFG.lr
    nbgpu.log(loss=1 / n, epoch=n)
    nbgpu.log(step=7.5, loss=0.25)
    print("pass", n)
    (nbgpu.item().dir / "note.txt").write_text(str(n)) if nbgpu.item() else None
    if n == 2:
        continue
    total += value
    nbgpu.log(total=total)
    squares[n] = work(n) ** 2
    seen[n] = work(seen[n]) + 1
    trial = Trial(work(n), Size.LARGE)
    out.append([trial, Point(n), Slotted(n), Trial, {n}, "x" * 4100, np.float32(n), np.arange(n, dtype="i2")])
    trial.notes.append("added after the append")
    out.append([shared["rows"][1], shared[1, 2], shared[Size.LARGE].deep[0], *sample_module.table()])
    out.append([torch.full((2,), n).bfloat16(), torch.device("cpu"), np, sample_module.scaled])
    out.append(0 <= rng.random() < 1)
    loss = (weight * n).sum()
    with torch.no_grad():
        out.append((work(n), torch.is_grad_enabled() and len(out)))
    try:
        raise Diverged(work(n), "too far")
    except Diverged as error:
        out.append([error, KeyError(n)])
    reference, lock, scrap = weakref.ref(trial), threading.Lock(), [n]
    del scrap
    if best is None or value > best:
        best = value
        winner = trial
    if work(n) == 4:
        break
grid = {}
for a in "xy":
    for b in range(2):
        grid[a, b] = work(a * b)
else:
    grid["else"] = True
nested = []
for row in [[1, 2], [3]]:
    for each in row:
        nested.append(work(each) * 2)
""",
        [4, 4, 2],
        """(
    out, total, best, seen, squares, CFG, n, value, grid, nested, each,
    loss.item(), loss.requires_grad, winner is trial is out[12][0] is reference(), "scrap" in dir(),
    [a is b for a, b in zip(out[1], [shared["rows"][1], shared[1, 2], shared[Size.LARGE].deep[0]])],
    [a is b for a, b in zip(out[1][3:], sample_module.table())], out[2][3] is sample_module.scaled,
)""",
    ),
    "loop-items": Sample(
        """
def parts(n):
    return {
        "list": [n], "set": {n}, "deque": collections.deque([n]), "ordered": collections.OrderedDict(a=n),
        "trial": Trial(n), "slotted": Slotted(n), "bytes": bytearray([n]), "array": np.arange(3.0) * n,
        "tensor": torch.arange(3.0) * n, "leaf": torch.ones(2, requires_grad=True),
        "random": random.Random(n),
    }
def change(item):
    item["new"] = work("added")
    item["list"].append(0), item["set"].add(0), item["deque"].appendleft(0), item["ordered"].update(b=0)
    item["trial"].size, item["slotted"].b = Size.LARGE, [0]
    del item["slotted"].a
    item["bytes"].append(7), item["array"].fill(4), item["tensor"].add_(1)
    (item["leaf"] * 3).sum().backward()
    return item["random"].random()
items = [parts(1), parts(2)]
firsts = [dict(item) for item in items]
""",
        LOOP
        + """out = []
for item in items:
    draw, generator = change(item), np.random.default_rng(0)
    out.append((item, draw, generator))
    generator.random()
""",
        [2],
        """[
    (
        kept is item, draw, item["new"], [item[name] is first[name] for name in first],
        list(first.values())[:10], item["leaf"].grad, generator.random(), item["random"].random(),
    )
    for (kept, draw, generator), item, first in zip(out, items, firsts, strict=True)
]""",
    ),
    "loop-models": Sample(
        "model, other, x = Net(), Net(5.0), torch.tensor([[1.0, 2.0]])",
        LOOP
        + """out, fold = [], 0
for w in [2.0, 3.0]:
    fold += 1
    model.load_state_dict({"layer.weight": torch.full((1, 2), work(w))})
    model.eval()
    model.zero_grad()
    model(x).sum().backward()
    own = Net(w * fold)
    out.append((own, model, model.layer.weight, own.state_dict(), model(x).item()))
for w in [1.0, 2.0]:
    other.double()
    out.append(other(x.double() * work(w)).detach())
""",
        [2, 2],
        """(
    about(model), about(other), own is out[1][0], out[2:], fold,
    [(about(net), same is model, part is model.layer.weight, *rest) for net, same, part, *rest in out[:2]],
)""",
    ),
    "loop-functions": Sample(
        """
OFFSET = 1
def local_class(width):
    class Local:
        size = width
    return Local
""",
        LOOP
        + """out, best = [], 0
for n in [1, 2]:
    def make(factor):
        def scale(x: int, by=factor, *, plus=0):
            return x * by * factor + plus + OFFSET
        return scale
    out.append((make(work(n)), lambda: OFFSET, local_class(n)()))
    if n > best:
        best, winner = n, make(n)
OFFSET = 100
""",
        [2],
        "[(f(2), f.__qualname__, f.__annotations__, g(), each.size) for f, g, each in out], "
        "make(3)(1), best, winner(1)",
        is_exact=True,
    ),
    "loop-libraries": Sample(
        """
import pandas as pd
from sklearn.linear_model import Ridge
X, y, shared = np.arange(8.0).reshape(4, 2), np.arange(4.0), Ridge()
frames = [pd.DataFrame({"a": [1.0, 2.0]}), pd.DataFrame({"a": [3.0, 4.0]})]
""",
        LOOP
        + """out = []
for alpha, frame in zip([1.0, 2.0], frames):
    shared.set_params(alpha=work(alpha))
    shared.fit(X, y)
    frame["b"] = shared.predict(X[:2]).round(6)
    out.append((shared, Ridge(alpha * 10).fit(X, y), frame, frame.sum()))
""",
        [2],
        """(
    shared, shared.coef_.round(6), frames, frame is frames[1] is out[1][2],
    [(same is shared, own, own.predict(X).round(6), sums) for same, own, _, sums in out],
)""",
        libraries=("pandas", "scikit-learn"),
    ),
}


def values(definitions, table):
    """Code that defines `make(name)` and `read(name, value)`, from pairs of expressions by name."""
    make = "".join(f"    if name == {name!r}: return {made}\n" for name, (made, _) in table.items())
    read = "".join(f"    if name == {name!r}: return {reading}\n" for name, (_, reading) in table.items())
    before = f"{definitions}\nNAMES = {list(table)}\ndef make(name):\n{make}def read(name, v):\n{read}"
    return before, "%%gpu_map name in NAMES -o r --checkpoint saved\nwork(make(name))", [len(table)]


VALUES = {
    "map-values": Sample(
        *values(
            """
import sample_module
class Tagged(torch.Tensor):
    pass
class Coded(Exception):
    def __init__(self, code):
        super().__init__(code)
        self.code = code
def tagged(tensor):
    tensor.tag = "mine"
    return tensor
def with_gradient(tensor):
    (tensor * 2).sum().backward()
    return tensor
def tied():
    tensor = torch.arange(2.0)
    return tensor, tensor.detach(), tensor
def cycle():
    found = [1]
    found.append(found)
    return found
def weak():
    net = Net()
    return net, weakref.ref(net), weakref.proxy(net), weakref.WeakMethod(net.forward), weakref.ref(Net())
def weak_containers():
    net, key, value = Net(), weakref.WeakKeyDictionary(), weakref.WeakValueDictionary()
    key[net], value["a"] = 1, net
    return net, weakref.WeakSet([net]), key, value
def parametrized():
    layer = Net(2.0).layer
    return torch.nn.utils.parametrize.register_parametrization(layer, "weight", torch.nn.Tanh())
""",
            {
                "atoms": (
                    "None, True, 2**70, 0.1, 1j, 'é', b'b', bytearray(1), range(3), slice(2), ...",
                    "v",
                ),
                "containers": ("{(1,): [{2}, frozenset([3])]}, collections.deque([1], 2), cycle()", "v"),
                "mappings": (
                    "collections.Counter('aab'), collections.defaultdict(list, a=[1]), "
                    "collections.OrderedDict(b=1), types.MappingProxyType({1: 2}), {1: 2}.items()",
                    "v[:4], list(v[4])",
                ),
                "standard": (
                    "decimal.Decimal('1.5'), fractions.Fraction(1, 3), datetime.date(2020, 1, 2), "
                    "pathlib.PurePosixPath('a/b'), re.compile('a+'), types.SimpleNamespace(a=1), list[int]",
                    "v",
                ),
                "instances": ("Trial(1, Size.LARGE, [2]), Point(1), Slotted(2)", "v, type(v[0]) is Trial"),
                "definitions": (
                    "Trial, work, sample_module.scaled, sample_module, np.sum, nbgpu.log, nbgpu.Results",
                    "list(map(id, v))",
                ),
                "callables": (
                    "functools.partial(sample_module.scaled, offset=5), Net(2.0).forward",
                    "v[0](1), v[1](torch.ones(2)).item()",
                ),
                "exceptions": (
                    "Diverged(1), Coded(7), OSError(2, 'gone'), nbgpu.TransferError('no')",
                    "v, v[1].code, v[2].errno",
                ),
                "own": (
                    "nbgpu.WorkerInfo(0, 2, 1), nbgpu.Missing('why'), nbgpu.Results([1])",
                    "v, list(v[2])",
                ),
                "generators": (
                    "random.Random(1), np.random.default_rng(1), np.random.RandomState(1)",
                    "[each.random() for each in v]",
                ),
                "file": ("io.BytesIO(b'ab'), io.StringIO('cd')", "[each.getvalue() for each in v]"),
                "arrays": (
                    "np.arange(6.0).reshape(2, 3).T, np.array(['a', 'bc']), np.array([{1}, None]), "
                    "np.zeros(1, 'i2,f4'), np.float32(2), np.ma.array([1, 2], mask=[0, 1])",
                    "v",
                ),
                "tensors": (
                    "torch.arange(9)[2:5], torch.ones(1, dtype=torch.bfloat16), torch.tensor([1j]).conj(), "
                    "torch.ones(2).to(torch.float8_e4m3fn), torch.empty(2, device='meta'), "
                    "torch.device('cpu'), torch.int8, torch.Size([2])",
                    "v",
                ),
                "sparse": ("torch.eye(2).to_sparse()", "v.layout, v.to_dense()"),
                "tied": ("tied()", "v, v[0] is v[2], v[0].data_ptr() == v[1].data_ptr()"),
                "autograd": (
                    "torch.ones(1, requires_grad=True), with_gradient(torch.ones(2, requires_grad=True)), "
                    "with_gradient(tagged(torch.nn.Parameter(torch.ones(2))))",
                    "v, [each.grad for each in v], v[2].tag",
                ),
                "subclass": (
                    "tagged(torch.ones(2).as_subclass(Tagged))",
                    "type(v) is Tagged, v.tolist(), v.tag",
                ),
                "model": ("Net(2.0).eval()", "about(v), v(torch.ones(2)).item()"),
                "parametrized": ("parametrized()", "v.weight.tolist(), list(v.state_dict())"),
                "loader": (
                    "nbgpu.DataLoader(torch.utils.data.TensorDataset(torch.arange(4)), batch_size=2)",
                    "type(v), list(v)",
                ),
                "weak": (
                    "weak()",
                    "v[1]() is v[0], v[2].layer is v[0].layer, v[3]() == v[0].forward, v[4]()",
                ),
                "weak containers": (
                    "weak_containers()",
                    "list(v[1]) == [v[0]], v[2][v[0]], v[3]['a'] is v[0]",
                ),
            },
        )
    ),
    "map-definitions": Sample(
        *values(
            """
def scaler(factor):
    def scale(x: int) -> int:
        return x * factor
    return scale
def local_class(size):
    class Local:
        width = size
    return Local
def traced():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.jit.trace(Net(2.0), torch.ones(2))
""",
            {
                "closure": (
                    "scaler(2), scaler(3), lambda: 4",
                    "v[0](1), v[1](1), v[2](), v[0].__annotations__",
                ),
                "class": ("local_class(2), local_class(3)", "[each.width for each in v]"),
                "code": ("(lambda: 5).__code__", "eval(v)"),
                "traced": ("traced()", "v(torch.ones(2)).item()"),
            },
        ),
        is_exact=True,
    ),
    "map-libraries": Sample(
        *values(
            """
import beartype, pandas as pd, pydantic, tqdm
from sklearn.linear_model import Ridge
class Settings(pydantic.BaseModel):
    rate: float
""",
            {
                "frame": ("pd.DataFrame({'a': [1, 2], 'b': ['x', None]}, index=[3, 4])", "v, v.dtypes"),
                "series": ("pd.Series(['a', 'b'], dtype='category', name='kind')", "v"),
                "estimator": ("Ridge(2.0).fit([[0], [1]], [0, 1])", "v, v.predict([[2]]).round(6)"),
                "bar": ("tqdm.tqdm([1, 2], desc='steps', file=io.StringIO())", "v.desc, v.total, list(v)"),
                "pydantic": ("Settings(rate='0.5')", "v, type(v) is Settings"),
                "beartype": ("beartype.BeartypeConf(is_debug=True)", "v, beartype.BeartypeConf().is_debug"),
            },
        ),
        libraries=("pandas", "scikit-learn", "pydantic", "beartype", "tqdm"),
    ),
}

# Each item's value is its position in `ITEMS`, so that a key which finds another item's result shows.
POSITIONS = "%%gpu_map item in ITEMS -o r --checkpoint saved --seed 3\n"

KEYS = {
    "map-items": Sample(
        """
import sample_module
class Bag(frozenset):
    pass
class Lazy:
    def __init__(self, size):
        self.size = size
    @functools.cached_property
    def area(self):
        return self.size**2
def local_class(size):
    class Local:
        width = size
    return Local
def scaler(factor):
    return lambda x, plus=1: x * factor + plus
cycle, held = [1], Lazy(1)
cycle.append(cycle)
ITEMS = [
    None, True, 1, 1, 1.0, 2**300, 1j, "é", b"b", bytearray(b"b"), range(3), (1, [2]), {3, "a"},
    frozenset([3]), Bag([3]), {"b": 1, 2: None}, list(range(150)), cycle, collections.OrderedDict(a=1),
    collections.deque([1]), collections.defaultdict(list, a=[1]), types.SimpleNamespace(a=1),
    pathlib.PurePosixPath("a/b"), datetime.date(2020, 1, 2), decimal.Decimal("1.5"), Diverged(1),
    Size.LARGE, Trial(1), Point(1), Slotted(1), held, weakref.ref(held), Trial, local_class(2), int,
    scaler(2), work, abs, functools.partial(max, 1), operator.itemgetter(1), np, sample_module.scaled,
    np.arange(4, dtype="i8").reshape(2, 2).T, np.array(["a"]), np.array([{1}, None]), np.zeros(1, "i2,f4"),
    np.float32(1), torch.arange(3.0), torch.ones(1, dtype=torch.bfloat16), torch.eye(2).to_sparse(),
    torch.nn.Parameter(torch.ones(1)), torch.empty(2, device="meta"), torch.float16, torch.relu,
    nbgpu.device, nbgpu.map, nbgpu.log, nbgpu.item, nbgpu.Results, nbgpu.DataLoader, nbgpu.Missing("why"),
]
""",
        POSITIONS + "work(nbgpu.item().index)",
        [61],
    ),
    "map-variables": Sample(
        """
import logging, sample_module
from sample_module import scaled
class Trainer:
    patience = 3
    def __init__(self):
        self.rate, self._steps, self.fitted_, self.cache = 0.1, 5, [1], {}
    @property
    def double(self):
        return self.rate * 2
    @staticmethod
    def check(x, limit=2):
        return x < limit
    def step(self):
        return self.rate
@functools.cache
def cached(x):
    return x + RATE
def scaler(factor):
    return lambda x, plus=1: x * factor + plus
RATE, NAME, api_key, LONG, HUGE, WHEN = 0.5, "run", "abc", "x" * 30, 2**300, datetime.date(2020, 1, 2)
CONFIG = {"layers": [1, (2, 3)], "tags": {"a", "b"}, "size": Size.LARGE, "path": pathlib.PurePosixPath("a")}
args, trial, point, slotted = argparse.Namespace(epochs=2), Trial(1), Point(1), Slotted(1)
trainer, scale, first, dtype = Trainer(), scaler(2), operator.itemgetter(0), torch.float16
step, bounded, reference = trainer.step, functools.partial(max, 1, key=abs), weakref.ref(trainer)
small, large, tensor, number = np.arange(3.0), np.zeros(2000), torch.ones(2), np.float32(2)
model, queue, log = Net(), collections.deque([1], 4), logging.getLogger("sample")
earlier, many, rng, ITEMS = nbgpu.Results([1]), list(range(100)), np.random.default_rng(0), [0, 1]
""",
        POSITIONS
        + """RATE, NAME, api_key, LONG, HUGE, WHEN, CONFIG, args, trial, point, slotted, trainer, scale, first
dtype, step, bounded, reference, small, large, tensor, number, model, queue, log, earlier, many, cached
scaled, sample_module.TABLE, nbgpu.device, np.exp, rng
work(item)""",
        [2],
    ),
    "map-exact-items": Sample(
        "ITEMS = [Net(2.0), torch.nn.Dropout(0.5), eval('lambda x: x + 1')]",
        POSITIONS + "work(nbgpu.item().index)",
        [3],
        is_exact=True,
    ),
    "map-frames": Sample(
        """
import pandas as pd
table = pd.DataFrame({"a": [1, 2], "b": [0.5, 1.5]}, index=[3, 4])
ITEMS = [table, table["b"], table.index]
""",
        POSITIONS + "table\nwork(nbgpu.item().index)",
        [3],
        libraries=("pandas",),
    ),
}

CHECKPOINTS = LOOPS | VALUES | KEYS

# Cells that leave `Results` in `r`, which is then pickled.
RESULTS = {
    "results-map": """%%gpu_map (name, rate) in [("a", 1), ("b", 2), ("c", 3), ("d", 4)] -o r --keep-going
nbgpu.log(loss=rate / 2, epoch=rate)
print("rate", rate)
if name == "b":
    raise Diverged(Trial(rate), threading.Lock())
if name == "c":
    raise nbgpu.WorkerDied("as if it had")
{"trial": Trial(rate), "tensor": torch.full((2,), rate), "array": np.arange(rate), "worker": nbgpu.worker()}
""",
    "results-star": """
with nbgpu.Pool(1) as pool:
    r = pool.starmap(divmod, [(7, 2), (1, 0)], keep_going=True)
""",
    "results-loop": """%%gpu_map -o r --keep-going
out = []
for name, rate in [("a", 1), ("b", 0), ("c", 4)]:
    print("rate", rate)
    nbgpu.log(rate=rate)
    out.append(work(1) / rate)
    nbgpu.log(count=len(out))
""",
    "results-search": """
import optuna
optuna.logging.set_verbosity(optuna.logging.ERROR)
def objective(trial):
    x = trial.suggest_int("x", 0, 9)
    nbgpu.log(square=x * x)
    print("x is", x)
    if x == 2:
        raise optuna.TrialPruned
    if x == 3:
        raise Diverged(x)
    return x / 2
study = optuna.create_study()
for x in (1, 2, 3):
    study.enqueue_trial({"x": x})
nbgpu.optimize(study, objective, 3, catch=Diverged)
r = nbgpu.last()
""",
    "results-trial": """
import optuna
def objective(trial):
    error = Diverged("too far")
    error.trial, error.study = trial, trial.study
    raise error
nbgpu.optimize(optuna.create_study(), objective, 1, catch=Diverged)
r = nbgpu.last()
""",
}


def write_missing():
    from tests.kernel import Notebook  # the release's, whose kernels import that release

    home = Path(tempfile.gettempdir()) / "nbgpu-sample"  # Some samples hold this path.
    home.mkdir()
    (home / f"{MODULE_NAME}.py").write_text(MODULE)
    FOLDER.mkdir(exist_ok=True)
    notebook = Notebook(home, {"NBGPU_TEST_WRITING": "1"})
    try:
        notebook.run("%gpu_pool -n 1")
        for name, sample in CHECKPOINTS.items():
            if not (FOLDER / name).exists():
                for cell in ("%reset -f", COMMON, sample.before, sample.cell):
                    print(notebook.run(cell).text, end="")
                shutil.move(home / "saved", FOLDER / name)
        for name, source in RESULTS.items():
            if not (path := FOLDER / f"{name}.pkl").exists():
                for cell in ("%reset -f", COMMON, source):
                    print(notebook.run(cell).text, end="")
                path.write_bytes(notebook.value("pickle.dumps(r)"))
    finally:
        notebook.close()
        shutil.rmtree(home)


if __name__ == "__main__":
    write_missing()
