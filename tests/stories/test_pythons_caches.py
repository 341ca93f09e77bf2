"""What Python fills or empties by itself in a class or a function is no change to it."""

import pytest

from tests.stories.loop import mapped
from tests.stories.whole_loops import like_the_plain_loop, refusal

IMPORTS = "import dataclasses, enum, functools, gc, numbers, typing\n"
LOOP = "for i in range(4):\n  y = work(i)\n  out.append(y)"
# `replaced` keeps the first class alive until `collect`, so that the collector frees it in mid-loop.
REPLACED = """
class Run:
    y: int
    def scaled(self, by: int) -> int: return self.y * by
replaced, Run = [Run], dataclasses.dataclass(slots=True)(Run)
def collect():
    replaced.clear()
    gc.collect()
def work(i): return Run(i).scaled(2)
"""
BARE = "class Run:\n  size = 2\ndef work(i): return Run.size * i"
FLAGS = "class Mode(enum.Flag): A, B, C = 1, 2, 4\ndef work(i): return (Mode(i) | ~Mode.C).value"
DISPATCHER = """
@functools.singledispatch
def kind(x): return "other"
kind.register(numbers.Integral, lambda x: "whole")
def work(i): return kind(i), kind(i / 2)
"""
METHOD = """
class Run:
    @functools.singledispatchmethod
    def kind(self, x): return type(x).__name__
def work(i): return Run().kind(i)
"""

# By name: what defines `work`, and what the notebook does meanwhile.
HARMLESS = {
    "a class that a decorator has replaced is collected": (REPLACED, "collect()"),
    "a bare class is asked for annotations": (
        BARE,
        "Run.__annotations__, typing.get_type_hints(Run)",
    ),
    "an instance is first copied": (BARE, "copy.copy(Run())"),
    "flags are combined": (FLAGS, "Mode.A | Mode.C, ~Mode.B"),
    "a function dispatches": (DISPATCHER, "numbers.Real.register(type('New', (), {})), kind('')"),
    "a method dispatches": (METHOD, "Run().kind('')"),
}
CHANGES = {
    "an attribute of a class": (BARE, "Run.size = 3", "`Run`", "Run.size"),
    "annotations": (BARE, "Run.__annotations__['size'] = int", "`Run`", "list(Run.__annotations__)"),
    "an attribute of a flag": (FLAGS, "Mode.A.note = 1", "`Mode`", "hasattr(Mode.A, 'note')"),
    "an implementation": (DISPATCHER, "kind.register(float, str)", "`kind`", "kind(0.5)"),
}


def with_bookkeeping(definitions, statement):
    """Define `out`, whose `append` runs the statement."""
    log = f"class Log(list):\n  def append(self, y): {statement}; super().append(y)"
    return f"{IMPORTS}{definitions}\n{log}\nout = Log()"


@pytest.mark.parametrize("name", HARMLESS)
def test_a_loop_is_not_refused_for_it(notebook, name):
    like_the_plain_loop(notebook, with_bookkeeping(*HARMLESS[name]), LOOP, "list(out)")


@pytest.mark.parametrize("name", CHANGES)
def test_later_passes_see_a_real_change_by_the_bookkeeping(notebook, name):
    definitions, statement, _, read = CHANGES[name]
    before = with_bookkeeping(f"{definitions}\ndef work(i): return {read}", statement)
    like_the_plain_loop(notebook, before, LOOP, "list(out)")
    assert notebook.value("out[0] != out[1]")


@pytest.mark.parametrize("name", ["an attribute of a flag", "an implementation"])
def test_a_real_change_by_a_pass_is_refused(notebook, name):
    definitions, statement, variable, _ = CHANGES[name]
    message = refusal(notebook, f"{IMPORTS}{definitions}\ndef work(i): {statement}\nout = []", LOOP)
    assert f"a pass changes {variable[:-1]}" in message


def test_no_item_sees_what_another_has_registered_or_given_a_flag(notebook):
    notebook.run(IMPORTS + FLAGS + DISPATCHER)
    for read, change, expected in (
        ("kind(0.5)", "kind.register(float, str)", "other"),
        ("hasattr(Mode.A, 'note')", "Mode.A.note = j", False),
    ):
        assert mapped(notebook, f"seen = {read}\n{change}\nseen", "j in range(6)") == [expected] * 6


def test_an_input_is_not_warned_of_a_collection(notebook):
    notebook.run(f"{IMPORTS}{REPLACED}rows = [Run(k) for k in range(2000)]")
    cell = notebook.run("%%gpu_map j in (collect() or k for k in range(3)) -o out\nrows[j].scaled(2)")
    assert notebook.value("list(out), replaced") == ([0, 2, 4], [])
    assert "Warning" not in cell.text
