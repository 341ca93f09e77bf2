"""Pickles the functions and classes that cannot be imported, as the notebook's cannot.

They travel by value, as with cloudpickle, but with two differences:

- A notebook function gets the worker's `__main__` as its globals. So it sees the item's variables, as it
  would see the loop's.
- Each has a random *token*, by which it is known in both processes. An instance that a worker returns is
  then of the notebook's own class. cloudpickle would overwrite that class with the worker's copy.
"""

import functools
import importlib
import importlib.util
import marshal
import pkgutil
import sys
import uuid
import weakref
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from nbgpu._code.names import code_facts
from nbgpu._transfer.pickling import deserializer, skeletons, type_hints
from nbgpu._transfer.pickling.pickler import (
    SEND,
    by_cloudpickle,
    reduces,
)
from nbgpu._transfer.pickling.serializer import Serializer
from nbgpu._util import libraries
from nbgpu._util.installed import is_installed

_MODULE_ATTRIBUTES = ("__name__", "__package__", "__path__", "__file__")

_tokens: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()
_originals: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()
_copied_classes: "weakref.WeakValueDictionary[str, type]" = weakref.WeakValueDictionary()
_born_with: "weakref.WeakKeyDictionary[type, frozenset[str]]" = weakref.WeakKeyDictionary()


class Compiler(NamedTuple):
    """A library that wraps the user's function in one of its own, which cannot be copied as it is."""

    module: str  # how the names of the modules begin that define the wrappers
    original: Callable[[FunctionType], object]  # gives the user's function, or None
    reduce: Callable[[FunctionType], Any]


COMPILERS: dict[str, Compiler] = {}
"""By top-level package. The libraries' files fill it."""


def compiler_of(function: FunctionType) -> Compiler | None:
    """The compiler that has made a function, if one has."""
    home = str(function.__globals__.get("__name__"))
    libraries.load(package := home.partition(".")[0])
    compiler = COMPILERS.get(package)
    return compiler if compiler and home.startswith(compiler.module) else None


def _token(definition: object) -> str:
    """The token of a definition, which is made on first use."""
    token = _tokens.setdefault(definition, uuid.uuid4().hex)
    if token not in _copied_classes:
        _originals[token] = definition
    return token


def is_copy(definition: object) -> bool:
    """Whether a definition has come from another process."""
    return definition in _tokens and _tokens[definition] not in _originals


def _original(token: str, name: str) -> Any:
    """The definition that a token stands for in this process."""
    try:
        return _originals[token] if token in _originals else _copied_classes[token]
    except KeyError:
        raise LookupError(f"the notebook no longer has the `{name}` that the worker was given") from None


def is_importable(definition: Any) -> bool:
    """Whether the receiver would find this very function or class under its module and name."""
    name = getattr(definition, "__module__", None)
    if not isinstance(name, str) or name == "__main__" or _is_registered_by_value(name):
        return False
    if type(definition) is FunctionType and definition.__globals__.get("__name__") == "__main__":
        return False  # With `functools.wraps`, a patch has the name of what it replaces.
    parts = getattr(definition, "__qualname__", "").split(".")
    return (
        functools.reduce(lambda at, part: getattr(at, part, None), parts, sys.modules.get(name)) is definition
    )


def import_path(value: Any) -> str | None:
    """What an `import` statement would name to get this module, function or class."""
    if issubclass(type(value), ModuleType):  # `isinstance` may run the code of a proxy
        name = getattr(value, "__name__", "")
        return name if sys.modules.get(name) is value else None
    is_definition = issubclass(type(value), type | FunctionType | BuiltinFunctionType)
    return f"{value.__module__}:{value.__qualname__}" if is_definition and is_importable(value) else None


def is_import(value: object) -> bool:
    """Whether it is a module, or a callable that a module has under its name."""
    return isinstance(value, ModuleType) or (callable(value) and is_importable(value))


def is_dispatcher(function: FunctionType) -> bool:
    """Whether `functools.singledispatch` has made it."""
    return function.__globals__ is vars(functools) and hasattr(function, "registry")


def _is_registered_by_value(name: str) -> bool:
    return any(f"{name}.".startswith(f"{each}.") for each in cloudpickle.list_registry_pickle_by_value())


@reduces("builtins", "module", SEND)
def reduce_module(serializer: Serializer, module: ModuleType) -> Any:
    serializer.met(module)
    name = module.__name__
    if (sys.modules.get(name) is module or _is_lazy(module)) and not _is_registered_by_value(name):
        return importlib.import_module, (name,)
    if _is_extension(module):  # as `load_inline` makes
        return _extension, (name, module.__file__)
    part = name.rpartition(".")[2]
    for owner, each in list(sys.modules.items()):  # An extension need not register the modules in it.
        if type(each) is ModuleType and vars(each).get(part) is module and _is_extension(each):
            return pkgutil.resolve_name, (f"{owner}:{part}",)
    return NotImplemented


def _is_extension(module: ModuleType) -> bool:
    return isinstance(getattr(vars(module).get("__spec__"), "loader", None), ExtensionFileLoader)


def _is_lazy(module: ModuleType) -> bool:
    """Whether it only stands for a module that it imports on first use, as `optuna.artifacts` does."""
    kind, name = type(module), module.__name__
    if not hasattr(kind, "__getattr__") or kind.__reduce__ is not object.__reduce__:
        return False
    try:
        return name in sys.modules or importlib.util.find_spec(name) is not None
    except (ImportError, ValueError):
        return False


@functools.cache
def _extension(name: str, file: str) -> ModuleType:
    loader = ExtensionFileLoader(name, file)
    module = importlib.util.module_from_spec(ModuleSpec(name, loader, origin=file))
    loader.exec_module(module)
    return module


@reduces("builtins", "cell", SEND)
def reduce_cell(serializer: Serializer, cell: CellType) -> Any:
    """A cell keeps its identity, so that two closures over one variable still share it."""
    try:
        return _new_cell, (), (cell.cell_contents,), None, None, _fill_cell
    except ValueError:
        return _new_cell, ()


def _new_cell() -> CellType:
    return CellType()


def _fill_cell(cell: CellType, contents: tuple[object]) -> None:
    (cell.cell_contents,) = contents


@reduces("builtins", "function", SEND)
def reduce_function(serializer: Serializer, function: FunctionType) -> Any:
    if is_importable(function):
        serializer.met_import(function)
        return NotImplemented
    if serializer.homeward and is_copy(function):
        return _original, (_tokens[function], function.__name__)
    if (compiler := compiler_of(function)) and (reduced := compiler.reduce(function)) is not NotImplemented:
        return reduced
    if is_dispatcher(function):
        registry = dict(vars(function)["registry"])
        return functools.singledispatch, (registry[object],), registry, None, None, _register_all
    serializer.met(function)
    token = None
    names = serializer.notebook_globals(function)
    if names is None:
        home, names = _home_and_globals(serializer, function)
    else:
        home = "__main__"
        # Any other closure comes back as a copy, with the state that it has then.
        if not function.__closure__ or function.__globals__.get(function.__name__) is function:
            token = _token(function)
    arguments = _marshalled(function.__code__, id(function.__code__)), home, function.__closure__, token
    return (
        _new_function,
        arguments,
        (type_hints.function_attributes(function), names),
        None,
        None,
        _fill_function,
    )


def _register_all(dispatcher: Any, registry: dict[type, Any]) -> None:
    for kind, function in registry.items():
        dispatcher.register(kind, function)


def _home_and_globals(
    serializer: Serializer, function: FunctionType
) -> tuple[str | dict[str, Any], dict[str, Any]]:
    """The globals of a function that is not the notebook's, and the values that must travel for them.

    The inner function of a module that the receiver has too names that module. Any other gets a new dict
    with the globals that it reads.
    """
    own = function.__globals__
    name = str(own.get("__name__"))
    module = sys.modules.get(name)
    is_there = module and vars(module) is own and (is_installed(module) or serializer.has_module(name))
    if is_there and not _is_registered_by_value(name):
        return name, {}
    home = serializer.globals_ref.setdefault(
        id(own), {key: own[key] for key in _MODULE_ATTRIBUTES if key in own}
    )
    reads = sorted(code_facts(function.__code__).reads - {"__builtins__", "get_ipython"})
    return home, {key: own[key] for key in reads if key in own}


@functools.lru_cache(maxsize=4096)
def _marshalled(code: CodeType, address: int) -> bytes:
    """The bytes of some code, cached by its `address` so that they are the same each time.

    marshal's own depend on reference counts, which running the code changes.
    """
    return marshal.dumps(code)


@functools.lru_cache(maxsize=1024)
def _code(data: bytes) -> CodeType:
    """One code object for all items, because torch.compile keeps its work on it."""
    code: CodeType = marshal.loads(data)
    return code


def _new_function(
    code: bytes, home: str | dict[str, Any], closure: tuple[CellType, ...] | None, token: str | None
) -> FunctionType:
    if isinstance(home, str):
        home = vars(sys.modules.get(home) or importlib.import_module(home))
    home.setdefault("__builtins__", __builtins__)
    function = FunctionType(_code(code), home, None, None, closure)
    if token is not None:
        _tokens[function] = token
    return function


def _fill_function(function: FunctionType, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    attributes, names = state
    for name, value in attributes.items():
        type_hints.set_attribute(function, name, value)
    function.__globals__.update(names)


@reduces("builtins", "type", SEND)
def reduce_class(serializer: Serializer, kind: type) -> Any:
    if serializer.homeward and is_copy(kind):
        return _original, (_tokens[kind], kind.__name__)
    reduced = by_cloudpickle(serializer, kind)
    if reduced is NotImplemented or len(reduced) == 2:  # it can be imported, or is built in
        serializer.met_import(kind)
        return reduced
    serializer.met(kind)
    make, arguments, state = skeletons.take_apart(kind, reduced)
    arguments = _token(kind), kind.__qualname__, type(kind), kind.__bases__, make, arguments
    return _class, arguments, (state, serializer.homeward), None, None, _fill_class


def _class(
    token: str, qualname: str, meta: type, bases: tuple[type, ...], make: Any, arguments: tuple[object, ...]
) -> type:
    """The class with this token. The first time, it is made without its attributes."""
    kind: type | None = _originals.get(token, _copied_classes.get(token))
    if kind is None:
        kind = skeletons.make_empty(qualname, meta, bases, make, arguments, is_copy)
        _copied_classes[token], _tokens[kind] = kind, token
    deserializer.current().buffers.reusable[token] = kind
    deserializer.current().classes.append(kind)
    return kind


def _fill_class(kind: type, filling: tuple[skeletons.State, bool]) -> None:
    """Give a copied class its attributes. A class that has come home is left as it is."""
    state, homeward = filling
    if is_copy(kind) and not (homeward and kind in _born_with):
        skeletons.fill(kind, state, _born_with.setdefault(kind, frozenset(vars(kind))))
