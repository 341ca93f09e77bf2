"""Notebook code that builds object graphs from recipes, changes them, and describes them in full."""

CODE = """
import collections, dataclasses, enum, functools, io, random, sys, threading, types, warnings
import numpy as np, pandas as pd, torch
warnings.filterwarnings("ignore", category=nbgpu.Warning)

class Box:
    size = 1
    def __init__(self, a, b): self.a, self.b = a, b
class OtherBox(Box): pass
class Slots:
    __slots__ = ("a", "b", "c")
    def __init__(self, a, b): self.a, self.b = a, b
class Listing(list): pass
@dataclasses.dataclass(eq=False)
class Record:
    a: object
    b: object
class Doubling:
    def __init__(self, size): self.w = np.ones(size)
    def __setstate__(self, state):
        vars(self).update(state)
        self.w *= 2

def closure(a, b):
    def function(x=[a]): return b
    return function
def view_of(a):
    if isinstance(a, torch.Tensor) and a.is_sparse: return a  # It cannot be sliced.
    return a[1:] if isinstance(a, (np.ndarray, torch.Tensor)) and a.ndim and len(a) > 1 else np.zeros(3)[1:]
def trained():
    layer = torch.nn.Linear(2, 2)
    adam = torch.optim.Adam(layer.parameters(), fused=True)
    layer(torch.ones(2)).sum().backward()
    return Box(layer, adam)

MAKERS = [
    lambda a, b: [a, b, 1], lambda a, b: [], lambda a, b: [*range(100), a], lambda a, b: (a, b),
    lambda a, b: {"a": a, "b": b}, lambda a, b: {}, lambda a, b: dict.fromkeys(map(str, range(100)), 1),
    lambda a, b: collections.OrderedDict(a=a, b=b), lambda a, b: collections.defaultdict(list, a=a),
    lambda a, b: collections.deque([a, b]), lambda a, b: {1, 2}, lambda a, b: Listing([a, b]),
    lambda a, b: types.SimpleNamespace(a=a, b=b), Box, Slots, Record, closure, lambda a, b: Box,
    lambda a, b: functools.partial(max, a, key=b), lambda a, b: bytearray(b"abc"),
    lambda a, b: io.BytesIO(b"abc"),
    lambda a, b: iter([1, 2, 3]), lambda a, b: random.Random(1), lambda a, b: np.random.default_rng(1),
    lambda a, b: np.arange(6.0), lambda a, b: np.arange(200_000.0), lambda a, b: view_of(a),
    lambda a, b: np.array([1, [a], None], dtype=object), lambda a, b: np.zeros(4, [("x", "f8")]),
    lambda a, b: torch.arange(6.0), lambda a, b: torch.arange(400_000.0),
    lambda a, b: torch.eye(2).to_sparse(),
    lambda a, b: trained(), lambda a, b: Doubling(3), lambda a, b: Doubling(200_000),
    lambda a, b: pd.DataFrame({"x": [1.0, 2.0], "s": ["a", "b"]}), lambda a, b: pd.Series([1, 2], ["p", "q"]),
]

def build(recipe):
    nodes = [1]
    for maker, a, b in recipe:
        nodes.append(MAKERS[maker % len(MAKERS)](nodes[a % len(nodes)], nodes[b % len(nodes)]))
    return nodes

def describe(x, seen):
    "All that an item can tell of `x`. `seen` collects the objects."
    if type(x) in (int, float, bool, str, type(None), types.BuiltinFunctionType): return repr(x)
    for position, earlier in enumerate(seen):
        if earlier is x: return position
    seen.append(x)
    each = lambda values: [describe(value, seen) for value in values]
    if isinstance(x, type): return x.__name__, getattr(x, "size", None), hasattr(x, "extra")
    if isinstance(x, torch.Tensor):
        parts = [x.grad, *vars(x).values()]
        dense = x.detach().to_dense().flatten().double()
        weighted = float(dense @ torch.arange(1.0, len(dense) + 1).double())
        state = x.shape, x.is_sparse or x.stride(), x.dtype, x.requires_grad, weighted
        return type(x).__name__, repr(state), len(x._backward_hooks or ()), each(parts)
    if isinstance(x, np.ndarray):
        if x.dtype == object: return x.shape, each(x.flat)
        flat = x.astype("f8").ravel()
        return x.shape, str(x.dtype), x.flags.writeable, float(flat @ np.arange(1.0, flat.size + 1))
    if isinstance(x, (pd.DataFrame, pd.Series)): return x.to_csv(), x.index.name, x.attrs.copy()
    if isinstance(x, types.FunctionType):
        cells = [cell.cell_contents for cell in x.__closure__ or ()]
        return each([x.__defaults__, *cells, *vars(x).values()])
    if isinstance(x, functools.partial): return each([x.args, x.keywords])
    if isinstance(x, random.Random): return hash(x.getstate()[1])
    if isinstance(x, np.random.Generator): return repr(x.bit_generator.state)
    if isinstance(x, io.BytesIO): return x.tell(), x.getvalue()
    if hasattr(x, "__next__"): return x.__length_hint__()
    if isinstance(x, dict): parts = [*x, *x.values(), getattr(x, "default_factory", None)]
    elif isinstance(x, Slots): parts = [getattr(x, name, "unset") for name in x.__slots__]
    else: parts = list(x) if isinstance(x, (list, tuple, set, collections.deque, bytearray)) else []
    own = getattr(x, "__dict__", {})
    return type(x).__name__, each(parts), list(own), each(own.values())

def rename(names):
    key = list(names.keys())[-1]
    names[f"{key}_"] = names.pop(key)
def to_end(names):
    key = next(iter(names.keys()))
    names.move_to_end(key) if hasattr(names, "move_to_end") else names.update({key: names.pop(key)})
def equal_value(x):
    keys = x if isinstance(x, dict) else range(min(len(x), 200))
    x[next(key for key in keys if x[key] is True or repr(x[key]) == "1")] = 1.0
def swap(x):
    x[[0, 1]] = x[[1, 0]]
def move_slot(x):
    x.c = x.b
    del x.b

CHANGES = [
    lambda x: x.append(0), lambda x: x.pop(), lambda x: x.reverse(), lambda x: x.add(3), lambda x: x.rotate(),
    lambda x: x.update(new=1), lambda x: x["absent"], lambda x: x.__setitem__(0, 7), lambda x: x.clear(),
    rename, to_end, equal_value, swap, move_slot, lambda x: rename(vars(x)), lambda x: to_end(vars(x)),
    lambda x: setattr(x, "extra", 1), lambda x: setattr(x, "a", 1.0), lambda x: setattr(x, "size", 2),
    lambda x: setattr(x, "__class__", OtherBox), lambda x: setattr(x, "default_factory", set),
    lambda x: setattr(x, "__defaults__", (1,)), lambda x: setattr(x.__closure__[0], "cell_contents", 2),
    next, lambda x: x.random(), lambda x: x.read(1), lambda x: x.__imul__(3),
    lambda x: setattr(x, "shape", (1, -1)), lambda x: setattr(x, "dtype", "i8"),
    lambda x: x.setflags(write=False), lambda x: setattr(x.dtype, "names", ["y"]),
    lambda x: x.numpy().__iadd__(1), lambda x: x.data.add_(1), lambda x: x.unsqueeze_(0), lambda x: x.t_(),
    lambda x: setattr(x, "data", x.data.view(1, -1)), lambda x: setattr(x, "data", x.data.view(torch.int32)),
    lambda x: x.requires_grad_(not x.requires_grad), lambda x: setattr(x, "grad", torch.ones_like(x)),
    lambda x: x.register_hook(abs), lambda x: x.resize_(100).fill_(1), lambda x: x._values().mul_(2),
    lambda x: x.step(), lambda x: x.zero_grad(), lambda x: x.eval(), lambda x: x.double(),
    lambda x: x.iloc.__setitem__(0, 5), lambda x: x.__setitem__("new", 1), lambda x: x.attrs.update(a=1),
    lambda x: setattr(x.index, "name", "n"), lambda x: x.sort_index(ascending=False, inplace=True),
]

def change(x, choice):
    "Make the first change, from `choice` on, that `x` allows, and give its number."
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for step in range(len(CHANGES)):
            try: CHANGES[(choice + step) % len(CHANGES)](x)
            except Exception: continue
            return (choice + step) % len(CHANGES)

def pick(seen, target):
    mutable = [x for x in seen[1:] if x is not list]
    return mutable[target % len(mutable)] if mutable else []

def run_item(action, target, choice, nodes):
    "Describe the graph, after changing what earlier items have stored. Then act on it."
    for stored in vars(sys).pop("stored", ()): change(stored, choice)
    seen = []
    description = describe(nodes, seen)
    x = pick(seen, target)
    if action == "change": change(x, choice)
    elif not isinstance(x, type):  # All copies have a class in common.
        if action == "store": sys.stored = [x]
        elif action == "store a view": sys.stored = [view_of(x)]
    return description
"""
