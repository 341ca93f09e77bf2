"""Calls that run once in each worker: setup steps, %%gpu_all, and the ranks of `spawn`."""

import dataclasses
import functools
import uuid
import weakref
from collections.abc import Callable, Sequence
from types import FunctionType, MethodType
from typing import Any

from nbgpu._backends.interface import gpus_of
from nbgpu._calls.call import CallHandle, Request
from nbgpu._calls.options import DEFAULTS, Options, with_defaults
from nbgpu._calls.prepare import Uses, prepare
from nbgpu._calls.results import ResultList
from nbgpu._calls.setup_copies import mark
from nbgpu._calls.sinks import ListSink
from nbgpu._capture.work import Work
from nbgpu._code.names import closure_of
from nbgpu._devices import process_group
from nbgpu._engine.call import Call
from nbgpu._engine.engine import Engine
from nbgpu._engine.lasting import Lasting, SetupStep
from nbgpu._environment.seeds import Seed, choose_seed
from nbgpu._protocol.runners import NO_ARGUMENTS
from nbgpu._transfer.pickling.pickler import is_plain
from nbgpu._transfer.result_placement import ResultPlacement
from nbgpu._util import is_whole
from nbgpu._util.errors import OptionError, add_note


def for_each(
    work: Work,
    workers: Sequence[int],
    arguments: Sequence[tuple[Any, ...]] = (),
    options: Options = DEFAULTS,
    **fields: Any,
) -> Request:
    """The request to run `work` once in each of `workers`. `fields` are further ones of `Request`."""
    items: list[Any] = [(each, {}) for each in arguments] or [NO_ARGUMENTS] * len(workers)
    return Request(work, options, items, choose_seed(options["seed"]), "worker", workers, **fields)


class _SetupSink(ListSink):
    """Records a setup step that has run in every worker."""

    def __init__(
        self,
        lasting: Lasting,
        workers: Sequence[int],
        replaces: SetupStep | None,
        identity: object,
        cell_id: str | None,
    ) -> None:
        super().__init__(ResultList._awaiting(list(workers)))
        self._lasting, self._replaces = lasting, replaces
        self._identity, self._cell_id = identity, cell_id

    def select(
        self, request: Request, placement: ResultPlacement, uses: Callable[[], Uses]
    ) -> tuple[Sequence[int], Seed | None]:
        from nbgpu._checkpoint import details_of_step  # Most calls need not pay for this import.

        used, work = uses(), request.work
        self._reads = used.lasting
        self._copied = {name: (mark(value),) * 2 for name, value in used.variables.items()}
        self._details = details_of_step(work.body, work.function, used.variables)
        return super().select(request, placement, uses)

    def conclude(self, call: Call) -> None:
        super().conclude(call)
        replaces, self._replaces = self._replaces, None
        assert call.plan is not None
        known_by = self._identity, self._cell_id
        step = SetupStep(call.plan, *known_by, call.definitions, self._reads, self._copied, self._details)
        if call.outcome == "done":
            return self._lasting.add_step(step, replaces, call.bound)
        call.reporter.warning("this setup is not kept: the workers have the names that they had before it.")
        if call.has_started and (used := self._lasting.objects(self._reads)):
            self._even_out(call, step, min(used))

    def _even_out(self, call: Call, step: SetupStep, name: str) -> None:
        """Keep all workers alike after a failed step, which may have changed a lasting object in place."""
        lasting = self._lasting
        if len(call.failures) == len(call.policy.pins or ()) and not (call.stopped_as or call.replaced):
            lasting.add_failed_step(step)
        elif lasting.has_unreplayed_state or lasting.built_up:
            call.reporter.warning(
                f"it may have changed `{name}` in some only. %gpu_pool restart evens them out."
            )
        elif call.error is None:
            call.reporter.warning(f"it may have changed `{name}` in some only, so the workers are replaced.")
            call.has_spoilt_workers = True


def setup(
    engine: Engine, work: Work, identity: object, cell_id: str | None = None, *, returns_names: bool = False
) -> None:
    """Run a setup step in every worker, and record it. `identity` is equal for the same step run again."""
    lasting, stores, workers = engine.lasting, work.stores(), range(engine.lasting_workers)
    engine.settle()
    replaces = lasting.same_step(identity, cell_id, stores, work.body.reads.keys() if work.body else set())
    request = for_each(work, workers, stores=stores, returns_names=returns_names, returns_value=False)
    request = dataclasses.replace(request, outlives_wait=True, lasting=lasting.names(before=replaces))
    prepare(engine, request, _SetupSink(lasting, workers, replaces, identity, cell_id)).run()


def setup_function(
    engine: Engine, function: Callable[..., Any], args: tuple[Any, ...], *, returns_names: bool
) -> None:
    """Run `function(*args)` as a setup step."""
    work = Work.of(function, "call")
    bound = functools.partial(function, *args)
    bound.__name__ = getattr(function, "__name__", "fn")  # type: ignore[attr-defined]
    identity = _step_identity(function, args)
    setup(engine, dataclasses.replace(work, function=bound), identity, returns_names=returns_names)


def all_call(
    engine: Engine, work: Work, options: Options, results: ResultList, distributed: bool
) -> CallHandle:
    """Prepare a %%gpu_all cell. The items of `results` are the workers that run it."""
    lasting, workers = engine.lasting, results._items or []
    engine.settle()
    if distributed:
        _form_group(engine, workers)

    def record(call: Call) -> None:
        lasting.add_unreplayed(call.bound, call.definitions, call.plan.lasting_read if call.plan else set())
        if call.interrupted:  # They may have left a collective half done.
            lasting.group = None
        if call.policy.fail_fast and call.failures and len(workers) > 1:
            fate = _fate_of_names(call)
            add_note(call.failures[0].error, fate)
            call.reporter.warning(fate)

    request = for_each(work, workers, (), options, stores=work.stores(), fail_fast=lasting.group is not None)
    return prepare(engine, request, ListSink(results, record))


def wait_ready(engine: Engine) -> None:
    """Wait until every worker has answered a call."""
    _run_internal(engine, process_group.name, range(engine.lasting_workers))


def chosen_workers(engine: Engine, on: Sequence[int] | None) -> list[int]:
    """The workers that `--on` names, or all."""
    count = engine.lasting_workers
    if on is None:
        return list(range(count))
    if not on or len(set(on)) < len(on) or not all(is_whole(each) and 0 <= each < count for each in on):
        raise OptionError(
            f"--on must list different workers from 0 to {count - 1}, not {','.join(map(str, on))}."
        )
    return list(on)


def _fate_of_names(call: Call) -> str:
    if not call.replaced:
        return "This failure has replaced no worker, so each has kept its names."
    replaced = ", ".join(map(str, sorted(call.replaced)))
    return (
        f"Worker {replaced} had to be replaced, and has lost the names that %%gpu_all cells bound; any "
        "others have kept theirs. Run those cells again, the first with --distributed."
    )


def _form_group(engine: Engine, workers: Sequence[int]) -> None:
    """Make these workers the ranks of a torch.distributed group, unless they still are."""
    lasting, backend = engine.lasting, engine.backend
    members = f" {list(workers)}"
    may_exist = lasting.group is not None and lasting.group.endswith(members)
    if may_exist and set(_run_internal(engine, process_group.name, workers)) == {lasting.group}:
        return
    assignments = [gpus_of(backend, worker) for worker in workers]
    library = process_group.library_for([assignment[0] if assignment else None for assignment in assignments])
    lasting.group, name = None, uuid.uuid4().hex + members
    engine.end_groups(workers)
    lasting.read_once = {library: process_group.variables_read_once(library), **lasting.read_once}
    (address,) = _run_internal(engine, process_group.open_rendezvous, workers[:1], [(backend.is_local,)])
    ranks = [(name, address, library, rank, list(workers)) for rank in range(len(workers))]
    _run_internal(engine, process_group.join, workers, ranks, stores=frozenset())
    lasting.group = name


def _run_internal(
    engine: Engine,
    function: Callable[..., Any],
    workers: Sequence[int],
    arguments: Sequence[Any] = (),
    **plan: Any,
) -> ResultList:
    """Run a function of nbgpu's own. It draws nothing from the notebook's generators."""
    results: ResultList = ResultList._awaiting(list(workers))
    request = for_each(
        Work.of(function, "call"), workers, arguments, with_defaults(seed=0), fail_fast=True, **plan
    )
    prepare(engine, request, ListSink(results)).run()
    return results


class _SameObject:
    """Compares equal for the same object only. An `id` would not do: a freed one may be used again."""

    def __init__(self, value: object) -> None:
        self._get: Callable[[], object]
        try:
            self._get = weakref.ref(value)  # so that a tensor's memory is not held
        except TypeError:
            self._get = lambda: value

    def __eq__(self, other: object) -> bool:
        value = self._get()
        return isinstance(other, _SameObject) and value is not None and value is other._get()


def _step_identity(function: Any, args: tuple[object, ...]) -> object:
    """A value that is equal for a setup function run again with the same inputs, which keeps its place."""
    if isinstance(function, functools.partial):
        keywords = {name: _identity(value) for name, value in function.keywords.items()}
        return _step_identity(function.func, (*function.args, *args)), keywords
    if isinstance(function, MethodType):
        return _step_identity(function.__func__, (function.__self__, *args))
    given = [_identity(arg) for arg in args]
    if "<" not in getattr(function, "__qualname__", "<nameless>"):
        return getattr(function, "__module__", None), function.__qualname__, given
    if isinstance(function, FunctionType):  # A loop or a factory makes many of these from one code.
        defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        held = *defaults, *dict(closure_of(function)).values()
        return function.__code__, [_identity(value) for value in held], given
    return _SameObject(function), given


def _identity(value: object) -> object:
    return value if is_plain(value) else _SameObject(value)
