"""The private folder that holds the workers' sockets."""

import os
import shutil
import sys
import tempfile

# A socket's path has at most 103 bytes on macOS and 107 on Linux, and the kernel's file names need some.
_LONGEST = 70


def make_folder() -> str:
    """Make a 0700 folder in the first temporary directory that is short enough and has room."""
    problems = []
    for parent in _candidates():
        try:
            return _make_in(parent)
        except OSError as error:
            problems.append(f"{parent}: {error.strerror}")
    raise OSError(f"no temporary folder is usable ({'; '.join(problems)}). Free some space, or set TMPDIR")


def remove_folder(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def _candidates() -> list[str]:
    names = ("TMPDIR", "TEMP", "TMP", "XDG_RUNTIME_DIR")
    usual = [] if sys.platform == "win32" else ["/tmp", "/var/tmp", "/dev/shm"]
    parents = [*map(os.environ.get, names), *usual, os.path.expanduser("~")]
    return list(dict.fromkeys(filter(None, parents)))


def _make_in(parent: str) -> str:
    folder = os.path.abspath(tempfile.mkdtemp(prefix="nbgpu-", dir=parent))
    try:
        if sys.platform != "win32" and len(os.fsencode(folder)) > _LONGEST:
            raise OSError(0, "The path is too long for a socket")
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(bytes(1 << 16))
    except OSError:
        remove_folder(folder)
        raise
    return folder
