"""Which code may go without the checks after each item."""

import math
import os

import pytest

from nbgpu._runtime.reach import only_computes


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def f(i): return sum(math.sqrt(j) * K for j in range(i))", True),
        ("def g(t): return t.split()\ndef f(i): return len(g(str(i)))", True),
        ("def f(i): print(i)", False),
        ("def f(i): os.chdir('/')", False),
        ("def f(i): return [lambda: __import__('os')]", False),
        ("def f(i):\n    def g(): import torch\n    g()", False),
        ("def f(i, say=print): say(i)", False),
        ("def f(i): return len.__self__", False),
        ("def f(i): return model(i)", False),
    ],
)
def test_only_code_that_cannot_leave_a_trace(source, expected):
    namespace = {"math": math, "os": os, "K": 2, "model": print}
    exec(source, namespace)
    functions = [namespace[name] for name in "fg" if name in namespace]
    assert only_computes(None, functions, namespace) is expected


def test_such_items_still_have_their_own_globals_errors_and_random_numbers(notebook):
    notebook.run("import random; total = 0")
    cell = "%%gpu_map i in range(300) -o r --keep-going --seed 1\n"
    cell += "total = total + 6 // (i - 200)\ntotal, random.random()"
    notebook.run(cell)
    assert notebook.value("{i: v[0] for i, v in r.completed.items()}") == {
        i: 6 // (i - 200) for i in range(300) if i != 200
    }
    notebook.run("first = r")
    notebook.run(cell + " + 0 * os.getpid()")
    assert notebook.value("first.completed == r.completed, type(first.errors[200]).__name__") == (
        True,
        "ZeroDivisionError",
    )
