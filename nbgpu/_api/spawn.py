"""`nbgpu.spawn`."""

import contextlib
import os
import socket
from collections.abc import Callable, Iterable
from typing import Any

from nbgpu._api.futures import Job, run_or_start
from nbgpu._api.results import Results
from nbgpu._backends.local.backend import LocalBackend
from nbgpu._calls.broadcast import for_each
from nbgpu._calls.options import with_defaults
from nbgpu._calls.prepare import prepare
from nbgpu._calls.results import remember
from nbgpu._calls.sinks import ListSink
from nbgpu._capture.work import Work
from nbgpu._devices import process_group, visible_gpus
from nbgpu._engine.engine import Engine
from nbgpu._engine.lasting import Lasting
from nbgpu._util import is_whole
from nbgpu._util.errors import OptionError
from nbgpu._util.frames import without_own_frames


@without_own_frames
def spawn(
    fn: Callable[..., Any],
    args: Iterable[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> Any:
    """Run `fn(rank, *args)` in `nprocs` fresh processes, as `torch.multiprocessing.spawn` does.

    Returns their values as `Results`, or with `join=False` a `Job`. Whatever `daemon` and `start_method`
    say, no rank is a fork of the notebook, and none outlives it.
    """
    if not (is_whole(nprocs) and nprocs >= 1):
        raise OptionError(f"nprocs must be a whole number of at least 1, not {nprocs!r}.")
    if start_method not in ("spawn", "fork", "forkserver"):
        raise OptionError(f"start_method must be 'spawn', 'fork' or 'forkserver', not {start_method!r}.")
    work, args = Work.of(fn, "call"), tuple(args)
    gpus = visible_gpus()
    assignments = [(gpus[rank % len(gpus)],) if gpus else () for rank in range(nprocs)]
    engine = Engine(
        LocalBackend(assignments, gpus, _torchrun_variables(nprocs), unpinned=True, torch_first=True),
        Lasting(),
    )
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(engine.join, 10)
        cleanup.callback(engine.terminate)
        results: Results = Results._awaiting(list(range(nprocs)))
        ranks, options = [(rank, *args) for rank in range(nprocs)], with_defaults(background=not join)
        request = for_each(work, range(nprocs), ranks, options, fail_fast=True, outlives_wait=True)
        call = prepare(engine, request, ListSink(results))
        remember(results)
        if join:
            try:
                return run_or_start(call, results)
            finally:
                if call.is_patient and not call.has_ended:  # A rank is saving its work.
                    cleanup.pop_all()
                    engine.close()
        job = _Ranks(call, results, engine.terminate)
        cleanup.pop_all()
        return job


class _Ranks(Job):
    def join(self, timeout: float | None = None) -> bool:
        """Wait up to `timeout` seconds, and say whether all ranks have ended. A failure is raised."""
        try:
            self.result(timeout)
        except TimeoutError:
            if self.done():
                raise
        return self.done()


def _torchrun_variables(ranks: int) -> dict[str, str]:
    """The variables that torchrun would set. The notebook's own address, port or interface stands."""
    with socket.create_server((process_group.LOOPBACK, 0)) as probe:
        meeting = {"MASTER_ADDR": process_group.LOOPBACK, "MASTER_PORT": str(probe.getsockname()[1])}
    defaults = {**meeting, **process_group.loopback_variables()}
    return {
        **{name: os.environ.get(name, value) for name, value in defaults.items()},
        **dict.fromkeys(["RANK", "LOCAL_RANK", "ROLE_RANK"], "{worker}"),
        **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"], str(ranks)),
        "GROUP_RANK": "0",
    }
