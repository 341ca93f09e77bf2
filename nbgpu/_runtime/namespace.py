"""A worker's `__main__`: the lasting names, and on top of them the current item's own copy of the rest."""

import gc
import re
import sys
from collections.abc import Iterable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from nbgpu._code.names import code_facts
from nbgpu._errors import Error
from nbgpu._transfer.definitions import is_importable
from nbgpu._transfer.packing import ATOMS

# torch.compile puts these among a function's globals, and its compiled code needs them for the next item too.
_COMPILERS_OWN = re.compile(r"^__import_|^__.*\d|_\d+_c\d+$")


class Namespace:
    """One dict serves all items, so that a function made by a setup cell sees the current item's names."""

    def __init__(self) -> None:
        self.globals: dict[str, Any] = vars(sys.modules["__main__"])
        self.lasting: dict[str, Any] = {}
        self.calls_run: set[int] = set()  # those that bound lasting names
        self.compilers: set[str] = set()  # the names that torch.compile has bound
        self._at_start = dict(self.globals)  # IPython's own names

    def between_items(self, without: Iterable[str] = ()) -> dict[str, Any]:
        names = {**self._at_start, **self.lasting}
        for name in without:
            names.pop(name, None)
        return names

    def reset(self, names: dict[str, Any]) -> None:
        # Never emptied: a thread that a setup cell has started may be reading it.
        self.globals.update(names)
        if len(self.globals) != len(names):
            for name in self.globals.keys() - names.keys() - self.compilers:
                if _COMPILERS_OWN.search(name):
                    self.compilers.add(name)
                else:
                    del self.globals[name]

    def bind(self, names: object) -> frozenset[str]:
        """Bind what a setup function has returned."""
        names = {} if names is None else names
        if not isinstance(names, dict) or not all(
            isinstance(key, str) and key.isidentifier() for key in names
        ):
            raise Error(
                f"A setup function must return a dict of the names to keep, not {type(names).__name__}."
            )
        self.globals.update(names)
        return frozenset(names)

    def keep(self, before: dict[str, Any], stores: frozenset[str]) -> frozenset[str]:
        """Make the names last that have been bound since `before`, and forget those that were deleted."""
        now = self.globals
        bound = {
            name for name in now if name in stores or name not in before or now[name] is not before[name]
        }
        bound = {name for name in bound if name.isidentifier() and not name.startswith("__")}
        bound = {name for name in bound if not _COMPILERS_OWN.search(name)}
        survivors = {name: value for name, value in self.lasting.items() if name in now or name not in before}
        self.lasting = {**survivors, **{name: now[name] for name in bound}}
        return frozenset(bound)

    def functions(self) -> list[FunctionType]:
        """The notebook's functions that are alive here."""
        gc.collect()
        holders = gc.get_referrers(self.globals)
        return [each for each in holders if type(each) is FunctionType and each.__globals__ is self.globals]


def globals_read(functions: Iterable[FunctionType]) -> frozenset[str]:
    return frozenset(name for function in functions for name in code_facts(function.__code__).reads)


def unchangeable_functions(values: Iterable[object]) -> list[FunctionType] | None:
    """None unless items can share these values. Only by giving a function an attribute can they then tell."""
    functions: list[FunctionType] = []
    queue = list(values)
    for value in queue:
        kind = type(value)
        if kind in ATOMS or kind is range or _is_modules_own(value):
            continue
        if kind is tuple or kind is frozenset:
            queue += value  # type: ignore[arg-type]
        elif isinstance(value, FunctionType) and _keeps_no_state(value):
            functions.append(value)
            queue += [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        else:
            return None
    return functions


def _is_modules_own(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return sys.modules.get(value.__name__) is value
    is_definition = isinstance(value, FunctionType | type | BuiltinFunctionType)
    return is_definition and is_importable(value)


def _keeps_no_state(function: FunctionType) -> bool:
    is_notebooks = function.__globals__ is vars(sys.modules["__main__"])
    return is_notebooks and not function.__closure__ and not vars(function)
