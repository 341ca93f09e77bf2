"""tqdm's bars. A copy takes the same calls but draws nothing, since the original is on the screen."""

import sys
import time
from collections.abc import Iterator
from types import MethodType
from typing import Any, NoReturn

from nbgpu._transfer.pickling.pickler import BasePickler, is_plain
from nbgpu._transfer.pickling.rebuilding import blank
from nbgpu._util import own_attributes
from nbgpu._util.errors import TransferError

_DRAWING = {"fp", "sp", "disp", "container", "dynamic_ncols", "lock_args"}
_MACHINERY = {*_DRAWING, "iterable", "update", "_time", "_ema_dn", "_ema_dt", "_ema_miniters"}


def is_bar(value: object) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("tqdm.std"), "tqdm", ()))


def state_of(bar: Any) -> dict[str, Any]:
    """A bar's numbers and texts, and what a subclass in the notebook has added."""
    is_notebooks = type(bar).__module__ == "__main__"
    return {
        name: part
        for name, part in list(own_attributes(bar).items())
        if name not in _MACHINERY and (is_notebooks or is_plain(part) or name == "postfix")
    }


def silent_copy(bar: Any) -> Any:
    """The reduction of a bar, which names nothing of nbgpu. It keeps an iterable only of plain values."""
    std, iterable = sys.modules["tqdm.std"], own_attributes(bar).get("iterable")
    is_small = type(iterable) is range or (type(iterable) in (list, tuple) and all(map(is_plain, iterable)))
    state = state_of(bar) | {name: std.EMA() for name in ("_ema_dn", "_ema_dt", "_ema_miniters")}
    state |= {"disable": True, "dynamic_ncols": False, "_time": time.time}
    state["iterable"] = iterable if is_small else None
    return *blank(type(bar) if type(bar).__module__ == "__main__" else std.tqdm), state


def is_picklable(bar: Any) -> bool:
    """Whether it was made with `disable=True`, and so is no more than its iterable."""
    own = own_attributes(bar)
    return "_time" not in own and not isinstance(own.get("iterable"), Iterator)


def reduce_bar(serializer: BasePickler, bar: Any) -> Any:
    if not is_bar(bar) or is_picklable(bar):
        return NotImplemented
    make, arguments, state = silent_copy(bar)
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
