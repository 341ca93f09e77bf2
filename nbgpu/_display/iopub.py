"""Sends messages to one cell of a notebook, at a rate that Jupyter's server lets through.

`print` and `display` go to whichever cell is running, but a background call's output belongs under the cell
that started it. So this writes to the kernel's IOPub socket itself, with that cell's header as the parent.
"""

import json
import sys
import threading
import time
from typing import Any

from nbgpu._display.inbox import Display
from nbgpu._display.terminal import write_to


class _RateLimit:
    """Keeps all calls together under a limit of Jupyter's server, which drops what exceeds it."""

    def __init__(self, per_second: float) -> None:
        self._per_second = per_second
        self._paid_until = 0.0
        self._lock = threading.Lock()

    def spend(self, amount: float) -> None:
        """Account for an amount that is about to be sent, and sleep if it comes too soon."""
        now = time.monotonic()
        with self._lock:
            self._paid_until = max(self._paid_until, now) + amount / self._per_second
            wait = self._paid_until - now - 1  # One second's worth may go at once.
        if wait > 0:
            time.sleep(wait)


# The server allows 1000 messages and 1 MB of stream text a second, as a mean over three seconds.
_messages = _RateLimit(600)
_stream_bytes = _RateLimit(600_000)
_MOST_CHARACTERS = 50_000  # in one message; as JSON, a character takes up to six bytes


def pace(*, messages: int = 0, characters: int = 0) -> None:
    """Account for what is about to go through the kernel's own streams, and sleep if it comes too soon."""
    _messages.spend(messages)
    _stream_bytes.spend(characters)


class CellSender:
    """Sends to the cell that is running when this object is made. `publisher` is ipykernel's."""

    def __init__(self, publisher: Any) -> None:
        self._publisher = publisher
        self._parent = publisher.parent_header
        self._streams = {"stdout": sys.stdout, "stderr": sys.stderr}

    @property
    def run_id(self) -> str | None:
        """What tells this run of the cell from any other."""
        return self._parent.get("msg_id")  # type: ignore[no-any-return]

    def is_redirected(self, stream: str) -> bool:
        """Whether that stream was not the kernel's own when this was made, as under %%capture."""
        return not isinstance(self._streams[stream], sys.modules["ipykernel.iostream"].OutStream)

    def write(self, stream: str, text: str) -> None:
        if self.is_redirected(stream):
            write_to(self._streams[stream], text)
            return
        text = text.encode(errors="replace").decode()
        for start in range(0, len(text), _MOST_CHARACTERS):
            part = text[start : start + _MOST_CHARACTERS]
            _stream_bytes.spend(len(json.dumps(part, ensure_ascii=False).encode()))
            self._send("stream", {"name": stream, "text": part})

    def show(self, display: Display) -> None:
        self._send("display_data", {**display.content, "transient": {"display_id": display.id}})

    def update(self, display: Display) -> None:
        self._send("update_display_data", {**display.content, "transient": {"display_id": display.id}})

    def _send(self, kind: str, content: dict[str, Any]) -> None:
        for file in self._streams.values():  # What the cell itself has printed comes first.
            write_to(file, "")
        _messages.spend(1)
        publisher = self._publisher
        publisher.session.send(publisher.pub_socket, kind, content, parent=self._parent, ident=kind.encode())


def text_and_html(text: str, html: str) -> dict[str, Any]:
    """The content of a display that has these two forms."""
    forms = {"text/plain": text, "text/html": html}
    data = {mime: form.encode(errors="replace").decode() for mime, form in forms.items()}
    return {"data": data, "metadata": {}}
