"""What runs inside a worker process: its message loop, its item loop and its IPython kernel.

This is the way of `nbgpu.map(score, [3, 4])`, where `score` reads the global `net`:

1. `main` has started a `kernel`, and a thread that reads messages. The call's `Plan` comes first, with
   `score` and `net` as one pickled graph. Then comes a `Batch` with the items.
2. The `executor` enters the call: it gives the process the notebook's settings, working folder and modules.
3. Before item 3, `open_call` has `copies` unpickle the graph into the `namespace`, which is this process's
   `__main__`. Variables that share an object or memory form one of the `groups`, and each group is watched.
4. The plan's runner runs the item. Meanwhile `output`, `log_records` and `metrics` pass on what it shows and
   logs, `questions` lets it ask the notebook, and `interrupts` can stop it. `_files` sees which files it
   uses.
5. `outcomes` pickles the value or the error, and `report_buffer` sends it, with others if items are quick.
6. `open_call` drops the names that the item has bound. Before item 4, `copies` checks each group, with
   `gpu_blocks` for memory on a GPU, and unpickles anew only those that item 3 has changed or stored.

So each item finds the variables as they were sent, whichever items ran before it. The exception are the
lasting names, which a setup step binds: `namespace` holds those from one call to the next.
"""
