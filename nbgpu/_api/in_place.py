"""A map that an item makes. Its worker runs it as a plain loop, since the other workers are taken."""

from collections.abc import Iterable, Iterator
from time import perf_counter
from typing import Any

from nbgpu._api.options import Options
from nbgpu._api.results import Results, failed
from nbgpu._capture.work import Work
from nbgpu._errors import OptionError
from nbgpu._runtime import identity


def run_all(work: Work, items: list[Any], options: Options) -> Results:
    _check(options)
    results = Results._awaiting(items)
    for index, item in enumerate(items):
        start = perf_counter()
        value, error = _attempt(work, item, options)
        results._put(index, value, identity.own.index if identity.own else None, perf_counter() - start)
        if error is not None:
            results._errors[index] = error
    return results


def stream(work: Work, items: Iterable[Any], options: Options) -> Iterator[Any]:
    _check(options)
    return (_attempt(work, item, options)[0] for item in items)


def _check(options: Options) -> None:
    for name in ("timeout", "checkpoint", "isolate", "background", "seed"):
        if getattr(options, name) != getattr(Options, name):
            raise OptionError(
                f"Inside a worker a map runs in place, without {name!r}. Give that to the outer call."
            )


def _attempt(work: Work, item: Any, options: Options) -> tuple[Any, Exception | None]:
    assert work.function is not None
    retries = options.retries
    while True:
        try:
            return (work.function(item) if work.style == "item" else work.function(*item)), None
        except Exception as error:
            if not retries and not options.keep_going:
                raise
            if not retries:
                return failed(error), error
            retries -= 1
