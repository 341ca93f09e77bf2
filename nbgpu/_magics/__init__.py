"""The IPython magics: parse a line, and make the call. A call's options come from `_calls/options.py`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


def load_ipython_extension(shell: "InteractiveShell") -> None:
    """Add the magics and their Tab completion to `shell`. It starts nothing."""
    # Imported here, so that a script's `import nbgpu` does not pay for IPython.
    from nbgpu._magics.completion import register_completion
    from nbgpu._magics.magics import GpuMagics

    GpuMagics(shell).register()
    register_completion(shell)
