"""`nbgpu.spawn`."""

import os
import socket
from collections.abc import Callable, Iterable
from typing import Any

from nbgpu._api import latest
from nbgpu._api.background import Job
from nbgpu._api.everywhere import EveryCall
from nbgpu._api.options import Options
from nbgpu._api.preparing import Snapshot
from nbgpu._capture.work import Work
from nbgpu._engine.engine import Engine
from nbgpu._engine.lasting import Lasting
from nbgpu._engine.site import LocalSite
from nbgpu._errors import OptionError
from nbgpu._frames import without_own_frames
from nbgpu._numbers import is_whole
from nbgpu._runtime import group
from nbgpu._workers.gpus import Gpu, visible_gpus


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
    seats: list[Gpu | None] = [gpus[rank % len(gpus)] if gpus else None for rank in range(nprocs)]
    engine = Engine(
        LocalSite(seats, gpus, _torchrun_variables(nprocs), unpinned=True, torch_first=True), Lasting()
    )
    goes_on = False
    try:
        snapshot = Snapshot(engine, work, Options(background=not join), waits=False)
        call = EveryCall(snapshot, range(nprocs), [((rank, *args), {}) for rank in range(nprocs)])
        call.fail_fast = True
        latest.remember(call.results)
        if join:
            return call.run()
        job = _Ranks(call, engine.terminate)
        goes_on = True
        return job
    finally:
        if not goes_on:
            engine.terminate()
            engine.join(10)


class _Ranks(Job):
    def join(self, timeout: float | None = None) -> bool:
        """As torch's `ProcessContext.join`: whether all ranks have ended. A failure is raised."""
        try:
            self.result(timeout)
        except TimeoutError:
            if self.done():
                raise
        return self.done()


def _torchrun_variables(ranks: int) -> dict[str, str]:
    """The notebook's own choice of address, port or interface stands."""
    with socket.create_server((group.LOOPBACK, 0)) as probe:
        meeting = {"MASTER_ADDR": group.LOOPBACK, "MASTER_PORT": str(probe.getsockname()[1])}
    defaults = {**meeting, **group.loopback_variables()}
    return {
        **{name: os.environ.get(name, value) for name, value in defaults.items()},
        **dict.fromkeys(["RANK", "LOCAL_RANK", "ROLE_RANK"], "{worker}"),
        **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"], str(ranks)),
        "GROUP_RANK": "0",
    }
