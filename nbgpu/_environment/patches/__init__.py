"""Finds what the notebook has put into libraries, which a worker's own import of them would lack.

    gym.register(id="Maze-v0", entry_point=Maze)

`modules.history` reads that cell, and notes that it calls a registering function of Gymnasium. Before the
next call, `patches` has `library_search` go through that package's dicts, and finds an entry that holds the
notebook's class. It remembers the place, and gives every call a `Binding` with the present value there, which
`modules.attributes` applies in the worker once that has imported Gymnasium. A patch such as
`torch.nn.ReLU.forward = mine` travels in the same way.

Where an item fails for want of something that was not found, `lacking` adds a note to its error. `tables` has
what is special about particular libraries.
"""
