"""Decides whether a loop needs a *shadow*: a second reading of its input, which confirms the first.

A loop over a list to which it appends has more items than reading ahead finds. Where that may be so, the
input is read a second time, in step with the replay, to confirm each item. That reading is the shadow.
"""

import ast
import functools
import gc
from collections.abc import Set
from types import FunctionType, GeneratorType, ModuleType
from typing import Any

from nbgpu._code.names import code_facts
from nbgpu._code.paths import callee_word
from nbgpu._loops.divide import syntax
from nbgpu._loops.divide.division import Division
from nbgpu._loops.divide.refusals import quoted, refusal
from nbgpu._loops.replay.variable_kinds import is_outlet
from nbgpu._objects.kinds import is_inert
from nbgpu._util.walk import Walk

_MOST_SEARCHED = 500
_MOST_PARTS = 50  # of one object


def needs_shadow(loop: ast.For, iterator: object, division: Division, namespace: dict[str, Any]) -> bool:
    """Whether the input must be read a second time. Raises where that would not prove the items right."""
    roles, survey, where = division.roles, division.survey, quoted([loop.lineno], division.lines)
    named = {name: namespace[name] for name in sorted(syntax.names_read(loop.iter) & namespace.keys())}
    used_up = [name for name, value in named.items() if hasattr(type(value), "__next__")]
    for name in used_up:
        if division.may_break or name in roles.kept:
            reason = f"nbgpu reads `{name}` ahead, and so would use up more of it than the plain loop does"
            raise refusal(reason, where, advice=f"Go through a list instead, as in `list({name})`.")
    if isinstance(loop.iter, ast.Call) and callee_word(loop.iter) in ("walk", "fwalk"):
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
    names: set[str] = set()
    runs_code = False
    for value in Walk([iterator], functools.partial(_within_reach, namespace), most=_MOST_SEARCHED):
        if id(value) in by_id:
            names.add(by_id[id(value)])
        reads = _notebook_reads(value, namespace)
        if reads is not None:
            names |= reads & variables.keys()
            runs_code = True
    return names, runs_code


def _notebook_reads(value: object, namespace: dict[str, Any]) -> Set[str] | None:
    """The globals that a function or a generator of the notebook reads. For anything else, None."""
    if type(value) is FunctionType and value.__globals__ is namespace:
        return code_facts(value.__code__).reads
    frame = value.gi_frame if type(value) is GeneratorType else None
    return code_facts(frame.f_code).reads if frame and frame.f_globals is namespace else None


def _within_reach(namespace: dict[str, Any], value: object) -> list[object]:
    """What an object holds, and what the notebook's code in it names. Libraries' code is not followed."""
    reads = _notebook_reads(value, namespace)
    if reads is None and type(value) is FunctionType:
        return []
    parts = gc.get_referents(value)[:_MOST_PARTS]
    if reads is not None:
        parts += [namespace[name] for name in reads if name in namespace]
    elif type(value).__module__ == "__main__":
        parts += vars(type(value)).values()
    return [part for part in parts if not (isinstance(part, type | ModuleType) or _is_globals(part))]


def _is_globals(value: object) -> bool:
    return type(value) is dict and "__builtins__" in value


def without_bar(items: ast.expr) -> ast.expr:
    """The expression of a loop's items without its `tqdm(...)`, so that the shadow draws no second bar."""
    if isinstance(items, ast.Call) and items.args:
        if callee_word(items) == "tqdm":
            return without_bar(items.args[0])
        if callee_word(items) in ("enumerate", "zip"):
            call = ast.Call(items.func, list(map(without_bar, items.args)), items.keywords)
            return ast.copy_location(call, items)
    return items
