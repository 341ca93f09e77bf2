"""Objects that name GPUs by number: Accelerate's hooks and device maps, and `nn.DataParallel`.

Their numbers change on arrival as the places of the tensors do, so that the two still agree.
"""

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from nbgpu import _devices as devices
from nbgpu._transfer.pickling import deserializer
from nbgpu._transfer.pickling.pickler import BasePickler
from nbgpu._transfer.pickling.serializer import reducer_for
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
    return with_attributes(hook, _hook_changes(own_attributes(hook), _place))


def _hook_changes(own: Mapping[str, Any], renumber: Callable[[object], object]) -> dict[str, object]:
    """New values for those of a hook's attributes that are tied to the sender's GPUs."""
    changes = {name: renumber(own[name]) for name in _OF_ACCELERATE if name in own}
    if own.get("tied_params_map"):  # It is a cache by address, where the receiver has other tensors.
        changes["tied_params_map"] = {}
    return changes


def renumbered_attributes(module: Any) -> dict[str, object]:
    """Stand-ins for those attributes of a torch module that name GPUs."""
    own = own_attributes(module)
    changes: dict[str, object] = {}
    if isinstance(places := own.get("hf_device_map"), dict):
        changes["hf_device_map"] = {name: _place(place) for name, place in places.items()}
    if _is_parallel(module) and own["src_device_obj"].type == devices.GPU_TYPE:
        ids = own["device_ids"]
        changes["device_ids"] = Renumbered(_device_ids, tuple(ids), list(map(_number, ids)))
        changes["output_device"] = _place(own["output_device"])
    return changes


def input_notes(objects: Iterable[object]) -> list[tuple[dict[str, object], object]]:
    """The attributes of each hook that notes its input's device in every call, and that note as it is now."""
    hook_class = getattr(sys.modules.get("accelerate.hooks"), "AlignDevicesHook", None)
    hooks = [vars(each) for each in objects if type(each) is hook_class] if hook_class else []
    return [(own, own.get("input_device")) for own in hooks if own.get("io_same_device")]


def may_name_gpus(data: bytes) -> bool:
    """Whether a pickle may hold anything that `gather` changes."""
    return any(word in data for word in (b"accelerate", b"hf_device_map", b"src_device_obj"))


def gather(opened: Iterable[object], gpu: int | None) -> None:
    """Make the objects of a stored pickle name only this GPU, or the host, where its tensors have gone."""
    module_class = getattr(sys.modules.get("torch.nn"), "Module", ())
    for value in opened:
        if issubclass(type(value), module_class):
            _gather_module(value, gpu)
        elif reducer_for(type(value)) is reduce_hook:
            vars(value).update(_hook_changes(vars(value), lambda place: _moved(place, gpu)))


def _gather_module(module: Any, gpu: int | None) -> None:
    own = vars(module)
    if isinstance(places := own.get("hf_device_map"), dict):
        own["hf_device_map"] = {name: _moved(place, gpu) for name, place in places.items()}
    if _is_parallel(module):
        own["device_ids"] = _each_once(_moved(place, gpu) for place in own["device_ids"])
        own["output_device"] = _moved(own["output_device"], gpu)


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


def _is_parallel(module: Any) -> bool:
    is_set_up = "src_device_obj" in own_attributes(module)
    return is_set_up and issubclass(type(module), sys.modules["torch"].nn.DataParallel)


def _place(place: object) -> object:
    return Renumbered(_new_place, place, [_number(place)]) if _names_a_gpu(place) else place


def _names_a_gpu(place: object) -> bool:
    return _number(place) is not None or place == devices.GPU_TYPE


def _number(place: object) -> int | None:
    """The GPU that a number, or a text such as "cuda:1", names."""
    if type(place) is int:
        return place if place >= 0 and devices.numbers_mean_gpus() else None
    kind, _, number = place.partition(":") if type(place) is str else ("", "", "")
    return int(number) if kind == devices.GPU_TYPE and number.isdecimal() else None


def _new_place(place: object) -> object:
    return _moved(place, deserializer.current().buffers.gpus.target(_number(place)))


def _moved(place: Any, gpu: int | None) -> object:
    """That GPU or the host, spelled as `place` is. What names no GPU by number or text stays."""
    if not _names_a_gpu(place):
        return place
    if gpu is None:
        return "cpu"
    if isinstance(place, int):
        return gpu
    return f"{devices.GPU_TYPE}:{gpu}" if gpu or ":" in place else place


def _device_ids(ids: tuple[Any, ...]) -> list[object]:
    return _each_once(map(_new_place, ids))


def _each_once(places: Iterable[object]) -> list[object]:
    """The GPUs among these. With none, `DataParallel` simply calls its module."""
    return list(dict.fromkeys(place for place in places if str(place) != "cpu"))
