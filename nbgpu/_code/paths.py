"""Access paths: how an expression such as `self.scores["f1"]` leads from a name to an object."""

import ast
import enum
from typing import Any, NamedTuple

Dotted = tuple[str, ...]
"""The names in `a.b.c`."""


class Via(enum.Enum):
    """The ways from one object to the next, each with how it is written."""

    ATTRIBUTE = ".{}"
    KEY = "[{!r}]"  # a literal
    INDEX = "[?]"  # a key or a slice that is only known when the code runs
    CALL = "()"


class Access(NamedTuple):
    """One link of a path. `key` is the attribute's name or the literal key, and else `...`."""

    via: Via
    key: Any = ...


class AccessPath(NamedTuple):
    """A name, and the accesses that follow it. `root` is empty if it starts at no name, as in `(a + b).c`."""

    root: str
    accesses: tuple[Access, ...] = ()

    def __str__(self) -> str:
        return (self.root or "?") + "".join(via.value.format(key) for via, key in self.accesses)

    def then(self, via: Via, key: object = ...) -> "AccessPath":
        return AccessPath(self.root, (*self.accesses, Access(via, key)))

    def ends_with(self, *ways: Via) -> bool:
        """Whether the last access is of one of these kinds."""
        return bool(self.accesses) and self.accesses[-1].via in ways

    def has_only(self, *ways: Via) -> bool:
        """Whether it starts at a name, and every access is of one of these kinds."""
        return bool(self.root) and all(access.via in ways for access in self.accesses)

    @property
    def is_item(self) -> bool:
        return self.ends_with(Via.KEY, Via.INDEX)

    @property
    def variable(self) -> str:
        """The name whose value holds what the path leads to. Empty after a call, which may give anything."""
        return self.root if self.has_only(Via.ATTRIBUTE, Via.KEY, Via.INDEX) else ""

    @property
    def dotted(self) -> Dotted:
        """The names in a path such as `a.b.c`, and none for any other."""
        return (self.root, *(key for _, key in self.accesses)) if self.has_only(Via.ATTRIBUTE) else ()

    @property
    def parent(self) -> "AccessPath":
        """The path without its last access."""
        return AccessPath(self.root, self.accesses[:-1])

    @property
    def container(self) -> "AccessPath":
        """The path without the subscripts at its end: the `a.b` of `a.b[i][j]`."""
        return self.parent.container if self.is_item else self


def path_of(node: ast.AST) -> AccessPath:
    if isinstance(node, ast.Name):
        return AccessPath(node.id)
    start, accesses = _read(node)
    return AccessPath(start.id if isinstance(start, ast.Name) else "", accesses)


def start_of(node: ast.AST) -> ast.AST:
    """The node at which an expression's path starts."""
    return _read(node)[0]


def callee_word(call: ast.Call) -> str:
    """The `f` of `f()` and of `a.b.f()`. Empty if the function is not called by a name."""
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _read(node: ast.AST) -> tuple[ast.AST, tuple[Access, ...]]:
    accesses = []
    while True:
        if isinstance(node, ast.Attribute):
            accesses.append(Access(Via.ATTRIBUTE, node.attr))
            node = node.value
        elif isinstance(node, ast.Subscript):
            key = node.slice
            accesses.append(
                Access(Via.KEY, key.value) if isinstance(key, ast.Constant) else Access(Via.INDEX)
            )
            node = node.value
        elif isinstance(node, ast.Call):
            accesses.append(Access(Via.CALL))
            node = node.func
        else:
            return node, tuple(reversed(accesses))
