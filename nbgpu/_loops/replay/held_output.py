"""What one pass has printed, displayed and logged, from when it arrives until it may be shown."""

import pickle
import re
import tempfile
import threading
from collections import deque
from collections.abc import Iterable
from time import monotonic
from typing import Any, NamedTuple

from nbgpu._display.lines import Lines

LOG = "log"  # the kind of a piece that is a log record. Others are a stream's name, or a Jupyter message's.
STREAMS = ("stdout", "stderr")

_IN_MEMORY = 4 << 20  # bytes; more goes to a temporary file
_MOST_TEXT, _TAIL = 1_000_000, 20_000  # characters that wait, and beyond those the last ones
_MOST_DISPLAYED = 64 << 20  # bytes that wait
_REDRAWING = re.compile(r"\r(?!\n)|[\b]|\x1b\[[0-9;?]*[A-Za-ln-z]")


class Piece(NamedTuple):
    """A stretch of output. Its `stamp` counts the pass's events before it, as far as the worker has told."""

    stamp: int
    time: float
    kind: str
    content: Any


class HeldOutput:
    """A queue of pieces. Any thread may add to it.

    Text stays as it was written, but of a bar only the last state is kept. Of a flood the middle is dropped,
    with a line in its place. Log records are never dropped.
    """

    def __init__(self, pieces: Iterable[Piece] = ()) -> None:
        self.began = monotonic()
        self.size = 0  # roughly the bytes that wait
        self._stamp = 0
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115 (it goes with this object)
        self._sizes: deque[tuple[int, int]] = deque()  # of each piece in the file: its stamp and its bytes
        self._read_at = self._text = self._displayed = 0
        self._tail: deque[Piece] = deque()
        self._tail_size = self._left_out = self._displays_left_out = 0
        self._bars: dict[str, Lines] = {}  # for the streams in which a line is being redrawn
        self._open: dict[str, bool] = {}  # whether a stream's text ends in the middle of a line
        self._latest = ""
        self._lock = threading.RLock()
        for piece in pieces:
            self._put(piece)

    def __del__(self) -> None:
        self._file.close()

    @property
    def has_marks(self) -> bool:
        """Whether some of the output may have to wait for one of the pass's steps."""
        return self._stamp > 0

    def write(self, stream: str, text: str) -> None:
        with self._lock:
            self._finish_rows(but=stream)
            if stream in self._bars and self._bars[stream].is_idle:
                del self._bars[stream]
            if stream not in self._bars:
                control = _REDRAWING.search(text)
                plain = len(text) if control is None else text.rfind("\n", 0, control.start()) + 1
                self._add_text(stream, text[:plain])
                if control is None:
                    return
                text = text[plain:]
                self._add_text(stream, "\r" if self._open.get(stream) else "")
                self._bars[stream] = Lines(lambda line: self._add_text(stream, f"{line}\n"))
            self._bars[stream].write(text)

    def add(self, kind: str, content: object) -> None:
        """Add a display's message, or a log record."""
        with self._lock:
            self._finish_rows()
            if kind != LOG and self._displayed > _MOST_DISPLAYED:
                self._displays_left_out += 1
            else:
                self._end_gap()
                self._put(Piece(self._stamp, monotonic(), kind, content))

    def mark(self, stamp: int) -> None:
        """Have all further output come after so many of the pass's events."""
        with self._lock:
            self._finish_rows()
            self._stamp = stamp

    def end(self) -> None:
        """Finish the lines that are being drawn, as no more text will come."""
        with self._lock:
            while self._bars:
                self._bars.popitem()[1].end()

    def take(self, stamp: float) -> Piece | None:
        """The next piece, unless it comes after more events than that."""
        with self._lock:
            if not self._sizes:
                for lines in self._bars.values():
                    lines.settle(monotonic())
                self._end_gap()
            if not self._sizes or self._sizes[0][0] > stamp:
                return None
            self._file.seek(self._read_at)
            size = self._sizes.popleft()[1]
            piece = Piece(*pickle.loads(self._file.read(size)))
            self._count(piece, -size)
            self._read_at = self._read_at + size if self._sizes else 0
            if not self._sizes:
                self._file.truncate(0)
            return piece

    def waiting(self) -> list[Piece]:
        """The pieces of a pass that has ended. They go on waiting."""
        with self._lock:
            self.end()
            self._end_gap()
            self._file.seek(self._read_at)
            return [Piece(*pickle.loads(self._file.read(size))) for _, size in self._sizes]

    def latest_lines(self, *, is_live: bool) -> list[str]:
        """The lines that are being drawn, or else the last one that the cell does not show yet."""
        with self._lock:
            drawn = [line for lines in self._bars.values() for line in lines.open_lines()]
            is_shown = is_live and not (self._sizes and self._sizes[0][0])
            return drawn or ([] if is_shown else self._latest.strip().splitlines()[-1:])

    def _finish_rows(self, but: str = "") -> None:
        for stream, lines in self._bars.items():
            if stream != but:
                lines.catch_up()

    def _add_text(self, stream: str, text: str) -> None:
        if not text:
            return
        self._open[stream], self._latest = text[-1] not in "\r\n", (self._latest + text[-500:])[-500:]
        piece = Piece(self._stamp, monotonic(), stream, text)
        if self._text < _MOST_TEXT and not self._tail:
            return self._put(piece)
        self._tail.append(piece)
        self._tail_size += len(text)
        while self._tail_size - len(self._tail[0].content) > _TAIL:
            dropped = len(self._tail.popleft().content)
            self._tail_size, self._left_out = self._tail_size - dropped, self._left_out + dropped

    def _end_gap(self) -> None:
        """Say what has been dropped, and add the text that has followed it."""
        if not (self._tail or self._displays_left_out):
            return
        counts = {"characters": self._left_out, "displays": self._displays_left_out}
        first = self._tail[0] if self._tail else Piece(self._stamp, monotonic(), "stdout", "")
        for noun in filter(counts.get, counts):
            self._put(first._replace(content=f"\nnbgpu: {counts[noun]:,} {noun} left out here\n"))
        while self._tail:
            self._put(self._tail.popleft())
        self._tail_size = self._left_out = self._displays_left_out = 0

    def _put(self, piece: Piece) -> None:
        data = pickle.dumps(tuple(piece), 5)
        self._file.seek(0, 2)
        self._file.write(data)
        self._sizes.append((piece.stamp, len(data)))
        self._count(piece, len(data))

    def _count(self, piece: Piece, size: int) -> None:
        self.size += size
        if piece.kind in STREAMS:
            self._text += size
        elif piece.kind != LOG:
            self._displayed += size
