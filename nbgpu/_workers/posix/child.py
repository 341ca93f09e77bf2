"""The first steps of a worker process, from the template's fork to its entry function."""

import fcntl
import mmap
import os
import select
import socket
import termios
from typing import NoReturn

from nbgpu._workers import board, boot
from nbgpu._workers.channel import Channel
from nbgpu._workers.link import Link, run_entry
from nbgpu._workers.posix import forking
from nbgpu._workers.posix.request import Request

_ZERO = bytes(4)


def redirect_output(request: Request) -> None:
    for target, pipe in enumerate(request.outputs, start=1):
        os.dup2(pipe.number, target)


def run_forked(request: Request, folder: str, entry: str) -> NoReturn:
    """Go on with the modules that the template has imported."""
    forking.adopt(request.env)
    forking.seed_anew()
    for spare in (request.status, *request.outputs):
        os.close(spare.number)  # once only: this process never leaves the frame that owns the request
    main(folder, entry, *_numbers(request))


def run_fresh(request: Request, folder: str, entry: str) -> NoReturn:
    """Become a new interpreter."""
    for spare in (request.status, *request.outputs):
        os.close(spare.number)
    for number in _numbers(request):
        os.set_inheritable(number, True)
    command = boot.command(f"{__name__}:main", folder, entry, *_numbers(request))
    os.execve(command[0], command, {**os.environ, **request.env})


def _numbers(request: Request) -> list[int]:
    return [descriptor.number for descriptor in (request.channel, request.board, *request.gauges)]


def main(folder: str, entry: str, *numbers: int) -> NoReturn:
    for number in numbers:
        os.set_inheritable(number, False)
    connection, memory, stdout, stderr = numbers
    channel = Channel(socket.socket(fileno=connection))
    os.register_at_fork(after_in_child=channel.close_after_fork)
    shared = board.Board(mmap.mmap(memory, board.SIZE))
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
        return (
            fcntl.ioctl(stdout, termios.FIONREAD, _ZERO) != _ZERO
            or fcntl.ioctl(stderr, termios.FIONREAD, _ZERO) != _ZERO
        )

    run_entry(entry, Link(channel, shared, folder, output_unread))
