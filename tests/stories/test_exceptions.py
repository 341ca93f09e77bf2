"""An item's exception arrives as itself, however odd it is. So does the failure of its result."""

import re
import sys

import pytest

from tests.stories.marks import worker_pids

CLASSES = """
import dataclasses, json, subprocess, threading

class TwoArguments(Exception):
    def __init__(self, code, place):
        super().__init__(f"{code} at {place}")
        self.code = code

class Formats(Exception):
    def __init__(self, name):
        super().__init__(f"no such layer: {name}")

class KeywordOnly(OSError):
    def __init__(self, *, path):
        super().__init__(2, "missing", path)

class OwnNew(Exception):
    def __new__(cls, a, b):
        return super().__new__(cls)
    def __init__(self, a, b):
        super().__init__(a + b)

@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    step: int

class Slotted(Exception):
    __slots__ = ("step",)
    def __init__(self):
        self.step = 3

class Locked(Exception):
    def __init__(self):
        super().__init__("locked")
        self.lock, self.step = threading.Lock(), 3

class Empty(Exception):
    def __len__(self):
        return 0

class Undecided(Exception):
    def __bool__(self):
        raise TypeError("ambiguous")

class RefusesPickle(Exception):
    def __reduce__(self):
        raise SystemExit("no")

class BecomesAnother(Exception):
    def __reduce__(self):
        return int, ()

class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError

class Fatal(BaseException):
    pass

class OwnArgs(Exception):
    args = None

def throw(error):
    raise error

def caught(function):
    try:
        nbgpu.map(lambda _: function(), [0])
    except BaseException as error:
        return error

def caught_here(function):
    try:
        function()
    except BaseException as error:
        return error
"""


@pytest.fixture(autouse=True)
def classes(notebook):
    notebook.run(CLASSES)


@pytest.mark.parametrize(
    ("code", "members"),
    [
        ("throw(TwoArguments(7, 'conv'))", "e.args, str(e), e.code"),
        ("throw(Formats('fc'))", "e.args, str(e)"),
        ("throw(KeywordOnly(path='a.pt'))", "e.args, str(e), e.errno, e.filename"),
        ("throw(OwnNew(1, 2))", "e.args, str(e)"),
        ("throw(Frozen(3))", "e.args, str(e), e.step"),
        ("throw(Slotted())", "e.args, e.step"),
        ("throw(Locked())", "e.args, str(e), e.step"),
        ("throw(Empty('nothing'))", "e.args"),
        ("throw(Undecided('maybe'))", "e.args"),
        ("throw(RefusesPickle(1))", "e.args"),
        ("throw(BecomesAnother(1))", "e.args"),
        ("throw(Unprintable(1))", "e.args"),
        ("throw(Fatal(1))", "e.args"),
        ("throw(OwnArgs('text'))", "str(e)"),
        ("throw(ValueError('\\udc80 \\0 é'))", "e.args"),
        ("throw(ValueError('x' * 3_000_000))", "len(str(e))"),
        ("open('/no/such/file')", "e.args, str(e), e.errno, e.filename"),
        ("b'\\xff'.decode()", "e.args, str(e), e.object, e.start"),
        ("json.loads('{')", "e.args, str(e), e.pos, e.doc"),
        ("compile('1 +* 2', 'f.py', 'exec')", "e.args, str(e), e.lineno, e.text"),
        ("__import__('no_such_module')", "e.args, str(e), e.name"),
        ("threading.Lock().colour", "e.args, str(e), e.name"),
        ("subprocess.run([sys.executable, '-c', 'exit(4)'], check=True)", "str(e), e.returncode, e.cmd"),
        ("__import__('numpy').zeros(2).sum(axis=3)", "str(e), e.axis"),
        ("__import__('numpy').empty(2**60, 'u1')", "str(e), e.shape"),
        ("throw(__import__('asyncio').CancelledError('by itself'))", "e.args"),
    ],
)
def test_an_exception_arrives_as_the_plain_call_raises_it(notebook, code, members):
    notebook.run(f"errors = [catch(lambda: {code}) for catch in (caught, caught_here)]")
    assert notebook.value("type(errors[0]) is type(errors[1]) or repr(errors[0])") is True
    remote, local = notebook.value(f"[({members}) for e in errors]")
    assert remote == local


def test_what_cannot_travel_is_left_out_or_described(notebook):
    assert notebook.value("hasattr(caught(lambda: throw(Locked())), 'lock')") is False
    notebook.run("e = caught(lambda: throw(ValueError('held', threading.Lock())))")
    assert notebook.value("type(e).__name__, e.args[0]") == ("ValueError", "held")
    assert re.fullmatch(r"\('held', <unlocked _thread.lock object at \w+>\)", notebook.value("str(e)"))


def test_a_class_that_the_notebook_cannot_have_becomes_a_remote_error(notebook):
    cell = notebook.fail("""%%gpu_map i in range(1)
import types
module = sys.modules["only_here"] = types.ModuleType("only_here")
module.Rare = type("Rare", (Exception,), {"__module__": "only_here", "lock": threading.Lock()})
raise module.Rare("the text")""")
    assert (cell.error, cell.message) == ("RemoteError", "Rare: the text")
    assert "raise module.Rare" in cell.traceback


@pytest.mark.parametrize(
    ("code", "shown"),
    [
        ("next(iter([]))", "StopIteration()"),
        ("sys.exit(3)", "SystemExit(3)"),
        ("throw(KeyboardInterrupt())", "KeyboardInterrupt()"),
    ],
)
def test_what_would_end_a_loop_or_the_kernel_becomes_a_remote_error(notebook, code, shown):
    before = worker_pids(notebook)
    cell = notebook.fail(f"%%gpu_map i in range(1)\n{code}")
    assert cell.error == "RemoteError" and shown in cell.message and code in cell.traceback
    assert worker_pids(notebook) == before


def test_a_chain_keeps_its_links_and_their_lines(notebook):
    cell = notebook.fail("""%%gpu_map i in range(1)
try:
    try:
        {}["key"]
    except KeyError:
        raise Locked()
except Locked as error:
    raise TwoArguments(1, "top") from error""")
    notebook.run("e = nbgpu.last().errors[0]")
    assert notebook.value("type(e.__cause__) is Locked, e.__cause__.__context__.args") == (True, ("key",))
    assert all(text in cell.traceback for text in ('{}["key"]', "raise Locked()", "direct cause"))


def test_a_chain_that_loops_or_is_endless_is_cut(notebook, write):
    write("imported", "")  # A cluster then goes through the chain, to rename the module's frames.
    notebook.run("""
import imported
def chain(length):
    errors = [ValueError(n) for n in range(length)]
    for error, cause in zip(errors, errors[1:] + errors[:1]):
        error.__cause__ = error.__context__ = cause
        error.__suppress_context__ = False
    raise errors[0]
short, long = caught(lambda: chain(2)), caught(lambda: chain(5000))""")
    assert notebook.value("short.__cause__.args, short.__cause__.__cause__") == ((1,), None)
    assert notebook.value("long.__cause__.__cause__.args, long.__context__.args") == ((2,), (1,))


@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs exception groups")
def test_a_group_keeps_its_members(notebook):
    notebook.run("""
def work(_):
    inner = ExceptionGroup("inner", [Locked(), caught_here(lambda: 1 / 0)])
    raise ExceptionGroup("outer", [TwoArguments(1, "a"), inner])
seen = []
try:
    nbgpu.map(work, [0])
except* TwoArguments as group:
    seen += [group.message, group.exceptions[0].code]
except* (Locked, ZeroDivisionError) as group:
    locked, division = group.exceptions[0].exceptions
    seen += [locked.step, division.__traceback__.tb_frame.f_code.co_name]""")
    assert notebook.value("seen") == ["outer", 1, 3, "caught_here"]


def test_the_traceback_has_the_users_lines_the_item_and_nothing_of_nbgpu(notebook):
    notebook.run("def inner(rate):\n    return json.loads(rate)")
    cell = notebook.fail("%%gpu_map rate in ['1', 'fast']\nbefore = 0\ninner(rate)  # in the body")
    places = [cell.traceback.index(text) for text in ("# in the body", "json.loads(rate)", "decoder.py")]
    assert places == sorted(places) and "nbgpu/_" not in cell.traceback
    assert "item 1 ('fast')" in cell.traceback + cell.text


def test_the_traceback_points_at_the_line_that_raised(notebook):
    notebook.run("import traceback\ndef share(people):\n    total = 12\n    return total // people")
    text = notebook.fail("nbgpu.map(share, [0])").traceback
    assert re.search(r" in share.*-> 4 +return total // people", text, re.DOTALL)
    plain = notebook.value("traceback.format_tb(nbgpu.last().errors[0].__traceback__)[-1]")
    assert plain.endswith("line 4, in share\n    return total // people\n")


def test_endless_recursion_is_an_ordinary_error(notebook):
    notebook.run("def down(n): return down(n + 1)")
    cell = notebook.fail("%%gpu_map i in range(1)\ndown(0)")
    assert cell.error == "RecursionError" and "down(n + 1)" in cell.traceback


@pytest.mark.parametrize(
    ("result", "reason"),
    [
        ("{'log': [threading.Lock()]}", "result['log'][0] is a _thread.lock"),
        ("(n for n in 'ab')", "result is a generator"),
        ("[open(os.devnull, 'w')]", "result[0] is an open file"),
        ("Returns(lambda: throw(SystemExit('no')))", "SystemExit"),
        ("Returns(lambda: throw(Unprintable()))", "Unprintable"),
        ("Returns(lambda: (int, ('text',)))", "cannot be rebuilt in the notebook: ValueError"),
        ("Returns(lambda: (sys.exit, (1,)))", "cannot be rebuilt in the notebook: SystemExit"),
        ("Returns(lambda: (throw, (Unprintable(),)))", "cannot be rebuilt in the notebook: Unprintable"),
        ("functools.reduce(lambda a, _: [a], range(100_000), [])", "RecursionError"),
        ("functools.reduce(lambda a, _: (a,), range(100_000), ())", "RecursionError"),
    ],
)
def test_a_result_that_cannot_travel_fails_only_its_own_item(notebook, result, reason):
    notebook.run("""
import functools
class Returns:
    def __init__(self, reduce):
        self.reduce = reduce
    def __reduce__(self):
        return self.reduce()""")
    notebook.run(f"%%gpu_map i in range(100) -o r --keep-going\n{result} if i == 60 else [i]")
    assert notebook.value("r.completed") == {i: [i] for i in range(100) if i != 60}
    cell = notebook.fail("raise r.errors[60]")
    assert cell.error == "TransferError" and reason in cell.message and "nbgpu/_" not in cell.traceback


def test_an_item_or_a_global_that_cannot_be_rebuilt_in_the_worker_is_explained(notebook):
    notebook.run("class Brittle:\n    def __reduce__(self): return int, ('text',)\nbrittle = Brittle()")
    notebook.run("%%gpu_map i in [1, Brittle(), 3] -o r --keep-going\ni")
    assert notebook.value("r.completed, type(r.errors[1]).__name__") == ({0: 1, 2: 3}, "TransferError")
    cell = notebook.fail("%%gpu_map i in range(3)\nbrittle")
    assert cell.error == "TransferError" and "%%gpu_setup" in cell.message and "'text'" in cell.message
    assert "nbgpu/_" not in cell.traceback
