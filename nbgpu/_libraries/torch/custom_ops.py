"""Operators made by `torch.library.custom_op`. The receiver registers one with its own dispatcher."""

import importlib
import inspect
from types import FunctionType
from typing import Any

from nbgpu._code.names import closure_of
from nbgpu._objects.kinds import KINDS, Kind
from nbgpu._transfer.pickling.pickler import (
    SEND,
    reduces,
)
from nbgpu._transfer.pickling.serializer import Serializer
from nbgpu._util.libraries import private

_PLAIN_PARTS = ("_init_fn", "_abstract_fn", "_setup_context_fn", "_backward_fn")
_defined: dict[str, Any] = {}


KINDS.add("torch", "OpOverload OpOverloadPacket CustomOpDef", Kind.INERT)


@reduces("torch", "CustomOpDef", SEND)
def _reduce_custom_op(serializer: Serializer, op: Any) -> Any:
    home = op._init_fn.__globals__.get("__name__") if type(op._init_fn) is FunctionType else "__main__"
    if home != "__main__" or serializer.homeward:
        return _registered, (home, op._qualname)
    kernels = {device: _kernel(each) for device, each in op._backend_fns.items()}
    batched = private(op, "_vmap_fn") if hasattr(op, "register_vmap") else None
    state = {name: private(op, name) for name in _PLAIN_PARTS}, kernels, batched
    return _define, (op._namespace, op._name, op._schema, _casts(op)), state, None, None, _implement


def _casts(op: Any) -> dict[str, Any]:
    """The dtype that `register_autocast` has given for each kind of device."""
    if not hasattr(op, "register_autocast"):
        return {}
    if hasattr(op, "_autocast_cuda_dtype"):  # Older versions have an attribute for each.
        casts = {device: private(op, f"_autocast_{device}_dtype") for device in ("cpu", "cuda")}
    else:
        casts = private(op, "_autocast_dtype")
    return {device: dtype for device, dtype in casts.items() if dtype is not None}


def _kernel(registered: Any) -> Any:
    """The user's function, which torch 2.4 keeps as it is, and later versions wrap."""
    inner = inspect.unwrap(registered)
    is_wrapper = getattr(inner, "__module__", None) == "torch._library.custom_ops"
    return dict(closure_of(inner))["fn"] if is_wrapper else registered


def _registered(module: str, name: str) -> Any:
    importlib.import_module(module)
    return importlib.import_module("torch._library.custom_ops").OPDEFS[name]


def _define(namespace: str, name: str, schema: str, casts: dict[str, Any]) -> Any:
    """Make an operator without its kernels. All copies get one object, since compiled code refers to it."""
    op = _defined.get(key := f"{namespace}::{name}")
    if op is None or (op._schema, _casts(op)) != (schema, casts):
        op = importlib.import_module("torch._library.custom_ops").CustomOpDef(namespace, name, schema, None)
        for device, dtype in casts.items():
            op.register_autocast(device, dtype)
    _defined[key] = op
    return op


def _implement(op: Any, state: tuple[dict[str, Any], dict[str | None, Any], Any]) -> None:
    parts, kernels, batched = state
    vars(op).update(parts)
    for device, kernel in kernels.items():
        op.register_kernel(device, kernel)
    if batched is not None:
        op.register_vmap(batched)
