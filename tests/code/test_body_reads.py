import contextlib
import textwrap
from random import Random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nbgpu._code.body import compile_body, run_body


@pytest.mark.parametrize(
    ("source", "reads"),
    [
        ("model = model.to(i)", "model"),
        ("x = 1; x + 1", ""),
        ("x += 1", "x"),
        ("x: T\nx", "T x"),
        ("del x", "x"),
        ("import a.b, c as d\nfrom e import f\na, c, d, f", "c"),
        ("if i: x = y = 1\nelse: x = 2\nx, y", "y"),
        ("if i: return\nelse: x = 2\nx", ""),
        ("for k in i: x = k\nx, k", "x k"),
        ("while True:\n  x = 1\n  if i: break\n  y = 1\nx, y", "y"),
        ("try: x = y = 1\nexcept E as e: x = e\nfinally: z = 1\nx, y, z", "E y"),
        ("try: x = 1\nfinally: x", "x"),
        ("with a as b: x = 1\nb, x", "a x"),
        ("with torch.no_grad(): x = 1\nx", "torch"),
        ("match i:\n  case P(x, [*y]) if x: z = y\n  case {**x}: z = 1\n  case x: pass\nx, z", "P z"),
        ("(x := 1) and (y := 1)\nx, y", "y"),
        ("{1: x, (x := 1): 2}", "x"),
        ("[y for k in k if (y := k)]", "k"),
        ("[lambda: k + a for k in i]\n", "a"),
        ("def f(a=b):\n  c = 1\n  return f(a, c, d, i)", "b d"),
        ("@wrap\ndef f(): f()", "wrap f"),
        ("class C(B):\n  a = a", "B a __name__"),
    ],
)
def test_reads(source, reads):
    assert set(compile_body(source, "i").reads) == set(reads.split())


def test_each_read_knows_what_is_assigned_everywhere_it_happens():
    body = compile_body("a = 1\nif i:\n  b = 1\n  f()\n  g()\nf()", "i")
    assert body.reads == {"f": {"i", "a"}, "g": {"i", "a", "b"}}


def test_a_target_may_read_names_too():
    body = compile_body("def f():\n  global b\n  b = 1", "config['lr'], a")
    assert (set(body.reads), body.stores) == ({"config"}, {"a", "b", "f"})


@pytest.mark.parametrize(
    ("source", "changed"),
    [
        ("out[i] = 1", "out"),
        ("out.append(i)\nout.append(2)", "out"),
        ("a[i], b[i] = 1, 2", "a b"),
        ("if i not in out: out[i] = len(out)", "out"),
        ("total += i", "total"),
        ("out = []\nout.append(i)", ""),
        ("i.append(1)", ""),
        ("cfg['lr'] = i\ntrain(cfg)", ""),
        ("x += 1; x", ""),
    ],
)
def test_write_backs(source, changed):
    assert compile_body(source, "i").write_backs.changed == set(changed.split())


NAMES = "abcd"
names = st.sampled_from(NAMES)


def forms(templates, **parts):
    def fill(template):
        used = {key: part for key, part in parts.items() if "{" + key + "}" in template}
        return st.fixed_dictionaries(used).map(lambda chosen: template.format(**chosen))

    return st.one_of([fill(template) for template in templates])


expressions = st.recursive(
    forms(["see({n})", "flip()", "risky()", "({n} := flip())"], n=names),
    lambda inner: forms(
        [
            "({e} and {f})",
            "({e} if {f} else {g})",
            "(flip() < bool({e}) < bool({f}))",
            "{{bool({e}): {f}, bool({g}): 0}}",
            "dict(x={e}, *[[(1, {f})]])",
            "[{e} for _ in some()]",
            "[see({n}) for {n} in [{m}]]",
            "(lambda: {e})()",
        ],
        **dict.fromkeys("efg", inner),
        n=names,
        m=names,
    ),
    max_leaves=3,
)
simple = forms(
    ["{e}", "{n} = {e}", "{n} = 1", "{n} |= 1", "del {n}", "import os as {n}", "if flip(): return {e}"]
    + [
        "if flip(): continue",
        "if flip(): raise KeyError",
        "def {n}(): return {e}\n{n}()",
        "class {n}: {m} = see({n})",
    ],
    e=expressions,
    n=names,
    m=names,
)


def compound(inner):
    return forms(
        [
            "if {e}:\n{x}\nelse:\n{y}",
            "for {n} in some():\n{x}\n  if flip(): break\n{y}\nelse:\n{z}",
            "while flip():\n{x}\n  if flip(): break\nelse:\n{y}",
            "try:\n{x}\n  risky()\n{y}\nexcept Exception as {n}:\n{z}",
            "try:\n  risky()\n{x}\nfinally:\n{y}",
            "with suppress(Exception) as {n}:\n  risky()\n{x}",
            "match some():\n case [{n}] if {e}:\n{x}\n case []:\n{y}",
        ],
        **dict.fromkeys("xyz", inner.map(lambda block: textwrap.indent(block, "  "))),
        e=expressions,
        n=names,
    )


def blocks(statements):
    return st.lists(statements, min_size=1, max_size=3).map("\n".join)


bodies = blocks(simple | compound(blocks(simple | compound(simple))))


def outcome(body, notebook_names, seed):
    """Run the body with some of the notebook's names, and record every use of their values."""
    random, uses = Random(seed), []

    class Value:
        def __init__(self, name):
            self.name = name

        def __or__(self, other):
            return self

    def see(value):
        uses.append(value.name if isinstance(value, Value) else None)
        return random.randrange(2)

    def risky():
        if random.random() < 0.3:
            raise KeyError

    namespace = {name: Value(name) for name in notebook_names}
    namespace.update(see=see, risky=risky, suppress=contextlib.suppress)
    namespace.update(flip=lambda: random.randrange(2), some=lambda: [0] * random.randrange(3))
    try:
        run_body(body.code, namespace, 0)
    except (KeyError, NameError, TypeError) as error:
        uses.append(type(error))
    return uses


@pytest.mark.filterwarnings("ignore:.* in a 'finally' block")
@settings(max_examples=300, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(bodies, names)
def test_a_body_cannot_tell_that_only_its_reads_were_sent(source, last):
    body = compile_body(f"{source}\nsee({last})", "i")
    for seed in range(10):
        assert outcome(body, set(body.reads) & set(NAMES), seed) == outcome(body, NAMES, seed)
