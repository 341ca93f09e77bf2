"""How a loop is divided, in the test's own process: the division needs only its text and `VARIABLES`."""

import ast
import textwrap
from typing import NamedTuple

import pytest

from nbgpu._loops.conflicts import Conflict
from nbgpu._loops.divide import syntax
from nbgpu._loops.divide.cell import LoopCell, nested_loop
from nbgpu._loops.divide.division import Division
from nbgpu._loops.divide.program import Program
from nbgpu._loops.divide.variables import Variable, VariableKind
from nbgpu._loops.plan import LoopPlan, Reach, StepPlan

KINDS = {
    "PLAIN": "x best total n",
    "CONTAINER": "out scores table heap",
    "IMPORT": "np heapq os",
    "FUNCTION": "work",
    "NETWORK": "net",
    "OBJECT": "cfg df self",
    "LASTING": "loaded",
    "OUTLET": "bar",
    "ITERATOR": "stream",
    "PYPLOT": "plt",
    "LOGGER": "log",
}
VARIABLES = {name: Variable(VariableKind[kind]) for kind, names in KINDS.items() for name in names.split()}
VARIABLES["report"] = Variable(VariableKind.FUNCTION, reads=frozenset(["out"]))


def divide(body, copied="", **options):
    """Divide `for x in xs:` with this body, which begins in line 3."""
    cell = LoopCell("for x in xs:\n" + textwrap.indent(textwrap.dedent(body).strip(), "    "), str)
    return Division({"x"}, cell.loops[0].body, VARIABLES.get, set(copied.split()), cell.lines, **options)


def plan_of(body, copied="", **options):
    return Program(divide(body, copied, **options), body, "<loop>").plan


def roles_by_line(division):
    """Where each statement runs: `work` in a worker, `step` in the notebook, or on `both` sides."""
    roles, found = division.roles, {}

    def add(block):
        for statement in block:
            is_on_both = statement in roles.echoes or roles.is_mirror(statement)
            role = "both" if is_on_both else "step" if statement in roles.steps else "work"
            found.setdefault(statement.lineno, role)
            for inner in [] if statement in roles.steps else syntax.blocks(statement):
                add(inner)

    add(division.survey.body)
    return found


class Loop(NamedTuple):
    body: str  # with each statement's role as its comment; what is within a step has none
    kept: str
    operands: list[str]  # what the workers compute for the steps
    shape: str  # as e259e08 gives it. Stored records are found by it, so it must never change.


LOOPS = {
    "no bookkeeping": Loop("y = work(x)  # work", "", [], "4f53cda18c2baa0c"),
    "append": Loop("out.append(work(x))  # step", "out", ["work(x)"], "ed29f3e4305afb22"),
    "item": Loop("scores[x, n] = work(x)  # step", "scores", ["work(x)"], "8f0146dddca67caa"),
    "sum": Loop("total += work(x) * 2  # step", "total", ["work(x) * 2"], "6efeb5355151e2ec"),
    "extend by a generator": Loop(
        "out.extend(work(k) for k in x)  # step",
        "out",
        ["<pass>.listed((work(k) for k in x))"],
        "14743b7a3c55af4f",
    ),
    "through a call": Loop(
        "table.setdefault(x, []).append(work(x))  # step", "table", ["work(x)"], "fc265fb59df8fa53"
    ),
    "first argument": Loop(
        "heapq.heappush(heap, (work(x), x))  # step", "heap", ["work(x)"], "9b05575a88901f58"
    ),
    "in place": Loop("df.sums.add_(work(x))  # step", "df", ["work(x)"], "c91b01feedf357b3"),
    "attribute": Loop("self.scores[x] = work(x)  # step", "self", ["work(x)"], "d9e7e46303ba9e11"),
    "a library's function is no write": Loop("np.add(work(x), 1)  # work", "", [], "4f53cda18c2baa0c"),
    "the workers' own object": Loop("loaded.append(work(x))  # work", "", [], "4f53cda18c2baa0c"),
    "best so far": Loop(
        """
        score = work(x)  # work
        if score > best:  # step
            best = score
            winner = x
        """,
        "best winner",
        [],
        "e2576ee32052004e",
    ),
    "the pass's own list": Loop(
        """
        losses = []  # work
        for epoch in range(n):  # work
            losses.append(work(x, epoch))  # work
            bar.update(1)  # step
        scores[x] = min(losses)  # step
        """,
        "bar scores",
        ["min(losses)"],
        "ad93596ae4171c42",
    ),
    "another name for a part": Loop(
        """
        y = work(x)  # work
        row = table[x]  # step
        row.append(y)  # step
        """,
        "row table",
        [],
        "17d3616e14223a65",
    ),
    "deletion": Loop(
        """
        work(x)  # work
        del table[x]  # step
        """,
        "table",
        [],
        "72322797ab76be28",
    ),
    "a function that reads the results": Loop(
        """
        out.append(work(x))  # step
        report()  # step
        """,
        "out",
        ["work(x)"],
        "985030c668e9346f",
    ),
    "a setting that every pass sets": Loop(
        """
        cfg.rate = x  # both
        out.append(work(cfg))  # step
        """,
        "out",
        ["work(cfg)"],
        "be7877afeca0227d",
    ),
    "a counter": Loop(
        """
        n += 1  # work
        out.append(work(x, n))  # step
        """,
        "out",
        ["work(x, n)"],
        "ed29f3e4305afb22",
    ),
    "another column": Loop(
        """
        part = df[df.fold != x]  # both
        df.loc[x, "y"] = work(part["a"])  # step
        """,
        "df part",
        ["work(part['a'])"],
        "2f6d62f5a8430573",
    ),
    "stopping early": Loop(
        """
        out.append(work(x))  # step
        if len(out) > 3:  # step
            break
        """,
        "out",
        ["work(x)"],
        "f2e6577d0ed64bfd",
    ),
    "a heading above printed results": Loop(
        """
        print("fold", x)  # work
        total += work(x)  # step
        print(total)  # step
        """,
        "total",
        ["work(x)"],
        "b0d40d1a8a49404d",
    ),
    "a logger": Loop(
        """
        log.info("fold %s", x)  # work
        total += work(x)  # step
        log.info(total)  # step
        """,
        "total log",
        ["work(x)"],
        "07738640f9223087",
    ),
    "the current figure": Loop("plt.plot(work(x))  # step", "<figure> plt", ["work(x)"], "eb922d5e4b84d2a7"),
    "a figure of its own": Loop(
        """
        plt.figure()  # work
        plt.plot(work(x))  # work
        """,
        "",
        [],
        "4f53cda18c2baa0c",
    ),
    "a network that is moved": Loop(
        """
        net = net.to("cuda")  # work
        out.append(net(x))  # step
        """,
        "out",
        ["net(x)"],
        "ed29f3e4305afb22",
    ),
}
each_loop = pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)


@each_loop
def test_roles(loop):
    division = divide(loop.body)
    comments = [line.partition("  # ")[2] for line in loop.body.strip().splitlines()]
    assert roles_by_line(division) == {number: role for number, role in enumerate(comments, 3) if role}
    assert division.roles.kept == set(loop.kept.split())
    assert [ast.unparse(part) for each in division.operands.values() for part in each.parts] == loop.operands
    assert division.has_work


@each_loop
def test_shape_is_the_released_one(loop):
    assert plan_of(loop.body, is_basic=True).shape == loop.shape
    assert divide(loop.body).is_basic == (plan_of(loop.body).shape == loop.shape)


def test_shape_goes_by_the_bookkeeping_alone():
    shape = plan_of("out.append(work(x))").shape
    assert plan_of("y = net(x)\nout.append(work(y, 2))").shape == shape
    assert plan_of("heap.append(work(x))").shape != shape


@pytest.mark.parametrize(
    ("body", "reason", "lines"),
    [
        ("total = work(total, x)", "each pass changes `total`, and the next one's work needs it", {3}),
        ("y = work(out, x)\nout.append(y)", "each pass changes `out`, and the next", {3, 4}),
        ("y = work(x)\ndf = net(df, y)", "each pass changes `df`, and the next", {4}),
        ("df, y = work(df)\nout.append(work(y))", "each pass changes `df`, and the next", {3}),
        ("work(x)\nos.environ[x] = '1'", "passes leave something in the module `os`", {4}),
        ("work(x)\nglobals()[x] = 1", "`globals` hides which variables the passes share", {4}),
        ("exec(work(x))", "`exec` hides which variables the passes share", {3}),
    ],
)
def test_conflicts_in_the_text(body, reason, lines):
    with pytest.raises(Conflict) as caught:
        divide(body)
    assert caught.value.reason.startswith(reason) and set(caught.value.lines) == lines


def test_a_copied_variable_is_not_kept():
    assert not divide("total = work(total, x)", copied="total").roles.kept


@pytest.mark.parametrize(
    ("body", "why"),
    [
        ("out.append(len(x))", "it calls only builtins"),
        ("bar.update(x)", "all its calls need `bar`, which only the notebook has"),
    ],
)
def test_a_loop_without_work_stays_in_the_notebook(body, why):
    division = divide(body)
    assert (division.has_work, division.why_at_home()) == (False, why)


def test_plan():
    body = """
        n += 1
        with open(x) as file:
            text = work(file, n)
            out.append(text)
        if text:
            extra = work(text)
        del file
        total += len(text)
        """
    assert plan_of(body, copied="df")._replace(shape="") == LoopPlan(
        shape="",
        steps=(
            StepPlan(("text",), (), Reach.OPERANDS, is_exposed=True, has_settings=True),
            StepPlan((), (), Reach.SENT, is_exposed=False, has_settings=False),
        ),
        inputs=("x",),
        counters=("n",),
        results=frozenset(["n", "file", "text", "extra"]),
        always_bound=frozenset(["x", "file", "text", "total"]),
        deleted=frozenset(["file"]),
        withheld=frozenset(["x", "n", "file", "text", "extra", "out", "total"]),
        echoed=frozenset(),
        copied=frozenset(["df"]),
    )


def test_a_step_that_can_break_gets_all_names_of_its_pass():
    plan = plan_of("y = work(x)\nif len(out) > 3: break\nout.append(y)")
    (breaking,) = [step for step in plan.steps if step.reach is Reach.ALL]
    assert (breaking.names, plan.always_bound) == (("y",), frozenset())


def test_a_peek_leaves_the_variable_to_the_workers_too():
    program = Program(divide("df.loc[x, 'y'] = work(df.loc[x, 'a'])"), "", "<loop>")
    assert [(step.name, step.is_peek) for step in program.steps] == [("df", True), ("df", False)]
    assert "df" not in program.plan.withheld


def test_a_file_that_passes_append_to_is_opened_in_the_notebook():
    division = divide("with open('log', 'a') as file:\n    file.write(work(x))")
    assert (division.roles.outlets, division.has_work) == ({"file"}, True)


def test_only_the_outermost_loops_of_a_cell_are_mapped():
    source = """
        for a in b:
            for c in d: pass
        if e:
            for f in g:
                for h in i: break
        def j():
            for k in l: pass
        """
    loops = LoopCell(textwrap.dedent(source), str).loops
    assert [loop.target.id for loop in loops] == ["a", "f"]
    assert [nested_loop(loop) is not None for loop in loops] == [True, False]
