import functools

import pytest

from nbgpu._objects.ledger import CONTENT, ELEMENTS, Ledger, is_same, label, reachable
from nbgpu._objects.parts import part_at
from tests.objects.cases import CHANGES, USES, Cell, rows


def ledger_of(value, **options):
    ledger = Ledger(**options)
    ledger.add([("x", value)])
    return ledger


def changes_in(ledger):
    return [(label(node.path), aspects) for node, aspects in ledger.changes()]


@pytest.mark.parametrize(("code", "change", "where", "aspect"), rows(CHANGES))
def test_a_change_is_found_in_its_place_until_it_is_noted(code, change, where, aspect):
    cell = Cell(code)
    ledger = ledger_of(cell.x)
    assert changes_in(ledger) == []
    cell.run(change)
    assert changes_in(ledger) == [(where, {aspect})]
    ledger.note([node for node, _ in ledger.changes()])
    assert changes_in(ledger) == []


@pytest.mark.parametrize(("code", "use"), rows([*USES, ("[1000.5]", "x[0] = float('1000.5')")]))
def test_a_use_is_no_change(code, use):
    cell = Cell(code)
    ledger = ledger_of(cell.x)
    cell.run(use)
    assert changes_in(ledger) == []


@pytest.mark.parametrize("code", [*dict.fromkeys(row[0] for row in CHANGES), "{(1, 2): [], Box(): []}"])
def test_each_path_leads_to_its_object(code):
    root = Cell(code).x
    nodes = ledger_of(root).nodes.values()
    assert nodes
    for node in nodes:
        assert functools.reduce(part_at, node.path[1:], root) is node.value


def test_an_object_has_the_first_of_its_shortest_paths():
    shared = []
    ledger = Ledger()
    ledger.add([("a", [[shared]]), ("b", {"p": shared, "q": shared}), ("c", [shared])])
    assert ledger.nodes[id(shared)].path == ("b", ("p",))


def test_an_object_under_two_names_has_the_first():
    shared = []
    assert [node.path for node in Ledger().add([("a", shared), ("b", shared)])] == [("a",)]


def test_an_element_of_a_set_is_watched_though_it_has_no_path():
    cell = Cell("{Plain()}")
    ledger = ledger_of(cell.x)
    cell.run("next(iter(x)).b.clear()")
    assert [(node.path, aspects) for node, aspects in ledger.changes()] == [(None, {ELEMENTS})]


def test_only_new_objects_are_added():
    old, new = [], []
    ledger = ledger_of(old)
    assert [node.path for node in ledger.add([(0, [old, new, 1, int])])] == [(0,), (0, 1)]
    assert ledger.nodes[id(old)].path == ("x",)


def test_a_skipped_object_is_not_looked_into():
    skipped = [[]]
    root = [skipped]
    assert list(ledger_of(root, skip={id(skipped)}).nodes) == [id(root)]


def test_an_untracked_object_has_a_path_and_no_changes():
    root, ledger = [[]], Ledger()
    ledger.add([("x", root)], is_tracked=False)
    root[0].append(1)
    assert ledger.nodes[id(root[0])].path == ("x", 0)
    assert ledger.changes() == []


def test_only_the_given_nodes_are_checked():
    root = [[], []]
    ledger = ledger_of(root)
    for part in root:
        part.append(1)
    second = ledger.nodes[id(root[1])]
    assert ledger.changes([second]) == [(second, {ELEMENTS})]


def test_the_owners_pickle_tells_of_a_part_that_has_none():
    cell = Cell("Box(parts=(n for n in range(3)), size=1)")
    cell.run("Box.__getstate__ = lambda self: {'size': self.size}")
    ledger = ledger_of(cell.x)
    assert changes_in(ledger) == []
    cell.run("x.size = 2")
    assert changes_in(ledger) == [("x", {CONTENT})]


def test_what_is_reachable_leaves_out_constants_and_what_lies_behind_a_stop():
    behind, beside = [], {}
    stop = [behind]
    root = [stop, (beside,), (1, "text"), int, pytest]
    assert list(reachable([root, 1], stop={id(stop)})) == list(map(id, [root, stop, root[1], beside]))
    assert id(behind) in reachable([root])


@pytest.mark.parametrize(
    ("path", "text"),
    [
        (("x",), "x"),
        (("x", "a", 0, ("key",), (3,)), "x.a[0]['key'][3]"),
        (("net", "_modules", ("head",), "_parameters", ("weight",), "grad"), "net.head.weight.grad"),
    ],
)
def test_a_path_is_shown_as_code(path, text):
    assert label(path) == text


@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [(1e3, float("1e3"), True), ((1, "a"), tuple([1] + ["a"]), True), (1, 1.0, False), ([], [], False)],
)
def test_only_constants_are_the_same_by_being_equal(one, other, expected):
    assert is_same(one, other) == expected
