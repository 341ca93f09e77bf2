"""Calls that run once in each worker: setup steps, %%gpu_all, and the ranks of `spawn`."""

import dataclasses
import functools
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from nbgpu._api.calls import MapCall
from nbgpu._api.options import Options
from nbgpu._api.preparing import Snapshot, choose_seed
from nbgpu._api.results import Results
from nbgpu._api.sameness import step_identity
from nbgpu._capture.work import Work
from nbgpu._engine.call import Failure
from nbgpu._engine.engine import Engine
from nbgpu._engine.lasting import Step
from nbgpu._errors import OptionError, add_note
from nbgpu._numbers import is_whole
from nbgpu._runtime import group
from nbgpu._scheduler.scheduler import Policy

_NO_ARGUMENTS: Any = ((), {})


class EveryCall(MapCall):
    """One item for each of `workers`."""

    noun = "worker"

    def __init__(
        self,
        snapshot: Snapshot,
        workers: Sequence[int],
        items: Sequence[Any] = (),
        *,
        draws_seed: bool = True,
        **plan: Any,
    ) -> None:
        items = items or [_NO_ARGUMENTS] * len(workers)
        positions = range(len(workers))
        payloads = snapshot.seal(items, positions if items[0] is not _NO_ARGUMENTS else ())
        self.step_plan = snapshot.plan(choose_seed(None if draws_seed else 0), **plan)
        super().__init__(snapshot, self.step_plan, payloads, Results._awaiting(list(workers)), positions)
        self.policy = Policy(batched=False, pins=dict(enumerate(workers)), keep_going=True)
        self.record: Callable[[EveryCall], None] | None = None

    def announce(self, failure: Failure, item: object) -> None:
        add_note(failure.error, f"Raised in worker {failure.worker}.")
        self.reporter.failure(failure.worker, item, failure.error)

    def conclude(self) -> None:
        super().conclude()
        record, self.record = self.record, None
        if record is not None:
            record(self)
        del self.step_plan


def setup(engine: Engine, work: Work, identity: object, cell_id: str | None = None, **plan: Any) -> None:
    """`identity` is equal for the same step run again."""
    lasting, stores = engine.lasting, work.stores()
    replaces = lasting.same_step(identity, cell_id, stores)
    snapshot = Snapshot(engine, work, Options(), waits=False, lasting=lasting.names(before=replaces))
    call = EveryCall(snapshot, range(engine.crew.size), stores=stores, returns_value=False, **plan)
    step = Step(call.step_plan, identity, cell_id, list(snapshot.graph.definitions))

    def record(call: EveryCall) -> None:
        if call.outcome == "done":
            lasting.add_step(step, replaces, call.bound)
        else:
            call.reporter.notice(
                "this setup is not kept: the workers have the names that they had before it."
            )

    call.record = record
    call.run()


def setup_function(
    engine: Engine, function: Callable[..., Any], args: tuple[Any, ...], *, returns_names: bool
) -> None:
    work = Work.of(function, "call")
    bound = functools.partial(function, *args)
    bound.__name__ = getattr(function, "__name__", "fn")  # type: ignore[attr-defined]
    identity = step_identity(function, args)
    setup(engine, dataclasses.replace(work, function=bound), identity, returns_names=returns_names)


def all_call(
    engine: Engine, work: Work, options: Options, on: Sequence[int] | None, distributed: bool
) -> EveryCall:
    lasting, workers = engine.lasting, _chosen(engine, on)
    if distributed:
        _form_group(engine, workers)
    snapshot = Snapshot(engine, work, options, waits=True)
    call = EveryCall(snapshot, workers, stores=work.stores())
    call.fail_fast = lasting.group is not None
    definitions: list[object] = list(snapshot.graph.definitions)

    def record(call: EveryCall) -> None:
        lasting.add_unreplayed(call.bound, definitions)
        if call.interrupted:  # They may have left a collective half done.
            lasting.group = None
        if call.fail_fast and call.failures and len(workers) > 1:
            fate = _fate_of_names(call)
            add_note(call.failures[0].error, fate)
            call.reporter.notice(fate)

    call.record = record
    return call


def wait_ready(engine: Engine) -> None:
    _quietly(engine, group.name, range(engine.crew.size))


def _chosen(engine: Engine, on: Sequence[int] | None) -> Sequence[int]:
    count = engine.crew.size
    if on is None:
        return range(count)
    if not on or len(set(on)) < len(on) or not all(is_whole(each) and 0 <= each < count for each in on):
        raise OptionError(
            f"--on must list different workers from 0 to {count - 1}, not {','.join(map(str, on))}."
        )
    return list(on)


def _fate_of_names(call: EveryCall) -> str:
    if not call.replaced:
        return "Every worker has kept its names."
    replaced = ", ".join(map(str, sorted(call.replaced)))
    return (
        f"Worker {replaced} had to be replaced, and has lost the names that %%gpu_all cells bound; any "
        "others have kept theirs. Run those cells again, the first with --distributed."
    )


def _form_group(engine: Engine, workers: Sequence[int]) -> None:
    lasting, site = engine.lasting, engine.site
    members = f" {list(workers)}"
    may_exist = lasting.group is not None and lasting.group.endswith(members)
    if may_exist and set(_quietly(engine, group.name, workers)) == {lasting.group}:
        return
    seats = [site.seats[worker % len(site.seats)] for worker in workers]
    backend = "nccl" if None not in seats and len(set(seats)) == len(seats) else "gloo"
    lasting.group, name = None, uuid.uuid4().hex + members
    (address,) = _quietly(engine, group.host, workers[:1], [(site.is_local,)])
    ranks = [(name, address, backend, rank, len(workers)) for rank in range(len(workers))]
    _quietly(engine, group.join, workers, ranks, stores=frozenset())
    lasting.group = name


def _quietly(
    engine: Engine,
    function: Callable[..., Any],
    workers: Sequence[int],
    arguments: Sequence[Any] = (),
    **plan: Any,
) -> Results:
    """Run a function of nbgpu's own. It draws nothing from the notebook's generators."""
    snapshot = Snapshot(engine, Work.of(function, "call"), Options(), waits=True)
    call = EveryCall(snapshot, workers, [(each, {}) for each in arguments], draws_seed=False, **plan)
    call.fail_fast = True
    return call.run()
