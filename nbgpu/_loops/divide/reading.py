"""Rewrites a loop over a loader, so that reading each batch is part of the work.

    for step, (x, y) in enumerate(loader):          for step, <x, y> in enumerate(loader):
        out.append(model(x))                            x, y = PASS.batch(<x, y>, READERS)
                                                        out.append(model(x))

The hidden target holds a `Placeholder`. `x` and `y` are now names that the work binds, like any other.
"""

import ast

from nbgpu._loops.divide import syntax
from nbgpu._loops.divide.division import Division
from nbgpu._loops.placeholders import READERS, placeholders_in


class ReadingLoop:
    """The new `target` and `body` of a loop whose first item is `item`.

    `hidden` has, for each hidden name, the part of the loop's own target that it stands for.
    """

    def __init__(self, loop: ast.For, item: object) -> None:
        self.hidden: dict[str, ast.expr] = {}
        self.target = self._hide(loop.target, item)
        self.body: list[ast.stmt] = []
        for name, target in self.hidden.items():
            parts = {"target": target, "item": _name(name, ast.Load(), target)}
            self.body += syntax.at(target, f"target = PASS.batch(item, {READERS})", **parts)
        self.body += loop.body

    def _hide(self, target: ast.expr, value: object) -> ast.expr:
        if not placeholders_in(value):
            return target
        parts = getattr(target, "elts", [])
        if type(value) is tuple and len(parts) == len(value) and ast.Starred not in map(type, parts):
            return ast.copy_location(ast.Tuple(list(map(self._hide, parts, value)), ast.Store()), target)
        name = f"<{len(self.hidden)}: {ast.unparse(target)}>"
        self.hidden[name] = target
        return _name(name, ast.Store(), target)


def reads_in_workers(division: Division) -> bool:
    """Whether a division of such a body leaves the batches, and the names that they get, to the workers."""
    roles = division.roles
    return READERS not in {*roles.kept, *syntax.names_read(*roles.steps, *roles.runs_ahead())}


def _name(name: str, context: ast.expr_context, place: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Name(name, context), place)
