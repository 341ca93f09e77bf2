"""An item's rich output. Each display gets its own id, so items cannot clear or update each other's."""

import uuid
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

_REMEMBERED = 500  # an item can update or clear this many of its latest displays


@dataclass(eq=False)
class Display:
    """One place under the cell, and the latest content for it."""

    label: str
    content: dict[str, Any]  # "data" and "metadata", as in the Jupyter protocol
    name: str | None = None  # the display id that the item gave it
    shown: bool = False
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def size(self) -> int:
        """Roughly its bytes."""
        values = self.content["data"].values()
        return sum(len(value if isinstance(value, str | bytes) else str(value)) for value in values)


class Displays:
    """Follows the display messages of one item."""

    def __init__(
        self, label: str, added: Callable[[Display], None], changed: Callable[[Display], None]
    ) -> None:
        self._label = label
        self._added = added
        self._changed = changed
        self._filled: deque[Display] = deque(maxlen=_REMEMBERED)
        self._cleared: deque[Display] = deque(maxlen=_REMEMBERED)
        self._clear_on_next = False

    def handle(self, kind: str, message: dict[str, Any]) -> None:
        if kind == "clear_output":
            self._clear_on_next = True
            if not message.get("wait"):
                self._clear()
            return
        name = (message.get("transient") or {}).get("display_id")
        content = {"data": message.get("data") or {}, "metadata": message.get("metadata") or {}}
        if kind == "display_data" and self._clear_on_next:
            self._clear()
        named = [display for display in self._filled if display.name == name] if name else []
        for display in named:
            self._fill(display, content)
        if kind == "display_data":
            self._add(content, name)
        elif name and not named:  # The item has captured the handle of a display in the notebook.
            self._changed(Display(self._label, content, name, shown=True, id=name))

    def _add(self, content: dict[str, Any], name: str | None) -> None:
        if self._cleared:  # A loop that clears and draws again stays in one place.
            display = self._cleared.popleft()
            display.name = name
            self._fill(display, content)
        else:
            display = Display(self._label, content, name)
            self._added(display)
        self._filled.append(display)

    def _clear(self) -> None:
        self._clear_on_next = False
        while self._filled:
            display = self._filled.pop()
            self._fill(display, {"data": {"text/plain": ""}, "metadata": {}})
            self._cleared.appendleft(display)

    def _fill(self, display: Display, content: dict[str, Any]) -> None:
        display.content = content
        self._changed(display)
