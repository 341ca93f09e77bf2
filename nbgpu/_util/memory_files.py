"""Anonymous files in memory, which Linux has.

They are made through the C library, because conda-forge's Python is built without `os.memfd_create`.
"""

import ctypes
import os
import sys

from nbgpu._util.process import Descriptor

_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None


def has_memory_files() -> bool:
    return hasattr(_libc, "memfd_create")


def memory_file(name: str, size: int) -> Descriptor:
    """A new file of `size` zero bytes. Its name shows only in /proc."""
    assert _libc is not None
    number = _libc.memfd_create(name.encode(), _MFD_CLOEXEC)
    if number < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    descriptor = Descriptor(number)
    os.ftruncate(number, size)
    return descriptor
