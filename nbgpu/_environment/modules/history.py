"""What the notebook's cells so far have done to imported modules, as far as their text tells.

Nothing records an assignment such as `config.RATE = 0.1` as it happens, and to search all libraries for
changes takes too long for every call. So each cell that has run is read once, and its dotted names are looked
up. A cell is suspect if it may have changed a place that it does not name, and that brings on a search.
"""

import functools
import linecache
import sys
import threading
from types import FunctionType, ModuleType
from typing import Any

from nbgpu._code.edits import CellEdits, DottedAssignment, Edits, edits_of
from nbgpu._code.paths import Dotted
from nbgpu._environment.modules import user_modules
from nbgpu._environment.modules.places import ABSENT, Home
from nbgpu._transfer.pickling.definitions import is_importable
from nbgpu._util import own_attributes
from nbgpu._util.process import current_shell
from nbgpu._util.walk import Walk


class CellHistory:
    """The places that cells have assigned, and the names that they use. A script counts as one cell."""

    def __init__(self) -> None:
        self.assigned: dict[tuple[Home, object], bool] = {}  # places, and whether that has surely run
        self.changed: set[str] = set()  # the labels of those, and of the places that hold them
        self.registrars: dict[str, set[str]] = {}  # by package, its functions like `register` that cells call
        self.keys: set[str] = set()  # the names under which they register
        self.words: set[str] = set()  # all names and attributes in the cells
        self.attributes: dict[str, set[str]] = {}  # each with the names before its dot
        self._strings: set[str] = set()  # of the cell that is being read
        self.aliases: dict[str, str] = {}  # what each imported name stands for
        self.plain_imports: set[str] = set()  # those without `as`, as dotted names
        self.suspicions = 0  # grows when a cell may have changed a place that its text does not name
        self.cells = 0  # how many it has read
        self._functions: dict[str, Edits] = {}
        self._read, self._last_text = 0, ""
        self._running: CellEdits | None = None
        self._was_suspect = False
        self._lock = threading.Lock()

    def update(self, namespace: dict[str, Any]) -> None:
        """Read the cells that have run since the last update. `namespace` is the notebook's."""
        with self._lock:
            cells = _cells(namespace)
            is_continued = 0 < self._read <= len(cells) and cells[self._read - 1] is self._last_text
            new = cells[self._read if is_continued else 0 :]  # `%reset` empties the list.
            if self._running is not None:  # It may have gone on since the last call.
                self._resolve(self._running, namespace)
                self.suspicions += bool(new) and self._was_suspect
            for text in new:
                self._running = cell = edits_of(text, _transform)
                self._add(cell)
                self._was_suspect = self._resolve(cell, namespace) or self._calls_suspect(cell, namespace)
                self.suspicions += self._was_suspect
            self.cells += len(new)
            self._read, self._last_text = len(cells), cells[-1] if cells else ""

    def add_module(self, name: str) -> None:
        """Note the flags that one of the user's modules has set in libraries as it was imported."""
        own = CellHistory()
        for target in _module_edits(user_modules.current_source(name) or b"").targets:
            if target.names == frozenset():
                own._place(target, vars(sys.modules[name]))
        with self._lock:
            self.assigned = {
                place: False for place in own.assigned if not user_modules.is_own(place[0].module)
            } | self.assigned

    def names(self, home: Home, name: str) -> bool:
        """Whether a cell has named this attribute of a module or a class."""
        last = str(home.steps[-1]) if home.steps else home.module.rpartition(".")[2]
        owners = (self.aliases.get(owner, owner) for owner in self.attributes.get(name, ()))
        return any(owner.rpartition(".")[2] == last for owner in owners)

    def _add(self, cell: CellEdits) -> None:
        self._functions.update(cell.functions)
        self.words |= cell.words | cell.attributes.keys()
        for name, owners in cell.attributes.items():
            self.attributes[name] = owners.union(self.attributes.get(name, ()))
        self._strings = cell.strings
        self.aliases.update(cell.aliases)
        self.plain_imports |= cell.plain_imports

    def _calls_suspect(self, cell: Edits, namespace: dict[str, Any]) -> bool:
        """Resolve the functions of the notebook and of its modules that a cell calls, as `_resolve` does."""

        def called_by(code: Edits) -> list[Edits]:
            return [self._functions[name] for name in code.calls & self._functions.keys()]

        verdicts = [self._resolve(function, namespace) for function in Walk(called_by(cell), called_by)]
        for name, module in user_modules.own().items() if cell.calls else ():
            functions = _module_edits(user_modules.current_source(name) or b"").functions
            verdicts += [
                self._resolve(functions[each], vars(module)) for each in cell.calls & functions.keys()
            ]
        return any(verdicts)

    def _resolve(self, edits: Edits, namespace: dict[str, Any]) -> bool:
        """Note the places that the code names, and say whether it may have changed others."""
        self.keys |= edits.keys
        for path in filter(None, edits.registrars):
            for owner in self._along(path, namespace):
                is_module = issubclass(type(owner), ModuleType)
                name = owner.__name__ if is_module else getattr(owner, "__module__", None)
                self.registrars.setdefault(str(name).partition(".")[0], set()).add(path[-1])
        unplaced = [target for target in edits.targets if not self._place(target, namespace)]
        may_patch = any(each.names is None or each.names & self._functions.keys() for each in unplaced)
        return edits.has_hidden_target or bool(edits.registrars) or may_patch

    def _place(self, target: DottedAssignment, namespace: dict[str, Any]) -> bool:
        """Note the place that an assignment writes to, if that is in a module.

        Say whether its target is known for sure. It is not if the path cannot be followed, or if it starts at
        a variable that holds a class or a module, which may have held another one then.
        """
        steps = [*target.path[1:], *target.keys]
        if not steps:
            return False
        owners = self._along(target.path[: len(steps)], namespace)
        home = outer = None  # the owner's own home, and the way to it through the last one that has any
        for owner, name, step in zip(owners, target.path, steps, strict=False):
            outer = outer.at(name) if outer else self._imported_from(name)
            is_table = issubclass(type(owner), dict) and bool(target.keys)
            home = outer if is_table else _home_of(owner)
            outer = home or outer
            if home is not None:
                self.changed.add(home.label(step))
        if len(owners) < len(steps):
            return False
        key, is_plain_module = steps[-1], type(owners[-1]) is ModuleType
        if outer and not (target.keys or is_plain_module or issubclass(type(owners[-1]), type)):
            home = home if home and key in own_attributes(owners[-1]) else outer._replace(setting=str(key))
        if home is not None and key is ...:  # The unknown key is likely to be a string in the same cell.
            there = owners[-1] if issubclass(type(owners[-1]), dict) else own_attributes(owners[-1])
            for name in self._strings & there.keys():
                self.assigned.setdefault((home, name), False)
        elif home is not None:
            self.assigned[home, key] = self.assigned.get((home, key)) or target.is_certain
        is_variable = target.path[0] not in self.aliases and issubclass(type(owners[0]), type | ModuleType)
        return not is_variable

    def _imported_from(self, name: str) -> Home | None:
        module, _, attribute = self.aliases.get(name, "").rpartition(".")
        return Home(module, (attribute,)) if module in sys.modules else None

    def _along(self, path: Dotted, namespace: dict[str, Any]) -> list[Any]:
        """The objects that a dotted name passes, as far as they can be found without running any code."""
        value = namespace.get(path[0], ABSENT)
        imported = self.aliases.get(path[0], path[0])
        if value is ABSENT and imported:  # It may have been imported inside a function.
            module, _, attribute = imported.rpartition(".")
            value = sys.modules.get(imported) or own_attributes(sys.modules.get(module)).get(
                attribute, ABSENT
            )
        found = []
        for step in (*path[1:], ""):
            if value is ABSENT:
                break
            found.append(value)
            value = own_attributes(value).get(step, ABSENT)
        return found


def _home_of(owner: Any) -> Home | None:
    if issubclass(type(owner), ModuleType):
        name = own_attributes(owner).get("__name__", "")
        return Home(name) if sys.modules.get(name) is owner else None
    if issubclass(type(owner), type) and is_importable(owner):
        return Home.of(owner)
    return None


def is_notebooks(value: Any) -> bool:
    """Whether it is a function or a class that the notebook has defined."""
    if type(value) is FunctionType:
        return value.__globals__.get("__name__") == "__main__"
    return issubclass(type(value), type) and vars(value).get("__module__") == "__main__"


@functools.lru_cache(maxsize=256)
def _module_edits(source: bytes) -> CellEdits:
    return edits_of(source.decode(errors="replace"), str)


def _cells(namespace: dict[str, Any]) -> list[str]:
    history = getattr(current_shell(), "history_manager", None)
    return _script(str(namespace.get("__file__"))) if history is None else history.input_hist_parsed


@functools.cache
def _script(file: str) -> list[str]:
    return ["".join(linecache.getlines(file))]


def _transform(text: str) -> str:
    shell = current_shell()
    return str(shell.input_transformer_manager.transform_cell(text)) if shell else text


notebooks = CellHistory()
"""The history of the notebook that this process runs."""
