"""What a loop's input may yet read, since the workers need it read ahead of the passes.

A loop over a list to which it appends has more items than reading ahead finds. Where that may be so, the
input is read a second time, in step with the replay, to confirm each item. That reading is the *shadow*.
Where it differs, it is right, and the loop goes on plainly with it.
"""

import ast
import collections
import functools
import gc
from collections.abc import Iterable, Set
from types import FunctionType, GeneratorType, ModuleType
from typing import Any

from nbgpu._calls.sources import Sources
from nbgpu._code.names import Facts, code_facts
from nbgpu._code.paths import callee_word
from nbgpu._loops.conflicts import Conflict
from nbgpu._loops.divide import syntax
from nbgpu._loops.divide.cell import CALLEE, LoopCell
from nbgpu._loops.divide.division import Division
from nbgpu._loops.replay.bars import without_bar
from nbgpu._loops.replay.variable_kinds import outlet_in
from nbgpu._loops.replay.work_variables import owners_of
from nbgpu._objects.kinds import is_inert
from nbgpu._objects.ledger import reachable
from nbgpu._util.walk import Walk

_CONTAINERS = (list, dict, set, collections.deque)
_MOST_SEARCHED = 500
_MOST_PARTS = 50  # of one object
_LIST_THEM = "Make a list of the items first, if they do not depend on the passes."


class InputReach:
    """The variables that an iterator may yet read, and those that the notebook's code in it changes."""

    def __init__(self, iterator: object, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        walk = Walk([iterator], functools.partial(_within_reach, namespace), most=_MOST_SEARCHED)
        facts = [each for value in walk if (each := _notebook_facts(value, namespace))]
        self.runs_code = bool(facts)  # whether the notebook's own code makes the items
        self.changes: Set[str] = {name for each in facts for name in each.stores | each.write_backs}
        self._reads = {name for each in facts for name in each.reads}
        self._held = {name for name, value in list(namespace.items()) if id(value) in walk.found}
        self._containers = {key: each for key, each in walk.found.items() if isinstance(each, _CONTAINERS)}

    def among(self, names: Iterable[str]) -> set[str]:
        """Those of the names that it may read."""
        held = (name for name in self._held if not is_inert(self._namespace.get(name)))
        return set(names) & {*self._reads, *held}

    def reads_part_of(self, name: str) -> bool:
        """Whether it may read a container in that variable, as `for x in job.todo` does."""
        return not self._containers.keys().isdisjoint(reachable([self._namespace.get(name)]))

    def reads_container(self, value: object) -> bool:
        return id(value) in self._containers


class Shadow:
    """Decides whether the input of one loop needs a second reading, and makes the items for that."""

    def __init__(
        self, cell: LoopCell, loop: ast.For, iterator: object, sources: Sources, namespace: dict[str, Any]
    ) -> None:
        self.reach = InputReach(iterator, namespace)
        self.is_caught = False  # the cell may go on with the sources after an error
        self.batch_names: Set[str] = frozenset()  # targets, though a rewritten body binds them
        self._cell, self._loop, self._sources, self._namespace = cell, loop, sources, namespace
        self._named = {name: namespace[name] for name in syntax.names_read(loop.iter) & namespace.keys()}
        is_lasting = (
            sources.all
            or sources.has_unknown
            or any(outlet_in(each) is not None for each in self._named.values())
        )
        self.is_possible = not (self.reach.runs_code or is_lasting)

    def changed_by(self, division: Division) -> set[str]:
        """The input's variables that the bookkeeping changes. Raises if no shadow could prove the items."""
        roles, survey, reach, lines = division.roles, division.survey, self.reach, [self._loop.lineno]
        self._check_sources(division)
        if isinstance(self._loop.iter, ast.Call) and callee_word(self._loop.iter) in ("walk", "fwalk"):
            for name in sorted({write.name for write in survey.writes(*survey.body)} & survey.targets):
                reason = f"the loop changes `{name}`, which decides where the walk goes next"
                raise Conflict(reason, [name], advice="List the folders first, in a loop of its own.")
        for name in sorted(reach.changes & survey.reads(*survey.body) - survey.targets):
            raise Conflict(f"the loop's input changes `{name}`, which its passes read", [name], lines=lines)
        changing = reach.among(
            (roles.kept - roles.outlets | survey.rebound) - survey.targets - self.batch_names
        )
        names = {name for name in changing if name in {*roles.written, *survey.collecting} or reach.runs_code}
        names |= set(filter(reach.reads_part_of, survey.collecting))
        for write in survey.writes(*survey.body):
            if write.name in roles.written.keys() & self._namespace.keys():
                owners = owners_of(self._namespace[write.name], write)
                names |= {write.name} if any(map(reach.reads_container, owners)) else set()
        if names and not self.is_possible:
            raise self.conflict(min(names))
        return names

    def conflict(self, name: str) -> Conflict:
        reason = f"the loop changes `{name}`, which its own items come from"
        return Conflict(reason, [name], advice=_LIST_THEM)

    def items(self) -> Any:
        """The loop's items, made anew from the variables that the loop began with."""
        names = self._namespace | self._named | {CALLEE: without_bar}
        return eval(self._cell.with_callees(self._loop.iter), names)

    def _check_sources(self, division: Division) -> None:
        """Raise if it would show that the sources are read ahead: after an early end, or in the body."""
        lines, read = [self._loop.lineno], division.survey.reads(*division.survey.body)
        advice = "If nothing needs the rest of it afterwards, make a list of the items first."
        for source in self._sources.found:
            is_read = source.is_stream and not read.isdisjoint(source.variables)
            if (division.may_break or self.is_caught or is_read) and not source.is_bars_own:
                reason = f"reading `{source.name}` ahead would use up more of it than the loop does"
                raise Conflict(reason, lines=lines, advice=advice)
        if division.may_break and self._sources.has_unknown:
            reason = "reading ahead would call the function in `iter` more often than the loop does"
            raise Conflict(reason, lines=lines, advice=advice)


def _notebook_facts(value: object, namespace: dict[str, Any]) -> Facts | None:
    """The facts of a function or a generator of the notebook. For anything else, None."""
    if type(value) is FunctionType and value.__globals__ is namespace:
        return code_facts(value.__code__)
    frame = value.gi_frame if type(value) is GeneratorType else None
    return code_facts(frame.f_code) if frame and frame.f_globals is namespace else None


def _within_reach(namespace: dict[str, Any], value: object) -> list[object]:
    """What an object holds, and what the notebook's code in it names. Libraries' code is not followed."""
    facts = _notebook_facts(value, namespace)
    if facts is None and type(value) is FunctionType:
        return []
    parts = gc.get_referents(value)[:_MOST_PARTS]
    if facts is not None:
        parts += [namespace[name] for name in facts.reads if name in namespace]
    elif type(value).__module__ == "__main__":
        parts += vars(type(value)).values()
    return [part for part in parts if not (isinstance(part, type | ModuleType) or _is_globals(part))]


def _is_globals(value: object) -> bool:
    return type(value) is dict and "__builtins__" in value
