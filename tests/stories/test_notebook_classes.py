"""Classes that a notebook defines: they work in an item, and their instances come back as their own."""

import textwrap

import pytest

from tests.stories.loop import check_like_the_loop, mapped

IMPORTS = "import abc, collections, copy, dataclasses, enum, functools, pickle, typing\n"

# Each defines a class `C` and an instance `x`.
STORIES = {
    "dataclass": (
        """
        @dataclasses.dataclass(frozen=True, order=True)
        class C:
            a: int
            b: tuple = dataclasses.field(default_factory=tuple)
        x = C(1)
        """,
        "repr(dataclasses.replace(x, a=j)), dataclasses.asdict(C(j)), C(j) < x, {x: 1}[C(1)]",
    ),
    "dataclass extended in the item": (
        """
        @dataclasses.dataclass
        class C:
            a: int
            b: list = dataclasses.field(default_factory=list)
        x = C(1)
        """,
        "@dataclasses.dataclass\nclass D(C): c: int = 3\n"
        "dataclasses.astuple(D(j)), [f.default is dataclasses.MISSING for f in dataclasses.fields(C)]",
    ),
    "dataclass with slots": (
        "@dataclasses.dataclass(slots=True)\nclass C: a: int = 4\nx = C(1)",
        "x.a, C().a, hasattr(x, '__dict__')",
    ),
    "slots": (
        """
        class B: __slots__ = ("a", "__hidden", "__weakref__")
        class C(B):
            __slots__ = "single"
            def __init__(self): self.a, self.single, self._B__hidden = 1, 2, 3
        x = C()
        """,
        "x.a, x.single, x._B__hidden, hasattr(x, '__dict__')",
    ),
    "enum": (
        """
        class C(enum.Enum):
            A, B, ALIAS = 1, 2, 1
            def twice(self): return self.value * 2
        x, table = C.B, {C.A: "a"}
        """,
        "x is C(2), x.twice(), table[C.ALIAS], [m.name for m in C], list(C.__members__)",
    ),
    "enum with __init__": (
        """
        class C(enum.Enum):
            EARTH, MARS = (6, 1), (1, 2)
            def __init__(self, mass, moons): self.mass, self.moons = mass, moons
        x = C.MARS
        """,
        "x.moons, C.EARTH.mass, x.value",
    ),
    "enum with __new__": (
        """
        class C(int, enum.Enum):
            def __new__(cls, value, label):
                member = int.__new__(cls, value * 10)
                member._value_, member.label = value, label
                return member
            A, B = (1, "a"), (2, "b")
        x = C.B
        """,
        "x.label, x + j, x.value, C(1).label",
    ),
    "flags and mixed-in enums": (
        """
        class C(enum.IntFlag): R, W = enum.auto(), enum.auto()
        class S(str, enum.Enum): A = "a"
        x = C.R | C.W
        """,
        "int(x), C.R in x, repr(~C.R), repr(C(j)), S.A == 'a', S('a').upper()",
    ),
    "abstract class": (
        """
        class B(abc.ABC):
            @abc.abstractmethod
            def f(self): ...
            @property
            def p(self): return self.f() + 1
        class C(B):
            def f(self): return 1
        B.register(int)
        x = C()
        """,
        "x.p, isinstance(j, B), sorted(B.__abstractmethods__), sorted(C.__abstractmethods__)",
    ),
    "generic": (
        """
        T = typing.TypeVar("T")
        class P(typing.Protocol[T]):
            def get(self) -> T: ...
        class B(typing.Generic[T]):
            def __init__(self, v: T): self.v = v
        class C(B[int], P[int]):
            def get(self): return self.v
        x = C(2)
        """,
        "x.get(), B[str]('a').v, typing.get_args(C.__orig_bases__[0])[0].__name__",
    ),
    "namedtuple": (
        "C = collections.namedtuple('C', 'a b', defaults=[7])\nx = C(1)",
        "repr(x._replace(a=j)), C(j)._asdict(), x.b",
    ),
    "NamedTuple and TypedDict": (
        """
        class D(typing.TypedDict): k: int
        class C(typing.NamedTuple):
            a: int
            b: int = 2
            def total(self): return self.a + self.b
        x = C(1)
        """,
        "x.total(), repr(C(j)), D(k=j)",
    ),
    "methods of every kind": (
        """
        class B:
            def f(self): return 1
        class C(B):
            class Inner: k = 3
            def f(self): return super().f() + super(C, self).f()
            @classmethod
            def make(cls): return cls()
            @staticmethod
            def s(): return 4
            @functools.cached_property
            def slow(self): return 5
            @functools.lru_cache
            def memo(self, v): return v
            plus = functools.partialmethod(lambda self, a, b: a + b, 1)
        x = C()
        bound = x.f
        """,
        "bound(), C.make().s(), x.slow, x.memo(j), x.plus(j), C.Inner.k, C.Inner.__qualname__",
    ),
    "an override that equals what it hides": (
        "class B: k = 1\nclass C(B): k = 1\nx = C()",
        "B.k = 2 + j\nx.k",
    ),
    "subclasses that register themselves": (
        """
        names = []
        class B:
            def __init_subclass__(cls, *, key):
                names.append(key)
                cls.key = key
        class C(B, key="c"): pass
        x = C()
        """,
        "x.key, list(names)",
    ),
    "metaclass": (
        """
        class Meta(type):
            made = []
            def __new__(meta, name, bases, body):
                meta.made.append(name)
                return super().__new__(meta, name, bases, {**body, "double": body["k"] * 2})
        class C(metaclass=Meta): k = 2
        x = C()
        """,
        "x.double, list(Meta.made), type(C) is Meta",
    ),
    "__setstate__ that uses the notebook": (
        """
        table = {"a": 1}
        def look_up(key): return table[key]
        class C:
            def __getstate__(self): return {"key": "a"}
            def __setstate__(self, state): self.v = look_up(state["key"])
        x = C()
        x.v = 1
        """,
        "x.v",
    ),
    "__reduce__ that uses the notebook": (
        """
        table = {"a": 1}
        class C:
            def __init__(self, key): self.key, self.v = key, table[key]
            def __reduce__(self): return rebuild, (self.key,)
        def rebuild(key): return C(key)
        x = C("a")
        """,
        "x.v",
    ),
    "a dict with attributes": (
        """
        class C(dict):
            def __getattr__(self, key):
                if key in self: return self[key]
                raise AttributeError(key)
        x = C(lr=2)
        """,
        "x.lr * j",
    ),
}


@pytest.mark.parametrize("story", STORIES)
def test_like_the_loop_and_back_as_itself(notebook, story):
    setup, body = STORIES[story]
    check_like_the_loop(notebook, IMPORTS + textwrap.dedent(setup), body)
    notebook.run("%%gpu_map -o r given in [x, x]\ngiven, C, type(pickle.loads(pickle.dumps(given))) is C")
    assert notebook.value("[(type(a) is C, b is C, c) for a, b, c in r]") == [(True, True, True)] * 2


def test_the_notebooks_class_is_never_rewritten(notebook):
    notebook.run("class C:\n    seen = []\n    def f(self): return 1\nbefore = dict(vars(C))")
    notebook.run("%%gpu_map -o r j in range(4)\nC.f, C.new = (lambda self: 2), j\nC.seen += [j]\nC()")
    assert notebook.value("[each.f() for each in r], C.seen") == ([1] * 4, [])
    assert notebook.value("[k for k, v in vars(C).items() if before.get(k, v) is not v or k == 'new']") == []


def test_no_item_sees_what_another_did_to_a_class(notebook):
    notebook.run("class C:\n    count, seen, doomed = 0, [], 1")
    body = "found = hasattr(C, 'new'), C.doomed\nC.new = 1\ndel C.doomed\nC.count += 1\nC.seen.append(j)\n"
    values = mapped(notebook, body + "found, C.count, C.seen", "j in range(6)")
    assert values == [((False, 1), 1, [j]) for j in range(6)]


def test_a_changed_or_redefined_class_reaches_warm_workers(notebook):
    notebook.run("class C:\n    k = gone = 1\nold = C()")
    assert mapped(notebook, "C().k") == [1] * 3
    notebook.run("C.k = 2\ndel C.gone")
    assert mapped(notebook, "old.k, hasattr(old, 'gone')") == [(2, False)] * 3
    notebook.run("class C:\n    k = 3")
    assert mapped(notebook, "old.k, C().k, isinstance(old, C)") == [(2, 3, False)] * 3


def test_a_class_made_in_an_item_comes_back_and_goes_out_again(notebook):
    notebook.run("class B:\n    def f(self): return 1")
    notebook.run("%%gpu_map -o r j in range(3)\nclass D(B):\n    def f(self): return super().f() + j\nD()")
    assert notebook.value("[(isinstance(d, B), d.f()) for d in r]") == [(True, 1), (True, 2), (True, 3)]
    notebook.run("%%gpu_map -o again d in r\nd")
    assert notebook.value("[type(a) is type(b) for a, b in zip(r, again)]") == [True] * 3


def test_torch_save_of_a_notebook_class(notebook):
    notebook.run("""
import io, torch
class Net(torch.nn.Linear):
    def forward(self, x): return super().forward(x) * 2
nets = [Net(2, 1) for _ in range(2)]
""")
    notebook.run("%%gpu_map -o r net in nets\nfile = io.BytesIO()\ntorch.save(net, file)\nfile.getvalue()")
    notebook.run("loaded = [torch.load(io.BytesIO(each), weights_only=False) for each in r]")
    same = "[type(a) is Net and a(torch.ones(2)).equal(b(torch.ones(2))) for a, b in zip(loaded, nets)]"
    assert notebook.value(same) == [True, True]


def test_a_data_loader_with_processes_in_an_item(notebook):
    setup = """
        import torch
        warnings.filterwarnings("ignore", "This DataLoader will create")
        Row = __import__("collections").namedtuple("Row", "x")
        class Squares(torch.utils.data.Dataset):
            def __len__(self): return 6
            def __getitem__(self, i): return Row(i * i + j)
    """
    body = "[b.x.tolist() for b in torch.utils.data.DataLoader(Squares(), batch_size=3, num_workers=2)]"
    notebook.run(textwrap.dedent(setup))
    assert mapped(notebook, body, "j in range(2)") == [[[0, 1, 4], [9, 16, 25]], [[1, 2, 5], [10, 17, 26]]]
