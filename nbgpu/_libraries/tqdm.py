"""tqdm. A bar's copy takes the same calls but draws nothing, since the original is on the screen."""

import contextlib
import itertools
import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from types import MethodType, ModuleType
from typing import Any, NoReturn

from nbgpu._environment.patches import tables
from nbgpu._objects import traits
from nbgpu._objects.kinds import KINDS, State
from nbgpu._transfer.pickling.pickler import (
    KEY,
    RECORD,
    SEND,
    STORE,
    Pickler,
    as_usual,
    is_plain,
    reduces,
)
from nbgpu._transfer.pickling.rebuilding import blank
from nbgpu._transfer.pickling.serializer import Serializer
from nbgpu._util import own_attributes
from nbgpu._util.errors import TransferError
from nbgpu._util.libraries import in_worker

_DRAWING = {"fp", "sp", "disp", "container", "dynamic_ncols", "lock_args"}
_MACHINERY = {*_DRAWING, "iterable", "update", "_time", "_ema_dn", "_ema_dt", "_ema_miniters"}


def _state_of(bar: Any) -> dict[str, Any]:
    """A bar's numbers and texts, and what a subclass in the notebook has added."""
    is_notebooks = type(bar).__module__ == "__main__"
    return {
        name: part
        for name, part in list(own_attributes(bar).items())
        if name not in _MACHINERY and (is_notebooks or is_plain(part) or name == "postfix")
    }


def _silent_copy(bar: Any) -> Any:
    """The reduction of a bar, which names nothing of nbgpu. It keeps an iterable only of plain values."""
    std, iterable = sys.modules["tqdm.std"], own_attributes(bar).get("iterable")
    is_small = type(iterable) is range or (type(iterable) in (list, tuple) and all(map(is_plain, iterable)))
    state = _state_of(bar) | {name: std.EMA() for name in ("_ema_dn", "_ema_dt", "_ema_miniters")}
    state |= {"disable": True, "dynamic_ncols": False, "_time": time.time}
    state["iterable"] = iterable if is_small else None
    return *blank(type(bar) if type(bar).__module__ == "__main__" else std.tqdm), state


def _is_picklable(bar: Any) -> bool:
    """Whether it was made with `disable=True`, and so is no more than its iterable."""
    own = own_attributes(bar)
    return "_time" not in own and not isinstance(own.get("iterable"), Iterator)


@reduces("tqdm", "tqdm", SEND)
def _reduce_bar(serializer: Serializer, bar: Any) -> Any:
    if _is_picklable(bar):
        return NotImplemented
    make, arguments, state = _silent_copy(bar)
    if state["iterable"] is None and getattr(bar, "iterable", None) is not None:
        state["iterable"] = _LeftBehind()
    if arguments[0].update is sys.modules["tqdm.std"].tqdm.update:
        state["update"] = MethodType(_count, bar)
    return make, arguments, state


def _count(bar: Any, n: float = 1) -> None:
    """Stands in for `update`, which does nothing in a disabled bar."""
    bar.n += n


class _LeftBehind:
    """Stands in for an iterable that may be a whole data set, or a generator."""

    def __iter__(self) -> NoReturn:
        raise TransferError(
            "This is a copy of a tqdm bar, and what the bar iterates over has stayed with the original. "
            "Make the bar where you loop over it: `for batch in tqdm(loader)`."
        )


@reduces("tqdm", "tqdm", STORE)
def _reduce_to_store(pickler: Pickler, bar: Any) -> Any:
    return NotImplemented if _is_picklable(bar) else _silent_copy(bar)


@reduces("tqdm", "tqdm", KEY)
def _reduce_to_key(pickler: None, bar: Any) -> Any:
    """Its times and counts are no part of the work."""
    return NotImplemented if _is_picklable(bar) else (type(bar), ())


@KINDS.register("tqdm", "tqdm")
def _read_bar(bar: Any) -> State:
    state = _state_of(bar)
    return list(state), list(state.values())


def _items_of(bar: Any) -> object:
    return own_attributes(bar).get("iterable")


def _total_of(bar: Any) -> int | None:
    with contextlib.suppress(Exception):  # It has neither a total nor items with a length.
        return len(bar)
    return None


def _read_past(bar: Any, through: Callable[[Iterable[Any]], Iterator[Any]]) -> Callable[[], None] | None:
    """An iteration looks at `iterable` and `disable` once, as it begins. If disabled, it only yields."""
    items = own_attributes(bar).get("iterable")
    if items is None or bar.disable or not _iterates_as_usual(bar):
        return None
    stand_in = _StandIn(bar, through)
    bar.iterable, bar.disable = stand_in, True
    return stand_in.put_back


def _iterates_as_usual(bar: Any) -> bool:
    return str(type(bar).__iter__.__module__).partition(".")[0] == "tqdm"


@contextlib.contextmanager
def _with_items(bar: Any, items: object) -> Iterator[bool]:
    own = _items_of(bar)
    if items is own or not _iterates_as_usual(bar):
        yield _iterates_as_usual(bar)
        return
    bar.iterable = items
    try:
        yield True
    finally:
        bar.iterable = own


class _StandIn:
    """Takes the place of a bar's items until an iteration over the bar begins."""

    def __init__(self, bar: Any, through: Callable[[Iterable[Any]], Iterator[Any]]) -> None:
        self._bar, self._items, self._through = bar, bar.iterable, through

    def __iter__(self) -> Iterator[Any]:
        self.put_back()
        return self._through(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def put_back(self) -> None:
        if self._bar.iterable is self:
            self._bar.iterable, self._bar.disable = self._items, False


def _iterate(bar: Any, items: Iterable[Any]) -> Generator[Any, None, None]:
    own, bar.iterable = bar.iterable, items
    steps = iter(bar)
    try:
        first = list(itertools.islice(steps, 1))
    finally:
        bar.iterable = own
    try:
        yield from first
        yield from steps
    finally:
        steps.close()


def _given_items(iterable: Iterable[Any] | None = None, *_: Any, **__: Any) -> Iterable[Any] | None:
    return iterable


def _range_items(*bounds: int, **_: Any) -> range:
    return range(*bounds)


@in_worker("tqdm.notebook")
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


reduces("tqdm", "tqdm", RECORD)(as_usual)
traits.HOLDS_THREADS.add("tqdm", "tqdm", lambda bar: not _is_picklable(bar))
traits.BARS.add("tqdm", "tqdm", traits.Bar(_items_of, _total_of, _read_past, _iterate, _with_items))
for _name in ("tqdm", "tqdm_notebook", "tqdm_asyncio", "tqdm_rich"):
    traits.BAR_MAKERS["tqdm", _name] = _given_items
for _name in ("trange", "tnrange", "tarange", "trrange"):
    traits.BAR_MAKERS["tqdm", _name] = _range_items
traits.WRITERS.include("tqdm", "tqdm")
tables.PATCHES_ON_REQUEST["tqdm"] = "pandas"
