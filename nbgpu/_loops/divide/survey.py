"""The facts about one loop from which its division follows."""

import ast
import builtins
import functools
from collections.abc import Iterator, Set

from nbgpu._code.flow import Assigned, Flow
from nbgpu._code.paths import callee_word
from nbgpu._code.writes import OF_CONTAINERS, Write, WriteKind
from nbgpu._loops.divide import syntax
from nbgpu._loops.divide.variables import Describe, Variable, VariableKind

_BUILTIN_METHODS = {name for kind in (str, list, dict, set, int, float) for name in dir(kind)} | OF_CONTAINERS
OPENING, CLOSING = frozenset({"figure", "subplots", "subplot_mosaic"}), frozenset({"show", "close"})
_OWN_RUN = {"init", "start_run"}
_LOGGING = {"debug", "info", "warning", "error", "exception", "critical", "log"}
_DRAWING = {"plot", "hist", "boxplot"}  # pandas's methods
_DISPLAYING = {"from_estimator", "from_predictions"}  # scikit-learn's
_ALWAYS_HOME = (VariableKind.OUTLET, VariableKind.ITERATOR, VariableKind.LOGGER)
_NO_WORK = (VariableKind.PLAIN, VariableKind.CONTAINER, None)
CURRENT_FIGURE = "<figure>"


class _PossibleFlow(Flow):
    """A flow whose early reads are those that no assignment of the same pass can reach."""

    def _join(self, *ends: Assigned) -> None:
        reached = [end for end in ends if end is not None]
        self.assigned = frozenset().union(*reached) if reached else None

    def _maybe(self, *nodes: ast.AST | None) -> None:
        self._then(*nodes)

    def _loop(self, *nodes: ast.AST) -> list[Assigned]:
        after = (self.assigned or frozenset()) | syntax.names_bound(*nodes)
        return [*super()._loop(*nodes), after]

    def visit_Try(self, node: ast.Try) -> None:
        start = self.assigned or frozenset()
        self._then(*node.body)
        rest = ast.Try([], node.handlers, node.orelse, node.finalbody)
        self.assigned = start | syntax.names_bound(*node.body)
        super().visit_Try(rest)


class _Endings(Flow):
    """A flow that also notes what is assigned wherever a pass can end."""

    def __init__(self, jumps: Set[ast.stmt]) -> None:
        super().__init__()
        self.endings: list[Assigned] = []
        self._jumps = jumps

    def visit(self, node: ast.AST) -> None:
        if node in self._jumps:
            self.endings.append(self.assigned)
        super().visit(node)


class LoopSurvey:
    """What a loop's body does with names. `targets` have their values as each pass begins.

    The variables in `collecting` are known to be changed by calls, whatever those are named. With
    `draws_at_home`, the current figure is the notebook's.
    """

    def __init__(
        self,
        targets: Set[str],
        body: list[ast.stmt],
        describe: Describe,
        collecting: Set[str] = frozenset(),
        *,
        draws_at_home: bool = False,
    ) -> None:
        self.collecting, self.draws_at_home = collecting, draws_at_home
        self.targets, self.body, self._describe = frozenset(targets), body, describe
        self.rebound = frozenset(syntax.names_bound(*body))
        self.bound = self.targets | self.rebound
        possible, sure = _PossibleFlow(), _Endings(set(syntax.jumps(body)))
        possible.run(self.targets, *body)
        endings = [sure.run(self.targets, *body), *sure.endings]
        self.carried = {read.id for read in possible.early_reads} & self.rebound
        self.always_bound = self.bound.intersection(*(each for each in endings if each is not None))
        self._definitions: dict[str, set[str]] = {}
        for each in syntax.statements(body):
            if isinstance(each, syntax.DEFINITIONS) or isinstance(getattr(each, "value", 0), ast.Lambda):
                for name in syntax.names_bound(each):
                    self._definitions.setdefault(name, set()).update(syntax.names_read(each))
        # The division asks about each statement many times, and none changes meanwhile.
        self._reads: dict[tuple[ast.AST, ...], set[str]] = {}
        self._writes: dict[tuple[ast.AST, ...], list[Write]] = {}
        self.words = self.words_of(*body)
        self._fed = {write.name for write in self.writes(*body) if write.kind is WriteKind.METHOD}
        self.outlets = {name for name in self.reads(*body) if self._is_outlet(name)}

    @functools.cached_property
    def log_calls(self) -> dict[ast.stmt, str]:
        """The statements such as `log.info(...)`, with their loggers. The loop does nothing else to any."""
        calls: dict[ast.stmt, str] = {}
        for each in syntax.statements(self.body):
            match each:
                case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), method))) if method in _LOGGING:
                    variable = None if name in self.bound else self.variable(name)
                    if variable and variable.kind is VariableKind.LOGGER and not variable.is_own_logger:
                        calls[each] = name
        names = (node.id for node in syntax.walk(*self.body) if isinstance(node, ast.Name))
        return calls if sum(self.kind(name) is VariableKind.LOGGER for name in names) == len(calls) else {}

    def variable(self, name: str) -> Variable | None:
        """What the name holds as a pass begins. Nothing is known of one that each pass makes anew."""
        is_made = name in self.rebound and name not in self.carried and name not in self.targets
        return None if is_made else self._describe(name)

    def kind(self, name: str | None) -> VariableKind | None:
        variable = self.variable(name) if name else None
        return variable and variable.kind

    def is_model(self, name: str | None) -> bool:
        """Whether calls on it are likely to be the loop's work. A metric is a torch module too."""
        if name is None or self.kind(name) not in (VariableKind.NETWORK, VariableKind.MODEL):
            return False
        return name not in self.collecting and (name not in self._fed or self.runs_as_model(name))

    def is_function(self, name: str) -> bool:
        """Whether it is a function or a class of the user's, in the notebook or of the loop's own."""
        return name in self._definitions or self.kind(name) is VariableKind.FUNCTION

    def runs_as_model(self, name: str) -> bool:
        """Whether it learns or predicts in this loop, and so is no collector."""
        variable = self.variable(name)
        if variable is None or not (variable.has_weights or variable.kind is VariableKind.MODEL):
            return variable is None or variable.kind is VariableKind.OPTIMIZER
        statements = (each for each in syntax.statements(self.body) if isinstance(each, ast.Expr))
        calls = [each.value for each in statements if isinstance(each.value, ast.Call)]
        methods = [call.func for call in calls if isinstance(call.func, ast.Attribute)]
        uses = sum(isinstance(node, ast.Name) and node.id == name for node in syntax.walk(*self.body))
        return not uses or uses > sum(syntax.root(each) == name for each in methods)

    def reads(self, *nodes: ast.AST) -> set[str]:
        """The names that the nodes may read, themselves or through the notebook's functions."""
        if nodes not in self._reads:
            self._reads[nodes] = self._find_reads(*nodes)
        return set(self._reads[nodes])

    def _find_reads(self, *nodes: ast.AST) -> set[str]:
        names = syntax.names_read(*nodes)
        names |= {name for name in syntax.names_in_strings(*nodes) if name in self.bound or self.kind(name)}
        found = list(names)
        for name in found:
            variable = self.variable(name)
            further = self._definitions.get(name, set()) | (variable.reads if variable else set())
            has_own_figure = variable and variable.words & OPENING and variable.words & CLOSING
            of_worker = (VariableKind.LOGGER, *([VariableKind.PYPLOT] if has_own_figure else []))
            found += [each for each in further - names if self.kind(each) not in of_worker]
            names.update(found)
        if self.draws_at_home and any(
            draws_by_itself(each) or may_draw(each) for each in syntax.walk(*nodes)
        ):
            names.add(CURRENT_FIGURE)
        return names

    def words_of(self, *nodes: ast.AST) -> set[str]:
        """The attributes that the nodes name, themselves or through the notebook's functions."""
        words = {part.attr for node in nodes for part in ast.walk(node) if isinstance(part, ast.Attribute)}
        return words.union(*(each.words for each in map(self.variable, syntax.names_read(*nodes)) if each))

    def read_by_functions(self) -> set[str]:
        """The names that any function which the loop uses or defines may read."""
        variables = filter(None, map(self.variable, self.reads(*self.body)))
        return set().union(*self._definitions.values(), *(variable.reads for variable in variables))

    def read_by_lambdas(self) -> set[str]:
        """The names that the loop's own functions read, also those that get no name."""
        return self.reads(*(node for node in syntax.walk(*self.body) if isinstance(node, syntax.DEFINITIONS)))

    def stored_by_functions(self, *nodes: ast.AST) -> set[str]:
        """The names that the functions which the nodes use may assign, by `global`."""
        variables = filter(None, map(self.variable, self.reads(*nodes)))
        return {name for variable in variables for name in variable.stores}

    def bound_by_functions(self, *nodes: ast.AST) -> set[str]:
        """The loop's own names that the functions which the nodes use may assign, by `global`."""
        return self.stored_by_functions(*nodes) & self.bound

    def writes(self, *nodes: ast.AST) -> Iterator[Write]:
        """The writes that change what a variable holds. `np.add(a, b)` is none."""
        if nodes not in self._writes:
            self._writes[nodes] = list(syntax.writes(*nodes))
        for write in self._writes[nodes]:
            kind = self.kind(write.name)
            if write.kind is WriteKind.METHOD and kind in (
                VariableKind.IMPORT,
                VariableKind.PYPLOT,
                VariableKind.TRACKER,
            ):
                continue
            # Where a call's value is used, only a container's method is known to write.
            if kind is not VariableKind.LASTING and (
                not write.is_value_used or kind is VariableKind.CONTAINER or self._is_own(write)
            ):
                yield write

    def calls(self, *nodes: ast.AST) -> list[ast.Call]:
        """The calls of anything but builtins and the methods of built-in types."""
        return [
            node for node in syntax.walk(*nodes) if isinstance(node, ast.Call) and not self._is_builtin(node)
        ]

    def has_work(self, *nodes: ast.AST) -> bool:
        return bool(self.calls(*nodes)) or any(isinstance(node, ast.MatMult) for node in syntax.walk(*nodes))

    def lines_with(self, names: Set[str]) -> list[int]:
        """The numbers of the lines that use any of the names."""
        return [
            statement.lineno
            for statement in syntax.statements(self.body)
            for parts in [syntax.heading(statement)]
            if names & (self.reads(*parts) | syntax.names_bound(*parts))
        ]

    def _is_own(self, write: Write) -> bool:
        return write.name in self.rebound and write.name not in self.carried

    def _is_builtin(self, call: ast.Call) -> bool:
        if isinstance(call.func, ast.Name):
            name = call.func.id
            is_builtin = hasattr(builtins, name) and name not in self.bound and self.kind(name) is None
            return is_builtin and all(
                self.kind(getattr(each, "id", None)) is not VariableKind.FUNCTION for each in call.args
            )
        owner = self.kind(syntax.root(call.func))
        return callee_word(call) in _BUILTIN_METHODS and owner in _NO_WORK

    def _is_outlet(self, name: str) -> bool:
        kind = self.kind(name)
        if kind is VariableKind.PYPLOT or name == CURRENT_FIGURE:
            return self.draws_at_home
        if kind is VariableKind.ITERATOR and name in self.targets:  # A pass uses up its own.
            return False
        return self.words.isdisjoint(_OWN_RUN) if kind is VariableKind.TRACKER else kind in _ALWAYS_HOME


def may_draw(node: ast.AST) -> bool:
    """Whether it is a call that may give axes, as `frame.plot()` does. It may as well give an array."""
    if not isinstance(node, ast.Call):
        return False
    words = (each.attr for each in ast.walk(node.func) if isinstance(each, ast.Attribute))
    return any(word in _DRAWING | _DISPLAYING or word.startswith("plot_") for word in words)


def draws_by_itself(node: ast.AST) -> bool:
    """Whether a statement uses the current figure without naming pyplot, as `pdf.savefig()` does too."""
    if not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)):
        return False
    call = node.value
    if callee_word(call) == "savefig":
        return not (call.args or {"figure", "fname"} & {each.arg for each in call.keywords})
    return any(isinstance(part, ast.Attribute) and part.attr in _DRAWING for part in ast.walk(call.func))
