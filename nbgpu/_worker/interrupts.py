"""Interrupts an item, once, and never nbgpu's own work between items."""

import _thread
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType

from nbgpu._protocol.messages import Obeying
from nbgpu._worker.open_call import OpenCall

_AGAIN_AFTER = 0.05
_SLOW_TO_STOP = 0.5  # seconds
_C_CALLBACK = re.compile("(ctypes|cffi) callback")  # as `sys.unraisablehook` is told of one


class Interrupts:
    """Turns the notebook's `Halt` into one `KeyboardInterrupt` in the running item.

    A thread sends SIGINT again and again, and the handler raises only while `allowed` is set, which is around
    the user's code. `halted` and `interrupted` are the serial numbers of the latest batches that were told
    so.
    """

    def __init__(self, send: Callable[[object], None]) -> None:
        self._send = send
        self.is_packing = False
        self.is_audited = False  # the item's runner hooks classes around it, and must get to unhook them
        self.halted = self.interrupted = -1
        self.allowed = False
        self.raised = False
        self._serial = self._ended = -2
        self._report_unraisable = sys.unraisablehook
        sys.unraisablehook = self._note_unraisable

    def begin(self, serial: int) -> None:
        """A batch with this serial number begins."""
        self._serial, self.raised = serial, False
        if signal.getsignal(signal.SIGINT) != self._handle:  # an item may have set its own
            signal.signal(signal.SIGINT, self._handle)

    def end(self) -> None:
        self._ended = self._serial

    def halt(self, serial: int, interrupt: bool) -> None:
        """Mark a batch as halted, and perhaps interrupt it. Called by the thread that reads messages."""
        self.halted = serial
        if interrupt and self.interrupted != serial:
            self.interrupted = serial
            threading.Thread(target=self._signal_until_raised, args=[serial], daemon=True).start()

    def _signal_until_raised(self, serial: int) -> None:
        """Signal until the batch ends. Tell the notebook of an item that obeys, but is slow to end."""
        tell_at = time.monotonic() + _SLOW_TO_STOP
        while self._ended < serial:
            is_obeying = self._serial == serial and (self.raised or self.is_packing)
            if is_obeying and time.monotonic() > tell_at:
                return self._send(Obeying(serial, not self.raised))
            if self.allowed and sys.platform == "win32":
                signal.raise_signal(signal.SIGINT)
            elif self.allowed:
                signal.pthread_kill(threading.main_thread().ident or _thread.get_ident(), signal.SIGINT)
            time.sleep(_AGAIN_AFTER)
        return None

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.allowed and self.interrupted != self._serial:
            time.sleep(_AGAIN_AFTER)  # C code may have kept the other thread from reading the message
        if self.allowed and self.interrupted == self._serial and not self._must_wait(frame):
            self.allowed, self.raised = False, True
            raise KeyboardInterrupt

    def _note_unraisable(self, unraisable: "sys.UnraisableHookArgs") -> None:
        """Deal with an interrupt that Python has dropped, so that the item would go on.

        After a finalizer, interrupt again. After a callback, C code would take the work for done and can
        corrupt the heap, as XGBoost's does, so the worker ends first. No item is blamed for the end of an
        interrupted worker.
        """
        is_main = threading.current_thread() is threading.main_thread()
        if not (unraisable.exc_type is KeyboardInterrupt and self.raised and is_main):
            self._report_unraisable(unraisable)
        elif _C_CALLBACK.search(unraisable.err_msg or ""):
            os._exit(1)
        else:
            self.raised, self.allowed = False, True

    def _must_wait(self, frame: FrameType | None) -> bool:
        """Whether the item is in an import, or its audit is at work. Half done, either spoils the next."""
        is_in_cell = False
        while frame is not None and frame.f_globals.get("__name__") != OpenCall.__module__:
            if frame.f_code.co_filename.startswith("<frozen importlib"):
                return True
            is_in_cell |= frame.f_globals.get("__name__") == "__main__"
            frame = frame.f_back
        is_running = frame is not None and frame.f_code is OpenCall.run.__code__
        return self.is_audited and is_running and not is_in_cell
