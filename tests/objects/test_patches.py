import pickle

import pytest

from nbgpu._objects.patches import apply_patch, patch_of, snapshot
from tests.objects.cases import Cell, rows

# An object, a change to it, the kind of its patch (which records store), and code that tells its state.
PATCHES = [
    ("[1, 2]", "x[:] = [3]", "parts", "x"),
    ("{'a': 1, 'b': 2}", "del x['a']; x['c'] = 3", "parts", "list(x.items())"),
    ("{1, 2}", "x ^= {2, 3}", "parts", "x"),
    ("collections.OrderedDict(a=1, b=2)", "x.move_to_end('a')", "parts", "list(x.items())"),
    ("collections.deque([1, 2], 2)", "x.append(3)", "parts", "list(x), x.maxlen"),
    ("collections.Counter('ab')", "x.update('bc')", "parts", "dict(x)"),
    ("Listing([1])", "x.append(2); x.note = 3", "parts", "list(x), vars(x)"),
    ("Plain()", "del x.a; x.c = 3", "parts", "vars(x)"),
    ("Slots(1)", "del x.a; x.b = 2", "parts", "getattr(x, 'a', None), getattr(x, 'b', None)"),
    ("counter().__closure__[0]", "x.cell_contents = 5", "parts", "x.cell_contents"),
    ("bytearray(b'abc')", "x += b'd'", "bytes", "bytes(x)"),
    ("io.BytesIO(b'abc')", "x.write(b'd')", "state", "x.getvalue(), x.tell()"),
    ("random.Random(1)", "x.random()", "state", "x.getstate()"),
    ("np.zeros(4)", "x[1] = 2", "array", "x.tolist()"),
    ("np.arange(4)", "x.resize((2, 2))", "array", "x.tolist()"),
    ("np.random.default_rng(1)", "x.random()", "bits", "x.bit_generator.state"),
    ("pd.DataFrame({'a': [1, 2]})", "x['b'] = x.pop('a') * 2", "frame", "x.to_dict()"),
    ("torch.zeros(2)", "x[1] = 2; x.note = 3", "tensor", "x.tolist(), vars(x)"),
    ("torch.zeros(2)", "x.data = torch.ones(3).double()", "tensor", "x.tolist(), x.dtype"),
    ("torch.ones(2)", "x.requires_grad_().sum().backward()", "tensor", "x.requires_grad, str(x.grad)"),
]


@pytest.mark.parametrize(("code", "change", "kind", "state"), rows(PATCHES))
def test_a_patch_makes_another_object_equal(code, change, kind, state):
    in_worker, at_home = Cell(code), Cell(code)
    in_worker.run(change)
    assert at_home.value(state) != in_worker.value(state)
    patch = pickle.loads(pickle.dumps(patch_of(in_worker.x)))
    assert patch[0] == kind
    apply_patch(at_home.x, patch)
    assert at_home.value(state) == in_worker.value(state)


@pytest.mark.parametrize("code", ["np.zeros(4)", "torch.zeros(4)"])
def test_views_see_a_patch(code):
    changed, target = Cell(code).x + 1, Cell(code).x
    view = target[2:]
    apply_patch(target, patch_of(changed))
    assert view.tolist() == [1, 1]


@pytest.mark.parametrize("code", ["(n for n in range(3))", "threading.Lock()", "counter()", "Box().method"])
def test_some_objects_have_no_patch(code):
    assert patch_of(Cell(code).x) is None


@pytest.mark.parametrize(
    ("code", "change", "state"),
    [
        ("np.zeros((2, 3)).T", "x += 1", "x.tolist(), x.strides"),
        ("pd.DataFrame({'a': [1]})", "x.loc[0, 'a'] = 2", "x.to_dict()"),
        ("torch.zeros(2)", "x += 1", "x.tolist()"),
        ("nn.Parameter(torch.ones(2))", "x.sum().backward()", "type(x), x.requires_grad, str(x.grad)"),
    ],
)
def test_later_writes_do_not_reach_a_snapshot(code, change, state):
    cell = Cell(code)
    before, same = cell.value(state), snapshot(cell.x)
    cell.run(change)
    assert cell.value(f"lambda x: ({state})")(same) == before != cell.value(state)


def test_any_other_object_is_its_own_snapshot():
    value = [1]
    assert snapshot(value) is value
