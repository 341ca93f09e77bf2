import asyncio
import contextlib
import inspect
import marshal
import traceback

import pytest
from IPython.core.inputtransformer2 import TransformerManager

from nbgpu._code.body import compile_body, is_async, run_body

transform = TransformerManager().transform_cell


def run(source, item=3, target="i", **namespace):
    return run_body(marshal.loads(marshal.dumps(compile_body(source, target).code)), namespace, item)


@pytest.mark.parametrize(
    ("source", "value"),
    [
        ("x = i + 1\nx * 2", 8),
        ("'text'", "text"),
        ("x = i", None),
        ("", None),
        ("    x = i\n    x + 1", 4),
        ("if i > 2:\n  return 'big'\n'small'", "big"),
        ("if i > 2:\n  continue\n'small'", None),
        ("for a in range(9):\n  while True:\n    if a == i: return a\n    break\n-1", 3),
        ("for a in range(2):\n  if a == i: return a\n-1", -1),
        ("for a in ():\n  pass\nelse:\n  return 1\n2", 1),
        ("for b in 'x':\n  for a in (): pass\n  else: return 1\n2", 1),
        ("log = []\ntry:\n  return log\nexcept BaseException:\n  log += [0]\nfinally:\n  log += [1]", [1]),
        ("x: int = 2\nfrom math import *\nreturn floor(x) + locals()['i']", 5),
        ("def f():\n  return i\nf() + 1", 4),
        ("global i\ni", 3),
        ("from __future__ import annotations\nx: Unknown = i\nx", 3),
        ("if i < 0: 'a'\nelif i < 9: 'b'\nelse: 'c'", "b"),
        ("with memoryview(b'ab') as view:\n  view[0]", 97),
        ("try: 1 / 0\nexcept ZeroDivisionError: 'caught'\nfinally: 'no'", "caught"),
        ("try: 'no'\nexcept OSError: 'no'\nelse: 'fine'", "fine"),
        ("match i:\n  case 3: 'three'\n  case _: 'other'", "three"),
    ],
)
def test_value(source, value):
    assert run(source) == value


def test_an_error_on_the_way_out_cancels_a_return():
    @contextlib.contextmanager
    def failing():
        yield
        raise OSError

    assert (
        run("for a in 'x':\n  try:\n    with failing(): return 1\n  except OSError: pass\n2", failing=failing)
        == 2
    )


def test_any_for_target():
    assert run("a, b, c", (1, (2, 3, 4)), "a, (b, *c)") == (1, 2, [3, 4])
    assert run("1", None, None) == 1


@pytest.mark.parametrize("ending", ["x", "for _ in 'a': return x", "1 / 0"])
def test_names_are_globals_and_none_of_ours_stay(ending):
    namespace = {}
    exec("def notebook_function(): return i + y", namespace)
    body = compile_body(f"y = 1\nx = notebook_function()\n{ending}", "i")
    with contextlib.suppress(ZeroDivisionError):
        run_body(body.code, namespace, 2)
    assert namespace["x"] == 3
    assert set(namespace) == {"__builtins__", "notebook_function", *body.stores}


def test_await():
    body = compile_body("import asyncio\nreturn await asyncio.sleep(0, i)", "i")
    assert is_async(body.code)
    assert not is_async(compile_body("async def f(): await g()", "i").code)
    assert asyncio.run(run_body(body.code, {}, 5)) == 5


@pytest.mark.parametrize(
    ("source", "has_value"),
    [
        ("i", True),
        ("x = i", False),
        ("return", False),
        ("if i: return 1\nx = 1", True),
        ("for a in i: a", False),
    ],
)
def test_has_value(source, has_value):
    assert compile_body(source, "i").has_value == has_value


@pytest.mark.parametrize(
    ("source", "line"),
    [("\n\nx = 1\n1 / 0\n", 5), ("  x = 1\n  1 / 0", 3), ("if 0:\n  !a \\\n  b\n1 / 0", 5)],
)
def test_tracebacks_count_lines_as_the_cell_does(source, line):
    with pytest.raises(ZeroDivisionError) as caught:
        run_body(compile_body(source, "i", transform).code, {}, 0)
    frame = traceback.extract_tb(caught.tb)[-1]
    assert (frame.lineno, frame.line) == (line, "1 / 0")


def test_functions_have_their_source():
    assert inspect.getsource(run("def f():\n    return 1\nf")) == "def f():\n    return 1\n"


def test_the_filename_follows_the_content():
    names = [compile_body(*cell).filename for cell in [("i", "i"), ("i", "i"), ("i", "j"), ("i + 1", "i")]]
    assert names[0] == names[1]
    assert len(set(names)) == 3


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1 +", "invalid syntax"),
        ("if i: break", "side by side"),
        ("x = yield i", "cannot 'yield'"),
        ("class C: return 1", "outside function"),
        ("%%time", "first line"),
    ],
)
def test_syntax_errors_point_at_the_line(line, message):
    with pytest.raises(SyntaxError, match=message) as caught:
        compile_body(f"\n# comment\n{line}\n", "i", transform)
    assert (caught.value.lineno, caught.value.text) == (4, line + "\n")


def test_shell_commands_hint_at_their_names():
    assert {"a", "b"} <= compile_body("!echo {a} $b", "i", transform).facts.hinted
