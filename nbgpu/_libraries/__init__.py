"""All that nbgpu knows of other libraries: one file for each, named as the library's package."""

import pkgutil

from nbgpu._util import libraries


def install() -> None:
    """Tell the core which libraries have a file here. None is loaded yet."""
    libraries.offer({each.name: f"{__name__}.{each.name}" for each in pkgutil.iter_modules(__path__)})
