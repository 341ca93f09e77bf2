"""Does a pass's bookkeeping in the notebook, from its record.

It opens all of the record first, so that most conflicts are found before anything has happened. Others
show only as the steps run: one changes what later work has used, raises where a handler of the work's was to
catch that, shares a seeded stream with the work, or prints where the work has redirected that. Where that can
be, it takes a snapshot first, and undoes the pass.
"""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Container, Mapping
from time import perf_counter
from typing import Any, NamedTuple

from nbgpu import _devices as devices
from nbgpu._checkpoint.keys import keys_of
from nbgpu._loops import surroundings
from nbgpu._loops.conflicts import Conflict, LateConflict, Remedy
from nbgpu._loops.divide.operands import OPERANDS
from nbgpu._loops.divide.program import JUMP, STEP_NAMES, Program, Step
from nbgpu._loops.divide.variables import VariableKind
from nbgpu._loops.record.seeding import Seeding
from nbgpu._loops.records import CUT_SHORT, END, Record
from nbgpu._loops.replay.exposure import Exposure
from nbgpu._loops.replay.grid import Targets
from nbgpu._loops.replay.opening import OpenedEvent, OpenedRecord
from nbgpu._loops.replay.pass_streams import PassStreams
from nbgpu._loops.replay.patching import Patcher
from nbgpu._loops.replay.undo import Snapshot, Snapshots
from nbgpu._loops.replay.work_variables import WorkVariables
from nbgpu._loops.streams import STREAMS
from nbgpu._objects import traits
from nbgpu._objects.kinds import Kind, kind_of
from nbgpu._tracking.current import ItemInfo
from nbgpu._tracking.numbers import as_number, as_step
from nbgpu._tracking.tracker import Tracker
from nbgpu._util.errors import type_and_text


class ReplayedPass(NamedTuple):
    """What `nbgpu.log` and `nbgpu.item` take for the running item while a pass's bookkeeping is replayed."""

    tracker: Tracker
    position: int

    def info(self) -> ItemInfo:
        tracker, index = self
        return ItemInfo(index, tracker.attempts.get(index, 0), tracker.folder(index))

    def log(self, step: object, numbers: Mapping[str, object]) -> None:
        tracker, index = self
        if step is None:
            history = tracker.histories.get(index)
            step = history.attempts.count(tracker.attempts.get(index, 0)) if history else 0
        values = {name: as_number(name, value) for name, value in numbers.items() if value is not None}
        tracker.add_from_notebook(index, (as_step(step), values))


class Replayer:
    """Applies the records of one round: binds their names, patches the objects, and runs their steps.

    `make_room` ends the workers that the pool can do without, and says whether there were any.
    """

    def __init__(
        self,
        program: Program,
        namespace: dict[str, Any],
        variables: WorkVariables,
        gpu: int | None,
        make_room: Callable[[], bool],
    ) -> None:
        self.has_begun = False  # a step of the latest pass has been done
        self.has_patched = False  # the latest pass has changed one of the notebook's objects in place
        self.suspects: set[str] = set()  # the work's variables that its steps may have changed
        self.streams: dict[str, Any] = {}  # the states in which it has left the generators that it seeded
        self.unbound: dict[str, str] = {}  # the names that are left so, and why
        self.seconds: dict[Step, float] = collections.defaultdict(float)
        self.patcher = Patcher(namespace, variables, gpu)
        self._program, self._division = program, program.division
        self._namespace, self._variables, self._gpu = namespace, variables, gpu
        self._make_room = make_room
        plan, survey = program.plan, self._division.survey
        # A step finds the worker's value of a copied or lasting name, but the notebook keeps its own.
        sent = {name for step in plan.steps for name in step.names} | plan.read_by_functions
        self._temporary = [OPERANDS, *STEP_NAMES, *(sent - plan.results - survey.targets)]
        stored = survey.stored_by_functions(*survey.body)
        self._bound = sorted(survey.bound | self._division.roles.kept | stored)
        self._has_peeks = any(step.is_peek for step in program.steps)
        self._snapshots = Snapshots()
        self._has_effects = False  # the latest pass has done more than to bind names
        self._has_output = False  # it has written to a file or the like, which nothing takes back

    def replay(
        self, record: Record, targets: Targets, done: Container[int], before_event: Callable[[int], None]
    ) -> bool:
        """Do one pass's bookkeeping, but for the steps in `done`. Say whether the pass breaks the loop.

        `before_event` is given each event's position. After a `Conflict` the variables are as they were.
        """
        self.has_begun = self.has_patched = self._has_effects = self._has_output = False
        self.suspects, namespace = set(), self._namespace
        opened = OpenedRecord(record, targets, self._program, self.patcher, self._gpu)
        if record.get("is_only_told"):
            done = {number for number, step in enumerate(self._program.plan.steps) if not step.tells_of_error}
            opened.events[:] = [event._replace(patches=()) for event in opened.events]
        self._variables.hand_over(opened.given)
        bindings = {name: namespace[name] for name in (*self._bound, *self._temporary) if name in namespace}
        exposed = self._last_exposed(opened)
        snapshot = self._snapshot(opened, targets, exposed)
        streams, rebound = PassStreams(), self._temporary
        namespace.update(targets)
        try:
            return self._replay(opened, targets, done, exposed, streams, before_event)
        except Conflict as conflict:
            rebound = [*rebound, *self._bound]
            if self._has_output or (self._has_effects and not (snapshot and snapshot.restore())):
                raise LateConflict(conflict.reason, conflict.names, lines=conflict.lines) from None
            self.has_begun = False
            raise
        finally:
            self.has_begun &= not record.get("is_only_told")  # The pass's next run will not do that again.
            self.streams = streams.end()
            for name in rebound:
                if name in bindings:
                    namespace[name] = bindings[name]
                else:
                    namespace.pop(name, None)

    def _last_exposed(self, opened: OpenedRecord) -> int:
        """The position of the last step that can change an object which later work has used, or -1."""
        variables, last = self._variables, -1
        has_objects = variables.are_items_written
        for position, event in enumerate(opened.events):
            if event.number != END:
                step, plan = self._program.steps[event.number], self._program.plan.steps[event.number]
                has_objects |= event.has_objects or step.is_peek
                may_change = step.may_change or self._has_peeks or variables.are_items_written
                is_risky = (
                    (has_objects and may_change)
                    or step.calls_code
                    or step.may_use_files
                    or variables.at_risk_from(step)
                )
                last = position if is_risky and plan.is_exposed and not step.is_peek else last
        return last

    def _snapshot(self, opened: OpenedRecord, targets: Targets, exposed: int) -> Snapshot | None:
        """A snapshot of all that the pass changes before the last point at which a conflict can show."""
        steps, last, has_streams = self._program.steps, exposed, False
        for position, event in enumerate(opened.events):
            step = None if event.number == END else steps[event.number]
            is_seeded = bool(event.settings and STREAMS in event.settings)
            if (step and step.is_tried) or not surroundings.NOT_CARRIED.isdisjoint(event.settings or ()):
                last = max(last, position)
            elif (step and step.is_peek) or (is_seeded and has_streams):
                last = max(last, position - 1)
            has_streams |= is_seeded
        events = opened.events[: last + 1]
        numbers = {event.number for event in events} - {END}
        active = [
            steps[number] for number in numbers if not (steps[number].is_peek or steps[number].only_binds)
        ]
        if not active:
            return None
        values: list[object] = [*opened.objects, *targets.values()]
        containers: list[object] = []
        for step in active:
            names = (step.reads if step.may_change else step.names) | self._variables.at_risk_from(step)
            for value in map(self._namespace.get, names):
                is_only_added_to = not step.may_change and kind_of(type(value)) is Kind.VISIBLE
                (containers if is_only_added_to and type(value) in (list, dict, set) else values).append(
                    value
                )
        return self._snapshots.take(values, containers)

    def _replay(
        self,
        opened: OpenedRecord,
        targets: Targets,
        done: Container[int],
        exposed: int,
        streams: PassStreams,
        before_event: Callable[[int], None],
    ) -> bool:
        exposure = Exposure(() if self._has_peeks else set(map(id, opened.objects))) if exposed >= 0 else None
        if exposure and (self._variables.are_items_written or opened.has_items):
            exposure.add(targets[name] for name in self._program.plan.inputs)
        jump: str | None = None
        step: Step | None = None
        for position, event in enumerate(opened.events):
            before_event(position)
            watching = exposure if position <= exposed else None
            settings = dict(event.settings or ())
            if STREAMS in settings and not streams.take(settings.pop(STREAMS)):  # type: ignore[arg-type]
                reason = (
                    "its bookkeeping draws from a random stream that the pass has seeded, and its work too"
                )
                lines = [step.line] if step else []
                raise Conflict(reason, lines=lines, advice="Draw those numbers in a line of their own.")
            self._receive(event, opened, watching, step)
            if event.number != END and jump is None and event.number not in done:
                step = self._program.steps[event.number]
                if settings.pop(CUT_SHORT, False) and step.lookup:
                    step = dataclasses.replace(step, code=step.lookup, has_effects=False)
                with surroundings.entered(settings, step.line):
                    if step.is_peek:
                        self._peek(step, event, watching)
                    else:
                        jump = self._run_or_end(step, opened, position)
                suspects = self._variables.at_risk_from(step)
                self.suspects |= suspects
                if watching and not step.is_peek and self._program.plan.steps[event.number].is_exposed:
                    self._check(step, watching, suspects, thorough=position == exposed or jump == "break")
            if jump == "break":
                return True
        for name, reason in opened.unbound.items():
            self._namespace.pop(name, None)
            self.unbound[name] = reason
        return opened.has_broken

    def _receive(
        self, event: OpenedEvent, opened: OpenedRecord, exposure: Exposure | None, previous: Step | None
    ) -> None:
        """Apply an event's patches, and bind its names."""
        if event.patches:
            if exposure and previous:
                self._check(previous, exposure, set(), thorough=True)
            with exposure.patching() if exposure else contextlib.nullcontext():
                for kind, target, state in event.patches:
                    self.has_patched |= kind == "object"
                    self._has_effects |= kind == "object" or (kind == "assign" and target is not None)
                    self.patcher.apply(kind, target, state, opened.variable_of(target))
        if exposure:
            exposure.add(event.roots)
        self._namespace.update(event.names)
        for name in event.names if self.unbound else ():
            self.unbound.pop(name, None)

    def _check(self, step: Step, exposure: Exposure, suspects: set[str], *, thorough: bool) -> None:
        """Raise if the steps so far have changed what the work after them has used."""
        names = self._variables.changed(suspects)
        if names or exposure.has_changed(thorough=thorough):
            what = f"`{names[0]}`, which" if names else "an object that"
            reason = f"a line that needs `{step.source}` changes {what} the pass's work goes on to use"
            raise Conflict(reason, [step.source], Remedy.PLAIN_PASS, lines=[step.line])

    def _peek(self, step: Step, event: OpenedEvent, exposure: Exposure | None) -> None:
        """Confirm that the notebook has what the work has read in its copy."""
        with contextlib.suppress(Exception):
            value = eval(step.code, self._namespace)
            if keys_of([value])[0][0] == event.operands[0]:
                return exposure.add([value]) if exposure else None
        raise Conflict(
            f"a pass's work reads a part of `{step.name}` that the loop has written",
            [step.name],
            Remedy.PLAIN_PASS if self._has_effects else Remedy.RETRY,
            lines=[step.line],
            advice="Collect the results in another variable, and merge that after the loop.",
        )

    def _run_or_end(self, step: Step, opened: OpenedRecord, position: int) -> str | None:
        """Run a step. If it raises and no work has followed it, the names get the pass's last values."""
        try:
            return self._run(step, opened.events[position])
        except Exception:
            if not self._program.plan.steps[opened.events[position].number].is_exposed:
                for event in opened.events[position + 1 :]:
                    self._receive(event, opened, None, None)
            raise

    def _run(self, step: Step, event: OpenedEvent) -> str | None:
        """Run one step of the bookkeeping. Gives the jump that it has made, such as "break", if any."""
        namespace, had_effects = self._namespace, self._has_effects
        self._has_effects |= not (step.only_binds or step.place)
        seeding = Seeding() if step.calls_code and self._program.plan.steps[event.number].is_exposed else None
        namespace[OPERANDS], start = event.operands, perf_counter()
        try:
            if seeding:
                seeding.begin(namespace)
            if step.place is None:
                self._execute(step)
            else:
                with self._variables.patching(eval(step.place, namespace), step.name):
                    exec(step.code, namespace)
        except Exception as error:
            if not step.is_tried:
                raise
            self._has_effects = had_effects or step.may_change
            reason = f"writing `{step.name}` raised {type_and_text(error)}, in a `try` that holds work too"
            advice = "Move that line out of the `try`."
            raise Conflict(reason, [step.name], Remedy.PLAIN_PASS, lines=[step.line], advice=advice) from None
        finally:
            if seeding:
                seeding.end()
        if seeding and seeding.generators():
            reason = f"a line that needs `{step.source}` seeds a generator, from which later work may draw"
            raise Conflict(reason, [step.source], lines=[step.line])
        self.seconds[self._program.steps[event.number]] += perf_counter() - start
        self.has_begun |= step.place is None and step.has_effects
        self._has_output = self._has_output or self._keeps_output(step)
        jump: str | None = namespace[JUMP]
        return jump

    def _execute(self, step: Step) -> None:
        """Run a step's code, and once more if added workers have had the memory that it needs."""
        try:
            return exec(step.code, self._namespace)
        except Exception as error:
            if not (step.is_repeatable and devices.is_out_of_memory(error) and self._make_room()):
                raise
        return exec(step.code, self._namespace)

    def _keeps_output(self, step: Step) -> bool:
        """Whether a step has written what would be there twice if the pass ran again."""
        return any(
            self._division.survey.kind(name) is not VariableKind.LOGGER
            and type(self._namespace.get(name)) not in traits.BARS
            for name in step.names & self._division.roles.outlets
        )
