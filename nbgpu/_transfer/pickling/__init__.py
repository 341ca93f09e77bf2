"""Turns objects into pickles and back, with the memory of their arrays left out.

    serializer = Serializer(route)
    serializer.dump(value)                          # asks the reducers about each object in it
    payloads, _ = make_payloads([serializer.draft()], route, again=False)
    copy = Deserializer(payloads[0], buffers).load()  # in the other process

`pack` and `unpack` do the same in one call each, with plain bytes.

    pickler.py         the base class, and the one table of reducers; begin here
    serializer.py      the pickler for sending, and `deserializer.py` its counterpart
    definitions.py     functions and classes that cannot be imported, with `skeletons.py` and `type_hints.py`
    standard.py        other objects of the standard library, with `weak.py` and `managers.py`
    gpu_numbers.py     numbers that name a GPU, which differ in the receiver
    exceptions.py      an item's error, with its traceback
    child_pickles.py   the pickler for a process that an item spawns, which `child_processes.py` installs
    preamble.py        what the notebook's code needs in a worker before it runs
    rebuilding.py      parts from which reducers are built

The reducer of a library's class belongs in that library's file in `_libraries`. The imports below fill the
table with those of Python's own classes.
"""

# ruff: noqa: F401
from nbgpu._transfer.pickling import definitions, gpu_numbers, managers, standard, type_hints
