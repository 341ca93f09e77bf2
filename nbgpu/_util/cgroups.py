"""The control groups through which Linux limits this process, as in a container or a batch job."""

from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")
_OWN = Path("/proc/self/cgroup")


def folders(controller: str) -> Iterator[Path]:
    """This process's groups for "cpu" or "memory", and all their parents, any of which may set a limit."""
    try:
        lines = _OWN.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # Version 2 names none.
            mount, group = _ROOT / (controller if controllers else ""), Path(name.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))
