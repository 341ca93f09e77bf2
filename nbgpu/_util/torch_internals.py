"""The private names of torch that the core needs to read tensors and modules.

All others are in `_libraries/torch`, which the core must not import, or belong to CUDA and are in `_devices`.
A name that torch has dropped raises here. Unless a function says otherwise, it needs torch imported.
"""

import contextlib
import ctypes
import functools
import sys
from typing import Any

from nbgpu._util.libraries import imported, private, require

SUBMODULES, PARAMETERS, BUFFERS = "_modules", "_parameters", "_buffers"
MODULE_TABLES = (SUBMODULES, PARAMETERS, BUFFERS)
"""The dicts in which an `nn.Module` keeps what is assigned to it."""

MODULE_CALLS = ("_call_impl", "_compiled_call_impl")
"""The attributes that a module looks up when it is called."""

MODULE_APPLY = "_apply"
"""The method through which `to`, `cuda`, `half` and the like convert a module's tensors."""

COMPILER = "torch._dynamo"
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
PARAMETRIZE = "torch.nn.utils.parametrize"
_COUNT_AT = tuple.__itemsize__  # `c10::intrusive_ptr_target::refcount_`, after the pointer to its methods


@functools.cache
def check_names() -> None:
    """Raise if torch lacks one of the attributes above. Call it before comparing a name with them."""
    torch = sys.modules["torch"]
    require(torch.nn.Module(), *MODULE_TABLES, *MODULE_CALLS, MODULE_APPLY)
    require(torch.Tensor, *TENSOR_HOOKS)
    tensor_base()


def is_before(major: int, minor: int) -> bool:
    """Whether torch is older than that release. A name that such a torch lacks has not been renamed."""
    return tuple(map(int, sys.modules["torch"].__version__.split(".")[:2])) < (major, minor)


def without_overrides() -> Any:
    """A block in which no subclass and no mode, such as a default device, sees what is read of a tensor."""
    torch = imported("torch")
    return contextlib.nullcontext() if torch is None else _core("DisableTorchFunction")()


def tensor_base() -> Any:
    """The class that has the tensors' methods in C."""
    return _core("TensorBase")


def backward_hooks(tensor: Any) -> tuple[object, ...]:
    """The ids of a tensor's hooks."""
    return tuple(tensor._backward_hooks or ())


def storage_address(storage: Any) -> int:
    """Where a storage lies in C++. Unlike the storage, this number keeps nothing alive."""
    return int(storage._cdata)


def storage_holders(address: int) -> int:
    """How many tensors and storage objects use the live storage at a `storage_address`."""
    return int(_use_count()(address))


def holders_of_storages(addresses: list[int]) -> list[int]:
    """`storage_holders` for many."""
    return list(map(_use_count(), addresses))


def is_parametrized(cls: type) -> bool:
    """Whether it is the class that torch makes for one module, to compute that module's weights."""
    return getattr(vars(cls).get("__getstate__"), "__module__", None) == PARAMETRIZE


@functools.cache
def _use_count() -> Any:
    if is_before(2, 10) and not hasattr(sys.modules["torch"]._C, "_storage_Use_Count"):  # a build for the CPU
        return lambda address: ctypes.c_uint32.from_address(address + _COUNT_AT).value
    return _core("_storage_Use_Count")


@functools.cache
def _core(name: str) -> Any:
    return private(sys.modules["torch"], f"_C.{name}")
