import json

import pytest

from nbgpu._checkpoint import recipe
from nbgpu._checkpoint.recipes import changes
from nbgpu._code.body import compile_body

IMPORTS = """
import abc, argparse, dataclasses, enum, functools, operator, pathlib, typing
import numpy as np
import torch
"""
NET = """
class Block(torch.nn.Module):
    def forward(self, x):
        return x * @@
f = torch.nn.Sequential(torch.nn.Linear(2, 2), Block())
"""

# In each, `@@` is 1 in one session and 2 in the next. Beside it is what the error must name.
CASES = {
    "number": ("f = @@", "was 1 and is now 2"),
    "numpy number": ("f = np.float32(@@)", "was 1.0 and is now 2.0"),
    "string": ("f = 'run@@'", "was 'run1' and is now 'run2'"),
    "long string": ("f = 'x' * 1000 + '@@'", "sha256"),
    "huge number": ("f = 10 ** 5000 + @@", "sha256"),
    "path": ("f = pathlib.Path('data/@@')", "data/2"),
    "dict": ("f = {'lr': @@, 'data': torch.rand(3), 'tags': {'a', 'b'}}", "'lr': 2"),
    "cycle": ("f = [@@]; f.append(f)", "[2, ...]"),
    "namespace": ("f = argparse.Namespace(lr=@@)", "lr=2"),
    "function": ("def f(x):\n    return x + @@", "+ return x + 2"),
    "lambda": ("g, f, h = lambda x: x, lambda x: x + @@, lambda x: -x", "(lambda x: x + 2)"),
    "nested lambda": ("f = (lambda k: lambda x: x + k)(@@)", "(lambda x: x + k)(k=2)"),
    "default": ("k = @@\ndef f(x, a=k, *, b=k): pass", "a=2, b=2"),
    "closure": ("def make(k):\n    def add(x): return x + k\n    return add\nf = make(@@)", "k=2"),
    "partial": ("f = functools.partial(pow, exp=@@)", "exp=2"),
    "itemgetter": ("f = operator.itemgetter(@@)", "itemgetter[2]"),
    "builtin": ("f = [None, torch.sin, torch.cos][@@]", "cos"),
    "ufunc": ("f = [None, np.sin, np.cos][@@]", "cos"),
    "lru_cache": ("@functools.lru_cache\ndef f(x): return @@", "+ return 2"),
    "library decorator": ("@torch.no_grad()\ndef f(x): return @@", "+ return 2"),
    "no source": ("exec('def f(x): return x + @@')", "bytecode"),
    "callable": ("class C:\n    def __call__(self): return @@\nf = C()", "`C.__call__` changed"),
    "method": ("class C:\n    def m(self): pass\nc = C(); c.k = @@; f = c.m", "C(k=2)"),
    "slots": ("class C: __slots__ = ('k', 'unset')\nf = C(); f.k = @@", "C(k=2)"),
    "base class": ("class A(abc.ABC):\n    k = @@\nclass f(A): pass", "`A.k` was 1 and is now 2"),
    "property": ("class f:\n    @property\n    def k(self): return @@", "`f.k` changed"),
    "dataclass": ("@dataclasses.dataclass(slots=True)\nclass f:\n    k: int = @@", "`f.k` was 1"),
    "named tuple": ("class f(typing.NamedTuple):\n    k: int = @@", "`f.k` was 1"),
    "enum": ("class f(enum.Enum):\n    A = @@", "`f.A` was 1"),
    "layer": (NET, "`Block.forward` changed"),
}


@pytest.mark.parametrize("role", ["captured", "fn"])
@pytest.mark.parametrize(("source", "named"), CASES.values(), ids=CASES)
def test_a_recipe_outlasts_a_restart_and_shows_an_edit(session, source, named, role):
    def made_with(number):
        session.restart()
        session.run(IMPORTS + source.replace("@@", number))
        f = session.names["f"]
        return recipe(None, f, {}) if role == "fn" else recipe(None, None, {"f": f})

    first = made_with("1")
    assert made_with("1") == first
    assert named in "\n".join(changes(first, made_with("2")))


def of_body(source, target="i", **captured):
    return recipe(compile_body(source, target), None, captured)


def test_a_changed_body_shows_its_lines():
    [change] = changes(of_body("a = 1\na + i"), of_body("a = 1\na * i"))
    assert change.split("\n") == ["the cell's body changed:", "      - a + i", "      + a * i"]


def test_a_changed_target_is_a_change():
    assert changes(of_body("a - b", "a, b"), of_body("a - b", "a,b")) == []
    assert changes(of_body("a - b", "a, b"), of_body("a - b", "b, a")) == [
        "the cell's body was run `for a, b` and is now run `for b, a`"
    ]


def test_comments_and_layout_are_no_change(session):
    session.run("def f(x): return x+1")
    before = of_body("f( i )", f=session.names["f"])
    session.run("\n\ndef f(x):\n    # one more\n    return x + 1")
    assert changes(before, of_body("# go\n  f(i)\n", f=session.names["f"])) == []


def test_a_neighbour_on_the_line_is_no_change(session):
    before = recipe(None, session.value("(lambda x: x + 1, lambda x: 5)[0]"), {})
    assert recipe(None, session.value("[lambda x: 7, lambda x: x + 1][1]"), {}) == before


def test_a_class_whose_cell_was_run_again_is_no_change(session):
    cell = "class C:\n    def m(self): pass\n"
    session.run(cell + "c = C()")
    before = recipe(None, None, {name: session.names[name] for name in "cC"})
    session.run(cell)
    assert recipe(None, None, {name: session.names[name] for name in "cC"}) == before


def test_data_is_not_compared(session):
    session.run(IMPORTS + "import random")
    data = "dict(X=torch.rand(3), a=np.random.rand(3), rows=[random.random() for _ in range(20_000)])"
    assert recipe(None, None, session.value(data)) == recipe(None, None, {})


def test_a_setting_that_became_data_is_a_change():
    assert changes(of_body("k", k=1), of_body("k", k=object())) == ["`k` is no longer used, or is data"]


def test_secrets_stay_out_of_the_folder():
    made = of_body("1", url="https://user:" + "s3cr3t" * 5, password="hunter2", cfg={"api_key": "hunter3"})
    assert set(made.values) == {"url", "password", "cfg"}
    assert "s3cr3t" not in json.dumps(made.values) and "hunter" not in json.dumps(made.values)
