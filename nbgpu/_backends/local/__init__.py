"""Workers on this machine. Some files here run in the notebook, and some in the worker.

Each worker has three connections to the notebook, and shares none with another worker:

- a socket, for messages both ways (`channel.py`)
- two pipes, for its stdout and stderr (`stdio.py`)
- a little shared memory, for its current item and its journal (`shared_status.py`)

`backend.py` chooses a worker's GPUs and environment. Its `launcher.py` has the `Spawner` of `posix` or
`windows` start the process, and passes on the notebook's imports from `import_log.py`.

`boot.py` is how any new interpreter gets to nbgpu's code, and `folder.py` makes the private folder for the
workers' files. In the worker, `link.py` calls the entry function with its `Link`. In the notebook, `relay.py`
turns what arrives into calls of the worker's `Listener`.

For example, an item prints "hi" and returns 3:

1. The worker notes the item in the shared memory, runs it, and waits until its pipes have been read.
2. The notebook reads "hi", finds the item in the shared memory, and calls `on_output` with both.
3. The worker puts the outcome into the journal, and later sends it in a `Report`. If it dies between the two,
   the notebook still finds the 3 in the journal.

Output goes through pipes so that what C code and child processes print is caught too.

What differs between systems belongs in `posix` and `windows`, which each offer a `Spawner`.
"""
