"""Tensors in a saved result: each is a call of `torch.load` on what `torch.save` wrote."""

import collections
import functools
import io
import pickle
from collections.abc import Callable
from operator import methodcaller
from types import FunctionType
from typing import Any, cast

import torch

from nbgpu._devices import GPU_TYPE, torch_device
from nbgpu._util import PickledCall

Reduction = tuple[Any, ...]

_DISPATCHER = "accelerate.big_modeling"
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# `torch.save` and `clone` refuse some of the others, which are therefore saved as integers.
_CLASSIC = {
    *_INTEGERS.values(),
    *(torch.bool, torch.int8, torch.complex64, torch.complex128),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
}


class Reducer:
    """Reduces the tensors of one pickle."""

    def __init__(self) -> None:
        self._first: dict[object, torch.Tensor] = {}

    def reduce(self, tensor: torch.Tensor) -> Reduction | None:
        """Reduce a tensor. None leaves it to torch, which then brings the plain tensors inside it here."""
        cls: Any = type(tensor)
        is_wrapper = cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        has_own_reducer = cls.__reduce_ex__ is not torch.Tensor.__reduce_ex__ or is_wrapper
        if has_own_reducer and cls is not torch.nn.Parameter:
            return None
        state = _state(tensor)
        if cls is torch.nn.Parameter:
            arguments: Reduction = tensor.detach(), tensor.requires_grad, collections.OrderedDict(), state
            return torch._utils._rebuild_parameter_with_state, arguments
        if cls is not torch.Tensor or state:
            plain = tensor.detach() if cls is torch.Tensor else tensor.as_subclass(torch.Tensor).detach()
            bare = PickledCall(
                torch._tensor._rebuild_from_type_v2, methodcaller("detach"), cls, (plain,), state
            )
            return methodcaller("requires_grad_", tensor.requires_grad), (bare,)
        if tensor.requires_grad:
            return methodcaller("requires_grad_"), (tensor.detach(),)
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested or tensor.is_meta:
            return _saved(tensor if tensor.is_meta else tensor.clone())
        if tensor.is_conj() or tensor.is_neg():
            return _saved(tensor.resolve_conj().resolve_neg())
        if tensor.dtype not in _CLASSIC:
            return methodcaller("view", tensor.dtype), (tensor.view(_INTEGERS[tensor.element_size()]),)
        # Tied weights in a state dict are two tensors over the same memory.
        place = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if (first := self._first.setdefault(place, tensor)) is not tensor:
            return methodcaller("detach"), (first,)
        return _saved(tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor)


def load_onto(gpu: int | None, claim: Callable[[int], None], file: io.BytesIO, **_: object) -> Any:
    """Stands in for `torch.load` while a result is read. What was on a GPU goes to `gpu`."""

    def place(storage: Any, location: str) -> Any:
        if gpu is None or not location.startswith(GPU_TYPE):
            return storage
        claim(storage.nbytes())
        return storage.to(device=torch_device(gpu))

    return torch.load(file, map_location=place, weights_only=False)


def device_onto(gpu: int | None, *arguments: Any) -> Any:
    """Stands in for `torch.device`, so that a model's `self.device` stays where its weights are."""
    device = torch.device(*arguments)
    return torch_device(gpu) if device.type == GPU_TYPE else device


def reduce_dispatched(module: torch.nn.Module) -> Reduction | None:
    """Reduce a model without the `to` and `cuda` that Accelerate puts on it to warn. None if it has none.

    They are closures over the model. Stored as definitions, they would hold a second one, and act on that.
    """
    functions = {name: part for name, part in vars(module).items() if type(part) is FunctionType}
    wrappers = [name for name, part in functions.items() if part.__globals__.get("__name__") == _DISPATCHER]
    if not wrappers:
        return None
    make, arguments, state, *rest = cast(Reduction, module.__reduce_ex__(5))
    if type(state) is not dict:
        return None
    return make, arguments, {name: part for name, part in state.items() if name not in wrappers}, *rest


def _state(tensor: torch.Tensor) -> Any:
    """Its attributes, as torch pickles them, and the gradient that torch leaves out."""
    state = torch._utils._get_obj_state(tensor) or {}  # type: ignore[no-untyped-call]
    if isinstance(state, dict) and (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not None:
        return {**state, "grad": tensor.grad}
    return state


def _saved(tensor: torch.Tensor) -> Reduction:
    file = io.BytesIO()
    torch.save(tensor, file)
    load = functools.partial(torch.load, map_location="cpu", weights_only=False)
    return load, (PickledCall(io.BytesIO, pickle.PickleBuffer(file.getvalue())),)
