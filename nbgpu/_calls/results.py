"""The list that a map fills, and the latest such list. The public `Results` extends it."""

import functools
from collections.abc import Callable, Iterable
from types import NoneType
from typing import Any, NamedTuple, NoReturn

from typing_extensions import Self, TypeVar

from nbgpu._calls.item_states import ListedItems, YieldedItems
from nbgpu._calls.sources import Sources
from nbgpu._display.brief import brief, brief_error
from nbgpu._engine.call import Call
from nbgpu._tracking.tracker import Tracker
from nbgpu._util import is_whole
from nbgpu._util.errors import Error, OptionError

T = TypeVar("T", default=Any)


class Missing:
    """Stands in a slot that has no value. `reason` says why."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def __repr__(self) -> str:
        return f"Missing({self.reason})"

    def __bool__(self) -> NoReturn:
        raise Error(f"This item has no value ({self.reason}). See .errors and .completed, or call .retry().")


NOT_RUN = Missing("not run")
INTERRUPTED = Missing("interrupted")
CANCELLED = Missing("cancelled")
PRUNED = Missing("pruned")


def failed(error: BaseException) -> Missing:
    return Missing(f"failed with {brief_error(error)}")


class Rerun(NamedTuple):
    """A later run of a cell that has no value yet. Until it has, `name` holds the earlier run's results."""

    results: "ResultList"
    namespace: dict[str, Any]
    name: str


def _reordering(method: Any) -> Any:
    """Wrap a method of `list` that may part the values from their items."""

    @functools.wraps(method)
    def change(self: "ResultList", *args: Any, **options: Any) -> Any:
        self._give_up_order()
        return method(self, *args, **options)

    return change


class ResultList(list[T]):
    """Values in input order, with each one's item, error, worker and time. It notices being reordered."""

    def __init__(self, values: Iterable[Any] = ()) -> None:
        super().__init__(values)
        self._listed: list[Any] | None = list(range(len(self)))
        self._yielded: YieldedItems | None = None  # in place of that list, for a live input
        self._target: str | None = None  # the loop's, as written
        self._labels: list[dict[str, Any]] | None = None  # each item by name, where no target unpacks it
        self._tracker_data: dict[str, Any] | None = None  # from a pickle
        self._errors: dict[int, BaseException] = {}
        self._workers: list[int | None] = [None] * len(self)
        self._seconds: list[float | None] = [None] * len(self)
        self._seed: dict[str, int] | None = None
        self._is_intact = True  # each value is still in its item's slot
        self._displaced: tuple[int, int] | None = None  # the last slot assigned, and the id of what it held
        self._origin: Any = None  # what `retry` runs
        self._style: Any = "item"  # how a function takes an item
        self._progress: Any = None  # what `--resume` goes on from, where the values are not enough
        self._states: ListedItems | None = None  # to tell which items were edited, if values may be reused
        self._sources: Sources | None = None  # that its items were taken from, and no longer have them
        self._rerun: Rerun | None = None
        self._filling: Call | None = None  # the call that is putting values into it
        self._before_shown: Callable[[], None] = NoneType  # keeps its table from standing twice in a cell
        self._is_on_host = False  # whether its CUDA results were diverted to the host

    @functools.cached_property
    def _tracker(self) -> Tracker:
        """Made on first use, so that a worker's copy of the list stays plain data, and is quick to check."""
        data, self._tracker_data = self._tracker_data, None
        return Tracker() if data is None else Tracker.from_data(data)

    @property
    def _items(self) -> list[Any] | None:
        return self._listed if self._yielded is None else self._yielded.values()

    @_items.setter
    def _items(self, items: list[Any] | None) -> None:
        self._listed, self._yielded = items, None

    @classmethod
    def _awaiting(cls, items: list[Any]) -> Self:
        results = cls()
        results._await(items)
        return results

    def _await(self, items: list[Any]) -> None:
        """Give an empty list its items, and a slot for each."""
        self._items = items
        self._grow(len(items))

    def _grow(self, count: int = 1) -> None:
        self._workers += [None] * count
        self._seconds += [None] * count
        list[Any].extend(self, [NOT_RUN] * count)

    def _truncate(self, count: int) -> None:
        del self._workers[count:], self._seconds[count:], (self._listed or [])[count:]
        list.__delitem__(self, slice(count, None))
        del (self._labels or [])[count:]
        self._tracker.forget_from(count)

    def _become(self, other: "ResultList") -> None:
        list.__setitem__(self, slice(None), other)
        vars(self).update(vars(other))

    def _glimpse(self, index: int) -> object:
        """An item, for a message or a table on the screen."""
        if self._yielded is not None:
            return self._yielded.glimpse(index)
        return self._listed[index] if self._listed and index < len(self._listed) else None

    def _check(self, member: str) -> None:
        """Raise if the values can no longer be matched with their items, as `member` needs them to be."""
        if not self._is_intact or len(self) != len(self._workers):
            raise Error(
                f"These Results were reordered or resized, so .{member} cannot tell which value is whose. "
                "Next time, change a copy: sorted(results), or list(results)."
            )

    def _position(self, index: Any, argument: str) -> int:
        """The slot that an index of the user's means."""
        if not is_whole(index) or not -len(self) <= index < len(self):
            raise OptionError(
                f"{argument} must name items by their index, 0 to {len(self) - 1}, not {brief(index)}."
            )
        return range(len(self))[index]  # type: ignore[no-any-return]

    def _is_being_filled(self) -> bool:
        """Whether its call is running. One that was stopped is waited for, as it ends soon."""
        call = self._filling
        if call is not None and (call.stopped_as or call.is_patient):
            call.wait_for_end()
        return self._filling is not None

    def _edited(self) -> set[int]:
        """The positions of the items that are no longer as they were when they ran."""
        states = self._yielded or self._states
        return states.edited() if states else set()

    def _lacking(self) -> list[int]:
        return [index for index, value in enumerate(self) if type(value) is Missing]

    def _values(self) -> dict[int, T]:
        return {index: value for index, value in enumerate(self) if type(value) is not Missing}

    def _put(self, index: int, value: Any, worker: int | None, seconds: float | None) -> None:
        if self._is_intact:
            list.__setitem__(self, index, value)
            self._workers[index], self._seconds[index] = worker, seconds

    def _give_up_order(self) -> None:
        if self._is_being_filled():
            raise Error("These Results are still being filled. Change a copy: list(results).")
        self._is_intact = False

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(index, slice):
            self._give_up_order()
        else:  # `random.shuffle` swaps, which puts into one slot what has just left another.
            position, old = range(len(self))[index], self[index]
            slot, left = self._displaced or (position, 0)
            # Where a loop overwrites each value in turn, a `True` or a 0 only seems to be the one that left.
            is_chance = slot + 1 == position and type(value) in (bool, int, NoneType)
            if slot != position and left == id(value) and not is_chance:
                self._is_intact &= old is not self[slot] or old is value
            self._displaced = position, id(old)
        super().__setitem__(index, value)

    append, extend, insert = map(_reordering, (list.append, list.extend, list.insert))
    pop, remove, clear = map(_reordering, (list.pop, list.remove, list.clear))
    sort, reverse = map(_reordering, (list.sort, list.reverse))
    __delitem__, __iadd__, __imul__ = map(_reordering, (list.__delitem__, list.__iadd__, list.__imul__))


latest: ResultList | None = None  # for `nbgpu.last`
latest_map: ResultList | None = None  # for %gpu_debug


def remember(results: ResultList) -> None:
    """Make these the results that `nbgpu.last()` gives and, if they are a map's, that %gpu_debug uses."""
    global latest, latest_map
    latest = results
    if results._origin is not None:
        latest_map = results
