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
import traceback
from collections.abc import Mapping
from typing import NamedTuple, NoReturn

from nbgpu import _devices as devices
from nbgpu._backends.local import boot, shared_status
from nbgpu._backends.local.channel import Channel
from nbgpu._backends.local.link import Link, run_entry
from nbgpu._backends.local.posix import processes
from nbgpu._devices import placement
from nbgpu._environment import library_generators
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
    with_imports: bool  # it may begin with the notebook's libraries


class Home(NamedTuple):
    """What all of a template's descendants have in common."""

    template: int  # its process id
    folder: str
    entry: str


def run(request: StartRequest, home: Home, *, forked: bool) -> NoReturn:
    """Become the worker: if `forked` with the modules that this process has, else as a new interpreter.

    It must be a child of the template, and hold nothing of another worker's.
    """
    try:
        os.setsid()
        processes.die_with(home.template)
        processes.adopt_orphans()  # so the template inherits them only when this worker ends
        for target, pipe in enumerate(request.outputs, start=1):
            os.dup2(pipe.number, target)
            os.close(pipe.number)  # once only: this process never leaves the frame that owns the request
        with socket.socket(fileno=request.status.number) as status:
            Channel(status).send(os.getpid())  # fails if the notebook has given this worker up
        _start(request, home, forked=forked)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _start(request: StartRequest, home: Home, *, forked: bool) -> NoReturn:
    numbers = [
        descriptor.number for descriptor in (request.channel, request.shared_status, *request.read_ends)
    ]
    if forked:
        os.environ.update(request.env)
        _reseed()
        main(home.folder, home.entry, *numbers)
    for number in numbers:
        os.set_inheritable(number, True)
    command = boot.command(f"{__name__}:main", home.folder, home.entry, *numbers)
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
    return threading.active_count() == 1 and not devices.has_started()


def can_still_set(env: Mapping[str, str]) -> bool:
    """Whether these variables would take effect in this process, so that no new interpreter is needed.

    A worker sees to the numbers of threads itself.
    """
    early = [name for name in env if name.startswith(_READ_EARLY) and name not in placement.THREAD_VARIABLES]
    return all(os.environ.get(name) == env[name] for name in early)


def _reseed() -> None:
    """Seed the libraries' generators from the system. `random` does this by itself after a fork."""
    library_generators.reseed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
