"""Fetches a notebook definition that no code names, when a library looks it up in `__main__`.

`torch.load` and `pickle.load` do so, for a class whose name is only in the file.
"""

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from nbgpu._protocol import messages as m
from nbgpu._transfer.buffers import BufferCache
from nbgpu._transfer.deserializer import Deserializer
from nbgpu._transfer.gpu_map import GpuMap
from nbgpu._transfer.payload import Payload
from nbgpu._util.errors import TransferError
from nbgpu._worker.namespace import Namespace


class UnnamedDefinitions:
    """Serves one call. Each item gets a copy of its own, as of any other global."""

    def __init__(
        self,
        plan: m.Plan,
        namespace: Namespace,
        gpus: GpuMap,
        send: Callable[[object], None],
        replies: SimpleQueue[Any],
    ) -> None:
        self._plan, self._namespace, self._send, self._replies = plan, namespace, send, replies
        self._buffers = BufferCache(gpus)
        self._fetched: dict[str, Payload | str] = {}
        self._lock = threading.RLock()
        self._pid = os.getpid()

    def find(self, name: str) -> object:
        """The module's `__getattr__`."""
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
        if os.getpid() != self._pid:  # A loader's process has no channel to the notebook.
            return f"`{name}` was not sent, since no code names it. Mention it in the cell."
        self._send(m.Need(self._plan.call, name))
        while True:  # An answer may be left from an item that was interrupted.
            match self._replies.get():
                case m.Supplied(self._plan.call, answered, content) if answered == name:
                    return self._fetched.setdefault(name, content)
