"""The template's side of its importers: gives them the notebook's imports, and has them fork workers."""

import os
import socket
import sys
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

from nbgpu._backends.local.channel import Channel
from nbgpu._backends.local.import_log import Imports
from nbgpu._backends.local.posix import importing
from nbgpu._backends.local.posix.child import Home, StartRequest
from nbgpu._util.process import Descriptor

_ANSWER_TIMEOUT = 10.0  # seconds for a fork


class _Importer(NamedTuple):
    pid: int
    channel: Channel
    since: float


class Importers:
    """At most two: the *current* one, which forks, and a *candidate*, which is making further imports.

    `leave` closes all of the template's own in a new fork. The template kills a child that is no worker and
    not among `pids`.
    """

    def __init__(self, home: Home, leave: Callable[[], None]) -> None:
        self.candidate: _Importer | None = None
        self._current: _Importer | None = None
        self._todo: list[Imports] = []
        self._settled = set(sys.modules)
        self._refused: set[str] = set()  # packages
        self._home, self._leave = home, leave

    @property
    def pids(self) -> list[int]:
        return [each.pid for each in (self._current, self.candidate) if each]

    def add(self, imports: Imports) -> None:
        self._todo.append(imports)
        self._go_on()

    def start_over(self) -> None:
        """Drop the importers, and with them all imports so far."""
        self.close()
        self._todo, self._settled = [], set(sys.modules)

    def close(self) -> None:
        for each in filter(None, (self._current, self.candidate)):
            each.channel.close()
        self._current = self.candidate = None

    def hear_candidate(self) -> None:
        """Take the candidate's report, or note its death, and have the next imports made."""
        candidate, self.candidate = self.candidate, None
        assert candidate is not None
        try:
            progress = candidate.channel.receive()
        except EOFError:  # Any of its imports may have killed it, and the first is the likeliest.
            progress = importing.Progress(set(), self._todo[0].names[0])
        assert isinstance(progress, importing.Progress)
        self._settled |= progress.settled
        dropped: _Importer | None = candidate
        if progress.culprit is None:
            dropped, self._current = self._current, candidate
        else:
            self._refused.add(progress.culprit.partition(".")[0])
        if dropped is not None:
            dropped.channel.close()
        self._go_on()

    def fork(self, request: StartRequest | importing.Attempt) -> int | None:
        """Have the current importer fork. Gives the process's id, or None if there is no such importer.

        Raises `OSError` if it has not answered.
        """
        if self._current is None:
            return None
        channel = self._current.channel
        try:
            channel.socket.settimeout(_ANSWER_TIMEOUT)
            channel.send(request)
            pid = channel.receive()
        except (OSError, EOFError) as error:
            self.start_over()
            raise OSError("the process that it was to be forked from has ended") from error
        assert isinstance(pid, int)
        return pid

    def note_exit(self, pid: int) -> None:
        if self.candidate and pid == self.candidate.pid:
            self.hear_candidate()
        if self._current and pid == self._current.pid:
            self.start_over()

    def _go_on(self) -> None:
        """Start a candidate, unless there is one, or nothing to import."""
        if self.candidate is not None:
            return
        todo = (each._replace(names=list(filter(self._is_wanted, each.names))) for each in self._todo)
        self._todo = [each for each in todo if each.names]
        if not self._todo:
            return
        ours, theirs = socket.socketpair()
        attempt = importing.Attempt(self._todo, Descriptor(theirs.detach()))
        try:
            pid = self.fork(attempt) or os.fork()
        except OSError:  # The next imports try again.
            return ours.close()
        if pid == 0:
            ours.close()
            self._leave()
            importing.run(attempt, self._home)
        self.candidate = _Importer(pid, Channel(ours), monotonic())

    def _is_wanted(self, name: str) -> bool:
        return name not in self._settled and name.partition(".")[0] not in self._refused
