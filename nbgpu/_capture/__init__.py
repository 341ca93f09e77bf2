"""Copies what some code needs from the notebook, as it is when a call begins. Knows nothing of workers.

Take `nbgpu.map(score, [(X, 0), (X, 1)])`, where `score` reads the global `model`:

1. `Work.capture` (`work.py`) adds `score` to a `Graph` (`graph.py`). The graph reads the code of each of the
   notebook's functions that it pickles, and so finds `model`. Each such value is a pickle of its own, an
   entry, which may refer to the objects of earlier ones (`entries.py`).
2. `ListPacker` (`items.py`) sees that most items hold `X`, and makes that an entry too. Each item becomes a
   small pickle that refers to it.
3. `surroundings.py` adds the state of the user's modules, and what the notebook has put into libraries.
4. A definition that no code names, but that a worker meets in a file, is packed on request (`unnamed.py`).

The items of a generator come after the graph has been sent, and the generator may change the notebook's
variables in between. `late_items.py` packs those items, and asks a `Guard` (`guard.py`) which variables are
still as the workers have them. `mementos.py` keeps such an item as it was, for a later retry.
"""
