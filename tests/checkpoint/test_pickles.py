import pickle
import sys

import pytest

from nbgpu._util.errors import Warning, WorkerDied

CLASSES = """
import collections, dataclasses, enum
UNIT = 10

class Kind(enum.Enum):
    BIG = 1

@dataclasses.dataclass(frozen=True)
class Score:
    value: int
    kind: Kind = Kind.BIG

    def scaled(self):
        return Score(self.value * UNIT)

Pair = collections.namedtuple("Pair", "a b")
"""


@pytest.fixture
def saved(session, open_checkpoint):
    """Saves two results, and gives a function that loads them."""
    session.run(CLASSES)
    checkpoint = open_checkpoint()
    checkpoint.save("a", session.value("Score(1)"))
    checkpoint.save("b", session.value("Pair(Score(2), Kind.BIG)"))
    return lambda: open_checkpoint().load(["a", "b"], device=None)


def test_a_local_class_with_a_cached_property_is_stored(session, open_checkpoint):
    session.run("""
import functools
def make():
    class Lazy:
        @functools.cached_property
        def answer(self): return 42
    return Lazy()
""")
    open_checkpoint().save("a", session.value("make()"))
    session.restart()
    assert open_checkpoint().load(["a"], device=None)[0].answer == 42


def test_results_take_the_notebooks_class_and_leave_it_as_it_is(session, saved):
    session.restart()
    session.run(CLASSES.replace("* UNIT", "* -1"))
    results = saved()
    assert results == session.value("{0: Score(1), 1: Pair(Score(2), Kind.BIG)}")
    assert results[0].scaled().value == -1


def test_results_open_in_a_notebook_without_their_classes(session, saved):
    session.restart()
    session.run("Score = 'now a string'")
    score, pair = saved().values()
    assert (score.scaled().value, pair.a.value, pair.b.name) == (10, 2, "BIG")
    assert type(pair.a) is type(score)
    assert session.names["Score"] == "now a string" and "Pair" not in session.names


def test_a_stored_definition_never_rewrites_a_living_class(session, saved):
    session.run("Old = Score; del Score; Old.scaled = lambda self: 'patched'")
    assert saved()[0].scaled().value == 10
    assert session.value("Old(1).scaled()") == "patched"


def test_bytecode_of_another_python_is_not_run(session, saved, monkeypatch):
    session.restart()
    monkeypatch.setattr(sys.implementation, "cache_tag", "cpython-399")
    with pytest.warns(Warning, match="Score is not defined, and was saved by cpython-3"):
        assert saved() == {}


def test_plain_pickle_opens_a_result(session, saved, folder):
    assert pickle.loads(next(folder.glob("*/a.pkl")).read_bytes()) == session.value("Score(1)")


def test_closures_and_local_classes_keep_their_own_values(session, through_disk):
    session.run("""
        def make(k):
            class Local:
                def get(self): return k
            return Local(), lambda: k
    """)
    results = through_disk(session.value("[make(1), make(2)]"))
    assert [(instance.get(), function()) for instance, function in results] == [(1, 1), (2, 2)]


@pytest.mark.parametrize(
    "cell",
    [
        "for k in range(3):\n    class A: value = k\n    made.append(A())",
        "made += [type('A', (), {'value': k, '__module__': '__main__'})() for k in range(3)]",
    ],
    ids=["the last has the name", "none has the name"],
)
@pytest.mark.parametrize("restarts", [False, True])
def test_classes_of_one_name_keep_their_own_values(session, open_checkpoint, cell, restarts):
    session.run(f"made = []\n{cell}")
    checkpoint, made = open_checkpoint(), session.names["made"]
    for key, value in zip("abcd", [*made, made], strict=True):
        checkpoint.save(key, value)
    if restarts:
        session.restart()
    *apart, together = open_checkpoint().load("abcd", device=None).values()
    assert [each.value for each in apart] == [each.value for each in together] == [0, 1, 2]


def test_a_class_whose_cell_was_run_again_is_still_the_notebooks(session, open_checkpoint):
    session.run(CLASSES)
    score = session.value("Score(1)")
    session.run(CLASSES)
    open_checkpoint().save("a", score)
    session.restart()
    session.run(CLASSES)
    assert open_checkpoint().load(["a"], device=None) == {0: session.value("Score(1)")}


@pytest.mark.parametrize("data", ["bytes(20 << 20)", "__import__('threading').Lock()"])
def test_what_a_class_reads_does_not_burden_its_results(session, through_disk, folder, data):
    session.run(f"DATA = {data}\nclass Model:\n    def fit(self): return DATA")
    assert type(through_disk(session.value("Model()"))) is session.names["Model"]
    assert sum(path.stat().st_size for path in folder.rglob("*.pkl")) < 1000


def test_no_file_names_the_inside_of_nbgpu(session, through_disk, folder):
    session.run("from nbgpu import device\nclass Model:\n    def place(self): return device()")
    model, error = through_disk([session.value("Model()"), WorkerDied("why")])
    assert type(error) is WorkerDied
    contents = b"".join(path.read_bytes() for path in folder.rglob("*.pkl"))
    assert b"device" in contents and b"nbgpu._" not in contents
