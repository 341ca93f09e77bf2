"""A little memory that a worker shares with the notebook, and that outlasts the worker's death.

Quick items go in batches, and their outcomes are sent together. A crash in the middle of a batch must still
fail only the item that was running, and lose no outcome. A message for each item would cost too much, so the
worker notes here which item it is running, and keeps a *journal* of the outcomes and metrics that it has not
sent. The notebook reads the item to label output, and the journal only after the worker has died.
"""

import mmap
import struct

from nbgpu._protocol.messages import ItemId

SIZE = 1 << 20

# The memory starts with eight words. Each change is prepared out of sight and then published by
# storing one word, so a kill at any instant leaves either the old state or the new one.
_SEQUENCE = 0  # counts the items, and its lowest bit picks one of the pairs; 0 while nothing runs
_JOURNAL_LENGTH = 1
_PAIRS = 2  # two pairs of (call, index)
_OUTPUT_ROUNDS, _INTERRUPTS = 6, 7  # the only words that the notebook writes
_JOURNAL_START = 64

_LENGTH = struct.Struct("I")


class SharedStatus:
    """Holds the worker's current item, and a journal of what it has not sent yet."""

    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memory
        self._words = memoryview(memory)[:_JOURNAL_START].cast("q")
        self._sequence = 0

    def begin(self, call: int, index: int) -> None:
        """Publish the item that is about to run."""
        words = self._words
        sequence = self._sequence = self._sequence + 1
        pair = _PAIRS + 2 * (sequence & 1)
        words[pair] = call
        words[pair + 1] = index
        words[_SEQUENCE] = sequence

    def end(self) -> None:
        """Publish that no item is running."""
        self._words[_SEQUENCE] = 0

    @property
    def item_id(self) -> ItemId | None:
        words = self._words
        while sequence := words[_SEQUENCE]:
            pair = _PAIRS + 2 * (sequence & 1)
            item_id = words[pair], words[pair + 1]
            if words[_SEQUENCE] == sequence:  # otherwise the worker moved on while we read
                return item_id
        return None

    def record(self, data: bytes) -> bool:
        """Add to the journal, or return False if there is no room."""
        start = _JOURNAL_START + self._words[_JOURNAL_LENGTH]
        end = start + _LENGTH.size + len(data)
        if end > SIZE:
            return False
        self._memory[start:end] = _LENGTH.pack(len(data)) + data
        self._words[_JOURNAL_LENGTH] = end - _JOURNAL_START
        return True

    def clear(self) -> None:
        """Empty the journal, once all that is in it has been sent."""
        self._words[_JOURNAL_LENGTH] = 0

    def journal(self) -> list[bytes]:
        data = self._memory[_JOURNAL_START : _JOURNAL_START + self._words[_JOURNAL_LENGTH]]
        records = []
        end = 0
        while (start := end + _LENGTH.size) <= len(data):
            end = start + _LENGTH.unpack_from(data, end)[0]
            records.append(data[start:end])
        return records

    @property
    def output_rounds(self) -> int:
        """How often the notebook has emptied the worker's output pipes."""
        return self._words[_OUTPUT_ROUNDS]

    def count_output_round(self) -> None:
        self._words[_OUTPUT_ROUNDS] += 1

    @property
    def interrupts(self) -> int:
        """How often the worker and its children have been sent SIGINT. It is counted before it is sent."""
        return self._words[_INTERRUPTS]

    def count_interrupt(self) -> None:
        self._words[_INTERRUPTS] += 1
