"""A worker's copy of a call's variables. Each item gets it as sent, and only what changed is opened again.

The variables arrive as one graph: a pickle for each entry, and blocks of memory for the arrays. To open an
entry is to unpickle it. An entry may refer to objects of earlier ones, so entries are opened in order, and
those that share something are opened again together, as a `Group`.

A group serves the next item only if its objects and its memory are unchanged, and nothing else holds a part
of it. The last test compares reference counts, so this module must hold each object equally often at each
count.
"""

import contextlib
import gc
import sys
from collections.abc import Callable, Iterable
from time import perf_counter
from types import FunctionType
from typing import Any

from nbgpu import _devices as devices
from nbgpu._environment.modules import in_place
from nbgpu._environment.modules.attributes import Attributes
from nbgpu._objects.kinds import is_inert
from nbgpu._protocol.messages import BINDING, FUNCTION, ITEM, Entry, Plan
from nbgpu._transfer.memory.buffers import BufferCache, Memory
from nbgpu._transfer.memory.mapping_cache import page_faults
from nbgpu._transfer.memory.payload import Block, Payload, referred
from nbgpu._transfer.pickling.deserializer import Deserializer
from nbgpu._util import byte_size
from nbgpu._util.errors import TransferError, type_and_text
from nbgpu._util.import_hooks import when_imported
from nbgpu._util.process import collector_paused
from nbgpu._worker.garbage import Garbage
from nbgpu._worker.gpu_blocks import GpuBlocks
from nbgpu._worker.groups import Group, OpenEntry, grouped, watched_ids
from nbgpu._worker.namespace import Namespace


class Copies:
    """The opened entries of one call's graph.

    `names` are the globals with which each item begins: `blank`, which the worker has without this call, and
    the names that the entries bind.
    """

    def __init__(
        self,
        plan: Plan,
        buffers: BufferCache,
        namespace: Namespace,
        blank: dict[str, Any],
        attributes: Attributes,
    ) -> None:
        self.names = blank
        self.attributes = attributes
        self.warning: str | None = None
        self.is_outdated = False  # Entries were opened while an item ran, so the next needs a new copy.
        self.function: Any = None
        self.always_watches = False  # Watch even a group that items keep changing.
        self.groups: list[Group] = []
        self.gpu_cost = self.item_cost = 0.0  # seconds, on the GPU's memory and on the items' own data
        self.gpu_bytes = 0  # without those that are read-only
        self.until_closed = contextlib.ExitStack()  # undoes what was set up for the life of this copy
        self._plan, self._buffers, self.namespace, self._blank = plan, buffers, namespace, blank
        self._item_buffers = BufferCache(buffers.gpus)
        self._item_buffers.reusable, self._item_buffers.keep_calls = buffers.reusable, buffers.keep_calls
        self._is_watched = not plan.is_single
        self._entries: list[OpenEntry] = []
        self._read_only: list[Group] = []
        self._memories: dict[int, Memory] = {}
        self._on_gpu: GpuBlocks | None = None
        self._read_only_on_gpu: GpuBlocks | None = None
        self._is_gpu_unwritten = False  # found so at the end of the last item
        self._loading: OpenEntry | None = None
        self._items_refer = False  # An item's own pickle may refer to objects of the copy.
        self._has_item_views = False  # An item's own data views the call's memory.
        self._garbage = Garbage()
        self._faults: object = None  # `page_faults()` when the private mappings were last known unwritten
        self._since = 0.0  # when that was

    @property
    def globals(self) -> dict[str, Any]:
        return self.namespace.globals

    def open(self) -> None:
        """Open all entries for the first time."""
        if self._plan.runner.audits:
            in_place.drop_loads()
        self._open_gpu_blocks()
        with collector_paused():
            while len(self._entries) < _count_to_open(self._plan.entries):  # Opening imports packages.
                self._load_more(_count_to_open(self._plan.entries))
            self._read_only = [Group([entry]) for entry in self._entries if entry.is_read_only]
            self.groups = grouped([e for e in self._entries if not (e.is_read_only or e.has_failed)])
            self._note_opened(self.all_groups)
        for package in {entry.package for entry in self._plan.entries[len(self._entries) :]}:
            self.until_closed.callback(
                when_imported(str(package), lambda _: self._catch_up(_count_to_open(self._plan.entries)))
            )

    def renew(self) -> None:
        """Open again the groups that the last item has changed or stored. The globals must equal `names`."""
        written = set if self._is_gpu_unwritten else self._start_gpu_check()
        self._is_gpu_unwritten = False
        for group in self.groups:
            group.reset_scratch()
        stale = [group for group in self.groups if not group.can_serve_again()]
        if self._plan.graph.blocks:
            self._renew_memory(stale, written)
        elif stale:
            self._close(stale)
        if stale:
            self._garbage.collect()
            with collector_paused():
                for entry in sorted((e for group in stale for e in group.entries), key=lambda e: e.start):
                    self._load(entry)
                self._note_opened(stale)
            for group in stale:
                group.cost += group.seconds

    def open_item(self, payload: Payload) -> object:
        """Unpickle an item, and bind the globals that came with it because only it needs them."""
        if not self._items_refer:  # A memo holds objects, so it must exist before their holders are counted.
            self._items_refer = True
            self._count_holders(self.groups)
        start, opening = perf_counter(), Deserializer(payload, self._item_buffers, source=self)
        item = None
        while opening.has_more:
            name, value = opening.load()
            if name == ITEM:
                item = value
            elif name.isidentifier():
                self.namespace.globals[name] = value
            elif name == BINDING:
                self.attributes.bind(value, for_one_item=True)
        self._garbage.add(opening.memories.values(), len(payload.data))
        self.item_cost += perf_counter() - start
        return item

    def after_item(self) -> None:
        """Free the memory of the item's own data."""
        self._garbage.collect()

    def close(self) -> None:
        """Drop all objects, and free the memory of those in reference cycles."""
        self.names, self.function = {}, None
        self.until_closed.close()
        for group in self.all_groups:
            self._garbage.add(pickled=group.size)
            group.close()
        self._entries = []
        self._garbage.add(m for n, m in self._memories.items() if not self._plan.graph.blocks[n].is_read_only)
        self._memories, self._on_gpu, self._read_only_on_gpu = {}, None, None
        self._garbage.collect()

    def broken_promises(self) -> list[str]:
        """The variables that `share` names, and that have changed all the same."""
        on_gpu = self._read_only_on_gpu
        written = on_gpu.written() if on_gpu else set()
        return [
            group.label
            for group in self._read_only
            if group.blocks & written
            or group.has_changed()
            or any(mapping.is_written() for mapping in group.mappings)
        ]

    def has_changed(self) -> bool:
        """Whether the running item may have changed anything so far."""
        mappings = (mapping for group in self.groups for mapping in group.mappings)
        if any(group.has_changed() for group in self.groups) or any(
            x.is_written() is not False for x in mappings
        ):
            return True
        return bool(self._on_gpu and self._on_gpu.written())

    def suspects(self) -> list[Group]:
        """The groups that the item, which has ended, may have changed.

        What is found unchanged here is not checked again by the next `renew`.
        """
        wait_for_gpu = self._start_gpu_check()
        has_faults = page_faults() != self._faults if any(group.mappings for group in self.groups) else False
        for group in self.groups:
            group.reset_scratch()
            is_written = has_faults and any(mapping.is_written() is not False for mapping in group.mappings)
            group.is_known_unchanged = not (is_written or group.has_changed())
        start = perf_counter()
        written = wait_for_gpu()
        self.gpu_cost += perf_counter() - start
        self._is_gpu_unwritten = not written
        for group in self.groups if written else ():
            group.is_known_unchanged &= group.blocks.isdisjoint(written)
        return [group for group in self.groups if not group.is_known_unchanged]

    @property
    def all_groups(self) -> list[Group]:
        """`groups` and the read-only groups."""
        return [*self._read_only, *self.groups]

    def watched(self) -> set[int]:
        """The ids of the objects that are watched."""
        return watched_ids(self.all_groups)

    def classes(self) -> set[int]:
        """The ids of the classes that the graph defines."""
        return {id(cls) for entry in self._entries if entry.opening for cls in entry.opening.classes}

    def functions_without_a_name(self) -> list[FunctionType]:
        """The notebook's functions that code reaches through an object, such as methods."""
        named = {id(self.function), *map(id, self.names.values())}
        watches = [group.watch for group in self.all_groups if group.watch]
        functions = [each for watch in watches for each in watch.objects if type(each) is FunctionType]
        return [
            each for each in functions if each.__globals__ is self.namespace.globals and id(each) not in named
        ]

    # What a `Deserializer` asks of its source, when a pickle refers to an earlier entry or to a block.

    def recall(self, reference: int) -> object:
        """The object of an earlier entry to which a pickle refers.

        An entry that asks joins that entry's group. An item that asks for an object which is not watched uses
        the group up.
        """
        number, position = referred(reference)
        if number >= len(self._entries):
            self._catch_up(number + 1)
        entry = self._entries[number]
        value = _memo(entry)[position]
        if not (entry.is_read_only or isinstance(value, type) or is_inert(value)):
            if self._loading is not None:
                self._loading.refers_to.add(entry)
            elif not self.is_outdated:
                group = next(group for group in self.groups if entry in group.entries)
                group.is_spent |= group.watch is not None and id(value) not in group.watch.ids
        return value

    def memory(self, block: int) -> Memory:
        """The memory of one of the graph's blocks, for an item whose own data views it."""
        self._has_item_views = True
        if block not in self._memories:
            self._memories[block] = self._buffers.open(self._plan.graph.blocks[block])
        return self._memories[block]

    # Opening and closing.

    def _open_gpu_blocks(self) -> None:
        blocks = {
            n: b for n, b in enumerate(self._plan.graph.blocks) if self._buffers.device_of(b) is not None
        }
        read_only = {number: block for number, block in blocks.items() if block.is_read_only}
        others = {number: block for number, block in blocks.items() if not block.is_read_only}
        try:
            if read_only:
                self._read_only_on_gpu = GpuBlocks(read_only, self._memories, self._buffers, is_checked=True)
            if others:
                self._on_gpu = GpuBlocks(others, self._memories, self._buffers, is_checked=self._is_watched)
                self.gpu_bytes = sum(block.size for block in others.values())
        except Exception as error:
            if (
                others
                and devices.is_out_of_memory(error)
                and (advice := self._out_of_memory_advice(others.values()))
            ):
                raise TransferError(advice) from None
            raise

    def _out_of_memory_advice(self, blocks: Iterable[Block]) -> str | None:
        """The message for `blocks` that do not fit on the GPU, which names the largest variable there."""
        label, _, size, *_ = max(
            self._plan.entries, key=lambda entry: (not entry.is_read_only, entry.gpu_bytes)
        )
        if not size:
            return None
        where = "beside the notebook's" if any(block.export for block in blocks) else "on its GPU"
        count = len(self._plan.gpu_use.holding)
        is_gathered = count > 1 and not self._buffers.gpus.table
        split = f" The call's data lies on {count} GPUs: --gpus-per-worker {count} keeps it so."
        return (
            f"CUDA out of memory: the worker has no room for a copy of `{label}` ({byte_size(size)}) "
            f"{where}. If items only read it, add --share {label} (share=[{label!r}]): a worker on the "
            "notebook's GPU then needs no copy. Otherwise use fewer workers, or keep it on the host."
            f"{split if is_gathered else ''}"
        )

    def _load_more(self, count: int) -> None:
        """Open further entries, until so many are open."""
        while len(self._entries) < count:
            described = self._plan.entries[number := len(self._entries)]
            start = self._plan.entries[number - 1].end if number else 0
            self._entries.append(entry := OpenEntry(described.label, described.is_read_only, start))
            before = dict(self.namespace.globals)
            try:
                self._load(entry)
            except Exception as error:
                if not described.is_optional or devices.is_out_of_memory(error):
                    raise
                self._entries[-1], self._loading = OpenEntry(entry.label, False, start, has_failed=True), None
                if described.warns:
                    self.warning = (
                        f"The notebook's `{entry.label}` cannot be rebuilt in the workers, which keep their "
                        f"own: {type_and_text(error)}. If the notebook has changed it, "
                        "do the same in %%gpu_setup."
                    )
            now = self.namespace.globals
            entry.binds = [name for name in now if name not in before or before[name] is not now[name]]

    def _catch_up(self, count: int) -> None:
        """Open further entries in mid-item, as the item has imported the package that they wait for."""
        if self._loading is None and count > len(self._entries):
            self.is_outdated, before = True, dict(self.namespace.globals)
            self._load_more(count)
            self.namespace.note_arrivals(before)

    def _load(self, entry: OpenEntry) -> None:
        """Open an entry, and bind its name."""
        start, self._loading = perf_counter(), entry
        entry.opening = Deserializer(
            self._plan.graph, self._buffers, source=self, memories=self._memories, start=entry.start
        )
        entry.name, entry.value = entry.opening.load()
        if entry.name.isidentifier():
            self.namespace.globals[entry.name] = entry.value
        elif entry.name == FUNCTION:
            self.function = entry.value
        elif entry.name == BINDING:
            self.attributes.bind(entry.value)
        blocks = self._plan.graph.blocks
        entry.blocks = {
            n for n in entry.opening.blocks_used if entry.is_read_only or not blocks[n].is_read_only
        }
        entry.seconds, self._loading = perf_counter() - start, None

    def _note_opened(self, opened: list[Group]) -> None:
        """Begin to watch groups that have just been opened, where that is worth its cost."""
        self.names = self.namespace.present()
        for group in opened:
            group.seconds = sum(entry.seconds for entry in group.entries)
        watched = [
            group
            for group in opened
            if group in self._read_only
            or self._plan.runner.audits
            or (self._is_watched and (self.always_watches or group.is_worth_watching()))
        ]
        if watched:
            self._watch(watched)
            gc.collect(1)  # Garbage that holds an object now would later hide a new holder.
        self._count_holders(opened)
        self._note_page_faults()

    def _watch(self, groups: list[Group]) -> None:
        owners = {id(owner) for memory in self._memories.values() for owner in memory.owners}
        # A class is the same object in every copy. Only the entry that defines it can restore it.
        defined = {e: e.opening.classes for e in self._entries if e.opening}
        skip = self.classes() | watched_ids(self._read_only) | in_place.own_parts.keys()
        for group in groups:
            own = {id(cls) for entry in group.entries for cls in defined[entry]}
            skip -= own
            if self._plan.runner.audits:  # First, since even looking at an object can give it a `__dict__`.
                mappings = [mapping for block in group.blocks if (mapping := self._memories[block].mapping)]
                self._plan.runner.observe(self, group, skip, mappings)
            group.begin_watch(self._memories, self.names, skip, owners)
            skip |= own | (watched_ids([group]) if group.entries[0].is_read_only else set())

    def _count_holders(self, groups: list[Group]) -> None:
        """Note how many hold each watched object. No caller may have one in a local variable."""
        for entry in self._entries if self._items_refer else ():
            if not entry.has_failed:
                _memo(entry)
        for group in groups:
            if group.watch is not None:
                group.watch.count_holders()

    def _note_page_faults(self) -> None:
        if any(group.mappings for group in self.groups):
            self._faults, self._since = page_faults(), perf_counter()

    def _start_gpu_check(self) -> Callable[[], set[int]]:
        """Have the GPU look for written blocks while the caller goes on. Gives what waits for them."""
        return self._on_gpu.start_check() if self._on_gpu else set

    def _renew_memory(self, stale: list[Group], written_on_gpu: Callable[[], set[int]]) -> None:
        """Add the groups whose memory was written to `stale`, close those, and make their memory ready."""
        mapped = [group for group in self.groups if group.mappings and group not in stale]
        if mapped and page_faults() != self._faults:
            seconds = perf_counter() - self._since
            stale += [
                group for group in mapped if not all(mapping.renew(seconds) for mapping in group.mappings)
            ]
        start = perf_counter()
        written = written_on_gpu()
        self.gpu_cost += perf_counter() - start
        if written:
            stale += [group for group in self.groups if group.blocks & written and group not in stale]
        if stale or self._has_item_views:
            self._close(stale)
            self._release_blocks(stale, written)
        self._note_page_faults()

    def _release_blocks(self, stale: list[Group], written: set[int]) -> None:
        """Free the blocks that no open group views. On a GPU they are restored, and serve again."""
        in_use = {block for group in self.groups if group not in stale for block in group.blocks}
        free = {n for n in self._memories if n not in in_use and not self._plan.graph.blocks[n].is_read_only}
        self._garbage.add(self._memories[number] for number in free)
        self._garbage.collect()
        for number in free:
            if not self._memories[number].on_gpu:
                del self._memories[number]
        if self._on_gpu:
            start = perf_counter()
            self._on_gpu.renew(free, written)
            self.gpu_cost += perf_counter() - start
        self._has_item_views = False

    def _close(self, groups: list[Group]) -> None:
        """Drop the objects of these groups, and unbind their names."""
        self.names = names = dict(self.names)
        for entry in (entry for group in groups for entry in group.entries):
            self.function = None if entry.name == FUNCTION else self.function
            if entry.name == BINDING:
                self.attributes.unbind(entry.value)
            for name in entry.binds:
                names.pop(name, None)
                names.update({name: self._blank[name]} if name in self._blank else {})
        for group in groups:
            self._garbage.add(pickled=group.size)
            group.close()
        self.namespace.reset(names)


def _count_to_open(entries: list[Entry]) -> int:
    """How many entries must be open, going by the packages that are imported.

    An entry that patches a package waits for its import. It may refer to any earlier entry, so those open
    with it.
    """
    needed = (n for n in range(len(entries), 0, -1) if (entries[n - 1].package or "sys") in sys.modules)
    return next(needed, 0)


def _memo(entry: OpenEntry) -> dict[int, Any]:
    """The objects that an entry's pickle has made, by their positions in its memo."""
    if entry.memo is None:
        assert entry.opening is not None
        entry.memo = entry.opening.memo()
    return entry.memo
