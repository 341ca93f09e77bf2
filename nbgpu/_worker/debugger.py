"""The debugger in a worker, which `%gpu_debug` drives from the notebook.

At any other time nobody could answer a prompt, so `input` raises and `breakpoint` only prints a note.
"""

import bdb
import builtins
import contextlib
import io
import sys
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any

from nbgpu._util.errors import type_and_text
from nbgpu._util.frames import trimmed

Ask = Callable[[str], str]


def refuse_prompts() -> None:
    """Replace `input` and `breakpoint` by functions that do not wait."""
    builtins.input = _no_input
    sys.breakpointhook = _no_breakpoint


def _no_input(prompt: object = "") -> str:
    raise EOFError("input() cannot be answered in a worker. Ask in the notebook, and use the variable here.")


def _no_breakpoint(*args: object, **options: object) -> None:
    print("breakpoint() is skipped in a worker. Use %gpu_debug INDEX to stop there.", file=sys.stderr)


class _Keyboard(io.TextIOBase):
    """The debugger's standard input. Each line is asked of the notebook."""

    def __init__(self, ask: Ask) -> None:
        self._ask = ask

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        return self._ask("ipdb> ") + "\n"


def _debugger(ask: Ask) -> Any:
    from IPython.core.debugger import Pdb

    debugger: Any = Pdb(
        completekey=None, stdin=_Keyboard(ask), stdout=sys.stdout, nosigint=True, readrc=False
    )
    debugger.use_rawinput, debugger.prompt = False, ""
    return debugger


@contextlib.contextmanager
def debugging(ask: Ask) -> Iterator[None]:
    """Stop at `breakpoint()`, and where the block raises. `ask` shows a prompt and gives the answer."""

    def stop_here(*args: object, **options: object) -> None:
        _debugger(ask).set_trace(sys._getframe(1))

    sys.breakpointhook = stop_here
    builtins.input = lambda prompt="": ask(str(prompt))
    try:
        yield
    except bdb.BdbQuit:
        raise KeyboardInterrupt from None
    except Exception as error:
        sys.settrace(None)
        print(type_and_text(error))
        _post_mortem(ask, trimmed(error.__traceback__))
        raise
    finally:
        sys.settrace(None)
        refuse_prompts()


def _post_mortem(ask: Ask, traceback: TracebackType | None) -> None:
    first = traceback
    while first is not None and first.tb_frame.f_globals.get("__name__") == "contextlib":
        first = first.tb_next
    if first is not None:
        debugger = _debugger(ask)
        debugger.reset()
        debugger.interaction(None, first)
