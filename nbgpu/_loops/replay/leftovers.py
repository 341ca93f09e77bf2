"""What a run of a loop knows of its output and its files, and hands on to the run that resumes it."""

import dataclasses


@dataclasses.dataclass
class Leftovers:
    """One object serves a run and all that go on from it."""
