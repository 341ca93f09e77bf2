"""One call as a worker has it: gives each item its own copy of the globals, and runs it there."""

import math
import threading
from time import monotonic
from typing import Any

from nbgpu._environment.modules.attributes import Attributes
from nbgpu._protocol.messages import Hello, Plan
from nbgpu._transfer.memory import gpu_map
from nbgpu._transfer.memory.buffers import BufferCache
from nbgpu._transfer.memory.payload import Payload
from nbgpu._transfer.pickling.preamble import import_submodules, register_sources
from nbgpu._util.errors import Error, TransferError, type_and_text
from nbgpu._worker.cached_calls import CachedCalls
from nbgpu._worker.copies import Copies
from nbgpu._worker.namespace import Namespace

_WORTH_A_REMARK = 0.2  # seconds spent on copies
_NEGLIGIBLE = 50e-6  # seconds per item; running any item costs about half as much, so no advice would help
_THREADS_GRACE = 5.0  # seconds


class OpenCall:
    """A call whose plan has come. It makes its `Copies` at the first item, and drops them at `close`."""

    def __init__(self, plan: Plan, namespace: Namespace, hello: Hello, cached: CachedCalls) -> None:
        self.plan = plan
        self.before: dict[str, Any] | None = None  # the lasting names before this setup step
        self.attributes = Attributes()
        self.last: int | None = None  # as in `Batch`
        self.gpus = gpu_map.for_worker(hello.devices, hello.usual_places, plan.gpu_use)
        self._namespace = namespace
        self._worker = hello.worker
        self._buffers = BufferCache(self.gpus, repeated=plan.stores is None)
        self._cached = cached
        self._buffers.keep_calls = cached.make if plan.stores is None else None
        self._blank: dict[str, Any] = {}
        self._lost: set[str] = set()  # names that %%gpu_all bound in an earlier process of this worker
        self._watched: list[str] = []  # the lasting names that items read
        self._copies: Copies | None = None
        self._threads: list[threading.Thread] = []
        self._broken_promises: list[str] = []
        register_sources(plan.sources)

    @property
    def gpu_bytes(self) -> int:
        """The size of the copy that items may change, on the worker's GPUs."""
        return self._copies.gpu_bytes if self._copies else 0

    def enter(self) -> None:
        """Make this the call whose names the worker has, after another one or none."""
        calls = ((name, by_worker.get(self._worker)) for name, by_worker in self.plan.unreplayed.items())
        self._lost = {
            name for name, call in calls if call is not None and call not in self._namespace.calls_run
        }
        self._blank = self._namespace.between_items(
            self._lost, self.plan.call if self.plan.stores is None else math.inf
        )
        self._namespace.reset(self._blank)
        self._threads = threading.enumerate()
        is_item = self.plan.stores is None and not self.plan.runner.audits
        self._watched = sorted(self.plan.lasting_read & self._blank.keys()) if is_item else []

    def prepare(self, item: object) -> object:
        """Fill the globals with a copy that is as it was sent, and give the item, unpickled if need be."""
        self._namespace.arrived.clear()
        try:
            copies = self._ready_copies()
            return copies.open_item(item) if type(item) is Payload else item
        except Exception as error:
            if isinstance(error, Error) or "out of memory" in type_and_text(error):
                raise
            raise TransferError(
                f"What the cell uses cannot be rebuilt in the worker: {type_and_text(error)}\n"
                "Create that object there with %%gpu_setup."
            ) from error

    def run(self, index: int, item: Any) -> object:
        """Have the plan's runner run a prepared item."""
        assert self._copies is not None
        try:
            return self.plan.runner.run(self._copies, index, item, is_last=index == self.last)
        except NameError as error:
            if error.name not in self._lost:
                raise
            raise Error(
                f"`{error.name}` was bound by %%gpu_all, which is never replayed, and worker {self._worker} "
                "is a new process since then. Run that cell again, or bind the name with %%gpu_setup."
            ).with_traceback(error.__traceback__) from None

    def clean_up(self) -> str | None:
        """Drop what the item has bound. Gives a warning about what it has done, if it deserves one."""
        warning = self._rebinding_warning() if self._watched else None
        if threading.enumerate() != self._threads:
            warning = self._isolate_from_threads() or warning
        if self._copies is not None and (self._copies.warning or self._copies.is_outdated):
            warning, self._copies.warning = warning or self._copies.warning, None
            if self._copies.is_outdated:
                self._broken_promises = self.broken_promises()
                self.close()
        if self._copies is None:
            self._namespace.reset(self._blank)
            return warning
        if self.attributes:
            self.attributes.undo_item()
        self._namespace.reset(self._copies.names)
        if self._cached.caches:
            self._cached.after_item()
        self._copies.after_item()
        return warning

    def close(self) -> None:
        """Drop the copy."""
        copies, self._copies = self._copies, None
        self._cached.clear()
        self.attributes.close()
        self._namespace.reset(self._namespace.between_items())
        if copies is not None:
            copies.close()

    def broken_promises(self) -> list[str]:
        """The variables that `share` names, and that items have changed here."""
        names, self._broken_promises = self._broken_promises, []
        return names + (self._copies.broken_promises() if self._copies else [])

    def costly_copy(self, work: float, items: int) -> str | None:
        """Advice on what has cost more to copy, check or load again than the `work` of `items` so far."""
        copies, least = self._copies, max(work, items * _NEGLIGIBLE, _WORTH_A_REMARK)
        for name, microseconds in self._cached.costs.most_common(1):
            if microseconds / 1e6 > max(work / 2, _WORTH_A_REMARK):  # The work includes these calls.
                return (
                    f"`{name}` is cached, but runs again for each item, as items change what it reads or "
                    "returns. To have one value for all items, bind it with %%gpu_setup."
                )
        if copies is None:
            return None
        if copies.item_cost > least:
            return (
                "opening each item's own data takes longer than the work. Map over indices, and keep the "
                "data in a variable that the items only read."
            )
        if copies.gpu_cost + sum(group.cost for group in copies.groups) <= least:
            return None
        costliest = max(copies.groups, key=lambda group: group.cost, default=None)
        if self.plan.runner.audits and any(group.was_changed for group in copies.groups):
            return None  # What a pass changes is to come home, which either advice would prevent.
        is_on_gpu = costliest is None or copies.gpu_cost > costliest.cost
        on_gpu = max(self.plan.entries, key=lambda entry: (not entry.is_read_only, entry.gpu_bytes))
        name = on_gpu.label if is_on_gpu or costliest is None else costliest.label
        return (
            f"checking and copying `{name}` for each item takes longer than the work. If items only read it, "
            f"add --share {name if name.isidentifier() else 'NAME'}. Otherwise bind it once with %%gpu_setup."
        )

    def _ready_copies(self) -> Copies:
        try:
            if self._copies is not None:
                self._copies.renew()
                return self._copies
            import_submodules(self.plan.imports)
            copies = Copies(self.plan, self._buffers, self._namespace, self._blank, self.attributes)
            copies.open()
            self._copies = self._cached.copies = copies
            copies.always_watches = bool(self._cached.caches)
            return copies
        except BaseException:  # It may be half opened.
            self._broken_promises = self.broken_promises()
            self.close()
            raise

    def _rebinding_warning(self) -> str | None:
        """A warning if the item has assigned to a lasting name, which later items will not see."""
        now = self._namespace.globals
        for name in self._watched:
            if name in now and now[name] is not self._blank[name]:
                self._watched = []
                return (
                    f"An item has assigned to the lasting name `{name}`, which holds only until that item "
                    "ends. To build on it, keep a list or a tensor there and change that in place. For a "
                    "value of the item's own, use another name."
                )
        return None

    def _isolate_from_threads(self) -> str | None:
        """Keep the threads that an item has left running from the next item's globals. Warn where that fails.

        The threads are left the old dict, and the worker takes a new one. If lasting functions are tied to
        the old one, it waits a while for the threads to end.
        """
        namespace, earlier = self._namespace, self._threads
        left = [each for each in threading.enumerate() if each not in earlier and namespace.runs_in(each)]
        if left and self.plan.stores is None and not namespace.has_lasting_functions:
            self._broken_promises = self.broken_promises()
            namespace.abandon()
            self.close()
        elif left and self.plan.stores is None:
            deadline = monotonic() + _THREADS_GRACE
            for thread in left:
                thread.join(max(deadline - monotonic(), 0))
        self._threads = threading.enumerate()
        running = [each.name for each in left if each.is_alive() and namespace.runs_in(each)]
        if not running or self.plan.stores is not None:
            return None
        return (
            "An item has left a thread running, which reaches the globals of later items. "
            "Join it before the item ends, or add --isolate."
        )
