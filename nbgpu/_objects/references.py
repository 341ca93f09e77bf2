"""Counts the references to many objects at once.

A model has thousands of objects, and a worker counts their references after every item. NumPy can pick the
counts out of the objects' memory in a tenth of the time that `sys.getrefcount` takes.
"""

import ctypes
import functools
import sys
import sysconfig
from collections.abc import Callable

from nbgpu._devices import host
from nbgpu._util.libraries import imported

_MANY = 200  # objects
_WORD = ctypes.sizeof(ctypes.c_ssize_t)


def reference_counter(objects: list[object]) -> Callable[[], object]:
    """A function whose value stays equal while each object has as many references.

    It holds the list, which must not change.
    """
    numpy = imported("numpy")
    if len(objects) >= _MANY and numpy is not None and _begin_with_their_count():
        addresses = numpy.fromiter(map(id, objects), numpy.intp, len(objects))
        first = int(addresses.min())
        positions = (addresses - first) // _WORD
        size = (int(positions.max()) + 1) * _WORD
        if len(memory := host.at(first, size)) == size:
            words = numpy.frombuffer(memory, numpy.intp)  # Only those at `positions` may be read.
            return lambda: (len(objects), words.take(positions).tobytes())  # The list keeps them alive.
    return lambda: list(map(sys.getrefcount, objects))


@functools.cache
def _begin_with_their_count() -> bool:
    """Whether the first word of an object's memory counts its references, on this Python."""
    if sys.implementation.name != "cpython" or sysconfig.get_config_var("Py_GIL_DISABLED") or _WORD < 8:
        return False
    holders = [object()]
    word = ctypes.c_ssize_t.from_address(id(holders[0]))
    before = word.value
    holders *= 4
    return word.value == before + 3
