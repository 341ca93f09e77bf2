"""Many displays of items as one output: figures, tables and text, side by side under their labels."""

from base64 import b64encode
from typing import Any

from nbgpu._display.formatting import Html, block, code, markup
from nbgpu._display.inbox import Display

_IMAGES = ("image/svg+xml", "image/png", "image/jpeg")
_KNOWN = {"text/html", "text/plain", *_IMAGES}
_FULL = 2_000_000  # bytes
_BYTES_PER_SECOND = 500_000  # Each change sends the whole gallery again.
_LEAST_SECONDS = 0.5


def fits_gallery(display: Display) -> bool:
    """Whether it looks the same as a piece of HTML. Other types need their renderer, and scripts one run."""
    data = display.content["data"]
    if not (data.keys() <= _KNOWN and all(isinstance(value, str) for value in data.values())):
        return False
    is_isolated = "isolated" in str(display.content["metadata"])
    html = data.get("text/html", "").lower()
    return not (is_isolated or "<script" in html or "<iframe" in html or "\x1b" in data.get("text/plain", ""))


class Gallery:
    """Several displays as one piece of HTML. The larger it is, the less often it is sent again."""

    def __init__(self) -> None:
        self.display = Display("", {})
        self._tiles: dict[Display, tuple[str, str]] = {}  # as text and as HTML
        self._has_changed = False
        self._due_at = 0.0

    def __contains__(self, display: Display) -> bool:
        return display in self._tiles

    def is_full(self) -> bool:
        return sum(len(text) + len(html) for text, html in self._tiles.values()) >= _FULL

    def add(self, display: Display) -> None:
        """Add a display, or take its new content."""
        self._tiles[display] = _tile(display.label, **display.content)
        self._has_changed = True

    def remove(self, display: Display) -> None:
        del self._tiles[display]
        self._has_changed = True

    def take_drawing(self, now: float, *, at_once: bool) -> tuple[str, str] | None:
        """Its text and HTML, if they have changed and are due."""
        if not self._has_changed or not (at_once or now >= self._due_at):
            return None
        text = "\n".join(text for text, _ in self._tiles.values() if text)
        html = "".join(html for _, html in self._tiles.values())
        self._has_changed = False
        self._due_at = now + max(len(html) / _BYTES_PER_SECOND, _LEAST_SECONDS)
        return text, f"<div>{html}</div>"


def _tile(label: str, data: dict[str, str], metadata: dict[str, Any]) -> tuple[str, str]:
    if not any(data.values()):  # The item has cleared it.
        return "", ""
    text = data.get("text/plain", "")
    if "text/html" in data:
        body = data["text/html"]
    elif mime := next((mime for mime in _IMAGES if mime in data), None):
        body = _image(mime, data[mime], metadata.get(mime), text)
    else:
        body = block(code(text))
    style = "display:inline-block;vertical-align:top;max-width:100%;margin-right:16px"
    return f"{label} {text}", f'<div style="{style}">{block(code(label))}{body}</div>'


def _image(mime: str, content: str, metadata: object, description: str) -> Html:
    encoded = b64encode(content.encode(errors="replace")).decode() if mime == "image/svg+xml" else content
    attributes = {"src": f"data:{mime};base64,{encoded.strip()}", "alt": description}
    if isinstance(metadata, dict):
        attributes |= {name: str(metadata[name]) for name in ("width", "height") if name in metadata}
    listed = " ".join(f'{name}="{markup(value)}"' for name, value in attributes.items())
    return Html(f'<img {listed} style="margin:0">')
