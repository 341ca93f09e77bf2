"""Tensors in a checkpoint: each is a call of `torch.load` on what `torch.save` wrote."""

import collections
import functools
import io
import pickle
from operator import methodcaller
from typing import TYPE_CHECKING, Any

from nbgpu._transfer.pickling.pickler import (
    STORE,
    reduces,
)
from nbgpu._util import PickledCall

if TYPE_CHECKING:
    from nbgpu._checkpoint.pickles import StoringPickler

_INTEGERS = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}
# `torch.save` and `clone` refuse some of the other dtypes, which are therefore saved as integers.
_CLASSIC = {
    *_INTEGERS.values(),
    *("bool", "int8", "complex64", "complex128", "float16", "bfloat16", "float32", "float64"),
}


@reduces("torch", "Tensor", STORE)
def _reduce_tensor(pickler: "StoringPickler", tensor: Any) -> Any:
    """Reduce a tensor. One that is left to torch brings the plain tensors inside it here."""
    import torch

    if tensor.numel() > pickler.limit:
        raise OverflowError
    cls: Any = type(tensor)
    is_wrapper = cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    has_own_reducer = cls.__reduce_ex__ is not torch.Tensor.__reduce_ex__ or is_wrapper
    if has_own_reducer and cls is not torch.nn.Parameter:
        return NotImplemented
    state = _state(tensor)
    if cls is torch.nn.Parameter:
        arguments: tuple[object, ...] = (
            tensor.detach(),
            tensor.requires_grad,
            collections.OrderedDict(),
            state,
        )
        return torch._utils._rebuild_parameter_with_state, arguments
    if cls is not torch.Tensor or state:
        plain = tensor.detach() if cls is torch.Tensor else tensor.as_subclass(torch.Tensor).detach()
        bare = PickledCall(torch._tensor._rebuild_from_type_v2, methodcaller("detach"), cls, (plain,), state)
        return methodcaller("requires_grad_", tensor.requires_grad), (bare,)
    if tensor.requires_grad:
        return methodcaller("requires_grad_"), (tensor.detach(),)
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested or tensor.is_meta:
        return _saved(tensor if tensor.is_meta else tensor.clone())
    if tensor.is_conj() or tensor.is_neg():
        return _saved(tensor.resolve_conj().resolve_neg())
    if str(tensor.dtype).removeprefix("torch.") not in _CLASSIC:
        return methodcaller("view", tensor.dtype), (
            tensor.view(getattr(torch, _INTEGERS[tensor.element_size()])),
        )
    # Tied weights in a state dict are two tensors over the same memory.
    place = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
    if (first := pickler.first_views.setdefault(place, tensor)) is not tensor:
        return methodcaller("detach"), (first,)
    return _saved(tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor)


def _state(tensor: Any) -> Any:
    """Its attributes, as torch pickles them, and the gradient that torch leaves out."""
    import torch

    state = torch._utils._get_obj_state(tensor) or {}  # type: ignore[no-untyped-call]
    if isinstance(state, dict) and (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not None:
        return {**state, "grad": tensor.grad}
    return state


def _saved(tensor: Any) -> Any:
    import torch

    file = io.BytesIO()
    torch.save(tensor, file)
    load = functools.partial(torch.load, map_location="cpu", weights_only=False)
    return load, (PickledCall(io.BytesIO, pickle.PickleBuffer(file.getvalue())),)
