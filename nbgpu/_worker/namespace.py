"""A worker's `__main__`: the lasting names, and on top of them the current item's own copy of the rest."""

import gc
import math
import sys
import threading
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType
from typing import Any

from nbgpu._code.names import COMPILERS_OWN, code_facts
from nbgpu._transfer.pickling.pickler import is_plain
from nbgpu._util.errors import Error
from nbgpu._util.libraries import require
from nbgpu._util.process import current_shell


class Namespace:
    """The globals of a worker, and the lasting names from which they are filled anew for each item.

    One dict serves all items, so that a function which a setup cell has made sees the current item's names.
    """

    def __init__(self) -> None:
        self.globals: dict[str, Any] = vars(sys.modules["__main__"])
        self.lasting: dict[str, Any] = {}
        self.earlier: dict[int, dict[str, Any] | None] = {}  # `lasting` before each step in use
        self.calls_run: set[int] = set()  # the calls that have bound lasting names
        self.has_lasting_functions = False
        self.compilers: set[str] = set()  # the names that torch.compile has bound
        self._for_exit: dict[str, Any] = {}
        self.arrived: set[str] = set()  # the names that have come while the item ran
        self.look_up: Callable[[str], object] | None = None  # finds a name that `__main__` lacks
        self._at_start = {**self.globals, "__getattr__": self._missing}  # and IPython's own names

    def _missing(self, name: str) -> object:
        if self.look_up is None:
            raise AttributeError(f"module '__main__' has no attribute {name!r}")
        return self.look_up(name)

    def between_items(self, without: Iterable[str] = (), call: float = math.inf) -> dict[str, Any]:
        """The globals that the worker has outside any call: IPython's own, and the lasting names.

        Those in `without` are left out. With the number of a `call`, they are as before any later setup step.
        """
        later = (names for step, names in sorted(self.earlier.items()) if step > call and names is not None)
        names = {**self._at_start, **next(later, self.lasting)}
        for name in without:
            names.pop(name, None)
        return names

    def note_arrivals(self, before: dict[str, Any]) -> None:
        """Note the names that nbgpu has bound in mid-item. Those in `before` get their values back."""
        self.globals.update(before)
        self.arrived |= self.globals.keys() - before.keys()

    def reset(self, names: dict[str, Any]) -> None:
        """Make the globals equal to `names`. Those that torch.compile has bound stay."""
        # Never emptied: a thread that a setup cell has started may be reading it.
        self.globals.update(names)
        if len(self.globals) != len(names):
            for name in self.globals.keys() - names.keys() - self.compilers:
                if COMPILERS_OWN.search(name):
                    self.compilers.add(name)
                else:
                    del self.globals[name]

    def present(self) -> dict[str, Any]:
        """The globals as they are now, for `reset`."""
        return {name: value for name, value in self.globals.items() if name not in self.compilers}

    def runs_in(self, thread: threading.Thread) -> bool:
        """Whether a thread runs code that has these globals, or is about to."""
        frame = sys._current_frames().get(thread.ident or 0)
        while frame is not None and frame.f_globals is not self.globals:
            frame = frame.f_back
        targets = [getattr(each, "func", each) for each in vars(thread).values() if callable(each)]
        return frame is not None or any(
            getattr(each, "__globals__", None) is self.globals for each in targets
        )

    def abandon(self) -> None:
        """Leave the dict to the threads that use it, and go on with a new `__main__`."""
        module = sys.modules["__main__"] = ModuleType("__main__")
        vars(module).update({name: self.globals[name] for name in self.compilers & self.globals.keys()})
        self.globals, shell = vars(module), current_shell()
        require(shell, "user_module", "user_ns")
        shell.user_module, shell.user_ns = module, self.globals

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

    def make_lasting(self, before: dict[str, Any], stores: frozenset[str]) -> frozenset[str]:
        """Make the names last that have been bound since `before`, and forget those that were deleted."""
        now = self.globals
        bound = {
            name for name in now if name in stores or name not in before or now[name] is not before[name]
        }
        bound = {name for name in bound if name.isidentifier() and not name.startswith("__")}
        bound = {name for name in bound if not COMPILERS_OWN.search(name)} - (self.arrived - stores)
        survivors = {name: value for name, value in self.lasting.items() if name in now or name not in before}
        self.lasting = {**survivors, **{name: now[name] for name in bound}}
        return frozenset(bound)

    def keep_for_exit(self, names: Iterable[str]) -> None:
        """Keep what an exit handler may need of these globals. Data is not held for that."""
        values = {name: self.globals[name] for name in names if name in self.globals}
        light = (ModuleType, FunctionType, type)
        self._for_exit |= {k: v for k, v in values.items() if is_plain(v) or issubclass(type(v), light)}

    def at_exit(self) -> dict[str, Any]:
        """The globals for the exit handlers."""
        return {**self._for_exit, **self.globals}

    def functions(self) -> list[FunctionType]:
        """The notebook's functions that are alive here."""
        gc.collect()
        holders = gc.get_referrers(self.globals)
        return [each for each in holders if type(each) is FunctionType and each.__globals__ is self.globals]


def globals_read(functions: Iterable[FunctionType]) -> frozenset[str]:
    """The names of the globals that the functions' code reads."""
    return frozenset(name for function in functions for name in code_facts(function.__code__).reads)
