import pytest

from nbgpu._objects.parts import is_opaque, part_at, parts, read_shallow
from tests.objects.cases import Cell

# An object, and the code for each of its parts by the key that leads to it.
PARTS = [
    ("[[], 1]", {0: "x[0]", 1: "1"}),
    ("{'a': [], 5: []}", {0: "'a'", ("a",): "x['a']", 2: "5", (5,): "x[5]"}),
    ("{None: []}", {0: "None", 1: "x[None]"}),
    ("collections.OrderedDict(a=[])", {0: "'a'", ("a",): "x['a']"}),
    ("Plain()", {"a": "1", "b": "x.b", "__class__": "Plain"}),
    ("Slots([])", {"a": "x.a", "__class__": "Slots"}),
    ("Listing([[]])", {0: "x[0]", "__class__": "Listing"}),
    ("Box", {"size": "1", "method": "Box.method"}),
    ("Box().method", {"__self__": "x.__self__", "__func__": "Box.method", "__class__": "type(x)"}),
    ("weakref.ref(Box)", {"referent": "Box", "__class__": "weakref.ref"}),
    ("bytearray(3)", {"__class__": "bytearray"}),
    ("np.zeros(3)", {"__class__": "np.ndarray"}),
    ("np.array([{}], object)", {0: "x[0]", "__class__": "np.ndarray"}),
]


@pytest.mark.parametrize(("code", "expected"), PARTS, ids=[row[0] for row in PARTS])
def test_each_part_comes_with_the_key_that_leads_to_it(code, expected):
    cell = Cell(code)
    found = dict(parts(cell.x, read_shallow(cell.x)))
    assert found.keys() == expected.keys()
    for key, part in found.items():
        assert part is cell.value(expected[key]) is part_at(cell.x, key)


def test_no_key_leads_to_an_element_of_a_set():
    assert list(parts({5}, read_shallow({5}))) == [(None, 5)]


def test_a_part_can_be_taken_from_an_earlier_state():
    cell = Cell("Table(a=1)")
    cell.run("x.note = 2")
    earlier = read_shallow(cell.x)
    cell.run("x.clear(); del x.note")
    assert [part_at(cell.x, key, earlier) for key in [("a",), "note"]] == [1, 2]


def test_reading_runs_none_of_the_objects_code():
    class Hostile(dict):
        def refuse(self, *args):
            raise AssertionError

        __getattribute__ = __iter__ = items = refuse

    assert read_shallow(Hostile(a=1)) == (["a", 1], {})


@pytest.mark.parametrize(
    ("code", "expected"),
    [("[]", False), ("Slots(1)", False), ("np.zeros(1)", False), ("bytearray()", True), ("iter([])", True)],
)
def test_an_object_with_state_in_c_is_opaque(code, expected):
    assert is_opaque(Cell(code).x) == expected
