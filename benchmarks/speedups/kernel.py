"""A Jupyter kernel on chosen cores, driven as a front end drives it."""

import contextlib
import os
import queue
import re
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

from benchmarks.supervisor import ROOT

_TO_START = 180  # seconds
# The cores are chosen before anything is imported, since libraries count them as they load.
_PINNED = (
    "import os, sys; os.sched_setaffinity(0, map(int, sys.argv[1].split())); "
    "os.execv(sys.executable, [sys.executable, '-m', 'ipykernel_launcher', *sys.argv[2:]])"
)


class CellError(Exception):
    """A cell has raised. The kernel can go on."""


class Cell(NamedTuple):
    seconds: float
    text: str  # what it has printed


class _Manager(KernelManager):
    """Starts this interpreter, whatever kernel specs the machine has."""

    cores: Sequence[int] = ()

    @property
    def kernel_spec(self) -> KernelSpec:
        cores = " ".join(map(str, self.cores))
        options = ["-f", "{connection_file}", "--HistoryManager.hist_file=:memory:"]
        return KernelSpec(argv=[sys.executable, "-c", _PINNED, cores, *options])


class Kernel:
    """A kernel that works in `folder`. It and all its children run only on `cores`."""

    def __init__(self, folder: Path, cores: Sequence[int]) -> None:
        self.folder, self.cores = folder, cores
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        env = {**os.environ, "PYTHONPATH": path, "IPYTHONDIR": str(folder / ".ipython")}
        self._manager = _Manager(transport="ipc", ip=str(folder / ".socket"))
        self._manager.cores = cores
        self._manager.start_kernel(cwd=str(folder), env=env)
        self.process = psutil.Process(self._manager.provisioner.pid)
        self._client = self._manager.client()
        self._client.start_channels()
        self._is_ready = self._is_closed = False

    def send(self, code: str) -> str:
        """Begin a cell, and give the id by which to `wait` for it."""
        if not self._is_ready:
            self._client.wait_for_ready(_TO_START)
            self._is_ready = True
        return self._client.execute(code, allow_stdin=False, stop_on_error=False)

    def wait(self, cell: str, limit: float = _TO_START) -> str:
        """Give a cell's text when it ends. Raises `CellError`, or after `limit` seconds `TimeoutError`."""
        deadline, text, error = time.monotonic() + limit, [], None
        while time.monotonic() < deadline:
            try:
                message = self._client.get_iopub_msg(timeout=1)
            except queue.Empty:
                if self._manager.is_alive():
                    continue
                raise ChildProcessError("the kernel has died") from None
            kind, content = message["msg_type"], message["content"]
            if message["parent_header"].get("msg_id") != cell:
                continue
            if kind == "stream":
                text.append(content["text"])
            elif kind == "error":
                print(re.sub(r"\x1b\[[0-9;]*m", "", "\n".join(content["traceback"])), file=sys.stderr)
                error = f"{content['ename']}: {content['evalue']}"
            elif kind == "status" and content["execution_state"] == "idle":
                printed = "".join(text)
                if error or "UsageError" in printed:  # IPython only prints that one.
                    raise CellError(error or printed)
                return printed
        raise TimeoutError(f"no result within {limit:g} s")

    def run(self, code: str, limit: float = _TO_START) -> Cell:
        start = time.perf_counter()
        text = self.wait(self.send(code), limit)
        return Cell(time.perf_counter() - start, text)

    def processes(self) -> list[psutil.Process]:
        """The kernel's process, and then all that it has started."""
        with contextlib.suppress(psutil.Error):
            return [self.process, *self.process.children(recursive=True)]
        return []

    def close(self) -> None:
        """Kill its processes, and wait until they have given back their memory."""
        if self._is_closed:
            return
        self._is_closed, processes = True, self.processes()
        self._client.stop_channels()
        self._manager.shutdown_kernel(now=True)  # nbgpu's guard then ends the workers, and tidies up.
        deadline = time.monotonic() + 20
        while any(map(_holds_memory, processes)) and time.monotonic() < deadline:
            time.sleep(0.02)


def wait_until_idle(kernels: Iterable[Kernel], seconds: float, limit: float = 60) -> None:
    """Wait until these kernels and their children have used next to no CPU for `seconds`."""

    def used() -> float:
        total = 0.0
        for process in (process for kernel in kernels for process in kernel.processes()):
            with contextlib.suppress(psutil.Error):
                total += sum(process.cpu_times()[:2])
        return total

    deadline, after = time.monotonic() + limit, used()
    while time.monotonic() < deadline:
        time.sleep(seconds)
        before, after = after, used()
        if abs(after - before) < 0.2 * seconds:
            return


def _holds_memory(process: psutil.Process) -> bool:
    """A killed process shows as a zombie while its other threads are still ending."""
    with contextlib.suppress(psutil.Error):
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    return False
