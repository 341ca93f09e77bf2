"""torch's modules: those that it refuses to pickle, those that name GPUs, and their caches."""

import sys
from typing import Any

from nbgpu import _devices as devices
from nbgpu._libraries import accelerate
from nbgpu._objects import traits
from nbgpu._transfer.pickling.gpu_numbers import GATHERERS, distinct_gpus, moved, renumbered, renumbered_list
from nbgpu._transfer.pickling.pickler import (
    KEY,
    RECORD,
    SEND,
    STORE,
    Pickler,
    reduces,
)
from nbgpu._transfer.pickling.rebuilding import After, blank, lacks, with_attributes
from nbgpu._util import PickledCall, own_attributes
from nbgpu._util.libraries import private
from nbgpu._util.torch_internals import PARAMETRIZE, is_parametrized


@reduces("torch", "Module", SEND)
def _reduce_to_send(pickler: Pickler, module: Any) -> Any:
    """Reduce a module with its parametrizations, its GPUs' numbers, and what `module.compile()` did."""
    changes = _renumbered_attributes(module)
    private(sys.modules["torch"].nn.Module, "_compiled_call_impl")
    if (compiled := vars(module).get("_compiled_call_impl")) is not None:  # torch drops it
        changes["_compiled_call_impl"] = compiled
    return with_attributes(module, changes, _reduce_parametrized(pickler, module))


@reduces("torch", "Module", RECORD)
def _reduce_to_record(pickler: Pickler, module: Any) -> Any:
    return with_attributes(module, _renumbered_attributes(module), _reduce_parametrized(pickler, module))


@reduces("torch", "Module", STORE)
def _reduce_to_store(pickler: Pickler, module: Any) -> Any:
    """Reduce a model without the wrappers that Accelerate puts on it.

    They are closures over the model. Stored as definitions, they would hold a second one, and act on that.
    """
    reduced = _reduce_parametrized(pickler, module)
    wrappers = [name for name, part in vars(module).items() if accelerate.is_warning_wrapper(part)]
    if reduced is not NotImplemented or not wrappers:
        return reduced
    make, arguments, state, *rest = module.__reduce_ex__(5)
    if type(state) is not dict:
        return NotImplemented
    return make, arguments, {name: part for name, part in state.items() if name not in wrappers}, *rest


@reduces("torch", "Module", KEY)
def _reduce_parametrized(pickler: object, module: Any) -> Any:
    """Reduce a parametrized module. The copy gets a class of its own, since that refers to its instance."""
    cls: Any = type(module)
    if not is_parametrized(cls) or not lacks(cls, "__reduce__", "__reduce_ex__"):
        return NotImplemented
    parametrize, base = sys.modules[PARAMETRIZE], cls.__base__
    steps = [PickledCall(parametrize._inject_new_class, module)]
    names = [name for name, member in vars(cls).items() if isinstance(member, property)]
    steps += [PickledCall(parametrize._inject_property, module, name) for name in names]
    return *blank(base), base.__getstate__(module), None, None, After(steps, base.__setstate__)


def _renumbered_attributes(module: Any) -> dict[str, object]:
    """Stand-ins for those attributes of a module that name GPUs."""
    own = own_attributes(module)
    changes = accelerate.device_map_changes(own, renumbered)
    if _is_parallel(module) and own["src_device_obj"].type == devices.GPU_TYPE:
        changes["device_ids"] = renumbered_list(own["device_ids"])
        changes["output_device"] = renumbered(own["output_device"])
    return changes


@GATHERERS.register("torch", "Module")
def _gather(module: Any, gpu: int | None) -> None:
    own = vars(module)
    own.update(accelerate.device_map_changes(own, lambda place: moved(place, gpu)))
    if _is_parallel(module):  # Without a GPU in the list, it simply calls its module.
        own["device_ids"] = distinct_gpus(moved(place, gpu) for place in own["device_ids"])
        own["output_device"] = moved(own["output_device"], gpu)


def _is_parallel(module: Any) -> bool:
    is_set_up = "src_device_obj" in own_attributes(module)
    return is_set_up and issubclass(type(module), sys.modules["torch"].nn.DataParallel)


@traits.CACHES.register("torch", "Module")
def _is_made_by_a_hook(module: object, name: str) -> bool:
    """Whether a hook makes the attribute anew before each call, as `weight_norm` does the weight."""
    own = own_attributes(module)
    hooks = own.get("_forward_pre_hooks", {}).values()
    return any(getattr(hook, "name", None) == name for hook in hooks) or accelerate.is_offloaded(name, own)


@traits.CACHES.register("torch", "RNNBase")
def _is_list_of_weights(module: object, name: str) -> bool:
    return name.startswith("_flat_weight")
