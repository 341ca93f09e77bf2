"""The peak memory of a kernel and its children, on the host and on the GPU.

To add up the processes' shares of their pages, Linux must walk their page tables, which takes milliseconds
and holds them up. So that is done once, while they are idle. After that only the machine's totals are read,
in which a shared page counts once, even if no process has it mapped. Nothing else may be busy on the machine.
"""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil
import pynvml

_INTERVAL = 0.025  # seconds
_GIB = 1 << 30


class Meter:
    """Watches `processes`, which are idle now and begin with the kernel, and any GPU with this `uuid`."""

    def __init__(self, processes: list[psutil.Process], uuid: str | None) -> None:
        own, *helpers = map(_held_by, processes)
        self._of_helpers = sum(helpers)
        self._of_others = _held_on_machine() - own - self._of_helpers
        self._gpu = None
        if uuid:
            pynvml.nvmlInit()
            self._gpu = pynvml.nvmlDeviceGetHandleByUUID(uuid.encode())

    @contextlib.contextmanager
    def peaks(self, *, with_helpers: bool) -> Iterator[dict[str, float]]:
        """Gives a dict that afterwards has the GiB for "host" and "gpu".

        The helpers are the processes that `%load_ext nbgpu` had started, which a plain loop does not need.
        """
        found: dict[str, float] = {}
        ended, left_out = threading.Event(), self._of_others + (0 if with_helpers else self._of_helpers)

        def look() -> None:
            now = {"host": _held_on_machine() - left_out}
            if self._gpu is not None:
                with contextlib.suppress(pynvml.NVMLError):
                    now["gpu"] = pynvml.nvmlDeviceGetMemoryInfo(self._gpu).used
            found.update({where: max(found.get(where, 0), size / _GIB) for where, size in now.items()})

        def watch() -> None:
            while not ended.wait(_INTERVAL):
                look()
            look()

        thread = threading.Thread(target=watch, daemon=True)
        thread.start()
        try:
            yield found
        finally:
            ended.set()
            thread.join()


def _held_on_machine() -> int:
    """Anonymous and shared memory. The pages of libraries' files are left out, as they give way on demand."""
    return _sum_of("/proc/meminfo", "AnonPages:", "Shmem:")


def _held_by(process: psutil.Process) -> int:
    with contextlib.suppress(OSError):
        return _sum_of(f"/proc/{process.pid}/smaps_rollup", "Pss_Anon:", "Pss_Shmem:")
    with contextlib.suppress(psutil.Error):  # A sandbox may lack that file.
        memory = process.memory_info()
        return memory.rss - memory.shared
    return 0


def _sum_of(file: str, *names: str) -> int:
    lines = Path(file).read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(names))
