"""Starts workers, carries messages to and from them, and reports how they end. It schedules nothing.

The engine knows only `interface.py`:

    worker = backend.start(0, listener)       # returns at once
    worker.send([backend.hello(0, 1)])        # queued until the process can take it
    ...                                       # listener.on_message(Booted()), listener.on_output(...)
    worker.kill()                             # listener.on_exit(Exit("was killed by SIGKILL"))

`local` runs workers on this machine. `ray` runs them on a cluster, by using `local` on each node.

Another home for workers is a folder with a class that meets `Backend`, and a way to choose it in
`_calls/pool_options.py`.
"""
