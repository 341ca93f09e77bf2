"""Keeps the stop button from cutting short what must not be left half done."""

import _signal  # type: ignore[import-not-found]
import contextlib
import threading
from collections.abc import Callable, Iterator

# `signal` tries to turn each handler into an enum, which takes a sixth of the time of a loop's tiny pass.
_SIGINT = _signal.SIGINT


@contextlib.contextmanager
def _handling_interrupts(handler: Callable[..., None]) -> Iterator[None]:
    """Use `handler` for SIGINT during a block, where that is possible."""
    # Only the main thread is interrupted, and a handler that was set in C cannot be put back.
    if threading.current_thread() is not threading.main_thread() or _signal.getsignal(_SIGINT) is None:
        yield
        return
    before = _signal.signal(_SIGINT, handler)
    try:
        yield
    finally:
        _signal.signal(_SIGINT, before)


def interrupts_ignored() -> contextlib.AbstractContextManager[None]:
    """Drop the interrupts that come during a block, which must end soon by itself."""
    # Not `SIG_IGN`, which a worker that starts meanwhile would inherit.
    return _handling_interrupts(lambda *_: None)


@contextlib.contextmanager
def interrupt_deferred() -> Iterator[None]:
    """Hold an interrupt back until a block has ended. A second one is not held, as the block may hang."""
    held: list[None] = []

    def hold(*_: object) -> None:
        held.append(None)
        if len(held) > 1:
            raise KeyboardInterrupt

    with _handling_interrupts(hold):
        yield
    if held:
        raise KeyboardInterrupt
