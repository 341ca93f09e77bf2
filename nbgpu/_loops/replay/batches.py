"""Has the workers read the data sets of a loop's loaders, for as long as that gives the plain loop's batches.

    for x, y in tqdm(loader):
        correct += (model(x).argmax(1) == y).sum()

1. `epochs.py` has the loader give a placeholder for each batch, with its indices. The sampler still runs in
   the notebook, and so draws what it does in the plain loop.
2. `divide.reading` makes `x, y = <the batch>` the first line of the work. The data set becomes a variable of
   that work: it is sent once, and what reading does to it is observed like any change.
3. A worker reads the batch in `record.batches`, and refuses the pass if that raises or draws random numbers.

After such a refusal, or any conflict that the data set may have caused, `mapped_loop.py` *hands back* the
reading: from that pass on the notebook reads the batches, and the loop is divided as it was written. All
earlier batches were read without an effect, so the data set and the generators are as the plain loop has
them at that point.
"""

import ast
import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Set
from time import monotonic
from typing import Any

from nbgpu._calls.results import ResultList
from nbgpu._capture import unseen_files
from nbgpu._capture.graph import Graph
from nbgpu._capture.work import Work
from nbgpu._code.body import ITEM
from nbgpu._devices.placement import usable_cores
from nbgpu._loops.conflicts import Conflict, Remedy
from nbgpu._loops.divide import syntax
from nbgpu._loops.divide.cell import LoopCell
from nbgpu._loops.divide.division import Division
from nbgpu._loops.divide.reading import ReadingLoop, reads_in_workers
from nbgpu._loops.divide.variables import Describe, Variable, VariableKind
from nbgpu._loops.placeholders import READERS, Placeholder, placeholders_in, with_batches
from nbgpu._loops.replay.data_sets import DataSetSize
from nbgpu._loops.replay.epochs import Epoch
from nbgpu._loops.replay.shadow import Shadow
from nbgpu._loops.replay.tape import Targets
from nbgpu._objects.loaders import loading_of

Divide = Callable[..., Division]
"""Divides a loop, given what conflicts have shown, as in `Division`. It may raise a `Conflict`."""

_BATCH = Variable(VariableKind.OBJECT, is_data=True)
_UNCHANGING = (VariableKind.PLAIN, VariableKind.IMPORT, VariableKind.FUNCTION, None)
_SAMPLE_SECONDS = 0.5e-3  # what a sample is taken to cost, where someone has given its loader processes
_PATIENCE = 3.0  # seconds for a pool to grow, once its first pass has finished


class HandBack(Conflict):
    """The notebook is to read the batches. Nobody is told of that."""

    def __init__(self, names: Collection[str] = ()) -> None:
        super().__init__("the notebook is to read the batches", names, Remedy.ADAPT)


def defer(epochs: Sequence[Epoch]) -> None:
    """Have the epochs give placeholders.

    Where a sampler may draw after a batch that is read in this process, their order decides what both get.
    Such a first batch is read at once, which also shows whether reading draws.
    """
    for position, epoch in enumerate(epochs):
        is_order_open = len(epochs) > 1 or not epoch.loading.has_known_sampler
        epoch.position, epoch.defers = position, True
        epoch.tries_first = is_order_open and not epoch.loading.processes


def read_here(epochs: Sequence[Epoch], item: object) -> Any:
    """Undo `defer`, before the loop has begun. Gives its first item with the batches."""
    for each in placeholders_in(item):
        epochs[each.loader].take_back([each], 0)
    return with_batches(item, lambda each: next(epochs[each.loader]))


class DeferredBatches:
    """The batches of one loop, which the workers are to read.

    Args:
        cell: The cell that it stands in.
        loop: The loop.
        epochs: Those of its loaders, which defer.
        item: Its first item.
        namespace: The notebook's variables. They have `READERS` until `close`.
    """

    written: Division  # of the loop as it was written
    divide_written: Divide

    def __init__(
        self, cell: LoopCell, loop: ast.For, epochs: Sequence[Epoch], item: object, namespace: dict[str, Any]
    ) -> None:
        self.rewritten = ReadingLoop(loop, item)
        self.until: int | None = None  # the first pass whose batches the notebook reads, once that is known
        self.is_live = not all(each.loading.has_known_sampler for each in epochs)  # as in `Input`
        self.names = frozenset(syntax.names_bound(*self.rewritten.hidden.values()))  # that get the batches
        self._epochs, self._first, self._namespace = epochs, placeholders_in(item), namespace
        self._readers = namespace[READERS] = [each.reader for each in epochs]
        self._unpackers = {name: cell.unpacker(each) for name, each in self.rewritten.hidden.items()}
        self._processes = sum(each.loading.processes for each in epochs)
        self._cores_otherwise = min(max(self._processes, 2), usable_cores())  # if the notebook reads
        self._held: Set[int] = frozenset()  # the ids of objects that are known to be part of a data set
        self._apart: Set[str] = frozenset()  # the loop's variables that are not known to share any with one
        self._first_finished: float | None = None

    # Before the loop.

    def describing(self, describe: Describe) -> Describe:
        """For the loop as it was written. Its batches have not been read, and are taken for data."""
        return lambda name: _BATCH if name in self.names else describe(name)

    def divider(self, divide_written: Divide, divide_rewritten: Divide, shadow: Shadow) -> Divide:
        """Gives what divides the rewritten loop, and raises unless that is as good as the written one."""

        def divide(*lessons: Set[str]) -> Division:
            written = divide_written(*lessons)
            if not written.has_work or shadow.changed_by(written):
                raise HandBack
            division = divide_rewritten(*lessons)
            if not reads_in_workers(division) or division.work_at_home() > written.work_at_home():
                raise HandBack
            self._check_sharing(written, division, shadow)
            if not lessons:
                self.written = written
            return division

        self.divide_written, self._reach, shadow.batch_names = divide_written, shadow.reach, self.names
        return divide

    def _check_sharing(self, written: Division, rewritten: Division, shadow: Shadow) -> None:
        """Raise if the text shows that a data set would not be read as in the plain loop."""
        survey, roles, readers = written.survey, written.roles, rewritten.survey.variable(READERS)
        assert readers is not None
        is_telling = any(not readers.words.isdisjoint(each.loading.telling_words) for each in self._epochs)
        is_telling |= not (unseen_files.CALLS | unseen_files.PACKAGES).isdisjoint(
            {*readers.words, *readers.reads}
        )
        is_lasting = any(survey.kind(name) is VariableKind.LASTING for name in readers.reads)
        if is_telling or is_lasting or not readers.reads.isdisjoint({*survey.bound, *roles.kept}):
            raise HandBack
        # A loader's processes keep the data set as it was when they began, whatever a step does to it later.
        calling = (each.template for each in written.operands.values() if survey.calls(each.template))
        for name in shadow.reach.among(survey.reads(*calling) - roles.outlets) if self._processes else ():
            if survey.kind(name) not in _UNCHANGING and loading_of(self._namespace.get(name)) is None:
                raise HandBack
        own = {*survey.reads(*survey.body), *survey.stored_by_functions(*survey.body), *survey.bound}
        own -= {*shadow.reach.among(own), *shadow.reach.changes, *readers.stores}
        self._apart = {name for name in own if survey.kind(name) is not VariableKind.IMPORT}

    def check_gain(self, passes: int | None, *, is_decided: bool) -> None:
        """Raise if reading has drawn, or the data sets cost more than they save and that is not decided."""
        size = DataSetSize(self._readers)
        self._held, passes = size.ids, passes or 1
        if not size.is_small(passes):
            seconds = sum(map(self._seconds_for, self._first))
            if not (is_decided or size.is_worth(passes, seconds)):
                raise HandBack
        if any(each.first_draw == 0 for each in self._epochs):
            raise HandBack

    def _seconds_for(self, first: Placeholder) -> float:
        """How long a batch takes. A data set that is meant for other processes is never read in this one."""
        epoch = self._epochs[first.loader]
        if epoch.loading.processes:
            return (len(first.indices) if type(first.indices) is list else 1) * _SAMPLE_SECONDS
        if epoch.seconds is None:
            epoch.try_first(first)
        return epoch.seconds or 0.0

    # While it runs.

    def conflict_at(self, index: int, *, has_finished_one: bool, workers: int) -> Conflict | None:
        """The conflict of a pass that has just been read, if the notebook is to read from there on.

        That is also where the pool stays so small that this would use at least twice as many cores.
        """
        if has_finished_one and self._first_finished is None:
            self._first_finished = monotonic()
        has_waited = self._first_finished is not None and monotonic() > self._first_finished + _PATIENCE
        firsts = [self.until, *(each.first_draw for each in self._epochs)]
        is_due = any(each is not None and index >= each for each in firsts)
        return HandBack() if is_due or (has_waited and 2 * workers <= self._cores_otherwise) else None

    def may_concern(self, names: Collection[str], objects: Mapping[str, list[object]]) -> bool:
        """Whether any of these variables, or of these objects in them, may be part of a data set."""
        found = (each for changed in objects.values() for each in changed)
        is_held = any(id(each) in self._held or self._reach.reads_container(each) for each in found)
        return is_held or not self._apart >= set(names)

    def hand_back(self, first: int, waiting: list[Targets], later: Iterator[Targets]) -> Iterator[Targets]:
        """Gives the targets of the passes from `first` on as the loop was written, each read when it is due.

        Those that are `waiting` have placeholders, and the `later` ones have not been read.
        """
        self.until, self._first = first, []
        del self._namespace[READERS]
        given = [each for targets in waiting for each in placeholders_in(tuple(targets.values()))]
        dropped = [
            epoch
            for epoch in self._epochs
            if epoch.take_back([each for each in given if each.loader == epoch.position], first)
        ]

        def read(placeholder: Placeholder) -> object:
            return next(self._epochs[placeholder.loader])

        def passes() -> Iterator[Targets]:
            with contextlib.suppress(StopIteration):  # From a data set, it ends the plain loop too.
                for targets in waiting:
                    yield self._unpacked(targets, read)
                for epoch in dropped:
                    next(epoch)
                while True:
                    yield self._unpacked(next(later), read)

        return passes()

    # After it.

    def bind_latest(self, spared: Set[str]) -> None:
        """Give the targets the batches of the latest pass, but for those in `spared`.

        Only a loop's last pass sends them, and an error or a stop has come before that.
        """
        hidden = {name: self._namespace[name] for name in self._unpackers if name in self._namespace}
        if hidden and self.names - spared:
            with contextlib.suppress(Exception):
                targets = self._unpacked(hidden, lambda each: self._epochs[each.loader].read_again(each))
                self._namespace.update({name: targets[name] for name in targets.keys() - spared})

    def amend(self, results: ResultList) -> None:
        """Label the passes by the loop's own targets, and let the debugger run a failed one again."""
        hidden = self.rewritten.hidden
        names = {name: sorted(syntax.names_bound(target)) for name, target in hidden.items()}
        for index, label in enumerate(results._labels or ()):
            if results._labels and not hidden.keys().isdisjoint(label):
                results._labels[index] = {new: label[old] for old in label for new in names.get(old, [old])}
        if results._errors and results._origin is not None:
            work = results._origin.work
            with_readers = _WorkWithReaders(work.namespace, work.runner, work.body, readers=self._readers)
            results._origin = results._origin._replace(work=with_readers)

    def close(self) -> None:
        """Leave no hidden name behind, and no process of a loader."""
        for name in (READERS, *self._unpackers):
            self._namespace.pop(name, None)
        for epoch in self._epochs:
            epoch.close()
        self._epochs, self._first, self._readers = (), [], []

    def _unpacked(self, targets: Targets, read: Callable[[Placeholder], object]) -> Targets:
        values: Targets = {}
        for name, value in targets.items():
            if name in self._unpackers:
                values[ITEM] = with_batches(value, read)
                exec(self._unpackers[name], self._namespace, values)
                del values[ITEM]
            else:
                values[name] = value
        return values


@dataclasses.dataclass(frozen=True)
class _WorkWithReaders(Work):
    """The work of a loop that has ended, and so has taken `READERS` out of the namespace."""

    readers: Sequence[object] = ()

    def capture(self, *arguments: Any, **options: Any) -> Graph:
        self.namespace[READERS] = self.readers
        try:
            return super().capture(*arguments, **options)
        finally:
            del self.namespace[READERS]
