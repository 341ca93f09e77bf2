"""Sends an item's rich output to the notebook: what `display` shows, figures, and IPython's tracebacks."""

import base64
import json
import os
import sys
from collections.abc import Callable
from typing import Any

from IPython.core.displaypub import DisplayPublisher
from jupyter_client.jsonutil import json_default

from nbgpu._util import libraries

Publish = Callable[[str, dict[str, Any]], None]

_WIDGET = "application/vnd.jupyter.widget-view+json"


class RichOutput:
    """Makes `display`, figures and tqdm in `shell` work without a front end of its own."""

    def __init__(self, shell: Any, publish: Publish) -> None:
        libraries.require(shell, "display_pub", "_showtraceback")
        shell.display_pub = _Publisher(shell, publish)
        shell._showtraceback = _print_traceback
        os.environ["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"  # as in any kernel

    def item_ended(self) -> None:
        """Show and close the figures left open, as the end of a cell does."""
        for flush in libraries.AT_END_OF_ITEM:
            flush()


class _Publisher(DisplayPublisher):
    """Takes the place of the shell's publisher, whose socket nobody reads."""

    def __init__(self, shell: Any, publish: Publish) -> None:
        super().__init__(shell=shell)  # type: ignore[no-untyped-call]
        self._publish = publish

    def publish(  # type: ignore[override]
        self,
        data: dict[str, Any],
        metadata: dict[str, Any] | None = None,
        *,
        transient: dict[str, Any] | None = None,
        update: bool = False,
        **_: Any,
    ) -> None:
        # A widget's model lives in this worker, where no browser can reach it. Its text form is shown.
        data = {mime: value for mime, value in data.items() if mime != _WIDGET}
        content = {"data": data, "metadata": metadata or {}, "transient": transient or {}}
        self._send("update_display_data" if update else "display_data", content)

    def clear_output(self, wait: bool = False) -> None:
        self._send("clear_output", {"wait": bool(wait)})

    def set_parent(self, parent: object) -> None:
        """ipykernel's shell calls this; a worker has no cells to tell apart."""

    def _send(self, kind: str, content: dict[str, Any]) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        # What the notebook could not put into a message fails here, in the item that made it.
        self._publish(kind, json.loads(json.dumps(content, default=_as_json)))


def _print_traceback(kind: object, error: object, lines: list[str]) -> None:
    """Print an error that IPython shows and does not raise, as in a figure's drawing or `_repr_html_`."""
    print("\n".join(lines), file=sys.stderr)


def _as_json(value: object) -> object:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else json_default(value)
