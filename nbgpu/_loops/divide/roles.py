"""Decides which names and statements of a loop stay in the notebook."""

import ast
from collections.abc import Set

from nbgpu._code.writes import WriteKind
from nbgpu._loops.divide import syntax
from nbgpu._loops.divide.counters import Counters
from nbgpu._loops.divide.peeks import Peeks
from nbgpu._loops.divide.survey import LoopSurvey
from nbgpu._loops.divide.variables import VariableKind

MODULES = (VariableKind.IMPORT, VariableKind.PYPLOT, VariableKind.TRACKER)


class Roles:
    """The names that are `kept` in the notebook, and the statements, or `steps`, that touch them.

    `copied` names start each pass from the notebook's value. `at_home` ones are outlets that the pass itself
    opens. With `may_peek` there may be `peeks` and `echoes`, as `Peeks` describes them. Writes to `scratch`
    are work. `is_eager` is as in `Counters`. With `is_basic`, the `headings` and all calls of loggers are
    steps, and otherwise the `last_file_calls`.
    """

    def __init__(
        self,
        survey: LoopSurvey,
        copied: Set[str],
        at_home: Set[str],
        scratch: Set[str],
        *,
        may_peek: bool,
        is_eager: bool,
        is_basic: bool,
    ) -> None:
        self.survey, self.copied, self.scratch = survey, copied, scratch - survey.collecting
        self.outlets = (survey.outlets | at_home) - copied
        self.written = {
            name: each for name, each in self._written_variables().items() if name not in self.scratch
        }
        self.mirrored = {name for name in self.written if self._is_mirrored(name)}
        changing = self.written.keys() | self.outlets | survey.collecting | scratch
        self._chains = Counters(survey, copied, changing, is_eager=is_eager)
        self.counters = set(self._chains.names)
        self.sources = (survey.carried | self.written.keys()) - copied - self.mirrored - self.counters
        self.sources |= survey.collecting
        self.kept = self.sources | self.outlets
        peeking = Peeks(
            survey, self.written, self.kept, self.sources - survey.collecting if may_peek else set()
        )
        self.peeks, self.echoes, self.peeked = peeking.lookups, peeking.echoes, peeking.variables
        self.kept |= syntax.names_bound(*self.echoes)
        self.steps: dict[ast.stmt, bool] = {}  # and whether any part of it can be computed beforehand
        self._whole: set[ast.stmt] = set()
        self._log_calls = {} if is_basic else survey.log_calls  # steps only for what they tell of
        size = -1
        while size != (size := len(self.kept) + len(self._whole)):
            self.steps, self._is_guarded = {}, False
            self._divide(survey.body, [])
            self._whole.update(self.headings() if is_basic else self.last_file_calls())
        self.sources |= (self.mirrored | self.counters) & self.kept
        self.mirrored -= self.kept
        self.counters -= self.kept

    def needs(self, *nodes: ast.AST) -> set[str]:
        """The kept names that the nodes read or bind."""
        bound = syntax.names_bound(*nodes)
        names = (self.survey.reads(*nodes) | bound) & self.kept
        if names and self.peeks:
            parts = list(syntax.walk(*nodes))
            hidden = {part for peek in parts if peek in self.peeks for part in ast.walk(peek)}
            others = [part for part in parts if isinstance(part, (ast.Name, *syntax.DEFINITIONS))]
            unseen = self.survey.reads(*(part for part in others if part not in hidden))
            names -= self.survey.reads(*(peek for peek in parts if peek in self.peeks)) - unseen - bound
        return names

    def changes(self, statement: ast.stmt) -> set[str]:
        """The names that a statement binds or writes to."""
        return syntax.names_bound(statement) | {write.name for write in self.survey.writes(statement)}

    def is_mirror(self, statement: ast.stmt) -> bool:
        """Whether it is an assignment that happens on both sides."""
        if not isinstance(statement, ast.Assign) or statement in self.steps:
            return False
        return any(write.name in self.mirrored for write in self.survey.writes(statement))

    def runs_ahead(self) -> list[ast.stmt]:
        """The statements that advance the counters."""
        return self._chains.ahead if self.counters else []

    def _divide(self, block: list[ast.stmt], around: list[ast.stmt]) -> None:
        for statement in block:
            inner = syntax.blocks(statement)
            needed = self.needs(*syntax.heading(statement)) - {self._log_calls.get(statement)}
            if self._is_guarded or statement in self._whole or needed:
                self._add_step(statement, around)
                continue
            count = len(self.steps)
            for each in inner:
                is_repeated = isinstance(statement, syntax.LOOPS) and each is statement.body
                self._divide(each, [*around, statement] if is_repeated or _is_try(statement) else around)
            if len(self.steps) > count and self._serves_steps(statement):
                self._whole.add(statement)

    def _serves_steps(self, block: ast.stmt) -> bool:
        """Whether it has no work, and handles the errors of its steps, or opens something for them.

        `with PdfPages(path) as pdf` does the latter.
        """
        if not isinstance(block, ast.With):
            return _is_try(block) and not self.survey.has_work(block)
        opened = syntax.names_bound(*block.items)
        steps = [each for each in syntax.statements(block.body) if each in self.steps]
        return not opened.isdisjoint(syntax.names_read(*steps)) and all(
            self.needs(call) or syntax.root(call.func) in opened for call in self.survey.calls(*block.body)
        )

    def _add_step(self, statement: ast.stmt, around: list[ast.stmt]) -> None:
        self.steps[statement] = not (self._is_guarded or syntax.blocks(statement))
        self.kept |= {name for name in self.changes(statement) if self.survey.kind(name) not in MODULES}
        self.kept |= self.changes(statement) & self.mirrored | self.survey.bound_by_functions(statement)
        if self._may_change_own_objects(statement):  # A worker would not see that, and so never leave it.
            self._whole.update(each for each in around if isinstance(each, ast.While))
        for jump in syntax.jumps([statement]):
            # Only the notebook knows whether it jumps, and so whether what follows is to run.
            loops = [each for each in around if isinstance(each, syntax.LOOPS)]
            self._whole.update(loops[-1:] or [each for each in around if getattr(each, "finalbody", None)])
            self._is_guarded |= not loops and isinstance(jump, ast.Continue)

    def _may_change_own_objects(self, statement: ast.stmt) -> bool:
        """Whether a step calls the user's code, or writes to a part of a part, which may be the pass's."""
        survey = self.survey
        for call in survey.calls(statement):
            callee = syntax.root(call.func, through_calls=True)
            if (
                callee not in self.outlets
                and survey.kind(callee) is not VariableKind.IMPORT
                and self.needs(call)
            ):
                return True
        writes = survey.writes(statement)
        owners = (write.path if write.kind is WriteKind.METHOD else write.path.parent for write in writes)
        return any(owner.is_item for owner in owners)

    def headings(self) -> list[ast.stmt]:
        """The lines such as `print("fold", k)` in a loop whose bookkeeping prints too."""
        if not any(_is_print(each) for each in syntax.statements(self.steps)):
            return []
        known = self.survey.targets | self.counters | {"print"}
        return [each for each in self.survey.body if _is_print(each) and self.survey.reads(each) <= known]

    def last_file_calls(self) -> list[ast.stmt]:
        """The lines such as `os.replace(new, path)` that follow all work, and a step that may write."""
        found: list[ast.stmt] = []
        later: list[ast.stmt] = []
        within_steps = set(syntax.statements(self.steps)) - self.steps.keys()
        outside = [each for each in syntax.statements(self.survey.body) if each not in within_steps]
        for each in reversed(outside):
            if _is_file_call(each):
                later.append(each)
            elif each in self.steps and (self.survey.calls(each) or self.needs(each) & self.outlets):
                found, later = [*found, *later], []
            elif each not in self.steps and self.survey.has_work(*syntax.heading(each)):
                break
        return found

    def telling_of_errors(self) -> set[ast.stmt]:
        """The lines of each `except` that raises, and needs no name that other steps of its pass bind."""
        survey, found = self.survey, set[ast.stmt]()
        for statement in syntax.statements(survey.body):
            for handler in getattr(statement, "handlers", ()):
                lines, own = set(syntax.statements(handler.body)), syntax.names_bound(*handler.body)
                lacks = self.needs(*handler.body) & survey.rebound - survey.carried - own
                found |= lines if any(isinstance(each, ast.Raise) for each in lines) and not lacks else set()
        return found

    def _written_variables(self) -> dict[str, list[ast.stmt]]:
        """The notebook's variables that the loop writes to, each with the statements that do."""
        survey, owners = self.survey, dict[str, str]()
        written: dict[str, list[ast.stmt]] = {}
        for statement in syntax.statements(survey.body):
            for write in survey.writes(*syntax.heading(statement)):
                name = write.name
                if name in owners and (write.path.accesses or write.kind is WriteKind.METHOD):
                    name = owners[name]
                if name not in survey.bound and name not in self.outlets and name not in self.copied:
                    written.setdefault(name, []).append(statement)
            for name in syntax.names_bound(*syntax.heading(statement)):
                owners.pop(name, None)
            match statement:  # After `row = table[k]`, a write to `row` is one to `table`.
                case ast.Assign([ast.Name(name)], value) if (owner := syntax.root(value)) is not None:
                    is_slice = any(isinstance(part, ast.Slice) for part in ast.walk(value))
                    if survey.kind(owner) is VariableKind.CONTAINER and not is_slice:
                        owners[name] = owners.get(owner, owner)
        return written

    def _is_mirrored(self, name: str) -> bool:
        """Whether every pass sets the same places in it, before anything can read them."""
        survey, writers = self.survey, self.written[name]
        places = []
        for writer in writers:
            if writer not in survey.body or not isinstance(writer, ast.Assign) or len(writer.targets) > 1:
                return False
            if not syntax.is_fixed_place(writer.targets[0]) or syntax.root(writer.targets[0]) != name:
                return False
            places.append(ast.unparse(writer.targets[0]))
        for position, writer in enumerate(writers):
            assert isinstance(writer, ast.Assign)
            earlier = [each for each in survey.body[: survey.body.index(writer)] if each not in writers]
            values = [each.value for each in writers[: position + 1] if isinstance(each, ast.Assign)]
            if places[position] not in places[:position] and any(
                self._may_read(node, name, places[position]) for node in (*earlier, *values)
            ):
                return False
        is_read = name in survey.reads(*(each for each in survey.body if each not in writers))
        return is_read or survey.kind(name) in MODULES

    def _may_read(self, node: ast.AST, name: str, place: str) -> bool:
        if name not in self.survey.reads(node):
            return False
        if isinstance(node, ast.Attribute | ast.Subscript) and syntax.is_fixed_place(node):
            if syntax.root(node) != name:
                return True
            text = ast.unparse(node)
            return text.startswith(place) or place.startswith(text)
        if isinstance(node, ast.Call) and syntax.root(node.func) == name:
            return True
        if isinstance(node, (ast.Name, *syntax.DEFINITIONS)):
            return True
        return any(self._may_read(part, name, place) for part in ast.iter_child_nodes(node))


def _is_try(statement: ast.stmt) -> bool:
    return hasattr(statement, "handlers")


def _is_file_call(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name("os" | "shutil")))):
            return True
        case ast.Expr(
            ast.Call(ast.Attribute(attr="rename" | "unlink") | ast.Attribute(attr="replace"), [] | [_], [])
        ):
            return True
    return False


def _is_print(statement: ast.stmt) -> bool:
    call = statement.value if isinstance(statement, ast.Expr) else None
    return isinstance(call, ast.Call) and ast.unparse(call.func) == "print"
