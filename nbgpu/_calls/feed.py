"""The feed: the one way to add items to a call that is already running, and to get their outcomes.

    caller's thread                               engine's thread
    room(), add(index, payload), send()    --->   hands the items to workers
    take()                                 <---   deliver(), fail(), take_question()
    close()                                --->   ends the call once its items have ended

Items are added only a little ahead of the work, and an item's payload is dropped as soon as it has ended,
so memory stays bounded however long the input is. A consumer decides what the items are and what becomes
of their outcomes. It extends `Feed` for whatever must be done at once, in the engine's thread.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from nbgpu._calls.call import REFRESH, CallHandle, Request
from nbgpu._calls.inputs import Input
from nbgpu._calls.prepare import ResultSink, prepare_growing
from nbgpu._calls.results import ResultList
from nbgpu._capture.late_items import LatePacker
from nbgpu._capture.work import copied_state
from nbgpu._engine.call import Call, Failure, Success
from nbgpu._engine.engine import Engine
from nbgpu._protocol.messages import Question
from nbgpu._transfer.memory.payload import Payload
from nbgpu._transfer.pickling.pickler import is_plain

AHEAD_PER_WORKER = 2  # one item that it runs, and one that waits for it
_QUICK = 0.002  # seconds


class Delivery(NamedTuple):
    """The values that one worker has reported together."""

    worker: int
    successes: Sequence[Success]


class Asked(NamedTuple):
    """A worker's question. The worker waits until `reply` is called."""

    question: Question
    reply: Callable[[object], None]


class Void(NamedTuple):
    """An item's attempt does not count. It runs again after `Engine.run_again`."""

    position: int


Event = Delivery | Failure | Asked | Void


def room_ahead(workers: int, held: int, most_light: int = 0) -> int:
    """How many items to add, when `held` have been added and are not yet out of the way.

    Light items would spend their time waiting for messages, so for them `most_light` is the limit. They are
    added only once a quarter of that is free, which lets the engine make batches of them.
    """
    room = max(AHEAD_PER_WORKER * workers, most_light) - held
    return room if room > most_light // 4 else 0


class Feed(ResultSink):
    """The sink of a growing call. It takes items from the caller, and queues what happens to them."""

    most_light = 0  # how far it goes ahead of the work while the items are light
    is_light = False  # the latest items were quick and small
    call: CallHandle

    def __init__(self, results: ResultList | None = None) -> None:
        super().__init__(results)
        self.added = 0
        self.ended = 0  # the items whose outcomes the caller has taken
        self.has_more = True
        self.error: BaseException | None = None  # with which the input ended
        self._unsent: deque[int] = deque()
        self._is_posted = False  # the engine has a message that it has not yet acted on
        self._events: SimpleQueue[Event | None] = SimpleQueue()  # None wakes the caller at the end
        self._takes_questions = False
        self._lock = threading.Lock()

    # In the caller's thread.

    def open(self, engine: Engine, request: Request) -> LatePacker:
        """Prepare `call`, and give what packs its items. That keeps the captured variables alive."""
        self.call, packer = prepare_growing(engine, request, self)
        return packer

    def room(self, waiting: int = 0) -> int:
        """How many items to add now. `waiting` outcomes have been taken, but still count as in the way."""
        if not self.has_more or self.call.has_ended:
            return 0
        held = self.added - self.ended + waiting
        workers = self.call.engine.workers
        return room_ahead(max(workers.size, workers.wanted), held, self.most_light if self.is_light else 0)

    def add(self, index: int, payload: object) -> None:
        """Add an item, which can start after the next `send` or `close`."""
        payloads = self.call.payloads
        if payloads is not None:
            payloads[index] = payload
        self.added += 1
        self._unsent.append(index)

    def send(self) -> None:
        """Tell the engine of the items that have been added. This is cheap enough to do for each."""
        if self._unsent and self.has_more and not self._is_posted:
            self._is_posted = True
            self.call.engine.extend(self.call, self._take_unsent(), growing=True)

    def close(self, error: BaseException | None = None) -> None:
        """Add no more. `error` is what the input has raised: as in a loop, the items before it count."""
        self.has_more = False
        if error is not None:
            self.error = error
        self.call.engine.extend(self.call, self._take_unsent(), growing=False)

    def take(self, seconds: float) -> Event | None:
        """The next event, if one comes within that time."""
        try:
            event = self._events.get(block=seconds > 0 and not self.call.has_ended, timeout=seconds)
        except Empty:
            return None
        if event is None:
            self.call.wait(REFRESH)  # The sink learns of the end just before the call counts as ended.
        elif isinstance(event, Delivery):
            self.ended += len(event.successes)
        elif isinstance(event, Failure):
            self.ended += 1
        return event

    def take_all(self, seconds: float = 0) -> Iterator[Event]:
        """The events so far. If there is none, it waits that long for one."""
        while seconds or not self._events.empty():
            event, seconds = self.take(seconds), 0
            if event is not None:
                yield event

    def discard_all(self, seconds: float = 0) -> None:
        """Like `take_all`, for a consumer that needs no more than the count."""
        for _ in self.take_all(seconds):
            pass

    @property
    def has_events(self) -> bool:
        return not self._events.empty()

    @property
    def is_over(self) -> bool:
        """Whether the call has ended, and all its events have been taken."""
        return self.call.has_ended and self._events.empty()

    def allow_questions(self, allowed: bool) -> None:
        """Say whether the caller answers questions. After a no, none is added to the events."""
        with self._lock:
            self._takes_questions = allowed

    # In the engine's thread.

    def _take_unsent(self) -> Iterator[int]:
        """The indices, read only when the engine gets to them: one message serves for all until then."""
        self._is_posted = False
        for _ in range(len(self._unsent)):
            yield self._unsent.popleft()

    def was_light(self, payload: Any, seconds: float, value: Any) -> bool:
        """Whether many items like this one may be under way. A consumer that queues values weighs them."""
        return seconds < _QUICK and (type(payload) is not Payload or payload.is_small)

    def deliver(self, call: Call, worker: int, successes: Sequence[Success]) -> None:
        super().deliver(call, worker, successes)
        light = [self.was_light(call.payloads.pop(i), seconds, value) for i, seconds, value in successes]
        self.is_light = all(light)
        self._events.put(Delivery(worker, successes))

    def fail(self, call: Call, failure: Failure) -> None:
        super().fail(call, failure)
        del call.payloads[failure.position]
        self._events.put(failure)

    def take_question(self, question: Question, reply: Callable[[object], None]) -> bool:
        with self._lock:
            if self._takes_questions:
                self._events.put(Asked(question, reply))
            return self._takes_questions

    def conclude(self, call: Call) -> None:
        super().conclude(call)
        self._events.put(None)


class Reader:
    """Reads an input into a feed. Each item is packed as it is when yielded.

    `note` sees the item first, with its index, in the thread that reads.
    """

    def __init__(
        self, feed: Feed, items: Input, packer: LatePacker, note: Callable[[int, Any], None]
    ) -> None:
        self._feed, self._note = feed, note
        self._source: tuple[Input, LatePacker] | None = items, packer

    def read(self, count: int, pause: Callable[[], bool] = lambda: False) -> None:
        """Read up to `count` items and have them run. A slow input is left early if `pause` says so."""
        feed = self._feed
        for index in range(feed.added, feed.added + count):
            source = self._source  # Another thread may close the reader.
            if source is None:
                return
            items, packer = source
            try:
                item = next(items)
                packer.look_again()
                self._note(index, item)
                feed.add(index, packer.payload(index, item))
            except Exception as error:
                return self.close(None if isinstance(error, StopIteration) else error)
            for description, name in packer.shared_state.items():
                feed.call.warnings.setdefault(copied_state(name, description))
            # The next step may take any time, and a worker must not be idle while its item waits here.
            if items.is_live or not is_plain(item):
                feed.send()
                if pause():
                    return
        feed.send()

    def close(self, error: BaseException | None = None) -> None:
        """Close the feed, and let go of the input and the captured variables."""
        self._source = None
        self._feed.close(error)
