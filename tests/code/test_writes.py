"""The list of a piece of code's writes, and what the analyses of cells and modules take from it."""

import ast
import dis
import textwrap

import pytest

from nbgpu._code.edits import edits_of
from nbgpu._code.module_facts import module_facts
from nbgpu._code.paths import path_of
from nbgpu._code.write_backs import write_backs_of_function
from nbgpu._code.writes import writes_in_bytecode, writes_in_tree


def described(writes):
    return sorted(f"{write.kind.name} {write.path} {write.callee}".strip() for write in writes)


def in_tree(source):
    return list(writes_in_tree(ast.walk(ast.parse(source))))


def in_bytecode(block):
    """The writes of a function that has no source."""
    namespace = {}
    exec("def f(i, v):\n" + textwrap.indent(block, "    "), namespace)
    code = namespace["f"].__code__
    return list(writes_in_bytecode(code, list(dis.get_instructions(code)), is_nested=False))


@pytest.mark.parametrize(
    ("source", "text", "variable", "dotted", "container"),
    [
        ("a", "a", "a", ("a",), "a"),
        ("a.b.c", "a.b.c", "a", ("a", "b", "c"), "a.b.c"),
        ("a.b['k'][i][1:]", "a.b['k'][?][?]", "a", (), "a.b"),
        ("a[...]", "a[Ellipsis]", "a", (), "a"),
        ("a[0].b", "a[0].b", "a", (), "a[0].b"),
        ("a.get(k).b", "a.get().b", "", (), "a.get().b"),
        ("(a + b).c", "?.c", "", (), "?.c"),
    ],
)
def test_paths(source, text, variable, dotted, container):
    path = path_of(ast.parse(source, mode="eval").body)
    assert (str(path), path.variable, path.dotted, str(path.container)) == (text, variable, dotted, container)


@pytest.mark.parametrize(
    ("source", "writes"),
    [
        ("a = b.c = v", ["ASSIGN a", "ASSIGN b.c"]),
        ("self.scores[name]: float = v", ["ASSIGN self.scores[?]"]),
        ("a, (b['k'], *c) = v", ["ASSIGN a", "ASSIGN b['k']", "ASSIGN c"]),
        ("a[b] = c[d]", ["ASSIGN a[?]"]),
        ("type(a).f = v", ["ASSIGN type().f"]),
        ("a.n += 1", ["AUGMENT a.n"]),
        ("del a, (b.c, d[0])", ["DELETE a", "DELETE b.c", "DELETE d[0]"]),
        ("for a, b.c in v: pass", ["BIND a", "BIND b.c"]),
        ("with v as a: pass", ["BIND a"]),
        ("[(a := b) for b in v]", ["BIND a", "LOCAL b"]),
        ("import a.b, c.d as e\nfrom f import g", ["DEFINE a", "DEFINE e", "DEFINE g"]),
        ("class A:\n  def b(c): d = c", ["ASSIGN d", "DEFINE A", "DEFINE b"]),
        ("try: pass\nexcept E as a: pass\nexcept F: pass", ["DEFINE a"]),
        ("match v:\n  case [a, _, *b]: pass\n  case {**c}: pass", ["DEFINE a", "DEFINE b", "DEFINE c"]),
        ("a['loss'].append(v)", ["METHOD a['loss'] append"]),
        ("a.setdefault(k, []).append(v)", ["METHOD a setdefault", "METHOD a.setdefault() append"]),
        ("a.weight.masked_fill_(m, 0)", ["METHOD a.weight masked_fill_"]),
        ("a.partial_fit(x)", ["METHOD a partial_fit"]),
        ("heapq.heappush(a.best, v)", ["ARGUMENT a.best heappush"]),
        ("a.get(k), append(a), a.append, a.__len__(), fill(a)", []),
    ],
)
def test_writes_in_a_tree(source, writes):
    assert described(in_tree(source)) == writes


def test_only_the_given_nodes_are_read():
    (statement,) = ast.parse("a = b.pop()").body
    assert described(writes_in_tree([statement])) == ["ASSIGN a"]
    assert described(writes_in_tree(statement.targets)) == ["BIND a"]


@pytest.mark.parametrize(
    "block",
    [
        "out[i] = v",
        "out.rows[i][v] = other",
        "out[i:v] = other",
        "out[i] += v",
        "out[i].losses.append(v if i else other)",
        "out.clear()",
        "return out.pop()",
        "out.model.fit(v)",
        "print(out[i], out.get(v))",
    ],
)
def test_bytecode_and_tree_agree(block):
    def facts(writes):
        return [(write.kind, write.path, write.callee, write.is_value_used) for write in writes]

    assert facts(in_bytecode(block)) == facts(in_tree(block))


def test_bytecode_lists_globals_and_attributes_but_no_locals():
    writes = in_bytecode("global a, b\nown = v\na = own\nb += 1\nv.c = 1\nown.append(v)")
    assert described(writes) == ["ASSIGN ?.c", "AUGMENT b", "BIND a", "BIND b"]


def test_a_write_has_its_line():
    block = "a[i] = v\n\nif v:\n    b.append(v)"
    assert [(write.name, write.line) for write in in_tree(block)] == [("a", 1), ("b", 4)]
    assert [(write.name, write.line) for write in in_bytecode(block)] == [("a", 2), ("b", 5)]


def test_write_backs_of_a_function_leave_out_what_it_owns_or_reads_afterwards():
    def function(filled, reread, passed):
        own = []
        own.append(1)
        filled[0] = 1
        reread.append(1)
        print(len(reread) + 1, reread[0])
        sorted(passed)

    found = write_backs_of_function(function.__code__)
    assert found.changed == {"filled"}
    assert ("passed", "sorted", 0) in found.passed


@pytest.mark.parametrize(
    ("source", "targets", "is_hidden"),
    [
        ("a.b.c = v", [("a.b.c", ())], False),
        ("a.b['k'][0], c[i] = v", [("a.b", ("k",)), ("c", (...,))], False),
        ("a.b.append(v)\nc.append(v)\na.d.update(v)", [("a.b", ()), ("c", (...,)), ("a.d", (...,))], False),
        ("a = self.b = a[0].c = v", [], False),
        ("type(a).f = v", [], True),
        ("setattr(a.b, 'c', v)", [("a.b.c", ())], True),
    ],
)
def test_edits_of_a_cell(source, targets, is_hidden):
    edits = edits_of(source, str)
    assert [(".".join(each.path), each.keys) for each in edits.targets] == targets
    assert edits.has_hidden_target == is_hidden


MODULE = b"""
RANK = int(os.environ["RANK"])
FOLDER = f"run{RANK}"
SIZE = 3

def model():
    global _model
    if _model is None:
        _model = load()
    return _model

def note(key, value):
    own = []
    own.append(value)
    if key not in LOG:
        LOG[key] = []
    LOG[key].append(value)
"""


def test_facts_of_a_module():
    facts = module_facts(MODULE)
    assert facts.assigned == {"_model"}
    assert facts.caches == {"_model": {"_model"}}
    assert facts.of_process == {"RANK", "FOLDER"}


def test_an_unpacking_in_a_module_writes_only_its_own_names():
    facts = module_facts(b"rank, size = get_rank(), 2\nRATE = 0.1\n")
    assert "rank" in facts.of_process and "RATE" not in facts.of_process
    facts = module_facts(b"def step(s):\n  if s.n > 3:\n    a, b = g()\n    s.best = a\n")
    assert facts.caches == {}
