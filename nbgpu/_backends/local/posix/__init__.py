"""Local workers on Linux and macOS.

    notebook ---starts--> guard ---forks--> template ---forks--> workers
    spawner.py            guard.py          template.py          child.py

The guard only waits for the notebook to go, and then kills everything. The template starts workers and
reports their exits. They are two processes because the template can be stuck in an import for long.
`processes.py` has the system calls that both use.

On Linux the template also forks *importers*, which make the notebook's imports: `importers.py` is its side of
that, and `importing.py` theirs. A worker that may have those imports is a fork of the latest importer.

The life of one worker:

1. `Spawner.start` makes its sockets, pipes and shared memory, and sends their descriptors to the template in
   a `StartRequest`.
2. The template forks. On Linux it has imported torch already, and the fork goes on as the worker. Where that
   would not be safe, the fork executes a new interpreter instead.
3. The worker sends its pid over its status socket. From then on it talks to the notebook directly.
4. When it ends, the template kills what it had started, and sends the cause over the status socket.

A library that reads an environment variable as it is imported belongs in `_READ_EARLY` in `child.py`.
"""
