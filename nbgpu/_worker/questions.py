"""A worker's questions to the notebook. Any thread may ask, and gets the answer to its own."""

import contextlib
import itertools
import os
from queue import Empty, SimpleQueue
from typing import Any

from nbgpu._backends.local.link import Link
from nbgpu._protocol.messages import Answer, Ask, Question
from nbgpu._util.errors import Error

_WAKE_EVERY = 0.1  # seconds; on Windows, an endless wait cannot be interrupted


class Questions:
    """Sends each question with a serial number, and has its thread wait for the answer with that number."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._pid = os.getpid()
        self._serials = itertools.count()
        self._waiting: dict[int, SimpleQueue[Any]] = {}

    @property
    def can_ask(self) -> bool:
        """False in a forked child, which has no channel to the notebook."""
        return os.getpid() == self._pid

    def ask(self, call: int, question: Question) -> Any:
        serial = next(self._serials)
        answers = self._waiting[serial] = SimpleQueue()
        try:
            self._link.drain_output()
            self._link.send(Ask(serial, call, question))
            while True:
                with contextlib.suppress(Empty):
                    return answers.get(timeout=_WAKE_EVERY)
        finally:
            del self._waiting[serial]

    def ask_for_item(self, question: Question) -> Any:
        """Ask in the name of the running item's call."""
        if not self.can_ask or (item_id := self._link.shared_status.item_id) is None:
            raise Error("The notebook answers only a running item, in the item's own process. Ask there.")
        return self.ask(item_id[0], question)

    def answer(self, answer: Answer) -> None:
        """Hand an answer over, unless the item that asked has been interrupted."""
        if (answers := self._waiting.get(answer.serial)) is not None:
            answers.put(answer.content)
