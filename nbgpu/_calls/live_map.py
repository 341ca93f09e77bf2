"""A map over a live input: one whose items the user's code makes, as a generator or a DataLoader does."""

import contextlib
import sys
from collections import defaultdict
from time import monotonic
from typing import Any

from nbgpu._calls import background
from nbgpu._calls.call import REFRESH, Request
from nbgpu._calls.feed import Feed, Reader
from nbgpu._calls.inputs import Input
from nbgpu._calls.item_states import YieldedItems
from nbgpu._calls.results import NOT_RUN, ResultList
from nbgpu._calls.sinks import ListSink
from nbgpu._capture.graph import Graph
from nbgpu._capture.guard import Guard
from nbgpu._engine.engine import Engine
from nbgpu._environment import seeds
from nbgpu._objects import traits
from nbgpu._objects.leniency import Leniency
from nbgpu._transfer.memory.regions import Region
from nbgpu._util.errors import Error

_READING_ON = 2.0  # seconds for which the input is read after an item has failed


class _ListFeed(Feed, ListSink):
    """Fills the results in the engine's thread, so that they have their values while the input blocks."""

    most_light = 1024


class LiveMap:
    """Reads the input in the caller's thread, as a `for` loop would, while the call runs."""

    def __init__(self, engine: Engine, request: Request, items: Input, results: ResultList) -> None:
        self._feed, self._results = _ListFeed(results), results
        self._packer = packer = self._feed.open(engine, request)
        self.call = self._feed.call
        self._yielded = results._yielded = YieldedItems(items, packer.is_as_sent)
        self._reader = Reader(self._feed, items, packer, self._note)
        lent = _lent_arrays(packer.graph, self.call.lent)
        self._has_lent, self._lent = bool(lent), Guard[str]()
        self._lent.watch(lent)
        self._began = 0.0  # when the latest run of reading began
        self._spoilt: list[int] = []  # the items that may have seen the input's change to lent memory

    def run(self) -> None:
        """Run the call to its end."""
        call, results, packer = self.call, self._results, self._packer
        unfollowed = Guard[int](Leniency)
        unfollowed.watch(packer.follow_variables())
        try:
            with background.showing(call):
                call.attend(self._advance, first=call.submit)
                for entry in () if call.stopped_as else unfollowed.changed(thorough=True):
                    call.warnings.setdefault(_unseen_change(packer.graph.labels[entry]))
                if call.failures and not call.stopped_as and self._feed.has_more:
                    call.attend(call.wait, first=self._read_the_rest)
        finally:
            self._feed.discard_all()
            self._yielded.settle()
            self._yielded.changed = packer.resent
            for index in self._spoilt:
                results._put(index, NOT_RUN, None, None)
            if call.options["seed"] is None:
                seeds.draw()  # the draw that `peek` has left out
        if self._feed.error is not None and call.exception() is None:
            call.error = self._feed.error

    def _advance(self, seconds: float) -> bool:
        """Read on, or else wait for items to end. Say whether the call has ended."""
        self._feed.discard_all(0 if self._room() else seconds)
        if room := self._room():
            self._read(room)
        return self.call.has_ended

    def _room(self) -> int:
        is_failing = self.call.failures and not self.call.options["keep_going"]
        return 0 if is_failing else self._feed.room()

    def _read(self, room: int) -> None:
        """Read some items. Raise if the input has changed GPU memory that the workers read in place."""
        call, feed, has_lent = self.call, self._feed, self._has_lent
        running = list(call.payloads or ()) if has_lent else []
        first, self._began = feed.added, monotonic()
        with self._yielded.reading(self._results.__len__):
            self._reader.read(room if feed.is_light or not has_lent else 1, self._is_time_to_look)
        if not feed.has_more:
            self._yielded.end(is_whole=feed.error is None)
            call.total = feed.added if feed.error is None else call.total
        if changed := self._lent.changed(thorough=True):
            self._spoilt = [*running, *range(first, len(self._results))]
            self._yielded.end(is_whole=False)
            raise _changed_under_workers(changed[0])

    def _is_time_to_look(self) -> bool:
        """Whether to leave a long run of reading, so that a slow input is not left unchecked."""
        return monotonic() > self._began + REFRESH

    def _note(self, index: int, item: Any) -> None:
        """Give an item its slot, and remember it as it is."""
        self._yielded.add(item)
        self._results._grow()
        if self.call.total is not None and index >= self.call.total:  # Its `len()` was only a guess.
            self.call.total = None

    def _read_the_rest(self) -> None:
        """After a failure the items get slots all the same, unless the error would wait long for that."""
        with contextlib.suppress(Exception):  # The item's error came first. `.retry()` tells of this one.
            self._yielded.read_the_rest(self._results._grow, self._packer.look_again, seconds=_READING_ON)
            if self._yielded.unread is None:
                self.call.total = len(self._results)


def _lent_arrays(graph: Graph, lent: list[object]) -> dict[str, list[object]]:
    """By variable, the GPU arrays whose memory the workers read in place."""
    addresses = {view.address for each in lent if isinstance(each, Region) for view in each.views}
    tensor = getattr(sys.modules.get("torch"), "Tensor", ())
    arrays = defaultdict(list)
    obj: Any
    for entry, obj in graph.index.objects() if addresses else ():
        if issubclass(type(obj), tensor) and str(obj.layout) == "torch.strided" and not obj.is_nested:
            if obj.data_ptr() in addresses:  # Only its memory is lent: a new `grad`, say, does no harm.
                arrays[graph.labels[entry]].append(obj.detach())
        elif (address_of := traits.GPU_ARRAYS.get(type(obj))) and address_of(obj) in addresses:
            arrays[graph.labels[entry]].append(obj)
    return arrays


def _unseen_change(name: str) -> str:
    return (
        f"The input changed `{name}` while it made the items, but they saw it as it "
        "was when the call began. Yield what changes as part of the item."
    )


def _changed_under_workers(name: str) -> Error:
    return Error(
        f"The input changed `{name}` while it made the items, but the workers read that GPU memory in place, "
        f"so the call has stopped. Let the input change a copy, such as `{name}.clone()`, or yield the "
        "changed value as part of the item. With nbgpu.imap, the workers have a snapshot."
    )
