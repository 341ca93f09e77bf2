"""Turns a fork of the template into a worker that is as good as a new interpreter."""

import contextlib
import fcntl
import gc
import importlib
import mmap
import os
import select
import socket
import sys
import termios
import threading
from collections.abc import Mapping
from typing import NamedTuple, NoReturn

from nbgpu import _devices as devices
from nbgpu._backends.local import boot, shared_status
from nbgpu._backends.local.channel import Channel
from nbgpu._backends.local.link import Link, run_entry
from nbgpu._util.process import Descriptor

_ZERO = bytes(4)
# The loader, Python or a preloaded library has read these by the time of a fork. CUDA's are read later.
_READ_EARLY = (
    *("LD_", "MALLOC_", "PYTHON", "LANG", "LC_"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "NPY_", "TORCH", "PYTORCH_"),
)


class StartRequest(NamedTuple):
    """The notebook's request to the template for one worker, with all the descriptors that it needs."""

    env: dict[str, str]
    status: Descriptor  # carries back the worker's pid (an int), and then the cause of its exit (a str)
    channel: Descriptor
    shared_status: Descriptor
    outputs: tuple[Descriptor, ...]  # the write ends of the pipes for stdout and stderr
    read_ends: tuple[Descriptor, ...]  # their read ends, only to ask how much is unread


def run(request: StartRequest, folder: str, entry: str, *, forked: bool) -> NoReturn:
    """Become the worker: if `forked` with the modules that the template has, else as a new interpreter."""
    for spare in (request.status, *request.outputs):
        os.close(spare.number)  # once only: this process never leaves the frame that owns the request
    numbers = [
        descriptor.number for descriptor in (request.channel, request.shared_status, *request.read_ends)
    ]
    if forked:
        os.environ.update(request.env)
        _reseed()
        main(folder, entry, *numbers)
    for number in numbers:
        os.set_inheritable(number, True)
    command = boot.command(f"{__name__}:main", folder, entry, *numbers)
    os.execve(command[0], command, {**os.environ, **request.env})


def main(folder: str, entry: str, *numbers: int) -> NoReturn:
    """Make the worker's `Link` from its descriptors, and run the entry function."""
    for number in numbers:
        os.set_inheritable(number, False)
    connection, memory, stdout, stderr = numbers
    channel = Channel(socket.socket(fileno=connection))
    os.register_at_fork(after_in_child=channel.close_after_fork)
    shared = shared_status.SharedStatus(mmap.mmap(memory, shared_status.SIZE))
    os.close(memory)

    poll = select.poll()
    poll.register(stdout, select.POLLIN)
    poll.register(stderr, select.POLLIN)

    def output_unread() -> bool:
        try:
            if not poll.poll(0):  # the usual case, at a third of the cost
                return False
        except RuntimeError:  # another thread is polling
            pass
        return any(fcntl.ioctl(pipe, termios.FIONREAD, _ZERO) != _ZERO for pipe in (stdout, stderr))

    run_entry(entry, Link(channel, shared, folder, output_unread))


def preload(modules: list[str]) -> bool:
    """Import the modules, and say whether this process is still safe to fork.

    OpenBLAS's threads do no harm: it ends them before a fork, and starts new ones when it needs them.
    """
    gc.disable()  # imports make little garbage, and looking for it takes a tenth of their time
    for name in modules:
        with contextlib.suppress(Exception):  # a worker that needs the module will meet the error itself
            importlib.import_module(name)
    gc.freeze()  # or each worker's collector would touch, and so copy, every page
    gc.enable()
    return threading.active_count() == 1 and not devices.started()


def can_still_set(env: Mapping[str, str]) -> bool:
    """Whether these variables would take effect in this process, so that no new interpreter is needed."""
    return not any(name.startswith(_READ_EARLY) and os.environ.get(name) != env[name] for name in env)


def _reseed() -> None:
    """Seed NumPy and torch from the system. `random` does this by itself after a fork."""
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
