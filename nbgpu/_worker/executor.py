"""Runs batches and setup steps in a worker's main thread."""

import contextlib
import dataclasses
import functools
import math
import os
import sys
import traceback
from collections import deque
from queue import SimpleQueue
from time import perf_counter

from nbgpu import _devices as devices
from nbgpu._backends.local.link import Link
from nbgpu._backends.local.stdio import Streams
from nbgpu._devices import identity, process_group
from nbgpu._environment import seeds
from nbgpu._environment.modules.reloading import Modules
from nbgpu._environment.patches.patches import Effects
from nbgpu._environment.surroundings import Surroundings
from nbgpu._files.turns import Turns
from nbgpu._protocol import messages as m
from nbgpu._protocol.runners import NO_ARGUMENTS
from nbgpu._tracking import current
from nbgpu._transfer.pickling.definitions import import_path
from nbgpu._transfer.pickling.exceptions import pack_error
from nbgpu._util.errors import Error
from nbgpu._util.frames import trimmed
from nbgpu._worker import debugger, exiting, outcomes, threads, warming
from nbgpu._worker.cached_calls import CachedCalls
from nbgpu._worker.interrupts import Interrupts
from nbgpu._worker.metrics import MetricsRecorder
from nbgpu._worker.namespace import Namespace, globals_read
from nbgpu._worker.open_call import OpenCall
from nbgpu._worker.output import RichOutput
from nbgpu._worker.questions import Questions
from nbgpu._worker.report_buffer import ReportBuffer
from nbgpu._worker.unnamed import UnnamedDefinitions

_TIDY_EVERY = 0.002  # seconds; looking at the GPU's memory takes longer than a tiny item


class Executor:
    """Does what the notebook's messages ask, one at a time.

    Several calls can be open, as their plans have come. At most one is entered: the process has its settings
    and modules, and holds its copy of the variables.
    """

    def __init__(
        self,
        link: Link,
        hello: m.Hello,
        output: RichOutput,
        interrupts: Interrupts,
        questions: Questions,
        receipts: SimpleQueue[m.Received],
    ) -> None:
        self._link = link
        self._hello = hello
        self._pid = os.getpid()
        self._output = output
        self._interrupts = interrupts
        self._questions = questions
        self._receipts = receipts
        self._reports = ReportBuffer(link)
        self._metrics = current.running = MetricsRecorder(self._reports)
        self._namespace = Namespace()
        self._surroundings = Surroundings(hello.variables)
        self._streams = Streams()
        self._modules = Modules()
        self._seeder = seeds.Seeder()
        self._memory = devices.MemoryCache(hello.devices)
        self._several_gpus = hello.devices if len(hello.devices) > 1 else ()  # With one, no item can switch.
        self._calls: dict[int, OpenCall] = {}
        self._entered: OpenCall | None = None
        self._turns: Turns | None = None  # of the call that is entered
        self._worked = 0.0  # seconds, in that call
        self._items_run = 0  # likewise
        self._tidy_at = 0.0
        self._idle_asked: tuple[str, ...] = ()
        self._is_broken = False  # The process cannot run another item, and must be replaced.
        self.is_tidy = True  # `tidy` has nothing to give back.

    def open(self, plan: m.Plan) -> None:
        """Take a call's plan. Nothing is unpickled before its first item."""
        cached = CachedCalls(self._namespace, self._seeder, self._surroundings.present, plan.seed is not None)
        self._calls[plan.call] = OpenCall(plan, self._namespace, self._hello, cached)

    def verify(self, number: int) -> None:
        """Warn of the variables that `share` names, and that items have changed."""
        call = self._calls.get(number)
        for name in call.broken_promises() if call and not self._is_broken else ():
            text = (
                f"An item has changed `{name}`, though --share promises that items only read it. Later items "
                "saw that change. Run the call again without sharing it. If the change was to a CUDA tensor, "
                f"it may have reached the notebook's, so first build or load `{name}` again."
            )
            self._link.send(m.Notice(number, text, is_warning=True))

    def close(self, number: int, undo: bool) -> None:
        """Forget a call. With `undo`, the lasting names go back to what they were before it."""
        call = self._calls.pop(number, None)
        if call is not None and undo and call.before is not None:
            self._namespace.lasting = call.before
        if call is not None and (call is self._entered or call.plan.stores is not None):
            self._leave()
            self._namespace.reset(self._namespace.between_items())
        self.is_tidy = False

    def finish(self) -> None:
        """Run the exit handlers and flush the files, before the process ends."""
        self._namespace.reset(self._namespace.at_exit())
        exiting.wind_up(self._drop_names)

    def _drop_names(self) -> None:
        self._leave()
        self._calls.clear()
        self._namespace.lasting, self._namespace.earlier = {}, {}
        self._namespace.reset(self._namespace.between_items())

    def tidy(self) -> None:
        """Give cached GPU memory back to the driver. Called while the worker is idle."""
        self.is_tidy = True
        with contextlib.suppress(Exception):  # a thread of the user's has broken the CUDA context
            self._memory.after_call(has_lasting=bool(self._namespace.lasting))

    def keep_names(self, steps: frozenset[int]) -> None:
        """Keep the lasting names as they were before these setup steps, for calls that began earlier."""
        self._namespace.earlier = {step: self._namespace.earlier.get(step) for step in steps}
        self.is_tidy = False

    def replay(self, request: m.RunSetup) -> str | None:
        """Run a setup step from before this process began. Describe its failure, if that is new."""
        plan, outdated, has_failed = request
        newer = {name: value for name, value in self._namespace.lasting.items() if name in outdated}
        self.open(plan)
        try:
            call = self._calls[plan.call]
            self._enter(call)
            self._run_setup_step(call, self._hello.worker, NO_ARGUMENTS)
            self._namespace.lasting.update(newer)
        except BaseException as error:
            if not has_failed:
                return "".join(traceback.format_exception(type(error), error, trimmed(error.__traceback__)))
        finally:
            self.close(plan.call, undo=has_failed)
        return None

    def share_cores(self, variables: dict[str, str]) -> None:
        """Take other numbers of threads, as the pool has another size."""
        self._surroundings.replace_own(variables, threads.follow_variables)

    def warm_up(self, request: m.WarmUp) -> None:
        """Get ready for a running call, so that none of its items waits for this worker's start."""
        with contextlib.suppress(Exception):  # the first item will meet the same error, and report it
            self._surroundings.enter(request.context)  # Modules read variables as they are imported.
            warming.warm_up(request, self._hello.devices)

    def run(self, batch: m.Batch) -> None:
        """Run a batch's items in order, until it is halted or `ReportBuffer` has given the rest back."""
        call, shared_status, interrupts = self._calls[batch.call], self._link.shared_status, self._interrupts
        if identity.own and identity.own.count != batch.workers:
            identity.own = dataclasses.replace(identity.own, count=batch.workers)
        todo = deque(zip(batch.indices, batch.items, strict=True))
        batch.items.clear()
        call.last = batch.last
        interrupts.begin(batch.serial)
        self._reports.begin(todo)
        is_item = call.plan.stores is None or call.plan.returns_value  # A setup step logs no metrics.
        go_on = True
        while go_on and interrupts.halted != batch.serial:
            try:
                index, item = todo.popleft()
            except IndexError:
                break
            shared_status.begin(batch.call, index)
            if is_item:
                self._metrics.begin(call.plan, batch, index)
            go_on = self._run_item(call, index, item)
            shared_status.end()
        interrupts.end()
        if call.plan.isolate:  # This process ends with its report.
            self.verify(batch.call)
        self._reports.end(broken=self._is_broken, peak=self._memory.peak)

    def _run_item(self, call: OpenCall, index: int, item: object) -> bool:
        """Run an item, report it and clean up after it. Say whether the batch goes on."""
        exported: list[object] = []
        outcome = self._attempt(call, index, item, exported)
        self._metrics.end()
        is_void = self._turns is not None and self._turns.must_run_again and outcome.kind == m.ERROR
        self._clean_up(call)
        if is_void:  # The notebook takes back an item without an outcome.
            return False
        self._reports.add(outcome)
        if exported:
            self._receipts.get()
            exported.clear()
        failed = outcome.has_failed
        if (failed or perf_counter() > self._tidy_at) and not self._is_broken:
            self._memory.after_item(failed=failed, copied=call.gpu_bytes)
            self._remark_on_copying(call)
            self._tidy_at = perf_counter() + _TIDY_EVERY
        return not (self._is_broken or (failed and call.plan.stop_at_failure))

    def _clean_up(self, call: OpenCall) -> None:
        """Undo what an item has done to the streams, the globals and the settings."""
        try:
            self._streams.restore()
            if self._entered is call:
                if warning := call.clean_up():
                    self._link.send(m.Notice(call.plan.call, warning, is_warning=True))
                self._surroundings.restore()
        except Exception:  # The item has upset this process beyond repair, but its outcome stands.
            self._is_broken = True
        self._link.drain_output()

    def _attempt(self, call: OpenCall, index: int, item: object, exported: list[object]) -> m.Outcome:
        """Run an item, and pack its value or error. `exported` gets what must live until that is received."""
        interrupts, plan, start = self._interrupts, call.plan, perf_counter()
        signals = self._link.shared_status.interrupts
        try:
            try:
                interrupts.allowed = True
                if self._entered is not call:
                    self._enter(call)
                if call.plan.stores is not None:
                    value = self._run_setup_step(call, index, item)
                elif self._several_gpus:
                    with devices.keeping_current_gpu():
                        value = self._run_timed(call, index, call.prepare(item))
                else:
                    value = self._run_timed(call, index, call.prepare(item))
                if fault := devices.pending_error(self._several_gpus):
                    raise fault
            finally:
                interrupts.allowed = False
                self._output.item_ended()
            # The signal may have ended a command of the item's, and `os.system` tells nobody.
            interrupts.raised |= self._link.shared_status.interrupts != signals
            if interrupts.raised:  # Or the item has caught it. Either way its value may be half done.
                raise KeyboardInterrupt
            if plan.announce:
                self._link.send(m.Returned())
            interrupts.is_packing = True
            kind, content = outcomes.pack_result(
                value if plan.returns_value else None, plan.route_home, exported
            )
        except BaseException as error:
            self._is_broken = devices.pending_error(self._several_gpus) is not None
            was_stopped = interrupts.raised or (plan.debug and isinstance(error, KeyboardInterrupt))
            kind = m.INTERRUPTED if was_stopped else m.ERROR
            content = pack_error(error if was_stopped else outcomes.raisable(error))
            traceback.clear_frames(error.__traceback__)  # Their locals may hold GPU memory.
        interrupts.is_packing = False
        return m.Outcome(plan.call, index, perf_counter() - start, kind, content)

    def _leave(self) -> None:
        """Drop the copy of the call that is entered. A worker holds one at a time."""
        call = self._entered
        self._entered = self._namespace.look_up = self._turns = None  # Each holds the plan, and so its data.
        if call is not None:
            call.close()

    def _enter(self, call: OpenCall) -> None:
        """Give the process the call's settings, modules and names, in place of those of the call before."""
        start = perf_counter()
        self._leave()
        hidden = process_group.act_as_rank(call.plan.is_broadcast)
        self._surroundings.enter(call.plan.context, without=hidden)
        context = call.plan.context
        self._modules.enter(context.modules, context.reloads, context.versions, call.plan.modules)
        self._modules.import_after(self._effects_of(call.plan))
        call.enter()
        self._namespace.look_up = UnnamedDefinitions(
            call.plan, self._namespace, call.gpus, self._questions
        ).find
        if call.plan.seed is None:
            self._seeder.seed(seeds.from_system(), 0)
        plan = call.plan
        if not (plan.is_broadcast or plan.runner.audits or plan.debug or plan.stores is not None):
            # Futures are calls of their own, and take turns with each other.
            group = "futures" if plan.runner.style == "call" else str(plan.call)
            self._turns = Turns(self._link.folder, group, functools.partial(self._remark_on_turns, plan.call))
        self._interrupts.is_audited = plan.runner.audits
        self._entered, self._worked, self._items_run = call, 0.0, 0
        self._reports.skip_time(perf_counter() - start)

    def _effects_of(self, plan: m.Plan) -> Effects:
        """The effects of the notebook's idle imports that this worker has neither made nor asked about."""
        if plan.effects is not None:
            return plan.effects
        missing = tuple(name for name in plan.idle if name not in sys.modules)
        if not missing or plan.idle == self._idle_asked:
            return {}
        answer: Effects | str = self._questions.ask(plan.call, m.NeedEffects(missing))
        if isinstance(answer, str):
            raise Error(f"nbgpu could not find out what the notebook's imports have changed: {answer}")
        self._idle_asked = plan.idle
        return answer

    def _remark_on_turns(self, call: int, path: str) -> None:
        text = (
            f"items take turns, as they meet in `{os.path.basename(path)}`. They run side by side if each "
            "has a file of its own."
        )
        self._link.send(m.Notice(call, text, is_warning=False))

    def _run_timed(self, call: OpenCall, index: int, item: object) -> object:
        """Seed the generators and run the user's code, under the debugger or a watch on files if need be."""
        plan = call.plan
        if self._modules.have_changed:
            self._warn_of_modules(plan)
        if plan.seed is not None:
            self._seeder.seed(plan.seed, index)
        if plan.announce:
            self._link.send(m.Started())
        start, turns = perf_counter(), self._turns
        try:
            if turns is not None and plan.has_neighbours:
                return turns.run(call.run, index, item)
            if not plan.debug:
                return call.run(index, item)
            with debugger.debugging(lambda prompt: self._questions.ask(plan.call, m.Prompt(prompt))):
                return call.run(index, item)
        finally:
            if os.getpid() != self._pid:
                outcomes.end_fork(sys.exc_info()[1])
            self._worked += perf_counter() - start
            self._items_run += 1
            if self._modules.have_changed:
                self._warn_of_modules(plan)

    def _run_setup_step(self, call: OpenCall, index: int, item: object) -> object:
        """Run an item whose names are to last, and tell the notebook which it has bound."""
        namespace, plan = self._namespace, call.plan
        earlier = set(namespace.functions())
        item = call.prepare(item)
        call.before, before = namespace.lasting, dict(namespace.globals)
        stores, attributes, has_run = plan.stores or frozenset(), frozenset[str](), False
        call.attributes.watch()
        if plan.call in namespace.earlier:
            namespace.earlier[plan.call] = namespace.lasting
        try:
            value = self._run_timed(call, index, item)
            if plan.returns_names:
                stores |= namespace.bind(value)
            self._surroundings.keep_changes()
            self._streams.keep_changes()
            self._modules.keep_changes()
            has_run = True
            return value
        finally:  # As in a cell, what was bound before an error stays bound.
            self._interrupts.allowed = False
            names = {
                name: import_path(namespace.lasting[name]) for name in namespace.make_lasting(before, stores)
            }
            if has_run or plan.returns_value:  # A setup step that has failed is not kept.
                attributes = call.attributes.keep_changes({id(namespace.lasting[name]) for name in names})
            namespace.calls_run.add(plan.call)
            functions = set(namespace.functions()) - earlier
            namespace.has_lasting_functions |= bool(functions)
            needs = globals_read(functions)
            namespace.keep_for_exit(needs)
            self._link.send(m.Bound(plan.call, names, needs, attributes))
            self._leave()

    def _warn_of_modules(self, plan: m.Plan) -> None:
        for text in self._modules.mismatches():
            self._link.send(m.Notice(plan.call, text, is_warning=True))

    def _remark_on_copying(self, call: OpenCall) -> None:
        """Tell the user, once in a call, if its copies cost more than its work."""
        if self._worked < math.inf and (text := call.costly_copy(self._worked, self._items_run)):
            self._worked = math.inf  # Once is enough.
            self._link.send(m.Notice(call.plan.call, text, is_warning=False))
