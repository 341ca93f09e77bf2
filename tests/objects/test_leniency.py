import pytest

from nbgpu._objects.leniency import Leniency
from nbgpu._objects.watch import Watch
from tests.objects.cases import CHANGES, USES, Cell, rows

# `Tool` passes for a class of an installed package.
TOOL = """
class Tool:
    __module__ = "pytest"
    def __init__(self): self.rate, self.cache, self._memo, self._rows, self._calls = 0.5, {}, {}, [1], 0
    @functools.cached_property
    def table(self): return [1]
x = Tool()
"""
HOOK = "x[0].register_forward_hook(print)"  # Its table is private, and empty to begin with.


def verdicts(cell, code):
    """Whether a strict and a lenient watch find that the code has changed `x`."""
    watches = Watch([cell.x]), Watch([cell.x], leniency=Leniency())
    cell.run(code)
    return tuple(watch.has_changed() for watch in watches)


@pytest.mark.parametrize(("code", "change"), rows([row[:2] for row in CHANGES if row[1] != HOOK]))
def test_a_change_is_found(code, change):
    assert verdicts(Cell(code), change) == (True, True)


@pytest.mark.parametrize(("code", "use"), rows(USES))
def test_a_use_is_no_change(code, use):
    assert verdicts(Cell(code), use) == (False, False)


@pytest.mark.parametrize(
    ("use", "counts"),
    [
        ("x.cache['a'] = 1", False),
        ("x._memo['a'] = 1", False),
        ("x._calls += 1", False),
        ("x.table", False),
        ("x.rate = float('0.5')", False),
        ("x.rate = 0.1", True),
        ("x.extra = 1", True),
        ("x._rows.append(2)", True),
    ],
)
def test_in_a_librarys_object_only_public_attributes_and_filled_private_ones_count(use, counts):
    cell = Cell("None")
    cell.run(TOOL)
    assert verdicts(cell, use) == (True, counts)


@pytest.mark.parametrize("change", ["x.cache['a'] = 1", "x._calls += 1"])
def test_in_the_users_object_everything_counts(change):
    assert verdicts(Cell("Box(cache={}, _calls=0)"), change) == (True, True)


def test_annotations_that_python_makes_on_demand_do_not_count():
    assert verdicts(Cell("Box"), "Box.__annotations__") == (True, False)


def test_what_cannot_be_read_does_not_count():
    assert verdicts(Cell("[(n for n in range(3))]"), "") == (True, False)
