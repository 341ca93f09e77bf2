"""What an *importer* does: a fork of the template that imports the notebook's libraries, and forks in turn.

An import cannot be undone, and one may leave a process unfit to be forked. So each importer makes a few
imports and then reports. If it is still fit, it takes over from the one that it was forked from. If not, it
is dropped, and a worker that needs that library imports it by itself.

Whatever an importer forks becomes a child of the template, which reaps all processes.
"""

import contextlib
import gc
import importlib
import mmap
import os
import pkgutil
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

from nbgpu import _devices as devices
from nbgpu._backends.local.channel import Channel
from nbgpu._backends.local.import_log import Circumstances, Imports
from nbgpu._backends.local.posix import child, processes
from nbgpu._backends.local.posix.child import Home, StartRequest
from nbgpu._devices import placement
from nbgpu._environment import library_generators
from nbgpu._util.installed import is_installed_file, source_file
from nbgpu._util.process import Descriptor, collector_paused

_BEFORE_IMPORTS = "before_imports"  # a function that the entry's module may have; it is given the folder
_ENOUGH = 0.3  # seconds of imports, after which they are worth a report
_HARMLESS_THREADS = {"jemalloc_bg_thd"}  # This allocator does without them in a fork.


class Attempt(NamedTuple):
    """The request for a new importer, which is to go through these imports, and report over `channel`."""

    todo: list[Imports]
    channel: Descriptor


class Progress(NamedTuple):
    """An importer's report. Without a `culprit`, it is fit to be forked."""

    settled: set[str]  # the modules that it has imported, or else those that came with the culprit
    culprit: str | None = None


def run(first: Attempt, home: Home) -> NoReturn:
    """In a fork of the template: become the first importer, and in its forks a later one or a worker."""
    requests: list[object] = [first]  # Each has descriptors that are closed by hand, so none may be dropped.
    try:
        entry = pkgutil.resolve_name(home.entry.partition(":")[0])
        getattr(entry, _BEFORE_IMPORTS, lambda folder: None)(home.folder)
        while isinstance(request := requests[-1], Attempt):
            processes.die_with(home.template)
            requests.append(_serve(request))
        assert isinstance(request, StartRequest)
        child.run(request, home, forked=True)
    except EOFError:
        pass
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _serve(attempt: Attempt) -> object:
    """Make the imports, report, and fork for each request. Only such a fork returns, with its request."""
    channel = Channel(socket.socket(fileno=attempt.channel.number))
    with collector_paused():
        with library_generators.noting():
            progress = _import_some(attempt.todo)
        gc.freeze()
    channel.send(progress)
    while progress.culprit is None:
        request = channel.receive()
        if _fork_an_orphan(channel):
            channel.close()
            return request
        del request  # and with it its descriptors
    raise EOFError


def _fork_an_orphan(channel: Channel) -> bool:
    """Fork a process that the template adopts, and then send its id. Say whether this is that process."""
    with mmap.mmap(-1, 8) as shared, memoryview(shared).cast("q") as orphan:
        if parent := os.fork():
            if processes.reap(parent, 0):
                raise EOFError
            channel.send(orphan[0])
            return False
        parent = os.getpid()
        if pid := os.fork():
            orphan[0] = pid
            os._exit(0)
    while os.getppid() == parent:
        time.sleep(0.001)
    return True


def _import_some(todo: list[Imports]) -> Progress:
    settled, deadline, files = set[str](), time.monotonic() + _ENOUGH, _open_files()
    for names, circumstances in todo:
        with _as_in_notebook(circumstances):
            for name in names:
                if name not in sys.modules:
                    if time.monotonic() > deadline and settled:
                        return Progress(settled)
                    before = set(sys.modules)
                    has_worked = _try_import(name)
                    new = sys.modules.keys() - before
                    if not (has_worked and _is_fit(new, files)):
                        return Progress(new, name)
                    settled |= new
                settled.add(name)
    return Progress(settled)


def _try_import(name: str) -> bool:
    """Import a module. Say whether that has worked, or else has had no effect."""
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:  # A library has put it under a name that no finder knows.
        return error.name == name
    except BaseException:
        return False
    return True


@contextlib.contextmanager
def _as_in_notebook(circumstances: Circumstances) -> Iterator[None]:
    """A block with the notebook's variables, path and folder, but with the template's one thread."""
    environ, path = os.environ.copy(), list(sys.path)
    threads = {name: environ[name] for name in placement.THREAD_VARIABLES if name in environ}
    _set_environ({**circumstances.environ, **threads})
    sys.path[:] = circumstances.path
    importlib.invalidate_caches()
    with contextlib.suppress(OSError):
        os.chdir(circumstances.folder or ".")
    try:
        yield
    finally:
        _set_environ(environ)
        sys.path[:] = path


def _set_environ(variables: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(variables)


def _is_fit(new_modules: set[str], files_before: set[str]) -> bool:
    """Whether forks of this process are as good as processes that have made its imports themselves.

    A fork would lack its threads, could not use CUDA, and would share each open file or device with all
    others. And the user's own modules must be imported from the source that each call brings.
    """
    files = filter(None, (source_file(sys.modules.get(name)) for name in new_modules))
    has_users_module = any(os.path.isabs(file) and not is_installed_file(file) for file in files)
    return not (has_users_module or _open_files() - files_before or devices.has_started() or _has_threads())


def _open_files() -> set[str]:
    """The numbers of this process's descriptors, less the one that lists them."""
    return {number for number in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{number}")}


def _has_threads() -> bool:
    """Whether there is a thread beside this one, other than those that end for a fork, as OpenBLAS's do."""
    if threading.active_count() > 1:
        return True
    if not _other_threads():
        return False
    if not (pid := os.fork()):
        os._exit(0)
    processes.reap(pid, 0)
    return bool(_other_threads())


def _other_threads() -> list[str]:
    names = []
    for thread in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/comm", encoding="utf-8") as name:
            names.append(name.read().strip())
    return [name for name in names if name not in _HARMLESS_THREADS]
