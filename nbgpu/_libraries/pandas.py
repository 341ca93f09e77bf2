"""pandas: its options, and its frames, which are full of caches."""

import warnings
from collections.abc import Callable
from typing import Any

from nbgpu._environment.patches import tables
from nbgpu._environment.settings.adapter import Adapter, Settings, register
from nbgpu._objects import traits
from nbgpu._objects.kinds import KINDS, Kind, State, read_attributes
from nbgpu._transfer.pickling.pickler import (
    SEND,
    reduces,
)
from nbgpu._transfer.pickling.serializer import Serializer
from nbgpu._util.libraries import private


@register
class Pandas(Adapter):
    name = "pandas"
    has_blocks = True

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._config = module._config.config
        self._tree = self._config._global_config  # `get_option` is slow, and warns of deprecated options

    def read(self) -> Settings:
        return _flat(self._tree, "")

    def write(self, name: str, value: Any) -> None:
        if name == "plotting.backend":  # `set_option` would import it.
            self._tree["plotting"]["backend"] = value
        elif name in self._config._registered_options:  # Another library may add its own later.
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # The notebook has been told of a deprecation.
                self.module.set_option(name, value)

    def watch(self) -> Callable[[], bool]:
        tree, copy = self._tree, _copy(self._tree)
        return lambda: tree == copy


def _flat(tree: Settings, prefix: str) -> Settings:
    values: Settings = {}
    for key, value in tree.items():
        if type(value) is dict:
            values |= _flat(value, f"{prefix}{key}.")
        else:
            values[prefix + key] = value
    return values


def _copy(tree: Settings) -> Settings:
    return {key: _copy(value) if type(value) is dict else value for key, value in tree.items()}


@reduces("pandas", "NDFrame", SEND)
def reduce_frame(serializer: Serializer, frame: Any) -> Any:
    """Reduce a frame so that it still copies before writing to shared memory, which a pickle forgets."""
    blocks = getattr(frame._mgr, "blocks", ())
    if not any(block.refs.has_reference() for block in blocks if getattr(block, "refs", None)):
        return NotImplemented
    make, arguments, state, *_ = frame.__reduce_ex__(5)
    return make, arguments, state, None, None, _fill_shared


def _fill_shared(frame: Any, state: Any) -> None:
    frame.__setstate__(state)
    vars(frame)["_nbgpu_sharer"] = frame.copy(deep=False)


@KINDS.register("pandas", "NDFrame Index ExtensionArray ExtensionDtype")
def _read(value: Any) -> State:
    """Read a frame, series, index, array or dtype. Its caches are emptied, as they view its data."""
    # An index's hash table is costly to fill, so it stays. It is made now, to count among the holders.
    engine = {"_engine": value._engine} if type(value).__name__ in ("Index", "DatetimeIndex") else {}
    for cache in ("_cache", "_item_cache"):
        vars(value).get(cache, {}).clear()
    vars(value).get("_cache", {}).update(engine)
    for accessor in vars(value).keys() & {"plot", *getattr(value, "_accessors", ())}:
        del vars(value)[accessor]
    names, parts = read_attributes(value, "_cache", "_item_cache", "_flags", "_references", "_id")
    if hasattr(type(value), "_ndarray"):  # kept in C
        parts += value._ndarray, value._dtype
    return (names, getattr(vars(value).get("_flags"), "allows_duplicate_labels", None)), parts


@KINDS.register("pandas", "Block")
def _read_block(block: Any) -> State:
    getattr(block, "_cache", {}).clear()
    return None, [block.values, block.mgr_locs]


@traits.KEY_CONTENTS.register("pandas", "DataFrame")
def _content_of_frame(frame: Any) -> tuple[str, list[object]]:
    return "frame", [frame.index, frame.columns, *(column for _, column in frame.items())]


@traits.KEY_CONTENTS.register("pandas", "Series")
def _content_of_series(series: Any) -> tuple[str, list[object]]:
    return "series", [series.name, series.index, str(series.dtype), series.to_numpy()]


@traits.KEY_CONTENTS.register("pandas", "Index")
def _content_of_index(index: Any) -> tuple[str, list[object]]:
    return "index", [list(index.names), index.to_numpy()]


KINDS.add("pandas", "BaseBlockManager", lambda manager: (None, [*manager.axes, *manager.blocks]))
KINDS.add("pandas", "BlockPlacement NAType BaseOffset _Period", Kind.INERT)
traits.FRAMES.add("pandas", "NDFrame", lambda frame, other: private(frame, "_update_inplace")(other))
traits.DESCRIPTIONS.add(
    "pandas", "DataFrame Series", lambda each: f"{type(each).__name__}(shape={each.shape})"
)
tables.SETTINGS.append(r"pandas\.options")
