"""What a run of a loop knows of its output and its files, and hands on to the run that resumes it."""

import dataclasses

from nbgpu._loops.replay.appended_rows import AppendedRows
from nbgpu._loops.replay.held_output import HeldOutput


@dataclasses.dataclass(eq=False)
class Leftovers:
    """One object serves a run and all that go on from it."""

    output: dict[int, HeldOutput] = dataclasses.field(default_factory=dict)  # of passes before their turn
    shelves: dict[str, str] = dataclasses.field(default_factory=dict)  # by the name in a pass's `FileReport`
    rows: AppendedRows = dataclasses.field(default_factory=AppendedRows)
