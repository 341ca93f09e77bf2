"""Tells whether anything that some objects hold has changed, at a small part of the cost of copying them.

One walk lists the objects. A check then reads all objects of a kind in one pass that stays in C, and compares
by identity, so that an equal value in the place of another counts. The watch holds every object that it has
seen, so none can die and leave its address to a new one.

A strict watch errs only on one side: what it cannot read counts as changed, and what it cannot count as held.
"""

import builtins
import collections
import copyreg
import ctypes
import functools
import gc
import itertools
import math
import operator
import sys
import sysconfig
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import xxhash

from nbgpu._devices import GPU_TYPE, host
from nbgpu._objects import traits
from nbgpu._objects.contents import Contents, MemoryRange, fingerprint, range_of
from nbgpu._objects.kinds import (
    Kind,
    Reader,
    caches_of,
    is_inert,
    kind_of,
    read_dispatcher,
    slots_of,
)
from nbgpu._objects.leniency import Leniency
from nbgpu._objects.parts import is_dense
from nbgpu._objects.references import reference_counter
from nbgpu._transfer.pickling.definitions import compiler_of, is_dispatcher
from nbgpu._transfer.pickling.weak import REFERENCES, referent
from nbgpu._util import ATOMS, torch_internals
from nbgpu._util.walk import Walk

_LONG = 64  # elements; from here on it pays to compare a list's memory
_SMALL = 1000  # objects, or kibibytes of memory
_POINTER = tuple.__itemsize__
_ELEMENTS_AT = list.__basicsize__ - 2 * _POINTER  # CPython's `PyListObject.ob_item`; `allocated` follows
_UNCOUNTED = 1 << 29  # An immortal object, or one with deferred counting, reports more references than this.
_SEPARATOR = [None, object()]  # between the containers of a pass, so that a move from one to the next shows
_CONTAINERS = (dict, collections.OrderedDict, list, set)
_TENSOR_PARTS = (
    *("__class__", "__dict__", "dtype", "requires_grad", "grad", "grad_dtype"),
    *torch_internals.TENSOR_HOOKS,
)
_ARRAY_FACTS = operator.attrgetter("__class__", "shape", "strides", "dtype", "flags.writeable")
_IS_LEAF, _SHAPE = operator.attrgetter("is_leaf"), operator.attrgetter("shape")

Check = Callable[[], bool]
"""Says whether some state is as it was."""


class Watch:
    """The state of all that `roots` hold, to compare with later. `objects` lists those that can change.

    Args:
        roots: The objects to watch.
        skip: The ids of objects that may change, and are not looked into.
        owners: The ids of the arrays and storages whose memory the caller checks. All other memory is
            read at each check.
        leniency: Leaves out what merely using an object changes, and what cannot be read.
    """

    def __init__(
        self,
        roots: Iterable[object],
        skip: Container[int] = (),
        owners: Container[int] = (),
        leniency: Leniency | None = None,
    ) -> None:
        survey = _Survey(owners, leniency)
        try:
            with torch_internals.without_overrides():
                Walk(roots, survey.visit, skip=skip).finish()
                self._checks = survey.checks()
        except Exception:  # An object is unreadable.
            self._checks = [lambda: leniency is not None]
        if survey.tensors:  # Or a name that torch has dropped would pass for an unreadable object.
            torch_internals.check_names()
        self.is_small = survey.weight + len(survey.mutable) <= _SMALL  # a check takes microseconds
        self._has_tensors = bool(survey.tensors)
        self.objects, self._kept_alive = survey.mutable, survey.kept_alive
        self._storages = [torch_internals.storage_address(storage) for storage in survey.storages.values()]
        self._holders: object = None
        self._is_countable = False

    @functools.cached_property
    def ids(self) -> set[int]:
        return set(map(id, self.objects))

    def has_changed(self) -> bool:
        try:
            if not self._has_tensors:
                return not all(map(_call, self._checks))
            with torch_internals.without_overrides():
                return not all(map(_call, self._checks))
        except Exception:  # An object has become unreadable.
            return True

    def count_holders(self) -> None:
        """Note how many references each object has, for `is_held`. No local variable may be among them."""
        self._holders = self._count()
        self._is_countable = max(map(sys.getrefcount, self.objects), default=0) < _UNCOUNTED

    def is_held(self, *, thorough: bool) -> bool:
        """Whether something has stored one of the objects, or a view of their memory, since the count.

        Such an object is unchanged, but cannot serve another item: the holder would see that item's changes.
        A holder that has gone counts too, since a new one may have taken its place. Young garbage is
        collected before it is taken for a holder, and with `thorough` all garbage.

        Python does not count the references to an immortal object, and a free-threaded one not all of those
        to a function. Such an object is taken to be held.
        """
        if not self._is_countable:
            return True
        for generation in (1, 2) if thorough else (1,):
            if self._count() == self._holders:
                return False
            gc.collect(generation)
        return self._count() != self._holders

    @functools.cached_property
    def _count_references(self) -> Callable[[], object]:
        return reference_counter(self.objects)

    def _count(self) -> object:
        return self._count_references(), self._storages and torch_internals.holders_of_storages(
            self._storages
        )


_call: Callable[[Check], bool] = getattr(operator, "call", lambda check: check())


class _Survey:
    """Sorts the objects of a walk by how they are read, and makes the checks for them.

    Each method that is named after a kind takes one such object in, and gives its parts.
    """

    def __init__(self, owners: Container[int], leniency: Leniency | None) -> None:
        self._is_strict = leniency is None
        self._kind_of = kind_of if leniency is None else leniency.kind_of
        self.weight = 0.0  # of what a check reads besides the objects, in the units of `_SMALL`
        self.mutable: list[object] = []
        self.kept_alive: list[object] = []
        self.tensors: list[Any] = []
        self.storages: dict[int, Any] = {}
        self._owners = owners
        self._ignored = {id(vars(builtins))}
        self._kinds: dict[int, Kind | Reader] = {}  # by the id of the class, which may be unhashable
        self._visible: list[object] = []  # read by `gc.get_referents`
        self._empty: list[object] = []  # containers that must stay so
        self._dicts: list[dict[Any, Any]] = []
        self._arrays: list[Any] = []
        self._sized: list[Any] = []  # the storages whose content is read here
        self._spans: list[MemoryRange] = []
        self._single: list[Check] = []  # each for one object
        self._slots: dict[type, list[Any]] = {}

    def visit(self, value: Any) -> Sequence[object]:
        """Take an object in, and give the parts that the walk must go on to."""
        cls = type(value)
        if id(value) in self._ignored:
            return ()
        if cls in _CONTAINERS:
            parts = self._container(value)
            self.mutable.append(value)
        else:
            if cls is tuple and ATOMS.issuperset(map(type, value)):
                return ()
            kind = self._kinds.get(id(cls)) or self._kinds.setdefault(id(cls), self._kind_of(cls))
            if kind is Kind.INERT or is_inert(value):
                return ()
            parts = self._object(value, kind)
            if kind is not Kind.CLASS:  # All copies have a class in common.
                self.mutable.append(value)
        if not parts:
            return ()
        self.weight += len(parts) / 16
        return () if ATOMS.issuperset(map(type, parts)) else parts

    def checks(self) -> list[Check]:
        """The checks of all that was visited. They must run in this order."""
        visible = tuple(itertools.chain.from_iterable(zip(self._visible, itertools.repeat(_SEPARATOR))))
        empty, dicts, tensors, arrays = tuple(self._empty), self._dicts, self.tensors, self._arrays
        checks = []
        if empty:
            checks.append(lambda: not gc.get_referents(*empty))
        if visible:
            checks.append(_same_objects(functools.partial(gc.get_referents, *visible)))
        if dicts:  # The collector leaves out keys that are strings.
            checks.append(_same_objects(lambda: list(itertools.chain.from_iterable(map(dict.keys, dicts)))))
        if tensors:
            tensor = torch_internals.tensor_base()
            checks.append(lambda: all(map(_IS_LEAF, tensors)))  # Reading the `grad` of any other would warn.
            checks += [_same_facts(read, tensors) for read in (tensor.data_ptr, _SHAPE, tensor.stride)]
            parts = _tensor_parts()
            checks.append(_same_objects(lambda: list(itertools.chain.from_iterable(map(parts, tensors)))))
        if self.storages:
            storage = sys.modules["torch"].UntypedStorage
            viewed = {id(each.untyped_storage()) for each in tensors}
            bare = [each for key, each in self.storages.items() if key not in viewed]
            checks += [_same_facts(storage.data_ptr, bare), _same_facts(storage.nbytes, self._sized)]
            if self._is_strict:  # `.numpy()` fixes the size of a storage for good.
                resizable = list(filter(storage.resizable, self.storages.values()))
                checks.append(lambda: all(map(storage.resizable, resizable)))
        if arrays:
            checks.append(_same_facts(_ARRAY_FACTS, arrays))
        self.weight += sum(span.size / 1024 if span.device is None else math.inf for span in self._spans)
        # Memory is read last, when it is sure to be where it was.
        return [*checks, *self._single, *([Contents(self._spans).are_unchanged] if self._spans else [])]

    def _container(self, value: Any) -> Sequence[object]:
        if type(value) is list and len(value) >= _LONG:
            self._single.append(_same_objects(lambda: value))
            return value
        parts = gc.get_referents(value)
        (self._visible if parts else self._empty).append(value)
        # Python 3.13.0 lists an instance's values only for the instance, so a full dict may have no parts.
        if value and isinstance(value, dict):
            self._dicts.append(value)
        return parts

    def _object(self, value: Any, kind: Kind | Reader) -> Sequence[object]:
        match kind:
            case Kind.FROZEN:
                return list(value)
            case Kind.TENSOR if _is_read_directly(value):
                return self._tensor(value)
            case Kind.ARRAY if value.dtype == object or not value.dtype.hasobject:
                return self._array(value)
            case Kind.STORAGE:
                self._storage(value)
                return []
            case Kind.FUNCTION if is_dispatcher(value):
                return self._read(value, read_dispatcher)
            case Kind.FUNCTION:
                return self._function(value)
            case Kind.CLASS:
                copyreg._slotnames(value)  # type: ignore[attr-defined]  # Pickling an instance would store this.
                self._ignored.update(id(vars(value).get(name)) for name in caches_of(value))
                self._visible.append(value)
                return gc.get_referents(value)
            case Kind.VISIBLE:
                return self._instance(value)
            case Kind.WEAK:  # The walk holds the referent, so the reference cannot die.
                return [referent(value), *(() if type(value) in REFERENCES else self._instance(value))]
            case Kind():
                return self._opaque(value)
        return self._read(value, kind)

    def _function(self, function: Any) -> Sequence[object]:
        self._visible.append(function)
        home = str(function.__globals__.get("__name__"))
        if compiler := compiler_of(function):
            return [compiler.original(function)]
        # What evaluates a class's annotations holds that class's dict. If a decorator has replaced the class,
        # as `dataclass(slots=True)` does, the garbage collector empties that dict at any time.
        if "__classdict__" in function.__code__.co_freevars:
            return []
        if getattr(sys.modules.get(home), "__dict__", None) is function.__globals__ or home == "__main__":
            self._ignored.add(id(function.__globals__))
        return [vars(function), *gc.get_referents(function)]

    def _instance(self, value: Any) -> Sequence[object]:
        cls = type(value)
        # Python keeps the attributes apart from their names until the dict is asked for.
        own = [object.__getattribute__(value, "__dict__")] if cls.__dictoffset__ else []
        if cls not in self._slots:
            self._slots[cls] = [slot for base in cls.__mro__ for slot in slots_of(base)]
        if slots := self._slots[cls]:
            filled = _filled(value, slots)
            if not all(filled):
                self._single.append(lambda: _filled(value, slots) == filled)
        self._visible.append(value)
        if issubclass(cls, dict):
            self._dicts.append(value)
        return [*own, *gc.get_referents(value)]

    def _tensor(self, tensor: Any) -> Sequence[object]:
        self.tensors.append(tensor)
        if tensor.is_complex():
            self._single.append(_same_facts(type(tensor).is_conj, [tensor]))
        self._storage(tensor.untyped_storage())
        return _tensor_parts()(tensor)

    def _storage(self, storage: Any) -> None:
        if id(storage) not in self.storages:
            self.storages[id(storage)] = storage
            self._ignored.add(id(storage))
            self.mutable.append(storage)
            if id(storage) not in self._owners and storage.nbytes():
                self._sized.append(storage)
                self._spans.append(MemoryRange(storage.data_ptr(), storage.nbytes(), storage.device.index))

    def _array(self, array: Any) -> Sequence[object]:
        self._arrays.append(array)
        numpy, base = sys.modules["numpy"], array.base
        own = [vars(array)] if type(array).__dictoffset__ and self._is_strict else []
        if id(array) in self._owners:
            return own
        if isinstance(base, numpy.ndarray):
            self._single.append(lambda: array.base is base)
            return [base, array.dtype, *own]
        self._single.append(_same_facts(operator.attrgetter("ctypes.data"), [array]))
        if isinstance(array, numpy.memmap) and not array.flags.writeable:  # Every copy maps this file.
            return []
        if array.size:
            self._spans.append(range_of(array))
        # The addresses of its elements are compared, so these must stay alive.
        elements = numpy.asarray(array).ravel("K").tolist() if array.dtype == object else []
        self.kept_alive.append(elements)
        return [array.dtype, *own, *(() if ATOMS.issuperset(map(type, elements)) else elements)]

    def _opaque(self, value: Any) -> Sequence[object]:
        owners, self.weight = self._owners, math.inf
        if read := traits.OPAQUE_STATE.get(type(value)):
            self._single.append(_same_facts(read, [value]))
            return [vars(value)] if type(value).__dictoffset__ else []
        before = fingerprint(value, owners)
        if before is not None or self._is_strict:
            self._single.append(lambda: before is not None and fingerprint(value, owners) == before)
        return gc.get_referents(value)

    def _read(self, value: object, read: Reader) -> Sequence[object]:
        """Take in an object whose class has a reader of its own."""
        facts, parts = read(value)

        def check() -> bool:
            new_facts, new_parts = read(value)
            return new_facts == facts and _identical(new_parts, parts)

        self._single.append(check)
        return parts


@functools.cache
def _tensor_parts() -> Callable[[Any], Sequence[object]]:
    """Reads a tensor's attributes. Only a recent torch has `grad_dtype`."""
    has_all = hasattr(sys.modules["torch"].Tensor, "grad_dtype")
    return operator.attrgetter(*(name for name in _TENSOR_PARTS if has_all or name != "grad_dtype"))


def _is_read_directly(tensor: Any) -> bool:
    """Whether a tensor's attributes and its memory tell all its state. Any other is read by its pickle."""
    is_simple = is_dense(tensor) and not (tensor.is_quantized or slots_of(type(tensor)))
    return bool(is_simple and tensor.is_leaf and tensor.device.type in ("cpu", GPU_TYPE))


def _filled(value: object, slots: list[Any]) -> list[bool]:
    """For each slot, whether it has a value. The collector's list does not tell which slots are empty."""
    filled = []
    for slot in slots:
        try:
            filled.append(slot.__get__(value) is not slot)
        except AttributeError:
            filled.append(False)
    return filled


def _same_facts(read: Callable[[Any], object], objects: list[Any]) -> Check:
    """A check that `read` gives an equal value for each object as it does now."""
    before = list(map(read, objects))
    # A list of new tuples would set the garbage collector off.
    return lambda: all(map(operator.eq, map(read, objects), before))


def _same_objects(read: Callable[[], list[Any]]) -> Check:
    """A check that `read` gives the very objects that it gives now, in the same order."""
    before = list(read())
    if len(before) < _LONG or not _can_read_lists():
        return lambda: _identical(read(), before)
    digest = xxhash.xxh3_128_digest(_addresses(before))

    def check() -> bool:
        now = read()
        return len(now) == len(before) and xxhash.xxh3_128_digest(_addresses(now)) == digest

    return check


def _identical(one: list[Any], other: list[Any]) -> bool:
    return len(one) == len(other) and all(map(operator.is_, one, other))


@functools.cache
def _can_read_lists() -> bool:
    """Whether `_addresses` works on this Python. No pointer is followed before the layout has proved right.

    Without the GIL, another thread could free a list's memory while it is read.
    """
    if sys.implementation.name != "cpython" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        return False
    probe = [object()] * 3
    probe.append(None)  # Now it has room to spare, so that its length differs from its capacity.
    capacity = (probe.__sizeof__() - list.__basicsize__) // _POINTER
    length_at, capacity_at = id(probe) + _ELEMENTS_AT - _POINTER, id(probe) + _ELEMENTS_AT + _POINTER
    if [ctypes.c_ssize_t.from_address(at).value for at in (length_at, capacity_at)] != [len(probe), capacity]:
        return False
    return _addresses(probe).cast("P").tolist() == list(map(id, probe))


def _addresses(elements: list[Any]) -> memoryview:
    """The memory in which a list has the addresses of its elements. Reading it touches none of them."""
    return host.at(ctypes.c_size_t.from_address(id(elements) + _ELEMENTS_AT).value, _POINTER * len(elements))
