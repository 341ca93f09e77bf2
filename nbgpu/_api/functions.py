"""`nbgpu.map`, `nbgpu.imap`, `nbgpu.setup` and `nbgpu.last`."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, cast, overload

from typing_extensions import Unpack

from nbgpu._api.futures import Job, run_or_start
from nbgpu._api.pool import Pool, stream, workers_of
from nbgpu._api.results import Results
from nbgpu._calls import broadcast, mapping, nested, results
from nbgpu._calls.inputs import Input
from nbgpu._calls.options import ItemOptions, MapOptions, checked
from nbgpu._calls.results import T
from nbgpu._capture.work import Work
from nbgpu._devices import identity
from nbgpu._util.errors import OptionError
from nbgpu._util.frames import without_own_frames


# fmt: off
@overload
def map(fn: Callable[..., T], *iterables: Iterable[Any], pool: Pool | None = None,
        background: Literal[False] = False, **options: Unpack[MapOptions]) -> Results[T]: ...
@overload
def map(fn: Callable[..., T], *iterables: Iterable[Any], pool: Pool | None = None,
        background: Literal[True], **options: Unpack[MapOptions]) -> Job[T]: ...
@overload
def map(fn: Callable[..., T], *iterables: Iterable[Any], pool: Pool | None = None,
        background: bool, **options: Unpack[MapOptions]) -> Results[T] | Job[T]: ...
# fmt: on
@without_own_frames
def map(fn: Callable[..., Any], *iterables: Iterable[Any], pool: Pool | None = None, **options: Any) -> Any:
    """Run `fn` over the items on all GPUs, and return the values as `Results`, in order.

    Args:
        fn: The function. Each item has its own copy of the globals that it uses.
        iterables: The items. Several iterables are zipped, as by Python's `map`.
        pool: The `Pool` to use in place of the default one.
        keep_going: Run every item and raise nothing. The failures are in `.errors`.
        retries: How many more times to run an item that fails.
        timeout: Seconds for each attempt at an item.
        checkpoint: A folder in which to save each result, and from which to reuse those saved.
        resume: Keep the checkpoint's results even if the code has changed.
        to: Where CUDA results land: "cpu" or "cuda". Default: the GPU, if they fit.
        seed: The number from which the items' random streams derive, or "off".
        share: The names of globals that items only read. They are neither copied nor checked between items.
        isolate: Run each item in a process of its own.
        quiet: Show no progress, and no output of the workers.
        background: Return a `Job` at once.
    """
    work, items = _work(fn, iterables)
    chosen = checked(options)
    values: Results = Results()
    if identity.own is not None:
        nested.run_all(work, items, values, chosen)
        return values
    return run_or_start(mapping.new_map(workers_of(pool), work, items, values, chosen), values)


@without_own_frames
def imap(
    fn: Callable[..., T],
    *iterables: Iterable[Any],
    ordered: bool = True,
    pool: Pool | None = None,
    **options: Unpack[ItemOptions],
) -> Iterator[T]:
    """Yield the values of `fn` as they come. Closing the iterator cancels the rest.

    `iterables` may be endless. Without `ordered`, values come as their items finish. `pool` and `options`
    are those of `map`, without `checkpoint`, `resume` and `background`.
    """
    work, items = _work(fn, iterables)
    if identity.own is not None:
        return nested.stream(work, items, checked(options))
    return stream(workers_of(pool), work, items, options, ordered=ordered)


@without_own_frames
def setup(fn: Callable[..., dict[str, Any] | None], *args: Any, pool: Pool | None = None) -> None:
    """Run `fn(*args)` once in every worker of `pool`, now and in later ones.

    `fn` returns a dict of the names to keep there. Items see these very objects, not copies.
    """
    broadcast.setup_function(workers_of(pool).engine(), fn, args, returns_names=True)


def last() -> Results | None:
    """Return the latest `Results`, also after an error or an interrupt. None before the first call."""
    return cast(Results | None, results.latest)


def _work(fn: Callable[..., Any], iterables: tuple[Iterable[Any], ...]) -> tuple[Work, Input]:
    if not iterables:
        raise OptionError("Give the items after the function: nbgpu.map(fn, range(4)).")
    for each in iterables:
        if not hasattr(each, "__iter__") and not hasattr(each, "__getitem__") and callable(fn):
            raise OptionError(
                f"Each argument after the function must hold items, but one has type {type(each).__name__}. "
                "To give all items the same argument, use functools.partial or a lambda."
            )
    return Work.of(fn, "item" if len(iterables) == 1 else "star"), Input(*iterables)
