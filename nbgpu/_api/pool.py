"""`nbgpu.Pool`."""

import concurrent.futures
import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from nbgpu._api import background, everywhere, futures, mapping
from nbgpu._api.calls import MapCall
from nbgpu._api.layout import Layout, say
from nbgpu._api.options import Options
from nbgpu._api.status import Status
from nbgpu._api.streaming import Stream
from nbgpu._capture.context import start_up_variables
from nbgpu._capture.work import Style, Work
from nbgpu._engine.engine import Engine
from nbgpu._engine.lasting import Lasting
from nbgpu._errors import OptionError
from nbgpu._frames import without_own_frames
from nbgpu._numbers import is_whole
from nbgpu._runtime import identity

Function = Callable[..., Any]
Callback = Callable[[Any], object] | None

_ONLY_FOR_MAPS = ("resume", "checkpoint", "background")


class Pool:
    """Worker processes with the methods of `multiprocessing.Pool`, which take nbgpu's options by keyword.

    `processes` workers are spread over `gpus` (all by default; `[]` for the CPU), or `per_gpu` run on each,
    which may be "auto". `env` is set in them before they import anything. `ray` is "auto" or the address of
    a cluster. The globals that `initializer(*initargs)` binds last in each worker.
    """

    __module__ = "nbgpu"

    @without_own_frames
    def __init__(
        self,
        processes: int | None = None,
        initializer: Function | None = None,
        initargs: Iterable[Any] = (),
        *,
        gpus: Sequence[int] | None = None,
        per_gpu: int | str | None = None,
        env: Mapping[str, object] | None = None,
        ray: str | None = None,
    ) -> None:
        if identity.own is not None:
            raise OptionError("A worker cannot start a pool. Use nbgpu.map, which runs in place there.")
        self._layout = Layout.of(processes, gpus, per_gpu, env, ray)
        self._lasting = Lasting()
        self._lock = threading.RLock()
        self._streams: weakref.WeakSet[Stream] = weakref.WeakSet()
        self._engines: list[Engine] = []  # the last takes new calls; any others are finishing theirs
        self._is_open = True
        weakref.finalize(self, _close_all, self._engines).atexit = False
        self._start()
        try:
            if initializer is not None:
                everywhere.setup_function(self._engine(), initializer, tuple(initargs), returns_names=False)
        except BaseException:
            self.terminate()
            raise

    @without_own_frames
    def map(
        self, func: Function, iterable: Iterable[Any], chunksize: int | None = None, **options: Any
    ) -> Any:
        """`Results` of `func(item)`, or with `background=True` a `Job`. Batches size themselves."""
        return background.run_or_start(self._map(func, iterable, "item", chunksize, options))

    @without_own_frames
    def starmap(
        self, func: Function, iterable: Iterable[Any], chunksize: int | None = None, **options: Any
    ) -> Any:
        """Like `map`, for `func(*item)`."""
        return background.run_or_start(self._map(func, iterable, "star", chunksize, options))

    @without_own_frames
    def map_async(
        self,
        func: Function,
        iterable: Iterable[Any],
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
        **options: Any,
    ) -> futures.AsyncResult:
        call = self._map(func, iterable, "item", chunksize, {**options, "background": True})
        return futures.AsyncResult(call, callback, error_callback, single=False)

    @without_own_frames
    def starmap_async(
        self,
        func: Function,
        iterable: Iterable[Any],
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
        **options: Any,
    ) -> futures.AsyncResult:
        call = self._map(func, iterable, "star", chunksize, {**options, "background": True})
        return futures.AsyncResult(call, callback, error_callback, single=False)

    @without_own_frames
    def imap(self, func: Function, iterable: Iterable[Any], chunksize: int = 1, **options: Any) -> Stream:
        """The values in order, as they come. The input is read only a little ahead."""
        _check_chunksize(chunksize)
        return self._stream(Work.of(func, "item"), iter(iterable), options, ordered=True)

    @without_own_frames
    def imap_unordered(
        self, func: Function, iterable: Iterable[Any], chunksize: int = 1, **options: Any
    ) -> Stream:
        _check_chunksize(chunksize)
        return self._stream(Work.of(func, "item"), iter(iterable), options, ordered=False)

    @without_own_frames
    def apply(
        self, func: Function, args: Iterable[Any] = (), kwds: Mapping[str, Any] = {}, **options: Any
    ) -> Any:
        chosen = Options.parse(options, "apply", _ONLY_FOR_MAPS)
        return mapping.single(self, func, args, kwds, chosen).run()[0]

    @without_own_frames
    def apply_async(
        self,
        func: Function,
        args: Iterable[Any] = (),
        kwds: Mapping[str, Any] = {},
        callback: Callback = None,
        error_callback: Callback = None,
        **options: Any,
    ) -> futures.AsyncResult:
        chosen = dataclasses.replace(Options.parse(options, "apply_async", _ONLY_FOR_MAPS), background=True)
        call = mapping.single(self, func, args, kwds, chosen)
        return futures.AsyncResult(call, callback, error_callback, single=True)

    @without_own_frames
    def submit(self, fn: Function, /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[Any]:
        """Run `fn(*args, **kwargs)` in the background."""
        return futures.Future(mapping.single(self, fn, args, kwargs, Options(background=True)))

    def executor(self) -> concurrent.futures.Executor:
        return futures.Executor(self.submit)

    def status(self) -> Status:
        lasting = ", ".join(sorted(self._lasting.names()))
        facts = {
            "Ray": self._layout.ray or "",
            "Variables": ", ".join(self._layout.env),
            "Lasting names": lasting,
        }
        return Status(self._engines[-1].crew.status(), facts)

    @without_own_frames
    def restart(self) -> None:
        """End the running calls and all workers, and wait for new ones, which replay the setup steps."""
        engine = self._engines[-1]
        if self._is_open and not engine.site.is_intact:  # A cluster has lost a node: take what it has now.
            with self._lock:
                self._stop_engines()
                self._start()
        elif self._engine() is engine:
            engine.restart()
        everywhere.wait_ready(self._engine())

    def close(self) -> None:
        """Take no more calls, and end the workers when those made so far have ended."""
        self._is_open = False
        _close_all(self._engines)

    def join(self) -> None:
        """Wait for the workers to end, after `close` or `terminate`."""
        if self._is_open:
            raise OptionError("The pool is still running. Call close() or terminate() before join().")
        for stream in list(self._streams):
            stream.read_all()
        for engine in self._engines:
            while not engine.join(0.1):  # On Windows, an endless wait cannot be interrupted.
                continue
        background.flush()

    def terminate(self) -> None:
        """End the running calls and the workers now."""
        self._is_open = False
        self._stop_engines()

    def __enter__(self) -> "Pool":
        self._engine()
        return self

    def __exit__(self, *exception: object) -> None:
        self.terminate()

    def __repr__(self) -> str:
        return f"<nbgpu.Pool of {self._engines[-1].crew.size}{'' if self._is_open else ', closed'}>"

    def __reduce__(self) -> Any:
        raise TypeError("cannot pickle a Pool")

    def _wait_ready(self) -> None:
        if not self._engine().crew.is_ready:
            everywhere.wait_ready(self._engine())

    def _engine(self) -> Engine:
        """The engine for a new call."""
        with self._lock:
            if not self._is_open:
                raise OptionError("Pool not running: it has been closed. Make a new one.")
            now = start_up_variables() if self._layout.ray is None else self._variables
            if now != self._variables:
                changed = sorted(name for name, _ in now.items() ^ self._variables.items())
                say(f"{', '.join(dict.fromkeys(changed))} has changed, so the workers restart.")
            if now != self._variables or not self._engines[-1].is_usable:
                self._start()
            return self._engines[-1]

    def _rearrange(self, layout: Layout) -> None:
        with self._lock:
            if layout != self._layout:
                layout.check()  # A wrong option must not cost the workers that are running.
                self._stop_engines()
                self._layout = layout
                self._start()

    def _stop_engines(self) -> None:
        for engine in self._engines:
            engine.terminate()
        for engine in self._engines:
            engine.join(10)

    def _start(self) -> None:
        variables, site = start_up_variables(), self._layout.open_site()
        _close_all(self._engines)
        auto = self._layout.per_gpu == "auto" and site.seats[0] is not None
        self._lasting.group, self._lasting.has_unreplayed_work = None, False
        self._engines[:] = [
            *(each for each in self._engines if not each.join(0)),
            Engine(site, self._lasting, auto=auto),
        ]
        self._variables = variables

    def _map(
        self, func: Function, iterable: Iterable[Any], style: Style, chunksize: object, given: Any
    ) -> MapCall:
        _check_chunksize(chunksize)
        work, options = Work.of(func, style), Options.for_map(given)
        items = list(iterable) if style == "item" else [tuple(item) for item in iterable]
        return mapping.new_map(self, work, items, options)

    def _stream(self, work: Work, items: Iterator[Any], given: Mapping[str, Any], *, ordered: bool) -> Stream:
        stream = Stream(self._engine(), work, items, Options.parse(given, "imap", _ONLY_FOR_MAPS), ordered)
        self._streams.add(stream)
        return stream


def _check_chunksize(chunksize: Any) -> None:
    if chunksize is not None and not (is_whole(chunksize) and chunksize >= 1):
        raise OptionError(
            f"chunksize must be at least 1, not {chunksize!r}. For several iterables, use nbgpu.map."
        )


def _close_all(engines: list[Engine]) -> None:
    for engine in engines:
        engine.close()
