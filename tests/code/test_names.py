import textwrap

import pytest

from nbgpu._code.names import code_facts


def facts_of(block):
    namespace = {}
    exec("def f(i, v):\n" + textwrap.indent(block, "    "), namespace)
    return code_facts(namespace["f"].__code__)


@pytest.mark.parametrize(
    ("block", "reads"),
    [
        ("x = a + i\nreturn x.b", {"a"}),
        ("return lambda: [a + k for k in b]", {"a", "b"}),
        ("global a\ndel a", {"a"}),
        ("class C(Base):\n  size = size\n  def m(self): return b", {"Base", "size", "b", "__name__"}),
        ("class C:\n  x: int = 1\n  y = x", {"int", "__name__"}),
        ("class C:\n  if i: x = 1\n  y = x", {"x", "__name__"}),
        ("class C:\n  x = 1\n  del x\n  y = x", {"x", "__name__"}),
        ("class C:\n  try: x = a\n  except E: y = x", {"a", "E", "x", "__name__"}),
        ("class C:\n  x = 1\n  y = [x for _ in i]", {"x", "__name__"}),
    ],
)
def test_reads(block, reads):
    assert facts_of(block).reads == reads


def test_only_globals_count_as_stores():
    assert facts_of("global a\na = b = 1\nclass C: c = 1").stores == {"a"}
    assert code_facts(compile("a = 1\nclass C: c = 1", "cell", "exec")).stores == {"a", "C"}


def test_words_lead_to_submodules():
    facts = facts_of("return xml.dom, getattr(xml, 'sax'), ('etree.cElementTree', 'not a name')")
    assert facts.words == {"dom", "sax", "etree", "cElementTree"}


@pytest.mark.parametrize(
    ("block", "hinted", "dynamic"),
    [
        ("return eval('a + b')", {"a", "b"}, True),
        ("return [globals()[k] for k in ('a', 'b')]", {"a", "b"}, True),
        ("return vars()[i]", set(), True),
        ("get_ipython().system('echo {a} $b')", {"echo", "a", "b"}, False),
        ("return frame.query('x > @limit')", {"limit"}, False),
        ("return pd.eval('a + b')", {"a", "b"}, False),
        ("model.eval()\nprint('a b', vars(i))", set(), False),
    ],
)
def test_names_in_strings(block, hinted, dynamic):
    facts = facts_of(block)
    assert ({name for name in facts.hinted if name not in ("f", "locals", "listcomp")}, facts.dynamic) == (
        hinted,
        dynamic,
    )


@pytest.mark.parametrize(
    "block",
    [
        "out[i] = v",
        "out[key(i) + shift] = value",
        "out[i][other] = v",
        "out[i:other] = v",
        "out[i] += other",
        "out[a if i else b] = v",
        "out.append(work(v, k=other))",
        "out.append(a if i else b)",
        "out.extend([k for k in other if k])",
        "out[i].losses.append(v)",
        "out.update(a=other)",
        "out.update(**other)",
        "global out\nout += other",
        "global out\nout = out + v",
        "return lambda: out.append(v)",
    ],
)
def test_write_backs(block):
    assert facts_of(block).write_backs == {"out"}


@pytest.mark.parametrize(
    "block",
    [
        "v[out] = other",
        "v[i] = out[i]",
        "v[out + 1] += other",
        "out.copy()[i] = v",
        "make(i)[i] = v",
        "make()[i] = v",
        "v.append(out)",
        "return out.add(v)",
        "out.step()",
        "return low < i < high",
        "return make(low < i < high)",
        "out = []\nout.append(v)",
        "global out\nout = out.to(i)",
    ],
)
def test_not_write_backs(block):
    assert facts_of(block).write_backs == set()
