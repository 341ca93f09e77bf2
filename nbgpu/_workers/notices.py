"""What a worker's link tells the notebook's relay. No listener sees these messages."""

from dataclasses import dataclass

from nbgpu._errors import type_and_text


@dataclass(frozen=True)
class Failure:
    """The worker is about to exit, for a reason that says more than its exit code."""

    cause: str


@dataclass(frozen=True)
class OutputWaiting:
    """The worker has stopped waiting for its output to be read. That output precedes the next message."""


def describe_error(error: BaseException) -> str:
    text = type_and_text(error)
    if "Too many open files" in text and "ulimit" not in text:
        text += "; raise `ulimit -n`, or use fewer workers"
    return text


def could_not_start(error: BaseException) -> str:
    return f"could not start: {describe_error(error)}"
