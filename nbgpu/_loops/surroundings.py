"""Carries what a `with` block has changed in a worker to the bookkeeping that stands in that block.

    with np.printoptions(precision=2):      # a worker enters this,
        scores.append(train(fold))
        print(np.array(scores))             # and the notebook runs this

That is the libraries' settings, the filters of warnings and the working folder. A redirected stream and a log
handler cannot be carried, so a step that writes to one is a conflict.
"""

import contextlib
import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from nbgpu._environment.settings.adapter import ADAPTERS, Adapter, Settings, same
from nbgpu._libraries.torch import settings as torch_settings
from nbgpu._loops.conflicts import Conflict, Remedy
from nbgpu._util import libraries

# Keys among an event's settings. Those without brackets are torch's.
REDIRECTED, LOGGERS = "<redirected>", "<loggers>"
NOT_CARRIED = frozenset({REDIRECTED, LOGGERS})
_FOLDER, _FILTERS, _LIBRARIES = "<folder>", "<filters>", "<libraries>"


class Surroundings:
    """Those in which a pass has begun. With `only_torch`, no others are asked for."""

    def __init__(self, *, only_torch: bool) -> None:
        self._torch = torch_settings.current()
        if not only_torch:
            self._folder, self._filters = os.getcwd(), list(warnings.filters)
            self._streams = {"stdout": sys.stdout, "stderr": sys.stderr}
            self._libraries = [(each, each.watch(), each.read()) for each in _adapters().values()]

    def changes(self, *, only_torch: bool) -> dict[str, object]:
        now = torch_settings.current()
        changed = {key: value for key, value in now.items() if self._torch.get(key) != value}
        if only_torch:
            return changed
        others = {
            _FOLDER: os.getcwd() != self._folder and os.getcwd(),
            _FILTERS: [each for each in warnings.filters if each not in self._filters],
            REDIRECTED: [name for name, stream in self._streams.items() if getattr(sys, name) is not stream],
            _LIBRARIES: {
                adapter.name: _differing(adapter.read(), before)
                for adapter, is_same, before in self._libraries
                if not is_same()
            },
        }
        return changed | {key: value for key, value in others.items() if value}


@contextlib.contextmanager
def entered(changes: dict[str, Any], line: int) -> Iterator[None]:
    """A block in which the notebook has these changes, for the step in that line."""
    if not changes:
        yield
        return
    with contextlib.ExitStack() as undo:
        if torch := sys.modules.get("torch"):
            before = {name: value for name, value in torch_settings.read(torch).items() if name in changes}
            undo.callback(torch_settings.write, torch, before)
            torch_settings.write(torch, changes)
        if _FOLDER in changes:
            undo.callback(os.chdir, os.getcwd())
            _go_to(changes[_FOLDER], line)
        if _FILTERS in changes:
            undo.enter_context(warnings.catch_warnings())
            warnings.filters[:0] = changes[_FILTERS]  # type: ignore[index]
        for library, adapter in _adapters().items() if _LIBRARIES in changes else ():
            before = adapter.read()
            for name, value in changes[_LIBRARIES].get(library, {}).items():
                undo.callback(adapter.write, name, before.get(name))
                adapter.write(name, value)
        for logger in map(logging.getLogger, changes.get(LOGGERS, ())):
            logger.handlers.insert(0, handler := _PassesHandler(line))
            undo.callback(logger.removeHandler, handler)
        text = io.StringIO()
        for stream in changes.get(REDIRECTED, ()):
            undo.enter_context(getattr(contextlib, f"redirect_{stream}")(text))
        yield
    if text.getvalue():
        reason = "a line of the bookkeeping prints where the pass has redirected its output"
        advice = "Move that line out of the `with`, or print with `file=`."
        raise Conflict(reason, (), Remedy.PLAIN_LOOP, lines=[line], advice=advice)


class _PassesHandler(logging.Handler):
    """Stands for a handler that only the worker has."""

    def __init__(self, line: int) -> None:
        super().__init__()
        self._line = line

    def emit(self, record: logging.LogRecord) -> None:
        reason = "a line of the bookkeeping logs to a handler that its pass has added"
        raise Conflict(reason, lines=[self._line], advice="Add the handler before the loop.")


def _go_to(folder: str, line: int) -> None:
    try:
        os.chdir(folder)
    except OSError:
        reason = "a line of the bookkeeping runs in a working folder that only its pass has had"
        raise Conflict(reason, lines=[line], advice="Move that line out of the `with`.") from None


def _adapters() -> dict[str, Adapter]:
    modules = {kind: libraries.imported(name) for name, kind in ADAPTERS.items() if kind.has_blocks}
    return {kind.name: kind(module) for kind, module in modules.items() if module and kind.suits(module)}


def _differing(now: Settings, before: Settings) -> Settings:
    return {name: value for name, value in now.items() if not same(value, before.get(name))}
