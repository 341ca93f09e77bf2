"""Tells which objects have changed, and how each is reached. A `Watch` only tells whether any has.

    ledger = Ledger()
    ledger.add([("net", net)])
    net.head.eval()
    [(label(node.path), aspects) for node, aspects in ledger.changes()]  # [("net.head", {"training"})]

Unlike a watch, it takes an equal constant in the place of another for no change.
"""

import functools
import itertools
import operator
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

from nbgpu._objects import traits
from nbgpu._objects.contents import MemoryRange, digests, fingerprint, range_of
from nbgpu._objects.kinds import Kind, is_inert, kind_of
from nbgpu._objects.parts import (
    CONTAINERS,
    Selector,
    Shallow,
    is_dense,
    is_empty,
    is_opaque,
    is_tensor,
    parts,
    read_shallow,
)
from nbgpu._objects.watch import Watch
from nbgpu._transfer.memory.mapping_cache import PrivateMapping
from nbgpu._util import ATOMS
from nbgpu._util.torch_internals import MODULE_TABLES, is_parametrized
from nbgpu._util.walk import PathWalk, Walk

Path = tuple[Any, ...]
"""The name or number of a root, and the selectors that lead on from there."""

ELEMENTS, CONTENT = "<elements>", "<content>"
Change = tuple["Node", set[str]]
"""An object, and what differs in it: attributes by their names, `ELEMENTS` or `CONTENT`."""

_NOTHING = Shallow([], {})


class Node:
    """One object of a ledger: the shortest way to it, and its state when that was last noted.

    `shallow` has what it holds directly. `content` stands for the rest: a summary of an array's memory, the
    fingerprint of an opaque object, or a `Watch` where the class has a reader of its own.
    """

    __slots__ = ("cls", "content", "is_opaque", "parent", "selector", "shallow", "value")

    def __init__(self, value: Any, parent: "Node | None", selector: Any) -> None:
        self.value, self.parent, self.selector = value, parent, selector
        self.cls = type(value)  # as it was found
        self.shallow: Shallow | None = None  # None if its changes do not matter
        self.content: Any = None
        self.is_opaque = is_opaque(value)

    def lineage(self) -> Iterator["Node"]:
        """This node, its parent, and so on up to the root."""
        node: Node | None = self
        while node is not None:
            yield node
            node = node.parent

    @property
    def has_been_parametrized(self) -> bool:
        """Whether torch has swapped the module's class since it was found, to compute its weights."""
        return type(self.value) is not self.cls and is_parametrized(type(self.value))

    @property
    def path(self) -> Path | None:
        """The way from the root. None if it leads through a set."""
        selectors = tuple(node.selector for node in self.lineage())[::-1]
        return None if None in selectors else selectors


def label(path: Iterable[Selector]) -> str:
    """A path as code, such as `net.head.weight`."""
    root, *selectors = path
    text = str(root)
    for before, selector in zip([None, *selectors], selectors, strict=False):
        if before in MODULE_TABLES and type(selector) is tuple:
            text = f"{text.removesuffix(f'.{before}')}.{selector[0]}"
        elif type(selector) is str:
            text += f".{selector}"
        else:
            text += f"[{selector[0]!r}]" if type(selector) is tuple else f"[{selector}]"
    return text


class Ledger:
    """A `Node` for each changeable object that some roots hold, by the object's id.

    Args:
        skip: The ids of objects that get no node, and are not looked into.
        mapping_at: Gives the private mapping, if any, in which an address lies. Its page table tells of
            writes, which spares hashing that memory.
    """

    def __init__(
        self, skip: Container[int] = (), mapping_at: Callable[[int], PrivateMapping | None] = lambda _: None
    ) -> None:
        self.nodes: dict[int, Node] = {}
        self._skip, self._mapping_at = skip, mapping_at

    def add(self, roots: Iterable[tuple[object, object]], *, is_tracked: bool = True) -> list[Node]:
        """Add nodes for what the roots are or hold, and give those that are new.

        Each root is a name or a number, and an object. Unless `is_tracked`, the nodes have paths and no
        changes.
        """
        roots = [root for root in roots if type(root[1]) not in ATOMS]
        if not roots:
            return []
        shallows: dict[int, Shallow] = {}

        def parts_of(value: object) -> Iterable[tuple[Selector, Any]]:
            if id(value) in self.nodes:
                return ()
            if is_empty(value):
                shallows[id(value)] = _NOTHING
                return ()
            if _is_constant(value):
                return ()
            shallow = shallows[id(value)] = read_shallow(value)
            return _changeable_parts(value, shallow)

        walk = PathWalk(roots, parts_of, skip=self._skip)
        found, added = walk.finish(), []
        for key, shallow in shallows.items():
            value = found[key]
            node = self.nodes[key] = Node(value, self.nodes.get(id(walk.holder(value))), walk.selector(value))
            node.shallow = shallow if is_tracked else None
            added.append(node)
        if is_tracked and added:
            self._note_contents(added)
        return added

    def note(self, nodes: Sequence[Node]) -> None:
        """Take the present state of these objects as the one to compare with."""
        for node in nodes:
            node.shallow = read_shallow(node.value)
        self._note_contents(nodes)

    def _note_contents(self, nodes: Sequence[Node]) -> None:
        nodes = [node for node in nodes if type(node.value) not in CONTAINERS]  # Those have only elements.
        for node, content in zip(nodes, self._contents(nodes), strict=True):
            node.content = content
            if not isinstance(kind_of(type(node.value)), Kind):
                node.content = Watch([node.value])
            # A part without a pickle, such as the core of an image, is judged by its owner's pickle.
            while node.is_opaque and node.content is None and node.parent is not None:
                node.shallow, node = None, node.parent
                node.is_opaque, node.content = True, fingerprint(node.value, ())

    def changes(self, nodes: Iterable[Node] | None = None) -> list[Change]:
        """What has changed since it was noted, among these nodes or among all."""
        tracked = [node for node in (self.nodes.values() if nodes is None else nodes) if node.shallow]
        if not tracked:
            return []
        found, is_written = [], functools.cache(lambda mapping: mapping.is_written() is not False)
        for node, content in zip(tracked, self._contents(tracked), strict=True):
            assert node.shallow is not None
            aspects = set() if node.is_opaque else differences(node.shallow, read_shallow(node.value))
            if node.has_been_parametrized:
                aspects.add("parametrizations")
            if type(node.content) is Watch:
                is_changed = node.content.has_changed()
            else:
                is_mapped = content and type(content[-1]) is PrivateMapping
                is_changed = content != node.content or (is_mapped and is_written(content[-1]))
            if aspects or is_changed:
                found.append((node, aspects | {CONTENT} if is_changed else aspects))
        return found

    def _contents(self, nodes: Sequence[Node]) -> list[Any]:
        """The present `content` of each node that is an array or opaque, and None for any other."""
        arrays = [node.value for node in nodes if kind_of(type(node.value)) in (Kind.TENSOR, Kind.ARRAY)]
        summaries = dict(
            zip(map(id, arrays), summarize(arrays, self._mapping_at) if arrays else (), strict=True)
        )
        return [_opaque_content(node) if node.is_opaque else summaries.get(id(node.value)) for node in nodes]


def reachable(values: Iterable[object], stop: Container[int] = ()) -> dict[int, Any]:
    """By id, the changeable objects that the values are or hold. It does not look into those in `stop`."""
    found: dict[int, Any] = {}

    def parts_of(value: object) -> Iterable[object]:
        if _is_constant(value):
            return ()
        found[id(value)] = value
        if id(value) in stop or is_empty(value):
            return ()
        return [part for _, part in _changeable_parts(value, read_shallow(value))]

    Walk(values, parts_of).finish()
    return found


def summarize(
    arrays: Sequence[Any], mapping_at: Callable[[int], PrivateMapping | None] = lambda _: None
) -> list[Any]:
    """For each array or tensor, a value that is equal while its layout and its content are."""
    spans = list(map(span_of, arrays))
    mappings = [span and span.device is None and mapping_at(span.address) for span in spans]
    unique = list({span for span, mapping in zip(spans, mappings, strict=True) if span and not mapping})
    by_span = dict(zip(unique, digests(unique), strict=True))
    return [
        (_layout(array), mapping or (by_span[span] if span else _indirect_content(array)))
        for array, span, mapping in zip(arrays, spans, mappings, strict=True)
    ]


def is_same(one: Any, other: Any) -> bool:
    """Whether they are one object, or equal values that nobody can change."""
    return one is other or (type(one) is type(other) and _is_constant(one) and bool(one == other))


def _is_constant(value: object) -> bool:
    return type(value) in ATOMS or (type(value) not in CONTAINERS and is_inert(value))


def _changeable_parts(value: object, shallow: Shallow) -> Iterable[tuple[Selector, Any]]:
    """The parts without numbers and strings. A container of only those is passed over at once."""
    if ATOMS.issuperset(map(type, shallow.elements)):
        if type(value) in CONTAINERS and not shallow.attributes:
            return ()
        shallow = Shallow([], shallow.attributes)
    return [(selector, part) for selector, part in parts(value, shallow) if type(part) not in ATOMS]


def differences(before: Shallow, now: Shallow) -> set[str]:
    """The names of the attributes that differ, and `ELEMENTS` if those do."""
    old, new = before.attributes, now.attributes
    aspects = {name for name in old.keys() & new.keys() if not is_same(old[name], new[name])}
    pairs = before.elements, now.elements
    if len(pairs[0]) != len(pairs[1]) or not (all(map(operator.is_, *pairs)) or all(map(is_same, *pairs))):
        aspects.add(ELEMENTS)
    return set(map(str, itertools.chain(aspects, old.keys() ^ new.keys())))


def _opaque_content(node: Node) -> object:
    read = traits.LASTING_STATE.get(type(node.value))
    state = read(node.value, node.parent.value) if read and node.parent else None
    return state or fingerprint(node.value, ())


def _layout(array: Any) -> object:
    if is_tensor(array):
        return array.shape, array.dtype, array.device, is_dense(array) and array.stride()
    return array.shape, array.dtype, array.strides


def span_of(array: Any) -> MemoryRange | None:
    """The memory that an array's content lies in. None if there is none that is worth hashing."""
    if is_tensor(array):
        if not is_dense(array) or not array.numel() or not array.untyped_storage().nbytes():
            return None
        last = sum((count - 1) * stride for count, stride in zip(array.shape, array.stride(), strict=True))
        size = min((last + 1) * array.element_size(), array.untyped_storage().nbytes())
        return MemoryRange(array.data_ptr(), size, None if array.is_cpu else array.device.index)
    is_read_only_file = isinstance(array.base, sys.modules["numpy"].memmap) and not array.flags.writeable
    return None if array.dtype.hasobject or not array.size or is_read_only_file else range_of(array)


def _indirect_content(array: Any) -> object:
    """The content of a tensor that is made of others, as a sparse one is."""
    return fingerprint(array.detach(), ()) if is_tensor(array) and not is_dense(array) else None
