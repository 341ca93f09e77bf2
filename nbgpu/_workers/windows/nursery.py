"""The notebook's hold on its workers and on their folder."""

import os
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Mapping, Sequence

from nbgpu._workers import boot
from nbgpu._workers.folder import remove_folder
from nbgpu._workers.interface import Listener, Worker
from nbgpu._workers.windows import worker as local

assert sys.platform == "win32"

_PATIENCE = 5.0


class Nursery:
    alive = True  # the workers depend on no other process

    def __init__(self, env: Mapping[str, str], entry: str, preload: Sequence[str], folder: str) -> None:
        self._env = dict(env)
        self._entry = entry
        self._folder = folder
        self._lock = threading.Lock()
        self._closed = False
        self._workers: weakref.WeakSet[local.LocalWorker] = weakref.WeakSet()
        command = boot.command(f"{__name__}:be_janitor", folder)
        self._janitor = local.spawn(command, os.environ, subprocess.DEVNULL, subprocess.DEVNULL)

    def start(self, listener: Listener, env: Mapping[str, str]) -> Worker:
        merged = {name.upper(): value for name, value in (*self._env.items(), *env.items())}
        with self._lock:
            if self._closed:
                raise OSError("its launcher was closed")
            worker = local.LocalWorker(listener, merged, self._folder, self._entry)
            self._workers.add(worker)
        return worker

    def close(self) -> None:
        with self._lock:
            self._closed = True
        workers = list(self._workers)
        for worker in workers:
            worker.stop("was stopped")
        for worker in workers:
            worker.wait(_PATIENCE)
        remove_folder(self._folder)
        with self._janitor:
            self._janitor.kill()


def be_janitor(folder: str) -> None:
    """Wait until the notebook is gone, and remove the folder as soon as the dying workers let go of it."""
    os.chdir(os.path.dirname(sys.executable))  # a folder that a process is in cannot be deleted
    sys.stdin.buffer.read()
    deadline = time.monotonic() + _PATIENCE
    while os.path.exists(folder) and time.monotonic() < deadline:
        remove_folder(folder)
        time.sleep(0.05)
