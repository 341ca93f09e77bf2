"""The thread in which `imap` reads an input that may block, with the surroundings of its caller."""

import contextvars
import functools
import gc
import io
import sys
import threading
from collections.abc import Callable, Iterable
from queue import SimpleQueue
from types import FunctionType, GeneratorType, ModuleType
from typing import Any

from nbgpu._environment.settings.adapter import THREAD_STATES, Settings, ThreadState
from nbgpu._objects import traits
from nbgpu._util import libraries
from nbgpu._util.installed import is_installed
from nbgpu._util.walk import Walk

_MOST_SEARCHED = 5000
_MOST_PARTS = 100  # of one object


class ReaderThread:
    """Runs one job at a time. It ends after `stop`, as soon as its job does."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._idle = threading.Event()
        self._idle.set()
        self._variables: dict[contextvars.ContextVar[Any], object] = {}
        self._states: dict[type[ThreadState], ThreadState] = {}
        threading.Thread(target=self._serve, name="nbgpu-reader", daemon=True).start()

    def start(self, job: Callable[[], None]) -> None:
        self._idle.clear()
        libraries.load_imported()
        states = {kind: kind.read() for kind in THREAD_STATES}
        self._jobs.put(functools.partial(self._run, job, contextvars.copy_context(), states))

    def wait(self, seconds: float) -> bool:
        """Say whether it is without a job."""
        return self._idle.wait(seconds)

    def stop(self) -> None:
        self._jobs.put(None)

    def _serve(self) -> None:
        while (job := self._jobs.get()) is not None:
            try:
                job()
            finally:
                del job
                self._idle.set()

    def _run(
        self, job: Callable[[], None], context: contextvars.Context, states: dict[type[ThreadState], Settings]
    ) -> None:
        """Run a job under the caller's context variables and settings.

        Only what the caller has changed since the last job is set, so a `with` in a generator stays in force.
        """
        for variable, value in context.items():
            if self._variables.get(variable, self) is not value:
                variable.set(value)
        self._variables = dict(context)
        for kind, settings in states.items():
            self._states.setdefault(kind, kind()).follow(settings)
        job()


def is_bound_to_thread(iterator: object) -> bool:
    """Whether it holds, or its code names, something that another thread cannot use, as a SQLite cursor."""
    return any(map(_is_bound, Walk([iterator], _parts, most=_MOST_SEARCHED)))


def _is_bound(value: object) -> bool:
    kind = type(value)
    libraries.load(package := libraries.package_of(kind))
    return (
        package in traits.THREAD_BOUND_PACKAGES
        or issubclass(kind, threading.local)
        or value is sys.modules.get("signal")
    )


def _parts(value: Any) -> Iterable[object]:
    """What it holds, and what the notebook's code in it names. A library's globals would lead everywhere."""
    kind = type(value)
    if issubclass(kind, ModuleType | io.IOBase):  # The notebook's streams have a `threading.local`.
        return ()
    if issubclass(kind, type):
        return [*vars(value).values(), *value.__bases__] if value.__module__ == "__main__" else ()
    if kind is FunctionType:
        return [*(value.__closure__ or ()), value.__defaults__, *_named(value.__code__, value.__globals__)]
    if kind is GeneratorType:
        frame = value.gi_frame
        named = _named(frame.f_code, frame.f_globals) if frame else []
        return [*named, *(frame.f_locals.values() if frame else ()), *gc.get_referents(value)]
    if kind in (list, tuple) and len(value) > _MOST_PARTS:
        return list(value[:_MOST_PARTS])
    is_globals = kind is dict and ("__builtins__" in value or "__spec__" in value)
    return () if is_globals else gc.get_referents(value)[:_MOST_PARTS]


def _named(code: Any, names: dict[str, Any]) -> list[object]:
    """The globals that some code names, unless it is a library's."""
    home = names.get("__name__", "")
    module = sys.modules.get(home)
    if home != "__main__" and module is not None and is_installed(module):
        return []
    inner = [part for each in code.co_consts if type(each) is type(code) for part in _named(each, names)]
    return [*inner, *(names[name] for name in code.co_names if name in names)]
