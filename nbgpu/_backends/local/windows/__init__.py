"""Local workers on Windows, which has no fork, no Unix sockets and no signals between processes.

    notebook (spawner.py) ---starts--> workers (child.py), each in a job object of its own
                          ---starts--> janitor

The life of one worker:

1. `Spawner.start` starts a new interpreter, puts it into its job, and writes a `StartInfo` to its standard
   input.
2. From that the worker opens its end of a loopback connection, and its shared memory.
3. To interrupt it, the notebook sets an event, and a thread in the worker presses Ctrl-C on its own hidden
   console.
4. To kill it and its children, the notebook ends the job. Windows does that too when the notebook's handle to
   the job goes, however the notebook ended. The janitor then removes the workers' folder.

`system.py` wraps the calls of Windows that these need, and is where a further one belongs.
"""
