"""The limit: a hand-written torch.multiprocessing script with warm processes.

Its functions come from a module, its data is shared and never copied for an item, and it seeds nothing.
"""

import traceback
from multiprocessing.connection import wait

import numpy as np
import torch
import torch.multiprocessing

from benchmarks.contestants import chunks, joined


def serve(pipe):
    from benchmarks import work

    shared = []
    while (message := pipe.recv()) is not None:
        name, content = message
        try:
            if name == "share":
                shared = [tensor.numpy() if is_array else tensor for tensor, is_array in content]
                pipe.send([])
            else:
                pipe.send([getattr(work, name)(*shared, item) for item in content])
        except Exception:
            pipe.send(RuntimeError(traceback.format_exc()))
        del message, content


def receive(pipe):
    values = pipe.recv()
    if isinstance(values, Exception):
        raise values
    if not (values and isinstance(values[0], torch.Tensor) and values[0].is_cuda):
        return values
    # CUDA results stay the worker's memory, so they are cloned, and only then let go of.
    clones = [value.clone() for value in values]
    torch.cuda.synchronize()
    return clones


class Script:
    def __init__(self, workers):
        context = torch.multiprocessing.get_context("spawn")
        self.workers, self._pipes, self._processes, self._shared = workers, [], [], []
        for _ in range(workers):
            ours, theirs = context.Pipe()
            self._processes.append(context.Process(target=serve, args=(theirs,), daemon=True))
            self._processes[-1].start()
            theirs.close()
            self._pipes.append(ours)

    def map(self, fn, items):
        return self._run(fn, [[item] for item in items])

    def map_chunks(self, fn, items):
        return self._run(fn, chunks(items, self.workers))

    def share(self, data):
        is_array = isinstance(data, np.ndarray)
        self._broadcast([((torch.from_numpy(data) if is_array else data).share_memory_(), is_array)])

    def unshare(self):
        self._broadcast([])

    def stop(self):
        for pipe in self._pipes:
            pipe.send(None)
        for process in self._processes:
            process.join()

    def _broadcast(self, shared):
        for pipe in self._pipes:
            pipe.send(("share", shared))
        for pipe in self._pipes:
            receive(pipe)
        self._shared = shared  # The owner of CUDA memory must keep it while others use it.

    def _run(self, fn, batches):
        results, free, busy = [None] * len(batches), list(self._pipes), {}
        todo = list(enumerate(batches))[::-1]
        while todo or busy:
            while todo and free:
                pipe = free.pop()
                busy[pipe], batch = todo.pop()
                pipe.send((fn.__name__, batch))
            for pipe in wait(list(busy)):
                results[busy.pop(pipe)] = receive(pipe)
                free.append(pipe)
        return joined(results)
