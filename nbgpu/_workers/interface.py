"""The one small interface behind which workers live, on this machine or on a cluster."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

Ticket = tuple[int, int]
"""What a worker is running: the number of a call, and the index of an item in it."""


@dataclass(frozen=True)
class Exit:
    """How a worker ended, and what it left behind."""

    cause: str  # completes "the worker ...": "exited with code 1", "was killed by SIGSEGV"
    ticket: Ticket | None = None  # what it was running
    journal: Sequence[bytes] = ()  # records that it had written and not yet cleared
    output: str = ""  # the end of what it printed
    node_lost: bool = False  # its whole machine went away, which is no item's fault
    is_final: bool = False  # it could not start, and another try would end alike


class Listener(Protocol):
    """Hears from one worker. The calls come from other threads, one at a time, in the order of events."""

    def on_message(self, message: object) -> None: ...

    def on_output(self, stream: str, text: str, ticket: Ticket | None) -> None:
        """The worker, or a child of it, wrote to "stdout" or "stderr" while it ran `ticket`."""

    def on_exit(self, exit: Exit) -> None:
        """The last call. It comes exactly once, also for a worker that could not start or was killed."""


class Worker(Protocol):
    """One worker process. No method blocks, and none raises because the worker is gone."""

    @property
    def pid(self) -> int | None: ...

    @property
    def ticket(self) -> Ticket | None:
        """What it is running now."""

    def send(self, message: object) -> None:
        """Queue a picklable message, which may hold `Descriptor`s."""

    def interrupt(self) -> None:
        """Raise SIGINT in the worker and its children."""

    def kill(self) -> None:
        """End the worker and everything that it started."""
