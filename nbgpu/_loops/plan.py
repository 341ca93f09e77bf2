"""What a worker is told about a divided loop, beside its code."""

import enum
import os
from typing import Any, NamedTuple

PASS = "<pass>"  # the worker's global through which that code records


class Reach(enum.IntEnum):
    """What a step may look into, and so must find in the notebook as it is in the worker."""

    OPERANDS = 0
    SENT = 1  # also what the pass has sent before
    ALL = 2  # also the item, and the notebook's models


class StepPlan(NamedTuple):
    """What a worker records when it comes to a step, which is a statement that the notebook will run."""

    names: tuple[str, ...]  # the pass's own variables that the step reads
    watched: tuple[str, ...]  # the notebook's variables that both the step and the work read
    reach: Reach
    is_exposed: bool  # work may follow it, and read or change what it was sent
    has_settings: bool  # it stands in a `with`, which may have changed torch's settings
    may_draw: bool = False  # it calls code that may use the global random generators, or ends the loop
    is_marked: bool = False  # it may print, use a file or end the pass, before work that may do so too
    may_end: bool = False  # it has a `break` or a `raise`
    may_print: bool = False  # or log
    tells_of_error: bool = False  # it stands in an `except` that raises, so a pass that fails may end with it
    has_surroundings: bool = False  # it may depend on what else that `with` has changed


class FilePlan(NamedTuple):
    """Where a loop keeps what it knows of its files."""

    journal: str  # the folder
    shelves: str | None  # for the files of finished passes, where those are to outlast a kill
    may_break: bool

    def failure_path(self, index: int) -> str:
        """The file for the `FileReport` of a pass that has failed."""
        return os.path.join(self.journal, f"failed-{index}")


class LoopPlan(NamedTuple):
    """What a worker needs to run a pass of a loop, and to record it for the notebook."""

    shape: str  # equal for loops with the same bookkeeping, whose records fit each other
    steps: tuple[StepPlan, ...]
    inputs: tuple[str, ...]  # an item holds the values of these targets, and then of the counters
    counters: tuple[str, ...]  # induction variables, as in `n += 1`, which the notebook advances ahead
    results: frozenset[str]  # the names that the work binds, whose last values come home
    always_bound: frozenset[str]  # by every pass, so that only the last need send them
    deleted: frozenset[str]  # the pass's own names that it may delete
    withheld: frozenset[str]  # the names whose values in the notebook no worker gets
    echoed: frozenset[str]  # bound by a statement that runs both in the worker and in the notebook
    copied: frozenset[str]  # by `--copy`
    read_by_functions: frozenset[str] = frozenset()  # own names that a function may read when a step calls it
    assigned_globals: frozenset[str] = frozenset()  # the notebook's names that the work's functions may bind
    traced: frozenset[tuple[Any, ...]] = frozenset()  # the paths of objects that earlier passes assigned to
    since: int = 0  # the workers have the notebook's variables as they were before the pass with this index
    files: FilePlan | None = None
    log_files: dict[str, frozenset[str]] = {}  # those of the notebook's log handlers, by logger
    is_caught: bool = False  # the cell may go on after a pass's error, and must find that pass's names
    records_failures: bool = False  # a pass that raises may give a record of what it has done until then
