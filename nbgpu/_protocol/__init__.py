"""What the notebook and a worker say to each other: plain data that both sides import.

- `messages.py` has the messages of the core. `_engine` is their end in the notebook, and `_worker/main.py` in
  a worker.
- `runners.py` has the part of a `Plan` that says how one item is run.
- `logged.py` has the message for a `logging` record, which needs packing of its own.

A new worker that runs a map of three quick items:

    notebook                              worker
    Hello                            -->
                                     <--  Booted
    a RunSetup for each setup step   -->
    Ping                             -->
                                     <--  Ready
    Plan, Batch([0])                 -->
                                     <--  Report([outcome of 0], over=True)
    Batch([1, 2])                    -->
                                     <--  Report([outcomes of 1 and 2], over=True)
    Close                            -->

Printed text is no message: it travels through the worker's own pipes.

A feature rarely needs a new message. It brings a `Runner` of its own, and where its items need something from
the notebook, they send a `Question`, which the call's sink answers.
"""
