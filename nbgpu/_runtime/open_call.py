"""One call as a worker has it: gives each item its own copy of the globals, and runs it there."""

import contextlib
import importlib
import linecache
import marshal
from collections import Counter
from time import perf_counter
from types import CodeType, FunctionType
from typing import Any

from nbgpu._capture.graph import FUNCTION, ITEM
from nbgpu._code.body import is_async, run_body
from nbgpu._errors import Error, TransferError, type_and_text
from nbgpu._runtime.awaiting import wait_for
from nbgpu._runtime.messages import Plan
from nbgpu._runtime.namespace import Namespace, unchangeable_functions
from nbgpu._runtime.reach import only_computes
from nbgpu._transfer.arrival import Arrival, Dock
from nbgpu._transfer.parcel import Parcel

_WORTH_A_REMARK = 0.2  # seconds spent on copying one variable


class OpenCall:
    def __init__(self, plan: Plan, namespace: Namespace, worker: int, device: int | None) -> None:
        self.plan = plan
        self.before: dict[str, Any] | None = None  # the lasting names, where the call changes them
        self.only_computes = False
        self._namespace = namespace
        self._worker = worker
        self._code: CodeType | None = marshal.loads(plan.code) if plan.code else None
        self._dock = Dock(device, repeated=plan.stores is None)
        self._item_dock = Dock(device)
        self._item_dock.kept = self._dock.kept
        self._blank: dict[str, Any] = {}
        self._lost: set[str] = set()
        self._graph: Arrival | None = None
        self._function: Any = None
        self._shared_functions: list[FunctionType] | None = None  # set while all items share one graph
        self._filled: dict[str, Any] = {}
        self._copies = 0
        self._copying: Counter[str] = Counter()
        for file, lines in plan.sources.items():
            linecache.cache[file] = (sum(map(len, lines)), None, lines, file)

    def enter(self) -> None:
        """After another call, or none, has run here."""
        calls = ((name, by_worker.get(self._worker)) for name, by_worker in self.plan.unreplayed.items())
        self._lost = {
            name for name, call in calls if call is not None and call not in self._namespace.calls_run
        }
        self._blank = self._namespace.between_items(without=self._lost)
        self._graph = self._shared_functions = None
        self.only_computes = False
        self._namespace.reset(self._blank)

    def prepare(self, item: object) -> object:
        """Fill the globals, and give the item itself."""
        try:
            if self._graph is None:
                self._load_graph()
            if type(item) is not Parcel:
                return item
            return self._load(Arrival(item, self._item_dock, shared=self._graph))[ITEM]
        except Exception as error:
            if isinstance(error, Error) or "out of memory" in type_and_text(error):
                raise
            raise TransferError(
                f"What the cell uses cannot be rebuilt in the worker: {type_and_text(error)}\n"
                "Create that object there with %%gpu_setup."
            ) from error

    def run(self, item: Any) -> object:
        try:
            if self._code is not None:
                value = run_body(self._code, self._namespace.globals, item)
                return wait_for(value) if is_async(self._code) else value
            if self.plan.style == "item":
                return self._function(item)
            return self._function(*item) if self.plan.style == "star" else self._function(*item[0], **item[1])
        except NameError as error:
            if error.name not in self._lost:
                raise
            raise Error(
                f"`{error.name}` was bound by %%gpu_all, which is never replayed, and worker {self._worker} "
                "is a new process since then. Run that cell again, or bind the name with %%gpu_setup."
            ).with_traceback(error.__traceback__) from None

    def clean_up(self) -> None:
        if self._shared_functions is not None and not any(map(vars, self._shared_functions)):
            self._namespace.reset(self._filled)
        else:
            self._graph = self._function = self._shared_functions = None
            self.only_computes = False
            self._namespace.reset(self._blank)

    def judge_reach(self) -> None:
        """Worth asking where many items follow."""
        functions, plan = self._shared_functions, self.plan
        is_ordinary = plan.stores is None and not plan.announce and not plan.debug
        if is_ordinary and functions is not None and (self._code or self._function in functions):
            self.only_computes = only_computes(self._code, functions, self._filled)

    def costly_copy(self, work: float) -> str | None:
        """A variable whose copies have taken longer than the items' `work` so far."""
        for name, seconds in self._copying.most_common(1):
            if seconds > max(work, _WORTH_A_REMARK):
                return name
        return None

    def _load_graph(self) -> None:
        if not self._copies:
            for name in self.plan.imports:
                with contextlib.suppress(ImportError):
                    importlib.import_module(name)
        graph = Arrival(self.plan.graph, self._dock)
        entries = self._load(graph)
        self._graph, self._function = graph, entries.get(FUNCTION)
        self._copies += 1
        if self._copies == 1 and not self.plan.graph.blocks:
            compilers = self._namespace.compilers
            names = {name: value for name, value in self._namespace.globals.items() if name not in compilers}
            blank = self._blank
            added = [value for name, value in names.items() if name not in blank or blank[name] is not value]
            self._shared_functions = unchangeable_functions([*entries.values(), *added])
            self._filled = {} if self._shared_functions is None else names

    def _load(self, arrival: Arrival) -> dict[str, Any]:
        entries: dict[Any, Any] = {}
        while arrival.has_more:
            start = perf_counter()
            name, value = arrival.load()
            entries[len(entries) if name in entries else name] = value
            if name.isidentifier():
                self._namespace.globals[name] = value
                if self._copies:  # the first has imports in it
                    self._copying[name] += perf_counter() - start  # type: ignore[assignment]
        return entries
