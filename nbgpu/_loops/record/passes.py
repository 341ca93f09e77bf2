"""Runs one pass of a loop in a worker, and gives its record."""

import contextlib
import weakref
from collections.abc import Container, Iterator
from time import perf_counter
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any, cast

from nbgpu import _devices as devices
from nbgpu._code.names import COMPILERS_OWN
from nbgpu._environment.modules import in_place
from nbgpu._loops.files.claims import Claims
from nbgpu._loops.files.stand_ins import stand_ins
from nbgpu._loops.plan import LoopPlan
from nbgpu._loops.record import first_warnings
from nbgpu._loops.record.audit import Audit, Originals, Refused
from nbgpu._loops.record.log_handlers import LogHandlers
from nbgpu._loops.record.networks import NetworkHooks
from nbgpu._loops.record.pass_files import PassFiles, UnsharedFiles
from nbgpu._loops.record.recorder import Recorder, Unsendable
from nbgpu._loops.record.running_pass import RunningPass
from nbgpu._loops.record.seeding import Seeding
from nbgpu._loops.records import FORMAT, FileReport, Record, Refusal
from nbgpu._objects.ledger import is_same, label, reachable
from nbgpu._protocol.messages import BINDING
from nbgpu._transfer.memory.mapping_cache import PrivateMapping
from nbgpu._transfer.pickling.exceptions import pack_error
from nbgpu._util.errors import Error, TransferError
from nbgpu._worker import outcomes
from nbgpu._worker.copies import Copies
from nbgpu._worker.groups import Group
from nbgpu._worker.namespace import Namespace

_ABSENT = object()
_SHARE_FOR_DRAWS = 0.01  # of the time


def note_originals(
    plan: LoopPlan,
    names: dict[str, Any],
    group: Group,
    foreign: Container[int],
    mappings: list[PrivateMapping],
) -> None:
    """Give a group that has just been opened its `Originals`. `foreign` has the ids of others' objects.

    The variables of `--copy` are left out: they are the pass's own, like any that it makes.
    """
    bound = [name for entry in group.entries for name in entry.binds if name in names]
    variables = {name: names[name] for name in bound if name not in plan.copied}
    variables |= {} if plan.copied else _bound_in_modules(group)  # A module may be among the copied.
    copied = reachable(names[name] for name in bound if name in plan.copied)
    is_tracked = not group.entries[0].is_read_only
    group.notes = Originals(variables, _Either(copied, foreign), mappings, is_tracked=is_tracked)


class PassRecorder:
    """Runs the passes that one worker gets of one round."""

    def __init__(self, plan: LoopPlan, code: CodeType) -> None:
        self._plan, self._code = plan, code
        self._claims: Claims | None = None
        self._handlers = LogHandlers(plan.log_files)
        self._hooks = NetworkHooks()
        self._stand_ins = [*stand_ins(), self._handlers.stand_in, first_warnings.stand_in()]
        self._look_for_draws_at = 0.0
        with contextlib.suppress(OSError):  # The journal is on another machine, or its loop is over.
            if plan.files is not None:
                self._claims = Claims(plan.files.journal)
                weakref.finalize(self, self._claims.journal.close).atexit = False

    def record(self, copies: Copies, index: int, item: Any, *, is_last: bool) -> Record:
        plan = self._plan
        files: PassFiles | UnsharedFiles
        if self._claims and plan.files:
            files = PassFiles(self._claims, plan.files, index, self._stand_ins)
        else:
            files = UnsharedFiles()
        try:
            self._handlers.begin()
            record = self._record(copies, index, item, files, is_last=is_last)
        finally:
            changes = self._handlers.end()
        if changes:
            record["log_handlers"] = changes
        return record

    def _has_drawn(self, seeding: Seeding) -> bool:
        """Whether the pass has used a stream that it has not seeded. Of quick passes, only some are asked."""
        start = perf_counter()
        if start < self._look_for_draws_at:
            return False
        has_drawn = seeding.has_drawn_unseeded()
        self._look_for_draws_at = start + (perf_counter() - start) / _SHARE_FOR_DRAWS
        return has_drawn

    def _record(
        self, copies: Copies, index: int, item: Any, files: PassFiles | UnsharedFiles, *, is_last: bool
    ) -> Record:
        """Run the work of one pass on the worker's copy, and check what it has done to that."""
        plan, names = self._plan, copies.globals
        given = [*plan.inputs, *plan.counters]
        values = dict(zip(given, [item] if len(given) == 1 else item, strict=True))
        known: list[Originals] = [group.notes for group in copies.all_groups]
        modules = {name: SimpleNamespace(**state) for name, state in _module_state(plan, copies)}
        extra = Originals(
            _with_item(plan, copies) | modules,
            skip=_Either(*(part.ledger.nodes for part in known), in_place.own_parts),
        )
        if any(part.networks.members for part in (*known, extra)):
            self._hooks.install(copies.until_closed)
        audit = Audit(plan, names, known, extra, self._hooks)
        names.update(values)
        before = dict(names)
        current = RunningPass(plan, names, audit, Recorder(audit, values), files, self._handlers)
        refusal = report = failure = None
        try:
            try:
                with current.running(), audit.following(index):
                    report, failure = _run_body(plan, self._code, names, current)
                    unbound = current.end(is_last)
            except (Exception, Unsendable) as error:
                audit.check_lists(error)
                raise
            audit.check_lists(failure)
            audit.finish_contracts()
            for name, state in _module_state(plan, copies):
                if name in modules:
                    vars(modules[name]).clear()
                    vars(modules[name]).update(state)
            audit.conclude([*(group.notes for group in copies.suspects()), extra])
            if audit.overwrites:
                _add_late_patches(current)
            _check(plan, copies.namespace, current, before)
        except Refused as refused:
            refusal, unbound = Refusal(*refused.args), {}
        except Unsendable as error:
            raise TransferError(
                f"The loop's bookkeeping needs a value that cannot be sent to the notebook: {error.reason}.\n"
                "Keep only the parts that you need."
            ).with_traceback(error.__traceback__) from None
        recorder = Recorder(audit, {}) if refusal else current.recorder
        record: Record = {
            "format": FORMAT,
            "shape": plan.shape,
            "counters": tuple(values[name] for name in plan.counters),
            "events": recorder.events,
            "places": recorder.places,
            "leaves": recorder.leaves,
            "with_history": recorder.with_history,
            "size": recorder.size
            + (len(report["touched"]) + sum(len(each[2]) for each in report["appended"]) if report else 0),
            "has_broken": current.has_broken and not (refusal or failure),
            "is_full": is_last or current.has_broken or not plan.always_bound & plan.results,
            "unbound": unbound,
            "overwritten": list(audit.facets.overwritten),
            "used": list(audit.facets.used),
            "changed": list(audit.facets.changed),
            "generators": audit.drawn_from,
            "files": files.uses,
            "refusal": refusal,
        }
        if report is not None:
            record["file_report"] = report
        if failure is not None and refusal is None:
            record["error"] = pack_error(outcomes.raisable(failure))
            record["is_only_told"] = not (plan.is_caught or files.stage)
        if set(audit.drawn_from) - audit.reseeded.keys() or self._has_drawn(current.seeding):
            record["has_drawn"] = True
        if plan.since:
            record["since"] = plan.since
        if audit.reseeded:
            record["reseeded"] = audit.reseeded
        if recorder.views:
            record["views"] = recorder.views
        if audit.overwrites:
            record["assigned"], record["reads"] = audit.overwrites.changed(), audit.overwrites.reads()
            if audit.overwrites.builds_on_state():
                record["is_by_chance"] = bool(audit.drawn_from) or current.seeding.has_drawn_unseeded()
            audit.overwrites.restore()
        return record


def _run_body(
    plan: LoopPlan, code: CodeType, names: dict[str, Any], current: RunningPass
) -> tuple[FileReport | None, Exception | None]:
    """Run the body. Gives its use of files, and its error where the notebook needs a record in spite of that.

    It does if the cell may catch the error, if a step may have ended the pass before it, or one tells of it.
    """
    files = current.files
    try:
        files.start()
        eval(code, names)
    except BaseException as error:
        is_the_codes = isinstance(error, Exception) and not isinstance(error, Error)
        is_needed = plan.is_caught or files.stage or current.has_told_of_error
        if not (plan.records_failures and is_needed and is_the_codes):
            files.finish(error)
            raise
        report = files.finish(None)
        current.caught()
        if devices.is_out_of_memory(error) or devices.pending_error(()):
            raise
        return report, cast(Exception, error)
    return files.finish(None), None


def _add_late_patches(current: RunningPass) -> None:
    """Record the assignments that the audit has found, or refuse those that cannot be sent."""
    try:
        current.recorder.add_late_patches()
    except Unsendable:
        for path, _ in current.audit.overwrites.changed():
            current.audit.refused.setdefault(path[0], label(path))


def _bound_in_modules(group: Group) -> dict[str, object]:
    """The values that a group gives the user's modules and their classes, by their import paths."""
    bindings = (entry.value for entry in group.entries if entry.name == BINDING and entry.value.is_users)
    return {
        f"{home.module}:{'.'.join([*home.steps, key])}": value
        for home, values, *_ in bindings
        for key, value in values.items()
        if all(type(step) is str and step.isidentifier() for step in (*home.steps, key))
        and not any(step.endswith("__") for step in home.steps)
    }


def _with_item(plan: LoopPlan, copies: Copies) -> dict[str, object]:
    """The globals that only the item's own functions need, and that came with it."""
    names, known = copies.globals, copies.names
    new = names.keys() - known.keys() - copies.namespace.compilers - plan.copied
    return {name: names[name] for name in sorted(new)}


def _module_state(plan: LoopPlan, copies: Copies) -> Iterator[tuple[str, dict[str, object]]]:
    """The variables of the user's modules and their classes, by their name or their import path."""
    if not copies.attributes:
        return
    names = copies.globals
    aliases = {id(vars(value) if type(value) is ModuleType else value): name for name, value in names.items()}
    for home, holder, values in copies.attributes.state():
        name = aliases.get(id(holder), f"{home.module}:{'.'.join(map(str, home.steps))}")
        if name not in plan.copied and name not in copies.namespace.lasting:
            yield name, values


def _check(plan: LoopPlan, namespace: Namespace, current: RunningPass, before: dict[str, object]) -> None:
    """Raise `Refused` if the pass has changed what it must not, or has bound a global that is not its own."""
    refused = current.audit.refused
    own = plan.results | plan.copied | plan.echoed | plan.assigned_globals | namespace.arrived
    now = namespace.globals
    rebound = [name for name, value in now.items() if before.get(name, _ABSENT) is not value]
    for name in {*rebound, *(before.keys() - now.keys())} - own:
        is_ours = (
            not name.isidentifier() or COMPILERS_OWN.search(name) or (name[0] == "_" and name not in before)
        )
        if not is_ours and not is_same(before.get(name, _ABSENT), now.get(name, _ABSENT)):
            refused.setdefault(name, name)
    if (refusal := current.audit.refusal()) is not None:
        raise Refused(*refusal)
    for place in current.recorder.unpatchable:
        reason = f"a pass changes `{place}` in a way that cannot be repeated on the notebook's own object"
        raise Refused([place.partition(".")[0].partition("[")[0]], reason)


class _Either:
    """Contains whatever one of its containers does."""

    def __init__(self, *containers: Container[int]) -> None:
        self._containers = containers

    def __contains__(self, key: object) -> bool:
        return any(key in each for each in self._containers)
