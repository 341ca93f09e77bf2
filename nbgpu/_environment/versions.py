"""The versions of the imported packages. An upgrade reaches only the processes that import one after it."""

import functools
import sys
from collections.abc import Iterator, Mapping

from nbgpu._util import own_attributes
from nbgpu._util.installed import is_installed


def imported() -> dict[str, str]:
    """The version that each installed package states."""
    return _imported(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _imported(modules: int) -> dict[str, str]:
    versions = {}
    for name, module in list(sys.modules.items()):
        if "." not in name and name not in sys.stdlib_module_names:
            names = own_attributes(module)
            version = names.get("__version__", names.get("VERSION"))
            if isinstance(version, str | int | tuple) and is_installed(module):
                versions[name] = str(version)
    return versions


def differences(notebooks: Mapping[str, str]) -> Iterator[str]:
    """In a worker: a warning, if it has a package in another version than the notebook."""
    own = imported() if notebooks else {}
    if names := sorted(name for name, version in own.items() if notebooks.get(name, version) != version):
        listed = ", ".join(f"{name} is {notebooks[name]} here but {own[name]} in a worker" for name in names)
        yield f"A package has been replaced since it was imported: {listed}. Restart the notebook's kernel."
