"""What a recipe leaves out: the small values inside any object, and what a call reaches in local modules."""

import collections
import contextlib
import dataclasses
import datetime
import enum
import functools
import heapq
import itertools
import logging
import math
import numbers
import re
import sys
import weakref
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any

from nbgpu._checkpoint.keys import is_cached, keys_of, reduction
from nbgpu._checkpoint.recipes import FUNCTION, Recipe, changes, digest, members, public_name, recipe
from nbgpu._checkpoint.released import own_name
from nbgpu._checkpoint.sources import is_notebooks, is_users, text_of
from nbgpu._code.body import Body
from nbgpu._code.names import closure_of, code_facts
from nbgpu._objects.parts import is_frame
from nbgpu._transfer.pickling.managers import is_proxy
from nbgpu._transfer.pickling.weak import referent
from nbgpu._util.installed import is_installed_file, source_file

_SMALL = 1000  # elements; anything larger is data
_MOST_VISITS = 30_000
_LONGEST_SHOWN = 60
_LONGEST_TEXT = 100_000
_NAME = re.compile(r"[\w.-]{1,24}")  # a key that is shown as it is
_BOOKKEEPING = re.compile(r"cache|call_count|warning|^_.*hash$")  # in the name of an attribute
_SETTING_THE_MODE = {"eval", "train", "fit", "predict", "encode"}  # methods, of torch and of libraries on it
_GENERATORS = ("random.", "numpy.random.", "torch._C.Generator")


@dataclasses.dataclass(frozen=True)
class Details:
    """Texts by path, such as `model.dropout.p`. Only the paths that two calls both have are compared."""

    code: dict[str, str] = dataclasses.field(default_factory=dict)
    values: dict[str, str] = dataclasses.field(default_factory=dict)
    state: dict[str, str] = dataclasses.field(default_factory=dict)
    """Private and fitted attributes, and small arrays. They might not be settings, so a change only warns."""

    def changes(self, new: "Details") -> list[str]:
        return changes(Recipe(self.code, self.values), Recipe(new.code, new.values), only_shared=True)

    def changed_state(self, new: "Details") -> list[str]:
        return [path for path, text in self.state.items() if new.state.get(path, text) != text]


def details(
    body: Body | None, fn: object | None, variables: Mapping[str, object], setup: Sequence[Details] = ()
) -> Details:
    """Describe a call that uses the notebook's `variables`, and what the `setup` steps have made."""
    found = _Describer(body.facts.words if body else ()).run({**variables, FUNCTION: fn})
    if setup:
        found.values["the number of setup steps"] = str(len(setup))
    for number, step in enumerate(setup, 1):
        for own, steps in zip(vars(found).values(), vars(step).values(), strict=True):
            own.update({f"{path} of setup step {number}": text for path, text in steps.items()})
    return found


def with_surroundings(found: Details, settings: Mapping[str, str], patches: Mapping[str, object]) -> Details:
    """Add what the libraries have been given. The call may not use them, so a change there only warns."""
    code = {label: text_of(each) for label, each in patches.items() if type(each) is FunctionType}
    texts = sorted([*code.items(), *details(None, None, patches).values.items()])
    found.state.update({**settings, "the patches in libraries": digest(str(texts))})
    return found


def details_of_step(body: Body | None, fn: object | None, variables: Mapping[str, object]) -> Details:
    """Describe a setup step. A recipe has nothing of one, so this includes its code."""
    found = details(body, fn, variables)
    with contextlib.suppress(Exception):  # An odd object must not cost a setup that no checkpoint may need.
        found.code.update(recipe(None, fn, variables).code)
    found.code["the code"] = body.source if body else ""
    return found


class _Describer:
    """Fills `Details` from some variables.

    It has a budget of visits, and takes the parts of small things first, so that data cannot crowd out a
    setting. A part's `siblings` is the product of the lengths of the containers on the way to it.
    """

    def __init__(self, words: Iterable[str]) -> None:
        self._found = Details()
        self._words = set(words)  # the attributes that the code names
        self._modules: list[ModuleType] = []  # the user's own
        self._waiting: list[tuple[int, str, int, bool, object]] = []
        self._numbers = itertools.count()
        self._seen: dict[int, object] = {}
        self._globals: set[str] = set()

    def run(self, variables: Mapping[str, object]) -> Details:
        self._push(1, False, variables.items())
        for _ in range(_MOST_VISITS):
            for module in self._modules if not self._waiting else ():
                self._push_globals(vars(module), self._words)
            if not self._waiting:
                break
            siblings, path, _, is_state, value = heapq.heappop(self._waiting)
            with contextlib.suppress(Exception):  # It travels by a way of nbgpu's own, or not at all.
                self._visit(siblings, path, is_state, value)
        if self._words & _SETTING_THE_MODE:  # The call chooses its models' mode itself.
            for path in [path for path in self._found.values if path.endswith(".training")]:
                del self._found.values[path]
        return self._found

    def _push(self, siblings: int, is_state: bool, parts: Iterable[tuple[str, object]]) -> None:
        for path, part in parts:
            heapq.heappush(self._waiting, (siblings, path, next(self._numbers), is_state, part))

    def _push_globals(self, namespace: Mapping[str, Any], names: Iterable[str]) -> None:
        for name in names:
            path = f"{namespace['__name__']}.{name}"
            if name in namespace and not name.startswith("__") and path not in self._globals:
                self._globals.add(path)
                self._push(1, name.startswith("_"), [(path, namespace[name])])

    def _note(self, path: str, is_state: bool, text: str) -> None:
        shown = text if len(text) <= _LONGEST_SHOWN else digest(text)
        (self._found.state if is_state else self._found.values)[path] = shown

    def _visit(self, siblings: int, path: str, is_state: bool, value: Any) -> None:
        if (text := _text(value)) is not None:
            return self._note(path, is_state, text)
        if id(value) in self._seen:
            return None
        self._seen[id(value)] = value
        if isinstance(value, ModuleType):
            self._modules += [value] if _is_local(value) else []
        elif isinstance(value, type | FunctionType):
            self._definition(siblings, path, value)
        elif (size := _array_size(value)) is not None:
            if size <= _SMALL and type(value).__name__ != "Parameter":  # Weights begin at random.
                self._note(path, True, keys_of([value])[0][0])
        elif type(value) in (list, tuple, set, frozenset, dict, collections.OrderedDict):
            if len(value) <= _SMALL:
                self._container(siblings * len(value), path, is_state, value)
        else:
            self._object(siblings, path, is_state, value)
        return None

    def _container(self, siblings: int, path: str, is_state: bool, value: Any) -> None:
        if isinstance(value, dict):
            labels = [_label(key, position) for position, key in enumerate(value)]
            if not is_state or all(type(key) is str for key in value):  # Hooks are numbered as they come.
                self._note(f"list({path})", is_state, f"[{', '.join(sorted(labels))}]")
            parts = zip((f"{path}[{label}]" for label in labels), value.values(), strict=True)
            return self._push(siblings, is_state, parts)
        texts, is_set = [_text(part) or "..." for part in value], isinstance(value, set | frozenset)
        self._note(path, is_state, f"[{', '.join(sorted(texts) if is_set else texts)}]")
        rest = ((f"{path}[{at}]", part) for at, part in enumerate(value) if texts[at] == "...")
        return self._push(siblings, is_state, () if is_set else rest)

    def _definition(self, siblings: int, path: str, value: Any) -> None:
        self._note(path, False, public_name(value))
        if isinstance(value, type):
            for cls in value.__mro__:
                if is_notebooks(cls) or _is_local(sys.modules.get(cls.__module__)):
                    self._attributes(1, cls.__qualname__, dict(members(cls)))
        elif is_users(value) and not is_installed_file(value.__code__.co_filename):
            facts = code_facts(value.__code__)
            self._words |= facts.words
            bound = {**dict(enumerate(value.__defaults__ or ())), **(value.__kwdefaults__ or {})}
            bound |= dict(closure_of(value))
            self._push(siblings, False, [(f"{path}.<{name}>", part) for name, part in bound.items()])
            if (home := value.__globals__.get("__name__", "__main__")) != "__main__":
                self._found.code[f"{home}.{value.__qualname__}"] = text_of(value)
                self._push_globals(value.__globals__, facts.reads)
        elif hasattr(value, "__wrapped__"):
            self._push(siblings, False, [(f"{path}.__wrapped__", value.__wrapped__)])

    def _object(self, siblings: int, path: str, is_state: bool, value: Any) -> None:
        cls = type(value)
        self._note(path, is_state, public_name(cls))
        self._push(siblings, is_state, [(f"type({path})", cls)])
        if isinstance(value, logging.Logger) or f"{cls.__module__}.{cls.__name__}".startswith(_GENERATORS):
            return
        if is_proxy(value):  # Its address is another after every restart.
            return
        if issubclass(cls, weakref.ref):
            self._push(siblings, is_state, [(f"{path}()", referent(value))])
            return
        if own_name(cls) == "Results":  # Its workers and times differ in every run.
            self._push(siblings, is_state, [(f"{path}.values", list(value))])
            return
        reduced = reduction(value)
        if isinstance(reduced, str):  # It is found by its name, as a cached function is.
            self._note(path, is_state, reduced)
            self._push(siblings, is_state, [(f"{path}.__wrapped__", getattr(value, "__wrapped__", None))])
            return
        _, arguments, state, elements, pairs = (*reduced, None, None, None)[:5]
        parts = {
            f"{path}(...)": [each for each in arguments or () if each is not cls],
            f"{path}[:]": list(itertools.islice(elements or (), _SMALL + 1)),
            f"dict({path})": dict(itertools.islice(pairs or (), _SMALL + 1)),
        }
        self._push(siblings, is_state, [(label, part) for label, part in parts.items() if part])
        if type(state) is tuple and len(state) == 2 and type(state[1]) is dict and hasattr(cls, "__slots__"):
            state = {**(state[0] or {}), **state[1]}
        if type(state) is dict and all(type(name) is str for name in state):
            own = {name: part for name, part in state.items() if not is_cached(cls, name)}
            self._note(f"vars({path})", True, str(sorted(filter(_is_public, own))))
            self._attributes(siblings, path, own)
        elif state is not None:
            self._push(siblings, is_state, [(f"{path}.__getstate__()", state)])

    def _attributes(self, siblings: int, path: str, attributes: Mapping[str, object]) -> None:
        for name, part in attributes.items():
            if not _BOOKKEEPING.search(name) and not isinstance(part, functools.cached_property):
                self._push(siblings, not _is_public(name), [(f"{path}.{name}", part)])


def _is_public(name: str) -> bool:
    return not name.startswith("_") and not name.endswith("_")


def _is_local(module: object) -> bool:
    file = source_file(module)
    return file is not None and not is_installed_file(file) and module is not sys.modules.get("__main__")


def _text(value: Any) -> str | None:
    """The text of a value without parts. A string may be a secret, so only its digest is kept."""
    numpy = sys.modules.get("numpy")
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name or value.value}"
    if isinstance(value, PurePath):
        value = value.as_posix()
    if isinstance(value, str):
        return digest(str.__str__(value)) if len(value) <= _LONGEST_TEXT else "data"
    if isinstance(value, bytes | bytearray):
        return digest(value.hex()) if len(value) <= _SMALL else "data"
    if isinstance(value, int) and value.bit_length() > 256:  # `str` refuses very long numbers
        return digest(hex(value))
    is_simple = isinstance(value, numbers.Number | range | datetime.date | datetime.timedelta)
    return str(value) if value is None or is_simple or (numpy and isinstance(value, numpy.bool_)) else None


def _label(key: object, position: int) -> str:
    if type(key) is str and _NAME.fullmatch(key):
        return repr(key)
    return _text(key) or f"<key {position}>"


def _array_size(value: object) -> float | None:
    """The number of elements of an array, a tensor or a table. Those that cannot be read count as endless."""
    kinds = ("numpy", "ndarray"), ("torch", "Tensor")
    if is_frame(value) or any(
        isinstance(value, getattr(sys.modules.get(module), name, ())) for module, name in kinds
    ):
        return math.prod(value.shape)  # type: ignore[attr-defined]
    has_memory = any(hasattr(type(value), name) for name in ("__dlpack__", "__arrow_c_stream__"))
    return math.inf if has_memory else None
