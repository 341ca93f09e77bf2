"""What the rounds of one loop share."""

import collections
import dataclasses
from collections.abc import Callable, Collection, Mapping, Set
from typing import Any

from nbgpu._calls.options import Options
from nbgpu._calls.results import ResultList
from nbgpu._calls.worker_pool import WorkerPool
from nbgpu._loops.records import Place
from nbgpu._loops.replay.loop_files import LoopFiles
from nbgpu._loops.replay.output import LoopOutput
from nbgpu._loops.replay.progress import LoopProgress
from nbgpu._loops.replay.reading import Pass, PassReader
from nbgpu._loops.replay.remarks import Remarks
from nbgpu._loops.replay.saving import RecordFolder


@dataclasses.dataclass
class LoopState:
    """What all rounds of one loop have in common. `results` gets a slot for each pass."""

    pool: WorkerPool
    namespace: dict[str, Any]
    options: Options
    results: ResultList
    reader: PassReader
    progress: LoopProgress
    remarks: Remarks
    length: int | None
    why_strict: str  # what rules out a plain run, if anything
    before_change: Callable[[Pass, Collection[str], Mapping[str, list[object]]], None]  # as in `MappedLoop`
    files: LoopFiles
    output: LoopOutput
    read_after_error: Set[str] | None  # the names that the cell may read then, if it can go on at all
    first_pass_alone: bool = False  # the input may read what a pass changes, so none is read ahead of it
    folder: RecordFolder | None = None
    changes: collections.Counter[Place] = dataclasses.field(default_factory=collections.Counter)
    streams: dict[str, Any] = dataclasses.field(default_factory=dict)  # as in `Replayer`
    unfinished: list[Callable[[], None]] = dataclasses.field(
        default_factory=list
    )  # what waits for stopped passes

    @property
    def needs_workers(self) -> bool:
        """Whether it could not run in the notebook, even if that were allowed."""
        return self.why_strict not in ("", "--strict")
