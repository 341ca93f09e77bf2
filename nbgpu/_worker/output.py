"""Inside a worker: sends rich output to the notebook, and keeps libraries from showing it another way."""

import base64
import json
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from IPython.core.displaypub import DisplayPublisher
from jupyter_client.jsonutil import json_default

from nbgpu._util.errors import type_and_text
from nbgpu._util.import_hooks import when_imported

Publish = Callable[[str, dict[str, Any]], None]

_INLINE = "matplotlib_inline.backend_inline"
_WIDGET = "application/vnd.jupyter.widget-view+json"


class RichOutput:
    """Makes `display`, figures and tqdm in `shell` work without a front end of its own."""

    def __init__(self, shell: Any, publish: Publish) -> None:
        shell.display_pub = _Publisher(shell, publish)
        shell._showtraceback = _print_traceback
        os.environ["MPLBACKEND"] = f"module://{_INLINE}"
        when_imported("matplotlib", _draw_inline)
        when_imported("tqdm.notebook", _use_text_bars)

    def item_ended(self) -> None:
        """Show and close the figures left open, as the end of a cell does."""
        if "matplotlib.pyplot" in sys.modules:
            _flush_figures(sys.modules["matplotlib.pyplot"])


class _Publisher(DisplayPublisher):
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


def _draw_inline(matplotlib: ModuleType) -> None:
    # Each call copies the notebook's variables, MPLBACKEND among them, over the worker's.
    matplotlib.rcParams["backend"] = f"module://{_INLINE}"


def _flush_figures(pyplot: ModuleType) -> None:
    if not pyplot.get_fignums():
        return
    try:
        # After `plt.ioff()` or `matplotlib.use("agg")`, a cell shows no figure either.
        if pyplot.isinteractive() and "inline" in pyplot.get_backend():
            sys.modules[_INLINE].show(close=True)
    except Exception as error:  # As in a cell, a figure that cannot be drawn does not undo the work.
        print(f"nbgpu: a figure could not be drawn: {type_and_text(error)}", file=sys.stderr)
    finally:
        pyplot.close("all")


def _use_text_bars(notebook: ModuleType) -> None:
    """Replace the widget bars, which need a browser. `tqdm.auto` and `tqdm.autonotebook` take theirs here."""
    from tqdm import std

    class TextBar(std.tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, display: bool = True, **options: Any) -> None:
            super().__init__(*args, **options)

    def text_range(*args: int, **options: Any) -> TextBar:
        return TextBar(range(*args), **options)

    vars(notebook).update(tqdm=TextBar, tqdm_notebook=TextBar, trange=text_range, tnrange=text_range)
    vars(notebook).update(IProgress=object)  # Where this is None, tqdm tells the user to install ipywidgets.
