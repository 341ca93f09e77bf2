"""Compiles a cell's body, and tells what code reads and writes. It knows nothing of values or workers.

    %%gpu_map x in xs
    y = model(x)
    out.append(y)

`body` compiles this into code that runs for one item, and asks the others what to say about it. `flow` finds
that `model` and `out` are read before the cell assigns them, so they must be sent, and that `y` need not be.
`names` reads the bytecode for the globals, attributes and imports that the code uses. It does that for
every function of the notebook too.

`writes` lists each write with its access path (`paths`): here an assignment to `y`, and `append` on `out`.
The division of a loop filters that list, and so do three files here:

    write_backs    an item changes its own copy of `out` to no purpose, which is worth a warning
    edits          what an ordinary cell may have put into modules: `config.RATE = 0.1`, `gym.register(...)`
    module_facts   which variables of the user's module are caches, or differ in each process
"""
