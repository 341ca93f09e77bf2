"""Explains an item's error where the notebook has the module, name or attribute that the worker lacks."""

import functools
import re
import sys
import traceback

from nbgpu._environment.modules import history
from nbgpu._environment.patches import library_search as search
from nbgpu._environment.patches import patches, tables
from nbgpu._util import own_attributes
from nbgpu._util.errors import type_and_text
from nbgpu._util.libraries import package_of

_ATTRIBUTE = re.compile(r"(module|type object)? ?'([\w.]+)'(?: object)? has no attribute '(\w+)'")
_LOOK_UP = re.compile(r"(?i)^KeyError|unknown|unrecogni[sz]ed|not registered|n[o']t exist")
_QUOTED = re.compile(r"[`'\"]([\w./-]+)[`'\"]")
_PACKAGE = re.compile(r"(?:site|dist)-packages[/\\](\w+)")


def note_for(error: BaseException) -> str | None:
    """The note to add to an item's error, if there is one. It runs in the notebook."""
    name = getattr(error, "name", None) if isinstance(error, NameError | ModuleNotFoundError) else None
    if name and isinstance(error, ModuleNotFoundError):
        if not sys.modules.get(name):
            return None
        advice = "Put it in a file on `sys.path`, or make it with %%gpu_setup."
        return f"The notebook has a module `{name}` that workers cannot import. {advice}"
    if name and name in vars(sys.modules["__main__"]) and not isinstance(error, UnboundLocalError):
        return f"The notebook's `{name}` was not sent, since no code names it. Mention it in the cell."
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    package = _PACKAGE.search(files[-1]) if files else None
    lacking = _only_here(type_and_text(error), package and package[1], history.notebooks.cells)
    if lacking is None:
        return None
    idle = ", ".join(f"`{name}`" for name in patches.notebooks.idle_imports(history.notebooks))
    imports = f" It may come from an import that no code uses: {idle}." if idle else ""
    return (
        f"The notebook has `{lacking}`, but the workers do not. Repeat what added it in %%gpu_setup.{imports}"
    )


@functools.lru_cache(maxsize=16)  # Many items may fail alike.
def _only_here(text: str, package: str | None, cells: int) -> str | None:
    """The attribute or registry key whose lack an error's text reports, if this process has it.

    `package` is the one that raised the error. The count of `cells` only keeps the cached answer fresh.
    """
    for pattern, find in tables.LOOKUP_ERRORS.items():
        if match := pattern.match(text):
            return find(match)
    if text.startswith("AttributeError") and (match := _ATTRIBUTE.search(text)):
        kind, owner, name = match.groups()
        if kind == "module":
            return f"{owner}.{name}" if name in own_attributes(sys.modules.get(owner)) else None
        classes = [cls for cls in search.classes() if cls.__name__ == owner]
        # A property that fails, or an empty slot, gives this error too.
        held = [vars(cls).get(name) for cls in classes if search.is_library(str(cls.__module__))]
        is_foreign = held and all(each is not None and _is_added(each, classes[0]) for each in held)
        return f"{owner}.{name}" if is_foreign else None
    if package and _LOOK_UP.search(text) and (quoted := _QUOTED.search(text)):
        for (home, key), _ in search.registry_entries({package}):
            is_registry = "regist" in home.label("").lower()
            if is_registry and type(key) is str and re.fullmatch(rf"{re.escape(quoted[1])}(-v\d+)?", key):
                return home.label(key)
    return None


def _is_added(member: object, cls: type) -> bool:
    """Whether a member of a class comes from a package other than those of the class and its bases."""
    own = set(map(package_of, cls.__mro__)) | sys.stdlib_module_names
    return any(author.partition(".")[0] not in own for author in search.authors(member, depth=1))
