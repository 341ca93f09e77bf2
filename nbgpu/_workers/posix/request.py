"""What the notebook hands the template to get a worker."""

from typing import NamedTuple

from nbgpu._descriptor import Descriptor


class Request(NamedTuple):
    env: dict[str, str]
    status: Descriptor  # carries back the worker's pid (an int), and then the cause of its exit (a str)
    channel: Descriptor
    board: Descriptor
    outputs: tuple[Descriptor, ...]  # the write ends of the pipes for stdout and stderr
    gauges: tuple[Descriptor, ...]  # their read ends, only to ask how much is unread
