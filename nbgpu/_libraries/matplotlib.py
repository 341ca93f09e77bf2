"""matplotlib: its `rcParams`, where a style goes too, and its figures. A worker keeps its own backend."""

import io
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from nbgpu._environment.patches import tables
from nbgpu._environment.settings.adapter import Adapter, Settings, register
from nbgpu._files.library_files import OWNERS
from nbgpu._objects import traits
from nbgpu._transfer.pickling.pickler import (
    RECORD,
    Pickler,
    reduces,
)
from nbgpu._util.errors import type_and_text
from nbgpu._util.libraries import AT_END_OF_ITEM, in_worker

_INLINE = "matplotlib_inline.backend_inline"
_OF_THE_BACKEND = {"backend", "backend_fallback", "interactive"}


@register
class Matplotlib(Adapter):
    """Uses `rcParams` as the plain dict that it is built on. Its own methods may start a backend."""

    name = "matplotlib"
    has_blocks = True

    def read(self) -> Settings:
        return {name: value for name, value in self._all().items() if name not in _OF_THE_BACKEND}

    def write(self, name: str, value: Any) -> None:
        if name == "image.cmap" and isinstance(value, dict):
            [(value, colours)] = value.items()
            if value not in self.module.colormaps:  # Its library must remain free to register that name.
                value = f"{value} (from the notebook)"
                self.module.colormaps._cmaps[value] = colours
        dict.__setitem__(self.module.rcParams, name, _copy(value))

    def watch(self) -> Callable[[], bool]:
        params, values = self.module.rcParams, self._all()
        return lambda: dict.__eq__(params, values)

    def for_worker(self, name: str, value: Any) -> Any:
        """The colour map along with its name, if another library has registered it, as seaborn does."""
        if name != "image.cmap" or not isinstance(value, str):
            return value
        known = self.module.colormaps
        return {value: known[value]} if value in known and value not in known._builtin_cmaps else value

    def _all(self) -> Settings:
        return {name: _copy(value) for name, value in dict.items(self.module.rcParams)}


def _copy(value: object) -> object:
    return list(value) if type(value) is list else value  # A list of fonts is often changed in place.


@in_worker("matplotlib")
def _draw_inline(matplotlib: ModuleType) -> None:
    # Each call copies the notebook's variables, MPLBACKEND among them, over the worker's.
    matplotlib.rcParams["backend"] = f"module://{_INLINE}"
    # The backend sets this as the first figure is made, and an `rc_context` around that would undo it.
    matplotlib.rcParams["interactive"] = True


def _flush_figures() -> None:
    """Show and close the figures that an item has left open."""
    pyplot = sys.modules.get("matplotlib.pyplot")
    if pyplot is None or not pyplot.get_fignums():
        return
    try:
        # After `plt.ioff()` or `matplotlib.use("agg")`, a cell shows no figure either.
        if pyplot.isinteractive() and "inline" in pyplot.get_backend():
            for figure in map(pyplot.figure, pyplot.get_fignums()):
                if len(figure.get_children()) == 1:  # It has only its background, as after `plt.clf()`.
                    pyplot.close(figure)
            sys.modules[_INLINE].show(close=True)
    except Exception as error:  # As in a cell, a figure that cannot be drawn does not undo the work.
        print(f"nbgpu: a figure could not be drawn: {type_and_text(error)}", file=sys.stderr)
    finally:
        pyplot.close("all")


@traits.STATE_AT_HOME.register("matplotlib", "Figure")
def _without_pyplot(state: Any) -> Any:
    """The state of a figure that is not to join pyplot's figures, since the worker has shown it."""
    return {k: v for k, v in state.items() if k != "_restore_to_pylab"} if type(state) is dict else state


@reduces("matplotlib", "Figure", RECORD)
def _reduce_figure(pickler: Pickler, figure: Any) -> Any:
    make, arguments, state, *_ = figure.__reduce_ex__(5)
    return make, arguments, _without_pyplot(state)


@traits.PICTURES.register("matplotlib", "Figure")
def _picture(figure: Any) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=50)
    return file.getvalue()


AT_END_OF_ITEM.append(_flush_figures)
traits.DRAWINGS.include("matplotlib", "Artist")
traits.PLOT_RESULTS.include("matplotlib", "Artist Colorbar Container")
traits.WRITERS.include("matplotlib", "Artist PdfPages")
traits.DRAWING_MODULES.update(["matplotlib.pyplot", "pylab"])
tables.SETTINGS.append(r".*\brcParams\b")
OWNERS.update(["matplotlib.font_manager", "matplotlib.texmanager"])
