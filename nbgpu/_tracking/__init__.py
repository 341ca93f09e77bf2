"""What belongs to an item beside its value: its metrics, its text, its attempts and its folder.

Each `Results` has a `Tracker` (`tracker.py`) that holds all this by the item's index. For example,
`nbgpu.log(loss=0.3)` in item 7:

1. In the worker, `current.py` says which item is running, and `numbers.py` turns the arguments into plain
   numbers.
2. In the notebook, the engine calls `tracker.add_entries(7, attempt, [(step, {"loss": 0.3})])`.
3. The tracker adds that to the item's `History` (`history.py`), from which the curves and `.history()` read.
   If the call has a checkpoint, it goes to that `LogStore` too.

Printed text likewise goes through `add_text` into the item's `Transcript` (`transcript.py`).

`code_version.py` tells which values were made by code that has since been edited, and `targets.py` names an
item's parts after the loop's variables, for tables.

Something new to keep for each item is an attribute of `Tracker`. To outlast a resumed call and a pickle, it
needs a line in `adopt`, `as_data` and `from_data`, which must still read pickles that lack it.
"""
