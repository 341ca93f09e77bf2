"""The passes of a loop as the workers' side reads them, and what a resumed run needs of them.

An input with sources (`_calls.sources`) cannot be read a second time. So its passes are kept as they are
read, with the iterator that has the rest, and the run that resumes it plays the same tape from its start.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from nbgpu._calls.sources import Sources
from nbgpu._loops.replay.bars import Bars
from nbgpu._transfer.pickling.pickler import is_plain
from nbgpu._util.signals import interrupt_deferred

Targets = dict[str, Any]


class Dropped(Targets):
    """Stands for the targets of a finished pass, of which only the `key` has been kept."""

    def __init__(self, targets: Targets, key: object) -> None:
        super().__init__({name: value if is_plain(value) else ... for name, value in targets.items()})
        self.key = key


class Tape(Iterator[Targets]):
    """Gives the targets of each pass, and tells the `bars` where it begins.

    Args:
        passes: The passes that are yet to be read.
        sources: Those of the input. If there is none, nothing is kept.
        bars: Those around the items.
        depth: How many nested loops the passes are of.
        latest: As in `Grid`.
        is_live: As in `Input`.
    """

    def __init__(
        self,
        passes: Iterator[Targets],
        sources: Sources,
        bars: Bars,
        depth: int,
        latest: Targets,
        *,
        is_live: bool,
    ) -> None:
        self.sources, self.bars, self.depth, self.latest, self.is_live = sources, bars, depth, latest, is_live
        self.kept: list[Targets] = []
        self.length: int | None = None  # if it is known
        self.loss = ""  # why the tape lacks passes that the sources have given, if it does
        self.before_plain_run: Callable[[], None] | None = None
        self._passes, self._position = passes, 0
        self._is_keeping = bool(sources.all)

    def __next__(self) -> Targets:
        if self._position == len(self.kept):
            if not self._is_keeping:
                targets = next(self._passes)
                self.bars.note_pass()
                return targets
            # The user's code may take any time, and the stop button must reach it.
            with contextlib.nullcontext() if self.is_live else interrupt_deferred():
                self._read()
        self._position += 1
        return self.kept[self._position - 1]

    def has_dropped(self, start: int = 0) -> bool:
        """Whether it lacks the item of a pass from this one on."""
        return any(type(each) is Dropped for each in self.kept[start:])

    def first(self) -> Targets:
        """The targets of the first pass that still has them, to describe their kinds."""
        return next((each for each in self.kept if type(each) is not Dropped), self.kept[0])

    def drop(self, index: int, key: object) -> None:
        """Let go of a finished pass's item, unless that is only some numbers or texts."""
        if index < len(self.kept) and not all(map(is_plain, self.kept[index].values())):
            self.kept[index] = Dropped(self.kept[index], key)

    def rewind(self) -> None:
        self._position = 0

    def go_on_plainly(self) -> None:
        """Keep no more passes, as a loop that runs in the notebook cannot be resumed."""
        if self.before_plain_run is not None:
            self.before_plain_run()
        self.kept, self._position = self.kept[self._position :], 0
        self._is_keeping = self.bars.keeps_log = False

    def close(self, *, has_ended: bool) -> None:
        """Note where the run has left the sources, and let go of all that no resumed run will need."""
        self.sources.close()
        self.before_plain_run = None
        if has_ended or not self._is_keeping:
            self._passes = iter(())
        if not self._is_keeping:
            self.latest = {}

    def _read(self) -> None:
        loss, self.loss = self.loss, "it raised or was stopped as it made one"
        targets = next(self._passes, None)
        if targets is not None:
            self.kept.append(targets)
            self.bars.note_pass()
        self.loss = loss
        if targets is None:
            raise StopIteration
