"""Which globals a cell may read before it assigns them.

A name counts as assigned once the notebook's value of it is surely gone. A `del` does not bring that value
back, so the set only grows along any path. Hence one pass over a loop is enough, and code that runs later
than it is written (a function, a generator) can be judged where it is written.
"""

import ast
import warnings
from collections.abc import Iterable

from nbgpu._code.names import code_facts
from nbgpu._code.writes import stored_names

Assigned = frozenset[str] | None
"""The names surely assigned at a point in the code, or None if no path leads there."""

# Any other context manager may swallow an exception, and so skip the assignments in its block.
_NEVER_SWALLOW = {
    "open",
    "torch.amp.autocast",
    "torch.autocast",
    "torch.cuda.amp.autocast",
    "torch.enable_grad",
    "torch.inference_mode",
    "torch.no_grad",
}


class Flow(ast.NodeVisitor):
    """Visits a cell that has compiled without errors, in the order in which it runs."""

    def __init__(self) -> None:
        self.reads: dict[str, frozenset[str]] = {}
        """Each name that may be read too early, with the names surely assigned at all such reads."""
        self.early_reads: set[ast.Name] = set()
        """The nodes of those reads, outside functions and classes."""
        self.assigned: Assigned = frozenset()
        self._comprehension_variables: frozenset[str] = frozenset()
        self._breaks: list[Assigned] = []

    def run(self, start: Assigned, *nodes: ast.AST | None) -> Assigned:
        """Visit `nodes` in turn from the state `start`, and give the state after them."""
        self.assigned = start
        for node in nodes:
            if node is not None and self.assigned is not None:
                self.visit(node)
        return self.assigned

    def _then(self, *nodes: ast.AST | None) -> Assigned:
        return self.run(self.assigned, *nodes)

    def _maybe(self, *nodes: ast.AST | None) -> None:
        """Visit nodes that may be skipped, so that what they assign does not count afterwards."""
        before = self.assigned
        self._then(*nodes)
        self.assigned = before

    def _join(self, *ends: Assigned) -> None:
        """Go on where several paths meet, with what all of them have assigned."""
        reached = [end for end in ends if end is not None]
        self.assigned = frozenset.intersection(*reached) if reached else None

    def _read(self, name: str) -> bool:
        """Note a read of a name, and say whether it may get the notebook's value."""
        if self.assigned is None or name in self.assigned or name in self._comprehension_variables:
            return False
        self.reads[name] = self.reads.get(name, self.assigned) & self.assigned
        return True

    def _assign(self, name: str | None) -> None:
        if name and self.assigned is not None and name not in self._comprehension_variables:
            self.assigned |= {name}

    # Names and assignments

    def visit_Name(self, node: ast.Name) -> None:
        if not isinstance(node.ctx, ast.Store) and self._read(node.id):
            self.early_reads.add(node)
        if not isinstance(node.ctx, ast.Load):
            self._assign(node.id)

    def visit_Assign(self, node: ast.Assign) -> None:
        self._then(node.value, *node.targets)

    def visit_NamedExpr(self, node: ast.NamedExpr) -> None:
        self._then(node.value, node.target)

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        if not isinstance(node.target, ast.Name):
            self._then(node.target, node.value)
            return
        if self._read(node.target.id):
            self.early_reads.add(node.target)
        self._then(node.value, node.target)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        only_declares = node.value is None and isinstance(node.target, ast.Name)
        self._then(node.value, None if only_declares else node.target)
        self._maybe(node.annotation)

    def visit_alias(self, node: ast.alias) -> None:
        if node.name != "*":
            self._assign(node.asname or node.name.partition(".")[0])

    # Expressions that skip or reorder their parts

    def visit_BoolOp(self, node: ast.BoolOp) -> None:
        self._then(node.values[0])
        self._maybe(*node.values[1:])

    def visit_Compare(self, node: ast.Compare) -> None:
        self._then(node.left, node.comparators[0])
        self._maybe(*node.comparators[1:])

    def visit_IfExp(self, node: ast.IfExp) -> None:
        tested = self._then(node.test)
        self._join(self.run(tested, node.body), self.run(tested, node.orelse))

    def visit_Dict(self, node: ast.Dict) -> None:
        for key, value in zip(node.keys, node.values, strict=True):
            self._then(key, value)

    def visit_ListComp(self, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp) -> None:
        self._then(node.generators[0].iter)
        outer = self._comprehension_variables
        steps: list[ast.expr] = []
        for position, loop in enumerate(node.generators):
            self._comprehension_variables |= stored_names(loop.target)
            steps += [loop.iter] if position else []
            steps += [loop.target, *loop.ifs]
        self._maybe(*steps, *([node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]))
        self._comprehension_variables = outer

    visit_SetComp = visit_GeneratorExp = visit_DictComp = visit_ListComp

    # Nested scopes

    def visit_Lambda(self, node: ast.Lambda) -> None:
        self._read_all(globals_of(ast.copy_location(ast.Expr(node), node)))

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        header = [part for each in (node.args, node.returns) if each for part in ast.walk(each)]
        in_header = any(isinstance(part, ast.Name) and part.id == node.name for part in header)
        # Only a decorator can call a function before its name is bound.
        recursion = set() if node.decorator_list or in_header else {node.name}
        self._read_all(globals_of(node) - recursion)
        self._assign(node.name)

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        self._read_all(globals_of(node))
        self._assign(node.name)

    def _read_all(self, names: Iterable[str]) -> None:
        for name in sorted(names):
            self._read(name)

    # Control flow

    def visit_If(self, node: ast.If) -> None:
        tested = self._then(node.test)
        self._join(self.run(tested, *node.body), self.run(tested, *node.orelse))

    def visit_Assert(self, node: ast.Assert) -> None:
        self._maybe(node.test, node.msg)

    def visit_For(self, node: ast.For | ast.AsyncFor) -> None:
        start = self._then(node.iter)
        breaks = self._loop(node.target, *node.body)
        self._join(self.run(start, *node.orelse), *breaks)

    visit_AsyncFor = visit_For

    def visit_While(self, node: ast.While) -> None:
        start = self._then(node.test)
        breaks = self._loop(*node.body)
        is_endless = isinstance(node.test, ast.Constant) and bool(node.test.value)
        self._join(self.run(None if is_endless else start, *node.orelse), *breaks)

    def _loop(self, *nodes: ast.AST) -> list[Assigned]:
        """Visit one round of a loop, and give the states in which it breaks."""
        outer, self._breaks = self._breaks, []
        self._then(*nodes)
        breaks, self._breaks = self._breaks, outer
        return breaks

    def visit_Break(self, node: ast.Break) -> None:
        self._breaks.append(self.assigned)
        self.assigned = None

    def visit_Return(self, node: ast.Return | ast.Raise | ast.Continue) -> None:
        self.generic_visit(node)
        self.assigned = None

    visit_Raise = visit_Continue = visit_Return

    def visit_With(self, node: ast.With | ast.AsyncWith) -> None:
        swallowed: list[Assigned] = []
        for item in node.items:
            manager, target = item.context_expr, item.optional_vars
            # Binding a plain name cannot fail; unpacking can.
            entered = self._then(manager, target if isinstance(target, ast.Name) else None)
            if not (isinstance(manager, ast.Call) and ast.unparse(manager.func) in _NEVER_SWALLOW):
                swallowed.append(entered)
            self._then(target)
        self._join(self._then(*node.body), *swallowed)

    visit_AsyncWith = visit_With

    def visit_Try(self, node: ast.Try) -> None:
        start = self.assigned
        self._join(self._then(*node.body, *node.orelse), *(self.run(start, each) for each in node.handlers))
        handled = self.assigned
        cleaned = self.run(start, *node.finalbody)
        self.assigned = None if handled is None or cleaned is None else handled | cleaned

    visit_TryStar = visit_Try  # type: ignore[assignment,unused-ignore]

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> None:
        self._then(node.type)
        self._assign(node.name)
        self._then(*node.body)

    def visit_Match(self, node: ast.Match) -> None:
        start = self._then(node.subject)
        last = node.cases[-1]
        always_matches = isinstance(last.pattern, ast.MatchAs) and not (last.pattern.pattern or last.guard)
        self._join(*(self.run(start, case) for case in node.cases), None if always_matches else start)

    def visit_match_case(self, node: ast.match_case) -> None:
        self._then(node.pattern)
        for part in ast.walk(node.pattern):
            if isinstance(part, ast.MatchAs | ast.MatchStar):
                self._assign(part.name)
            elif isinstance(part, ast.MatchMapping):
                self._assign(part.rest)
        self._then(node.guard, *node.body)


def globals_of(definition: ast.stmt) -> frozenset[str]:
    """The globals that a definition uses. The compiler knows the rules of nested scopes, so ask it."""
    module = ast.Module([definition], type_ignores=[])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # compiling the whole cell has shown them already
        code = compile(module, "<definition>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    return code_facts(code).reads
