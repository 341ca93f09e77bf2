"""The checks that each pass of a round must stand, from when it is read until it has been replayed."""

import contextlib

from nbgpu import _devices as devices
from nbgpu._loops.conflicts import Conflict, LateConflict, Remedy, transfer_conflict
from nbgpu._loops.divide.program import Program
from nbgpu._loops.plan import LoopPlan
from nbgpu._loops.records import GLOBALS, Place, Record
from nbgpu._loops.replay import assignments
from nbgpu._loops.replay.loop_state import LoopState
from nbgpu._loops.replay.patching import Patcher
from nbgpu._loops.replay.reading import Pass
from nbgpu._loops.replay.work_variables import WorkVariables
from nbgpu._objects.ledger import label
from nbgpu._util.errors import Error, TransferError

_QUICK_FAILURE = 1.0  # seconds
_READ_WITH_CARE = 3  # passes, after reading each of which even large variables are checked


class RoundChecks:
    """Each raises a `Conflict`, with the least remedy. `plan` is the one that the round's workers have."""

    def __init__(
        self, program: Program, plan: LoopPlan, loop: LoopState, variables: WorkVariables, patcher: Patcher
    ) -> None:
        self.follows_gap = False  # the previous pass was not replayed
        self._program, self._plan, self._variables = program, plan, variables
        self._patcher = patcher
        self._loop, self._reader, self._start = loop, loop.reader, len(loop.results)
        self._stale = assignments.StalePlaces(loop.changes)

    def after_reading(self, current: Pass, has_waiting: bool) -> None:
        """Raise if reading a pass has changed a variable that the work reads.

        `has_waiting` says that earlier passes are yet to be replayed.
        """
        is_thorough = current.index < self._start + _READ_WITH_CARE
        if names := self._variables.changed_at_all(thorough=is_thorough):
            is_exact = is_thorough or all(map(self._variables.is_checked_always, names))
            is_read = any(not step.reads.isdisjoint(names) for step in self._program.steps)
            kind = Conflict if is_exact and not (is_read and has_waiting) else LateConflict
            self._variables.accept_names(names)
            raise kind(f"the loop's input changes `{names[0]}`, which its passes read", names, Remedy.RETRY)

    def before_replay(self, current: Pass) -> None:
        """Raise if the pass has not computed what it would have after those before it."""
        if current.conflict is not None:
            raise current.conflict
        record, progress = current.record, self._loop.progress
        if current.is_skipped:
            return self._reader.confirm_input(current)
        self._reader.confirm(current, follows_gap=self.follows_gap)
        if current.failure is not None:
            self._check_failure(current)
        if record is None:
            return None
        since = record.get("since", 0)
        if since > self._plan.since and progress.has_changes(self._plan.since, since):
            raise Conflict("its record was made after those of the earlier passes", (), Remedy.ADAPT)
        self._stale.check(record)
        for (path, facet), index in progress.changed.items():
            is_used = (path, facet.partition(" ")[0]) in record["used"]
            if index >= since and is_used and (path, facet) not in record["overwritten"]:
                reason = f"a pass uses `{label(path)}` as an earlier one has left it"
                advice = "Have every pass set, load or fit it before it is used."
                raise Conflict(reason, [path[0]], Remedy.RETRY, advice=advice)
        if record["refusal"] or record.get("assigned"):
            self._check_changes(current, record)

    def after_replay(self, current: Pass, record: Record, suspects: set[str], *, is_last: bool) -> None:
        """Raise if the later passes have run without something that this one has changed.

        `suspects` are the work's variables that its steps have had within reach.
        """
        self._stale.add(record)
        self._loop.remarks.files.add(record["files"])
        names = self._variables.changed(suspects) if suspects else []
        names = names or self._changed_elsewhere(thorough=False)
        if is_last:
            self._variables.accept_names(names)
        elif names:
            self._loop.progress.note_change(current.index)
            reason = f"the bookkeeping changes `{names[0]}`, which the work reads"
            raise Conflict(reason, names, Remedy.RETRY)
        elif places := self._untraced(record):
            raise assignments.conflict_over(places[0], Remedy.ADAPT)

    def at_end(self, *, has_broken: bool) -> None:
        """Raise if the loop is not over after all, or if something has changed unnoticed."""
        self._changed_elsewhere(thorough=True)
        if not has_broken:
            self._reader.confirm_input(None)

    def _check_changes(self, current: Pass, record: Record) -> None:
        """Raise unless what the pass has changed in the notebook's objects can come home as it is."""
        refusal, assigned = record["refusal"], record.get("assigned", [])
        self._loop.progress.traced.update(path for path, _ in assigned if path != GLOBALS)
        names = dict.fromkeys([*(refusal.names if refusal else ()), *map(assignments.variable_of, assigned)])
        objects: dict[str, list[object]] = {}
        for path in {path for path, _ in assigned if path != GLOBALS} if refusal is None else ():
            with contextlib.suppress(LookupError):
                objects.setdefault(path[0], []).append(self._patcher.object_at(path))
        self._loop.before_change(current, names, objects)
        if refusal is not None:
            remedy = Remedy.PLAIN_LOOP if refusal.is_lasting else Remedy.PLAIN_PASS
            raise Conflict(refusal.reason, refusal.names, remedy, advice=refusal.advice)
        is_by_chance = record.get("is_by_chance", False) and not self._loop.why_strict
        # Steps need each assignment in its turn, and a late patch brings only the last.
        is_seen = self._program.division.breaks_at_home or not self._variables.read_by_steps.isdisjoint(names)
        if (is_seen or is_by_chance) and self._untraced(record):
            raise assignments.conflict_over(assigned[0], Remedy.ADAPT)
        if is_by_chance:  # A loop that proves dependent is to draw the plain loop's numbers.
            raise assignments.conflict_over(assigned[0], Remedy.PLAIN_PASS)

    def _check_failure(self, current: Pass) -> None:
        """Raise if a pass may have failed only because it ran in a worker, or ran ahead."""
        assert current.failure is not None
        error = current.failure.error
        if not self._loop.why_strict and (
            isinstance(error, TransferError) or devices.is_out_of_memory(error)
        ):
            raise transfer_conflict(error, Remedy.PLAIN_PASS)
        # A step may have been meant to prepare what the work lacks. To find out must not cost a long run.
        is_cheap = current.index == 0 or (current.failure.seconds or 0) < _QUICK_FAILURE
        if is_cheap and not self._loop.needs_workers and not isinstance(error, Error):
            for step, plan in zip(self._program.steps, self._plan.steps, strict=True):
                if plan.is_exposed and (step.may_fill or self._variables.at_risk_from(step)):
                    reason = (
                        f"the work raises {type(error).__name__} without a line that needs `{step.source}`"
                    )
                    raise Conflict(reason, [step.source], Remedy.PLAIN_PASS, lines=[step.line])
        has_peeks = any(step.is_peek for step in self._program.steps)
        has_changed = any(index >= self._start for index in self._loop.progress.changed.values())
        is_speculative = current.index > self._start and (self._stale or has_peeks or has_changed)
        if is_speculative and not isinstance(error, Error):
            raise Conflict(f"pass {current.index} fails where it runs ahead", (), Remedy.ADAPT)

    def _untraced(self, record: Record) -> list[Place]:
        """The places that the pass has changed, and whose reads this round's passes do not report."""
        return [each for each in record.get("assigned", ()) if each[0] not in {GLOBALS, *self._plan.traced}]

    def _changed_elsewhere(self, *, thorough: bool) -> list[str]:
        """The variables that something unknown has changed. Raises unless later passes are all it affects."""
        names = self._variables.changed_at_all(thorough=thorough)
        is_exposed = any(step.is_exposed for step in self._plan.steps)
        if names and (is_exposed or not all(map(self._variables.is_checked_always, names))):
            reason = (
                f"`{names[0]}` changes in the notebook while the loop runs, and the passes' work reads it"
            )
            raise LateConflict(reason, names)
        return names
