"""Fetches a notebook definition that no code names, when a library looks it up in `__main__`.

`torch.load` and `pickle.load` do so, for a class whose name is only in the file.
"""

import threading

from nbgpu._protocol import messages as m
from nbgpu._transfer.memory.buffers import BufferCache
from nbgpu._transfer.memory.gpu_map import GpuMap
from nbgpu._transfer.memory.payload import Payload
from nbgpu._transfer.pickling.deserializer import Deserializer
from nbgpu._util.errors import TransferError
from nbgpu._worker.namespace import Namespace
from nbgpu._worker.questions import Questions


class UnnamedDefinitions:
    """Fetches each definition once for a call. Each item unpickles its own copy, as of any other global."""

    def __init__(self, plan: m.Plan, namespace: Namespace, gpus: GpuMap, questions: Questions) -> None:
        self._plan, self._namespace, self._questions = plan, namespace, questions
        self._buffers = BufferCache(gpus)
        self._fetched: dict[str, Payload | str] = {}
        self._lock = threading.RLock()

    def find(self, name: str) -> object:
        """Give the definition, and bind it. It serves as the `__getattr__` of `__main__`."""
        if name not in self._plan.unnamed:
            raise AttributeError(f"module '__main__' has no attribute {name!r}")
        with self._lock:
            if isinstance(payload := self._fetched.get(name) or self._fetch(name), str):
                raise TransferError(payload)
            names, opening = self._namespace.globals, Deserializer(payload, self._buffers)
            before = dict(names)
            try:
                while opening.has_more:
                    key, value = opening.load()
                    names.update({key: value} if key.isidentifier() else {})
            except AttributeError as error:  # The caller would take it to mean that there is no such name.
                raise TransferError(f"`{name}` cannot be rebuilt in the worker: {error}") from error
            self._namespace.note_arrivals(before)
            return names[name]

    def _fetch(self, name: str) -> Payload | str:
        """Ask the notebook for a definition's pickle. A string says why there is none."""
        if not self._questions.can_ask:  # as in a loader's process
            return f"`{name}` was not sent, since no code names it. Mention it in the cell."
        return self._fetched.setdefault(name, self._questions.ask(self._plan.call, m.Need(name)))
