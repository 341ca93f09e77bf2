"""`nbgpu.Results`: what a map gives back."""

import operator
import pickle
import sys
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from typing_extensions import Self

from nbgpu._calls import mapping
from nbgpu._calls.results import INTERRUPTED, Missing, ResultList, T
from nbgpu._display import tables
from nbgpu._display.brief import brief, brief_error
from nbgpu._display.views import Row, Trials
from nbgpu._util.errors import Error, RemoteError
from nbgpu._util.frames import without_own_frames

if TYPE_CHECKING:
    import pandas

_FORMAT = 1
_MOST_PARTS = 100
_COLUMNS = ("item", "value", "status", "worker", "seconds")


class Results(ResultList[T]):
    """A list of the items' `values` in input order, with a `Missing` in each slot that has none."""

    @property
    def errors(self) -> dict[int, BaseException]:
        """The exceptions of the failed items, by index."""
        self._check("errors")
        return {index: error for index, error in sorted(self._errors.items()) if type(self[index]) is Missing}

    @property
    def completed(self) -> dict[int, T]:
        """The values of the finished items, by index."""
        self._check("completed")
        return self._values()

    @without_own_frames
    def retry(self, fn: Callable[..., T] | None = None) -> Self:
        """Run the items that have no value, fill their slots, and return this list.

        `fn` is the function to run. Without it, the call's own body runs with today's definitions.
        """
        self._check("retry()")
        return cast(Self, mapping.retry(self, fn))

    def to_frame(self) -> "pandas.DataFrame":
        """A table of `item`, `value`, `status`, `worker` and `seconds`. A dict spreads into columns."""
        import pandas

        self._check("to_frame()")
        items = self._items or [None] * len(self)
        rows = [self._row(position, items.__getitem__) for position in range(len(self))]
        values = [_spread(row.value) if row.status == "done" else {} for row in rows]
        names = dict.fromkeys(name for value in values for name in value) or {"value": None}
        columns = {
            "item": [row.targets["item"] for row in rows],
            **{name: [value.get(name) for value in values] for name in names},
            "status": [row.status for row in rows],
            "worker": pandas.array([row.worker for row in rows], dtype="Int64"),
            "seconds": [row.seconds for row in rows],
        }
        return pandas.DataFrame({name: _column(pandas, cells) for name, cells in columns.items()})

    def _row(self, position: int, item_at: Callable[[int], object] | None = None) -> Row:
        value, error = self[position], self._errors.get(position)
        status = "done"
        if isinstance(value, Missing):
            status = "interrupted" if value.reason == INTERRUPTED.reason else "not run"
            status = status if error is None else "failed"
        item = (item_at or self._glimpse)(position)
        shown = error if status == "failed" else value
        return Row(position, {"item": item}, shown, status, self._workers[position], self._seconds[position])

    def _table(self, render: Callable[[Trials], str]) -> str:
        def counts() -> Counter[str]:
            return Counter({"done": 0}) + Counter(self._row(each).status for each in range(len(self)))

        return render(Trials(len(self), self._row, counts, list(self.errors)))

    def _repr_html_(self) -> str | None:
        return self._table(tables.results_html) if self._is_intact else None

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(
            self._table(tables.results_text) if self._is_intact and not cycle else brief(list(self), 400)
        )

    def __reduce_ex__(self, protocol: object) -> Any:
        items = self._items and [_compact(item) for item in self._items]
        state = {
            "format": _FORMAT,
            "values": list(self),
            "items": items if _survives_pickling(items, and_loading=False) else None,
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
    """Make a column with one cell for each value: pandas would take tensors and arrays for rows."""
    if not isinstance(cells, list):
        return cells
    if all(cell is None or pandas.api.types.is_scalar(cell) for cell in cells):
        return pandas.Series(cells)
    boxes = pandas.Series([None] * len(cells), dtype=object).to_numpy(copy=True)
    for position, cell in enumerate(cells):
        boxes[position] = cell
    return pandas.Series(boxes, dtype=object)


def _compact(item: Any, depth: int = 3) -> Any:
    """The item with copies of its slices: torch would pickle the whole parent for each."""
    kind, tensor = type(item), getattr(sys.modules.get("torch"), "Tensor", None)
    if kind is tensor and str(item.layout) == "torch.strided" and not item.is_nested:
        is_slice = item.untyped_storage().nbytes() > item.nbytes
        return item.detach().clone().requires_grad_(item.requires_grad) if is_slice else item
    if tensor and depth and kind in (tuple, list, dict) and len(item) <= _MOST_PARTS:
        old = list(item.values() if kind is dict else item)
        new = [_compact(part, depth - 1) for part in old]
        if not all(map(operator.is_, old, new)):
            return kind(zip(item, new, strict=True) if kind is dict else new)
    return item


def _survives_pickling(value: object, *, and_loading: bool) -> bool:
    try:
        data = pickle.dumps(value)
        return not and_loading or str(pickle.loads(data)) == str(value)
    except Exception:
        return False


def _storable(error: BaseException) -> BaseException:
    """The error, or a `RemoteError` if it cannot be pickled: one odd exception must not cost the values."""
    return error if _survives_pickling(error, and_loading=True) else RemoteError(brief_error(error, 10_000))
