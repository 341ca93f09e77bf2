"""Finds where work can read its own copy of a variable that the bookkeeping writes to.

In `df.loc[i, "y"] = f(df.loc[i, "x"])` no pass reads what another wrote, but the text cannot prove that.
So the worker peeks into its copy, and the notebook later confirms that it has the same value there.
"""

import ast
from collections.abc import Iterator, Mapping, Set

from nbgpu._code.paths import callee_word
from nbgpu._code.writes import OF_CONTAINERS
from nbgpu._loops.divide import syntax
from nbgpu._loops.divide.survey import LoopSurvey

_SELECTING = {"copy", "reset_index", "isin", "dropna", "query"}  # pandas's methods that do no more than that


class Peeks:
    """The reads of kept variables that work makes in its own copy, and the notebook then confirms.

    `lookups` are the reads to confirm, each with its variable, which is one of `variables`.
    `echoes` are statements such as `train = df[df.fold != k]`. They run on both sides, and only what the work
    takes from their names is confirmed, since the other columns may well differ.
    """

    def __init__(
        self, survey: LoopSurvey, written: Mapping[str, list[ast.stmt]], kept: Set[str], candidates: Set[str]
    ) -> None:
        self.lookups: dict[ast.AST, str] = {}
        self.echoes: list[ast.stmt] = []
        self._survey, self._kept = survey, set(kept)
        for name in sorted(candidates & written.keys()):
            self._search(name, written[name][0])
        self.variables = set(self.lookups.values()) | survey.reads(*self.echoes) & candidates

    def _search(self, name: str, first_write: ast.stmt) -> None:
        """Collect the reads of one variable.

        After the pass's first write, the worker's copy is known to be stale.
        """
        own, fresh = {name}, {name}
        for statement in syntax.statements(self._survey.body):
            if name in fresh and (echoed := self._echoed_name(statement, own)):
                self.echoes.append(statement)
                own, fresh, self._kept = own | {echoed}, fresh | {echoed}, self._kept | {echoed}
                continue
            if statement is first_write and isinstance(statement, ast.AugAssign):
                fresh.discard(name)
            for part in syntax.heading(statement):
                self.lookups.update(dict.fromkeys(self._lookups(part, name, fresh), name))
            if statement is first_write:
                fresh.discard(name)

    def _echoed_name(self, statement: ast.stmt, own: Set[str]) -> str | None:
        survey = self._survey
        match statement:
            case ast.Assign([ast.Name(name)], value) if statement in survey.body:
                others = [each for each in survey.body if each is not statement]
                changed = syntax.names_bound(*others) | {write.name for write in survey.writes(*others)}
                selects = all(callee_word(call) in _SELECTING for call in survey.calls(value))
                is_part = (
                    syntax.root(value, through_calls=True) in own and survey.reads(value) & self._kept <= own
                )
                is_new = (
                    name not in changed and name not in self._kept and name not in survey.read_by_functions()
                )
                return name if selects and is_part and is_new and name not in survey.targets else None
        return None

    def _lookups(self, node: ast.AST, name: str, fresh: Set[str]) -> Iterator[ast.AST]:
        parts = list(ast.iter_child_nodes(node))
        is_read = isinstance(getattr(node, "ctx", None), ast.Load)
        match node:
            case ast.Call(ast.Attribute(owner, method), arguments, keywords):
                is_write = method in OF_CONTAINERS and syntax.root(owner, through_calls=True) == name
                parts, is_lookup = [*([] if is_write else [owner]), *arguments, *keywords], False
            case ast.Compare(_, [ast.In() | ast.NotIn()], [ast.Name(container)]):
                is_lookup = container in fresh
            case ast.Subscript() | ast.Attribute() if syntax.root(node) in fresh:
                parts, is_lookup = [], is_read
            case ast.Name(each):
                is_lookup = is_read and each in fresh and each != name
            case _:
                parts, is_lookup = (
                    [] if isinstance(node, syntax.DEFINITIONS + syntax.COMPREHENSIONS) else parts,
                    False,
                )
        if is_lookup and self._survey.reads(node) & self._kept <= fresh and not self._survey.has_work(node):
            yield node
        else:
            for part in parts:
                yield from self._lookups(part, name, fresh)
