"""What a call computes: its code, and the plain values that the code uses."""

import argparse
import dataclasses
import datetime
import difflib
import enum
import functools
import hashlib
import logging
import numbers
import re
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from nbgpu._checkpoint import released
from nbgpu._checkpoint.sources import code_lines, is_notebooks, is_users, same_code, source_of, text_of
from nbgpu._code.body import Body
from nbgpu._code.names import closure_of
from nbgpu._objects import traits
from nbgpu._transfer.pickling.managers import is_proxy
from nbgpu._transfer.pickling.weak import PROXIES, referent
from nbgpu._util import own_attributes

BODY = "<body>"
FUNCTION = "<function>"
OPAQUE = "..."

# Beyond these limits a value is data, not a setting.
_MAX_LENGTH = 10_000
_MAX_PARTS = 50_000
_MAX_DEPTH = 40

_MAX_SHOWN = 200
# A longer string may be an access token, so only its digest is written to the folder or shown.
_MAX_PLAIN_STRING = 24
_SECRET = re.compile("passw|secret|token(?!s|iz)|api_?key", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Texts that are the same after a restart, unless the user changed something."""

    code: Mapping[str, str]
    """The source of the body, and of functions, classes and methods by their qualified names."""
    values: Mapping[str, str]
    """A description of each variable that holds settings."""
    as_released: "Recipe | None" = dataclasses.field(default=None, compare=False)
    """The form in `released`, if the call uses nbgpu's own functions. It is not stored."""


def recipe(body: Body | None, fn: object | None, captured: Mapping[str, object]) -> Recipe:
    """Describe a call of a cell body or of `fn` that sends the notebook's `captured` globals."""
    named = [(name, captured[name]) for name in sorted(captured)] + [(FUNCTION, fn)] * (fn is not None)
    code = {BODY: f"# for {' '.join((body.target or '').split())}\n{body.source}"} if body else {}
    return _recipe(named, code)


def recipe_of_classes(classes: Iterable[type]) -> Recipe:
    return _recipe([(cls.__qualname__, cls) for cls in classes], {})


def _recipe(named: list[tuple[str, object]], code: dict[str, str], *, as_released: bool = False) -> Recipe:
    survey = Survey(as_released=as_released)
    for name, value in named:
        survey.add(name, value)
    former = _recipe(named, code, as_released=True) if survey.has_met_own and not as_released else None
    return Recipe(survey.code() | code, survey.values, former)


def _abridged(old: Recipe) -> Recipe:
    """A checkout's recipe, with a digest in the place of each of nbgpu's sources."""
    digests = {
        name: hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
        for name, text in old.code.items()
    }
    own = {name: digest for name, (digest, _) in released.RECIPES.items() if digests.get(name) == digest}
    return Recipe({**old.code, **own}, old.values)


def changes(old: Recipe, new: Recipe, *, only_shared: bool = False) -> list[str]:
    """A phrase for each difference."""
    if new.as_released and not changes(_abridged(old), new.as_released, only_shared=only_shared):
        return []
    found = []
    for before, after, compare in (old.code, new.code, _code_change), (old.values, new.values, _value_change):
        for name in sorted(before.keys() & after.keys()):
            if change := compare(name, before[name], after[name]):
                found.append(f"{_label(name)} {change}")
    if not only_shared:
        old_names, new_names = {*old.code, *old.values}, {*new.code, *new.values}
        found += [f"{_label(name)} is new" for name in sorted(new_names - old_names)]
        found += [f"{_label(name)} is no longer used, or is data" for name in sorted(old_names - new_names)]
        # A function became a number, or it gained or lost its defaults or closure.
        moved = (old.code.keys() ^ new.code.keys()) | (old.values.keys() ^ new.values.keys())
        found = found or [f"{_label(name)} changed" for name in sorted(moved)]
    return found


def _label(name: str) -> str:
    path, of, step = name.partition(" of setup step ")
    label = {BODY: "the cell's body", FUNCTION: "the function"}.get(path, f"`{path}`")
    return name if name.startswith("the ") else label + of + step


def _code_change(name: str, before: str, after: str) -> str | None:
    if name == BODY:
        (old_target, _, before), (target, _, after) = before.partition("\n"), after.partition("\n")
        if old_target.replace(" ", "") != target.replace(" ", ""):
            return f"was run `{old_target[2:]}` and is now run `{target[2:]}`"
    if same_code(before, after):
        return None
    difference = list(difflib.unified_diff(code_lines(before), code_lines(after), n=0))[2:]
    lines = [f"      {line[0]} {line[1:].strip()[:100]}" for line in difference if line[0] in "+-"]
    return "\n".join(["changed:", *lines[:6]])


def _value_change(name: str, before: str, after: str) -> str | None:
    return None if before == after or same_code(before, after) else f"was {before} and is now {after}"


def digest(text: str) -> str:
    return f"<sha256 {hashlib.sha256(text.encode(errors='surrogatepass')).hexdigest()[:16]}>"


def public_name(definition: Any) -> str:
    # Only the package: libraries move their classes between inner modules.
    package = str(getattr(definition, "__module__", None) or "builtins").partition(".")[0].lstrip("_")
    name = getattr(definition, "__qualname__", None) or definition.__name__
    return name if package in ("builtins", "main__") else f"{package}.{name}"


def _leads_to_the_process(value: object) -> bool:
    """Whether its attributes hold streams or threads, and through these all of the notebook's variables."""
    return is_proxy(value) or any(leads(value) for leads in traits.HOLDS_THREADS.all(type(value)))


def _attributes(value: object) -> dict[str, Any]:
    """What the object itself holds. Runs none of its code, and leaves out what properties have cached."""
    if _leads_to_the_process(value):
        return {}
    found = dict(own_attributes(value))
    for cls in type(value).__mro__:
        for name, member in vars(cls).items():
            if isinstance(member, functools.cached_property):
                found.pop(name, None)
            elif type(member).__name__ == "member_descriptor" and is_notebooks(cls) and hasattr(value, name):
                found[name] = member.__get__(value)
    return found


class Survey:
    """Describes the settings in a value, and gathers the source of the user's definitions in it.

    Arrays, tensors and what else a library's objects hold are data, and are described as `OPAQUE`.
    """

    def __init__(self, *, as_released: bool = False) -> None:
        self.has_met_own, self._as_released = False, as_released
        self.values: dict[str, str] = {}
        self._sources: dict[str, set[str]] = {}
        self._classes: set[type] = set()
        self._path: list[int] = []
        self._searched: dict[int, object] = {}
        self._is_searching = False
        self._budget = 0

    def code(self) -> dict[str, str]:
        # An instance may be of an earlier class of the same name.
        return {name: "\n".join(sorted(texts)) for name, texts in self._sources.items()}

    def add(self, name: str, value: object) -> None:
        self._budget = _MAX_PARTS
        text = self._named(name, value)
        if text not in (OPAQUE, name) and self._budget > 0:
            self.values[name] = text if len(text) <= _MAX_SHOWN else f"{text[:60]}... {digest(text)}"

    def _named(self, name: object, value: Any) -> str:
        if issubclass(type(value), str) and isinstance(name, str) and _SECRET.search(name):
            return digest(value)
        return self._describe(value)

    def _describe(self, value: Any) -> str:
        self._budget -= 1
        if self._budget <= 0 or len(self._path) > _MAX_DEPTH or id(value) in self._path:
            return OPAQUE
        if type(value) in PROXIES and referent(value) is None:  # Even `isinstance` raises for it.
            return OPAQUE
        if issubclass(type(value), weakref.ref) and not self._is_searching:
            return self._describe(value())
        if (text := self._simple(value)) is not None:
            return text
        self._path.append(id(value))
        try:
            return self._callable(value) or self._container(value) or self._instance(value)
        finally:
            self._path.pop()

    def _simple(self, value: Any) -> str | None:
        numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
        if isinstance(value, enum.Enum):
            return f"{self._class(type(value))}.{value.name or value.value}"
        if numpy and isinstance(value, numpy.number | numpy.bool_):
            return str(value)
        if isinstance(value, PurePath):
            value = value.as_posix()
        if isinstance(value, str | bytes):
            text = str.__repr__(value) if isinstance(value, str) else bytes.__repr__(value)
            return text if len(value) <= _MAX_PLAIN_STRING else digest(text)
        if isinstance(value, int) and value.bit_length() > 256:  # `str` refuses very long numbers
            return digest(hex(value))
        if value is None or isinstance(value, numbers.Number | range | datetime.date | datetime.timedelta):
            return str(value)
        if torch and isinstance(value, torch.dtype):
            return str(value)
        if value is dataclasses.MISSING or isinstance(value, ModuleType | logging.Logger):
            return OPAQUE
        return None

    def _callable(self, value: Any) -> str | None:
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, functools.partial):
            return f"partial({self._listing([value.func, *value.args], sorted(value.keywords.items()))})"
        if isinstance(value, MethodType):
            return f"{self._describe(value.__func__)} of {self._describe(value.__self__)}"
        if isinstance(value, BuiltinFunctionType):
            owner = self._describe(value.__self__)
            return public_name(value) if owner in (OPAQUE, "None") else f"{public_name(value)} of {owner}"
        if isinstance(value, staticmethod | classmethod):
            return self._describe(value.__func__)
        if isinstance(value, property):
            return self._listing([value.fget, value.fset, value.fdel], [])
        return None

    def _function(self, function: FunctionType) -> str:
        if (own := released.own_name(function)) in released.RECIPES:
            self.has_met_own = True
            if self._as_released:
                self._sources.setdefault(own, set()).add(released.RECIPES[own][0])
                return released.RECIPES[own][1]
        if not is_users(function):
            self._search(value for _, value in closure_of(function))
            return public_name(function)
        name, text = function.__qualname__, text_of(function)
        if function.__name__ == "<lambda>":
            name = f"({' '.join(text.split())})"
            if self._is_searching:
                self._sources.setdefault("lambda", set()).add(f"({text})")
        else:
            self._sources.setdefault(name, set()).add(text)
        code, defaults = function.__code__, function.__defaults__ or ()
        bound = dict(zip(code.co_varnames[: code.co_argcount][::-1], defaults[::-1], strict=False))
        bound |= function.__kwdefaults__ or {}
        bound |= {variable: value for variable, value in closure_of(function) if variable != "__class__"}
        return f"{name}({self._listing([], sorted(bound.items()))})" if bound else name

    def _class(self, cls: Any) -> str:
        if not is_notebooks(cls):
            return public_name(cls)
        name: str = cls.__qualname__
        if cls not in self._classes:
            self._classes.add(cls)
            # What it holds must not depend on where it was met.
            outer = self._path, self._budget, self._is_searching
            self._path, self._is_searching = [], False
            fields = [*getattr(cls, "__dataclass_fields__", ()), *vars(cls).get("_fields", ())]
            heading = f"class {cls.__name__}({', '.join(map(self._class, cls.__bases__))}): {fields}"
            self._sources.setdefault(name, set()).add(heading)
            for member, value in members(cls):
                self.add(f"{name}.{member}", value)
            self._path, self._budget, self._is_searching = outer
        return name

    def _container(self, value: Any) -> str | None:
        if not isinstance(value, list | tuple | set | frozenset | dict):
            return None
        kind = "" if type(value).__module__ == "builtins" else self._class(type(value))
        if len(value) > _MAX_LENGTH:
            return OPAQUE
        if isinstance(value, dict):
            pairs = (f"{self._describe(key)}: {self._named(key, part)}" for key, part in dict.items(value))
            return f"{kind}{{{', '.join(sorted(pairs))}}}"
        if isinstance(value, set | frozenset):
            return f"{kind}{{{', '.join(sorted(map(self._describe, value)))}}}"
        return f"{kind}[{self._listing(value, [])}]"

    def _instance(self, value: Any) -> str:
        cls, attributes = type(value), _attributes(value)
        is_settings = dataclasses.is_dataclass(cls) or isinstance(value, SimpleNamespace | argparse.Namespace)
        if is_settings or is_notebooks(cls):
            public = sorted((name, part) for name, part in attributes.items() if str(name)[:1] != "_")
            self._search(part for name, part in attributes.items() if str(name)[:1] == "_")
            return f"{self._class(cls)}({self._listing([], public)})"
        self._search(attributes.values())
        if "__wrapped__" in attributes:
            return self._describe(attributes["__wrapped__"])
        if cls.__module__ == "operator":
            return public_name(cls) + self._describe(value.__reduce__()[1])
        if cls.__name__ in ("ufunc", "method_descriptor", "wrapper_descriptor"):
            return public_name(value)
        # Only a library knows which of its objects' attributes matter, so the kind must do.
        return f"{public_name(cls)}({OPAQUE})" if callable(value) else OPAQUE

    def _search(self, values: Iterable[object]) -> None:
        """Look for the user's definitions inside a library's object, such as layers in a `Sequential`."""
        was_searching, budget = self._is_searching, self._budget
        self._is_searching = True
        for value in values:
            if id(value) not in self._searched:
                self._searched[id(value)] = value
                self._describe(value)
        if not was_searching:  # a large tokenizer must not hide the settings beside it
            self._is_searching, self._budget = False, budget

    def _listing(self, values: Iterable[object], named: Iterable[tuple[str, object]]) -> str:
        parts = [self._describe(value) for value in values]
        return ", ".join(parts + [f"{name}={self._named(name, value)}" for name, value in named])


def members(cls: Any) -> Iterator[tuple[str, object]]:
    """What the user wrote in a class. What Python adds to it differs from version to version."""
    is_enum = issubclass(cls, enum.Enum)
    is_generated = is_enum or dataclasses.is_dataclass(cls) or issubclass(cls, tuple)
    given = {name: member.value for name, member in cls.__members__.items()} if is_enum else {}
    given |= vars(cls).get("_field_defaults", {})
    for name, field in vars(cls).get("__dataclass_fields__", {}).items():
        given[name] = field.default_factory if field.default is dataclasses.MISSING else field.default
    for name, value in {**vars(cls), **given}.items():
        if name.startswith("_") and (is_generated or name.endswith("__")):
            function = getattr(value, "__func__", value)
            if not isinstance(function, FunctionType) or not is_users(function):
                continue
            if name.startswith("__annotate") or (is_generated and source_of(function) is None):
                continue
        yield name, value
