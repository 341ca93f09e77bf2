"""The one way to make a call: describe it in a `Request`, and give `prepare` a sink for its results."""

import itertools
from collections.abc import Callable, Mapping, Sequence, Set
from typing import NamedTuple

from nbgpu import _devices as devices
from nbgpu._calls.call import CallHandle, Request, Snapshot
from nbgpu._calls.results import ResultList
from nbgpu._calls.setup_copies import changed_since
from nbgpu._capture.graph import Graph
from nbgpu._capture.items import ListPacker
from nbgpu._capture.late_items import LatePacker
from nbgpu._capture.surroundings import add_module_state, add_patches
from nbgpu._capture.unnamed import Unnamed
from nbgpu._capture.unseen_files import may_use_unseen_files
from nbgpu._devices.placement import gpu_for_results, gpu_of_variables
from nbgpu._engine.call import Sink
from nbgpu._engine.engine import Engine
from nbgpu._engine.lasting import Lasting, SetupStep
from nbgpu._engine.outlook import Outlook
from nbgpu._environment.context import for_replay
from nbgpu._environment.modules import history
from nbgpu._environment.patches import patches
from nbgpu._environment.seeds import Seed
from nbgpu._protocol.messages import Plan
from nbgpu._tracking.code_version import CodeVersion
from nbgpu._tracking.tracker import Tracker
from nbgpu._transfer.memory.chunks import for_queue
from nbgpu._transfer.memory.gpu_map import GpuUse
from nbgpu._transfer.memory.payload import Payload
from nbgpu._transfer.memory.routing import gpu_use, make_payloads
from nbgpu._transfer.pickling.definitions import is_import
from nbgpu._transfer.result_placement import ResultPlacement
from nbgpu._util.errors import warn

_numbers = itertools.count(1)


class Uses(NamedTuple):
    """The variables that a call's code reads. A checkpoint's recipe is made from them."""

    variables: Mapping[str, object]  # the notebook's, which are sent
    for_lasting: Mapping[str, object]  # those that lasting functions may read
    undefined: Set[str]  # the names that neither the notebook nor the workers have
    lasting: frozenset[str]  # the workers' own names
    steps: list[SetupStep]  # that have made those lasting names


class ResultSink(Sink):
    """A sink that also chooses which items run. `results` has their slots, if they get any."""

    def __init__(self, results: ResultList | None = None) -> None:
        self.tracker = Tracker(keeps_output=False) if results is None else results._tracker
        self.results = results
        self.notices: list[str] = []  # lines to show under the cell

    def select(
        self, request: Request, placement: ResultPlacement, uses: Callable[[], Uses]
    ) -> tuple[Sequence[int], Seed | None]:
        """The positions of the items to run, and their seed."""
        return range(len(request.items or ())), request.seed


def prepare(engine: Engine, request: Request, sink: ResultSink) -> CallHandle:
    """Take a snapshot of what the request needs from the notebook. The call is then ready to submit."""
    return _prepare(engine, request, sink)[0]


def prepare_growing(engine: Engine, request: Request, sink: ResultSink) -> tuple[CallHandle, LatePacker]:
    """Prepare a call whose items are added while it runs. Gives also what packs those."""
    call, graph, shared = _prepare(engine, request, sink)
    return call, LatePacker(graph, shared, engine.lasting.needs, is_live=request.is_live)


def _prepare(engine: Engine, request: Request, sink: ResultSink) -> tuple[CallHandle, Graph, Payload]:
    work, options, items = request.work, request.options, request.items or ()
    backend, lasting = engine.backend, engine.lasting
    engine.check_thread()
    unsettled = engine.unsettled
    if unsettled is not None:
        unsettled.wait_for_end()
        engine.unsettled = None
    route = backend.begin_routes()
    imports = lasting.shared_imports(work.namespace)
    workers_own = lasting.names() if request.lasting is None else request.lasting
    hiding = (workers_own - imports) | lasting.attributes()
    graph = work.capture(route, hiding, options["share"] or ())
    packer = ListPacker(graph)
    gpu = gpu_for_results(backend.notebook_gpus, backend.assignments if backend.is_local else ())
    placement = ResultPlacement(gpu.index if gpu else None, options["to"], streaming=request.yields)

    def uses() -> Uses:
        packer.pack_all(items, range(len(items)))  # The items' own functions count too.
        return _uses(graph, lasting)

    positions, seed = sink.select(request, placement, uses)
    body = work.body.code if work.body else work.function
    if engine.takes_outlook and _is_likely_gpu_work(engine, request, graph, body):
        count = request.length if request.items is None else len(positions)
        if count is None or count > 0:
            engine.expect(Outlook(count, request.reads_data, backend.context(graph.imports)))
    # Only while the caller waits does its GPU memory stay as it is, so that workers may read it in place.
    if not (options["background"] or request.yields or request.outlives_wait):
        graph.route = backend.route_out()
    shared, payloads, lent, use = _copy_data(packer, graph, request, positions, lasting)
    if work.runner.lands_with_variables:  # Only now are all the variables known.
        gpu = gpu_of_variables(backend.notebook_gpus, use.named, use.holding) or gpu
        placement = ResultPlacement(gpu.index if gpu else None, options["to"], streaming=request.yields)
    if options["background"]:  # Many such calls may be queued, each with the same variables.
        shared = for_queue(shared)
        payloads = [for_queue(each) if type(each) is Payload else each for each in payloads]
    for text in work.warnings(graph):
        warn(text)
    context = backend.context(graph.imports)
    unnamed, idle = Unnamed(graph), patches.notebooks.idle
    plan = Plan(
        call=next(_numbers),
        runner=work.runner,
        graph=shared,
        entries=graph.entries(),
        gpu_use=use,
        imports=graph.submodules(),
        sources=graph.sources,
        context=for_replay(context) if request.is_setup else context,
        seed=seed,
        route_home=backend.route_home(None if options["to"] == "cpu" else gpu),
        unreplayed={name: calls for name, calls in lasting.unreplayed.items() if name not in imports},
        folder=sink.tracker.root,
        idle=idle,
        # A step is replayed when its call has ended, and can then ask nothing.
        effects=None if request.stores is None else patches.notebooks.effects(history.notebooks, idle),
        modules=graph.modules.names(),
        unnamed=frozenset(unnamed.definitions),
        lasting_read=frozenset(graph.lasting_read),
        stores=request.stores,
        is_broadcast=request.workers is not None,
        returns_names=request.returns_names,
        returns_value=request.returns_value,
        stop_at_failure=not options["keep_going"],
        announce=options["timeout"] is not None,
        debug=request.debug,
        has_neighbours=engine.workers.most > 1,
        is_single=not work.runner.audits
        and (0 < len(positions) <= engine.workers.size or options["isolate"]),
        isolate=options["isolate"],
    )
    snapshot = Snapshot(plan, payloads, positions, lent, list(graph.definitions))
    sink.tracker.code = CodeVersion(body, [*graph.definitions, *graph.modules.code()])
    call = CallHandle(engine, request, snapshot, placement, sink, sink.results)
    call.supply, call.uses_unseen_files = unnamed.pack, may_use_unseen_files(graph, body)
    size = sum(block.size for block in shared.blocks)
    call.likeness = hash(getattr(body, "__code__", body if work.body else type(body))), size.bit_length()
    if request.stores is not None:
        lasting.code = lasting.code | {id(each): each for each in graph.modules.code()}
    stale = []
    if graph.lasting_read and not request.is_setup:
        stale = changed_since(lasting.steps_behind(graph.lasting_read), work.namespace)
    if request.workers is None:
        lasting.built_up |= work.write_backs() & graph.lasting_read
    for text in [*_hidden(graph), *_not_copied(graph), *stale]:
        call.reporter.warning(text)
    for text in sink.notices:
        call.reporter.notice(text)
    return call, graph, shared


def _is_likely_gpu_work(engine: Engine, request: Request, graph: Graph, body: object) -> bool:
    """Whether the notebook itself uses a GPU, and the call is one that any number of workers could share."""
    is_shared = request.workers is None and not (request.debug or request.options["isolate"])
    uses_gpu = any(devices.has_context(gpu.index) for gpu in engine.backend.notebook_gpus)
    return is_shared and uses_gpu and not may_use_unseen_files(graph, body)


def _uses(graph: Graph, lasting: Lasting) -> Uses:
    names, namespace = lasting.names(), graph.namespace
    read = frozenset(names if graph.dynamic else graph.lasting_read | (graph.unbound & names))
    steps = lasting.steps_behind(read)
    needs = {name for step in steps for name in step.needs if name in namespace} - names
    for_lasting = {name: namespace[name] for name in needs}
    return Uses(graph.captured, for_lasting, graph.unbound - names, read, steps)


def _copy_data(
    packer: ListPacker, graph: Graph, request: Request, positions: Sequence[int], lasting: Lasting
) -> tuple[Payload, list[object], list[object], GpuUse]:
    """Finish the graph, and copy the arrays' memory.

    Gives the graph's payload, each item's, what must stay alive meanwhile, and the GPUs that they use.
    """
    items = request.items or ()
    drafts = packer.pack_all(items, positions)
    if graph.dynamic:
        graph.add_names_in([*graph.captured.values(), *items])
    if graph.lasting_read:
        graph.add_globals((), if_possible=sorted(lasting.needs))
    add_module_state(graph, lasting.code.values())
    add_patches(graph, is_lasting=request.stores is not None)
    all_drafts = [graph.draft(), *drafts.values()]
    of_items = (("items", view) for draft in drafts.values() for view in draft.views)
    (shared, *packed), lent = make_payloads(
        all_drafts, graph.route, again=True, labels=lambda: [*graph.labelled_views(), *of_items]
    )
    payloads = list(items)
    for position, payload in zip(drafts, packed, strict=True):
        payloads[position] = payload
    return shared, payloads, lent, gpu_use(all_drafts)


def _not_copied(graph: Graph) -> list[str]:
    """A notice about the variables for which each worker takes its own module's object."""
    listed = ", ".join(f"`{name}`" for name in sorted(set(graph.by_reference)))
    return [f"{listed} is not sent: each worker has its own, in the module that made it."] if listed else []


def _hidden(graph: Graph) -> list[str]:
    """A notice about lasting names that the notebook has too. The same import in both is no clash."""
    names = sorted(graph.lasting_read & graph.namespace.keys())
    listed = ", ".join(f"`{name}`" for name in names if not is_import(graph.namespace[name]))
    return [f"the workers' lasting {listed} hides the notebook's, which is not sent."] if listed else []
