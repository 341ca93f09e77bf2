"""The functions in which libraries open files in C, where Python sees nothing. Their files name them here."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from nbgpu._files.accesses import StandIn, telling
from nbgpu._files.uses import Access, Use, UsesOf
from nbgpu._util import libraries


class FileFunction(NamedTuple):
    """A library's function that opens a file in C. `name` may have a class's name and a dot in front."""

    module: str
    name: str
    uses_of: UsesOf

    def stand_in(self) -> StandIn | None:
        """Its wrapper. None unless this process has the function, and has it unwrapped."""
        owner, _, name = self.name.rpartition(".")
        module = sys.modules.get(self.module)
        home = getattr(module, owner, None) if owner else module
        if home is not None and name.startswith("_"):
            libraries.require(home, name)
        function = home and getattr(home, name, None)
        if function is None or hasattr(function, "tells_of_files"):
            return None
        return home, name, _stand_in_for(function, self.uses_of)


@functools.cache
def _stand_in_for(function: Any, uses_of: UsesOf) -> Any:
    """The wrapper of a function. That of a class is a class, for `isinstance` and for annotations."""
    wrapper = telling(function, uses_of)
    if not isinstance(function, type):
        return wrapper
    methods = {
        "__call__": staticmethod(wrapper),
        "__getattr__": staticmethod(functools.partial(getattr, function)),
        "__instancecheck__": staticmethod(lambda value: isinstance(value, function)),
    }
    own = {"__module__": function.__module__, "__doc__": function.__doc__, "tells_of_files": True}
    return type("Wrapper", (type,), methods)(function.__name__, (), own)


FILE_FUNCTIONS: list[FileFunction] = []


def opens_in_c(module: str, name: str, parameter: str, kind: Access | Callable[..., Access]) -> None:
    """Have a library's function observed. A worker wraps it for good, so that every alias is the wrapper.

    Args:
        module: The module in which it is looked up.
        name: Its name there, as in `FileFunction`.
        parameter: The position of its path and that parameter's name, as in "1 filename".
        kind: What it does to the file, or a function that tells so from its arguments.
    """
    position, keyword = parameter.split()

    def uses_of(*args: Any, **keywords: Any) -> list[Use]:
        file = args[int(position)] if len(args) > int(position) else keywords.get(keyword)
        return [(kind if isinstance(kind, Access) else kind(*args, **keywords), file)]

    FILE_FUNCTIONS.append(function := FileFunction(module, name, uses_of))

    @libraries.in_worker(module)
    def wrap(_: ModuleType) -> None:
        if stand_in := function.stand_in():
            setattr(*stand_in)
