"""`nbgpu.Results`: what a map gives back."""

import operator
import pickle
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, cast

from typing_extensions import Self

from nbgpu._calls import mapping, rows
from nbgpu._calls.results import Missing, ResultList, T
from nbgpu._display import results_table
from nbgpu._display.brief import brief, brief_error
from nbgpu._search.runner import TrialRunner
from nbgpu._util.errors import Error, OptionError, RemoteError
from nbgpu._util.frames import without_own_frames

if TYPE_CHECKING:
    import pandas

_FORMAT = 1
_MOST_PARTS = 100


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

    @property
    def logs(self) -> list[str]:
        """The text that each item wrote. Of over a million characters, it has the beginning and the end."""
        self._check("logs")
        return self._tracker.texts(len(self))

    @without_own_frames
    def retry(self, fn: Callable[..., T] | None = None, *, only: Iterable[int] | None = None) -> Self:
        """Run the items that have no value, fill their slots, and return this list.

        Args:
            fn: The function to run. Without it, the call's own body runs with today's definitions.
            only: The indices of the items to run instead. Each keeps its value until it has a new one.
        """
        self._check("retry()")
        if fn is not None and not callable(fn) and isinstance(fn, Iterable | int):
            raise OptionError("To choose the items, name the argument: .retry(only=[1, 3]).")
        indices = only if isinstance(only, Iterable) else [only]
        chosen = None if only is None else sorted({self._position(each, "only") for each in indices})
        if self._style == TrialRunner.style:
            raise Error(
                "These are the trials of a search. To run one again, use study.enqueue_trial(params)."
            )
        return cast(Self, mapping.retry(self, fn, chosen))

    def to_frame(self, targets: bool = False) -> "pandas.DataFrame":
        """A table of `item`, `value`, `status`, `worker` and `seconds`. A dict spreads into columns.

        With `targets`, each target of the loop, or each key of a dict item, has a column in place of `item`.
        """
        from nbgpu._api import dataframes  # It imports pandas.

        self._check("to_frame()")
        return dataframes.values_frame(self, by_targets=targets)

    def history(self) -> "pandas.DataFrame":
        """A table with a row for each call of `nbgpu.log`: the item's targets, `step`, and the metrics.

        Where an item has logged in several attempts, the column `attempt` tells them apart.
        """
        from nbgpu._api import dataframes

        self._check("history()")
        return dataframes.history_frame(self)

    def _repr_html_(self) -> str | None:
        self._before_shown()
        return results_table.table_html(rows.result_rows(self)) if self._is_intact else None

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        is_table = self._is_intact and not cycle
        printer.text(results_table.table_text(rows.result_rows(self)) if is_table else brief(list(self), 400))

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
            "tracking": {
                "target": self._target,
                "labels": self._labels if _survives_pickling(self._labels, and_loading=False) else None,
                "tracker": self._tracker.as_data() if "_tracker" in vars(self) else self._tracker_data,
            },
        }
        return Results, (), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > _FORMAT:
            raise Error("These Results were stored by a later release of nbgpu. Upgrade it to open them.")
        list.extend(self, state["values"])
        self._style = state.get("style", "item")
        if tracking := state.get("tracking"):  # The first release stored none.
            self._target, self._labels, self._tracker_data = (
                tracking[key] for key in ("target", "labels", "tracker")
            )
        self._items, self._errors, self._seed = state["items"], state["errors"], state["seed"]
        self._workers, self._seconds, self._is_intact = state["workers"], state["seconds"], state["intact"]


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
