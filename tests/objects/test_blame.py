import io

import pytest

from nbgpu._objects.blame import blame
from tests.objects.cases import Cell

REFUSAL = TypeError("cannot pickle '_thread.lock' object")

# Code that puts `lock` somewhere in `x`, and the way to it as the message has it.
WAYS = [
    ("x = lock", "x"),
    ("x = [1, (2, lock)]", "x[1][1]"),
    ("x = {'a': {(1, 2): lock}}", "x['a'][(1, 2)]"),
    ("x = {lock: 1}", "x's key"),
    ("x = {lock}", "x[0]"),
    ("x = collections.deque([lock])", "x[0]"),
    ("x = types.MappingProxyType({'a': lock})", "x['a']"),
    ("x = collections.namedtuple('Pair', 'a b')(1, lock)", "x.b"),
    ("x = Box(logger=Slots(lock))", "x.logger.a"),
    ("x = Box(far=[[lock]], near=[lock], later=[lock])", "x.near[0]"),
    ("x = cycle(); x[0].a = [lock]", "x[0].a[0]"),
    ("x = Box(); Box.lock = lock", "x.lock"),
    ("x = Box(a=lock).method", "x.__self__.a"),
    ("x = functools.partial(max, key=lock)", "x.keywords['key']"),
    ("x = lambda: lock", "x's global lock"),
    ("x = (lambda inner: lambda: inner)(lock)", "x's variable inner"),
    ("x = lambda a=lock: a", "x.__defaults__[0]"),
    ("x = Box(_modules={'head': Box(a=lock)})", "x.head.a"),
    ("x = random.Random(); x.a = lock", "x.a"),
    ("x = [Table(), [lock]]; Table.items = None", "x[1][0]"),
]


@pytest.mark.parametrize(("code", "way"), WAYS)
def test_the_message_has_the_shortest_way_to_the_culprit(code, way):
    cell = Cell("None")
    cell.run(f"lock = threading.Lock(); {code}")
    assert blame("x", cell.x, cell.value("lock"), REFUSAL) == f"{way} is a _thread.lock"


def test_what_travels_by_name_is_not_searched():
    assert blame("x", [pytest], pytest.approx, REFUSAL).startswith("pickling x raised TypeError: cannot")


@pytest.mark.parametrize(
    ("culprit", "error", "text"),
    [
        (io.StringIO(), REFUSAL, "x[0] is an open file"),
        (bytearray(), ValueError("no"), "x[0] is a bytearray (ValueError: no)"),
        ([], RecursionError(), "x is nested too deeply to be pickled (RecursionError)"),
    ],
)
def test_the_message_says_what_is_wrong(culprit, error, text):
    assert blame("x", [culprit], culprit, error) == text
