"""Runs batches and setup steps in a worker's main thread."""

import contextlib
import functools
import os
import sys
import traceback
from collections import deque
from queue import SimpleQueue
from time import perf_counter
from typing import Any

from nbgpu._capture import seeds
from nbgpu._frames import trimmed
from nbgpu._runtime import debugger, identity, outcomes
from nbgpu._runtime import messages as m
from nbgpu._runtime.gpu_memory import GpuMemory
from nbgpu._runtime.interrupts import Interrupts
from nbgpu._runtime.local_modules import Modules
from nbgpu._runtime.namespace import Namespace, globals_read
from nbgpu._runtime.open_call import OpenCall
from nbgpu._runtime.outbox import Outbox
from nbgpu._runtime.output import Output
from nbgpu._runtime.streams import Streams
from nbgpu._runtime.surroundings import Surroundings
from nbgpu._transfer.definitions import import_path
from nbgpu._transfer.exceptions import pack_error
from nbgpu._transfer.parcel import Parcel
from nbgpu._workers.link import Link

_TIDY_EVERY = 0.002  # seconds; looking at the GPU's memory takes longer than a tiny item


class Runner:
    def __init__(
        self, link: Link, hello: m.Hello, output: Output, interrupts: Interrupts, replies: SimpleQueue[Any]
    ) -> None:
        self._link = link
        self._hello = hello
        self._pid = os.getpid()
        self._output = output
        self._interrupts = interrupts
        self._replies = replies
        self._outbox = Outbox(link)
        self._namespace = Namespace()
        self._surroundings = Surroundings(hello.variables)
        self._streams = Streams()
        self._modules = Modules()
        self._seeder = seeds.Seeder()
        self._memory = GpuMemory()
        self._calls: dict[int, OpenCall] = {}
        self._entered: OpenCall | None = None
        self._worked = 0.0  # seconds, in the call that is entered
        self._tidy_at = 0.0
        self._is_broken = False
        self.is_tidy = True

    def open(self, plan: m.Plan) -> None:
        self._calls[plan.call] = OpenCall(plan, self._namespace, self._hello.worker, self._hello.device)

    def close(self, number: int, undo: bool) -> None:
        call = self._calls.pop(number, None)
        if call is not None and undo and call.before is not None:
            self._namespace.lasting = call.before
        self._entered = None
        self._namespace.reset(self._namespace.between_items())
        self.is_tidy = False

    def tidy(self) -> None:
        """When there is nothing else to do."""
        self.is_tidy = True
        with contextlib.suppress(Exception):  # a thread of the user's has broken the CUDA context
            self._memory.after_call(has_lasting=bool(self._namespace.lasting))

    def replay(self, plan: m.Plan, outdated: frozenset[str]) -> str | None:
        """Run a setup step again, and describe its failure if it fails."""
        newer = {name: value for name, value in self._namespace.lasting.items() if name in outdated}
        self.open(plan)
        try:
            call = self._calls[plan.call]
            self._enter(call)
            self._run_lasting(call, self._hello.worker, ((), {}))
            self._namespace.lasting.update(newer)
        except BaseException as error:
            return "".join(traceback.format_exception(type(error), error, trimmed(error.__traceback__)))
        finally:
            self.close(plan.call, undo=False)
        return None

    def run(self, batch: m.Batch) -> None:
        call, board, interrupts = self._calls[batch.call], self._link.board, self._interrupts
        if identity.own and identity.own.count != batch.workers:
            identity.own = identity.WorkerInfo(identity.own.index, batch.workers, identity.own.gpu)
        todo = deque(zip(batch.indices, batch.items, strict=True))
        batch.items.clear()
        interrupts.begin(batch.serial)
        self._outbox.begin(todo)
        if len(todo) > 1 and self._entered is call and not call.only_computes:
            call.judge_reach()
        go_on = True
        while go_on and interrupts.halted != batch.serial:
            try:
                index, item = todo.popleft()
            except IndexError:
                break
            board.begin(batch.call, index)
            is_light = call.only_computes and self._entered is call and type(item) is not Parcel
            go_on = self._attend_lightly(call, index, item) if is_light else self._attend(call, index, item)
            board.end()
        interrupts.end()
        self._outbox.end(broken=self._is_broken, peak=self._memory.peak)

    def _attend(self, call: OpenCall, index: int, item: object) -> bool:
        """Run an item, report it and clean up after it. Say whether the batch goes on."""
        start = perf_counter()
        kind, content, lent = self._outcome(call, index, item)
        end = perf_counter()
        self._clean_up(call)
        self._outbox.add((call.plan.call, index, end - start, kind, content))
        if lent:
            while not isinstance(self._replies.get(), m.Received):
                continue
            lent.clear()
        failed = kind >= m.ERROR
        if (failed or end > self._tidy_at) and not self._is_broken:
            self._memory.after_item(failed=failed)
            self._remark_on_copying(call)
            self._tidy_at = perf_counter() + _TIDY_EVERY
        return not (self._is_broken or (failed and call.plan.stop_at_failure))

    def _attend_lightly(self, call: OpenCall, index: int, item: object) -> bool:
        """The same for code that only computes."""
        plan, interrupts, start = call.plan, self._interrupts, perf_counter()
        if plan.seed is not None:
            self._seeder.seed(plan.seed, index)
        try:
            try:
                interrupts.allowed = True
                value = call.run(item)
            finally:
                interrupts.allowed = False
            kind, content, _ = self._packed(plan, value)
        except BaseException as error:
            kind, content, _ = self._failure(plan, error)
        call.clean_up()
        self._outbox.add((plan.call, index, perf_counter() - start, kind, content))
        return kind < m.ERROR or not (self._is_broken or plan.stop_at_failure)

    def _clean_up(self, call: OpenCall) -> None:
        try:
            self._streams.restore()
            if self._entered is call:
                call.clean_up()
                self._surroundings.restore()
        except Exception:  # The item has upset this process beyond repair, but its outcome stands.
            self._is_broken = True
        self._link.drain_output()

    def _outcome(self, call: OpenCall, index: int, item: object) -> tuple[int, Any, list[object]]:
        interrupts = self._interrupts
        try:
            try:
                interrupts.allowed = True
                if self._entered is not call:
                    self._enter(call)
                if call.plan.stores is None:
                    value = self._start(call, index, call.prepare(item))
                else:
                    value = self._run_lasting(call, index, item)
                if fault := outcomes.cuda_error():
                    raise fault
            finally:
                interrupts.allowed = False
                self._output.item_ended()
            return self._packed(call.plan, value)
        except BaseException as error:
            return self._failure(call.plan, error)

    def _packed(self, plan: m.Plan, value: object) -> tuple[int, Any, list[object]]:
        if self._interrupts.raised:  # It has caught the interrupt, and its value may be half done.
            raise KeyboardInterrupt
        return outcomes.pack_result(value if plan.returns_value else None, plan.route_home)

    def _failure(self, plan: m.Plan, error: BaseException) -> tuple[int, Any, list[object]]:
        self._is_broken = outcomes.cuda_error() is not None
        was_stopped = self._interrupts.raised or (plan.debug and isinstance(error, KeyboardInterrupt))
        packed = pack_error(error if was_stopped else outcomes.raisable(error))
        traceback.clear_frames(error.__traceback__)  # their locals may hold GPU memory
        return m.INTERRUPTED if was_stopped else m.ERROR, packed, []

    def _enter(self, call: OpenCall) -> None:
        start = perf_counter()
        self._entered = None
        self._surroundings.enter(call.plan.context)
        self._modules.enter(call.plan.context)
        call.enter()
        if call.plan.seed is None:
            self._seeder.seed(seeds.from_system(), 0)
        self._entered, self._worked = call, 0.0
        self._outbox.skip_time(perf_counter() - start)

    def _start(self, call: OpenCall, index: int, item: object) -> object:
        plan = call.plan
        if self._modules.have_changed:
            self._warn_of_modules(plan)
        if plan.seed is not None:
            self._seeder.seed(plan.seed, index)
        if plan.announce:
            self._link.send(m.Started())
        start = perf_counter()
        try:
            if not plan.debug:
                return call.run(item)
            with debugger.debugging(functools.partial(self._ask, plan.call)):
                return call.run(item)
        finally:
            if os.getpid() != self._pid:
                outcomes.end_fork(sys.exc_info()[1])
            self._worked += perf_counter() - start
            if self._modules.have_changed:
                self._warn_of_modules(plan)

    def _run_lasting(self, call: OpenCall, index: int, item: object) -> object:
        namespace, plan = self._namespace, call.plan
        earlier = set(namespace.functions())
        item = call.prepare(item)
        call.before, before = namespace.lasting, dict(namespace.globals)
        stores = plan.stores or frozenset()
        try:
            value = self._start(call, index, item)
            if plan.returns_names:
                stores |= namespace.bind(value)
            self._surroundings.keep_changes()
            self._streams.keep_changes()
            self._modules.keep_changes()
            return value
        finally:  # As in a cell, what was bound before an error stays bound.
            self._interrupts.allowed = False
            names = {name: import_path(namespace.lasting[name]) for name in namespace.keep(before, stores)}
            namespace.calls_run.add(plan.call)
            needs = globals_read(set(namespace.functions()) - earlier)
            self._link.send(m.Bound(plan.call, names, needs))
            self._entered = None

    def _warn_of_modules(self, plan: m.Plan) -> None:
        for text in self._modules.mismatches():
            self._link.send(m.Remark(plan.call, text, is_warning=True))

    def _remark_on_copying(self, call: OpenCall) -> None:
        if name := call.costly_copy(self._worked):
            self._worked = float("inf")  # once is enough
            text = (
                f"copying `{name}` for each item takes longer than the work. Bind it once with %%gpu_setup."
            )
            self._link.send(m.Remark(call.plan.call, text, is_warning=False))

    def _ask(self, call: int, prompt: str) -> str:
        self._link.drain_output()
        self._link.send(m.Prompt(call, prompt))
        return str(self._replies.get().line)
