"""torch's tensors, storages, devices and generators. CUDA ones land where the receiver's `GpuMap` says."""

from typing import Any

from nbgpu._devices import GPU_TYPE
from nbgpu._objects.kinds import KINDS, Kind
from nbgpu._transfer.memory.regions import View
from nbgpu._transfer.pickling import deserializer
from nbgpu._transfer.pickling.pickler import (
    RECORD,
    SEND,
    as_usual,
    reduces,
)
from nbgpu._transfer.pickling.serializer import Serializer
from nbgpu._transfer.pickling.standard import GLOBAL_GENERATORS, reduce_generator

# Some dtypes have no kernel that copies them, but every one can be viewed as one of these.
_BY_SIZE = {1: "uint8", 2: "int16", 4: "int32", 8: "int64", 16: "complex128"}
_COMPRESSED = {
    "torch.sparse_csr": ("crow_indices", "col_indices"),
    "torch.sparse_bsr": ("crow_indices", "col_indices"),
    "torch.sparse_csc": ("ccol_indices", "row_indices"),
    "torch.sparse_bsc": ("ccol_indices", "row_indices"),
}


@reduces("torch", "device", SEND)
def _reduce_device(serializer: Serializer, device: Any) -> Any:
    if device.type != GPU_TYPE:
        return NotImplemented
    if device.index is not None:
        serializer.gpus.add(device.index)
    return _target_device, (device.index,)


def _target_device(source: int | None) -> Any:
    import torch

    index = deserializer.current().buffers.gpus.target(source)
    if index is None:
        return torch.device("cpu")
    return torch.device(GPU_TYPE, index) if source is not None or index else torch.device(GPU_TYPE)


@reduces("torch", "Tensor", SEND)
def _reduce_tensor(serializer: Serializer, tensor: Any) -> Any:
    import torch

    kind: Any = type(tensor)
    has_own_reducer = kind.__reduce_ex__ not in (torch.Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__)
    if has_own_reducer or kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return NotImplemented
    with torch._C.DisableTorchFunctionSubclass():
        is_usual = tensor.layout in (torch.strided, torch.sparse_coo) or str(tensor.layout) in _COMPRESSED
        on_gpu = tensor.device.type == GPU_TYPE
        if tensor.is_quantized or tensor.is_nested or not is_usual or not (tensor.is_cpu or on_gpu):
            return NotImplemented
        serializer.on_gpu |= on_gpu
        data = tensor.detach()
        build, arguments = _dense(serializer, data) if data.layout is torch.strided else _sparse(data)
        grad = tensor.grad if tensor.is_leaf or tensor.retains_grad else None
        hooks = [("register_hook", hook) for hook in (tensor._backward_hooks or {}).values()]
        for hook in (tensor._post_accumulate_grad_hooks or {}).values():
            hooks.append(("register_post_accumulate_grad_hook", hook))
        own = torch._utils._get_obj_state(tensor)  # type: ignore[no-untyped-call]
        state = (grad, hooks, own) if grad is not None or hooks or own else None
        return _tensor, (kind, tensor.requires_grad, build, arguments), state, None, None, _fill_tensor


def _tensor(kind: Any, requires_grad: bool, build: Any, arguments: tuple[Any, ...]) -> Any:
    import torch

    data = build(*arguments)
    if kind is torch.Tensor:
        return data.requires_grad_() if requires_grad else data
    return torch.Tensor._make_subclass(kind, data, requires_grad)


def _fill_tensor(tensor: Any, state: tuple[Any, list[Any], Any]) -> None:
    import torch

    grad, hooks, own = state
    if grad is not None:
        tensor.grad = grad
    if hooks:  # Those of a frozen tensor act again once it is thawed.
        requires_grad, tensor.requires_grad = tensor.requires_grad, True
        for register, hook in hooks:
            getattr(tensor, register)(hook)
        tensor.requires_grad = requires_grad
    if own:
        torch._utils._set_obj_state(tensor, own)  # type: ignore[no-untyped-call]


def _dense(serializer: Serializer, data: Any) -> tuple[Any, tuple[Any, ...]]:
    if not data.numel():
        return _empty, (tuple(data.shape), data.dtype, data.device)
    if data.is_cpu and data.is_shared():
        is_whole = data.nbytes == data.untyped_storage().nbytes()  # as a data loader's batches are
        what = "a tensor in shared memory, so what items write to it is lost"
        serializer.met_shared_state(what, unless_own=is_whole)
    view = _view(data.resolve_conj().resolve_neg())
    return _over_memory, (serializer.refer_to(view), view.shape, data.dtype)


def _view(data: Any) -> View:
    size = data.element_size()

    def compact() -> View:
        import torch

        return _view(data.view(getattr(torch, _BY_SIZE[size])).clone())

    strides = tuple(stride * size for stride in data.stride())
    device = None if data.is_cpu else data.device.index
    view = View(data.data_ptr(), tuple(data.shape), strides, size, device, data.untyped_storage(), compact)
    storage = data.untyped_storage()
    if view.bounds()[1] > storage.data_ptr() + storage.nbytes():
        raise ValueError("the tensor's memory has been freed")
    return view


def _empty(shape: tuple[int, ...], dtype: Any, device: Any) -> Any:
    import torch

    return torch.empty(shape, dtype=dtype, device=device)


def _over_memory(view: int, shape: tuple[int, ...], dtype: Any) -> Any:
    import torch

    memory, offset, strides = deserializer.current().locate(view)
    storage, size = memory.storage(), dtype.itemsize
    if offset % size:
        storage, offset = storage[offset:], 0
    blank = torch.empty(0, dtype=dtype, device=storage.device)
    return blank.set_(storage, offset // size, shape, [stride // size for stride in strides])


def _sparse(data: Any) -> tuple[Any, tuple[Any, ...]]:
    import torch

    if data.layout is torch.sparse_coo:
        return _coordinates, (data._indices(), data._values(), tuple(data.shape), data.is_coalesced())
    indices = [getattr(data, name)() for name in _COMPRESSED[str(data.layout)]]
    return _compressed, (*indices, data.values(), tuple(data.shape), str(data.layout).removeprefix("torch."))


def _coordinates(indices: Any, values: Any, shape: tuple[int, ...], coalesced: bool) -> Any:
    import torch

    options = {"device": values.device, "check_invariants": False, "is_coalesced": coalesced}
    return torch.sparse_coo_tensor(indices, values, shape, **options)


def _compressed(packed: Any, plain: Any, values: Any, shape: tuple[int, ...], layout: str) -> Any:
    import torch

    options = {"device": values.device, "check_invariants": False, "layout": getattr(torch, layout)}
    return torch.sparse_compressed_tensor(packed, plain, values, shape, **options)


@reduces("torch", "TypedStorage UntypedStorage", SEND)
def _reduce_storage(serializer: Serializer, storage: Any) -> Any:
    """Reduce a storage. Quantized tensors, and subclasses that pickle themselves, come down to these."""
    import torch

    untyped = storage if isinstance(storage, torch.UntypedStorage) else storage._untyped_storage
    if untyped.device.type not in ("cpu", GPU_TYPE):
        return NotImplemented
    as_bytes = torch.empty(0, dtype=torch.uint8, device=untyped.device).set_(untyped)
    return _storage, (as_bytes, None if untyped is storage else storage.dtype)


def _storage(as_bytes: Any, dtype: Any) -> Any:
    import torch

    whole, start = as_bytes.untyped_storage(), as_bytes.storage_offset()
    untyped = whole if whole.nbytes() == len(as_bytes) else whole[start : start + len(as_bytes)]
    if dtype is None:
        return untyped
    return torch.storage.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)  # type: ignore[no-untyped-call]


reduces("torch", "Generator", SEND)(reduce_generator)
reduces("torch", "Generator", RECORD)(as_usual)
GLOBAL_GENERATORS["torch"] = "default_generator"
KINDS.add("torch", "Tensor", Kind.TENSOR)
KINDS.add("torch", "UninitializedTensorMixin", Kind.OPAQUE)
KINDS.add("torch", "UntypedStorage", Kind.STORAGE)
KINDS.add("torch", "dtype device Size layout memory_format qscheme", Kind.INERT)
