"""The IPython magics: each parses its line, compiles its cell, and makes a call.

For `%%gpu_map lr in rates -o r --seed {seed}`:

1. `magics.py` has the five magics, with their help. It gives the line to `line.py`, which reads it by the
   magic's grammar (`options.py`). `words.py` splits off each value, and evaluates `{seed}`.
2. `heading.py` compiles `lr in rates`. For a wrong word, `advice.py` finds the option that was meant.
3. `map_cell.py` runs the map, and binds `r`. A line without a heading goes to `loop_cell.py` instead.
4. `showing.py` decides what the cell displays.

A call's options are declared in `_calls/options.py`. The grammar and `completion.py` take them from there.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


def load_ipython_extension(shell: "InteractiveShell") -> None:
    """Add the magics and their Tab completion to `shell`, and prepare for the first call.

    That starts a process in the background, which imports the libraries that the notebook does. It uses no
    GPU. With NBGPU_START=spawn, nothing starts.
    """
    # Imported here, so that a script's `import nbgpu` does not pay for IPython.
    from nbgpu._magics.completion import register_completion
    from nbgpu._magics.magics import GpuMagics
    from nbgpu._magics.out_of_memory import watch_for_lack_of_memory
    from nbgpu._magics.preparation import prepare_for_first_call

    GpuMagics(shell).register()
    register_completion(shell)
    prepare_for_first_call(shell)
    watch_for_lack_of_memory(shell)
