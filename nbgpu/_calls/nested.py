"""A map that an item makes. Its worker runs it as a plain loop, since the other workers are taken."""

from collections.abc import Iterable, Iterator
from time import perf_counter
from typing import Any

from nbgpu._calls.inputs import Input
from nbgpu._calls.item_states import YieldedItems
from nbgpu._calls.options import DEFAULTS, Options
from nbgpu._calls.results import ResultList, failed
from nbgpu._capture.work import Work
from nbgpu._devices import identity
from nbgpu._util.errors import OptionError


def run_all(work: Work, items: Input, results: ResultList, options: Options) -> None:
    """Do `map` in this worker, and fill `results`."""
    _check(options)
    items.length()
    results._yielded = yielded = YieldedItems(items)
    for index, item in enumerate(items):
        yielded.add(item, may_change=items.is_live)
        results._grow()
        start = perf_counter()
        value, error = _attempt(work, item, options)
        results._put(index, value, identity.own.index if identity.own else None, perf_counter() - start)
        if error is not None:
            results._errors[index] = error
    yielded.end(is_whole=True)
    yielded.settle()


def stream(work: Work, items: Iterable[Any], options: Options) -> Iterator[Any]:
    """Do `imap` in this worker."""
    _check(options)
    return (_attempt(work, item, options)[0] for item in items)


def _check(options: Options) -> None:
    for name in ("timeout", "checkpoint", "isolate", "background", "seed"):
        if options.get(name) != DEFAULTS.get(name):
            raise OptionError(
                f"Inside a worker a map runs in place, without {name!r}. Give that to the outer call."
            )


def _attempt(work: Work, item: Any, options: Options) -> tuple[Any, Exception | None]:
    assert work.function is not None
    retries = options["retries"]
    while True:
        try:
            return (work.function(item) if work.runner.style == "item" else work.function(*item)), None
        except Exception as error:
            if not retries and not options["keep_going"]:
                raise
            if not retries:
                return failed(error), error
            retries -= 1
