"""Tables of objects, and of what can be done to them. In each row the object is `x`."""

import importlib
import re

import pytest

from nbgpu._objects.ledger import CONTENT, ELEMENTS

_LIBRARIES = {"np": "numpy", "pd": "pandas", "torch": "torch", "nn": "torch.nn"}
_DEFINITIONS = """
import array, collections, copy, enum, functools, gc, io, pickle, random, threading, types, weakref
class Box:
    size = 1
    def __init__(self, **parts): vars(self).update(parts)
    def method(self): pass
class OtherBox(Box): pass
class Plain:
    def __init__(self): self.a, self.b = 1, [2]
class Slots:
    __slots__ = ("a", "b")
    def __init__(self, a): self.a = a
class Listing(list): pass
class Table(dict): pass
class Mode(enum.Flag): A, B = 1, 2
def counter():
    count = 0
    def step(seen=[]):
        nonlocal count
        count += 1
    return step
def cycle():
    ring = [Box()]
    ring[0].ring = ring
    return ring
def weakly():
    box = Box(a=1)
    return weakref.ref(box), box
def network(): return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
"""


class Cell:
    """A notebook's namespace in which `x` is the value of some code. It skips a test that lacks a library."""

    def __init__(self, code):
        self._names = {"__name__": "__main__"}
        for alias, module in _LIBRARIES.items():
            if re.search(rf"\b{alias}\.", code) or ("network" in code and "torch" in module):
                pytest.importorskip(module.partition(".")[0])
                self._names[alias] = importlib.import_module(module)
        self.run(f"{_DEFINITIONS}\nx = {code}")

    def run(self, code):
        exec(code, self._names)

    def value(self, code):
        return eval(code, self._names)

    @property
    def x(self):
        return self._names["x"]


def rows(table):
    return [pytest.param(*row, id=": ".join(row[:2])) for row in table]


# An object, a change to it, the way to the object that changes, and what differs in that.
CHANGES = [
    ("[]", "x.append(1)", "x", ELEMENTS),
    ("[1, 2]", "x.reverse()", "x", ELEMENTS),
    ("[1]", "x[0] = True", "x", ELEMENTS),
    ("list(range(1000))", "x[700] = 0", "x", ELEMENTS),
    ("list(range(1000))", "x.pop()", "x", ELEMENTS),
    ("list(range(1000))", "x.clear()", "x", ELEMENTS),
    ("[[n] for n in range(100)]", "x[70][0] = 0", "x[70]", ELEMENTS),
    ("[[1]]", "x[0] = [1]", "x", ELEMENTS),
    ("(1, ([],))", "x[1][0].append(1)", "x[1][0]", ELEMENTS),
    ("{}", "x['a'] = None", "x", ELEMENTS),
    ("{'a': 1}", "x['b'] = x.pop('a')", "x", ELEMENTS),
    ("{'a': 1, 'b': 1}", "x['a'] = x.pop('a')", "x", ELEMENTS),
    ("{'a': {3: []}}", "x['a'][3].append(1)", "x['a'][3]", ELEMENTS),
    ("{str(n): n for n in range(100)}", "x['70'] = 0", "x", ELEMENTS),
    ("{1, 2}", "x.add(3)", "x", ELEMENTS),
    ("collections.OrderedDict(a=1, b=2)", "x.move_to_end('a')", "x", ELEMENTS),
    ("collections.defaultdict(list)", "x['a']", "x", ELEMENTS),
    ("collections.deque([1, 2])", "x.rotate()", "x", ELEMENTS),
    ("collections.Counter('ab')", "x['a'] += 1", "x", ELEMENTS),
    ("Listing([1])", "x.append(2)", "x", ELEMENTS),
    ("Listing([1])", "x.note = 1", "x", "note"),
    ("Table(a=1)", "x['b'] = x.pop('a')", "x", ELEMENTS),
    ("types.SimpleNamespace(a=1)", "x.a = 2", "x", "a"),
    ("Plain()", "x.a = 2", "x", "a"),
    ("Plain()", "x.c = 2", "x", "c"),
    ("Plain()", "del x.a", "x", "a"),
    ("Plain()", "x.b.append(3)", "x.b", ELEMENTS),
    ("Box(a=Box(b={'c': [1]}))", "x.a.b['c'][0] = 2", "x.a.b['c']", ELEMENTS),
    ("Box()", "Box.size = 2", "x.__class__", "size"),
    ("Box", "Box.extra = 1", "x", "extra"),
    ("Box(a=1).method", "x.__self__.a = 2", "x.__self__", "a"),
    ("Slots(1)", "x.a = 2", "x", "a"),
    ("Slots(1)", "x.b = 2", "x", "b"),
    ("Slots([])", "x.a.append(1)", "x.a", ELEMENTS),
    ("cycle()", "x[0].a = 1", "x[0]", "a"),
    ("weakly()", "x[1].a = 2", "x[1]", "a"),
    ("counter()", "x()", "x.__closure__[0]", "cell_contents"),
    ("counter()", "x.__defaults__[0].append(1)", "x.__defaults__[0]", ELEMENTS),
    ("counter()", "x.calls = 1", "x", "calls"),
    ("functools.partial(max, [1])", "x.args[0].append(2)", "x.args[0]", ELEMENTS),
    ("bytearray(b'abc')", "x[1] = 0", "x", CONTENT),
    ("array.array('i', [1, 2])", "x[1] = 0", "x", CONTENT),
    ("io.BytesIO(b'abc')", "x.read(1)", "x", CONTENT),
    ("iter([1, 2])", "next(x)", "x", CONTENT),
    ("random.Random(1)", "x.random()", "x", CONTENT),
    ("threading.Lock()", "x.acquire()", "x", CONTENT),
    ("np.zeros(6)", "x[4] = 1", "x", CONTENT),
    ("np.zeros(6)", "x[4] = -0.0", "x", CONTENT),
    ("np.zeros(6)", "x.resize((2, 3))", "x", CONTENT),
    ("np.zeros(2_200_000)", "x[-1] = 1", "x", CONTENT),
    ("np.zeros((4, 4))[::-1, 1]", "x[0] = 1", "x", CONTENT),
    ("np.zeros(2, [('a', 'f8')])", "x['a'][1] = 1", "x", CONTENT),
    ("np.array([1, None], object)", "x[1] = 2", "x", ELEMENTS),
    ("np.array([{}, None], object)", "x[0]['a'] = 1", "x[0]", ELEMENTS),
    ("np.random.default_rng(1)", "x.random()", "x", CONTENT),
    ("pd.DataFrame({'a': [1.0, 2.0]})", "x.loc[1, 'a'] = 3.0", "x", CONTENT),
    ("pd.DataFrame({'a': [1.0, 2.0]})", "x['b'] = 1", "x", CONTENT),
    ("torch.zeros(6)", "x[4] = 1", "x", CONTENT),
    ("torch.zeros(6)", "x.numpy()[4] = 1", "x", CONTENT),
    ("torch.zeros(6)", "x.data.add_(1)", "x", CONTENT),
    ("torch.zeros(6)", "x.data = torch.ones(2)", "x", CONTENT),
    ("torch.zeros(2, 3)", "x.t_()", "x", CONTENT),
    ("torch.zeros(6)", "x.requires_grad_()", "x", "requires_grad"),
    ("torch.zeros(6)", "x.note = 1", "x", "note"),
    ("torch.zeros(6, requires_grad=True)", "x.sum().backward()", "x", "grad"),
    ("torch.zeros(6, requires_grad=True)", "x.register_hook(abs)", "x", "hooks"),
    ("torch.eye(2).to_sparse()", "x.values().mul_(2)", "x", CONTENT),
    ("network()", "x[0].weight.data[0] = 0", "x.0.weight", CONTENT),
    ("network()", "x[1].running_mean.add_(1)", "x.1.running_mean", CONTENT),
    ("network()", "x[1].eval()", "x.1", "training"),
    ("network()", "x[0] = nn.Identity()", "x._modules", ELEMENTS),
    ("network()", "x[0].register_forward_hook(print)", "x.0._forward_hooks", ELEMENTS),
]

# An object, and a use that leaves it as it was.
USES = [
    ("[1, [2]]", "x.append(3); x.pop()"),
    ("list(range(1000))", "x += range(9000); del x[1000:]"),
    ("{'a': [1]}", "x['a'] = x['a']; sorted(x.items())"),
    ("{1, 2}", "x.add(1)"),
    ("Plain()", "x.b, vars(x)"),
    ("Plain()", "copy.copy(x)"),
    ("Plain()", "x.c = 1; del x.c"),
    ("Plain()", "weakref.ref(x)"),
    ("Box(a=(1, 2))", "x.method(); gc.collect(0)"),
    ("Slots([1])", "copy.deepcopy(x)"),
    ("cycle()", "repr(x)"),
    ("Mode", "Mode.A | Mode.B, ~Mode.A"),
    ("functools.cache(lambda n: n)", "x(1)"),
    ("functools.singledispatch(lambda n: n)", "x(1)"),
    ("[random, pickle.dumps, int]", "random.random()"),
    ("bytearray(b'abc')", "x[0] = 97"),
    ("threading.Lock()", "x.acquire(); x.release()"),
    ("np.full(6, np.nan)", "x[:] = x.copy(); x.sum()"),
    ("np.zeros(0)", "x[:] = 1"),
    ("pd.DataFrame({'a': [1.0, 2.0]})", "x['a'].sum(), x.loc[1]"),
    ("torch.ones(6)", "x.mul_(1); x[1:].sum()"),
    ("torch.eye(2).to_sparse()", "x.to_dense()"),
    ("network().eval()", "x(torch.ones(2, 2)), x.state_dict()"),
]
