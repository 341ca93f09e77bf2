"""`nbgpu.Pool`, and the default one."""

import concurrent.futures
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, cast, overload

from typing_extensions import Self, Unpack

from nbgpu._api import futures
from nbgpu._api.futures import Job, run_or_start
from nbgpu._api.results import Results
from nbgpu._calls import broadcast, mapping, worker_pool
from nbgpu._calls.call import CallHandle
from nbgpu._calls.inputs import Input
from nbgpu._calls.options import ItemOptions, MapOptions, Options, checked, with_defaults
from nbgpu._calls.pool_options import PoolOptions
from nbgpu._calls.results import T
from nbgpu._calls.streaming import Stream
from nbgpu._calls.worker_pool import WorkerPool
from nbgpu._capture.work import Work
from nbgpu._display.pool_status import Status
from nbgpu._protocol.runners import Style
from nbgpu._util import is_whole
from nbgpu._util.errors import OptionError
from nbgpu._util.frames import without_own_frames

Callback = Callable[[Any], object] | None
Items = Iterable[Any]


class Pool:
    """Worker processes with the methods of `multiprocessing.Pool`, which take nbgpu's options by keyword.

    Args:
        processes: The number of workers, which take the GPUs in turn. Default: one for each GPU.
        initializer: Runs as `initializer(*initargs)` in each worker. The globals that it binds last there.
        gpus: The GPUs to use, as the notebook numbers them. Default: all. `[]` gives CPU workers.
        per_gpu: The number of workers on each GPU, or "auto".
        gpus_per_worker: The number of GPUs that each worker has, as its cuda:0, cuda:1 and so on.
        env: Variables to set in the workers before they import anything.
        ray: "auto", or the address of a Ray cluster to run on.
    """

    @without_own_frames
    def __init__(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Items = (),
        *,
        gpus: Sequence[int] | None = None,
        per_gpu: int | str | None = None,
        gpus_per_worker: int | None = None,
        env: Mapping[str, object] | None = None,
        ray: str | None = None,
    ) -> None:
        self._workers = WorkerPool(PoolOptions.of(processes, gpus, per_gpu, env, ray, gpus_per_worker))
        try:
            if initializer is not None:
                broadcast.setup_function(
                    self._workers.engine(), initializer, tuple(initargs), returns_names=False
                )
        except BaseException:
            self.terminate()
            raise

    # fmt: off
    @overload
    def map(self, func: Callable[[Any], T], iterable: Items, chunksize: int | None = None, *,
            background: Literal[False] = False, **options: Unpack[MapOptions]) -> Results[T]: ...
    @overload
    def map(self, func: Callable[[Any], T], iterable: Items, chunksize: int | None = None, *,
            background: Literal[True], **options: Unpack[MapOptions]) -> Job[T]: ...
    @overload
    def map(self, func: Callable[[Any], T], iterable: Items, chunksize: int | None = None, *,
            background: bool, **options: Unpack[MapOptions]) -> Results[T] | Job[T]: ...
    # fmt: on
    @without_own_frames
    def map(self, func: Any, iterable: Items, chunksize: int | None = None, **options: Any) -> Any:
        """Run `func(item)` for each item of `iterable`, and return `Results`, or in the background a `Job`.

        `options` are those of `nbgpu.map`. `chunksize` has no effect, as batches size themselves.
        """
        return run_or_start(*self._map(func, iterable, "item", chunksize, options))

    @without_own_frames
    def starmap(
        self,
        func: Callable[..., Any],
        iterable: Items,
        chunksize: int | None = None,
        **options: Unpack[Options],
    ) -> Any:
        """Run `func(*item)` for each item of `iterable`. `chunksize` and `options` are as for `map`."""
        return run_or_start(*self._map(func, iterable, "star", chunksize, options))

    @without_own_frames
    def map_async(
        self,
        func: Callable[[Any], Any],
        iterable: Items,
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
        **options: Unpack[MapOptions],
    ) -> futures.AsyncResult:
        """Start `map(func, iterable, chunksize, **options)` in the background.

        When it ends, `callback` is given the `Results`, or `error_callback` the exception.
        """
        prepared = self._map(func, iterable, "item", chunksize, {**options, "background": True})
        return futures.AsyncResult(*prepared, callback, error_callback, single=False)

    @without_own_frames
    def starmap_async(
        self,
        func: Callable[..., Any],
        iterable: Items,
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
        **options: Unpack[MapOptions],
    ) -> futures.AsyncResult:
        """Start `starmap(func, iterable, chunksize, **options)` in the background.

        When it ends, `callback` is given the `Results`, or `error_callback` the exception.
        """
        prepared = self._map(func, iterable, "star", chunksize, {**options, "background": True})
        return futures.AsyncResult(*prepared, callback, error_callback, single=False)

    @without_own_frames
    def imap(
        self, func: Callable[[Any], Any], iterable: Items, chunksize: int = 1, **options: Unpack[ItemOptions]
    ) -> Stream:
        """Yield `func(item)` in order, as the values come. `iterable` is read only a little ahead.

        `options` are those of `nbgpu.imap`. `chunksize` has no effect.
        """
        return stream(self._workers, _work(func, "item", chunksize), Input(iterable), options, ordered=True)

    @without_own_frames
    def imap_unordered(
        self, func: Callable[[Any], Any], iterable: Items, chunksize: int = 1, **options: Unpack[ItemOptions]
    ) -> Stream:
        """Like `imap(func, iterable, chunksize, **options)`, but in the order in which the items finish."""
        return stream(self._workers, _work(func, "item", chunksize), Input(iterable), options, ordered=False)

    @without_own_frames
    def apply(
        self,
        func: Callable[..., T],
        args: Items = (),
        kwds: Mapping[str, Any] = {},
        **options: Unpack[ItemOptions],
    ) -> T:
        """Return `func(*args, **kwds)`, run in a worker. `options` are those of `nbgpu.imap`."""
        chosen = checked(options, "apply", ItemOptions)
        call, results = mapping.single(self._workers, func, args, kwds, chosen)
        call.run()
        return cast(T, results[0])

    @without_own_frames
    def apply_async(
        self,
        func: Callable[..., Any],
        args: Items = (),
        kwds: Mapping[str, Any] = {},
        callback: Callback = None,
        error_callback: Callback = None,
        **options: Unpack[ItemOptions],
    ) -> futures.AsyncResult:
        """Start `apply(func, args, kwds, **options)` in the background.

        When it ends, `callback` is given the value, or `error_callback` the exception.
        """
        chosen = with_defaults(checked(options, "apply_async", ItemOptions), background=True)
        prepared = mapping.single(self._workers, func, args, kwds, chosen)
        return futures.AsyncResult(*prepared, callback, error_callback, single=True)

    @without_own_frames
    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[T]:
        """Start `fn(*args, **kwargs)` in the background, and return its future."""
        prepared = mapping.single(self._workers, fn, args, kwargs, with_defaults(background=True))
        return futures.Future(*prepared)

    def executor(self) -> concurrent.futures.Executor:
        """Return an executor that submits to this pool. Shutting it down leaves the pool running."""
        return futures.Executor(self.submit)

    def status(self) -> Status:
        """List the workers, each with `index`, `state`, `gpu`, `pid`, `item`, `memory` and `load`."""
        return self._workers.status()

    @without_own_frames
    def restart(self) -> None:
        """End the running calls and all workers, and wait for new ones, which replay the setup steps."""
        self._workers.restart()

    def close(self) -> None:
        """Take no more calls, and end the workers when those made so far have ended."""
        self._workers.close()

    def join(self) -> None:
        """Wait for the workers to end, after `close` or `terminate`."""
        self._workers.join()

    def terminate(self) -> None:
        """End the running calls and the workers now."""
        self._workers.terminate()

    def __enter__(self) -> Self:
        self._workers.engine()
        return self

    def __exit__(self, *exception: object) -> None:
        self.terminate()

    def __repr__(self) -> str:
        return f"<nbgpu.Pool of {self._workers.size}{'' if self._workers.is_open else ', closed'}>"

    def __reduce__(self) -> Any:
        raise TypeError("cannot pickle a Pool")

    def _map(
        self, func: Any, iterable: Items, style: Style, chunksize: object, given: Any
    ) -> tuple[CallHandle, Results]:
        work, options = _work(func, style, chunksize), checked(given)
        results: Results = Results()
        items = Input(iterable, star=style == "star")
        return mapping.new_map(self._workers, work, items, results, options), results


_defaults: "weakref.WeakValueDictionary[WorkerPool, Pool]" = weakref.WeakValueDictionary()


@without_own_frames
def default_pool() -> Pool:
    """Return the pool that the magics and functions use. It starts on first use, and grows by itself."""
    pool = Pool.__new__(Pool)
    pool._workers = worker_pool.default()
    return _defaults.setdefault(pool._workers, pool)


def workers_of(pool: object) -> WorkerPool:
    """The workers for a `pool` argument: that pool's, or for None the default one's."""
    if pool is not None and not isinstance(pool, Pool):
        raise OptionError(f"pool must be an nbgpu.Pool, not a {type(pool).__name__}.")
    return worker_pool.default() if pool is None else pool._workers


def stream(
    workers: WorkerPool, work: Work, items: Input, given: Mapping[str, Any], *, ordered: bool
) -> Stream:
    values = Stream(workers.engine(), work, items, checked(given, "imap", ItemOptions), ordered)
    workers.streams.add(values)
    return values


def _work(func: Any, style: Style, chunksize: Any) -> Work:
    if chunksize is not None and not (is_whole(chunksize) and chunksize >= 1):
        raise OptionError(
            f"chunksize must be at least 1, not {chunksize!r}. For several iterables, use nbgpu.map."
        )
    return Work.of(func, style)
