"""The questions that a trial in a worker asks of the study in the notebook."""

from typing import NamedTuple

from nbgpu._transfer.memory.payload import Payload


class BeginTrial(NamedTuple):
    """Create the trial of that item of a search. The answer is a `PackedError` if there is to be none."""

    position: int


class UseStudy(NamedTuple):
    """Read an attribute, or call it. The answer is a payload or a `PackedError`."""

    position: int | None  # the item whose trial is meant, or None for the study
    name: str | None  # which may have dots. Without one, the answer holds a pickle of the whole.
    arguments: Payload | None  # of a call: a tuple and a dict
