"""Where torch keeps what a notebook has registered with it: hooks, custom operators and safe globals."""

import re
import sys
from collections.abc import Set

from nbgpu._environment.modules.places import Home, Place
from nbgpu._environment.patches import tables
from nbgpu._environment.patches.library_search import authors
from nbgpu._util.libraries import private

_UNPICKLER = "_weights_only_unpickler"
_SAFE_GLOBALS = ("_marked_safe_globals_set", "_marked_safe_globals_list")  # torch 2.4 has the list
_UNKNOWN_OPERATOR = re.compile(r"AttributeError.*?' '(\w+)'(?: object)? has no attribute '(\w+)'", re.DOTALL)


def _safe_globals(called: Set[str]) -> list[Place]:
    """The places that list what `torch.load` accepts, if a cell has added to that."""
    if "add_safe_globals" not in called:
        return []
    private(sys.modules["torch"], *(f"{_UNPICKLER}.{name}" for name in _SAFE_GLOBALS))  # One must be there.
    return [(Home(f"torch.{_UNPICKLER}"), name) for name in _SAFE_GLOBALS]


def _notebook_operators() -> dict[str, object]:
    """The notebook's custom operators. Code may reach them through `torch.ops` alone, and by no variable."""
    operators = list(private(sys.modules["torch"], "_library.custom_ops.OPDEFS").values())
    own = (each for each in operators if "__main__" in authors(private(each, "_init_fn")))
    return {private(each, "_qualname"): each for each in own}


def _known_operator(error: re.Match[str]) -> str | None:
    namespace, name = error.groups()
    torch = sys.modules.get("torch")  # A whole loop loads this file in a notebook without torch, too.
    is_here = torch is not None and hasattr(getattr(torch.ops, namespace, None), name)
    return f"torch.ops.{namespace}.{name}" if is_here else None


tables.UBIQUITOUS.add("torch")
tables.SETTINGS.append(r"torch\.backends")
tables.ONLY_REGISTRIES["torch"] = "torch.nn.modules.module"  # the global hooks; the rest fill as it compiles
tables.FURTHER_PLACES["torch"] = _safe_globals
tables.SELF_REGISTERING["torch"] = _notebook_operators
tables.LOOKUP_ERRORS[_UNKNOWN_OPERATOR] = _known_operator
