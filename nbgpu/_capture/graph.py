"""The part of the notebook's globals that some code needs, pickled as one graph.

Pickling drives the search. Whenever the pickler meets a function of the notebook, the graph reads from its
bytecode which globals it uses, and queues them. Each becomes an entry of its own, which may bring further
functions. Only constants, modules and definitions travel inside the function that reads them, as does all
that a method needs which unpickling itself will call.

A global that code certainly reads must be sent, or the call fails. One that is only hinted at, as by a
string, is sent if a probe shows that it can be.
"""

import bisect
import difflib
import functools
import itertools
import linecache
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from types import FunctionType, MethodType, ModuleType
from typing import Any

from nbgpu._capture.entries import CONTAINERS, EntryIndex
from nbgpu._code.names import Facts, code_facts, facts_reached
from nbgpu._environment.modules.module_objects import ModuleObjects
from nbgpu._environment.modules.module_state import ModuleState
from nbgpu._environment.modules.places import Binding, Home, value_at
from nbgpu._objects.blame import blame
from nbgpu._objects.kinds import is_inert
from nbgpu._protocol.messages import Entry
from nbgpu._transfer.memory.payload import Route
from nbgpu._transfer.memory.regions import View
from nbgpu._transfer.memory.routing import Draft
from nbgpu._transfer.pickling.pickler import is_bulky, is_plain
from nbgpu._transfer.pickling.serializer import Serializer
from nbgpu._util import ATOMS, PickledCall
from nbgpu._util.errors import OptionError, TransferError
from nbgpu._util.process import collector_paused, current_shell
from nbgpu._util.walk import Walk

_WORKERS_OWN = {"__name__", "__builtins__", "__builtin__", "__spec__", "__loader__", "__package__", "__doc__"}
_SHELLS_OWN = {"get_ipython", "exit", "quit", "open"}
# Unpickling calls these, so their globals cannot wait for their turn.
_UNPICKLING_HOOKS = {
    *("__new__", "__setstate__", "__hash__", "__eq__", "__getattr__", "__setattr__", "__setitem__"),
    *("__reduce__", "__reduce_ex__"),  # for the functions that these name, which unpickling calls
}
_REDUCERS = ("__reduce__", "__reduce_ex__")
ADVICE = "Create it there with %%gpu_setup, or use only the parts that the cell needs."


class Graph(Serializer):
    """A run of entries, each the pickle of a (name, value). Names in `lasting` are the workers' own.

    With `one_memo` the entries are one pickler's output, for a worker that opens them all in one go.
    """

    homeward = False

    def __init__(
        self,
        route: Route,
        namespace: dict[str, Any],
        lasting: Set[str],
        objects: ModuleObjects,
        *,
        one_memo: bool = False,
    ) -> None:
        super().__init__(route)
        self.index = EntryIndex()
        self._entry_of = self.index.entry_of
        self._has_one_memo = one_memo
        self._is_in_entry = False  # the latest entry is not yet in the index
        self._is_optional = False  # a worker may fail to open the latest entry
        self._is_probe = False  # it is made only to see whether some globals can be sent
        self.namespace = namespace
        self.lasting = lasting
        self.assigned: Set[str] = frozenset()  # by the cell, before the code that is now being followed runs
        self.targets: Set[str] = frozenset()  # assigned before an item's own code can run
        self.captured: dict[str, object] = {}  # the globals that are sent
        self.lasting_read: set[str] = set()  # the workers' own names that its code reads
        self.unbound: set[str] = set()  # the names that its code reads, and the notebook lacks
        self.definitions: list[FunctionType | type] = []  # those that go by value
        self.sources: dict[str, list[str]] = {}  # the lines of their cells, by file name
        self.imports: set[str] = set()  # the modules that its code may import
        self.shared_state: dict[str, str] = {}  # by variable, what it holds that copying disconnects
        self.dynamic = False  # its code may look globals up by computed names
        self.stores: set[str] = set()  # the attributes that its code may assign
        self.modules = ModuleState(objects)
        self.stand_ins: Mapping[int, Any] = objects.stand_ins  # by id, what is pickled in an object's place
        self.package: str | None = None  # as in `Entry`, for those that are added from now on
        self.left_behind: list[str] = []  # warnings about optional entries that cannot be sent
        self.by_reference: list[str] = []  # the variables for which a worker takes its own module's object
        self._imported: dict[int, object] = {}  # the functions and classes that go by name
        self._options: list[tuple[int, str | None, bool, bool]] = []  # each entry's last four fields
        self._modules: list[ModuleType] = []
        self.words: set[str] = set()  # the attributes that its code names
        self._wanted: list[str] = []  # the globals that are yet to be added,
        self._hinted: list[str] = []  # and those to add if they can be sent
        self.labels: list[str] = []  # of the entries, for messages
        self.starts: list[tuple[int, object]] = []  # each entry's first view, and its value
        self.read_only: Sequence[str] = ()  # the names in `share`
        self._read_only = 0, 0  # how many of the first entries, and views, are theirs
        self._rebuilds_by_calling = False  # a notebook class has its own `__reduce__`

    def add(self, name: str, value: object, label: str) -> None:
        """Add an entry, which messages call `label`, and the globals that it needs."""
        self._dump(name, value, label)
        self.add_globals(())

    def add_if_possible(self, name: str, value: object, label: str, *, warns: bool = False) -> str | None:
        """Add an entry that the call can do without, or give the reason why it cannot be sent."""
        self.add_globals(())
        reason = self._try_dump(name, value, label, is_optional=True, warns=warns)
        if reason is None:
            self.add_globals(())
        return reason

    def try_to_add(self, name: str, value: object, label: str) -> str | None:
        """Add an entry that a worker must be able to open, or give the reason why it cannot be sent."""
        self.add_globals(())
        reason = self._try_dump(name, value, label)
        self.add_globals(())
        return reason

    def add_read_only(self, names: Sequence[str]) -> None:
        """Add the variables that `share` names. They come first, so that they own all that they hold."""
        self.assigned, self.read_only = self.targets, names
        for name in names:
            if name not in self.namespace and name not in self.lasting:
                own = [key for key, value in self.namespace.items() if not _is_ipythons(key, value)]
                close = difflib.get_close_matches(name, own, n=1)
                fix = f"Did you mean `{close[0]}`?" if close else "Name a global that the items read."
                raise OptionError(f"`{name}` cannot be shared: the notebook has no such variable. {fix}")
            if self._lacks(name):
                self.captured[name] = self.namespace[name]
                self._dump(name, self.namespace[name], name)
        self.assigned, self._read_only = frozenset(), (len(self.labels), len(self._views))

    def end_entry(self) -> None:
        """Let what is pickled from now on refer to the objects of the entries so far."""
        if self._is_in_entry:
            with collector_paused():
                memo, self._is_in_entry = self.memo.copy(), False
            self.clear_memo()
            self.index.add(memo, self.stand_ins, is_optional=self._is_optional)

    def entry_of(self, obj: object) -> int | None:
        """The number of the finished entry that has this object."""
        return self._entry_of.get(id(obj))

    def draft(self) -> Draft:
        return super().draft()._replace(read_only=self._read_only[1])

    def entries(self) -> list[Entry]:
        """Describe the entries for the workers."""
        starts = [*(views for views, _ in self.starts), len(self._views)]
        entries = []
        for number, (label, (first, value)) in enumerate(zip(self.labels, self.starts, strict=True)):
            is_bound = self.namespace.get(label) is value
            name = label if is_bound else _variable(value, self.namespace) or label
            spans = [
                view.bounds() for view in self._views[first : starts[number + 1]] if view.device is not None
            ]
            gpu_bytes = sum(end - start for start, end in spans)
            entries.append(Entry(name, number < self._read_only[0], gpu_bytes, *self._options[number]))
        return entries

    def values_by_entry(self) -> dict[int, list[object]]:
        """Each entry's own value, and then the globals that travel inside it, as they do in a function."""
        self.end_entry()
        values = {entry: [value] for entry, (_, value) in enumerate(self.starts)}
        for value in self.captured.values():
            if (entry := self.entry_of(value)) is not None:
                values[entry].append(value)
        return values

    def entry_of_view(self, number: int) -> int:
        return bisect.bisect_right(self.starts, number, key=lambda start: start[0]) - 1

    def labelled_views(self) -> Iterator[tuple[str, View]]:
        """Each view, after what messages call its entry."""
        entries = self.entries()
        return ((entries[self.entry_of_view(at)].label, view) for at, view in enumerate(self._views))

    def add_cell(self, reads: Mapping[str, frozenset[str]], facts: Facts) -> None:
        """Add what a cell reads. Functions do not need the names that it has assigned before calling them."""
        order = sorted(reads, key=lambda name: (len(reads[name]), name))
        for position, name in enumerate(order):
            # A function is followed only once, though a later name may lead to it as well.
            self.assigned = frozenset.intersection(*(reads[later] for later in order[position:]))
            self.add_globals([name])
        self.assigned = frozenset.intersection(*reads.values()) if reads else frozenset()
        self._note(facts)
        self.add_globals(())

    def add_globals(self, names: Iterable[str], *, if_possible: Iterable[str] = ()) -> None:
        """Add these globals and those that are queued, and all that they need in turn."""
        self._wanted += names
        self._hinted += if_possible
        while self._wanted or self._hinted:
            is_certain = bool(self._wanted)
            name = (self._wanted or self._hinted).pop()
            if self._lacks(name) and (is_certain or self._obstacle([name]) is None):
                self.captured[name] = self.namespace[name]
                self._dump(name, self.namespace[name], name)

    def add_names_in(self, values: Iterable[object]) -> None:
        """Add the globals that strings in these values name, for code like `globals()[name]`."""
        flat = (part for value in values for part in _parts(value))
        names = {name for part in flat if type(part) is str for name in re.findall(r"\w+", part[:1000])}
        self.add_globals((), if_possible=sorted(names))

    def adopt(self, other: "Graph") -> None:
        """Take over what an item's graph has learnt about the code that the call will run."""
        self.definitions += other.definitions
        self.lasting_read |= other.lasting_read
        self.sources.update(other.sources)
        self.imports |= other.imports
        self.words |= other.words
        self._modules += other._modules
        self._imported |= other._imported
        self.by_reference += other.by_reference
        self.dynamic |= other.dynamic
        for label, description in other.shared_state.items():
            if description not in self.shared_state.values():
                self.shared_state[label] = description

    def code_met(self) -> list[object]:
        """The modules, functions and classes that it has, by name or by value."""
        return [*self._modules, *self._imported.values(), *self.definitions]

    def submodules(self) -> list[str]:
        """The submodules that the code may reach as attributes, such as `xml.dom.minidom` from `xml`."""
        first = [child for module in dict.fromkeys(self._modules) for child in self._named_children(module)]
        return [module.__name__ for module in Walk(first, self._named_children)]

    def persistent_id(self, obj: object) -> object:
        """What to pickle in place of an object, if anything. The pickler asks about every one."""
        if id(obj) in self._entry_of:
            return self.index.reference_to(obj)
        if type(obj) in CONTAINERS and is_bulky(obj):
            return self.index.flattened(obj)
        return self.stand_ins.get(id(obj)) if self.stand_ins else None

    def reducer_override(self, obj: object) -> Any:
        # A module's sentinel means something only as that very object.
        if type(obj) is object and (place := self.modules.place_of(obj)):
            return value_at, place
        return super().reducer_override(obj)

    def has_module(self, name: str) -> bool:
        return self.modules.has(name)

    def met_import(self, definition: FunctionType | type) -> None:
        self._imported[id(definition)] = definition

    def notebook_globals(self, function: FunctionType) -> dict[str, Any] | None:
        if function.__globals__ is not self.namespace:
            return None
        facts = code_facts(function.__code__)
        self._note(facts)
        own_name = function.__name__
        is_hook = own_name in _UNPICKLING_HOOKS or (own_name == "__init__" and self._rebuilds_by_calling)
        at_once = {}
        for name in filter(self._lacks, self._all_reads(function) if is_hook else sorted(facts.reads)):
            value = self.namespace[name]
            if is_hook or type(value) in ATOMS or issubclass(type(value), ModuleType | FunctionType | type):
                at_once[name] = self.captured[name] = value
            else:
                self._wanted.append(name)
        return at_once

    def met(self, definition: FunctionType | type | ModuleType) -> None:
        if isinstance(definition, ModuleType):
            self._modules.append(definition)
            return
        self.definitions.append(definition)
        if isinstance(definition, type):
            self._rebuilds_by_calling |= not vars(definition).keys().isdisjoint(_REDUCERS)
        if isinstance(definition, FunctionType):
            self.words |= code_facts(definition.__code__).words
            file = definition.__code__.co_filename
            entry = linecache.cache.get(file, ())
            if len(entry) == 4 and (entry[1] is None or not os.path.exists(file)):  # a cell
                self.sources[file] = entry[2]
        # The standard pickle, which torch.save uses, looks a definition up by its name.
        name, dot, _ = definition.__qualname__.partition(".")
        bound = self.namespace.get(name)
        if bound is definition or (dot and isinstance(definition, type) and isinstance(bound, type)):
            self._wanted.append(name)

    def met_shared_state(self, description: str, *, unless_own: bool = False) -> None:
        self.shared_state.setdefault(self.labels[-1], description)

    def _all_reads(self, function: FunctionType) -> list[str]:
        """The globals that it reads, and that the notebook's functions among them read in turn."""
        reads = (sorted(facts.reads) for facts in facts_reached([function], self.namespace))
        return list(dict.fromkeys(itertools.chain.from_iterable(reads)))

    def _named_children(self, module: ModuleType) -> Iterator[ModuleType]:
        """The submodules that are attributes of `module`, under a word that the code uses."""
        for word in self.words:
            name = f"{module.__name__}.{word}"
            child = sys.modules.get(name)
            is_attribute = child is vars(module).get(word)
            if child is not None and is_attribute and getattr(child, "__name__", "") == name:
                yield child

    def _note(self, facts: Facts) -> None:
        """Take in what the analysis of a piece of code has found."""
        self.words |= facts.words
        self.stores |= facts.attribute_stores
        self.imports |= facts.imports
        self._hinted += sorted(facts.hinted)
        self.dynamic |= facts.dynamic

    def _lacks(self, name: str) -> bool:
        """Whether a global that some code reads is still to be added. Notes a lasting or an unbound name."""
        if name in self.assigned or name in self.captured or name in _WORKERS_OWN:
            return False
        if name in self.lasting:
            self.lasting_read.add(name)
            return False
        if name not in self.namespace:
            self.unbound.add(name)
            return False
        return not (name in _SHELLS_OWN and _is_ipythons(name, self.namespace[name]))

    def _obstacle(self, names: Iterable[str]) -> str | None:
        """Why these globals cannot be sent, if they cannot."""
        if self._is_probe:
            return "a probe leaves out what is only hinted at"
        probe = Graph(self.route, self.namespace, self.lasting, self.modules.objects)
        probe.captured, probe.assigned, probe._is_probe = dict(self.captured), self.assigned, True
        try:
            probe.add_globals(names)
        except TransferError as error:
            return str(error).partition(": ")[2].partition(".\n")[0]
        return None

    def _dump(self, name: str, value: object, label: str) -> None:
        """Add an entry. A module's object goes by reference if a setup has changed it, or it cannot go."""
        place = self._place_of(name, value) if self._has_lasting_attributes else None
        if place is None or place[0].label(place[1]) not in self.lasting:
            reason = self._try_dump(name, value, label)
            if reason is None:
                return
            place = self._place_of(name, value)
            if place is None:
                error = TransferError(f"`{label}` cannot be sent to the workers: {reason}.\n{ADVICE}")
                error.variable = label
                raise error
        self.by_reference.append(label)
        self._try_dump(name, PickledCall(value_at, *place), label)

    def _place_of(self, name: str, value: object) -> tuple[Home, str] | None:
        """The user's module that holds a changeable global too, if any, and under which attribute."""
        return self.modules.place_of(value) if name.isidentifier() and not is_inert(value) else None

    @functools.cached_property
    def _has_lasting_attributes(self) -> bool:
        return not all(map(str.isidentifier, self.lasting))

    def _try_dump(
        self, name: str, value: object, label: str, *, is_optional: bool = False, warns: bool = False
    ) -> str | None:
        """Add an entry, or leave all as it was and give the reason."""
        start, views = self._file.tell(), len(self._views)
        captured, wanted = len(self.captured), len(self._wanted)
        self.labels.append(label)
        self.starts.append((views, value))
        try:
            self.end_entry()
            self._is_in_entry, self._is_optional = not self._has_one_memo, is_optional
            with collector_paused():
                self.dump((name, value))
            reason = self._obstacle(self._wanted) if is_optional and self._wanted else None
        except Exception as error:
            shown = next(iter(value.values.values()), None) if isinstance(value, Binding) else value
            reason = blame(label, shown, self.latest, error)
        if reason is None:
            self._options.append((self._file.tell(), self.package, is_optional, warns))
            return None
        self._is_in_entry = False
        self.index.forget_unfinished()
        self.clear_memo()
        self._file.truncate(self._file.seek(start))
        del self._views[views:], self.labels[-1], self.starts[-1], self._wanted[wanted:]
        self.captured = dict(itertools.islice(self.captured.items(), captured))
        self.shared_state.pop(label, None)
        return reason


def _variable(value: object, namespace: dict[str, Any]) -> str | None:
    """The notebook's name for an argument of the items, or for what a function is bound to."""
    if isinstance(value, functools.partial):
        bound = [*value.args, *value.keywords.values()]
    else:
        bound = [value.__self__ if isinstance(value, MethodType) else value]
    wanted = {id(each) for each in bound if not is_plain(each)}
    return next(
        (name for name, each in list(namespace.items()) if id(each) in wanted and name[:1] != "_"), None
    )


def _parts(value: object) -> Iterable[object]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list | tuple) else [value]


def _is_ipythons(name: str, value: object) -> bool:
    shell = current_shell()
    return shell is not None and (
        shell.user_ns_hidden.get(name, shell) is value or getattr(value, "__self__", 0) is shell
    )
