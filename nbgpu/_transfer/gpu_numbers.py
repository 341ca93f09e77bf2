"""Objects that name GPUs by number: Accelerate's hooks and device maps, and `nn.DataParallel`.

Their numbers change on arrival as the places of the tensors do, so that the two still agree.
"""

import sys
from collections.abc import Callable
from typing import Any

from nbgpu import _devices as devices
from nbgpu._transfer import deserializer
from nbgpu._transfer.pickler import BasePickler
from nbgpu._util import own_attributes

# The attributes of Accelerate's objects that hold a number, a text such as "cuda:1", or a `torch.device`.
_OF_ACCELERATE = ("execution_device", "input_device", "device")


class Renumbered:
    """Stands for a value that names the sender's `gpus`. It arrives as `rebuild(value)`."""

    def __init__(self, rebuild: Callable[[Any], object], value: object, gpus: list[int | None]) -> None:
        self.rebuild, self.value, self.gpus = rebuild, value, gpus


def reduce_renumbered(serializer: BasePickler, stand_in: Renumbered) -> Any:
    serializer.gpus.update(gpu for gpu in stand_in.gpus if gpu is not None)
    return stand_in.rebuild, (stand_in.value,)


def reduce_hook(serializer: object, hook: Any) -> Any:
    """Reduce one of Accelerate's hooks, or the loader of its offloaded weights."""
    own = own_attributes(hook)
    changes: dict[str, object] = {name: _place(own[name]) for name in _OF_ACCELERATE if name in own}
    if own.get("tied_params_map"):  # It is a cache by address, where the receiver has other tensors.
        changes["tied_params_map"] = {}
    return with_attributes(hook, changes)


def renumbered_attributes(module: Any) -> dict[str, object]:
    """Stand-ins for those attributes of a torch module that name GPUs."""
    own = own_attributes(module)
    changes: dict[str, object] = {}
    if isinstance(places := own.get("hf_device_map"), dict):
        changes["hf_device_map"] = {name: _place(place) for name, place in places.items()}
    is_parallel = "src_device_obj" in own and issubclass(type(module), sys.modules["torch"].nn.DataParallel)
    if is_parallel and own["src_device_obj"].type == devices.GPU_TYPE:
        ids = own["device_ids"]
        changes["device_ids"] = Renumbered(_device_ids, tuple(ids), list(map(_number, ids)))
        changes["output_device"] = _place(own["output_device"])
    return changes


def with_attributes(value: Any, changes: dict[str, object], reduced: Any = NotImplemented) -> Any:
    """An object's own reduction, or else `reduced`, with other values for some attributes."""
    if not changes:
        return reduced
    make, arguments, state, *rest = (
        (*value.__reduce_ex__(5), None)[:5] if reduced is NotImplemented else reduced
    )
    if type(state) is not dict or len(rest) < 2:
        return reduced
    return make, arguments, {**state, **changes}, *rest


def _place(place: object) -> object:
    is_gpu = _number(place) is not None or place == devices.GPU_TYPE
    return Renumbered(_new_place, place, [_number(place)]) if is_gpu else place


def _number(place: object) -> int | None:
    """The GPU that a number, or a text such as "cuda:1", names."""
    if type(place) is int:
        return place if place >= 0 and devices.numbers_mean_gpus() else None
    kind, _, number = place.partition(":") if type(place) is str else ("", "", "")
    return int(number) if kind == devices.GPU_TYPE and number.isdecimal() else None


def _new_place(place: int | str) -> int | str:
    gpu = deserializer.current().buffers.gpus.target(_number(place))
    if gpu is None:
        return "cpu"
    if isinstance(place, int):
        return gpu
    return f"{devices.GPU_TYPE}:{gpu}" if gpu or ":" in place else place


def _device_ids(ids: tuple[Any, ...]) -> list[object]:
    """Each GPU once. With none, `DataParallel` simply calls its module."""
    places = (each if _number(each) is None else _new_place(each) for each in ids)
    return list(dict.fromkeys(place for place in places if str(place) != "cpu"))
