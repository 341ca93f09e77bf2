"""All that nbgpu knows of other libraries: one file for each, named as the library's package."""

import pkgutil

from nbgpu._util import libraries

# The further packages that some libraries install, each with its library's file.
_OTHER_PACKAGES = {
    "jaxlib": "jax",
    "lightning_fabric": "lightning",
    "pylab": "matplotlib",
    "pytorch_lightning": "lightning",
}


def install() -> None:
    """Tell the core which libraries have a file here. None is loaded yet."""
    files = {each.name: each.name for each in pkgutil.iter_modules(__path__)} | _OTHER_PACKAGES
    libraries.offer({package: f"{__name__}.{file}" for package, file in files.items()})
