"""What a map gives back."""

import functools
import pickle
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NoReturn

from nbgpu._display import tables
from nbgpu._display.brief import brief, brief_error
from nbgpu._display.views import Row
from nbgpu._errors import Error, RemoteError
from nbgpu._frames import without_own_frames

if TYPE_CHECKING:
    import pandas

_FORMAT = 1
_COLUMNS = ("item", "value", "status", "worker", "seconds")


class Missing:
    """Stands in a slot that has no value. `reason` says why."""

    __module__ = "nbgpu"

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def __repr__(self) -> str:
        return f"Missing({self.reason})"

    def __bool__(self) -> NoReturn:
        raise Error(f"This item has no value ({self.reason}). See .errors and .completed, or call .retry().")


NOT_RUN = Missing("not run")


def failed(error: BaseException) -> Missing:
    return Missing(f"failed with {brief_error(error)}")


def _reordering(method: Any) -> Any:
    @functools.wraps(method)
    def change(self: "Results", *args: Any, **options: Any) -> Any:
        self._is_intact = False
        return method(self, *args, **options)

    return change


class Results(list[Any]):
    """The items' values in input order, with a `Missing` in each slot that has none."""

    __module__ = "nbgpu"

    def __init__(self, values: Iterable[Any] = ()) -> None:
        super().__init__(values)
        self._items: list[Any] | None = list(range(len(self)))
        self._errors: dict[int, BaseException] = {}
        self._workers: list[int | None] = [None] * len(self)
        self._seconds: list[float | None] = [None] * len(self)
        self._seed: dict[str, int] | None = None
        self._is_intact = True
        self._displaced: tuple[int, int] | None = None  # a slot, and the id of what it held
        self._origin: Any = None  # what `retry` runs
        self._style: Any = "item"  # how a function takes an item
        self._is_running = False
        self._is_on_host = False  # whether its CUDA results were diverted to the host

    @classmethod
    def _awaiting(cls, items: list[Any]) -> "Results":
        results = cls()
        list.extend(results, [NOT_RUN] * len(items))
        results._items, results._workers, results._seconds = items, [None] * len(items), [None] * len(items)
        return results

    @property
    def errors(self) -> dict[int, BaseException]:
        """The exceptions of the failed items, by index."""
        self._check("errors")
        return {index: error for index, error in sorted(self._errors.items()) if type(self[index]) is Missing}

    @property
    def completed(self) -> dict[int, Any]:
        """The values of the finished items, by index."""
        self._check("completed")
        return {index: value for index, value in enumerate(self) if type(value) is not Missing}

    @without_own_frames
    def retry(self, fn: Callable[..., Any] | None = None) -> "Results":
        """Run the items that have no value, with today's definitions or with `fn`, and fill their slots."""
        from nbgpu._api.retrying import retry  # It needs a pool, which needs this class.

        self._check("retry()")
        return retry(self, fn)

    def to_frame(self) -> "pandas.DataFrame":
        """A table of `item`, `value`, `status`, `worker` and `seconds`. A dict spreads into columns."""
        import pandas

        self._check("to_frame()")
        rows = [self._row(position) for position in range(len(self))]
        values = [_spread(row.value) if row.status == "done" else {} for row in rows]
        names = dict.fromkeys(name for value in values for name in value) or {"value": None}
        columns = {
            "item": [row.item for row in rows],
            **{name: [value.get(name) for value in values] for name in names},
            "status": [row.status for row in rows],
            "worker": pandas.array([row.worker for row in rows], dtype="Int64"),
            "seconds": [row.seconds for row in rows],
        }
        return pandas.DataFrame({name: _column(pandas, cells) for name, cells in columns.items()})

    def _check(self, member: str) -> None:
        if not self._is_intact or len(self) != len(self._workers):
            raise Error(
                f"These Results were reordered or resized, so .{member} cannot tell which value is whose. "
                "Next time, change a copy: sorted(results), or list(results)."
            )

    def _lacking(self) -> list[int]:
        return [index for index, value in enumerate(self) if type(value) is Missing]

    def _put(self, index: int, value: object, worker: int | None, seconds: float | None) -> None:
        if self._is_intact:
            list.__setitem__(self, index, value)
            self._workers[index], self._seconds[index] = worker, seconds

    def _row(self, position: int) -> Row:
        value, error = self[position], self._errors.get(position)
        status = "done" if type(value) is not Missing else "not run" if error is None else "failed"
        item = None if self._items is None else self._items[position]
        shown = error if status == "failed" else value
        return Row(position, item, shown, status, self._workers[position], self._seconds[position])

    def _table(self, render: Callable[..., str]) -> str:
        errors = len(self.errors)
        return render(self._row, len(self), errors, list(map(type, self)).count(Missing) - errors)

    def _repr_html_(self) -> str | None:
        return self._table(tables.results_html) if self._is_intact else None

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(
            self._table(tables.results_text) if self._is_intact and not cycle else brief(list(self), 400)
        )

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(index, slice):
            self._is_intact = False
        else:  # `random.shuffle` swaps, which puts into one slot what has just left another.
            position, old = range(len(self))[index], self[index]
            if self._displaced and self._displaced[0] != position and self._displaced[1] == id(value):
                self._is_intact &= old is not self[self._displaced[0]] or old is value
            self._displaced = position, id(old)
        super().__setitem__(index, value)

    append, extend, insert = map(_reordering, (list.append, list.extend, list.insert))
    pop, remove, clear = map(_reordering, (list.pop, list.remove, list.clear))
    sort, reverse = map(_reordering, (list.sort, list.reverse))
    __delitem__, __iadd__, __imul__ = map(_reordering, (list.__delitem__, list.__iadd__, list.__imul__))

    def __reduce_ex__(self, protocol: object) -> Any:
        state = {
            "format": _FORMAT,
            "values": list(self),
            "items": self._items if _survives_pickling(self._items, and_loading=False) else None,
            "errors": {index: _storable(error) for index, error in self._errors.items()},
            "workers": list(self._workers),
            "seconds": list(self._seconds),
            "seed": self._seed,
            "intact": self._is_intact,
            "style": self._style,
        }
        return Results, (), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > _FORMAT:
            raise Error("These Results were stored by a later release of nbgpu. Upgrade it to open them.")
        list.extend(self, state["values"])
        self._style = state.get("style", "item")
        self._items, self._errors, self._seed = state["items"], state["errors"], state["seed"]
        self._workers, self._seconds, self._is_intact = state["workers"], state["seconds"], state["intact"]


def _spread(value: object) -> dict[object, object]:
    if not isinstance(value, dict):
        return {"value": value}
    return {
        f"value.{key}" if key in _COLUMNS and key != "value" else key: part for key, part in value.items()
    }


def _column(pandas: Any, cells: Any) -> Any:
    """Left to itself, pandas would take tensors and arrays for rows."""
    if not isinstance(cells, list):
        return cells
    if all(cell is None or pandas.api.types.is_scalar(cell) for cell in cells):
        return pandas.Series(cells)
    boxes = pandas.Series([None] * len(cells), dtype=object).to_numpy(copy=True)
    for position, cell in enumerate(cells):
        boxes[position] = cell
    return pandas.Series(boxes, dtype=object)


def _survives_pickling(value: object, *, and_loading: bool) -> bool:
    try:
        data = pickle.dumps(value)
        return not and_loading or str(pickle.loads(data)) == str(value)
    except Exception:
        return False


def _storable(error: BaseException) -> BaseException:
    """One odd exception must not cost the values."""
    return error if _survives_pickling(error, and_loading=True) else RemoteError(brief_error(error, 10_000))
