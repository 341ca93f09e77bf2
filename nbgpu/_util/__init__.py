"""Small helpers that know nothing of the rest of nbgpu. No data goes through this folder.

Three of its files hold mechanisms that all layers share: `walk.py` the walk over object graphs,
`libraries.py` the tables that the libraries' files fill, and `errors.py` nbgpu's exceptions.
"""

import numbers
from typing import Any

VERSION = "0.1.0"

ATOMS = frozenset([type(None), bool, int, float, complex, str, bytes])
"""Types whose values nobody can change, and that plain pickle carries."""


def is_whole(value: object) -> bool:
    """Whether it is an integer. NumPy's count, and `True` does not."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def byte_size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def own_attributes(value: object) -> Any:
    """An object's `__dict__`, or an empty one. `getattr` would run a wrapper's or lazy module's code."""
    try:
        return object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}


class PickledCall:
    """A stand-in that unpickles as `function(*arguments)`."""

    def __init__(self, function: object, *arguments: object) -> None:
        self._reduction = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduction
