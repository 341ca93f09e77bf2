"""The text that one item has written, in bounded memory."""

import re

_OVERDRAWN = re.compile(r"\r[^\r\n]*(?=\r[^\r\n])")  # a state of a progress bar that a later one replaces


class Transcript:
    """Gathers text. Beyond `limit` characters it drops the old states of progress bars, then its middle."""

    __slots__ = ("_head", "_left_out", "_limit", "_parts", "_size")

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._head = ""  # once the middle has been cut
        self._left_out = 0
        self._parts: list[str] = []  # what follows the head
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def write(self, text: str) -> None:
        self._parts.append(text)
        self._size += len(text)
        if self._size > 2 * self._limit:
            self._compact()

    def read(self) -> str:
        self._compact()
        gap = f"\n[nbgpu: {self._left_out:,} characters left out]\n" if self._left_out else ""
        return f"{self._head}{gap}{self._parts[0]}"

    def _compact(self) -> None:
        rest, half = "".join(self._parts), self._limit // 2
        if self._size > self._limit:
            rest = _OVERDRAWN.sub("", rest)
        if (excess := len(self._head) + len(rest) - self._limit) > 0:
            if not self._left_out:
                self._head, rest = rest[:half], rest[half:]
            self._left_out, rest = self._left_out + excess, rest[excess:]
        self._parts, self._size = [rest], len(self._head) + len(rest)
