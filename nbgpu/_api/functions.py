"""`nbgpu.map`, `nbgpu.imap` and `nbgpu.setup`."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from nbgpu._api import default, everywhere, in_place, mapping
from nbgpu._api.background import run_or_start
from nbgpu._api.options import Options
from nbgpu._capture.work import Work
from nbgpu._errors import OptionError
from nbgpu._frames import without_own_frames
from nbgpu._runtime import identity


@without_own_frames
def map(fn: Callable[..., Any], *iterables: Iterable[Any], pool: Any = None, **options: Any) -> Any:
    """Run `fn` over the items on all GPUs, and return the values as `Results`, in order.

    Options: `pool`, `keep_going`, `retries`, `timeout`, `checkpoint`, `resume`, `to`, `seed`, `isolate`,
    `quiet`, and `background`, which returns a `Job`. `%%gpu_map?` explains each.
    """
    work, items = _work(fn, iterables)
    chosen = Options.for_map(options)
    if identity.own is not None:
        return in_place.run_all(work, list(items), chosen)
    return run_or_start(mapping.new_map(default.chosen(pool), work, list(items), chosen))


@without_own_frames
def imap(
    fn: Callable[..., Any], *iterables: Iterable[Any], ordered: bool = True, pool: Any = None, **options: Any
) -> Iterator[Any]:
    """Yield the values as they come. The input may be endless; closing the iterator cancels the rest."""
    work, items = _work(fn, iterables)
    if identity.own is not None:
        return in_place.stream(work, items, Options.for_map(options))
    return default.chosen(pool)._stream(work, items, options, ordered=ordered)


@without_own_frames
def setup(fn: Callable[..., Any], *args: Any, pool: Any = None) -> None:
    """Run `fn(*args)` once in every worker, now and in later ones. It returns a dict of the names to keep."""
    everywhere.setup_function(default.chosen(pool)._engine(), fn, args, returns_names=True)


def _work(fn: Callable[..., Any], iterables: tuple[Iterable[Any], ...]) -> tuple[Work, Iterator[Any]]:
    if not iterables:
        raise OptionError("Give the items after the function: nbgpu.map(fn, range(4)).")
    for each in iterables:
        if not hasattr(each, "__iter__") and not hasattr(each, "__getitem__") and callable(fn):
            raise OptionError(
                f"Each argument after the function must hold items, but one has type {type(each).__name__}. "
                "To give all items the same argument, use functools.partial or a lambda."
            )
    if len(iterables) == 1:
        return Work.of(fn, "item"), iter(iterables[0])
    return Work.of(fn, "star"), zip(*iterables, strict=False)
