"""Whatever happens, in whatever order: no item ends twice, none is lost, and every call ends."""

from collections import Counter
from dataclasses import dataclass, field

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from nbgpu._engine.scheduler import Drop, End, Fail, Policy, Run, Scheduler, Stop

WORKERS = range(3)
workers = st.sampled_from(WORKERS)
picks = st.integers(0, 50)


@dataclass
class Call:
    policy: Policy
    size: int
    is_growing: bool
    is_stopped: bool = False
    has_ended: bool = False
    endings: dict = field(default_factory=dict)
    cancelled: set = field(default_factory=set)
    failures: Counter = field(default_factory=Counter)

    def end_item(self, index, how):
        assert index not in self.endings and not self.has_ended
        self.endings[index] = how


class Pool(RuleBasedStateMachine):
    """Plays the engine and its workers, and keeps books of its own."""

    def __init__(self):
        super().__init__()
        self.scheduler = Scheduler()
        self.calls = []
        self.free = set()
        self.batches = {}  # by worker: a call's number, and the items without an outcome
        for worker in WORKERS:
            self.arrive(worker)

    def busy(self, pick, *, holding=True):
        """A worker with a batch, its call and its items, or None."""
        found = [worker for worker, (_, held) in sorted(self.batches.items()) if held or not holding]
        if found:
            number, held = self.batches[worker := found[pick % len(found)]]
            return worker, self.calls[number], held

    @rule(size=st.integers(0, 40), retries=st.integers(0, 2), flags=st.tuples(*[st.booleans()] * 3))
    def open(self, size, retries, flags):
        keep_going, batched, growing = flags
        self.start(Call(Policy(retries, keep_going, batched), size, growing))

    @rule(pins=st.lists(workers, min_size=1, unique=True))
    def open_pinned(self, pins):
        self.start(Call(Policy(0, True, False, dict(enumerate(pins))), len(pins), False))

    def start(self, call):
        self.calls.append(call)
        self.scheduler.open(len(self.calls) - 1, range(call.size), call.policy, growing=call.is_growing)

    @precondition(lambda self: self.calls)
    @rule(pick=picks, more=st.integers(0, 20), growing=st.booleans())
    def extend(self, pick, more, growing):
        call = self.calls[number := pick % len(self.calls)]
        if call.is_growing:
            self.scheduler.extend(number, range(call.size, call.size + more), growing=growing)
            call.size, call.is_growing = call.size + more, growing

    @precondition(lambda self: self.calls)
    @rule(pick=picks, interrupt=st.booleans())
    def stop(self, pick, interrupt):
        self.calls[pick % len(self.calls)].is_stopped = True
        self.scheduler.stop(pick % len(self.calls), interrupt=interrupt)

    @precondition(lambda self: self.calls)
    @rule(pick=picks, index=st.integers(0, 5))
    def cancel(self, pick, index):
        call = self.calls[number := pick % len(self.calls)]
        if index < call.size and not call.has_ended:
            call.cancelled.add(index)
            self.scheduler.cancel(number, index)

    @rule(worker=workers)
    def arrive(self, worker):
        self.scheduler.ready(worker)
        self.free |= {worker} - self.batches.keys()

    @rule(worker=workers)
    def leave(self, worker):
        self.scheduler.withdraw(worker)
        self.free.discard(worker)

    @rule(pick=picks, count=st.integers(1, 20), seconds=st.sampled_from([0.0, 1e-4, 3.0]), over=st.booleans())
    def succeed(self, pick, count, seconds, over):
        if found := self.busy(pick):
            worker, call, held = found
            done, held[:count] = held[:count], []
            self.scheduler.succeeded(worker, done, seconds)
            for index in done:
                call.end_item(index, "done")
            if over:
                self.end_batch(worker)
                self.arrive(worker)

    @rule(pick=picks)
    def fail(self, pick):
        if found := self.busy(pick):
            self.fail_item(*found, found[2][0])

    def fail_item(self, worker, call, held, index):
        if index in call.cancelled:  # The engine takes its failure for an interrupt.
            return
        held.remove(index)
        call.failures[index] += 1
        assert call.failures[index] <= call.policy.retries + 1
        self.scheduler.failed(worker, index)
        call.is_stopped |= call.failures[index] > call.policy.retries and not call.policy.keep_going

    @rule(pick=picks, kept=st.integers(0, 2))
    def hand_back(self, pick, kept):
        if found := self.busy(pick):
            worker, _, held = found
            returned, held[kept:] = held[kept:], []
            self.scheduler.handed_back(worker, returned)

    @rule(pick=picks, in_an_item=st.booleans())
    def die(self, pick, in_an_item):
        if found := self.busy(pick, holding=False):
            worker, _, held = found
            running = held[0] if held and in_an_item else None
            culprit = self.scheduler.culprit(worker, running)
            assert running in (None, culprit)
            if culprit is not None:
                self.fail_item(*found, culprit)
            self.end_batch(worker)

    def end_batch(self, worker):
        del self.batches[worker]
        self.scheduler.finished(worker)

    @invariant()
    def obey(self):
        for instruction in self.scheduler.instructions():
            match instruction:
                case Run(worker, number, indices):
                    self.run(worker, number, indices)
                case Fail(number, index):
                    call = self.calls[number]
                    assert call.failures[index] > (0 if call.is_stopped else call.policy.retries)
                    call.end_item(index, "failed")
                case End(number):
                    self.end(number)
                case Drop(number, index):
                    assert index in self.calls[number].cancelled and not self.calls[number].has_ended
                    self.calls[number].endings.setdefault(index, "cancelled")
                case Stop(worker, interrupt) if worker in self.batches:
                    number, held = self.batches[worker]
                    if not any(call.is_stopped for call in self.calls):
                        assert self.calls[number].cancelled
                        assert not interrupt or self.calls[number].cancelled >= set(held), "a bystander"
        for worker in WORKERS:
            assert list(self.scheduler.held(worker)) == self.batches.get(worker, (None, []))[1]
        assert not self.free or not self.scheduler.backlog(), "a worker is idle while items wait"

    def run(self, worker, number, indices):
        call = self.calls[number]
        elsewhere = {index for each, held in self.batches.values() if each == number for index in held}
        assert indices and not call.is_stopped and not call.has_ended
        assert len(set(indices) - elsewhere - call.endings.keys() - call.cancelled) == len(indices)
        assert call.policy.batched or len(indices) == 1
        assert call.policy.pins is None or call.policy.pins[indices[0]] == worker
        self.free.remove(worker)
        self.batches[worker] = number, list(indices)

    def end(self, number):
        call = self.calls[number]
        assert not call.has_ended and all(each != number for each, _ in self.batches.values())
        assert call.failures.keys() <= call.endings.keys(), "a failure went unreported"
        assert call.is_stopped or (sorted(call.endings) == list(range(call.size)) and not call.is_growing)
        call.has_ended = True

    def teardown(self):
        """From here on, all calls must end: if the workers succeed, and also if they only ever die."""
        is_doomed = len(self.calls) % 2
        for number in range(len(self.calls)):
            self.extend(number, 0, False)
        for _ in range(10 * sum(call.size + 1 for call in self.calls)):
            for worker in WORKERS:
                self.arrive(worker)
            self.obey()
            if not self.batches:
                break
            self.die(0, False) if is_doomed or not self.busy(0) else self.succeed(0, 20, 1e-4, True)
        assert all(call.has_ended for call in self.calls)


TestAnyOrderOfEvents = Pool.TestCase
TestAnyOrderOfEvents.settings = settings(
    max_examples=100,
    stateful_step_count=40,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
