"""Decides whether a loop's items can be read ahead, though its bookkeeping may change their source."""

import ast
import gc
from types import FunctionType, GeneratorType, ModuleType
from typing import Any

from nbgpu._code.names import code_facts
from nbgpu._loops.divide import syntax
from nbgpu._loops.divide.division import Division
from nbgpu._loops.divide.refusals import quoted, refusal
from nbgpu._loops.replay.variable_kinds import is_outlet
from nbgpu._objects.kinds import is_inert
from nbgpu._util import ATOMS

_MOST_SEARCHED = 500
_MOST_PARTS = 50  # of one object


def needs_shadow(loop: ast.For, iterator: object, division: Division, namespace: dict[str, Any]) -> bool:
    """Whether the items must be read again, in step with the replay. Raises where that cannot tell."""
    roles, survey, where = division.roles, division.survey, quoted([loop.lineno], division.lines)
    named = {name: namespace[name] for name in sorted(syntax.names_read(loop.iter) & namespace.keys())}
    used_up = [name for name, value in named.items() if hasattr(type(value), "__next__")]
    for name in used_up:
        if division.may_break or name in roles.kept:
            reason = f"nbgpu reads `{name}` ahead, and so would use up more of it than the plain loop does"
            raise refusal(reason, where, advice=f"Go through a list instead, as in `list({name})`.")
    if isinstance(loop.iter, ast.Call) and syntax.callee_word(loop.iter) in ("walk", "fwalk"):
        for name in sorted({write.name for write in survey.writes(*survey.body)} & survey.targets)[:1]:
            reason = f"the loop changes `{name}`, which decides where the walk goes next"
            raise refusal(
                reason, division.where(name), advice="List the folders first, in a loop of its own."
            )
    changing = (roles.kept - roles.outlets | survey.rebound) - survey.targets
    names, runs_code = names_behind(iterator, {name: namespace.get(name) for name in changing}, namespace)
    names = {name for name in names if name in roles.written or runs_code}
    if names and (runs_code or used_up or any(map(is_outlet, named.values()))):
        reason = f"the loop changes `{min(names)}`, which its own items come from"
        raise refusal(reason, where + division.where(min(names)), advice="Make a list of the items first.")
    return bool(names)


def names_behind(
    iterator: object, variables: dict[str, object], namespace: dict[str, Any]
) -> tuple[set[str], bool]:
    """The variables that an iterator may yet read, and whether the notebook's code makes its items."""
    by_id = {id(value): name for name, value in variables.items() if not is_inert(value)}
    names, runs_code = set(), False
    found, seen = [iterator], {id(iterator)}
    for value in found:
        if id(value) in by_id:
            names.add(by_id[id(value)])
        parts: list[Any] = gc.get_referents(value)[:_MOST_PARTS]
        frame = value.gi_frame if type(value) is GeneratorType else None
        home = frame.f_globals if frame else value.__globals__ if type(value) is FunctionType else None
        if home is namespace:
            reads = code_facts(frame.f_code if frame else value.__code__).reads  # type: ignore[attr-defined]
            names |= reads & variables.keys()
            parts += [namespace[name] for name in reads if name in namespace]
            runs_code = True
        elif type(value).__module__ == "__main__":
            parts += vars(type(value)).values()
        for part in (
            parts if len(found) < _MOST_SEARCHED and (frame or home is None or home is namespace) else ()
        ):
            is_globals = type(part) is dict and "__builtins__" in part
            if not (
                type(part) in ATOMS or id(part) in seen or is_globals or isinstance(part, type | ModuleType)
            ):
                seen.add(id(part))
                found.append(part)
    return names, runs_code


def without_bar(items: ast.expr) -> ast.expr:
    """The same items, where a second progress bar would be in the way."""
    if isinstance(items, ast.Call) and items.args:
        if syntax.callee_word(items) == "tqdm":
            return without_bar(items.args[0])
        if syntax.callee_word(items) in ("enumerate", "zip"):
            call = ast.Call(items.func, list(map(without_bar, items.args)), items.keywords)
            return ast.copy_location(call, items)
    return items
