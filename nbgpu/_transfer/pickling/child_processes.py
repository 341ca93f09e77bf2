"""Gives a process that an item spawns the notebook's definitions, which it has no script to import from.

What the process starts with, such as a loader's dataset, is pickled by value. What reaches it later, such
as a pool's task, comes by name as usual, and the child asks its parent for a name that it lacks.
"""

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nbgpu._util import PickledCall
from nbgpu._util.errors import TransferError, type_and_text
from nbgpu._util.import_hooks import when_imported

if TYPE_CHECKING:
    from multiprocessing.connection import Connection


def carry_definitions() -> None:
    """Have every process that `spawn` or `forkserver` starts from now on get the definitions."""
    when_imported("multiprocessing.spawn", _adapt)


def _adapt(spawn: Any) -> None:
    from multiprocessing import context, process, reduction

    usual_dump, usual_data = reduction.dump, spawn.get_preparation_data

    def dump(obj: Any, file: Any, protocol: int | None = None) -> None:
        if isinstance(obj, process.BaseProcess) and (popen := context.get_spawning_popen()):
            obj = _with_definitions(obj, popen)
        usual_dump(obj, file, protocol)

    def preparation_data(name: str) -> dict[str, Any]:
        # A script's `__file__` may be among the globals, and the child would run that script again.
        return {key: value for key, value in usual_data(name).items() if key != "init_main_from_path"}

    reduction.dump, spawn.get_preparation_data = dump, preparation_data


def _with_definitions(process: object, popen: object) -> PickledCall:
    from multiprocessing.connection import Pipe

    from nbgpu._transfer.pickling import child_pickles

    content = child_pickles.dumps(process)
    ours, theirs = Pipe()
    weakref.finalize(popen, theirs.close)  # It must stay open until the child has started.
    threading.Thread(target=_answer, args=[ours], name="nbgpu definitions", daemon=True).start()
    return PickledCall(_start, theirs, content)


def _answer(child: "Connection") -> None:
    """Send the definitions that a child asks for, until it has gone."""
    with child, contextlib.suppress(EOFError, OSError):
        while True:
            child.send(_definition(*child.recv()))


def _definition(name: str, known: set[str]) -> bytes | str | None:
    """The pickle of a notebook definition, or why it has none, or None if there is no such name."""
    from nbgpu._transfer.pickling import child_pickles

    try:
        value = getattr(sys.modules["__main__"], name, None)
        return child_pickles.dumps(value, known) if getattr(value, "__qualname__", None) == name else None
    except Exception as error:
        return type_and_text(error)


def _start(parent: "Connection", content: bytes) -> Any:
    """Runs in the child, and gives its `Process`."""
    from nbgpu._transfer.pickling import child_pickles

    main, lock, asked = vars(sys.modules["__main__"]), threading.RLock(), set[str]()

    def fetch(name: str) -> object:
        answer = None
        with lock:
            # An object that pickles as its own name would be asked for without end.
            if not name.startswith("__") and name not in asked:
                asked.add(name)
                try:
                    parent.send((name, set(main)))
                    if isinstance(answer := parent.recv(), bytes):
                        return main.setdefault(name, child_pickles.loads(answer))
                finally:
                    asked.remove(name)
        if answer is None:
            raise AttributeError(f"module '__main__' has no attribute {name!r}")
        return _failing(name, answer)

    main["__getattr__"] = fetch
    carry_definitions()
    return child_pickles.loads(content)


def _failing(name: str, reason: str) -> Callable[..., None]:
    """A stand-in that raises when it is called. A pool waits for ever for a task that fails to unpickle."""

    def fail(*args: object, **keywords: object) -> None:
        raise TransferError(
            f"`{name}`, or a global that it reads, cannot be sent to a spawned process: {reason}\n"
            "Create that object inside the function, or in the pool's initializer."
        )

    return fail
