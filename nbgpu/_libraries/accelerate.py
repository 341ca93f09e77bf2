"""Accelerate: its state as a rank, and the hooks and the device map of a model that it has spread out.

Those name GPUs by number, and so are renumbered on arrival. A model keeps its map even where Accelerate is
not imported, so torch's reducer of modules asks this file about each.
"""

import functools
import sys
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

from nbgpu._devices import process_group
from nbgpu._objects import traits
from nbgpu._transfer.pickling.gpu_numbers import GATHERERS, moved, renumbered
from nbgpu._transfer.pickling.pickler import (
    RECORD,
    SEND,
    Pickler,
    reduces,
)
from nbgpu._transfer.pickling.rebuilding import with_attributes
from nbgpu._util import own_attributes
from nbgpu._util.libraries import private

_HOOKS = "AlignDevicesHook CpuOffload OffloadedWeightsLoader"
_PLACES = ("execution_device", "input_device", "device")  # each a number, a text, or a `torch.device`
_NOTED_AT_EACH_CALL = ("input_device", "tied_params_map", "tied_pointers")  # how their names begin

Renumber = Callable[[object], object]


@reduces("accelerate", _HOOKS, SEND, RECORD)
def _reduce_hook(pickler: Pickler, hook: Any) -> Any:
    return with_attributes(hook, _hook_changes(own_attributes(hook), renumbered))


@GATHERERS.register("accelerate", _HOOKS)
def _gather_hook(hook: Any, gpu: int | None) -> None:
    vars(hook).update(_hook_changes(vars(hook), lambda place: moved(place, gpu)))


def _hook_changes(own: Mapping[str, Any], renumber: Renumber) -> dict[str, object]:
    """New values for those of a hook's attributes that are tied to the sender's GPUs."""
    changes = {name: renumber(own[name]) for name in _PLACES if name in own}
    if own.get("tied_params_map"):  # It is a cache by address, where the receiver has other tensors.
        changes["tied_params_map"] = {}
    return changes


def device_map_changes(own: Mapping[str, Any], renumber: Renumber) -> dict[str, object]:
    """The same for the attributes of a torch module."""
    places = own.get("hf_device_map")
    if not isinstance(places, dict):
        return {}
    return {"hf_device_map": {name: renumber(place) for name, place in places.items()}}


def is_warning_wrapper(part: object) -> bool:
    """Whether it is the `to` or the `cuda` that Accelerate puts on a model, to warn against moving it."""
    return type(part) is FunctionType and part.__globals__.get("__name__") == "accelerate.big_modeling"


def is_offloaded(name: str, own: Mapping[str, Any]) -> bool:
    """Whether a module's table of this name holds placeholders, which a hook swaps during each call."""
    if "_hf_hook" not in own or name not in ("_parameters", "_buffers"):
        return False
    tensors = [tensor for tensor in own[name].values() if tensor is not None]
    return bool(tensors) and all(tensor.is_meta for tensor in tensors)


@traits.CACHES.register("accelerate", "ModelHook")
def _is_noted_at_each_call(hook: object, name: str) -> bool:
    return name.startswith(_NOTED_AT_EACH_CALL)


@traits.SCRATCH.register("accelerate", "AlignDevicesHook")
def _scratch(hook: object) -> Callable[[], None] | None:
    own = vars(hook)
    if not own.get("io_same_device"):
        return None
    return functools.partial(own.update, input_device=own.get("input_device"))


def _swap_state(states: dict[str, Any] | None) -> dict[str, Any]:
    """An `Accelerator` that exists keeps the dict that it was made with."""
    former, module = {}, sys.modules.get("accelerate.state")
    for kind in ("PartialState", "AcceleratorState", "GradientState") if module else ():
        cls = getattr(module, kind)
        former[kind], cls._shared_state = private(cls, "_shared_state"), (states or {}).get(kind, {})
    return former


process_group.SHARED_STATES["accelerate"] = _swap_state
