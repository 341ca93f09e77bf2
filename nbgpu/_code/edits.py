"""Finds what a cell may do to imported modules: its assignments through dotted names, and its registrations.

Only the text is read here, so `a.b = 1` is listed whatever `a` is. `_environment.modules.history` looks the
names up, and drops those that lead into no module.
"""

import ast
import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from nbgpu._code.paths import AccessPath, Dotted, Via, callee_word, path_of
from nbgpu._code.writes import ADDING, writes_in_tree

_REGISTERS = re.compile(
    r"(?i)register(?!_(buffer|parameter|module|\w*hook)$)|^register_module_"
    r"|^(custom_op|triton_op|pandas|add_safe_globals|add_(multi_)?(representer|constructor))$"
)
_PATCHES = re.compile(r"(?i)patch|^setattr$")
_ADDING = ADDING - {"add", "setdefault"}
_LONGEST_KEY = 100
_RUN_IN_WORKERS = ("gpu_setup", "gpu_all")


class DottedAssignment(NamedTuple):
    """An assignment through dotted names: `a.b.c = x`, or with `keys` `a.b["c"] = x`."""

    path: Dotted
    keys: tuple[object, ...]  # the first subscript after the path, if any; `...` for a key that is not known
    is_certain: bool  # it is outside any function, and so has run with the cell
    names: frozenset[str] | None  # those that the assigned value reads; None if it has a lambda


@dataclass
class Edits:
    """The assignments, registrations and calls of a cell's top level, or of one of its functions."""

    targets: list[DottedAssignment] = field(default_factory=list)
    registrars: list[Dotted] = field(default_factory=list)  # calls and decorators such as `gym.register`
    keys: set[str] = field(default_factory=set)  # the names under which those register
    calls: set[str] = field(default_factory=set)  # the last name of each function that it calls
    has_hidden_target: bool = False  # it writes where no dotted name leads, as `type(x).f = g` does


@dataclass
class CellEdits(Edits):
    """The edits of a cell's top level, with those of its functions, and the names that it uses."""

    functions: dict[str, Edits] = field(default_factory=dict)  # and classes
    aliases: dict[str, str] = field(default_factory=dict)  # what each imported name stands for
    plain_imports: set[str] = field(default_factory=set)  # those without `as`, as dotted names
    words: set[str] = field(default_factory=set)  # the names that it reads
    attributes: dict[str, set[str]] = field(default_factory=dict)  # each with the names before its dot
    strings: set[str] = field(default_factory=set)  # its short strings, and the keywords of its calls


def edits_of(source: str, transform: Callable[[str], str]) -> CellEdits:
    """Read a cell, with the bodies of its cell magics, which `transform` makes into Python."""
    reader = _Reader(transform)
    reader.read(source)
    return reader.cell


class _Reader(ast.NodeVisitor):
    """Fills `cell`. All that is nested in a function or a class counts for the outermost one."""

    def __init__(self, transform: Callable[[str], str]) -> None:
        self.cell = CellEdits()
        self._scope: Edits = self.cell
        self._transform = transform

    def read(self, source: str) -> None:
        with contextlib.suppress(SyntaxError, ValueError, RecursionError):  # It has not run, then.
            self.visit(ast.parse(source))

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> None:
        for decorator in node.decorator_list:
            self.visit(decorator if isinstance(decorator, ast.Call) else ast.Call(decorator, [], []))
        outer = self._scope
        own = self.cell.functions.setdefault(node.name, Edits())
        if outer is self.cell:
            self._scope = own
        for part in [*getattr(node, "bases", ()), *node.body]:
            self.visit(part)
        self._scope = outer

    visit_AsyncFunctionDef = visit_ClassDef = visit_FunctionDef

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> None:
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        for alias in node.names:
            first = alias.name.partition(".")[0]
            self.cell.aliases[alias.asname or first] = prefix + (alias.name if alias.asname else first)
            if alias.asname is None:
                self.cell.plain_imports.add(prefix + alias.name)

    visit_ImportFrom = visit_Import

    def visit_Name(self, node: ast.Name) -> None:
        self.cell.words.add(node.id)

    def visit_Constant(self, node: ast.Constant) -> None:
        if isinstance(node.value, str) and len(node.value) < _LONGEST_KEY:
            self.cell.strings.add(node.value)

    def visit_keyword(self, node: ast.keyword) -> None:
        self.cell.strings.add(node.arg or "")
        self.visit(node.value)

    def visit_Attribute(self, node: ast.Attribute) -> None:
        self.cell.attributes.setdefault(node.attr, set()).update(path_of(node.value).dotted[-1:])
        self.visit(node.value)

    def visit_Assign(self, node: ast.Assign | ast.AugAssign | ast.AnnAssign) -> None:
        for write in writes_in_tree([node]):
            if len(write.unpacking) <= 1:
                self._assign(write.path, node.value or write.target or node)
        self.generic_visit(node)

    visit_AugAssign = visit_AnnAssign = visit_Assign

    def visit_Call(self, node: ast.Call) -> None:
        path, word = path_of(node.func).dotted, callee_word(node)
        texts = [each.value if isinstance(each, ast.Constant) else None for each in node.args]
        self._scope.calls.add(word)
        if word == "run_cell_magic" and len(texts) == 3 and isinstance(texts[2], str):
            if texts[0] not in _RUN_IN_WORKERS and not (texts[0] == "gpu_map" and " in " in str(texts[1])):
                self.read(self._transform(texts[2]))
        elif word == "patch" and texts and isinstance(texts[0], str):  # `mock.patch`
            self._scope.targets.append(DottedAssignment(tuple(texts[0].split(".")), (), False, frozenset()))
        elif (
            (word == "setattr" or path[-2:] == ("patch", "object"))
            and len(texts) == 3
            and isinstance(texts[1], str)
        ):
            self._assign(path_of(node.args[0]).then(Via.ATTRIBUTE, texts[1]), node.args[2])
        elif word == "setattr" and node.args and (owner := path_of(node.args[0]).dotted):
            self._scope.targets.append(DottedAssignment(owner, (...,), False, frozenset()))
        elif _REGISTERS.search(word):
            named = [each.value for each in node.keywords if each.arg in ("id", "name")]
            literals = [each.value for each in [*node.args[:1], *named] if isinstance(each, ast.Constant)]
            self._scope.keys.update(each for each in literals if isinstance(each, str))
            self._scope.registrars.append(path)
            if any(isinstance(each, ast.Name) for each in node.args) and word == "register_envs":
                return  # Gymnasium's way of saying that an import is made for its effect.
        for write in writes_in_tree([node]):
            if write.callee in _ADDING and (owner := write.path.dotted):
                keys = (...,) if write.callee == "update" or len(owner) == 1 else ()
                self._scope.targets.append(DottedAssignment(owner, keys, False, frozenset()))
        self._scope.has_hidden_target |= bool(_PATCHES.search(word))
        self.generic_visit(node)

    def _assign(self, target: AccessPath, value: ast.AST) -> None:
        """Note an assignment, unless it is to a plain name or to an attribute of `self`."""
        container = target.container
        path = container.dotted
        keys = tuple(key for _, key in target.accesses[len(container.accesses) :][:1])
        if len(path) + len(keys) > 1 and path[0] != "self":
            parts = list(ast.walk(value))
            names = frozenset(each.id for each in parts if isinstance(each, ast.Name))
            is_lambda = any(isinstance(each, ast.Lambda) for each in parts)
            is_certain = self._scope is self.cell
            self._scope.targets.append(DottedAssignment(path, keys, is_certain, None if is_lambda else names))
        elif container.ends_with(Via.ATTRIBUTE) and container.parent.ends_with(Via.CALL):
            self._scope.has_hidden_target = True
