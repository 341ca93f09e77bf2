"""Addresses of what lives in imported modules, which are valid in the notebook and in a worker alike.

A place is where one value is held: a `Home`, and a key in it. `torch.nn.ReLU.forward` is the key `forward` in
`Home("torch.nn.modules.activation", ("ReLU",))`. `contents` and `write` treat all kinds of home as mappings.
"""

import importlib
from collections.abc import Mapping
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple

from nbgpu._util import own_attributes

ABSENT: Any = object()
"""The value of a place that is empty."""


class Home(NamedTuple):
    """The address of something that holds values: a module, or a class, dict, function or cell in one.

    `steps` are the attributes that lead there from the module. A number among them picks a closure's cell.
    """

    module: str
    steps: tuple[str | int, ...] = ()
    setting: str | None = None  # for any other object, the one attribute meant, which may be a property

    @classmethod
    def of(cls, definition: Any) -> "Home":
        """The home of a class or function that can be imported."""
        return cls(definition.__module__, tuple(definition.__qualname__.split(".")))

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    def at(self, *steps: str | int) -> "Home":
        return Home(self.module, (*self.steps, *steps))

    def label(self, key: object) -> str:
        """The name of the place at `key`, nearly as code would write it."""
        path = ".".join([self.module, *map(str, self.steps)])
        if type(key) is str and key.isidentifier():
            return f"{path}.{key}"
        return f"{path}[{getattr(key, '__name__', None) or repr(key)}]"

    def find(self) -> Any:
        """The object that holds the places. For a module, that is its dict."""
        holder: Any = importlib.import_module(self.module)
        for step in self.steps:
            if isinstance(step, int):
                holder = holder.__closure__[step]
            else:
                holder = (
                    own_attributes(holder)[step] if step in own_attributes(holder) else getattr(holder, step)
                )
                holder = holder.__func__ if type(holder) in (classmethod, staticmethod) else holder
        if self.setting is not None:
            return _Setting(holder, self.setting)
        return vars(holder) if issubclass(type(holder), ModuleType) else holder


Place = tuple[Home, Any]
"""A home, and the key of one value in it."""


class _Setting:
    """One attribute of a library's object, such as `torch._dynamo.config.cache_size_limit`."""

    def __init__(self, owner: object, name: str) -> None:
        self.owner, self.name, self._value = owner, name, ABSENT

    def read(self) -> object:
        """Its value, as the same object for as long as it stays equal."""
        now = getattr(self.owner, self.name, ABSENT)
        if type(now) is not type(self._value) or repr(now) != repr(self._value):
            self._value = now
        return self._value

    def write(self, value: object) -> None:
        self._value = value
        if value is ABSENT:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, value)


class Binding(NamedTuple):
    """The notebook's values for some places of a home, which a worker has there during a call."""

    home: Home
    values: dict[Any, object]
    watched: tuple[object, ...] = ()  # further keys, which the call itself may assign
    # None in a library. In the user's module or class, all that an item assigns is undone but these caches,
    # each of which comes with the names that tell whether it is filled.
    caches: dict[str, frozenset[str]] | None = None
    is_users: bool = False  # The places are state of the user's, though `caches` may be None.


def contents(holder: Any) -> Mapping[Any, object]:
    """The values in a home, by key. Those of a function are its defaults, by position."""
    if issubclass(type(holder), dict):
        return holder if type(holder) is dict else dict(dict.items(holder))
    if type(holder) is _Setting:
        value = holder.read()
        return {} if value is ABSENT else {holder.name: value}
    if type(holder) is FunctionType:
        return dict(enumerate(holder.__defaults__ or ()))
    return {"cell_contents": holder.cell_contents} if type(holder) is CellType else vars(holder)


def write(holder: Any, key: Any, value: object) -> None:
    """Put a value into a place, or empty that with `ABSENT`. `holder` is what `Home.find` gives."""
    if contents(holder).get(key, ABSENT) is value:
        return
    if issubclass(type(holder), dict):
        if value is ABSENT:
            del holder[key]
        else:
            holder[key] = value
    elif type(holder) is FunctionType:
        holder.__defaults__ = tuple({**contents(holder), key: value}.values())
    elif type(holder) is _Setting:
        holder.write(value)
    elif type(holder) is CellType:
        holder.cell_contents = value
    elif value is ABSENT:
        type.__delattr__(holder, key)
    else:
        type.__setattr__(holder, key, value)


def value_at(home: Home, key: str) -> object:
    """This process's own value in a place."""
    return contents(home.find())[key]
