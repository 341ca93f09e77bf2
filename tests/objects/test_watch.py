import functools
import gc
import sys
import sysconfig

import pytest

from nbgpu._objects import watch as watch_module
from nbgpu._objects.watch import Watch
from tests.objects.cases import CHANGES, USES, Cell, rows

IS_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))

# A watch decides whether a copy can serve another item, so it also finds what a ledger lets pass.
SLIGHT_CHANGES = [
    ("[1000.5]", "x[0] = float('1000.5')"),
    ("[[1], [2]]", "x[1].insert(0, x[0].pop())"),
    ("Box()", "x.__class__ = OtherBox"),
    ("Slots(1)", "x.b = x.a; del x.a"),
    ("Box", "Box.__doc__ = 'new'"),
    ("counter()", "x.__name__ = 'new'"),
    ("collections.defaultdict(list)", "x.default_factory = set"),
    ("np.zeros(6)", "x.flags.writeable = False"),
    ("np.zeros(6)[:2]", "x.base[5] = 1"),
    ("torch.zeros(6)[:2]", "x.as_strided([6], [1])[5] = 1"),
    ("torch.zeros(6)", "x.data = x.clone()"),
    ("torch.zeros(6)", "x.numpy()"),
]
HOLDERS = [
    ("[[]]", "held = x"),
    ("[[]]", "held = x[0]"),
    ("Box(a={'b': Plain()})", "held = x.a['b'].b"),
    ("Box()", "held = x.method"),
    ("Box()", "held = vars(x)"),
    ("counter()", "held = x"),
    ("[np.zeros(6)]", "held = x[0][1:]"),
    ("[torch.zeros(6)]", "held = x[0].detach()"),
    ("network()", "held = x.state_dict()"),
]


@pytest.mark.parametrize(("code", "change"), rows([row[:2] for row in CHANGES] + SLIGHT_CHANGES))
def test_a_change_is_found(code, change):
    cell = Cell(code)
    watch = Watch([cell.x])
    assert not watch.has_changed()
    cell.run(change)
    assert watch.has_changed()


@pytest.mark.parametrize(("code", "use"), rows(USES))
def test_a_use_is_no_change(code, use):
    cell = Cell(code)
    watch = Watch([cell.x])
    cell.run(use)
    assert not watch.has_changed()


def test_what_cannot_be_read_counts_as_changed():
    assert Watch([[(n for n in range(3))]]).has_changed()


def test_a_skipped_object_may_change_but_not_be_replaced():
    skipped = [[]]
    root = [skipped]
    watch = Watch([root], skip={id(skipped)})
    assert watch.ids == {id(root)}
    skipped[0].append(1)
    skipped.append(1)
    assert not watch.has_changed()
    root[0] = list(skipped)
    assert watch.has_changed()


def test_the_content_of_an_owner_is_left_to_the_caller():
    cell = Cell("np.zeros(6)[1:]")
    watch = Watch([cell.x], owners={id(cell.x.base)})
    cell.run("x[0] = 1")
    assert not watch.has_changed()
    cell.run("x.flags.writeable = False")
    assert watch.has_changed()


@pytest.mark.parametrize(
    ("code", "is_small"),
    [
        ("Plain()", True),
        ("np.zeros(6)", True),
        ("[[] for _ in range(2000)]", False),
        ("np.zeros(10**6)", False),
    ],
)
def test_a_watch_knows_whether_its_check_is_quick(code, is_small):
    assert Watch([Cell(code).x]).is_small == is_small


@pytest.mark.parametrize(("code", "store"), rows(HOLDERS))
def test_a_new_holder_is_found_while_it_lasts(code, store):
    cell = Cell(code)
    watch = Watch([cell.x], skip=set(map(id, cell.value("Box, Plain"))))  # Their methods may be uncounted.
    gc.collect(1)
    watch.count_holders()
    cell.run(store)
    assert watch.is_held(thorough=False)
    cell.run("del held")
    assert not watch.is_held(thorough=False)


def test_a_function_that_only_a_generators_frame_holds_is_held():
    """A free-threaded Python does not count that reference."""
    cell = Cell("lambda: 1")
    cell.run("def keep(function): yield function")
    watch = Watch([cell.x])
    watch.count_holders()
    assert watch.is_held(thorough=True) == IS_FREE_THREADED
    cell.run("held = keep(x)")
    assert watch.is_held(thorough=True)


@pytest.mark.parametrize("count", [2**30 - 1, 2**32 - 1, 2**60])
def test_an_object_whose_references_are_not_counted_is_taken_to_be_held(monkeypatch, count):
    root, real = [[], []], sys.getrefcount
    monkeypatch.setattr(sys, "getrefcount", lambda value: count if value is root[1] else real(value))
    watch = Watch([root])
    watch.count_holders()
    assert watch.is_held(thorough=True)
    assert not watch.has_changed()


def test_the_memory_of_lists_is_read_wherever_there_is_a_gil():
    assert watch_module._can_read_lists() != IS_FREE_THREADED


@pytest.mark.parametrize("shift", [-8, -16])
@pytest.mark.parametrize("change", ["x[700] = []", "x[700].append(1)", "x.pop()"])
def test_lists_with_another_layout_are_compared_element_by_element(monkeypatch, shift, change):
    monkeypatch.setattr(watch_module, "_ELEMENTS_AT", watch_module._ELEMENTS_AT + shift)
    monkeypatch.setattr(
        watch_module, "_can_read_lists", functools.cache(watch_module._can_read_lists.__wrapped__)
    )
    assert not watch_module._can_read_lists()
    cell = Cell("[[n] for n in range(1000)]")
    watch = Watch([cell.x])
    assert not watch.has_changed()
    cell.run(change)
    assert watch.has_changed()


def test_garbage_is_no_holder():
    cell = Cell("[[]]")
    watch = Watch([cell.x])
    watch.count_holders()
    cell.run("ring = [x[0]]; ring.append(ring); del ring")
    assert not watch.is_held(thorough=True)
